//! A dense layer and the cross-entropy of its logits, which a large vocabulary makes too many to store.

use onnxfit_tensor::TensorType;

use super::check::{self, Checked};
use super::{matmul, softmax};
use crate::autodiff::{Backward, Gradients};
use crate::{Builder, Op, Problem, Result, Value};

/// The twin takes so many logits at a time, or else so many rows.
const CHUNK_LOGITS: usize = 1 << 25;
const CHUNK_ROWS: usize = 256;
/// Where the hidden states, the weights and the bias stand among the operands.
const DIFFERENTIABLE: [usize; 3] = [0, 1, 3];

pub(super) fn loss_type(smoothing: f64, inputs: &[&TensorType]) -> Checked {
    let (&[hidden, weights, target], bias @ ([] | [_])) = inputs.split_at(inputs.len().min(3)) else {
        return Err(Problem::Arity { expected: 4, got: inputs.len() });
    };
    let logits = matmul::matmul_type([hidden, weights])?;
    let loss = softmax::cross_entropy_type(smoothing, [&logits, target])?;
    bias.iter().try_for_each(|bias| check::same(bias, &TensorType::new(loss.dtype, [logits.shape[1]])))?;
    Ok(loss)
}

pub(super) fn gradient_types(smoothing: f64, wanted: [bool; 3], inputs: &[&TensorType]) -> Checked<Vec<TensorType>> {
    let (&dloss, operands) = inputs.split_first().ok_or(Problem::Arity { expected: 4, got: 0 })?;
    check::same(dloss, &loss_type(smoothing, operands)?)?;
    check::require(!wanted[2] || operands.len() == 4, || "there is no bias".into())?;
    let gradients = DIFFERENTIABLE.iter().zip(wanted).filter(|(_, wanted)| *wanted).map(|(&at, _)| operands[at]);
    Ok([dloss].into_iter().chain(gradients).cloned().collect())
}

pub(super) fn gradient(smoothing: f64, cx: &Backward) -> Result<Gradients> {
    let wanted = DIFFERENTIABLE.map(|at| cx.wanted.get(at) == Some(&true));
    let results = cx.b.apply(Op::LinearCrossEntropyGrad { smoothing, wanted }, &[&[cx.dy], cx.inputs].concat())?;
    cx.each(|index, _| Ok(results[cx.wanted[..=index].iter().filter(|&&wanted| wanted).count()]))
}

/// The twin of either operation. Only the gradient has a `dloss`.
pub(super) fn decomposed(
    b: &Builder,
    smoothing: f64,
    inputs: &[Value],
    backward: Option<(Value, [bool; 3])>,
) -> Result<Vec<Value>> {
    let (weights, rows) = (inputs[1], b.count(inputs[2]));
    let chunks = rows.div_ceil(CHUNK_ROWS.max(CHUNK_LOGITS / b.shape(weights)[1].max(1))).max(1);
    let (mut losses, mut dhidden, mut sums) = (Vec::new(), Vec::new(), [None; 2]);
    for chunk in 0..chunks {
        let (start, end) = (rows * chunk / chunks, rows * (chunk + 1) / chunks);
        let part = |x| b.narrow(x, 0, start, end - start);
        let (hidden, target) = (part(inputs[0])?, part(inputs[2])?);
        let product = b.op(Op::MatMul, &[hidden, weights])?;
        let logits = inputs.get(3).map_or(Ok(product), |&bias| b.add(product, bias))?;
        losses.push(b.op(Op::CrossEntropy { smoothing }, &[logits, target])?);
        let Some((dloss, wanted)) = backward else { continue };
        let dlogits = b.op(Op::CrossEntropyGrad { smoothing }, &[part(dloss)?, logits, target])?;
        if wanted[0] {
            dhidden.push(b.op(Op::MatMul, &[dlogits, b.matrix_transpose(weights)?])?);
        }
        let dweights = wanted[1].then(|| b.op(Op::MatMul, &[b.matrix_transpose(hidden)?, dlogits]));
        let dbias = wanted[2].then(|| b.sum_to(dlogits, &b.shape(inputs[3])));
        for (sum, share) in sums.iter_mut().zip([dweights, dbias]) {
            let Some(share) = share.transpose()? else { continue };
            *sum = Some(sum.map_or(Ok(share), |earlier| b.add(earlier, share))?);
        }
    }
    let joined = [losses, dhidden].into_iter().filter(|parts| !parts.is_empty()).map(|parts| b.concat(&parts, 0));
    joined.chain(sums.into_iter().flatten().map(Ok)).collect()
}
