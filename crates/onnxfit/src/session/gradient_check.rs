//! Checking a graph's gradients against finite differences.

use onnxfit_data::NamedTensors;

use super::steps::Purpose;
use super::tracer::output_name;
use super::weights::Weights;
use super::{Builder, Device, Optimizer, PassLevel, Return, Session, SessionOptions, gradient_of};
use crate::{DType, Error, Result, Tensor};

/// The most elements of one tensor that are checked. Each costs two forward passes.
const SAMPLED_ELEMENTS: usize = 32;
/// How far an element is moved each way, relative to its size if that is above 1.
const STEP: f64 = 1e-6;
/// A gradient that is zero in theory is rounding noise in `float32`. So no tensor is measured against less than this
/// share of the largest gradient in the graph, nor against less than the noise of a finite difference.
const SMALLEST_SHARE: f64 = 1e-2;
const SMALLEST_SCALE: f64 = 1e-6;

/// One element of a gradient, found in both ways.
struct Sample {
    index: usize,
    computed: f64,
    estimated: f64,
}

/// The loss in `float64`, on the reference interpreter and with no passes.
struct ExactLoss {
    session: Session,
    inputs: NamedTensors,
}

impl ExactLoss {
    fn new(builder: &Builder, seed: u64, inputs: &[(&str, &Tensor)]) -> Result<Self> {
        let options = SessionOptions::new().seed(seed).device(Device::Reference).passes(PassLevel::None);
        let options = builder.loss.iter().fold(options, |options, loss| options.anchor(loss, Return::Final));
        // As an output, the loss would be rounded to its declared type.
        let mut builder = builder.clone();
        builder.editor.graph_mut().output.iter_mut().for_each(|output| output.r#type = None);
        let session = Session::new(&builder, Purpose::ExactLoss, options)?;
        let mut inputs = session.micro_batch(&session.inputs.feed(inputs)?, 0, 0);
        for (_, data) in inputs.iter_mut().filter(|(_, data)| data.dtype().is_float()) {
            *data = data.cast(DType::F64);
        }
        Ok(Self { session, inputs })
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        match self.inputs.iter().find(|(input, _)| input == name) {
            Some((_, data)) => Ok(data.clone()),
            None => Ok(self.session.engine.parameters().get(name)?),
        }
    }

    fn set(&mut self, name: &str, value: Tensor) -> Result<()> {
        match self.inputs.iter_mut().find(|(input, _)| input == name) {
            Some((_, data)) => *data = value,
            None => self.session.engine.parameters_mut()?.insert(name, &value)?,
        }
        Ok(())
    }

    /// The central difference for one element of an input or a weight.
    fn slope(&mut self, name: &str, index: usize) -> Result<f64> {
        let original = self.get(name)?;
        let values = original.to_vec::<f64>();
        let step = STEP * values[index].abs().max(1.0);
        let mut loss_at = |shift: f64| -> Result<f64> {
            let moved = |at: usize| if at == index { values[at] + shift } else { values[at] };
            self.set(name, Tensor::from_fn(original.shape(), moved))?;
            Ok(self.session.engine.run(&self.inputs)?[&output_name(0)].to_vec::<f64>().iter().sum())
        };
        let slope = (loss_at(step)? - loss_at(-step)?) / (2.0 * step);
        self.set(name, original)?;
        Ok(slope)
    }
}

/// Fails unless the gradients of the trained weights and the float inputs, as `options` compute them for one
/// micro-batch, are within `tolerance` of finite differences. Gives the largest relative error.
pub(super) fn check_gradients(
    builder: &Builder,
    options: &SessionOptions,
    inputs: &[(&str, &Tensor)],
    tolerance: f64,
) -> Result<f64> {
    let mut exact = ExactLoss::new(builder, options.seed, inputs)?;
    let mut names = Weights::of(builder, &builder.editor.clone().finish()?)?.trained;
    names.extend(exact.inputs.iter().filter(|(_, data)| data.dtype().is_float()).map(|(name, _)| name.clone()));
    if names.is_empty() {
        return Err(Error::input("there is no gradient to check: the loss reads no weight and no input of floats"));
    }
    let mut options = options.clone().batches_per_step(1).accumulate(1);
    options.anchors = names.iter().map(|name| (gradient_of(name), Return::Final)).collect();
    let gradients = Session::training(builder, Optimizer::sgd(0.0), &options)?.run(inputs)?;

    let mut sampled = Vec::new();
    for name in &names {
        let computed = gradients[&gradient_of(name)].to_vec::<f64>();
        let sample =
            |index: usize| Ok(Sample { index, computed: computed[index], estimated: exact.slope(name, index)? });
        sampled.push((name.as_str(), spread(computed.len()).map(sample).collect::<Result<Vec<_>>>()?));
    }
    compare(&sampled, tolerance)
}

/// One index from each of up to [`SAMPLED_ELEMENTS`] equal stretches. Their places within those vary, since evenly
/// spaced ones can all fall in the same column.
fn spread(count: usize) -> impl Iterator<Item = usize> {
    let taken = count.min(SAMPLED_ELEMENTS);
    (0..taken).map(move |stretch| stretch * count / taken + stretch * 7 % (count / taken))
}

fn compare(sampled: &[(&str, Vec<Sample>)], tolerance: f64) -> Result<f64> {
    let largest = |samples: &[Sample]| samples.iter().map(|sample| sample.estimated.abs()).fold(0.0, f64::max);
    let floor = sampled.iter().map(|(_, samples)| SMALLEST_SHARE * largest(samples)).fold(SMALLEST_SCALE, f64::max);
    let mut worst = 0.0f64;
    for (name, samples) in sampled {
        let scale = largest(samples).max(floor);
        for Sample { index, computed, estimated } in samples {
            let error = (computed - estimated).abs() / scale;
            if !(..=tolerance).contains(&error) {
                return Err(Error::input(format!(
                    "element {index} of the gradient of `{name}` is {computed:e}, but finite differences give \
                     {estimated:e}: a relative error of {error:.1e}, past the tolerance of {tolerance:e}"
                )));
            }
            worst = worst.max(error);
        }
    }
    Ok(worst)
}
