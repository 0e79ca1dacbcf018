//! Putting back the BatchNorm layers that an exporter folded into weights, and folding them again.
//!
//! A deep convolutional net without them diverges at the learning rates that it was designed for.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Model, WeightKind};
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;

use crate::moments::{Moments, measure};
use crate::provenance::source_call;
use crate::{Repair, RepairKind, Result, Undo, fused, keras};

/// PyTorch's default, and ONNX's.
pub(crate) const EPSILON: f64 = 1e-5;
const NORM_CALLS: [&str; 2] = ["aten._native_batch_norm", "aten.batch_norm"];
/// Nets with more convolutions than VGG-19 are hardly ever trained without normalisation.
const DEEPEST_PLAIN_NET: usize = 16;
/// The usual ways to draw weights give a channel a length near 1. Below this, a scale near zero was folded into it.
const SHRUNKEN_LENGTH: f64 = 0.02;

/// How much evidence it takes to put a BatchNorm after a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// The exporter left a trace of one, or the net could hardly have been trained without.
    Likely,
    /// The same, but where that finds none, every inner convolution gets one.
    Eager,
}

/// A convolution or a Gemm that could absorb a BatchNorm after it.
#[derive(Clone, Debug)]
struct Layer {
    output: String,
    weight: String,
    bias: Option<String>,
    /// The weight's axis that runs over the channels.
    axis: usize,
    channels: usize,
}

impl Layer {
    fn of(model: &Model, node: &NodeProto) -> Option<Self> {
        let is_plain = node.is_unscaled();
        let axis = match () {
            () if node.is("Conv") => 0,
            () if node.is("ConvTranspose") && node.int("group").unwrap_or(1) == 1 => 1,
            () if node.is("Gemm") && is_plain => usize::from(node.int("transB").unwrap_or(0) == 0),
            () => return None,
        };
        let own_shape = |name: &str| {
            let is_own = model.consumers(name).count() == 1 && model.producer(name).is_none();
            Some(model.stored(name).filter(|_| is_own)?.ty()?.shape)
        };
        let (weight, bias) = (node.input.get(1)?.clone(), node.input.get(2).filter(|name| !name.is_empty()).cloned());
        let channels = *own_shape(&weight)?.get(axis)?;
        let has_usable_bias = bias.as_ref().is_none_or(|bias| own_shape(bias) == Some(vec![channels]));
        has_usable_bias.then_some(Self { output: node.output.first()?.clone(), weight, bias, axis, channels })
    }

    fn biases(&self, model: &Model) -> Result<Vec<f64>> {
        self.bias.as_ref().map_or(Ok(vec![0.0; self.channels]), |bias| Ok(model.tensor(bias)?.to_vec()))
    }

    /// The channel of each of the weight's values, by its position.
    fn channel_of(&self, weight: &Tensor) -> impl Fn(usize) -> usize + use<> {
        let (run, channels) = (weight.shape()[self.axis + 1..].iter().product::<usize>(), self.channels);
        move |index| index / run % channels
    }

    /// The weight with channels of length 1, if they are far shorter. A BatchNorm hides their length from the loss, but
    /// steps of an ordinary size would overwrite them again and again.
    fn unshrunk(&self, model: &Model) -> Result<Option<Tensor>> {
        let weight = model.tensor(&self.weight)?;
        let (values, channel, mut squares) =
            (weight.to_vec::<f64>(), self.channel_of(&weight), vec![0.0; self.channels]);
        values.iter().enumerate().for_each(|(index, value)| squares[channel(index)] += value * value);
        let is_shrunken = (squares.iter().sum::<f64>() / self.channels as f64).sqrt() < SHRUNKEN_LENGTH;
        let unit = |index: usize| values[index] / squares[channel(index)].sqrt().max(f64::MIN_POSITIVE);
        Ok(is_shrunken.then(|| Tensor::from_fn(weight.shape(), unit).cast(weight.dtype())))
    }
}

/// The layers of a model that a BatchNorm was folded into.
#[derive(Clone, Debug)]
pub struct FoldedNorms {
    model: Model,
    layers: Vec<Layer>,
    /// Whether the file shows the folding in each of them.
    are_certain: bool,
}

