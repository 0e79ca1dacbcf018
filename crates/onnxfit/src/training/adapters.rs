//! Whether a run trains adapters instead of the model's own weights.

use onnxfit_data::Rng;
use onnxfit_repair::Undo;
use onnxfit_runtime::memory::Bytes;
use onnxfit_tasks::{Adapted, Job};

use crate::{Result, TrainOptions};

const USUAL_RANK: usize = 16;
/// Full training holds so many copies of the weights: the optimizer's state, gradients, snapshots and a checkpoint.
const COPIES: usize = 14;
/// What the program, the loaders and the least activations take besides.
const OTHER_BYTES: usize = 256 << 20;

/// Adds adapters to the network if it is to have any, and gives their names. The `options` gain their rank.
pub(super) fn add(
    job: &Job,
    adapted: &mut Adapted,
    options: &mut TrainOptions,
    undo: &mut Undo,
) -> Result<Option<Vec<String>>> {
    let model = adapted.network.model();
    let full =
        COPIES * size_of::<f32>() * adapted.network.weights().iter().map(|weight| weight.ty.count()).sum::<usize>();
    let (need, limit) = (full + OTHER_BYTES, options.common.limit().share());
    match options.lora {
        Some(0) if undo.quantized.is_some() => {
            return Err(model.refusal("it is quantized, so only adapters can train, and --lora must be above 0"));
        }
        None if undo.quantized.is_some() => options.lora = Some(USUAL_RANK),
        None if adapted.model.may_default_to_adapters() && need > limit && options.freeze.is_none() => {
            let (need, limit) = (Bytes(need), Bytes(limit));
            tracing::info!("training every weight would take about {need}, and there is {limit}; --lora 0 tries that");
            options.lora = Some(USUAL_RANK);
        }
        None if adapted.model.may_default_to_adapters() => options.lora = Some(0),
        _ => {}
    }
    let Some(rank) = options.lora.filter(|&rank| rank > 0) else { return Ok(None) };
    let mut rng = Rng::keyed(&[job.request.seed, rank as u64]);
    let (model, names) =
        undo.add_adapters(model, (rank, &adapted.new_weights), || rng.uniform(-1.0, 1.0), &job.request.session)?;
    let kept = if undo.quantized.is_some() { "stay beside the quantised weights" } else { "are merged on saving" };
    let rank = model.stored(&names[0]).and_then(|half| half.dims.iter().min().copied()).unwrap_or_default();
    tracing::info!("lora: {} matrices get adapters of rank {rank}, which {kept}", names.len() / 2);
    adapted.network = adapted.network.with_model(model)?;
    Ok(Some(names))
}
