//! Sessions: programs, specialised to their inputs' shapes, over one store of parameters.

use std::ops::Index;
use std::sync::Arc;

use onnxfit_graph::{Builder, Graph, Pass, Value, optimize};
use onnxfit_kernels::Isa;
use onnxfit_tensor::{Tensor, TensorType};

use crate::backend::{Backend, Plan};
use crate::cpu::CpuBackend;
use crate::memory::{MemoryBudget, PlanMemory};
use crate::reference::Reference;
use crate::{BoxedError, Error, Parameters, Profile, Result};

/// The most plans that a session keeps. They share one arena, so each costs little more than its constants.
const CACHED_PLANS: usize = 32;

type Build = dyn Fn(&Builder, &[(&str, Value)]) -> Result<(), BoxedError> + Send + Sync;

/// A computation for inputs of any shape. Clones count as the same program.
#[derive(Clone)]
pub struct Program(Arc<Build>);

impl Program {
    /// `build` gets the inputs of a run, already declared and in the caller's order, and adds the rest of the graph.
    /// It is called once for each new set of input names and types, and must depend on nothing else that changes.
    pub fn new(build: impl Fn(&Builder, &[(&str, Value)]) -> Result<(), BoxedError> + Send + Sync + 'static) -> Self {
        Self(Arc::new(build))
    }

    /// The graph for inputs of these names and types, before any pass.
    pub fn graph(&self, inputs: &[(String, TensorType)]) -> Result<Graph> {
        let builder = Builder::new();
        let declared = inputs.iter().map(|(name, ty)| Ok((name.as_str(), builder.input(name, ty.clone())?)));
        (self.0)(&builder, &declared.collect::<Result<Vec<_>>>()?).map_err(Error::Program)?;
        Ok(builder.finish())
    }
}

/// Where graphs run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Planned, on tuned kernels.
    #[default]
    Cpu,
    /// The reference interpreter: slow, and the oracle for the others.
    Reference,
}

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

impl Precision {
    /// Whether sessions on this CPU can compute so, under `ONNXFIT_ISA`. If not, they use `F32`.
    pub fn is_available(self) -> bool {
        self == Self::F32 || Isa::from_env().is_ok_and(|isa| isa.with_bf16().is_some())
    }
}

/// How a [`Session`] runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    device: Device,
    threads: usize,
    isa: Option<Isa>,
    precision: Precision,
    passes: Vec<Pass>,
    memory: MemoryBudget,
}

impl Default for SessionOptions {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let (passes, memory) = (Pass::PIPELINE.to_vec(), MemoryBudget::default());
        Self { device: Device::Cpu, threads, isa: None, precision: Precision::F32, passes, memory }
    }
}

impl SessionOptions {
    /// The back end. The default is the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The number of threads, the caller's included. The default is one for each core. It changes no result.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The instruction set. The default is the one that `ONNXFIT_ISA` names, or else the fastest.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// The precision of products on the CPU. The default is `float32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The passes that graphs go through, in order. The default is [`Pass::PIPELINE`].
    pub fn passes(self, passes: &[Pass]) -> Self {
        Self { passes: passes.to_vec(), ..self }
    }

    /// The memory that runs share with those of other sessions. The default has no limit. It changes no result.
    pub fn memory(self, memory: MemoryBudget) -> Self {
        Self { memory, ..self }
    }

    /// What [`memory`](Self::memory) was given.
    pub fn memory_budget(&self) -> &MemoryBudget {
        &self.memory
    }
}

/// A run's results. A clone of one of them keeps its values, whatever runs later.
#[derive(Clone, Debug)]
pub struct Outputs {
    names: Vec<String>,
    tensors: Vec<Tensor>,
}

impl Outputs {
    /// The output called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor))
    }

    /// All outputs, in the graph's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.names.iter().map(String::as_str).zip(&self.tensors)
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("the outputs are {:?}, not `{name}`", self.names))
    }
}

struct Prepared {
    program: Program,
    inputs: Vec<(String, TensorType)>,
    plan: Box<dyn Plan>,
    outputs: Outputs,
}

impl Prepared {
    fn serves(&self, program: &Program, inputs: &[(&str, &Tensor)]) -> bool {
        let same = |((name, ty), (given, tensor)): (&(String, TensorType), &(&str, &Tensor))| {
            name == given && ty.dtype == tensor.dtype() && ty.shape == tensor.shape()
        };
        Arc::ptr_eq(&self.program.0, &program.0)
            && self.inputs.len() == inputs.len()
            && self.inputs.iter().zip(inputs).all(same)
    }
}

