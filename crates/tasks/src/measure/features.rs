//! What a network's head reads, with the weights as they are.

use onnxfit_data::Batch;
use onnxfit_engine::Computation;
use onnxfit_onnx::{Mode, TraceOptions};
use onnxfit_runtime::Session;
use onnxfit_tensor::{Tensor, borrowed};

use crate::shared::feed::parts;
use crate::shared::head::Head;
use crate::shared::scores::{SCORES, TARGETS};
use crate::{Adapted, Job, Result};

const FEATURES: &str = "features";

/// A row of features and a row of targets for each sample.
pub(super) struct Features {
    pub rows: Tensor,
    pub targets: Tensor,
    /// The shape of one sample's output.
    pub output: Vec<usize>,
}

/// Runs a network up to its head.
pub(super) struct Extractor<'a> {
    adapted: &'a Adapted,
    pub head: Head,
    session: Session,
    forward: Computation,
}

impl<'a> Extractor<'a> {
    /// `None` unless the task compares the output of a head with each sample's target.
    pub fn new(job: &Job, adapted: &'a Adapted) -> Result<Option<Self>> {
        let Adapted { network, model: task, .. } = adapted;
        let is_squashed = task.has_real_targets() && network.activation().is_some();
        let Some(head) = Head::find(network).ok().filter(|_| task.head_loss().is_some() && !is_squashed) else {
            return Ok(None);
        };
        let (traced, layer) = (network.clone(), head.clone());
        let forward = Computation::forward(move |scope| {
            let names = [layer.input(&traced), traced.logits().to_owned()];
            let (b, trace) = (scope.b, traced.trace(scope, TraceOptions::new().mode(Mode::Inference), &names)?);
            let (features, rows) =
                (trace.value(&names[0])?, scope.model_inputs().next().map_or(1, |(_, x)| b.shape(x)[0]));
            let features =
                if layer.is_convolution() { b.move_axis(features, 1, b.rank(features) - 1)? } else { features };
            // A head at each position that is averaged afterwards is a head on the average.
            let positions = b.ty(features).count() / (rows * layer.inputs());
            let is_whole = positions * rows * layer.inputs() == b.ty(features).count() && positions > 0;
            let pooled = || b.mean(b.reshape(features, [rows, positions, layer.inputs()])?, &[1]);
            b.output(FEATURES, if is_whole { pooled()? } else { b.constant(Tensor::scalar(0f32)) })?;
            Ok(b.output(SCORES, trace.value(&names[1])?)?)
        });
        Ok(Some(Self { adapted, head, session: network.session(job.request.device.clone())?, forward }))
    }

    /// `None` if there are no samples, or the output is more than the head's answer for each sample's features.
    pub fn run(&mut self, batches: impl Iterator<Item = Result<Batch>>) -> Result<Option<Features>> {
        let Adapted { network, model: task, .. } = self.adapted;
        let (mut rows, mut targets, mut first) = (Vec::new(), Vec::new(), None);
        for batch in batches {
            for part in parts(&batch?, network.fixed_batch()) {
                let inputs = network.feed(&part)?;
                let wanted =
                    task.targets(network, &part, &inputs)?.tensors.into_iter().find(|(name, _)| name == TARGETS);
                let outputs = self.forward.run(&mut self.session, &borrowed(&inputs))?;
                let features = outputs[FEATURES].values::<f32>()?.get(..part.len() * self.head.inputs());
                let Some((features, (_, wanted))) = features.zip(wanted) else { return Ok(None) };
                if first.is_none() {
                    let output = network.output_shape_for(&inputs)?;
                    let is_one_answer = output.iter().product::<usize>() == self.head.outputs();
                    if !is_one_answer || !self.gives(features, outputs[SCORES].values()?)? {
                        return Ok(None);
                    }
                    first = Some((output, wanted.dtype()));
                }
                rows.extend_from_slice(features);
                targets.extend(wanted.to_vec::<f64>());
            }
        }
        let Some((output, dtype)) = first.filter(|_| rows.iter().all(|value| value.is_finite())) else {
            return Ok(None);
        };
        let count = rows.len() / self.head.inputs();
        let targets = Tensor::new([count, targets.len() / count], targets)?.cast(dtype);
        Ok(Some(Features { rows: Tensor::new([count, self.head.inputs()], rows)?, targets, output }))
    }

    /// Whether the head alone makes these logits of the first sample's features.
    fn gives(&self, features: &[f32], logits: &[f32]) -> Result<bool> {
        let (rows, biases) = self.head.values(&self.adapted.network)?;
        let agrees = |((row, bias), &logit): ((&[f64], f64), &f32)| {
            let terms = row.iter().zip(features).map(|(weight, &feature)| weight * f64::from(feature));
            let (sum, size) = terms.fold((bias, bias.abs()), |(sum, size), term| (sum + term, size + term.abs()));
            (sum - f64::from(logit)).abs() <= 1e-4 * size
        };
        Ok(rows.chunks(self.head.inputs()).zip(biases).zip(logits).all(agrees))
    }
}
