//! A network as the training loop sees it.

mod footprint;
mod joint;
mod replica;
mod snapshot;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors, Rng, Target};
use onnxfit_engine::{Scope, Trainer, random_inputs};
use onnxfit_graph::Optimizer;
use onnxfit_onnx::{Mode, TraceOptions, WeightKind};
use onnxfit_repair::Undo;
use onnxfit_runtime::{Outputs, Parameters, Precision, SessionOptions};
use onnxfit_tensor::{Tensor, borrowed};
use onnxfit_train::{Learner, MovingAverage, Preview, Statistics, Step, Tensors};

use joint::Previews;
pub use snapshot::ModelSnapshot;
use snapshot::Shared;

use crate::metrics::{AnyMetric, LossSum, Stats};
use crate::own::{LOSS_SUM, Own};
use crate::shared::feed::parts;
use crate::{Adapted, Error, Network, Result, Targets, TaskModel};

/// The input by which the loss's sum is multiplied.
const LOSS_SCALE: &str = "onnxfit::loss-scale";
/// From one part in so many of the weights' bytes, frozen ones are worth leaving out of checkpoints.
const PARTS_PER_FROZEN: usize = 8;
/// The samples on which a GPU is checked.
const CHECKED_SAMPLES: usize = 4;

/// What a [`ModelLearner`] changes, and how.
#[derive(Clone, Debug)]
pub struct TrainConfig {
    /// The weights that gradients may change.
    pub trainable: Vec<String>,
    /// The BatchNormalization nodes that keep their stored statistics, each named by its mean.
    pub frozen_norms: Vec<String>,
    /// The update rule. The loop sets its rate.
    pub optimizer: Optimizer,
    /// What the learning rates of some weights are multiplied by.
    pub lr_factors: BTreeMap<String, f64>,
    /// The most that the gradients' joint norm may be, or 0 for no bound.
    pub clip_norm: f64,
    /// The share of each target's probability that is spread over all classes.
    pub label_smoothing: f64,
    /// The seed of dropout.
    pub seed: u64,
    /// Takes the repairs that serve only training out of each saved model.
    pub undo: Undo,
    /// The user's own loss and metrics.
    pub own: Own,
}

/// An ONNX model with its loss and its optimizer.
pub struct ModelLearner {
    shared: Arc<Shared>,
    trainer: Trainer,
    seed: u64,
    /// Zeros in the shapes of some step's inputs, for compiling it.
    example: NamedTensors,
    /// The number of loss terms whose gradients have been gathered.
    gathered: usize,
    starts_blind: bool,
    /// For a loss that compares samples.
    previews: Option<Previews>,
    /// Why the device could not lend its weights, where the loop takes no error. The next call that can fail gives it.
    fault: Option<Error>,
}

impl ModelLearner {
    /// The time and the speed of the training steps so far, as a table by kind of kernel and one by node.
    pub fn profile(&self) -> String {
        self.trainer.profile().to_string()
    }
}

