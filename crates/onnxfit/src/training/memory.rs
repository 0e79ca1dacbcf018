//! Fitting a run into its memory limit, before the first step. Nothing that is decided here changes a result.
//!
//! What lasts is counted: weights, the optimizer, snapshots and the loaders. The rest of the limit is a budget in which
//! steps, evaluations and the writing of models take turns if they must, and to which steps shrink by recomputation.

use onnxfit_data::{Batch, Loader};
use onnxfit_runtime::memory::{
    Bytes, MemoryLimit, addressable_bytes, available_bytes, release_free_pages, resident_bytes,
};
use onnxfit_tasks::shared::text::TOKEN_PREFIX;
use onnxfit_train::{Launcher, Learner, Parallel, Workers};

use super::setup::Setup;
use crate::{Result, Tensor, TrainOptions};

/// How the main worker tells those that it starts what was free before any of them took its share.
const FREE_VARIABLE: &str = "ONNXFIT_WORKERS_MEMORY";
const ADVICE: &str = "lower --batch-size, --image-size or --max-length, cut batches into parts with --accumulate, train \
    fewer weights with --freeze or --lora, use fewer --workers or --threads, or raise --memory-limit";
/// Loaders that would take more than one part in so many of the room give way before activations do.
const PARTS_PER_LOADERS: usize = 4;

/// The memory that is free for all of this machine's workers, and a launcher that passes that on.
pub(super) fn free_at_start(launcher: Launcher) -> (usize, Launcher) {
    let free = std::env::var(FREE_VARIABLE).ok().and_then(|bytes| bytes.parse().ok()).unwrap_or_else(available_bytes);
    (free, launcher.env(FREE_VARIABLE, free.to_string()))
}

/// Gives each worker on this machine an equal share of the limit.
pub(super) fn share(options: &mut TrainOptions, workers: &Workers, free: usize) {
    let processes = workers.on_this_machine();
    let bytes = options.common.memory_limit.unwrap_or_else(|| free.min(addressable_bytes().saturating_mul(processes)));
    options.common.shared_limit = Some(MemoryLimit { bytes: Some(bytes), processes, advice: ADVICE });
}

/// The copies of the weights that come with the first steps, besides what the process holds already.
fn copies(setup: &Setup, accumulates: bool) -> usize {
    let (sizes, is_scored) = (setup.learner.footprint(), !setup.validation.is_empty());
    // The last good model, the one that is on trial, and one that is being scored.
    let snapshots = 2 + usize::from(is_scored);
    // The learner's own, once it writes them; gradients' sums; the average and its snapshot; Hogwild's shared weights
    // and each worker's older copy.
    let others = 1
        + usize::from(accumulates)
        + 2 * usize::from(setup.resolved.general.ema > 0.0)
        + 2 * usize::from(setup.resolved.parallel == Parallel::Hogwild);
    // With frozen weights, it holds the best model's too.
    let checkpoint =
        sizes.optimizer + (1 + usize::from(is_scored && setup.learner.has_frozen_weights())) * sizes.changing;
    sizes.optimizer + (snapshots + others) * sizes.changing + checkpoint
}

/// `part`, or for texts a stand-in that is as long as any batch will be.
///
/// The data is read for its longest text only if one of the greatest length allowed would take much of `room`.
fn longest(setup: &mut Setup, part: Batch, accumulates: bool, room: usize) -> Result<Batch> {
    let Some(most) = setup.learner.max_tokens() else { return Ok(part) };
    let of_length = |tokens: usize| {
        let padded = |(name, tensor): &(String, Tensor)| {
            let is_input = tensor.shape().len() == 2 && part.inputs().any(|(input, _)| input == name);
            if !is_input && !name.starts_with(TOKEN_PREFIX) {
                return (name.clone(), tensor.clone());
            }
            let mut shape = tensor.shape().to_vec();
            shape[1] = tokens.max(shape[1]);
            (name.clone(), Tensor::zeros(tensor.dtype(), shape))
        };
        Batch::new(part.tensors().iter().map(padded))
    };
    let greatest = of_length(most)?;
    if setup.learner.step_memory(&greatest, accumulates, usize::MAX)?.bytes <= room / 2 {
        return Ok(greatest);
    }
    let loaders = setup.validation.iter().map(|(_, data)| data).chain([&setup.loader]);
    Ok(of_length(loaders.map(Loader::longest_sample).max().unwrap_or(most).min(most))?)
}

