//! A linear model on fixed features, under the task's own loss and a cross-validated L2 penalty.

use onnxfit_graph::gradients;
use onnxfit_runtime::{Program, Session};
use onnxfit_tensor::{DType, Tensor};

use super::features::Features;
use super::{lbfgs, mean};
use crate::{Adapted, Error, Job, Result};

/// For centred rows of length 1 and a summed loss, strongest first.
const PENALTIES: [f64; 8] = [30.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 2e-3];
/// A strong penalty often finds the best directions, but leaves the answers timid. So the weights may then be
/// multiplied by one of these, as in temperature scaling.
const GAINS: [f32; 11] = [1.0, 1.4, 2.0, 2.8, 4.0, 6.0, 9.0, 14.0, 20.0, 30.0, 50.0];
/// Leaves the biases alone to answer.
const NO_WEIGHTS: f64 = f64::INFINITY;
/// Features are standardised, with this part of their mean variance added to each one's. One that is nearly constant
/// would otherwise get huge weights, which fine-tuning could not live with.
const FLOOR: f64 = 0.2;
const FOLDS: usize = 4;
/// From this many samples, one fold says enough.
const MANY: usize = 1024;
const MAX_STEPS: usize = 30;

pub(super) struct LinearModel {
    session: Session,
    program: Program,
    features: Features,
    centre: Vec<f64>,
    scales: Vec<f64>,
    outputs: usize,
    has_bias: bool,
}

/// The best penalty and gain, the losses of the samples that were held out under them, and weights to start from.
pub(super) struct Validated {
    penalty: f64,
    gain: f32,
    pub losses: Vec<f64>,
    start: Vec<f32>,
}