impl FoldedNorms {
    /// Looks among the layers whose weight and bias both train. The traces that `skipped` repairs know go unread.
    pub fn find(model: &Model, search: Search, skipped: &[RepairKind], trains: impl Fn(&str) -> bool) -> Self {
        let nodes = &model.graph().node;
        let is_normalised = |node: &NodeProto| node.op_type.ends_with("Normalization");
        let mut found = Vec::from_iter(nodes.iter().filter(|node| shows_folding(node)));
        let is_optimised = !skipped.contains(&RepairKind::Fused) && fused::is_optimised(model);
        let is_likely =
            !nodes.iter().any(is_normalised) && (is_optimised || !keeps_traces(model)) && needs_normalisation(nodes);
        // Other tools than PyTorch leave traces in some layers only.
        let is_marked = |node: &NodeProto| {
            shows_folding(node)
                || (is_optimised && fused::shows_folding(node))
                || (!skipped.contains(&RepairKind::Keras) && keras::shows_folding(model, node))
        };
        if found.is_empty() && (is_likely || search == Search::Eager) {
            found = inner_convolutions(model, &trains);
            found.retain(|node| !node.writes().flat_map(|name| model.consumers(name)).any(is_normalised));
        } else {
            found = nodes.iter().filter(|node| is_marked(node)).collect();
        }
        let weights = model.weights().into_iter().filter(|weight| weight.kind == WeightKind::Trainable);
        let trainable: HashSet<String> = weights.map(|weight| weight.name).filter(|name| trains(name)).collect();
        let layers = found.into_iter().filter_map(|node| Layer::of(model, node));
        let layers =
            layers.filter(|layer| layer.bias.iter().chain([&layer.weight]).all(|name| trainable.contains(name)));
        let layers = Vec::from_iter(layers);
        let are_certain = layers.iter().all(|layer| model.producer(&layer.output).is_some_and(is_marked));
        Self { model: model.clone(), layers, are_certain }
    }

    /// What restoring would do, unless there is nothing to restore.
    pub fn repair(&self) -> Option<Repair> {
        let summary = "folded BatchNorm layers are put back for training, and folded again on saving";
        let names = Vec::from_iter(self.layers.iter().map(|layer| layer.weight.clone()));
        (!names.is_empty()).then(|| Repair::applied(RepairKind::Batchnorm, summary, names))
    }

    /// The model with a BatchNormalization in place of each layer's bias, computing what it did. `undo` learns of them.
    ///
    /// Each gets the mean and the variance that its channels have over `batches` of the model's inputs. Layers that
    /// were folded before any training start afresh, as they would in PyTorch.
    pub fn restore(
        &self,
        batches: &[Vec<(String, Tensor)>],
        session: &SessionOptions,
        undo: &mut Undo,
    ) -> Result<Model> {
        let outputs = self.layers.iter().map(|layer| layer.output.clone()).collect();
        let is_fresh = batches.is_empty() || self.are_untrained()?;
        let measured = if is_fresh { Vec::new() } else { measure(&self.model, outputs, batches, session)? };
        let mut editor = self.model.edit();
        let positions = positions(&self.model);
        for (index, layer) in self.layers.iter().enumerate() {
            let fresh = || vec![Moments { count: 0.0, mean: 0.0, variance: 1.0 }; layer.channels];
            let channels = measured.get(index).cloned().unwrap_or_else(fresh);
            if !channels.iter().all(Moments::has_spread) {
                continue;
            }
            if is_fresh {
                layer.unshrunk(&self.model)?.iter().for_each(|weight| editor.set_initializer(&layer.weight, weight));
            }
            let biases = layer.biases(&self.model)?;
            let stem = layer.weight.strip_suffix(".weight").unwrap_or(&layer.weight);
            let mut store = |role: &str, value: &dyn Fn(Moments, f64) -> f64| {
                let values = channels.iter().zip(&biases).map(|(&channel, &bias)| value(channel, bias) as f32);
                editor.add_initializer(&format!("{stem}.norm.{role}"), &Tensor::vector(values.collect()))
            };
            let settings = [
                store("weight", &|channel, _| (channel.variance + EPSILON).sqrt()),
                store("bias", &|channel, _| channel.mean),
                store("running_mean", &|channel, bias| channel.mean - bias),
                store("running_var", &|channel, _| channel.variance),
            ];
            let raw = editor.fresh_name(&format!("{}/unnormalised", layer.output));
            let node = &mut editor.graph_mut().node[positions[&*layer.output]];
            node.output[0] = raw.clone();
            node.input.truncate(2);
            let inputs = Vec::from_iter([&raw].into_iter().chain(&settings).map(String::as_str));
            editor.add_node(NodeProto::new("BatchNormalization", &inputs, &[&layer.output]));
            layer.bias.iter().for_each(|bias| editor.remove_initializer(bias));
            let bias = layer.bias.clone().unwrap_or_else(|| editor.fresh_name(&format!("{stem}.bias")));
            undo.norms.push(Restored { output: layer.output.clone(), bias });
        }
        Ok(editor.finish()?)
    }

