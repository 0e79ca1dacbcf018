//! Scaled dot-product attention, and rotary positions.

use onnxfit_tensor::{DType, TensorType};

use super::check::{self, Checked, Operands};
use crate::autodiff::{Backward, Gradients};
use crate::{Builder, Op, Problem, Result, Value};

/// How attention weighs its keys. The steps are in the order of the fields.
///
/// Up to three masks follow the queries, keys and values: bools that say what is *visible*, a *bias*, and bools that say
/// what is *kept*. Each is `[batch, heads, queries, keys]`, where any size but the last may be 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Multiplies the dot products.
    pub scale: f64,
    /// Replaces the scores that are not visible, if there is such a mask.
    pub fill: Option<f64>,
    /// Whether a bias is added before the softmax.
    pub has_bias: bool,
    /// Whether weights that are NaN become zero, as those of a query that sees no key do.
    pub zeroes_nan: bool,
    /// Multiplies the weights that are kept, if there is such a mask. The others become zero, as in dropout.
    pub kept_scale: Option<f64>,
}

impl Attention {
    fn has_masks(&self) -> [bool; 3] {
        [self.fill.is_some(), self.has_bias, self.kept_scale.is_some()]
    }

    /// What is visible, the bias and what is kept, given those of them that there are.
    pub fn masks<T>(&self, given: impl IntoIterator<Item = T>) -> [Option<T>; 3] {
        let mut given = given.into_iter();
        self.has_masks().map(|is_there| if is_there { given.next() } else { None })
    }

    pub(super) fn output_type(&self, inputs: &[&TensorType]) -> Checked {
        let expected = 3 + self.has_masks().iter().filter(|&&is_there| is_there).count();
        if inputs.len() != expected {
            return Err(Problem::Arity { expected, got: inputs.len() });
        }
        inputs.iter().try_for_each(|ty| check::rank(ty, 4))?;
        let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
        let ([batch, heads, queries, width], [_, key_heads, keys, _]) = (sizes(&query.shape), sizes(&key.shape));
        check::float(query)?;
        check::groups(heads, key_heads)?;
        check::same(key, &TensorType::new(query.dtype, [batch, key_heads, keys, width]))?;
        check::same(value, &TensorType::new(query.dtype, [batch, key_heads, keys, value.shape[3]]))?;
        for (mask, dtype) in self.masks(&inputs[3..]).into_iter().zip([DType::Bool, query.dtype, DType::Bool]) {
            let Some(mask) = mask else { continue };
            let own = |axis: usize, size: usize| if mask.shape[axis] == 1 { 1 } else { size };
            check::same(mask, &TensorType::new(dtype, [own(0, batch), own(1, heads), own(2, queries), keys]))?;
        }
        Ok(TensorType::new(query.dtype, [batch, heads, queries, value.shape[3]]))
    }

    pub(super) fn gradient_types(&self, inputs: &[&TensorType]) -> Checked<Vec<TensorType>> {
        let (dy, operands) = inputs.split_first().ok_or(Problem::Arity { expected: 4, got: 0 })?;
        check::same(dy, &self.output_type(operands)?)?;
        Ok(operands[..3].iter().map(|&ty| ty.clone()).collect())
    }

    pub(super) fn gradient(&self, cx: &Backward) -> Result<Gradients> {
        let gradients = cx.b.apply(Op::AttentionGrad(*self), &[&[cx.dy], cx.inputs].concat())?;
        cx.each(|index, _| gradients.get(index).copied().ok_or_else(|| cx.no_gradient("Attention")))
    }

    /// The twin of [`Op::Attention`].
    pub(super) fn decomposed(&self, b: &Builder, inputs: &[Value]) -> Result<Value> {
        let weights = self.dropped(b, inputs, self.weights(b, inputs)?)?;
        grouped_product(b, weights, inputs[2])
    }

