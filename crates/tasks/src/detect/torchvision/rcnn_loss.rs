//! The loss of Faster R-CNN and Mask R-CNN: torchvision's for the batch, times the number of its images.

use onnxfit_data::{MASKS, Rng};
use onnxfit_engine::random_inputs;
use onnxfit_graph::Value;
use onnxfit_objects::{Decoder, keep_random, mask_target};
use onnxfit_onnx::Trace;
use onnxfit_tensor::{DType, Tensor};

use super::parts::{MaskHead, RoiHeads};
use super::pass::{Pass, float_type, index_type, input_name, objects_of, quads};
use super::pooler::Pooler;
use super::sampling::{Budget, Example, Sampler, filled, target_types, targets};
use crate::Result;
use crate::detect::tensors::rows;

const BETA: f64 = 1.0 / 9.0;

/// The mask head's share of the loss, if it has one.
#[derive(Clone, Copy)]
pub struct MaskSizes {
    /// The side of a predicted mask.
    pub side: usize,
    /// The side of a cell of the true masks, in the input's pixels.
    pub stride: usize,
}

/// What a draw follows from: the batch's classes and boxes, the step's key, and the position of the first sample.
fn given(pass: &Pass<'_>) -> Result<[Value; 4]> {
    let ([classes, boxes], [(key, _), (first, _)]) = (pass.truth()?, random_inputs(0, 0));
    Ok([classes, boxes, pass.scope.input(&key)?, pass.scope.input(&first)?])
}

/// An image's draws do not depend on how its batch is cut up.
fn stream(inputs: &[Tensor], image: usize, salt: u64) -> Rng {
    let [key, first] = [2, 3].map(|at| inputs[at].to_vec::<i64>()[0] as u64);
    Rng::keyed(&[key, first + image as u64, salt])
}

pub fn features(trace: &Trace<'_>, pooler: &Pooler) -> Result<Vec<Value>> {
    pooler.levels.iter().map(|(name, _)| Ok(trace.value(name)?)).collect()
}

pub fn loss(pass: &Pass<'_>, heads: &RoiHeads, budget: Budget, masks: Option<MaskSizes>) -> Result<Value> {
    let (b, body) = (pass.b, pass.body()?);
    let (logits, numbers) = (pass.by_anchor(&body, &pass.parts.logits)?, pass.by_anchor(&body, &pass.parts.boxes)?);
    b.set_name("detection");
    let (box_loss, examples) = box_loss(pass, &body, heads, [logits, numbers], budget)?;
    let sum = b.add(proposal_loss(pass, logits, numbers)?, box_loss)?;
    match heads.masks.as_ref().zip(masks) {
        Some((head, sizes)) => Ok(b.add(sum, mask_loss(pass, &body, head, examples, budget, sizes)?)?),
        None => Ok(sum),
    }
}

fn proposal_loss(pass: &Pass<'_>, logits: Value, numbers: Value) -> Result<Value> {
    let (b, geometry, coding) = (pass.b, pass.geometry.clone(), pass.parts.decoder.coding);
    let count = b.shape(logits)[0] * Sampler::ANCHORS.count;
    let [_, weights, coded, box_weights] = target_types(count);
    let types = [index_type(&[count]), weights, coded, box_weights];
    let [places, weights, coded, box_weights] = pass.host("anchor sampling", &given(pass)?, types, move |inputs| {
        let (anchors, objects) = (&geometry.anchors.boxes, objects_of(&inputs[0], &inputs[1], &geometry));
        let draw = |image: usize| Sampler::ANCHORS.draw(image, anchors, &objects[image], &mut stream(inputs, image, 0));
        let examples = Vec::from_iter((0..objects.len()).flat_map(draw));
        let places = Tensor::from_fn([count], |row| {
            examples.get(row).map_or(0, |one| (one.image * anchors.len() + one.at) as i64)
        });
        let [_, weights, coded, box_weights] = targets(&examples, count, &objects, coding);
        [places, weights, coded, box_weights]
    })?;
    let picked = |all: Value, width: usize| b.gather(b.reshape(all, [b.count(all) / width, width])?, places, 0);
    let is_object = b.cast(b.greater(box_weights, b.scalar_like(box_weights, 0.0))?, DType::F32)?;
    let objectness = b.squeeze(b.binary_cross_entropy(picked(logits, 1)?, is_object)?, &[1])?;
    let distances = pass.smooth_l1(picked(numbers, 4)?, coded, BETA)?;
    Ok(b.add(pass.weighted_sum(objectness, weights)?, pass.weighted_sum(distances, box_weights)?)?)
}

