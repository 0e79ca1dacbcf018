//! Metrics that users compute from a model's outputs and the targets of a whole data set.

use std::fmt;
use std::sync::Arc;

use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::{BoxError, Error, Goal, Metrics, Result};

type Score = dyn Fn(&Tensor, &Tensor) -> Result<f64, BoxError> + Send + Sync;

/// A metric of your own. It is computed in the background, and can pick the best model.
#[derive(Clone)]
pub struct Metric {
    name: String,
    goal: Goal,
    score: Arc<Score>,
}

impl Metric {
    /// `score` takes the model's output and the target, each with a row for every sample of a validation set.
    pub fn new(
        name: impl Into<String>,
        goal: Goal,
        score: impl Fn(&Tensor, &Tensor) -> Result<f64, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), goal, score: Arc::new(score) }
    }

    /// Its name, and which way it is better.
    pub fn goal(&self) -> (String, Goal) {
        (self.name.clone(), self.goal)
    }
}

impl fmt::Debug for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Metric").field(&self.name).field(&self.goal).finish()
    }
}

/// A tensor as it travels between workers.
#[derive(Clone, Serialize, Deserialize)]
struct Rows {
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Rows {
    fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype().name().into(), shape: tensor.shape().into(), bytes: tensor.bytes().into() }
    }
}

/// The outputs and targets that [`Metric`]s wait for, and then their scores.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gathered {
    /// Each batch's number and offset, by which workers' shares are put back in order, with its output and its target.
    batches: Vec<((u64, usize), [Rows; 2])>,
    #[serde(skip)]
    metrics: Vec<Metric>,
    #[serde(skip)]
    scores: Metrics,
}

impl Gathered {
    /// Of no samples.
    pub fn new(metrics: &[Metric]) -> Self {
        Self { metrics: metrics.into(), ..Self::default() }
    }

    /// Adds the samples of a batch.
    pub fn add(&mut self, batch: &onnxfit_data::Batch, output: &Tensor, target: &Tensor) {
        if !self.metrics.is_empty() {
            self.batches.push(((batch.number(), batch.offset()), [output, target].map(Rows::of)));
        }
    }

    /// Adds another worker's samples.
    pub fn merge(&mut self, other: Self) {
        self.batches.extend(other.batches);
        if self.metrics.is_empty() {
            self.metrics = other.metrics;
        }
    }

    /// Computes the scores, and lets go of the samples.
    pub fn finish(&mut self) -> Result<()> {
        let mut batches = std::mem::take(&mut self.batches);
        if batches.is_empty() {
            return Ok(());
        }
        batches.sort_by_key(|(place, _)| *place);
        let [output, target] = [0, 1].map(|side| joined(&Vec::from_iter(batches.iter().map(|(_, pair)| &pair[side]))));
        let (output, target) = (output?, target?);
        let score = |Metric { name, score, .. }: &Metric| match score(&output, &target) {
            Ok(score) => Ok((name.clone(), score)),
            Err(error) => Err(Error::other(format!("the metric `{name}` failed: {error}"))),
        };
        self.scores = self.metrics.iter().map(score).collect::<Result<_>>()?;
        Ok(())
    }

    /// The scores, and then those of the `others` that have other names.
    pub fn before(&self, others: &Metrics) -> Metrics {
        self.scores.iter().chain(others.iter().filter(|(name, _)| self.scores.get(name).is_none())).collect()
    }
}

fn joined(parts: &[&Rows]) -> Result<Tensor> {
    let first = parts[0];
    if let Some(other) = parts.iter().find(|part| part.shape.is_empty() || part.shape[1..] != first.shape[1..]) {
        return Err(Error::input(format!(
            "a metric of your own needs a row of one shape for each sample, but batches give {:?} and {:?}",
            first.shape, other.shape
        )));
    }
    let dtype = DType::ALL.iter().find(|dtype| dtype.name() == first.dtype).expect("it is a type's name");
    let shape = [&[parts.iter().map(|part| part.shape[0]).sum()], &first.shape[1..]].concat();
    Tensor::from_bytes(*dtype, shape, &Vec::from_iter(parts.iter().map(|part| &part.bytes[..])).concat())
        .map_err(Error::other)
}
