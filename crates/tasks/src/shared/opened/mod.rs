//! Opening a model and its data, for any command.

mod columns;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use onnxfit_data::{Batch, Dataset, Encoding, Input, Target};
use onnxfit_onnx::Model;
use onnxfit_repair::{Adapted, Quantized, Repair, RepairKind, Repaired, Undo};
use onnxfit_tensor::Tensor;

use super::decoder::{self, CacheEntry};
pub use super::labels::OwnLabels;
use super::network::Scored;
use super::pretrained::looks_trained;
use super::{facts, table};
use crate::{Edition, Family, Metadata, Network, Request, Result, Task, registry};

/// A model as the commands use it.
#[derive(Clone)]
pub struct Opened {
    /// The repaired model, with its scored output.
    pub network: Network,
    /// What onnxfit recorded when it saved the model.
    pub stored: Option<Metadata>,
    /// Its family, if some task knows it.
    pub family: Option<Family>,
    /// What was repaired.
    pub repairs: Vec<Repair>,
    /// The tensors that look like tables or masks, each with the reason.
    pub fixed: BTreeMap<String, String>,
    /// Readable names for anonymous weights.
    pub aliases: BTreeMap<String, String>,
    /// Takes out again what serves only training.
    pub undo: Undo,
    /// Whether it scores the next token.
    pub(crate) is_decoder: bool,
    /// The model as it came.
    pub(crate) original: Model,
    is_for_training: bool,
    looks_trained: OnceLock<bool>,
}

impl Opened {
    /// With all the repairs that training needs.
    pub fn for_training(model: &Model, request: &Request) -> Result<Self> {
        Self::new(model, true, &[], request)
    }

    /// With only the repairs that running it on batches needs.
    pub fn for_inference(model: &Model, request: &Request) -> Result<Self> {
        Self::new(model, false, &[], request)
    }

    /// `sample` is a batch of the data, or empty.
    fn new(original: &Model, is_for_training: bool, sample: &[(String, Tensor)], request: &Request) -> Result<Self> {
        let (stored, session) = (Metadata::read(original)?, &request.session);
        let mut skipped = request.repairs_left_out();
        // A family's outputs are read by their form, which must stay.
        if let Some(family) = registry::family(original) {
            skipped.extend([RepairKind::Axes, RepairKind::Softmax]);
            skipped.extend(family.takes_one_image.then_some(RepairKind::Batch));
        }
        // A loss mixes samples, whichever axis they lie along.
        if request.loss_output.is_some() || stored.as_ref().is_some_and(Metadata::has_own_loss) {
            skipped.push(RepairKind::Axes);
        }
        let repair = if is_for_training { Repaired::new } else { Repaired::for_inference };
        let as_trained = table::nodes::removed(registry::undo_export(original)?, stored.as_ref())?;
        let (twin, quantized) = Quantized::take_out(&as_trained)?.unzip();
        let as_trained = decoder::with_default_branch(twin.unwrap_or(as_trained))?;
        // Its own weights never change, and its nodes must stay where they can be put back.
        if quantized.is_some() {
            use RepairKind::{Biases, Constants, Fused, Keras, Merged, Tables, Tied};
            skipped.extend([Biases, Constants, Fused, Keras, Merged, Tables, Tied]);
        }
        // These run the model on made-up inputs, whose lengths would not fit each other.
        if !CacheEntry::all(&as_trained).is_empty() {
            skipped.extend([RepairKind::Axes, RepairKind::Batch, RepairKind::Softmax]);
        }
        let adapted = Adapted::new(&as_trained, sample, &skipped, session)?;
        let Repaired { model, repairs, fixed, aliases, mut undo, .. } =
            adapted.then(|model, skipped| repair(model, skipped, session))?;
        undo.quantized = quantized;
        let is_current = |stored: &&Metadata| model.outputs().iter().any(|output| output.name == stored.output);
        let scored = match (&request.loss_output, &request.output, stored.as_ref().filter(is_current)) {
            (Some(loss), ..) => Scored::Loss(loss.clone()),
            (_, Some(output), _) => Scored::Output(output.clone()),
            (.., Some(stored)) if stored.has_own_loss() => Scored::Loss(stored.output.clone()),
            (.., Some(stored)) => Scored::Output(stored.output.clone()),
            _ => Scored::FirstOutput,
        };
        let (family, original) = (registry::family(&model), original.clone());
        let network =
            Network::new(model, &scored, session.clone())?.of_first_edition(request.edition == Edition::First);
        let is_decoder = request.edition >= Edition::Third && decoder::is_decoder(&network, session);
        Ok(Self {
            network,
            stored,
            family,
            repairs,
            fixed,
            aliases,
            undo,
            is_decoder,
            original,
            is_for_training,
            looks_trained: OnceLock::new(),
        })
    }

    /// Takes from the data what a graph leaves open: the values of its scalar inputs, and whether it takes a batch.
    pub fn learn_from(&mut self, data: &Dataset, request: &Request) -> Result<()> {
        let description = data.description();
        let part = description.splits.keys().find_map(|&split| data.part(split));
        let has_numbers = matches!(description.input, Input::Arrays { .. } | Input::Features { .. })
            && description.categories.is_empty()
            && description.dates.is_empty();
        // A bad sample is reported when the data is read in earnest.
        let first =
            part.filter(|_| has_numbers).and_then(|part| request.probe(part, &Encoding::new(Target::None), 1).ok());
        let sample = first.map_or(Vec::new(), Batch::into_tensors);
        if Adapted::learns_from(&self.original, &sample) {
            *self = Self::new(&self.original, self.is_for_training, &sample, request)?;
        }
        for name in self.network.state_inputs().iter().filter(|&name| sample.iter().all(|(own, _)| own != name)) {
            tracing::info!("state: the data has no `{name}`, so it is zeros at the start of each sample");
        }
        Ok(())
    }

    /// Whether its weights look trained. That reads some of each, and so is found out once.
    pub fn looks_trained(&self) -> Result<bool> {
        let found = self.looks_trained.get().map_or_else(|| looks_trained(&self.network), |&known| Ok(known))?;
        Ok(*self.looks_trained.get_or_init(|| found))
    }

    /// The names of the classes that came with the model, unless onnxfit saved it.
    pub fn own_labels(&self, request: &Request) -> Result<Option<OwnLabels>> {
        let found = if self.stored.is_none() { facts::labels(&self.original, request.edition)? } else { None };
        Ok(found.map(|(names, source)| OwnLabels { names, source }))
    }

    /// The stored metadata, if it is about the output that is scored now.
    pub fn stored_for_output(&self) -> Option<&Metadata> {
        self.stored.as_ref().filter(|stored| stored.output == self.network.output())
    }

    /// The task that the model was trained for, unless that was on another output.
    pub fn stored_task(&self) -> Option<Task> {
        let finds_own_outputs = |task: &Task| registry::kind_of(*task).is_ok_and(|kind| !kind.scores_one_output());
        let task = |stored: &Metadata| stored.task;
        self.stored_for_output().map(task).or(self.stored.as_ref().map(task).filter(finds_own_outputs))
    }

    /// Whether nothing but the graph says what its outputs mean.
    pub(crate) fn is_left_to_graph(&self, request: &Request) -> bool {
        // Any output can be read as numbers, so asking for that overrules the graph.
        let is_told = request.output.is_some() || request.loss_output.is_some() || request.task == Some(Task::Regress);
        !is_told && self.stored.is_none() && request.edition > Edition::First
    }
}
