//! What a task must offer.

use std::fmt;
use std::sync::Arc;

use onnxfit_data::{Augment, Batch, Encoding, ImagePipeline, NamedTensors, Part, Target};
use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_runtime::Outputs;
use onnxfit_train::Goal;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::augmentation::{Transform, Transforms};
use crate::defaults::{Choices, Facts, PHOTO_SIDE};
use crate::metrics::AnyMetric;
use crate::shared::opened::Opened;
use crate::shared::preprocessing::Preprocessing;
use crate::{Answer, Inference, Job, Metadata, Network, Request, Result, registry};

/// What a model learns to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Give classes, by mean cross-entropy.
    Classify,
    /// Give numbers, by mean squared error.
    Regress,
    /// Give a box, a class and a score for each object in an image.
    Detect,
    /// The same, with a mask for each object.
    Segment,
    /// Give a class for each pixel, learnt from masks in image files.
    Semantic,
    /// Give an image for an image, as a denoiser or an upscaler does.
    ImageToImage,
    /// Give a box, a class, a score and a list of points for each object.
    Keypoints,
    /// Give a tag for each word, and so the entities in a text.
    Tag,
    /// Give a vector for each text, which lies near those of texts that belong with it.
    Embed,
    /// Give the next token, and so continue or answer a text.
    Generate,
    /// One that was [registered](registry::register) under this name.
    #[doc(hidden)]
    Registered(&'static str),
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classify => "classify",
            Self::Regress => "regress",
            Self::Detect => "detect",
            Self::Segment => "segment",
            Self::Semantic => "semantic",
            Self::ImageToImage => "image-to-image",
            Self::Keypoints => "keypoints",
            Self::Tag => "tag",
            Self::Embed => "embed",
            Self::Generate => "generate",
            Self::Registered(name) => name,
        })
    }
}

impl Serialize for Task {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Task {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        registry::named(&name).map(TaskKind::task).ok_or_else(|| {
            let names = registry::names().join("`, `");
            serde::de::Error::custom(format_args!("unknown task `{name}`, expected one of `{names}`"))
        })
    }
}

/// How well a task suits a model and a data set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It cannot be done, for this reason.
    No(String),
    /// The evidence is against it, for this reason. It is done only if `--task` or the model's metadata names it.
    OnRequest(String),
    /// It is done unless another task is certain.
    Possible,
    /// The model or the data calls for it.
    Certain,
}

/// A task, before it has met a model.
pub trait TaskKind: Send + Sync {
    /// Its name in options and in metadata.
    fn task(&self) -> Task;

    /// Whether it suits the job, and why not.
    fn fits(&self, job: &Job) -> Result<Fit>;

    /// Makes the network fit the data. This is called only if [`fits`](Self::fits) did not say no.
    fn adapt(&self, job: &Job) -> Result<Adapted>;

    /// The loss in words, given what [`Metadata::criterion`] holds. An error means that the record is damaged.
    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String>;

    /// Whether it reads the one output that `--output` names, rather than finding its outputs by their form.
    fn scores_one_output(&self) -> bool {
        true
    }

    /// Whether the job is so plainly its own that no task of one answer for each sample is to be tried unasked.
    fn claims(&self, _job: &Job) -> Result<bool> {
        Ok(false)
    }

    /// The model's family, if its graph shows that it was made for this task.
    fn recognise(&self, _model: &Model) -> Option<Family> {
        None
    }

    /// Takes out what [`TaskModel::export`] added to a model. Any other model stays as it is.
    fn undo_export(&self, model: Model) -> Result<Model> {
        Ok(model)
    }

    /// Refuses a model that was made for this task in a form that it cannot take, so that no other task misreads it.
    /// With `as_backbone`, the model is about to get a new head on its feature maps.
    fn check(&self, _opened: &Opened, _request: &Request, _as_backbone: bool) -> Result<()> {
        Ok(())
    }
}

/// A family of models whose outputs have a known form, such as YOLO's.
#[derive(Clone)]
pub struct Family {
    /// The task that such models are for.
    pub task: Task,
    /// Its name in `inspect`'s JSON.
    pub name: String,
    /// Its loss, in words.
    pub description: String,
    /// Whether it runs on one image at a time, perhaps with no batch axis.
    pub takes_one_image: bool,
    /// Whether its images have values from 0 to 1, by convention, and from which edition on.
    pub unit_range_since: Option<crate::Edition>,
    /// The weights of its output layers, which no BatchNorm may follow.
    pub head_weights: Vec<String>,
    /// The model without its head, if onnxfit made that head.
    pub backbone: Option<Model>,
}

/// A network that fits a data set, with all that is needed to train, score and run it.
#[derive(Clone)]
pub struct Adapted {
    /// The network, with any new head.
    pub network: Network,
    /// The task, the criterion and the labels.
    pub metadata: Metadata,
    /// The names of a new head's tensors.
    pub new_weights: Vec<String>,
    /// How samples become the model's inputs.
    pub preprocessing: Preprocessing,
    /// The form in which the loader gives targets.
    pub target: Target,
    /// All the fields that the loader reads from a sample.
    pub encoding: Encoding,
    /// The loss, the metrics and the answers.
    pub model: Arc<dyn TaskModel>,
}

/// What a loss takes besides the model's inputs.
#[derive(Default)]
pub struct Targets {
    /// Each name starts with `onnxfit::`.
    pub tensors: NamedTensors,
    /// The number by which the loss's sum is divided.
    pub count: usize,
}

/// Gives the terms of a loss from logits and [targets](crate::shared::scores::TARGETS), as a row for each sample.
pub type HeadLoss = Box<dyn Fn(&Builder, Value, Value) -> onnxfit_graph::Result<Value> + Send + Sync>;

