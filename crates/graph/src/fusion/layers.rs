//! RMSNorm, rotary positions, and the scale of a low-rank adapter.

use super::{Fusion, Rename, with_four_axes};
use crate::pattern::Walk;
use crate::{Binary, Builder, Graph, Node, Op, SpelledOutNorm, Unary, Value};

/// A product is thin if it has at most so many terms, and so many times as many columns.
const THIN_TERMS: usize = 128;
const THIN_RATIO: usize = 4;

/// `x / sqrt(mean(x^2) + eps)` along the last axis, or `x` times the inverse of that root.
pub(super) fn rms_norm(graph: &Graph, last: &Node) -> Option<Fusion> {
    let with_x_at = |side: usize| {
        let (mut walk, x, other) = (Walk::new(graph), last.inputs[side], last.inputs[1 - side]);
        let padded = match last.op {
            Op::Binary(Binary::Mul) => under_inverse_root(&mut walk, other)?,
            _ if side == 0 && SpelledOutNorm::ending_in(graph, last).is_none() => {
                walk.operands::<1>(other, &Op::Unary(Unary::Sqrt))?[0]
            }
            _ => return None,
        };
        let (mean, eps) = walk.with_number(padded, Binary::Add)?;
        let squares = walk.averaged(mean)?;
        let fits =
            walk.operands(squares, &Op::Binary(Binary::Mul))? == [x; 2] && graph.ty(last.outputs[0]) == graph.ty(x);
        let build = Box::new(move |b: &Builder, new: Rename| b.op(Op::RmsNormalize { eps }, &[new(x)]));
        fits.then(|| Fusion { skipped: walk.inner, private: vec![squares], fixed: Vec::new(), build })
    };
    (0..2).find_map(with_x_at)
}

/// The `x` of `1 / sqrt(x)`.
fn under_inverse_root(walk: &mut Walk, value: Value) -> Option<Value> {
    let root = match walk.op_of(value) {
        Op::Binary(Binary::Pow) => return walk.with_number(value, Binary::Pow).filter(|x| x.1 == -0.5).map(|x| x.0),
        Op::Unary(Unary::Reciprocal) => walk.enter(value)[0],
        _ => walk.operands(value, &Op::Binary(Binary::Div)).filter(|&[one, _]| walk.number(one) == Some(1.0))?[1],
    };
    Some(walk.operands::<1>(root, &Op::Unary(Unary::Sqrt))?[0])
}

/// `x * cos + concat(-high, low) * sin`, where `low` and `high` are the halves of `x` along its last axis.
pub(super) fn rotary(mut walk: Walk, result: Value) -> Option<Fusion> {
    let (graph, shape) = (walk.graph, walk.graph.shape(result));
    let (axis, half) = (shape.len().checked_sub(1).filter(|&axis| axis < 4)?, shape[shape.len() - 1] / 2);
    let half_from = |start: usize| {
        let (mut starts, mut shape) = (vec![0; axis + 1], shape.to_vec());
        (starts[axis], shape[axis]) = (start, half);
        Op::Slice { starts, steps: vec![1; axis + 1], shape }
    };
    let terms: [Value; 2] = walk.operands(result, &Op::Binary(Binary::Add))?;
    let factors =
        [walk.operands::<2>(terms[0], &Op::Binary(Binary::Mul))?, walk.operands(terms[1], &Op::Binary(Binary::Mul))?];
    let with_turn_at = |walk: &mut Walk, [term, side]: [usize; 2]| {
        let [negated, low] = walk.operands(factors[term][side], &Op::Concat { axis })?;
        let [high] = walk.operands(negated, &Op::Unary(Unary::Neg))?;
        let [x] = walk.operands(low, &half_from(0))?;
        let cos = factors[1 - term][1 - factors[1 - term].iter().position(|&factor| factor == x)?];
        let tables = [cos, factors[term][1 - side]];
        let fits = walk.operands(high, &half_from(half))? == [x]
            && graph.shape(x) == shape
            && tables.iter().all(|&table| graph.shape(table).last() == Some(&(2 * half)))
            && shape[axis] == 2 * half;
        fits.then_some((x, tables))
    };
    let places = [[1, 0], [1, 1], [0, 0], [0, 1]];
    let (x, [cos, sin]) = places.into_iter().find_map(|place| walk.attempt(|walk| with_turn_at(walk, place)))?;
    let build = move |b: &Builder, new: Rename| {
        let operands = [with_four_axes(b, new(x))?, with_four_axes(b, new(cos))?, with_four_axes(b, new(sin))?];
        b.reshape(b.op(Op::Rotary, &operands)?, b.shape(new(x)))
    };
    Some(Fusion { skipped: walk.inner, private: terms.into(), fixed: vec![cos, sin], build: Box::new(build) })
}

/// A multiple of a thin product, such as LoRA's second. Scaling its small operand instead saves a pass over the result,
/// and lets the sum after it become the product's epilogue.
pub(super) fn scaled_thin_product(mut walk: Walk, result: Value) -> Option<Fusion> {
    let (mut product, factor) = walk.rescaled(result);
    while let Op::Reshape { .. } = walk.op_of(product) {
        product = walk.enter(product)[0];
    }
    let [left, right] = walk.operands(product, &Op::MatMul)?;
    let (&[terms, columns], shape) = (walk.graph.shape(right), walk.graph.shape(result).to_vec()) else { return None };
    let build = Box::new(move |b: &Builder, new: Rename| {
        b.reshape(b.op(Op::MatMul, &[b.mul_scalar(new(left), factor)?, new(right)])?, &shape[..])
    });
    let is_thin = (1..=THIN_TERMS).contains(&terms) && THIN_RATIO * terms <= columns;
    is_thin.then(|| Fusion { private: walk.inner.clone(), skipped: walk.inner, fixed: Vec::new(), build })
}
