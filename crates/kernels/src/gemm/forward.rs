//! Products whose rows are samples: matrix products, convolutions, and their gradients with respect to the input.

use std::ops::Range;

use super::epilogue::{Epilogue, finish_rows};
use super::right::{Block, Prefetcher, Right};
use super::rows::{Convolution, Matrix, Rows};
use super::tile::{LINE, Spans, Start, Tile, UNROLL, prefetch_span, tile_height, tiles};
use super::{Panels, bf16};
use crate::Cpu;
use crate::buffer::Shared;
use crate::scratch::{SCRATCH_FLOATS, Scratch};
use crate::simd::STREAM_AHEAD;
use crate::{Activation, Direction, Isa};
use onnxfit_threads::nth_part;

/// The most terms in a block, which stays in the second-level cache while the rows pass.
const BLOCK_DEPTH: usize = 640;
/// The most rows in a task, whose operands and results share that cache.
const TASK_ROWS: usize = 512;
/// Each task reads its panel of weights, and may transpose it. That takes about as long as so many rows.
const TASK_OVERHEAD_ROWS: usize = 8;
const LEAST_TASK_ROWS: usize = 24;
/// A matrix's rows in a task should still be there for the next panel. With more terms than this, not even a few are.
const DEEP: usize = 4096;
/// With fewer terms than this, a product mostly waits for the cache lines of its results.
const SHALLOW: usize = 64;
/// The epilogue takes about this many rows at a time, which are still in the first-level cache.
const FINISHED_ROWS: usize = 24;
/// The fewest multiply-adds that are worth handing to another thread.
pub(super) const TASK_WORK: usize = 200_000;

const _: () = assert!(2 * BLOCK_DEPTH * 64 <= SCRATCH_FLOATS);

/// A planned product. No size may be zero.
pub struct Gemm {
    isa: Isa,
    rows: Rows,
    right: Right,
    /// For each group or batch entry: where its left operand starts, where its results start, and its first bias.
    groups: Vec<[usize; 3]>,
    /// Result columns in each group.
    columns: usize,
    /// The least lengths of the left operand, the right operand and the result.
    lens: [usize; 3],
    /// Whether the operands are rounded to bf16. The left one's offsets and terms then count pairs.
    is_bf16: bool,
    /// Whether the results are added to what is there.
    adds: bool,
}

impl Gemm {
    /// A convolution, or its gradient with respect to the input, with weights in `Panels::convolution` order.
    pub fn convolution(isa: Isa, convolution: &Convolution, direction: Direction) -> Self {
        assert!(!convolution.is_depthwise());
        let rows = Rows::convolution(convolution, direction);
        let panels = Panels::convolution(isa, convolution);
        let (right, columns) = Self::packed(panels, direction);
        let groups = (0..convolution.groups).map(|g| [g * rows.channels, g * columns, g * columns]).collect();
        let [left_len, out_len] = rows.image_lens();
        Self {
            isa,
            rows,
            right,
            groups,
            columns,
            lens: [left_len, panels.count(), out_len],
            is_bf16: false,
            adds: false,
        }
        .paired()
    }

    /// `left` times weights in `Panels::matrix` order or, backward, times their transpose. The result is row-major.
    pub fn dense(isa: Isa, left: Matrix, columns: usize, direction: Direction) -> Self {
        let panels = match direction {
            Direction::Forward => Panels::matrix(isa, left.shape[1], columns),
            Direction::Backward => Panels::matrix(isa, columns, left.shape[1]),
        };
        let lens = [left.extent(), panels.count(), left.shape[0] * columns];
        let right = Self::packed(panels, direction).0;
        Self {
            isa,
            rows: Rows::matrix(left, columns),
            right,
            groups: vec![[0; 3]],
            columns,
            lens,
            is_bf16: false,
            adds: false,
        }
        .paired()
    }

    /// One product for each entry of `starts`, which says where its two operands lie. The results are row-major.
    pub fn batched(isa: Isa, left: Matrix, right: Matrix, starts: &[[usize; 2]]) -> Self {
        assert_eq!(left.shape[1], right.shape[0]);
        let (columns, each) = (right.shape[1], left.shape[0] * right.shape[1]);
        let last = |side: usize| starts.iter().map(|start| start[side]).max().unwrap_or(0);
        Self {
            isa,
            rows: Rows::matrix(left, columns),
            right: Right::Strided(right, starts.iter().map(|start| start[1]).collect()),
            groups: starts.iter().enumerate().map(|(index, start)| [start[0], index * each, 0]).collect(),
            columns,
            lens: [last(0) + left.extent(), last(1) + right.extent(), starts.len() * each],
            is_bf16: false,
            adds: false,
        }
        .paired()
    }

    /// The same product of two matrices, with the rows of its result so far apart.
    pub(super) fn with_row_stride(mut self, stride: usize) -> Self {
        assert!(self.groups.len() == 1 && self.rows.taps == 1 && stride >= self.columns);
        self.rows.set_target_stride(stride);
        self.lens[2] = self.rows.count * stride;
        self
    }

