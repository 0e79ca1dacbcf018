//! A regression's errors, and a sample of its residuals.

use onnxfit_data::{Rng, SampleId};
use onnxfit_train::Metrics;
use serde::{Deserialize, Serialize};

use super::LossSum;

/// How many residuals the report shows.
const SHOWN: usize = 500;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Residuals {
    absolute_error: f64,
    /// For each of a sample's targets, the sum of its values and of their squares.
    target_sums: Vec<[f64; 2]>,
    /// The sums of the constant answer's squared and absolute errors.
    constant_errors: [f64; 2],
    /// The predictions and residuals with the lowest random keys, which do not depend on batches or workers.
    shown: Vec<(u64, [f32; 2])>,
}

impl Residuals {
    /// The constant answer is `means`, with a value for each of a sample's targets.
    pub fn update(&mut self, samples: &[SampleId], expected: &[f32], predicted: &[f32], means: &[f64]) {
        let width = (expected.len() / samples.len()).max(1);
        self.target_sums.resize(width, [0.0; 2]);
        for (id, (expected, predicted)) in samples.iter().zip(expected.chunks(width).zip(predicted.chunks(width))) {
            let mut keys = Rng::keyed(&[id.chunk as u64, id.record as u64]);
            for (at, (&expected, &predicted)) in expected.iter().zip(predicted).enumerate() {
                self.offer(keys.bits(), [predicted, expected - predicted]);
                let ([sum, squares], expected) = (&mut self.target_sums[at], f64::from(expected));
                *sum += expected;
                *squares += expected * expected;
                self.absolute_error += (expected - f64::from(predicted)).abs();
                let error = expected - means.get(at).unwrap_or(&f64::NAN);
                self.constant_errors[0] += error * error;
                self.constant_errors[1] += error.abs();
            }
        }
    }

    fn offer(&mut self, key: u64, point: [f32; 2]) {
        if point[1].is_finite() && self.shown.get(SHOWN - 1).is_none_or(|(highest, _)| key < *highest) {
            self.shown.insert(self.shown.partition_point(|(own, _)| *own < key), (key, point));
            self.shown.truncate(SHOWN);
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.absolute_error += other.absolute_error;
        self.target_sums.resize(self.target_sums.len().max(other.target_sums.len()), [0.0; 2]);
        self.target_sums.iter_mut().flatten().zip(other.target_sums.iter().flatten()).for_each(|(sum, x)| *sum += x);
        self.constant_errors.iter_mut().zip(other.constant_errors).for_each(|(sum, x)| *sum += x);
        other.shown.into_iter().for_each(|(key, point)| self.offer(key, point));
    }

    pub fn scores(&self, squared_error: LossSum) -> Metrics {
        self.scores_of([squared_error.sum, self.absolute_error], squared_error.count)
    }

    pub fn constant_scores(&self, targets: f64) -> Metrics {
        self.scores_of(self.constant_errors, targets)
    }

    fn scores_of(&self, [squared, absolute]: [f64; 2], targets: f64) -> Metrics {
        let (mse, samples) = (squared / targets, targets / self.target_sums.len() as f64);
        let deviations = self.target_sums.iter().map(|[sum, squares]| squares - sum * sum / samples).sum::<f64>();
        [("loss", mse), ("rmse", mse.sqrt()), ("mae", absolute / targets), ("r2", 1.0 - squared / deviations)]
            .into_iter()
            .collect()
    }

    pub fn into_points(self) -> Vec<[f32; 2]> {
        self.shown.into_iter().map(|(_, point)| point).collect()
    }
}
