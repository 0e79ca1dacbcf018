//! The options of a run on many workers.

use std::time::Duration;

use onnxfit_data::Batch;
use onnxfit_tasks::Edition;
use onnxfit_train::{Launcher, Parallel, WorkerOptions, Workers};

use super::freezing::STEADY_BATCH;
use super::setup::Setup;
use crate::device::Usage;
use crate::options::Resolved;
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
    workers.fail(&Error::new(error.kind(), error).into());
}

/// Gives each of many workers its share of the machine.
pub(super) fn fill(options: &mut TrainOptions, workers: &Workers) {
    let worker = Some((workers.local_index(), workers.on_this_machine()));
    options.common.usage = Usage { worker, is_profiled: options.profile == Some(true) };
    if workers.count() > 1 {
        options.workers = Some(workers.count());
        options.parallel.get_or_insert_default();
        options.common.threads.get_or_insert(workers.cores());
        options.common.loader_threads.get_or_insert(workers.cores().div_ceil(4));
    }
}

/// The most samples that one worker learns from in one pass, if shares are `kept_steady` for BatchNorm.
pub(super) fn largest_part(resolved: &Resolved, kept_steady: bool) -> usize {
    let part = resolved.part_size();
    // A batch that is just too small for two steady shares goes to one worker whole.
    part.div_ceil(resolved.sharers()).max(if kept_steady { part.min(2 * STEADY_BATCH) } else { 1 })
}

/// Divides the batches among the workers, and gives samples for one worker's largest pass.
///
/// BatchNorm sees only a worker's own share. On a sample or two it would normalise away what tells them apart, so a
/// small batch goes to fewer workers.
pub(super) fn share_out(setup: &mut Setup, sample: Batch) -> Batch {
    let resolved = setup.resolved;
    let (count, batch_size) = (resolved.workers, resolved.hyperparameters.batch_size);
    let steady_share = STEADY_BATCH.saturating_mul(resolved.general.accumulate);
    let has_norms = resolved.sharers() > 1 && setup.learner.has_batch_statistics();
    let kept_steady = has_norms && resolved.edition > Edition::First && resolved.general.batchnorm != BatchNorm::Keep;
    if kept_steady {
        setup.loader.set_least_share(steady_share);
    }
    if let Some(threads) = setup.spelt_out.common.threads.filter(|_| count > 1) {
        let how = match resolved.parallel {
            Parallel::Hogwild => "updating shared weights (Hogwild)".into(),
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
    } else if batch_size < resolved.sharers() {
        tracing::warn!("{} workers have nothing to learn from; raise --batch-size", count - batch_size);
    } else if has_norms && is_thin {
        tracing::warn!(
            "BatchNorm sees only {} samples at a time on each worker; raise --batch-size, or pass --batchnorm freeze",
            batch_size / count / resolved.general.accumulate
        );
    }
    sample.slice(0..largest_part(&resolved, kept_steady))
}
