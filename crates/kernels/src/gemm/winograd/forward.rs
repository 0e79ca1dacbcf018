//! The convolution, and its gradient with respect to the input.

use std::ops::Range;

use super::blocks::Blocks;
use super::transforms::{Planes, read_sources, read_taps, write_targets};
use super::{Patches, Rounding, plane_stride};
use crate::Cpu;
use crate::buffer::Shared;
use crate::gemm::Panels;
use crate::gemm::right::{Block, Right};
use crate::gemm::tile::{Ahead, LINE, Spans, Start, Tile, UNROLL, tile_height, tiles};
use crate::scratch::Scratch;
use crate::{Convolution, Direction, Epilogue, Isa};
use onnxfit_threads::nth_part;

/// A task's planes should stay in the cache. But with fewer patches than this, it would mostly wait for the weights,
/// which each task reads in full, unless they stay there too.
const MIN_PATCHES: usize = 48;
/// Reading the weights takes about as long as multiplying them by so many patches, and transforming a patch as long as
/// multiplying it by so many columns.
const WEIGHT_PATCHES: usize = 12;
const SOURCE_COLUMNS: usize = 16;
/// The input channels in one task of transforming the weights.
const TRANSFORMED_DEPTH: usize = 32;
/// With few patches, a task transforms the weights for so many input channels at a time.
const BLOCK_DEPTH: usize = 64;

/// A planned convolution, with weights in `Panels::convolution` order.
pub struct Winograd {
    isa: Isa,
    patches: Patches,
    weights: Right,
    direction: Direction,
}

impl Winograd {
    /// The plan for a convolution or its input's gradient, if that beats [`Gemm`](crate::Gemm).
    pub fn new(isa: Isa, convolution: &Convolution, direction: Direction, rounding: Rounding) -> Option<Self> {
        let (patches, panels) =
            (Patches::best(isa, convolution, direction, rounding)?, Panels::convolution(isa, convolution));
        let weights = if direction == Direction::Forward { Right::Packed } else { Right::PackedTransposed }(panels);
        Some(Self { isa, patches, weights, direction })
    }

    /// The floats of workspace that [`Self::run`] needs, for the planes that all tasks read.
    pub fn workspace_len(&self) -> usize {
        match self.patches.are_few() {
            true => self.source_blocks().floats(),
            false => self.panels().len() * self.patches.planes() * self.weight_stride(),
        }
    }

