//! The loss on masks that are weighted sums of prototypes (Bolya et al., YOLACT, 2019).

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{Object, Positive, yolo_crop};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::MASK_STRIDE;
use crate::detect::{MaskPredictions, sides};

const ENTROPY_WEIGHT: f64 = 3.0;
const DICE_WEIGHT: f64 = 2.0;
/// An image's masks are learnt by two cells for each object that it may have, within these bounds.
const SLOTS: (usize, usize) = (24, 128);
/// Ultralytics learns the mask of every assigned cell, and an object asks for this many.
const YOLO_CELLS: usize = 10;

/// The places for the cells whose masks are learnt. Their number is fixed, so that a plan serves every batch.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    images: usize,
    cells: usize,
    objects: usize,
    per_image: usize,
    is_yolo: bool,
    /// The height and width of a prototype, and those of the input.
    map: [usize; 2],
    input: [usize; 2],
}

impl Slots {
    pub fn new(b: &Builder, predictions: MaskPredictions, true_masks: Value, input: [usize; 2]) -> Self {
        let (shape, objects) = (b.shape(predictions.coefficients), b.shape(true_masks)[1]);
        let per_image = (2 * objects).clamp(SLOTS.0, SLOTS.1);
        let map = sides(b, predictions.prototypes);
        Self { images: shape[0], cells: shape[1], objects, per_image, is_yolo: false, map, input }
    }

    /// Slots for [`cross_entropy_sum`], whose weights make it Ultralytics' loss. Where an image has more assigned cells
    /// than slots, an object's best cells stand for its others.
    pub fn as_yolo(self, is_one_to_one: bool) -> Self {
        let per_image = self.objects * if is_one_to_one { 1 } else { YOLO_CELLS };
        Self { per_image: per_image.min(SLOTS.1).min(self.cells), is_yolo: true, ..self }
    }

    /// For each slot: its cell in the batch, its weight, its true mask, and where that counts.
    pub fn types(&self) -> [TensorType; 4] {
        let floats = |last: usize| TensorType::new(DType::F32, [self.images, self.per_image, last]);
        let area = self.map[0] * self.map[1];
        [TensorType::new(DType::I64, [self.images, self.per_image]), floats(1), floats(area), floats(area)]
    }

    /// Gives each object's best cell a slot, then each one's second best, and so on.
    pub fn fill(self, true_masks: &Tensor, objects: &[Vec<Object>], positives: &[Vec<Positive>]) -> [Tensor; 4] {
        let ([rows, columns], slots) = (self.map, self.images * self.per_image);
        let (coverage, assigned) = (coverage(true_masks), positives.iter().map(Vec::len).sum::<usize>());
        let [most_objects, true_rows, true_columns] = [1, 2, 3].map(|axis| true_masks.shape()[axis]);
        let nearest = [self.nearest(0, true_rows), self.nearest(1, true_columns)];
        let (mut cells, mut weights) = (vec![0; slots], vec![0.0f32; slots]);
        let (mut wanted, mut counted) = (vec![0.0; slots * rows * columns], vec![0.0f32; slots * rows * columns]);
        for (image, positives) in positives.iter().enumerate() {
            let mut chosen = positives.clone();
            chosen.sort_by_key(|positive| positive.rank);
            chosen.truncate(self.per_image);
            for (slot, &Positive { cell, object, .. }) in (image * self.per_image..).zip(&chosen) {
                cells[slot] = (image * self.cells + cell) as i64;
                let count = |all: &[Positive]| all.iter().filter(|other| other.object == object).count() as f32;
                weights[slot] = count(&chosen).recip();
                let [left, top, right, bottom] = objects[image][object].corners;
                if self.is_yolo {
                    let part = (right - left) * (bottom - top) / (self.input[0] * self.input[1]) as f32;
                    weights[slot] *= count(positives) / (assigned as f32 * part * (rows * columns) as f32);
                }
                let across = self.span(left, right, 1);
                let mask = &coverage[(image * most_objects + object) * true_rows * true_columns..];
                for row in self.span(top, bottom, 0) {
                    let start = (slot * rows + row) * columns;
                    for column in across.clone() {
                        let along = |(true_row, weight): (usize, f32)| {
                            let source = &mask[true_row * true_columns..];
                            weight
                                * nearest[1][column]
                                    .iter()
                                    .map(|&(at, weight)| weight * f32::from(source[at]))
                                    .sum::<f32>()
                        };
                        wanted[start + column] = nearest[0][row].into_iter().map(along).sum::<f32>() / 255.0;
                        counted[start + column] = 1.0;
                    }
                }
            }
        }
        [Tensor::vector(cells), Tensor::vector(weights), Tensor::vector(wanted), Tensor::vector(counted)]
    }

