//! The right operand of a product, served to the tile a block at a time.

use std::ops::Range;

use super::tile::{Ahead, LINE};
use super::{Matrix, Panels, bf16};
use crate::Isa;
use crate::simd::{copy_rows, transpose};

pub(super) enum Right {
    /// Weights, whose outputs are the columns.
    Packed(Panels),
    /// Weights, whose inputs are the columns.
    PackedTransposed(Panels),
    /// One matrix for each group, starting at these offsets.
    Strided(Matrix, Vec<usize>),
}

/// Some terms of one panel of columns.
#[derive(Clone)]
pub(super) struct Block {
    pub(super) group: usize,
    pub(super) columns: Range<usize>,
    pub(super) depth: Range<usize>,
}

/// A matrix that holds some terms of a block.
struct Piece {
    offset: usize,
    terms: usize,
    /// Between terms, and between columns.
    strides: [usize; 2],
}

impl Right {
    /// The piece that starts at term `k` of the block.
    fn piece(&self, block: &Block, k: usize) -> Piece {
        let (terms, column) = (block.depth.end - k, block.columns.start);
        match self {
            Self::Packed(panels) => {
                let (start, width) = panels.panel(block.group, column);
                Piece { offset: start + k * width, terms, strides: [width, 1] }
            }
            Self::PackedTransposed(panels) => {
                let (tap, output) = (k / panels.outputs, k % panels.outputs);
                let within = output % panels.width;
                let (start, width) = panels.panel(block.group, output - within);
                let offset = start + (tap * panels.inputs + column) * width + within;
                Piece { offset, terms: terms.min(width - within), strides: [1, width] }
            }
            Self::Strided(Matrix { strides, .. }, starts) => {
                Piece { offset: starts[block.group] + k * strides[0] + column * strides[1], terms, strides: *strides }
            }
        }
    }

    /// The block as rows that the tile can read, each a whole number of vectors long. It is copied to `scratch` unless
    /// it already lies so.
    ///
    /// # Safety
    /// `values` must hold the operand, and `scratch` the block with its rows rounded up to whole vectors.
    pub(super) unsafe fn fetch(&self, isa: Isa, values: &[f32], block: &Block, scratch: *mut f32) -> *const f32 {
        let columns = block.columns.len();
        let stride = columns.next_multiple_of(isa.lanes());
        let mut k = block.depth.start;
        while k < block.depth.end {
            let Piece { offset, terms, strides } = self.piece(block, k);
            let from = values[offset..].as_ptr();
            if strides == [stride, 1] && columns == stride && terms == block.depth.len() {
                return from;
            }
            // SAFETY: the piece lies inside the operand, and its rows inside `scratch`.
            unsafe {
                let to = scratch.add((k - block.depth.start) * stride);
                match strides {
                    [from_stride, 1] => copy_rows(isa, from, from_stride, to, stride, terms, columns),
                    [1, from_stride] => transpose(isa, from, from_stride, to, stride, columns, terms),
                    [term_stride, column_stride] => {
                        for (term, column) in (0..terms).flat_map(|term| (0..columns).map(move |n| (term, n))) {
                            *to.add(term * stride + column) = *from.add(term * term_stride + column * column_stride);
                        }
                    }
                }
            }
            k += terms;
        }
        scratch
    }

    /// Lists where a block of weights lies, in runs that are at most as long as a panel is wide.
    pub(super) fn list(&self, values: &[f32], block: &Block, spans: &mut Vec<*const f32>) {
        let mut k = block.depth.start;
        while k < block.depth.end {
            let Piece { offset, terms, strides } = self.piece(block, k);
            let (runs, stride) = if strides[1] == 1 { (terms, strides[0]) } else { (block.columns.len(), strides[1]) };
            spans.extend((0..runs).map(|run| values.as_ptr().wrapping_add(offset + run * stride)));
            k += terms;
        }
    }

    /// Whether [`Self::fetch_pairs`] can serve it.
    pub(super) fn can_pair(&self) -> bool {
        !matches!(self, Self::Strided(matrix, _) if !matrix.strides.contains(&1))
    }

    /// As [`Self::fetch`], with a row for each two terms.
    ///
    /// # Safety
    /// As for [`Self::fetch`], with room for the rows twice over. The operand's terms are even in number.
    pub(super) unsafe fn fetch_pairs(&self, isa: Isa, values: &[f32], block: &Block, scratch: *mut f32) -> *const f32 {
        let columns = block.columns.len();
        let (stride, mut k) = (columns.next_multiple_of(isa.lanes()), block.depth.start);
        while k < block.depth.end {
            let Piece { offset, terms, strides: [term_stride, column_stride] } = self.piece(block, k);
            let (from, count) = (values[offset..].as_ptr(), terms / 2);
            // SAFETY: the piece lies inside the operand, and its rows inside either half of `scratch`.
            unsafe {
                let to = scratch.add((k - block.depth.start) / 2 * stride);
                if column_stride == 1 {
                    for pair in 0..count {
                        let first = from.add(2 * pair * term_stride);
                        bf16::interleave(isa, first, Some(first.add(term_stride)), to.add(pair * stride), columns);
                    }
                } else {
                    let rounded = scratch.add(block.depth.len() / 2 * stride);
                    for column in 0..columns {
                        bf16::neighbours(isa, from.add(column * column_stride), rounded.add(column * count), count);
                    }
                    transpose(isa, rounded, count, to, stride, columns, count);
                }
            }
            k += terms;
        }
        scratch
    }
}

/// Shares out the prefetching of the next block of weights among the tiles of this one. Weights outgrow the caches,
/// and on small batches waiting for them would take as long as the arithmetic.
pub(super) struct Prefetcher<'a> {
    right: &'a Right,
    values: &'a [f32],
    block: Block,
    span: Range<usize>,
    floats_per_tile: usize,
}

impl<'a> Prefetcher<'a> {
    pub(super) fn new(right: &'a Right, values: &'a [f32], mut block: Block, tiles: usize) -> Self {
        if matches!(right, Right::Strided(..)) {
            block.depth = 0..0;
        }
        let floats_per_tile = (block.depth.len() * block.columns.len()).div_ceil(tiles).next_multiple_of(2 * LINE);
        Self { right, values, block, span: 0..0, floats_per_tile }
    }

    /// The next tile's share, as two halves.
    #[inline]
    pub(super) fn next_share(&mut self) -> Ahead {
        let mut halves = [0; 2];
        let mut half = self.floats_per_tile / 2;
        for start in &mut halves {
            if self.span.is_empty() {
                if self.block.depth.is_empty() {
                    return Ahead::Nothing;
                }
                let piece = self.right.piece(&self.block, self.block.depth.start);
                self.block.depth.start += piece.terms;
                self.span = piece.offset..piece.offset + piece.terms * self.block.columns.len();
            }
            half = half.min(self.span.len());
            *start = self.span.start;
            self.span.start += half;
        }
        Ahead::Runs { starts: halves.map(|start| self.values.as_ptr().wrapping_add(start)), lines: half.div_ceil(LINE) }
    }
}
