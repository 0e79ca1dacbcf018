//! Noticing a detector of a family that has no [`Form`], so that it is never taken for a classifier or a backbone.

use std::collections::{BTreeSet, HashSet};

use onnxfit_graph::Builder;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_tensor::{DType, TensorType};

use super::{Form, yolo};
use crate::shared::hidden::last_layers;
use crate::shared::ultralytics;
use crate::{Error, Network, Result};

/// A side at which every level of a model that takes any size has several cells.
const PROBED_SIDE: usize = 256;
/// What follows the layers of a backbone or a classifier, and never the last ones of a detector.
const NOT_DECODING: [&str; 13] = [
    "Relu",
    "LeakyRelu",
    "HardSwish",
    "BatchNormalization",
    "LayerNormalization",
    "GlobalAveragePool",
    "AveragePool",
    "ReduceMean",
    "ReduceMax",
    "GlobalMaxPool",
    "Resize",
    "Gemm",
    "ConvTranspose",
];

/// A convolution whose results are only rearranged and decoded on their way to an output.
struct Map {
    channels: usize,
    cells: usize,
    /// The position of that output.
    output: usize,
}

/// Refuses a detector that cannot be trained or scored. `architecture` is what a file beside the model calls it.
pub fn refuse_unknown_detector(network: &Network, architecture: Option<&str>) -> Result<()> {
    let model = network.model();
    if Form::of(model).is_some() {
        return Ok(());
    }
    let declared = architecture.filter(|name| name.ends_with("ObjectDetection")).map(|name| format!("a {name}"));
    match rotated_family(model).or_else(|| ultralytics_family(model)).or(declared).or_else(|| shown_family(network)) {
        Some(family) => Err(unsupported(model, &family)),
        None => Ok(()),
    }
}

/// Refuses to put a head on maps that are a detector's raw predictions. In other uses they could be a segmenter's.
pub fn refuse_as_backbone(network: &Network) -> Result<()> {
    let (maps, area) = if Form::of(network.model()).is_none() { prediction_maps(network) } else { Default::default() };
    let multiple = if maps.len() > 1 { 32 } else { 16 };
    // The widths of feature maps are round.
    if maps.iter().any(|map| map.cells > 1 && map.cells * 16 <= area && !map.channels.is_multiple_of(multiple)) {
        return Err(unsupported(
            network.model(),
            "a detector that gives its raw maps, as YOLOv2, YOLOv3 and CenterNet do",
        ));
    }
    let is_list = matches!(network.output_spec().shape.as_deref(), Some([_, Dim::Fixed(2..), Dim::Fixed(width)]) if width % 16 != 0);
    if is_list && Form::of(network.model()).is_none() && !last_layers(network).is_empty() {
        return Err(unsupported(network.model(), "a detector that gives a row for each of its queries"));
    }
    Ok(())
}

fn unsupported(model: &Model, family: &str) -> Error {
    let known = "Ultralytics' YOLOs from YOLOv5 to YOLO26, torchvision's detectors, DETR and RT-DETR from transformers, and any classifier";
    model.refusal(format!("it is {family}, which onnxfit cannot train or score yet. For boxes it takes {known}"))
}

/// Such a model turns each box by an angle that it predicts.
fn rotated_family(model: &Model) -> Option<String> {
    let boxes = yolo::joining(model).and_then(|joining| joining.input.first());
    let is_turned = boxes.is_some_and(|boxes| yolo::decoding(model, boxes).passed.iter().any(|node| node.is("Cos")));
    (is_turned || (model.metadata("task") == Some("obb") && ultralytics::is_export(model)))
        .then(|| "a YOLO for rotated boxes (Ultralytics' task `obb`)".into())
}

fn ultralytics_family(model: &Model) -> Option<String> {
    let task = model
        .metadata("task")
        .filter(|task| ["detect", "segment", "pose"].contains(task) && ultralytics::is_export(model))?;
    let words = model.metadata("description").unwrap_or_default().split_whitespace();
    let name = words.take(3).find(|word| ["yolo", "rt"].iter().any(|start| word.to_lowercase().starts_with(start)));
    let has_nms = model.graph().node.iter().any(|node| node.is("NonMaxSuppression"));
    let form = match model.metadata("end2end") {
        _ if has_nms => " with nms=True",
        Some("True") => " in its end-to-end form",
        _ => "",
    };
    Some(format!("an export of Ultralytics' {} for the task `{task}`{form}", name.unwrap_or("YOLO")))
}

