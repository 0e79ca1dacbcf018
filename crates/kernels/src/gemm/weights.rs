//! Products that sum over samples: the gradients of a dense layer's or a convolution's weights.

use std::ops::Range;

use super::forward::TASK_WORK;
use super::rows::{Convolution, Matrix, Rows};
use super::tile::{Ahead, LINE, Start, Tile, tile_height, tiles};
use super::winograd::{self, Patches, Rounding};
use super::{Panels, bf16};
use crate::Cpu;
use crate::buffer::Shared;
use crate::reduce::add_rows;
use crate::scratch::{SCRATCH_FLOATS, Scratch};
use crate::update::{SharedUpdate, Update};
use crate::{Direction, Isa};
use onnxfit_threads::nth_part;

/// The most samples summed in one pass over a task's weights.
const PASS_SAMPLES: usize = 256;
/// The most rows of a panel in a task, and the fewest.
const TASK_DEPTH: usize = 576;
const LEAST_TASK_DEPTH: usize = 32;
/// Layers with few weights also split their samples, to give about this many tasks. The split decides the order of
/// the sums, so it must not depend on the thread count.
const WANTED_TASKS: usize = 32;
/// With so many samples or patches in each split, more splits cost next to nothing, and they go on up to so many tasks.
const AMPLE_SAMPLES: usize = 4096;
const AMPLE_PATCHES: usize = 256;
const AMPLE_TASKS: usize = 128;
/// With fewer input channels than this, a tile spans several taps.
const THIN: usize = 12;

/// The most input channels in a task that works on patches, and the fewest patches that are worth a split.
const PATCH_INPUTS: usize = 64;
const SPLIT_PATCHES: usize = 192;

const _: () = assert!((PASS_SAMPLES + TASK_DEPTH) * 64 <= SCRATCH_FLOATS);

