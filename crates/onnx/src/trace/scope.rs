//! The named values of a graph, a subgraph or a function call, and the running of nodes among them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use onnxfit_graph::{Builder, Error, Problem, Result, Value};
use onnxfit_tensor::{Tensor, TensorType};
use prost::Message;

use super::{Call, TraceOptions};
use crate::model::opset_version;
use crate::operators::{self, Lowering};
use crate::proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto};
use crate::structure::needed_values;
use crate::{Model, support};

/// How deep subgraphs and function calls may nest.
pub(crate) const MAX_DEPTH: usize = 64;
/// How many nodes a trace may run, and how many values it may make, with loops and recurrent layers unrolled.
const MAX_STEPS: usize = 4_000_000;
/// The memory for what a trace makes anew each time that it runs a node: tables, names and copies.
const MAX_MADE_BYTES: usize = 1 << 31;
/// A smaller tensor is as cheap to copy as to look up.
const MIN_SHARED_BYTES: usize = 256;
/// About how many times its size in the file a graph takes in memory.
const DECODED_GRAPH_FACTOR: usize = 64;

/// An ONNX value. Sequences and optionals exist only while tracing; an optional that holds something is that thing.
#[derive(Clone, Debug)]
pub(crate) enum Item {
    Tensor(Value),
    Sequence(Rc<[Value]>),
    Nothing,
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Item::Tensor(value)
    }
}

#[derive(Default)]
struct Shared {
    options: TraceOptions,
    steps: Cell<usize>,
    made_bytes: Cell<usize>,
    /// The tensors stored in subgraphs and functions, by where their bytes lie in the model, which all runs share.
    inner_constants: RefCell<HashMap<(usize, TensorType), Value>>,
}

pub(crate) struct Scope<'a> {
    pub model: &'a Model,
    pub b: &'a Builder,
    shared: Rc<Shared>,
    /// The scope whose values a subgraph can also read.
    outer: Option<&'a Scope<'a>>,
    opsets: &'a [OperatorSetIdProto],
    /// Tells this run of a subgraph or function from every other. Empty for the main graph.
    pub path: String,
    depth: usize,
    values: RefCell<HashMap<String, Item>>,
}

impl<'a> Scope<'a> {
    pub fn main(model: &'a Model, b: &'a Builder, options: TraceOptions) -> Self {
        let shared = Rc::new(Shared { options, ..Shared::default() });
        let opsets = &model.proto().opset_import;
        Self { model, b, shared, outer: None, opsets, path: String::new(), depth: 0, values: RefCell::default() }
    }

    pub fn options(&self) -> &TraceOptions {
        &self.shared.options
    }

    fn invalid(&self, reason: String) -> Error {
        self.b.error("Graph", &[], Problem::Invalid(reason))
    }

    /// Counts one piece of unrolled work.
    pub fn step(&self) -> Result<()> {
        self.shared.steps.set(self.shared.steps.get() + 1);
        self.expect(0)
    }

    /// The size of the unrolled graph so far.
    pub fn unrolled(&self) -> usize {
        self.shared.steps.get().max(self.b.with_graph(|graph| graph.value_count()))
    }

    /// Checks that this many more operations will fit.
    pub fn expect(&self, more: usize) -> Result<()> {
        if self.unrolled() + more > MAX_STEPS {
            return Err(self.invalid(format!("the unrolled graph is past the limit of {MAX_STEPS} operations")));
        }
        Ok(())
    }

