//! The convention of Ultralytics' models: one value of `[N, 4 + classes, cells]`, with boxes in pixels.
//!
//! After the classes come a pose model's keypoints, or the coefficients of masks, whose prototypes are a second output.
//! The value is the first output, unless an [`ending`](super::ending) chooses among its cells.

use std::collections::HashSet;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model};
use onnxfit_tensor::Tensor;

use super::dense::{Coding, Dense, KeypointMaps, MaskMaps};
use super::one_to_many;
use super::surgery::{Nodes, Sources, origin, set_sizes, set_split, sources};
use crate::Result;
use crate::shared::head::Layer;
use crate::shared::ultralytics;

/// Logits that fall by this from bin to bin give a distance of 2 cells.
const BIN_SLOPE: f64 = 0.4;

/// The node that joins boxes, scores and whatever follows them.
pub(super) fn joining(model: &Model) -> Option<&NodeProto> {
    let joins = |node: &&NodeProto| {
        node.is("Concat")
            && matches!(node.int("axis"), Some(1 | -2))
            && node.input.get(1).and_then(|scores| origin(model, scores)).is_some_and(|node| node.is("Sigmoid"))
    };
    let output = model.graph().output.first()?;
    origin(model, &output.name).filter(joins).or_else(|| {
        let joining = model.graph().node.iter().rfind(joins)?;
        let (after, rows) = (following(model, joining), model.outputs().swap_remove(0));
        let is_ending = rows.dtype.is_some_and(|dtype| dtype.is_float())
            && rows.shape.is_none_or(|dims| dims.len() == 3)
            && after.iter().any(|node| node.is_any(&["TopK", "NonMaxSuppression"]))
            && !after.iter().any(|node| node.is_any(&["Conv", "MatMul", "Gemm"]))
            && model.graph().output.iter().enumerate().all(|(position, output)| {
                after.iter().any(|node| node.output.contains(&output.name)) == (position == 0)
            });
        is_ending.then_some(joining)
    })
}

/// The nodes that depend on a node, in order.
pub(super) fn following<'a>(model: &'a Model, start: &'a NodeProto) -> Vec<&'a NodeProto> {
    let (mut reached, mut found) = (HashSet::<&str>::from_iter(start.writes()), Vec::new());
    for node in &model.graph().node {
        if node.reads().iter().any(|name| reached.contains(name)) {
            reached.extend(node.writes());
            found.push(node);
        }
    }
    found
}

/// The convolutions that a part of the output is decoded from. The one that averages a softmax's bins only decodes.
pub(super) fn decoding<'a>(model: &'a Model, value: &str) -> Sources<'a> {
    let averages = |conv: &NodeProto| {
        let before = conv.input.first().map(|x| sources(model, x, |node| node.is_any(&["Transpose", "Reshape"])));
        before.is_some_and(|before| before.ends.iter().any(|node| node.is("Softmax")))
    };
    let mut found = sources(model, value, |node| if node.is("Conv") { averages(node) } else { !node.is("Shape") });
    found.ends.retain(|node| node.is("Conv"));
    found
}

fn names(convs: &[&NodeProto]) -> Vec<String> {
    convs.iter().map(|conv| conv.output[0].clone()).collect()
}

fn layers(model: &Model, convs: &[&NodeProto]) -> Option<Vec<Layer>> {
    convs.iter().map(|conv| Layer::of(model, conv)).collect()
}

