//! The plain sum over samples. A task keeps the sums for a block of weights in the cache, and passes over a few samples
//! at a time. Its tiles read down the columns of the operands, which no hardware prefetcher follows, so each pass
//! prefetches for the next.

use std::ops::Range;

use onnxfit_threads::nth_part;

use super::{Sink, WeightGradient};
use crate::Cpu;
use crate::gemm::forward::TASK_WORK;
use crate::gemm::tile::{Ahead, LINE, Spans, Start, Tile, tile_height, tiles};
use crate::gemm::{Panels, bf16};
use crate::scratch::Scratch;
use crate::simd::copy_rows;

/// The most samples in a pass, whose panel of the output's gradient then stays in the first-level cache.
const PASS_SAMPLES: usize = 128;
/// The most weights in a task, and the most and the fewest rows of a panel.
const TASK_WEIGHTS: usize = 768 * 64;
const TASK_DEPTH: usize = 384;
const LEAST_TASK_DEPTH: usize = 32;
/// Rows that lie a multiple of so many floats apart compete for a few sets of each cache. Copying them pays if so many
/// panels then read them.
const COLLIDING: usize = 256;
const COPY_PANELS: usize = 8;
/// With fewer input channels than this, a tile spans several taps.
const THIN: usize = 12;

/// Some rows of some panels of one group's weights, and the samples to sum for them.
struct Part<'a> {
    /// Both from the group's first channel.
    input: &'a [f32],
    output_gradient: &'a [f32],
    group: usize,
    columns: Range<usize>,
    depth: Range<usize>,
    split: usize,
}

impl WeightGradient {
    pub(super) fn sum_samples(&self, cpu: &mut Cpu, [input, output_gradient]: [&[f32]; 2], sink: &Sink) {
        let Panels { groups, outputs, width, .. } = self.panels;
        let (depth, panels, blocks) = (self.panels.depth(), outputs.div_ceil(width), self.splits * groups);
        let work = self.panels.count() * self.samples.count;
        let wanted = if cpu.threads() == 1 { 1 } else { (work / TASK_WORK).clamp(1, 2 * cpu.threads()) };
        let (least, most) = (depth.div_ceil(TASK_DEPTH), depth.div_ceil(LEAST_TASK_DEPTH));
        let least = least.max(wanted.div_ceil(blocks * panels).min(most));
        let fitting = (TASK_WEIGHTS / width / depth.div_ceil(least)).min(panels * blocks * least / wanted);
        let least_runs = panels.div_ceil(fitting.max(1));
        // A few more cuts may fill the threads' last round of tasks. Each part gathers the output's gradient again, and
        // each run of panels fetches the input again.
        let time = |&(parts, runs): &(usize, usize)| {
            let sizes = [depth.div_ceil(parts), panels.div_ceil(runs) * width].map(|size| size + LEAST_TASK_DEPTH / 4);
            (blocks * parts * runs).div_ceil(cpu.threads()) * sizes[0] * sizes[1]
        };
        let cuts = (least..=most)
            .take(cpu.threads())
            .flat_map(|parts| (least_runs..=panels).take(2).map(move |runs| (parts, runs)));
        let (parts, runs) = cuts.min_by_key(time).unwrap_or((least, least_runs));
        cpu.run(blocks * runs * parts, |task, scratch| {
            let (block, run) = (task / parts / runs, nth_part(panels, runs, task / parts % runs));
            let (split, group) = (block / groups, block % groups);
            let part = Part {
                input: &input[group * self.samples.channels..],
                output_gradient: &output_gradient[group * outputs..],
                group,
                columns: run.start * width..outputs.min(run.end * width),
                depth: nth_part(depth, parts, task % parts),
                split,
            };
            // SAFETY: `run` checked the lengths, and each task has its own rows of its own panels and split.
            unsafe { self.sum_part(&part, sink, scratch) }
        });
    }

