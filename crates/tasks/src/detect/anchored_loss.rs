//! YOLOv5's loss, with the gains of its default settings.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{CELLS_PER_ANCHOR, Grid, complete_iou, match_anchors};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::anchored::{Anchored, Anchors};
use super::boxes::complete_overlap_loss;
use super::{Targets, objects_of, rows, shaped};

/// For three levels, 80 classes and images of 640x640.
const BOX_GAIN: f64 = 0.05;
const CLASS_GAIN: f64 = 0.5;
const OBJECT_GAIN: f64 = 1.0;
/// The weight of each level's objectness, in a head of three levels and in any other.
const BALANCE: ([f32; 3], [f32; 5]) = ([4.0, 1.0, 0.4], [4.0, 1.0, 0.25, 0.06, 0.02]);

/// The loss of a batch, which is a mean for each level, times its number of images.
pub(super) fn sum(b: &Builder, head: &Anchored, traced: &Anchors, targets: Targets, size: [usize; 2]) -> Result<Value> {
    let Anchors { predictions, grid, objectness, classes } = traced;
    let (images, levels) = (b.shape(*classes)[0], head.maps.len());
    let slots = images * b.shape(targets.classes)[1] * levels * head.per_cell() * CELLS_PER_ANCHOR;
    let floats = |width: usize| TensorType::new(DType::F32, [slots, width]);
    let types =
        vec![TensorType::new(DType::I64, [slots]), floats(1), floats(4), floats(head.classes()), b.ty(*objectness)];
    let (own_grid, anchors, own_types) = (grid.clone(), head.anchors.clone(), types.clone());
    let inputs = [predictions.boxes, targets.classes, targets.boxes];
    let assigned =
        b.host("assignment", &inputs, types, move |inputs| wanted(&own_grid, &anchors, inputs, &own_types))?;
    let [places, weights, true_boxes, true_classes, overlaps] = std::array::from_fn(|index| assigned[index]);

    b.set_name("loss");
    let chosen = |all: Value| b.gather(b.reshape(all, [b.count(all) / b.shape(all)[2], b.shape(all)[2]])?, places, 0);
    let box_losses = b.mul_scalar(complete_overlap_loss(b, chosen(predictions.boxes)?, true_boxes)?, BOX_GAIN)?;
    let class_losses = b.sum(b.binary_cross_entropy(chosen(*classes)?, true_classes)?, &[1])?;
    let matched = b.sum_all(b.mul(b.add(box_losses, b.mul_scalar(class_losses, CLASS_GAIN / 80.0)?)?, weights)?)?;

    let balance = if levels == 3 { &BALANCE.0[..] } else { &BALANCE.1[..] };
    let by_level = grid.levels().iter().enumerate().flat_map(|(position, level)| {
        let count = level.rows * level.columns * head.per_cell();
        std::iter::repeat_n(balance[position.min(balance.len() - 1)] / (count * images) as f32, count)
    });
    let shares = b.unsqueeze(b.constant(Tensor::vector(Vec::from_iter(by_level))), 1)?;
    let objects = b.sum_all(b.mul(b.binary_cross_entropy(*objectness, overlaps)?, shares)?)?;
    let objects = b.mul_scalar(objects, OBJECT_GAIN * (size[0] * size[1]) as f64 / (640.0 * 640.0))?;
    b.mul_scalar(b.add(matched, objects)?, 3.0 / levels as f64 * images as f64)
}

/// For each match, its prediction, its weight, its box and its class; then the objectness of every prediction.
fn wanted(grid: &Grid, anchors: &[Vec<[f32; 2]>], inputs: &[Tensor], types: &[TensorType]) -> Vec<Tensor> {
    let (slots, classes, each) = (types[0].count(), types[3].shape[1], types[4].shape[1]);
    let (mut places, mut levels, mut true_boxes) = (Vec::new(), Vec::new(), Vec::new());
    let (mut true_classes, mut overlaps) = (vec![0.0f32; slots * classes], vec![0.0; types[4].count()]);
    let mut counts = vec![0.0f32; anchors.len()];
    for (image, (boxes, objects)) in rows(&inputs[0]).zip(objects_of(&inputs[1], &inputs[2])).enumerate() {
        for one in match_anchors(grid, anchors, &objects) {
            let (place, object) = (image * each + one.prediction, objects[one.object]);
            overlaps[place] = complete_iou(boxes.as_chunks().0[one.prediction], object.corners).max(0.0);
            true_classes[places.len() * classes + object.class] = 1.0;
            counts[one.level] += 1.0;
            places.push(place as i64);
            levels.push(one.level);
            true_boxes.push(object.corners);
        }
    }
    let mut weights = Vec::from_iter(levels.into_iter().map(|level| counts[level].recip()));
    places.resize(slots, 0);
    weights.resize(slots, 0.0);
    true_boxes.resize(slots, [0.0, 0.0, 1.0, 1.0]);
    let floats = [weights, true_boxes.into_flattened(), true_classes, overlaps].map(Tensor::vector);
    shaped([Tensor::vector(places)].into_iter().chain(floats).collect(), types)
}