    fn source_blocks(&self) -> Blocks<'_> {
        Blocks { patches: &self.patches, channels: self.patches.channels[0], width: BLOCK_DEPTH }
    }

    fn weight_stride(&self) -> usize {
        plane_stride(self.patches.channels[0] * self.isa.panel_width())
    }

    /// The target's channels, a panel at a time.
    fn panels(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let (width, columns) = (self.isa.panel_width(), self.patches.channels[1]);
        (0..columns).step_by(width).map(move |first| first..columns.min(first + width))
    }

    /// Computes the convolution into `out`.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        [x, weights]: [&[f32]; 2],
        epilogue: Epilogue,
        workspace: &mut [f32],
        out: &mut [f32],
    ) {
        let (patches, [depth, columns]) = (&self.patches, self.patches.channels);
        assert!([x.len(), out.len()] == patches.lens() && weights.len() == 9 * depth * columns);
        epilogue.check(columns, out.len());
        let transformed = &mut workspace[..self.workspace_len()];
        if patches.are_few() {
            return self.run_by_panels(cpu, [x, weights], &epilogue, transformed, &Shared::new(out));
        }
        self.transform_weights(cpu, weights, &Shared::new(transformed));

        let fitting = self.isa.cached_floats() / (patches.planes() * (depth + self.isa.panel_width()));
        let are_weights_cached = transformed.len() <= self.isa.cached_floats() * 5 / 4;
        let most = fitting.max(if are_weights_cached { MIN_PATCHES / 2 } else { MIN_PATCHES });
        let (least, panels) = (patches.count().div_ceil(most - most % 6), self.panels().len());
        // Many threads also share out the panels, although each share then transforms the sources again.
        let time = |&(runs, shares): &(usize, usize)| {
            let products =
                (patches.count().div_ceil(runs) + WEIGHT_PATCHES) * panels.div_ceil(shares) * self.isa.panel_width();
            (runs * shares).div_ceil(cpu.threads()) * (products + patches.count().div_ceil(runs) * SOURCE_COLUMNS)
        };
        let runs = least..=patches.count().min(least + cpu.threads() - 1);
        let cuts = runs.flat_map(|runs| (1..=panels.min(cpu.threads())).map(move |shares| (runs, shares)));
        let ((runs, shares), out) = (cuts.min_by_key(time).unwrap_or((least, 1)), Shared::new(out));
        // SAFETY: the lengths were checked, and each task has its own panels of its own patches.
        cpu.run(runs * shares, |task, scratch| unsafe {
            let own = [nth_part(patches.count(), runs, task % runs), nth_part(panels, shares, task / runs)];
            self.run_patches(own, [x, transformed], &epilogue, out.at(0), scratch);
        });
    }

    fn transform_weights(&self, cpu: &mut Cpu, weights: &[f32], transformed: &Shared<f32>) {
        let (depth, stride) = (self.patches.channels[0], self.weight_stride());
        let slices = depth.div_ceil(TRANSFORMED_DEPTH);
        cpu.run(self.panels().len() * slices, |task, scratch| {
            let (panel, first) = (task / slices, task % slices * TRANSFORMED_DEPTH);
            let columns = self.panels().nth(panel).expect("there are tasks for each panel");
            let planes = transformed.at(panel * self.patches.planes() * stride + first * columns.len());
            let block = Block { group: 0, columns, depth: first..depth.min(first + TRANSFORMED_DEPTH) };
            // SAFETY: `run` checked the lengths, the scratch holds the slice, and each task has its own part of the planes.
            unsafe { self.transform_block(weights, &block, scratch.floats(), planes, stride) }
        });
    }

    /// The same channels of each tap's weights.
    fn taps_of(&self, block: &Block) -> [Block; 9] {
        let depth = |first: usize| first + block.depth.start..first + block.depth.end;
        std::array::from_fn(|tap| Block { depth: depth(tap * self.patches.channels[0]), ..block.clone() })
    }

    /// Turns the weights between some channels into planes.
    ///
    /// # Safety
    /// `weights` has the length that `run` checks, `room` holds nine such blocks, and `planes` one for each plane.
    unsafe fn transform_block(&self, weights: &[f32], block: &Block, room: *mut f32, planes: *mut f32, stride: usize) {
        let (len, blocks) = (block.depth.len() * block.columns.len(), self.taps_of(block));
        // SAFETY: the caller vouches for the places.
        unsafe {
            // All the taps are read where they lie, or else all are copied, so they lie evenly apart.
            let taps: [_; 9] =
                std::array::from_fn(|tap| self.weights.fetch(self.isa, weights, &blocks[tap], room.add(tap * len)));
            // Going backward, the window is turned around.
            let [start, next] =
                if self.direction == Direction::Forward { [taps[0], taps[1]] } else { [taps[8], taps[7]] };
            read_taps(self.isa, self.patches.side, start, next.offset_from(start), len, planes, stride);
        }
    }

    fn run_by_panels(
        &self,
        cpu: &mut Cpu,
        [x, weights]: [&[f32]; 2],
        epilogue: &Epilogue,
        sources: &mut [f32],
        out: &Shared<f32>,
    ) {
        // SAFETY: `run` checked the length.
        unsafe { self.source_blocks().fill(cpu, read_sources, x, sources) };
        let (count, panels, sources) = (self.patches.count(), self.panels().len(), &*sources);
        // Each run of patches transforms the weights again.
        let least = (count * self.patches.planes() * self.isa.panel_width())
            .div_ceil(self.isa.cached_floats() * 5 / 4)
            .min(count);
        let time = |&runs: &usize| (runs * panels).div_ceil(cpu.threads()) * (count.div_ceil(runs) + WEIGHT_PATCHES);
        let runs = (least..=count).take(cpu.threads()).min_by_key(time).unwrap_or(least);
        cpu.run(panels * runs, |task, scratch| {
            let columns = self.panels().nth(task / runs).expect("there are tasks for each panel");
            // SAFETY: `run` checked the lengths, and each task has its own panel of its own patches.
            unsafe {
                let products =
                    self.multiply_panel([nth_part(count, runs, task % runs), columns], [sources, weights], scratch);
                write_targets(self.isa, &self.patches, &products, epilogue, out.at(0));
            }
        });
    }

    /// The products' planes for some patches and one panel, in the scratch.
    ///
    /// # Safety
    /// `sources` are filled, and `weights` has the length that `run` checks.
    unsafe fn multiply_panel(
        &self,
        [own, channels]: [Range<usize>; 2],
        [sources, weights]: [&[f32]; 2],
        scratch: &mut Scratch,
    ) -> Planes {
        let (isa, planes, blocks, columns) = (self.isa, self.patches.planes(), self.source_blocks(), channels.len());
        let [weight_stride, target_stride] = [blocks.width, own.len()].map(|rows| plane_stride(rows * columns));
        let products = scratch.at_least(planes * target_stride + (planes + 9) * weight_stride);
        let transformed = products.wrapping_add(planes * target_stride);
        let (height, block_of) =
            (tile_height(isa, columns), |depth| Block { group: 0, columns: channels.clone(), depth });
        let count = own.len().div_ceil(height);
        for index in 0..blocks.count() {
            let [a, next] = [index, index + 1].map(|index| blocks.planes(sources.as_ptr(), index, own.clone()));
            let depth = a.channels.len();
            scratch.rows.clear();
            scratch.rows.extend((0..own.len()).map(|row| [row * depth, row * columns]));
            scratch.terms.clear();
            scratch.terms.extend((0..depth).step_by(UNROLL).map(|term| [term, term * columns]));
            scratch.spans.clear();
            self.taps_of(&block_of(next.channels))
                .iter()
                .for_each(|tap| self.weights.list(weights, tap, &mut scratch.spans));
            let mut spans = Spans { starts: &scratch.spans, lines: isa.panel_width().div_ceil(LINE) };
            let start = if index == 0 { Start::Zero } else { Start::Output };
            // SAFETY: the scratch holds the products, the transformed weights and nine blocks more.
            unsafe {
                let room = transformed.add(planes * weight_stride);
                self.transform_block(weights, &block_of(a.channels), room, transformed, weight_stride);
                for plane in 0..planes {
                    let (left, right) = (a.start.add(plane * a.stride), transformed.add(plane * weight_stride));
                    let tile = Tile::new(left, right, products.add(plane * target_stride), columns);
                    for (at, rows) in tiles(&scratch.rows, height).enumerate() {
                        let (next, half) =
                            (left.wrapping_add(a.stride + rows[0][0]).cast_const(), rows.len() * depth / 2);
                        let ahead = Ahead::Runs { starts: [next, next.wrapping_add(half)], lines: half.div_ceil(LINE) };
                        let spans = spans.take_share((planes - plane) * count - at);
                        Tile { rows, terms: &scratch.terms, has_runs: true, start, ahead, spans, ..tile }.run(isa);
                    }
                }
            }
        }
        Planes { start: products, stride: target_stride, patches: own, channels }
    }

    /// # Safety
    /// The operands have the lengths that `run` checks, and nothing else touches these panels of these patches of `out`.
    unsafe fn run_patches(
        &self,
        [own, panels]: [Range<usize>; 2],
        [x, weights]: [&[f32]; 2],
        epilogue: &Epilogue,
        out: *mut f32,
        scratch: &mut Scratch,
    ) {
        let (isa, planes, depth) = (self.isa, self.patches.planes(), self.patches.channels[0]);
        let [source_stride, target_stride] = [depth, isa.panel_width()].map(|width| plane_stride(own.len() * width));
        let start = scratch.at_least(planes * (source_stride + target_stride));
        let sources = Planes { start, stride: source_stride, patches: own.clone(), channels: 0..depth };
        // SAFETY: the scratch holds both sets of planes, and the caller vouches for the rest.
        unsafe {
            read_sources(isa, &self.patches, x.as_ptr(), &sources);
            let mut b = weights[panels.start * planes * self.weight_stride()..].as_ptr();
            for channels in self.panels().take(panels.end).skip(panels.start) {
                let (columns, start) = (channels.len(), start.add(planes * source_stride));
                scratch.rows.clear();
                scratch.rows.extend((0..own.len()).map(|row| [row * depth, row * columns]));
                scratch.terms.clear();
                scratch.terms.extend((0..depth).step_by(UNROLL).map(|term| [term, term * columns]));
                let height = tile_height(isa, columns);
                let lines = (depth * columns).div_ceil(2 * LINE * own.len().div_ceil(height));
                for plane in 0..planes {
                    let (a, c) = (sources.start.add(plane * source_stride), start.add(plane * target_stride));
                    let next = b.wrapping_add(self.weight_stride());
                    for (index, rows) in tiles(&scratch.rows, height).enumerate() {
                        let starts = [0, 1].map(|half| next.wrapping_add((2 * index + half) * lines * LINE));
                        let ahead = Ahead::Runs { starts, lines };
                        Tile { rows, terms: &scratch.terms, has_runs: true, ahead, ..Tile::new(a, b, c, columns) }
                            .run(isa);
                    }
                    b = next;
                }
                let products = Planes { start, stride: target_stride, patches: own.clone(), channels };
                write_targets(isa, &self.patches, &products, epilogue, out);
            }
        }
    }
}
