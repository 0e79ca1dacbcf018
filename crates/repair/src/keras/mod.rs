//! What TensorFlow's optimizer and tf2onnx leave of an untrained Keras model.
//!
//! They remove each addition of zeros and each multiplication by ones, and fold the rest of a BatchNorm into constants.

mod biases;
mod norms;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, WeightKind};

pub(crate) use biases::restore_biases;
pub(crate) use norms::restore_norms;

use crate::tables::uniform_value;

/// Operators between a layer and its bias that only move elements.
const MOVING: [&str; 6] = ["Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
/// How many nodes may lie between two parts of a layer.
const MAX_DISTANCE: usize = 8;

pub(crate) fn is_source_of(model: &Model) -> bool {
    ["tf2onnx", "keras2onnx"].contains(&model.proto().producer_name.as_str())
}

/// Whether the names around a convolution show that a BatchNorm was folded into it.
pub(crate) fn shows_folding(model: &Model, node: &NodeProto) -> bool {
    const MARKS: [&str; 4] = ["/batchnorm/", "/FusedBatchNorm", "/merged_input", "_fused_bn"];
    let mut names = node.input.iter().skip(1).chain(&node.output);
    is_source_of(model) && node.is("Conv") && names.any(|name| MARKS.iter().any(|mark| name.contains(mark)))
}

/// The layer that a node came from, such as `sequential/dense_1`.
fn layer_name(node: &NodeProto) -> &str {
    let name = node.label();
    name.rsplit_once('/').map_or(name, |(layer, _)| layer)
}

/// The value of all elements of a stored tensor, if they are equal.
fn uniform(model: &Model, name: &str) -> Option<f32> {
    uniform_value(&model.stored(name)?.to_tensor().ok()?.to_vec())
}

/// Whether training has moved any bias or scale. A layer that has none was then built without, unless it is new.
fn has_trained_vectors(model: &Model) -> bool {
    let is_read_by_layer = |name: &str| {
        let layers = ["Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm"];
        model.consumers(name).any(|node| node.is_any(&layers))
    };
    model.weights().iter().any(|weight| {
        let is_vector = weight.ty.count() > 1 && weight.ty.shape.iter().filter(|&&size| size > 1).count() == 1;
        let is_bias = is_vector && weight.kind == WeightKind::Trainable && is_read_by_layer(&weight.name);
        is_bias && uniform(model, &weight.name).is_none()
    })
}
