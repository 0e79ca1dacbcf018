//! The CPU as a device: it maps the steps of a schedule to kernels, and runs them on the process's thread pool.

mod buffer;
mod calls;
mod executable;
mod frame;
mod target;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};

use onnxfit_error::{Error, ErrorKind, Result};
use onnxfit_graph::Graph;
use onnxfit_kernels::{Buffer, Cpu};
pub use onnxfit_kernels::{Isa, scratch_bytes};
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Device, DeviceBuffer, Executable, Parameters, Precision, Roofline};
use onnxfit_schedule::{Packing, Schedule};
use onnxfit_tensor::Tensor;
use onnxfit_threads::Threads;
pub use onnxfit_threads::physical_cores;

use buffer::CpuBuffer;
use executable::CpuExecutable;
use target::CpuTarget;

/// Tuned kernels for one instruction set. The number of threads changes no bit of a result.
pub struct CpuDevice {
    isa: Isa,
    threads: Threads,
    memory: MemoryBudget,
    /// For `float32`, and for bf16.
    rooflines: [OnceLock<Option<Roofline>>; 2],
}

impl CpuDevice {
    /// With the instruction set that `ONNXFIT_ISA` names, or else the fastest. The caller's thread is one of `threads`.
    pub fn new(threads: usize, memory: MemoryBudget) -> Result<Self> {
        Self::with_isa(Isa::from_env()?, threads, memory)
    }

    /// With this instruction set.
    pub fn with_isa(isa: Isa, threads: usize, memory: MemoryBudget) -> Result<Self> {
        let refused = |cause| {
            Error::new(ErrorKind::System, format!("could not start {threads} threads: {cause}")).with_source(cause)
        };
        Ok(Self::with_threads(isa, Threads::new(threads).map_err(refused)?, memory))
    }

    /// On these threads.
    pub fn with_threads(isa: Isa, threads: Threads, memory: MemoryBudget) -> Self {
        Self { isa, threads, memory, rooflines: Default::default() }
    }

    fn cpu(&self, precision: Precision) -> Cpu {
        let rounding = self.isa.with_bf16().filter(|_| precision == Precision::Bf16);
        Cpu::new(rounding.unwrap_or(self.isa), self.threads.clone())
    }
}

impl fmt::Debug for CpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuDevice({}, {} threads)", self.isa, self.threads.count())
    }
}

impl Device for CpuDevice {
    fn describe(&self) -> String {
        self.isa.to_string()
    }

    fn has(&self, precision: Precision) -> bool {
        precision == Precision::F32 || self.isa.with_bf16().is_some()
    }

    fn memory(&self) -> &MemoryBudget {
        &self.memory
    }

    fn roofline(&self, precision: Precision) -> Option<Roofline> {
        *self.rooflines[usize::from(precision == Precision::Bf16)].get_or_init(|| {
            let mut cpu = self.cpu(precision);
            Some(Roofline { flops: cpu.peak_flops(), bandwidth: cpu.peak_bandwidth().ok()? })
        })
    }

    fn upload(&self, tensor: &mut Tensor, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(CpuBuffer::new(self.cpu(Precision::F32), tensor, packing)?))
    }

    fn can_read(&self, buffer: &dyn DeviceBuffer) -> bool {
        (buffer as &dyn Any).is::<CpuBuffer>()
    }

    fn compile(&self, graph: Graph, precision: Precision, parameters: &Parameters) -> Result<Box<dyn Executable>> {
        // Planning a window takes time and memory in proportion to the image, so an absurd one is refused first.
        let sizes = graph.nodes().iter().flat_map(|node| &node.outputs).map(|&value| graph.ty(value).checked_bytes());
        Buffer::zeroed(sizes.map(|bytes| bytes.unwrap_or(usize::MAX)).max().unwrap_or(0))?;
        let cpu = self.cpu(precision);
        let schedule = Schedule::new(&graph, &CpuTarget(cpu.isa()), &|name| parameters.packing(name))?;
        Ok(Box::new(CpuExecutable::new(cpu, schedule)?))
    }
}