    /// Counts memory that is about to be taken.
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.shared.made_bytes.set(self.shared.made_bytes.get().saturating_add(bytes));
        if self.shared.made_bytes.get() > MAX_MADE_BYTES {
            let reason = format!("the unrolled graph's tables and names are past the limit of {MAX_MADE_BYTES} bytes");
            return Err(self.invalid(reason));
        }
        Ok(())
    }

    /// Names a value, unless the name is taken: what a caller has bound outranks what a node computes.
    pub fn define(&self, name: &str, item: Item) {
        self.values.borrow_mut().entry(name.to_owned()).or_insert(item);
    }

    pub fn defines(&self, name: &str) -> bool {
        self.values.borrow().contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<Item> {
        if let Some(item) = self.values.borrow().get(name) {
            return Ok(item.clone());
        }
        if let Some(outer) = self.outer {
            return outer.get(name);
        }
        let stored = self.model.stored(name).filter(|_| self.depth == 0);
        let stored = stored.ok_or_else(|| self.invalid(format!("nothing defines '{name}'")))?;
        let value = self.b.named(name, || {
            if !self.options().parameters.contains(name) {
                return self.constant(stored);
            }
            let ty = stored.checked_type().map_err(|reason| self.invalid(reason))?;
            self.b.parameter(name, TensorType::new(self.options().computed(ty.dtype), ty.shape))
        })?;
        self.define(name, value.into());
        Ok(value.into())
    }

    pub fn constant(&self, stored: &TensorProto) -> Result<Value> {
        if self.depth == 0 {
            return self.copy_of(stored);
        }
        let ty = stored.checked_type().map_err(|reason| self.invalid(reason))?;
        let Some(raw) = stored.raw_elements().filter(|raw| raw.len() >= MIN_SHARED_BYTES) else {
            self.spend(ty.count() * ty.dtype.size())?;
            return self.copy_of(stored);
        };
        Ok(match self.shared.inner_constants.borrow_mut().entry((raw.address(), ty)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => *place.insert(self.copy_of(stored)?),
        })
    }

    fn copy_of(&self, stored: &TensorProto) -> Result<Value> {
        if stored.holds_strings() {
            return Ok(self.b.constant(Tensor::from_fn([stored.string_data.len()], |position| position as i64)));
        }
        let tensor = stored.to_tensor().map_err(|reason| self.invalid(reason))?;
        Ok(self.b.constant(tensor.cast(self.options().computed(tensor.dtype()))))
    }

    /// Traces one node, whose inputs are defined, and defines its outputs.
    pub fn run(&self, node: &NodeProto) -> Result<()> {
        self.b.named(format!("{}{}", self.path, node.label()), || {
            self.step()?;
            self.spend(self.path.len() + node.label().len())?;
            let input = |name: &String| if name.is_empty() { Ok(Item::Nothing) } else { self.get(name) };
            let inputs = node.input.iter().map(input).collect::<Result<_>>()?;
            let outputs = match self.model.function(node) {
                Some(function) => self.call(function, node, inputs)?,
                None => self.lower(node, inputs)?,
            };
            if node.output.iter().skip(outputs.len()).any(|name| !name.is_empty()) {
                return Err(self.invalid(format!("{} has only {} outputs here", node.op_type, outputs.len())));
            }
            node.output.iter().zip(outputs).for_each(|(name, item)| self.define(name, item));
            Ok(())
        })
    }

    /// Traces a node of the operator table on these inputs.
    pub fn lower(&self, node: &NodeProto, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let refused = |reason: String| self.invalid(format!("{} is not supported{reason}", node.op_type));
        let operator = operators::find(node).ok_or_else(|| refused(String::new()))?;
        let opset = opset_version(self.opsets, "").or(opset_version(&self.model.proto().opset_import, ""));
        if let Some(reason) = support::operator_refusal(operator, node, opset) {
            return Err(refused(format!(": {reason}")));
        }
        let call = Call { b: self.b, scope: self, node, operator, opset: opset.unwrap_or_default(), items: inputs };
        let outputs = match operator.lowering {
            Lowering::One(lower) => lower(&call).map(|value| vec![value]),
            Lowering::Many(lower) => lower(&call),
            Lowering::Items(lower) => return lower(&call),
        };
        // The user knows the ONNX node and its inputs, not the primitive that objected.
        let outputs =
            outputs.map_err(|error| error.problem().map_or(error.clone(), |problem| call.error(problem.clone())))?;
        Ok(outputs.into_iter().map(Item::Tensor).collect())
    }

    fn inner<'b>(&'b self, name: &str, outer: Option<&'b Scope<'b>>) -> Result<Scope<'b>> {
        self.step()?;
        if self.depth == MAX_DEPTH {
            return Err(self.invalid(format!("functions and subgraphs are nested past the limit of {MAX_DEPTH}")));
        }
        let (path, shared) = (format!("{}{name}/", self.path), self.shared.clone());
        Ok(Scope { path, shared, outer, depth: self.depth + 1, values: RefCell::default(), ..*self })
    }

    /// Traces a subgraph. `name` must differ from one run of it to the next.
    pub fn run_graph(&self, name: &str, graph: &GraphProto, inputs: Vec<Item>) -> Result<Vec<Item>> {
        if inputs.len() != graph.input.len() {
            return Err(self.invalid(format!("its subgraph takes {} inputs, not {}", graph.input.len(), inputs.len())));
        }
        let inner = self.inner(name, Some(self))?;
        graph.input.iter().zip(inputs).for_each(|(input, item)| inner.define(&input.name, item));
        for stored in &graph.initializer {
            inner.define(&stored.name, inner.constant(stored)?.into());
        }
        graph.node.iter().try_for_each(|node| inner.run(node))?;
        graph.output.iter().map(|output| inner.get(&output.name)).collect()
    }

    /// Traces the main graph again, from new values for some of its names up to `wanted`.
    pub fn replay<'b>(&self, name: &str, given: impl Iterator<Item = (&'b str, Value)>, wanted: &str) -> Result<Item> {
        let inner = self.inner(name, Some(self))?;
        given.for_each(|(name, value)| inner.define(name, value.into()));
        let nodes = &self.model.graph().node;
        let is_given = |name: &str| inner.defines(name) || self.model.stored(name).is_some();
        let mut needed = needed_values(nodes, [wanted], is_given);
        needed.retain(|name| !is_given(name));
        nodes
            .iter()
            .filter(|node| node.writes().any(|name| needed.contains(name)))
            .try_for_each(|node| inner.run(node))?;
        inner.get(wanted)
    }

    fn call(&self, function: &FunctionProto, caller: &NodeProto, inputs: Vec<Item>) -> Result<Vec<Item>> {
        if inputs.len() > function.input.len() {
            return Err(self.invalid(format!("{} takes only {} inputs", function.name, function.input.len())));
        }
        let inner = Scope { opsets: &function.opset_import, ..self.inner(caller.label(), None)? };
        let inputs = inputs.into_iter().chain(std::iter::repeat(Item::Nothing));
        function.input.iter().zip(inputs).for_each(|(name, item)| inner.define(name, item));
        for node in &function.node {
            let mut node = node.clone();
            // A graph that is handed on within a larger one can double with each call.
            node.bind_attributes(caller, function, &mut |given| {
                self.spend(given.g.as_ref().map_or(0, |graph| graph.encoded_len() * DECODED_GRAPH_FACTOR))
            })?;
            inner.run(&node)?;
        }
        function.output.iter().map(|name| inner.get(name)).collect()
    }
}
