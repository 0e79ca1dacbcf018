//! Products that sum over samples: the gradients of a dense layer's or a convolution's weights.

mod samples;
mod sink;

pub use sink::Gradient;
pub(super) use sink::Sink;

use super::rows::{Convolution, Matrix, Rows};
use super::winograd::{self, Patches, Rounding};
use super::{Panels, bf16};
use crate::buffer::Shared;
use crate::reduce::add_rows;
use crate::{Cpu, Direction, Isa};

/// Layers with few weights also split their samples, to give about this many tasks. The split decides the order of
/// the sums, so it must not depend on the thread count.
const WANTED_TASKS: usize = 32;
/// With so many samples or patches in each split, more splits cost next to nothing, and they go on up to so many tasks.
const AMPLE_SAMPLES: usize = 4096;
const AMPLE_PATCHES: usize = 256;
const AMPLE_TASKS: usize = 128;
/// For that count, a task has so many rows of a panel, or on patches so many input channels.
const TASK_DEPTH: usize = 576;
const PATCH_INPUTS: usize = 64;
/// The fewest samples that are worth a split, and the fewest patches.
const SPLIT_SAMPLES: usize = 512;
const SPLIT_PATCHES: usize = 192;

/// A planned weight gradient, in `Panels` order. No size may be zero.
pub struct WeightGradient {
    isa: Isa,
    /// The rows of the forward product, which are the terms here.
    samples: Rows,
    panels: Panels,
    /// Set if summing over these beats summing over the samples.
    patches: Option<Patches>,
    splits: usize,
    /// The least lengths of the input and of the output's gradient.
    lens: [usize; 2],
    /// Set if the operands are rounded to bf16: how far a sample's partner lies in each of them.
    partners: Option<[usize; 2]>,
}

impl WeightGradient {
    /// For a convolution over channels-last images.
    pub fn convolution(isa: Isa, convolution: &Convolution) -> Self {
        assert!(!convolution.is_depthwise());
        let samples = Rows::convolution(convolution, Direction::Forward);
        let lens = samples.image_lens();
        let panels = Panels::convolution(isa, convolution);
        let Some(patches) = Patches::best(isa, convolution, Direction::Forward, Rounding::Usual) else {
            return Self::new(isa, samples, panels, lens);
        };
        let tasks = convolution.outputs.div_ceil(isa.panel_width()) * convolution.inputs.div_ceil(PATCH_INPUTS);
        let most = (WANTED_TASKS / 2 / tasks).min(patches.count() / SPLIT_PATCHES).max(1);
        let most = most.max((AMPLE_TASKS / 2 / tasks).min(patches.count() / AMPLE_PATCHES));
        let splits = if patches.are_few() { 1 } else { 1 << most.ilog2() };
        Self { isa, samples, panels, patches: Some(patches), splits, lens, partners: None }
    }

    /// For a dense layer with this input, and a gradient whose rows are dense.
    pub fn dense(isa: Isa, input: Matrix, gradient: Matrix) -> Self {
        let Matrix { shape: [rows, outputs], strides: [stride, step] } = gradient;
        assert!(rows == input.shape[0] && step == 1 && stride >= outputs);
        let lens = [input.extent(), gradient.extent()];
        Self::new(isa, Rows::matrix(input, stride), Panels::matrix(isa, input.shape[1], outputs), lens)
    }

    fn new(isa: Isa, mut samples: Rows, panels: Panels, lens: [usize; 2]) -> Self {
        let pays = isa.is_bf16() && panels.outputs * panels.taps >= bf16::LEAST_USES;
        let partners = pays.then(|| samples.pair_images()).flatten();
        let tasks = panels.groups * panels.outputs.div_ceil(panels.width) * panels.depth().div_ceil(TASK_DEPTH);
        let most = (WANTED_TASKS / tasks).min(samples.count / SPLIT_SAMPLES).max(1);
        let most = most.max((AMPLE_TASKS / tasks).min(samples.count / AMPLE_SAMPLES));
        Self { isa, samples, panels, patches: None, splits: 1 << most.ilog2(), lens, partners }
    }

    /// The floats of workspace that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        self.operands_len() + if self.splits == 1 { 0 } else { self.splits * self.panels.count() }
    }

    /// The floats of the operands' other form, if they have one: pairs of bf16 numbers, or planes.
    fn operands_len(&self) -> usize {
        match (self.partners, &self.patches) {
            (Some([distance, _]), _) => distance.min(self.lens[0]),
            (_, Some(patches)) => winograd::planes_len(self.isa, patches),
            _ => 0,
        }
    }

    /// Computes the gradient and hands it on.
    pub fn run(&self, cpu: &mut Cpu, input: &[f32], output_gradient: &[f32], workspace: &mut [f32], to: Gradient) {
        assert!(input.len() >= self.lens[0] && output_gradient.len() >= self.lens[1]);
        let (mut operands, partial) = workspace[..self.workspace_len()].split_at_mut(self.operands_len());
        let (mut input, output_gradient) = (&input[..self.lens[0]], &output_gradient[..self.lens[1]]);
        if let Some([distance, _]) = self.partners {
            bf16::pair_distant(cpu, input, distance, operands);
            input = &*std::mem::take(&mut operands);
        }
        let count = self.panels.count();
        let (len, sink) = match to {
            Gradient::Store(out) => (out.len(), Sink::Store(Shared::new(out))),
            Gradient::Add(out) => (out.len(), Sink::Add(Shared::new(out))),
            Gradient::Apply(update) => (update.weight.len(), Sink::Apply(update.share())),
        };
        assert_eq!(len, count);
        if self.splits == 1 {
            return self.sum_splits(cpu, [input, output_gradient], operands, &sink);
        }
        self.sum_splits(cpu, [input, output_gradient], operands, &Sink::Store(Shared::new(partial)));
        cpu.run_ranges(count, 2048, |range, scratch| {
            // SAFETY: the scratch is longer than the range, which this task has alone.
            unsafe {
                let sum = std::slice::from_raw_parts_mut(scratch.floats(), range.len());
                add_rows(self.isa, &partial[range.start..], count, self.splits, sum);
                sink.take(self.isa, range.start, sum);
            }
        });
    }

    fn sum_splits(&self, cpu: &mut Cpu, images: [&[f32]; 2], planes: &mut [f32], sink: &Sink) {
        match &self.patches {
            Some(patches) => winograd::sum_patches(cpu, patches, &self.panels, self.splits, images, planes, sink),
            None => self.sum_samples(cpu, images, sink),
        }
    }
}
