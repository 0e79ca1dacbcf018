//! Pooling and batch normalisation.

use onnxfit_graph::{RoiGrid, Unary};
use onnxfit_kernels::{self as kernels, Activation, BatchNorm, MaxPool, PooledNorm, RoiAlign, WindowAxis, WindowSum};
use onnxfit_schedule::{ConvShape, Direction, Epilogue, NormShape, PoolKind, Step};

use super::{Planned, activation_of, epilogue_of, infallible};

pub(super) fn direction_of(direction: Direction) -> kernels::Direction {
    match direction {
        Direction::Forward => kernels::Direction::Forward,
        Direction::Backward => kernels::Direction::Backward,
    }
}

pub(super) fn axes(ConvShape { window, input, output, .. }: &ConvShape) -> Vec<WindowAxis> {
    let axis = |axis: usize| WindowAxis {
        input: input[axis + 2],
        output: output[axis + 2],
        kernel: window.kernel[axis],
        stride: window.strides[axis],
        dilation: window.dilations[axis],
        pad: window.pads_begin[axis],
    };
    (0..window.rank()).map(axis).collect()
}

pub(super) fn pool(kind: PoolKind, shape: &ConvShape, direction: Direction, keeps_winners: bool) -> Planned {
    let (axes, batch, channels) = (axes(shape), shape.input[0], shape.input[1]);
    if kind == PoolKind::Sum {
        let sum = WindowSum::new(batch, channels, &axes, direction_of(direction));
        return infallible(0, move |cpu, frame| sum.run(cpu, frame.read(0), None, Default::default(), frame.write(0)));
    }
    let pool = MaxPool::new(channels, &axes, direction_of(direction));
    infallible(0, move |cpu, frame| match direction {
        Direction::Forward => pool.run(cpu, frame.read(0), frame.write(0), keeps_winners.then(|| frame.write(1))),
        Direction::Backward => pool.gradient(cpu, frame.read(0), frame.read(1), frame.write(0)),
    })
}

pub(super) fn roi_align(grid: RoiGrid, direction: Direction, step: &Step) -> Planned {
    let shape = &if direction == Direction::Forward { &step.reads[0] } else { &step.writes[0] }.ty.shape;
    let RoiGrid { bins, scale, samples, is_aligned } = grid;
    let samples = [samples, if samples == 0 { RoiGrid::MAX_SAMPLES } else { samples }];
    let kernel =
        RoiAlign { size: [shape[2], shape[3]], channels: shape[1], bins, scale: scale as f32, samples, is_aligned };
    let run = if direction == Direction::Forward { RoiAlign::run } else { RoiAlign::gradient };
    infallible(0, move |cpu, frame| run(&kernel, cpu, frame.read(0), frame.read(1), frame.read(2), frame.write(0)))
}

fn norm_of(NormShape { rows, channels, eps }: NormShape) -> BatchNorm {
    BatchNorm { rows, channels, eps: eps as f32 }
}

pub(super) fn batch_norm(norm: NormShape, epilogue: Epilogue) -> Planned {
    let norm = norm_of(norm);
    infallible(norm.workspace_len(), move |cpu, frame| {
        norm.run(cpu, frame.inputs(), epilogue_of(epilogue, frame), frame.workspace(), frame.outputs());
    })
}

pub(super) fn batch_norm_gradient(norm: NormShape, activation: Option<Unary>, overwrites: Option<usize>) -> Planned {
    let (norm, activation) = (norm_of(norm), activation.and_then(activation_of));
    infallible(norm.workspace_len(), move |cpu, frame| {
        let mut reads = (0..).map(|at| frame.read(at));
        let images = [0, 1].map(|at| if overwrites == Some(at) { None } else { reads.next() });
        let vectors = std::array::from_fn(|_| reads.next().unwrap_or_default());
        norm.gradient(cpu, images, vectors, activation, frame.workspace(), frame.outputs());
    })
}

pub(super) fn pooled_norm(norm: NormShape, pool: &ConvShape, has_relu: bool) -> Planned {
    let kernel = PooledNorm::new(norm_of(norm), &axes(pool), kernels::Direction::Forward);
    infallible(kernel.workspace_len(), move |cpu, frame| {
        let activation = has_relu.then_some(Activation::Relu);
        let epilogue = kernels::Epilogue { bias: Some(frame.read(2)), activation, ..Default::default() };
        kernel.run(cpu, frame.inputs(), epilogue, frame.workspace(), frame.outputs(), frame.write(3));
    })
}

pub(super) fn pooled_norm_gradient(norm: NormShape, pool: &ConvShape) -> Planned {
    let kernel = PooledNorm::new(norm_of(norm), &axes(pool), kernels::Direction::Backward);
    infallible(kernel.workspace_len(), move |cpu, frame| {
        kernel.gradient(cpu, frame.inputs(), frame.read(4), frame.workspace(), frame.outputs());
    })
}
