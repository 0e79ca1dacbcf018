//! The options of a run on many workers.

use std::time::Duration;

use onnxfit_data::Batch;
use onnxfit_train::{Launcher, Parallel, WorkerOptions, Workers};

use super::freezing::STEADY_BATCH;
use super::setup::Setup;
use crate::options::Edition;
use crate::{BatchNorm, Error, Result, TrainOptions};

/// With no options, this only joins the workers that the process was started as one of.
pub(super) fn start(options: Option<&TrainOptions>, launcher: Launcher) -> Result<Workers> {
    let mut wanted = WorkerOptions::new(1);
    wanted.launcher = launcher;
    if let Some(options) = options {
        wanted.count = options.workers.unwrap_or(1);
        wanted.parallel = options.parallel.unwrap_or_default();
        if let Some(seconds) = options.worker_timeout {
            wanted.timeout = if seconds > 0.0 { Duration::from_secs_f64(seconds) } else { Duration::MAX };
        }
    }
    Ok(Workers::start(wanted)?)
}

pub(super) fn fail(workers: &mut Workers, error: &Error) {
    let of_its_kind = if error.is_bad_input() { onnxfit_train::Error::input } else { onnxfit_train::Error::other };
    workers.fail(&of_its_kind(error.to_string()));
}

/// Gives each of many workers its share of the machine.
pub(super) fn fill(options: &mut TrainOptions, workers: &Workers) {
    if workers.count() > 1 {
        options.workers = Some(workers.count());
        options.parallel.get_or_insert_default();
        options.common.threads.get_or_insert(workers.cores());
        options.common.loader_threads.get_or_insert(workers.cores().div_ceil(4));
    }
}

/// The workers among which each batch is divided.
fn sharers(options: &TrainOptions) -> usize {
    options.workers.filter(|_| options.parallel != Some(Parallel::Hogwild)).unwrap_or(1)
}

/// The most samples that one worker learns from in one pass, if shares are `kept_steady` for BatchNorm.
pub(super) fn largest_part(options: &TrainOptions, kept_steady: bool) -> usize {
    let part = options.common.batch_size.unwrap_or(1).div_ceil(options.accumulate.unwrap_or(1));
    // A batch that is just too small for two steady shares goes to one worker whole.
    part.div_ceil(sharers(options)).max(if kept_steady { part.min(2 * STEADY_BATCH) } else { 1 })
}

/// Divides the batches among the workers, and gives samples for one worker's largest pass.
///
/// BatchNorm sees only a worker's own share. On a sample or two it would normalise away what tells them apart, so a
/// small batch goes to fewer workers.
pub(super) fn share_out(options: &TrainOptions, workers: &Workers, setup: &mut Setup) -> Batch {
    let (count, batch_size) = (workers.count(), options.common.batch_size.unwrap_or_default());
    let steady_share = STEADY_BATCH.saturating_mul(options.accumulate.unwrap_or(1));
    let has_norms = sharers(options) > 1 && setup.learner.has_batch_statistics();
    let kept_steady =
        has_norms && options.common.edition > Edition::First && options.batchnorm != Some(BatchNorm::Keep);
    if kept_steady {
        setup.loader.set_least_share(steady_share);
    }
    if let Some(threads) = options.common.threads.filter(|_| count > 1) {
        let how = match options.parallel {
            Some(Parallel::Hogwild) => "updating shared weights (Hogwild)".into(),
            _ => format!("sharing each batch of {batch_size}"),
        };
        tracing::info!("workers: {count}, with --threads {threads} each, {how}");
    }
    let is_thin = batch_size / count < steady_share;
    if kept_steady && is_thin {
        let (busy, enough) = ((batch_size / steady_share).max(1), steady_share.saturating_mul(count));
        tracing::warn!(
            "only {busy} of the {count} workers learn from each batch, since BatchNorm needs {STEADY_BATCH} samples \
             at a time; --batch-size {enough} would use them all"
        );
    } else if batch_size < sharers(options) {
        tracing::warn!("{} workers have nothing to learn from; raise --batch-size", count - batch_size);
    } else if has_norms && is_thin {
        tracing::warn!(
            "BatchNorm sees only {} samples at a time on each worker; raise --batch-size, or pass --batchnorm freeze",
            batch_size / count / options.accumulate.unwrap_or(1)
        );
    }
    setup.sample.take().expect("a setup has a sample").slice(0..largest_part(options, kept_steady))
}
