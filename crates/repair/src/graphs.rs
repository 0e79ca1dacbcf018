//! Edits that reach into subgraphs.

use std::collections::HashSet;

use onnxfit_onnx::proto::{GraphProto, NodeProto};

/// Puts what `replace` gives in the place of each node.
pub(crate) fn replace_nodes(nodes: &mut Vec<NodeProto>, replace: &mut impl FnMut(NodeProto) -> Vec<NodeProto>) {
    for mut node in std::mem::take(nodes) {
        node.subgraphs_mut().for_each(|graph| replace_nodes(&mut graph.node, replace));
        nodes.extend(replace(node));
    }
}

/// Removes the nodes that no output of this graph needs. They must be in order.
pub(crate) fn drop_unused(graph: &mut GraphProto) {
    let mut needed: HashSet<String> = graph.output.iter().map(|output| output.name.clone()).collect();
    graph.node.reverse();
    graph.node.retain(|node| {
        let is_needed = node.writes().any(|name| needed.contains(name));
        needed.extend(node.reads().into_iter().filter(|_| is_needed).map(str::to_owned));
        is_needed
    });
    graph.node.reverse();
}
