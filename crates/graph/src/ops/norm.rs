//! Normalisation over a batch, and over the last axis.

use onnxfit_tensor::TensorType;

use super::check::{self, Checked, Operands};
use crate::autodiff::{Backward, Gradients};
use crate::{Builder, Op, Result, Value};

/// The type of `x` and twice that of `vectors`, each of which must have an element per channel.
fn with_channel_vectors(x: &TensorType, vectors: &[&TensorType]) -> Checked<Vec<TensorType>> {
    check::float(x)?;
    check::min_rank(x, 2)?;
    let vector = TensorType::new(x.dtype, [x.shape[1]]);
    vectors.iter().try_for_each(|ty| check::same(ty, &vector))?;
    Ok(vec![x.clone(), vector.clone(), vector])
}

pub(super) fn batch_norm_types([x, scale, bias]: Operands<3>) -> Checked<Vec<TensorType>> {
    with_channel_vectors(x, &[scale, bias])
}

pub(super) fn batch_norm_gradient(eps: f64, cx: &Backward) -> Result<Gradients> {
    let operands = [cx.dy, cx.inputs[0], cx.inputs[1], cx.outputs[1], cx.outputs[2]];
    let gradients = cx.b.apply(Op::BatchNormGrad { eps }, &operands)?;
    cx.each(|index, _| Ok(gradients[index]))
}

pub(super) fn batch_norm_grad_types([dy, x, scale, mean, variance]: Operands<5>) -> Checked<Vec<TensorType>> {
    check::same(dy, x)?;
    with_channel_vectors(x, &[scale, mean, variance])
}

pub(super) fn normalize_types([x]: Operands<1>) -> Checked<Vec<TensorType>> {
    check::float(x)?;
    check::min_rank(x, 1)?;
    let mut inverse_std = x.clone();
    inverse_std.shape[x.shape.len() - 1] = 1;
    Ok(vec![x.clone(), inverse_std])
}

pub(super) fn normalize_gradient(rule: Op, cx: &Backward) -> Result<Gradients> {
    cx.each(|_, _| cx.b.op(rule.clone(), &[cx.dy, cx.outputs[0], cx.outputs[1]]))
}

pub(super) fn normalize_grad_type([dy, y, inverse_std]: Operands<3>) -> Checked {
    check::same(dy, y)?;
    check::same(inverse_std, &normalize_types([y])?[1])?;
    Ok(y.clone())
}

/// The twin of [`Op::RmsNormalize`].
pub(super) fn decomposed_rms(b: &Builder, eps: f64, x: Value) -> Result<Vec<Value>> {
    let inverse = b.reciprocal(b.sqrt(b.add_scalar(b.mean(b.square(x)?, &[b.rank(x) - 1])?, eps)?)?)?;
    Ok(vec![b.mul(x, inverse)?, inverse])
}

/// The twin of [`Op::RmsNormalizeGrad`].
pub(super) fn decomposed_rms_grad(b: &Builder, [dy, y, inverse]: [Value; 3]) -> Result<Value> {
    b.mul(b.sub(dy, b.mul(y, b.mean(b.mul(dy, y)?, &[b.rank(y) - 1])?)?)?, inverse)
}
