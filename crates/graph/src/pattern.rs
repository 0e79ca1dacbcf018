//! Walking back from a value, to match the nodes that make it.

use onnxfit_tensor::Tensor;

use crate::{Binary, Graph, Op, Value, reference};

/// A number may be computed from constants of up to so many elements, by up to so many nodes in a row. An export with
/// free sizes computes attention's scale from a shape.
const SMALL_CONSTANT: usize = 8;
const CONSTANT_DEPTH: usize = 8;

pub(crate) struct Walk<'a> {
    pub graph: &'a Graph,
    /// The values that have been matched.
    pub inner: Vec<Value>,
}

impl<'a> Walk<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, inner: Vec::new() }
    }

    pub fn op_of(&self, value: Value) -> &'a Op {
        &self.graph.producer(value).op
    }

    pub fn operands<const N: usize>(&mut self, value: Value, op: &Op) -> Option<[Value; N]> {
        let operands = Some(self.graph.producer(value)).filter(|node| node.op == *op)?.inputs[..].try_into().ok()?;
        self.inner.push(value);
        Some(operands)
    }

    pub fn number(&self, value: Value) -> Option<f64> {
        if self.graph.ty(value).count() == 1 {
            self.small_constant(value, CONSTANT_DEPTH)?.to_vec().pop()
        } else {
            None
        }
    }

    /// The number that a value has in every place.
    pub fn uniform(&self, value: Value) -> Option<f64> {
        let node = self.graph.producer(value);
        self.number(if let Op::Broadcast { .. } = node.op { node.inputs[0] } else { value })
    }

    fn small_constant(&self, value: Value, depth: usize) -> Option<Tensor> {
        let node = self.graph.producer(value);
        match &node.op {
            _ if self.graph.ty(value).count() > SMALL_CONSTANT => None,
            Op::Constant(tensor) => Some(tensor.clone()),
            Op::Input(_) | Op::Parameter(_) | Op::Host(_) => None,
            _ if depth == 0 || node.outputs.len() > 1 || node.inputs.len() > 3 => None,
            op => {
                let inputs = node.inputs.iter().map(|&input| self.small_constant(input, depth - 1));
                let inputs = inputs.collect::<Option<Vec<_>>>()?;
                reference::evaluate(op, &Vec::from_iter(&inputs), &self.graph.types(&node.outputs)).ok()?.pop()
            }
        }
    }

    /// Matches the node that makes `value`, whatever it is, and gives its operands.
    pub fn enter(&mut self, value: Value) -> &'a [Value] {
        self.inner.push(value);
        &self.graph.producer(value).inputs
    }

    /// Forgets what `try_match` has matched, if it fails.
    pub fn attempt<T>(&mut self, try_match: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let matched = self.inner.len();
        let found = try_match(self);
        self.inner.truncate(if found.is_some() { usize::MAX } else { matched });
        found
    }

    /// The operands of a `kind` node whose second, or else whose first if they commute, is a number.
    pub fn with_number(&mut self, value: Value, kind: Binary) -> Option<(Value, f64)> {
        let node = self.graph.producer(value);
        let sides = if matches!(kind, Binary::Add | Binary::Mul | Binary::Min | Binary::Max) { 2 } else { 1 };
        let with_side = |side: usize| Some((node.inputs[side], self.number(node.inputs[1 - side])?));
        let found = (0..sides).filter(|_| node.op == Op::Binary(kind)).find_map(with_side)?;
        self.inner.push(value);
        Some(found)
    }

    /// What `value` is a constant multiple of, and the factor: itself and 1, if nothing else.
    pub fn scaled(&mut self, value: Value) -> (Value, f64) {
        let quotient = self.with_number(value, Binary::Div).map(|(x, divisor)| (x, divisor.recip()));
        quotient.or_else(|| self.with_number(value, Binary::Mul)).unwrap_or((value, 1.0))
    }

    /// As [`Self::scaled`], for a finite factor other than zero that leaves the shape as it is.
    pub fn rescaled(&mut self, value: Value) -> (Value, f64) {
        let graph = self.graph;
        let fits = |&(x, factor): &(Value, f64)| factor.is_normal() && graph.shape(x) == graph.shape(value);
        self.attempt(|walk| Some(walk.scaled(value)).filter(fits)).unwrap_or((value, 1.0))
    }
}
