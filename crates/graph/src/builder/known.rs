//! The values that are computed while a graph is built, because a shape or a branch depends on them.

use std::collections::{BTreeSet, HashMap, VecDeque};

use onnxfit_tensor::Tensor;

use crate::budget::{Budget, bytes, work};
use crate::{Graph, Op, Result, Value, reference};

/// A result with fewer elements is kept for good.
const LARGE: usize = 1 << 8;
/// The memory for large results that a later question may need again, as the state of a loop is.
const SPARE_BYTES: f64 = (1u64 << 26) as f64;

#[derive(Clone, Debug, Default)]
pub(super) struct Known {
    pub budget: Budget,
    tensors: HashMap<Value, Tensor>,
    /// The large results that no node is waiting for, oldest first, and their size.
    spare: VecDeque<Value>,
    spare_bytes: f64,
}

impl Known {
    pub fn assume(&mut self, graph: &Graph, value: Value, tensor: Tensor) {
        self.budget.earn(graph, value, true);
        self.tensors.insert(value, tensor);
    }

    /// The contents of a value, unless an input or a parameter that is not assumed lies behind it.
    pub fn evaluate(&mut self, graph: &Graph, value: Value) -> Result<Option<Tensor>> {
        let mut needed = BTreeSet::new();
        let mut pending = vec![value];
        while let Some(next) = pending.pop() {
            if self.tensors.contains_key(&next) || !needed.insert(graph.producer_index(next)) {
                continue;
            }
            let node = graph.producer(next);
            if matches!(node.op, Op::Input(_) | Op::Parameter(_)) {
                return Ok(None);
            }
            pending.extend(&node.inputs);
        }
        let nodes = Vec::from_iter(needed.into_iter().map(|index| &graph.nodes()[index]));
        // By step: the new large results that it is the last to need.
        let mut last_use = HashMap::new();
        for (step, node) in nodes.iter().enumerate().filter(|(_, node)| !node.op.is_leaf()) {
            for input in &node.inputs {
                last_use.entry(*input).and_modify(|last| *last = step);
            }
            let large = node.outputs.iter().filter(|&&output| graph.ty(output).count() >= LARGE);
            last_use.extend(large.filter(|output| !self.tensors.contains_key(output)).map(|&output| (output, step)));
        }
        last_use.remove(&value);
        let mut done = vec![Vec::new(); nodes.len()];
        last_use.into_iter().for_each(|(value, step)| done[step].push(value));
        done.iter_mut().for_each(|values| values.sort());

        // All is counted first, so that a refusal is quick and costs nothing.
        let (mut budget, mut held) = (self.budget.clone(), 0.0);
        let size = |values: &[Value]| values.iter().map(|&value| bytes(graph, value)).sum::<f64>();
        for (node, done) in nodes.iter().zip(&done).filter(|(node, _)| !node.op.is_leaf()) {
            held += size(&node.outputs);
            budget.spend(work(graph, node), held).map_err(|problem| graph.error_at(node, problem))?;
            held -= size(done);
        }
        self.budget = budget;

        // Earlier spare results may be operands, so only those from here on can go for now.
        let (earlier, limit) = (self.spare.len(), self.spare_bytes + SPARE_BYTES);
        for (node, done) in nodes.into_iter().zip(done) {
            let inputs: Vec<&Tensor> = node.inputs.iter().map(|input| &self.tensors[input]).collect();
            let results = reference::evaluate(&node.op, &inputs, &graph.types(&node.outputs));
            let results = results.map_err(|problem| graph.error_at(node, problem))?;
            self.tensors.extend(node.outputs.iter().copied().zip(results));
            self.spare_bytes += size(&done);
            self.spare.extend(done);
            self.forget(graph, earlier, limit);
        }
        let result = self.tensors.get(&value).cloned();
        self.forget(graph, 0, SPARE_BYTES);
        Ok(result)
    }

    /// Drops spare results from the `first` on, until all take at most `limit` bytes.
    fn forget(&mut self, graph: &Graph, first: usize, limit: f64) {
        while self.spare_bytes > limit
            && let Some(value) = self.spare.remove(first)
        {
            self.spare_bytes -= bytes(graph, value);
            self.tensors.remove(&value);
        }
    }
}
