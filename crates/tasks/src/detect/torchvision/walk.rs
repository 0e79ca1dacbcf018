//! Following values through a model's graph.

use std::collections::HashSet;

use onnxfit_onnx::Model;
use onnxfit_onnx::proto::NodeProto;

/// Operators that rearrange their first input, or pick from it.
pub const MOVING: [&str; 12] = [
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Split",
    "Gather",
    "GatherND",
    "Concat",
];

/// One of a node's inputs, or the empty name.
pub fn input(node: &NodeProto, at: usize) -> &str {
    node.input.get(at).map_or("", String::as_str)
}

/// A node's first output, or the empty name.
pub fn output(node: &NodeProto) -> &str {
    node.output.first().map_or("", String::as_str)
}

/// Whether a node is among these.
pub fn holds(nodes: &[&NodeProto], node: &NodeProto) -> bool {
    nodes.iter().any(|other| std::ptr::eq(*other, node))
}

/// The nodes that these values are computed from, in the graph's order.
pub fn ancestors<'a, 'b>(model: &'a Model, values: impl IntoIterator<Item = &'b str>) -> Vec<&'a NodeProto> {
    let (wanted, mut needed, mut found) = (HashSet::<&str>::from_iter(values), HashSet::new(), Vec::new());
    for node in model.graph().node.iter().rev() {
        if node.writes().any(|name| wanted.contains(name) || needed.contains(name)) {
            needed.extend(node.reads());
            found.push(node);
        }
    }
    found.reverse();
    found
}

/// The nodes that depend on what the nodes that are `sources` give, in the graph's order.
pub fn descendants(model: &Model, is_source: impl Fn(&NodeProto) -> bool) -> Vec<&NodeProto> {
    let (mut reached, mut found) = (HashSet::new(), Vec::new());
    for node in &model.graph().node {
        let depends = node.reads().iter().any(|name| reached.contains(name));
        found.extend(depends.then_some(node));
        if depends || is_source(node) {
            reached.extend(node.writes());
        }
    }
    found
}

/// The nodes that take a value's elements, itself or after operators that `pass` them on.
pub fn readers<'a>(model: &'a Model, value: &str, pass: &[&str]) -> Vec<&'a NodeProto> {
    let (mut pending, mut seen, mut found) = (vec![value.to_owned()], HashSet::new(), Vec::new());
    while let Some(value) = pending.pop() {
        let takes = |node: &&NodeProto| input(node, 0) == value || node.is_any(&["Concat", "Mul", "ScatterElements"]);
        for node in model.consumers(&value).filter(takes).filter(|node| seen.insert(output(node))) {
            pending.extend(node.writes().filter(|_| node.is_any(pass)).map(str::to_owned));
            found.push(node);
        }
    }
    found
}

/// The first node behind a value, by first inputs, that is none of the operators that `pass` it on.
pub fn source<'a>(model: &'a Model, value: &str, pass: &[&str]) -> Option<&'a NodeProto> {
    model.upstream(value).find(|node| !node.is_any(pass))
}

/// The one number that is stored under a name.
pub fn number(model: &Model, name: &str) -> Option<f64> {
    let copies = model.upstream(name).take_while(|node| node.is_any(&["Identity", "Cast", "Unsqueeze"]));
    let name = copies.last().map_or(name, |node| input(node, 0));
    (model.stored(name)?.ty()?.count() == 1).then(|| model.tensor(name).ok()?.to_vec().pop())?
}
