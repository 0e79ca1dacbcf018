//! Telling an output that holds features from one that a head has computed.

use std::collections::{BTreeSet, HashSet};

use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;

use crate::Network;
use crate::shared::feed::without_ones;
use crate::shared::head::{CLASS_BLIND, Layer, PICKING};
use crate::shared::network::{RELABELLING, permutation};

/// How exporters name features.
const NAMES: [&str; 5] = ["hidden", "embed", "feature", "pooler", "latent"];
const DENSE: [&str; 5] = ["Gemm", "MatMul", "Einsum", "FusedGemm", "FusedMatMul"];
const CONVOLUTIONS: [&str; 3] = ["Conv", "ConvTranspose", "FusedConv"];
/// What no head is followed by.
const NORMS_AND_CELLS: [&str; 12] = [
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization",
    "EmbedLayerNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LpNormalization",
    "LSTM",
    "GRU",
    "RNN",
    "Attention",
];
const ACTIVATIONS: [&str; 11] =
    ["Relu", "Tanh", "Clip", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "HardSwish", "Mish", "Swish"];
const GATES: [&str; 5] = ["Sigmoid", "HardSigmoid", "Erf", "Tanh", "Clip"];
const POOLING: [&str; 3] = ["MaxPool", "ReduceMax", "ReduceSum"];
/// The widths of layers are round, and numbers of classes rarely are.
const ROUND: usize = 16;
/// More nodes than stand between any head and its output.
const MAX_TAIL: usize = 48;

/// An output that holds features.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hidden {
    /// The axis of one sample's output that runs over the features.
    pub axis: usize,
    /// If not, the output may also be that of an unusual head.
    pub is_certain: bool,
    /// Whether it ends as a head does, so that it is one if it has an output for each class.
    pub ends_like_head: bool,
}

impl Hidden {
    pub const VECTOR: Self = Self { axis: 0, is_certain: true, ends_like_head: false };

    /// `shape` is that of one sample's output.
    pub fn of(network: &Network, shape: &[usize]) -> Option<Self> {
        let model = network.model();
        let is_plain = network.activation().is_some() || network.weights().is_empty();
        if is_plain || without_ones(shape).is_empty() {
            return None;
        }
        let axis = feature_axis(model, network.output(), shape);
        let is_round = shape[axis].is_multiple_of(ROUND);
        let passes = |node: &NodeProto| {
            let is_blind = [&CLASS_BLIND[..], &RELABELLING, &PICKING, &POOLING].iter().any(|kind| node.is_any(kind));
            !node.is_any(&ACTIVATIONS) && (is_blind || is_affine(model, node))
        };
        let path = Vec::from_iter(chain(model, network.output()));
        let (at, end) = path.iter().enumerate().find(|(_, node)| !passes(node))?;
        // SqueezeNet's head is a pointwise convolution, a Relu and a pool.
        let is_pointwise = |layer: Layer| layer.weight.ty.shape.len() > 2 && layer.inputs() == layer.weight.ty.shape[1];
        let is_squeezed = end.is("Relu")
            && path[..at].iter().any(|node| node.op_type.contains("Pool") || node.is("ReduceMean"))
            && Layer::before(model, &end.input[0], |_| false).is_some_and(is_pointwise);
        let ends_like_head = is_squeezed || Layer::of(model, end).is_some();
        let is_certain = if is_named(network.output()) || is_normalisation(model, end) {
            true
        } else if is_squeezed && !is_round {
            return None;
        } else if is_activation(model, end) {
            is_round
        } else if last_layers(network).is_empty() {
            false
        } else {
            return None;
        };
        Some(Self { axis, is_certain, ends_like_head })
    }

    /// A backbone may end in a bare layer. Only a target with no positions tells its map from a segmenter's.
    pub fn of_wide_map(network: &Network, shape: &[usize]) -> Option<Self> {
        (shape.len() > 1 && network.activation().is_none()).then_some(())?;
        let axis = feature_axis(network.model(), network.output(), shape);
        let is_wide = shape[axis].is_multiple_of(ROUND) && without_ones(shape).len() > 1;
        is_wide.then_some(Self { axis, is_certain: false, ends_like_head: true })
    }

