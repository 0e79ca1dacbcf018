//! Checking a device's gradients against the CPU's, since drivers have bugs.

use std::collections::HashSet;

use onnxfit_error::{Error, ErrorKind, Result};
use onnxfit_graph::RandomStream;
use onnxfit_runtime::{Parameters, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor};

use super::Trainer;
use super::step_graphs::{StepGraphs, StepSpec};
use crate::computation::Given;
use crate::scope::RESERVED;

/// On a few samples, one ReLU that rounding flips can move a gradient by a few hundredths.
const TOLERANCE: f64 = 0.05;
/// The loss has no such jumps, so its difference counts this much more.
const LOSS_WEIGHT: f64 = 50.0;
/// A gradient that is only rounding, such as that of a bias before a norm, is measured against this share of them all.
const FLOOR: f64 = 1e-3;
/// Some models amplify rounding. To see by how much, the CPU repeats its pass with weights that are off by this share.
const NUDGE: f32 = 1e-5;
const NUDGED_PASSES: i64 = 3;
/// A device may differ by so many times what a nudge does.
const MARGIN: f64 = 4.0;

/// A loss, and the store that has its gradients.
struct Pass {
    loss: f64,
    sums: Parameters,
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

type Gap = (f64, f64, String);

/// What `change` makes of each element and a random number from -1 to 1.
fn changed(tensor: &Tensor, (seed, salt): (i64, u64), change: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let (values, stream) = (tensor.values::<f32>()?, RandomStream::new(seed, salt as _));
    Ok(Tensor::from_fn(tensor.shape(), |at| change(values[at], 2.0 * stream.uniform(at as u64) - 1.0)))
}

impl Trainer {
    /// Fails, with the device's name, unless its loss and gradients for these inputs are the CPU's. Trains nothing.
    pub fn check_against(&self, cpu: &SessionOptions, inputs: &Given) -> Result<()> {
        tracing::info!("compiling the GPU's shaders, and checking its first step against the CPU's");
        let Some(Some((error, allowed, place))) = self.compare(cpu, self.parameters(), inputs)? else { return Ok(()) };
        // A gradient may be all rounding: where the model is very sure, or where a norm meets a constant sample. A bug
        // also shows with smaller weights and noisy inputs, and those do not.
        let mut weights = self.parameters().clone();
        for (name, salt) in self.trained().zip(0..) {
            weights.insert(name, &changed(&weights.get(name)?, (-1, salt), |x, noise| x * (0.5 + 0.25 * noise))?)?;
        }
        let noisy = |(&(name, input), salt): (&(&str, &Tensor), u64)| match input.dtype() {
            DType::F32 if !name.starts_with(RESERVED) => changed(input, (-2, salt), |x, noise| x + 0.25 * noise),
            _ => Ok(input.clone()),
        };
        let noisy = inputs.iter().zip(0..).map(noisy).collect::<Result<Vec<_>>>()?;
        let noisy = Vec::from_iter(inputs.iter().map(|(name, _)| *name).zip(&noisy));
        if self.compare(cpu, &weights, &noisy)? == Some(None) {
            return Ok(());
        }
        let device = self.session.options().device().describe();
        Err(Error::new(
            ErrorKind::System,
            format!(
                "the GPU {device} and the CPU disagree on the first step, most in {place}, by {error:.1e} where \
                 {allowed:.1e} is allowed; update its driver, or use --device cpu"
            ),
        ))
    }

    /// `None` if the CPU has no finite result, and else any disagreement: its size, what is allowed, and its place.
    fn compare(&self, cpu: &SessionOptions, weights: &Parameters, inputs: &Given) -> Result<Option<Option<Gap>>> {
        // What is wrong with the data is for the first step to report.
        let Ok(expected) = self.pass(cpu, weights, inputs, None) else { return Ok(None) };
        let total = self.sums.iter().map(|name| Ok(norm(expected.sums.get(name)?.into_floats().into_iter()).powi(2)));
        let total = total.sum::<Result<f64>>()?.sqrt();
        if !(expected.loss + total).is_finite() {
            return Ok(None);
        }
        let (error, place) =
            self.difference(&self.pass(self.session.options(), weights, inputs, None)?, &expected, total)?;
        let mut allowed = TOLERANCE;
        for seed in 0..NUDGED_PASSES {
            if error <= allowed {
                break;
            }
            let (noise, _) = self.difference(&self.pass(cpu, weights, inputs, Some(seed))?, &expected, total)?;
            allowed = allowed.max(MARGIN * noise);
        }
        tracing::debug!("the first step differs from the CPU's by {error:.1e}, in {place}");
        Ok(Some((error > allowed).then_some((error, allowed, place))))
    }

    /// The gradients on a device, in a session of their own. A `seed` nudges the weights.
    fn pass(&self, options: &SessionOptions, own: &Parameters, inputs: &Given, seed: Option<i64>) -> Result<Pass> {
        let mut session = Session::new(options.clone());
        let (store, state) = (session.parameters_mut(), HashSet::<String>::from_iter(self.state_names()));
        own.names().filter(|name| !state.contains(*name)).try_for_each(|name| store.import(name, own))?;
        self.graphs.spec.sums().try_for_each(|(name, ty)| store.insert_zeros(&name, ty))?;
        for (seed, (name, salt)) in
            seed.into_iter().flat_map(|seed| std::iter::repeat(seed).zip(self.trained().zip(0..)))
        {
            store.insert(name, &changed(&own.get(name)?, (seed, salt), |x, noise| x * (1.0 + NUDGE * noise))?)?;
        }
        let outputs = StepGraphs::new(StepSpec::clone(&self.graphs.spec)).store.run(&mut session, inputs)?;
        let sums = session.parameters().snapshot(self.sums.iter().map(|name| (name.as_str(), name.as_str())))?;
        Ok(Pass { loss: outputs[Self::LOSS].to_vec::<f64>()[0], sums })
    }

    /// The largest relative difference, and where it is. `total` is the norm of all the expected gradients.
    fn difference(&self, got: &Pass, expected: &Pass, total: f64) -> Result<(f64, String)> {
        let relative = |gap: f64, size: f64| if gap.is_nan() { f64::INFINITY } else { gap / size.max(1e-6) };
        let of_loss = LOSS_WEIGHT * relative((got.loss - expected.loss).abs(), expected.loss.abs().max(1.0));
        let mut worst = (of_loss, "the loss".to_owned());
        for (sum, weight) in self.sums.iter().zip(self.trained()) {
            let (got, expected) = (got.sums.get(sum)?.into_floats(), expected.sums.get(sum)?.into_floats());
            let gap = norm(got.iter().zip(&expected).map(|(got, expected)| got - expected));
            let error = relative(gap, norm(expected.into_iter()) + FLOOR * total);
            if error > worst.0 {
                worst = (error, format!("the gradient of `{weight}`"));
            }
        }
        Ok(worst)
    }
}
