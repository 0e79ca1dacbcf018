//! Attention that never stores its scores.
//!
//! A task takes a block of queries at a time against all the keys that any of them sees, so a row's softmax is exact in
//! one go, and its scores stay in the cache between the two products. The backward pass computes them again. The heads
//! that share a head of keys take turns along a block, which therefore covers few positions.

mod softmax;

use std::ops::Range;

use onnxfit_threads::nth_part;

use super::tile::{LINE, Start, Tile, tile_height, tiles};
use crate::buffer::Shared;
use crate::scratch::Scratch;
use crate::simd::{copy_rows, prefetch, transpose};
use crate::{Cpu, GRAIN, Isa, StridedRows};
use softmax::{Row, find_seen_keys, score_gradients, weigh};

/// The most rows of queries in a block.
const BLOCK_ROWS: usize = 48;
/// The most terms that a tile takes at once, so that their rows stay in the cache for the next tile.
const BLOCK_TERMS: usize = 256;
/// The blocks of a head of keys are dealt out to give about so many tasks, each of at least so many blocks. That decides
/// the order of the gradients' sums, so it follows from sizes alone.
const WANTED_TASKS: usize = 128;
const TASK_BLOCKS: usize = 3;
/// The most partial sums of those gradients.
const MOST_PARTS: usize = 8;

/// The sizes and the settings of an attention layer. No size may be zero.
///
/// Operands are indexed by batch, head and position. Results are dense, in the order batch, position, head.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    /// Each serves an equal run of `heads`.
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// Of a query and a key, and of a value.
    pub widths: [usize; 2],
    pub scale: f32,
    /// The score of a key that is not visible.
    pub fill: f32,
    /// Multiplies the weights that are kept.
    pub kept_scale: f32,
    /// Whether weights that are NaN become zero.
    pub zeroes_nan: bool,
}

/// The operands of [`Attention`]. Each mask has a row of keys for each query.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct AttentionOperands<'a> {
    pub query: StridedRows<'a, f32>,
    pub key: StridedRows<'a, f32>,
    pub value: StridedRows<'a, f32>,
    pub visible: Option<StridedRows<'a, u8>>,
    pub bias: Option<StridedRows<'a, f32>>,
    pub kept: Option<StridedRows<'a, u8>>,
}

/// A matrix whose rows can be read in whole vectors.
#[derive(Clone, Copy)]
struct Padded {
    start: *mut f32,
    stride: usize,
}

/// An odd number of cache lines, so that a walk down a column uses every set of the cache. A row that one tile reads
/// whole needs no such gap.
fn padded(len: usize) -> usize {
    if len <= 4 * LINE { len.next_multiple_of(LINE) } else { (len.div_ceil(LINE) | 1) * LINE }
}

/// Room for matrices of these sizes.
fn allocate<const N: usize>(scratch: &mut Scratch, sizes: [[usize; 2]; N]) -> [Padded; N] {
    let mut next = scratch.at_least(sizes.iter().map(|&[rows, columns]| rows * padded(columns)).sum());
    sizes.map(|[rows, columns]| {
        let (start, stride) = (next, padded(columns));
        next = next.wrapping_add(rows * stride);
        Padded { start, stride }
    })
}

/// One task's head of keys, and the block of queries that it is at.
struct Task<'a> {
    isa: Isa,
    plan: &'a Attention,
    operands: &'a AttentionOperands<'a>,
    scratch: &'a mut Scratch,
    sample: usize,
    key_head: usize,
    /// Only the first `height` are in use.
    rows: [Row; BLOCK_ROWS],
    height: usize,
    /// The keys that any of them sees.
    seen: Range<usize>,
}

impl Attention {
    fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    fn result_row(&self, [sample, head, position]: [usize; 3]) -> usize {
        (sample * self.queries + position) * self.heads + head
    }

    fn blocks(&self) -> usize {
        (self.group() * self.queries).div_ceil(BLOCK_ROWS)
    }

    fn parts(&self) -> usize {
        WANTED_TASKS.div_ceil(self.batch * self.key_heads).min(self.blocks() / TASK_BLOCKS).max(1)
    }

    /// The floats in the gradients of the keys and of the values.
    fn key_lens(&self) -> [usize; 2] {
        self.widths.map(|width| self.batch * self.keys * self.key_heads * width)
    }

