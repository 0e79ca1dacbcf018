//! The shape of every value in a model, found one node at a time so that nodes can be changed on the way.

use std::collections::{HashMap, HashSet};

use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Dim, Editor, Mode, Model, TraceOptions, ValueSpec};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::Result;

/// No shape follows from a stored tensor of floats that is larger, so its values need not be read.
const LARGEST_SETTING: usize = 64;

/// The names and types of a model's inputs.
pub(crate) type Inputs = Vec<(String, TensorType)>;

/// Types for a model's inputs, with `batch` for a first axis that is free and a likely size for any other.
pub(crate) fn example_inputs(model: &Model, batch: usize) -> Option<Inputs> {
    let example = |spec: ValueSpec| {
        let dims = spec.shape?;
        let likely = if dims.len() == 4 { 224 } else { 32 };
        let size = |(axis, dim): (usize, &Dim)| dim.fixed().unwrap_or(if axis == 0 { batch } else { likely });
        Some((spec.name, TensorType::new(spec.dtype?, Vec::from_iter(dims.iter().enumerate().map(size)))))
    };
    model.inputs().into_iter().map(example).collect()
}

pub(crate) fn trace_options() -> TraceOptions {
    TraceOptions::new().mode(Mode::Inference).float_type(DType::F32)
}

/// A model's values, as far as its nodes have been run. Nothing is computed but shapes.
pub(crate) struct Shapes<'a> {
    model: &'a Model,
    builder: Builder,
    values: HashMap<String, Value>,
}

impl<'a> Shapes<'a> {
    /// Knows the inputs and the initializers.
    pub fn new(model: &'a Model, inputs: &Inputs) -> Result<Self> {
        let (builder, mut values) = (Builder::new(), HashMap::new());
        let computed = |dtype| trace_options().computed(dtype);
        for (name, ty) in inputs {
            values.insert(name.clone(), builder.input(name, TensorType::new(computed(ty.dtype), ty.shape.clone()))?);
        }
        for (name, ty) in model.graph().initializer.iter().filter_map(|stored| Some((&stored.name, stored.ty()?))) {
            let is_large = ty.dtype.is_float() && ty.count() > LARGEST_SETTING;
            // A mask of a whole image is large too, but holds one value throughout.
            let value = if is_large && model.stored(name).and_then(TensorProto::uniform_value).is_none() {
                builder.parameter(name, TensorType::new(DType::F32, ty.shape))?
            } else {
                builder.constant(model.tensor(name)?.cast(computed(ty.dtype)))
            };
            values.insert(name.clone(), value);
        }
        Ok(Self { model, builder, values })
    }

    /// Knows every value.
    pub fn of(model: &'a Model, inputs: &Inputs) -> Result<Self> {
        let mut shapes = Self::new(model, inputs)?;
        model.graph().node.iter().try_for_each(|node| shapes.run(node))?;
        Ok(shapes)
    }

    /// Runs one of the model's own nodes.
    pub fn run(&mut self, node: &NodeProto) -> Result<()> {
        self.run_in(self.model, node)
    }

    /// Runs nodes that are not the model's, in order. They may give new values to old names.
    pub fn run_foreign(&mut self, nodes: &[NodeProto]) -> Result<()> {
        let mut editor = Editor::new(self.model.opset());
        editor.proto_mut().functions = self.model.proto().functions.clone();
        editor.graph_mut().node = nodes.to_vec();
        let is_written = |name: &str| nodes.iter().flat_map(NodeProto::writes).any(|written| written == name);
        for name in nodes.iter().flat_map(NodeProto::reads).filter(|name| !is_written(name)) {
            editor.set_input(&ValueSpec { name: name.to_owned(), dtype: None, shape: None });
        }
        let fragment = editor.finish()?;
        nodes.iter().try_for_each(|node| self.run_in(&fragment, node))
    }

    fn run_in(&mut self, model: &Model, node: &NodeProto) -> Result<()> {
        let (mut bound, mut pending) = (HashMap::new(), node.reads());
        let mut sequences = HashSet::new();
        while let Some(name) = pending.pop() {
            match self.values.get(name) {
                Some(&value) => drop(bound.insert(name, value)),
                // A sequence lives only inside a trace, so the nodes that make it run again.
                None if sequences.insert(name) => pending.extend(model.producer(name).map_or(vec![], NodeProto::reads)),
                None => {}
            }
        }
        let trace = model.trace(&self.builder, bound, &trace_options())?;
        for name in node.writes() {
            match trace.value(name) {
                Ok(value) => drop(self.values.insert(name.to_owned(), value)),
                Err(onnxfit_onnx::Error::Invalid { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn ty(&self, name: &str) -> Option<TensorType> {
        self.values.get(name).map(|&value| self.builder.ty(value))
    }

    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.ty(name).map(|ty| ty.shape)
    }

    /// The contents of a value that follows from constants and shapes alone.
    pub fn contents(&self, name: &str) -> Option<Tensor> {
        self.builder.constant_value(*self.values.get(name)?)
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        Some(self.contents(name)?.to_vec())
    }

    pub fn is_constant(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|&value| self.builder.is_constant(value))
    }
}

/// Drops the recorded shapes of computed values, which runtimes trust. The notes on stored tensors stay.
pub(crate) fn forget_computed_shapes(model: &Model, editor: &mut Editor) {
    let mut kept = std::mem::take(&mut editor.graph_mut().value_info);
    kept.retain(|info| model.stored(&info.name).is_some());
    editor.forget_inner_shapes();
    editor.graph_mut().value_info = kept;
}
