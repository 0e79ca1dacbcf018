//! Building graphs, with every node's types checked as it is added.

mod arithmetic;
mod constants;
mod known;
mod layers;
mod losses;
mod shapes;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use onnxfit_tensor::{DType, Tensor, TensorType};

pub use layers::{BatchNormUpdate, RunningStatistics};

use crate::ops::check;
use crate::{Error, Graph, HostFunction, Node, Op, Problem, Result, Value};
use known::Known;

/// Builds a [`Graph`]. Methods take `&self`, so that calls nest: `b.add(b.mul(x, w)?, bias)?`.
#[derive(Clone, Debug, Default)]
pub struct Builder {
    state: RefCell<State>,
}

#[derive(Clone, Debug, Default)]
struct State {
    graph: Graph,
    name: Arc<str>,
    inputs: HashMap<String, Value>,
    parameters: HashMap<String, Value>,
    outputs: HashSet<String>,
    updated: HashSet<String>,
    /// By value: whether it depends on constants only.
    is_constant: Vec<bool>,
    known: Known,
}

impl State {
    fn push(&mut self, op: Op, inputs: &[Value], types: Vec<TensorType>) -> Result<Vec<Value>> {
        if let Err(problem) = types.iter().try_for_each(check::size) {
            return Err(Error::node(&self.name, op.name(), self.graph.types(inputs), problem));
        }
        let is_constant = !matches!(op, Op::Input(_) | Op::Parameter(_))
            && inputs.iter().all(|input| self.is_constant[input.index()]);
        let outputs = self.graph.push(op, inputs, types, self.name.clone());
        self.is_constant.resize(self.graph.value_count(), is_constant);
        Ok(outputs)
    }
}

impl Builder {
    /// A builder with no nodes.
    pub fn new() -> Self {
        Self::default()
    }

    /// The finished graph. It holds every node that was added, used or not.
    pub fn finish(self) -> Graph {
        self.state.into_inner().graph
    }

    /// Looks at the graph so far. `look` must not add to the builder.
    pub fn with_graph<R>(&self, look: impl FnOnce(&Graph) -> R) -> R {
        look(&self.state.borrow().graph)
    }

    /// The name that new nodes get.
    pub fn name(&self) -> Arc<str> {
        self.state.borrow().name.clone()
    }

    /// Sets the name that new nodes get.
    pub fn set_name(&self, name: impl Into<Arc<str>>) {
        self.state.borrow_mut().name = name.into();
    }

    /// Gives `name` to the nodes that `build` adds.
    pub fn named<R>(&self, name: impl Into<Arc<str>>, build: impl FnOnce() -> R) -> R {
        let outer = self.name();
        self.set_name(name);
        let result = build();
        self.set_name(outer);
        result
    }

    /// The input called `name`. The same name gives the same value.
    pub fn input(&self, name: &str, ty: TensorType) -> Result<Value> {
        self.leaf(name, ty, Op::Input, |state| &mut state.inputs)
    }

    /// The parameter called `name`. The same name gives the same value.
    pub fn parameter(&self, name: &str, ty: TensorType) -> Result<Value> {
        self.leaf(name, ty, Op::Parameter, |state| &mut state.parameters)
    }

    fn leaf(
        &self,
        name: &str,
        ty: TensorType,
        op: fn(String) -> Op,
        known: fn(&mut State) -> &mut HashMap<String, Value>,
    ) -> Result<Value> {
        let state = &mut *self.state.borrow_mut();
        if let Some(&value) = known(state).get(name) {
            let expected = state.graph.ty(value).clone();
            return if expected == ty {
                Ok(value)
            } else {
                Err(Error::Mismatch { name: name.into(), expected, got: ty })
            };
        }
        let value = state.push(op(name.into()), &[], vec![ty])?[0];
        known(state).insert(name.into(), value);
        Ok(value)
    }

    /// A constant.
    pub fn constant(&self, tensor: Tensor) -> Value {
        let state = &mut *self.state.borrow_mut();
        let ty = tensor.ty();
        state.is_constant.push(true);
        let value = state.graph.push(Op::Constant(tensor), &[], vec![ty], state.name.clone())[0];
        state.known.budget.earn(&state.graph, value, false);
        value
    }

