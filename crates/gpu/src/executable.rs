//! Running a schedule.
//!
//! A run returns as soon as its outputs are on the host. In a training step that is after the forward pass, so the next
//! batch is uploaded and encoded while the GPU is still on this one's gradients.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use onnxfit_error::Result;
use onnxfit_graph::reference;
use onnxfit_runtime::memory::{Arena, Reservation};
use onnxfit_runtime::{Executable, Parameters, Run, StepTime, Traffic};
use onnxfit_schedule::{Buffer, Kernel, MemoryPlan, Schedule, Step, View};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::buffer::GpuBuffer;
use crate::commands::{Command, Commands, Layout};
use crate::context::Exhausted;
use crate::dispatches::{Dispatches, Spaces};
use crate::memory::{Allocation, Download, tensor_of};
use crate::wgsl::{Place, Space};
use crate::words::{WORD, rearranged, widened};
use crate::{Shared, timer};

/// The words of the status.
const STATUS: std::ops::Range<usize> = 0..4;

pub(crate) struct GpuExecutable {
    gpu: Arc<Shared>,
    schedule: Schedule,
    layout: Layout,
    /// By buffer.
    is_written: Vec<bool>,
    /// These three are made for the first run, when the room is known.
    plan: Option<MemoryPlan>,
    compiled: Option<(Commands, Dispatches)>,
    own_spaces: Spaces,
    /// For each step, summed over the runs but the first.
    times: Vec<Duration>,
    traffic: Traffic,
}

impl GpuExecutable {
    pub fn new(gpu: Arc<Shared>, schedule: Schedule) -> Self {
        let mut is_written = vec![false; schedule.buffers.len()];
        schedule.steps.iter().flat_map(Step::written).for_each(|view| is_written[view.buffer.0] = true);
        let (layout, times) = (Layout::of(&schedule), vec![Duration::ZERO; schedule.steps.len()]);
        let (plan, compiled, own_spaces, traffic) = Default::default();
        Self { gpu, schedule, layout, is_written, plan, compiled, own_spaces, times, traffic }
    }

    fn make_own_spaces(&self) -> Result<Spaces> {
        let constants = Allocation::new(&self.gpu, self.layout.constant_words)?;
        for (id, buffer) in self.schedule.buffers.iter().enumerate() {
            if let Buffer::Constant { tensor, packing } = buffer {
                let packed = packing.map(|packing| rearranged(tensor, &packing.pack()));
                constants.upload(self.layout.start(id), &widened(packed.as_ref().unwrap_or(tensor)))?;
            }
        }
        let status = Allocation::new(&self.gpu, STATUS.len())?;
        Ok(Spaces::from([(Space::Constants, constants.into()), (Space::Status, status.into())]))
    }

    /// All the memory of a run.
    fn acquire(&mut self, parameters: &mut Parameters, arena: &Arena) -> Result<(Spaces, Reservation)> {
        if self.own_spaces.is_empty() {
            self.own_spaces = self.make_own_spaces()?;
        }
        let mut spaces = self.own_spaces.clone();
        for (id, buffer) in self.schedule.buffers.iter().enumerate() {
            let Buffer::Parameter { name, ty, packing } = buffer else { continue };
            let buffer: &dyn Any = match self.is_written[id] {
                true => &*parameters.buffer_mut(name, ty, *packing)?,
                false => parameters.buffer(name, ty, *packing)?,
            };
            let buffer = buffer.downcast_ref::<GpuBuffer>().expect("a session's parameters are on its device");
            spaces.insert(Space::Parameter(id), buffer.allocation()?);
        }
        let plan = match &mut self.plan {
            Some(plan) => plan,
            none => none.insert(arena.plan(&self.schedule, WORD * self.layout.input_words)?),
        };
        let words = self.layout.input_words + plan.bytes / WORD;
        let mut lease = arena.lease(WORD * words, || Allocation::new(&self.gpu, words).map(Arc::new))?;
        spaces.insert(Space::Arena, lease.memory::<Arc<Allocation>>().expect("it is of this type").clone());
        Ok((spaces, lease))
    }

