//! The area under the ROC curve, in bounded memory.

use serde::{Deserialize, Serialize};

use super::accuracy::mean;

/// Up to this many different scores, the area is exact. Beyond that, scores lose their last bits until they are so few.
/// How many bits that takes depends on the scores alone, and not on their order or on how workers shared them.
const MAX_SCORES: usize = 1 << 18;
/// A key holds a curve's number, then a score's 32 bits, and last whether the sample is a positive.
const CURVE_SHIFT: u32 = 33;

/// The scores of positives and negatives, for some curves.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RocCurves {
    /// Keys, and how often each has come.
    entries: Vec<(u64, u64)>,
    dropped_bits: u32,
}

impl RocCurves {
    pub fn add(&mut self, curve: usize, score: f32, is_positive: bool) {
        // Adding zero makes the two zeros one. The bits then sort as the numbers do.
        let bits = (score + 0.0).to_bits();
        let ordered = if bits >> 31 == 1 { !bits } else { bits | (1 << 31) };
        self.entries.push((((curve as u64) << CURVE_SHIFT) | (u64::from(ordered) << 1) | u64::from(is_positive), 1));
        if self.entries.len() >= 2 * MAX_SCORES {
            self.compact();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.dropped_bits = self.dropped_bits.max(other.dropped_bits);
        self.compact();
    }

    fn compact(&mut self) {
        loop {
            let dropped = ((1 << self.dropped_bits) - 1) << 1;
            self.entries.iter_mut().for_each(|(key, _)| *key &= !dropped);
            // This sort gains from the part that is in order already.
            self.entries.sort_by_key(|&(key, _)| key);
            self.entries.dedup_by(|next, kept| {
                let is_same = next.0 == kept.0;
                kept.1 += if is_same { next.1 } else { 0 };
                is_same
            });
            if self.entries.len() <= MAX_SCORES || self.dropped_bits == 32 {
                return;
            }
            self.dropped_bits += 1;
        }
    }

    /// The mean area of the curves that have both positives and negatives. A tie counts half.
    pub fn mean_area(&self) -> Option<f64> {
        let mut sorted = self.clone();
        sorted.compact();
        let area = |curve: &[(u64, u64)]| {
            let (mut positives, mut negatives, mut wins) = (0.0, 0.0, 0.0);
            for tied in curve.chunk_by(|a, b| a.0 >> 1 == b.0 >> 1) {
                let count = |side: u64| tied.iter().find(|(key, _)| key & 1 == side).map_or(0.0, |tie| tie.1 as f64);
                wins += count(1) * (negatives + count(0) / 2.0);
                (positives, negatives) = (positives + count(1), negatives + count(0));
            }
            (positives * negatives > 0.0).then(|| wins / (positives * negatives))
        };
        mean(sorted.entries.chunk_by(|a, b| a.0 >> CURVE_SHIFT == b.0 >> CURVE_SHIFT).filter_map(area))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_scores_than_fit_give_nearly_the_same_area_however_they_are_shared() {
        let count = MAX_SCORES + MAX_SCORES / 8;
        // Negatives are spread evenly from -2 to 0 and positives from -1 to 1, so the area is 7/8.
        let curves = |samples: std::ops::Range<usize>| {
            let mut curves = RocCurves::default();
            samples.for_each(|n| curves.add(0, 2.0 * n as f32 / count as f32 - 2.0 + (n % 2) as f32, n % 2 == 1));
            curves
        };
        let (whole, mut shared) = (curves(0..count).mean_area().unwrap(), curves(1000..count));
        shared.merge(curves(0..1000));
        assert!(shared.dropped_bits > 0 && shared.entries.len() <= MAX_SCORES);
        assert_eq!(shared.mean_area(), Some(whole));
        assert!((whole - 0.875).abs() < 1e-5, "{whole}");
    }
}
