//! A builder's graph as a learner, which gives it the runner, background evaluation and many workers.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use onnxfit_data::{Batch, Loader, NamedTensors, Rng, TARGET};
use onnxfit_engine::{Trainer, random_inputs};
use onnxfit_runtime::Outputs;
use onnxfit_tensor::borrowed;
use onnxfit_train::{Gathered, Goal, Learner, Metric, Metrics, Replica, SharedFloats, Snapshot, Statistics, Step};
use serde::{Deserialize, Serialize};

use super::tracer::{SHARE, output_name};
use super::{Builder, Optimizer, Return, Session, SessionOptions, Tensors};
use crate::{Error, Precision, Result, Tensor, runner};

/// A graph with its own loss and an optimizer, for a [`Runner`](runner::Runner). Its models are saved as ONNX files.
///
/// A batch feeds the graph's inputs by name. The loss is a mean or a sum over the samples, and the first batch shows
/// which. Either way, a batch that is cut into parts or shared by workers gives the same
/// update.
pub struct GraphLearner {
    session: Session,
    scoring: Arc<Scoring>,
    metrics: Vec<Metric>,
    seed: u64,
    /// The inputs of some step, for compiling it.
    example: NamedTensors,
    machine: String,
    /// Of the graph's nodes and the update rule, which a resume must find unchanged.
    checksum: Tensor,
    /// Why the device could not lend its weights, where the loop takes no error. The next call that can fail gives it.
    fault: Option<Error>,
}

/// What snapshots are scored and saved with.
struct Scoring {
    builder: Builder,
    /// Anchors the loss, and then any first output.
    session: Mutex<Session>,
    /// Whether the loss is a mean over the samples, and not their sum.
    is_mean: bool,
}

/// The entry of the optimizer's state that holds the learner's checksum.
const CHECKSUM: &str = "onnxfit::checksum";

/// The anchors of a session for a batch.
fn anchors(session: &mut Session, batch: &Batch) -> Result<Tensors> {
    let inputs = [session.inputs.of_batch(batch)?, random_inputs(0, batch.offset()).into()].concat();
    session.engine.run(&inputs)
}

fn total(loss: &Tensor) -> f64 {
    loss.to_vec::<f64>().iter().sum()
}

/// A sum grows with the batch, so the halves of one show which the loss is. If they cannot, one number is a mean.
fn is_mean(session: &mut Session, batch: &Batch) -> Result<bool> {
    let whole = anchors(session, batch)?.remove(&output_name(0)).expect("the loss is anchored");
    let halves =
        batch.split(2).filter(|_| batch.len() > 1).map(|half| Ok(total(&anchors(session, &half)?[&output_name(0)])));
    Ok(match halves.collect::<Result<Vec<_>>>().as_deref() {
        Ok([one, other]) if (one + other).is_normal() => (total(&whole) / (one + other)).abs() < 0.75,
        _ => whole.count() == 1,
    })
}

impl GraphLearner {
    /// Checks the graph against the next batch of `data`, which stays where it is. The runner sets the rate and cuts
    /// the batches, so the options' anchors and counts of batches are not used.
    pub fn new(builder: &Builder, optimizer: Optimizer, options: &SessionOptions, data: &mut Loader) -> Result<Self> {
        let mut plain = options.clone().batches_per_step(1).accumulate(1);
        plain.anchors.clear();
        let training = builder.loss.iter().fold(plain, |options, loss| options.anchor(loss, Return::All));
        let session = Session::training(builder, optimizer, &training)?;
        let output = builder.outputs().into_iter().find(|output| Some(output) != builder.loss.as_ref());
        // Saving is tried now, so that no run ends with a model that cannot be written.
        builder.exported()?;
        let scoring = output.iter().fold(training, |options, name| options.anchor(name, Return::All));
        let mut scoring = Session::inference(builder, &scoring.precision(Precision::F32))?;
        let position = data.state();
        let batch = data.next_batch()?.ok_or_else(|| Error::input("the data has no batch to train on"))?;
        data.load_state(&position)?;
        let is_mean = is_mean(&mut scoring, &batch)?;
        let nodes = builder.editor.graph().node.iter().map(|node| (&node.op_type, &node.input));
        let form = serde_json::json!([Vec::from_iter(nodes), builder.loss, format!("{:?}", optimizer.checked()?.rule)]);
        let mut learner = Self {
            session,
            scoring: Scoring { builder: builder.clone(), session: scoring.into(), is_mean }.into(),
            metrics: Vec::new(),
            seed: options.seed,
            example: Vec::new(),
            machine: options.runtime()?.device().describe(),
            checksum: Tensor::scalar(i64::from(crc32c::crc32c(form.to_string().as_bytes()))),
            fault: None,
        };
        learner.example = learner.inputs(&batch, &Step::new(0, 0.0, batch.len()))?;
        learner.session.trainer()?.find_running_statistics(&borrowed(&learner.example))?;
        learner.prepare_step()?;
        if learner.trainer().trained().next().is_none() {
            return Err(Error::input("no weight that may train has an effect on the loss"));
        }
        if let Some(cpu) = options.cpu_to_check_against()? {
            learner.session.trainer()?.check_against(&cpu, &borrowed(&learner.example))?;
        }
        Ok(learner)
    }

