//! Recognising layers that are spelled out in many nodes, and have a fused primitive.
//!
//! [Autodiff](crate::gradients) builds the fused form and differentiates that. [`Pass::Fuse`](crate::Pass::Fuse) builds
//! the very same nodes for the forward pass, so the two merge and the spelled-out ones die. A device that has no kernel
//! for a fused primitive gets its decomposed twin.

mod attention;
mod layers;
mod linear_loss;

use std::collections::HashMap;

use crate::pattern::Walk;
use crate::{Binary, Builder, Graph, Node, Op, Pass, Result, Value, optimize, rewrite};

/// Gives the value of a builder that stands for one of the graph that was matched.
type Rename<'a> = &'a dyn Fn(Value) -> Value;
type Build = dyn Fn(&Builder, Rename) -> Result<Value>;

/// Some nodes, and a cheaper way to their result.
pub(crate) struct Fusion {
    /// The values that the fused form does not make.
    pub skipped: Vec<Value>,
    /// Those of them that are dear to make, so that fusing pays only if nothing else reads them.
    private: Vec<Value>,
    /// The operands that the fused form has no gradient for.
    pub fixed: Vec<Value>,
    pub build: Box<Build>,
}

impl Fusion {
    /// The fusion whose last node is `last`, given how often live nodes read each value.
    pub fn ending_in(graph: &Graph, last: &Node, uses: &[usize]) -> Option<Self> {
        let result = last.outputs[0];
        if !graph.dtype(result).is_float() || graph.ty(result).count() == 0 {
            return None;
        }
        let walk = Walk::new(graph);
        let mut found = match last.op {
            Op::MatMul => attention::ending_in(walk, result),
            Op::CrossEntropy { smoothing } => linear_loss::ending_in(walk, last, smoothing),
            Op::Binary(Binary::Add) => layers::rotary(walk, result),
            Op::Binary(Binary::Mul | Binary::Div) => {
                layers::rms_norm(graph, last).or_else(|| layers::scaled_thin_product(walk, result))
            }
            _ => None,
        }?;
        found.skipped.retain(|&value| value != result);
        found.skipped.sort_unstable();
        found.skipped.dedup();
        let inner_reads = |value: Value| {
            let nodes = found.skipped.iter().map(|&inner| graph.producer(inner)).chain([last]);
            nodes.flat_map(|node| &node.inputs).filter(|&&input| input == value).count()
        };
        let is_private = |&value: &Value| value == result || inner_reads(value) == uses[value.index()];
        found.private.iter().all(is_private).then_some(found)
    }
}

/// `x` with axes of size 1 in front, up to four.
fn with_four_axes(b: &Builder, x: Value) -> Result<Value> {
    b.reshape(x, [vec![1; 4 - b.rank(x)], b.shape(x)].concat())
}

pub(crate) fn fuse(graph: &Graph) -> Result<Graph> {
    let (uses, mut renamed) = (graph.live_use_counts(None), HashMap::new());
    let fused = rewrite(graph, |b, node, inputs| {
        renamed.extend(node.inputs.iter().copied().zip(inputs.iter().copied()));
        let fusion = Fusion::ending_in(graph, node, &uses);
        fusion.map(|fusion| Ok(vec![(fusion.build)(b, &|value| renamed[&value])?])).transpose()
    })?;
    linear_loss::share_logits(fused)
}

/// The graph with the decomposed twin in the place of each fused primitive that is not to be `kept`, if it has any.
pub fn decompose(graph: &Graph, kept: impl Fn(&Node) -> bool) -> Result<Option<Graph>> {
    let goes = |node: &Node| node.op.is_fused() && !kept(node);
    if !graph.nodes().iter().any(goes) {
        return Ok(None);
    }
    let plain = rewrite(graph, |b, node, inputs| goes(node).then(|| node.op.decomposed(b, inputs)).transpose())?;
    // A gradient's twin repeats the forward one, and now shares its values.
    optimize(plain, &[Pass::Simplify, Pass::CommonSubexpressions, Pass::DeadCode]).map(Some)
}
