//! Fitting a model to a data set of boxes: its size, its head, its classes, its masks and its keypoints.

use std::collections::HashSet;

use std::sync::Arc;

use onnxfit_coco::Category;
use onnxfit_data::{ImagePipeline, ObjectSummary, ObjectTarget, Skeleton, Target, composed};
use onnxfit_onnx::Model;
use onnxfit_repair::with_input_shape;
use serde::Deserialize;

use super::anchored::Anchored;
use super::backbone::feature_maps;
use super::dense::{Coding, Dense};
use super::detector::Detector;
use super::ending::Ending;
use super::model::DetectionModel;
use super::surgery::keep_only;
use super::{Classes, Convention, Criterion, Form, Parts, classes, decoding, finished, images};
use super::{one_to_many, points, pyramid, yolo};
use crate::segment::MASK_STRIDE;
use crate::shared::labels::{numbered, respelt};
use crate::shared::network::Scored;
use crate::shared::preprocessing::Preprocessing;
use crate::{Adapted, Edition, Error, HeadChoice, Job, Metadata, Network, Purpose, Request, Result, Task};

/// Each number of objects that a batch is padded to needs a plan of its own, so there are few such numbers.
const MOST_PADDING: usize = 32;
/// The most detections in an image, as COCO counts them, and the most that YOLO's tools and a crowded set get.
const USUAL_LIMIT: usize = 100;
const HIGH_LIMIT: usize = 300;

/// The weights of a detector's output layers and, if onnxfit made it, of its whole head.
pub fn head_weights(model: &Model) -> Vec<String> {
    let own =
        model.graph().initializer.iter().map(|stored| &stored.name).filter(|name| name.starts_with(pyramid::WEIGHTS));
    let head = yolo::find(model);
    let anchored = Anchored::find(model).map_or(Vec::new(), |head| head.maps);
    let maps = head.iter().flat_map(|head| head.maps(true)).chain(&anchored);
    let outputs = maps.filter_map(|map| model.producer(map)?.input.get(1));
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
        let recorded = stored.and_then(|stored| Some((stored, Criterion::deserialize(&stored.criterion).ok()?)));
        let (labels, limit) = recorded.map_or((Vec::new(), None), |(stored, Criterion::Detection(convention))| {
            (stored.labels.clone(), Some(convention.limit))
        });
        let labels = if parts.classes().is_none_or(|count| count == labels.len()) { labels } else { Vec::new() };
        Some(Self { form, parts, labels, limit })
    }

    /// With the names that came with the model, unless it records its own.
    fn named(mut self, classes: Option<&Classes>, job: &Job) -> Self {
        let own = job.own_labels.as_ref().filter(|_| self.labels.is_empty() && job.request.labels.is_none());
        let Some(own) = own.and_then(|own| own.for_classes(self.parts.classes().unwrap_or(own.names.len()))) else {
            return self;
        };
        let classes = classes.filter(|_| job.request.edition > Edition::First);
        self.labels = classes.map_or(own.to_vec(), |classes| respelt(own, &classes.names()));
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
            model.refusal(format!("it has {} classes, but {whose} {others}{advice}", count.unwrap_or_default()))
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

    fn usual_limit(&self, model: &Model) -> usize {
        match &self.parts {
            Parts::Queries(queries) => queries.count(model).unwrap_or(HIGH_LIMIT),
            _ if self.form == Form::Pyramid => USUAL_LIMIT,
            _ => Ending::of(model).map_or(HIGH_LIMIT, |ending| ending.limit),
        }
    }

    /// Whether the first edition knew its family. Its runs took the others for backbones.
    fn is_of_first_edition(&self, model: &Model) -> bool {
        match &self.parts {
            Parts::Dense(head) if self.form == Form::Yolo => {
                head.coding == Coding::Bins && head.keypoints.is_none() && Ending::of(model).is_none()
            }
            _ => self.form != Form::YoloAnchors,
        }
    }
}

/// A model that has been made to fit.
struct Fitted {
    model: Model,
    convention: Convention,
    labels: Vec<String>,
    new_weights: Vec<String>,
}

