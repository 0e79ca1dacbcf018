//! Making and extending ONNX graphs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use onnxfit_onnx::proto::{GraphProto, OperatorSetIdProto, ValueInfoProto};
use onnxfit_onnx::{AttributeValue, Dim, Editor, Model, ValueSpec};
use onnxfit_repair::{RepairKind, Repaired};

use super::SessionOptions;
use super::{Attribute, Op, Tensors, unknown_name};
use crate::{DType, Error, Result, Tensor};

const DEFAULT_OPSET: u32 = 18;

/// An ONNX graph in the making, with its loss and the default data of its inputs.
///
/// Values go by their ONNX names. A method that adds one returns its name, which has the current
/// [prefix](Self::push_prefix) before it and, if it was taken, a number after it. The graph is checked when a
/// [`Session`](super::Session) takes it or it is saved, so adding to it never fails.
#[derive(Clone)]
pub struct Builder {
    pub(super) editor: Editor,
    prefixes: Vec<String>,
    pub(super) added_inputs: Vec<String>,
    pub(super) defaults: Tensors,
    /// Whether a stored tensor is a weight, where the user has said so.
    pub(super) is_weight: BTreeMap<String, bool>,
    pub(super) frozen: BTreeSet<String>,
    pub(super) loss: Option<String>,
    /// By loss: its prediction and its target, which ONNX would broadcast against each other.
    pub(super) compared: BTreeMap<String, [String; 2]>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::with_opset(DEFAULT_OPSET)
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("outputs", &self.outputs()).field("loss", &self.loss).finish_non_exhaustive()
    }
}

impl Builder {
    /// An empty graph in opset 18.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph in this version of the default operator set.
    pub fn with_opset(opset: u32) -> Self {
        Self::editing(Editor::new(opset.into()))
    }