    /// For each place along a prototype's axis, the two cells of a true mask around its centre, with their weights. A
    /// prototype spans the input exactly, whatever its size, while those cells are [`MASK_STRIDE`] pixels each.
    fn nearest(&self, axis: usize, cells: usize) -> Vec<[(usize, f32); 2]> {
        let step = self.input[axis] as f32 / (self.map[axis] * MASK_STRIDE) as f32;
        let around = |place: usize| {
            let centre = ((place as f32 + 0.5) * step - 0.5).clamp(0.0, cells as f32 - 1.0);
            [(centre as usize, 1.0 - centre.fract()), (centre.ceil() as usize, centre.fract())]
        };
        (0..self.map[axis]).map(around).collect()
    }

    /// The part of a prototype's axis that a box covers, and one more cell on each side, since enlarging reads it.
    fn span(&self, low: f32, high: f32, axis: usize) -> std::ops::Range<usize> {
        if self.is_yolo {
            return yolo_crop(low, high, self.map[axis], self.input[axis]);
        }
        let scale = self.map[axis] as f32 / self.input[axis] as f32;
        (low * scale - 1.0) as usize..((high * scale + 1.0).ceil() as usize).min(self.map[axis])
    }
}

/// The covered part of each cell of the true masks, of 255.
pub(crate) fn coverage(true_masks: &Tensor) -> &[u8] {
    true_masks.values().expect("the loader gives masks as bytes")
}

/// The logits of the masks of some `cells`, as `[N, slots, area]`.
fn logits(b: &Builder, predictions: MaskPredictions, cells: Value) -> Result<Value> {
    let (all, [rows, columns]) = (b.shape(predictions.coefficients), sides(b, predictions.prototypes));
    let coefficients = b.gather(b.reshape(predictions.coefficients, [all[0] * all[1], all[2]])?, cells, 0)?;
    b.matmul(coefficients, b.reshape(predictions.prototypes, [all[0], all[2], rows * columns])?)
}

/// The weighted sum of the cross-entropy within each object's box. `slots` are what [`Slots::fill`] gives.
pub(crate) fn cross_entropy_sum(b: &Builder, predictions: MaskPredictions, slots: &[Value]) -> Result<Value> {
    let [cells, weights, wanted, counted] = std::array::from_fn(|index| slots[index]);
    let entropies = b.binary_cross_entropy(logits(b, predictions, cells)?, wanted)?;
    b.sum_all(b.mul(b.sum(b.mul(entropies, counted)?, &[2])?, weights)?)
}

/// The mean cross-entropy around each object, and the Dice loss there. `slots` are what [`Slots::fill`] gives.
pub(crate) fn sum(b: &Builder, predictions: MaskPredictions, slots: &[Value]) -> Result<Value> {
    let [cells, weights, wanted, counted] = std::array::from_fn(|index| slots[index]);
    let logits = logits(b, predictions, cells)?;
    // The added 1 keeps the loss of an empty slot finite.
    let total = |x: Value| b.add_scalar(b.sum(x, &[2])?, 1.0);
    let entropy = b.div(b.sum(b.mul(b.binary_cross_entropy(logits, wanted)?, counted)?, &[2])?, total(counted)?)?;
    let guessed = b.mul(b.sigmoid(logits)?, counted)?;
    let sizes = total(b.add(b.square(guessed)?, b.square(wanted)?)?)?;
    let dice = b.div(b.sum(b.square(b.sub(guessed, wanted)?)?, &[2])?, sizes)?;
    let losses = b.add(b.mul_scalar(entropy, ENTROPY_WEIGHT)?, b.mul_scalar(dice, DICE_WEIGHT)?)?;
    b.sum_all(b.mul(losses, weights)?)
}
