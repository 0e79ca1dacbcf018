//! Running lowered steps.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use onnxfit_graph::Graph;
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::lower::Lowered;
use super::step::{Frame, Home, Place, Region, Step};
use super::{CpuBackend, Machine};
use crate::backend::Plan;
use crate::memory::PlanMemory;
use crate::schedule::{Schedule, Task, Work};
use crate::{Parameters, Result, StepTime};

/// About how much arithmetic a core does in the time that it reads or writes one byte.
const FLOPS_PER_BYTE: f64 = 10.0;

pub(super) struct CpuPlan {
    backend: CpuBackend,
    /// Kept to name nodes in errors.
    graph: Graph,
    homes: Vec<Home>,
    steps: Vec<Step>,
    outputs: Vec<Region>,
    schedule: Schedule,
    places: Vec<Place>,
    /// For each step, summed over the runs but the first.
    times: Vec<Duration>,
    runs: u64,
}

impl CpuPlan {
    pub(super) fn new(backend: CpuBackend, graph: Graph, Lowered { homes, steps, outputs }: Lowered) -> Self {
        // The soundness of `run` rests on these checks and on the schedule's.
        let is_writable =
            |region: &Region| matches!(homes[region.buffer.0], Home::Arena { .. } | Home::Parameter { .. });
        assert!(steps.iter().all(|step| step.writes_are_exclusive() && step.writes.iter().all(is_writable)));

        let schedule = work(&graph, &homes, &steps, &outputs).schedule(usize::MAX);
        let (places, times) = (Vec::with_capacity(homes.len()), vec![Duration::ZERO; steps.len()]);
        Self { backend, graph, homes, steps, outputs, schedule, places, times, runs: 0 }
    }

    fn work(&self) -> Work {
        work(&self.graph, &self.homes, &self.steps, &self.outputs)
    }
}

/// The steps as the scheduler sees them.
fn work(graph: &Graph, homes: &[Home], steps: &[Step], outputs: &[Region]) -> Work {
    let buffers = |regions: &[Region]| regions.iter().map(|region| region.buffer.0).collect();
    let task = |step: &Step| {
        let bytes: usize = step.reads.iter().chain(&step.writes).map(|region| region.bytes.len()).sum();
        let cost = flops(graph, step) + FLOPS_PER_BYTE * bytes as f64;
        Task { reads: buffers(&step.reads), writes: buffers(&step.writes), cost, is_copy: step.is_whole_copy }
    };
    Work {
        buffers: homes.iter().map(|home| if let Home::Arena { bytes } = home { Some(*bytes) } else { None }).collect(),
        tasks: steps.iter().map(task).chain([Task { reads: buffers(outputs), ..Task::default() }]).collect(),
    }
}

/// The most that a step takes outside the arena. The interpreter and host calls work on copies of their tensors.
fn copied_bytes(steps: &[Step]) -> usize {
    let bytes = |step: &Step| step.reads.iter().chain(&step.writes).map(|region| region.bytes.len()).sum();
    steps.iter().filter(|step| step.kind == "reference").map(bytes).max().unwrap_or(0)
}

fn flops(graph: &Graph, step: &Step) -> f64 {
    if step.kind == "copy" { 0.0 } else { graph.flops(&graph.nodes()[step.node]) }
}

impl Plan for CpuPlan {
    fn arrange(&mut self, parameters: &mut Parameters) -> Result<()> {
        let cpu = &mut self.backend.machine().cpu;
        self.homes.iter().try_for_each(|home| match home {
            Home::Parameter { name, ty, packing } => parameters.arranged(name, ty, *packing, cpu).map(drop),
            _ => Ok(()),
        })
    }

