//! Weights that are stored inside local functions, branches and loops. Only the main graph's can be parameters.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::{GraphProto, NodeProto, TensorProto};
use onnxfit_onnx::{Editor, Model, WeightKind};

use crate::Result;

/// The model with all its weights in the main graph, and the names of those that moved there.
pub(crate) fn lift(model: &Model) -> Result<(Model, Vec<String>)> {
    if model.proto().functions.is_empty() && model.graph().node.iter().all(|node| node.subgraphs().next().is_none()) {
        return Ok((model.clone(), Vec::new()));
    }
    // What a tensor is for shows once it is in the main graph, so all are moved there for a trial.
    let flat = model.with_functions_inlined()?;
    let mut weights = hoisted(&flat, |_| true)?.weights();
    weights.retain(|weight| !matches!(weight.kind, WeightKind::Constant(_)) && model.stored(&weight.name).is_none());
    let names = Vec::from_iter(weights.into_iter().map(|weight| weight.name));
    let wanted: HashSet<&str> = names.iter().map(String::as_str).collect();
    Ok((if names.is_empty() { model.clone() } else { hoisted(&flat, |name| wanted.contains(name))? }, names))
}

fn is_float(stored: &TensorProto) -> bool {
    stored.ty().is_some_and(|ty| ty.dtype.is_float() && !ty.shape.is_empty())
}

/// Moves subgraphs' tensors to the main graph, if their names there are wanted. Those do not depend on which are.
fn hoisted(model: &Model, is_wanted: impl Fn(&str) -> bool) -> Result<Model> {
    let mut editor = model.edit();
    let mut nodes = std::mem::take(&mut editor.graph_mut().node);
    for node in &mut nodes {
        let label = node.label().to_owned();
        node.subgraphs_mut().for_each(|graph| hoist(graph, &label, &mut editor, &is_wanted));
    }
    editor.graph_mut().node.extend(nodes);
    Ok(editor.finish()?)
}

fn hoist(graph: &mut GraphProto, label: &str, editor: &mut Editor, is_wanted: &impl Fn(&str) -> bool) {
    for inner in graph.node.iter_mut().flat_map(NodeProto::subgraphs_mut) {
        hoist(inner, label, editor, is_wanted);
    }
    // A subgraph's output must be its own, and its inputs are given anew in each run.
    let ports: HashSet<String> = graph.input.iter().chain(&graph.output).map(|port| port.name.clone()).collect();
    let products: HashSet<&str> =
        graph.node.iter().filter(|node| node.is_any(&["Conv", "MatMul"])).flat_map(NodeProto::writes).collect();
    let sums = graph.node.iter().filter(|node| node.is("Add") && node.input.iter().any(|x| products.contains(&**x)));
    let biases: HashSet<&String> = sums.flat_map(|node| &node.input).collect();

    let initializers = graph.initializer.iter().map(|stored| (&stored.name, stored, true));
    let constants = graph.node.iter().filter_map(|node| {
        let name = node.output.first()?;
        Some((name, node.constant_tensor()?, biases.contains(name)))
    });
    let mut renamed = HashMap::new();
    for (old, stored, is_initializer) in initializers.chain(constants).filter(|x| is_float(x.1) && !ports.contains(x.0))
    {
        let name = editor.fresh_name(&format!("{label}/{old}"));
        if !is_wanted(&name) {
            continue;
        }
        // A Constant node stays one, since it may be a literal of the source code.
        if is_initializer {
            editor.push_initializer(TensorProto { name: name.clone(), ..stored.clone() });
        } else {
            let node = NodeProto::new("Constant", &[], &[&name]).with("value", stored.clone());
            editor.graph_mut().node.push(node);
        }
        renamed.insert(old.clone(), name);
    }
    graph.initializer.retain(|stored| !renamed.contains_key(&stored.name));
    graph.value_info.retain(|info| !renamed.contains_key(&info.name));
    graph.node.retain(|node| !node.writes().any(|name| renamed.contains_key(name)));
    for node in &mut graph.node {
        node.rename(&mut |name| renamed.get(name).map_or(name, String::as_str).to_owned());
    }
}
