//! Ultralytics' loss for boxes, masks and keypoints, with its default gains.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{Grid, Overlap, Prototypes, assign_as_yolo};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::boxes::complete_overlap_loss;
use super::dense::{Cells, Coding};
use super::dense_loss::bin_loss;
use super::{Targets, floats, objects_of, rows, shaped};
use crate::keypoints::loss::{self as keypoint_loss, Style};
use crate::segment::mask_loss;

const OVERLAP_GAIN: f64 = 7.5;
const CLASS_GAIN: f64 = 0.5;
const DISTANCE_GAIN: f64 = 1.5;
/// The weight of an end-to-end model's one-to-many head at the start of a run. The other head has the rest.
pub(super) const ONE_TO_MANY_WEIGHT: f64 = 0.8;

/// What the loss of one head depends on besides its predictions and their targets.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub size: [usize; 2],
    pub coding: Coding,
    pub is_one_to_one: bool,
    /// The spread of each keypoint.
    pub sigmas: &'a [f64],
}

/// The host's part: which cell learns what.
struct Assignment {
    grid: Grid,
    size: [usize; 2],
    is_one_to_one: bool,
    /// YOLO26 judges a cell by its mask or its keypoints too.
    looks_beyond_boxes: bool,
    sigmas: Vec<f64>,
    masks: Option<mask_loss::Slots>,
    keypoints: Option<keypoint_loss::Slots>,
    types: Vec<TensorType>,
}

/// The loss of a batch, which is a mean over its assigned cells, times its number of images.
pub(super) fn sum(b: &Builder, cells: &Cells, targets: Targets, settings: Settings<'_>) -> Result<Value> {
    let Settings { size, coding, is_one_to_one, sigmas } = settings;
    let (logits, boxes) = (cells.predictions.logits, cells.predictions.boxes);
    let masks = cells.predictions.masks.zip(targets.masks);
    let keypoints = cells.predictions.keypoints.zip(targets.keypoints).filter(|_| masks.is_none());
    let looks_beyond_boxes = coding == Coding::Distances;

    let mut inputs = vec![logits, boxes, targets.classes, targets.boxes];
    let shares = TensorType::new(DType::F32, [&b.shape(boxes)[..2], &[1]].concat());
    let mut types = vec![b.ty(logits), b.ty(boxes), shares, TensorType::new(DType::F32, [1])];
    let mask_slots = masks.map(|(predicted, truth)| {
        inputs.push(truth);
        inputs.extend([predicted.coefficients, predicted.prototypes].into_iter().filter(|_| looks_beyond_boxes));
        mask_loss::Slots::new(b, predicted, truth, size).as_yolo(is_one_to_one)
    });
    let keypoint_slots = keypoints.map(|(predicted, truth)| {
        inputs.extend([truth].into_iter().chain(looks_beyond_boxes.then_some(predicted)));
        keypoint_loss::Slots::new(b, predicted, truth, Style::Similarity(sigmas.to_vec()), is_one_to_one)
    });
    types.extend(mask_slots.iter().flat_map(mask_loss::Slots::types));
    types.extend(keypoint_slots.iter().flat_map(keypoint_loss::Slots::types));
    let assignment = Assignment {
        grid: cells.grid.clone(),
        size,
        is_one_to_one,
        looks_beyond_boxes,
        sigmas: sigmas.to_vec(),
        masks: mask_slots,
        keypoints: keypoint_slots.clone(),
        types: types.clone(),
    };
    let assigned = b.host("assignment", &inputs, types, move |inputs| assignment.wanted(inputs))?;
    let [qualities, true_boxes, shares, scale] = std::array::from_fn(|index| assigned[index]);

    b.set_name("loss");
    let distances = match cells.bins {
        Some(bins) => bin_loss(b, cells, bins, true_boxes, 0.01)?,
        None => {
            let sides = b.constant(Tensor::from_fn([4], |side| size[1 - side % 2] as f32));
            b.sum(b.div(b.abs(b.sub(boxes, true_boxes)?)?, sides)?, &[2])?
        }
    };
    let overlaps = b.mul_scalar(complete_overlap_loss(b, boxes, true_boxes)?, OVERLAP_GAIN)?;
    let box_loss = b.sum_all(b.mul(b.add(overlaps, b.mul_scalar(distances, DISTANCE_GAIN / 4.0)?)?, shares)?)?;
    let class_loss = b.mul_scalar(b.sum_all(b.binary_cross_entropy(logits, qualities)?)?, CLASS_GAIN)?;
    let mut total = b.mul(b.add(box_loss, class_loss)?, b.sum_all(scale)?)?;
    if let Some((predicted, _)) = masks {
        total =
            b.add(total, b.mul_scalar(mask_loss::cross_entropy_sum(b, predicted, &assigned[4..])?, OVERLAP_GAIN)?)?;
    }
    if let Some(((predicted, _), slots)) = keypoints.zip(keypoint_slots) {
        total = b.add(total, slots.sum(b, predicted, &assigned[4..])?)?;
    }
    b.mul_scalar(total, b.shape(logits)[0] as f64)
}