    /// The floats of workspace that [`Self::gradient`] needs.
    pub fn workspace_len(&self) -> usize {
        (self.parts().min(MOST_PARTS) - 1) * self.key_lens().iter().sum::<usize>()
    }

    fn check(&self, operands: &AttentionOperands) {
        let of_queries = |len| [self.batch, self.heads, self.queries, len];
        assert!(self.heads.is_multiple_of(self.key_heads));
        operands.query.check(of_queries(self.widths[0]));
        operands.key.check([self.batch, self.key_heads, self.keys, self.widths[0]]);
        operands.value.check([self.batch, self.key_heads, self.keys, self.widths[1]]);
        operands.bias.iter().for_each(|bias| bias.check(of_queries(self.keys)));
        [operands.visible, operands.kept].iter().flatten().for_each(|mask| mask.check(of_queries(self.keys)));
    }

    /// Calls `work` with each part of each head of keys.
    fn each_task(&self, cpu: &mut Cpu, operands: &AttentionOperands, parts: usize, work: impl Fn(Task, usize) + Sync) {
        let (isa, scores) = (cpu.isa(), self.group() * self.queries * self.keys / parts);
        cpu.run_ranges(self.batch * self.key_heads * parts, GRAIN / 4 / scores.max(1), |tasks, scratch| {
            for task in tasks {
                let (sample, key_head) = (task / parts / self.key_heads, task / parts % self.key_heads);
                let (rows, height, seen) = ([Row::default(); BLOCK_ROWS], 0, 0..0);
                work(Task { isa, plan: self, operands, scratch, sample, key_head, rows, height, seen }, task % parts);
            }
        });
    }

    /// Computes `y`.
    pub fn run(&self, cpu: &mut Cpu, operands: &AttentionOperands, y: &mut [f32]) {
        let (&Self { keys, widths: [width, value_width], .. }, parts) = (self, self.parts());
        self.check(operands);
        assert_eq!(y.len(), self.batch * self.queries * self.heads * value_width);
        let y = Shared::new(y);
        // SAFETY: the lengths were checked, the scratch holds each matrix, and each task has its own rows of `y`.
        self.each_task(cpu, operands, parts, |mut task, part| unsafe {
            let sizes = [[width, keys], [keys, value_width], [BLOCK_ROWS, keys]];
            let [turned_keys, values, weights] = allocate(task.scratch, sizes);
            task.prefetch_head(operands.key, width);
            task.prefetch_head(operands.value, value_width);
            task.turn(operands.key, width, turned_keys);
            let values = task.fetch(operands.value, value_width, values);
            for block in (part..self.blocks()).step_by(parts) {
                task.start_block(block);
                task.prefetch_block(operands.query, width, y.at(0), value_width);
                task.against_keys(operands.query, width, turned_keys, weights);
                weigh(task.isa, self, &task.rows[..task.height], task.seen.clone(), weights, true);
                task.sum_over_keys(weights, values, value_width, y.at(0));
            }
        });
    }

