//! Computing ahead what depends on constants only.

use std::collections::HashMap;

use onnxfit_tensor::{Tensor, TensorType};

use crate::budget::{Budget, bytes, work};
use crate::{Graph, Node, Op, Result, Value, reference, rewrite};

/// A constant may always grow to this many elements by folding.
const SMALL_CONSTANT: usize = 1024;

/// The nodes to compute, in order.
struct Plan<'a> {
    nodes: Vec<&'a Node>,
    /// By value: an earlier one that is computed alike, or else itself. An unrolled loop repeats its constants.
    first: Vec<Value>,
}

impl<'a> Plan<'a> {
    fn new(graph: &'a Graph) -> Self {
        let mut plan = Self { nodes: Vec::new(), first: Vec::with_capacity(graph.value_count()) };
        let (mut is_known, mut seen) = (Vec::with_capacity(graph.value_count()), HashMap::new());
        let count = |values: &[Value]| values.iter().map(|&value| graph.ty(value).count()).sum::<usize>();
        for node in graph.nodes() {
            let folds = !node.op.is_leaf()
                && node.inputs.iter().all(|input| is_known[input.index()])
                && count(&node.outputs) <= count(&node.inputs).max(SMALL_CONSTANT);
            let mut first = node;
            if folds && count(&node.inputs) > SMALL_CONSTANT {
                let inputs = Vec::from_iter(node.inputs.iter().map(|&input| plan.key(graph, input)));
                first = *seen.entry((format!("{:?}", node.op), inputs)).or_insert(node);
            }
            plan.nodes.extend(Some(node).filter(|&node| folds && std::ptr::eq(node, first)));
            plan.first.extend(&first.outputs);
            is_known.resize(plan.first.len(), folds || matches!(node.op, Op::Constant(_)));
        }
        plan
    }

    /// Tells an operand from others. Each iteration of a loop has its own copy of a small constant.
    fn key(&self, graph: &'a Graph, value: Value) -> Result<Value, (TensorType, &'a [u8])> {
        match &graph.producer(value).op {
            Op::Constant(tensor) if tensor.count() <= SMALL_CONSTANT => Err((tensor.ty(), tensor.bytes())),
            _ => Ok(self.first[value.index()]),
        }
    }

    /// By value: how many of the plan's nodes read it, and one more if the rest of the graph does.
    fn readers(&self, graph: &Graph) -> Vec<usize> {
        let mut is_planned = vec![false; graph.value_count()];
        let mut readers = vec![0; graph.value_count()];
        for node in &self.nodes {
            node.outputs.iter().for_each(|output| is_planned[output.index()] = true);
        }
        let stays = |node: &&Node| !is_planned[self.first[node.outputs[0].index()].index()];
        for value in
            graph.nodes().iter().filter(stays).flat_map(|node| node.inputs.iter().copied()).chain(graph.results())
        {
            readers[self.first[value.index()].index()] = 1;
        }
        self.nodes.iter().flat_map(|node| self.inputs(node)).for_each(|input| readers[input.index()] += 1);
        readers
    }

    fn inputs(&self, node: &'a Node) -> impl Iterator<Item = Value> {
        node.inputs.iter().map(|input| self.first[input.index()])
    }

    /// Refuses a plan that is past the budget, before any of it is computed.
    fn check(&self, graph: &Graph) -> Result<()> {
        let (mut budget, mut readers, mut held) = (Budget::default(), self.readers(graph), 0.0);
        let is_stored = |value: Value| graph.producer(value).op.is_leaf();
        let stored = graph.nodes().iter().filter(|node| matches!(node.op, Op::Constant(_)));
        stored.for_each(|node| budget.earn(graph, node.outputs[0], false));
        for node in &self.nodes {
            held += node.outputs.iter().map(|&output| bytes(graph, output)).sum::<f64>();
            budget.spend(work(graph, node), held).map_err(|problem| graph.error_at(node, problem))?;
            for input in self.inputs(node).filter(|&input| !is_stored(input)) {
                readers[input.index()] -= 1;
                held -= if readers[input.index()] == 0 { bytes(graph, input) } else { 0.0 };
            }
        }
        Ok(())
    }

    /// The results that the rest of the graph reads. The others are dropped as soon as they have been used.
    fn run(&self, graph: &Graph) -> HashMap<Value, Tensor> {
        let (mut results, mut readers) = (HashMap::new(), self.readers(graph));
        for node in &self.nodes {
            let known = |input: Value| match &graph.producer(input).op {
                Op::Constant(tensor) => Some(tensor),
                _ => results.get(&input),
            };
            let inputs: Option<Vec<&Tensor>> = self.inputs(node).map(known).collect();
            // A node that fails stays, with its operands, so that a run reports it just as it would without this pass.
            let computed =
                inputs.and_then(|inputs| reference::evaluate(&node.op, &inputs, &graph.types(&node.outputs)).ok());
            let Some(computed) = computed else { continue };
            results.extend(node.outputs.iter().copied().zip(computed));
            for input in self.inputs(node) {
                readers[input.index()] -= 1;
                if readers[input.index()] == 0 {
                    results.remove(&input);
                }
            }
        }
        results
    }
}

pub(super) fn fold_constants(graph: &Graph) -> Result<Graph> {
    let plan = Plan::new(graph);
    plan.check(graph)?;
    let results = plan.run(graph);
    // Nothing reads a node that was computed and dropped, so it is dead code.
    rewrite(graph, |b, node, inputs| {
        let result = |output: &Value| results.get(&plan.first[output.index()]);
        if !node.outputs.iter().any(|output| result(output).is_some()) {
            return Ok(None);
        }
        let outputs = node.outputs.iter().zip(b.apply(node.op.clone(), inputs)?);
        Ok(Some(outputs.map(|(old, new)| result(old).map_or(new, |tensor| b.constant(tensor.clone()))).collect()))
    })
}
