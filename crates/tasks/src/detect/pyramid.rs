//! The feature pyramid and the anchor-free head that make a detector of a classifier.
//!
//! The design is for short runs. All levels share one head, so that every object teaches all of its weights, but each
//! has BatchNorm layers of its own. Saved models are recognised by the names given here, which must not change.

use onnxfit_data::Rng;
use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_tensor::{DType, Tensor};

use super::backbone::FeatureMap;
use super::classes::{OUTPUT_BOUND, prior_logit};
use super::dense::{Coding, Dense, KeypointMaps, MaskMaps};
use super::opset;
use super::surgery::{Nodes, keep_only};
use crate::Result;
use crate::segment::MASK_STRIDE;
use crate::shared::head::Layer;

/// How the names of the head's weights start.
pub(super) const WEIGHTS: &str = "detector.";
const VALUES: &str = "detector";
const STRIDES: [usize; 3] = [8, 16, 32];
/// The head's channels are a quarter of those of the deepest map, within these bounds.
const WIDTHS: (usize, usize) = (32, 96);
pub(super) const PROTOTYPES: usize = 32;
/// The scale of the features that the outputs are made from. With Adam, the outputs move this much faster.
const LAST_SCALE: f64 = 2.0;

fn value_name(role: &str, level: usize) -> String {
    format!("{VALUES}/{role}.{level}")
}

/// The names of a role's values, one for each level that the model has.
fn per_level(model: &Model, role: &str) -> Vec<String> {
    (0..).map(|level| value_name(role, level)).take_while(|name| model.producer(name).is_some()).collect()
}

pub(super) fn find(model: &Model) -> Option<Dense> {
    let [classes, boxes, coefficients] = ["classes", "boxes", "coefficients"].map(|role| per_level(model, role));
    let class_layers = vec![Layer::of(model, model.producer(classes.first()?)?)?];
    let prototypes = per_level(model, "prototypes").pop().filter(|_| coefficients.len() == classes.len());
    let masks = prototypes.map(|prototypes| MaskMaps { coefficients, prototypes });
    let points = Some(per_level(model, "keypoints")).filter(|maps| maps.len() == classes.len());
    let keypoints = points.and_then(|maps| {
        let layer = Layer::of(model, model.producer(&maps[0])?).filter(|layer| layer.outputs().is_multiple_of(3))?;
        Some(KeypointMaps { maps, layers: vec![layer], numbers: 3, gain: 1.0 })
    });
    (boxes.len() == classes.len()).then_some(Dense {
        classes,
        boxes,
        masks,
        keypoints,
        coding: Coding::Offsets,
        class_layers,
    })
}

/// The maps that a model's pyramid reads, if it has one.
pub(super) fn inputs(model: &Model) -> Vec<&str> {
    let laterals = per_level(model, "lateral");
    laterals.iter().filter_map(|name| model.producer(name)?.input.first()).map(String::as_str).collect()
}

/// The maps that a pyramid can use: those of its strides and, for masks or to start from, the next finer one.
pub(super) fn usable(model: &Model, mut maps: Vec<FeatureMap>) -> Result<Vec<FeatureMap>> {
    if maps.len() < 2 || maps[0].stride >= STRIDES[1] {
        let reason = "it is neither a detector of a known form nor a convolutional network with feature maps of \
                      several sizes, so it cannot learn boxes";
        return Err(model.refusal(reason));
    }
    maps.retain(|map| map.stride <= STRIDES[2]);
    let finer = maps.iter().rposition(|map| map.stride <= MASK_STRIDE).unwrap_or(0);
    Ok(maps.split_off(finer))
}

/// A convolution's stored weights.
struct Kernel {
    weight: String,
    bias: Option<String>,
    outputs: usize,
    side: usize,
}

struct Layers {
    nodes: Nodes,
    rng: Rng,
    /// The type of the backbone's floats. The head's are `float32`.
    float: DType,
}

impl Layers {
    fn new(model: &Model, key: [u64; 2]) -> Result<Self> {
        let first = model.graph().node.iter().find(|node| node.is("Conv"));
        let stored = first.and_then(|conv| model.stored(conv.input.get(1)?)?.ty());
        let float = stored.map_or(DType::F32, |ty| ty.dtype);
        Ok(Self { nodes: Nodes::new(opset::edit(model, float)?, VALUES), rng: Rng::keyed(&key), float })
    }

    fn store(&mut self, name: &str, role: &str, tensor: &Tensor) -> String {
        self.nodes.editor.add_initializer(&format!("{WEIGHTS}{name}.{role}"), tensor)
    }

