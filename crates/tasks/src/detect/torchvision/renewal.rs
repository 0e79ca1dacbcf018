//! Giving a detector another number of classes: in its layers, and in the nodes that decode them.

use std::collections::{BTreeMap, HashMap};

use onnxfit_data::Rng;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model};
use onnxfit_tensor::Tensor;

use super::cannot_train;
use super::parts::{Family, Parts, activation_of, lacks};
use super::walk::{MOVING, ancestors, descendants, holds, input, number, output, readers};
use crate::shared::head::{Layer, Slot};
use crate::{HeadChoice, Request, Result};

/// A new row's weights get noise within this of zero.
const NOISE: f64 = 0.005;
/// The logit of 0.01, at which RetinaNet and FCOS start each class.
const PRIOR_LOGIT: f64 = -4.595;
/// The logit of 0.98: high enough to fill a box, and low enough for masks to be learnt later.
const FILLING_LOGIT: f64 = 4.0;

/// The model with new class layers, and the names of their weights. `inherited` has an item for each new label.
///
/// Unless `masks` are to be trained, a new class's mask is its whole box.
pub fn renew(
    model: &Model,
    parts: &Parts,
    inherited: &[Option<usize>],
    masks: bool,
    request: &Request,
) -> Result<(Model, Vec<String>)> {
    // Each layer, with the number of its neighbouring outputs that belong to one class.
    let layers: Vec<(&Layer, usize)> = match parts.heads() {
        Some(heads) => {
            let masks = heads.masks.iter().map(|head| (&head.logits.1, 1));
            [(&heads.logits.1, 1), (&heads.boxes.1, 4)].into_iter().chain(masks).collect()
        }
        None => parts.logits.layers.iter().map(|layer| (layer, 1)).collect(),
    };
    let (old, new, mut rng) = (parts.classes(), inherited.len(), Rng::keyed(&[request.seed, inherited.len() as u64]));
    let objects = usize::from(old > 1)..old;
    let mut tensors = BTreeMap::new();
    let mut replace =
        |slot: &Slot, axis: usize, width: usize, start: f64, noise: f64, fixed: Option<f64>| -> Result<()> {
            let (values, mut shape) = (model.tensor(&slot.name)?.to_vec::<f64>(), slot.ty.shape.clone());
            shape.resize(shape.len().max(1), 1);
            shape[axis] = shape[axis] / old * new;
            let run = width * shape[axis + 1..].iter().product::<usize>();
            let element = |at: usize| {
                let of = |label: usize| values[(at / run / new * old + label) * run + at % run];
                match (inherited[at / run % new], fixed) {
                    (Some(label), _) => of(label),
                    (None, Some(value)) => value,
                    _ if request.head == HeadChoice::New => start + rng.uniform(-noise, noise),
                    // What the old classes share is how to find any object, its box and its mask.
                    _ => objects.clone().map(of).sum::<f64>() / objects.len() as f64 + rng.uniform(-noise, noise),
                }
            };
            tensors.insert(slot.name.clone(), Tensor::from_fn(shape, element).cast(slot.ty.dtype));
            Ok(())
        };
    for (at, &(layer, width)) in layers.iter().enumerate() {
        if layers[..at].iter().any(|(other, _)| other.weight.name == layer.weight.name) {
            continue;
        }
        let fills = !masks && parts.mask_head().is_some_and(|head| head.logits.1.weight.name == layer.weight.name);
        replace(&layer.weight, layer.output_axis, width, 0.0, NOISE / width as f64, fills.then_some(0.0))?;
        if let Some(bias) = &layer.bias {
            let axis = bias.ty.shape.iter().rposition(|&size| size == layer.outputs()).unwrap_or(0);
            let start = if parts.has_softmax() { 0.0 } else { PRIOR_LOGIT };
            replace(bias, axis, width, start, 0.0, fills.then_some(FILLING_LOGIT))?;
        }
    }
    let mut editor = model.edit();
    tensors.iter().for_each(|(name, tensor)| editor.set_initializer(name, tensor));
    if new != old {
        set_class_count(model, &mut editor, parts, new)
            .ok_or_else(|| cannot_train(model, &lacks("where it counts its classes")))?;
    }
    editor.forget_inner_shapes();
    editor.prune();
    Ok((editor.finish()?, tensors.into_keys().collect()))
}

