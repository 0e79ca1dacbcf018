//! Reductions, and the kernels that work on row-major operands.

use onnxfit_graph::{IGNORED_TARGET, Op, Problem, RandomStream, Reduce};
use onnxfit_kernels::{self as kernels, CrossEntropy, Norm, OutOfRange, Reducer, Reduction};
use onnxfit_schedule::Step;

use super::{Planned, checking, indexing, infallible};

pub(super) fn reduce(kind: Reduce, [outer, len, inner]: [usize; 3], has_factors: bool) -> Planned {
    let reducer = match kind {
        Reduce::Sum => Reducer::Sum,
        Reduce::Max => Reducer::Max,
        Reduce::Min => Reducer::Min,
        Reduce::Prod => unreachable!("the target does not support products"),
    };
    let reduction = Reduction { reducer, outer, len, inner };
    infallible(reduction.workspace_len(), move |cpu, f| {
        reduction.run_scaled(cpu, f.read(0), has_factors.then(|| f.read(1)), f.workspace(), f.write(0));
    })
}

pub(super) fn primitive(op: &Op, step: &Step) -> Planned {
    let shape = step.writes[0].shape();
    let cross_entropy = |logits: usize, smoothing: f64| CrossEntropy {
        classes: step.reads[logits].shape()[1],
        smoothing: smoothing as f32,
        ignored: IGNORED_TARGET,
    };
    let bad_label = |OutOfRange { index, size }| Problem::Label { label: index, classes: size };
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
        Op::Random { salt, .. } => infallible(0, move |cpu, f| {
            kernels::uniform(cpu, RandomStream::new(f.read(0)[0], salt).seed(), f.read(1)[0], f.write(0));
        }),
        _ => indexing::plan(op, step),
    }
}
