//! Raising an old classifier to the operator set that a pyramid and its decoding need.

use onnxfit_onnx::{Editor, Model};
use onnxfit_tensor::DType;

use crate::Result;

/// Starts to edit a model whose floats have this type.
pub(super) fn edit(model: &Model, float: DType) -> Result<Editor> {
    model.edit_from_opset_11(float)?.ok_or_else(|| {
        model.refusal(format!("it has opset {}; convert it to 11 or later to detect with it", model.opset()))
    })
}
