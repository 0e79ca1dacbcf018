//! The reference interpreter as a device: slow, and the oracle for the others.

use std::any::Any;
use std::io;
use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::Graph;
use onnxfit_graph::reference::{self, Tensors};
use onnxfit_schedule::{Packing, Schedule};
use onnxfit_tensor::{DeviceElements, Tensor};

use crate::memory::MemoryBudget;
use crate::{Device, DeviceBuffer, Executable, Parameters, Precision, Run, StepTime};

/// A device that computes each node by itself, in `f64`.
#[derive(Debug, Default)]
pub struct Reference(MemoryBudget);

/// With no schedule, nothing asks for a packing.
struct HostBuffer(Tensor);

impl Device for Reference {
    fn describe(&self) -> String {
        "reference".into()
    }

    fn has(&self, precision: Precision) -> bool {
        precision == Precision::F32
    }

    fn memory(&self) -> &MemoryBudget {
        &self.0
    }

    fn upload(&self, tensor: &mut Tensor, _: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(HostBuffer(tensor.clone())))
    }

    fn can_read(&self, buffer: &dyn DeviceBuffer) -> bool {
        (buffer as &dyn Any).is::<HostBuffer>()
    }

    fn compile(&self, graph: Graph, _: Precision, _: &Parameters) -> Result<Box<dyn Executable>> {
        Ok(Box::new(graph))
    }
}

impl DeviceElements for HostBuffer {
    fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        out.write_all(self.0.bytes())
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        Some(&self.0)
    }
}

impl DeviceBuffer for HostBuffer {
    fn packing(&self) -> Option<Packing> {
        None
    }

    fn copy(&self, _: Option<Packing>) -> Result<Arc<dyn DeviceBuffer>> {
        Ok(Arc::new(Self(self.0.clone())))
    }

    fn map(&mut self) -> Result<&mut [f32]> {
        Ok(self.0.values_mut()?)
    }
}

impl Executable for Graph {
    fn run(&mut self, Run { inputs, parameters, outputs, .. }: Run<'_>) -> Result<()> {
        let inputs = inputs.iter().map(|&(name, tensor)| (name.to_owned(), tensor.clone())).collect();
        let stored = self.parameters().map(|(name, _)| Ok((name.to_owned(), parameters.get(name)?)));
        let results = reference::run(self, &inputs, &stored.collect::<Result<Tensors>>()?)?;
        for (output, (name, _)) in outputs.iter_mut().zip(self.outputs()) {
            *output = results.outputs[name].clone();
        }
        results.updates.iter().try_for_each(|(name, tensor)| parameters.insert(name, tensor))
    }

    fn schedule(&self) -> Option<&Schedule> {
        None
    }

    fn profile(&self) -> Vec<StepTime> {
        Vec::new()
    }
}