/// A detector for the job's images, with or without `masks`, and with keypoints if that is the task.
pub(crate) fn adapt(job: &Job, task: Task, masks: bool) -> Result<Adapted> {
    let Job { opened, request, purpose, .. } = *job;
    let objects = job.description().objects.as_ref().filter(|_| purpose != Purpose::Predict);
    if purpose == Purpose::Train && objects.is_none_or(|objects| objects.objects == 0) {
        return Err(Error::input("the data has no objects to learn from; crowds and `difficult` objects do not count"));
    }
    let has_points = task == Task::Keypoints;
    let skeleton = objects.and_then(|objects| objects.skeleton.as_ref());
    if skeleton.is_some() && !has_points {
        tracing::warn!("the data's keypoints are left out, since the task is {task}");
    }
    let skeleton = skeleton.filter(|_| has_points);
    let pipeline = images::pipeline(&opened.network, opened.stored.as_ref(), request, objects)?;
    let classes = objects.map(|_| data_classes(job)).transpose()?;
    let Fitted { model, convention, labels, new_weights } = match classes.as_ref().zip(objects) {
        Some(data) if purpose == Purpose::Train => for_training(job, data, &pipeline, masks, skeleton)?,
        _ => as_it_is(job, classes.as_ref(), &pipeline, masks)?,
    };
    let network = Network::new(model, &Scored::FirstOutput, request.session.clone())?;
    let detector = Detector::new(network.model(), convention, pipeline.clone(), labels.clone())?;
    let skeleton = match detector.parts.keypoints().filter(|_| has_points) {
        Some(maps) if purpose != Purpose::Train => Some(points::as_they_are(job, maps, skeleton)?),
        _ => skeleton.cloned(),
    };
    let output = detector.ending.as_ref().map_or(network.output(), |ending| &ending.output);
    let output = if convention.form == Form::Pyramid { decoding::BOXES } else { output };
    let mut metadata = Metadata::new(task, output, Criterion::Detection(convention));
    metadata.labels.clone_from(&labels);
    skeleton.iter().for_each(|skeleton| points::record(&mut metadata, skeleton));

    let present = job.description().target.iter().flat_map(|target| &target.classes).filter(|class| class.count > 0);
    let present = Vec::from_iter(present.map(|class| class.name.clone()));
    let unknown_classes = if purpose == Purpose::Score { unknown_classes(&present, &labels)? } else { Vec::new() };
    let has_loss = unknown_classes.is_empty() && convention.form != Form::Finished;
    let target = objects.filter(|_| has_loss).map_or(Target::None, |objects| {
        let padding = objects.most_in_an_image.next_power_of_two().min(MOST_PADDING);
        let target = skeleton.iter().fold(ObjectTarget::new(labels.clone()).pad_to(padding), ObjectTarget::keypoints);
        Target::Objects(if masks { target.masks(MASK_STRIDE) } else { target })
    });
    let preprocessing = Preprocessing::of_images(pipeline);
    let encoding = preprocessing.encoding(target.clone());
    let encoding = if purpose == Purpose::Train { encoding } else { encoding.placements() };
    let model = Arc::new(DetectionModel {
        detector: detector.with(skeleton, request.edition).into(),
        purpose,
        present_classes: present.len(),
        unknown_classes,
        written_classes: classes.filter(|_| request.keeps_results).map_or(Vec::new(), |classes| classes.names()),
    });
    Ok(Adapted { network, metadata, new_weights, preprocessing, target, encoding, model })
}

/// The data's classes. For a head that stays, their ids are read from the annotations. Otherwise they are positions.
fn data_classes(job: &Job) -> Result<Classes> {
    let data = job.description();
    let names = data.target.as_ref().map(|target| target.labels()).unwrap_or_default();
    let categories = match job.request.head {
        HeadChoice::Keep => job.part.truth(&names)?.categories().to_vec(),
        _ => names.into_iter().zip(0..).map(|(name, position)| Category::new(position, name)).collect(),
    };
    Ok(Classes { categories, is_ordered: data.form == onnxfit_data::Form::Yolo })
}