    /// The same product, added to the results that are there if it `adds`. It then takes no bias.
    pub(super) fn adding(self, adds: bool) -> Self {
        Self { adds, ..self }
    }

    /// The same product in bf16, if that is asked for, pays and can be done.
    fn paired(mut self) -> Self {
        self.is_bf16 = self.isa.is_bf16()
            && self.columns * self.rows.taps >= bf16::LEAST_USES
            && self.rows.count >= bf16::LEAST_ROWS
            && self.right.can_pair()
            && self.groups.iter().all(|group| group[0].is_multiple_of(2))
            && self.rows.pair_channels();
        if self.is_bf16 {
            self.groups.iter_mut().for_each(|group| group[0] /= 2);
        }
        self
    }

    /// The floats of workspace that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        if self.is_bf16 { self.lens[0] / 2 } else { 0 }
    }

    fn packed(panels: Panels, direction: Direction) -> (Right, usize) {
        match direction {
            Direction::Forward => (Right::Packed(panels), panels.outputs),
            Direction::Backward => (Right::PackedTransposed(panels), panels.inputs),
        }
    }

    /// Computes the product into `out`.
    pub fn run<'a>(
        &self,
        cpu: &mut Cpu,
        [mut left, right]: [&'a [f32]; 2],
        epilogue: Epilogue,
        workspace: &'a mut [f32],
        out: &mut [f32],
    ) {
        assert!(left.len() >= self.lens[0] && right.len() >= self.lens[1] && out.len() == self.lens[2]);
        Epilogue { slope: None, ..epilogue }
            .check(self.groups.last().map_or(0, |group| group[2]) + self.columns, out.len());
        if self.is_bf16 {
            bf16::pair_neighbours(cpu, &left[..self.lens[0]], &mut workspace[..self.workspace_len()]);
            left = workspace;
        }
        let panels = self.groups.len() * self.panels_per_group();
        let work = out.len() * self.depth();
        // Rows are cut finer only when the panels alone cannot keep the threads evenly busy.
        let wanted = if cpu.threads() == 1 { 1 } else { (work / TASK_WORK).clamp(1, 2 * cpu.threads()) };
        let most_rows = if self.rows.taps == 1 && self.depth() <= DEEP {
            (self.isa.cached_floats() / self.depth()).clamp(96, TASK_ROWS)
        } else {
            TASK_ROWS
        };
        let (least, most) = (self.rows.count.div_ceil(most_rows), self.rows.count.div_ceil(LEAST_TASK_ROWS));
        let least = least.max(wanted.div_ceil(panels).min(most));
        // A few more chunks may fill the threads' last round of tasks.
        let time = |chunks: usize| {
            (chunks * panels).div_ceil(cpu.threads()) * (self.rows.count.div_ceil(chunks) + TASK_OVERHEAD_ROWS)
        };
        let candidates = least..=most.min(least + cpu.threads() - 1).max(least);
        let chunks = candidates.min_by_key(|&chunks| time(chunks)).unwrap_or(least);
        let out = Shared::new(out);
        cpu.run_ranges(chunks * panels, chunks * panels * TASK_WORK / work / 8, |tasks, scratch| {
            for task in tasks {
                let rows = nth_part(self.rows.count, chunks, task / panels);
                // SAFETY: the lengths were checked, and each task has its own rows of its own panel.
                unsafe { self.run_panel(rows, task % panels, [left, right], &epilogue, &out, scratch) }
            }
        });
    }

    fn depth(&self) -> usize {
        self.rows.taps * self.rows.channels
    }

    fn panels_per_group(&self) -> usize {
        self.columns.div_ceil(self.isa.panel_width())
    }

    /// The block of a panel that starts at term `k`. Blocks are equally deep, in whole panels of transposed weights.
    fn block(&self, panel: usize, k: usize) -> Block {
        let (width, depth) = (self.isa.panel_width(), self.depth());
        let first = panel % self.panels_per_group() * width;
        let step = depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(width);
        Block {
            group: panel / self.panels_per_group() % self.groups.len(),
            columns: first..self.columns.min(first + width),
            depth: k..depth.min(k + step),
        }
    }

    /// A block as the right operand counts its terms.
    fn unpaired(&self, block: &Block) -> Block {
        let factor = 1 + usize::from(self.is_bf16);
        Block { depth: factor * block.depth.start..factor * block.depth.end, ..block.clone() }
    }

    /// # Safety
    /// The operands have the lengths that `run` checks, and nothing else touches these rows of this panel.
    unsafe fn run_panel(
        &self,
        rows: Range<usize>,
        panel: usize,
        [left, right]: [&[f32]; 2],
        epilogue: &Epilogue,
        out: &Shared<f32>,
        scratch: &mut Scratch,
    ) {
        self.rows.list(rows.clone(), &mut scratch.rows);
        let mut block = self.block(panel, 0);
        let [left_start, out_start, first_bias] = self.groups[block.group];
        let (columns, first_column) = (block.columns.len(), block.columns.start);
        let (start, height) = (out_start + first_column, tile_height(self.isa, columns));
        let has_runs = self.rows.channel_stride == 1 && self.rows.channels.is_multiple_of(UNROLL);
        // The tile itself adds the bias and applies the ReLU, unless another step comes before them.
        let own_columns = first_bias + first_column..first_bias + first_column + columns;
        let (tile_bias, is_scaled) = (epilogue.bias.filter(|_| epilogue.scale.is_none()), epilogue.scale.is_some());
        let first_sums = tile_bias.map_or(Start::Zero, |bias| Start::Bias(bias[own_columns.clone()].as_ptr()));
        let tile_relu = epilogue.activation == Some(Activation::Relu) && epilogue.addend.is_none() && !is_scaled;
        let epilogue = &Epilogue {
            bias: epilogue.bias.filter(|_| is_scaled),
            activation: epilogue.activation.filter(|_| !tile_relu),
            ..*epilogue
        };
        let (a, c, stride) = (left[left_start..].as_ptr(), out.at(start), columns.next_multiple_of(self.isa.lanes()));
        let [addend, gate] = [epilogue.addend, epilogue.gate]
            .map(|all| all.filter(|all| all.len() > self.isa.cached_floats()).map(|all| all[start..].as_ptr()));
        while !block.depth.is_empty() {
            let next = self.block(panel, block.depth.end);
            let upcoming = self.unpaired(&if next.depth.is_empty() { self.block(panel + 1, 0) } else { next.clone() });
            let mut prefetcher = Prefetcher::new(&self.right, right, upcoming, rows.len().div_ceil(height));
            // The rows of a strided convolution's gradient may have no tap in a block.
            let mut b = None;
            for (class, part) in self.rows.classes_of(rows.clone()) {
                // A class with no taps gets its zeros in the first block.
                let first = class.taps.first().map_or(0, |tap| tap.index * self.rows.channels);
                let end = class.taps.last().map_or(1, |tap| (tap.index + 1) * self.rows.channels);
                let (begun, finishes) = (first < block.depth.start, end <= block.depth.end);
                let steps = [stride, if has_runs { UNROLL } else { 1 }];
                self.rows.terms(class, block.depth.clone(), steps, &mut scratch.terms);
                if scratch.terms.is_empty() && !block.depth.contains(&first) {
                    continue;
                }
                if !scratch.terms.is_empty() && b.is_none() {
                    let fetch = if self.is_bf16 { Right::fetch_pairs } else { Right::fetch };
                    // SAFETY: a block is at most `BLOCK_DEPTH` rows of one panel, which the scratch holds twice.
                    b = Some(unsafe { fetch(&self.right, self.isa, right, &self.unpaired(&block), scratch.floats()) });
                }
                let tile = Tile {
                    terms: &scratch.terms,
                    has_runs,
                    is_bf16: self.is_bf16,
                    start: if begun || self.adds { Start::Output } else { first_sums },
                    relu: finishes && tile_relu,
                    ..Tile::new(a, b.unwrap_or(std::ptr::null()), c, columns)
                };
                let results = (!begun && out.len() > self.isa.cached_floats()).then_some(c.cast_const());
                let mut streams = [results, addend.filter(|_| finishes), gate.filter(|_| finishes)];
                streams.sort_by_key(Option::is_none);
                // A tile with few terms is over before its own results could arrive.
                let is_shallow = scratch.terms.len() * steps[1] < SHALLOW;
                let (mut spans, lines) = ([a; 24], columns.div_ceil(LINE));
                let (listed, mut done, mut finished) = (&scratch.rows[part], 0, 0);
                for rows in tiles(listed, height) {
                    let mut count = 0;
                    for stream in streams.iter().map_while(|stream| *stream) {
                        for span in rows.iter().map(|row| stream.wrapping_add(row[1])) {
                            if is_shallow {
                                prefetch_span(span.wrapping_add(STREAM_AHEAD), lines);
                            } else {
                                spans[count] = span;
                                count += 1;
                            }
                        }
                    }
                    done += rows.len();
                    // SAFETY: rows and terms come from the geometry that gave the checked lengths.
                    unsafe {
                        let spans = Spans { starts: &spans[..count], lines };
                        Tile { rows, ahead: prefetcher.next_share(), spans, ..tile }.run(self.isa);
                        if finishes && !epilogue.is_empty() && done >= listed.len().min(finished + FINISHED_ROWS) {
                            let rows = &listed[std::mem::replace(&mut finished, done)..done];
                            finish_rows(self.isa, epilogue, out.at(0), start, rows, own_columns.clone());
                        }
                    }
                }
            }
            block = next;
        }
    }
}
