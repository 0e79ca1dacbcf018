//! The decoder that makes a segmenter of a classifier: a top-down path over its feature maps, as in an FPN.
//!
//! Saved models are recognised by the names given here, which must not change.

use onnxfit_data::{ImagePipeline, Layout, Rng};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_repair::with_input_shape;
use onnxfit_tensor::{DType, Tensor};

use super::backbone::Backbone;
use crate::detect::{FeatureMap, Nodes, keep_only};
use crate::shared::maps::{Map, PROBED_SIDE};
use crate::shared::network::Scored;
use crate::{Job, Network, Result};

/// How the names of its weights start.
const WEIGHTS: &str = "pixel_decoder.";
const VALUES: &str = "pixel_decoder";
/// The logits, before they are enlarged to the input's size.
pub(super) const COARSE_LOGITS: &str = "pixel_decoder/classes";

fn lateral_name(level: usize) -> String {
    format!("{VALUES}/lateral.{level}")
}

pub(super) fn is_in(model: &Model) -> bool {
    model.producer(COARSE_LOGITS).is_some()
}

/// The model under the decoder, if there is one.
pub(super) fn backbone(model: &Model) -> Option<Model> {
    let maps = Vec::from_iter((0..).map_while(|level| model.producer(&lateral_name(level))?.input.first()));
    (is_in(model) && !maps.is_empty()).then(|| keep_only(model.edit(), maps).ok()).flatten()
}

pub(super) fn weights(model: &Model) -> Vec<String> {
    let names = model.graph().initializer.iter().map(|stored| &stored.name);
    names.filter(|name| name.starts_with(WEIGHTS)).cloned().collect()
}

struct Layers {
    nodes: Nodes,
    rng: Rng,
}

impl Layers {
    fn store(&mut self, name: &str, role: &str, tensor: &Tensor) -> String {
        self.nodes.editor.add_initializer(&format!("{WEIGHTS}{name}.{role}"), tensor)
    }

    fn conv(&mut self, name: &str, x: &str, [outputs, inputs, side]: [usize; 3], bias: Option<&Tensor>) -> String {
        // The smaller a kernel before a BatchNorm starts, the more a step of Adam turns it.
        let bound = 0.5 / ((inputs * side * side) as f64).sqrt();
        let weight = Tensor::from_fn([outputs, inputs, side, side], |_| self.rng.uniform(-bound, bound) as f32);
        let (weight, bias) = (self.store(name, "weight", &weight), bias.map(|bias| self.store(name, "bias", bias)));
        let (operands, side) = (Vec::from_iter([x, &weight].into_iter().chain(bias.as_deref())), side as i64);
        let node = NodeProto::new("Conv", &operands, &[]).with("kernel_shape", vec![side; 2]);
        self.nodes.named(&format!("{VALUES}/{name}"), node.with("pads", vec![side / 2; 4]))
    }

    fn normalised(&mut self, name: &str, x: &str, sizes: [usize; 3], scale: f64) -> String {
        let settings = [("weight", scale), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)];
        let [scale, shift, mean, variance] = settings.map(|(setting, value)| {
            self.store(&format!("{name}.norm"), setting, &Tensor::full(DType::F32, [sizes[0]], value))
        });
        let raw = self.conv(name, x, sizes, None);
        self.nodes.op("BatchNormalization", &[&raw, &scale, &shift, &mean, &variance])
    }

    /// `fine`, plus a coarser map of as many channels that is enlarged to fit.
    fn joined(&mut self, fine: &str, coarse: &str) -> String {
        let sizes = self.nodes.op("Shape", &[fine]);
        let resize = self.nodes.resizing(coarse, &sizes).with("mode", "nearest").with("nearest_mode", "floor");
        let enlarged = self.nodes.add(resize.with("coordinate_transformation_mode", "asymmetric"));
        self.nodes.op("Add", &[fine, &enlarged])
    }
}

