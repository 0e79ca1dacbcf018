//! The mean absolute error, and R².

use serde::{Deserialize, Serialize};

use super::LossSum;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Residuals {
    absolute_error: f64,
    /// For each of a sample's targets, the sum of its values and of their squares.
    target_sums: Vec<[f64; 2]>,
}

impl Residuals {
    /// Each sample has `width` targets.
    pub fn update(&mut self, expected: &[f32], predicted: &[f32], width: usize) {
        self.target_sums.resize(width, [0.0; 2]);
        for (index, (&expected, &predicted)) in expected.iter().zip(predicted).enumerate() {
            let ([sum, squares], expected) = (&mut self.target_sums[index % width], f64::from(expected));
            *sum += expected;
            *squares += expected * expected;
            self.absolute_error += (expected - f64::from(predicted)).abs();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.absolute_error += other.absolute_error;
        self.target_sums.resize(self.target_sums.len().max(other.target_sums.len()), [0.0; 2]);
        self.target_sums.iter_mut().flatten().zip(other.target_sums.iter().flatten()).for_each(|(sum, x)| *sum += x);
    }

    pub fn mean_absolute_error(&self, targets: f64) -> f64 {
        self.absolute_error / targets
    }

    /// The share of the targets' variance that the model explains.
    pub fn r2(&self, squared_error: LossSum) -> f64 {
        let samples = squared_error.count / self.target_sums.len() as f64;
        1.0 - squared_error.sum
            / self.target_sums.iter().map(|[sum, squares]| squares - sum * sum / samples).sum::<f64>()
    }
}
