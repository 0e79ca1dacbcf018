//! What a model must offer to be trained.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use onnxfit_data::Batch;
use onnxfit_tensor::Tensor;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Details, Goal, Metrics, MovingAverage, Result};

/// Named tensors, in a layout that is the same on every machine.
pub type Tensors = BTreeMap<String, Tensor>;

/// What the other parts of a batch must know of the one at this [offset](Batch::offset), such as its embeddings.
#[doc(hidden)]
pub type Preview = (usize, Vec<f32>);

/// What an update depends on, besides its batch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The number of updates before this one. Random numbers should be keyed by it and by [`Batch::offset`].
    pub number: u64,
    /// The learning rate.
    pub lr: f64,
    /// The number of samples in the whole batch, of which [`Learner::accumulate`] may see only a part.
    pub samples: usize,
}

impl Step {
    /// The update of this number, counted from 0, on a batch of `samples`.
    pub fn new(number: u64, lr: f64, samples: usize) -> Self {
        Self { number, lr, samples }
    }
}

/// A model with its loss and its optimizer.
pub trait Learner: 'static {
    /// What learning from samples, or scoring them, gives.
    type Stats: Statistics;
    /// A frozen copy of the model.
    type Snapshot: Snapshot<Stats = Self::Stats>;

    /// The extension of the files that [`Snapshot::save`] writes, with no dot.
    const EXTENSION: &'static str;

    /// The statistics of no samples.
    fn empty_stats(&self) -> Self::Stats;

    /// Adds the gradients of one part of a batch to those gathered so far.
    fn accumulate(&mut self, part: &Batch, step: &Step) -> Result<Self::Stats>;

    /// Clips the gathered gradients if the learner does so, updates the weights, and clears the gradients.
    fn apply(&mut self, step: &Step) -> Result<()>;

    /// One whole update. The runner calls this unless the batch is cut into parts, so override it if fusing is faster.
    ///
    /// A loss that is not finite should leave the weights alone, so that [`find_non_finite`](Self::find_non_finite)
    /// sees what caused it. Saved models and checkpoints are safe either way.
    fn step(&mut self, batch: &Batch, step: &Step) -> Result<Self::Stats> {
        let stats = self.accumulate(batch, step)?;
        if stats.loss().is_finite() {
            self.apply(step)?;
        }
        Ok(stats)
    }

    /// Shows the trained weights as flat slices. Their order and layout are the learner's own, and do not change
    /// while it lives. What `visit` writes must reach the next step and the next snapshot.
    fn visit_parameters(&mut self, visit: &mut dyn FnMut(&mut [f32]));

    /// Copies the model as it is now.
    fn snapshot(&mut self) -> Result<Self::Snapshot>;

    /// Takes over what [`Snapshot::weights`] gave. A resume may call this several times.
    fn load_weights(&mut self, weights: Tensors) -> Result<()>;

    /// All else that later updates depend on, such as momentum.
    fn optimizer_state(&mut self) -> Result<Tensors>;

    /// Takes over what [`optimizer_state`](Self::optimizer_state) gave.
    fn load_optimizer_state(&mut self, state: Tensors) -> Result<()>;

    /// Names the first place, such as "node `conv1` (Conv)", where `batch` gives an infinity or a NaN.
    fn find_non_finite(&mut self, _batch: &Batch, _step: &Step) -> Option<String> {
        None
    }

    /// Whether its loss compares the samples of a batch, as in-batch negatives do. Each part of a batch is then
    /// [previewed](Self::preview) before any is accumulated.
    #[doc(hidden)]
    fn compares_samples(&self) -> bool {
        false
    }

    /// Runs a part forward, and changes nothing.
    #[doc(hidden)]
    fn preview(&mut self, _part: &Batch, _step: &Step) -> Result<Vec<Preview>> {
        Ok(Vec::new())
    }

    /// Takes the previews of all parts of the next batch, on all workers.
    #[doc(hidden)]
    fn set_previews(&mut self, _previews: Vec<Preview>) {}

    /// Whether all the trained weights are finite.
    #[doc(hidden)]
    fn has_finite_weights(&mut self) -> Result<bool> {
        let mut finite = true;
        self.visit_parameters(&mut |weights| finite &= are_finite(weights));
        Ok(finite)
    }

    /// The learner itself, if it can keep the moving average of its weights.
    #[doc(hidden)]
    fn moving_average(&mut self) -> Option<&mut dyn MovingAverage<Self::Snapshot>> {
        None
    }

    /// Whether much of a model's file never changes. A checkpoint then holds the best model's
    /// [`weights`](Snapshot::weights), and a resume writes the file anew. Otherwise it holds a copy of the file.
    #[doc(hidden)]
    fn has_frozen_weights(&self) -> bool {
        false
    }

    /// Gives back the memory that only steps need, to make room for the closing evaluation and the saving. A hook may
    /// still take steps afterwards.
    fn free_workspace(&mut self) {}

    /// What about this machine decides the bits of a result, such as its instruction set.
    /// A resume warns if it has changed.
    fn machine(&self) -> String {
        String::new()
    }
}

