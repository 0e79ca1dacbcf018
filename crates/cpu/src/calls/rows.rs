//! Reductions, and the kernels that work on row-major operands.

use onnxfit_graph::{IGNORED_TARGET, Op, Problem, RandomStream, Reduce};
use onnxfit_kernels::{self as kernels, Cpu, CrossEntropy, Gather, Norm, OutOfRange, Reducer, Reduction};
use onnxfit_schedule::Step;

use super::{Planned, infallible};
use crate::frame::Frame;

pub(super) fn reduce(kind: Reduce, [outer, len, inner]: [usize; 3]) -> Planned {
    let reducer = match kind {
        Reduce::Sum => Reducer::Sum,
        Reduce::Max => Reducer::Max,
        Reduce::Min => Reducer::Min,
        Reduce::Prod => unreachable!("the target does not support products"),
    };
    let reduction = Reduction { reducer, outer, len, inner };
    infallible(reduction.workspace_len(), move |cpu, f| reduction.run(cpu, f.read(0), f.workspace(), f.write(0)))
}

fn checking(
    problem: fn(OutOfRange) -> Problem,
    call: impl Fn(&mut Cpu, &Frame) -> Result<(), OutOfRange> + Send + 'static,
) -> Planned {
    Planned(Box::new(move |cpu, frame| call(cpu, frame).map_err(problem)), 0)
}

pub(super) fn primitive(op: &Op, step: &Step) -> Planned {
    let shape = step.writes[0].shape();
    let cross_entropy = |logits: usize, smoothing: f64| CrossEntropy {
        classes: step.reads[logits].shape()[1],
        smoothing: smoothing as f32,
        ignored: IGNORED_TARGET,
    };
    let gather = |table: &[usize], axis: usize| Gather {
        outer: table[..axis].iter().product(),
        size: table[axis],
        inner: table[axis + 1..].iter().product(),
    };
    let bad_label = |OutOfRange { index, size }| Problem::Label { label: index, classes: size };
    let bad_index = |OutOfRange { index, size }| Problem::Index { index, size };
    let norm = if op.is_fused() { Norm::Rms } else { Norm::Layer };
    match *op {
        Op::Softmax | Op::LogSoftmax => {
            let (columns, logarithm) = (shape[shape.len() - 1], *op == Op::LogSoftmax);
            infallible(0, move |cpu, f| kernels::softmax(cpu, columns, logarithm, f.read(0), f.write(0)))
        }
        Op::Normalize { eps } | Op::RmsNormalize { eps } => {
            infallible(0, move |cpu, f| norm.run(cpu, eps as f32, f.read(0), f.write(0), f.write(1)))
        }
        Op::NormalizeGrad | Op::RmsNormalizeGrad => {
            infallible(0, move |cpu, f| norm.gradient(cpu, f.read(0), f.read(1), f.read(2), f.write(0)))
        }
        Op::CrossEntropy { smoothing } => {
            let kernel = cross_entropy(0, smoothing);
            checking(bad_label, move |cpu, f| kernel.loss(cpu, f.read(0), f.read(1), f.write(0)))
        }
        Op::CrossEntropyGrad { smoothing } => {
            let kernel = cross_entropy(1, smoothing);
            checking(bad_label, move |cpu, f| kernel.gradient(cpu, f.read(0), f.read(1), f.read(2), f.write(0)))
        }
        Op::Gather { axis } => {
            let kernel = gather(step.reads[0].shape(), axis);
            checking(bad_index, move |cpu, f| kernel.run(cpu, f.read(0), f.read(1), f.write(0)))
        }
        Op::GatherGrad { axis, .. } => {
            let kernel = gather(shape, axis);
            checking(bad_index, move |cpu, f| kernel.gradient(cpu, f.read(0), f.read(1), f.write(0)))
        }
        Op::Random { salt, .. } => infallible(0, move |cpu, f| {
            kernels::uniform(cpu, RandomStream::new(f.read(0)[0], salt).seed(), f.read(1)[0], f.write(0));
        }),
        _ => unreachable!("the target does not support {}", op.name()),
    }
}
