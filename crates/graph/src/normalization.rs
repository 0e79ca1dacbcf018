//! Recognising a layer normalisation that is spelled out, as every export below opset 17 has it.

use crate::pattern::Walk;
use crate::{Binary, Graph, Node, Op, Reduce, Unary, Value};

/// `(x - mean(x)) / sqrt(mean((x - mean(x))^2) + eps)` along the last axis, which is [`Op::Normalize`].
#[derive(Clone, Debug)]
pub struct SpelledOutNorm {
    /// What is normalised.
    pub x: Value,
    /// What is added to the variance.
    pub eps: f64,
    /// The values between `x` and the quotient.
    pub inner: Vec<Value>,
}

impl SpelledOutNorm {
    /// The normalisation whose last node is `quotient`, if there is one.
    pub fn ending_in(graph: &Graph, quotient: &Node) -> Option<Self> {
        let (Op::Binary(Binary::Div), &[centred, deviation]) = (&quotient.op, &quotient.inputs[..]) else {
            return None;
        };
        let mut walk = Walk::new(graph);
        let [x, mean] = walk.operands(centred, &Op::Binary(Binary::Sub))?;
        let [padded] = walk.operands(deviation, &Op::Unary(Unary::Sqrt))?;
        let [variance, eps] = walk.operands(padded, &Op::Binary(Binary::Add))?;
        let squares = walk.averaged(variance)?;
        let fits = walk.averaged(mean)? == x
            && walk.operands(squares, &Op::Binary(Binary::Mul))? == [centred; 2]
            && graph.ty(quotient.outputs[0]) == graph.ty(x);
        fits.then_some(Self { x, eps: walk.number(eps)?, inner: walk.inner })
    }
}

impl Walk<'_> {
    /// What `mean` is the mean of, along the last axis.
    pub(crate) fn averaged(&mut self, mean: Value) -> Option<Value> {
        let [sum, factor] = self.operands(mean, &Op::Binary(Binary::Mul))?;
        let last = self.graph.shape(sum).len().checked_sub(1)?;
        let [terms] = self.operands(sum, &Op::Reduce { kind: Reduce::Sum, axes: vec![last] })?;
        ((self.number(factor)? * self.graph.shape(terms)[last] as f64 - 1.0).abs() < 1e-6).then_some(terms)
    }
}
