//! One-to-one matching of queries to objects, as in DETR (Carion et al., 2020) and RT-DETR (Zhao et al., 2023).

use crate::{Corners, Object, centred, generalized_iou, sigmoid};

/// The weight of the distance between two boxes' centres and sizes, in the matching and in the loss.
pub const L1_WEIGHT: f32 = 5.0;
/// The weight of the generalised IoU, in the matching and in the loss.
pub const GIOU_WEIGHT: f32 = 2.0;

/// What a cost that is not finite counts as. Sums of it must leave the digits of ordinary costs alone.
const WORST_COST: f64 = 1e6;

/// How a query's logits become the probabilities of classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Together, with a last class that stands for no object.
    Softmax,
    /// Each on its own.
    Sigmoid,
}

impl Scoring {
    /// The probability for each logit of one query.
    pub(crate) fn probabilities(self, logits: &[f32]) -> Vec<f32> {
        if self == Self::Sigmoid {
            return logits.iter().copied().map(sigmoid).collect();
        }
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = logits.iter().map(|logit| (logit - peak).exp()).sum();
        logits.iter().map(|logit| (logit - peak).exp() / total).collect()
    }

    /// What it costs to match a query with an object whose class it gives this probability.
    fn cost(self, probability: f32) -> f32 {
        const FOCAL_ALPHA: f32 = 0.25;
        const FOCAL_WEIGHT: f32 = 2.0;
        let focal = |right: f32| -(1.0 - right).powi(2) * (right + 1e-8).ln();
        match self {
            Self::Softmax => -probability,
            Self::Sigmoid => {
                FOCAL_WEIGHT * (FOCAL_ALPHA * focal(probability) - (1.0 - FOCAL_ALPHA) * focal(1.0 - probability))
            }
        }
    }
}

/// The pairs of a query and an object of one image that cost least in all. Boxes are on a scale of 0 to 1.
pub fn match_queries(scoring: Scoring, logits: &[f32], boxes: &[Corners], objects: &[Object]) -> Vec<(usize, usize)> {
    let rows = logits.chunks(logits.len() / boxes.len().max(1));
    let probabilities = Vec::from_iter(rows.map(|row| scoring.probabilities(row)));
    let cost = |query: usize, object: usize| {
        let (prediction, Object { class, corners }) = (boxes[query], objects[object]);
        let distance: f32 = centred(prediction).iter().zip(centred(corners)).map(|(a, b)| (a - b).abs()).sum();
        let placing = L1_WEIGHT * distance - GIOU_WEIGHT * generalized_iou(prediction, corners);
        let cost = f64::from(scoring.cost(probabilities[query][class]) + placing);
        if cost.abs() < WORST_COST { cost } else { WORST_COST }
    };
    if objects.len() <= boxes.len() {
        cheapest(objects.len(), boxes.len(), |object, query| cost(query, object)).into_iter().zip(0..).collect()
    } else {
        cheapest(boxes.len(), objects.len(), cost).into_iter().enumerate().collect()
    }
}

/// A column of its own for each row, at the least total cost. There must be no fewer columns than rows.
///
/// Rows join one at a time, each along the shortest path to a free column. Prices on rows and columns keep the costs
/// on such paths from being negative, so that Dijkstra's search finds them.
fn cheapest(rows: usize, columns: usize, cost: impl Fn(usize, usize) -> f64) -> Vec<usize> {
    let costs = Vec::from_iter((0..rows * columns).map(|at| cost(at / columns, at % columns)));
    let (mut row_prices, mut column_prices) = (vec![0.0; rows], vec![0.0; columns]);
    let (mut column_of, mut row_of) = (vec![0; rows], vec![None; columns]);
    for newcomer in 0..rows {
        let (mut distances, mut reached_from) = (vec![f64::INFINITY; columns], vec![newcomer; columns]);
        let (mut open, mut settled) = (Vec::from_iter(0..columns), Vec::new());
        let (mut row, mut length) = (newcomer, 0.0);
        let mut column = loop {
            let mut nearest = 0;
            for (place, &column) in open.iter().enumerate() {
                let distance = length + costs[row * columns + column] - row_prices[row] - column_prices[column];
                if distance < distances[column] {
                    (distances[column], reached_from[column]) = (distance, row);
                }
                if distances[column] < distances[open[nearest]] {
                    nearest = place;
                }
            }
            let column = open.swap_remove(nearest);
            length = distances[column];
            let Some(holder) = row_of[column] else { break column };
            settled.push((holder, column));
            row = holder;
        };
        row_prices[newcomer] += length;
        for (holder, column) in settled {
            row_prices[holder] += length - distances[column];
            column_prices[column] -= length - distances[column];
        }
        loop {
            let row = reached_from[column];
            row_of[column] = Some(row);
            column = std::mem::replace(&mut column_of[row], column);
            if row == newcomer {
                break;
            }
        }
    }
    column_of
}

#[cfg(test)]
mod tests {
    use super::*;

    fn least_by_trying_all(costs: &[Vec<f64>], taken: u32) -> f64 {
        let Some((row, rest)) = costs.split_first() else { return 0.0 };
        let free = (0..row.len()).filter(|column| taken >> column & 1 == 0);
        free.map(|column| row[column] + least_by_trying_all(rest, taken | 1 << column)).fold(f64::INFINITY, f64::min)
    }

    #[test]
    fn no_other_matching_is_cheaper() {
        let mut state = 1u64;
        let mut draw = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 59) as f64 - 9.0
        };
        for case in 0..200 {
            let (rows, columns) = (case % 6, case % 6 + case / 6 % 3);
            let costs = Vec::from_iter((0..rows).map(|_| Vec::from_iter((0..columns).map(|_| draw()))));
            let chosen = cheapest(rows, columns, |row, column| costs[row][column]);
            assert_eq!(chosen.iter().fold(0u32, |taken, column| taken | 1 << column).count_ones() as usize, rows);
            let total: f64 = chosen.iter().zip(&costs).map(|(&column, row)| row[column]).sum();
            assert_eq!(total, least_by_trying_all(&costs, 0));
        }
    }

    #[test]
    fn spare_objects_and_broken_queries_are_left_out() {
        let places = [[0.0, 0.0, 0.2, 0.2], [0.4, 0.4, 0.6, 0.6], [0.8, 0.8, 1.0, 1.0]];
        let objects = places.map(|corners| Object { class: 0, corners });
        assert_eq!(match_queries(Scoring::Softmax, &[0.0; 4], &[places[2], places[0]], &objects), [(0, 2), (1, 0)]);
        assert_eq!(match_queries(Scoring::Sigmoid, &[f32::NAN, 0.0], &places[..2], &objects[..1]), [(1, 0)]);
    }
}