/// A loss that compares the samples of a batch with each other, and so is no sum over its parts.
pub trait JointLoss {
    /// A row of floats for each sample, with all that the loss reads of it.
    fn rows(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<Value>;

    /// The sum of the loss, given the rows of the whole batch in any order.
    fn sum(&self, b: &Builder, rows: Value) -> Result<Value>;
}

/// Runs the graph of [`TaskModel::outputs`] on these inputs.
pub type Forward<'a> = dyn FnMut(&NamedTensors) -> Result<Outputs> + 'a;

/// A task whose samples are sequences of any length, which the model reads a window or a token at a time.
pub trait Windowed {
    /// The windows of a batch's samples, as a batch for each forward pass. There is at least one.
    fn passes(&self, network: &Network, batch: &Batch) -> Result<Vec<Batch>>;

    /// What the metric and the answers read of a whole batch. [`LOSSES`](crate::LOSSES) holds only terms that count.
    fn infer(&self, network: &Network, batch: &Batch, forward: &mut Forward) -> Result<Outputs>;
}

/// A task, fitted to one network and one data set.
pub trait TaskModel: Send + Sync {
    /// Checks a batch's targets, and gives them in the form that the loss takes. `inputs` are the model's own.
    fn targets(&self, network: &Network, part: &Batch, inputs: &NamedTensors) -> Result<Targets>;

    /// Traces the network for training, and gives the sum of the loss.
    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value>;

    /// Traces the network for inference, with the outputs that its metric and its answers read. If the scope has
    /// targets, the terms of the loss are the output [`LOSSES`](crate::LOSSES).
    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()>;

    /// The inputs of a second forward pass, if its size follows from the `first` one's outputs. For it,
    /// [`outputs`](Self::outputs) is traced with those inputs alone, and what it declares joins the first outputs.
    fn second_pass(&self, _first: &Outputs) -> Option<NamedTensors> {
        None
    }

    /// What scores a part of a data set. `name` is what messages call that part.
    fn metric(&self, part: &Part, name: &str) -> Result<AnyMetric>;

    /// The metrics by which a best model can be picked, the default first.
    fn goals(&self) -> Vec<(String, Goal)>;

    /// The answer for each sample. Where that is a list, it leaves out what scores below `min_score`.
    fn answers(&self, inference: &Inference, min_score: f64) -> Result<Vec<Answer>>;

    /// Adds to a trained model what it was trained without, and brings what it says about itself up to date.
    fn export(&self, _network: &Network, trained: Model, _metadata: &Metadata) -> Result<Model> {
        Ok(trained)
    }

    /// The settings in which it differs from the general defaults. What is `given` wins over them.
    fn defaults(&self, _network: &Network, _facts: &Facts, _given: &Choices) -> Result<Choices> {
        Ok(Choices::default())
    }

    /// Its batch size, unless that follows from the data.
    fn batch_size(&self) -> Option<usize> {
        None
    }

    /// The weights that a tuned run leaves as they are.
    fn frozen_by_default(&self, _job: &Job, _network: &Network) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The random changes that suit its images, unless the data speaks against some.
    fn transforms(&self, _job: &Job, pipeline: &ImagePipeline) -> Transforms {
        use Transform::{Crop, Mirror, Shift, UpsideDown};
        Transforms::from_iter(match pipeline.height.min(pipeline.width) {
            // A number may well be a size, a count or a place.
            _ if self.has_real_targets() => vec![Mirror, UpsideDown],
            ..16 => Vec::new(),
            16..PHOTO_SIDE => vec![Shift],
            _ => vec![Crop, Mirror, UpsideDown],
        })
    }

    /// What `--augment standard` means to a run of the first two editions.
    fn augmentation(&self, pipeline: &ImagePipeline) -> Augment {
        Augment::standard(pipeline)
    }

    /// How training images become inputs, given the pipeline with the run's augmentation.
    fn training_images(&self, augmented: ImagePipeline) -> Result<ImagePipeline> {
        Ok(augmented)
    }

    /// On how many batches folded BatchNorm layers are measured, to put them back. With none, they start afresh.
    fn calibration_batches(&self, _is_trained: bool) -> usize {
        16
    }

    /// Whether its targets are real numbers, which may be standardised.
    fn has_real_targets(&self) -> bool {
        false
    }

    /// Its loss as a function of the output alone, if a linear probe can be fitted by that.
    fn head_loss(&self) -> Option<HeadLoss> {
        None
    }

    /// The most samples in one forward pass, if there is a bound.
    fn samples_per_pass(&self, network: &Network) -> Option<usize> {
        network.fixed_batch()
    }

    /// The model's inputs for one forward pass of inference.
    fn inputs(&self, network: &Network, part: &Batch) -> Result<NamedTensors> {
        network.feed(part)
    }

    /// If inference takes a sample in pieces, the model's inputs for each. They stand in for [`inputs`](Self::inputs).
    fn tiles(&self, _network: &Network, _part: &Batch) -> Result<Vec<NamedTensors>> {
        Ok(Vec::new())
    }

    /// Its loss, if that compares samples.
    fn joint_loss(&self) -> Option<&dyn JointLoss> {
        None
    }

    /// How it reads its samples, if that is not one batch in one pass. [`targets`](Self::targets) then gets passes.
    fn windowed(&self) -> Option<&dyn Windowed> {
        None
    }

    /// Whether it trains adapters by default where the whole model would not fit.
    fn may_default_to_adapters(&self) -> bool {
        false
    }

    /// Whether its metric can write what it scored to the file of `--results`.
    fn writes_results(&self) -> bool {
        false
    }
}
