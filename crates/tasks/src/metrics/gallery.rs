//! The few samples that the report draws: the worst, and some at random.

use onnxfit_data::Rng;
use onnxfit_train::Drawing;
use serde::{Deserialize, Serialize};

/// Of each of the two kinds.
const KEPT: usize = 3;

/// What is kept does not depend on batches or workers.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Gallery([Vec<((f64, usize), Drawing)>; 2]);

impl Gallery {
    /// `index` is the sample's position in its part. A lower `score` is worse.
    pub fn offer(&mut self, index: usize, score: f64, draw: impl Fn() -> Drawing) {
        let keys = [score, Rng::keyed(&[index as u64]).uniform(0.0, 1.0)];
        (0..2).for_each(|kind| self.keep(kind, (keys[kind], index), &draw));
    }

    fn keep(&mut self, kind: usize, key: (f64, usize), draw: impl FnOnce() -> Drawing) {
        let place = self.0[kind].partition_point(|(kept, _)| *kept < key);
        if place < KEPT {
            self.0[kind].insert(place, (key, draw()));
            self.0[kind].truncate(KEPT);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (kind, drawings) in other.0.into_iter().enumerate() {
            drawings.into_iter().for_each(|(key, drawing)| self.keep(kind, key, || drawing));
        }
    }

    /// The worst come last.
    pub fn into_drawings(self) -> Vec<Drawing> {
        let [worst, mut others] = self.0;
        others.retain(|((_, index), _)| worst.iter().all(|((_, own), _)| own != index));
        others.into_iter().chain(worst.into_iter().rev()).map(|(_, drawing)| drawing).collect()
    }
}
