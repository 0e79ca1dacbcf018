//! A network as the training loop sees it.

mod footprint;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use onnxfit_data::{Batch, NamedTensors, Rng};
use onnxfit_graph::{Builder, Optimizer, Value};
use onnxfit_onnx::{Mode, Model, TraceOptions, WeightKind};
use onnxfit_repair::Undo;
use onnxfit_runtime::{Isa, Outputs, Parameters, Precision, Session, SessionOptions};
use onnxfit_tensor::{Tensor, borrowed};
use onnxfit_train::{Learner, Snapshot, Statistics, Step, Tensors};

use crate::detect::Truth;
use crate::network::refusal;
use crate::supervision::{Judge, Supervision};
use crate::{Criterion, Error, Metadata, Network, Result, Stats, Trainer};

/// The inputs that follow the model's own and the targets in each step.
const STEP_INPUTS: [&str; 3] = ["onnxfit/loss-scale", "onnxfit/random-key", "onnxfit/first-sample"];
const LOSS_SUM: &str = "loss sum";

/// What a [`ModelLearner`] changes, and how.
#[derive(Clone, Debug)]
pub struct Lesson {
    /// The weights that gradients may change.
    pub trainable: Vec<String>,
    /// The BatchNormalization nodes that keep their stored statistics, each named by its mean.
    pub frozen_norms: Vec<String>,
    /// The update rule. The loop sets its rate.
    pub optimizer: Optimizer,
    /// The weights of a new head, and what their learning rate is multiplied by.
    pub head_rate: (Vec<String>, f64),
    /// The most that the gradients' joint norm may be.
    pub clip_norm: Option<f64>,
    /// The share of each target's probability that is spread over all classes.
    pub label_smoothing: f64,
    /// The seed of dropout.
    pub seed: u64,
    /// Takes the repairs that serve only training out of each saved model.
    pub undo: Undo,
}

/// What a learner and its snapshots have in common.
struct Shared {
    network: Network,
    metadata: Metadata,
    supervision: Supervision,
    /// The trained weights and the running statistics.
    changing: Vec<String>,
    changing_bytes: usize,
    /// What an evaluation takes besides its arena.
    scoring_bytes: AtomicUsize,
    undo: Undo,
    options: SessionOptions,
    /// Made for the first evaluation, and kept so that its plans are compiled once.
    judge: Mutex<Option<Judge>>,
    /// The objects of a detector's validation sets, by their names.
    truths: Mutex<HashMap<String, Arc<Truth>>>,
}

/// An ONNX model with its loss and its optimizer.
pub struct ModelLearner {
    shared: Arc<Shared>,
    pub(crate) trainer: Trainer,
    seed: u64,
    /// Zeros in the shapes of some step's inputs, for compiling it.
    pub(crate) example: NamedTensors,
    /// The number of loss terms whose gradients have been gathered.
    pub(crate) gathered: usize,
}

impl ModelLearner {
    /// A learner for batches like `sample`, which shows at once whether the model and the data fit each other.
    #[doc(hidden)]
    pub fn new(
        network: Network,
        metadata: Metadata,
        lesson: Lesson,
        sample: &Batch,
        options: SessionOptions,
    ) -> Result<Self> {
        let mut session = Session::new(options.clone())?;
        *session.parameters_mut() = network.parameters()?;
        let (supervision, seed) = (Supervision::new(&network, &metadata, lesson.label_smoothing)?, lesson.seed);
        let first = sample.slice(0..network.fixed_batch().unwrap_or(usize::MAX));
        let (example, _) = step_inputs(&network, &supervision, &first, 0, |_| 1.0)?;
        // Untouched zeros take no memory.
        let zeros = |(name, tensor): (String, Tensor)| (name, Tensor::zeros(tensor.dtype(), tensor.shape()));
        let example: NamedTensors = example.into_iter().map(zeros).collect();
        let (traced, taught, frozen) = (network.clone(), supervision.clone(), lesson.frozen_norms.clone());
        let loss = move |b: &Builder, inputs: &[(&str, Value)]| Ok(loss(&traced, &taught, &frozen, b, inputs)?);
        let Lesson { trainable, optimizer, clip_norm, .. } = &lesson;
        let mut trainer = Trainer::new(session, trainable, *optimizer, *clip_norm, &borrowed(&example), loss)?;
        trainer.hasten(lesson.head_rate.0.clone(), lesson.head_rate.1);
        if trainer.trained().next().is_none() {
            let reason = format!("no weight that may train has an effect on its output `{}`", network.output());
            return Err(refusal(network.model(), &reason));
        }
        let statistics = network.weights().iter().filter(|weight| weight.kind == WeightKind::Statistic);
        let changing: Vec<_> =
            trainer.trained().chain(statistics.map(|weight| &*weight.name)).map(str::to_owned).collect();
        // Scores are those that the saved model gets in any runtime.
        let (options, (judge, truths, scoring_bytes)) = (options.precision(Precision::F32), Default::default());
        let changing_bytes = footprint::bytes_of(trainer.parameters(), &changing);
        let shared = Arc::new(Shared {
            network,
            metadata,
            supervision,
            changing,
            changing_bytes,
            scoring_bytes,
            undo: lesson.undo,
            options,
            judge,
            truths,
        });
        Ok(Self { shared, trainer, seed, example, gathered: 0 })
    }