    /// Adds a metric of the graph's first output and a batch's `target`.
    #[must_use]
    pub fn metric(mut self, metric: Metric) -> Self {
        self.metrics.push(metric);
        self
    }

    /// The graph with the current weights.
    pub fn to_builder(&self) -> Result<Builder> {
        self.session.to_builder()
    }

    fn trainer(&mut self) -> &mut Trainer {
        self.session.engine.trainer().expect("it is a training session")
    }

    fn prepare_step(&mut self) -> Result<()> {
        self.session.trainer()?.prepare(&borrowed(&self.example))
    }

    fn inputs(&mut self, part: &Batch, step: &Step) -> Result<NamedTensors> {
        self.fault.take().map_or(Ok(()), Err)?;
        let mut inputs = self.session.inputs.of_batch(part)?;
        let share = if self.scoring.is_mean { part.len() as f64 / step.samples.max(1) as f64 } else { 1.0 };
        inputs.push((SHARE.into(), Tensor::scalar(share as f32)));
        inputs.extend(random_inputs(Rng::keyed(&[self.seed, step.number]).bits(), part.offset()));
        Ok(inputs)
    }

    fn updating(&mut self, step: &Step) -> &mut Trainer {
        self.trainer().set_lr(step.lr);
        self.trainer().set_steps(step.number);
        self.trainer()
    }

    fn stats(&self, outputs: &Outputs, part: &Batch) -> GraphStats {
        let mut stats = self.empty_stats();
        stats.add(&outputs[&*output_name(0)], part, self.scoring.is_mean);
        stats
    }

    fn load(&mut self, tensors: Tensors) -> runner::Result<()> {
        self.trainer().load(tensors)?;
        // The loop may now visit the weights, and must find them in the layout that steps keep them in.
        Ok(self.prepare_step()?)
    }
}

/// The summed loss of some samples, and what the metrics need of them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GraphStats {
    loss: f64,
    samples: usize,
    gathered: Gathered,
    #[serde(skip)]
    goals: Vec<(String, Goal)>,
}

impl GraphStats {
    fn new(metrics: &[Metric]) -> Self {
        let goals = [("loss".into(), Goal::Lower)].into_iter().chain(metrics.iter().map(Metric::goal)).collect();
        Self { gathered: Gathered::new(metrics), goals, ..Self::default() }
    }

    fn add(&mut self, loss: &Tensor, batch: &Batch, is_mean: bool) {
        self.loss += total(loss) * if is_mean { batch.len() as f64 } else { 1.0 };
        self.samples += batch.len();
    }
}

impl Statistics for GraphStats {
    fn merge(&mut self, other: Self) {
        (self.loss, self.samples) = (self.loss + other.loss, self.samples + other.samples);
        self.gathered.merge(other.gathered);
        if self.goals.is_empty() {
            self.goals = other.goals;
        }
    }

    fn loss(&self) -> f64 {
        self.loss / self.samples.max(1) as f64
    }

    fn finish(&mut self) -> runner::Result<()> {
        self.gathered.finish()
    }

    fn metrics(&self) -> Metrics {
        self.gathered.before(&[("loss", self.loss())].into_iter().collect())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        self.goals.clone()
    }
}

impl Learner for GraphLearner {
    type Stats = GraphStats;
    type Snapshot = GraphSnapshot;

    const EXTENSION: &'static str = "onnx";

    fn empty_stats(&self) -> GraphStats {
        GraphStats::new(&self.metrics)
    }

    fn accumulate(&mut self, part: &Batch, step: &Step) -> runner::Result<GraphStats> {
        let inputs = self.inputs(part, step)?;
        let outputs = self.trainer().accumulate(&borrowed(&inputs))?;
        Ok(self.stats(&outputs, part))
    }

    fn apply(&mut self, step: &Step) -> runner::Result<()> {
        Ok(self.updating(step).apply(1.0)?)
    }

