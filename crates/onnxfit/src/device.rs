//! The back ends that a graph can run on.

use onnxfit_cpu::CpuDevice;
use onnxfit_runtime::memory::MemoryBudget;
use onnxfit_runtime::{Reference, SessionOptions};

use crate::Result;

/// A back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Planned, on tuned kernels.
    #[default]
    Cpu,
    /// The reference interpreter: slow, and the oracle for the others.
    Reference,
}

impl Device {
    /// Starts the device. All sessions with these options, or with copies of them, share it.
    pub(crate) fn open(self, threads: Option<usize>, memory: MemoryBudget) -> Result<SessionOptions> {
        Ok(match self {
            Self::Cpu => SessionOptions::new(CpuDevice::new(threads.unwrap_or_else(cores), memory)?),
            Self::Reference => SessionOptions::new(Reference::default()),
        })
    }
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
