//! Running a schedule's steps.

#![allow(unsafe_code)]

use std::any::Any;
use std::time::{Duration, Instant};

use onnxfit_error::Result;
use onnxfit_kernels::Cpu;
use onnxfit_runtime::{Executable, Parameters, Run, StepTime};
use onnxfit_schedule::{Buffer, MemoryPlan, Schedule, Step};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::buffer::CpuBuffer;
use crate::calls::{self, Call};
use crate::frame::{Frame, Place, Region, Regions};

pub(crate) struct CpuExecutable {
    cpu: Cpu,
    schedule: Schedule,
    /// By step.
    calls: Vec<(Call, Regions)>,
    /// By buffer.
    constants: Vec<Option<CpuBuffer>>,
    is_written: Vec<bool>,
    places: Vec<Place>,
    /// Made for the first run, when the room is known.
    plan: Option<MemoryPlan>,
    /// For each step, summed over the runs but the first.
    times: Vec<Duration>,
    runs: u64,
}

impl CpuExecutable {
    pub fn new(cpu: Cpu, schedule: Schedule) -> Result<Self> {
        let Schedule { buffers, steps, .. } = &schedule;
        let mut is_written = vec![false; buffers.len()];
        for view in steps.iter().flat_map(Step::written) {
            // The soundness of `run` rests on this check, on that of the regions, and on the memory plan.
            assert!(matches!(buffers[view.buffer.0], Buffer::Arena { .. } | Buffer::Parameter { .. }));
            is_written[view.buffer.0] = true;
        }
        let constant = |buffer: &Buffer| match buffer {
            Buffer::Constant { tensor, packing } => {
                CpuBuffer::new(cpu.clone(), &mut tensor.clone(), *packing).map(Some)
            }
            _ => Ok(None),
        };
        Ok(Self {
            calls: steps.iter().map(|step| (calls::call(cpu.isa(), step), Regions::of(step))).collect(),
            constants: buffers.iter().map(constant).collect::<Result<_>>()?,
            places: Vec::with_capacity(buffers.len()),
            times: vec![Duration::ZERO; steps.len()],
            plan: None,
            runs: 0,
            is_written,
            schedule,
            cpu,
        })
    }

    /// Finds the buffers outside the arena.
    fn locate(&mut self, inputs: &[(&str, &Tensor)], parameters: &mut Parameters) -> Result<()> {
        const OURS: &str = "a session's parameters are on its device";
        let read_only = |bytes: &[u8]| Place(std::ptr::from_ref(bytes).cast_mut());
        self.places.clear();
        for (id, buffer) in self.schedule.buffers.iter().enumerate() {
            self.places.push(match buffer {
                Buffer::Input(position) => read_only(inputs[*position].1.bytes()),
                Buffer::Parameter { name, ty, packing } if self.is_written[id] => {
                    let buffer: &mut dyn Any = parameters.buffer_mut(name, ty, *packing)?;
                    Place(buffer.downcast_mut::<CpuBuffer>().expect(OURS).bytes_mut()?)
                }
                Buffer::Parameter { name, ty, packing } => {
                    let buffer: &dyn Any = parameters.buffer(name, ty, *packing)?;
                    read_only(buffer.downcast_ref::<CpuBuffer>().expect(OURS).bytes())
                }
                _ => read_only(self.constants[id].as_ref().map_or(&[], CpuBuffer::bytes)),
            });
        }
        Ok(())
    }
}

impl Executable for CpuExecutable {
    fn run(&mut self, Run { inputs, parameters, outputs, arena }: Run<'_>) -> Result<()> {
        self.locate(inputs, parameters)?;
        let Schedule { graph, buffers, steps, .. } = &self.schedule;
        let plan = match &mut self.plan {
            Some(plan) => plan,
            none => none.insert(arena.plan(&self.schedule, inputs.iter().map(|(_, input)| input.bytes().len()).sum())?),
        };
        let mut lease = arena.lease(plan.bytes, || Ok(onnxfit_kernels::Buffer::zeroed(plan.bytes)?))?;
        let arena = Place(&mut **lease.memory::<onnxfit_kernels::Buffer>().expect("the device made its arenas"));

        if self.runs == 1 {
            self.times.fill(Duration::ZERO);
        }
        self.runs += 1;
        // A sanitizer sees a kernel overrun a buffer only if that is an allocation of its own.
        let (mut start, mut apart) = (Instant::now(), Vec::new());
        for slot in &plan.slots {
            for &(buffer, offset) in &slot.placed {
                let Buffer::Arena { bytes } = buffers[buffer] else { unreachable!("only the arena is planned") };
                // SAFETY: the arena is leased for this whole call.
                self.places[buffer] = Place(unsafe { arena.part(&(offset..offset + bytes)) });
                if cfg!(separate_buffers) {
                    apart.push(onnxfit_kernels::Buffer::zeroed(bytes)?);
                    self.places[buffer] = Place(&mut **apart.last_mut().expect("it was just pushed"));
                }
            }
            let Some((call, regions)) = self.calls.get(slot.task) else { continue };
            if slot.is_elided && !cfg!(separate_buffers) {
                self.cpu.mark();
                continue;
            }
            // SAFETY: all buffers are borrowed for this whole call, and a parameter that is written has a buffer that
            // nothing else holds. `new` checked that the step writes only to writable buffers that it does not also
            // read, and the memory plan keeps those apart.
            let frame = unsafe { Frame::new(regions, &self.places) };
            call(&mut self.cpu, &frame)
                .map_err(|problem| graph.error_at(&graph.nodes()[steps[slot.task].node], problem))?;
            self.cpu.mark();
            let end = Instant::now();
            self.times[slot.task] += end - std::mem::replace(&mut start, end);
        }

        for (output, view) in outputs.iter_mut().zip(&self.schedule.outputs) {
            let Region { buffer, bytes } = Region::of(view);
            // SAFETY: the place is still borrowed, and no step is running.
            store(output, &view.ty, unsafe { &*self.places[buffer].part(&bytes) });
        }
        Ok(())
    }

    fn schedule(&self) -> Option<&Schedule> {
        Some(&self.schedule)
    }

    fn profile(&self) -> Vec<StepTime> {
        StepTime::of(&self.schedule, &self.times, self.runs)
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