#[doc(hidden)]
impl ModelLearner {
    /// A learner for batches like `sample`, which shows at once whether the model and the data fit each other.
    pub fn new(adapted: Adapted, config: TrainConfig, sample: &Batch, options: SessionOptions) -> Result<Self> {
        let Adapted { network, metadata, new_weights, model: task, target, .. } = adapted;
        let starts_blind = matches!(target, Target::Objects(_)) && !new_weights.is_empty();
        let TrainConfig { trainable, frozen_norms, optimizer, label_smoothing, own, .. } = config;
        let (network, session) = (Arc::new(network.clone()), network.session(options.clone())?);
        let initial = session.parameters().clone();
        let (example, _) = step_inputs(&network, (&*task, &own), &passes(&network, &*task, sample)?[0], 0, |_| 1.0)?;
        let options_of_step = TraceOptions::new().mode(Mode::Training).frozen_norms(&frozen_norms);
        let previews = task.joint_loss().map(|_| Previews::new(network.clone(), task.clone(), options_of_step.clone()));
        let (traced, tracing, own_loss) = (network.clone(), task.clone(), own.loss.is_some().then(|| own.clone()));
        let loss = move |scope: &Scope| {
            let options = options_of_step.clone();
            let sum = match (&own_loss, tracing.joint_loss()) {
                (Some(own), _) => own.trace(&traced, scope, options)?[2],
                (None, Some(joint)) => joint::share_of_loss(joint, &traced, scope, options)?,
                (None, None) => tracing.loss(&traced, scope, options, label_smoothing)?,
            };
            scope.b.output(LOSS_SUM, sum)?;
            Ok(scope.b.mul(sum, scope.input(LOSS_SCALE)?)?)
        };
        let clip_norm = Some(config.clip_norm).filter(|&norm| norm > 0.0);
        let mut trainer = Trainer::for_example(session, &trainable, optimizer, clip_norm, &borrowed(&example), loss)?;
        trainer.set_lr_factors(config.lr_factors)?;
        if trainer.trained().next().is_none() {
            let reason = format!("no weight that may train has an effect on its output `{}`", network.output());
            return Err(network.model().refusal(reason));
        }
        for table in trainer.start_sparse_updates(&borrowed(&example))? {
            tracing::debug!("each step updates only the rows of `{table}` that it looks up");
        }
        let statistics = network.weights().iter().filter(|weight| weight.kind == WeightKind::Statistic);
        let changing =
            Vec::from_iter(trainer.trained().chain(statistics.map(|weight| &*weight.name)).map(str::to_owned));
        let changes = HashSet::<&str>::from_iter(changing.iter().map(String::as_str));
        let frozen =
            initial.snapshot(initial.names().filter(|name| !changes.contains(name)).map(|name| (name, name)))?;
        let shared = Shared {
            changing_bytes: footprint::bytes_of(&initial, &changing),
            goals: own.goals(task.goals()).into(),
            own,
            network,
            task,
            metadata,
            changing,
            frozen,
            undo: config.undo,
            // Scores are those that the saved model gets in any runtime.
            options: options.precision(Precision::F32),
            scoring_bytes: Default::default(),
            evaluator: Default::default(),
            metrics: Default::default(),
        };
        // Untouched zeros take no memory.
        let zeros = |(name, tensor): (String, Tensor)| (name, Tensor::zeros(tensor.dtype(), tensor.shape()));
        let example = example.into_iter().map(zeros).collect();
        Ok(Self {
            shared: shared.into(),
            trainer,
            seed: config.seed,
            example,
            gathered: 0,
            starts_blind,
            previews,
            fault: None,
        })
    }

    /// Checks that the model can score batches like this one, without running it.
    pub fn check(&self, batch: &Batch) -> Result<()> {
        self.passes(batch)?.iter().try_for_each(|part| self.inputs(part, 0, |_| 1.0).map(drop))
    }

    /// Refuses a GPU that does not give the CPU's gradients for a few of these samples.
    pub fn check_device(&self, batch: &Batch, cpu: &SessionOptions) -> Result<()> {
        if self.shared.options.device().is_host() {
            return Ok(());
        }
        let few = self.passes(&batch.slice(0..batch.len().min(CHECKED_SAMPLES)))?;
        self.trainer.check_against(cpu, &borrowed(&self.inputs(&few[0], 0, mean_factor)?.0))
    }

    /// Says what scores the validation set of this name.
    pub fn set_metric(&self, dataset: &str, metric: AnyMetric) {
        snapshot::lock(&self.shared.metrics).insert(dataset.to_owned(), metric);
    }

    /// Whether it has a new head for objects, which finds none, so that scoring it before training would say nothing.
    pub fn starts_blind(&self) -> bool {
        self.starts_blind
    }

    /// The number of values that gradients change.
    pub fn trained_values(&self) -> usize {
        self.trainer.trained().filter_map(|name| self.trainer.parameters().ty(name)).map(|ty| ty.count()).sum()
    }

    /// Whether some BatchNorm layer normalises by the statistics of the samples in each pass.
    pub fn has_batch_statistics(&mut self) -> bool {
        let model = self.shared.network.model();
        // A layer that tracks no statistics has no running averages to tell it by.
        let is_computed = |mean: &String| model.producer(mean).is_some_and(|node| node.is("ReduceMean"));
        let mut norms = model.graph().node.iter().filter(|node| node.is("BatchNormalization"));
        norms.any(|node| node.input.get(3).is_some_and(is_computed))
            || self.trainer.running_statistics().is_ok_and(|averages| !averages.is_empty())
    }

