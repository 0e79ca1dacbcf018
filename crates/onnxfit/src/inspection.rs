//! Saying what a model or a data set holds.

use std::fmt;
use std::path::Path;

use onnxfit_data::{Consumer, Dataset, Description, Location, OpenOptions};
use onnxfit_onnx::{Model, ValueSpec, WeightKind};
use onnxfit_repair::{FoldedNorms, Repair, RepairKind, Search};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::shared::pretrained::looks_trained;
use onnxfit_tasks::shared::text::{TextPipeline, text_use};
use onnxfit_tasks::shared::{images, maps};
use onnxfit_tasks::{Metadata, Task, registry};
use serde::Serialize;

use crate::paths::{is_model_name, is_on_hub};
use crate::{Data, EvalOptions, Result, model_files};

const SHOWN_LABELS: usize = 12;

/// What a file or a folder holds. It prints as a few lines for people, and serialises for programs.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Inspection {
    /// An ONNX model.
    Model(Box<ModelSummary>),
    /// A data set.
    Data(Box<Description>),
}

/// A model's inputs and outputs, and what training would do with each tensor that it stores.
#[derive(Clone, Debug, Serialize)]
pub struct ModelSummary {
    opset: i64,
    nodes: usize,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    fixed_batch_size: Option<usize>,
    /// The form of its outputs, if it is a detector.
    detector: Option<String>,
    /// The task that its form is for, in words.
    #[serde(skip)]
    made_for: Option<String>,
    /// Why it can be neither trained nor scored, if it is a detector of another form.
    unsupported: Option<String>,
    /// The names of the classes that came with it.
    labels: Option<OwnLabels>,
    looks_trained: bool,
    trainable_values: usize,
    repairs: Vec<Repair>,
    weights: Vec<Stored>,
    metadata: Option<Metadata>,
}

#[derive(Clone, Debug, Serialize)]
struct OwnLabels {
    names: Vec<String>,
    source: String,
}

#[derive(Clone, Debug, Serialize)]
struct Port {
    name: String,
    r#type: String,
}

#[derive(Clone, Debug, Serialize)]
struct Stored {
    name: String,
    /// A readable name, if the exporter's is not.
    alias: Option<String>,
    dtype: &'static str,
    shape: Vec<usize>,
    trainable: bool,
    /// Why gradients do not change it.
    reason: Option<String>,
}

impl Stored {
    fn shown_name(&self) -> &str {
        self.alias.as_ref().unwrap_or(&self.name)
    }
}

/// Other kinds of weights, and folders of models, are read as models too, for the message that says what they are.
pub(crate) fn seems_model(given: &Path) -> bool {
    const WEIGHTS: [&str; 9] = ["pt", "pth", "ckpt", "safetensors", "h5", "keras", "tflite", "ort", "gguf"];
    let path = &*Location::from(given);
    let is_weights = WEIGHTS.iter().any(|weights| path.extension().is_some_and(|own| own == *weights));
    let holds_model = ["last.onnx", "onnx/model.onnx"].iter().any(|name| path.join(name).is_file());
    is_model_name(path) || is_weights || holds_model || is_on_hub(given) || model_files::timm_folder(path).is_some()
}

/// Describes a model, if the name ends in `.onnx` or starts with `hf://`, and else a data set.
pub fn inspect(model_or_data: impl Into<Data>, options: &EvalOptions) -> Result<Inspection> {
    let given = model_or_data.into().0;
    let path = given.expose_secret();
    if given.is_stored() && seems_model(path) {
        return Ok(Inspection::Model(ModelSummary::new(&model_files::load(path)?, options)?.into()));
    }
    Ok(Inspection::Data(open_without_model(&given, OpenOptions::new(), options)?.description().clone().into()))
}

/// Opens data for whichever model would suit it.
pub(crate) fn open_without_model(path: &Location, base: OpenOptions, options: &EvalOptions) -> Result<Dataset> {
    let open = base.pairing(maps::pairing_for(options.task)).columns(options.columns.iter().flatten());
    let open = open.wants_keypoints(options.task == Some(Task::Keypoints));
    let open = open.format(options.text_format()?).consumer(Consumer::Unknown, None);
    let open = options.images.iter().map(Location::expose_secret).fold(open, OpenOptions::images);
    let labels = options.read_labels()?;
    let open = open.knows_all_classes(labels.is_some());
    let open = open.classes_may_combine(labels.is_some()).label_sets(labels.unwrap_or_default(), None);
    let open = open.text_use(text_use(options.task));
    let open = options.text.iter().fold(open, OpenOptions::text);
    Ok(path.open(&options.target.iter().fold(open, OpenOptions::target))?)
}