    /// The output's shape without the features.
    pub fn positions(self, output: &[usize]) -> Vec<usize> {
        [&output[..self.axis], &output[self.axis + 1..]].concat()
    }

    /// How many values a target of this shape has at each of the output's positions, if it has those positions.
    pub fn at_each_position(self, target: &[usize], output: &[usize]) -> Option<usize> {
        let (mut target, positions) = (without_ones(target), without_ones(&self.positions(output)));
        let has_more = target.len() == positions.len() + 1;
        let each = if has_more { target.remove(if self.axis == 0 { 0 } else { positions.len() }) } else { 1 };
        (target == positions).then_some(each)
    }

    /// Whether the output could be an unusual head, of whose classes the data has only some.
    pub fn could_include(self, outputs: usize, output: &[usize]) -> bool {
        !self.is_certain && !output[self.axis].is_multiple_of(ROUND) && outputs < output[self.axis]
    }

    /// Whether the features are as many as a head's outputs.
    pub fn could_be(self, outputs: usize, output: &[usize]) -> bool {
        output[self.axis] == outputs
    }
}

fn is_fixed(model: &Model, name: &str) -> bool {
    model.stored(name).is_some() || model.producer(name).is_some_and(|node| node.is("Constant"))
}

/// The nodes before a value, along the first computed input of each.
fn chain<'a>(model: &'a Model, value: &str) -> impl Iterator<Item = &'a NodeProto> + use<'a> {
    let before = |node: &&'a NodeProto| match node.is_any(&PICKING) {
        true => model.producer(node.input.first()?),
        false => model.producer(node.input.iter().find(|name| !is_fixed(model, name))?),
    };
    std::iter::successors(model.producer(value), before).take(MAX_TAIL)
}

fn is_affine(model: &Model, node: &NodeProto) -> bool {
    let is_arithmetic =
        node.is_any(&["Add", "Sub", "Mul", "Div"]) && node.input.iter().any(|name| is_fixed(model, name));
    is_arithmetic || node.is("BatchNormalization")
}

fn is_named(output: &str) -> bool {
    NAMES.iter().any(|word| output.to_lowercase().contains(word))
}

/// SiLU, GELU, HardSwish and Mish are often spelt as a product with a gate.
fn is_activation(model: &Model, node: &NodeProto) -> bool {
    let is_gate = |name: &String| chain(model, name).take(4).any(|node| node.is_any(&GATES));
    let is_product = node.is("Mul") && !node.input.iter().any(|name| is_fixed(model, name));
    node.is_any(&ACTIVATIONS) || (is_product && node.input.iter().any(is_gate))
}

fn is_root(model: &Model, name: &str) -> bool {
    chain(model, name).take(4).any(|node| node.is_any(&["Sqrt", "ReduceL2"]))
}

/// A cosine head divides its products by the length of the features, and not by their own.
fn is_cosine(model: &Model, node: &NodeProto) -> bool {
    let ([products, length], true) = (&node.input[..], node.is("Div")) else { return false };
    model.producer(products).is_some_and(|layer| layer.is_any(&DENSE))
        && is_root(model, length)
        && !chain(model, length).any(|node| node.input.contains(products))
}

/// A norm that is spelt out divides by a root or a length.
fn is_normalisation(model: &Model, node: &NodeProto) -> bool {
    let divides = node.is_any(&["Div", "Mul"]) && node.input.iter().any(|name| is_root(model, name));
    NORMS_AND_CELLS.contains(&node.op_type.as_str()) || (divides && !is_cosine(model, node))
}

