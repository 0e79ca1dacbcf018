//! Computing an activation's inner values again in the backward pass, instead of keeping them.
//!
//! Mish, say, decomposes into several nodes whose results its gradient reads. Writing those out and reading them back
//! takes longer than a second run of the chain, and several times the memory of its one input.

use std::collections::HashMap;

use onnxfit_graph::{Binary, Builder, Graph, Op, Result, Value, rewrite};

use super::order::is_view;

/// The most nodes that are repeated for one value, counting a shared one each time.
const MAX_NODES: usize = 16;

/// A value that a few elementwise nodes make from one tensor of its size.
#[derive(Clone, Copy)]
struct Derivation {
    source: Value,
    nodes: usize,
}

pub(super) fn is_elementwise(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Where | Op::Cast(_))
}

pub(super) fn apply(graph: &Graph) -> Result<Graph> {
    let derivations = derivations(graph);
    let mut state = Recomputation { graph, derivations, renamed: HashMap::new(), at_hand: HashMap::new() };
    rewrite(graph, |b, node, inputs| {
        state.renamed.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        if !is_elementwise(&node.op) {
            // Chains end at each kernel, so what they made before it would have to be stored.
            if !node.op.is_leaf() && !is_view(&node.op) {
                state.at_hand.clear();
            }
            return Ok(None);
        }
        state.compute(b, node.outputs[0]).map(|value| Some(vec![value]))
    })
}

/// By value: how it is made again, unless it is in memory anyway or needs more than one large operand.
fn derivations(graph: &Graph) -> Vec<Option<Derivation>> {
    let mut is_stored = vec![false; graph.value_count()];
    graph.results().for_each(|value| is_stored[value.index()] = true);
    for node in graph.nodes() {
        let is_chained = |input: Value| is_elementwise(&node.op) && graph.shape(input) == graph.shape(node.outputs[0]);
        node.inputs.iter().filter(|&&input| !is_chained(input)).for_each(|input| is_stored[input.index()] = true);
    }
    // A product adds its bias for nothing, and then stores that sum in place of its own result.
    let uses = graph.use_counts();
    let is_only_use_of_product = |&operand: &Value| {
        let mut chain = std::iter::successors(Some(operand), |&value| {
            Some(graph.producer(value)).filter(|node| matches!(node.op, Op::Reshape { .. })).map(|node| node.inputs[0])
        });
        let end = chain.find(|&value| uses[value.index()] != 1 || graph.producer(value).op == Op::MatMul);
        end.is_some_and(|value| uses[value.index()] == 1)
    };
    for node in graph.nodes().iter().filter(|node| node.op == Op::Binary(Binary::Add)) {
        is_stored[node.outputs[0].index()] |= node.inputs.iter().any(is_only_use_of_product);
    }
    let mut derivations: Vec<Option<Derivation>> = vec![None; graph.value_count()];
    for node in graph.nodes().iter().filter(|node| is_elementwise(&node.op) && !is_stored[node.outputs[0].index()]) {
        let large = node.inputs.iter().filter(|&&input| graph.ty(input).count() == graph.ty(node.outputs[0]).count());
        let parts: Vec<_> =
            large.map(|&input| derivations[input.index()].unwrap_or(Derivation { source: input, nodes: 0 })).collect();
        let nodes = 1 + parts.iter().map(|part| part.nodes).sum::<usize>();
        let has_one_source = |first: &&Derivation| parts.iter().all(|part| part.source == first.source);
        let source = parts.first().filter(has_one_source).filter(|_| nodes <= MAX_NODES);
        derivations[node.outputs[0].index()] = source.map(|part| Derivation { source: part.source, nodes });
    }
    derivations
}

struct Recomputation<'a> {
    graph: &'a Graph,
    derivations: Vec<Option<Derivation>>,
    /// The new value of each old one that has been read.
    renamed: HashMap<Value, Value>,
    /// The old values that have been computed since the last kernel.
    at_hand: HashMap<Value, Value>,
}

impl Recomputation<'_> {
    /// Adds the elementwise node that makes `value`, after those of its operands that were not kept.
    fn compute(&mut self, b: &Builder, value: Value) -> Result<Value> {
        let node = self.graph.producer(value);
        let operand = |&input: &Value| match self.at_hand.get(&input) {
            Some(&known) => Ok(known),
            None if self.derivations[input.index()].is_some() => self.compute(b, input),
            None => Ok(self.renamed[&input]),
        };
        let operands = node.inputs.iter().map(operand).collect::<Result<Vec<_>>>()?;
        let result = b.op(node.op.clone(), &operands)?;
        self.at_hand.insert(value, result);
        Ok(result)
    }
}
