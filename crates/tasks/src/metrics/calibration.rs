//! Whether answers are right as often as their probabilities say.

use onnxfit_train::ReliabilityBin;
use serde::{Deserialize, Serialize};

const BINS: usize = 10;

/// For each tenth of the probabilities: the answers, the sum of their probabilities, and the right ones.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Calibration([[f64; 3]; BINS]);

impl Calibration {
    pub fn add(&mut self, probability: f32, is_right: bool) {
        if probability.is_finite() {
            let [answers, sum, right] = &mut self.0[((probability * BINS as f32) as usize).min(BINS - 1)];
            *answers += 1.0;
            *sum += f64::from(probability);
            *right += f64::from(is_right);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().flatten().zip(other.0.iter().flatten()).for_each(|(sum, term)| *sum += term);
    }

    /// Those that hold some answer.
    pub fn bins(&self) -> Vec<ReliabilityBin> {
        let bin = |&[answers, sum, right]: &[f64; 3]| ReliabilityBin {
            answers: answers as u64,
            confidence: sum / answers,
            accuracy: right / answers,
        };
        self.0.iter().filter(|[answers, ..]| *answers > 0.0).map(bin).collect()
    }
}
