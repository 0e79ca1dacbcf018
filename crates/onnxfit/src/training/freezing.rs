//! Which weights train, and which normalisations keep their statistics.

use std::collections::{BTreeMap, HashSet};

use glob::Pattern;
use onnxfit_onnx::{Weight, WeightKind};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Adapted, Network};

use crate::options::Resolved;
use crate::{BatchNorm, Error, Result, TrainOptions};

/// With fewer samples than this, a batch's statistics are a worse guide than trained ones.
pub(super) const STEADY_BATCH: usize = 8;

/// The names of the weights that may train. Those of a new head always do.
pub(super) fn trainable(
    network: &Network,
    opened: &Opened,
    options: &TrainOptions,
    new_weights: &[String],
) -> Result<Vec<String>> {
    let (frozen, thawed) = (
        matching(network, &opened.aliases, "freeze", &options.freeze)?,
        matching(network, &opened.aliases, "unfreeze", &options.unfreeze)?,
    );
    let trains = |weight: &&Weight| {
        let name = &weight.name;
        let is_held = frozen.contains(name) || opened.fixed.contains_key(name);
        weight.kind == WeightKind::Trainable && (!is_held || thawed.contains(name) || new_weights.contains(name))
    };
    Ok(network.weights().iter().filter(trains).map(|weight| weight.name.clone()).collect())
}

/// Of the `trainable` weights, the adapters, a new head, and what `--unfreeze` names in a model of floats.
pub(super) fn with_adapters(
    adapted: &Adapted,
    opened: &Opened,
    options: &TrainOptions,
    adapters: &[String],
    mut trainable: Vec<String>,
) -> Result<Vec<String>> {
    let thawed = matching(&adapted.network, &opened.aliases, "unfreeze", &options.unfreeze)?;
    let added = HashSet::<&String>::from_iter(adapters.iter().chain(&adapted.new_weights));
    if let Some(name) = thawed.iter().filter(|name| !added.contains(*name) && opened.undo.quantized.is_some()).min() {
        return Err(Error::input(format!("--unfreeze matches `{name}`, but only a quantized model's adapters train")));
    }
    trainable.retain(|name| added.contains(name) || thawed.contains(name));
    Ok(trainable)
}

/// To be called once the weights that are frozen by default are among the `options`.
pub(super) fn warn_if_nothing_thaws(network: &Network, opened: &Opened, options: &TrainOptions) -> Result<()> {
    let thawed = matching(network, &opened.aliases, "unfreeze", &options.unfreeze)?;
    let trains_all = options.freeze.is_none() && options.lora.unwrap_or(0) == 0;
    if trains_all && !thawed.is_empty() && !thawed.iter().any(|&name| opened.fixed.contains_key(name)) {
        tracing::warn!("--unfreeze changes nothing without --freeze; to train only those weights, add --freeze '*'");
    }
    Ok(())
}

/// Those of these weights that the graph reads, in the order in which it first does.
pub(super) fn in_order<'a>(network: &'a Network, weights: &[String]) -> Vec<&'a str> {
    let mut left: HashSet<&str> = weights.iter().map(String::as_str).collect();
    network.model().graph().node.iter().flat_map(|node| node.reads()).filter(|name| left.remove(name)).collect()
}

/// Whether a weight of this shape is more than a scale or a bias.
pub(super) fn is_matrix(shape: &[usize]) -> bool {
    shape.iter().filter(|&&size| size > 1).count() > 1
}

/// Globs for the weights of the first quarter of a network's layers.
pub(super) fn first_layers(network: &Network, trainable: &[String]) -> Vec<String> {
    let matrices = network.weights().iter().filter(|weight| is_matrix(&weight.ty.shape));
    let (matrices, ordered) =
        (HashSet::<&str>::from_iter(matrices.map(|weight| &*weight.name)), in_order(network, trainable));
    let layers = Vec::from_iter((0..ordered.len()).filter(|&at| matrices.contains(ordered[at])));
    let end = layers.get(layers.len() / 4).copied().filter(|_| layers.len() >= 4).unwrap_or(0);
    ordered[..end].iter().map(|name| Pattern::escape(name)).collect()
}

/// The weights that a glob matches, by their own name, their alias, or the name of a node which reads them.
fn matching<'a>(
    network: &'a Network,
    aliases: &BTreeMap<String, String>,
    option: &str,
    globs: &Option<Vec<String>>,
) -> Result<HashSet<&'a String>> {
    let mut found = HashSet::new();
    for glob in globs.iter().flatten() {
        let pattern = Pattern::new(glob).map_err(|error| Error::input(format!("--{option} {glob}: {error}")))?;
        let fits = |name: &str| name == glob || pattern.matches(name);
        let matches = |name: &&String| {
            fits(name)
                || aliases.get(*name).is_some_and(|alias| fits(alias))
                || network.model().consumers(name).any(|node| fits(node.label()))
        };
        let mut names = network.weights().iter().map(|weight| &weight.name).filter(matches).peekable();
        if names.peek().is_none() {
            return Err(Error::input(format!("--{option} {glob} matches no weight; `onnxfit inspect` lists them")));
        }
        found.extend(names);
    }
    Ok(found)
}

/// The means of the BatchNormalization nodes that keep their stored statistics.
pub(super) fn frozen_norms(
    adapted: &Adapted,
    resolved: &Resolved,
    trainable: &[String],
    is_trained: bool,
) -> Vec<String> {
    let (Adapted { network, new_weights, .. }, part_size) = (adapted, resolved.part_size());
    let samples = network.fixed_batch().map_or(part_size, |fixed| fixed.min(part_size));
    let is_too_few = samples < if is_trained { STEADY_BATCH } else { 2 };
    let trainable: HashSet<&String> = trainable.iter().collect();
    let norms = network.model().graph().node.iter().filter(|node| node.is("BatchNormalization"));
    let frozen = Vec::from_iter(norms.filter_map(|node| {
        let [_, scale, _, mean, _] = &node.input[..] else { return None };
        let is_computed = network.model().producer(mean).is_some_and(|node| node.is("ReduceMean"));
        let is_frozen = match resolved.general.batchnorm {
            // These have no statistics to keep.
            _ if is_computed || new_weights.contains(scale) => false,
            BatchNorm::Auto => is_too_few || !trainable.contains(scale),
            BatchNorm::Restore => samples < 2 || !trainable.contains(scale),
            BatchNorm::Keep => false,
            BatchNorm::Freeze => true,
        };
        is_frozen.then(|| mean.clone())
    }));
    if !frozen.is_empty() {
        tracing::info!("batchnorm: {} layers keep their stored statistics", frozen.len());
    }
    frozen
}
