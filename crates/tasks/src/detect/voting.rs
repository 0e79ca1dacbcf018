//! The vote on a saved pyramid's keypoints, in standard operators. It gives what [`onnxfit_objects::vote`] does.

use onnxfit_objects::{Grid, VOTING_OVERLAP, VOTING_VARIANCE};
use onnxfit_tensor::{DType, Tensor};

use super::dense::tables;
use super::surgery::Nodes;

/// Keeps the quotients of a row that holds no detection finite.
const TINY: f32 = 1e-20;

/// What every cell predicts.
pub(super) struct Voters<'a> {
    pub grid: &'a Grid,
    /// `[N, A, 4]`, `[N, classes, A]` and `[N, A, 3 * points]`.
    pub corners: &'a str,
    pub logits: &'a str,
    pub shifts: &'a str,
    pub points: usize,
}

/// The keypoints of some `cells` and `labels` of `[N, rows, 1]` as `[N, rows, 3 * points]`, and how far their voters
/// agree as `[N, rows]`.
pub(super) fn vote(n: &mut Nodes, voters: &Voters<'_>, cells: &str, labels: &str) -> [String; 2] {
    let own = n.pick(voters.corners, cells, 4);
    let own = [0, 1, 2, 3].map(|side| n.slice(&own, 2, side, side + 1));
    let own_area = area(n, &own);
    let weights = weights(n, voters, (&own, &own_area), labels);
    let points = placed(n, voters);
    let squares = n.op("Mul", &[&points, &points]);
    let [means, squares] = [points, squares].map(|values| n.op("MatMul", &[&weights, &values]));

    let squared_means = n.op("Mul", &[&means, &means]);
    let variances = n.op("Sub", &[&squares, &squared_means]);
    let picking = |n: &mut Nodes, values: &str, numbers: [f32; 3]| {
        let by_point = n.reshape(values, &[0, 0, -1, 3]);
        n.with("MatMul", &by_point, Tensor::vector(numbers.to_vec()))
    };
    let (variances, scores) = (picking(n, &variances, [1.0, 1.0, 0.0]), picking(n, &means, [0.0, 0.0, 1.0]));
    let variances = n.op("Relu", &[&variances]);
    let allowed = n.with("Add", &own_area, Tensor::scalar(1f32));
    let allowed = n.with("Mul", &allowed, Tensor::scalar(-VOTING_VARIANCE));
    let exponents = n.op("Div", &[&variances, &allowed]);
    let (agreed, shares) = (n.op("Exp", &[&exponents]), normalised(n, &scores, voters.points));
    let agreed = n.op("Mul", &[&agreed, &shares]);
    [means, n.with("MatMul", &agreed, Tensor::full(DType::F32, [voters.points], 1.0))]
}

fn area(n: &mut Nodes, sides: &[String; 4]) -> String {
    let [width, height] = [0, 1].map(|axis| {
        let length = n.op("Sub", &[&sides[axis + 2], &sides[axis]]);
        n.op("Relu", &[&length])
    });
    n.op("Mul", &[&width, &height])
}

/// Divides by the sum along the last axis, which has this `length`.
fn normalised(n: &mut Nodes, x: &str, length: usize) -> String {
    let total = n.with("MatMul", x, Tensor::full(DType::F32, [length, 1], 1.0));
    let total = n.with("Add", &total, Tensor::scalar(TINY));
    n.op("Div", &[x, &total])
}

/// Each cell's share in the vote on each row, as `[N, rows, A]`.
fn weights(n: &mut Nodes, voters: &Voters<'_>, (own, own_area): (&[String; 4], &str), labels: &str) -> String {
    let (all, cells) = (n.transposed(voters.corners), voters.grid.cells().count());
    let others = [0, 1, 2, 3].map(|side| n.slice(&all, 1, side, side + 1));
    let both = [0, 1, 2, 3].map(|side| n.op(if side < 2 { "Max" } else { "Min" }, &[&own[side], &others[side]]));
    let (shared, other_areas) = (area(n, &both), area(n, &others));
    let areas = n.op("Add", &[own_area, &other_areas]);
    let least = n.with("Mul", &areas, Tensor::scalar(VOTING_OVERLAP / (1.0 + VOTING_OVERLAP)));
    let is_voter = n.op("Greater", &[&shared, &least]);
    let (is_voter, scores) = (n.cast(&is_voter), n.op("Sigmoid", &[voters.logits]));
    let scores = n.pick(&scores, labels, cells);
    let weights = n.op("Mul", &[&scores, &is_voter]);
    normalised(n, &weights, cells)
}

/// The x, y and score of each cell's points, as `[N, A, 3 * points]`.
fn placed(n: &mut Nodes, voters: &Voters<'_>) -> String {
    let raw = n.reshape(voters.shifts, &[0, 0, -1, 3]);
    let [centres, strides] = tables(voters.grid).map(|table| {
        let table = n.constant(&table);
        n.reshape(&table, &[0, 1, -1])
    });
    let [shifts, logits] = [(0, 2), (2, 3)].map(|(start, end)| n.slice(&raw, 3, start, end));
    let shifts = n.op("Mul", &[&shifts, &strides]);
    let (places, scores) = (n.op("Add", &[&shifts, &centres]), n.op("Sigmoid", &[&logits]));
    let points = n.along("Concat", &[&places, &scores], 3);
    n.reshape(&points, &[0, 0, -1])
}
