//! The convention of YOLOv8 and YOLO11: one output of `[N, 4 + classes, cells]`, with centres and sides in pixels.
//!
//! A model for masks has their coefficients after the classes, and their prototypes as a second output.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model};
use onnxfit_tensor::Tensor;

use super::dense::{Coding, Dense, MaskMaps};
use super::surgery::{Sources, origin, set_sizes, sources};
use crate::shared::head::Layer;

/// The parts that the first output joins.
fn joined_parts(model: &Model) -> Option<&[String]> {
    let concat = origin(model, &model.graph().output.first()?.name)?;
    (concat.is("Concat") && matches!(concat.int("axis"), Some(1 | -2))).then_some(&concat.input)
}

/// The convolutions that a part of the output is decoded from. The one that averages a softmax's bins only decodes.
fn decoding<'a>(model: &'a Model, value: &str) -> Sources<'a> {
    let averages = |conv: &NodeProto| {
        let before = conv.input.first().map(|x| sources(model, x, |node| node.is_any(&["Transpose", "Reshape"])));
        before.is_some_and(|before| before.ends.iter().any(|node| node.is("Softmax")))
    };
    let mut found = sources(model, value, |node| if node.is("Conv") { averages(node) } else { !node.is("Shape") });
    found.ends.retain(|node| node.is("Conv"));
    found
}

pub(super) fn find(model: &Model) -> Option<Dense> {
    let [boxes, scores, rest @ ..] = joined_parts(model)? else { return None };
    let (boxes, mut classes) = (decoding(model, boxes), decoding(model, scores).ends);
    if !origin(model, scores)?.is("Sigmoid") || !boxes.passed.iter().any(|node| node.is("Softmax")) {
        return None;
    }
    let names = |convs: &[&NodeProto]| Vec::from_iter(convs.iter().map(|conv| conv.output[0].clone()));
    let mut boxes = boxes.ends;
    // Older exports join each level's two maps first, and split them again later.
    if names(&boxes) == names(&classes) {
        (boxes, classes) = classes.as_chunks().0.iter().map(|&[boxes, classes]| (boxes, classes)).unzip();
    }
    let masks = match (rest, &model.graph().output[1..]) {
        ([], _) => None,
        ([coefficients], [prototypes]) => Some(MaskMaps {
            coefficients: names(&decoding(model, coefficients).ends),
            prototypes: prototypes.name.clone(),
        }),
        _ => return None,
    };
    let layers = |convs: &[&NodeProto]| convs.iter().map(|conv| Layer::of(model, conv)).collect::<Option<Vec<_>>>();
    let class_layers = layers(&classes)?;
    let is_sound = !boxes.is_empty()
        && boxes.len() == classes.len()
        && layers(&boxes)?.iter().all(|layer| layer.outputs().is_multiple_of(4));
    is_sound.then(|| Dense {
        classes: names(&classes),
        boxes: names(&boxes),
        masks,
        coding: Coding::Bins,
        class_layers,
    })
}

/// Makes the nodes between the class layers and the output take `new` classes in place of `old` ones.
pub(super) fn set_class_count(model: &Model, editor: &mut Editor, head: &Dense, [old, new]: [usize; 2]) {
    let scores = joined_parts(model).and_then(|parts| parts.get(1));
    let bins = head.boxes.first().and_then(|name| Layer::of(model, model.producer(name)?)).map(|layer| layer.outputs());
    for node in scores.map(|scores| decoding(model, scores).passed).unwrap_or_default() {
        if node.is("Reshape") {
            set_sizes(editor, node, vec![0, 0, -1]);
        } else if let (true, Some(bins)) = (node.is("Split"), bins) {
            let sizes = vec![bins as i64, new as i64];
            let stored = (model.opset() >= 13).then(|| editor.add_initializer("split", &Tensor::vector(sizes.clone())));
            if let Some(split) = editor.producer_mut(&node.output[0]) {
                split.attribute.retain(|attribute| attribute.name == "axis");
                split.input.truncate(1);
                match stored {
                    Some(stored) => split.input.push(stored),
                    None => split.set("split", sizes),
                }
            }
        }
    }
    let mut output = model.outputs().swap_remove(0);
    if let Some([_, Dim::Fixed(channels), _]) = output.shape.as_deref_mut() {
        *channels = (*channels + new).saturating_sub(old);
    }
    editor.set_output(&output);
}
