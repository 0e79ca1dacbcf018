//! Matrix products.

use onnxfit_graph::{Node, Op, Value};

use super::Lowering;
use crate::view::Layout;
use crate::{Direction, Epilogue, Kernel, Layer, Packing};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, node: &Node) {
        let (left, right) = (self.unpacked(node.inputs[0]), self.view(node.inputs[1]));
        let (shape, width) = (self.graph.shape(node.outputs[0]), self.limits.panel_width);
        if let (&[inputs, outputs], true) = (shape, self.is_weight_gradient(node)) {
            let reads = [left.transpose(&[1, 0]), self.row_major(node.inputs[1])];
            return self.open_gradient(node, Layer::Dense, Packing::matrix(width, [inputs, outputs], 1), reads);
        }
        let output_axis = right.packing.and_then(|packing| packing.output_axis(width, right.shape()));
        let packed = output_axis.map(|axis| if axis == 1 { Direction::Forward } else { Direction::Backward });
        if packed.is_some() {
            self.dense_layers.insert((node.inputs[0], self.graph.shape(node.inputs[1])));
        }
        let reads = vec![left, if packed.is_some() { right } else { self.unpacked(node.inputs[1]) }];
        let kernel = Kernel::MatMul { packed, epilogue: Epilogue::default() };
        self.open_producer(node, kernel, Layout::row_major(shape.len()), reads);
    }

    /// Whether the product is `transpose(x) * dy` for an `x` that was multiplied by packed weights of its shape.
    fn is_weight_gradient(&self, node: &Node) -> bool {
        let source = |value: Value| match self.graph.producer(value) {
            flip if matches!(flip.op, Op::Transpose { .. }) => Some(flip.inputs[0]),
            _ => None,
        };
        source(node.inputs[0]).is_some_and(|x| self.dense_layers.contains(&(x, self.graph.shape(node.outputs[0]))))
    }
}