    fn kernel(&mut self, name: &str, [outputs, inputs, side]: [usize; 3], bound: f64, bias: Option<f64>) -> Kernel {
        let weight = Tensor::from_fn([outputs, inputs, side, side], |_| self.rng.uniform(-bound, bound) as f32);
        let bias = bias.map(|bias| self.store(name, "bias", &Tensor::full(DType::F32, [outputs], bias)));
        Kernel { weight: self.store(name, "weight", &weight), bias, outputs, side }
    }

    /// A kernel that a BatchNorm follows. The smaller it starts, the more a step of Adam turns it.
    fn inner(&mut self, name: &str, sizes @ [_, inputs, side]: [usize; 3]) -> Kernel {
        self.kernel(name, sizes, 0.5 / ((inputs * side * side) as f64).sqrt(), None)
    }

    fn conv(&mut self, name: &str, x: &str, kernel: &Kernel, stride: i64) -> String {
        let inputs = Vec::from_iter([x, &kernel.weight].into_iter().chain(kernel.bias.as_deref()));
        let side = kernel.side as i64;
        let node = NodeProto::new("Conv", &inputs, &[]).with("kernel_shape", vec![side; 2]);
        self.nodes.named(name, node.with("pads", vec![side / 2; 4]).with("strides", vec![stride; 2]))
    }

    /// A convolution and a BatchNorm, which play a role at one level.
    fn normalised(
        &mut self,
        (role, level): (&str, usize),
        x: &str,
        kernel: &Kernel,
        stride: i64,
        scale: f64,
    ) -> String {
        let settings = [("weight", scale), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)];
        let [scale, shift, mean, variance] = settings.map(|(setting, value)| {
            self.store(&format!("{role}.norm.{level}"), setting, &Tensor::full(DType::F32, [kernel.outputs], value))
        });
        let raw = self.conv(&value_name(role, level), x, kernel, stride);
        self.nodes.op("BatchNormalization", &[&raw, &scale, &shift, &mean, &variance])
    }

    fn block(&mut self, place: (&str, usize), x: &str, kernel: &Kernel, scale: f64) -> String {
        let normalised = self.normalised(place, x, kernel, 1, scale);
        self.nodes.op("Relu", &[&normalised])
    }

    /// Brings a map to `outputs` channels.
    fn projected(&mut self, place @ (role, level): (&str, usize), x: &str, [outputs, inputs]: [usize; 2]) -> String {
        let kernel = self.inner(&format!("{role}.{level}"), [outputs, inputs, 1]);
        self.normalised(place, x, &kernel, 1, 1.0)
    }

    fn widened(&mut self, map: &FeatureMap) -> String {
        if self.float == DType::F32 { map.name.clone() } else { self.nodes.cast(&map.name) }
    }

    /// `fine`, plus a coarser map of as many channels that is enlarged to fit.
    fn joined(&mut self, fine: &str, coarse: &str) -> String {
        let sizes = self.nodes.op("Shape", &[fine]);
        let resize = self.nodes.resizing(coarse, &sizes).with("mode", "nearest").with("nearest_mode", "floor");
        let enlarged = self.nodes.add(resize.with("coordinate_transformation_mode", "asymmetric"));
        self.nodes.op("Add", &[fine, &enlarged])
    }

    /// Each level's map with its channels. Strided convolutions make up for those that a shallow backbone lacks.
    fn levels(&mut self, maps: &[FeatureMap], width: usize) -> Vec<(String, usize)> {
        let deepest = &maps[maps.len() - 1];
        let own = maps.iter().filter(|map| STRIDES.contains(&map.stride));
        let mut levels = Vec::from_iter(own.map(|map| (self.widened(map), map.channels)));
        let (mut x, mut channels, mut stride) = (self.widened(deepest), deepest.channels, deepest.stride);
        while stride < STRIDES[2] {
            let place = ("deeper", stride.ilog2() as usize - deepest.stride.ilog2() as usize);
            let kernel = self.inner(&format!("deeper.{}", place.1), [width, channels, 3]);
            let normalised = self.normalised(place, &x, &kernel, 2, 1.0);
            (x, channels, stride) = (self.nodes.op("Relu", &[&normalised]), width, 2 * stride);
            levels.extend(STRIDES.contains(&stride).then(|| (x.clone(), width)));
        }
        levels
    }
}