    /// The gradients of the queries, the keys and the values.
    pub fn gradient(
        &self,
        cpu: &mut Cpu,
        dy: StridedRows<f32>,
        operands: &AttentionOperands,
        workspace: &mut [f32],
        [dquery, dkey, dvalue]: [&mut [f32]; 3],
    ) {
        let (&Self { keys, widths: [width, value_width], .. }, parts) = (self, self.parts().min(MOST_PARTS));
        let (lens, partial) = (self.key_lens(), &mut workspace[..self.workspace_len()]);
        self.check(operands);
        dy.check([self.batch, self.heads, self.queries, value_width]);
        assert!(dquery.len() == self.batch * self.queries * self.heads * width && [dkey.len(), dvalue.len()] == lens);
        let (dquery, totals, partial) = (Shared::new(dquery), [dkey, dvalue].map(Shared::new), Shared::new(partial));
        let sums_of = |part: usize, which: usize| match part {
            0 => totals[which].at(0),
            _ => partial.at((part - 1) * (lens[0] + lens[1]) + which * lens[0]),
        };
        // SAFETY: the lengths were checked, and the scratch holds each matrix. Each task has its own rows of `dquery`, and
        // its own head of its own part's sums.
        self.each_task(cpu, operands, parts, |mut task, part| unsafe {
            let (block, widest) = ([BLOCK_ROWS, keys], [BLOCK_ROWS, width.max(value_width)]);
            let (of_keys, of_values) = ([keys, width], [keys, value_width]);
            let sizes = [[width, keys], [value_width, keys], of_keys, block, block, of_keys, of_values, widest];
            let [turned_keys, turned_values, plain_keys, weights, slopes, dkey, dvalue, gathered] =
                allocate(task.scratch, sizes);
            task.prefetch_head(operands.key, width);
            task.prefetch_head(operands.value, value_width);
            task.turn(operands.key, width, turned_keys);
            task.turn(operands.value, value_width, turned_values);
            let plain_keys = task.fetch(operands.key, width, plain_keys);
            [dkey, dvalue].iter().for_each(|sums| sums.start.write_bytes(0, keys * sums.stride));
            for block in (part..self.blocks()).step_by(parts) {
                task.start_block(block);
                task.prefetch_block(operands.query, width, dquery.at(0), width);
                task.prefetch_block(dy, value_width, dquery.at(0), 0);
                task.against_keys(operands.query, width, turned_keys, weights);
                task.against_keys(dy, value_width, turned_values, slopes);
                weigh(task.isa, self, &task.rows[..task.height], task.seen.clone(), weights, false);
                score_gradients(task.isa, self, &task.rows[..task.height], task.seen.clone(), weights, slopes);
                task.sum_over_keys(slopes, plain_keys, width, dquery.at(0));
                task.add_over_queries(slopes, (operands.query, width), gathered, dkey);
                task.add_over_queries(weights, (dy, value_width), gathered, dvalue);
            }
            for (which, (sums, width)) in [(dkey, width), (dvalue, value_width)].into_iter().enumerate() {
                let to = sums_of(part, which).add((task.sample * keys * self.key_heads + task.key_head) * width);
                copy_rows(task.isa, sums.start, sums.stride, to, self.key_heads * width, keys, width);
            }
        });
        for which in (0..2).filter(|_| parts > 1) {
            cpu.run_ranges(lens[which], GRAIN / 2, |range, _| {
                for part in 1..parts {
                    // SAFETY: the ranges are disjoint, and lie in each part's sums.
                    let (total, own) = unsafe {
                        let own = std::slice::from_raw_parts(sums_of(part, which).add(range.start), range.len());
                        (totals[which].part(range.clone()), own)
                    };
                    total.iter_mut().zip(own).for_each(|(total, own)| *total += own);
                }
            });
        }
    }
}

