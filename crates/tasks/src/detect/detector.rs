//! Tracing a detector, and choosing detections from what it gives.

use onnxfit_data::{BOXES, Batch, IMAGE, ImagePipeline, KEYPOINTS, MASKS, NamedTensors, Placement, Skeleton, TARGET};
use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_objects::{Corners, Patch, Pick, Prototypes, Selection, sigmoid, vote};
use onnxfit_onnx::{Model, Trace, TraceOptions};
use onnxfit_tensor::DType;

use super::dense::Dense;
use super::detection::RawDetection;
use super::ending::{Ending, Suppression};
use super::yolo_loss::{self, ONE_TO_MANY_WEIGHT};
use super::{Convention, Detection, Form, Parts, RawPredictions, Targets};
use super::{anchored_loss, dense_loss, finished, one_to_many, query_loss, rows};
use crate::shared::labels::is_numbered;
use crate::{Edition, Error, Inference, LOSSES, Network, Result};

const OUTPUTS: [&str; 5] = ["logits", "boxes", "coefficients", "prototypes", "keypoints"];

fn input_name(field: &str) -> String {
    format!("onnxfit::{field}")
}

/// A detector, for inputs of one size.
pub(super) struct Detector {
    pub model: Model,
    pub parts: Parts,
    pub convention: Convention,
    pub pipeline: ImagePipeline,
    pub labels: Vec<String>,
    /// The keypoints, if they are trained and scored.
    pub skeleton: Option<Skeleton>,
    pub ending: Option<Ending>,
    /// Whether the loss is that of the tool that the model comes from, which is a mean over images.
    has_yolo_loss: bool,
}

impl Detector {
    pub fn new(model: &Model, convention: Convention, pipeline: ImagePipeline, labels: Vec<String>) -> Result<Self> {
        let fits = |(form, parts): &(_, Parts)| {
            *form == convention.form
                && (parts.has_masks() || !convention.masks)
                && parts.classes().is_none_or(|classes| classes == labels.len())
        };
        let (_, parts) = Parts::find(model)
            .filter(fits)
            .ok_or_else(|| model.refusal("it is not the detector that its metadata describes"))?;
        let (ending, has_yolo_loss) = (Ending::of(model).filter(|_| convention.form == Form::Yolo), false);
        Ok(Self { model: model.clone(), parts, convention, pipeline, labels, skeleton: None, ending, has_yolo_loss })
    }

    /// The same with these keypoints or none, and with the loss of a run of this edition.
    pub fn with(mut self, skeleton: Option<Skeleton>, edition: Edition) -> Self {
        if let (Parts::Dense(dense), None) = (&mut self.parts, &skeleton) {
            dense.keypoints = None;
        }
        let form = self.convention.form;
        let has_yolo_loss = form == Form::YoloAnchors || (form == Form::Yolo && edition >= Edition::Third);
        Self { skeleton, has_yolo_loss, ..self }
    }

    pub fn size(&self) -> [usize; 2] {
        [self.pipeline.height, self.pipeline.width]
    }

    /// Whether the model chooses its own detections.
    pub fn is_finished(&self) -> bool {
        matches!(self.parts, Parts::Finished { .. })
    }

    /// A model that chooses its own detections may have no batch axis.
    pub fn inputs(&self, network: &Network, part: &Batch) -> Result<NamedTensors> {
        let input = self.model.inputs().swap_remove(0);
        match part.get(IMAGE) {
            Some(image) if self.is_finished() && input.shape.is_some_and(|dims| dims.len() == 3) => {
                let dtype = input.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
                Ok(vec![(input.name, image.reshape(&image.shape()[1..])?.cast(dtype))])
            }
            _ => network.feed(part),
        }
    }

    /// The tensors that the loss takes, if the batch has them. The loss is divided by the number of objects or of
    /// images.
    pub fn targets(&self, batch: &Batch) -> Result<crate::Targets> {
        let Some(classes) = batch.target() else { return Ok(crate::Targets::default()) };
        let named = |name: &str| {
            let missing = || Error::input(format!("{} has no `{name}` for a detector", batch.origin(0).path()));
            Ok((input_name(name), batch.get(name).ok_or_else(missing)?.clone()))
        };
        let names = [TARGET, BOXES].into_iter().chain(self.convention.masks.then_some(MASKS));
        let names = names.chain(self.skeleton.as_ref().map(|_| KEYPOINTS));
        let objects = classes.values::<i64>()?.iter().filter(|&&class| class >= 0).count();
        let count =
            if self.has_yolo_loss { batch.len() } else { objects.max(usize::from(self.parts.has_background_class())) };
        Ok(crate::Targets { tensors: names.map(named).collect::<Result<_>>()?, count })
    }