/// Settles the run's budget, or refuses the run. `part` is what a worker learns from in one pass.
pub(super) fn fit(setup: &mut Setup, part: Batch) -> Result<()> {
    let (limit, parts) = (setup.spelt_out.common.limit(), setup.resolved.general.accumulate);
    let is_synchronous = setup.resolved.sharers() > 1;
    let accumulates = parts > 1 || is_synchronous || setup.learner.must_accumulate(part.len());
    let copies = copies(setup, accumulates);
    let part = longest(setup, part, accumulates, limit.share().saturating_sub(resident_bytes() + copies))?;
    let plain = setup.learner.step_memory(&part, accumulates, usize::MAX)?;
    let part_bytes: usize = part.tensors().iter().map(|(_, tensor)| tensor.bytes().len()).sum();
    let (sample_bytes, batch_bytes) = (part_bytes / part.len(), part_bytes * parts);
    release_free_pages();
    // Cutting a part out of a batch copies it twice.
    let in_use = batch_bytes + if parts > 1 { 2 * part_bytes } else { 0 };
    let process = resident_bytes().saturating_sub(part_bytes) + setup.spelt_out.common.slack_bytes();
    let room = limit.share().saturating_sub(process + copies + in_use);
    let sizes = setup.learner.footprint();

    let mut is_economical = false;
    loop {
        // A validation loader keeps its last batch for the next evaluation, unless it has no cache.
        let (kept, passing) = if is_economical { (0, part_bytes) } else { (part_bytes, 0) };
        let of_validation = setup
            .validation
            .iter()
            .map(|(_, data)| data.held_bytes(sample_bytes, part_bytes, setup.decoding_bytes) + kept);
        let loaders =
            setup.loader.held_bytes(sample_bytes, batch_bytes, setup.decoding_bytes) + of_validation.sum::<usize>();
        let (budget, scoring) = (room.saturating_sub(loaders), passing);
        let step =
            if plain.bytes <= budget / 2 { plain } else { setup.learner.step_memory(&part, accumulates, budget)? };
        let evaluation = if setup.validation.is_empty() { 0 } else { scoring + step.forward_bytes };
        let turns = step.bytes.max(evaluation).max(sizes.saving);
        let outside = process + copies + in_use + loaders;
        if turns <= budget && (is_economical || step.overhead == 0.0 || loaders <= room / PARTS_PER_LOADERS) {
            if step.overhead > 0.0 {
                let (wanted, limit) = (Bytes(plain.bytes), Bytes(limit.share() * limit.processes));
                let (taken, percent) = (Bytes(step.bytes), (100.0 * step.overhead).ceil());
                tracing::info!(
                    "memory: to stay within {limit}, steps recompute activations and take {taken} instead of {wanted}, \
                     for about {percent}% more work"
                );
            }
            setup.learner.memory_budget().settle(limit, outside);
            setup.learner.set_scoring_bytes(scoring);
            return Ok(());
        } else if is_economical {
            let need = outside + turns;
            let shares = [turns, process + copies, in_use + loaders].map(|bytes| Bytes(bytes * limit.processes));
            let [turns, weights, data] = shares;
            let detail =
                format!(" ({turns} to compute in, {weights} for the program and the weights, {data} for data)");
            return Err(limit.refusal(need, &detail));
        }
        is_economical = true;
        setup.loader.economise();
        setup.validation.iter_mut().for_each(|(_, data)| data.economise());
    }
}
