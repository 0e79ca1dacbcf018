//! An embedding that also serves as the output layer, which exporters store a second time, transposed.

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Model, Weight, WeightKind};
use onnxfit_tensor::Tensor;

use crate::Result;
use crate::tables::uniform_value;

/// The model with each such copy computed from its embedding, and the names of the copies.
pub(crate) fn tie(model: &Model) -> Result<(Model, Vec<String>)> {
    let is_matrix = |weight: &Weight| weight.kind == WeightKind::Trainable && weight.ty.shape.len() == 2;
    let is_embedding = |weight: &Weight| {
        model.consumers(&weight.name).any(|node| node.is("Gather") && node.input.first() == Some(&weight.name))
    };
    let (embeddings, matrices): (Vec<_>, Vec<_>) =
        model.weights().into_iter().filter(is_matrix).partition(is_embedding);
    let mut editor = model.edit();
    let mut copies = Vec::new();
    for embedding in &embeddings {
        let fits = |matrix: &&Weight| {
            matrix.ty.dtype == embedding.ty.dtype && matrix.ty.shape.iter().eq(embedding.ty.shape.iter().rev())
        };
        let mut candidates = matrices.iter().filter(fits).peekable();
        if candidates.peek().is_none() {
            continue;
        }
        let expected = transposed(&model.tensor(&embedding.name)?);
        for Weight { name, .. } in candidates {
            let is_copy = model.tensor(name)?.bytes() == expected.bytes();
            if is_copy && uniform_value(&expected.to_vec()).is_none() && !copies.contains(name) {
                editor.remove_initializer(name);
                editor.remove_producer(name);
                editor.add_node(NodeProto::new("Transpose", &[&embedding.name], &[name]).with("perm", vec![1i64, 0]));
                copies.push(name.clone());
            }
        }
    }
    Ok((editor.finish()?, copies))
}

/// Stores the copies again, with their embeddings' present values.
pub(crate) fn store_copies(model: &Model, copies: &[String]) -> Result<Model> {
    let mut editor = model.edit();
    for copy in copies {
        // A new head has no use for the copy.
        let Some(node) = editor.remove_producer(copy) else { continue };
        let embedding = node.input.first().ok_or_else(|| model.refusal(format!("`{copy}` is no longer tied")))?;
        editor.push_initializer(TensorProto::new(copy, &transposed(&model.tensor(embedding)?)));
    }
    Ok(editor.finish()?)
}

fn transposed(matrix: &Tensor) -> Tensor {
    let (rows, columns, values) = (matrix.shape()[0], matrix.shape()[1], matrix.to_vec::<f64>());
    Tensor::from_fn([columns, rows], |index| values[index % rows * columns + index / rows]).cast(matrix.dtype())
}