    /// The twin of [`Op::AttentionGrad`].
    pub(super) fn decomposed_gradient(&self, b: &Builder, dy: Value, inputs: &[Value]) -> Result<Vec<Value>> {
        let (query, key, value, weights) = (inputs[0], inputs[1], inputs[2], self.weights(b, inputs)?);
        let slopes = self.dropped(b, inputs, grouped_product(b, dy, b.matrix_transpose(value)?)?)?;
        let mut scores = b.mul(weights, b.sub(slopes, b.sum(b.mul(slopes, weights)?, &[3])?)?)?;
        if let [Some(&visible), ..] = self.masks(&inputs[3..]) {
            scores = b.mask(visible, scores)?;
        }
        let scores = b.mul_scalar(scores, self.scale)?;
        let over_queries =
            |left, right| b.op(Op::MatMul, &[b.matrix_transpose(grouped(b, left, key)?)?, grouped(b, right, key)?]);
        let dvalue = over_queries(self.dropped(b, inputs, weights)?, dy)?;
        Ok(vec![grouped_product(b, scores, key)?, over_queries(scores, query)?, dvalue])
    }

    fn weights(&self, b: &Builder, inputs: &[Value]) -> Result<Value> {
        let [visible, bias, _] = self.masks(inputs[3..].iter().copied());
        let mut scores = b.mul_scalar(grouped_product(b, inputs[0], b.matrix_transpose(inputs[1])?)?, self.scale)?;
        if let Some((visible, fill)) = visible.zip(self.fill) {
            scores = b.select(visible, scores, b.scalar_like(scores, fill))?;
        }
        let weights = b.softmax(bias.map_or(Ok(scores), |bias| b.add(scores, bias))?, 3)?;
        if !self.zeroes_nan {
            return Ok(weights);
        }
        b.select(b.unary(crate::Unary::IsNan, weights)?, b.scalar_like(weights, 0.0), weights)
    }

    fn dropped(&self, b: &Builder, inputs: &[Value], weights: Value) -> Result<Value> {
        let [.., kept] = self.masks(inputs[3..].iter().copied());
        kept.zip(self.kept_scale).map_or(Ok(weights), |(kept, scale)| b.mask(kept, b.mul_scalar(weights, scale)?))
    }
}

fn sizes(shape: &[usize]) -> [usize; 4] {
    shape.try_into().expect("the rank has been checked")
}

/// `x` with the rows of all the heads that share one head of `shared` in one matrix.
fn grouped(b: &Builder, x: Value, shared: Value) -> Result<Value> {
    let ([batch, heads, rows, columns], groups) = (sizes(&b.shape(x)), b.shape(shared)[1]);
    b.reshape(x, [batch, groups, heads / groups * rows, columns])
}

fn grouped_product(b: &Builder, x: Value, shared: Value) -> Result<Value> {
    let shape = [&b.shape(x)[..3], &b.shape(shared)[3..]].concat();
    b.reshape(b.op(Op::MatMul, &[grouped(b, x, shared)?, shared])?, shape)
}

pub(super) fn rotary_type([x, cos, sin]: Operands<3>) -> Checked {
    check::float(x)?;
    check::rank(x, 4)?;
    check::groups(x.shape[3], 2)?;
    for table in [cos, sin] {
        check::rank(table, 4)?;
        let size = |axis: usize| if axis < 3 && table.shape[axis] == 1 { 1 } else { x.shape[axis] };
        check::same(table, &TensorType::new(x.dtype, [0, 1, 2, 3].map(size)))?;
    }
    Ok(x.clone())
}

fn halves(b: &Builder, x: Value) -> Result<[Value; 2]> {
    let half = b.shape(x)[3] / 2;
    Ok([b.narrow(x, 3, 0, half)?, b.narrow(x, 3, half, half)?])
}

/// The transpose of a rotation is the rotation back.
pub(super) fn rotary_gradient(cx: &Backward) -> Result<Gradients> {
    let b = cx.b;
    cx.each(|index, _| {
        let [low, high] = if index == 0 { halves(b, cx.inputs[2])? } else { Err(cx.no_gradient("Rotary"))? };
        b.op(Op::Rotary, &[cx.dy, cx.inputs[1], b.neg(b.concat(&[high, low], 3)?)?])
    })
}

/// The twin of [`Op::Rotary`].
pub(super) fn decomposed_rotary(b: &Builder, [x, cos, sin]: [Value; 3]) -> Result<Value> {
    let [low, high] = halves(b, x)?;
    b.add(b.mul(x, cos)?, b.mul(b.concat(&[b.neg(high)?, low], 3)?, sin)?)
}
