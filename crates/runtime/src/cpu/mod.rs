//! The planned CPU back end.
//!
//! A graph is [rewritten](rewrites), made to [recompute] what is cheap, and [ordered](order) so that what can fuse
//! stands together. It is then [lowered](lower) to [steps](step) over [views](view) of buffers. Those are
//! [scheduled](crate::schedule) into an arena, and the [plan] runs them.

mod lower;
mod order;
mod plan;
mod recompute;
mod rewrites;
mod step;
mod view;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use onnxfit_graph::{Graph, Pass};
use onnxfit_kernels::{Buffer, Cpu, Isa};

use crate::backend::{Backend, Plan};
use crate::memory::{Arena, MemoryBudget};
use crate::{Error, Parameters, Result};

/// What all plans of a session share.
struct Machine {
    cpu: Cpu,
    arena: Arena,
}

#[derive(Clone)]
pub(crate) struct CpuBackend(Arc<Mutex<Machine>>);

impl CpuBackend {
    pub(crate) fn new(isa: Isa, threads: usize, memory: MemoryBudget) -> Result<Self> {
        let cpu = Cpu::new(isa, threads).map_err(|source| Error::Threads { threads, source })?;
        Ok(Self(Arc::new(Mutex::new(Machine { cpu, arena: Arena::new(memory) }))))
    }

    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for CpuBackend {
    fn compile(&mut self, graph: Graph, parameters: &Parameters) -> Result<Box<dyn Plan>> {
        let graph = Pass::DeadCode.run(&recompute::apply(&rewrites::apply(&graph)?)?)?;
        // Walking a window takes time and memory in proportion to the image, so an absurd one is refused first.
        let largest = graph.nodes().iter().flat_map(|node| &node.outputs).map(|&value| graph.ty(value).checked_bytes());
        Buffer::zeroed(largest.map(|bytes| bytes.unwrap_or(usize::MAX)).max().unwrap_or(0))?;
        let lowered = lower::lower(&graph, parameters, &mut self.machine().cpu)?;
        Ok(Box::new(plan::CpuPlan::new(self.clone(), graph, lowered)))
    }

    fn free_workspace(&mut self) {
        self.machine().arena.free();
    }
}