    /// A GPU does not say how much memory it has. If that runs out, idle arenas go, and then this plan recomputes more.
    fn acquire_what_fits(&mut self, parameters: &mut Parameters, arena: &Arena) -> Result<(Spaces, Reservation)> {
        let mut has_made_room = false;
        loop {
            let error = match self.acquire(parameters, arena) {
                Err(error) if error.cause::<Exhausted>().is_some() => error,
                result => return result,
            };
            self.gpu.memory.free_arenas();
            if std::mem::replace(&mut has_made_room, true) {
                let bytes = self.plan.as_ref().map_or(0, |plan| plan.bytes);
                let smaller = Some(self.schedule.plan_memory(bytes / 4 * 3)).filter(|plan| plan.bytes < bytes);
                (self.plan, self.compiled) = (Some(smaller.ok_or(error)?), None);
            }
        }
    }
}

impl Executable for GpuExecutable {
    fn run(&mut self, Run { inputs, parameters, outputs, arena }: Run<'_>) -> Result<()> {
        self.gpu.context.check()?;
        let (spaces, _lease) = self.acquire_what_fits(parameters, arena)?;
        let Self { gpu, schedule, layout, plan, times, traffic, .. } = self;
        let (commands, dispatches) = match &mut self.compiled {
            Some(compiled) => compiled,
            none => {
                let commands = Commands::new(gpu, schedule, layout, plan.as_ref().expect("it has just been made"))?;
                commands.shaders().for_each(|shader| gpu.options.inspects.iter().for_each(|look| look(&shader.source)));
                let dispatches = Dispatches::new(gpu, &commands)?;
                none.insert((commands, dispatches))
            }
        };
        dispatches.bind(&gpu.context, &spaces);
        for (id, buffer) in schedule.buffers.iter().enumerate() {
            if let Buffer::Input(position) = *buffer {
                spaces[&Space::Arena].write(layout.start(id), &widened(inputs[position].1));
            }
        }
        if traffic.runs == 1 {
            times.fill(Duration::ZERO);
        }
        *traffic = Traffic { runs: traffic.runs + 1, dispatches: dispatches.list.len(), ..Traffic::default() };
        Runner { gpu, schedule, commands, dispatches, spaces: &spaces, times, traffic, next: 0 }.run(outputs)
    }

    fn schedule(&self) -> Option<&Schedule> {
        Some(&self.schedule)
    }

    fn profile(&self) -> Vec<StepTime> {
        StepTime::of(&self.schedule, &self.times, self.traffic.runs)
    }

    fn traffic(&self) -> Option<Traffic> {
        Some(Traffic { peak_bytes: self.gpu.peak.load(Ordering::Relaxed) as usize, ..self.traffic })
    }
}

/// One run's way through the commands.
struct Runner<'a> {
    gpu: &'a Arc<Shared>,
    schedule: &'a Schedule,
    commands: &'a Commands,
    dispatches: &'a Dispatches,
    spaces: &'a Spaces,
    times: &'a mut [Duration],
    traffic: &'a mut Traffic,
    /// The first dispatch that has not been submitted.
    next: usize,
}

/// Tensors on their way to the host, and the status if a step may have failed.
struct Awaited {
    status: Option<Download>,
    tensors: Vec<Download>,
}

