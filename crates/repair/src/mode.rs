//! Layers that were exported in training mode.
//!
//! A trace switches Dropout and BatchNormalization on while it trains, whatever their nodes say. So the nodes are put
//! into inference mode from the start, and that is how they are scored and saved.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, visit_nodes};

use crate::{Result, masks};

/// The model in inference mode, and the labels of the nodes that were not.
pub fn switch_off(model: &Model) -> Result<(Model, Vec<String>)> {
    let (model, mut switched) = masks::as_dropout(model)?;
    let mut editor = model.edit();
    let proto = editor.proto_mut();
    let removed = in_nodes(&model, &mut proto.graph.node, &[], &mut switched);
    // New running statistics are an output only so that a caller can train.
    proto.graph.output.retain(|output| !removed.contains(&output.name));
    for function in &mut proto.functions {
        in_nodes(&model, &mut function.node, &function.output, &mut switched);
    }
    if switched.is_empty() {
        return Ok((model, switched));
    }
    editor.prune();
    Ok((editor.finish()?, switched))
}

/// Gives the values that are no longer computed. Those that a node reads, or that are `kept`, remain.
fn in_nodes(model: &Model, nodes: &mut Vec<NodeProto>, kept: &[String], switched: &mut Vec<String>) -> HashSet<String> {
    let mut read: HashSet<String> = kept.iter().cloned().collect();
    visit_nodes(nodes, &mut |node| read.extend(node.reads().into_iter().map(str::to_owned)));
    let (mut computed, mut removed, mut stand_ins) = (HashSet::new(), HashSet::new(), Vec::new());
    let mut flags = HashMap::new();
    for node in nodes.iter_mut() {
        for graph in node.subgraphs_mut() {
            let outputs = Vec::from_iter(graph.output.iter().map(|output| output.name.clone()));
            in_nodes(model, &mut graph.node, &outputs, switched);
        }
        flags.extend(node.output.first().cloned().zip(node.constant_tensor().cloned()));
        let is_false = |name: &String| {
            let stored = flags.get(name).or(model.stored(name)).and_then(|stored| stored.to_tensor().ok());
            name.is_empty() || stored.is_some_and(|flag| flag.count() == 1 && flag.to_vec::<bool>() == [false])
        };
        if node.is("Dropout") && node.input.get(2).is_some_and(|flag| !is_false(flag)) {
            node.input.truncate(2);
            switched.push(node.label().to_owned());
        }
        // A layer that tracks no statistics has computed ones, and uses the batch's own in either mode.
        let tracks_statistics = node.input.len() == 5 && !computed.contains(&node.input[3]);
        let is_training = node.int("training_mode").unwrap_or(0) != 0 || node.writes().count() > 1;
        if node.is("BatchNormalization") && tracks_statistics && is_training && !node.output.is_empty() {
            node.attribute.retain(|attribute| attribute.name != "training_mode");
            for (output, stored) in node.output.split_off(1).into_iter().zip(node.input[3..].iter().cycle()) {
                if read.contains(&output) {
                    stand_ins.push(NodeProto::new("Identity", &[stored], &[&output]));
                } else {
                    removed.insert(output);
                }
            }
            switched.push(node.label().to_owned());
        }
        let is_copy =
            node.is_any(&["Cast", "Constant", "Identity"]) && !node.input.iter().any(|x| computed.contains(x));
        computed.extend(node.writes().filter(|_| !is_copy).map(str::to_owned));
    }
    nodes.extend(stand_ins);
    removed
}