    /// # Safety
    /// The operands have the lengths that `run` checks, and nothing else touches the part's place in the sink.
    unsafe fn sum_part(&self, part: &Part, sink: &Sink, scratch: &mut Scratch) {
        let samples = nth_part(self.samples.count, self.splits, part.split);
        let (passes, width) = (samples.len().div_ceil(PASS_SAMPLES), self.panels.width);
        let pass = |index: usize| {
            let within = nth_part(samples.len(), passes, index);
            samples.start + within.start..samples.start + within.end
        };
        let (panels, copy_stride) = (part.columns.len().div_ceil(width), self.copy_stride(part));
        let packed = scratch.at_least(PASS_SAMPLES * (64 + copy_stride.unwrap_or(0)) + TASK_WEIGHTS);
        let copy = packed.wrapping_add(PASS_SAMPLES * 64 + TASK_WEIGHTS);
        let mut spans = std::mem::take(&mut scratch.spans);
        for index in 0..passes {
            let next = (index + 1 < passes).then(|| pass(index + 1));
            for (panel, first) in part.columns.clone().step_by(width).enumerate() {
                let (start, columns) = self.panels.panel(part.group, first);
                self.samples.list(pass(index), &mut scratch.rows);
                spans.clear();
                if panel + 1 < panels {
                    self.list_gradient(&part.output_gradient[first + width..], &scratch.rows, &mut spans);
                } else if let Some(next) = next.clone() {
                    self.samples.list(next, &mut scratch.next_rows);
                    self.list_gradient(&part.output_gradient[part.columns.start..], &scratch.next_rows, &mut spans);
                }
                if let Some(next) = &next {
                    let share = nth_part(next.len(), panels, panel);
                    self.list_input(part, next.start + share.start..next.start + share.end, scratch, &mut spans);
                }
                // SAFETY: offsets come from the geometry that gave the checked lengths. The scratch holds a pass's packed
                // gradient, and then the part's sums.
                unsafe {
                    let mut a = part.input.as_ptr();
                    if let Some(stride) = copy_stride {
                        let (first, count) = (a.add(scratch.rows[0][0] + part.depth.start), scratch.rows.len());
                        if panel == 0 {
                            copy_rows(
                                self.isa,
                                first,
                                self.samples.matrix_stride().unwrap_or(0),
                                copy,
                                stride,
                                count,
                                part.depth.len(),
                            );
                        }
                        scratch.rows.iter_mut().zip(0..).for_each(|([source, _], row)| *source = row * stride);
                        a = copy.wrapping_sub(part.depth.start);
                    }
                    let b = self.pack_gradient(&part.output_gradient[first..], columns, &mut scratch.rows, packed);
                    let sums = packed.add(PASS_SAMPLES * 64 + panel * part.depth.len() * width);
                    let tile = Tile {
                        start: if index > 0 { Start::Output } else { Start::Zero },
                        is_bf16: self.partners.is_some(),
                        spans: Spans { starts: &spans, lines: width.div_ceil(LINE) },
                        ..Tile::new(a, b, sums, columns)
                    };
                    let at = part.split * self.panels.count() + start + part.depth.start * columns;
                    let finish = next.is_none().then_some((sink, at));
                    let sum = if self.is_thin() { Self::sum_by_classes } else { Self::sum_by_taps };
                    sum(self, tile, [part.depth.clone(), pass(index)], finish, scratch);
                }
            }
        }
        scratch.spans = spans;
    }

    /// The distance between the rows of a pass's copy of the input, if one pays.
    fn copy_stride(&self, part: &Part) -> Option<usize> {
        let collides = self.samples.matrix_stride()?.is_multiple_of(COLLIDING);
        (collides && part.columns.len() >= COPY_PANELS * self.panels.width)
            .then(|| (part.depth.len().div_ceil(LINE) | 1) * LINE)
    }

    fn is_thin(&self) -> bool {
        self.samples.channels < THIN && self.samples.taps > 1
    }

    /// The taps that rows of a panel belong to, each with its channels among them.
    fn taps_of(&self, depth: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let channels = self.samples.channels;
        (depth.start / channels..depth.end.div_ceil(channels))
            .map(move |tap| (tap, depth.start.saturating_sub(tap * channels)..channels.min(depth.end - tap * channels)))
    }

    /// Lists where the first panel of `gradient` lies for these samples.
    fn list_gradient(&self, gradient: &[f32], listed: &[[usize; 2]], spans: &mut Vec<*const f32>) {
        for distance in [0].into_iter().chain(self.partners.map(|[_, distance]| distance)) {
            spans.extend(listed.iter().map(|[_, offset]| gradient.as_ptr().wrapping_add(offset + distance)));
        }
    }