    fn passes(&self, batch: &Batch) -> Result<Vec<Batch>> {
        passes(&self.shared.network, &*self.shared.task, batch)
    }

    fn inputs(&self, part: &Batch, step: u64, scale: impl Fn(usize) -> f64) -> Result<(NamedTensors, usize)> {
        let key = Rng::keyed(&[self.seed, step]).bits();
        step_inputs(&self.shared.network, (&*self.shared.task, &self.shared.own), part, key, scale)
    }

    fn check_fault(&mut self) -> Result<()> {
        self.fault.take().map_or(Ok(()), Err)
    }

    fn begin_update(&mut self, step: &Step) {
        self.trainer.set_lr(step.lr);
        self.trainer.set_steps(step.number);
    }

    fn load(&mut self, tensors: Tensors) -> Result<()> {
        self.trainer.load(tensors)?;
        // The loop may now visit the weights, and must find them in the layout that steps keep them in.
        self.trainer.prepare(&borrowed(&self.example))
    }

    /// The weights that training changes, as they are now. They are copied only when the next step writes them.
    fn changing_weights(&mut self) -> Result<Parameters> {
        self.check_fault()?;
        self.trainer.parameters_mut()?.snapshot(self.shared.changing.iter().map(|name| (name.as_str(), name.as_str())))
    }
}

/// A batch for each forward pass that this one takes.
fn passes(network: &Network, task: &dyn TaskModel, batch: &Batch) -> Result<Vec<Batch>> {
    task.windowed()
        .map_or_else(|| Ok(parts(batch, network.fixed_batch()).collect()), |windowed| windowed.passes(network, batch))
}

/// The inputs of a step, and the number of terms in its loss, from which `scale` gives the factor of their sum.
fn step_inputs(
    network: &Network,
    (task, own): (&dyn TaskModel, &Own),
    part: &Batch,
    key: u64,
    scale: impl Fn(usize) -> f64,
) -> Result<(NamedTensors, usize)> {
    let mut inputs = network.feed(part)?;
    let Targets { tensors, count } = task.targets(network, part, &inputs)?;
    let count = if own.loss.is_some() { part.len() } else { count };
    inputs.extend(tensors);
    inputs.push((LOSS_SCALE.into(), Tensor::scalar((scale(count) * network.scaling.loss_gain()) as f32)));
    inputs.extend(random_inputs(key, part.offset()));
    Ok((inputs, count))
}

fn mean_factor(count: usize) -> f64 {
    (count.max(1) as f64).recip()
}

fn step_stats(count: usize, outputs: &Outputs) -> Stats {
    Stats::of_loss(LossSum { sum: outputs[LOSS_SUM].to_vec::<f64>()[0], count: count as f64 })
}

impl Learner for ModelLearner {
    type Stats = Stats;
    type Snapshot = ModelSnapshot;

    const EXTENSION: &'static str = "onnx";

    fn empty_stats(&self) -> Stats {
        Stats::default().with_goals(&self.shared.goals)
    }

    fn accumulate(&mut self, part: &Batch, step: &Step) -> onnxfit_train::Result<Stats> {
        self.check_fault()?;
        let mut total = self.empty_stats();
        for piece in self.passes(part)? {
            // How many targets the whole batch counts is known only at its end, so `apply` takes the mean.
            let (mut inputs, count) = self.inputs(&piece, step.number, |_| 1.0)?;
            inputs.extend(self.previews.as_ref().and_then(|previews| previews.besides(&piece)));
            total.merge(step_stats(count, &self.trainer.accumulate(&borrowed(&inputs))?));
            self.gathered += count;
        }
        Ok(total)
    }

    fn apply(&mut self, step: &Step) -> onnxfit_train::Result<()> {
        self.begin_update(step);
        Ok(self.trainer.apply(mean_factor(std::mem::take(&mut self.gathered)))?)
    }

