//! Detection: making a detector of a model, its loss, and scoring what it finds.
//!
//! Whatever its [`Form`], a detector that can train is traced to the same [`RawPredictions`]. Non-maximum suppression
//! happens outside the graph, so one plan serves every image.

mod anchored;
mod anchored_loss;
mod backbone;
mod boxes;
mod classes;
mod decoding;
mod defaults;
mod dense;
mod dense_loss;
mod detection;
mod detector;
mod ending;
mod family;
mod finished;
mod fitting;
mod form;
mod images;
mod metric;
mod model;
mod one_to_many;
mod opset;
mod points;
mod pyramid;
mod queries;
mod query_loss;
mod surgery;
mod tensors;
mod torchvision;
mod voting;
mod yolo;
mod yolo_loss;

use onnxfit_onnx::Model;
use serde::Deserialize;

pub(crate) use backbone::{FeatureMap, feature_maps, stem_weights};
pub use detection::Detection;
pub(crate) use surgery::{Nodes, keep_only};
pub(crate) use {
    boxes::halves, dense::sides, detection::draw, tensors::MaskPredictions, tensors::floats, torchvision::adapt,
};

use crate::shared::facts;
use crate::shared::opened::Opened;
use crate::{Adapted, Edition, Family, Fit, Job, Purpose, Request, Result, Task, TaskKind, word_of};
use classes::Classes;
use form::{Convention, Criterion, Form, Parts};
use tensors::{RawPredictions, Targets, objects_of, rows, shaped};

pub(crate) struct Detect;

impl TaskKind for Detect {
    fn task(&self) -> Task {
        Task::Detect
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let (path, model, is_scored) = (job.path, job.model_name(), job.purpose != Purpose::Predict);
        Ok(if is_scored && job.description().objects.is_none() {
            Fit::No(format!("{path} has no boxes, but a detector needs a COCO file, a VOC folder or a YOLO data.yaml"))
        } else if !job.has_images() {
            Fit::No(format!("{path} has no images, which a detector needs"))
        } else if job.purpose != Purpose::Train && Form::of(job.opened.network.model()).is_none() {
            Fit::No(format!("{model} is not a detector of a known form; `onnxfit train` makes one of a classifier"))
        } else if job.request.loss_output.is_some() {
            Fit::No("--loss-output does not go with boxes and masks".into())
        } else if would_drop_keypoints(job) {
            Fit::OnRequest("the data has keypoints, which would be left out".into())
        } else if !is_scored && job.request.output.is_some() {
            Fit::OnRequest("--output names a single output".into())
        } else {
            Fit::Possible
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        adapt(job, self.task(), false)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|Criterion::Detection(convention)| convention.form.to_string())
    }

    fn scores_one_output(&self) -> bool {
        false
    }

    fn recognise(&self, model: &Model) -> Option<Family> {
        Parts::find(model).map(|(form, parts)| Family {
            task: if parts.keypoints().is_some() { Task::Keypoints } else { self.task() },
            name: word_of(form),
            description: form.to_string(),
            takes_one_image: form == Form::Finished,
            unit_range_since: match form {
                Form::Yolo | Form::YoloAnchors | Form::Finished => Some(Edition::First),
                Form::RtDetr => Some(Edition::Third),
                _ => None,
            },
            head_weights: fitting::head_weights(model),
            backbone: (form == Form::Pyramid).then(|| backbone::body(model).ok()).flatten(),
        })
    }

    fn undo_export(&self, model: Model) -> Result<Model> {
        ending::removed(&decoding::without_decoding(&model)?)
    }

    fn check(&self, opened: &Opened, request: &Request, as_backbone: bool) -> Result<()> {
        if opened.is_left_to_graph(request) {
            let network = &opened.network;
            family::refuse_unknown_detector(network, facts::architecture(network.model())?.as_deref())?;
            as_backbone.then(|| family::refuse_as_backbone(network)).transpose()?;
        }
        Ok(())
    }
}

fn would_drop_keypoints(job: &Job) -> bool {
    let has_keypoints = job.description().objects.as_ref().is_some_and(|objects| objects.has_keypoints);
    has_keypoints && job.purpose == Purpose::Train && job.request.edition > Edition::First
}

/// Whether the job's model gives masks, or gets a head that does if it is trained.
pub(crate) fn can_give_masks(job: &Job) -> bool {
    let is_trained = job.purpose == Purpose::Train;
    Parts::find(job.opened.network.model())
        .map_or(is_trained, |(form, parts)| parts.has_masks() || (is_trained && form == Form::Pyramid))
}

/// The same for keypoints.
pub(crate) fn can_give_keypoints(job: &Job) -> bool {
    let is_trained = job.purpose == Purpose::Train;
    Parts::find(job.opened.network.model())
        .map_or(is_trained, |(form, parts)| parts.keypoints().is_some() || (is_trained && form == Form::Pyramid))
}
