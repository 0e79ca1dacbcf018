//! Convolution and pooling, which run channels-last.

use onnxfit_graph::{Binary, Graph, Node, Op, RoiGrid, Value, Window};

use super::Lowering;
use crate::view::Layout;
use crate::{ConvShape, Direction, Epilogue, Kernel, Layer, Packing, PoolKind};

/// The sizes of the forward convolution behind a convolution node or either of its gradients.
pub(super) fn convolution_of(graph: &Graph, node: &Node) -> ConvShape {
    let (geometry, x, y) = match &node.op {
        Op::Conv(geometry) => (geometry, node.inputs[0], node.outputs[0]),
        Op::ConvGradInput { geometry, .. } => (geometry, node.outputs[0], node.inputs[0]),
        Op::ConvGradWeight(geometry) => (geometry, node.inputs[0], node.inputs[1]),
        op => unreachable!("{} is no convolution", op.name()),
    };
    ConvShape { groups: geometry.groups, ..pool_of(graph, &geometry.window, x, y) }
}

/// The sizes of the pool that makes `y` of `x`.
pub(super) fn pool_of(graph: &Graph, window: &Window, x: Value, y: Value) -> ConvShape {
    let [input, output] = [x, y].map(|image| graph.shape(image).to_vec());
    ConvShape { window: window.clone(), groups: input[1], input, output }
}

/// Whether a rounding error in a convolution could flip a ReLU or the like, and so change a gradient by far more.
pub(super) fn trains_through_kinks(graph: &Graph) -> bool {
    let is_kink = |node: &Node| {
        use Binary::{HardSwishGrad, Max, Min, Relu6Grad, ReluGrad};
        let has_kink = matches!(node.op, Op::Binary(ReluGrad | Relu6Grad | HardSwishGrad | Max | Min) | Op::Where);
        has_kink && graph.shape(node.outputs[0]).len() >= 4
    };
    let has = |wanted: fn(&Op) -> bool| graph.nodes().iter().any(|node| wanted(&node.op));
    let is_smooth =
        has(|op| matches!(op, Op::Binary(Binary::SiluGrad | Binary::GeluGrad))) && !graph.nodes().iter().any(is_kink);
    has(|op| matches!(op, Op::ConvGradWeight(_))) && !is_smooth
}

impl Lowering<'_> {
    pub(super) fn image_layout(&self, image: Value) -> Layout {
        Layout::channels_last(self.graph.shape(image).len())
    }

    pub(super) fn convolution(&mut self, node: &Node, direction: Direction) {
        let (shape, layout) = (convolution_of(self.graph, node), self.image_layout(node.outputs[0]));
        let packed = Layout::Packed(Packing::convolution(self.limits.panel_width, &shape));
        let reads = vec![self.channels_last(node.inputs[0]), self.in_layout(node.inputs[1], &packed)];
        let is_trained_through = direction == Direction::Forward && self.has_kinks;
        let kernel = Kernel::Conv { shape, direction, is_trained_through, epilogue: Epilogue::default() };
        self.open_producer(node, kernel, layout, reads);
    }

    pub(super) fn convolution_weight_gradient(&mut self, node: &Node) {
        let shape = convolution_of(self.graph, node);
        let packing = Packing::convolution(self.limits.panel_width, &shape);
        let reads = [0, 1].map(|at| self.channels_last(node.inputs[at]));
        self.open_gradient(node, Layer::Conv(shape), packing, reads);
    }

    pub(super) fn roi_align(&mut self, node: &Node, grid: RoiGrid, direction: Direction) {
        let (inputs, layout) = (&node.inputs, self.image_layout(node.outputs[0]));
        let reads = [self.channels_last(inputs[0]), self.row_major(inputs[1]), self.row_major(inputs[2])];
        let writes = [self.result(node.outputs[0], &layout)];
        self.emit(Kernel::RoiAlign { grid, direction }, reads, writes);
    }

    pub(super) fn pool(&mut self, node: &Node, window: &Window, kind: PoolKind, direction: Direction) {
        let (from, to) = (node.inputs[0], node.outputs[0]);
        let (x, y) = if direction == Direction::Forward { (from, to) } else { (to, from) };
        let (layout, shape) = (self.image_layout(x), pool_of(self.graph, window, x, y));
        let reads: Vec<_> = node.inputs.iter().map(|&input| self.channels_last(input)).collect();
        // Only a gradient reads which tap won.
        let count = 1 + node.outputs[1..].iter().filter(|winners| self.uses[winners.index()] > 0).count();
        let writes: Vec<_> = node.outputs[..count].iter().map(|&output| self.result(output, &layout)).collect();
        self.emit(Kernel::Pool { kind, shape, direction }, reads, writes);
    }
}
