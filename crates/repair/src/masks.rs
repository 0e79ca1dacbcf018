//! Dropout that is spelt out with random numbers, as Keras's, Dropout2d and stochastic depth are.
//!
//! A mask that keeps a share `p` becomes `p * Dropout(ones)`. That is the same draw in training, and its mean otherwise.

use std::collections::HashMap;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model, dtype_code, dtype_from_code, fixed_batch};
use onnxfit_tensor::{DType, Tensor};

use crate::Result;
use crate::patch::Patch;

/// The first operator set with Expand.
const EXPAND_OPSET: i64 = 8;
/// The first in which Dropout's ratio is an input.
const RATIO_INPUT_OPSET: i64 = 12;
/// How many nodes may lie between a mask, or a number, and its use.
const MAX_DISTANCE: usize = 8;

/// What a value is that follows from one random node.
#[derive(Clone, Copy)]
enum Draw {
    /// Uniform numbers from this one to one more.
    Uniform(f64),
    /// Ones with this probability, and else zeros.
    Mask(f64),
}

/// The model with a Dropout node for each such mask, and the labels of the random nodes that they replace.
pub(crate) fn as_dropout(model: &Model) -> Result<(Model, Vec<String>)> {
    let mut draws: HashMap<&str, (Draw, &NodeProto)> = HashMap::new();
    let (mut editor, mut nodes, mut replaced) = (model.edit(), Vec::new(), Vec::new());
    for node in &model.graph().node {
        let operand = node.input.iter().enumerate().find_map(|(at, name)| Some((at, *draws.get(name.as_str())?)));
        let draw = match operand {
            Some((at, (draw, source))) => next(model, node, at, draw).map(|draw| (draw, source)),
            None => first(model, node).map(|draw| (draw, node)),
        };
        let patched = match draw {
            Some((Draw::Mask(share), source)) if share > 0.0 && share <= 1.0 && model.opset() >= EXPAND_OPSET => {
                let patched = replacement(model, &mut editor, node, source, share);
                replaced.extend(patched.as_ref().map(|_| source.label().to_owned()));
                patched
            }
            _ => None,
        };
        draws.extend(node.writes().zip(draw.filter(|_| patched.is_none() && !node.is("Where"))));
        nodes.extend(patched.unwrap_or_else(|| vec![node.clone()]));
    }
    if replaced.is_empty() {
        return Ok((model.clone(), replaced));
    }
    replaced.dedup();
    editor.graph_mut().node = nodes;
    editor.prune();
    Ok((editor.finish()?, replaced))
}

/// The one number that a value holds throughout, in its type.
fn number(model: &Model, name: &str, distance: usize) -> Option<(f64, DType)> {
    let node = model.producer(name);
    if let Some(node) = node.filter(|node| node.is_any(&["Cast", "CastLike", "Expand", "Identity"])) {
        let (value, dtype) = number(model, node.input.first()?, distance.checked_sub(1)?)?;
        return Some((value, node.int("to").and_then(dtype_from_code).unwrap_or(dtype)));
    }
    let filled = || node.filter(|node| node.is("ConstantOfShape"))?.get("value")?.t.as_deref();
    let tensor = model.stored(name).or_else(filled)?.to_tensor().ok()?;
    let values = tensor.to_vec::<f64>();
    values.first().filter(|first| values.iter().all(|value| value == *first)).map(|&value| (value, tensor.dtype()))
}

fn first(model: &Model, node: &NodeProto) -> Option<Draw> {
    if node.is("Bernoulli") {
        return Some(Draw::Mask(number(model, node.input.first()?, MAX_DISTANCE)?.0));
    }
    let is_standard = node.float("low").unwrap_or(0.0) == 0.0 && node.float("high").unwrap_or(1.0) == 1.0;
    (node.is_any(&["RandomUniform", "RandomUniformLike"]) && is_standard).then_some(Draw::Uniform(0.0))
}

/// What a node makes of the draw at one of its inputs.
fn next(model: &Model, node: &NodeProto, at: usize, draw: Draw) -> Option<Draw> {
    let other = |at: usize| Some(number(model, node.input.get(at)?, MAX_DISTANCE)?.0);
    let chance = |low: f64, is_below: bool| {
        let below = other(at ^ 1)? - low;
        Some(Draw::Mask(if is_below == (at == 0) { below } else { 1.0 - below }))
    };
    match (node.op_type.as_str(), draw) {
        ("Cast" | "CastLike" | "Identity", _) if at == 0 => Some(draw),
        ("Add", Draw::Uniform(low)) => Some(Draw::Uniform(low + other(at ^ 1)?)),
        ("Floor", Draw::Uniform(low)) => Some(Draw::Mask(low)),
        ("Less" | "LessOrEqual", Draw::Uniform(low)) => chance(low, true),
        ("Greater" | "GreaterOrEqual", Draw::Uniform(low)) => chance(low, false),
        ("Not", Draw::Mask(share)) => Some(Draw::Mask(1.0 - share)),
        ("Where", Draw::Mask(_)) if at == 0 && other(2) == Some(0.0) => Some(draw),
        ("Where", Draw::Mask(share)) if at == 0 && other(1) == Some(0.0) => Some(Draw::Mask(1.0 - share)),
        _ => None,
    }
}

