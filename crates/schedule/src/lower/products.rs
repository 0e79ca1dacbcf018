//! Elementwise products that their only reader computes as it goes: a sum of them, or the update by a scaled gradient.
//!
//! The first is the gradient of a norm's scale or of a gate, or a squared norm. The second follows clipping.

use std::collections::HashSet;

use onnxfit_graph::{Binary, Graph, Node, Op, Reduce, Value};
use onnxfit_tensor::DType;

use crate::order::roots;
use crate::{Fusion, Target};

pub(super) fn absorbed(graph: &Graph, target: &dyn Target, uses: &[usize]) -> HashSet<Value> {
    // The factors are read later than the graph says, when a parameter may have been updated.
    let updated: HashSet<&str> = graph.updates().iter().map(|(name, _)| name.as_str()).collect();
    let roots = roots(graph);
    let is_stable = |x: Value| !matches!(&graph.producer(roots[x.index()]).op, Op::Parameter(name) if updated.contains(name.as_str()));
    let absorbed = |node: &Node| {
        let (product, is_sum) = match node.op {
            Op::Reduce { kind: Reduce::Sum, .. } if target.fuses(Fusion::SumOfProducts) => (node.inputs[0], true),
            Op::Update(_) if target.fuses(Fusion::ScaledUpdate) => (node.inputs[1], false),
            _ => return None,
        };
        let (source, ty) = (graph.producer(product), graph.ty(product));
        let (Op::Binary(Binary::Mul), &[x, y]) = (&source.op, &source.inputs[..]) else { return None };
        let fits = graph.ty(x) == ty
            && if is_sum { graph.ty(y) == ty } else { graph.ty(y).count() == 1 }
            && [x, y].into_iter().all(is_stable)
            && uses[product.index()] == 1
            && ty.dtype == DType::F32
            && ty.count() > 0
            && target.supports(&node.op, &graph.types(&node.inputs), &graph.types(&node.outputs));
        fits.then_some(product)
    };
    graph.nodes().iter().filter_map(absorbed).collect()
}

impl super::Lowering<'_> {
    /// The two factors of `value`, if its reader is to multiply them. If not, it is its own only factor.
    pub(super) fn factors(&self, value: Value) -> (Value, Option<Value>) {
        let inputs = &self.graph.producer(value).inputs;
        if self.products.contains(&value) { (inputs[0], Some(inputs[1])) } else { (value, None) }
    }
}