impl ModelSummary {
    fn new(model: &Model, options: &EvalOptions) -> Result<Self> {
        let request = options.request()?;
        let (opened, family) = (Opened::for_training(model, &request)?, registry::family(model));
        let unsupported = registry::check(&opened, &request, false).err().map(|refusal| refusal.to_string());
        let labels = opened.own_labels(&request)?;
        let Opened { network, mut stored, mut repairs, mut fixed, mut aliases, .. } = opened;
        if !request.no_repair.contains(&RepairKind::Batchnorm) {
            repairs.extend(
                FoldedNorms::find(network.model(), Search::Likely, &request.no_repair, |name| {
                    !fixed.contains_key(name)
                })
                .repair(),
            );
        }
        // A whole vocabulary would bury the rest.
        stored.iter_mut().flat_map(|stored| &mut stored.text).for_each(|text| text.tokenizer.clear());
        let port = |spec: ValueSpec| Port { r#type: spec.to_string(), name: spec.name };
        let weights = Vec::from_iter(network.model().weights().into_iter().map(|weight| {
            let reason = match weight.kind {
                WeightKind::Trainable => fixed.remove(&weight.name),
                WeightKind::Statistic => Some("it is a running statistic, which batches update".to_owned()),
                WeightKind::Constant(reason) => Some(reason),
            };
            let (dtype, shape) = (weight.ty.dtype.name(), weight.ty.shape);
            Stored {
                alias: aliases.remove(&weight.name),
                name: weight.name,
                dtype,
                shape,
                trainable: reason.is_none(),
                reason,
            }
        }));
        let trainable = weights.iter().filter(|weight| weight.trainable);
        Ok(Self {
            opset: model.opset(),
            nodes: model.graph().node.len(),
            inputs: model.inputs().into_iter().map(port).collect(),
            outputs: model.outputs().into_iter().map(port).collect(),
            fixed_batch_size: network.fixed_batch(),
            made_for: family.as_ref().map(|family| format!("{}, by {}", family.task, family.description)),
            detector: family.filter(|family| family.task != Task::Semantic).map(|family| family.name),
            unsupported,
            labels: labels.map(|own| OwnLabels { names: own.names, source: own.source }),
            looks_trained: looks_trained(&network)?,
            trainable_values: trainable.map(|weight| weight.shape.iter().product::<usize>()).sum(),
            repairs,
            weights,
            metadata: stored,
        })
    }
}

impl fmt::Display for ModelSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "graph:   {} nodes, opset {}", self.nodes, self.opset)?;
        for (role, ports) in [("input: ", &self.inputs), ("output:", &self.outputs)] {
            ports.iter().try_for_each(|port| writeln!(f, "{role}  `{}` {}", port.name, port.r#type))?;
        }
        if let Some(size) = self.fixed_batch_size {
            writeln!(f, "batch:   fixed at {size}, so larger batches are gathered in parts")?;
        }
        if let Some(metadata @ Metadata { labels, image, text, columns, .. }) = &self.metadata {
            writeln!(f, "task:    {}", metadata.describe())?;
            if !labels.is_empty() {
                writeln!(f, "labels:  {}", labels.join(", "))?;
            }
            if !columns.is_empty() {
                writeln!(f, "columns: {}", columns.join(", "))?;
            }
            image.iter().try_for_each(|image| writeln!(f, "images:  {}", images::described(image)))?;
            if let Some(TextPipeline { column, max_length, .. }) = text {
                writeln!(f, "text:    `{column}`, cut at {max_length} tokens by the tokenizer that the model stores")?;
            }
        } else if let Some(task) = &self.made_for {
            writeln!(f, "task:    {task}")?;
        }
        self.unsupported.iter().try_for_each(|reason| writeln!(f, "task:    none; {reason}"))?;
        if let Some(OwnLabels { names, source }) = &self.labels {
            let more = if names.len() > SHOWN_LABELS { ", ..." } else { "" };
            let shown = names[..names.len().min(SHOWN_LABELS)].join(", ");
            writeln!(f, "labels:  {} from {source}: {shown}{more}", names.len())?;
        }
        self.repairs.iter().try_for_each(|repair| writeln!(f, "repair:  {repair}"))?;
        let state = if self.looks_trained { "trained" } else { "freshly initialised" };
        write!(f, "weights: {} values would train, and look {state}", self.trainable_values)?;
        let rows =
            Vec::from_iter(self.weights.iter().map(|weight| (weight, format!("{}{:?}", weight.dtype, weight.shape))));
        let name_width = rows.iter().map(|(weight, _)| weight.shown_name().chars().count()).max().unwrap_or(0).min(60);
        let type_width = rows.iter().map(|(_, ty)| ty.len()).max().unwrap_or(0).min(60);
        for (weight, ty) in rows {
            let fate = weight.reason.as_ref().map_or("trains".to_owned(), |reason| format!("does not train: {reason}"));
            write!(f, "\n  {:name_width$}  {ty:type_width$}  {fate}", weight.shown_name())?;
            if weight.alias.is_some() {
                write!(f, " (stored as `{}`)", weight.name)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Model(model) => model.fmt(f),
            Self::Data(data) => data.fmt(f),
        }
    }
}
