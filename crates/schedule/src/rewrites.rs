//! Rewrites that save passes over large tensors.

use std::collections::HashMap;

use onnxfit_graph::{
    Binary, Builder, Graph, Node, Op, Pass, Reduce, Result, SpelledOutActivation, SpelledOutNorm, Unary, Value, rewrite,
};

pub(super) fn apply(graph: &Graph) -> Result<Graph> {
    // By a spelled-out normalisation's standard deviation: its inverse, which the kernel gives.
    let mut inverses = HashMap::new();
    let mut renamed = HashMap::new();
    let rewritten = rewrite(graph, |b, node, inputs| {
        renamed.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        if let Some(SpelledOutActivation { kind, x, .. }) = SpelledOutActivation::ending_in(graph, node) {
            return Ok(Some(vec![b.unary(kind, renamed[&x])?]));
        }
        let replacement = match (&node.op, inputs) {
            (Op::Binary(Binary::Div), &[centred, deviation]) => match SpelledOutNorm::ending_in(graph, node) {
                Some(SpelledOutNorm { eps, .. }) => {
                    let results = b.apply(Op::Normalize { eps }, &b.producer(centred).inputs[..1])?;
                    inverses.insert(deviation, results[1]);
                    Some(results[0])
                }
                None => None,
            },
            (Op::Unary(Unary::Reciprocal), [deviation]) => inverses.get(deviation).copied(),
            (Op::Binary(Binary::ReluGrad), &[dy, y]) => gate_before_unpooling(b, &b.producer(dy), y)?,
            (Op::Reduce { kind: Reduce::Sum, axes }, &[x]) => sum_before_unpooling(b, &b.producer(x), axes)?,
            _ => None,
        };
        Ok(replacement.map(|value| vec![value]))
    })?;
    Pass::DeadCode.run(&rewritten)
}

/// A max pool's gradient reaches only its winners, whose values are the pooled ones. So the gradient of a ReLU before
/// the pool can be taken on the small side, and the large activation need not be kept.
fn gate_before_unpooling(b: &Builder, unpool: &Node, y: Value) -> Result<Option<Value>> {
    let (Op::MaxPoolGrad { window, .. }, &[dy, tap]) = (&unpool.op, &unpool.inputs[..]) else { return Ok(None) };
    let pool = b.producer(tap);
    if pool.op != Op::MaxPool(window.clone()) || pool.inputs != [y] {
        return Ok(None);
    }
    b.op(unpool.op.clone(), &[b.binary(Binary::ReluGrad, dy, pool.outputs[0])?, tap]).map(Some)
}

/// Unpooling only moves values within an image, so a bias's gradient can be summed on the small side too.
fn sum_before_unpooling(b: &Builder, unpool: &Node, axes: &[usize]) -> Result<Option<Value>> {
    let Op::MaxPoolGrad { window, shape } = &unpool.op else { return Ok(None) };
    let is_summed = |axis: usize| shape[axis + 2] == 1 || axes.contains(&(axis + 2));
    // A window that holds only padding would drop its value.
    let always_has_a_winner = |axis: usize| {
        window.dilations[axis] == 1
            && shape[axis + 2] > 0
            && window.pads_begin[axis].max(window.pads_end[axis]) < window.kernel[axis]
    };
    if !(0..window.rank()).all(|axis| is_summed(axis) && always_has_a_winner(axis)) {
        return Ok(None);
    }
    let axes = axes.iter().copied().filter(|&axis| axis < 2).chain(2..shape.len()).collect();
    b.op(Op::Reduce { kind: Reduce::Sum, axes }, &unpool.inputs[..1]).map(Some)
}
