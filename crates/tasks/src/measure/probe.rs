//! Starting a new head as the linear probe of a trained network.
//!
//! A random head spends much of a short run catching up, and its gradients meanwhile distort the features that it is
//! to read. This is LP-FT, of Kumar and others, "Fine-Tuning can Distort Pretrained Features" (2022).

use std::time::{Duration, Instant};

use super::features::Extractor;
use super::linear::LinearModel;
use super::{order, sample};
use crate::{Adapted, Job, Network, Result};

/// So many samples for each output, within bounds. With more data than that, fine-tuning has time to do the rest.
const SAMPLES: (usize, usize, usize) = (32, 1024, 8192);
/// Even the shortest run fits its head to this many.
const LEAST_SAMPLES: usize = 128;
/// The largest head that is fitted, in values. L-BFGS holds about thirty times as many.
const MAX_VALUES: usize = 1 << 22;

/// What a run can spend on its probe.
#[derive(Clone, Copy)]
pub struct Budget {
    /// The samples in one forward pass.
    pub batch_size: usize,
    /// The samples to fit to, if that was given.
    pub given: Option<usize>,
    /// The samples that the whole run will see, if that was given.
    pub samples: Option<u64>,
    /// The time, if the run's length is to be fitted to that.
    pub time: Option<Duration>,
}

/// The network with its new head fitted to frozen features, if it has such a head. Also gives the number of samples that
/// would fit it the same.
pub fn probed(job: &Job, adapted: &Adapted, budget: Budget) -> Result<Option<(Network, usize)>> {
    let Adapted { network, new_weights, preprocessing, encoding, .. } = adapted;
    if !job.is_trained || new_weights.is_empty() {
        return Ok(None);
    }
    let Some(mut extractor) = Extractor::new(job, adapted)? else { return Ok(None) };
    let head = extractor.head.clone();
    if head.weights() != *new_weights || head.inputs() * head.outputs() > MAX_VALUES {
        return Ok(None);
    }
    let count = (SAMPLES.0 * head.outputs()).clamp(SAMPLES.1, SAMPLES.2);
    let count = budget.samples.map_or(count, |seen| (seen.min(count as u64) as usize).max(LEAST_SAMPLES));
    let (start, order) = (Instant::now(), preprocessing.bucketed(order(job, budget.batch_size)));
    let (time, mut taken) = (budget.time.filter(|_| budget.given.is_none()), 0);
    let batches = sample(job, encoding, order, budget.given.unwrap_or(count))?.take_while(|_| {
        let has_time = taken < LEAST_SAMPLES / 4 || time.is_none_or(|time| start.elapsed() < time);
        taken += if has_time { budget.batch_size } else { 0 };
        has_time
    });
    let Some(features) = extractor.run(batches)? else { return Ok(None) };
    drop(extractor);
    let count = features.rows.shape()[0];
    let Some(mut model) = LinearModel::new(job, adapted, features, head.has_bias())? else { return Ok(None) };
    let validated = model.cross_validate()?;
    let (rows, biases) = model.finish(validated)?;
    tracing::info!("head: starts as a linear probe, fitted to the frozen features of {count} samples");
    Ok(Some((head.with_values(network, &rows, &biases)?, budget.given.unwrap_or(taken))))
}
