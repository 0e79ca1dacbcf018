//! Replaying a model on a graph builder.

mod call;
mod dynamic_region;
mod frontier;
mod options;
mod scope;

use std::collections::BTreeSet;

use onnxfit_graph::{Builder, Problem, Value};

pub(crate) use call::{Call, along};
pub use options::{Mode, TraceOptions};
pub(crate) use scope::{Item, MAX_DEPTH, Scope};

use crate::proto::NodeProto;
use crate::{Error, Model, Result};

/// A model bound to inputs in a builder. Nodes are added when a value that needs them is first asked for.
pub struct Trace<'a> {
    scope: Scope<'a>,
}

impl Model {
    /// Binds the model's inputs, by name, to values of `builder`.
    ///
    /// Any inner value or stored tensor may be bound as well, which cuts the graph there. Declared sizes are not
    /// enforced: whether another batch size works is up to the nodes.
    pub fn trace<'a, S: AsRef<str>>(
        &'a self,
        builder: &'a Builder,
        inputs: impl IntoIterator<Item = (S, Value)>,
        options: &TraceOptions,
    ) -> Result<Trace<'a>> {
        let trace = Trace { scope: Scope::main(self, builder, options.clone()) };
        let specs = self.inputs();
        for (name, value) in inputs {
            let name = name.as_ref();
            let given = builder.ty(value);
            match specs.iter().find(|spec| spec.name == name) {
                Some(spec)
                    if spec.dtype.is_none_or(|dtype| options.computed(dtype) == options.computed(given.dtype)) => {}
                Some(spec) => return Err(self.invalid(format!("input '{name}' must be {spec}, but is {given}"))),
                None if self.producer(name).is_some() || self.stored(name).is_some() => {}
                None => {
                    let names: Vec<String> = specs.iter().map(|spec| format!("'{}'", spec.name)).collect();
                    return Err(self.invalid(format!("it has no input '{name}'; its inputs are {}", names.join(", "))));
                }
            }
            let value = builder.cast(value, options.computed(given.dtype)).map_err(|cause| trace.placed(cause))?;
            trace.scope.define(name, value.into());
        }
        Ok(trace)
    }
}

impl Trace<'_> {
    /// The value with this name in the main graph, in its [computed](TraceOptions::computed) type.
    pub fn value(&self, name: &str) -> Result<Value> {
        let model = self.scope.model;
        let mut nodes = self.missing_nodes(name)?.into_iter().map(|index| &model.graph().node[index]);
        if self.scope.options().bridges {
            self.run_bridging(nodes, name)?;
        } else {
            nodes.try_for_each(|node| self.run(node))?;
        }
        match self.scope.get(name).map_err(|cause| self.placed(cause))? {
            Item::Tensor(value) => Ok(value),
            _ => {
                Err(model
                    .invalid(format!("'{name}' is a sequence or an empty optional, and only tensors are supported")))
            }
        }
    }

    /// Every output, in order and in its declared element type.
    pub fn outputs(&self) -> Result<Vec<(String, Value)>> {
        let b = self.scope.b;
        let output = |spec: crate::ValueSpec| {
            let value = self.value(&spec.name)?;
            let declared = spec.dtype.filter(|dtype| dtype.is_float() && b.dtype(value).is_float());
            let value = b.cast(value, declared.unwrap_or(b.dtype(value))).map_err(|cause| self.placed(cause))?;
            Ok((spec.name, value))
        };
        self.scope.model.outputs().into_iter().map(output).collect()
    }

    fn run(&self, node: &NodeProto) -> Result<()> {
        let model = self.scope.model;
        self.scope.run(node).map_err(|cause| {
            let unsupported = crate::support::refusal(model, node).and_then(|_| model.check_operators().err());
            unsupported.unwrap_or_else(|| self.placed(cause))
        })
    }

    /// The nodes that must yet be traced to get a value, in order.
    fn missing_nodes(&self, wanted: &str) -> Result<BTreeSet<usize>> {
        let model = self.scope.model;
        let mut missing = BTreeSet::new();
        let mut pending = vec![wanted];
        while let Some(name) = pending.pop() {
            if self.scope.defines(name) || model.stored(name).is_some() {
                continue;
            }
            match model.producer_index(name) {
                Some(index) if missing.insert(index) => pending.extend(model.graph().node[index].reads()),
                Some(_) => {}
                None if model.graph().sources().any(|source| source == name) => {
                    return Err(model.invalid(format!("no value was given for its input '{name}'")));
                }
                None => return Err(model.invalid(format!("it has no value named '{name}'"))),
            }
        }
        Ok(missing)
    }

    fn placed(&self, cause: onnxfit_graph::Error) -> Error {
        let model = self.scope.model.label();
        match cause {
            onnxfit_graph::Error::Node { name, op, problem, .. } if *problem == Problem::Unknown => {
                Error::DataDependent { model, node: name, op_type: op }
            }
            cause => Error::Node { model, cause: Box::new(cause) },
        }
    }
}
