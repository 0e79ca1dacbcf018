//! Optional passes. None changes what a graph computes, but for rounding, so a graph without them is their oracle.

mod fold;
mod simplify;
mod verify;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

pub use verify::verify;

use crate::rewrite::rebuild;
use crate::{Graph, Op, Result, Value, rewrite};

/// One pass over a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// Removes the nodes that no output or update needs. Inputs stay.
    DeadCode,
    /// Puts a fused primitive in the place of attention, RMSNorm, rotary positions and the cross-entropy of a large
    /// layer, where they are spelled out. It must see them as autodiff did, so it comes before other rewrites.
    Fuse,
    /// Computes ahead what depends on constants only, unless the result is much larger than they are. A graph
    /// that asks for too much of that is refused.
    FoldConstants,
    /// Merges chains of reshapes, transposes and broadcasts, and removes arithmetic that does nothing.
    Simplify,
    /// Merges nodes that compute the same thing.
    CommonSubexpressions,
}

impl Pass {
    /// Every pass, in an order in which each helps the next.
    pub const PIPELINE: &[Pass] =
        &[Pass::Fuse, Pass::DeadCode, Pass::FoldConstants, Pass::Simplify, Pass::CommonSubexpressions, Pass::DeadCode];

    /// Runs the pass.
    pub fn run(self, graph: &Graph) -> Result<Graph> {
        match self {
            Pass::DeadCode => remove_dead_code(graph),
            Pass::Fuse => crate::fusion::fuse(graph),
            Pass::FoldConstants => fold::fold_constants(graph),
            Pass::Simplify => rewrite(graph, simplify::simplify),
            Pass::CommonSubexpressions => merge_common_subexpressions(graph),
        }
    }
}

/// Runs `passes` in order. Builds with debug assertions [`verify`] the graph after each.
pub fn optimize(graph: Graph, passes: &[Pass]) -> Result<Graph> {
    passes.iter().try_fold(graph, |before, pass| {
        let after = pass.run(&before)?;
        if cfg!(debug_assertions) {
            verify(&after)?;
            verify::same_results(&before, &after)?;
        }
        Ok(after)
    })
}

fn remove_dead_code(graph: &Graph) -> Result<Graph> {
    let live = graph.needed_by(graph.results().chain(graph.inputs().map(|(_, value)| value)));
    let nodes = graph.nodes().iter().zip(live).filter_map(|(node, live)| live.then_some(node));
    rebuild(graph, nodes, |_, _, _| Ok(None))
}

fn merge_common_subexpressions(graph: &Graph) -> Result<Graph> {
    let mut constants = HashMap::new();
    let mut computed: HashMap<(String, Vec<Value>), Vec<Value>> = HashMap::new();
    rewrite(graph, |b, node, inputs| match &graph.producer(node.outputs[0]).op {
        Op::Input(_) | Op::Parameter(_) => Ok(None),
        // Bytes tell apart what `==` does not, such as the two zeros.
        Op::Constant(tensor) => Ok(Some(vec![
            *constants.entry((tensor.ty(), tensor.bytes())).or_insert_with(|| b.constant(tensor.clone())),
        ])),
        // Floats keep `Op` from being hashed, but its debug form spells out every attribute exactly.
        op => Ok(Some(match computed.entry((format!("{op:?}"), inputs.to_vec())) {
            Entry::Occupied(earlier) => earlier.get().clone(),
            Entry::Vacant(slot) => slot.insert(b.apply(op.clone(), inputs)?).clone(),
        })),
    })
}