/// A model at one moment. It is scored and written on other threads while training goes on.
pub trait Snapshot: Send + Sync + 'static {
    /// The learner's statistics.
    type Stats: Statistics;

    /// Scores the batches of the validation set named `dataset`. They end early if the run is cancelled.
    fn score(&self, dataset: &str, batches: &mut dyn Iterator<Item = Batch>) -> Result<Self::Stats>;

    /// Writes the model file. Any other file that it needs goes beside it, under a name that starts with its own.
    fn save(&self, path: &Path) -> Result<()>;

    /// Everything in the model that training changes, running averages included.
    fn weights(&self) -> Result<Tensors>;
}

/// Sums over samples, from which metrics follow.
pub trait Statistics: Serialize + DeserializeOwned + Send + 'static {
    /// Adds the statistics of other samples.
    fn merge(&mut self, other: Self);

    /// The mean loss. This is all that the runner asks of a training step's statistics.
    fn loss(&self) -> f64;

    /// Comes before [`metrics`](Self::metrics), once a validation set is whole, for any work that can fail.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// The metrics of a validation set. This runs in the background, so it may be slow.
    fn metrics(&self) -> Metrics;

    /// The metrics by which a best model can be picked, the default first. Empty statistics must give them too.
    fn goals(&self) -> Vec<(String, Goal)>;

    /// The metrics of always giving the same answer, on the same samples. A run shows them beside the model's.
    fn constant(&self) -> Option<Metrics> {
        None
    }

    /// What the report shows besides curves. This runs in the background too.
    fn details(&self) -> Details {
        Details::default()
    }
}

pub(crate) fn are_finite(values: &[f32]) -> bool {
    // With no early exit, the loop is vectorised.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

pub(crate) fn merge_all<S: Statistics>(all: impl IntoIterator<Item = S>) -> Option<S> {
    all.into_iter().reduce(|mut total, stats| {
        total.merge(stats);
        total
    })
}

/// A loss that is not finite, and where it comes from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Divergence {
    loss: f64,
    place: Option<String>,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the loss is {}", self.loss)?;
        self.place.iter().try_for_each(|place| write!(f, ", and the first value that is not finite is in {place}"))
    }
}

/// What learning from a batch gives, unless the learner itself fails.
pub(crate) type Learnt<S> = std::result::Result<S, Divergence>;

fn checked<L: Learner>(learner: &mut L, stats: L::Stats, batch: &Batch, step: &Step) -> Learnt<L::Stats> {
    let loss = stats.loss();
    if loss.is_finite() { Ok(stats) } else { Err(Divergence { loss, place: learner.find_non_finite(batch, step) }) }
}

/// Gathers the gradients of a batch, in so many parts. `with_others` adds the other workers' previews to this one's.
pub(crate) fn gather<L: Learner>(
    learner: &mut L,
    batch: &Batch,
    step: &Step,
    parts: usize,
    with_others: impl FnOnce(Vec<Preview>) -> Result<Vec<Preview>>,
) -> Result<Learnt<L::Stats>> {
    if learner.compares_samples() {
        let own = batch.split(parts).map(|part| learner.preview(&part, step)).collect::<Result<Vec<_>>>()?;
        learner.set_previews(with_others(own.concat())?);
    }
    let mut total = learner.empty_stats();
    for part in batch.split(parts) {
        let stats = learner.accumulate(&part, step)?;
        match checked(learner, stats, &part, step) {
            Ok(stats) => total.merge(stats),
            diverged => return Ok(diverged),
        }
    }
    Ok(Ok(total))
}

/// Makes one update from a batch, cut into so many parts.
pub(crate) fn learn<L: Learner>(learner: &mut L, batch: &Batch, step: &Step, parts: usize) -> Result<Learnt<L::Stats>> {
    if parts <= 1 {
        let stats = learner.step(batch, step)?;
        return Ok(checked(learner, stats, batch, step));
    }
    let learnt = gather(learner, batch, step, parts, Ok)?;
    if learnt.is_ok() {
        learner.apply(step)?;
    }
    Ok(learnt)
}
