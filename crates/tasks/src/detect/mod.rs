//! Boxes and masks: making a detector of a model, its loss, and scoring what it finds.
//!
//! Whatever its [`Form`], a detector that can train is traced to the same [`Guesses`]. Choosing among those happens
//! outside the graph, so one plan serves every image.

mod backbone;
mod boxes;
mod classes;
mod decoding;
mod dense;
mod dense_loss;
mod family;
mod finder;
mod finished;
mod fitting;
mod found;
mod mask_loss;
mod opset;
mod pyramid;
mod queries;
mod query_loss;
mod stats;
mod surgery;
mod yolo;

use std::fmt;

use onnxfit_data::{BOXES, Batch, ImagePipeline, MASKS, NamedTensors, TARGET};
use onnxfit_graph::{Builder, Value};
use onnxfit_objects::{Object, Scoring, Selection};
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_tensor::{Tensor, TensorType};
use serde::{Deserialize, Serialize};

pub use backbone::{body, stem_weights};
pub use classes::Classes;
pub use decoding::without_decoding;
pub use family::{refuse_as_backbone, refuse_unknown_detector};
pub use finder::Finder;
pub use fitting::head_weights;
pub use found::Detection;
pub(crate) use found::draw;
pub(crate) use stats::ObjectStats;
pub use stats::Truth;

use crate::head::Layer;
use crate::network::refusal;
use crate::{Error, Metadata, Network, Result};
use dense::Dense;
use queries::Queries;

/// The side of a cell of the true masks that the loss takes, in input pixels.
pub const MASK_STRIDE: usize = 4;

/// The way in which a detector's outputs describe objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Form {
    /// The feature pyramid and the head that onnxfit puts on a classifier.
    Pyramid,
    /// A box and a score for each class at each cell, as YOLOv8 and YOLO11 give.
    Yolo,
    /// Queries, each with a box and a softmax over the classes and "no object".
    Detr,
    /// Queries, each with a box and a score for each class.
    RtDetr,
    /// Final boxes, labels and scores, as torchvision's detectors give. It cannot train.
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
            Self::Detr => "Hungarian matching in DETR's convention",
            Self::RtDetr => "Hungarian matching in RT-DETR's convention",
            Self::Finished => "the model's own choice of detections",
        })
    }
}

/// How a detector's outputs are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Convention {
    /// The outputs' form.
    pub form: Form,
    /// Whether masks are trained and scored.
    pub masks: bool,
    /// The most detections in an image.
    pub limit: usize,
}

impl Convention {
    /// What follows the network: in the saved model for a pyramid, and else in the tools that the model comes from.
    fn selection(self) -> Selection {
        let (scoring, least_score, most_overlap) = match self.form {
            Form::Pyramid => (Scoring::Sigmoid, 0.005, 0.6),
            Form::Yolo => (Scoring::Sigmoid, 0.001, 0.7),
            Form::Detr => (Scoring::Softmax, 0.0, f32::INFINITY),
            Form::RtDetr | Form::Finished => (Scoring::Sigmoid, 0.0, f32::INFINITY),
        };
        Selection { scoring, least_score, most_overlap, limit: self.limit }
    }
}

/// The values of a model that make it a detector.
#[derive(Clone, Debug)]
enum Parts {
    Dense(Dense),
    Queries(Queries),
    Finished { has_masks: bool },
}

impl Parts {
    fn find(model: &Model) -> Option<(Form, Self)> {
        let dense = |form, dense: Option<Dense>| Some((form, Self::Dense(dense?)));
        dense(Form::Pyramid, pyramid::find(model))
            .or_else(|| dense(Form::Yolo, yolo::find(model)))
            .or_else(|| Some((Form::Finished, Self::Finished { has_masks: finished::find(model)? })))
            .or_else(|| {
                let queries = Queries::find(model)?;
                let form = if queries.scoring == Scoring::Softmax { Form::Detr } else { Form::RtDetr };
                Some((form, Self::Queries(queries)))
            })
    }

    fn has_masks(&self) -> bool {
        match self {
            Self::Dense(dense) => dense.masks.is_some(),
            Self::Queries(_) => false,
            Self::Finished { has_masks } => *has_masks,
        }
    }

    /// The layers that have an output for each class.
    fn class_layers(&self) -> &[Layer] {
        match self {
            Self::Dense(dense) => &dense.class_layers,
            Self::Queries(queries) => &queries.class_layers,
            Self::Finished { .. } => &[],
        }
    }

    fn has_background_class(&self) -> bool {
        matches!(self, Self::Queries(queries) if queries.scoring == Scoring::Softmax)
    }

    /// The number of classes of objects, if the graph shows it.
    fn classes(&self) -> Option<usize> {
        Some(self.class_layers().first()?.outputs() - usize::from(self.has_background_class()))
    }
}

/// What a detector makes of `N` images, at each of `A` cells or queries.
#[derive(Clone, Copy)]
pub(crate) struct Guesses {
    /// `[N, A, C]`.
    logits: Value,
    /// `[N, A, 4]`: corners, in input pixels.
    boxes: Value,
    masks: Option<MaskGuesses>,
}

/// A mask's logits are the sum of the prototypes, weighted by a cell's coefficients.
#[derive(Clone, Copy)]
struct MaskGuesses {
    /// `[N, A, P]`.
    coefficients: Value,
    /// `[N, P, height, width]`.
    prototypes: Value,
}

