//! Deciding whether folded BatchNorm layers are put back, and on which samples.

use std::collections::HashSet;

use onnxfit_data::{Loader, NamedTensors};
use onnxfit_onnx::WeightKind;
use onnxfit_repair::{FoldedNorms, RepairKind, Search};
use onnxfit_tasks::{Adapted, Edition, Job, Network, registry};

use super::freezing::STEADY_BATCH;
use crate::{BatchNorm, Result};

const CALIBRATION_BATCH_SIZE: usize = 16;
/// Such a run is short. Each of its steps has a larger error in its statistics than these batches leave.
const BATCHES_AFTER_PROBE: usize = 6;
/// From this many values, weights that look fresh are so.
const SURELY_FRESH: usize = 1_000_000;

/// The layers to restore, if there are any and it would help with so many samples in each part of a batch.
pub(super) fn folded_norms(
    job: &Job,
    network: &Network,
    trainable: &[String],
    choice: BatchNorm,
    part_size: usize,
) -> Option<FoldedNorms> {
    let samples = part_size.min(network.fixed_batch().unwrap_or(usize::MAX));
    let search = match choice {
        _ if job.request.no_repair.contains(&RepairKind::Batchnorm) => return None,
        BatchNorm::Auto if samples >= STEADY_BATCH => Search::Likely,
        BatchNorm::Restore => Search::Eager,
        _ => return None,
    };
    let (model, mut trainable) = (network.model(), HashSet::<&str>::from_iter(trainable.iter().map(String::as_str)));
    let (head_weights, backbone) =
        registry::family(model).map(|family| (family.head_weights, family.backbone)).unwrap_or_default();
    head_weights.iter().for_each(|name| _ = trainable.remove(name.as_str()));
    let skipped = job.request.repairs_left_out();
    let find = |model, search| FoldedNorms::find(model, search, &skipped, |name| trainable.contains(name));
    // The BatchNorm layers of a head that onnxfit made say nothing about the backbone under it.
    let is_backbone_folded = backbone.as_ref().is_some_and(|backbone| find(backbone, search).repair().is_some());
    let norms = find(model, if is_backbone_folded { Search::Eager } else { search });
    let Some(repair) = norms.repair() else {
        if search == Search::Eager {
            tracing::warn!("--batchnorm restore finds no trained layer to put a BatchNorm after");
        }
        return None;
    };
    tracing::info!("repair: {repair}");
    Some(norms)
}

/// The names of the means of a network's BatchNormalization nodes.
pub(super) fn stored_means(network: &Network) -> HashSet<String> {
    let norms = network.model().graph().node.iter().filter(|node| node.is("BatchNormalization"));
    norms.filter_map(|node| node.input.get(3).cloned()).collect()
}

/// The inputs of the forward passes over which channels are measured.
pub(super) fn calibration(job: &Job, adapted: &Adapted, is_probed: bool) -> Result<Vec<NamedTensors>> {
    let order = job.request.loader(CALIBRATION_BATCH_SIZE).shuffle(true).threads(0).cache_size(0);
    let (mut loader, mut passes) = (Loader::new(job.part.reader(&adapted.encoding)?, order)?, Vec::new());
    let values: usize = adapted.network.weights().iter().map(|weight| weight.ty.count()).sum();
    let count = match job.is_trained {
        _ if is_probed => BATCHES_AFTER_PROBE,
        // Without its BatchNorm layers the signal dies out in a deep fresh network, and they would keep it dead.
        false if values >= SURELY_FRESH && job.request.edition >= Edition::Third => 0,
        is_trained => adapted.model.calibration_batches(is_trained),
    };
    for batch in loader.batches().take(count) {
        passes.extend(adapted.network.passes(&batch?)?);
    }
    Ok(passes)
}

/// The weights of the `restored` network that train: those that did in the `folded` one, and the new ones.
pub(super) fn trainable(folded: &Network, restored: &Network, trained: &[String]) -> Vec<String> {
    let trained: HashSet<&String> = trained.iter().collect();
    let weights = restored.weights().iter().filter(|weight| weight.kind == WeightKind::Trainable);
    let names = weights.map(|weight| weight.name.clone());
    names.filter(|name| trained.contains(name) || folded.model().stored(name).is_none()).collect()
}