/// A back end, its plans, and the parameters that they read and update.
pub struct Session {
    backend: Box<dyn Backend>,
    passes: Vec<Pass>,
    parameters: Parameters,
    /// The most recently used is first.
    plans: Vec<Prepared>,
}

impl Session {
    /// A session with no parameters.
    pub fn new(options: SessionOptions) -> Result<Self> {
        let backend: Box<dyn Backend> = match options.device {
            Device::Cpu => {
                let isa = options.isa.map_or_else(Isa::from_env, Ok)?;
                let rounding = isa.with_bf16().filter(|_| options.precision == Precision::Bf16);
                Box::new(CpuBackend::new(rounding.unwrap_or(isa), options.threads, options.memory)?)
            }
            Device::Reference => Box::new(Reference),
        };
        Ok(Self { backend, passes: options.passes, parameters: Parameters::new(), plans: Vec::new() })
    }

    /// The store.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The store, for writing or for replacing whole. Plans stay valid.
    pub fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.parameters
    }

    /// Runs `program`, compiling it first if these input types are new, and applies its updates to the store.
    ///
    /// If a node fails, updates that come before it in the plan have been applied.
    pub fn run(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<&Outputs> {
        self.bring_to_front(program, inputs)?;
        let prepared = &mut self.plans[0];
        prepared.plan.run(inputs, &mut self.parameters, &mut prepared.outputs.tensors)?;
        Ok(&prepared.outputs)
    }

    /// Compiles `program` for inputs of these types, and puts its parameters in the order that it keeps them in.
    pub fn prepare(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<()> {
        self.bring_to_front(program, inputs)?;
        self.plans[0].plan.arrange(&mut self.parameters)
    }

    /// What a run of `program` on inputs of these types would take, given so many bytes. This compiles it.
    pub fn memory(&mut self, program: &Program, inputs: &[(&str, &Tensor)], budget: usize) -> Result<PlanMemory> {
        self.bring_to_front(program, inputs)?;
        Ok(self.plans[0].plan.memory(budget))
    }

    /// Makes the plan for `program` and these inputs the first, compiling it if need be.
    fn bring_to_front(&mut self, program: &Program, inputs: &[(&str, &Tensor)]) -> Result<()> {
        if let Some(found) = self.plans.iter().position(|prepared| prepared.serves(program, inputs)) {
            self.plans[..=found].rotate_right(1);
            return Ok(());
        }
        let inputs: Vec<_> = inputs.iter().map(|&(name, tensor)| (name.to_owned(), tensor.ty())).collect();
        let graph = optimize(program.graph(&inputs)?, &self.passes)?;
        self.check_leaves(&graph, &inputs)?;
        // Placeholders, since the back end may yet refuse the memory that the outputs need.
        let (names, tensors) = graph.outputs().iter().map(|(name, _)| (name.clone(), Tensor::scalar(false))).unzip();
        let plan = self.backend.compile(graph, &self.parameters)?;
        self.plans.truncate(CACHED_PLANS - 1);
        self.plans.insert(0, Prepared { program: program.clone(), inputs, plan, outputs: Outputs { names, tensors } });
        Ok(())
    }

    /// Gives back the memory that only runs need. A later run takes it again.
    pub fn free_workspace(&mut self) {
        self.backend.free_workspace();
    }

    /// Where the time went, in the plans that the session still has.
    pub fn profile(&self) -> Profile {
        Profile(self.plans.iter().flat_map(|prepared| prepared.plan.profile()).collect())
    }

    fn check_leaves(&self, graph: &Graph, given: &[(String, TensorType)]) -> Result<()> {
        let mut declared = graph.inputs().map(|(name, _)| name);
        if let Some((name, _)) = given.iter().find(|(name, _)| declared.next() != Some(name)) {
            return Err(onnxfit_graph::Error::Duplicate { name: name.clone() }.into());
        }
        if let Some(name) = declared.next() {
            return Err(onnxfit_graph::Error::Missing { name: name.into() }.into());
        }
        graph.parameters().try_for_each(|(name, value)| self.parameters.entry(name)?.expect(name, graph.ty(value)))
    }
}
