//! The graph of a plain ResNet of timm, from its `config.json` and its safetensors.

use std::collections::BTreeSet;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model};
use onnxfit_tensor::{DType, Tensor};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::layers::{Layers, NORM_TENSORS, Window, batch_of};

/// Others, such as `resnetblur50`, have the same tensors and compute something else, so only a name can tell.
const ARCHITECTURES: [&str; 15] = [
    "resnet18",
    "resnet26",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnet200",
    "wide_resnet50_2",
    "wide_resnet101_2",
    "resnext50_32x4d",
    "resnext101_32x4d",
    "resnext101_32x8d",
    "resnext101_32x16d",
    "resnext101_32x32d",
    "resnext101_64x4d",
];

/// These show in the tensors, or matter only while timm trains.
const HARMLESS_ARGUMENTS: [&str; 6] =
    ["in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate", "zero_init_last"];

/// Whether the text of a `config.json` describes a network that [`resnet`] builds.
pub fn is_resnet(config: &str) -> bool {
    let config: Value = serde_json::from_str(config).unwrap_or_default();
    let arguments = config["model_args"].as_object().into_iter().flat_map(|arguments| arguments.keys());
    let poolings = [&config["global_pool"], &config["model_args"]["global_pool"]];
    config["architecture"].as_str().is_some_and(|name| ARCHITECTURES.contains(&name))
        && poolings.iter().all(|pooling| pooling.as_str().is_none_or(|pooling| pooling == "avg"))
        && arguments.map(String::as_str).all(|key| HARMLESS_ARGUMENTS.contains(&key))
}

/// The network that has these weights, for any batch and image size. The error says what is wrong with them.
pub fn resnet(safetensors: &[u8]) -> Result<Model, String> {
    let weights = SafeTensors::deserialize(safetensors).map_err(|cause| format!("it is damaged ({cause})"))?;
    let channels = weights.tensor("conv1.weight").ok().and_then(|stem| stem.shape().get(1).copied()).unwrap_or(3);
    let image = batch_of("image", [Dim::Fixed(channels), Dim::Named("height".into()), Dim::Named("width".into())]);
    let unused = weights.names().into_iter().filter(|name| !name.ends_with("num_batches_tracked"));
    let unused = unused.map(str::to_owned).collect();
    let mut net = ResNet { layers: Layers::new(0, &[image]), weights, unused };

    let stem = net.conv_norm(["conv1", "bn1"], &Map("image".into(), channels), 2)?;
    let Map(x, channels) = net.relu("act1", stem);
    let mut map = Map(net.layers.add("maxpool", Window::new(2, 3, 2).node("MaxPool", &[&x])), channels);
    for stage in 1..=4 {
        for block in 0.. {
            let name = format!("layer{stage}.{block}");
            if block > 0 && !net.has(&format!("{name}.conv1")) {
                break;
            }
            map = net.block(&name, map, if stage > 1 && block == 0 { 2 } else { 1 })?;
        }
    }
    let pooled = net.layers.apply("global_pool", "GlobalAveragePool", &[&map.0]);
    let (mut x, mut output, mut width) = (net.layers.apply("global_pool", "Flatten", &[&pooled]), "features", map.1);
    if net.has("fc") {
        let weight = net.take("fc.weight", |shape| shape.len() == 2 && shape[1] == width)?;
        (output, width) = ("logits", weight.shape()[0]);
        let bias = net.take("fc.bias", |shape| shape == [width])?;
        let [weight, bias] = [net.layers.store("fc.weight", &weight), net.layers.store("fc.bias", &bias)];
        x = net.layers.add("fc", NodeProto::new("Gemm", &[&x, &weight, &bias], &[]).with("transB", 1));
    }
    if let Some(name) = net.unused.first() {
        return Err(format!("a plain ResNet has no tensor `{name}`"));
    }
    net.layers.finish(&x, output, &[width]).map_err(|error| error.to_string())
}

/// A feature map, and its channels.
struct Map(String, usize);

struct ResNet<'a> {
    layers: Layers,
    weights: SafeTensors<'a>,
    unused: BTreeSet<String>,
}

impl ResNet<'_> {
    fn has(&self, layer: &str) -> bool {
        self.unused.contains(&format!("{layer}.weight"))
    }

    fn take(&mut self, name: &str, fits: impl Fn(&[usize]) -> bool) -> Result<Tensor, String> {
        let view = self.weights.tensor(name).map_err(|_| format!("it lacks the tensor `{name}`"))?;
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(format!("`{name}` holds {other:?}, and not floats")),
        };
        if view.shape().contains(&0) || !fits(view.shape()) {
            return Err(format!("`{name}` has the shape {:?}, which does not fit the layer before it", view.shape()));
        }
        self.unused.remove(name);
        Ok(Tensor::from_bytes(dtype, view.shape(), view.data()).map_err(|cause| cause.to_string())?.cast(DType::F32))
    }

    fn conv_norm(&mut self, [conv, norm]: [&str; 2], Map(x, inputs): &Map, stride: usize) -> Result<Map, String> {
        let name = format!("{conv}.weight");
        let fits = |shape: &[usize]| matches!(*shape, [_, each, rows, columns] if inputs.is_multiple_of(each) && rows == columns);
        let weight = self.take(&name, fits)?;
        let (outputs, groups) = (weight.shape()[0], inputs / weight.shape()[1]);
        let stored = self.layers.store(&name, &weight);
        let node = Window::new(2, weight.shape()[2], stride).node("Conv", &[x, &stored]);
        let x = self.layers.add(conv, node.with("group", groups as i64));
        let [scale, bias, mean, variance] =
            NORM_TENSORS.map(|role| self.take(&format!("{norm}.{role}"), |shape| shape == [outputs]));
        Ok(Map(self.layers.batch_norm(norm, &x, [scale?, bias?, mean?, variance?]), outputs))
    }

    fn relu(&mut self, name: &str, Map(x, channels): Map) -> Map {
        Map(self.layers.apply(name, "Relu", &[&x]), channels)
    }

    /// A basic block, or a bottleneck, whose stride is in its second convolution.
    fn block(&mut self, name: &str, input: Map, stride: usize) -> Result<Map, String> {
        let strides = if self.has(&format!("{name}.conv3")) { vec![1, stride, 1] } else { vec![stride, 1] };
        let mut map = Map(input.0.clone(), input.1);
        for (layer, &stride) in (1..).zip(&strides) {
            map = self.conv_norm([&format!("{name}.conv{layer}"), &format!("{name}.bn{layer}")], &map, stride)?;
            if layer < strides.len() {
                map = self.relu(&format!("{name}.act{layer}"), map);
            }
        }
        let shortcut = if stride > 1 || map.1 != input.1 {
            self.conv_norm([&format!("{name}.downsample.0"), &format!("{name}.downsample.1")], &input, stride)?
        } else {
            input
        };
        let sum = self.layers.apply(name, "Add", &[&map.0, &shortcut.0]);
        Ok(self.relu(name, Map(sum, map.1)))
    }
}
