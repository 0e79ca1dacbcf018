//! Moving a trained model's BatchNorm statistics to new data, with no change in what it computes.
//!
//! Training normalises by each batch's statistics. On data unlike the model's own, that alone would change every
//! feature at the first step. So the stored statistics become the new data's, and the scale and the bias make up for it.

use onnxfit_onnx::Model;
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;

use crate::Result;
use crate::batchnorm::EPSILON;
use crate::moments::{Moments, measure};

/// Recentres the layers for whose stored mean `is_wanted` holds. `batches` is called only if there are any.
pub fn recentred(
    model: &Model,
    is_wanted: impl Fn(&str) -> bool,
    batches: impl FnOnce() -> Result<Vec<Vec<(String, Tensor)>>>,
    session: &SessionOptions,
) -> Result<Model> {
    let is_own = |name: &String| model.stored(name).is_some() && model.consumers(name).count() == 1;
    let norms = model.graph().node.iter().filter(|node| node.is("BatchNormalization") && node.input.len() == 5);
    let norms = Vec::from_iter(norms.filter(|node| node.input[1..].iter().all(is_own) && is_wanted(&node.input[3])));
    if norms.is_empty() {
        return Ok(model.clone());
    }
    let inputs = norms.iter().map(|node| node.input[0].clone()).collect();
    let (measured, mut changed) = (measure(model, inputs, &batches()?, session)?, Vec::new());
    for (node, channels) in norms.iter().zip(measured) {
        let stored = node.input[1..].iter().map(|name| Ok(model.tensor(name)?.to_vec::<f64>()));
        let mut stored = stored.collect::<Result<Vec<_>>>()?;
        if stored.iter().any(|values| values.len() != channels.len()) || !channels.iter().all(Moments::has_spread) {
            continue;
        }
        let epsilon = node.float("epsilon").map_or(EPSILON, f64::from);
        for (at, new) in channels.iter().enumerate() {
            let [scale, bias, mean, variance] = [0, 1, 2, 3].map(|role| stored[role][at]);
            let gain = scale / (variance + epsilon).sqrt();
            let values =
                [gain * (new.variance + epsilon).sqrt(), bias + gain * (new.mean - mean), new.mean, new.variance];
            stored.iter_mut().zip(values).for_each(|(stored, value)| stored[at] = value);
        }
        changed.extend(node.input[1..].iter().zip(stored.into_iter().map(Tensor::vector)));
    }
    Ok(model.with_weights(changed)?)
}