/// Also gives the regions' corners, and each one's image and object, or -1.
fn box_loss(
    pass: &Pass<'_>,
    body: &Trace<'_>,
    heads: &RoiHeads,
    proposed: [Value; 2],
    budget: Budget,
) -> Result<(Value, [Value; 2])> {
    let (b, geometry, pooler, coding) = (pass.b, pass.geometry.clone(), heads.pooler.clone(), heads.decoder.coding);
    let proposer = Decoder { candidates: budget.proposals(), limit: budget.proposals(), ..pass.parts.decoder };
    let (count, classes) = (b.shape(proposed[0])[0] * budget.regions, pass.parts.classes());
    let ([corners, images], [labels, weights, coded, box_weights]) = (pooler.types(count), target_types(count));
    let types = [corners, images, labels, weights, coded, box_weights, index_type(&[count]), index_type(&[count, 2])];
    let inputs = [&given(pass)?[..], &proposed].concat();
    let [corners, images, labels, weights, coded, box_weights, places, owners] =
        pass.host("region sampling", &inputs, types, move |inputs| {
            let (objects, mut examples) = (objects_of(&inputs[0], &inputs[1], &geometry), Vec::new());
            for (image, (logits, numbers)) in rows(&inputs[4]).zip(rows(&inputs[5])).enumerate() {
                let proposals = proposer.proposals(&geometry.anchors, logits, numbers.as_chunks().0);
                let boxes = proposals.iter().map(|one| one.corners).chain(objects[image].iter().map(|one| one.corners));
                let sampler = Sampler::regions(budget.regions);
                examples.extend(sampler.draw(
                    image,
                    &Vec::from_iter(boxes),
                    &objects[image],
                    &mut stream(inputs, image, 1),
                ));
            }
            let [corners, images] =
                pooler.regions(&Vec::from_iter(filled(&examples, count).map(|one| (one.image, one.corners))), count);
            let [labels, weights, coded, box_weights] = targets(&examples, count, &objects, coding);
            let places =
                labels.to_vec::<i64>().into_iter().enumerate().map(|(row, label)| (row * classes) as i64 + label);
            let owner = |row: usize| examples.get(row).and_then(|one| Some([one.image as i64, one.object? as i64]));
            let owners = Tensor::vector((0..count).flat_map(|row| owner(row).unwrap_or([-1; 2])).collect());
            [corners, images, labels, weights, coded, box_weights, Tensor::vector(places.collect()), owners]
        })?;
    let pooled = heads.pooler.pool(b, &features(body, &heads.pooler)?, [corners, images])?;
    let head = pass.trace(&[(&heads.pooler.pooled, pooled)])?;
    let numbers = b.gather(b.reshape(head.value(&heads.boxes.0)?, [count * classes, 4])?, places, 0)?;
    let class_loss = pass.weighted_sum(b.cross_entropy(head.value(&heads.logits.0)?, labels, 1, 0.0)?, weights)?;
    let box_loss = pass.weighted_sum(pass.smooth_l1(numbers, coded, BETA)?, box_weights)?;
    Ok((b.add(class_loss, box_loss)?, [corners, owners]))
}

fn mask_loss(
    pass: &Pass<'_>,
    body: &Trace<'_>,
    head: &MaskHead,
    regions: [Value; 2],
    budget: Budget,
    sizes: MaskSizes,
) -> Result<Value> {
    let (b, pooler, given, MaskSizes { side, stride }) = (pass.b, head.pooler.clone(), given(pass)?, sizes);
    let (batch, classes) = (b.shape(given[0])[0], pass.parts.classes());
    let (count, cell) = (batch * budget.masks, pass.geometry.ratios().map(|ratio| stride as f32 / ratio));
    let [corners, images] = pooler.types(count);
    let types = [corners, images, index_type(&[count]), float_type(&[count, side * side]), float_type(&[count, 1])];
    let inputs = [&given[..], &regions, &[pass.scope.input(&input_name(MASKS))?]].concat();
    let [corners, images, places, wanted, weights] = pass.host("mask sampling", &inputs, types, move |inputs| {
        let (labels, owners, shape) = (inputs[0].to_vec::<i64>(), inputs[5].to_vec::<i64>(), inputs[6].shape());
        let positive = |(at, (&corners, owner)): (usize, (&[f32; 4], &[i64]))| {
            Some(Example { image: owner[0].try_into().ok()?, at, corners, object: owner[1].try_into().ok() })
        };
        let mut examples =
            Vec::from_iter(quads(&inputs[4]).iter().zip(owners.chunks(2)).enumerate().filter_map(positive));
        let mut rng = stream(inputs, 0, 2);
        keep_random(&mut examples, count, &mut |bound| rng.below(bound));
        let (mut places, mut wanted) = (vec![0; count], Vec::with_capacity(count * side * side));
        for (row, example) in examples.iter().enumerate() {
            let (object, area) = (example.image * shape[1] + example.object.unwrap_or_default(), shape[2] * shape[3]);
            places[row] = (row * classes) as i64 + labels[object];
            wanted.extend(mask_target(
                &inputs[6].bytes()[object * area..][..area],
                [shape[2], shape[3]],
                cell,
                example.corners,
                side,
            ));
        }
        wanted.resize(count * side * side, 0.0);
        let weight = batch as f32 / (examples.len().max(1) * side * side) as f32;
        let [corners, images] =
            pooler.regions(&Vec::from_iter(filled(&examples, count).map(|one| (one.image, one.corners))), count);
        let weights = Tensor::from_fn([count], |row| if row < examples.len() { weight } else { 0.0 });
        [corners, images, Tensor::vector(places), Tensor::vector(wanted), weights]
    })?;
    let logits = own_masks(pass, head, &features(body, &head.pooler)?, [corners, images, places])?;
    pass.weighted_sum(b.binary_cross_entropy(b.reshape(logits, [count, side * side])?, wanted)?, weights)
}

/// The logits of each region's mask for one class. `places` count through all regions' classes.
pub fn own_masks(
    pass: &Pass<'_>,
    head: &MaskHead,
    features: &[Value],
    [corners, images, places]: [Value; 3],
) -> Result<Value> {
    let b = pass.b;
    let pooled = head.pooler.pool(b, features, [corners, images])?;
    let logits = pass.trace(&[(&head.pooler.pooled, pooled)])?.value(&head.logits.0)?;
    let shape = b.shape(logits);
    Ok(b.gather(b.reshape(logits, [shape[0] * shape[1], shape[2], shape[3]])?, places, 0)?)
}
