//! Targets, graphs and answers, for the tasks that compare one output with each sample's target.

use onnxfit_data::{Batch, TARGET};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_tensor::{DType, Tensor};

use super::feed::{batch_shape, without_ones};
use crate::{Error, Inference, Network, Result, Targets};

/// The input that holds the targets, as a row for each sample.
pub const TARGETS: &str = "onnxfit::targets";
/// The output that holds each sample's logits or numbers.
pub const SCORES: &str = "scores";

/// Traces the scored output, or with `logits` what it is before its activation. Where there are targets, it leaves out
/// the samples that only fill a batch up to the model's fixed size.
pub fn forward(network: &Network, scope: &Scope, logits: bool, options: TraceOptions) -> Result<Value> {
    let counted = scope.find(TARGETS).or(scope.model_inputs().next().map(|(_, input)| input));
    network.forward(scope, counted.map_or(0, |value| scope.b.shape(value)[0]), logits, options)
}

/// A batch's target.
pub fn target_of(batch: &Batch) -> Result<&Tensor> {
    batch.target().ok_or_else(|| Error::input(format!("{} has no `{TARGET}`", batch.origin(0).path())))
}

/// The error for targets that cannot be compared with the output. Both shapes are those of one sample.
pub fn shape_error(batch: &Batch, network: &Network, output: &[usize], target: &[usize]) -> Error {
    let (file, name, output, target) = (batch.origin(0), network.output(), batch_shape(output), batch_shape(target));
    Error::input(format!(
        "the targets of {} have shape {target}, which does not fit the model's output `{name}` of shape {output}",
        file.path()
    ))
}

/// Refuses targets that do not have one value for each of the output's.
pub fn check_shapes(batch: &Batch, network: &Network, output: &[usize], target: &[usize]) -> Result<()> {
    if without_ones(output) == without_ones(target) { Ok(()) } else { Err(shape_error(batch, network, output, target)) }
}

/// The values of a batch's targets as the input [`TARGETS`], with a term of the loss for each. `fault` says what is
/// wrong with a value, if anything.
pub fn targets(
    batch: &Batch,
    values: Vec<f64>,
    dtype: DType,
    fault: impl Fn(f64) -> Option<String>,
) -> Result<Targets> {
    let overflow =
        |value: f64| (!(value as f32).is_finite()).then(|| format!("the target {value} is not a finite float32"));
    let first_fault =
        values.iter().enumerate().find_map(|(index, &value)| Some((index, fault(value).or(overflow(value))?)));
    if let Some((index, cause)) = first_fault {
        return Err(batch.origin(index * batch.len() / values.len()).error(cause).into());
    }
    let count = values.len();
    let tensor = Tensor::new([batch.len(), count / batch.len()], values)?.cast(dtype);
    Ok(Targets { tensors: vec![(TARGETS.into(), tensor)], count })
}

/// What `read` makes of each sample's [`SCORES`] and their shape.
///
/// Scores for each token leave out the padding, which depends on the rest of the batch.
pub fn each_sample<T>(inference: &Inference, read: impl Fn(&[f32], &[usize]) -> T) -> Result<Vec<T>> {
    let (scores, part) = (&inference.outputs[SCORES], &inference.part);
    let shape = &scores.shape()[1..];
    let samples = scores.values::<f32>()?.chunks(shape.iter().product()).take(part.len());
    let mask = part.get("attention_mask").filter(|mask| shape.len() == 2 && mask.shape()[1..] == shape[..1]);
    let Some(mask) = mask.map(Tensor::to_vec::<bool>) else {
        return Ok(samples.map(|scores| read(scores, shape)).collect());
    };
    let unpadded = |(scores, mask): (&[f32], &[bool])| {
        let tokens = scores.chunks(shape[1]).zip(mask).filter(|(_, is_token)| **is_token);
        let scores = Vec::from_iter(tokens.flat_map(|(scores, _)| scores).copied());
        read(&scores, &[scores.len() / shape[1], shape[1]])
    };
    Ok(samples.zip(mask.chunks(shape[0])).map(unpadded).collect())
}
