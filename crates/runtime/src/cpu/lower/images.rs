//! Convolution and pooling, which run channels-last.

use onnxfit_graph::{Graph, Node, Op, Value, Window};
use onnxfit_kernels::{
    Convolution, Depthwise, Direction, Epilogue, MaxPool, Product, Rounding, WeightGradient, WindowAxis, WindowSum,
    Winograd,
};

use super::Lowering;
use crate::cpu::view::Layout;
use crate::packing::Packing;

/// The sizes of the forward convolution behind a convolution node or either of its gradients.
pub(super) fn convolution_of(graph: &Graph, node: &Node) -> Convolution {
    let (geometry, x, y) = match &node.op {
        Op::Conv(geometry) => (geometry, node.inputs[0], node.outputs[0]),
        Op::ConvGradInput { geometry, .. } => (geometry, node.outputs[0], node.inputs[0]),
        Op::ConvGradWeight(geometry) => (geometry, node.inputs[0], node.inputs[1]),
        op => unreachable!("{} is no convolution", op.name()),
    };
    let (x, y) = (graph.shape(x), graph.shape(y));
    Convolution {
        batch: x[0],
        inputs: x[1],
        outputs: y[1],
        groups: geometry.groups,
        axes: axes(&geometry.window, x, y),
    }
}

pub(super) fn axes(window: &Window, x: &[usize], y: &[usize]) -> Vec<WindowAxis> {
    let axis = |axis: usize| WindowAxis {
        input: x[axis + 2],
        output: y[axis + 2],
        kernel: window.kernel[axis],
        stride: window.strides[axis],
        dilation: window.dilations[axis],
        pad: window.pads_begin[axis],
    };
    (0..window.rank()).map(axis).collect()
}

impl Lowering<'_> {
    pub(super) fn image_layout(&self, image: Value) -> Layout {
        Layout::channels_last(self.graph.shape(image).len())
    }

    pub(super) fn convolution(&mut self, node: &Node) {
        let (sizes, layout) = (convolution_of(self.graph, node), self.image_layout(node.outputs[0]));
        let (direction, kind) = match node.op {
            Op::Conv(_) => (Direction::Forward, "convolution"),
            _ => (Direction::Backward, "convolution input gradient"),
        };
        let packed = Layout::Packed(Packing::convolution(self.isa, &sizes));
        let reads = [self.channels_last(node.inputs[0]), self.in_layout(node.inputs[1], &packed)];
        let is_trained_through = direction == Direction::Forward && self.has_gradients;
        let rounding = if is_trained_through { Rounding::Least } else { Rounding::Usual };
        if let Some(winograd) = Winograd::new(self.isa, &sizes, direction, rounding) {
            let workspace = self.workspace(winograd.workspace_len());
            let open = self.open_producer(node, kind, layout, reads.into(), move |cpu, frame, epilogue| {
                winograd.run(cpu, frame.inputs(), epilogue, frame.write(1), frame.write(0));
            });
            return open.more_writes.push((None, workspace));
        }
        if !sizes.is_depthwise() {
            return self.open_product(node, kind, layout, reads, Product::convolution(self.isa, &sizes, direction));
        }
        let depthwise = Depthwise::new(&sizes, direction);
        self.open_producer(node, "depthwise convolution", layout, reads.into(), move |cpu, frame, epilogue| {
            depthwise.run(cpu, frame.inputs(), epilogue, frame.write(0));
        });
    }

    pub(super) fn convolution_weight_gradient(&mut self, node: &Node) {
        let sizes = convolution_of(self.graph, node);
        let packing = Packing::convolution(self.isa, &sizes);
        let reads = [0, 1].map(|at| self.channels_last(node.inputs[at]));
        if !sizes.is_depthwise() {
            return self.open_gradient(node, packing, reads, WeightGradient::convolution(self.isa, &sizes));
        }
        let depthwise = Depthwise::new(&sizes, Direction::Forward);
        let writes =
            [self.workspace(depthwise.workspace_len()), self.result(node.outputs[0], &Layout::Packed(packing))];
        self.emit("depthwise weight gradient", &reads, &writes, move |cpu, frame| {
            depthwise.weight_gradient(cpu, frame.read(0), frame.read(1), frame.write(0), frame.write(1));
        });
    }

    pub(super) fn pool(&mut self, node: &Node, window: &Window) {
        self.slide(node, window, [node.inputs[0], node.outputs[0]], Direction::Forward);
    }

    pub(super) fn unpool(&mut self, node: &Node, window: &Window) {
        self.slide(node, window, [node.outputs[0], node.inputs[0]], Direction::Backward);
    }

    fn slide(&mut self, node: &Node, window: &Window, [x, y]: [Value; 2], direction: Direction) {
        let (layout, x, y) = (self.image_layout(x), self.graph.shape(x), self.graph.shape(y));
        let axes = axes(window, x, y);
        let reads: Vec<_> = node.inputs.iter().map(|&input| self.channels_last(input)).collect();
        // Only a gradient reads which tap won.
        let count = 1 + node.outputs[1..].iter().filter(|winners| self.uses[winners.index()] > 0).count();
        let writes: Vec<_> = node.outputs[..count].iter().map(|&output| self.result(output, &layout)).collect();
        if matches!(node.op, Op::SumPool(_) | Op::SumPoolGrad { .. }) {
            let sum = WindowSum::new(x[0], x[1], &axes, direction);
            return self.emit("sum pool", &reads, &writes, move |cpu, frame| {
                sum.run(cpu, frame.read(0), None, Epilogue::default(), frame.write(0));
            });
        }
        let pool = MaxPool::new(x[1], &axes, direction);
        match direction {
            Direction::Forward => self.emit("max pool", &reads, &writes, move |cpu, frame| {
                pool.run(cpu, frame.read(0), frame.write(0), (count > 1).then(|| frame.write(1)));
            }),
            Direction::Backward => self.emit("max pool gradient", &reads, &writes, move |cpu, frame| {
                pool.gradient(cpu, frame.read(0), frame.read(1), frame.write(0));
            }),
        }
    }
}
