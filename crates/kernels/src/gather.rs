//! Looking up slices by index, as an embedding does, or single elements; and the gradients of those.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::buffer::Shared;
use crate::{Cpu, GRAIN};

/// An index that lies outside its axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct OutOfRange {
    pub index: i64,
    pub size: usize,
}

/// A lookup along the middle axis of a contiguous `[outer, size, inner]` table. Negative indices count from the end.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Gather {
    pub outer: usize,
    pub size: usize,
    pub inner: usize,
}

/// Calls a function that is generic over the unsigned integer of so many bytes.
macro_rules! with_size {
    ($size:expr, $plan:ident.$method:ident($cpu:ident, $from:ident, $indices:ident, $to:ident)) => {
        match $size {
            1 => $plan.$method::<u8>($cpu, $from, $indices, $to),
            2 => $plan.$method::<u16>($cpu, cast_slice($from), $indices, cast_slice_mut($to)),
            4 => $plan.$method::<u32>($cpu, cast_slice($from), $indices, cast_slice_mut($to)),
            8 => $plan.$method::<u64>($cpu, cast_slice($from), $indices, cast_slice_mut($to)),
            size => panic!("no element has {size} bytes"),
        }
    };
}

impl Gather {
    /// Fills `out`, which is `[outer, indices, inner]`. Elements have `size` bytes, and both slices are aligned for them.
    pub fn slices(
        self,
        cpu: &mut Cpu,
        size: usize,
        table: &[u8],
        indices: &[i64],
        out: &mut [u8],
    ) -> Result<(), OutOfRange> {
        self.check(indices)?;
        with_size!(size, self.gather_slices(cpu, table, indices, out));
        Ok(())
    }

    fn gather_slices<T: Copy + Send + Sync>(self, cpu: &mut Cpu, table: &[T], indices: &[i64], out: &mut [T]) {
        assert_eq!([table.len(), out.len()], [self.size, indices.len()].map(|len| self.outer * len * self.inner));
        let out = Shared::new(out);
        cpu.run_ranges(self.outer * indices.len(), GRAIN / self.inner, |slices, _| {
            // SAFETY: the ranges are disjoint.
            let out = unsafe { out.part(slices.start * self.inner..slices.end * self.inner) };
            let (mut outer, mut next) = (slices.start / indices.len(), slices.start % indices.len());
            for out in out.chunks_exact_mut(self.inner) {
                let from = &table[(outer * self.size + self.place(indices[next])) * self.inner..][..self.inner];
                out.iter_mut().zip(from).for_each(|(out, value)| *out = *value);
                (outer, next) = if next + 1 < indices.len() { (outer, next + 1) } else { (outer + 1, 0) };
            }
        });
    }

    /// As [`Self::slices`], with an index for each element of `out`.
    pub fn elements(
        self,
        cpu: &mut Cpu,
        size: usize,
        table: &[u8],
        indices: &[i64],
        out: &mut [u8],
    ) -> Result<(), OutOfRange> {
        self.check(indices)?;
        with_size!(size, self.gather_elements(cpu, table, indices, out));
        Ok(())
    }

    fn gather_elements<T: Copy + Send + Sync>(self, cpu: &mut Cpu, table: &[T], indices: &[i64], out: &mut [T]) {
        assert!(table.len() == self.outer * self.size * self.inner && out.len() == indices.len());
        let (out, each) = (Shared::new(out), indices.len() / self.outer);
        cpu.run_ranges(indices.len(), GRAIN, |range, _| {
            let (mut outer, mut within, mut column) =
                (range.start / each, range.start % each, range.start % self.inner);
            // SAFETY: the ranges are disjoint.
            for (out, &index) in unsafe { out.part(range.clone()) }.iter_mut().zip(&indices[range]) {
                *out = table[(outer * self.size + self.place(index)) * self.inner + column];
                column = if column + 1 < self.inner { column + 1 } else { 0 };
                (outer, within) = if within + 1 < each { (outer, within + 1) } else { (outer + 1, 0) };
            }
        });
    }

    /// Sets `out` to `table`, with each of `updates` in turn put in the place that its index gives, or added to it.
    pub fn scatter(
        self,
        cpu: &mut Cpu,
        [table, updates]: [&[f32]; 2],
        indices: &[i64],
        adds: bool,
        out: &mut [f32],
    ) -> Result<(), OutOfRange> {
        self.check(indices)?;
        let (len, each) = (self.size * self.inner, indices.len() / self.outer);
        assert!([table.len(), out.len()] == [self.outer * len; 2] && updates.len() == indices.len());
        let out = Shared::new(out);
        cpu.run_ranges(self.outer, GRAIN / len.max(each), |blocks, _| {
            for block in blocks {
                // SAFETY: each task has its own blocks.
                let own = unsafe { out.part(block * len..(block + 1) * len) };
                own.copy_from_slice(&table[block * len..][..len]);
                let terms = indices[block * each..][..each].iter().zip(&updates[block * each..]);
                for ((&index, &update), column) in terms.zip((0..self.inner).cycle()) {
                    let place = &mut own[self.place(index) * self.inner + column];
                    *place = if adds { *place + update } else { update };
                }
            }
        });
        Ok(())
    }

    /// Sets `table` to the sums of the slices of `dy` that were looked up from each place.
    pub fn gradient(self, cpu: &mut Cpu, dy: &[f32], indices: &[i64], table: &mut [f32]) -> Result<(), OutOfRange> {
        self.check(indices)?;
        assert_eq!([table.len(), dy.len()], [self.size, indices.len()].map(|len| self.outer * len * self.inner));
        let table = Shared::new(table);
        // Each task owns some places and reads all the indices, so that sums need no lock and keep their order.
        let grain = (self.outer * self.size).div_ceil(2 * cpu.threads()).max(GRAIN / self.inner);
        cpu.run_ranges(self.outer * self.size, grain, |places, _| {
            // SAFETY: the ranges are disjoint.
            let own = unsafe { table.part(places.start * self.inner..places.end * self.inner) };
            own.fill(0.0);
            for outer in places.start / self.size..places.end.div_ceil(self.size) {
                for (&index, dy) in
                    indices.iter().zip(dy[outer * indices.len() * self.inner..].chunks_exact(self.inner))
                {
                    let place = outer * self.size + self.place(index);
                    if places.contains(&place) {
                        own[(place - places.start) * self.inner..].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                    }
                }
            }
        });
        Ok(())
    }

    fn place(self, index: i64) -> usize {
        (if index < 0 { index + self.size as i64 } else { index }) as usize
    }

    fn check(self, indices: &[i64]) -> Result<(), OutOfRange> {
        let stray = indices.iter().find(|&&index| self.place(index) >= self.size);
        stray.map_or(Ok(()), |&index| Err(OutOfRange { index, size: self.size }))
    }
}
