//! Keypoints by a vote among the predictions that a detection has suppressed.

use crate::{Corners, Pick, centred, iou, sigmoid};

/// A prediction votes if its box has an IoU above this with the detection's.
pub const VOTING_OVERLAP: f32 = 0.6;
/// Votes whose variance is this part of the box's area cost a detection a factor of e in score.
pub const VOTING_VARIANCE: f32 = 0.025;

/// A detection's keypoints as the mean of its voters', weighted by their scores for its class, and how far those agree,
/// from 0 to 1. Each prediction has a box, a row of `logits`, and for each point an x, a y and the logit of a score.
pub fn vote(pick: Pick, logits: &[f32], boxes: &[Corners], points: &[[f32; 3]]) -> (Vec<[f32; 3]>, f32) {
    let (own, classes, count) = (boxes[pick.prediction], logits.len() / boxes.len(), points.len() / boxes.len());
    // The sums of x, y, the score, and the squared distance from the origin.
    let (mut sums, mut total) = (vec![[0.0; 4]; count], f64::MIN_POSITIVE);
    for voter in (0..boxes.len()).filter(|&at| at == pick.prediction || iou(boxes[at], own) > VOTING_OVERLAP) {
        let weight = f64::from(sigmoid(logits[voter * classes + pick.class]));
        for (sums, &[x, y, logit]) in sums.iter_mut().zip(&points[voter * count..]) {
            let [x, y, score] = [x, y, sigmoid(logit)].map(f64::from);
            sums.iter_mut().zip([x, y, score, x * x + y * y]).for_each(|(sum, term)| *sum += weight * term);
        }
        total += weight;
    }
    let means = Vec::from_iter(sums.into_iter().map(|sums| sums.map(|sum| sum / total)));
    let [_, _, width, height] = centred(own);
    let allowed = f64::from(VOTING_VARIANCE * (width * height + 1.0));
    // A point that cannot be seen may be anywhere.
    let agreed =
        means.iter().map(|[x, y, score, squares]| score * (-(squares - x * x - y * y).max(0.0) / allowed).exp());
    let agreement = agreed.sum::<f64>() / means.iter().map(|mean| mean[2]).sum::<f64>().max(f64::MIN_POSITIVE);
    (means.iter().map(|&[x, y, score, _]| [x as f32, y as f32, score as f32]).collect(), agreement as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_predictions_vote_by_their_scores() {
        let boxes = [[0.0, 0.0, 10.0, 10.0], [1.0, 0.0, 11.0, 10.0], [20.0, 0.0, 30.0, 10.0]];
        let pick = |prediction| Pick { prediction, class: 0, score: 0.5 };
        let (logits, points) = ([0.0, -(3f32.ln()), 0.0], [[3.0, 5.0, 0.0], [6.0, 5.0, 0.0], [25.0, 5.0, 0.0]]);
        let (voted, agreement) = vote(pick(0), &logits, &boxes, &points);
        assert!((voted[0][0] - 4.0).abs() < 1e-5 && (agreement - (-2.0 / 2.525f32).exp()).abs() < 1e-5);
        assert_eq!(vote(pick(2), &logits, &boxes, &points), (vec![[25.0, 5.0, 0.5]], 1.0));
    }
}