    fn run(&mut self, inputs: &[(&str, &Tensor)], parameters: &mut Parameters, outputs: &mut [Tensor]) -> Result<()> {
        let Machine { cpu, arena } = &mut *self.backend.machine();
        if self.runs == 0 {
            let input_bytes = inputs.iter().map(|(_, tensor)| tensor.bytes().len()).sum();
            let copies = copied_bytes(&self.steps);
            arena.fit(self.schedule.bytes + copies, input_bytes, |room| {
                self.schedule =
                    work(&self.graph, &self.homes, &self.steps, &self.outputs).schedule(room.saturating_sub(copies));
                self.schedule.bytes + copies
            })?;
        }
        let mut lease = arena.lease(self.schedule.bytes)?;
        let arena = Place(lease.bytes());
        let read_only = |bytes: &[u8]| Place(std::ptr::from_ref(bytes).cast_mut());
        self.places.clear();
        for home in &self.homes {
            self.places.push(match home {
                Home::Arena { .. } => read_only(&[]),
                Home::Input(index) => read_only(inputs[*index].1.bytes()),
                Home::Constant(bytes) => read_only(bytes),
                Home::Parameter { name, ty, packing } => Place(parameters.arranged(name, ty, *packing, cpu)?),
            });
        }
        if self.runs == 1 {
            self.times.fill(Duration::ZERO);
        }
        self.runs += 1;
        let mut start = Instant::now();
        for slot in &self.schedule.slots {
            for &(buffer, offset) in &slot.placed {
                let Home::Arena { bytes } = self.homes[buffer] else { unreachable!("only the arena is scheduled") };
                // SAFETY: the arena is leased for this whole call.
                self.places[buffer] = Place(unsafe { arena.part(&(offset..offset + bytes)) });
            }
            let Some(step) = self.steps.get(slot.task).filter(|_| !slot.is_elided) else { continue };
            let time = &mut self.times[slot.task];
            // SAFETY: all homes are borrowed for this whole call, and each parameter has one buffer. `new` checked that
            // the step writes only to writable buffers that it does not also read, and the arena keeps those apart.
            let frame = unsafe { Frame::new(step, &self.places) };
            (step.kernel)(cpu, &frame)
                .map_err(|problem| self.graph.error_at(&self.graph.nodes()[step.node], problem))?;
            let end = Instant::now();
            (*time, start) = (*time + (end - start), end);
        }
        for ((output, region), (_, value)) in outputs.iter_mut().zip(&self.outputs).zip(self.graph.outputs()) {
            // SAFETY: the place is still borrowed, and no step is running.
            store(output, self.graph.ty(*value), unsafe { &*self.places[region.buffer.0].part(&region.bytes) });
        }
        Ok(())
    }

    fn memory(&self, budget: usize) -> PlanMemory {
        let (work, copies) = (self.work(), copied_bytes(&self.steps));
        let Schedule { bytes, overhead, .. } = work.schedule(budget.saturating_sub(copies));
        let [plain_bytes, forward_bytes] = [&work, &work.for_outputs()].map(|work| work.schedule(usize::MAX).bytes);
        // Placing them with care takes long, and matters only if the room is tight.
        let forward_bytes =
            if forward_bytes > budget / 2 { work.for_outputs().schedule(0).bytes } else { forward_bytes };
        let [bytes, plain_bytes, forward_bytes] = [bytes, plain_bytes, forward_bytes].map(|bytes| bytes + copies);
        PlanMemory { bytes, plain_bytes, forward_bytes, overhead }
    }

    fn profile(&self) -> Vec<StepTime> {
        let step_time = |(step, &time): (&Step, &Duration)| {
            let (node, runs) = (self.graph.nodes()[step.node].name.to_string(), self.runs - u64::from(self.runs > 1));
            StepTime { node, kind: step.kind, time, flops: runs as f64 * flops(&self.graph, step) }
        };
        self.steps.iter().zip(&self.times).map(step_time).collect()
    }
}

/// Makes `output` hold `bytes`, in its old memory if that fits and the caller has kept no clone of it.
fn store(output: &mut Tensor, ty: &TensorType, bytes: &[u8]) {
    let fits = ty.dtype == DType::F32 && output.shape() == ty.shape;
    match output.values_mut::<f32>() {
        Ok(values) if fits => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        _ => *output = Tensor::from_bytes(ty.dtype, ty.shape.clone(), bytes).expect("an output is dense"),
    }
}
