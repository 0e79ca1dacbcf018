//! From a detector's many predictions to its detections.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Corners, Scoring, iou};

/// A prediction that is kept, for one class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    /// The number of its cell or query.
    pub prediction: usize,
    /// The index of its class.
    pub class: usize,
    /// Its probability.
    pub score: f32,
}

/// Which predictions are kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selection {
    /// With [`Scoring::Softmax`] a prediction stands for its likeliest class alone, and otherwise for each class.
    pub scoring: Scoring,
    /// A score must be above this.
    pub least_score: f32,
    /// A prediction is suppressed if its IoU with a better one of its class is above this.
    pub most_overlap: f32,
    /// The most detections in an image.
    pub limit: usize,
}

impl Selection {
    /// The detections of one image, best first. Each prediction has a box, and a row of `logits`.
    pub fn apply(&self, logits: &[f32], boxes: &[Corners]) -> Vec<Pick> {
        // The bits of positive floats are in the floats' order. A heap sorts no more of them than is needed.
        let mut candidates = Vec::new();
        for (prediction, row) in logits.chunks(logits.len() / boxes.len().max(1)).enumerate() {
            let scores = self.scoring.probabilities(row);
            let passing = scores.iter().enumerate().filter(|(_, score)| **score > self.least_score);
            let keys = passing.map(|(class, score)| (score.to_bits(), Reverse((class, prediction))));
            match self.scoring {
                Scoring::Softmax => candidates.extend(keys.filter(|(_, place)| place.0.0 + 1 < row.len()).max()),
                Scoring::Sigmoid => candidates.extend(keys),
            }
        }
        let (mut candidates, mut kept) = (BinaryHeap::from(candidates), Vec::<Pick>::new());
        while kept.len() < self.limit
            && let Some((score, Reverse((class, prediction)))) = candidates.pop()
        {
            let hides = |other: &Pick| {
                other.class == class && iou(boxes[other.prediction], boxes[prediction]) > self.most_overlap
            };
            if !kept.iter().any(hides) {
                kept.push(Pick { prediction, class, score: f32::from_bits(score) });
            }
        }
        kept
    }

    /// As [`apply`](Self::apply) for sigmoid scores, but a prediction stands for its likeliest class alone. If
    /// `is_agnostic`, it also suppresses those of other classes.
    pub fn apply_to_likeliest(&self, logits: &[f32], boxes: &[Corners], is_agnostic: bool) -> Vec<Pick> {
        let classes = logits.len() / boxes.len().max(1);
        let likeliest = |row: &[f32]| (0..classes).fold(0, |best, at| if row[at] > row[best] { at } else { best });
        let chosen = Vec::from_iter(logits.chunks(classes).map(likeliest));
        let width = if is_agnostic { 1 } else { classes };
        let mut only = vec![f32::NEG_INFINITY; chosen.len() * width];
        for (prediction, &class) in chosen.iter().enumerate() {
            only[prediction * width + class % width] = logits[prediction * classes + class];
        }
        self.apply(&only, boxes).into_iter().map(|pick| Pick { class: chosen[pick.prediction], ..pick }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_better_prediction_of_the_same_class_suppresses() {
        let boxes = [[0.0, 0.0, 10.0, 10.0], [1.0, 0.0, 11.0, 10.0], [20.0, 0.0, 30.0, 10.0]];
        let logits = [1.0, 0.5, 2.0, -9.0, -1.0, f32::NAN];
        let selection = Selection { scoring: Scoring::Sigmoid, least_score: 0.01, most_overlap: 0.5, limit: 9 };
        let kept = |selection: Selection| {
            Vec::from_iter(selection.apply(&logits, &boxes).iter().map(|pick| (pick.prediction, pick.class)))
        };
        assert_eq!(kept(selection), [(1, 0), (0, 1), (2, 0)]);
        assert_eq!(kept(Selection { limit: 1, ..selection }), [(1, 0)]);
        assert_eq!(kept(Selection { scoring: Scoring::Softmax, most_overlap: 1.0, ..selection }), [(1, 0), (0, 0)]);
    }
}
