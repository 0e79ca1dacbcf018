//! Fitting a model to a data set of boxes: its size, its head, its classes and its masks.

use std::collections::HashSet;

use onnxfit_data::{ImagePipeline, ObjectSummary};
use onnxfit_onnx::Model;
use onnxfit_repair::with_input_shape;

use super::backbone::feature_maps;
use super::surgery::keep_only;
use super::{Classes, Convention, Form, MASK_STRIDE, Parts, classes, decoding, finished, pyramid, yolo};
use crate::labels::{numbered, respelt};
use crate::network::refusal;
use crate::{Criterion, Error, HeadChoice, Metadata, Network, Objective, Request, Result, Scored, Task};

/// The most detections in an image, as COCO counts them, and the most that YOLO's tools and a crowded set get.
const USUAL_LIMIT: usize = 100;
const HIGH_LIMIT: usize = 300;

/// The weights of a detector's output layers and, if onnxfit made it, of its whole head.
pub fn head_weights(model: &Model) -> Vec<String> {
    let own =
        model.graph().initializer.iter().map(|stored| &stored.name).filter(|name| name.starts_with(pyramid::WEIGHTS));
    let head = yolo::find(model);
    let outputs = head.iter().flat_map(|head| head.maps(true)).filter_map(|map| model.producer(map)?.input.get(1));
    own.chain(outputs).cloned().collect()
}

/// A detector's parts, and the names of its classes if it has any.
struct Known {
    form: Form,
    parts: Parts,
    labels: Vec<String>,
    limit: Option<usize>,
}

impl Known {
    fn of(model: &Model, stored: Option<&Metadata>) -> Option<Self> {
        let (form, parts) = Parts::find(model)?;
        let (labels, limit) = match stored {
            Some(Metadata { criterion: Criterion::Detection(convention), labels, .. }) => {
                (labels.clone(), Some(convention.limit))
            }
            _ => (Vec::new(), None),
        };
        let labels = if parts.classes().is_none_or(|count| count == labels.len()) { labels } else { Vec::new() };
        Some(Self { form, parts, labels, limit })
    }

    /// With the names that came with the model, unless it records its own.
    fn named(mut self, classes: Option<&Classes>, request: &Request) -> Self {
        let count = self.parts.classes().or(request.own_labels.as_ref().map(|(names, _)| names.len()));
        let Some(own) = count.filter(|_| self.labels.is_empty()).and_then(|count| request.own_labels(count)) else {
            return self;
        };
        self.labels =
            classes.filter(|_| !request.trusts_output).map_or(own.to_vec(), |classes| respelt(own, &classes.names()));
        // DETR calls each of COCO's unused ids "N/A".
        let mut seen = HashSet::new();
        for (class, label) in self.labels.iter_mut().enumerate().filter(|(_, label)| !seen.insert(label.to_string())) {
            *label = format!("{label} ({class})");
        }
        self
    }

    /// The labels of the model's classes as they are.
    fn forced(&self, model: &Model, classes: Option<&Classes>, request: &Request) -> Result<Vec<String>> {
        let count = self.parts.classes();
        let refuse = |others: usize, whose: &str, advice: &str| {
            refusal(model, &format!("it has {} classes, but {whose} {others}{advice}", count.unwrap_or_default()))
        };
        match (&request.labels, classes) {
            (Some(given), _) if count.is_some_and(|count| count != given.len()) => {
                Err(refuse(given.len(), "--labels names", ""))
            }
            (Some(given), _) => Ok(given.clone()),
            _ if !self.labels.is_empty() => Ok(self.labels.clone()),
            (_, None) => Ok(numbered(count.unwrap_or_default())),
            (_, Some(classes)) => {
                let in_order = count.and_then(|count| classes.matching(&[], count));
                let labels = in_order.or_else(|| {
                    tracing::info!("labels: the model names no classes, so its labels are taken for category ids");
                    classes.by_id(count)
                });
                let labels = labels.or(count.is_none().then(|| classes.names()));
                labels.ok_or_else(|| refuse(classes.categories.len(), "the data has", "; name them with --labels"))
            }
        }
    }

    /// Whether masks are on. Unless the task is given, they are where the model can have them and the data has.
    fn masks(&self, model: &Model, task: Option<Task>, data_has_masks: bool, can_add: bool) -> Result<bool> {
        let can_have = self.parts.has_masks() || can_add;
        match task {
            Some(Task::Segment) if !can_have => Err(refusal(model, "it gives no masks; try --task detect")),
            Some(task @ (Task::Classify | Task::Regress)) => {
                Err(Error::Mismatch(format!("--task {task} does not go with boxes; try --task detect")))
            }
            Some(task) => Ok(task == Task::Segment),
            None => Ok(can_have && data_has_masks),
        }
    }

    fn usual_limit(&self, model: &Model) -> usize {
        match &self.parts {
            Parts::Queries(queries) => queries.count(model).unwrap_or(HIGH_LIMIT),
            _ if self.form == Form::Pyramid => USUAL_LIMIT,
            _ => HIGH_LIMIT,
        }
    }
}

fn objective(model: Model, convention: Convention, labels: Vec<String>, pipeline: &ImagePipeline) -> Result<Objective> {
    let network = Network::new(model, &Scored::FirstOutput)?;
    let task = if convention.masks { Task::Segment } else { Task::Detect };
    let output = if convention.form == Form::Pyramid { decoding::BOXES } else { network.output() };
    let mut metadata = Metadata::new(task, output, Criterion::Detection(convention));
    (metadata.labels, metadata.image) = (labels, Some(pipeline.clone()));
    Ok(Objective::of(network, metadata))
}