    /// Checks that the model can score batches like this one, without running it.
    #[doc(hidden)]
    pub fn check(&self, batch: &Batch) -> Result<()> {
        self.shared.network.parts(batch).try_for_each(|part| self.inputs(&part, 0, |_| 1.0).map(drop))
    }

    /// Gives a detector the objects of the validation set of this name.
    #[doc(hidden)]
    pub fn set_truth(&self, dataset: &str, truth: Truth) {
        lock(&self.shared.truths).insert(dataset.to_owned(), truth.into());
    }

    /// The time and the speed of the training steps so far, as a table by kind of kernel and one by node.
    pub fn profile(&self) -> String {
        self.trainer.profile().to_string()
    }

    /// The number of values that gradients change.
    #[doc(hidden)]
    pub fn trained_values(&self) -> usize {
        self.trainer.trained().filter_map(|name| self.trainer.parameters().ty(name)).map(|ty| ty.count()).sum()
    }

    /// Whether some BatchNorm layer normalises by the statistics of the samples in each pass.
    #[doc(hidden)]
    pub fn has_batch_statistics(&mut self) -> bool {
        let model = self.shared.network.model();
        // A layer that tracks no statistics has no running averages to tell it by.
        let is_computed = |mean: &String| model.producer(mean).is_some_and(|node| node.is("ReduceMean"));
        let mut norms = model.graph().node.iter().filter(|node| node.is("BatchNormalization"));
        norms.any(|node| node.input.get(3).is_some_and(is_computed))
            || self.trainer.running().is_ok_and(|averages| !averages.is_empty())
    }

    pub(crate) fn inputs(
        &self,
        part: &Batch,
        step: u64,
        scale: impl Fn(usize) -> f64,
    ) -> Result<(NamedTensors, usize)> {
        let key = Rng::keyed(&[self.seed, step]).bits();
        step_inputs(&self.shared.network, &self.shared.supervision, part, key, scale)
    }

    pub(crate) fn begin_update(&mut self, step: &Step) {
        self.trainer.set_lr(step.lr);
        self.trainer.set_steps(step.number);
    }

    fn load(&mut self, tensors: Tensors) -> Result<()> {
        self.trainer.load(tensors)?;
        // The loop may now visit the weights, and must find them in the layout that steps keep them in.
        Ok(self.trainer.prepare(&borrowed(&self.example))?)
    }
}

/// The inputs of a step, and the number of terms in its loss, from which `scale` gives the factor of their sum.
fn step_inputs(
    network: &Network,
    supervision: &Supervision,
    part: &Batch,
    key: u64,
    scale: impl Fn(usize) -> f64,
) -> Result<(NamedTensors, usize)> {
    let mut inputs = network.feed(part)?;
    let (targets, count) = supervision.targets(network, part, &inputs)?;
    let scale = Tensor::scalar((scale(count) * network.scaling.loss_gain()) as f32);
    let tensors = [scale, Tensor::scalar(key as i64), Tensor::scalar(part.offset() as i64)];
    inputs.extend(targets.into_iter().chain(STEP_INPUTS.map(str::to_owned).into_iter().zip(tensors)));
    Ok((inputs, count))
}

fn loss(
    network: &Network,
    supervision: &Supervision,
    frozen_norms: &[String],
    b: &Builder,
    inputs: &[(&str, Value)],
) -> Result<Value> {
    let (inputs, extra) = inputs.split_at(inputs.len() - STEP_INPUTS.len());
    let (inputs, targets) = inputs.split_at(network.input_count());
    let [scale, key, first_sample] = std::array::from_fn(|index| extra[index].1);
    let options = TraceOptions::new().mode(Mode::Training).frozen_norms(frozen_norms).random(key, first_sample);
    let sum = supervision.loss(network, b, inputs, targets, options)?;
    b.output(LOSS_SUM, sum)?;
    Ok(b.mul(sum, scale)?)
}

fn mean_factor(count: usize) -> f64 {
    (count.max(1) as f64).recip()
}

fn step_stats(criterion: Criterion, count: usize, outputs: &Outputs) -> Stats {
    Stats::new(criterion, count, outputs[LOSS_SUM].to_vec::<f64>()[0])
}

impl Learner for ModelLearner {
    type Stats = Stats;
    type Snapshot = ModelSnapshot;

    const EXTENSION: &'static str = "onnx";

    fn empty_stats(&self) -> Stats {
        Stats::new(self.shared.metadata.criterion, 0, 0.0)
    }

