//! The cross-entropy of a dense layer with very many outputs.

use super::{Fusion, Rename};
use crate::pattern::Walk;
use crate::rewrite::rebuild;
use crate::{Binary, Builder, Graph, Node, Op, Pass, Result, Value};

/// With fewer classes or fewer logits, storing them costs less than giving up the fused update of the weights.
const MIN_CLASSES: usize = 4096;
const MIN_LOGITS: usize = 1 << 21;

/// Between the product and the loss there may be a bias, and any nodes that only move or pick whole rows of logits.
/// Those are applied to the layer's input instead.
pub(super) fn ending_in(mut walk: Walk, loss: &Node, smoothing: f64) -> Option<Fusion> {
    let (graph, mut logits, target) = (walk.graph, loss.inputs[0], loss.inputs[1]);
    let classes = graph.shape(logits)[1];
    if classes < MIN_CLASSES || graph.ty(logits).count() < MIN_LOGITS {
        return None;
    }
    // Each move is kept with the axis of the classes in its result.
    let (mut moves, mut bias, mut axis) = (Vec::new(), None, 1);
    while *walk.op_of(logits) != Op::MatMul {
        let (node, rank) = (graph.producer(logits), graph.shape(logits).len());
        let (inputs, is_last) = (walk.enter(logits), axis + 1 == rank);
        let source = graph.shape(*inputs.first()?);
        let before = match &node.op {
            Op::Binary(Binary::Add) if is_last && bias.is_none() => {
                let is_bias = |x: Value| graph.ty(x).count() == classes && graph.shape(x).last() == Some(&classes);
                let side = (0..2).find(|&at| is_bias(inputs[1 - at]) && graph.ty(inputs[at]) == graph.ty(logits))?;
                (logits, bias) = (inputs[side], Some(inputs[1 - side]));
                continue;
            }
            Op::Reshape { .. } if is_last => source.len().checked_sub(1)?,
            Op::Transpose { perm } => perm[axis],
            Op::Slice { steps, .. } if steps[axis] == 1 => axis,
            Op::Gather { axis: picked } if is_last && picked + 1 < source.len() => source.len() - 1,
            _ => return None,
        };
        (source[before] == classes).then_some(())?;
        moves.push((node.op.clone(), inputs.get(1).copied(), axis));
        (logits, axis) = (inputs[0], before);
    }
    let [hidden, weights] = walk.operands(logits, &Op::MatMul)?;
    let (&[width @ (1..), _], 1) = (graph.shape(weights), axis) else { return None };
    let build = move |b: &Builder, new: Rename| {
        let mut hidden = new(hidden);
        for (mut op, indices, axis) in moves.iter().rev().cloned() {
            if let Op::Reshape { shape } | Op::Slice { shape, .. } = &mut op {
                shape[axis] = width;
            }
            hidden = b.op(op, &Vec::from_iter([hidden].into_iter().chain(indices.map(new))))?;
        }
        let mut operands = vec![hidden, new(weights), new(target)];
        operands.extend(bias.map(|bias| b.reshape(new(bias), [classes])).transpose()?);
        b.op(Op::LinearCrossEntropy { smoothing }, &operands)
    };
    Some(Fusion { private: walk.inner.clone(), skipped: walk.inner, fixed: Vec::new(), build: Box::new(build) })
}

/// Moves each such loss's gradient up to it, and takes the loss from there too, so that the logits are computed once.
/// That cannot be done if the rows' weights depend on the loss itself.
pub(super) fn share_logits(graph: Graph) -> Result<Graph> {
    let is_gradient = |node: &Node| matches!(node.op, Op::LinearCrossEntropyGrad { .. });
    if !graph.nodes().iter().any(is_gradient) {
        return Ok(graph);
    }
    let mut graph = Pass::CommonSubexpressions.run(&graph)?;
    while let Some((loss, early)) = (0..graph.nodes().len()).find_map(|gradient| movable(&graph, gradient)) {
        let (nodes, gradient, mut shared) = (graph.nodes(), &graph.nodes()[early[early.len() - 1]], None);
        let rest = (loss..nodes.len()).filter(|index| early.binary_search(index).is_err());
        let order = (0..loss).chain(early.iter().copied()).chain(rest).map(|index| &nodes[index]);
        graph = rebuild(&graph, order, |b, node, inputs| {
            if std::ptr::eq(node, gradient) {
                let results = b.apply(node.op.clone(), inputs)?;
                shared = Some(vec![results[0]]);
                return Ok(Some(results));
            }
            Ok(shared.take_if(|_| std::ptr::eq(node, &nodes[loss])))
        })?;
    }
    Ok(graph)
}

/// If the node at `gradient` can move up to its loss: the position of that, and those of the nodes that must move.
fn movable(graph: &Graph, gradient: usize) -> Option<(usize, Vec<usize>)> {
    let nodes = graph.nodes();
    let Op::LinearCrossEntropyGrad { smoothing, .. } = nodes[gradient].op else { return None };
    let is_loss =
        |node: &Node| node.op == Op::LinearCrossEntropy { smoothing } && node.inputs == nodes[gradient].inputs[1..];
    let loss = nodes[..gradient].iter().position(is_loss)?;
    let needed = graph.needed_by([nodes[gradient].outputs[0]]);
    (!needed[loss]).then(|| (loss, (loss..=gradient).filter(|&index| needed[index]).collect()))
}
