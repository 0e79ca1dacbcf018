//! A schedule's steps as sizes and costs, and what running them takes.

use onnxfit_graph::{Node, Op};

use super::{MemoryPlan, Task, Work};
use crate::{Buffer, Kernel, Schedule, Step, View};

/// About how much arithmetic a device does in the time that it reads or writes one byte.
const FLOPS_PER_BYTE: f64 = 10.0;

/// What one run of a schedule takes, besides its inputs and the parameters.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The arena within the budget that was asked about, or the smallest if none fits.
    pub bytes: usize,
    /// The arena with no recomputation.
    pub plain_bytes: usize,
    /// The arena for the outputs alone, with no gradients or updates.
    pub forward_bytes: usize,
    /// The estimated cost of recomputation, as a share of a run without it.
    pub overhead: f64,
}

fn touched_bytes(step: &Step) -> usize {
    step.views().map(|view| view.bytes().len()).sum()
}

impl Schedule {
    /// The cheapest plan that was found whose arena has at most `budget` bytes, or else the smallest.
    pub fn plan_memory(&self, budget: usize) -> MemoryPlan {
        self.work().plan(budget)
    }

    /// The most that a run takes outside the arena. The interpreter and host calls work on copies of their tensors.
    pub fn copied_bytes(&self) -> usize {
        let interpreted = self.steps.iter().filter(|step| matches!(step.kernel, Kernel::Interpret(_)));
        let is_copied = |node: &&Node| self.limits.copies_inputs && matches!(node.op, Op::Input(_) | Op::Constant(_));
        let leaves = self.graph.nodes().iter().filter(is_copied).map(|node| self.graph.ty(node.outputs[0]));
        interpreted.map(touched_bytes).max().unwrap_or(0) + leaves.map(|ty| self.limits.bytes_of(ty)).sum::<usize>()
    }

    /// What a run would take, given so many bytes.
    pub fn footprint(&self, budget: usize) -> Footprint {
        let (work, copies) = (self.work(), self.copied_bytes());
        let MemoryPlan { bytes, overhead, .. } = work.plan(budget.saturating_sub(copies));
        let [plain_bytes, forward_bytes] = [&work, &work.for_outputs()].map(|work| work.plan(usize::MAX).bytes);
        // Placing them with care takes long, and matters only if the room is tight.
        let forward_bytes = if forward_bytes > budget / 2 { work.for_outputs().plan(0).bytes } else { forward_bytes };
        let [bytes, plain_bytes, forward_bytes] = [bytes, plain_bytes, forward_bytes].map(|bytes| bytes + copies);
        Footprint { bytes, plain_bytes, forward_bytes, overhead }
    }

    fn work(&self) -> Work {
        let buffer = |view: &View| view.buffer.0;
        let task = |step: &Step| Task {
            reads: step.reads.iter().map(buffer).collect(),
            writes: step.written().map(buffer).collect(),
            cost: self.flops(step) + FLOPS_PER_BYTE * touched_bytes(step) as f64,
            is_copy: step.is_whole_copy,
        };
        let in_arena = |buffer: &Buffer| if let Buffer::Arena { bytes } = buffer { Some(*bytes) } else { None };
        let caller = Task { reads: self.outputs.iter().map(buffer).collect(), ..Task::default() };
        Work {
            buffers: self.buffers.iter().map(in_arena).collect(),
            tasks: self.steps.iter().map(task).chain([caller]).collect(),
            alignment: self.limits.alignment,
        }
    }
}