    fn accumulate(&mut self, part: &Batch, step: &Step) -> onnxfit_train::Result<Stats> {
        let mut total = self.empty_stats();
        for piece in self.shared.network.parts(part) {
            // How many targets the whole batch counts is known only at its end, so `apply` takes the mean.
            let (inputs, count) = self.inputs(&piece, step.number, |_| 1.0)?;
            let outputs = self.trainer.accumulate(&borrowed(&inputs)).map_err(Error::from)?;
            total.merge(step_stats(self.shared.metadata.criterion, count, outputs));
            self.gathered += count;
        }
        Ok(total)
    }

    fn apply(&mut self, step: &Step) -> onnxfit_train::Result<()> {
        self.begin_update(step);
        Ok(self.trainer.apply(mean_factor(std::mem::take(&mut self.gathered))).map_err(Error::from)?)
    }

    fn step(&mut self, batch: &Batch, step: &Step) -> onnxfit_train::Result<Stats> {
        if self.must_accumulate(batch.len()) {
            let stats = self.accumulate(batch, step)?;
            return if stats.loss().is_finite() { self.apply(step).map(|()| stats) } else { Ok(stats) };
        }
        let (inputs, count) = self.inputs(batch, step.number, mean_factor)?;
        self.begin_update(step);
        let outputs = self.trainer.step(&borrowed(&inputs)).map_err(Error::from)?;
        Ok(step_stats(self.shared.metadata.criterion, count, outputs))
    }

    fn visit_parameters(&mut self, visit: &mut dyn FnMut(&mut [f32])) {
        let trained = self.trainer.trained().count();
        for name in &self.shared.changing[..trained] {
            visit(self.trainer.parameters_mut().flat_mut(name).expect("trained weights are stored as float32"));
        }
    }

    fn snapshot(&mut self) -> onnxfit_train::Result<ModelSnapshot> {
        let weights = self.shared.copy(self.trainer.parameters())?;
        Ok(ModelSnapshot { shared: self.shared.clone(), weights: Mutex::new(weights) })
    }

    fn load_weights(&mut self, weights: Tensors) -> onnxfit_train::Result<()> {
        Ok(self.load(weights)?)
    }

    fn optimizer_state(&mut self) -> onnxfit_train::Result<Tensors> {
        Ok(self.trainer.state().map_err(Error::from)?)
    }

    fn load_optimizer_state(&mut self, state: Tensors) -> onnxfit_train::Result<()> {
        Ok(self.load(state)?)
    }

    fn find_non_finite(&mut self, batch: &Batch, step: &Step) -> Option<String> {
        self.shared.network.parts(batch).find_map(|part| {
            let (inputs, _) = self.inputs(&part, step.number, mean_factor).ok()?;
            self.trainer.find_non_finite(&borrowed(&inputs)).ok()?
        })
    }

    fn free_workspace(&mut self) {
        self.trainer.free_workspace();
    }

    fn machine(&self) -> String {
        Isa::from_env().map_or(String::new(), |isa| isa.to_string())
    }
}

impl Shared {
    fn copy(&self, store: &Parameters) -> Result<Parameters> {
        Ok(store.snapshot(self.changing.iter().map(|name| (name.as_str(), name.as_str())))?)
    }
}

/// A learner's model at one moment.
pub struct ModelSnapshot {
    shared: Arc<Shared>,
    weights: Mutex<Parameters>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ModelSnapshot {
    fn tensors(&self) -> Result<Tensors> {
        let weights = lock(&self.weights);
        weights.names().map(|name| Ok((name.to_owned(), weights.get(name)?))).collect()
    }

    /// The user's graph, with these weights and the metadata that `eval` and `predict` need.
    fn model(&self) -> Result<Model> {
        let Shared { network, metadata, supervision, undo, .. } = &*self.shared;
        let trained = network.scaling.absorb(&network.model().with_weights(self.tensors()?)?, true)?;
        metadata.write(&supervision.finish(network, undo.apply(&trained)?, metadata)?)
    }
}

impl Snapshot for ModelSnapshot {
    type Stats = Stats;

    fn score(&self, dataset: &str, batches: &mut dyn Iterator<Item = Batch>) -> onnxfit_train::Result<Stats> {
        let Shared { network, metadata, options, judge, truths, .. } = &*self.shared;
        let mut kept = lock(judge);
        let _reserved = self.shared.reserve_for_scoring();
        let judge = match &mut *kept {
            Some(judge) => judge,
            empty => empty.insert(Judge::new(network.clone(), metadata, options.clone())?),
        };
        let (weights, truth) = (self.shared.copy(&lock(&self.weights))?, lock(truths).get(dataset).cloned());
        Ok(judge.score(weights, truth, batches.map(Ok))?)
    }

    fn save(&self, path: &Path) -> onnxfit_train::Result<()> {
        let _reserved = self.shared.reserve_for_saving();
        let model = self.model()?;
        Ok(model.save(path).map_err(Error::from)?)
    }

    fn weights(&self) -> onnxfit_train::Result<Tensors> {
        Ok(self.tensors()?)
    }
}
