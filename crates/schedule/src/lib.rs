//! From a graph to the steps that a device runs, as plain data. Nothing here knows a device.
//!
//! A graph is rewritten to save passes over memory, made to recompute what is cheap, and ordered
//! so that what can fuse stands together. It is then lowered to [`Step`]s over [`View`]s of buffers, in the
//! layouts and with the fusions that a [`Target`] takes. A [`MemoryPlan`] places those buffers in one arena.
//!
//! A [`Schedule`] prints as a line for each buffer and each step.

#![forbid(unsafe_code)]

mod kernel;
mod lower;
mod memory;
mod order;
mod packing;
mod print;
mod recompute;
mod rewrites;
mod target;
mod view;

use onnxfit_graph::{Graph, Node, Op, Pass, Result, decompose};
use onnxfit_tensor::{Tensor, TensorType};

pub use kernel::{Chain, ConvShape, Direction, Epilogue, Instruction, Kernel, Layer, NormShape, PoolKind};
pub use memory::{Footprint, MemoryPlan, Slot};
pub use packing::Packing;
pub use target::{EpilogueOp, Fusion, Limits, Target};
pub use view::{Span, StridedCopy, View};

/// A position in [`Schedule::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Where a buffer's bytes come from.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Buffer {
    /// They last for a part of one run, at a place that the memory plan gives.
    Arena { bytes: usize },
    /// The graph's input at this position.
    Input(usize),
    /// A parameter, which the device keeps in this order.
    Parameter { name: String, ty: TensorType, packing: Option<Packing> },
    /// A tensor that the device puts in this order once.
    Constant { tensor: Tensor, packing: Option<Packing> },
}

/// One kernel call, and the memory that it may touch.
#[derive(Clone, Debug)]
pub struct Step {
    /// The position in [`Schedule::graph`] of the node that errors and profiles name.
    pub node: usize,
    /// What it does.
    pub kernel: Kernel,
    /// What it only reads.
    pub reads: Vec<View>,
    /// It may read these too.
    pub writes: Vec<View>,
    /// The scratch memory that the target asked for.
    pub workspace: Option<View>,
    /// Whether it only copies one whole buffer to another, which the memory plan may do by handing over the memory.
    pub is_whole_copy: bool,
}

impl Step {
    /// All that it may write, its workspace last.
    pub fn written(&self) -> impl Iterator<Item = &View> + Clone {
        self.writes.iter().chain(&self.workspace)
    }

    /// All that it touches.
    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        self.reads.iter().chain(self.written())
    }
}

/// A graph as steps over buffers.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The graph after the rewrites.
    pub graph: Graph,
    /// What the steps' views lie in.
    pub buffers: Vec<Buffer>,
    /// In the order in which they first run.
    pub steps: Vec<Step>,
    /// Row-major, in the graph's order.
    pub outputs: Vec<View>,
    limits: Limits,
}

impl Schedule {
    /// `stored` gives the order that a parameter is in now, which it keeps unless a product wants another.
    pub fn new(graph: &Graph, target: &dyn Target, stored: &dyn Fn(&str) -> Option<Packing>) -> Result<Self> {
        let has_kernel = |node: &Node| {
            let (inputs, outputs) = (graph.types(&node.inputs), graph.types(&node.outputs));
            inputs.iter().all(|ty| ty.count() > 0) && target.supports(&node.op, &inputs, &outputs)
        };
        let decomposed = decompose(graph, has_kernel)?;
        let graph = Pass::DeadCode.run(&recompute::apply(&rewrites::apply(decomposed.as_ref().unwrap_or(graph))?)?)?;
        let (mut buffers, mut steps, outputs) = lower::lower(&graph, target, stored);
        memory::drop_cheap_inputs(&mut buffers, &mut steps, &outputs);
        if target.fuses(Fusion::NormGradientInPlace) {
            memory::overwrite_dead_images(&buffers, &mut steps, &outputs);
        }
        Ok(Self { graph, buffers, steps, outputs, limits: target.limits() })
    }

    /// The bytes that a step must read and write, if it touches each once. A lookup reads only what it gives.
    pub fn bytes(&self, step: &Step) -> f64 {
        let size = |view: &View| view.bytes().len().min(view.ty.count() * view.ty.dtype.size());
        let [read, written] = [&step.reads, &step.writes].map(|views| views.iter().map(size).sum::<usize>());
        let bytes = match step.kernel {
            Kernel::Copy(_) => read + written.min(step.reads[0].ty.count() * step.reads[0].ty.dtype.size()),
            Kernel::Primitive(Op::Gather { .. }) => 2 * written,
            Kernel::Update(_) | Kernel::WeightGradient { update: Some(_), .. } => read + 2 * written,
            _ => read + written,
        };
        bytes as f64
    }

    /// The multiplications and additions of a step that is a product or a convolution, as that is defined.
    pub fn flops(&self, step: &Step) -> f64 {
        if matches!(step.kernel, Kernel::Copy(_)) { 0.0 } else { self.graph.flops(&self.graph.nodes()[step.node]) }
    }
}
