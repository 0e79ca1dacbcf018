//! A second head for training an end-to-end YOLO.
//!
//! Such a model's head learns each object at one cell, which is too little to teach the layers under it. Ultralytics
//! trains those through a one-to-many head, and leaves that out of its exports. A copy of the model's own stands in.

use std::collections::{BTreeSet, HashMap, HashSet};

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Model, ValueSpec};

use super::dense::Dense;
use crate::Result;

/// How the names of its values, nodes and weights start.
const PREFIX: &str = "one2many.";

pub(super) fn owns(name: &str) -> bool {
    name.starts_with(PREFIX)
}

pub(super) fn name_of(original: &str) -> String {
    format!("{PREFIX}{original}")
}

/// The nodes that serve one map of the head alone.
fn towers<'a>(model: &'a Model, head: &Dense) -> Vec<&'a NodeProto> {
    let (prototypes, mut served) = (head.masks.as_ref().map(|masks| &masks.prototypes), HashMap::<&str, usize>::new());
    for map in head.maps(true) {
        let (mut pending, mut seen) = (Vec::from_iter(model.producer(map)), HashSet::new());
        while let Some(node) = pending.pop() {
            if seen.insert(&node.output) {
                // The two heads share the prototypes.
                *served.entry(&node.output[0]).or_default() += 1 + usize::from(Some(map) == prototypes);
                pending.extend(node.reads().into_iter().filter_map(|name| model.producer(name)));
            }
        }
    }
    model
        .graph()
        .node
        .iter()
        .filter(|node| node.output.first().and_then(|name| served.get(&**name)) == Some(&1))
        .collect()
}

/// The model with a copy of its head, whose maps are further outputs.
pub(super) fn added(model: &Model, head: &Dense) -> Result<Model> {
    let (mut editor, nodes) = (model.edit(), towers(model, head));
    let mut copied = HashSet::<&str>::from_iter(nodes.iter().flat_map(|node| node.writes()));
    let read = HashSet::<&str>::from_iter(nodes.iter().flat_map(|node| node.reads()));
    for stored in model.graph().initializer.iter().filter(|stored| read.contains(&*stored.name)) {
        editor.push_initializer(TensorProto { name: name_of(&stored.name), ..stored.clone() });
        copied.insert(&stored.name);
    }
    for node in nodes {
        let mut copy = NodeProto { name: name_of(node.label()), ..node.clone() };
        let names = copy.input.iter_mut().chain(&mut copy.output);
        names.filter(|name| copied.contains(name.as_str())).for_each(|name| *name = name_of(name));
        editor.add_node(copy);
    }
    let dtype = Some(head.class_layers[0].weight.ty.dtype);
    for map in head.maps(true).filter(|map| copied.contains(map.as_str())) {
        editor.set_output(&ValueSpec { name: name_of(map), dtype, shape: None });
    }
    Ok(editor.finish()?)
}

/// The copy of `head`, if the model has one, and the values that the two share.
pub(super) fn find(model: &Model, head: &Dense) -> Option<(Dense, BTreeSet<String>)> {
    model.producer(&name_of(head.classes.first()?))?;
    let mut copy = head.clone();
    let coefficients = copy.masks.iter_mut().flat_map(|masks| &mut masks.coefficients);
    let points = copy.keypoints.iter_mut().flat_map(|keypoints| &mut keypoints.maps);
    copy.classes
        .iter_mut()
        .chain(&mut copy.boxes)
        .chain(coefficients)
        .chain(points)
        .for_each(|map| *map = name_of(map));
    let read = model.graph().node.iter().filter(|node| node.writes().any(owns)).flat_map(|node| node.reads());
    let shared = read.filter(|name| !owns(name) && model.stored(name).is_none() && model.producer(name).is_some());
    let prototypes = head.masks.iter().map(|masks| masks.prototypes.clone());
    Some((copy, shared.map(String::from).chain(prototypes).collect()))
}

pub(super) fn removed(model: &Model) -> Result<Model> {
    let mut editor = model.edit();
    editor.graph_mut().output.retain(|output| !owns(&output.name));
    editor.prune();
    Ok(editor.finish()?)
}
