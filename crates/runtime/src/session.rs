//! Sessions: programs, specialised to their inputs' shapes, over one store of parameters.

use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::{Builder, Graph, Pass, optimize};
use onnxfit_schedule::{Buffer, Footprint, Schedule};
use onnxfit_tensor::{Tensor, TensorType};

use crate::memory::Arena;
use crate::program::graph_of;
use crate::{Device, Executable, Inputs, Outputs, Parameters, Precision, Profile, Program, Run};

/// The most plans that a session keeps. They share one arena, so each costs little more than its constants.
const CACHED_PLANS: usize = 32;

/// Where and how a [`Session`] runs. Clones share the device.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    device: Arc<dyn Device>,
    precision: Precision,
    passes: Vec<Pass>,
}

impl SessionOptions {
    /// On this device, in `float32`, with every pass.
    pub fn new(device: impl Device) -> Self {
        Self { device: Arc::new(device), precision: Precision::F32, passes: Pass::PIPELINE.to_vec() }
    }

    /// The precision of products.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The passes that graphs go through, in order.
    pub fn passes(self, passes: &[Pass]) -> Self {
        Self { passes: passes.to_vec(), ..self }
    }

    /// The device.
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }
}

struct Plan {
    inputs: Vec<(String, TensorType)>,
    executable: Box<dyn Executable>,
    outputs: Outputs,
}

impl Plan {
    fn takes(&self, inputs: &[(&str, &Tensor)]) -> bool {
        let same = |((name, ty), (given, tensor)): (&(String, TensorType), &(&str, &Tensor))| {
            name == given && ty.dtype == tensor.dtype() && ty.shape == tensor.shape()
        };
        self.inputs.len() == inputs.len() && self.inputs.iter().zip(inputs).all(same)
    }

    fn run(&mut self, inputs: &[(&str, &Tensor)], parameters: &mut Parameters, arena: &Arena) -> Result<()> {
        self.executable.run(Run { inputs, parameters, outputs: &mut self.outputs.tensors, arena })
    }
}

/// Plans on a device, and the parameters that they read and update.
pub struct Session {
    options: SessionOptions,
    arena: Arena,
    parameters: Parameters,
    /// The most recently used is first.
    plans: Vec<(Program, Plan)>,
}

impl Session {
    /// A session with no parameters.
    pub fn new(options: SessionOptions) -> Self {
        let (arena, parameters) =
            (Arena::new(options.device.memory().clone()), Parameters::new(options.device.clone()));
        Self { options, arena, parameters, plans: Vec::new() }
    }

    /// Where and how it runs.
    pub fn options(&self) -> &SessionOptions {
        &self.options
    }

    /// The store.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The store, for writing. Plans stay valid.
    pub fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.parameters
    }

    /// Runs `program`, compiling it first if these input types are new, and applies its updates to the store.
    ///
    /// If a node fails, updates that come before it in the plan have been applied.
    pub fn run(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<&Outputs> {
        self.compile(program, inputs)?;
        let (_, plan) = &mut self.plans[0];
        plan.run(inputs, &mut self.parameters, &self.arena)?;
        Ok(&plan.outputs)
    }

    /// Runs a graph that holds for these inputs' values alone. Its plan is not kept, and pushes out none that is.
    pub fn run_once(
        &mut self,
        inputs: &[(&str, &Tensor)],
        build: impl FnOnce(&Builder, &Inputs) -> Result<()>,
    ) -> Result<Outputs> {
        let mut plan = self.plan(graph_of(inputs, build)?, inputs)?;
        plan.run(inputs, &mut self.parameters, &self.arena)?;
        Ok(plan.outputs)
    }

    /// Compiles `program` for inputs of these types, unless that has been done. Gives its steps, if the device has any.
    pub fn compile(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<Option<&Schedule>> {
        match self.plans.iter().position(|(own, plan)| Arc::ptr_eq(&own.0, &program.0) && plan.takes(inputs)) {
            Some(found) => self.plans[..=found].rotate_right(1),
            None => {
                let plan = self.plan(graph_of(inputs, &*program.0)?, inputs)?;
                self.plans.truncate(CACHED_PLANS - 1);
                self.plans.insert(0, (program.clone(), plan));
            }
        }
        Ok(self.plans[0].1.executable.schedule())
    }

    /// Compiles `program` for inputs of these types, and puts its parameters in the order that it keeps them in.
    pub fn prepare(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<()> {
        self.compile(program, inputs)?;
        for buffer in self.plans[0].1.executable.schedule().into_iter().flat_map(|schedule| &schedule.buffers) {
            if let Buffer::Parameter { name, ty, packing } = buffer {
                self.parameters.buffer(name, ty, *packing)?;
            }
        }
        Ok(())
    }

    /// What a run of `program` on inputs of these types would take, given so many bytes. This compiles it.
    pub fn footprint(&mut self, program: &Program, inputs: &[(&str, &Tensor)], budget: usize) -> Result<Footprint> {
        Ok(self.compile(program, inputs)?.map_or(Footprint::default(), |schedule| schedule.footprint(budget)))
    }

    /// Gives back the memory that only runs need. A later run takes it again.
    pub fn free_workspace(&mut self) {
        self.arena.free();
    }

    /// Where the time went, in the plans that the session still has.
    pub fn profile(&self) -> Profile {
        let plans = || self.plans.iter().map(|(_, plan)| &plan.executable);
        let traffic =
            plans().filter_map(|plan| plan.traffic()).max_by_key(|traffic| (traffic.runs, traffic.dispatches));
        let roofline = self.options.device.roofline(self.options.precision);
        Profile(plans().flat_map(|plan| plan.profile()).collect(), traffic, roofline)
    }

    fn plan(&self, graph: Graph, inputs: &[(&str, &Tensor)]) -> Result<Plan> {
        let inputs: Vec<_> = inputs.iter().map(|&(name, tensor)| (name.to_owned(), tensor.ty())).collect();
        let graph = optimize(graph, &self.options.passes)?;
        self.check_leaves(&graph, &inputs)?;
        // Placeholders, since the device may yet refuse the memory that the outputs need.
        let outputs = graph.outputs().iter().map(|(name, _)| (name.clone(), Tensor::scalar(false))).collect();
        let executable = self.options.device.compile(graph, self.options.precision, &self.parameters)?;
        Ok(Plan { inputs, executable, outputs })
    }

    fn check_leaves(&self, graph: &Graph, given: &[(String, TensorType)]) -> Result<()> {
        let mut declared = graph.inputs().map(|(name, _)| name);
        if let Some((name, _)) = given.iter().find(|(name, _)| declared.next() != Some(name)) {
            return Err(onnxfit_graph::Error::Duplicate { name: name.clone() }.into());
        }
        if let Some(name) = declared.next() {
            return Err(onnxfit_graph::Error::Missing { name: name.into() }.into());
        }
        graph.parameters().try_for_each(|(name, value)| self.parameters.check_type(name, graph.ty(value)))
    }
}
