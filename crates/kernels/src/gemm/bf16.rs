//! Rounding operands to bf16. Two terms of a sum then share the place of one float, so a product keeps its tile and
//! its lists of offsets, with half as many terms.
//!
//! The functions here may be called only with an [`Isa`] that [has pairs](Isa::is_bf16).

#![cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]

use crate::buffer::Shared;
use crate::{Cpu, GRAIN, Isa};

/// Rounding an element pays only if it is then multiplied this often.
pub(super) const LEAST_USES: usize = 64;
/// Weights are rounded in the cache, so for them this many rows will do.
pub(super) const LEAST_ROWS: usize = 12;

/// Pairs each of `values` that has an even place with the next. Their number is twice that of `pairs`.
pub(super) fn pair_neighbours(cpu: &mut Cpu, values: &[f32], pairs: &mut [f32]) {
    assert!(values.len() == 2 * pairs.len() && cpu.isa().is_bf16());
    let (isa, pairs) = (cpu.isa(), Shared::new(pairs));
    // SAFETY: the lengths were checked, and the ranges are disjoint.
    cpu.run_ranges(pairs.len(), GRAIN, |range, _| unsafe {
        neighbours(isa, values[2 * range.start..].as_ptr(), pairs.at(range.start), range.len());
    });
}

/// Pairs each of the first `values` with the one that lies `distance` further, or with zero past the end.
pub(super) fn pair_distant(cpu: &mut Cpu, values: &[f32], distance: usize, pairs: &mut [f32]) {
    assert!(pairs.len() <= values.len() && cpu.isa().is_bf16());
    let (isa, pairs, partners) = (cpu.isa(), Shared::new(pairs), &values[distance.min(values.len())..]);
    cpu.run_ranges(pairs.len(), GRAIN, |range, _| {
        let middle = partners.len().clamp(range.start, range.end);
        for (part, has_partners) in [(range.start..middle, true), (middle..range.end, false)] {
            let second = has_partners.then(|| partners.as_ptr().wrapping_add(part.start));
            // SAFETY: the part lies in `values` and, if it has them, in `partners`. The ranges are disjoint.
            unsafe { interleave(isa, values[part.start..].as_ptr(), second, pairs.at(part.start), part.len()) }
        }
    });
}

/// Makes `count` pairs of twice as many floats.
///
/// # Safety
/// They must be valid on both sides.
#[inline]
pub(super) unsafe fn neighbours(isa: Isa, from: *const f32, to: *mut f32, count: usize) {
    assert!(isa.is_bf16());
    // SAFETY: the CPU has the instructions, and the caller vouches for the rest.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::neighbours(from, to, count);
    }
}

/// Makes `count` pairs of a float from `first` and one from `second`, or else zero.
///
/// # Safety
/// They must be valid on all sides.
#[inline]
pub(super) unsafe fn interleave(isa: Isa, first: *const f32, second: Option<*const f32>, to: *mut f32, count: usize) {
    assert!(isa.is_bf16());
    // SAFETY: the CPU has the instructions, and the caller vouches for the rest.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::interleave(first, second, to, count);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use crate::simd::{Avx512, STREAM_AHEAD, Vector, each_vector, prefetch};

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub(super) unsafe fn neighbours(from: *const f32, to: *mut f32, count: usize) {
        // SAFETY: as for the function of this name outside.
        unsafe {
            each_vector!(Avx512, count, |at, lanes| {
                let (from, low) = (from.add(2 * at), Avx512::LANES.min(2 * lanes));
                [0, low].into_iter().for_each(|half| prefetch(from.wrapping_add(half + STREAM_AHEAD)));
                let (low, high) = (Avx512::load(from, low), Avx512::load(from.add(low), 2 * lanes - low));
                low.round_before(high).store(to.add(at), lanes);
            });
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub(super) unsafe fn interleave(first: *const f32, second: Option<*const f32>, to: *mut f32, count: usize) {
        // SAFETY: as for the function of this name outside.
        unsafe {
            each_vector!(Avx512, count, |at, lanes| {
                [first, second.unwrap_or(first)]
                    .into_iter()
                    .for_each(|run| prefetch(run.wrapping_add(at + STREAM_AHEAD)));
                let second = second.map_or(Avx512::splat(0.0), |second| Avx512::load(second.add(at), lanes));
                Avx512::load(first.add(at), lanes).round_between(second).store(to.add(at), lanes);
            });
        }
    }
}