    fn step(&mut self, batch: &Batch, step: &Step) -> runner::Result<GraphStats> {
        let inputs = self.inputs(batch, step)?;
        let outputs = self.updating(step).step(&borrowed(&inputs))?;
        Ok(self.stats(&outputs, batch))
    }

    fn visit_parameters(&mut self, visit: &mut dyn FnMut(&mut [f32])) {
        let trained = Vec::from_iter(self.trainer().trained().map(str::to_owned));
        let visited = self
            .trainer()
            .parameters_mut()
            .and_then(|parameters| trained.iter().try_for_each(|name| parameters.flat_mut(name).map(&mut *visit)));
        self.fault = self.fault.take().or(visited.err());
    }

    fn snapshot(&mut self) -> runner::Result<GraphSnapshot> {
        self.fault.take().map_or(Ok(()), Err)?;
        let (scoring, metrics) = (self.scoring.clone(), self.metrics.clone());
        Ok(GraphSnapshot { scoring, metrics, weights: self.session.read_weights()? })
    }

    fn load_weights(&mut self, weights: Tensors) -> runner::Result<()> {
        self.load(weights)
    }

    fn optimizer_state(&mut self) -> runner::Result<Tensors> {
        Ok(self.trainer().state()?.into_iter().chain([(CHECKSUM.into(), self.checksum.clone())]).collect())
    }

    fn load_optimizer_state(&mut self, mut state: Tensors) -> runner::Result<()> {
        if state.remove(CHECKSUM).is_some_and(|stored| stored != self.checksum) {
            return Err(runner::Error::input(
                "cannot resume: the graph, its loss or the kind of optimizer has changed",
            ));
        }
        self.load(state)
    }

    fn find_non_finite(&mut self, batch: &Batch, step: &Step) -> Option<String> {
        let inputs = self.inputs(batch, step).ok()?;
        self.trainer().find_non_finite(&borrowed(&inputs)).ok()?
    }

    fn has_finite_weights(&mut self) -> runner::Result<bool> {
        Ok(self.trainer().has_finite_weights()?)
    }

    fn machine(&self) -> String {
        self.machine.clone()
    }
}

impl Replica for GraphLearner {
    fn gradients(&mut self) -> runner::Result<Vec<&mut [f32]>> {
        Ok(self.trainer().gradients()?)
    }

    fn prepare(&mut self) -> runner::Result<()> {
        Ok(self.session.trainer()?.pin_gradients(&borrowed(&self.example))?)
    }

    fn running_averages(&mut self) -> Vec<&mut [f32]> {
        let averages = self.session.trainer().and_then(Trainer::running_statistics);
        averages.map_err(|error| self.fault = Some(error)).unwrap_or_default()
    }

    fn begin_hogwild(&mut self, shared: &[SharedFloats], workers: usize) -> runner::Result<Vec<usize>> {
        Ok(self.session.trainer()?.begin_hogwild(&borrowed(&self.example), shared, workers)?)
    }

    fn catch_up(&mut self) -> runner::Result<()> {
        Ok(self.trainer().catch_up_shared()?)
    }

    fn end_hogwild(&mut self) {
        self.trainer().end_hogwild();
    }
}

/// A [`GraphLearner`]'s model at one moment.
pub struct GraphSnapshot {
    scoring: Arc<Scoring>,
    metrics: Vec<Metric>,
    weights: Tensors,
}

impl Snapshot for GraphSnapshot {
    type Stats = GraphStats;

    fn score(&self, _: &str, batches: &mut dyn Iterator<Item = Batch>) -> runner::Result<GraphStats> {
        let mut session = self.scoring.session.lock().unwrap_or_else(PoisonError::into_inner);
        session.write_weights(&self.weights)?;
        let mut stats = GraphStats::new(&self.metrics);
        for batch in batches {
            let outputs = anchors(&mut session, &batch)?;
            stats.add(&outputs[&output_name(0)], &batch, self.scoring.is_mean);
            if !self.metrics.is_empty() {
                let lacking =
                    || Error::input(format!("a metric needs an output of the graph, and `{TARGET}` in each batch"));
                let (output, target) = outputs.get(&output_name(1)).zip(batch.target()).ok_or_else(lacking)?;
                stats.gathered.add(&batch, output, target);
            }
        }
        Ok(stats)
    }

    fn save(&self, path: &Path) -> runner::Result<()> {
        let trained = self.scoring.builder.with_weights(self.weights.clone())?.exported()?;
        // It was scored with no dropout and with stored statistics, whatever its nodes say.
        Ok(onnxfit_repair::switch_off(&trained)?.0.save(path).map_err(Error::from)?)
    }

    fn weights(&self) -> runner::Result<Tensors> {
        Ok(self.weights.clone())
    }
}