    /// Makes `value` an output.
    pub fn output(&self, name: &str, value: Value) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        if !state.outputs.insert(name.into()) {
            return Err(Error::Duplicate { name: name.into() });
        }
        state.graph.outputs.push((name.into(), value));
        Ok(())
    }

    /// Makes the parameter `name` hold `value` after a run, declaring it if need be.
    pub fn update(&self, name: &str, value: Value) -> Result<()> {
        self.parameter(name, self.ty(value))?;
        let state = &mut *self.state.borrow_mut();
        if !state.updated.insert(name.into()) {
            return Err(Error::Duplicate { name: name.into() });
        }
        state.graph.updates.push((name.into(), value));
        Ok(())
    }

    /// Adds exactly this node, and gives all its results.
    pub fn apply(&self, op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
        let types = self.with_graph(|graph| op.output_types(&inputs.iter().map(|&x| graph.ty(x)).collect::<Vec<_>>()));
        let types = types.map_err(|problem| self.error(op.name(), inputs, problem))?;
        self.state.borrow_mut().push(op, inputs, types)
    }

    /// Adds exactly this node, and gives its first result.
    pub fn op(&self, op: Op, inputs: &[Value]) -> Result<Value> {
        Ok(self.apply(op, inputs)?[0])
    }

    /// Calls `function` on the inputs in each run. It must be pure, and give tensors of the types `outputs`.
    /// Gradients take them for constants.
    pub fn host(
        &self,
        name: &str,
        inputs: &[Value],
        outputs: Vec<TensorType>,
        function: impl Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Result<Vec<Value>> {
        let function = HostFunction::new(outputs, true, move |inputs| Ok(function(inputs)));
        self.named(name, || self.apply(Op::Host(function), inputs))
    }

    /// As [`host`](Self::host), but the function may fail, and a gradient that has to pass through it is an error.
    pub fn opaque(
        &self,
        name: &str,
        inputs: &[Value],
        outputs: Vec<TensorType>,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>, String> + Send + Sync + 'static,
    ) -> Result<Vec<Value>> {
        self.named(name, || self.apply(Op::Host(HostFunction::new(outputs, false, function)), inputs))
    }

    /// An error that carries the current name and the types of `inputs`.
    pub fn error(&self, op: &'static str, inputs: &[Value], problem: Problem) -> Error {
        Error::node(&self.name(), op, self.with_graph(|graph| graph.types(inputs)), problem)
    }

    /// Runs a composite operation's check on the type of its first operand.
    fn check<T>(
        &self,
        op: &'static str,
        inputs: &[Value],
        check: impl FnOnce(&TensorType) -> Result<T, Problem>,
    ) -> Result<T> {
        check(&self.ty(inputs[0])).map_err(|problem| self.error(op, inputs, problem))
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> TensorType {
        self.with_graph(|graph| graph.ty(value).clone())
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> Vec<usize> {
        self.ty(value).shape
    }

    /// The element type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.with_graph(|graph| graph.dtype(value))
    }

    /// The number of axes of a value.
    pub fn rank(&self, value: Value) -> usize {
        self.with_graph(|graph| graph.shape(value).len())
    }

    /// The number of elements of a value.
    pub fn count(&self, value: Value) -> usize {
        self.with_graph(|graph| graph.ty(value).count())
    }

    /// A copy of the node that makes a value.
    pub fn producer(&self, value: Value) -> Node {
        self.with_graph(|graph| graph.producer(value).clone())
    }
}

/// Goes on building a graph. Its values stay valid.
impl From<Graph> for Builder {
    fn from(graph: Graph) -> Self {
        let (mut is_constant, mut known) = (Vec::with_capacity(graph.value_count()), Known::default());
        for node in graph.nodes() {
            if matches!(node.op, Op::Constant(_)) {
                known.budget.earn(&graph, node.outputs[0], false);
            }
            let constant = !matches!(node.op, Op::Input(_) | Op::Parameter(_))
                && node.inputs.iter().all(|input| is_constant[input.index()]);
            is_constant.extend(node.outputs.iter().map(|_| constant));
        }
        let names = |list: &[(String, Value)]| list.iter().map(|(name, _)| name.clone()).collect();
        let owned = |(name, value): (&str, Value)| (name.to_owned(), value);
        let state = State {
            inputs: graph.inputs().map(owned).collect(),
            parameters: graph.parameters().map(owned).collect(),
            outputs: names(graph.outputs()),
            updated: names(graph.updates()),
            is_constant,
            known,
            graph,
            ..State::default()
        };
        Self { state: RefCell::new(state) }
    }
}
