//! Gathering elementwise nodes of one shape into chains.

use onnxfit_graph::{Node, Value};

use super::Lowering;
use crate::recompute::is_elementwise;
use crate::view::{Layout, permute};
use crate::{Chain, Instruction, Kernel, View};

/// Nodes that will run as one step.
#[derive(Default)]
pub(super) struct OpenChain {
    /// Values from outside, whose steps have been emitted.
    operands: Vec<Value>,
    results: Vec<Value>,
}

impl OpenChain {
    fn makes(&self, value: Value) -> bool {
        self.results.contains(&value)
    }

    fn len(&self) -> usize {
        self.operands.len() + self.results.len()
    }
}

impl Lowering<'_> {
    pub(super) fn chain_of(&self, value: Value) -> Option<usize> {
        self.chains.iter().position(|chain| chain.makes(value))
    }

    /// Whether the node is elementwise, and the target has a function for it.
    pub(super) fn join_chain(&mut self, node: &Node) -> bool {
        let (graph, result) = (self.graph, node.outputs[0]);
        let chains = || self.target.chains(&node.op, &graph.types(&node.inputs), &graph.types(&node.outputs));
        if !is_elementwise(&node.op) || !self.is_supported(node) || !chains() {
            return false;
        }
        // Open chains read only what has been emitted, so any that this node reads can merge, room permitting.
        let mut joined = OpenChain::default();
        for &input in node.inputs.iter().filter(|&&input| graph.shape(input) == graph.shape(result)) {
            let has_room = |&at: &usize| joined.len() + self.chains[at].len() + 4 <= self.limits.chain_values;
            if let Some(at) = self.chain_of(input).filter(has_room) {
                let chain = self.chains.remove(at);
                joined.results.extend(chain.results);
                joined.operands.extend(chain.operands);
            }
        }
        for &input in &node.inputs {
            if !joined.makes(input) {
                joined.operands.push(input);
                // A parameter's layout is left to the chain.
                if !graph.producer(input).op.is_leaf() {
                    self.view(input);
                }
            }
        }
        joined.operands.sort_unstable();
        joined.operands.dedup();
        joined.results.push(result);
        self.chains.push(joined);
        // Bounds the search for a value's chain.
        if self.chains.len() > 16 {
            self.emit_chain(0);
        }
        true
    }

    pub(super) fn emit_chain(&mut self, at: usize) {
        let chain = self.chains.remove(at);
        self.as_node(self.graph.producer_index(chain.results[0]), |this| this.emit_closed_chain(&chain));
    }

    fn emit_closed_chain(&mut self, OpenChain { operands, results }: &OpenChain) {
        let graph = self.graph;
        let shape = graph.shape(results[0]);
        let layout = self.chain_layout(operands, shape);
        let (reads, strides): (Vec<View>, _) =
            operands.iter().map(|&operand| self.chain_operand(operand, shape, &layout)).unzip();

        let values = [&operands[..], results].concat();
        let number = |value: &Value| values.iter().position(|own| own == value).expect("the chain lists its values");
        let nodes = || results.iter().map(|&result| graph.producer(result));
        let instruction =
            |node: &Node| Instruction { op: node.op.clone(), arguments: node.inputs.iter().map(number).collect() };
        let inner_reads = |value: Value| nodes().flat_map(|node| &node.inputs).filter(|&&read| read == value).count();
        let is_read_outside = |&index: &usize| inner_reads(results[index]) < self.uses[results[index].index()];
        let kept: Vec<usize> = (0..results.len()).filter(is_read_outside).collect();
        let writes: Vec<View> = kept.iter().map(|&index| self.result(results[index], &layout)).collect();

        let shape = match &layout {
            Layout::Order(order) => permute(shape, order),
            Layout::Packed(_) => vec![shape.iter().product()],
        };
        let chain = Chain { shape, strides, instructions: nodes().map(instruction).collect(), kept };
        self.emit(Kernel::Elementwise(chain), reads, writes);
    }

    /// The layout of the first whole operand. Weights stay packed unless a vector is broadcast over them.
    fn chain_layout(&mut self, operands: &[Value], shape: &[usize]) -> Layout {
        let graph = self.graph;
        let is_whole = |operand: Value| graph.shape(operand) == shape;
        let can_pack = operands.iter().all(|&operand| is_whole(operand) || graph.ty(operand).count() == 1);
        let mut whole: Vec<Value> = operands.iter().copied().filter(|&operand| is_whole(operand)).collect();
        // Parameters with no layout yet come last, so that they can take that of the others.
        whole.sort_by_key(|&operand| self.views[operand.index()].is_none());
        let mut ordered = None;
        for operand in whole {
            if ordered.is_some() && self.views[operand.index()].is_none() {
                break;
            }
            let view = self.view(operand);
            match view.packing {
                Some(packing) if can_pack => return Layout::Packed(packing),
                None if !view.is_repeated() => ordered = ordered.or(Some(view.nearest_layout())),
                _ => {}
            }
        }
        ordered.unwrap_or(Layout::row_major(shape.len()))
    }

    /// The operand, and its strides along the chain's axes.
    fn chain_operand(&mut self, operand: Value, shape: &[usize], layout: &Layout) -> (View, Vec<usize>) {
        let (count, own_count) = (shape.iter().product::<usize>(), self.graph.ty(operand).count());
        let Layout::Order(order) = layout else {
            let view = if own_count == count { self.in_layout_as(operand, shape, layout) } else { self.view(operand) };
            return (view, vec![usize::from(own_count == count)]);
        };
        let mut view = self.unpacked(operand).broadcast(shape);
        // The transposing copy is many times faster than the chain's own strided reads.
        let innermost = order.iter().rev().find(|&&axis| shape[axis] > 1);
        if !view.is_repeated() && innermost.is_some_and(|&axis| view.strides[axis] > 1) {
            view = self.in_layout_as(operand, shape, layout);
        }
        let strides = permute(&view.strides, order);
        (view, strides)
    }

    /// As `in_layout`, for an operand that may lack leading axes of size 1.
    fn in_layout_as(&mut self, operand: Value, shape: &[usize], layout: &Layout) -> View {
        if self.graph.shape(operand) == shape {
            return self.in_layout(operand, layout);
        }
        let view = self.unpacked(operand).broadcast(shape);
        self.copy(&view, layout)
    }
}