impl Runner<'_> {
    fn run(mut self, outputs: &mut [Tensor]) -> Result<()> {
        let (mut waiting, mut results) = (Vec::new(), None);
        for command in &self.commands.list {
            match command {
                Command::Dispatch(_, steps) => waiting.push(&steps[..]),
                Command::Host { step, reads, writes } => {
                    let operands = self.submit(&std::mem::take(&mut waiting), Some(reads))?;
                    self.call_host(*step, operands, writes)?;
                }
                Command::Outputs(places) => results = Some(self.submit(&std::mem::take(&mut waiting), Some(places))?),
            }
        }
        self.submit(&waiting, None)?;
        let results = self.receive(results.expect("a run has its outputs"), &self.schedule.outputs)?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| *output = result);
        Ok(())
    }

    /// Submits the next dispatches, which have these steps, and then the copies of what is `wanted`.
    fn submit(&mut self, steps: &[&[usize]], wanted: Option<&[Place]>) -> Result<Awaited> {
        let (context, dispatches) = (&self.gpu.context, &self.dispatches.list[self.next..][..steps.len()]);
        self.next += steps.len();
        let may_have_failed = wanted.is_some() && self.commands.failures.iter().any(Option::is_some);
        let wanted = wanted.unwrap_or_default();
        if steps.is_empty() && wanted.is_empty() && !may_have_failed {
            return Ok(Awaited { status: None, tensors: Vec::new() });
        }
        let mut encoder = context.encoder();
        if self.gpu.is_timed() {
            for (steps, time) in steps.iter().zip(timer::time(self.gpu, dispatches)?) {
                steps.iter().for_each(|&step| self.times[step] += time / steps.len() as u32);
            }
        } else {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            dispatches.iter().for_each(|dispatch| dispatch.encode(&mut pass));
        }
        let mut download = |Place { space, words }: &Place| {
            self.traffic.read_bytes += WORD * words.len();
            self.spaces[space].download(&mut encoder, words.clone())
        };
        let status = may_have_failed.then(|| download(&Place { space: Space::Status, words: STATUS })).transpose()?;
        let tensors = wanted.iter().map(download).collect::<Result<_>>()?;
        self.traffic.submissions += 1;
        context.submit(encoder).map(|()| Awaited { status, tensors })
    }

    fn receive(&self, Awaited { status, tensors }: Awaited, views: &[View]) -> Result<Vec<Tensor>> {
        let context = &self.gpu.context;
        if let Some(status) = status {
            let words = tensor_of(context, &TensorType::new(DType::U32, [STATUS.len()]), [Ok(status)])?;
            if let &[number @ 1..=u32::MAX, low, high, _] = words.values::<u32>()? {
                self.spaces[&Space::Status].write(0, &[0; WORD]);
                let step = number as usize - 1;
                let Some(&Some(failure)) = self.commands.failures.get(step) else {
                    context.fail("gave back what no shader wrote");
                    return context.check().map(|()| Vec::new());
                };
                return Err(self.error_at(step, failure.problem((u64::from(high) << 32 | u64::from(low)) as i64)));
            }
        }
        views.iter().zip(tensors).map(|(view, download)| tensor_of(context, &view.ty, [Ok(download)])).collect()
    }

    fn error_at(&self, step: usize, problem: onnxfit_graph::Problem) -> onnxfit_error::Error {
        let graph = &self.schedule.graph;
        graph.error_at(&graph.nodes()[self.schedule.steps[step].node], problem).into()
    }

    fn call_host(&mut self, position: usize, operands: Awaited, places: &[Place]) -> Result<()> {
        let Step { kernel: Kernel::Interpret(op), reads, writes, .. } = &self.schedule.steps[position] else {
            unreachable!("all other steps have shaders")
        };
        let (operands, start) = (self.receive(operands, reads)?, Instant::now());
        let types = Vec::from_iter(writes.iter().map(|view| view.ty.clone()));
        let results = reference::evaluate(op, &Vec::from_iter(&operands), &types);
        for (result, place) in results.map_err(|problem| self.error_at(position, problem))?.iter().zip(places) {
            self.spaces[&place.space].write(place.words.start, &widened(result));
        }
        self.times[position] += start.elapsed();
        self.traffic.host_calls += 1;
        Ok(())
    }
}