// The methods below are safe to call with operands that the plan has checked, and with matrices of the sizes that they
// name, which nothing else touches.
impl Task<'_> {
    /// A head's rows are short and lie far apart, which no hardware prefetcher follows.
    fn prefetch_head(&self, from: StridedRows<f32>, width: usize) {
        for key in 0..self.plan.keys.min(BLOCK_TERMS) {
            prefetch_row(from.row([self.sample, self.key_head, key]), width);
        }
    }

    /// The same goes for the block's rows of an operand, and of a result.
    fn prefetch_block(&self, from: StridedRows<f32>, width: usize, out: *const f32, out_width: usize) {
        for row in &self.rows[..self.height] {
            prefetch_row(from.row(row.place), width);
            prefetch_row(out.wrapping_add(self.plan.result_row(row.place) * out_width), out_width);
        }
    }

    /// Writes this head's keys or values as `[width, keys]`.
    unsafe fn turn(&self, from: StridedRows<f32>, width: usize, to: Padded) {
        let first = from.row([self.sample, self.key_head, 0]);
        // SAFETY: see above.
        unsafe { transpose(self.isa, first, from.strides[2], to.start, to.stride, self.plan.keys, width) }
    }

    /// This head's keys or values as `[keys, width]`. They are read where they lie if a copy would not pay.
    unsafe fn fetch(&self, from: StridedRows<f32>, width: usize, to: Padded) -> Padded {
        let (first, stride) = (from.row([self.sample, self.key_head, 0]), from.strides[2]);
        let is_read_once = self.plan.group() * self.plan.queries <= tile_height(self.isa, width);
        if width.is_multiple_of(self.isa.lanes()) && (is_read_once || stride == width) {
            return Padded { start: first.cast_mut(), stride };
        }
        // SAFETY: see above.
        unsafe { copy_rows(self.isa, first, stride, to.start, to.stride, self.plan.keys, width) };
        to
    }

    unsafe fn start_block(&mut self, block: usize) {
        let (plan, operands, group) = (self.plan, self.operands, self.plan.group());
        let rows = nth_part(group * plan.queries, plan.blocks(), block);
        let (mut position, mut member) = (rows.start / group, rows.start % group);
        self.height = rows.len();
        for row in &mut self.rows[..self.height] {
            let place = [self.sample, self.key_head * group + member, position];
            let [visible, kept] = [operands.visible, operands.kept].map(|mask| mask.map(|mask| mask.row(place)));
            *row = Row { place, visible, bias: operands.bias.map(|bias| bias.row(place)), kept };
            (position, member) = if member + 1 < group { (position, member + 1) } else { (position + 1, 0) };
        }
        self.seen = 0..plan.keys;
        if plan.keys > 2 * LINE && (operands.visible.is_some() || operands.bias.is_some()) {
            // SAFETY: see above.
            unsafe { find_seen_keys(self.isa, plan, &self.rows[..self.height], &mut self.seen) }
        }
    }

    /// Sets the block's rows of `to` to the dot products of its rows of `left` with the seen columns of `turned`.
    unsafe fn against_keys(&mut self, left: StridedRows<f32>, width: usize, turned: Padded, to: Padded) {
        let rows = self.rows[..self.height].iter().zip(0..).map(|(row, at)| [left.offset(row.place), at * to.stride]);
        list(self.scratch, rows, (0..width).map(|term| [term, term * turned.stride]));
        let [b, c] = [turned, to].map(|matrix| matrix.start.wrapping_add(self.seen.start));
        // SAFETY: see above.
        unsafe { multiply(self.isa, self.scratch, Tile::new(left.values.as_ptr(), b, c, self.seen.len())) }
    }

    /// Sets the block's rows of the result `out` to the sums of the rows of `right`, weighted by `left`.
    unsafe fn sum_over_keys(&mut self, left: Padded, right: Padded, width: usize, out: *mut f32) {
        let target = |place| self.plan.result_row(place) * width;
        let rows = self.rows[..self.height].iter().zip(0..).map(|(row, at)| [at * left.stride, target(row.place)]);
        list(self.scratch, rows, self.seen.clone().map(|key| [key, key * right.stride]));
        // SAFETY: see above.
        unsafe { multiply(self.isa, self.scratch, Tile::new(left.start, right.start, out, width)) }
    }

    /// Adds to each seen key's row of `sums` the block's rows of `right`, weighted by that key's column of `left`.
    unsafe fn add_over_queries(
        &mut self,
        left: Padded,
        (right, width): (StridedRows<f32>, usize),
        gathered: Padded,
        sums: Padded,
    ) {
        let terms = (0..self.height).map(|row| [row * left.stride, row * gathered.stride]);
        list(self.scratch, self.seen.clone().map(|key| [key, key * sums.stride]), terms);
        // SAFETY: see above.
        unsafe {
            for (at, row) in self.rows[..self.height].iter().enumerate() {
                gathered.start.add(at * gathered.stride).copy_from_nonoverlapping(right.row(row.place), width);
            }
            let tile = Tile { start: Start::Output, ..Tile::new(left.start, gathered.start, sums.start, width) };
            multiply(self.isa, self.scratch, tile);
        }
    }
}

fn prefetch_row(start: *const f32, len: usize) {
    (0..len).step_by(LINE).for_each(|at| prefetch(start.wrapping_add(at)));
}

fn list(scratch: &mut Scratch, rows: impl Iterator<Item = [usize; 2]>, terms: impl Iterator<Item = [usize; 2]>) {
    scratch.rows.clear();
    scratch.rows.extend(rows);
    scratch.terms.clear();
    scratch.terms.extend(terms);
}

/// Runs a tile of any width on the rows and the terms that the scratch lists.
///
/// # Safety
/// As for [`Tile::run`].
unsafe fn multiply(isa: Isa, scratch: &Scratch, whole: Tile) {
    for first in (0..whole.columns).step_by(isa.panel_width()) {
        let columns = isa.panel_width().min(whole.columns - first);
        let mut tile = Tile { b: whole.b.wrapping_add(first), c: whole.c.wrapping_add(first), columns, ..whole };
        for terms in scratch.terms.chunks(BLOCK_TERMS) {
            for rows in tiles(&scratch.rows, tile_height(isa, columns)) {
                // SAFETY: the caller vouches for the offsets.
                unsafe { Tile { rows, terms, ..tile }.run(isa) }
            }
            tile.start = Start::Output;
        }
    }
}
