//! What attention does to a block's scores between its products.
//!
//! The kernels are safe to call with rows whose masks have an element for each key, and with matrices that have a row for
//! each of those. The seen keys start at a multiple of a cache line.

use std::ops::Range;

use super::{Attention, Padded};
use crate::math::exp;
use crate::simd::{LINE, Vector, each_vector, multiversion};

/// A key whose masks come to less than the first gets no weight, in a row that has one above the second.
const HIDDEN: f32 = -9e8;
const SEEN: f32 = -1e8;

/// One query: its sample, head and position, and its rows of the masks.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    pub place: [usize; 3],
    pub visible: Option<*const u8>,
    pub bias: Option<*const f32>,
    pub kept: Option<*const u8>,
}

impl Row {
    /// The scores of the keys from `key` after the masks. The lanes that are not in use are minus infinity.
    #[inline(always)]
    unsafe fn masked<V: Vector>(&self, plan: &Attention, mut scores: V, key: usize, lanes: usize) -> V {
        // SAFETY: as for the kernels.
        unsafe {
            if let Some(visible) = self.visible {
                scores =
                    V::load_bools(visible.add(key), lanes).select_greater(V::splat(0.0), scores, V::splat(plan.fill));
            }
            if let Some(bias) = self.bias {
                scores = scores + V::load(bias.add(key), lanes);
            }
            scores.lowest_from(lanes)
        }
    }

    /// The weights of the keys from `key` after dropout, or their gradient before it.
    #[inline(always)]
    unsafe fn dropped<V: Vector>(&self, plan: &Attention, weights: V, key: usize, lanes: usize) -> V {
        let (Some(kept), zero) = (self.kept, weights.like(0.0)) else { return weights };
        // SAFETY: as for the kernels.
        unsafe { V::load_bools(kept.add(key), lanes) }.select_greater(zero, weights * zero.like(plan.kept_scale), zero)
    }
}

multiversion! {
    /// Narrows `seen` to the cache lines of keys that any of the rows gives weight to. If a row hides every key, its
    /// weights depend on how it hides them, so nothing is left out.
    pub(super) unsafe fn find_seen_keys<V>(plan: &Attention, rows: &[Row], seen: &mut Range<usize>) {
        // Places are counted in cache lines, which floats hold exactly. The first is negated, to be a maximum too.
        let none = V::splat(f32::NEG_INFINITY);
        let (mut first, mut last) = (none, none);
        for alike in rows.chunk_by(|a, b| (a.visible, a.bias) == (b.visible, b.bias)) {
            let mut peak = none;
            each_vector!(V, plan.keys, |key, lanes| {
                let (mask, line) = (alike[0].masked(plan, none.like(0.0), key, lanes), (key / LINE) as i32 as f32);
                peak = mask.at_least(peak);
                first = mask.select_not_at_most(mask.like(HIDDEN), mask.like(-line), none).at_least(first);
                last = mask.select_not_at_most(mask.like(HIDDEN), mask.like(line), none).at_least(last);
            });
            if peak.largest().partial_cmp(&SEEN).is_none_or(|order| order.is_le()) {
                return;
            }
        }
        *seen = -first.largest() as usize * LINE..plan.keys.min((last.largest() as usize + 1) * LINE);
    }
}

multiversion! {
    /// Turns dot products into weights, after dropout if it `drops`.
    pub(super) unsafe fn weigh<V>(plan: &Attention, rows: &[Row], seen: Range<usize>, block: Padded, drops: bool) {
        // Each pass takes all the rows, so that they hide the latency of each other's reductions.
        let mut shared = [0.0; super::BLOCK_ROWS];
        let start = |index: usize| block.start.add(index * block.stride + seen.start);
        for (index, (row, max)) in rows.iter().zip(&mut shared).enumerate() {
            let (scores, mut peak) = (start(index), V::splat(f32::NEG_INFINITY));
            each_vector!(V, seen.len(), |at, lanes| {
                let score = row.masked(plan, V::load(scores.add(at), lanes) * V::splat(plan.scale), seen.start + at, lanes);
                score.store(scores.add(at), V::LANES);
                peak = score.at_least(peak);
            });
            *max = peak.largest();
        }
        for (index, max_then_sum) in shared[..rows.len()].iter_mut().enumerate() {
            let (scores, max, mut sum) = (start(index), V::splat(*max_then_sum), V::splat(0.0));
            for at in (0..seen.len()).step_by(V::LANES) {
                let term = exp(V::load(scores.add(at), V::LANES) - max);
                term.store(scores.add(at), V::LANES);
                sum = sum + term;
            }
            *max_then_sum = sum.sum();
        }
        for (index, (row, sum)) in rows.iter().zip(shared).enumerate() {
            let (terms, scale) = (start(index), V::splat(sum.recip()));
            if sum.is_nan() && plan.zeroes_nan {
                terms.write_bytes(0, seen.len());
                continue;
            }
            each_vector!(V, seen.len(), |at, lanes| {
                let weight = V::load(terms.add(at), V::LANES) * scale;
                let weight = if drops { row.dropped(plan, weight, seen.start + at, lanes) } else { weight };
                weight.store(terms.add(at), V::LANES);
            });
        }
    }
}

multiversion! {
    /// Turns `slopes`, the gradient of the weights after dropout, into that of the dot products, and applies dropout to
    /// the `weights`.
    pub(super) unsafe fn score_gradients<V>(
        plan: &Attention, rows: &[Row], seen: Range<usize>, weights: Padded, slopes: Padded,
    ) {
        let (mut means, zero) = ([0.0; super::BLOCK_ROWS], V::splat(0.0));
        let starts = |index: usize| [weights, slopes].map(|block| block.start.add(index * block.stride + seen.start));
        for (index, (row, mean)) in rows.iter().zip(&mut means).enumerate() {
            let ([weights, slopes], mut sum) = (starts(index), zero);
            each_vector!(V, seen.len(), |at, lanes| {
                let slope = row.dropped(plan, V::load(slopes.add(at), lanes), seen.start + at, lanes);
                slope.store(slopes.add(at), V::LANES);
                sum = slope.mul_add(V::load(weights.add(at), lanes), sum);
            });
            *mean = sum.sum();
        }
        for (index, (row, mean)) in rows.iter().zip(means).enumerate() {
            let [weights, slopes] = starts(index);
            each_vector!(V, seen.len(), |at, lanes| {
                let (weight, key) = (V::load(weights.add(at), V::LANES), seen.start + at);
                let mut slope = weight * (V::load(slopes.add(at), V::LANES) - V::splat(mean)) * V::splat(plan.scale);
                if let Some(visible) = row.visible {
                    slope = V::load_bools(visible.add(key), lanes).select_greater(zero, slope, zero);
                }
                slope.store(slopes.add(at), V::LANES);
                if row.kept.is_some() {
                    row.dropped(plan, weight, key, lanes).store(weights.add(at), V::LANES);
                }
            });
        }
    }
}