impl Assignment {
    /// For each cell, the scores and the box that it should give and that box's weight; then the factor of the whole
    /// batch's terms, and what masks or keypoints need.
    fn wanted(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let (cells, classes) = (self.types[0].shape[1], self.types[0].shape[2]);
        let (mut qualities, mut shares) = (vec![0.0; self.types[0].count()], vec![0.0f32; self.types[2].count()]);
        let mut true_boxes = vec![[0.0, 0.0, 1.0, 1.0]; shares.len()];
        let (objects, mut positives, mut total) = (objects_of(&inputs[2], &inputs[3]), Vec::new(), 0.0);
        for (image, (logits, boxes)) in rows(&inputs[0]).zip(rows(&inputs[1])).enumerate() {
            let (predicted, overlap) = ((logits, boxes.as_chunks().0), self.overlap(&inputs[4..], image));
            positives.push(assign_as_yolo(&self.grid, predicted, &objects[image], overlap, self.is_one_to_one));
            for positive in &positives[image] {
                let (cell, object) = (image * cells + positive.cell, objects[image][positive.object]);
                qualities[cell * classes + object.class] = positive.quality;
                (true_boxes[cell], shares[cell]) = (object.corners, positive.quality);
                total += positive.quality;
            }
        }
        let scale = vec![f32::max(total, 1.0).recip()];
        let mut results = Vec::from([qualities, true_boxes.into_flattened(), shares, scale].map(Tensor::vector));
        results.extend(self.masks.iter().flat_map(|slots| slots.fill(&inputs[4], &objects, &positives)));
        results.extend(self.keypoints.iter().flat_map(|slots| slots.fill(&inputs[4], &objects, &positives)));
        shaped(results, &self.types)
    }

    /// `inputs` are the true masks or keypoints, and then the predicted ones.
    fn overlap<'a>(&'a self, inputs: &'a [Tensor], image: usize) -> Overlap<'a> {
        let row = |tensor: &'a Tensor| {
            &floats(tensor)[image * (tensor.count() / tensor.shape()[0])..][..tensor.count() / tensor.shape()[0]]
        };
        let sides = |tensor: &Tensor| tensor.shape().last_chunk().copied().unwrap_or_default();
        match inputs {
            _ if !self.looks_beyond_boxes => Overlap::Boxes,
            [truth, predicted] => {
                Overlap::Keypoints { predicted: row(predicted), truth: row(truth).as_chunks().0, sigmas: &self.sigmas }
            }
            [truth, coefficients, prototypes] => Overlap::Masks {
                prototypes: Prototypes { values: row(prototypes), size: sides(prototypes), input: self.size },
                coefficients: row(coefficients),
                truth: &mask_loss::coverage(truth)[image * (truth.count() / truth.shape()[0])..],
                size: sides(truth),
            },
            _ => Overlap::Boxes,
        }
    }
}
