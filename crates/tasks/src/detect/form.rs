//! The forms that a detector's outputs may have, and finding their parts in a graph.

use std::fmt;

use onnxfit_objects::{Scoring, Selection};
use onnxfit_onnx::Model;
use serde::{Deserialize, Serialize};

use super::anchored::Anchored;
use super::dense::{Dense, KeypointMaps};
use super::queries::Queries;
use super::{finished, pyramid, yolo};
use crate::shared::head::Layer;

/// The way in which a detector's outputs describe objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Form {
    /// The feature pyramid and the head that onnxfit puts on a classifier.
    Pyramid,
    /// A box and a score for each class at each cell, as Ultralytics' models give from YOLOv8 on.
    Yolo,
    /// A box, an objectness and a score for each class at each anchor, as the first YOLOv5 gives.
    YoloAnchors,
    /// Queries, each with a box and a softmax over the classes and "no object".
    Detr,
    /// Queries, each with a box and a score for each class.
    RtDetr,
    /// Final boxes, labels and scores, as torchvision's detectors give. Only those can train.
    Finished,
}

impl Form {
    /// The form of a model, if it is a detector.
    pub fn of(model: &Model) -> Option<Self> {
        Parts::find(model).map(|(form, _)| form)
    }

    /// Whether queries are matched to objects one to one.
    pub fn has_queries(self) -> bool {
        matches!(self, Self::Detr | Self::RtDetr)
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pyramid => "task-aligned assignment with a feature pyramid",
            Self::Yolo => "task-aligned assignment in YOLO's convention",
            Self::YoloAnchors => "anchors in YOLOv5's convention",
            Self::Detr => "Hungarian matching in DETR's convention",
            Self::RtDetr => "Hungarian matching in RT-DETR's convention",
            Self::Finished => "the model's own choice of detections",
        })
    }
}

/// How a detector's outputs are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Convention {
    /// The outputs' form.
    pub form: Form,
    /// Whether masks are trained and scored.
    pub masks: bool,
    /// The most detections in an image.
    pub limit: usize,
}

impl Convention {
    /// What follows the network: in the saved model for a pyramid, and else in the tools that the model comes from.
    pub fn selection(self) -> Selection {
        let (scoring, least_score, most_overlap) = match self.form {
            Form::Pyramid => (Scoring::Sigmoid, 0.005, 0.6),
            Form::Yolo => (Scoring::Sigmoid, 0.001, 0.7),
            Form::YoloAnchors => (Scoring::Sigmoid, 0.001, 0.6),
            Form::Detr => (Scoring::Softmax, 0.0, f32::INFINITY),
            Form::RtDetr | Form::Finished => (Scoring::Sigmoid, 0.0, f32::INFINITY),
        };
        Selection { scoring, least_score, most_overlap, limit: self.limit }
    }
}

/// The values of a model that make it a detector.
#[derive(Clone, Debug)]
pub(super) enum Parts {
    Dense(Dense),
    Anchored(Anchored),
    Queries(Queries),
    Finished { has_masks: bool },
}

impl Parts {
    pub fn find(model: &Model) -> Option<(Form, Self)> {
        let dense = |form, dense: Option<Dense>| Some((form, Self::Dense(dense?)));
        dense(Form::Pyramid, pyramid::find(model))
            .or_else(|| dense(Form::Yolo, yolo::find(model)))
            .or_else(|| Some((Form::YoloAnchors, Self::Anchored(Anchored::find(model)?))))
            .or_else(|| Some((Form::Finished, Self::Finished { has_masks: finished::find(model)? })))
            .or_else(|| {
                let queries = Queries::find(model)?;
                let form = if queries.scoring == Scoring::Softmax { Form::Detr } else { Form::RtDetr };
                Some((form, Self::Queries(queries)))
            })
    }

    pub fn has_masks(&self) -> bool {
        match self {
            Self::Dense(dense) => dense.masks.is_some(),
            Self::Anchored(_) | Self::Queries(_) => false,
            Self::Finished { has_masks } => *has_masks,
        }
    }

    pub fn keypoints(&self) -> Option<&KeypointMaps> {
        if let Self::Dense(dense) = self { dense.keypoints.as_ref() } else { None }
    }

    /// The layers that have an output for each class.
    pub fn class_layers(&self) -> &[Layer] {
        match self {
            Self::Dense(dense) => &dense.class_layers,
            Self::Anchored(head) => &head.layers,
            Self::Queries(queries) => &queries.class_layers,
            Self::Finished { .. } => &[],
        }
    }

    pub fn has_background_class(&self) -> bool {
        matches!(self, Self::Queries(queries) if queries.scoring == Scoring::Softmax)
    }

    /// The number of classes of objects, if the graph shows it.
    pub fn classes(&self) -> Option<usize> {
        if let Self::Anchored(head) = self {
            return Some(head.classes());
        }
        Some(self.class_layers().first()?.outputs() - usize::from(self.has_background_class()))
    }
}

/// What a saved model records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(super) enum Criterion {
    Detection(Convention),
}
