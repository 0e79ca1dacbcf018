//! Refusing models whose weights are integers.

use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;

use crate::Result;

/// Parts of the names of the operators that quantizers write.
const MARKS: [&str; 7] = ["Dequantize", "DynamicQuantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention"];

pub(crate) fn refuse(model: &Model) -> Result<()> {
    let is_quantized =
        |node: &&NodeProto| MARKS.iter().any(|mark| node.op_type.contains(mark)) && model.function(node).is_none();
    let Some(node) = model.graph().node.iter().find(is_quantized) else { return Ok(()) };
    let reason = format!(
        "it is quantized (node `{}` is a {}), and integer weights cannot be trained; \
         use the float model that it was made from, and quantize the result",
        node.label(),
        node.op_type
    );
    Err(model.refusal(reason))
}