fn constant(editor: &mut Editor, tensor: &Tensor) -> String {
    editor.add_value("classes", NodeProto::new("Constant", &[], &[]).with("value", tensor))
}

fn set_class_count(model: &Model, editor: &mut Editor, parts: &Parts, count: usize) -> Option<()> {
    // Most decoders ask their logits' shape, unless an optimiser has put the answer in its place.
    let asks_shape = |logits: &str| readers(model, logits, &MOVING).iter().any(|node| node.is("Shape")).then_some(());
    if let Some(heads) = parts.heads() {
        return asks_shape(&heads.logits.0);
    }
    // Both `[N, -1, classes, H, W]` and `[N, -1, classes]` have the count third.
    for reshape in parts.logits.reshapes.iter().flatten() {
        let sizes = input(model.producer(reshape)?, 1);
        let sizes = match model.tensor(sizes) {
            Ok(stored) => {
                let mut sizes = stored.to_vec::<i64>();
                *sizes.get_mut(2)? = count as i64;
                constant(editor, &Tensor::vector(sizes))
            }
            Err(_) => {
                let mut joining = model
                    .producer(sizes)
                    .filter(|node| node.is("Concat") && matches!(node.input.len(), 3 | 5))?
                    .clone();
                joining.input[2] = constant(editor, &Tensor::vector(vec![count as i64]));
                (joining.name, joining.output) = Default::default();
                editor.add_value("classes", joining)
            }
        };
        editor.producer_mut(reshape)?.input[1] = sizes;
    }
    if matches!(parts.family, Family::Ssd) {
        repeat_branch(model, editor, parts, count)
    } else {
        asks_shape(&parts.logits.joined)
    }
}

/// SSD's loop over its classes is unrolled. This copies the branch of the first class for each.
fn repeat_branch(model: &Model, editor: &mut Editor, parts: &Parts, count: usize) -> Option<()> {
    let scores = readers(model, output(activation_of(model, &parts.logits.joined)?), &["Split", "Squeeze", "Gather"]);
    let is_column = |node: &&NodeProto| node.is("Gather") && node.int("axis") == Some(1);
    let column = scores.into_iter().filter(is_column).find(|node| number(model, input(node, 1)) == Some(1.0))?;
    let after = descendants(model, |node| std::ptr::eq(node, column));
    // Boxes, scores and labels are each joined, and then picked from.
    let picks = model.consumers(&parts.kept).filter(|node| node.is("Gather"));
    let joins = picks
        .map(|pick| model.producer(input(pick, 0)).filter(|node| node.is("Concat")))
        .collect::<Option<Vec<_>>>()?;
    let mut branch = ancestors(model, joins.iter().map(|join| input(join, 0)));
    branch.retain(|node| holds(&after, node) || std::ptr::eq(*node, column));
    let label = *branch
        .iter()
        .find(|node| node.is("ConstantOfShape") && joins.iter().any(|join| input(join, 0) == output(node)))?;

    let mut joined = vec![Vec::new(); joins.len()];
    for class in 1..count as i64 {
        let mut renamed = HashMap::<&str, String>::new();
        for &node in &branch {
            let mut copy = NodeProto { name: String::new(), ..node.clone() };
            for name in &mut copy.input {
                renamed.get(name.as_str()).into_iter().for_each(|new| name.clone_from(new));
            }
            copy.output = Vec::from_iter(
                node.output.iter().map(|_| editor.fresh_name(&format!("class{class}/{}", node.op_type))),
            );
            renamed.extend(node.output.iter().map(String::as_str).zip(copy.output.iter().cloned()));
            if std::ptr::eq(node, column) {
                copy.input[1] = constant(editor, &Tensor::scalar(class));
            } else if std::ptr::eq(node, label) {
                copy.set("value", &Tensor::vector(vec![class]));
            }
            editor.add_node(copy);
        }
        for (inputs, join) in joined.iter_mut().zip(&joins) {
            inputs.push(renamed.get(input(join, 0))?.clone());
        }
    }
    for (inputs, join) in joined.into_iter().zip(joins) {
        editor.producer_mut(output(join))?.input = inputs;
    }
    Some(())
}
