//! Convolutions and dense layers that onnxruntime fused with their activations.
//!
//! Taken apart, they are layers like any other: they get their BatchNorm back, and can be heads. onnxruntime fuses
//! them again whenever it loads the saved model.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, MICROSOFT_DOMAIN, Model};
use onnxfit_tensor::{DType, Tensor};

use crate::Result;
use crate::patch::Patch;

/// The first operator set in which Clip's bounds are inputs.
const BOUND_INPUTS_OPSET: i64 = 11;

/// The model with plain operators, and the labels of the fused ones.
pub(crate) fn take_apart(model: &Model) -> Result<(Model, Vec<String>)> {
    let (mut editor, mut nodes, mut fused) = (model.edit(), Vec::new(), Vec::new());
    for node in &model.graph().node {
        let plain = plain_nodes(model, &mut editor, node);
        fused.extend(plain.as_ref().map(|_| node.label().to_owned()));
        nodes.extend(plain.unwrap_or_else(|| vec![node.clone()]));
    }
    editor.graph_mut().node = nodes;
    Ok((editor.finish()?, fused))
}

fn plain_nodes(model: &Model, editor: &mut Editor, node: &NodeProto) -> Option<Vec<NodeProto>> {
    let layer = node.op_type.strip_prefix("Fused").filter(|layer| ["Conv", "Gemm"].contains(layer))?;
    if node.domain != MICROSOFT_DOMAIN || model.opset() == 0 {
        return None;
    }
    let dtype = model.stored(node.input.get(1)?).and_then(|weight| weight.ty()).map_or(DType::F32, |ty| ty.dtype);
    let mut plain = NodeProto { op_type: layer.to_owned(), domain: String::new(), ..node.clone() };
    plain.attribute.retain(|attribute| !attribute.name.starts_with("activation"));
    plain.input.truncate(if node.input.get(2).is_some_and(|bias| !bias.is_empty()) { 3 } else { 2 });

    let mut patch = Patch::new(editor, node);
    let mut value = patch.add(plain);
    if let Some(residual) = node.input.get(3).filter(|name| !name.is_empty()) {
        value = patch.op("Add", &[&value, residual]);
    }
    let mut last = node.fused_activation().unwrap_or_else(|| NodeProto::new("Identity", &[], &[]));
    last.input.push(value.clone());
    if last.is("Clip") && patch.opset() >= BOUND_INPUTS_OPSET {
        let bounds = std::mem::take(&mut last.attribute).into_iter().filter_map(|bound| bound.f);
        last.input.extend(bounds.map(|bound| patch.constant(&Tensor::full(dtype, [], bound.into()))));
    } else if last.is("HardSwish") {
        // Spelt so, it is legal before opset 14 too.
        let gate = patch.add(NodeProto::new("HardSigmoid", &[&value], &[]).with("alpha", 1f32 / 6.0));
        last = NodeProto::new("Mul", &[&value, &gate], &[]);
    }
    patch.node = NodeProto { name: node.name.clone(), output: node.output.clone(), ..last };
    Some(patch.finish())
}

/// Whether onnxruntime wrote the file. It lists all its operator sets there, and drops the exporter's notes.
pub(crate) fn is_optimised(model: &Model) -> bool {
    model.proto().opset_import.iter().any(|set| set.domain.starts_with(MICROSOFT_DOMAIN))
}

/// Whether the names of a layer's tensors show that onnxruntime, or `torch.export` before it, folded a BatchNorm in.
pub(crate) fn shows_folding(node: &NodeProto) -> bool {
    let [_, weight, bias] = &node.input[..] else { return false };
    weight.contains("ConvBnFusion_") || bias.strip_prefix(weight) == Some("_bias")
}
