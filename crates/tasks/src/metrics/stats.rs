//! The statistics that the training loop passes around, for any task.

use std::fmt;
use std::sync::Arc;

use onnxfit_train::{Details, Gathered, Goal, Metrics, Statistics};
use serde::{Deserialize, Serialize};

use super::{AnyMetric, AnySums, LossSum, MeanLoss, Metric};
use crate::Result;

/// What training on samples, or scoring them, gives. A training step fills in only the loss.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    loss: LossSum,
    /// The metric's sums, from each worker.
    sums: Vec<Vec<u8>>,
    /// A user's own loss. The task's metrics still read the task's.
    own_loss: Option<LossSum>,
    gathered: Gathered,
    /// Every worker has its own, so it is not sent. Merging takes it from the side that has it.
    #[serde(skip)]
    metric: Option<AnyMetric>,
    #[serde(skip)]
    goals: Arc<[(String, Goal)]>,
}

impl Stats {
    pub(crate) fn of_loss(loss: LossSum) -> Self {
        Self { loss, ..Self::default() }
    }

    pub(crate) fn scored(loss: LossSum, metric: &AnyMetric, sums: &dyn AnySums) -> Result<Self> {
        Ok(Self { loss, sums: vec![sums.encode()?], metric: Some(metric.clone()), ..Self::default() })
    }

    pub(crate) fn with_own(self, own_loss: Option<LossSum>, gathered: Gathered) -> Self {
        Self { own_loss, gathered, ..self }
    }

    pub(crate) fn with_goals(self, goals: &Arc<[(String, Goal)]>) -> Self {
        Self { goals: goals.clone(), ..self }
    }
}

impl fmt::Debug for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stats").field("loss", &self.loss).finish_non_exhaustive()
    }
}

impl Statistics for Stats {
    fn merge(&mut self, other: Self) {
        self.loss.add(other.loss);
        self.sums.extend(other.sums);
        other.own_loss.into_iter().for_each(|loss| self.own_loss.get_or_insert_default().add(loss));
        self.gathered.merge(other.gathered);
        self.metric = self.metric.take().or(other.metric);
        if self.goals.is_empty() {
            self.goals = other.goals;
        }
    }

    fn loss(&self) -> f64 {
        self.loss.sum / self.loss.count.max(1.0)
    }

    fn finish(&mut self) -> onnxfit_train::Result<()> {
        self.gathered.finish()
    }

    fn metrics(&self) -> Metrics {
        let usual = || MeanLoss.finish(&(), self.loss);
        let metrics = self.metric.as_ref().map_or_else(usual, |metric| metric.0.scores(&self.sums, self.loss));
        let own_loss = |name| self.own_loss.filter(|_| name == "loss").map(LossSum::mean);
        self.gathered.before(&metrics.iter().map(|(name, value)| (name, own_loss(name).unwrap_or(value))).collect())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        self.goals.to_vec()
    }

    fn constant(&self) -> Option<Metrics> {
        let metrics = self.metric.as_ref()?.0.constant_scores(&self.sums, self.loss)?;
        let replaced = self.gathered.before(&self.own_loss.iter().map(|_| ("loss", 0.0)).collect());
        Some(metrics.iter().filter(|(name, _)| replaced.get(name).is_none()).collect())
    }

    fn details(&self) -> Details {
        self.metric.as_ref().map(|metric| metric.0.report(&self.sums)).unwrap_or_default()
    }
}
