//! The feature maps that a decoder reads: a convolutional network's, or a vision transformer's last tokens.

use onnxfit_data::ImagePipeline;
use onnxfit_graph::Builder;
use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_tensor::{DType, TensorType};

use crate::detect::{FeatureMap, Nodes, feature_maps, keep_only};
use crate::{Network, Result};

const FINEST_STRIDE: usize = 4;
/// A transformer may put a class token and some registers before its patches.
const MOST_OTHER_TOKENS: usize = 8;

pub(super) struct Backbone {
    /// Its outputs are the maps.
    pub model: Model,
    /// Finest first.
    pub maps: Vec<FeatureMap>,
    /// Whether it takes only the size of its own pipeline.
    pub is_transformer: bool,
}

fn values(model: &Model) -> usize {
    model.weights().iter().map(|weight| weight.ty.count()).sum()
}

impl Backbone {
    pub fn of(network: &Network, pipeline: &ImagePipeline) -> Result<Self> {
        let (model, mut maps) = (network.model(), feature_maps(network, pipeline)?);
        maps.drain(..maps.iter().rposition(|map| map.stride <= FINEST_STRIDE).unwrap_or(0));
        let cut = (!maps.is_empty()).then(|| keep_only(model.edit(), maps.iter().map(|map| &map.name))).transpose()?;
        // A transformer's only map is that of its first layer, before all that it has learnt.
        let is_shallow = |cut: &Model| {
            let products = model.graph().node.iter().filter(|node| node.is("MatMul")).count();
            maps.len() == 1 && products > 3 && 2 * values(cut) < values(model)
        };
        let found = match cut {
            Some(cut) if is_shallow(&cut) => Self::of_tokens(network, pipeline, &maps[0])?,
            cut => cut.map(|model| Self { model, maps, is_transformer: false }),
        };
        found.ok_or_else(|| model.refusal("it neither gives a class for each pixel nor has feature maps for a decoder"))
    }

    /// The last value with a token for each cell of the map of `patches`, as such a map.
    fn of_tokens(network: &Network, pipeline: &ImagePipeline, patches: &FeatureMap) -> Result<Option<Self>> {
        let (model, b) = (network.model(), Builder::new());
        let (input, samples) = (&model.inputs()[0], network.fixed_batch().unwrap_or(1));
        let dtype = input.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
        let images = b.input(&input.name, TensorType::new(dtype, [&[samples], &pipeline.shape()[..]].concat()))?;
        let trace = network.probe(&b, &[(&input.name, images)])?;
        let [_, channels, rows, columns] = b.shape(trace.value(&patches.name)?)[..] else { return Ok(None) };
        let count_of = |name: &str| match b.shape(trace.value(name).ok()?)[..] {
            [own, tokens, width] if (own, width) == (samples, channels) => Some(tokens),
            _ => None,
        };
        let holds_patches = |tokens: &usize| (0..=MOST_OTHER_TOKENS).any(|others| rows * columns + others == *tokens);
        let mut names = model.graph().node.iter().rev().filter_map(|node| node.writes().next());
        let last = names.find_map(|name| Some((name, count_of(name).filter(holds_patches)?)));
        // One with small patches merges them later, as Swin does.
        let Some((name, tokens)) = last.filter(|_| patches.stride > FINEST_STRIDE) else { return Ok(None) };

        let float = model.weights().iter().map(|weight| weight.ty.dtype).find(|dtype| dtype.is_float());
        let Some(editor) = model.edit_from_opset_11(float.unwrap_or(DType::F32))? else { return Ok(None) };
        let mut nodes = Nodes::new(editor, "tokens");
        let own = nodes.slice(name, 1, (tokens - rows * columns) as i64, tokens as i64);
        let by_channel = nodes.add(NodeProto::new("Transpose", &[&own], &[]).with("perm", vec![0_i64, 2, 1]));
        let mut map = patches.clone();
        map.name = nodes.reshape(&by_channel, &[0, channels as i64, rows as i64, columns as i64]);
        Ok(Some(Self { model: keep_only(nodes.editor, [&map.name])?, maps: vec![map], is_transformer: true }))
    }
}
