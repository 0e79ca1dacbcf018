//! Deciding whether folded BatchNorm layers are put back, and on which samples.

use std::collections::HashSet;

use onnxfit_data::{Encoding, Loader, NamedTensors, Part};
use onnxfit_onnx::WeightKind;
use onnxfit_repair::{FoldedNorms, RepairKind, Search};
use onnxfit_tasks::Network;
use onnxfit_tasks::detect::{Form, body, head_weights};

use super::freezing::STEADY_BATCH;
use crate::{BatchNorm, Result, Task, TrainOptions};

const CALIBRATION_BATCH_SIZE: usize = 16;
const CALIBRATION_BATCHES: usize = 16;
/// A detector's images are large, so each shows a channel at many places.
const DETECTOR_CALIBRATION_BATCHES: usize = 2;

/// The layers to restore, if there are any and it would help.
pub(super) fn folded_norms(
    network: &Network,
    trainable: &[String],
    options: &TrainOptions,
    batch_size: usize,
) -> Option<FoldedNorms> {
    let samples = batch_size.div_ceil(options.accumulate.unwrap_or(1)).min(network.fixed_batch().unwrap_or(usize::MAX));
    let search = match options.batchnorm.unwrap_or_default() {
        _ if options.common.skipped_repairs().contains(&RepairKind::Batchnorm) => return None,
        BatchNorm::Auto if samples >= STEADY_BATCH => Search::Likely,
        BatchNorm::Restore => Search::Eager,
        _ => return None,
    };
    let (model, mut trainable) = (network.model(), HashSet::<&str>::from_iter(trainable.iter().map(String::as_str)));
    head_weights(model).iter().for_each(|name| _ = trainable.remove(name.as_str()));
    let skipped = options.common.repairs_left_out();
    let find = |model, search| FoldedNorms::find(model, search, &skipped, |name| trainable.contains(name));
    // A pyramid's own BatchNorm layers say nothing about the backbone under it.
    let backbone = body(model).ok().filter(|_| Form::of(model) == Some(Form::Pyramid));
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

/// The inputs of the forward passes over which channels are measured. A fresh detector has none, and gets
/// new layers: its signal dies out long before its head.
pub(super) fn calibration(
    network: &Network,
    train: &Part,
    encoding: &Encoding,
    options: &TrainOptions,
    is_trained: bool,
) -> Result<Vec<NamedTensors>> {
    let batches = match options.common.task.is_some_and(Task::finds_objects) {
        false => CALIBRATION_BATCHES,
        true if is_trained => DETECTOR_CALIBRATION_BATCHES,
        true => 0,
    };
    let order = options.common.loader(CALIBRATION_BATCH_SIZE).shuffle(true).threads(0).cache_size(0);
    let mut passes = Vec::new();
    for batch in Loader::new(train.reader(encoding)?, order)?.batches().take(batches) {
        passes.extend(network.passes(&batch?)?);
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
