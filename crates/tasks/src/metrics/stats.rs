//! The statistics that the training loop passes around, for any task.

use std::fmt;
use std::sync::Arc;

use onnxfit_train::{Details, Goal, Metrics, Statistics};
use serde::{Deserialize, Serialize};

use super::{AnyMetric, AnySums, LossSum, MeanLoss, Metric};
use crate::Result;

/// What training on samples, or scoring them, gives. A training step fills in only the loss.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    loss: LossSum,
    /// The metric's sums, from each worker.
    sums: Vec<Vec<u8>>,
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
        self.metric = self.metric.take().or(other.metric);
        if self.goals.is_empty() {
            self.goals = other.goals;
        }
    }

    fn loss(&self) -> f64 {
        self.loss.sum / self.loss.count.max(1.0)
    }

    fn metrics(&self) -> Metrics {
        self.metric
            .as_ref()
            .map_or_else(|| MeanLoss.finish(&(), self.loss), |metric| metric.0.scores(&self.sums, self.loss))
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        self.goals.to_vec()
    }

    fn constant(&self) -> Option<Metrics> {
        self.metric.as_ref()?.0.constant_scores(&self.sums, self.loss)
    }

    fn details(&self) -> Details {
        self.metric.as_ref().map(|metric| metric.0.report(&self.sums)).unwrap_or_default()
    }
}