impl LinearModel {
    /// `None` if the features are the same for all samples.
    pub fn new(job: &Job, adapted: &Adapted, mut features: Features, has_bias: bool) -> Result<Option<Self>> {
        let (count, width) = (features.rows.shape()[0], features.rows.shape()[1]);
        let (values, mut centre) = (features.rows.values_mut::<f32>()?, vec![0.0; width]);
        for row in values.chunks(width).filter(|_| has_bias) {
            centre.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x) / count as f64);
        }
        let centred = |x: f32, centre: &f64| f64::from(x) - centre;
        let mut variances = vec![0.0; width];
        for row in values.chunks(width) {
            let deviations = row.iter().zip(&centre).map(|(&x, centre)| centred(x, centre));
            variances.iter_mut().zip(deviations).for_each(|(sum, x)| *sum += x * x / count as f64);
        }
        let (variance, size) = (mean(&variances), centre.iter().map(|x| x * x).sum::<f64>() / width as f64);
        let Some(loss) = adapted.model.head_loss().filter(|_| variance > 1e-8 * size && count >= FOLDS) else {
            return Ok(None);
        };
        let scale = |own: &f64| ((own + FLOOR * variance) / (1.0 + FLOOR) * width as f64).sqrt();
        let scales = Vec::from_iter(variances.iter().map(scale));
        for (x, (centre, scale)) in values.iter_mut().zip(centre.iter().zip(&scales).cycle()) {
            *x = (centred(*x, centre) / scale) as f32;
        }

        let (shape, outputs) = ([&[count], &features.output[..]].concat(), features.output.iter().product());
        let program = Program::new(move |b, inputs| {
            let [weights, biases] = [inputs.get("weights")?, inputs.get("biases")?];
            let logits = b.add(b.matmul(inputs.get("rows")?, weights)?, b.mul_scalar(biases, bias_gain(has_bias))?)?;
            let losses = b.sum(loss(b, b.reshape(logits, shape.clone())?, inputs.get("targets")?)?, &[1])?;
            let losses = b.reshape(losses, [count])?;
            let total = b.sum_all(b.mul(losses, inputs.get("counted")?)?)?;
            for (name, gradient) in ["weights", "biases"].into_iter().zip(gradients(b, total, &[weights, biases])?) {
                b.output(name, gradient.ok_or_else(|| Error::internal("a head's loss has no gradient"))?)?;
            }
            Ok(b.output("losses", losses)?)
        });
        let session = Session::new(job.request.device.clone());
        Ok(Some(Self { session, program, features, centre, scales, outputs, has_bias }))
    }

    fn count(&self) -> usize {
        self.features.rows.shape()[0]
    }

    fn zeros(&self) -> Vec<f32> {
        vec![0.0; (self.centre.len() + 1) * self.outputs]
    }

    /// Each sample's loss, and the gradient of the sum of those that are `counted`. A point is weights, then biases.
    fn evaluate(&mut self, point: &[f32], counted: &Tensor) -> Result<(Vec<f64>, Vec<f32>)> {
        let (weights, biases) = point.split_at(point.len() - self.outputs);
        let weights = Tensor::new([self.centre.len(), self.outputs], weights.to_vec())?;
        let (biases, Features { rows, targets, .. }) = (Tensor::vector(biases.to_vec()), &self.features);
        let inputs =
            [("weights", &weights), ("biases", &biases), ("rows", rows), ("targets", targets), ("counted", counted)];
        let outputs = self.session.run(&self.program, &inputs)?;
        Ok((outputs["losses"].to_vec(), [outputs["weights"].values::<f32>()?, outputs["biases"].values()?].concat()))
    }

    /// Fits all samples but those of one fold.
    fn fit(&mut self, start: Vec<f32>, penalty: f64, fold: Option<usize>) -> Result<Vec<f32>> {
        let is_held = |sample: usize| Some(sample % FOLDS) == fold;
        let counted = Tensor::from_fn([self.count()], |sample| f32::from(!is_held(sample)));
        let weights = start.len() - self.outputs;
        lbfgs::minimise(start, MAX_STEPS, |point| {
            let (losses, mut gradient) = self.evaluate(point, &counted)?;
            let mut value = losses.iter().enumerate().filter(|(sample, _)| !is_held(*sample)).map(|(_, x)| x).sum();
            if penalty == NO_WEIGHTS {
                gradient[..weights].fill(0.0);
                return Ok((value, gradient));
            }
            for (slope, &weight) in gradient[..weights].iter_mut().zip(point) {
                *slope += penalty as f32 * weight;
                value += 0.5 * penalty * f64::from(weight).powi(2);
            }
            Ok((value, gradient))
        })
    }

    /// Each sample's loss, with the weights multiplied by a gain.
    fn losses(&mut self, point: &[f32], gain: f32) -> Result<Vec<f64>> {
        let mut point = point.to_vec();
        let weights = point.len() - self.outputs;
        point[..weights].iter_mut().for_each(|weight| *weight *= gain);
        Ok(self.evaluate(&point, &Tensor::zeros(DType::F32, [self.count()]))?.0)
    }

    /// The mean loss of the best answer that is the same for all samples.
    pub fn constant_loss(&mut self) -> Result<f64> {
        let point = self.fit(self.zeros(), NO_WEIGHTS, None)?;
        Ok(mean(&self.losses(&point, 1.0)?))
    }

    /// Lowers the penalty for as long as that helps the samples that are held out.
    pub fn cross_validate(&mut self) -> Result<Validated> {
        let mut points = vec![self.zeros(); if self.count() < MANY { FOLDS } else { 1 }];
        let mut best = None::<Validated>;
        for penalty in PENALTIES {
            for (fold, point) in points.iter_mut().enumerate() {
                *point = self.fit(std::mem::take(point), penalty, Some(fold))?;
            }
            let own = self.with_best_gain(&points, penalty)?;
            if best.as_ref().is_none_or(|best| mean(&own.losses) < 0.99 * mean(&best.losses)) {
                best = Some(own);
            } else if penalty < 1.0 {
                // The stronger ones may all give much the same answer.
                break;
            }
        }
        best.ok_or_else(|| Error::internal("no penalty was tried"))
    }

    /// `points` were each fitted without the fold of their position.
    fn with_best_gain(&mut self, points: &[Vec<f32>], penalty: f64) -> Result<Validated> {
        let mut best = Validated { penalty, gain: 1.0, losses: Vec::new(), start: points[0].clone() };
        for gain in GAINS {
            let mut losses = Vec::new();
            for (fold, point) in points.iter().enumerate() {
                losses.extend(self.losses(point, gain)?.into_iter().skip(fold).step_by(FOLDS));
            }
            if !best.losses.is_empty() && mean(&losses) >= mean(&best.losses) {
                break;
            }
            (best.gain, best.losses) = (gain, losses);
        }
        Ok(best)
    }

    /// Fits all samples. Gives a row of weights for each output and the biases, both for the features as they came.
    pub fn finish(mut self, Validated { penalty, gain, start, .. }: Validated) -> Result<(Tensor, Tensor)> {
        let point = self.fit(start, penalty, None)?;
        let (width, outputs) = (self.centre.len(), self.outputs);
        let weight =
            |output: usize, input: usize| f64::from(gain * point[input * outputs + output]) / self.scales[input];
        let bias = |output: usize| {
            let shift: f64 = self.centre.iter().enumerate().map(|(input, centre)| weight(output, input) * centre).sum();
            f64::from(point[width * outputs + output]) * bias_gain(self.has_bias) - shift
        };
        Ok((Tensor::from_fn([outputs, width], |at| weight(at / width, at % width)), Tensor::from_fn([outputs], bias)))
    }
}

/// A bias is the weight of a constant feature. At about the size of the strongest others, it converges with them.
fn bias_gain(has_bias: bool) -> f64 {
    if has_bias { 0.3 } else { 0.0 }
}
