//! Fresh layers on a trained body, which is how most of these detectors start.

use std::collections::HashSet;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, WeightKind};
use onnxfit_repair::{FoldedNorms, RepairKind, Search, Undo};

use super::walk::{ancestors, input, output};
use crate::shared::pretrained::trained_matrices;
use crate::{Network, Request, Result};

/// Training may leave no sign in a matrix with fewer values.
const TELLING_VALUES: usize = 2048;

/// The weights that no trained layer depends on. Layers whose weights were `replaced` say nothing.
pub fn weights(network: &Network, replaced: &[String]) -> Result<Vec<String>> {
    let (model, matrices) = (network.model(), trained_matrices(network)?);
    let trained = matrices.iter().filter(|(weight, is_trained)| *is_trained && !replaced.contains(&weight.name));
    let layers = trained.flat_map(|(weight, _)| model.consumers(&weight.name)).map(output);
    let used = HashSet::<&str>::from_iter(ancestors(model, layers).into_iter().flat_map(NodeProto::reads));
    let mut fresh = Vec::from_iter(network.weights().iter().filter(|weight| !used.contains(&*weight.name)));
    fresh.retain(|weight| weight.kind == WeightKind::Trainable);
    let is_telling = fresh.iter().any(|weight| weight.ty.count() >= TELLING_VALUES && !replaced.contains(&weight.name));
    Ok(fresh.into_iter().filter(|_| is_telling).map(|weight| weight.name.clone()).collect())
}

/// Puts back each BatchNorm that was folded before any training, which left its layer a bias of zeros. Those layers
/// were drawn for it: without it the signal dies out in SSDlite's heads.
pub fn with_norms(model: &Model, request: &Request, undo: &mut Undo) -> Result<Model> {
    let is_zero = |name: &str| model.tensor(name).is_ok_and(|bias| bias.to_vec::<f32>().iter().all(|&x| x == 0.0));
    let layers = model.graph().node.iter().filter(|node| node.is("Conv") && is_zero(input(node, 2)));
    let fresh = HashSet::<&str>::from_iter(layers.flat_map(|node| [input(node, 1), input(node, 2)]));
    let skipped = request.repairs_left_out();
    let norms = FoldedNorms::find(model, Search::Likely, &skipped, |name| fresh.contains(name));
    match norms.repair().filter(|_| !skipped.contains(&RepairKind::Batchnorm)) {
        Some(repair) => {
            tracing::info!("repair: {repair}");
            norms.restore(&[], &request.session, undo)
        }
        None => Ok(model.clone()),
    }
}
