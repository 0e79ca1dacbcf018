//! Training the detectors of torchvision from their exports: Faster R-CNN, Mask R-CNN, RetinaNet, FCOS and SSD.
//!
//! An export is the inference path for one image, with shapes that depend on the data. So its layers are [cut
//! out](trainable) to run on batches, and all that it does between and after them is done on the host, by the settings
//! that [its graph shows](parts). Saving puts the layers back.

mod fresh;
mod geometry;
mod labels;
mod model;
mod one_stage;
mod parts;
mod pass;
mod pooler;
mod rcnn_loss;
mod rcnn_outputs;
mod renewal;
mod sampling;
mod trainable;
mod transform;
mod walk;

use std::sync::Arc;

use onnxfit_data::{ImagePipeline, ObjectTarget, Resize, Target};
use onnxfit_graph::Builder;
use onnxfit_onnx::{Dim, Model};
use onnxfit_repair::Undo;
use onnxfit_tensor::{DType, TensorType};
use tracing::subscriber::{NoSubscriber, with_default};

use super::{Form, fitting};
use crate::shared::network::Scored;
use crate::{Adapted, Error, HeadChoice, ImageSize, Job, Network, Purpose, Request, Result, Task};
use geometry::Geometry;
use labels::Labels;
use model::TorchvisionModel;
use parts::Parts;
use rcnn_loss::MaskSizes;
use sampling::Budget;

/// Layers up to this stride see little but edges and colours.
const STEM_STRIDE: usize = 4;
/// Each number of objects that a batch is padded to needs a plan of its own, so there are few such numbers.
const MOST_PADDING: usize = 32;
/// The true masks of an input with more pixels are kept at half its resolution.
const MOST_MASK_PIXELS: usize = 512 * 512;
/// The graph rounds down as it resizes, so it may change a size that it was meant to keep by this much.
const SIZE_TOLERANCE: usize = 2;

fn cannot_train(model: &Model, cause: &str) -> Error {
    model.refusal(format!("it is laid out as torchvision's detectors are, but cannot be trained: {cause}"))
}

/// As [`fitting::adapt`], for any detector.
///
/// A model that onnxfit has not trained is scored by its own graph, whatever its user has added to that.
pub(crate) fn adapt(job: &Job, task: Task, masks: bool) -> Result<Adapted> {
    let model = job.opened.network.model();
    if Form::of(model) != Some(Form::Finished) || !parts::is_torchvision(model) {
        return fitting::adapt(job, task, masks);
    } else if job.purpose == Purpose::Train {
        return for_training(job, task, masks);
    }
    let finished = fitting::adapt(job, task, masks)?;
    let model = finished.network.model().clone();
    let faster = || {
        let parts = job.opened.stored.as_ref().and_then(|_| Parts::find(&model).ok())?;
        on_layers(job, finished.clone(), (model.clone(), parts), masks, Vec::new()).ok()
    };
    Ok(faster().unwrap_or(finished))
}

fn for_training(job: &Job, task: Task, masks: bool) -> Result<Adapted> {
    let objects = job.description().objects.as_ref().filter(|objects| objects.objects > 0);
    let objects = objects.ok_or_else(|| {
        Error::input("the data has no objects to learn from; crowds and `difficult` objects do not count")
    })?;
    let find = |model: &Model| Parts::find(model).map_err(|cause| cannot_train(model, &cause));
    let mut whole = job.opened.network.model().with_aliases_split()?;
    let parts = find(&whole)?;
    let Labels { names, inherited } = Labels::choose(job, &parts)?;

    // The run is scored as the model would be if it had these labels already.
    let finished = |request: &Request| {
        let scoring = Job::new(job.opened, (job.data, job.path, job.part), request, Purpose::Score)?;
        fitting::adapt(&scoring, task, masks)
    };
    let mut request = Request { labels: Some(names.clone()), head: HeadChoice::Auto, ..job.request.clone() };
    let declared = whole.inputs().swap_remove(0);
    let dims = declared.shape.as_deref().and_then(<[Dim]>::last_chunk::<3>);
    let dims = dims.ok_or_else(|| cannot_train(&whole, &format!("its input is {declared}, and not an image")))?;
    let is_free = dims.iter().filter(|dim| dim.fixed().is_none()).count() > 1;
    if is_free && request.image_size.is_none() {
        // Any other size would be resized twice.
        let usual = pipeline_of(&with_default(NoSubscriber::default(), || finished(&request))?)?;
        let [height, width] = Geometry::measure(&whole, &parts, &usual)?.anchors.size;
        let is_kept = is_near([height, width], &usual);
        request.image_size =
            Some(if is_kept { ImageSize::new(usual.height, usual.width) } else { ImageSize::new(height, width) });
    }
    request.resize = request.resize.or((is_free && parts.transform.stretches()).then_some(Resize::Stretch));
    let mut adapted = finished(&request)?;
    let pipeline = pipeline_of(&adapted)?;
    if dims.iter().zip(pipeline.shape()).any(|(dim, size)| dim.fixed().is_some_and(|fixed| fixed != size)) {
        let reason =
            format!("its input is {declared}, and its graph fits that size alone; for another, export it again");
        return Err(whole.refusal(reason));
    }
    if is_free {
        // An image of any shape must reach the saved model's layers at the scale that letterboxing gave it here.
        whole = parts.transform.keeping(&whole, [pipeline.height, pipeline.width])?;
    }

    let mut replaced = Vec::new();
    let has_new_classes = inherited.iter().flatten().skip(1).any(Option::is_none);
    if let Some(inherited) = inherited {
        (whole, replaced) = renewal::renew(&whole, &parts, &inherited, masks, job.request)?;
    }
    if masks && !objects.has_masks {
        tracing::warn!("most objects have no mask, so their boxes stand in for masks");
    } else if !masks && parts.mask_head().is_some() {
        let of_new = if has_new_classes { ", and a new class's mask is its whole box" } else { "" };
        tracing::warn!("only boxes are trained, so the head for masks stays as it came{of_new}");
    }
    let target = ObjectTarget::new(names).pad_to(objects.most_in_an_image.next_power_of_two().min(MOST_PADDING));
    adapted.target = Target::Objects(if masks { target.masks(mask_stride(&pipeline)) } else { target });
    adapted.encoding = adapted.preprocessing.encoding(adapted.target.clone());
    let parts = find(&whole)?;
    on_layers(job, adapted, (whole, parts), masks, replaced)
}