/// Where a gradient goes.
pub enum Gradient<'a> {
    /// Into memory, in the weights' order.
    Store(&'a mut [f32]),
    /// Onto what is there.
    Add(&'a mut [f32]),
    /// Straight into the optimizer, a cache-sized piece at a time.
    Apply(Update<'a>),
}

enum Sink<'a> {
    Store(Shared<'a, f32>),
    Add(Shared<'a, f32>),
    Apply(SharedUpdate<'a>),
}

impl Sink<'_> {
    /// # Safety
    /// Nothing else may touch the weights from `at` that the gradient covers.
    unsafe fn take(&self, isa: Isa, at: usize, gradient: &[f32]) {
        // SAFETY: the caller has the range alone.
        unsafe {
            match self {
                Self::Store(out) => out.part(at..at + gradient.len()).copy_from_slice(gradient),
                Self::Add(out) => out.part(at..at + gradient.len()).iter_mut().zip(gradient).for_each(|(a, b)| *a += b),
                Self::Apply(update) => update.apply(isa, at, gradient),
            }
        }
    }

    fn ahead(&self, at: usize, len: usize) -> Ahead {
        match self {
            Self::Store(_) => Ahead::Nothing,
            Self::Add(out) => Ahead::Runs {
                starts: [at, at + len / 2].map(|at| out.at(at).cast_const()),
                lines: len.div_ceil(2 * LINE),
            },
            Self::Apply(update) => Ahead::Runs { starts: update.streams(at), lines: len.div_ceil(LINE) },
        }
    }
}

/// A planned weight gradient, in [`Panels`] order. No size may be zero.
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

/// Some rows of one panel of weights.
struct Part<'a> {
    input: &'a [f32],
    output_gradient: &'a [f32],
    group: usize,
    columns: Range<usize>,
    depth: Range<usize>,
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
        Self { isa, samples, panels, patches: Some(patches), splits: 1 << most.ilog2(), lens, partners: None }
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
        let most = (WANTED_TASKS / tasks).min(samples.count / (2 * PASS_SAMPLES)).max(1);
        let most = most.max((AMPLE_TASKS / tasks).min(samples.count / AMPLE_SAMPLES));
        Self { isa, samples, panels, patches: None, splits: 1 << most.ilog2(), lens, partners }
    }

    /// The floats of workspace that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        self.paired_len() + if self.splits == 1 { 0 } else { self.splits * self.panels.count() }
    }

    fn paired_len(&self) -> usize {
        self.partners.map_or(0, |[distance, _]| distance.min(self.lens[0]))
    }

    /// Computes the gradient and hands it on.
    pub fn run(&self, cpu: &mut Cpu, input: &[f32], output_gradient: &[f32], workspace: &mut [f32], to: Gradient) {
        assert!(input.len() >= self.lens[0] && output_gradient.len() >= self.lens[1]);
        let (paired, partial) = workspace[..self.workspace_len()].split_at_mut(self.paired_len());
        let (mut input, output_gradient) = (&input[..self.lens[0]], &output_gradient[..self.lens[1]]);
        if let Some([distance, _]) = self.partners {
            bf16::pair_distant(cpu, input, distance, paired);
            input = paired;
        }
        let count = self.panels.count();
        let (len, sink) = match to {
            Gradient::Store(out) => (out.len(), Sink::Store(Shared::new(out))),
            Gradient::Add(out) => (out.len(), Sink::Add(Shared::new(out))),
            Gradient::Apply(update) => (update.weight.len(), Sink::Apply(update.share())),
        };
        assert_eq!(len, count);
        if self.splits == 1 {
            return self.sum_splits(cpu, input, output_gradient, &sink);
        }
        self.sum_splits(cpu, input, output_gradient, &Sink::Store(Shared::new(partial)));
        cpu.run_ranges(count, 2048, |range, scratch| {
            // SAFETY: the scratch is longer than the range, which this task has alone.
            unsafe {
                let sum = std::slice::from_raw_parts_mut(scratch.floats(), range.len());
                add_rows(self.isa, &partial[range.start..], count, self.splits, sum);
                sink.take(self.isa, range.start, sum);
            }
        });
    }

    fn sum_splits(&self, cpu: &mut Cpu, input: &[f32], output_gradient: &[f32], sink: &Sink) {
        if let Some(patches) = &self.patches {
            return self.sum_patches(cpu, patches, [input, output_gradient], sink);
        }
        let Panels { groups, outputs, width, .. } = self.panels;
        let (depth, per_group) = (self.panels.depth(), outputs.div_ceil(width));
        let panels = self.splits * groups * per_group;
        let work = self.panels.count() * self.samples.count;
        let wanted = if cpu.threads() == 1 { 1 } else { (work / TASK_WORK).clamp(1, 2 * cpu.threads()) };
        let (least, most) = (depth.div_ceil(TASK_DEPTH), depth.div_ceil(LEAST_TASK_DEPTH));
        let least = least.max(wanted.div_ceil(panels).min(most));
        // A few more parts may fill the threads' last round of tasks. Each gathers the output's gradient again.
        let time =
            |parts: usize| (parts * panels).div_ceil(cpu.threads()) * (depth.div_ceil(parts) + LEAST_TASK_DEPTH / 4);
        let parts =
            (least..=most.min(least + cpu.threads() - 1).max(least)).min_by_key(|&parts| time(parts)).unwrap_or(least);
        cpu.run(panels * parts, |task, scratch| {
            let (panel, split) = (task / parts % (groups * per_group), task / parts / (groups * per_group));
            let (group, first) = (panel / per_group, panel % per_group * width);
            let (start, width) = self.panels.panel(group, first);
            let depth = nth_part(depth, parts, task % parts);
            let at = split * self.panels.count() + start + depth.start * width;
            let part = Part { input, output_gradient, group, columns: first..first + width, depth };
            // SAFETY: `run` checked the lengths, and each task has its own rows of its own panel and split.
            unsafe { self.sum_part(&part, nth_part(self.samples.count, self.splits, split), sink, at, scratch) }
        });
    }

    fn sum_patches(&self, cpu: &mut Cpu, patches: &Patches, images: [&[f32]; 2], sink: &Sink) {
        let Panels { inputs, outputs, width, .. } = self.panels;
        let panels = outputs.div_ceil(width);
        // Fewer channels to a task change no bit, but each task transforms the output's gradient again.
        let has_enough = |each: &usize| self.splits * panels * inputs.div_ceil(*each) >= cpu.threads();
        let each = [PATCH_INPUTS, PATCH_INPUTS / 2].into_iter().find(has_enough).unwrap_or(PATCH_INPUTS / 4);
        let parts = inputs.div_ceil(each);
        cpu.run(self.splits * panels * parts, |task, scratch| {
            let (split, first, row) = (task / parts / panels, task / parts % panels * width, task % parts * each);
            let (start, width) = self.panels.panel(0, first);
            let at = |tap: usize| split * self.panels.count() + start + (tap * inputs + row) * width;
            let (own, channels) =
                (nth_part(patches.count(), self.splits, split), [row..inputs.min(row + each), first..first + width]);
            // SAFETY: `run` checked the lengths, and each task has its own rows of its own panel and split.
            unsafe {
                winograd::sum_part(self.isa, (patches, own), images, channels, scratch, |tap, gradient| {
                    sink.take(self.isa, at(tap), gradient);
                });
            }
        });
    }

    /// Sums `samples` for one part, and gives the result to the sink from `at`.
    ///
    /// # Safety
    /// The operands have the lengths that `run` checks, and nothing else touches the part's place in the sink.
    unsafe fn sum_part(&self, part: &Part, samples: Range<usize>, sink: &Sink, at: usize, scratch: &mut Scratch) {
        let (isa, columns, channels) = (self.isa, part.columns.len(), self.samples.channels);
        let (sums, packed) = (scratch.floats(), scratch.floats().wrapping_add(TASK_DEPTH * 64));
        let (height, len) = (tile_height(isa, columns), part.depth.len() * columns);
        let a = part.input[part.group * channels..].as_ptr();
        let passes = samples.len().div_ceil(PASS_SAMPLES);
        let thin = channels < THIN && self.samples.taps > 1;
        // SAFETY: offsets come from the geometry that gave the checked lengths; the scratch holds the sums of
        // `TASK_DEPTH` rows followed by `PASS_SAMPLES` packed ones.
        unsafe {
            if thin {
                sums.write_bytes(0, len);
            }
            for pass in 0..passes {
                let within = nth_part(samples.len(), passes, pass);
                let samples = samples.start + within.start..samples.start + within.end;
                self.samples.list(samples.clone(), &mut scratch.rows);
                let b = self.pack_gradient(part, &mut scratch.rows, packed);
                let start = if thin || pass > 0 { Start::Output } else { Start::Zero };
                let tile = Tile { start, is_bf16: self.partners.is_some(), ..Tile::new(a, b, sums, columns) };
                if thin {
                    for (class, terms) in self.samples.classes_of(samples) {
                        self.samples.terms(class, part.depth.clone(), [columns, 1], &mut scratch.terms);
                        for rows in tiles(&scratch.terms, height) {
                            Tile { rows, terms: &scratch.rows[terms.clone()], ..tile }.run(isa);
                        }
                    }
                    continue;
                }
                for tap in part.depth.start / channels..part.depth.end.div_ceil(channels) {
                    self.tap_terms(tap, samples.clone(), &scratch.rows, &mut scratch.terms);
                    let depth = part.depth.start.max(tap * channels)..part.depth.end.min((tap + 1) * channels);
                    let mut k = depth.start;
                    // `tiles` cuts a slice, but only the lengths are needed here. A `Vec<()>` allocates nothing.
                    for height in tiles(&vec![(); depth.len()], height).map(<[()]>::len) {
                        let (first, len) = ((k - part.depth.start) * columns, height * columns);
                        let rows: [_; 8] = std::array::from_fn(|row| {
                            [(k + row - tap * channels) * self.samples.channel_stride, row * columns]
                        });
                        // With one pass no sum is kept, and reusing one spot keeps it in the first-level cache.
                        let c = if passes == 1 { sums } else { sums.add(first) };
                        let is_last = pass + 1 == passes;
                        // A tile reads down a column of the input, which no hardware prefetcher follows.
                        let enters_a_line = (k - tap * channels) % LINE < height;
                        let ahead = match is_last {
                            _ if enters_a_line && scratch.terms.len() > PASS_SAMPLES / 2 => Ahead::Beside(2 * LINE),
                            true => sink.ahead(at + first + len, len),
                            false => Ahead::Nothing,
                        };
                        Tile { c, rows: &rows[..height], terms: &scratch.terms, ahead, ..tile }.run(isa);
                        if is_last {
                            sink.take(isa, at + first, std::slice::from_raw_parts(c, len));
                        }
                        k += height;
                    }
                }
            }
            if thin {
                sink.take(isa, at, std::slice::from_raw_parts(sums, len));
            }
        }
    }

    /// Replaces `terms` with the listed samples whose window has `tap` inside the image.
    fn tap_terms(&self, tap: usize, samples: Range<usize>, listed: &[[usize; 2]], terms: &mut Vec<[usize; 2]>) {
        terms.clear();
        for (class, part) in self.samples.classes_of(samples) {
            if let Ok(found) = class.taps.binary_search_by_key(&tap, |tap| tap.index) {
                terms.extend(listed[part].iter().map(|&[source, target]| [source + class.taps[found].offset, target]));
            }
        }
    }

    /// The part's columns of the output's gradient for the listed samples, as rows that the tile can read. If they
    /// have to be copied to `packed`, the list's offsets follow them.
    ///
    /// # Safety
    /// `packed` holds a panel's width for each sample.
    unsafe fn pack_gradient(&self, part: &Part, listed: &mut [[usize; 2]], packed: *mut f32) -> *const f32 {
        let (columns, row_len) = (part.columns.len(), self.panels.groups * self.panels.outputs);
        let gradient = &part.output_gradient[part.group * self.panels.outputs + part.columns.start..];
        let stride = columns.next_multiple_of(self.isa.lanes());
        if let Some([_, distance]) = self.partners {
            for (row, [_, offset]) in listed.iter_mut().enumerate() {
                let (first, second) = (&gradient[*offset..], gradient.get(*offset + distance..));
                let second = second.filter(|second| second.len() >= columns).map(<[f32]>::as_ptr);
                // SAFETY: each sample's columns lie inside the gradient, and the caller vouches for `packed`.
                unsafe { bf16::interleave(self.isa, first.as_ptr(), second, packed.add(row * stride), columns) };
                *offset = row * stride;
            }
            return packed;
        }
        if row_len == stride && columns == stride {
            return gradient.as_ptr();
        }
        // SAFETY: each sample's columns lie inside the gradient, and the caller vouches for `packed`.
        unsafe { gather_rows(self.isa, gradient.as_ptr(), listed, columns, packed, stride) };
        packed
    }
}

crate::simd::multiversion! {
    /// Copies `columns` floats from each listed second offset to rows `stride` apart, and lists those instead.
    ///
    /// # Safety
    /// They must be valid on both sides.
    unsafe fn gather_rows<V>(from: *const f32, listed: &mut [[usize; 2]], columns: usize, to: *mut f32, stride: usize) {
        for (row, [_, offset]) in listed.iter_mut().enumerate() {
            crate::simd::each_vector!(V, columns, |column, lanes| {
                V::load(from.add(*offset + column), lanes).store(to.add(row * stride + column), lanes);
            });
            *offset = row * stride;
        }
    }
}
