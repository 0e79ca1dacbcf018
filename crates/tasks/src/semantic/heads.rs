//! A segmenter's own last layers: that of its scored output, and those of its auxiliary outputs.

use std::collections::HashSet;

use onnxfit_data::{ImagePipeline, Layout};
use onnxfit_tensor::DType;

use crate::detect::Nodes;
use crate::shared::head::Head;
use crate::shared::maps::Map;
use crate::shared::network::Activation;
use crate::{Network, Result};

fn heads(network: &Network) -> Result<Vec<Head>> {
    Head::find(network).map(|head| vec![head]).or_else(|error| Head::of_branches(network).ok_or(error))
}

fn weights(network: &Network) -> Vec<String> {
    heads(network).iter().flatten().flat_map(Head::weights).collect()
}

fn map_of(network: &Network, pipeline: &ImagePipeline) -> Result<Option<Map>> {
    Map::of(network, pipeline, [pipeline.height, pipeline.width])
}

/// The other outputs that give the same classes from layers of their own, as torchvision's `aux` does.
pub(super) fn auxiliary(network: &Network, pipeline: &ImagePipeline) -> Result<Vec<String>> {
    let (channels, mut taken) = (map_of(network, pipeline)?.map(|map| map.channels), weights(network));
    let mut found = Vec::new();
    for output in network.model().outputs().into_iter().filter(|output| output.dtype.is_some_and(DType::is_float)) {
        let other = network.scoring(&output.name)?;
        let own = weights(&other);
        let is_alike = || map_of(&other, pipeline).is_ok_and(|map| map.map(|map| map.channels) == channels);
        if output.name != network.output() && own.iter().any(|name| !taken.contains(name)) && is_alike() {
            taken.extend(own);
            found.push(output.name);
        }
    }
    Ok(found)
}

/// An export for one size spells out the number of classes in each Resize after its head. Those now keep their input's.
fn with_any_channels(network: &Network) -> Result<Network> {
    let (model, heads) = (network.model(), weights(network));
    let (mut nodes, mut later) =
        (Nodes::new(model.edit(), "head"), HashSet::<&str>::from_iter(heads.iter().map(String::as_str)));
    for node in &model.graph().node {
        if !node.reads().iter().any(|name| later.contains(name)) {
            continue;
        }
        later.extend(node.writes());
        if let (true, [x, _, _, sizes]) = (node.is("Resize") && node.ints("axes").is_none(), &node.input[..])
            && !sizes.is_empty()
        {
            let own = nodes.op("Shape", &[x]);
            let (leading, sides) = (nodes.slice(&own, 0, 0, 2), nodes.slice(sizes, 0, 2, 4));
            let sizes = nodes.along("Concat", &[&leading, &sides], 0);
            nodes
                .editor
                .producer_mut(&node.output[0])
                .into_iter()
                .for_each(|resize| resize.input[3].clone_from(&sizes));
        }
    }
    network.with_model(nodes.editor.finish()?)
}

fn renewed(network: &Network, pipeline: &ImagePipeline, classes: usize, seed: u64) -> Result<Network> {
    let (old, mut network) = (map_of(network, pipeline)?, network.clone());
    let outputs = if classes == 2 && old.is_some_and(|map| map.channels == 1) { 1 } else { classes };
    for (head, branch) in heads(&network)?.iter().zip(0..) {
        network = head.replace(&network, outputs, seed.wrapping_add(branch))?;
    }
    let fitting = |network: &Network| map_of(network, pipeline).ok().flatten().filter(|map| map.channels == outputs);
    if fitting(&network).is_none() {
        network = with_any_channels(&network)?;
    }
    let map = fitting(&network).ok_or_else(|| {
        network
            .model()
            .refusal(format!("what follows its last layer cannot take {classes} classes; export it with that many"))
    })?;
    if network.activation() == Some(Activation::Sigmoid) && outputs > 1 {
        return network.with_activation((map.layout == Layout::Nchw).then_some(Activation::Softmax));
    }
    Ok(network)
}

/// The network with new last layers for so many classes, and the names of their weights.
pub(super) fn replace(
    network: &Network,
    pipeline: &ImagePipeline,
    classes: usize,
    seed: u64,
) -> Result<(Network, Vec<String>)> {
    let others = auxiliary(network, pipeline)?;
    let mut network = renewed(network, pipeline, classes, seed)?;
    let mut new_weights = weights(&network);
    for (name, number) in others.iter().zip(1_u64..) {
        let other = renewed(&network.scoring(name)?, pipeline, classes, seed.wrapping_add(number << 32));
        let whole = other.and_then(|other| Ok((other.scoring(network.output())?, weights(&other))));
        // The scored output may be made of this one, as U²-Net's is.
        match whole.ok().filter(|(whole, _)| map_of(whole, pipeline).is_ok()) {
            Some((whole, own)) => {
                network = whole;
                new_weights.extend(own);
            }
            None => tracing::warn!("the output `{name}` keeps its old classes"),
        }
    }
    Ok((network, new_weights))
}
