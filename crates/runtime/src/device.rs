//! What a device must offer: it owns the parameters' buffers, and compiles and runs whole graphs.

use std::fmt::Debug;
use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::Graph;
use onnxfit_schedule::{Packing, Schedule};
use onnxfit_tensor::{DeviceElements, Tensor};

use crate::memory::{Arena, MemoryBudget};
use crate::{Parameters, Roofline, StepTime, Traffic};

/// What products and convolutions multiply. Their sums, all other arithmetic and all weights are always `float32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// The operands as they are.
    #[default]
    #[serde(alias = "float32", alias = "fp32")]
    F32,
    /// The operands rounded to bf16, where the CPU has AVX-512 BF16 and that is faster.
    #[serde(alias = "bfloat16")]
    Bf16,
}

/// Where graphs run. One device serves all the sessions of a run, from any thread.
pub trait Device: Debug + Send + Sync + 'static {
    /// What about it decides the bits of a result, such as its instruction set.
    fn describe(&self) -> String;

    /// Whether it can compute so. If not, it uses `float32`.
    fn has(&self, precision: Precision) -> bool;

    /// Whether its buffers are in the host's memory, so that [mapping](DeviceBuffer::map) one costs nothing.
    fn is_host(&self) -> bool {
        true
    }

    /// The memory that its sessions share.
    fn memory(&self) -> &MemoryBudget;

    /// What it can do at best, if it can measure that. The first call may take a tenth of a second.
    fn roofline(&self, _precision: Precision) -> Option<Roofline> {
        None
    }

    /// A buffer with the tensor's elements, in this order.
    ///
    /// If this succeeds it may have emptied `tensor`, so that a large weight is never in memory twice.
    fn upload(&self, tensor: &mut Tensor, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>>;

    /// Whether its plans can read a buffer, which another device may have made.
    fn can_read(&self, buffer: &dyn DeviceBuffer) -> bool;

    /// `parameters` holds each of the graph's, with the right type.
    fn compile(&self, graph: Graph, precision: Precision, parameters: &Parameters) -> Result<Box<dyn Executable>>;
}

/// One parameter's elements, in a device's memory.
pub trait DeviceBuffer: DeviceElements {
    /// Their order, unless it is row-major.
    fn packing(&self) -> Option<Packing>;

    /// A copy on the same device, in this order.
    fn copy(&self, packing: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>>;

    /// Lends `float32` elements to the host, in the buffer's own order. What is written reaches the next run.
    fn map(&mut self) -> Result<&mut [f32]>;
}

/// What an [`Executable`] works on.
pub struct Run<'a> {
    /// In the graph's order, and of its types.
    pub inputs: &'a [(&'a str, &'a Tensor)],
    /// What the graph reads and updates.
    pub parameters: &'a mut Parameters,
    /// In the graph's order. They hold the last run's results, whose memory can be used again.
    pub outputs: &'a mut [Tensor],
    /// The session's claim to memory that lasts for one run.
    pub arena: &'a Arena,
}

/// A compiled graph: a plan.
pub trait Executable: Send {
    /// Runs the graph, and applies its updates. Those may still be under way, but whatever reads them waits.
    fn run(&mut self, run: Run<'_>) -> Result<()>;

    /// The steps that it takes, if it has been scheduled.
    fn schedule(&self) -> Option<&Schedule>;

    /// How long those have taken.
    fn profile(&self) -> Vec<StepTime>;

    /// What its last run passed between the host and the device, if those are apart.
    fn traffic(&self) -> Option<Traffic> {
        None
    }
}
