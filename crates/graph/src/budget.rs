//! Limits on what is computed ahead, while a graph is built or tidied.
//!
//! Work is counted and not timed, so a graph is refused on every machine or on none.

use crate::{Graph, Node, Op, Problem, Value};

/// The work that any graph may ask for, in elements. The interpreter does it in a few seconds.
const BASE_WORK: f64 = (1u64 << 28) as f64;
/// How often each stored element may be worked on besides, so that a larger model gets a larger budget.
const WORK_PER_STORED: f64 = 16.0;
/// The same for assumed values. They stand for real data, on which a model may run a long loop.
const WORK_PER_ASSUMED: f64 = 1024.0;
/// The interpreter does this many operations of a product in the time that it takes over an element of another node.
const FLOPS_PER_ELEMENT: f64 = 16.0;
/// The memory that any graph's results may take at once.
const BASE_BYTES: f64 = (1u64 << 28) as f64;
/// How many copies of the stored and assumed tensors they may take besides.
const COPIES: f64 = 4.0;

/// The work and the memory that are left.
#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    earned_work: f64,
    earned_bytes: f64,
    spent: f64,
}

pub(crate) fn bytes(graph: &Graph, value: Value) -> f64 {
    graph.ty(value).count() as f64 * graph.dtype(value).size() as f64
}

/// The elements that a node writes, or those that it reads if they are more.
pub(crate) fn work(graph: &Graph, node: &Node) -> f64 {
    let count = |values: &[Value]| values.iter().map(|&value| graph.ty(value).count() as f64).fold(0.0, f64::max);
    match node.op {
        Op::Constant(_) => 0.0,
        Op::Gather { .. } | Op::GatherElements { .. } | Op::Slice { .. } => count(&node.outputs),
        Op::MaxPool(ref window) | Op::SumPool(ref window) => count(&node.inputs)
            .max(count(&node.outputs) * window.kernel.iter().map(|&side| side as f64).product::<f64>()),
        _ => count(&node.outputs).max(count(&node.inputs)) + graph.flops(node) / FLOPS_PER_ELEMENT,
    }
}

impl Budget {
    /// Grows by what a stored tensor, or an assumed one, allows.
    pub fn earn(&mut self, graph: &Graph, value: Value, is_assumed: bool) {
        let rate = if is_assumed { WORK_PER_ASSUMED } else { WORK_PER_STORED };
        self.earned_work += graph.ty(value).count() as f64 * rate;
        self.earned_bytes += bytes(graph, value) * COPIES;
    }

    /// The memory that results may take at once.
    pub fn bytes(&self) -> f64 {
        BASE_BYTES + self.earned_bytes
    }

    /// Counts work that is about to be done while `held` bytes of results are alive, or says which limit is passed.
    pub fn spend(&mut self, work: f64, held: f64) -> Result<(), Problem> {
        self.spent += work;
        let (limit, unit) = match BASE_WORK + self.earned_work {
            limit if self.spent > limit => (limit, "operations"),
            _ if held > self.bytes() => (self.bytes(), "bytes"),
            _ => return Ok(()),
        };
        Err(Problem::Refused(format!(
            "what the model computes from constants, or to decide its shapes and branches, is past the limit of \
             {limit} {unit}; store the results in the file"
        )))
    }
}
