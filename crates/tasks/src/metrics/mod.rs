//! Metrics: sums that are updated batch by batch, merged across workers, and turned into scores at the end.

pub(crate) mod accuracy;
pub(crate) mod average_precision;
pub(crate) mod calibration;
pub(crate) mod frequencies;
pub(crate) mod gallery;
pub(crate) mod mistakes;
pub(crate) mod residuals;
pub(crate) mod roc;
mod stats;

use std::path::Path;
use std::sync::Arc;

use onnxfit_data::Target;
use onnxfit_tensor::Tensor;
use onnxfit_train::{Details, Metrics};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use stats::Stats;

use crate::{Error, Inference, Job, Result};

/// Shows the targets of the job's part, from which the constant answer follows.
pub(crate) fn visit_targets(job: &Job, target: &Target, mut visit: impl FnMut(&Tensor)) -> Result<()> {
    match job.part.visit_targets(target, &mut visit).map_err(Error::from) {
        // The loader reports what it skips.
        Err(error) if error.is_bad_input() && job.request.skips_bad_samples => Ok(()),
        visited => visited,
    }
}

/// The cross-entropy of always answering with the classes' shares, given how often each occurs.
#[cfg(feature = "text")]
pub(crate) fn entropy(counts: impl Iterator<Item = u64> + Clone) -> f64 {
    let total = counts.clone().sum::<u64>() as f64;
    counts.map(|count| count as f64 / total).map(|share| -share * share.ln()).sum()
}

/// The sum of a loss's terms, and the number that it is divided by.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LossSum {
    pub sum: f64,
    pub count: f64,
}

impl LossSum {
    pub(crate) fn add(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
    }

    /// NaN if there are no terms.
    pub fn mean(self) -> f64 {
        self.sum / self.count
    }
}

/// How a task scores one data set.
pub trait Metric: Send + Sync + 'static {
    /// What it gathers. Each worker sends its own to the main one.
    type Sums: Serialize + DeserializeOwned;

    /// The sums of no samples.
    fn start(&self) -> Self::Sums;

    /// Adds the samples of one forward pass.
    fn update(&self, sums: &mut Self::Sums, inference: &Inference) -> Result<()>;

    /// Adds the sums of other samples.
    fn merge(&self, sums: &mut Self::Sums, other: Self::Sums);

    /// The scores, with the loss among them.
    fn finish(&self, sums: &Self::Sums, loss: LossSum) -> Metrics;

    /// The scores of always giving the same answer, on the same samples.
    fn constant(&self, _sums: &Self::Sums, _loss: LossSum) -> Option<Metrics> {
        None
    }

    /// What the report shows besides curves.
    fn details(&self, _sums: Self::Sums) -> Details {
        Details::default()
    }

    /// Writes what has been scored, if the task [does so](crate::TaskModel::writes_results).
    fn write_results(&self, _path: &Path) -> Result<()> {
        Ok(())
    }
}

/// The loss, and nothing else.
pub struct MeanLoss;

impl Metric for MeanLoss {
    type Sums = ();

    fn start(&self) {}

    fn update(&self, (): &mut (), _: &Inference) -> Result<()> {
        Ok(())
    }

    fn merge(&self, (): &mut (), (): ()) {}

    fn finish(&self, (): &(), loss: LossSum) -> Metrics {
        [("loss", loss.mean())].into_iter().collect()
    }
}

/// A [`Metric`] of any type, whose sums travel as bytes.
#[derive(Clone)]
pub struct AnyMetric(Arc<dyn Erased>);

impl<M: Metric> From<M> for AnyMetric {
    fn from(metric: M) -> Self {
        Self(Arc::new(metric))
    }
}

impl AnyMetric {
    pub(crate) fn start(&self) -> Box<dyn AnySums + '_> {
        self.0.gather()
    }

    /// See [`Metric::write_results`].
    pub fn write_results(&self, path: &Path) -> Result<()> {
        self.0.write(path)
    }
}

trait Erased: Send + Sync {
    fn gather(&self) -> Box<dyn AnySums + '_>;
    fn scores(&self, encoded: &[Vec<u8>], loss: LossSum) -> Metrics;
    fn constant_scores(&self, encoded: &[Vec<u8>], loss: LossSum) -> Option<Metrics>;
    fn report(&self, encoded: &[Vec<u8>]) -> Details;
    fn write(&self, path: &Path) -> Result<()>;
}

pub(crate) trait AnySums {
    fn update(&mut self, inference: &Inference) -> Result<()>;
    fn encode(&self) -> Result<Vec<u8>>;
}

impl<M: Metric> AnySums for (&M, M::Sums) {
    fn update(&mut self, inference: &Inference) -> Result<()> {
        self.0.update(&mut self.1, inference)
    }

    fn encode(&self) -> Result<Vec<u8>> {
        rmp_serde::to_vec_named(&self.1).map_err(Error::internal)
    }
}

fn merged<M: Metric>(metric: &M, encoded: &[Vec<u8>]) -> M::Sums {
    let mut total = metric.start();
    for bytes in encoded {
        metric.merge(&mut total, rmp_serde::from_slice(bytes).expect("all workers score with the same metric"));
    }
    total
}

impl<M: Metric> Erased for M {
    fn gather(&self) -> Box<dyn AnySums + '_> {
        Box::new((self, self.start()))
    }

    fn scores(&self, encoded: &[Vec<u8>], loss: LossSum) -> Metrics {
        self.finish(&merged(self, encoded), loss)
    }

    fn constant_scores(&self, encoded: &[Vec<u8>], loss: LossSum) -> Option<Metrics> {
        self.constant(&merged(self, encoded), loss)
    }

    fn report(&self, encoded: &[Vec<u8>]) -> Details {
        self.details(merged(self, encoded))
    }

    fn write(&self, path: &Path) -> Result<()> {
        self.write_results(path)
    }
}
