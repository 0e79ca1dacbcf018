//! Fitting a run's length to `--time-limit`, so that its schedule ends before the time does.

use std::time::Instant;

use onnxfit_data::Batch;
use onnxfit_tasks::{Adapted, Job, ModelLearner, TrainConfig};
use onnxfit_train::{Learner, Parallel, Step, Workers};

use super::setup::training_loader;
use super::workers::largest_part;
use crate::options::Resolved;
use crate::{Result, TrainOptions};

/// The part of the time that is planned for. The rest is for a machine that slows down, and for saving.
const PLANNED: f64 = 0.85;
/// Steps are timed for this part of the limit, up to so many seconds.
const TRIAL: (f64, f64) = (0.06, 5.0);
/// What the runner adds to a step, in seconds, and what workers do by waiting for each other, as a factor.
const OVERHEAD: (f64, f64) = (2e-5, 1.15);
/// Evaluations may take this part of the steps' time, and there are at most so many.
const EVALUATIONS: (f64, u64) = (0.15, 20);
/// A forward pass takes about this part of a step's time.
const FORWARD: f64 = 0.4;

/// Sets `--steps`, and `--eval-every` unless that is given, from a few steps of a learner that is then thrown away.
pub(super) fn fit_length(
    job: &Job,
    adapted: &Adapted,
    (resolved, config): (&Resolved, &TrainConfig),
    options: &mut TrainOptions,
    workers: &mut Workers,
    (limit, started): (f64, Instant),
) -> Result<()> {
    let mut step = seconds_per_step(job, adapted, resolved, config, (TRIAL.0 * limit).min(TRIAL.1))? + OVERHEAD.0;
    if workers.count() > 1 {
        step *= OVERHEAD.1 / if resolved.parallel == Parallel::Hogwild { workers.count() as f64 } else { 1.0 };
    }
    // A slow start may not use up all the time that there is to learn in.
    let left = (limit - started.elapsed().as_secs_f64()).max(limit / 2.0);
    let affordable = workers.least(PLANNED * left / step)?;

    let batch_size = resolved.hyperparameters.batch_size as u64;
    let evaluation = FORWARD * job.held_out as f64 / batch_size as f64;
    // The starting model is scored too.
    let affordable = (affordable - evaluation).max(affordable / 2.0);
    let steps = match options.eval_every {
        Some(0) => affordable - evaluation,
        Some(every) => affordable / (1.0 + evaluation / every as f64),
        None => {
            let epochs = affordable as u64 / job.part.len().div_ceil(batch_size);
            let count = ((EVALUATIONS.0 * affordable / evaluation) as u64).min(epochs).clamp(1, EVALUATIONS.1);
            let steps = (affordable - count as f64 * evaluation).max(affordable / 2.0);
            options.eval_every = Some((steps as u64).div_ceil(count).max(1));
            steps
        }
    };
    let steps = (steps.max(affordable / 2.0) as u64).max(1);
    tracing::info!("length: {steps} steps fit the time limit; a resume keeps to those");
    options.steps = Some(steps);
    Ok(())
}

/// Reading is timed too. Each worker takes its own share of a batch.
fn seconds_per_step(
    job: &Job,
    adapted: &Adapted,
    resolved: &Resolved,
    config: &TrainConfig,
    trial: f64,
) -> Result<f64> {
    let sample = job.request.sample(job.part, &adapted.encoding, largest_part(resolved, false))?;
    let mut learner = ModelLearner::new(adapted.clone(), config.clone(), &sample, job.request.main_session())?;
    let mut loader = training_loader(job, adapted, resolved)?;
    loader.set_worker(0, resolved.sharers())?;
    let mut take_step = |number: u64| -> Result<()> {
        let batch: Batch = loop {
            match tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::default(), || {
                loader.next_batch()
            })? {
                Some(batch) => break batch,
                None if number > 0 => continue,
                None => return Ok(()),
            }
        };
        let step = Step::new(number, 0.0, batch.len());
        match resolved.general.accumulate {
            _ if batch.is_empty() => {}
            1 if resolved.sharers() == 1 => drop(learner.step(&batch, &step)?),
            parts => {
                batch.split(parts).try_for_each(|part| learner.accumulate(&part, &step).map(drop))?;
                learner.apply(&step)?;
            }
        }
        Ok(())
    };
    // The first step compiles its plan.
    take_step(0)?;
    let (start, mut steps) = (Instant::now(), 0);
    while steps < 2 || start.elapsed().as_secs_f64() < trial {
        steps += 1;
        take_step(steps)?;
    }
    Ok(start.elapsed().as_secs_f64() / steps as f64)
}
