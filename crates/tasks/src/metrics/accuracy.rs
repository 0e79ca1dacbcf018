//! Accuracy, F1 and the confusion matrix.

use onnxfit_graph::IGNORED_TARGET;
use onnxfit_train::ConfusionMatrix;
use serde::{Deserialize, Serialize};

use crate::shared::labels::label;

/// A confusion matrix grows with the square of this.
const MAX_CONFUSED_CLASSES: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ClassCounts {
    correct: f64,
    true_positives: f64,
    /// A row for each true class, if the classes are few enough.
    confusion: Vec<u64>,
}

impl ClassCounts {
    /// There is a number of `classes` if each target names just one of them.
    pub fn update(&mut self, expected: &[f32], predicted: &[f32], classes: Option<usize>) {
        let classes = classes.filter(|&classes| classes <= MAX_CONFUSED_CLASSES).unwrap_or(0);
        self.confusion.resize(classes * classes, 0);
        let is_answered =
            |(expected, predicted): &(&f32, &f32)| **expected != IGNORED_TARGET as f32 && !predicted.is_nan();
        for (&expected, &predicted) in expected.iter().zip(predicted).filter(is_answered) {
            let (expected, predicted) = (expected.round() as usize, predicted as usize);
            self.correct += f64::from(expected == predicted);
            self.true_positives += f64::from(expected == 1 && predicted == 1);
            if let Some(count) = self.confusion.get_mut(expected * classes + predicted) {
                *count += 1;
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.correct += other.correct;
        self.true_positives += other.true_positives;
        self.confusion.resize(self.confusion.len().max(other.confusion.len()), 0);
        self.confusion.iter_mut().zip(&other.confusion).for_each(|(sum, count)| *sum += count);
    }

    pub fn accuracy(&self, targets: f64) -> f64 {
        self.correct / targets
    }

    /// For targets of yes and no.
    pub fn f1(&self, targets: f64) -> f64 {
        let found = 2.0 * self.true_positives;
        found / (found + targets - self.correct).max(1.0)
    }

    pub fn into_matrix(self, labels: &[String]) -> Option<ConfusionMatrix> {
        let labels = Vec::from_iter((0..self.confusion.len().isqrt()).map(|class| label(labels, class)));
        (!labels.is_empty()).then_some(ConfusionMatrix { labels, counts: self.confusion })
    }
}