    fn model_outputs(&self) -> Vec<String> {
        self.model.outputs().into_iter().map(|output| output.name).collect()
    }

    /// Traces the raw predictions and, if there are targets, the sum of the loss. `is_training` adds the losses on
    /// inner stages that a detector may have.
    pub fn trace(
        &self,
        network: &Network,
        scope: &Scope,
        options: TraceOptions,
        is_training: bool,
    ) -> Result<(RawPredictions, Option<Value>)> {
        let (b, trace) = (scope.b, network.trace(scope, options.clone(), &self.model_outputs())?);
        let [classes, boxes, masks, keypoints] =
            [TARGET, BOXES, MASKS, KEYPOINTS].map(|name| scope.find(&input_name(name)));
        let targets = classes.zip(boxes).map(|(classes, boxes)| Targets { classes, boxes, masks, keypoints });
        let images = b.shape(classes.map_or_else(|| scope.input(&self.model.inputs()[0].name), Ok)?)[0];
        // A batch of a fixed size has been filled up.
        let value = |name: &str| -> Result<Value> { Ok(b.narrow(trace.value(name)?, 0, 0, images)?) };
        b.set_name("detection");
        match &self.parts {
            Parts::Dense(dense) => {
                let is_one_to_one = self.ending.as_ref().is_some_and(|ending| ending.suppression.is_none());
                let copy = one_to_many::find(&self.model, dense).filter(|_| is_training && targets.is_some());
                let Some((copy, shared)) = copy else {
                    return self.trace_dense(b, (&trace, images), dense, targets, is_one_to_one);
                };
                // The one-to-one head learns from the layers under it, and teaches them nothing.
                let detached = |name| -> Result<_> { Ok((name, b.stop_gradient(trace.value(name)?)?)) };
                let detached = shared.iter().map(String::as_str).map(detached).collect::<Result<Vec<_>>>()?;
                let options = options.parameters(network.weights().iter().map(|weight| &weight.name));
                let own = network.model().trace(b, detached, &options.float_type(DType::F32))?;
                let (_, many) = self.trace_dense(b, (&trace, images), &copy, targets, false)?;
                let (predictions, one) = self.trace_dense(b, (&own, images), dense, targets, true)?;
                let weighted = |(many, one): (Value, Value)| {
                    b.add(b.mul_scalar(many, ONE_TO_MANY_WEIGHT)?, b.mul_scalar(one, 1.0 - ONE_TO_MANY_WEIGHT)?)
                };
                Ok((predictions, many.zip(one).map(weighted).transpose()?))
            }
            Parts::Anchored(head) => {
                let traced = head.trace(b, &value, self.size())?;
                let loss = targets.map(|targets| anchored_loss::sum(b, head, &traced, targets, self.size()));
                Ok((traced.predictions, loss.transpose()?))
            }
            Parts::Queries(queries) => {
                let (last, earlier) = queries.trace(b, &trace, images, is_training)?;
                let loss = targets.map(|targets| {
                    let of = |stage| query_loss::sum(b, stage, queries.scoring, targets, self.size());
                    earlier.iter().try_fold(of(last)?, |sum, &stage| b.add(sum, of(stage)?))
                });
                Ok((last.predictions(b, self.size())?, loss.transpose()?))
            }
            Parts::Finished { .. } => Err(finished::cannot_train(&self.model)),
        }
    }

    /// The predictions of one dense head for the first `images` of a trace, and the sum of its loss.
    fn trace_dense(
        &self,
        b: &Builder,
        (trace, images): (&Trace<'_>, usize),
        head: &Dense,
        targets: Option<Targets>,
        is_one_to_one: bool,
    ) -> Result<(RawPredictions, Option<Value>)> {
        let value = |name: &str| -> Result<Value> { Ok(b.narrow(trace.value(name)?, 0, 0, images)?) };
        let (size, sigmas) = (self.size(), self.skeleton.as_ref().map_or(Vec::new(), Skeleton::sigmas_or_usual));
        let cells = head.trace(b, &value, size, self.convention.masks)?;
        let settings = yolo_loss::Settings { size, coding: head.coding, is_one_to_one, sigmas: &sigmas };
        let loss = targets.map(|targets| {
            if self.has_yolo_loss {
                yolo_loss::sum(b, &cells, targets, settings)
            } else {
                dense_loss::sum(b, &cells, targets, size)
            }
        });
        Ok((cells.predictions, loss.transpose()?))
    }

    /// Declares the outputs that [`select`](Self::select) reads.
    pub fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        if self.is_finished() {
            let names = self.model_outputs();
            let trace = network.trace_in_stages(scope, options, &names)?;
            return names
                .iter()
                .enumerate()
                .try_for_each(|(at, name)| Ok(scope.b.output(&at.to_string(), trace.value(name)?)?));
        }
        let (raw, loss) = self.trace(network, scope, options, false)?;
        let masks = raw.masks.into_iter().flat_map(|masks| [masks.coefficients, masks.prototypes]);
        let named = OUTPUTS.into_iter().zip([raw.logits, raw.boxes].into_iter().chain(masks));
        let named = named.chain(raw.keypoints.map(|points| (OUTPUTS[4], points)));
        Ok(named.chain(loss.map(|loss| (LOSSES, loss))).try_for_each(|(name, value)| scope.b.output(name, value))?)
    }