fn shown_family(network: &Network) -> Option<String> {
    let (model, outputs) = (network.model(), network.model().outputs());
    if !matches!(model.inputs()[0].shape.as_deref(), Some([_, _, _, _])) {
        return None;
    } else if model.graph().node.iter().any(|node| node.is("NonMaxSuppression")) {
        return Some("a detector that ends in non-maximum suppression".into());
    }
    let has_rows = |output: &ValueSpec, rows: &[Dim]| {
        output.shape.as_deref().and_then(<[_]>::split_last).is_some_and(|(_, own)| own.get(1..) == rows.get(1..))
    };
    let is_list_of_boxes = |boxes: &&ValueSpec| match boxes.shape.as_deref() {
        Some([rows @ .., Dim::Fixed(4)]) if rows.len() > 1 && outputs.len() > 1 => {
            let has_scores =
                rows.len() == 2 && outputs.iter().any(|other| other.name != boxes.name && has_rows(other, rows));
            has_scores || boxes.name.to_lowercase().contains("box")
        }
        _ => false,
    };
    if let Some(boxes) = outputs.iter().find(is_list_of_boxes) {
        return Some(format!("a detector with its boxes in `{}`", boxes.name));
    }
    let (maps, _) = prediction_maps(network);
    if outputs.len() > 2
        && maps.iter().filter(|map| map.channels == 2 && map.cells > 1).count() == 2
        && maps.iter().all(|map| map.cells == maps[0].cells)
    {
        return Some("a detector with maps of centres, sizes and offsets, such as CenterNet".into());
    }
    let rank = |map: &Map| outputs[map.output].shape.as_ref().map_or(3, Vec::len);
    let levels = BTreeSet::from_iter(maps.iter().filter(|map| rank(map) != 4 && map.cells > 1).map(|map| map.cells));
    let is_yolo = !ultralytics::labels(model).is_empty() || maps.iter().any(|map| rank(map) == 5);
    let family = if is_yolo {
        "a YOLO with anchors, in another form than YOLOv5's export for boxes"
    } else {
        "a detector such as SSD, YOLOX or a variant of YOLOv5"
    };
    (levels.len() > 1).then(|| format!("{family}, with predictions at {} scales", levels.len()))
}

/// Also gives the number of pixels in the image that they are for.
fn prediction_maps(network: &Network) -> (Vec<Map>, usize) {
    let (model, b) = (network.model(), Builder::new());
    let convolutions = model
        .graph()
        .output
        .iter()
        .enumerate()
        .flat_map(|(at, output)| last_convolutions(model, &output.name).into_iter().map(move |conv| (at, conv)));
    let convolutions = Vec::from_iter(convolutions);
    let input = &model.inputs()[0];
    let Some(dims @ [_, _, _, _]) = input.shape.as_deref().filter(|_| !convolutions.is_empty()) else {
        return Default::default();
    };
    let free = [1, if dims[3] == Dim::Fixed(3) { PROBED_SIDE } else { 3 }, PROBED_SIDE, PROBED_SIDE];
    let shape = Vec::from_iter(dims.iter().zip(free).map(|(dim, free)| dim.fixed().unwrap_or(free)));
    let area = shape[2].saturating_mul(shape[1].max(shape[3]));
    let dtype = input.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
    let maps = || {
        let images = b.input(&input.name, TensorType::new(dtype, shape)).ok()?;
        let trace = network.probe(&b, &[(&input.name, images)]).ok()?;
        let map = |&(output, conv): &(usize, &NodeProto)| match b.shape(trace.value(conv.output.first()?).ok()?)[..] {
            [_, channels, rows, columns] => Some(Map { channels, cells: rows * columns, output }),
            _ => None,
        };
        Some(convolutions.iter().filter_map(map).collect())
    };
    (maps().unwrap_or_default(), area)
}

/// The convolutions behind a value that feed no other layer.
fn last_convolutions<'a>(model: &'a Model, value: &str) -> Vec<&'a NodeProto> {
    let is_conv = |node: &NodeProto| node.is("Conv") || node.op_type == "FusedConv";
    // The convolution that averages a softmax's bins only decodes.
    let is_layer = |node: &NodeProto| {
        let weights = node.input.get(1).and_then(|name| model.stored(name));
        (is_conv(node) && weights.is_none_or(|weights| weights.dims.first() != Some(&1) || node.input.len() > 2))
            || (node.is_any(&["MatMul", "Gemm"])
                && weights.is_some_and(|weights| weights.dims.len() == 2 && weights.dims[1] > 1))
    };
    let mut feeding: HashSet<&str> = HashSet::new();
    for node in model.graph().node.iter().rev().filter(|node| !node.is("Shape")) {
        if is_layer(node) || node.writes().any(|name| feeding.contains(name)) {
            feeding.extend(node.reads());
        }
    }
    let (mut pending, mut seen, mut found) = (Vec::from_iter(model.producer(value)), HashSet::new(), Vec::new());
    while let Some(node) = pending.pop() {
        if !seen.insert(&node.output)
            || node.is("Shape")
            || node.is_any(&NOT_DECODING)
            || node.writes().any(|name| feeding.contains(name))
        {
            continue;
        } else if !is_layer(node) {
            pending.extend(node.input.iter().filter_map(|name| model.producer(name)));
        } else if node.is("Conv") {
            found.push(node);
        }
    }
    found
}
