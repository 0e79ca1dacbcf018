//! Settling what trains and how, and readying the network for that.

use std::time::{Duration, Instant};

use onnxfit_tasks::defaults::{self, Choices, Facts, Hyperparameters};
use onnxfit_tasks::measure::{self, Budget};
use onnxfit_tasks::shared::scaling::standardised;
use onnxfit_tasks::{Adapted, Edition, Job, TrainConfig};
use onnxfit_train::Workers;

use super::{adapters, freezing, rates, restoring, timing};
use crate::options::Resolved;
use crate::{Augmentation, Result, TrainOptions};

/// The most that a linear probe takes of a time limit.
const PROBE_SHARE: f64 = 0.25;

/// The `options` gain what was measured and must be recorded. `started` is when the run's time began.
pub(super) fn configure(
    job: &Job,
    adapted: &mut Adapted,
    options: &mut TrainOptions,
    (workers, started): (&mut Workers, Instant),
) -> Result<(Resolved, TrainConfig)> {
    let (general, given, mut undo) = (options.general(), options.choices(), job.opened.undo.clone());
    let is_current = job.request.edition >= Edition::Third;
    let seconds = options.time_limit.filter(|&seconds| seconds > 0.0 && given.length.is_none());
    let adapters = adapters::add(job, adapted, options, &mut undo)?;
    let mut trainable = freezing::trainable(&adapted.network, job.opened, options, &adapted.new_weights)?;
    if let Some(adapters) = &adapters {
        trainable = freezing::with_adapters(adapted, job.opened, options, adapters, trainable)?;
    }
    let batch_size = defaults::batch_size(&given, adapted, &Facts::new(job, adapted, &trainable, false));
    let part_size = batch_size.div_ceil(general.accumulate);

    let budget = Budget {
        batch_size: part_size,
        given: options.linear_probe,
        samples: options.steps.map(|steps| steps.saturating_mul(batch_size as u64)),
        time: seconds.map(|seconds| Duration::from_secs_f64(PROBE_SHARE * seconds)),
    };
    // A text encoder's rate is far too low for a random head, whichever the optimizer.
    let is_usual = (given.is_tuned() || adapted.metadata.text.is_some()) && job.request.own.loss.is_none();
    let is_wanted = options.linear_probe.map_or(is_usual, |samples| samples > 0);
    let probed = if is_wanted { measure::probed(job, adapted, budget)? } else { None };
    let is_probed = probed.is_some();
    if let Some((network, samples)) = probed {
        (adapted.network, options.linear_probe) = (network, is_current.then_some(samples));
    }
    if given.is_tuned()
        && options.freeze.is_none()
        && adapters.is_none()
        && Facts::new(job, adapted, &trainable, is_probed).keeps_first_layers()
    {
        let frozen = freezing::first_layers(&adapted.network, &trainable);
        if !frozen.is_empty() {
            tracing::info!("frozen: {} tensors of the first layers; --unfreeze '*' trains them", frozen.len());
            options.freeze = Some(frozen);
            trainable = freezing::trainable(&adapted.network, job.opened, options, &adapted.new_weights)?;
        }
    }
    freezing::warn_if_nothing_thaws(&adapted.network, job.opened, options)?;
    let given_norms = restoring::stored_means(&adapted.network);

    let folded = || restoring::folded_norms(job, &adapted.network, &trainable, general.batchnorm, part_size);
    if let Some(norms) = adapters.is_none().then(folded).flatten() {
        let passes = restoring::calibration(job, adapted, is_probed)?;
        let restored = adapted.network.with_model(norms.restore(&passes, &job.request.device, &mut undo)?)?;
        trainable = restoring::trainable(&adapted.network, &restored, &trainable);
        adapted.network = restored;
    }
    let facts = Facts::new(job, adapted, &trainable, is_probed);
    let mut transforms = None;
    let mut resolve = |adapted: &Adapted, options: &TrainOptions, given: &Choices| -> Result<Resolved> {
        let mut chosen = Hyperparameters::resolve(given, adapted, &facts)?;
        if is_current && chosen.augment == Augmentation::Standard {
            let suitable = transforms.map_or_else(|| measure::suitable_transforms(job, adapted), Ok)?;
            chosen.augment = (*transforms.insert(suitable)).into();
        }
        Ok(options.resolved(chosen))
    };
    let mut resolved = resolve(adapted, options, &given)?;
    let Hyperparameters { standardize, optimizer, clip_norm, label_smoothing, .. } = resolved.hyperparameters;
    let (frozen_norms, seed) = (freezing::frozen_norms(adapted, &resolved, &trainable, job.is_trained), general.seed);
    if is_probed {
        let trains = |mean: &str| given_norms.contains(mean) && frozen_norms.iter().all(|frozen| frozen != mean);
        let batches = || restoring::calibration(job, adapted, is_probed);
        let model = onnxfit_repair::recentred(adapted.network.model(), trains, batches, &job.request.device)?;
        adapted.network = adapted.network.with_model(model)?;
    }
    if standardize {
        // A scale cannot be absorbed by one term of a sum.
        let absorbing = if adapters.is_some() { &adapted.new_weights } else { &trainable };
        adapted.network = standardised(job, adapted, absorbing, is_probed)?;
    }
    if let Some(size) = adapted.network.fixed_batch().filter(|&size| size != resolved.part_size()) {
        tracing::warn!("the model's batch size is fixed at {size}, so batches are gathered in parts of that size");
    }
    let lr_factors = rates::factors(adapted, &trainable, &resolved.hyperparameters)?;
    let own = job.request.own.clone();
    let config =
        TrainConfig { trainable, frozen_norms, optimizer, lr_factors, clip_norm, label_smoothing, seed, undo, own };
    if let Some(seconds) = seconds {
        timing::fit_length(job, adapted, (&resolved, &config), options, workers, (seconds, started))?;
        resolved = resolve(adapted, options, &options.choices())?;
    }
    Ok((resolved, config))
}