/// A classifier's feature maps at the pipeline's size, under a new pyramid.
fn with_pyramid(network: &Network, pipeline: &ImagePipeline, classes: usize, seed: u64) -> Result<Model> {
    let model = network.model();
    let maps = pyramid::usable(model, feature_maps(network, pipeline)?)?;
    let backbone = keep_only(model.edit(), maps.iter().map(|map| &map.name))?;
    let shown = maps.iter().map(|map| format!("`{}` at stride {}", map.name, map.stride));
    tracing::info!("head: a new feature pyramid; the maps are {}", Vec::from_iter(shown).join(", "));
    pyramid::attach(&with_input_shape(&backbone, &pipeline.shape())?, &maps, classes, seed)
}

impl Objective {
    /// A detector as it is, for images of a pipeline. `data` is what it will be scored on, if anything.
    pub fn of_detector(
        network: &Network,
        stored: Option<&Metadata>,
        data: Option<(&Classes, &ObjectSummary)>,
        pipeline: &ImagePipeline,
        request: &Request,
    ) -> Result<Self> {
        let model = network.model();
        let known = Known::of(model, stored).ok_or_else(|| {
            refusal(model, "it is not a detector of a known form; `onnxfit train` makes one of a classifier")
        })?;
        let known = known.named(data.map(|(classes, _)| classes), request);
        let labels = known.forced(model, data.map(|(classes, _)| classes), request)?;
        let learnt_masks = stored.is_none_or(|stored| stored.task != Task::Detect);
        let wants_masks = learnt_masks && data.is_none_or(|(_, objects)| objects.has_masks);
        let masks = known.masks(model, request.task, wants_masks, false)?;
        let convention = Convention { form: known.form, masks, limit: known.limit.unwrap_or(known.usual_limit(model)) };
        objective(with_input_shape(model, &pipeline.shape())?, convention, labels, pipeline)
    }

    /// A detector that can learn a data set's objects, made from a classifier or from another detector.
    pub fn for_objects(
        network: &Network,
        stored: Option<&Metadata>,
        (classes, objects): (&Classes, &ObjectSummary),
        pipeline: &ImagePipeline,
        request: &Request,
    ) -> Result<Self> {
        let original = network.model();
        let mut labels = request.labels.clone().unwrap_or_else(|| classes.for_new_layer());
        let (mut model, mut new_weights) = match Known::of(original, stored) {
            Some(Known { form: Form::Finished, .. }) => return Err(finished::cannot_train(original)),
            Some(known) => {
                let resized = with_input_shape(original, &pipeline.shape())?;
                with_classes(resized, &known.named(Some(classes), request), classes, request, &mut labels)?
            }
            None if request.head == HeadChoice::Keep => {
                return Err(refusal(original, "it is not a detector of a known form, so it has no head to keep"));
            }
            None => (with_pyramid(network, pipeline, labels.len(), request.seed)?, Vec::new()),
        };
        let known = Known::of(&model, None).ok_or_else(|| refusal(&model, "it is no longer a detector"))?;
        let masks = known.masks(&model, request.task, objects.has_masks, known.form == Form::Pyramid)?;
        if masks && !objects.has_masks {
            tracing::warn!("most objects have no mask, so their boxes stand in for masks");
        }
        if let (Form::Pyramid, Parts::Dense(head)) = (known.form, &known.parts) {
            model = if masks && head.masks.is_none() {
                let maps = feature_maps(&Network::new(model.clone(), &Scored::FirstOutput)?, pipeline)?;
                pyramid::add_masks(&model, head, maps.iter().rfind(|map| map.stride <= MASK_STRIDE), request.seed)?
            } else {
                keep_only(model.edit(), head.maps(masks))?
            };
            new_weights.extend(head_weights(&model).into_iter().filter(|name| original.stored(name).is_none()));
        }
        if let Parts::Queries(queries) = &known.parts {
            model = queries.exposing_proposals(&model)?;
        }
        let is_crowded = known.form == Form::Pyramid && objects.most_in_an_image > USUAL_LIMIT;
        let limit = if is_crowded { HIGH_LIMIT } else { known.usual_limit(&model) };
        let mut objective = objective(model, Convention { form: known.form, masks, limit }, labels, pipeline)?;
        objective.new_weights = new_weights;
        Ok(objective)
    }
}

/// A detector for the data's classes, and the names of any new weights. `labels` are those for new layers, and become
/// the model's own if its layers stay.
fn with_classes(
    model: Model,
    known: &Known,
    classes: &Classes,
    request: &Request,
    labels: &mut Vec<String>,
) -> Result<(Model, Vec<String>)> {
    let count = known.parts.classes().unwrap_or_default();
    let own = match (request.head, &request.labels) {
        (HeadChoice::New, _) => None,
        (HeadChoice::Keep, _) => Some(known.forced(&model, Some(classes), request)?),
        (HeadChoice::Auto, None) => classes.matching(&known.labels, count),
        (HeadChoice::Auto, Some(given)) => Some(given.clone())
            .filter(|given| given.len() == count && (known.labels.is_empty() || known.labels == *given)),
    };
    if let Some(own) = own {
        *labels = own;
        return Ok((model, Vec::new()));
    }
    let inherited = if request.head == HeadChoice::New { &[][..] } else { &known.labels };
    let kept = Vec::from_iter(labels.iter().map(|label| inherited.iter().position(|old| old == label)));
    let (new, carried) = (kept.len(), kept.iter().flatten().count());
    tracing::info!("head: new class layers, for {new} classes in place of {count}; {carried} keep their weights");
    classes::renew(&model, &known.parts, &kept, request.seed)
}