/// The true objects of `N` images, as the loader gives them.
#[derive(Clone, Copy)]
struct Targets {
    classes: Value,
    boxes: Value,
    masks: Option<Value>,
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.values().expect("detectors are traced in float32")
}

/// The rows of a tensor's first axis.
fn rows(tensor: &Tensor) -> std::slice::Chunks<'_, f32> {
    floats(tensor).chunks((tensor.count() / tensor.shape()[0].max(1)).max(1))
}

/// Gives flat results the shapes that were declared for them.
fn shaped(results: Vec<Tensor>, types: &[TensorType]) -> Vec<Tensor> {
    let shaped = |(result, ty): (&Tensor, &TensorType)| result.reshape(&ty.shape[..]).expect("it was made to measure");
    results.iter().zip(types).map(shaped).collect()
}

/// Each image's objects, without the padding that follows them.
fn objects_of(classes: &Tensor, boxes: &Tensor) -> Vec<Vec<Object>> {
    let object = |(&class, &corners): (&i64, &[f32; 4])| Some(Object { class: class.try_into().ok()?, corners });
    let all = classes.to_vec::<i64>();
    let images = all.chunks(classes.shape()[1]).zip(rows(boxes));
    images.map(|(classes, boxes)| classes.iter().zip(boxes.as_chunks().0).map_while(object).collect()).collect()
}

/// A detector, for inputs of one size.
#[derive(Clone, Debug)]
pub(crate) struct Detector {
    parts: Parts,
    convention: Convention,
    pipeline: ImagePipeline,
}

impl Detector {
    pub fn new(model: &Model, convention: Convention, metadata: &Metadata) -> Result<Self> {
        let fits = |(form, parts): &(Form, Parts)| {
            *form == convention.form
                && (parts.has_masks() || !convention.masks)
                && parts.classes().is_none_or(|classes| classes == metadata.labels.len())
        };
        let (Some((_, parts)), Some(pipeline)) = (Parts::find(model).filter(fits), metadata.image.clone()) else {
            return Err(refusal(model, "it is not the detector that its metadata describes"));
        };
        Ok(Self { parts, convention, pipeline })
    }

    fn size(&self) -> [usize; 2] {
        [self.pipeline.height, self.pipeline.width]
    }

    /// The tensors that the loss takes, and the number that it is divided by: that of the objects.
    pub fn targets(&self, batch: &Batch) -> Result<(NamedTensors, usize)> {
        let named = |name: &str| {
            let missing = || Error::Mismatch(format!("{} has no `{name}` for a detector", batch.origin(0).path()));
            Ok((format!("onnxfit/{name}"), batch.get(name).ok_or_else(missing)?.clone()))
        };
        let names = [TARGET, BOXES].into_iter().chain(self.convention.masks.then_some(MASKS));
        let tensors = names.map(named).collect::<Result<NamedTensors>>()?;
        let objects = tensors[0].1.values::<i64>()?.iter().filter(|&&class| class >= 0).count();
        Ok((tensors, objects.max(usize::from(self.parts.has_background_class()))))
    }

    /// Traces the guesses and, if there are `targets`, the sum of the loss. `is_training` adds the losses on inner
    /// stages that a detector may have.
    pub fn trace(
        &self,
        network: &Network,
        b: &Builder,
        inputs: &[(&str, Value)],
        targets: &[(&str, Value)],
        options: TraceOptions,
        is_training: bool,
    ) -> Result<(Guesses, Option<Value>)> {
        let trace = network.trace(b, inputs, options)?;
        let images = b.shape(targets.first().unwrap_or(&inputs[0]).1)[0];
        // A batch of a fixed size has been filled up.
        let value = |name: &str| -> Result<Value> { Ok(b.narrow(trace.value(name)?, 0, 0, images)?) };
        let targets = match *targets {
            [(_, classes), (_, boxes), ref masks @ ..] => {
                Some(Targets { classes, boxes, masks: masks.first().map(|masks| masks.1) })
            }
            _ => None,
        };
        b.set_name("detection");
        match &self.parts {
            Parts::Dense(dense) => {
                let cells = dense.trace(b, &value, self.size(), self.convention.masks)?;
                let loss = targets.map(|targets| dense_loss::sum(b, &cells, targets, self.size()));
                Ok((cells.guesses, loss.transpose()?))
            }
            Parts::Queries(queries) => {
                let (last, earlier) = queries.trace(b, &trace, images, is_training)?;
                let loss = targets.map(|targets| {
                    let of = |stage| query_loss::sum(b, stage, queries.scoring, targets, self.size());
                    earlier.iter().try_fold(of(last)?, |sum, &stage| b.add(sum, of(stage)?))
                });
                Ok((last.guesses(b, self.size())?, loss.transpose()?))
            }
            Parts::Finished { .. } => Err(finished::cannot_train(network.model())),
        }
    }

    /// Makes a trained model what users run.
    pub fn finish(&self, network: &Network, trained: Model) -> Result<Model> {
        match (&self.parts, self.convention.form) {
            (Parts::Dense(dense), Form::Pyramid) => {
                let layout = decoding::Maps::measure(network, dense, &self.pipeline)?;
                decoding::append(&trained, dense, &layout, &self.pipeline, self.convention.selection())
            }
            (_, Form::Yolo) => Ok(trained),
            _ => Queries::hiding_proposals(&trained),
        }
    }
}
