//! Outputs that have values for each pixel, or for each cell of a grid over the image.

use onnxfit_data::dense::Pairing;
use onnxfit_data::{Batch, IMAGE, ImagePipeline, Input, Layout};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_tensor::{DType, Tensor};

use super::head::Layer;
use super::hidden::Hidden;
use super::images::{as_stored, declared_size, from_model};
use super::network::{Activation, RELABELLING};
use super::opened::Opened;
use crate::{Edition, Fit, ImageSize, Job, Network, Purpose, Request, Result, Task};

/// A side that every usual stride divides.
pub(crate) const PROBED_SIDE: usize = 256;

/// The shape of one sample's map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Map {
    pub layout: Layout,
    pub channels: usize,
    pub size: [usize; 2],
}

impl Map {
    /// Reads a shape as a map over an input of this size, if two of its axes have the input's proportions.
    pub fn new(shape: &[usize], input: [usize; 2], usual: Layout) -> Option<Self> {
        let readings = match *shape {
            // Tokens and steps have two axes too.
            [rows, columns] if rows * input[1] == columns * input[0] => {
                vec![Self { layout: usual, channels: 1, size: [rows, columns] }]
            }
            [a, b, c] => vec![
                Self { layout: Layout::Nchw, channels: a, size: [b, c] },
                Self { layout: Layout::Nhwc, channels: c, size: [a, b] },
            ],
            _ => return None,
        };
        let skew = |map: &Self| ((map.size[0] * input[1]) as f64 / (map.size[1] * input[0]) as f64).ln().abs();
        let doubt = |map: &Self| skew(map) + if map.layout == usual { 0.0 } else { 0.01 };
        let best = readings.into_iter().min_by(|a, b| doubt(a).total_cmp(&doubt(b)))?;
        (best.size[0].min(best.size[1]) > 1 && skew(&best) < 0.35).then_some(best)
    }

    /// The network's output for images of this size.
    pub fn of(network: &Network, pipeline: &ImagePipeline, size: [usize; 2]) -> Result<Option<Self>> {
        Ok(Self::new(&shape_at(network, pipeline, size)?, size, pipeline.layout))
    }
}

/// One sample's output shape, for images of this size.
pub(crate) fn shape_at(network: &Network, pipeline: &ImagePipeline, size: [usize; 2]) -> Result<Vec<usize>> {
    let sized = sized(pipeline, size);
    sized.check()?;
    network.output_shape(&Batch::new([(IMAGE, Tensor::zeros(DType::F32, [&[1], &sized.shape()[..]].concat()))])?)
}

pub(crate) fn sized(pipeline: &ImagePipeline, size: [usize; 2]) -> ImagePipeline {
    let mut sized = pipeline.clone();
    [sized.height, sized.width] = size;
    sized
}

/// A model as it came, seen on images of a size that it takes.
pub(crate) struct Seen {
    /// What the model stores or what came with it, before any option.
    pub pipeline: ImagePipeline,
    /// Where its mean and its deviation are from.
    pub source: String,
    pub size: [usize; 2],
    /// Unless the output is no map, or holds a backbone's features.
    pub map: Option<Map>,
}

impl Seen {
    pub fn new(job: &Job) -> Result<Self> {
        let (network, request) = (&job.opened.network, job.request);
        let first = if let Input::Images { size, .. } = job.description().input { size } else { None };
        let (mut pipeline, source) = match job.opened.stored.as_ref().and_then(|stored| stored.image.as_ref()) {
            Some(stored) => as_stored(stored)?,
            // The task chooses the size, so the source need not say where this one is from.
            None => from_model(
                network,
                &Request { image_size: Some(ImageSize::side(1)), ..request.clone() },
                first,
                job.is_trained,
            )?,
        };
        pipeline.channels = request.channels.unwrap_or(pipeline.channels);
        pipeline.layout = request.layout.unwrap_or(pipeline.layout);
        let mut plain = ImagePipeline::new(1, 1, pipeline.channels);
        plain.layout = pipeline.layout;
        let at = |size| shape_at(network, &plain, size).map(|shape| (size, shape));
        let (size, shape) = match declared_size(network.model()) {
            Some(declared) => at(declared.into())?,
            None => at([PROBED_SIDE; 2]).or_else(|_| at([pipeline.height, pipeline.width]))?,
        };
        let is_features = |map: &Map| {
            let is_deep = 16 * map.size[0] <= size[0] + 16 && map.channels >= 64 && map.channels.is_multiple_of(8);
            let is_hidden = Hidden::of(network, &shape).is_some_and(|hidden| hidden.is_certain) && map.channels > 3;
            job.opened.stored_for_output().is_none() && (is_deep || is_hidden)
        };
        let map = Map::new(&shape, size, pipeline.layout).filter(|map| !is_features(map));
        Ok(Self { pipeline, source, size, map })
    }
}