/// A backbone under a new decoder, whose answers start as these `biases`, one for each class.
pub(super) fn attach(job: &Job, backbone: Backbone, pipeline: &ImagePipeline, biases: Vec<f32>) -> Result<Network> {
    let (Backbone { model: backbone, maps, is_transformer }, classes) = (backbone, biases.len());
    let shown = maps.iter().map(|map| format!("`{}` at stride {}", map.name, map.stride));
    tracing::info!("head: a new decoder for {classes} classes; the maps are {}", Vec::from_iter(shown).join(", "));

    let network = |backbone: &Model| {
        let model = decoded(backbone, &maps, pipeline.layout, &biases, job.request.seed)?;
        Network::new(model, &Scored::FirstOutput, job.request.session.clone())
    };
    let takes_any_size = |network: &Network| {
        let sizes = [[pipeline.height, pipeline.width], [PROBED_SIDE, PROBED_SIDE / 2]];
        sizes.into_iter().all(|size| Map::of(network, pipeline, size).is_ok())
    };
    let free = ["height", "width"].map(|name| Dim::Named(name.into()));
    let fixed = [pipeline.height, pipeline.width].map(Dim::Fixed);
    match network(&with_size(&backbone, pipeline.layout, free)?) {
        Ok(free) if !is_transformer && takes_any_size(&free) => Ok(free),
        _ => network(&with_size(&with_input_shape(&backbone, &pipeline.shape())?, pipeline.layout, fixed)?),
    }
}

/// The first of the two axes of a batch that are the height and the width.
fn height_axis(layout: Layout) -> usize {
    if layout == Layout::Nchw { 2 } else { 1 }
}

/// The model with an input that declares this height and width.
fn with_size(model: &Model, layout: Layout, sides: [Dim; 2]) -> Result<Model> {
    let (mut input, mut editor) = (model.inputs().swap_remove(0), model.edit());
    for (dim, side) in input.shape.iter_mut().flatten().skip(height_axis(layout)).zip(sides) {
        *dim = side;
    }
    editor.set_input(&input);
    editor.forget_inner_shapes();
    Ok(editor.finish()?)
}

fn decoded(backbone: &Model, maps: &[FeatureMap], layout: Layout, biases: &[f32], seed: u64) -> Result<Model> {
    let first = backbone.graph().node.iter().find(|node| node.is("Conv"));
    let float = first.and_then(|conv| backbone.stored(conv.input.get(1)?)?.ty()).map_or(DType::F32, |ty| ty.dtype);
    let editor = backbone.edit_from_opset_11(float)?.ok_or_else(|| {
        backbone.refusal(format!("it has opset {}; convert it to 11 or later to give it a decoder", backbone.opset()))
    })?;
    let mut layers = Layers { nodes: Nodes::new(editor, VALUES), rng: Rng::keyed(&[seed, 2]) };
    // Fine levels have many pixels, so they get few channels.
    let most = (maps[maps.len() - 1].channels / 2).next_multiple_of(16).max(32);
    let width = |level: usize| (32 * maps[level].stride.clamp(4, 16).ilog2() as usize).min(most);

    let mut x = String::new();
    for (level, map) in maps.iter().enumerate().rev() {
        let own = if float == DType::F32 { map.name.clone() } else { layers.nodes.cast(&map.name) };
        let lateral = layers.normalised(&format!("lateral.{level}"), &own, [width(level), map.channels, 1], 1.0);
        let sum = if x.is_empty() { lateral } else { layers.joined(&lateral, &x) };
        let (merged, sizes) = (layers.nodes.op("Relu", &[&sum]), [width(level.saturating_sub(1)), width(level), 3]);
        // With Adam, larger features make the logits move faster.
        let normalised =
            layers.normalised(&format!("merge.{level}"), &merged, sizes, if level == 0 { 2.0 } else { 1.0 });
        x = layers.nodes.op("Relu", &[&normalised]);
    }
    let coarse = layers.conv("classes", &x, [biases.len(), width(0), 1], Some(&Tensor::vector(biases.to_vec())));

    let (nodes, input, at) = (&mut layers.nodes, backbone.inputs().swap_remove(0), height_axis(layout));
    let [own, wanted] = [&coarse, &input.name].map(|value| nodes.op("Shape", &[value]));
    let (leading, sides) = (nodes.slice(&own, 0, 0, 2), nodes.slice(&wanted, 0, at as i64, at as i64 + 2));
    let sizes = nodes.along("Concat", &[&leading, &sides], 0);
    let resize = nodes.resizing(&coarse, &sizes).with("mode", "linear");
    let logits = nodes.named("logits", resize);
    let dims = input.shape.unwrap_or(vec![Dim::Unknown; 4]);
    let shape = [dims[0].clone(), Dim::Fixed(biases.len()), dims[at].clone(), dims[at + 1].clone()];
    let mut editor = layers.nodes.editor;
    editor.graph_mut().output.clear();
    editor.set_output(&ValueSpec::new(logits, DType::F32, shape));
    editor.prune();
    Ok(editor.finish()?)
}
