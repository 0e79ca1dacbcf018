//! A computation for inputs of any shape, and its inputs and outputs by name.

use std::ops::Index;
use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::{Builder, Graph, Value};
use onnxfit_tensor::Tensor;

type Build = dyn Fn(&Builder, &Inputs) -> Result<()> + Send + Sync;

/// A computation for inputs of any shape. Clones count as the same program.
#[derive(Clone)]
pub struct Program(pub(crate) Arc<Build>);

impl Program {
    /// `build` gets the inputs of a run, already declared, and adds the rest of the graph. It is called once for each
    /// new set of input names and types, and must depend on nothing else that changes.
    pub fn new(build: impl Fn(&Builder, &Inputs) -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Arc::new(build))
    }
}

/// The graph that `build` makes for inputs of these names and types, before any pass.
pub(crate) fn graph_of(
    inputs: &[(&str, &Tensor)],
    build: impl FnOnce(&Builder, &Inputs) -> Result<()>,
) -> Result<Graph> {
    let builder = Builder::new();
    build(&builder, &Inputs::declare(&builder, inputs)?)?;
    Ok(builder.finish())
}

/// A run's inputs, as values of the graph that is being built.
#[derive(Clone, Debug)]
pub struct Inputs(Vec<(String, Value)>);

impl Inputs {
    /// Adds an input for each tensor to a graph.
    pub fn declare(b: &Builder, tensors: &[(&str, &Tensor)]) -> Result<Self> {
        let declare = |&(name, tensor): &(&str, &Tensor)| Ok((name.to_owned(), b.input(name, tensor.ty())?));
        tensors.iter().map(declare).collect::<Result<_>>().map(Self)
    }

    /// The input called `name`, if the run has one.
    pub fn find(&self, name: &str) -> Option<Value> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// The input called `name`.
    pub fn get(&self, name: &str) -> Result<Value> {
        Ok(self.find(name).ok_or_else(|| onnxfit_graph::Error::Missing { name: name.into() })?)
    }

    /// All of them.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

/// A run's results. A clone of one of them keeps its values, whatever runs later.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) names: Vec<String>,
    pub(crate) tensors: Vec<Tensor>,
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

impl FromIterator<(String, Tensor)> for Outputs {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(outputs: I) -> Self {
        let (names, tensors) = outputs.into_iter().unzip();
        Self { names, tensors }
    }
}
