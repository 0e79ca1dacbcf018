//! Fusing a scale, a bias, a residual, an activation or an activation's gradient into the kernel that makes their operand.

use onnxfit_graph::{Node, Unary, Value};

use super::Lowering;
use crate::view::Layout;
use crate::{Epilogue, EpilogueOp, Kernel, View};

/// A kernel that has not been emitted yet. Its first written view is the result.
pub(super) struct OpenProducer {
    node: usize,
    /// What it makes so far, in the axis order `order`, with the kernel's columns innermost.
    pub(super) value: Value,
    order: Vec<usize>,
    columns: usize,
    reads: Vec<View>,
    /// Its other results.
    pub(super) more_writes: Vec<(Value, View)>,
    scale: Option<View>,
    pub(super) bias: Option<View>,
    addend: Option<View>,
    pub(super) activation: Option<Unary>,
    gate: Option<View>,
    slope: Option<Unary>,
    kernel: Kernel,
}

impl Lowering<'_> {
    /// Holds back a kernel that makes the node's first result, in the channels-last or row-major `layout`.
    pub(super) fn open_producer(
        &mut self,
        node: &Node,
        kernel: Kernel,
        layout: Layout,
        reads: Vec<View>,
    ) -> &mut OpenProducer {
        let (value, Layout::Order(order)) = (node.outputs[0], layout) else { unreachable!("results are not packed") };
        self.producer.insert(OpenProducer {
            node: self.current,
            value,
            columns: self.graph.shape(value)[order[order.len() - 1]],
            order,
            reads,
            more_writes: Vec::new(),
            scale: None,
            bias: None,
            addend: None,
            activation: None,
            gate: None,
            slope: None,
            kernel,
        })
    }

    /// Whether the node is the only reader of the open producer's result, and became part of it.
    pub(super) fn join_producer(&mut self, node: &Node) -> bool {
        let Some(open) = &self.producer else { return false };
        let (graph, value, result) = (self.graph, open.value, node.outputs[0]);
        let Some(side) = node.inputs.iter().position(|&input| input == value) else { return false };
        let other = node.inputs[node.inputs.len() - 1 - side];
        let is_own_result = open.more_writes.iter().any(|&(own, _)| own == other);
        let keeps_shape = graph.shape(result) == graph.shape(value);
        let is_whole = keeps_shape && graph.shape(other) == graph.shape(value);
        let can_add = open.activation.is_none() && open.gate.is_none() && open.addend.is_none();
        let is_bias = keeps_shape && open.bias.is_none() && self.is_one_per_column(other, open);
        if self.uses[value.index()] != 1 || is_own_result {
            return false;
        }
        // Taken out, so that asking for the other operand does not emit it.
        let mut open = self.producer.take().expect("it was just seen");
        let layout = Layout::Order(open.order.clone());
        let (mut joins, is_matmul) = (true, matches!(open.kernel, Kernel::MatMul { .. }));
        match EpilogueOp::of(&node.op, self.target) {
            Some(EpilogueOp::Reshape) if open.order.is_sorted() && !graph.shape(result).is_empty() => {
                open.order = (0..graph.shape(result).len()).collect()
            }
            Some(EpilogueOp::Scale) if can_add && is_bias && open.scale.is_none() => {
                open.scale = Some(self.row_major(other))
            }
            Some(EpilogueOp::Add) if can_add && is_bias => open.bias = Some(self.row_major(other)),
            Some(EpilogueOp::Add) if can_add && is_whole => open.addend = Some(self.in_layout(other, &layout)),
            Some(EpilogueOp::Activate(kind)) if open.activation.is_none() && open.gate.is_none() => {
                open.activation = Some(kind)
            }
            Some(EpilogueOp::ReluGrad) if side == 0 && open.gate.is_none() && is_whole => {
                open.gate = Some(self.in_layout(other, &layout));
            }
            Some(EpilogueOp::Slope(kind)) if side == 0 && open.gate.is_none() && is_whole && is_matmul => {
                (open.gate, open.slope) = (Some(self.in_layout(other, &layout)), Some(kind));
            }
            _ => joins = false,
        }
        self.producer = Some(OpenProducer { value: if joins { result } else { value }, ..open });
        joins
    }

    fn is_one_per_column(&self, operand: Value, open: &OpenProducer) -> bool {
        let from_end = open.order.len() - 1 - open.order[open.order.len() - 1];
        let ty = self.graph.ty(operand);
        ty.count() == open.columns && ty.shape.iter().rev().nth(from_end) == Some(&open.columns)
    }

    pub(super) fn emit_producer(&mut self) {
        let Some(open) = self.producer.take() else { return };
        let OpenProducer { mut reads, activation, slope, mut kernel, .. } = open;
        let mut writes = vec![self.result(open.value, &Layout::Order(open.order))];
        for (value, view) in open.more_writes {
            self.define(value, view.clone());
            writes.push(view);
        }
        let [scale, bias, addend, gate] = [open.scale, open.bias, open.addend, open.gate].map(|operand| {
            reads.push(operand?);
            Some(reads.len() - 1)
        });
        *kernel.epilogue_mut().expect("a producer has an epilogue") =
            Epilogue { scale, bias, addend, activation, gate, slope };
        self.as_node(open.node, |this| this.emit(kernel, reads, writes));
    }
}
