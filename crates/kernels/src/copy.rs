//! Copies between strided views: transposes, slices, concatenation, broadcasts and weight packing.

use std::cmp::Reverse;

use crate::buffer::Shared;
use crate::simd::{copy_rows, interleave_rows, transpose};
use crate::{Cpu, GRAIN, Isa};

/// One axis of a copy: its length, and its stride on each side, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct CopyAxis {
    pub len: usize,
    pub from: isize,
    pub to: isize,
}

/// A longer run is left to `memcpy`.
const SHORT_RUN: usize = 512;
const UNIT: CopyAxis = CopyAxis { len: 1, from: 1, to: 1 };

/// A planned copy.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    /// At least two, outermost first. The last two are copied as one plane.
    axes: Vec<CopyAxis>,
    starts: [usize; 2],
}

impl StridedCopy {
    /// A copy whose first element goes from offset `from` to offset `to`. No axis may be empty, and no two elements
    /// may have the same target.
    pub fn new(axes: &[CopyAxis], from: usize, to: usize) -> Self {
        assert!(axes.iter().all(|axis| axis.len > 0));
        let mut sorted: Vec<_> = axes.iter().copied().filter(|axis| axis.len > 1).collect();
        sorted.sort_by_key(|axis| Reverse(axis.to.abs()));
        // Tasks write without locks, so each stride must step over everything inside it.
        let mut span = 0;
        for axis in sorted.iter().rev() {
            assert!(axis.to.unsigned_abs() > span, "a copy's targets overlap");
            span += axis.to.unsigned_abs() * (axis.len - 1);
        }
        let mut merged = vec![UNIT; 2];
        for axis in sorted {
            match merged.last_mut() {
                Some(outer)
                    if outer.from == axis.from * axis.len as isize && outer.to == axis.to * axis.len as isize =>
                {
                    *outer = CopyAxis { len: outer.len * axis.len, ..axis };
                }
                _ => merged.push(axis),
            }
        }
        // The axis that is contiguous in the source joins the plane, which makes that a transposition.
        let last = merged.len() - 1;
        if let Some(index) = merged[..last].iter().position(|axis| axis.from == 1 && axis.len > 1) {
            merged[index..last].rotate_left(1);
        }
        Self { axes: merged, starts: [from, to] }
    }

    /// Copies elements of `size` bytes: 1, 2, 4 or 8. Both slices must be aligned for them.
    pub fn run(&self, cpu: &mut Cpu, size: usize, from: &[u8], to: &mut [u8]) {
        match size {
            1 => self.run_as::<u8>(cpu, from, to),
            2 => self.run_as::<u16>(cpu, from, to),
            4 => self.run_as::<u32>(cpu, from, to),
            8 => self.run_as::<u64>(cpu, from, to),
            _ => panic!("no element has {size} bytes"),
        }
    }

    fn run_as<T: bytemuck::Pod + Send + Sync>(&self, cpu: &mut Cpu, from: &[u8], to: &mut [u8]) {
        let (from, to) = (bytemuck::cast_slice::<u8, T>(from), Shared::new(bytemuck::cast_slice_mut::<u8, T>(to)));
        assert!(self.fits(self.starts[0], from.len(), |axis| axis.from));
        assert!(self.fits(self.starts[1], to.len(), |axis| axis.to));
        let (outer, &[rows, columns]) = self.axes.split_last_chunk().expect("there are at least two axes");
        // A large plane is cut into bands, and a long run into pieces, so that threads can share them.
        let width = columns.len.min(4 * GRAIN);
        let height = (GRAIN / width).max(1).next_multiple_of(if columns.from == 1 { 1 } else { 16 }).min(rows.len);
        let (bands, pieces) = (rows.len.div_ceil(height), columns.len.div_ceil(width));
        let count = outer.iter().map(|axis| axis.len).product::<usize>() * bands * pieces;
        let isa = cpu.isa();
        cpu.run_ranges(count, GRAIN / (width * height), |blocks, _| {
            for block in blocks {
                let (column, row) = (block % pieces * width, block / pieces % bands * height);
                let mut source = self.starts[0] as isize + row as isize * rows.from + column as isize * columns.from;
                let mut target = self.starts[1] as isize + row as isize * rows.to + column as isize * columns.to;
                let mut rest = block / pieces / bands;
                for axis in outer.iter().rev().filter(|axis| axis.len > 1) {
                    source += (rest % axis.len) as isize * axis.from;
                    target += (rest % axis.len) as isize * axis.to;
                    rest /= axis.len;
                }
                let rows = CopyAxis { len: height.min(rows.len - row), ..rows };
                let columns = CopyAxis { len: width.min(columns.len - column), ..columns };
                // SAFETY: both views fit their slices, and `new` showed that no two elements share a target.
                unsafe { copy_plane(isa, from.as_ptr().offset(source), to.at(target as usize), rows, columns) }
            }
        });
    }

    fn fits(&self, start: usize, len: usize, stride: impl Fn(&CopyAxis) -> isize) -> bool {
        let reach = self.axes.iter().map(|axis| stride(axis) * (axis.len - 1) as isize);
        let (low, high) = reach.fold((0, 0), |(low, high), reach| (low + reach.min(0), high + reach.max(0)));
        start as isize + low >= 0 && start as isize + high < len as isize
    }
}

/// # Safety
/// The plane must be valid on both sides.
unsafe fn copy_plane<T: Copy>(isa: Isa, from: *const T, to: *mut T, rows: CopyAxis, columns: CopyAxis) {
    // SAFETY: only the plane's elements are touched. Vector moves keep any bits, so floats can stand for `T`.
    unsafe {
        let is_transposition = rows.from == 1 && columns.to == 1 && columns.from > 1 && rows.to > 1;
        if is_transposition && size_of::<T>() == 4 {
            let (from_stride, to_stride) = (columns.from as usize, rows.to as usize);
            if to_stride == columns.len && to_stride <= 4 {
                return interleave_rows(isa, from.cast(), from_stride, to.cast(), columns.len, rows.len);
            }
            return transpose(isa, from.cast(), from_stride, to.cast(), to_stride, columns.len, rows.len);
        }
        if size_of::<T>() == 4
            && (columns.from, columns.to) == (1, 1)
            && columns.len <= SHORT_RUN
            && rows.from >= 0
            && rows.to > 0
        {
            return copy_rows(isa, from.cast(), rows.from as usize, to.cast(), rows.to as usize, rows.len, columns.len);
        }
        for row in 0..rows.len as isize {
            let (from, to) = (from.offset(row * rows.from), to.offset(row * rows.to));
            match (columns.from, columns.to) {
                (1, 1) => to.copy_from_nonoverlapping(from, columns.len),
                (0, 1) => std::slice::from_raw_parts_mut(to, columns.len).fill(*from),
                _ => {
                    (0..columns.len as isize).for_each(|n| *to.offset(n * columns.to) = *from.offset(n * columns.from))
                }
            }
        }
    }
}
