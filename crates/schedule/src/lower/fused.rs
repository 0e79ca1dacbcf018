//! The fused primitives that read their operands where they lie.

use onnxfit_graph::{Node, Op, Value};

use super::Lowering;
use crate::view::Layout;
use crate::{Kernel, View};

/// The right operand of a matrix product, or of one that is fused with its loss.
pub(super) fn weights_of(node: &Node) -> Option<Value> {
    match node.op {
        Op::MatMul | Op::LinearCrossEntropy { .. } => Some(node.inputs[1]),
        Op::LinearCrossEntropyGrad { .. } => Some(node.inputs[2]),
        _ => None,
    }
}

impl Lowering<'_> {
    /// `value` by any strides, but with neighbours along its last axis side by side.
    fn with_dense_rows(&mut self, value: Value) -> View {
        let view = self.unpacked(value);
        let is_dense = view.shape().last() == Some(&1) || view.strides.last() == Some(&1);
        if is_dense { view } else { self.row_major(value) }
    }

    /// The results lie as a layer's do before it splits them into heads, so joining those costs nothing.
    pub(super) fn attention(&mut self, node: &Node) {
        let reads = Vec::from_iter(node.inputs.iter().map(|&input| self.with_dense_rows(input)));
        let layout = Layout::Order(vec![0, 2, 1, 3]);
        let writes = Vec::from_iter(node.outputs.iter().map(|&output| self.result(output, &layout)));
        self.emit(Kernel::Fused(node.op.clone()), reads, writes);
    }

    pub(super) fn rotary(&mut self, node: &Node) {
        let reads = Vec::from_iter(node.inputs.iter().map(|&input| self.with_dense_rows(input)));
        let order = reads[0].order().into_iter().filter(|&axis| axis != 3).chain([3]).collect();
        let writes = [self.result(node.outputs[0], &Layout::Order(order))];
        self.emit(Kernel::Fused(Op::Rotary), reads, writes);
    }

    pub(super) fn linear_loss(&mut self, node: &Node) {
        let value = weights_of(node).expect("it is a product");
        let (position, own) = (1 + usize::from(matches!(node.op, Op::LinearCrossEntropyGrad { .. })), self.view(value));
        let is_packed =
            own.packing.and_then(|packing| packing.output_axis(self.limits.panel_width, own.shape())) == Some(1);
        let weights = if is_packed { own } else { self.unpacked(value) };
        let layout = match weights.packing {
            Some(packing) => Layout::Packed(packing),
            None => Layout::Order(if weights.strides[0] == 1 { vec![1, 0] } else { vec![0, 1] }),
        };
        let read = |(at, &input): (usize, &Value)| if at == position { weights.clone() } else { self.row_major(input) };
        let reads = Vec::from_iter(node.inputs.iter().enumerate().map(read));
        let of_weights = match node.op {
            Op::LinearCrossEntropyGrad { wanted: [hidden, true, _], .. } => Some(1 + usize::from(hidden)),
            _ => None,
        };
        let write = |(at, &output): (usize, &Value)| {
            if Some(at) == of_weights { self.result(output, &layout) } else { self.row_major_result(output) }
        };
        let writes = Vec::from_iter(node.outputs.iter().enumerate().map(write));
        self.emit(Kernel::Fused(node.op.clone()), reads, writes);
    }
}
