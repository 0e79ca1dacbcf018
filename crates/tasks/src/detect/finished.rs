//! Detectors that choose their own detections, as those of torchvision do. They are run one image at a time.

use onnxfit_objects::{Patch, paste_mask};
use onnxfit_onnx::Model;
use onnxfit_tensor::{DType, Tensor};

use super::detection::RawDetection;
use crate::{Error, Result};

/// The positions of the outputs. Only their types and ranks tell them apart, since exports name them freely.
struct Roles {
    boxes: usize,
    labels: usize,
    scores: usize,
    masks: Option<usize>,
}

impl Roles {
    fn of(outputs: &[(DType, usize)]) -> Option<Self> {
        let labels = outputs.iter().position(|(dtype, _)| !dtype.is_float())?;
        let rank = outputs[labels].1;
        let floats = |extra: usize| outputs.iter().position(|&(dtype, own)| dtype.is_float() && own == rank + extra);
        Some(Self { boxes: floats(1)?, labels, scores: floats(0)?, masks: floats(2).or(floats(3)) })
    }
}

/// Whether such a model has masks, if this is one.
pub(super) fn find(model: &Model) -> Option<bool> {
    let outputs = model.outputs();
    let declared = outputs.iter().map(|output| Some((output.dtype?, output.shape.as_ref()?.len())));
    let roles = Roles::of(&declared.collect::<Option<Vec<_>>>()?)?;
    let sides = outputs[roles.boxes].shape.as_ref()?.last()?.fixed();
    sides.is_none_or(|sides| sides == 4).then_some(roles.masks.is_some())
}

pub(super) fn cannot_train(model: &Model) -> Error {
    let reason = "it gives final detections, and not in torchvision's way, so the predictions that a loss needs cannot \
                  be told. `eval` and `predict` take it; to train, start from a classifier, a YOLO, a DETR or one of \
                  torchvision's detectors";
    model.refusal(reason)
}

/// The detections in the outputs for one image of `size`.
///
/// A Mask R-CNN that is run [by its layers](super::torchvision) has one more output than its graph: after small masks
/// for the first rows, it gives the pixels that each is to be stretched over.
pub(super) fn read(model: &Model, outputs: &[Tensor], size: [usize; 2], with_masks: bool) -> Result<Vec<RawDetection>> {
    if let ([found @ .., masks, frames], true) = (outputs, outputs.len() > model.graph().output.len()) {
        let (frames, side) = (frames.to_vec::<i64>(), masks.shape()[1]);
        let mut detections = read(model, found, size, false)?;
        for ((detection, mask), &frame) in detections.iter_mut().zip(super::rows(masks)).zip(frames.as_chunks().0) {
            detection.patch = Some(paste_mask(mask, side, frame, size));
        }
        return Ok(detections);
    }
    let fits = |roles: &Roles| {
        let count = outputs[roles.labels].count();
        let masks = roles.masks.filter(|_| with_masks).map(|masks| (masks, size[0] * size[1]));
        [(roles.boxes, 4), (roles.scores, 1)]
            .into_iter()
            .chain(masks)
            .all(|(at, each)| outputs[at].count() == count * each)
    };
    let found = Vec::from_iter(outputs.iter().map(|output| (output.dtype(), output.shape().len())));
    let Some(roles) = Roles::of(&found).filter(fits) else {
        let types = Vec::from_iter(outputs.iter().map(|output| output.ty().to_string())).join(", ");
        return Err(model.refusal(format!("its outputs are {types}, which are not boxes, labels, scores and masks")));
    };
    let [boxes, scores] = [roles.boxes, roles.scores].map(|at| outputs[at].to_vec::<f32>());
    let masks = roles.masks.filter(|_| with_masks).map(|at| outputs[at].to_vec::<f32>());
    let detection = |(row, label): (usize, i64)| {
        let (class, area) = (label.try_into().ok().filter(|_| scores[row] > 0.0)?, size[0] * size[1]);
        let patch = masks.as_ref().map(|masks| Patch::whole(masks[row * area..][..area].to_vec(), size));
        Some(RawDetection {
            class,
            score: scores[row],
            corners: boxes.as_chunks().0[row],
            patch,
            keypoints: Vec::new(),
        })
    };
    Ok(outputs[roles.labels].to_vec::<i64>().into_iter().enumerate().filter_map(detection).collect())
}