    /// The graph of an ONNX file, in its own opset. Weights that the exporter merged, copied or dropped are repaired.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::extending(&crate::model_files::load(path.as_ref())?)
    }

    /// The graph in the contents of an ONNX file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::extending(&Model::from_bytes(bytes.into())?)
    }

    fn extending(model: &Model) -> Result<Self> {
        // A part that cannot run may yet be cut off.
        if model.check_operators().is_err() {
            return Ok(Self::editing(model.with_aliases_split()?.edit()));
        }
        Ok(Self::editing(Repaired::new(model, &[RepairKind::Batch], &SessionOptions::new().runtime()?)?.model.edit()))
    }

    /// Lets a loaded model take any number of samples, where its exporter baked in one batch size. Call this before
    /// adding to the graph. It fails, and says why, if a sample's outputs would change.
    pub fn free_batch_axis(&mut self) -> Result<()> {
        let freed = Repaired::for_inference(&self.editor.clone().finish()?, &[], &SessionOptions::new().runtime()?)?;
        if let Some(failed) = freed.repairs.into_iter().find(|repair| !repair.applied) {
            return Err(Error::input(failed.summary));
        }
        self.editor = freed.model.edit();
        Ok(())
    }

    /// All that it holds, for another process: the graph, what is known about it, and the default data.
    #[doc(hidden)]
    pub fn to_parts(&self) -> Result<(Vec<u8>, String, Tensors)> {
        let notes = (&self.prefixes, &self.added_inputs, &self.is_weight, &self.frozen, &self.loss, &self.compared);
        Ok((self.editor.clone().finish()?.to_bytes(), serde_json::json!(notes).to_string(), self.defaults.clone()))
    }

    #[doc(hidden)]
    pub fn from_parts(graph: Vec<u8>, notes: &str, defaults: Tensors) -> Result<Self> {
        let (prefixes, added_inputs, is_weight, frozen, loss, compared) =
            serde_json::from_str(notes).map_err(Error::input)?;
        let editor = Model::from_bytes(graph)?.edit();
        Ok(Self { editor, prefixes, added_inputs, defaults, is_weight, frozen, loss, compared })
    }

    fn editing(editor: Editor) -> Self {
        Self {
            editor,
            prefixes: Vec::new(),
            added_inputs: Vec::new(),
            defaults: Tensors::new(),
            is_weight: BTreeMap::new(),
            frozen: BTreeSet::new(),
            loss: None,
            compared: BTreeMap::new(),
        }
    }

    /// The version of the default operator set.
    pub fn opset(&self) -> u32 {
        self.editor.opset().try_into().unwrap_or(0)
    }

    /// The names of the inputs, without any that are also stored in the model.
    pub fn inputs(&self) -> Vec<String> {
        let graph = self.editor.graph();
        let stored: BTreeSet<&String> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        graph.input.iter().map(|input| &input.name).filter(|name| !stored.contains(name)).cloned().collect()
    }

    /// The names of the outputs.
    pub fn outputs(&self) -> Vec<String> {
        self.editor.graph().output.iter().map(|output| output.name.clone()).collect()
    }

    /// Puts `prefix/` before the names of what is added, after any earlier prefixes.
    pub fn push_prefix(&mut self, prefix: &str) {
        self.prefixes.push(format!("{prefix}/"));
    }

    /// Ends the latest prefix.
    pub fn pop_prefix(&mut self) {
        self.prefixes.pop();
    }

    fn prefixed(&self, name: &str) -> String {
        // To ONNX, the empty name is an operand that is left out.
        self.prefixes.concat() + if name.is_empty() { "value" } else { name }
    }

    /// Adds an input. An axis of size -1 can have any size.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[i64]) -> String {
        let dims = shape.iter().map(|&size| usize::try_from(size).map_or(Dim::Unknown, Dim::Fixed));
        self.declare_input(ValueSpec::new(name, dtype, Vec::from_iter(dims)))
    }

    /// Adds an input of the type and shape of `data`, which is its [default](Self::set_default).
    pub fn input_with_default(&mut self, name: &str, data: &Tensor) -> String {
        let name = self.declare_input(ValueSpec::fixed(name, &data.ty()));
        self.set_default(&name, data);
        name
    }

    /// Adds an input that takes whatever it is given.
    pub(crate) fn untyped_input(&mut self, name: &str) -> String {
        self.editor.graph_mut().input.push(untyped(name));
        self.editor.fresh_name(name);
        name.to_owned()
    }

    /// The graph, with one value as its only output.
    pub(crate) fn graph_of(&self, value: &str) -> Result<Model> {
        super::tracer::require_value(&self.editor.clone().finish()?, value, "to compute")?;
        computing(self.editor.clone(), [value])
    }

    pub(super) fn with_weights(&self, weights: Tensors) -> Result<Self> {
        Ok(Self { editor: self.editor.clone().finish()?.with_weights(weights)?.edit(), ..self.clone() })
    }

    fn declare_input(&mut self, spec: ValueSpec) -> String {
        let spec = ValueSpec { name: self.editor.fresh_name(&self.prefixed(&spec.name)), ..spec };
        self.editor.set_input(&spec);
        self.added_inputs.push(spec.name.clone());
        spec.name
    }

    /// Sets one batch of data for an input. A run that does not give the input uses this for each of its batches.
    pub fn set_default(&mut self, input: &str, data: &Tensor) {
        self.defaults.insert(input.to_owned(), data.clone());
    }

    /// Adds an initializer. If it holds floats, it is a weight: training changes it, and sessions read and write it.
    pub fn weight(&mut self, name: &str, initial: &Tensor) -> String {
        let name = self.editor.add_initializer(&self.prefixed(name), initial);
        self.is_weight.insert(name.clone(), true);
        name
    }

    /// Adds a tensor that never changes.
    pub fn constant(&mut self, value: &Tensor) -> String {
        let name = self.op(Op::new("Constant").with("value", value), &[]);
        self.is_weight.insert(name.clone(), false);
        name
    }

    /// Says whether training changes a stored tensor of floats. In a loaded model, that is otherwise guessed from its
    /// uses. A BatchNormalization whose mean is not trainable keeps to its stored statistics.
    pub fn set_trainable(&mut self, name: &str, trainable: bool) {
        if trainable {
            self.frozen.remove(name);
            self.is_weight.insert(name.to_owned(), true);
        } else {
            self.frozen.insert(name.to_owned());
        }
    }

    /// Adds a node with one result. An optional input that is left out is `""`.
    pub fn op(&mut self, op: impl Into<Op>, inputs: &[&str]) -> String {
        self.multi_op(op, inputs, 1).remove(0)
    }

    /// Adds a node with its first `count` results.
    pub fn multi_op(&mut self, op: impl Into<Op>, inputs: &[&str], count: usize) -> Vec<String> {
        let mut node = op.into().node;
        let hint = self.prefixed(if node.name.is_empty() { &node.op_type } else { &node.name });
        let results: Vec<String> = (0..count).map(|_| self.editor.fresh_name(&hint)).collect();
        node.name = results.first().cloned().unwrap_or_default();
        node.input = inputs.iter().map(|&name| name.to_owned()).collect();
        node.output = results.clone();
        if node.domain == "ai.onnx" {
            node.domain.clear();
        }
        let imports = &mut self.editor.proto_mut().opset_import;
        if !node.domain.is_empty() && imports.iter().all(|set| set.domain != node.domain) {
            imports.push(OperatorSetIdProto { domain: node.domain.clone(), version: 1 });
        }
        self.editor.add_node(node);
        results
    }

    /// A branch of an If, or the body of a Loop or Scan. The inputs and nodes that `build` adds belong to it, and the
    /// values that `build` returns are its outputs. It can read any value from outside.
    pub fn subgraph<R: IntoIterator<Item = String>>(&mut self, build: impl FnOnce(&mut Self) -> R) -> Attribute {
        let (outer_nodes, outer_inputs) = (self.editor.graph().node.len(), self.added_inputs.len());
        let results = build(self);
        // ONNX wants each output of a subgraph to be made inside it.
        let output = results.into_iter().map(|result| untyped(&self.op("Identity", &[&result]))).collect();
        let (name, own_inputs) = (self.editor.fresh_name("subgraph"), self.added_inputs.split_off(outer_inputs));
        let graph = self.editor.graph_mut();
        let input;
        (input, graph.input) = graph.input.drain(..).partition(|input| own_inputs.contains(&input.name));
        let node = graph.node.split_off(outer_nodes);
        Attribute(GraphProto { name, node, input, output, ..GraphProto::default() }.into_attribute())
    }

    /// Makes a value an output.
    pub fn output(&mut self, value: &str) {
        add_output(&mut self.editor, value);
    }

    /// Makes an output an inner value again, as when a new head takes its place.
    pub fn remove_output(&mut self, name: &str) -> Result<()> {
        let outputs = self.outputs();
        if !outputs.iter().any(|output| output == name) {
            return Err(unknown_name("output", name, outputs.iter().map(String::as_str)));
        }
        self.editor.remove_output(name);
        Ok(())
    }

    /// Names the value that training lowers. If it has several elements, the loss is their sum.
    pub fn set_loss(&mut self, value: &str) {
        self.loss = Some(value.to_owned());
    }
}

fn untyped(name: &str) -> ValueInfoProto {
    ValueInfoProto { name: name.to_owned(), ..ValueInfoProto::default() }
}

/// Adds an output of no declared type, unless there is one of that name.
pub(super) fn add_output(editor: &mut Editor, name: &str) {
    let outputs = &mut editor.graph_mut().output;
    if outputs.iter().all(|output| output.name != name) {
        outputs.push(untyped(name));
    }
}

/// The part of a graph that computes `values`, which are its only outputs.
pub(super) fn computing<'a>(mut editor: Editor, values: impl IntoIterator<Item = &'a str>) -> Result<Model> {
    let values: BTreeSet<&str> = values.into_iter().collect();
    editor.graph_mut().output.retain(|output| values.contains(output.name.as_str()));
    values.into_iter().for_each(|name| add_output(&mut editor, name));
    editor.prune();
    Ok(editor.finish()?)
}

/// Whether a node reads a value, or it is an output.
pub(super) fn is_used(model: &Model, value: &str) -> bool {
    model.consumers(value).next().is_some() || model.graph().output.iter().any(|output| output.name == value)
}
