//! The loss on the keypoints that a dense detector's cells predict, and on their scores.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{Object, Positive};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::detect::{floats, halves};

/// The most cells that an object asks for.
const CELLS_PER_OBJECT: usize = 10;
/// The weights of the points and of their scores, for each style.
const DISTANCE_WEIGHTS: [f32; 2] = [10.0, 2.0];
const SIMILARITY_WEIGHTS: [f32; 2] = [12.0, 1.0];
/// A smaller object's distances count as if it had this side, in pixels.
const LEAST_SIDE: f32 = 8.0;

/// How a point's distance from its label counts.
#[derive(Clone, Debug)]
pub(crate) enum Style {
    /// By the L1 norm over the object's size, which pulls however far off a point is. Each object has a weight of 1.
    Distance,
    /// By the object keypoint similarity with these sigmas, as in Ultralytics. It is a mean over the assigned cells.
    Similarity(Vec<f64>),
}

/// The places for the cells whose points are learnt. Their number is fixed, so that a plan serves every batch.
#[derive(Clone, Debug)]
pub(crate) struct Slots {
    count: usize,
    cells: usize,
    points: usize,
    style: Style,
}

impl Slots {
    /// `predicted` is `[N, A, points, 2 or 3]`, and `truth` is `[N, objects, points, 3]`.
    pub fn new(b: &Builder, predicted: Value, truth: Value, style: Style, is_one_to_one: bool) -> Self {
        let (shape, per_object) = (b.shape(predicted), if is_one_to_one { 1 } else { CELLS_PER_OBJECT });
        let count = shape[0] * shape[1].min(b.shape(truth)[1] * per_object);
        Self { count, cells: shape[1], points: shape[2], style }
    }

    /// For each slot its cell in the batch. For each of its points: where it should be, the factor of its distance,
    /// the weight of that term, whether it is labelled, and the weight of its score's term.
    pub fn types(&self) -> [TensorType; 6] {
        let floats = |last: usize| TensorType::new(DType::F32, [self.count, self.points, last]);
        [TensorType::new(DType::I64, [self.count]), floats(2), floats(1), floats(1), floats(1), floats(1)]
    }

    pub fn fill(&self, truth: &Tensor, objects: &[Vec<Object>], positives: &[Vec<Positive>]) -> Vec<Tensor> {
        let (labels, most_objects) = (floats(truth).as_chunks::<3>().0, truth.shape()[1]);
        let (mut cells, mut places) = (vec![0; self.count], vec![[0.0; 2]; self.count * self.points]);
        let [mut factors, mut weights, mut are_labelled, mut score_weights] = [(); 4].map(|()| vec![0.0; places.len()]);
        let all = positives.iter().enumerate().flat_map(|(image, own)| own.iter().map(move |one| (image, one)));
        let assigned = all.clone().count();
        for (slot, (image, positive)) in all.take(self.count).enumerate() {
            cells[slot] = (image * self.cells + positive.cell) as i64;
            let labels = &labels[(image * most_objects + positive.object) * self.points..][..self.points];
            let labelled = labels.iter().map(|label| label[2]).sum::<f32>();
            let [left, top, right, bottom] = objects[image][positive.object].corners;
            let area = (right - left) * (bottom - top);
            let [weight, score_weight] = match self.style {
                // Nobody looked for the points of an object that has none, so they may well be visible.
                Style::Distance => DISTANCE_WEIGHTS.map(|weight| weight * positive.share * labelled.min(1.0)),
                Style::Similarity(_) => SIMILARITY_WEIGHTS.map(|weight| weight / assigned as f32),
            };
            for (point, &[x, y, is_labelled]) in labels.iter().enumerate() {
                let at = slot * self.points + point;
                factors[at] = match &self.style {
                    Style::Distance => area.sqrt().max(LEAST_SIDE).recip(),
                    Style::Similarity(sigmas) => ((2.0 * sigmas[point] as f32).powi(2) * (area + 1e-9) * 2.0).recip(),
                };
                (places[at], weights[at]) = ([x, y], weight * is_labelled / labelled.max(1.0));
                (are_labelled[at], score_weights[at]) = (is_labelled, score_weight / self.points as f32);
            }
        }
        let floats = [places.into_flattened(), factors, weights, are_labelled, score_weights].map(Tensor::vector);
        [Tensor::vector(cells)].into_iter().chain(floats).collect()
    }

    /// `filled` is what [`fill`](Self::fill) gives.
    pub fn sum(&self, b: &Builder, predicted: Value, filled: &[Value]) -> Result<Value> {
        let [cells, places, factors, weights, are_labelled, score_weights] = std::array::from_fn(|index| filled[index]);
        let shape = b.shape(predicted);
        let chosen = b.gather(b.reshape(predicted, [shape[0] * shape[1], shape[2] * shape[3]])?, cells, 0)?;
        let chosen = b.reshape(chosen, [self.count, shape[2], shape[3]])?;
        let [across, down] = halves(b, b.sub(b.narrow(chosen, 2, 0, 2)?, places)?)?;
        let terms = match self.style {
            Style::Distance => b.mul(b.add(b.abs(across)?, b.abs(down)?)?, factors)?,
            Style::Similarity(_) => {
                let exponents = b.mul(b.add(b.square(across)?, b.square(down)?)?, factors)?;
                b.sub(b.scalar_like(exponents, 1.0), b.exp(b.neg(exponents)?)?)?
            }
        };
        let total = b.sum_all(b.mul(terms, weights)?)?;
        if shape[3] < 3 {
            return Ok(total);
        }
        let entropies = b.binary_cross_entropy(b.narrow(chosen, 2, 2, 1)?, are_labelled)?;
        b.add(total, b.sum_all(b.mul(entropies, score_weights)?)?)
    }
}
