//! The convolution, and its gradient with respect to the input.

use std::ops::Range;

use super::transforms::{Planes, read_sources, read_taps, write_targets};
use super::{Patches, Rounding, plane_stride};
use crate::Cpu;
use crate::buffer::Shared;
use crate::gemm::Panels;
use crate::gemm::right::{Block, Right};
use crate::gemm::tile::{Ahead, LINE, Tile, UNROLL, tile_height, tiles};
use crate::scratch::Scratch;
use crate::{Convolution, Direction, Epilogue, Isa};
use onnxfit_threads::nth_part;

/// A task's planes should fit half of the second-level cache, in floats.
const TASK_FLOATS: usize = 128 << 10;
/// But with fewer patches than this, it would mostly wait for the weights, which each task reads in full.
const MIN_PATCHES: usize = 48;
/// Transformed weights of up to this many floats stay in that cache from one task to the next.
const CACHED_WEIGHTS: usize = 160 << 10;

/// A planned convolution, with weights in [`Panels::convolution`] order.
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

    /// The floats of workspace that [`Self::run`] needs, for the transformed weights.
    pub fn workspace_len(&self) -> usize {
        self.panels().len() * self.patches.planes() * self.weight_stride()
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
        self.transform_weights(cpu, weights, &Shared::new(transformed));

        let fitting = TASK_FLOATS / (patches.planes() * (depth + self.isa.panel_width()));
        let most = fitting.max(if transformed.len() <= CACHED_WEIGHTS { MIN_PATCHES / 2 } else { MIN_PATCHES });
        let tasks = patches.count().div_ceil(most - most % 6).next_multiple_of(cpu.threads()).min(patches.count());
        let out = Shared::new(out);
        // SAFETY: the lengths were checked, and each task has its own patches.
        cpu.run(tasks, |task, scratch| unsafe {
            self.run_patches(nth_part(patches.count(), tasks, task), [x, transformed], &epilogue, out.at(0), scratch);
        });
    }

    fn transform_weights(&self, cpu: &mut Cpu, weights: &[f32], transformed: &Shared<f32>) {
        let (depth, stride) = (self.patches.channels[0], self.weight_stride());
        cpu.run(self.panels().len(), |panel, scratch| {
            let columns = self.panels().nth(panel).expect("there is a task for each panel");
            let len = depth * columns.len();
            // SAFETY: `run` checked the lengths, the scratch holds the panel, and each task has its own planes.
            unsafe {
                let block = Block { group: 0, columns, depth: 0..9 * depth };
                let taps = self.weights.fetch(self.isa, weights, &block, scratch.at_least(9 * len));
                // Going backward, the window is turned around.
                let (first, step) = match self.direction {
                    Direction::Forward => (taps, len as isize),
                    Direction::Backward => (taps.add(8 * len), -(len as isize)),
                };
                let planes = transformed.at(panel * self.patches.planes() * stride);
                read_taps(self.isa, self.patches.side, first, step, len, planes, stride);
            }
        });
    }

    /// # Safety
    /// The operands have the lengths that `run` checks, and nothing else touches these patches of `out`.
    unsafe fn run_patches(
        &self,
        own: Range<usize>,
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
            let mut b = weights.as_ptr();
            for channels in self.panels() {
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
                        let (terms, ahead) = (&scratch.terms[..], Ahead::Runs { starts, lines });
                        Tile { rows, terms, has_runs: true, ahead, ..Tile::new(a, b, c, columns) }.run(isa);
                    }
                    b = next;
                }
                let products = Planes { start, stride: target_stride, patches: own.clone(), channels };
                write_targets(isa, &self.patches, &products, epilogue, out);
            }
        }
    }
}