pub(super) fn find(model: &Model) -> Option<Dense> {
    let [boxes, scores, rest @ ..] = &joining(model)?.input[..] else { return None };
    let (Sources { ends: mut boxes, passed }, mut classes) = (decoding(model, boxes), decoding(model, scores).ends);
    let passes = |op_types: &[&str]| passed.iter().any(|node| node.is_any(op_types));
    // A box reaches from its cell's centre to each side, and is not turned.
    let coding = match () {
        () if passes(&["Cos"]) => return None,
        () if passes(&["Softmax"]) => Coding::Bins,
        () if passes(&["Sub"]) && passes(&["Add"]) && !passes(&["Exp", "Sigmoid", "Relu"]) => Coding::Distances,
        () => return None,
    };
    // Older exports join each level's two maps first, and split them again later.
    if names(&boxes) == names(&classes) {
        (boxes, classes) = classes.as_chunks().0.iter().map(|&[boxes, classes]| (boxes, classes)).unzip();
    }
    let others = model.graph().output[1..].iter().filter(|output| !one_to_many::owns(&output.name));
    let (masks, keypoints) = match (rest, &Vec::from_iter(others)[..]) {
        ([], _) => (None, None),
        ([points], []) => (None, Some(keypoints(model, points)?)),
        ([coefficients], [prototypes]) => {
            let coefficients = names(&decoding(model, coefficients).ends);
            (Some(MaskMaps { coefficients, prototypes: prototypes.name.clone() }), None)
        }
        _ => return None,
    };
    let class_layers = layers(model, &classes)?;
    let gives_sides =
        |layer: &Layer| layer.outputs() == 4 || (coding == Coding::Bins && layer.outputs().is_multiple_of(4));
    let is_sound = !boxes.is_empty()
        && boxes.len() == classes.len()
        && keypoints.as_ref().is_none_or(|keypoints| keypoints.maps.len() == boxes.len())
        && layers(model, &boxes)?.iter().all(gives_sides);
    is_sound.then(|| Dense { classes: names(&classes), boxes: names(&boxes), masks, keypoints, coding, class_layers })
}

/// The nodes that bring keypoints from their cells into pixels, last first.
fn placing<'a>(model: &'a Model, points: &str) -> Vec<&'a NodeProto> {
    let is_arithmetic = |node: &&NodeProto| node.is_any(&["Mul", "Add"]);
    let nodes = model.upstream(points).take_while(|node| !node.is("Conv"));
    nodes.skip_while(|node| !is_arithmetic(node)).take_while(is_arithmetic).collect()
}

fn keypoints(model: &Model, points: &str) -> Option<KeypointMaps> {
    let gain = match Vec::from_iter(placing(model, points).iter().map(|node| node.op_type.as_str()))[..] {
        ["Mul", "Add"] => 1.0,
        ["Mul", "Add", "Mul"] => 2.0,
        _ => return None,
    };
    let Sources { ends, passed } = decoding(model, points);
    let (layers, numbers) = (layers(model, &ends)?, 2 + usize::from(passed.iter().any(|node| node.is("Sigmoid"))));
    let outputs = layers.first()?.outputs();
    let is_sound = outputs.is_multiple_of(numbers) && layers.iter().all(|layer| layer.outputs() == outputs);
    is_sound.then(|| KeypointMaps { maps: names(&ends), layers, numbers, gain })
}

/// Whether its boxes are centres and sides, rather than corners.
pub(super) fn gives_centres(model: &Model, joining: &NodeProto) -> bool {
    let halves = model.upstream(&joining.input[0]).find(|node| node.is("Concat"));
    halves.and_then(|halves| origin(model, halves.input.last()?)).is_some_and(|last| last.is("Sub"))
}

/// The numbers for each cell that follow its classes.
pub(super) fn extra_channels(model: &Model, head: &Dense) -> usize {
    let coefficients = head.masks.iter().flat_map(|masks| &masks.coefficients);
    let mut maps = coefficients.chain(head.keypoints.iter().flat_map(|keypoints| &keypoints.maps));
    maps.find_map(|map| Layer::of(model, model.producer(map)?)).map_or(0, |layer| layer.outputs())
}

/// A YOLO whose maps are flattened whatever their size. A Reshape to `[1, 64, 64]` does not say which axis has the
/// cells.
pub(super) fn flattening_any_size(model: &Model) -> Result<Model> {
    let (mut editor, head) = (model.edit(), find(model));
    let readers = head.iter().flat_map(|head| head.maps(true)).flat_map(|map| model.consumers(map));
    let is_joined =
        |node: &NodeProto| node.writes().flat_map(|name| model.consumers(name)).all(|next| next.is("Concat"));
    for node in readers.filter(|node| node.is("Reshape") && is_joined(node)) {
        set_sizes(&mut editor, node, vec![0, 0, -1]);
    }
    Ok(editor.finish()?)
}

/// Declares that the first output has `new` channels in place of `old` ones.
fn replace_channels(model: &Model, editor: &mut Editor, [old, new]: [usize; 2]) {
    let mut output = model.outputs().swap_remove(0);
    if let Some([_, Dim::Fixed(channels), _]) = output.shape.as_deref_mut() {
        *channels = (*channels + new).saturating_sub(old);
    }
    editor.set_output(&output);
}