/// Why the job is not one of answering for each pixel, whatever the answers are.
pub(crate) fn misfit(job: &Job) -> Option<String> {
    let family = job.opened.family.as_ref().map(|family| family.task).filter(|&task| task != Task::Semantic);
    if !job.has_images() {
        Some(format!("{} has no image files", job.path))
    } else if job.opened.network.computes_loss() {
        Some("a loss of the model's own does not go with pairs of images".into())
    } else {
        family.map(|task| format!("{} is made for the task {task}", job.model_name()))
    }
}

/// The tasks that a model may be for, if it gives a map for each image and nothing but its graph says what that means.
pub(crate) fn likely_tasks(job: &Job) -> &'static [Task] {
    let Job { opened, request, .. } = job;
    let may_be_map = opened.network.output_spec().shape.is_none_or(|dims| dims.len() > 2);
    let is_open = job.purpose == Purpose::Predict && opened.stored_for_output().is_none() && request.task.is_none();
    let seen = (is_open && may_be_map && misfit(job).is_none()).then(|| Seen::new(job).ok());
    let Some(Seen { map: Some(map), pipeline, size, .. }) = seen.flatten() else { return &[] };
    let has_classes = opened.network.activation() == Some(Activation::Softmax)
        || job.own_labels.is_some()
        || request.labels.is_some()
        || ![3, pipeline.channels.count()].contains(&map.channels);
    match map.size[0].cmp(&size[0]) {
        std::cmp::Ordering::Greater => &[Task::ImageToImage],
        std::cmp::Ordering::Equal if !has_classes => &[Task::Semantic, Task::ImageToImage],
        _ => &[Task::Semantic],
    }
}

/// How well a task that answers for each pixel suits images that have no targets.
pub(crate) fn fit_for_answers(job: &Job, task: Task) -> Fit {
    if likely_tasks(job).contains(&task) {
        return Fit::Certain;
    }
    Fit::OnRequest("the model's output does not look like its answers".into())
}

/// How image files are read for a task, or for whichever suits them.
pub fn pairing_for(task: Option<Task>) -> Pairing {
    match task {
        Some(Task::Semantic) => Pairing::Masks,
        Some(Task::ImageToImage) => Pairing::Images,
        Some(Task::Classify) => Pairing::Classes,
        Some(_) => Pairing::Never,
        None => Pairing::IfEvident,
    }
}

/// The same for a model. One that is trained may take up another task than its last.
pub(crate) fn pairing(opened: &Opened, request: &Request, is_for_training: bool) -> Pairing {
    let (network, stored) = (&opened.network, opened.stored_task());
    let passes = |node: &NodeProto| node.is_any(&RELABELLING) || node.is_any(&["Resize", "Upsample", "Transpose"]);
    let has_pixels = network.output_spec().shape.is_some_and(|dims| dims.len() == 4 && dims[2].fixed() != Some(1));
    let ends_in_map = has_pixels
        && opened.family.is_none()
        && (network.activation().is_some()
            || Layer::before(network.model(), network.logits(), passes).is_some()
            || network.model().producer(network.output()).is_some_and(|node| node.is("Resize")));
    match request.task.or(stored.filter(|_| !is_for_training)) {
        _ if request.edition < Edition::Third => Pairing::Never,
        None if ends_in_map || matches!(stored, Some(Task::Semantic | Task::ImageToImage)) => Pairing::Preferred,
        task => pairing_for(task),
    }
}