    /// Whether every layer is known to have had a BatchNorm that shifted nothing.
    fn are_untrained(&self) -> Result<bool> {
        for layer in &self.layers {
            if !self.are_certain || layer.biases(&self.model)?.iter().any(|&bias| bias != 0.0) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// PyTorch's older exporter gives folded weights a new name, and the newer one notes the call that it replaced.
fn shows_folding(node: &NodeProto) -> bool {
    let is_renamed = |input: usize| node.input.get(input).is_some_and(|name| name.starts_with("onnx::Conv_"));
    (node.is("Conv") && is_renamed(1) && is_renamed(2))
        || (!node.is("BatchNormalization")
            && source_call(node).is_some_and(|call| NORM_CALLS.iter().any(|norm| call.contains(norm))))
}

/// Whether folding would have left a trace. Ultralytics folds before it exports, and names the metadata key `stride`.
fn keeps_traces(model: &Model) -> bool {
    let is_named =
        |node: &NodeProto| node.is("Conv") && node.input.get(1).is_some_and(|name| name.ends_with(".weight"));
    model.proto().producer_name == "pytorch"
        && model.graph().node.iter().any(is_named)
        && model.metadata("stride").is_none()
}

fn needs_normalisation(nodes: &[NodeProto]) -> bool {
    let convolutions = nodes.iter().filter(|node| node.is("Conv"));
    convolutions.clone().count() > DEEPEST_PLAIN_NET || convolutions.filter_map(|node| node.int("group")).any(|n| n > 1)
}

/// The convolutions that read a feature map and lead to another layer. That leaves out heads and squeeze-excitation.
fn inner_convolutions(model: &Model, trains: impl Fn(&str) -> bool) -> Vec<&NodeProto> {
    let nodes = &model.graph().node;
    // A detector may decode its boxes with a convolution that does not train, and its head still comes before that.
    let is_layer = |node: &NodeProto| {
        node.is_any(&["ConvTranspose", "Gemm", "MatMul"])
            || (node.is("Conv") && node.input.get(1).is_some_and(|weight| trains(weight)))
    };
    let (mut leads_to_layer, mut pooled) = (HashSet::new(), HashSet::new());
    for node in nodes.iter().rev() {
        if is_layer(node) || node.writes().any(|name| leads_to_layer.contains(name)) {
            leads_to_layer.extend(node.reads());
        }
    }
    for node in nodes {
        let mut operands = node.reads().into_iter().filter(|name| model.stored(name).is_none()).peekable();
        let stays_pooled = operands.peek().is_some() && operands.all(|name| pooled.contains(name));
        if stays_pooled || node.is("GlobalAveragePool") || node.is("ReduceMean") {
            pooled.extend(node.writes());
        }
    }
    let is_inner = |name: &str| leads_to_layer.contains(name) && !pooled.contains(name);
    nodes.iter().filter(|node| node.is("Conv") && node.writes().any(is_inner)).collect()
}

/// Each node's position, by its outputs.
fn positions(model: &Model) -> HashMap<&str, usize> {
    let nodes = model.graph().node.iter().enumerate();
    nodes.flat_map(|(position, node)| node.writes().map(move |name| (name, position))).collect()
}

/// A BatchNormalization that was put back.
#[derive(Clone, Debug)]
pub(crate) struct Restored {
    output: String,
    /// The name of the bias that it stands in for.
    bias: String,
}

/// Folds restored nodes into the layers before them.
pub(crate) fn fold(model: &Model, norms: &[Restored]) -> Result<Model> {
    let (mut editor, positions) = (model.edit(), positions(model));
    for Restored { output, bias } in norms {
        let lost = || model.refusal(format!("`{output}` no longer comes from a layer and its BatchNorm"));
        let Some([raw, settings @ ..]) = model.producer(output).map(|norm| &norm.input[..]) else { return Err(lost()) };
        let layer = model.producer(raw).and_then(|node| Layer::of(model, node)).ok_or_else(lost)?;
        let values = settings.iter().map(|name| Ok(model.tensor(name)?.to_vec::<f64>())).collect::<Result<Vec<_>>>()?;
        let [scale, shift, mean, variance] = &values[..] else { return Err(lost()) };
        let gains =
            Vec::from_iter(scale.iter().zip(variance).map(|(scale, variance)| scale / (variance + EPSILON).sqrt()));

        let weight = model.tensor(&layer.weight)?;
        let (weights, channel) = (weight.to_vec::<f64>(), layer.channel_of(&weight));
        let scaled = Tensor::from_fn(weight.shape(), |index| weights[index] * gains[channel(index)]);
        let biases = Tensor::from_fn([layer.channels], |channel| shift[channel] - mean[channel] * gains[channel]);
        editor.set_initializer(&layer.weight, &scaled.cast(weight.dtype()));
        editor.push_initializer(TensorProto::new(bias, &biases.cast(weight.dtype())));
        settings.iter().for_each(|name| editor.remove_initializer(name));
        let nodes = &mut editor.graph_mut().node;
        nodes[positions[&**output]].output.clear();
        let node = &mut nodes[positions[&**raw]];
        node.input.push(bias.clone());
        node.output[0] = output.clone();
    }
    editor.graph_mut().node.retain(|node| !node.output.is_empty());
    Ok(editor.finish()?)
}