    fn step(&mut self, batch: &Batch, step: &Step) -> onnxfit_train::Result<Stats> {
        self.check_fault()?;
        let windows = self.shared.task.windowed().map(|_| self.passes(batch)).transpose()?;
        if windows.as_ref().map_or(self.must_accumulate(batch.len()), |passes| passes.len() > 1) {
            let previews = self.preview(batch, step)?;
            self.set_previews(previews);
            let stats = self.accumulate(batch, step)?;
            return if stats.loss().is_finite() { self.apply(step).map(|()| stats) } else { Ok(stats) };
        }
        let (inputs, count) =
            self.inputs(windows.as_ref().map_or(batch, |passes| &passes[0]), step.number, mean_factor)?;
        self.begin_update(step);
        Ok(step_stats(count, &self.trainer.step(&borrowed(&inputs))?))
    }

    fn compares_samples(&self) -> bool {
        self.previews.is_some()
    }

    fn preview(&mut self, part: &Batch, step: &Step) -> onnxfit_train::Result<Vec<Preview>> {
        let mut all = Vec::new();
        for piece in if self.compares_samples() { self.passes(part)? } else { Vec::new() } {
            let (inputs, _) = self.inputs(&piece, step.number, |_| 1.0)?;
            let rows = self.previews.as_mut().map(|previews| previews.rows(&mut self.trainer, &inputs)).transpose()?;
            all.extend(rows.map(|rows| (piece.offset(), rows)));
        }
        Ok(all)
    }

    fn set_previews(&mut self, all: Vec<Preview>) {
        self.previews.as_mut().into_iter().for_each(|previews| previews.all.clone_from(&all));
    }

    fn visit_parameters(&mut self, visit: &mut dyn FnMut(&mut [f32])) {
        let trained = self.trainer.trained().count();
        let visited = self.trainer.parameters_mut().and_then(|parameters| {
            self.shared.changing[..trained].iter().try_for_each(|name| parameters.flat_mut(name).map(&mut *visit))
        });
        self.fault = self.fault.take().or(visited.err());
    }

    fn snapshot(&mut self) -> onnxfit_train::Result<ModelSnapshot> {
        Ok(ModelSnapshot { weights: self.changing_weights()?, shared: self.shared.clone() })
    }

    fn load_weights(&mut self, weights: Tensors) -> onnxfit_train::Result<()> {
        Ok(self.load(weights)?)
    }

    fn optimizer_state(&mut self) -> onnxfit_train::Result<Tensors> {
        Ok(self.trainer.state()?)
    }

    fn load_optimizer_state(&mut self, state: Tensors) -> onnxfit_train::Result<()> {
        Ok(self.load(state)?)
    }

    fn find_non_finite(&mut self, batch: &Batch, step: &Step) -> Option<String> {
        self.passes(batch).ok()?.iter().find_map(|part| {
            let (inputs, _) = self.inputs(part, step.number, mean_factor).ok()?;
            self.trainer.find_non_finite(&borrowed(&inputs)).ok()?
        })
    }

    fn has_finite_weights(&mut self) -> onnxfit_train::Result<bool> {
        Ok(self.trainer.has_finite_weights()?)
    }

    fn moving_average(&mut self) -> Option<&mut dyn MovingAverage<ModelSnapshot>> {
        Some(self)
    }

    fn has_frozen_weights(&self) -> bool {
        let frozen = footprint::bytes_of(&self.shared.frozen, self.shared.frozen.names());
        frozen * PARTS_PER_FROZEN >= frozen + self.shared.changing_bytes
    }

    fn free_workspace(&mut self) {
        self.trainer.free_workspace();
    }

    fn machine(&self) -> String {
        self.shared.options.device().describe()
    }
}

impl MovingAverage<ModelSnapshot> for ModelLearner {
    fn reset(&mut self) -> onnxfit_train::Result<()> {
        Ok(self.trainer.reset_average()?)
    }

    fn update(&mut self, rate: f32) -> onnxfit_train::Result<()> {
        Ok(self.trainer.update_average(rate)?)
    }

    fn snapshot(&mut self) -> onnxfit_train::Result<ModelSnapshot> {
        let mut weights = self.changing_weights()?;
        weights.append(self.trainer.average()?);
        Ok(ModelSnapshot { weights, shared: self.shared.clone() })
    }
}
