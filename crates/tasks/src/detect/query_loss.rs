//! The losses of DETR and RT-DETR, with the weights that the transformers library gives their terms.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_objects::{GIOU_WEIGHT, L1_WEIGHT, Object, Scoring, centred, iou, match_queries, sigmoid};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::boxes::{around, halves, overlap_loss};
use super::queries::Stage;
use super::{Targets, floats, objects_of, rows, shaped};

/// The weight of DETR's "no object" among the classes.
const BACKGROUND_WEIGHT: f32 = 0.1;
/// The varifocal loss weighs a wrong class by this times its squared score.
const VARIFOCAL_ALPHA: f32 = 0.75;

/// The loss of one stage on a batch, times the number of its objects.
pub(super) fn sum(b: &Builder, stage: Stage, scoring: Scoring, targets: Targets, size: [usize; 2]) -> Result<Value> {
    let corners = |boxes: Value| halves(b, boxes).and_then(|[centres, sides]| around(b, centres, sides));
    let (Stage { logits, boxes }, queries) = (stage, b.shape(stage.boxes)[..2].to_vec());
    let mut types = vec![b.ty(boxes), TensorType::new(DType::F32, [&queries[..], &[1]].concat())];
    types.extend(match scoring {
        Scoring::Softmax => [DType::I64, DType::F32].map(|dtype| TensorType::new(dtype, &queries[..])),
        Scoring::Sigmoid => [b.ty(logits), b.ty(logits)],
    });
    let pixels = b.constant(Tensor::from_fn([4], |side| size[1 - side % 2] as f32));
    let (predicted, own_types) = (corners(boxes)?, types.clone());
    let inputs = [logits, predicted, targets.classes, b.div(targets.boxes, pixels)?];
    let matched = b.host("matching", &inputs, types, move |inputs| shaped(wanted(scoring, inputs), &own_types))?;
    let [true_boxes, is_matched, classes, weights] = std::array::from_fn(|index| matched[index]);

    b.set_name("loss");
    let class_losses = match scoring {
        Scoring::Softmax => b.cross_entropy(logits, classes, 2, 0.0)?,
        Scoring::Sigmoid => b.binary_cross_entropy(logits, classes)?,
    };
    let distances = b.mul_scalar(b.sum(b.abs(b.sub(boxes, true_boxes)?)?, &[2])?, L1_WEIGHT.into())?;
    let overlaps = b.mul_scalar(overlap_loss(b, predicted, corners(true_boxes)?)?, GIOU_WEIGHT.into())?;
    b.add(b.sum_all(b.mul(class_losses, weights)?)?, b.sum_all(b.mul(b.add(distances, overlaps)?, is_matched)?)?)
}

/// For each query: its true box, whether it has one, the targets of its classes, and their weights.
fn wanted(scoring: Scoring, inputs: &[Tensor]) -> Vec<Tensor> {
    let (logits, boxes, objects) = (&inputs[0], &inputs[1], objects_of(&inputs[2], &inputs[3]));
    let (queries, classes) = (logits.shape()[1], logits.shape()[2]);
    let mut partners: Vec<Option<Object>> = vec![None; objects.len() * queries];
    for (image, (logits, boxes)) in rows(logits).zip(rows(boxes)).enumerate() {
        for (query, object) in match_queries(scoring, logits, boxes.as_chunks().0, &objects[image]) {
            partners[image * queries + query] = Some(objects[image][object]);
        }
    }
    let true_boxes = partners.iter().flat_map(|partner| partner.map_or([0.5; 4], |object| centred(object.corners)));
    let is_matched = partners.iter().map(|partner| f32::from(partner.is_some()));
    let mut results = vec![Tensor::vector(true_boxes.collect()), Tensor::vector(is_matched.collect())];
    if scoring == Scoring::Softmax {
        let weights = || partners.iter().map(|partner| partner.map_or(BACKGROUND_WEIGHT, |_| 1.0));
        // This term is a weighted mean over the queries, and must stay one when the sum is divided by the objects.
        let factor = objects.iter().map(Vec::len).sum::<usize>().max(1) as f32 / weights().sum::<f32>();
        let labels = partners.iter().map(|partner| partner.map_or(classes - 1, |object| object.class) as i64);
        results.extend([Tensor::vector(labels.collect()), Tensor::vector(weights().map(|x| x * factor).collect())]);
        return results;
    }
    let mut qualities = vec![0.0; logits.count()];
    let mut weights = Vec::from_iter(floats(logits).iter().map(|&logit| VARIFOCAL_ALPHA * sigmoid(logit).powi(2)));
    for (query, (partner, &prediction)) in partners.iter().zip(floats(boxes).as_chunks().0).enumerate() {
        if let Some(Object { class, corners }) = *partner {
            qualities[query * classes + class] = iou(prediction, corners);
            weights[query * classes + class] = qualities[query * classes + class];
        }
    }
    results.extend([qualities, weights].map(Tensor::vector));
    results
}