/// Has the task of a `finished` detector run on the layers of the `whole` one, of which some weights were `replaced`.
fn on_layers(
    job: &Job,
    finished: Adapted,
    (whole, parts): (Model, Parts),
    masks: bool,
    replaced: Vec<String>,
) -> Result<Adapted> {
    let (pipeline, request, mut undo) = (pipeline_of(&finished)?, job.request, Undo::default());
    let geometry = Geometry::measure(&whole, &parts, &pipeline)?;
    let mut layers = trainable::cut(&whole, &parts, &geometry, &pipeline, masks)?;
    let is_training = job.purpose == Purpose::Train;
    if is_training {
        let [height, width] = geometry.anchors.size;
        tracing::info!("detector: torchvision's {}, which works on images of {height}x{width}", parts.family);
        layers = fresh::with_norms(&layers, request, &mut undo)?;
    }
    let network = Network::new(layers, &Scored::FirstOutput, request.session.clone())?;
    let side = check_batches(&network, &parts, &pipeline, masks)?;

    let mut new_weights = replaced;
    if is_training && job.is_trained && job.opened.stored.is_none() {
        new_weights.extend(fresh::weights(&network, &new_weights)?);
    }
    new_weights.retain(|name| network.model().stored(name).is_some());
    new_weights.sort();
    new_weights.dedup();
    let objects = job.description().objects.as_ref().map_or(0, |objects| objects.objects);
    let model = TorchvisionModel {
        finished: finished.model.clone(),
        budget: Budget::for_objects(objects as f64 / (job.part.len() + job.held_out).max(1) as f64),
        masks: side.map(|side| MaskSizes { side, stride: mask_stride(&pipeline) }),
        is_trained: job.is_trained,
        whole,
        undo,
        parts,
        geometry,
    };
    Ok(Adapted { network, new_weights, model: Arc::new(model), ..finished })
}

/// Checks that the layers take more images than one. Gives the side of a predicted mask, if there are `masks`.
fn check_batches(network: &Network, parts: &Parts, pipeline: &ImagePipeline, masks: bool) -> Result<Option<usize>> {
    let (b, model, images) = (Builder::new(), network.model(), network.model().inputs().swap_remove(0));
    let dtype = images.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
    let value = b.input(&images.name, TensorType::new(dtype, [&[2], &pipeline.shape()[..]].concat()))?;
    let trace = network.probe(&b, &[(&images.name, value)])?;
    if !parts.maps().flat_map(|maps| &maps.values).all(|map| trace.value(map).is_ok_and(|map| b.shape(map)[0] == 2)) {
        return Err(cannot_train(model, "the exporter has fixed its body to one image at a time"));
    }
    let Some(head) = parts.mask_head().filter(|_| masks) else { return Ok(None) };
    match b.shape(trace.value(&head.logits.0)?)[..] {
        [_, _, rows, columns] if rows == columns && rows > 0 => Ok(Some(rows)),
        _ => Err(cannot_train(model, "its masks are not square")),
    }
}

fn pipeline_of(adapted: &Adapted) -> Result<ImagePipeline> {
    adapted.preprocessing.image.clone().ok_or_else(|| Error::internal("a detector has no pipeline for its images"))
}

fn is_near([height, width]: [usize; 2], pipeline: &ImagePipeline) -> bool {
    height.abs_diff(pipeline.height).max(width.abs_diff(pipeline.width)) <= SIZE_TOLERANCE
}

fn mask_stride(pipeline: &ImagePipeline) -> usize {
    if pipeline.height * pipeline.width > MOST_MASK_PIXELS { 2 } else { 1 }
}
