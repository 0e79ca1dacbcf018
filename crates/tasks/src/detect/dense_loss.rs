//! The loss of a dense detector. Every object counts alike, however many cells learn it.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{Grid, assign};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::boxes::{halves, overlap_loss};
use super::dense::{Cells, bin_places};
use super::{Targets, objects_of, rows};
use crate::keypoints::loss::{self as keypoint_loss, Style};
use crate::segment::mask_loss::{self, Slots};

/// The class loss is a sum over all cells, in which an object's add up to a quality of about 5.
const CLASS_WEIGHT: f64 = 0.2;
const OVERLAP_WEIGHT: f64 = 3.0;
const OFFSET_WEIGHT: f64 = 1.0;
/// For each of a box's sides.
const BIN_WEIGHT: f64 = 0.15;

/// The sum of the loss over the objects of a batch.
pub(super) fn sum(b: &Builder, cells: &Cells, targets: Targets, size: [usize; 2]) -> Result<Value> {
    let (logits, boxes) = (cells.predictions.logits, cells.predictions.boxes);
    let masks = cells.predictions.masks.zip(targets.masks);
    let slots = masks.map(|(predictions, truth)| Slots::new(b, predictions, truth, size));
    let keypoints = cells.predictions.keypoints.zip(targets.keypoints).filter(|_| masks.is_none());
    let points =
        keypoints.map(|(predicted, truth)| keypoint_loss::Slots::new(b, predicted, truth, Style::Distance, false));
    let inputs = [logits, boxes, targets.classes, targets.boxes];
    let inputs = Vec::from_iter(inputs.into_iter().chain(targets.masks).chain(targets.keypoints));
    let mut types = vec![b.ty(logits), b.ty(boxes), TensorType::new(DType::F32, [&b.shape(boxes)[..2], &[1]].concat())];
    types.extend(slots.iter().flat_map(Slots::types));
    types.extend(points.iter().flat_map(keypoint_loss::Slots::types));
    let (grid, own_points, own_types) = (cells.grid.clone(), points.clone(), types.clone());
    let assigned = b.host("assignment", &inputs, types, move |inputs| {
        wanted(&grid, (slots, own_points.as_ref()), inputs, &own_types)
    })?;
    let (qualities, true_boxes, shares) = (assigned[0], assigned[1], assigned[2]);

    b.set_name("loss");
    let class_loss = b.mul_scalar(b.sum_all(b.binary_cross_entropy(logits, qualities)?)?, CLASS_WEIGHT)?;
    let distances = match cells.bins {
        Some(bins) => b.mul_scalar(bin_loss(b, cells, bins, true_boxes, 0.0)?, BIN_WEIGHT)?,
        None => b.mul_scalar(offset_loss(b, cells, true_boxes)?, OFFSET_WEIGHT)?,
    };
    let box_losses = b.add(b.mul_scalar(overlap_loss(b, boxes, true_boxes)?, OVERLAP_WEIGHT)?, distances)?;
    let total = b.add(class_loss, b.sum_all(b.mul(box_losses, shares)?)?)?;
    if let Some(((predicted, _), points)) = keypoints.zip(points) {
        return b.add(total, points.sum(b, predicted, &assigned[3..])?);
    }
    masks.map_or(Ok(total), |(predictions, _)| b.add(total, mask_loss::sum(b, predictions, &assigned[3..])?))
}

/// For each cell, the scores and the box that it should give and that box's weight; then what masks or keypoints need.
fn wanted(
    grid: &Grid,
    (slots, points): (Option<Slots>, Option<&keypoint_loss::Slots>),
    inputs: &[Tensor],
    types: &[TensorType],
) -> Vec<Tensor> {
    let (cells, classes) = (types[0].shape[1], types[0].shape[2]);
    let (mut qualities, mut shares) = (vec![0.0; types[0].count()], vec![0.0; types[2].count()]);
    let mut true_boxes = vec![[0.0, 0.0, 1.0, 1.0]; shares.len()];
    let objects = objects_of(&inputs[2], &inputs[3]);
    let mut positives = Vec::new();
    for (image, (logits, boxes)) in rows(&inputs[0]).zip(rows(&inputs[1])).enumerate() {
        positives.push(assign(grid, logits, boxes.as_chunks().0, &objects[image]));
        for positive in &positives[image] {
            let (cell, object) = (image * cells + positive.cell, objects[image][positive.object]);
            qualities[cell * classes + object.class] = positive.quality;
            (true_boxes[cell], shares[cell]) = (object.corners, positive.share);
        }
    }
    let mut results = Vec::from([qualities, true_boxes.into_flattened(), shares].map(Tensor::vector));
    results.extend(slots.into_iter().flat_map(|slots| slots.fill(&inputs[4], &objects, &positives)));
    results.extend(points.into_iter().flat_map(|points| points.fill(&inputs[4], &objects, &positives)));
    super::shaped(results, types)
}

/// How far a box's centre is off as a share of its sides, and its sides as logarithms. The overlap alone hardly pulls
/// on a prediction that is much larger than its object, so small objects would be learnt last.
fn offset_loss(b: &Builder, cells: &Cells, true_boxes: Value) -> Result<Value> {
    let ([low, high], [true_low, true_high]) = (halves(b, cells.predictions.boxes)?, halves(b, true_boxes)?);
    // The added pixel keeps the logarithm and the share of a sliver finite.
    let sides = |low: Value, high: Value| b.add_scalar(b.sub(high, low)?, 1.0);
    let true_sides = sides(true_low, true_high)?;
    let twice_shift = b.sub(b.add(low, high)?, b.add(true_low, true_high)?)?;
    let shift = b.div(b.abs(twice_shift)?, b.max(true_sides, cells.strides)?)?;
    b.sum(b.add(shift, b.abs(b.log(b.div(sides(low, high)?, true_sides)?)?)?)?, &[2])
}

/// The distribution focal loss (Li et al., 2020): a distance should be split between the two bins around it. It stays
/// short of the last bin by a `margin`.
pub(super) fn bin_loss(b: &Builder, cells: &Cells, bins: Value, true_boxes: Value, margin: f64) -> Result<Value> {
    let [low, high] = halves(b, true_boxes)?;
    let distances = b.div(b.concat(&[b.sub(cells.centres, low)?, b.sub(high, cells.centres)?], 2)?, cells.strides)?;
    let last = b.scalar_like(distances, b.shape(bins)[3] as f64 - 1.0 - margin);
    let distances = b.unsqueeze(b.min(b.relu(distances)?, last)?, 3)?;
    let nearness = b.relu(b.sub(b.scalar_like(distances, 1.0), b.abs(b.sub(distances, bin_places(b, bins))?)?)?)?;
    b.neg(b.squeeze(b.sum(b.mul(nearness, bins)?, &[2, 3])?, &[3])?)
}
