//! The order in which nodes are lowered.
//!
//! It is the graph's own, except that what can fuse into a producer moves up to it, and each update moves up to its
//! gradient. Gradients then die at once, instead of all living to the end of the step.
//!
//! Each node gets an *anchor*: the node of the original order with which it runs. Sorting by anchors turns
//! `conv1, conv2, relu(conv1), dW2, dW1, update W1, update W2` into
//! `conv1, relu(conv1), conv2, dW2, update W2, dW1, update W1`.

use onnxfit_graph::{Graph, Node, Op, Value};

use crate::{EpilogueOp, Target};

/// Whether the result can share its operand's memory.
pub(super) fn is_view(op: &Op) -> bool {
    matches!(op, Op::Reshape { .. } | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Slice { .. } | Op::StopGradient)
}

/// For each value, the one whose memory it may share.
pub(super) fn roots(graph: &Graph) -> Vec<Value> {
    let mut roots: Vec<Value> = Vec::with_capacity(graph.value_count());
    for node in graph.nodes() {
        for &output in &node.outputs {
            roots.push(if is_view(&node.op) { roots[node.inputs[0].index()] } else { output });
        }
    }
    roots
}

/// The position of the node with which another runs. `None` is before all of them.
type Anchor = Option<usize>;

/// The positions of the nodes in the graph, in a topological order.
pub(super) fn order(graph: &Graph, target: &dyn Target) -> Vec<usize> {
    let only_updates = only_updates(graph);
    let mut anchors = earliest_anchors(graph, target, &only_updates);
    delay_until_first_use(graph, &only_updates, &mut anchors);
    let mut order: Vec<usize> = (0..anchors.len()).collect();
    order.sort_by_key(|&index| (anchors[index], only_updates[index]));
    order
}

/// Epilogues, views and updates run as soon as their operands are ready. Any other node is its own anchor.
fn earliest_anchors(graph: &Graph, target: &dyn Target, only_updates: &[bool]) -> Vec<Anchor> {
    let (nodes, roots, uses) = (graph.nodes(), roots(graph), graph.use_counts());
    let mut anchors: Vec<Anchor> = Vec::with_capacity(nodes.len());
    let mut takes_epilogue = vec![false; nodes.len()];
    let mut last_read: Vec<Anchor> = vec![None; graph.value_count()];
    for (index, node) in nodes.iter().enumerate() {
        let ready = node.inputs.iter().filter_map(|&input| anchors[graph.producer_index(input)]).max();
        let extends = |&input: &Value| takes_epilogue[graph.producer_index(input)] && uses[input.index()] == 1;
        let is_epilogue =
            EpilogueOp::of(&node.op, target).is_some_and(EpilogueOp::is_hoisted) && node.inputs.iter().any(extends);
        takes_epilogue[index] = is_epilogue || has_epilogue(&node.op);
        anchors.push(match node.op {
            // Updating in place has to wait for those that read the old values.
            Op::Update(_) if only_updates[index] => {
                changed_by(node).map(|input| last_read[roots[input.index()].index()]).fold(ready, Option::max)
            }
            _ if is_epilogue || only_updates[index] || node.op.is_leaf() || is_view(&node.op) => ready,
            _ => Some(index),
        });
        for input in &node.inputs {
            let last = &mut last_read[roots[input.index()].index()];
            *last = anchors[index].max(*last);
        }
    }
    anchors
}

/// What only feeds an update waits for it, so that they form one chain.
fn delay_until_first_use(graph: &Graph, only_updates: &[bool], anchors: &mut [Anchor]) {
    let mut first_use: Vec<Option<Anchor>> = vec![None; anchors.len()];
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if only_updates[index] {
            anchors[index] = first_use[index].unwrap_or(anchors[index]);
        }
        for &input in &node.inputs {
            let first = &mut first_use[graph.producer_index(input)];
            *first = Some(first.map_or(anchors[index], |first| first.min(anchors[index])));
        }
    }
}

/// The weight and the state of an update.
pub(super) fn changed_by(update: &Node) -> impl Iterator<Item = Value> {
    update.inputs[..1].iter().chain(&update.inputs[3..]).copied()
}

/// For each node, whether it is cheap and feeds nothing but the updates of parameters.
fn only_updates(graph: &Graph) -> Vec<bool> {
    let is_cheap = |op: &Op| is_view(op) || matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Update(_));
    let mut only: Vec<bool> = graph.nodes().iter().map(|node| is_cheap(&node.op)).collect();
    graph.outputs().iter().for_each(|&(_, value)| only[graph.producer_index(value)] = false);
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if !only[index] {
            node.inputs.iter().for_each(|&input| only[graph.producer_index(input)] = false);
        }
    }
    only
}

fn has_epilogue(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::Conv(_) | Op::ConvGradInput { .. } | Op::BatchNorm { .. })
}