/// Whether an output is features, or a digest of scores, that a model gives besides its answers.
pub(crate) fn is_by_product(model: &Model, output: &str) -> bool {
    let path = Vec::from_iter(chain(model, output).filter(|node| !node.is_any(&RELABELLING)));
    let Some(source) = path.first() else { return false };
    let is_output = |name: &String| model.graph().output.iter().any(|other| other.name == *name);
    let is_digest =
        source.is_any(&["ReduceMax", "TopK"]) && path.iter().take(2).any(|node| node.input.iter().any(is_output));
    let feeds_layer = model.consumers(output).any(|node| Layer::of(model, node).is_some());
    let is_lone_head = model.consumers(output).next().is_none() && Layer::before(model, output, |_| false).is_some();
    is_digest || (is_named(output) && !is_lone_head) || (feeds_layer && is_activation(model, source))
}

/// Whether an output comes straight from a head.
pub(crate) fn is_answer(model: &Model, output: &str) -> bool {
    let passes = |node: &NodeProto| node.is_any(&RELABELLING) || node.is_any(&["Softmax", "LogSoftmax", "Sigmoid"]);
    !is_named(output) && Layer::before(model, output, passes).is_some()
}

fn feature_axis(model: &Model, output: &str, shape: &[usize]) -> usize {
    if let [only] = Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] > 1))[..] {
        return only;
    }
    // The output's axis that each axis of the current value becomes.
    let mut axes = Vec::from_iter(0..=shape.len());
    let mut own = shape.len();
    for node in chain(model, output) {
        if node.is("Transpose") {
            let mut before = axes.clone();
            let sources = permutation(node, axes.len());
            sources
                .into_iter()
                .zip(&axes)
                .for_each(|(source, &axis)| before.get_mut(source).into_iter().for_each(|at| *at = axis));
            axes = before;
        } else if CONVOLUTIONS.contains(&node.op_type.as_str()) || node.op_type.contains("Pool") {
            own = 1;
            break;
        } else if DENSE.contains(&node.op_type.as_str())
            || node.op_type.contains("LayerNorm")
            || node.is_any(&RELABELLING[2..])
        {
            break;
        }
    }
    axes[own].checked_sub(1).unwrap_or(shape.len() - 1)
}

/// The layers whose results make up the logits, each with the value that it reads. There are none if features reach the
/// output by another way too, as they do along a residual connection.
pub(crate) fn last_layers(network: &Network) -> Vec<(&NodeProto, &str)> {
    let model = network.model();
    let mut varying: HashSet<&str> =
        model.graph().input.iter().map(|input| &*input.name).filter(|name| !is_fixed(model, name)).collect();
    for node in model.graph().node.iter().filter(|node| !node.is("Shape")) {
        if node.reads().iter().any(|name| varying.contains(name)) {
            varying.extend(node.writes());
        }
    }
    let (mut needed, mut layers, mut passed) = (BTreeSet::from([network.logits()]), Vec::new(), 0);
    for node in model.graph().node.iter().rev() {
        if node.writes().filter(|name| needed.remove(name)).count() == 0 {
            continue;
        }
        // Indices and lengths pass no features on.
        let operands =
            if node.is_any(&PICKING) || is_cosine(model, node) { vec![node.input[0].as_str()] } else { node.reads() };
        let data = Vec::from_iter(operands.into_iter().filter(|name| varying.contains(name)));
        let is_layer = DENSE.iter().chain(&CONVOLUTIONS).any(|layer| *layer == node.op_type);
        match data[..] {
            [features] if is_layer => layers.insert(0, (node, features)),
            _ if is_layer || passed == MAX_TAIL || is_normalisation(model, node) || node.is("Relu") => {
                return Vec::new();
            }
            _ => (needed.extend(data), passed += 1).0,
        }
    }
    // In a residual stream, a later layer reads what an earlier one added.
    let mut later: HashSet<&str> = layers.iter().flat_map(|(node, _)| node.writes()).collect();
    for node in &model.graph().node {
        if node.reads().iter().any(|name| later.contains(name)) {
            later.extend(node.writes());
        }
    }
    if needed.is_empty() && layers.iter().all(|(_, features)| !later.contains(features)) { layers } else { Vec::new() }
}