/// Those of the classes `present` in the data that the model lacks. It is an error if it has none of them.
fn unknown_classes(present: &[String], labels: &[String]) -> Result<Vec<String>> {
    let known: HashSet<_> = labels.iter().map(|label| composed(label)).collect();
    let unknown = Vec::from_iter(present.iter().filter(|name| !known.contains(&composed(name))).cloned());
    let listed = |names: &[String]| {
        let more = if names.len() > 5 { ", ..." } else { "" };
        format!("`{}`{more}", names[..names.len().min(5)].join("`, `"))
    };
    if !unknown.is_empty() {
        if unknown.len() == present.len() {
            let (unknown, labels) = (listed(&unknown), listed(labels));
            return Err(Error::input(format!(
                "the data's classes are {unknown}, but the model's are {labels}; --labels renames the model's"
            )));
        }
        tracing::warn!("the model has no class {}, so those objects count as missed", listed(&unknown));
    }
    Ok(unknown)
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

/// A detector that takes the pipeline's images.
fn resized(model: &Model, pipeline: &ImagePipeline) -> Result<Model> {
    let shape = pipeline.shape();
    with_input_shape(model, &shape).or_else(|_| with_input_shape(&yolo::flattening_any_size(model)?, &shape))
}

/// A detector as it is. `classes` are those of the data that it will be scored on, if any.
fn as_it_is(job: &Job, classes: Option<&Classes>, pipeline: &ImagePipeline, masks: bool) -> Result<Fitted> {
    let model = job.opened.network.model();
    let known = Known::of(model, job.opened.stored.as_ref()).ok_or_else(|| model.refusal("it is not a detector"))?;
    let known = known.named(classes, job);
    let convention = Convention { form: known.form, masks, limit: known.limit.unwrap_or(known.usual_limit(model)) };
    let labels = known.forced(model, classes, job.request)?;
    Ok(Fitted { model: resized(model, pipeline)?, convention, labels, new_weights: Vec::new() })
}

/// A detector that can learn a data set's objects, made from a classifier or from another detector.
fn for_training(
    job: &Job,
    (classes, objects): (&Classes, &ObjectSummary),
    pipeline: &ImagePipeline,
    masks: bool,
    skeleton: Option<&Skeleton>,
) -> Result<Fitted> {
    let (network, request) = (&job.opened.network, job.request);
    let original = network.model();
    let mut labels = request.labels.clone().unwrap_or_else(|| classes.for_new_layer());
    let known = Known::of(original, job.opened.stored.as_ref());
    let known = known.filter(|known| request.edition > Edition::First || known.is_of_first_edition(original));
    let (mut model, mut new_weights) = match known {
        Some(Known { form: Form::Finished, .. }) => return Err(finished::cannot_train(original)),
        Some(known) => {
            with_classes(resized(original, pipeline)?, &known.named(Some(classes), job), classes, request, &mut labels)?
        }
        None if request.head == HeadChoice::Keep => {
            return Err(original.refusal("it is not a detector of a known form, so it has no head to keep"));
        }
        None => (with_pyramid(network, pipeline, labels.len(), request.seed)?, Vec::new()),
    };
    let known = Known::of(&model, None).ok_or_else(|| model.refusal("it is no longer a detector"))?;
    if masks && !objects.has_masks {
        tracing::warn!("most objects have no mask, so their boxes stand in for masks");
    }
    if let (Form::Pyramid, Parts::Dense(head)) = (known.form, &known.parts) {
        model = if masks && head.masks.is_none() {
            let maps =
                feature_maps(&Network::new(model.clone(), &Scored::FirstOutput, request.session.clone())?, pipeline)?;
            pyramid::add_masks(&model, head, maps.iter().rfind(|map| map.stride <= MASK_STRIDE), request.seed)?
        } else if let (Some(skeleton), None) = (skeleton, &head.keypoints) {
            pyramid::add_keypoints(&model, head, skeleton.count, request.seed)?
        } else {
            let keypoints = head.keypoints.clone().filter(|_| skeleton.is_some());
            keep_only(model.edit(), Dense { keypoints, ..head.clone() }.maps(masks))?
        };
        new_weights.extend(head_weights(&model).into_iter().filter(|name| original.stored(name).is_none()));
    }
    if let (Some(skeleton), Parts::Dense(head)) = (skeleton, &known.parts) {
        let (fitted, names) = points::for_training(job, model, (known.form, head), skeleton)?;
        model = fitted;
        new_weights.extend(names);
    }
    if known.form == Form::Yolo && request.edition >= Edition::Third {
        if let (Parts::Dense(head), false) = (&known.parts, job.is_trained || new_weights.is_empty()) {
            model = yolo::starting_from_small_boxes(&model, head)?;
        }
        model = with_heads_that_train(model, masks || skeleton.is_some(), &mut new_weights)?;
    }
    if let Parts::Queries(queries) = &known.parts {
        model = queries.exposing_proposals(&model)?;
    }
    let is_crowded = known.form == Form::Pyramid && objects.most_in_an_image > USUAL_LIMIT;
    let limit = if is_crowded { HIGH_LIMIT } else { known.usual_limit(&model) };
    Ok(Fitted { model, convention: Convention { form: known.form, masks, limit }, labels, new_weights })
}

/// A YOLO without a head that the task would leave untrained, and with the second head that an end-to-end one needs.
fn with_heads_that_train(mut model: Model, is_beyond_boxes: bool, new_weights: &mut Vec<String>) -> Result<Model> {
    let head_of = |model: &Model| yolo::find(model).ok_or_else(|| model.refusal("it is no longer a YOLO"));
    let head = head_of(&model)?;
    if !is_beyond_boxes && (head.masks.is_some() || head.keypoints.is_some()) {
        let what = if head.masks.is_some() { "masks" } else { "keypoints" };
        tracing::warn!("head: nothing trains the model's {what}, so their head is removed and it gives boxes alone");
        model = yolo::with_boxes_alone(&model, &head)?;
    }
    if Ending::of(&model).is_some_and(|ending| ending.suppression.is_none()) {
        model = one_to_many::added(&model, &head_of(&model)?)?;
        let copies = Vec::from_iter(new_weights.iter().map(|name| one_to_many::name_of(name)));
        new_weights.extend(copies);
    }
    Ok(model)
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
