//! RetinaNet, FCOS and SSD: their losses, and their detections.
//!
//! Each loss is torchvision's for the batch, times the number of its images.

use onnxfit_graph::{IGNORED_TARGET, Value};
use onnxfit_objects::{BoxCoding, Fallback, MOST_LOG_GROWTH, Match, Matcher, ignore_easy_negatives, match_centres};
use onnxfit_tensor::Tensor;

use super::parts::Family;
use super::pass::{Pass, detection_types, detections, float_type, index_type, objects_of, quads};
use crate::Result;
use crate::detect::boxes::{around, halves, overlap_loss};
use crate::detect::tensors::{floats, rows};

const RETINANET_MATCHER: Matcher = Matcher { low: 0.4, high: 0.5, fallback: Fallback::LowQuality };
const SSD_MATCHER: Matcher = Matcher { low: 0.5, high: 0.5, fallback: Fallback::Claim };
const NEGATIVES_PER_POSITIVE: usize = 3;
/// The focal loss's weight for a class that is there. Its exponent is 2.
const FOCAL_ALPHA: f64 = 0.25;

/// What each anchor of each image is to predict. The weights hold the loss's divisors.
struct Assigned {
    /// `[N, A, 1]`: its object's class, or -1.
    classes: Value,
    /// `[N, A]`: its class for a softmax.
    labels: Value,
    /// `[N, A, 1]`: of the terms for classes, and of those for boxes.
    weights: Value,
    box_weights: Value,
    /// `[N, A, 4]`: its object's box or else its own, and that in the head's coding.
    corners: Value,
    coded: Value,
    /// `[N, A, 1]`.
    centreness: Value,
}

/// `difficulty` is each anchor's loss if it is background, which SSD alone needs.
fn assign(pass: &Pass<'_>, difficulty: Option<Value>) -> Result<Assigned> {
    let (truth, geometry, coding) = (pass.truth()?, pass.geometry.clone(), pass.parts.decoder.coding);
    let (images, count, family) = (pass.b.shape(truth[0])[0], geometry.anchors.boxes.len(), pass.parts.family.clone());
    let [column, quad] = [1, 4].map(|width| float_type(&[images, count, width]));
    let types =
        [column.clone(), index_type(&[images, count]), column.clone(), column.clone(), quad.clone(), quad, column];
    let inputs = Vec::from_iter(truth.into_iter().chain(difficulty));
    let [classes, labels, weights, box_weights, corners, coded, centreness] =
        pass.host("assignment", &inputs, types, move |inputs| {
            let (anchors, objects) = (&geometry.anchors, objects_of(&inputs[0], &inputs[1], &geometry));
            let mut matches = Vec::from_iter(objects.iter().map(|objects| match family {
                Family::Fcos { .. } => match_centres(&anchors.boxes, &anchors.levels, objects),
                Family::Ssd => SSD_MATCHER.apply(&anchors.boxes, objects),
                _ => RETINANET_MATCHER.apply(&anchors.boxes, objects),
            }));
            for (matches, losses) in matches.iter_mut().zip(inputs.get(2).into_iter().flat_map(rows)) {
                ignore_easy_negatives(matches, losses, NEGATIVES_PER_POSITIVE);
            }
            let positives = Vec::from_iter(matches.iter().map(|own| own.iter().filter_map(|one| one.object()).count()));
            let (mut classes, mut labels) = (vec![-1.0; images * count], vec![0; images * count]);
            let [mut weights, mut box_weights, mut centreness] = [(); 3].map(|()| vec![0.0f32; images * count]);
            let (mut corners, mut coded) = (anchors.boxes.repeat(images), vec![[0.0; 4]; images * count]);
            for (image, matches) in matches.iter().enumerate() {
                let weight = match family {
                    Family::RetinaNet { .. } => 1.0 / positives[image].max(1) as f32,
                    _ => images as f32 / positives.iter().sum::<usize>().max(1) as f32,
                };
                weights[image * count..][..count].fill(weight);
                for (at, one) in (image * count..).zip(matches) {
                    match *one {
                        Match::Background => {}
                        Match::Ignored => (weights[at], labels[at]) = (0.0, IGNORED_TARGET),
                        Match::Object(object) => {
                            let object = &objects[image][object];
                            (classes[at], labels[at], box_weights[at]) =
                                (object.class as f32, object.class as i64, weight);
                            (coded[at], corners[at]) = (coding.encode(corners[at], object.corners), object.corners);
                            let balance = |axis: usize| {
                                coded[at][axis].min(coded[at][axis + 2]) / coded[at][axis].max(coded[at][axis + 2])
                            };
                            centreness[at] =
                                if coding == BoxCoding::Distances { (balance(0) * balance(1)).sqrt() } else { 0.0 };
                        }
                    }
                }
            }
            let [classes, weights, box_weights, corners, coded, centreness] =
                [classes, weights, box_weights, corners.into_flattened(), coded.into_flattened(), centreness]
                    .map(Tensor::vector);
            [classes, Tensor::vector(labels), weights, box_weights, corners, coded, centreness]
        })?;
    Ok(Assigned { classes, labels, weights, box_weights, corners, coded, centreness })
}