/// A backbone with a pyramid and a head for this many classes, whose maps are its outputs.
pub(super) fn attach(backbone: &Model, maps: &[FeatureMap], classes: usize, seed: u64) -> Result<Model> {
    let mut layers = Layers::new(backbone, [seed, 0])?;
    let width = (maps[maps.len() - 1].channels / 4).next_multiple_of(16).clamp(WIDTHS.0, WIDTHS.1);
    let levels = layers.levels(maps, width);
    let [first, second, class_tower, box_tower] =
        ["first", "second", "class-tower", "box-tower"].map(|role| (role, layers.inner(role, [width, width, 3])));
    let class_layer = layers.kernel("classes", [classes, width, 1], OUTPUT_BOUND, Some(prior_logit(classes)));
    let box_layer = layers.kernel("boxes", [4, width, 1], OUTPUT_BOUND, Some(0.0));

    let (mut outputs, mut coarser) = (Vec::new(), None::<String>);
    for (level, (map, channels)) in levels.iter().enumerate().rev() {
        let lateral = layers.projected(("lateral", level), map, [width, *channels]);
        let sum = coarser.map_or(lateral.clone(), |coarser| layers.joined(&lateral, &coarser));
        let mut x = layers.nodes.op("Relu", &[&sum]);
        coarser = Some(sum);
        for (role, kernel) in [&first, &second] {
            x = layers.block((role, level), &x, kernel, 1.0);
        }
        for ((tower, kernel), role, last) in
            [(&class_tower, "classes", &class_layer), (&box_tower, "boxes", &box_layer)]
        {
            let features = layers.block((tower, level), &x, kernel, LAST_SCALE);
            outputs.push(layers.conv(&value_name(role, level), &features, last, 1));
        }
    }
    keep_only(layers.nodes.editor, outputs)
}

fn input_of<'a>(model: &'a Model, name: &str) -> Result<&'a String> {
    let input = model.producer(name).and_then(|node| node.input.first());
    input.ok_or_else(|| model.refusal(format!("its pyramid has no value `{name}`")))
}

/// Adds a third tower to a pyramid's head, which gives each point's shift from the cell's centre and its score.
pub(super) fn add_keypoints(model: &Model, head: &Dense, count: usize, seed: u64) -> Result<Model> {
    let (mut layers, width) = (Layers::new(model, [seed, 2])?, head.class_layers[0].inputs());
    let tower = layers.inner("keypoint-tower", [width, width, 3]);
    let last = layers.kernel("keypoints", [3 * count, width, 1], OUTPUT_BOUND, Some(0.0));
    let mut outputs = [&head.classes[..], &head.boxes].concat();
    for level in 0..head.boxes.len() {
        let shared = input_of(model, &value_name("box-tower", level))?;
        let features = layers.block(("keypoint-tower", level), shared, &tower, LAST_SCALE);
        outputs.push(layers.conv(&value_name("keypoints", level), &features, &last, 1));
    }
    keep_only(layers.nodes.editor, outputs)
}

/// Adds masks to a pyramid: prototypes from its finest level and a `fine` map, and coefficients at each cell.
pub(super) fn add_masks(model: &Model, head: &Dense, fine: Option<&FeatureMap>, seed: u64) -> Result<Model> {
    let mut layers = Layers::new(model, [seed, 1])?;
    let input_of = |name: &str| input_of(model, name);
    let wide = head.class_layers[0].inputs();
    let narrow = (wide / 2).max(WIDTHS.0);
    let mut x = layers.projected(("mask-lateral", 1), input_of(&value_name("box-tower", 0))?, [narrow, wide]);
    if let Some(fine) = fine {
        let map = layers.widened(fine);
        let lateral = layers.projected(("mask-lateral", 0), &map, [narrow, fine.channels]);
        x = layers.joined(&lateral, &x);
    }
    x = layers.nodes.op("Relu", &[&x]);
    for role in ["mask-first", "mask-second"] {
        let kernel = layers.inner(role, [narrow, narrow, 3]);
        x = layers.block((role, 0), &x, &kernel, 1.0);
    }
    let last = layers.kernel("prototypes", [PROTOTYPES, narrow, 1], (3.0 / narrow as f64).sqrt(), Some(0.0));
    let mut outputs =
        [&head.classes[..], &head.boxes, &[layers.conv(&value_name("prototypes", 0), &x, &last, 1)]].concat();
    let weighing = layers.kernel("coefficients", [PROTOTYPES, wide, 1], OUTPUT_BOUND, Some(0.0));
    for (level, boxes) in head.boxes.iter().enumerate() {
        outputs.push(layers.conv(&value_name("coefficients", level), input_of(boxes)?, &weighing, 1));
    }
    keep_only(layers.nodes.editor, outputs)
}