/// Makes the nodes between the class layers and the output take `new` classes in place of `old` ones.
pub(super) fn set_class_count(model: &Model, editor: &mut Editor, head: &Dense, [old, new]: [usize; 2]) {
    let scores = joining(model).and_then(|joining| joining.input.get(1));
    let bins = head.boxes.first().and_then(|name| Layer::of(model, model.producer(name)?)).map(|layer| layer.outputs());
    for node in scores.map(|scores| decoding(model, scores).passed).unwrap_or_default() {
        if node.is("Reshape") {
            set_sizes(editor, node, vec![0, 0, -1]);
        } else if let (true, Some(bins)) = (node.is("Split"), bins) {
            set_split(editor, node, vec![bins as i64, new as i64]);
        }
    }
    replace_channels(model, editor, [old, new]);
}

/// Has box layers that were never trained start from boxes of a few cells. Ultralytics starts them at all bins alike,
/// which gives boxes so large that a small object overlaps none, and then has no cell to learn it.
pub(super) fn starting_from_small_boxes(model: &Model, head: &Dense) -> Result<Model> {
    let mut editor = model.edit();
    let layers = head.boxes.iter().filter_map(|map| Layer::of(model, model.producer(map)?));
    for bias in layers.filter_map(|layer| layer.bias).filter(|_| head.coding == Coding::Bins) {
        let values = model.tensor(&bias.name)?.to_vec::<f64>();
        if values.iter().all(|&value| value == values[0]) {
            let falling = |channel: usize| values[0] - BIN_SLOPE * (channel % (values.len() / 4)) as f64;
            editor.set_initializer(&bias.name, &Tensor::from_fn(bias.ty.shape, falling).cast(bias.ty.dtype));
        }
    }
    Ok(editor.finish()?)
}

/// Makes the nodes between the keypoints' layers and the output take `count` points, each of so many `numbers`.
pub(super) fn set_keypoint_shape(
    model: &Model,
    editor: Editor,
    old: &KeypointMaps,
    [count, numbers]: [usize; 2],
) -> Result<Editor> {
    let lost = || model.refusal("it is no longer a pose model");
    let joining = joining(model).ok_or_else(lost)?;
    let [last, .., first] = placing(model, joining.input.get(2).ok_or_else(lost)?)[..] else { return Err(lost()) };
    if model.opset() < 10 {
        return Err(model.refusal("export it with opset 11 or later to train it on another number of keypoints"));
    }
    let mut n = Nodes::new(editor, "keypoints");
    let flat = Vec::from_iter(old.maps.iter().map(|map| n.reshape(map, &[0, 0, -1])));
    let joined = n.along("Concat", &Vec::from_iter(flat.iter().map(String::as_str)), 2);
    let by_point = n.reshape(&joined, &[0, count as i64, numbers as i64, -1]);
    let places = n.slice(&by_point, 2, 0, 2);
    n.editor.producer_mut(&first.output[0]).ok_or_else(lost)?.input[0] = places;
    let mut points = last.output[0].clone();
    if numbers == 3 {
        let logits = n.slice(&by_point, 2, 2, 3);
        let scores = n.op("Sigmoid", &[&logits]);
        points = n.along("Concat", &[&points, &scores], 2);
    }
    let points = n.with("Reshape", &points, Tensor::vector(vec![0, (count * numbers) as i64, -1]));
    n.editor.producer_mut(&joining.output[0]).ok_or_else(lost)?.input[2] = points;
    replace_channels(model, &mut n.editor, [old.count() * old.numbers, count * numbers]);
    Ok(n.editor)
}

/// The model without its head for masks or keypoints: what Ultralytics would export for the task `detect`.
pub(super) fn with_boxes_alone(model: &Model, head: &Dense) -> Result<Model> {
    let mut editor = model.edit();
    if let Some(joining) = joining(model).and_then(|joining| editor.producer_mut(&joining.output[0])) {
        joining.input.truncate(2);
    }
    replace_channels(model, &mut editor, [extra_channels(model, head), 0]);
    editor.graph_mut().output.truncate(1);
    editor.forget_inner_shapes();
    editor.prune();
    ultralytics::as_plain_detector(&editor.finish()?)
}
