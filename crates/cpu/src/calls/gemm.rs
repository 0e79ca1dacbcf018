//! Matrix products, convolutions and their weights' gradients.

use onnxfit_graph::UpdateRule;
use onnxfit_kernels::{Convolution, Depthwise, Gemm, Gradient, Isa, Matrix, Rounding, WeightGradient, Winograd};
use onnxfit_schedule::{ConvShape, Direction, Epilogue, Layer, View};

use super::images::{axes, direction_of};
use super::updates::update_of;
use super::{Planned, epilogue_of, infallible};

fn sizes(shape: &ConvShape) -> Convolution {
    let ConvShape { input, output, groups, .. } = shape;
    Convolution { batch: input[0], inputs: input[1], outputs: output[1], groups: *groups, axes: axes(shape) }
}

fn run(gemm: Gemm, epilogue: Epilogue) -> Planned {
    infallible(gemm.workspace_len(), move |cpu, frame| {
        gemm.run(cpu, frame.inputs(), epilogue_of(epilogue, frame), frame.workspace(), frame.write(0));
    })
}

pub(super) fn matmul(isa: Isa, reads: &[View], packed: Option<Direction>, epilogue: Epilogue) -> Planned {
    let (left, right) = (&reads[0], &reads[1]);
    let gemm = match packed {
        Some(direction) => Gemm::dense(isa, matrix(left), right.shape()[1], direction_of(direction)),
        None => Gemm::batched(isa, matrix(left), matrix(right), &batch_starts(left, right)),
    };
    run(gemm, epilogue)
}

pub(super) fn convolution(
    isa: Isa,
    shape: &ConvShape,
    direction: Direction,
    is_trained_through: bool,
    epilogue: Epilogue,
) -> Planned {
    let (sizes, direction) = (sizes(shape), direction_of(direction));
    let rounding = if is_trained_through { Rounding::Least } else { Rounding::Usual };
    if let Some(winograd) = Winograd::new(isa, &sizes, direction, rounding) {
        infallible(winograd.workspace_len(), move |cpu, frame| {
            winograd.run(cpu, frame.inputs(), epilogue_of(epilogue, frame), frame.workspace(), frame.write(0));
        })
    } else if sizes.is_depthwise() {
        let depthwise = Depthwise::new(&sizes, direction);
        infallible(0, move |cpu, frame| {
            depthwise.run(cpu, frame.inputs(), epilogue_of(epilogue, frame), frame.write(0))
        })
    } else {
        run(Gemm::convolution(isa, &sizes, direction), epilogue)
    }
}

pub(super) fn weight_gradient(isa: Isa, layer: &Layer, reads: &[View], update: Option<UpdateRule>) -> Planned {
    let kernel = match layer {
        Layer::Dense => {
            let gradient = Matrix { strides: [reads[1].shape()[1], 1], ..matrix(&reads[1]) };
            WeightGradient::dense(isa, matrix(&reads[0]), gradient)
        }
        Layer::Conv(shape) if !shape.is_depthwise() => WeightGradient::convolution(isa, &sizes(shape)),
        Layer::Conv(shape) => {
            let depthwise = Depthwise::new(&sizes(shape), direction_of(Direction::Forward));
            return infallible(depthwise.workspace_len(), move |cpu, frame| {
                depthwise.weight_gradient(cpu, frame.read(0), frame.read(1), frame.workspace(), frame.write(0));
            });
        }
    };
    infallible(kernel.workspace_len(), move |cpu, frame| {
        let to = match update {
            Some(rule) => Gradient::Apply(update_of(rule, frame.read(2), frame)),
            None => Gradient::Store(frame.write(0)),
        };
        kernel.run(cpu, frame.read(0), frame.read(1), frame.workspace(), to);
    })
}

/// The last two axes.
fn matrix(view: &View) -> Matrix {
    let last_two = |values: &[usize]| *values.last_chunk().expect("a matrix has two axes");
    Matrix { shape: last_two(view.shape()), strides: last_two(&view.strides) }
}

/// Where the two operands of each product start, in row-major order of the leading axes.
fn batch_starts(left: &View, right: &View) -> Vec<[usize; 2]> {
    (0..left.shape().len() - 2).fold(vec![[0, 0]], |starts, axis| {
        let along = |[a, b]: [usize; 2]| {
            (0..left.shape()[axis]).map(move |index| [a + index * left.strides[axis], b + index * right.strides[axis]])
        };
        starts.into_iter().flat_map(along).collect()
    })
}
