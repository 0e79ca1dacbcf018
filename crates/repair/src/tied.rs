//! An embedding that also serves as the output layer, which exporters store a second time, transposed.

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Model, Weight, WeightKind};
use onnxfit_tensor::{Tensor, TensorType};

use crate::Result;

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
        if model.stored(&embedding.name).and_then(TensorProto::uniform_value).is_some() {
            continue;
        }
        let expected = transposed(&model.tensor(&embedding.name)?)?;
        for Weight { name, .. } in candidates {
            if model.tensor(name)?.bytes() == expected.bytes() && !copies.contains(name) {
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
        editor.push_initializer(TensorProto::new(copy, &transposed(&model.tensor(embedding)?)?));
    }
    Ok(editor.finish()?)
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns, size) = (matrix.shape()[0], matrix.shape()[1], matrix.dtype().size());
    Tensor::filled_by(&TensorType::new(matrix.dtype(), [columns, rows]), |bytes| {
        for (index, element) in bytes.chunks_exact_mut(size).enumerate() {
            element.copy_from_slice(&matrix.bytes()[(index % rows * columns + index / rows) * size..][..size]);
        }
        Ok(())
    })
}