    /// Lists what the part reads of the input for `samples`, in runs as long as a panel is wide.
    fn list_input(&self, part: &Part, samples: Range<usize>, scratch: &mut Scratch, spans: &mut Vec<*const f32>) {
        if samples.is_empty() || self.is_thin() || self.samples.channel_stride != 1 {
            return;
        }
        let span = self.panels.width.max(LINE);
        self.samples.list(samples.clone(), &mut scratch.next_rows);
        for (tap, channels) in self.taps_of(part.depth.clone()) {
            self.tap_terms(tap, samples.clone(), &scratch.next_rows, &mut scratch.terms);
            // Narrow samples that lie side by side share a run.
            for [source, _] in scratch.terms.iter().step_by((span / self.samples.channels).max(1)) {
                spans.extend(channels.clone().step_by(span).map(|at| part.input.as_ptr().wrapping_add(source + at)));
            }
        }
    }

    /// Adds the listed `samples` to the sums of the rows `depth`, which `tile` has. It may `finish` them into a place of the
    /// sink.
    ///
    /// # Safety
    /// As for [`Self::sum_part`].
    unsafe fn sum_by_taps(
        &self,
        tile: Tile,
        [depth, samples]: [Range<usize>; 2],
        finish: Option<(&Sink, usize)>,
        scratch: &mut Scratch,
    ) {
        let (columns, mut spans, mut done) = (tile.columns, tile.spans, 0);
        let height = tile_height(self.isa, columns);
        // With one pass no sum is kept, and reusing one spot keeps it in the first-level cache.
        let is_kept = finish.is_none() || matches!(tile.start, Start::Output);
        for (tap, channels) in self.taps_of(depth.clone()) {
            self.tap_terms(tap, samples.clone(), &scratch.rows, &mut scratch.terms);
            let mut channel = channels.start;
            // `tiles` cuts a slice, but only the lengths are needed here. A `Vec<()>` allocates nothing.
            for count in tiles(&vec![(); channels.len()], height).map(<[()]>::len) {
                let rows: [_; 8] =
                    std::array::from_fn(|row| [(channel + row) * self.samples.channel_stride, row * columns]);
                let (first, len) = (done * columns, count * columns);
                let streams = finish.and_then(|(sink, at)| sink.streams(at + first + len));
                let ahead = streams.map_or(Ahead::Nothing, |starts| Ahead::Runs { starts, lines: len.div_ceil(LINE) });
                let spans = spans.take_share((depth.len() - done).div_ceil(height));
                // SAFETY: the caller vouches for the sums, the samples and the sink.
                unsafe {
                    let c = if is_kept { tile.c.add(first) } else { tile.c };
                    Tile { c, rows: &rows[..count], terms: &scratch.terms, ahead, spans, ..tile }.run(self.isa);
                    if let Some((sink, at)) = finish {
                        sink.take(self.isa, at + first, std::slice::from_raw_parts(c, len));
                    }
                }
                (channel, done) = (channel + count, done + count);
            }
        }
    }

    /// As [`Self::sum_by_taps`], with tiles that span taps. The samples of one class have the same taps.
    unsafe fn sum_by_classes(
        &self,
        tile: Tile,
        [depth, samples]: [Range<usize>; 2],
        finish: Option<(&Sink, usize)>,
        scratch: &mut Scratch,
    ) {
        let (len, height, mut spans) = (depth.len() * tile.columns, tile_height(self.isa, tile.columns), tile.spans);
        // SAFETY: the caller vouches for the sums, the samples and the sink.
        unsafe {
            if matches!(tile.start, Start::Zero) {
                tile.c.write_bytes(0, len);
            }
            for (class, terms) in self.samples.classes_of(samples) {
                self.samples.terms(class, depth.clone(), [tile.columns, 1], &mut scratch.terms);
                for (index, rows) in tiles(&scratch.terms, height).enumerate() {
                    let spans = spans.take_share(scratch.terms.len().div_ceil(height) - index);
                    Tile { rows, terms: &scratch.rows[terms.clone()], start: Start::Output, spans, ..tile }
                        .run(self.isa);
                }
            }
            if let Some((sink, at)) = finish {
                sink.take(self.isa, at, std::slice::from_raw_parts(tile.c, len));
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

    /// The first columns of the output's `gradient` for the listed samples, as rows that the tile can read. If they
    /// have to be copied to `packed`, the list's offsets follow them.
    ///
    /// # Safety
    /// `packed` holds a panel's width for each sample.
    unsafe fn pack_gradient(
        &self,
        gradient: &[f32],
        columns: usize,
        listed: &mut [[usize; 2]],
        packed: *mut f32,
    ) -> *const f32 {
        let row_len = self.panels.groups * self.panels.outputs;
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