    /// The detections in one image of a forward pass that score at least `min_score`.
    pub fn select(&self, inference: &Inference, image: usize, min_score: f32) -> Result<Vec<RawDetection>> {
        let outputs = &inference.outputs;
        if self.is_finished() {
            let outputs = Vec::from_iter((0..).map_while(|at: usize| outputs.get(&at.to_string()).cloned()));
            let mut detections = finished::read(&self.model, &outputs, self.size(), self.convention.masks)?;
            detections.retain(|detection| detection.score >= min_score);
            return Ok(detections);
        }
        let [logits, boxes, coefficients, prototypes, points] =
            OUTPUTS.map(|name| outputs.get(name).and_then(|all| rows(all).nth(image)).unwrap_or_default());
        let boxes = boxes.as_chunks().0;
        let size = outputs.get(OUTPUTS[3]).and_then(|maps| maps.shape().last_chunk().copied());
        let prototypes = size.map(|size| Prototypes { values: prototypes, size, input: self.size() });
        let detection = |pick @ Pick { prediction, class, score }| {
            let (corners, width) = (boxes[prediction], coefficients.len() / boxes.len());
            let patch =
                prototypes.map(|maps| Patch::blended(maps, &coefficients[prediction * width..][..width], corners));
            let (keypoints, agreement) = match self.parts.keypoints() {
                None => (Vec::new(), 1.0),
                Some(_) if self.convention.form == Form::Pyramid => vote(pick, logits, boxes, points.as_chunks().0),
                Some(maps) => {
                    let own = points.chunks(maps.numbers).skip(prediction * maps.count()).take(maps.count());
                    let scored =
                        |point: &[f32]| [point[0], point[1], point.get(2).map_or(1.0, |&logit| sigmoid(logit))];
                    (own.map(scored).collect(), 1.0)
                }
            };
            RawDetection { class, score: score * agreement, corners, patch, keypoints }
        };
        let picks = self.picks(logits, boxes).into_iter().filter(|pick| pick.score >= min_score);
        let mut found = Vec::from_iter(picks.map(detection).filter(|one| one.score >= min_score && one.score > 0.0));
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(found)
    }

    /// What the saved model chooses, or else the tools that it comes from.
    fn picks(&self, logits: &[f32], boxes: &[Corners]) -> Vec<Pick> {
        let usual = self.convention.selection();
        let Some(Ending { suppression, is_agnostic, .. }) = self.ending else { return usual.apply(logits, boxes) };
        let none = Suppression { least_score: usual.least_score, most_overlap: f32::INFINITY };
        let Suppression { least_score, most_overlap } = suppression.unwrap_or(none);
        let selection = Selection { least_score, most_overlap, limit: usual.limit.min(boxes.len()), ..usual };
        if suppression.is_some() || is_agnostic {
            selection.apply_to_likeliest(logits, boxes, is_agnostic)
        } else {
            selection.apply(logits, boxes)
        }
    }

    /// The detections in the pixels of the original image.
    pub fn placed<'a>(
        &self,
        raw: impl IntoIterator<Item = &'a RawDetection>,
        placement: &Placement,
    ) -> Result<Vec<Detection>> {
        let labels = if is_numbered(&self.labels) { &[] } else { &self.labels[..] };
        raw.into_iter().map(|detection| detection.placed(placement, labels)).collect()
    }
}

/// Where a sample's image lies in the detector's input.
pub(super) fn placement(batch: &Batch, sample: usize) -> Result<Placement> {
    let missing = || Error::input(format!("{} is not an image, which a detector needs", batch.origin(sample)));
    Placement::of(batch, sample).ok_or_else(missing)
}
