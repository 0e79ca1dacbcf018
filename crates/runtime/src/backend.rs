//! The seam between sessions and devices: a back end compiles a whole graph, owns its buffers and runs it.

use onnxfit_graph::Graph;
use onnxfit_tensor::Tensor;

use crate::memory::PlanMemory;
use crate::{Parameters, Result, StepTime};

pub(crate) trait Backend: Send {
    /// `parameters` holds each of the graph's, with the right type.
    fn compile(&mut self, graph: Graph, parameters: &Parameters) -> Result<Box<dyn Plan>>;

    /// Gives back the memory that plans need only while they run.
    fn free_workspace(&mut self) {}
}

pub(crate) trait Plan: Send {
    /// Puts the parameters in the order that a run keeps them in.
    fn arrange(&mut self, _parameters: &mut Parameters) -> Result<()> {
        Ok(())
    }

    /// Runs the graph, and applies its updates. Inputs are in the graph's order and of its types. Outputs are in its
    /// order too, and hold the last run's results, whose memory can be used again.
    fn run(&mut self, inputs: &[(&str, &Tensor)], parameters: &mut Parameters, outputs: &mut [Tensor]) -> Result<()>;

    /// What a run would take, given so many bytes.
    fn memory(&self, _budget: usize) -> PlanMemory {
        PlanMemory::default()
    }

    /// The times of the steps, if the plan has any.
    fn profile(&self) -> Vec<StepTime> {
        Vec::new()
    }
}