pub fn loss(pass: &Pass<'_>) -> Result<Value> {
    let (b, parts, trace) = (pass.b, pass.parts, pass.body()?);
    let (logits, numbers) = (pass.by_anchor(&trace, &parts.logits)?, pass.by_anchor(&trace, &parts.boxes)?);
    let centreness = parts.maps().nth(2).map(|maps| pass.by_anchor(&trace, maps)).transpose()?;
    b.set_name("detection");
    let is_ssd = matches!(parts.family, Family::Ssd);
    let difficulty = is_ssd.then(|| b.neg(b.narrow(b.log_softmax(logits, 2)?, 2, 0, 1)?)).transpose()?;
    let assigned = assign(pass, difficulty)?;

    let class_terms = if is_ssd {
        b.unsqueeze(b.cross_entropy(logits, assigned.labels, 2, 0.0)?, 2)?
    } else {
        b.sum(focal_loss(pass, logits, assigned.classes)?, &[2])?
    };
    let mut box_terms = match parts.family {
        Family::Ssd => pass.smooth_l1(numbers, assigned.coded, 1.0)?,
        Family::RetinaNet { is_second_version: false } => b.abs(b.sub(numbers, assigned.coded)?)?,
        _ => overlap_loss(b, decoded(pass, numbers)?, assigned.corners)?,
    };
    if let Some(centreness) = centreness {
        box_terms = b.add(box_terms, b.binary_cross_entropy(centreness, assigned.centreness)?)?;
    }
    Ok(b.add(pass.weighted_sum(class_terms, assigned.weights)?, pass.weighted_sum(box_terms, assigned.box_weights)?)?)
}

fn focal_loss(pass: &Pass<'_>, logits: Value, classes: Value) -> Result<Value> {
    let b = pass.b;
    let is_there = b.equal(classes, b.constant(Tensor::from_fn([b.shape(logits)[2]], |class| class as f32)))?;
    // The logit of the wrong answer.
    let wrong = b.select(is_there, b.neg(logits)?, logits)?;
    let alpha = b.select(is_there, b.scalar_like(logits, FOCAL_ALPHA), b.scalar_like(logits, 1.0 - FOCAL_ALPHA))?;
    Ok(b.mul(alpha, b.mul(b.square(b.sigmoid(wrong)?)?, b.softplus(wrong)?)?)?)
}

/// The corners that the head's numbers stand for.
fn decoded(pass: &Pass<'_>, numbers: Value) -> Result<Value> {
    let (b, anchors) = (pass.b, &pass.geometry.anchors.boxes);
    let table = |of: fn(f32, f32) -> f32| {
        b.constant(Tensor::from_fn([anchors.len(), 2], |at| of(anchors[at / 2][at % 2], anchors[at / 2][at % 2 + 2])))
    };
    let (centres, sides) = (table(f32::midpoint), table(|low, high| high - low));
    Ok(match pass.parts.decoder.coding {
        BoxCoding::Distances => {
            let [before, after] = halves(b, numbers)?;
            b.concat(&[b.sub(centres, b.mul(before, sides)?)?, b.add(centres, b.mul(after, sides)?)?], 2)?
        }
        BoxCoding::Offsets(weights) => {
            let [shift, growth] = halves(b, b.div(numbers, b.constant(Tensor::vector(weights.into())))?)?;
            let growth = b.exp(b.min(growth, b.scalar_like(growth, MOST_LOG_GROWTH.into()))?)?;
            around(b, b.add(b.mul(shift, sides)?, centres)?, b.mul(growth, sides)?)?
        }
    })
}

/// Declares the detections of one image.
pub fn outputs(pass: &Pass<'_>) -> Result<()> {
    let (b, parts, trace) = (pass.b, pass.parts, pass.body()?);
    let (logits, numbers) = (pass.by_anchor(&trace, &parts.logits)?, pass.by_anchor(&trace, &parts.boxes)?);
    let scores = match &parts.family {
        Family::Ssd => b.softmax(logits, 2)?,
        Family::Fcos { centreness } => {
            b.sqrt(b.mul(b.sigmoid(logits)?, b.sigmoid(pass.by_anchor(&trace, centreness)?)?)?)?
        }
        _ => b.sigmoid(logits)?,
    };
    let (decoder, geometry, is_ssd) = (parts.decoder, pass.geometry.clone(), parts.has_softmax());
    let limit = decoder.limit.min(b.count(scores));
    pass.output_detections(&pass.host("suppression", &[scores, numbers], detection_types(limit), move |inputs| {
        let (anchors, scores, numbers) = (&geometry.anchors, floats(&inputs[0]), quads(&inputs[1]));
        let found = if is_ssd {
            decoder.by_class(anchors, scores, numbers)
        } else {
            decoder.by_level(anchors, scores, numbers)
        };
        detections(&found, limit, &geometry)
    })?)
}
