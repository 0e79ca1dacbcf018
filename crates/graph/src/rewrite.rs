//! Rebuilding a graph node by node, which is how every pass works.

use std::collections::HashMap;

use crate::{Builder, Graph, Node, Op, Problem, Result, Value};

/// Copies `graph` through a new builder, keeping the names of its nodes, outputs and updates.
///
/// `hook` sees each old node with the new values of its operands. It gives a new value for each of the node's results,
/// or `None` to copy the node. Nodes that become unused stay until [`Pass::DeadCode`](crate::Pass::DeadCode).
pub fn rewrite(
    graph: &Graph,
    hook: impl FnMut(&Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
) -> Result<Graph> {
    rebuild(graph, graph.nodes().iter(), hook)
}

/// As [`rewrite`], over `nodes` only, which must include all that they and the graph's results read.
pub(crate) fn rebuild<'a>(
    graph: &Graph,
    nodes: impl Iterator<Item = &'a Node>,
    mut hook: impl FnMut(&Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
) -> Result<Graph> {
    let b = Builder::new();
    let mut renamed = HashMap::with_capacity(graph.value_count());
    for node in nodes {
        b.set_name(node.name.clone());
        let inputs: Vec<Value> = node.inputs.iter().map(|input| renamed[input]).collect();
        let outputs = match hook(&b, node, &inputs)? {
            Some(outputs) => outputs,
            None if matches!(node.op, Op::Constant(_)) => b.apply(node.op.clone(), &[])?,
            None => copy_node(&b, graph, node, &inputs)?,
        };
        if outputs.len() != node.outputs.len() {
            let message = format!("its {} results were rewritten as {}", node.outputs.len(), outputs.len());
            return Err(graph.error_at(node, Problem::Invalid(message)));
        }
        renamed.extend(node.outputs.iter().copied().zip(outputs));
    }
    graph.outputs().iter().try_for_each(|(name, value)| b.output(name, renamed[value]))?;
    graph.updates().iter().try_for_each(|(name, value)| b.update(name, renamed[value]))?;
    Ok(b.finish())
}

/// Adds a node of another `graph` to `b`, under its own name and with these operands.
pub fn copy_node(b: &Builder, graph: &Graph, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
    b.set_name(node.name.clone());
    match &node.op {
        Op::Input(name) => Ok(vec![b.input(name, graph.ty(node.outputs[0]).clone())?]),
        Op::Parameter(name) => Ok(vec![b.parameter(name, graph.ty(node.outputs[0]).clone())?]),
        Op::Constant(tensor) => Ok(vec![b.constant(tensor.clone())]),
        op => b.apply(op.clone(), inputs),
    }
}
