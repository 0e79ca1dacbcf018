//! Attention, rotary positions, and the loss of a large layer.

use bytemuck::Pod;
use onnxfit_graph::{Attention, IGNORED_TARGET, Op, Problem};
use onnxfit_kernels::{
    self as kernels, AttentionOperands, Cpu, CrossEntropy, Isa, LinearCrossEntropy, LinearGradients,
};
use onnxfit_kernels::{OutOfRange, StridedRows};
use onnxfit_schedule::{Step, View};

use super::{Planned, infallible};
use crate::frame::Frame;

pub(super) fn fused(isa: Isa, op: &Op, step: &Step) -> Planned {
    match *op {
        Op::Attention(spec) => attention(spec, step, false),
        Op::AttentionGrad(spec) => attention(spec, step, true),
        Op::Rotary => rotary(step),
        Op::LinearCrossEntropy { smoothing } => linear_loss(isa, smoothing, None, step),
        Op::LinearCrossEntropyGrad { smoothing, wanted } => linear_loss(isa, smoothing, Some(wanted), step),
        _ => unreachable!("{} has a kernel of another kind", op.name()),
    }
}

/// A read's position, and its strides along three axes.
#[derive(Clone, Copy)]
struct Operand(usize, [usize; 3]);

impl Operand {
    /// Axes of size 1 are broadcast.
    fn all(reads: &[View], axes: [usize; 3]) -> Vec<Self> {
        let strides = |view: &View| axes.map(|axis| if view.shape()[axis] == 1 { 0 } else { view.strides[axis] });
        reads.iter().enumerate().map(|(at, view)| Self(at, strides(view))).collect()
    }

    fn rows<'a, T: Pod>(self, frame: &Frame<'a>) -> StridedRows<'a, T> {
        StridedRows { values: frame.read(self.0), strides: self.1 }
    }
}

fn attention(spec: Attention, step: &Step, is_backward: bool) -> Planned {
    let (first, all) = (usize::from(is_backward), Operand::all(&step.reads, [0, 1, 2]));
    let [query, key, value] = [0, 1, 2].map(|at| step.reads[first + at].shape());
    let kernel = kernels::Attention {
        batch: query[0],
        heads: query[1],
        key_heads: key[1],
        queries: query[2],
        keys: key[2],
        widths: [key[3], value[3]],
        scale: spec.scale as f32,
        fill: spec.fill.unwrap_or(0.0) as f32,
        kept_scale: spec.kept_scale.unwrap_or(1.0) as f32,
        zeroes_nan: spec.zeroes_nan,
    };
    let [visible, bias, kept] = spec.masks(all[first + 3..].iter().copied());
    infallible(if is_backward { kernel.workspace_len() } else { 0 }, move |cpu, frame| {
        let [query, key, value] = [0, 1, 2].map(|at| all[first + at].rows(frame));
        let [visible, kept] = [visible, kept].map(|mask| mask.map(|mask| mask.rows(frame)));
        let operands = AttentionOperands { query, key, value, visible, bias: bias.map(|bias| bias.rows(frame)), kept };
        if is_backward {
            kernel.gradient(cpu, all[0].rows(frame), &operands, frame.workspace(), frame.outputs());
        } else {
            kernel.run(cpu, &operands, frame.write(0));
        }
    })
}

fn rotary(step: &Step) -> Planned {
    let (result, mut axes) = (&step.writes[0], [0, 1, 2]);
    axes.sort_by_key(|&axis| std::cmp::Reverse(result.strides[axis]));
    let (shape, all) =
        ([axes[0], axes[1], axes[2], 3].map(|axis| result.shape()[axis]), Operand::all(&step.reads, axes));
    infallible(0, move |cpu, frame| {
        kernels::rotary(cpu, shape, [0, 1, 2].map(|at| all[at].rows(frame)), frame.write(0))
    })
}

fn linear_loss(isa: Isa, smoothing: f64, wanted: Option<[bool; 3]>, step: &Step) -> Planned {
    let first = usize::from(wanted.is_some());
    let (input, weights, has_bias) = (&step.reads[first], &step.reads[first + 1], step.reads.len() > first + 3);
    let kernel = LinearCrossEntropy {
        loss: CrossEntropy { classes: weights.shape()[1], smoothing: smoothing as f32, ignored: IGNORED_TARGET },
        shape: [input.shape()[0], input.shape()[1]],
        strides: weights.packing.is_none().then(|| [weights.strides[0], weights.strides[1]]),
        trains_weights: wanted.is_some_and(|wanted| wanted[1]),
    };
    let call = move |cpu: &mut Cpu, frame: &Frame| {
        let gradients = wanted.map(|wanted| {
            let mut positions = 1..;
            let [input, weights, bias] = wanted.map(|wanted| wanted.then(|| positions.next()).flatten());
            let [input, weights, bias] = [input, weights, bias].map(|at| at.map(|at| frame.write(at)));
            LinearGradients { loss: frame.read(0), input, weights, bias }
        });
        let layer = ([frame.read(first), frame.read(first + 1)], has_bias.then(|| frame.read(first + 3)));
        let done = kernel.run(cpu, layer, frame.read(first + 2), frame.workspace(), (frame.write(0), gradients));
        done.map_err(|OutOfRange { index, size }| Problem::Label { label: index, classes: size })
    };
    Planned(Box::new(call), kernel.workspace_len(isa))
}
