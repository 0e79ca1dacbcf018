//! The positions of the extremes along the middle axis of a contiguous `[outer, len, inner]` array.

use crate::buffer::Shared;
use crate::{Cpu, GRAIN};

/// A search of each line. No size may be zero.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Ranking {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    /// Whether the largest numbers come first, or the smallest.
    pub is_descending: bool,
}

impl Ranking {
    /// Rises along the order, in which both zeros are equal and NaN is larger than any number.
    fn key(self, x: f32) -> u32 {
        let size = (x.to_bits() & !(1 << 31)).min(f32::INFINITY.to_bits() + 1);
        let rising = if x.is_sign_negative() && !x.is_nan() { (1 << 31) - size } else { (1 << 31) + size };
        if self.is_descending { !rising } else { rising }
    }

    /// The first place of a line in an array whose lines have `len` elements.
    fn start(self, line: usize, len: usize) -> usize {
        line / self.inner * len * self.inner + line % self.inner
    }

    /// The first `k` positions of each line's order. Ties keep their own.
    pub fn top_k(self, cpu: &mut Cpu, x: &[f32], k: usize, positions: &mut [i64]) {
        let lines = self.outer * self.inner;
        assert!(x.len() == lines * self.len && positions.len() == lines * k && (1..=self.len).contains(&k));
        let positions = Shared::new(positions);
        cpu.run_ranges(lines, GRAIN / 4 / self.len, |lines, scratch| {
            for line in lines {
                let values = x[self.start(line, self.len)..].iter().step_by(self.inner).take(self.len);
                scratch.rows.clear();
                scratch.rows.extend(values.zip(0..).map(|(&value, at)| [self.key(value) as usize, at]));
                scratch.rows.select_nth_unstable(k - 1).0.sort_unstable();
                for (rank, &[_, at]) in scratch.rows[..k].iter().enumerate() {
                    // SAFETY: the length was checked, and each task has its own lines.
                    unsafe { *positions.at(self.start(line, k) + rank * self.inner) = at as i64 };
                }
            }
        });
    }

    /// The position of each line's first extreme, or of its `last`. Here NaN is the most extreme either way.
    pub fn extreme(self, cpu: &mut Cpu, x: &[f32], last: bool, positions: &mut [i64]) {
        assert!(x.len() == positions.len() * self.len && positions.len() == self.outer * self.inner);
        let positions = Shared::new(positions);
        cpu.run_ranges(positions.len(), GRAIN / self.len, |lines, _| {
            // SAFETY: the ranges are disjoint.
            for (position, line) in unsafe { positions.part(lines.clone()) }.iter_mut().zip(lines) {
                let values = x[self.start(line, self.len)..].iter().step_by(self.inner).take(self.len);
                let mut best = (u32::MAX, 0);
                for (&value, at) in values.zip(0..) {
                    let key = if value.is_nan() { 0 } else { self.key(value) };
                    best = if key < best.0 + u32::from(last && at > 0) { (key, at) } else { best };
                }
                *position = best.1;
            }
        });
    }
}
