//! Finding the feature maps of a convolutional network.

use std::collections::{BTreeMap, HashMap, HashSet};

use onnxfit_data::{ImagePipeline, Layout};
use onnxfit_graph::Builder;
use onnxfit_objects::Level;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model, Trace};
use onnxfit_tensor::{DType, TensorType};

use super::pyramid;
use super::surgery::keep_only;
use crate::{Network, Result};

/// A side at which the deepest map of a model that takes any size still has several cells.
const PROBED_SIDE: usize = 256;
/// Layers up to this stride see little but edges and colours.
const STEM_STRIDE: usize = 4;

/// The value that sums up a network's work at one resolution.
#[derive(Clone, Debug)]
pub(crate) struct FeatureMap {
    pub name: String,
    pub channels: usize,
    pub stride: usize,
    /// Whether all that follows depends on the image through it alone.
    is_gateway: bool,
}

/// Traces a network for images of a pipeline, to look at shapes.
pub(super) fn probe<R>(
    network: &Network,
    pipeline: &ImagePipeline,
    look: impl FnOnce(&Builder, &Trace<'_>) -> Result<R>,
) -> Result<R> {
    let (b, input) = (Builder::new(), &network.model().inputs()[0]);
    let shape = [&[network.fixed_batch().unwrap_or(1)], &pipeline.shape()[..]].concat();
    let dtype = input.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
    let images = b.input(&input.name, TensorType::new(dtype, shape))?;
    look(&b, &network.probe(&b, &[(&input.name, images)])?)
}

/// The positions of the height and the width among the axes of a batch.
pub(super) fn side_axes(layout: Layout) -> [usize; 2] {
    if layout == Layout::Nchw { [2, 3] } else { [1, 2] }
}

/// One map for each stride, finest first: the last through which everything passes, or else just the last.
pub(crate) fn feature_maps(network: &Network, pipeline: &ImagePipeline) -> Result<Vec<FeatureMap>> {
    let (model, mut pipeline) = (network.model(), pipeline.clone());
    let input = &model.inputs()[0];
    let Some(dims @ [_, _, _, _]) = input.shape.as_deref() else {
        return Err(model.refusal(format!("its input `{}` is {input}, and not a batch of images", input.name)));
    };
    let size = side_axes(pipeline.layout).map(|axis| Dim::fixed(&dims[axis]).unwrap_or(PROBED_SIDE));
    [pipeline.height, pipeline.width] = size;
    probe(network, &pipeline, |b, trace| {
        let (mut maps, mut latest) = (BTreeMap::<usize, FeatureMap>::new(), Vec::new());
        for (node, is_gateway) in data_flow(model, &input.name) {
            // What cannot be traced from an image alone lies past the feature maps.
            let Some(Ok(value)) = node.writes().next().map(|name| trace.value(name)) else { break };
            let [_, channels, rows, columns] = b.shape(value)[..] else { continue };
            if node.is_any(&["Conv", "MaxPool", "AveragePool"]) && rows * columns > 1 {
                latest = vec![rows, columns];
            }
            let stride = Level::stride_between(size, [rows, columns]);
            let is_better = is_gateway || maps.get(&stride).is_none_or(|known| !known.is_gateway);
            if latest == [rows, columns] && b.dtype(value).is_float() && is_better {
                maps.insert(stride, FeatureMap { name: node.output[0].clone(), channels, stride, is_gateway });
            }
        }
        Ok(maps.into_values().collect())
    })
}

/// The nodes that read the values of an input, however indirectly, each with whether its output is then the only such
/// value that is still needed.
fn data_flow<'a>(model: &'a Model, input: &'a str) -> Vec<(&'a NodeProto, bool)> {
    let nodes = || model.graph().node.iter().filter(|node| !node.is("Shape")).enumerate();
    let mut last_reader: HashMap<&str, usize> = HashMap::new();
    nodes().for_each(|(position, node)| last_reader.extend(node.reads().into_iter().map(|name| (name, position))));
    last_reader.extend(model.graph().output.iter().map(|output| (output.name.as_str(), usize::MAX)));
    let (mut needed, mut flow) = (HashSet::from([input]), Vec::new());
    for (position, node) in nodes() {
        if node.reads().iter().any(|name| needed.contains(name)) {
            needed.extend(node.writes());
            needed.retain(|name| last_reader.get(name).is_some_and(|&last| last > position));
            flow.push((node, needed.len() == 1 && node.writes().take(1).any(|name| needed.contains(name))));
        }
    }
    flow
}

/// The weights of a deep network's first layers. They take much of a step's time, and have little to learn.
pub fn stem_weights(network: &Network, pipeline: &ImagePipeline) -> Result<Vec<String>> {
    let maps = feature_maps(network, pipeline)?;
    let is_deep = maps.iter().any(|map| map.stride >= 4 * STEM_STRIDE);
    let Some(end) = maps.iter().rfind(|map| is_deep && map.is_gateway && map.stride <= STEM_STRIDE) else {
        return Ok(Vec::new());
    };
    let stem = keep_only(network.model().edit(), [&end.name])?;
    let names = network.weights().iter().map(|weight| weight.name.clone());
    Ok(names.filter(|name| stem.stored(name).is_some()).collect())
}

/// The part of a detector that its user brought: all of it, unless onnxfit has put a pyramid on it.
pub fn body(model: &Model) -> Result<Model> {
    match &pyramid::inputs(model)[..] {
        [] => Ok(model.clone()),
        maps => keep_only(model.edit(), maps.iter().copied()),
    }
}