/// Whether a value only serves to multiply others. Random bits that a model passes on are no dropout.
fn is_factor(model: &Model, name: &str, distance: usize) -> bool {
    let multiplies = |node: &NodeProto| {
        let passes = node.is_any(&["Cast", "Div", "Expand", "Identity", "Reshape", "Transpose", "Unsqueeze"]);
        node.is("Mul") || (passes && distance > 0 && node.writes().all(|name| is_factor(model, name, distance - 1)))
    };
    model.consumers(name).next().is_some() && model.consumers(name).all(multiplies)
}

/// The nodes that stand in for one that gives a mask of floats, or that applies a mask.
fn replacement(
    model: &Model,
    editor: &mut Editor,
    node: &NodeProto,
    source: &NodeProto,
    share: f64,
) -> Option<Vec<NodeProto>> {
    let named = |name| node.int(name).and_then(dtype_from_code);
    let zero = |at: usize| number(model, node.input.get(at)?, MAX_DISTANCE).filter(|(value, _)| *value == 0.0);
    let (dtype, masked) = match node.op_type.as_str() {
        "Where" => zero(2).map(|zero| (zero.1, Some(&node.input[1]))).or(zero(1).map(|x| (x.1, node.input.get(2))))?,
        "Cast" => (named("to")?, None),
        "Bernoulli" => (named("dtype").or(number(model, &node.input[0], MAX_DISTANCE).map(|x| x.1))?, None),
        "Floor" => {
            let sum = model.producer(&node.input[0])?;
            (sum.input.iter().find_map(|name| number(model, name, MAX_DISTANCE))?.1, None)
        }
        _ => return None,
    };
    let output = node.output.first()?;
    if !dtype.is_float() || !(masked.is_some() || is_factor(model, output, MAX_DISTANCE)) {
        return None;
    }
    let mut patch = Patch::new(editor, node);
    let (one, shape) = (patch.constant(&Tensor::scalar(1f32)), shape_of(model, &mut patch, source)?);
    let (ones, ratio) = (patch.op("Expand", &[&one, &shape]), 1.0 - share as f32);
    let scaled = if patch.opset() >= RATIO_INPUT_OPSET {
        let ratio = patch.constant(&Tensor::scalar(ratio));
        patch.op("Dropout", &[&ones, &ratio])
    } else {
        patch.add(NodeProto::new("Dropout", &[&ones], &[]).with("ratio", ratio))
    };
    let share = patch.constant(&Tensor::scalar(share as f32));
    let mask = patch.op("Mul", &[&scaled, &share]);
    let mask = patch.add(NodeProto::new("Cast", &[&mask], &[]).with("to", i64::from(dtype_code(dtype))));
    let last = match masked {
        Some(masked) => NodeProto::new("Mul", &[masked, &mask], &[output]),
        None => NodeProto::new("Identity", &[&mask], &[output]),
    };
    patch.node = NodeProto { name: node.name.clone(), ..last };
    Some(patch.finish())
}

/// The shape that a random node draws. A baked batch size follows the input's, so that each sample has its own mask.
fn shape_of(model: &Model, patch: &mut Patch, source: &NodeProto) -> Option<String> {
    let like = source.input.first();
    let filled = || model.tensor(model.producer(like?).filter(|node| node.is("ConstantOfShape"))?.input.first()?).ok();
    let stored = || Some(model.stored(like?)?.dims.clone());
    let sizes = source.ints("shape").map(Vec::from).or_else(stored).or_else(|| Some(filled()?.to_vec()));
    let inputs = model.inputs();
    let batched = inputs.iter().find(|input| fixed_batch(std::slice::from_ref(input)).is_some());
    Some(match (sizes, batched) {
        (Some(sizes), Some(input)) if sizes.len() > 1 && fixed_batch(&inputs) == sizes[0].try_into().ok() => {
            let shape = patch.op("Shape", &[&input.name]);
            let (batch, rest) = (patch.first(&shape, 0, 1), patch.ints(sizes[1..].iter().copied()));
            patch.add(NodeProto::new("Concat", &[&batch, &rest], &[]).with("axis", 0i64))
        }
        (Some(sizes), _) => patch.ints(sizes),
        (None, _) => patch.op("Shape", &[like?]),
    })
}
