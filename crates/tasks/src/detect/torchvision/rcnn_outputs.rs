//! An R-CNN's detections in one image. Masks take a second pass, whose size follows the number of detections.

use onnxfit_data::NamedTensors;
use onnxfit_objects::{Corners, mask_frame};
use onnxfit_runtime::Outputs;
use onnxfit_tensor::Tensor;

use super::parts::{MaskHead, RoiHeads};
use super::pass::{Pass, detection_types, detections, float_type, index_type, input_name, quads};
use super::rcnn_loss::{features, own_masks};
use crate::Result;
use crate::detect::tensors::floats;

/// The detections' corners in the resized image.
const REGIONS: &str = "regions";
/// The second pass's inputs, besides the features.
const MASK_INPUTS: [&str; 3] = ["corners", "images", "places"];
/// Its regions come in multiples of this, so that there are few plans.
const MASKS_AT_ONCE: usize = 8;
/// The positions among a finished detector's outputs.
const LABELS: &str = "1";
const SCORES: &str = "2";
const MASKS: &str = "3";
const FRAMES: &str = "4";

fn level_name(level: usize) -> String {
    format!("level {level}")
}

/// Declares the outputs of either pass. `mask_side` is that of a predicted mask, if masks are wanted.
pub fn outputs(pass: &Pass<'_>, heads: &RoiHeads, mask_side: Option<usize>) -> Result<()> {
    let (b, mask_head) = (pass.b, heads.masks.as_ref().filter(|_| mask_side.is_some()));
    let given = MASK_INPUTS.map(|name| pass.scope.find(&input_name(name)));
    if let (Some(head), [Some(corners), Some(images), Some(places)]) = (mask_head, given) {
        let features = (0..head.pooler.levels.len()).map(|level| pass.scope.input(&input_name(&level_name(level))));
        let logits = own_masks(pass, head, &features.collect::<Result<Vec<_>>>()?, [corners, images, places])?;
        return Ok(b.output(MASKS, b.sigmoid(logits)?)?);
    }

    let (body, proposer, anchors) = (pass.body()?, pass.parts.decoder, pass.geometry.anchors.clone());
    let proposed = [pass.by_anchor(&body, &pass.parts.logits)?, pass.by_anchor(&body, &pass.parts.boxes)?];
    let count =
        anchors.levels.iter().map(|level| level.len().min(proposer.candidates)).sum::<usize>().clamp(1, proposer.limit);
    let pooler = heads.pooler.clone();
    let regions = pass.host("proposals", &proposed, pooler.types(count), move |inputs| {
        let proposals = proposer.proposals(&anchors, floats(&inputs[0]), quads(&inputs[1]));
        pooler.regions(&Vec::from_iter(proposals.iter().map(|one| (0, one.corners))), count)
    })?;
    let head =
        pass.trace(&[(&heads.pooler.pooled, heads.pooler.pool(b, &features(&body, &heads.pooler)?, regions)?)])?;
    let inputs = [regions[0], b.softmax(head.value(&heads.logits.0)?, 1)?, head.value(&heads.boxes.0)?];

    let (decoder, geometry) = (heads.decoder, pass.geometry.clone());
    let limit = decoder.limit.min(b.count(inputs[1]));
    let [boxes, labels, scores] = detection_types(limit);
    let types = [boxes, labels, scores, float_type(&[limit, 4]), index_type(&[limit, 4])];
    let [found @ .., regions, frames] = pass.host("suppression", &inputs, types, move |inputs| {
        // An empty region gives empty boxes, which are dropped.
        let found = decoder.of_regions(quads(&inputs[0]), floats(&inputs[1]), quads(&inputs[2]), geometry.anchors.size);
        let [boxes, labels, scores] = detections(&found, limit, &geometry);
        let regions = (0..limit).flat_map(|at| found.get(at).map_or([0.0; 4], |one| one.corners));
        let frames = quads(&boxes).iter().flat_map(|&corners| mask_frame(corners, mask_side.unwrap_or(1))).collect();
        [boxes, labels, scores, Tensor::vector(regions.collect()), Tensor::vector(frames)]
    })?;
    pass.output_detections(&found)?;
    if let Some(head) = mask_head {
        b.output(REGIONS, regions)?;
        b.output(FRAMES, frames)?;
        for (level, features) in features(&body, &head.pooler)?.into_iter().enumerate() {
            b.output(&level_name(level), features)?;
        }
    }
    Ok(())
}

/// The inputs of the second pass.
pub fn mask_inputs(first: &Outputs, head: &MaskHead) -> Option<NamedTensors> {
    let found = floats(first.get(SCORES)?).iter().take_while(|&&score| score > 0.0).count();
    let regions = Vec::from_iter(quads(first.get(REGIONS)?)[..found].iter().map(|&corners: &Corners| (0, corners)));
    let (count, labels) = (found.max(1).next_multiple_of(MASKS_AT_ONCE), first.get(LABELS)?.to_vec::<i64>());
    let places = Tensor::from_fn([count], |row| (row * head.logits.1.outputs()) as i64 + labels.get(row).unwrap_or(&0));
    let [corners, images] = head.pooler.regions(&regions, count);
    let named =
        MASK_INPUTS.into_iter().zip([corners, images, places]).map(|(name, tensor)| Some((input_name(name), tensor)));
    let levels = (0..head.pooler.levels.len()).map(level_name);
    named.chain(levels.map(|name| Some((input_name(&name), first.get(&name)?.clone())))).collect()
}
