//! A model, seen through the output that is scored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use onnxfit_data::{Batch, NamedTensors};
use onnxfit_engine::{Computation, Scope, needs_stages};
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, Trace, TraceOptions, ValueSpec, Weight, WeightKind};
use onnxfit_runtime::{Inputs, Session, SessionOptions};
use onnxfit_tensor::{DType, TensorType, borrowed};

use crate::Result;
use crate::shared::decoder::CacheEntry;
use crate::shared::feed::{check_scalars, feed, padded, parts, takes_columns};
use crate::shared::hidden::{is_answer, is_by_product};
use crate::shared::recurrent_state::CarriedState;
use crate::shared::scaling::Scaling;

/// Operators that keep their input's elements in order.
pub(crate) const RELABELLING: [&str; 6] = ["Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"];

/// Which of a model's values is scored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scored {
    /// The sentence embedding, if there is one, and else the first output of floats that is no carried state. Features
    /// and a top score give way to a head's output.
    #[default]
    FirstOutput,
    /// The output of this name.
    Output(String),
    /// The output of this name, which is a loss that the model computes itself.
    Loss(String),
}

/// What turns logits into probabilities, under its operator's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Softmax,
    Sigmoid,
}

/// A model with its scored output, ready to be traced for batches.
#[derive(Clone)]
pub struct Network {
    model: Model,
    inputs: Vec<ValueSpec>,
    weights: Vec<Weight>,
    output: String,
    computes_loss: bool,
    /// A trailing activation, and the name of its input.
    activation: Option<(Activation, String)>,
    is_of_first_edition: bool,
    state: CarriedState,
    cache: Vec<CacheEntry>,
    pub(crate) scaling: Scaling,
    /// For running a model whose shapes depend on the data, to find out its output's.
    options: SessionOptions,
    /// One sample's output shape, by the types of the inputs.
    shapes: Arc<Mutex<HashMap<Vec<TensorType>, Vec<usize>>>>,
}

impl Network {
    /// Checks that the model's operators are supported, and finds the output.
    pub fn new(model: Model, scored: &Scored, options: SessionOptions) -> Result<Self> {
        model.check_operators()?;
        let names: Vec<String> = model.outputs().into_iter().map(|output| output.name).collect();
        let state = CarriedState::of(&model);
        let output = match scored {
            Scored::FirstOutput => usual_output(&model, &state).ok_or_else(|| model.refusal("it has no output"))?,
            Scored::Output(name) | Scored::Loss(name) if names.contains(name) => name.clone(),
            Scored::Output(name) | Scored::Loss(name) => {
                let reason = format!(
                    "it has no output `{name}`; its outputs are `{}` (--out names a folder to write)",
                    names.join("`, `")
                );
                return Err(model.refusal(reason));
            }
        };
        let inputs = model.inputs();
        if inputs.is_empty() {
            return Err(model.refusal("it has no input"));
        }
        Ok(Self {
            weights: model.weights().into_iter().filter(|w| !matches!(w.kind, WeightKind::Constant(_))).collect(),
            activation: trailing_activation(&model, &output, &["Log", "Transpose"]),
            is_of_first_edition: false,
            computes_loss: matches!(scored, Scored::Loss(_)),
            scaling: Scaling::default(),
            shapes: Arc::default(),
            cache: CacheEntry::all(&model),
            options,
            state,
            inputs,
            output,
            model,
        })
    }

    /// The same view of a changed model.
    pub fn with_model(&self, model: Model) -> Result<Self> {
        let scored = if self.computes_loss { Scored::Loss } else { Scored::Output };
        Ok(Self::new(model, &scored(self.output.clone()), self.options.clone())?
            .of_first_edition(self.is_of_first_edition))
    }

    /// The same model, seen through another output.
    pub(crate) fn scoring(&self, output: &str) -> Result<Self> {
        Self::new(self.model.clone(), &Scored::Output(output.into()), self.options.clone())
    }

    /// Runs of the first edition do not see an activation that a Transpose follows.
    #[must_use]
    pub fn of_first_edition(self, is_of_first_edition: bool) -> Self {
        let activation = if is_of_first_edition {
            trailing_activation(&self.model, &self.output, &["Log"])
        } else {
            self.activation
        };
        Self { activation, is_of_first_edition, ..self }
    }

    /// The network that an edit of the model gives, with `output` in place of all its outputs but carried state.
    pub(crate) fn ending_in(&self, mut editor: Editor, output: ValueSpec) -> Result<Self> {
        let old = std::mem::take(&mut editor.graph_mut().output);
        editor.set_output(&output);
        let is_kept =
            |name: &String| self.state.outputs.contains(name) && ![&self.output, &output.name].contains(&name);
        editor.graph_mut().output.extend(old.into_iter().filter(|old| is_kept(&old.name)));
        editor.prune();
        Ok(Self::new(editor.finish()?, &Scored::Output(output.name), self.options.clone())?
            .of_first_edition(self.is_of_first_edition))
    }

    /// What the model declares about the scored output.
    pub(crate) fn output_spec(&self) -> ValueSpec {
        self.model.outputs().into_iter().find(|output| output.name == self.output).expect("the output was found")
    }

    /// How the model declares its batch axis.
    pub(crate) fn batch_dim(&self) -> Dim {
        self.inputs.iter().find_map(|input| input.shape.as_ref()?.first().cloned()).unwrap_or(Dim::Unknown)
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The name of the scored output.
    pub fn output(&self) -> &str {
        &self.output
    }

    /// Whether the scored output is itself the loss.
    pub fn computes_loss(&self) -> bool {
        self.computes_loss
    }

    /// The tensors that training can change.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// The batch size, if the model declares only one.
    pub fn fixed_batch(&self) -> Option<usize> {
        onnxfit_onnx::fixed_batch(&self.inputs)
    }

    /// The inputs that hold a recurrent state. They are zeros unless the data has them.
    pub fn state_inputs(&self) -> &[String] {
        &self.state.inputs
    }

    /// Its key-value cache, which is empty unless the data has it.
    pub(crate) fn cache(&self) -> &[CacheEntry] {
        &self.cache
    }

    /// The names of the columns that it reads from a table, if it has an input for each.
    pub fn columns(&self) -> Option<Vec<String>> {
        let is_by_column = !self.computes_loss && self.state.inputs.is_empty() && takes_columns(&self.inputs);
        is_by_column.then(|| self.inputs.iter().map(|input| input.name.clone()).collect())
    }

    pub(crate) fn activation(&self) -> Option<Activation> {
        self.activation.as_ref().map(|(activation, _)| *activation)
    }

    /// Whether its logits are logarithms of probabilities, as an ensemble's are.
    pub(crate) fn has_inner_activations(&self) -> bool {
        self.model.upstream(self.logits()).take(3).any(|node| node.is("Log"))
    }

    /// The network with another activation, or none, in place of its own. A Softmax goes along the second axis.
    pub(crate) fn with_activation(&self, activation: Option<Activation>) -> Result<Self> {
        let (mut editor, mut value) = (self.model.edit(), self.output.clone());
        while value != self.logits() {
            let Some(node) = editor.producer_mut(&value) else { break };
            if !node.is_any(&RELABELLING) && !node.is("Transpose") {
                (node.op_type, node.attribute) = ("Identity".into(), Vec::new());
            }
            value = node.input[0].clone();
        }
        let logits = editor.fresh_name("logits");
        if let Some((activation, last)) = activation.zip(editor.producer_mut(&self.output)) {
            last.output[0].clone_from(&logits);
            let node = NodeProto::new(&format!("{activation:?}"), &[&logits], &[&self.output]);
            editor.add_node(if activation == Activation::Softmax { node.with("axis", 1) } else { node });
        }
        self.with_model(editor.finish()?)
    }

    /// The name of the value before any trailing activation.
    pub(crate) fn logits(&self) -> &str {
        self.activation.as_ref().map_or(&self.output, |(_, logits)| logits)
    }

    /// A session with the weights as `float32` parameters, which it shares with the model until it writes them.
    pub(crate) fn session(&self, options: SessionOptions) -> Result<Session> {
        let mut session = Session::new(options);
        for weight in &self.weights {
            session.parameters_mut().share(&weight.name, self.model.shared(&weight.name, DType::F32)?);
        }
        Ok(session)
    }

    /// As many of a batch's samples as one forward pass takes.
    pub(crate) fn first_part(&self, batch: &Batch) -> Batch {
        batch.slice(0..self.fixed_batch().unwrap_or(usize::MAX))
    }

    /// The model's inputs for a batch. One that is short of the fixed size is filled up with its own samples.
    pub fn feed(&self, batch: &Batch) -> Result<NamedTensors> {
        let rows = self.fixed_batch().unwrap_or(0);
        check_scalars(&self.model, batch)?;
        let tensors = feed(self, &self.inputs, batch)?;
        tensors.into_iter().map(|(name, tensor)| Ok((name, padded(tensor, rows)?))).collect()
    }

    /// The model's inputs for each forward pass that a batch takes.
    pub fn passes(&self, batch: &Batch) -> Result<Vec<NamedTensors>> {
        parts(batch, self.fixed_batch()).map(|part| self.feed(&part)).collect()
    }

    /// The shape of one sample's output.
    pub fn output_shape(&self, batch: &Batch) -> Result<Vec<usize>> {
        self.output_shape_for(&self.feed(&self.first_part(batch))?)
    }

    /// The shape of one sample's output, given the model's inputs.
    pub fn output_shape_for(&self, inputs: &NamedTensors) -> Result<Vec<usize>> {
        let types: Vec<TensorType> = inputs.iter().map(|(_, tensor)| tensor.ty()).collect();
        let known = || self.shapes.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shape) = known().get(&types) {
            return Ok(shape.clone());
        }
        let (b, inputs, rows) = (Builder::new(), borrowed(inputs), types[0].shape[0]);
        let whole =
            match self.forward(&Scope::new(&b, &Inputs::declare(&b, &inputs)?), rows, false, TraceOptions::new()) {
                Err(error) if needs_stages(&error) => {
                    let network = self.clone();
                    let mut staged = Computation::forward(move |scope| {
                        Ok(scope.b.output("output", network.forward(scope, rows, false, TraceOptions::new())?)?)
                    });
                    staged.run(&mut self.session(self.options.clone())?, &inputs)?["output"].shape().to_vec()
                }
                output => b.shape(output?),
            };
        let shape = whole.get(1..).unwrap_or_default().to_vec();
        known().insert(types, shape.clone());
        Ok(shape)
    }

    /// The shapes of some of the model's values, for a batch.
    pub(crate) fn shapes_of<const N: usize>(&self, names: [&str; N], batch: &Batch) -> Result<[Vec<usize>; N]> {
        let (b, inputs) = (Builder::new(), self.feed(&self.first_part(batch))?);
        let values = inputs.iter().map(|(name, tensor)| Ok((name.as_str(), b.input(name, tensor.ty())?)));
        let trace = self.probe(&b, &values.collect::<Result<Vec<_>>>()?)?;
        let mut shapes = names.map(|_| Vec::new());
        for (shape, name) in shapes.iter_mut().zip(names) {
            *shape = b.shape(trace.value(name)?);
        }
        Ok(shapes)
    }

    /// Binds the model to inputs, only to look at its values.
    pub(crate) fn probe<'a>(&'a self, b: &'a Builder, inputs: &[(&str, Value)]) -> Result<Trace<'a>> {
        let options = self.with_weights(TraceOptions::new().bridging());
        Ok(self.model.trace(b, self.scaled(b, inputs.iter().copied())?, &options)?)
    }

    /// Binds the model to a scope's inputs, with its weights as `float32` parameters. The caller will read the `wanted`
    /// values. A region whose inner shapes depend on the data stays in the one plan, if its results' shapes do not.
    pub fn trace<'a>(&'a self, scope: &Scope<'a>, options: TraceOptions, wanted: &[String]) -> Result<Trace<'a>> {
        self.trace_on(scope, scope.model_inputs().collect(), options, wanted)
    }

    /// As [`trace`](Self::trace), with these inputs in the place of the scope's own.
    pub(crate) fn trace_on<'a>(
        &'a self,
        scope: &Scope<'a>,
        inputs: Vec<(&str, Value)>,
        options: TraceOptions,
        wanted: &[String],
    ) -> Result<Trace<'a>> {
        let options = if scope.is_staged() { options } else { options.bridging() };
        scope.trace(&self.model, &self.scaled(scope.b, inputs.into_iter())?, self.with_weights(options), wanted)
    }

    /// As [`trace`](Self::trace), but any shape that depends on the data starts a new stage.
    pub(crate) fn trace_in_stages<'a>(
        &'a self,
        scope: &Scope<'a>,
        options: TraceOptions,
        wanted: &[String],
    ) -> Result<Trace<'a>> {
        scope.trace(&self.model, &self.scaled(scope.b, scope.model_inputs())?, self.with_weights(options), wanted)
    }

    fn with_weights(&self, options: TraceOptions) -> TraceOptions {
        options.parameters(self.weights.iter().map(|weight| &weight.name)).float_type(DType::F32)
    }

    fn scaled<'n>(&self, b: &Builder, inputs: impl Iterator<Item = (&'n str, Value)>) -> Result<Vec<(&'n str, Value)>> {
        inputs.map(|(name, value)| Ok((name, self.scaling.input(b, value)?))).collect()
    }

    /// Traces the scored output of the first `rows` samples, or with `logits` what it is before its activation.
    pub(crate) fn forward(&self, scope: &Scope, rows: usize, logits: bool, options: TraceOptions) -> Result<Value> {
        let (b, trace) = (scope.b, self.trace(scope, options, &[self.output.clone(), self.logits().to_owned()])?);
        let mut output = trace.value(&self.output)?;
        if !b.dtype(output).is_float() {
            let reason = format!("its output `{}` is {}; name one of floats with --output", self.output, b.ty(output));
            return Err(self.model.refusal(reason));
        }
        if self.computes_loss {
            return Ok(output);
        }
        if logits {
            output = self.logits_in(b, &trace)?;
        }
        let (fed, mut shape) = (b.shape(scope.input(&self.inputs[0].name)?)[0], b.shape(output));
        if fed == 1 && shape.first() != Some(&1) {
            // An export's `squeeze()` also removes the batch axis of a lone sample.
            shape.insert(0, 1);
            output = b.reshape(output, shape.clone())?;
        }
        if shape.first() != Some(&fed) || shape.contains(&0) {
            let reason = format!("its output `{}` has shape {shape:?} for a batch of {fed} samples", self.output);
            return Err(self.model.refusal(reason));
        }
        if rows < fed {
            output = b.narrow(output, 0, 0, rows)?;
        }
        Ok(self.scaling.output(b, output)?)
    }

    /// The logits, in the output's order and shape.
    pub(crate) fn logits_in(&self, b: &Builder, trace: &Trace<'_>) -> Result<Value> {
        let producer = |value: &str| self.model.producer(value).filter(|_| value != self.logits());
        let after = Vec::from_iter(std::iter::successors(producer(&self.output), |node| producer(&node.input[0])));
        let mut logits = trace.value(self.logits())?;
        for node in after.into_iter().rev().filter(|node| node.is("Transpose")) {
            let shape = b.shape(trace.value(&node.input[0])?);
            logits = b.transpose(b.reshape(logits, shape.clone())?, permutation(node, shape.len()))?;
        }
        Ok(b.reshape(logits, b.shape(trace.value(&self.output)?))?)
    }
}

/// The axis of a Transpose's input that each axis of its output is.
pub(crate) fn permutation(transpose: &NodeProto, rank: usize) -> Vec<usize> {
    let given =
        transpose.ints("perm").map(|axes| axes.iter().map(|&axis| axis.rem_euclid(rank.max(1) as i64) as usize));
    given.map_or_else(|| (0..rank).rev().collect(), Iterator::collect)
}

fn usual_output(model: &Model, state: &CarriedState) -> Option<String> {
    let outputs = model.outputs();
    let is_scores =
        |output: &&ValueSpec| output.dtype.is_some_and(DType::is_float) && !state.outputs.contains(&output.name);
    let scores = Vec::from_iter(outputs.iter().filter(is_scores));
    let embedding = outputs.iter().find(|output| output.name == "sentence_embedding");
    let is_led_by_other = scores.first().is_some_and(|first| is_by_product(model, &first.name));
    let answer = scores.iter().copied().find(|output| is_led_by_other && is_answer(model, &output.name));
    embedding.or(answer).or(scores.first().copied()).or(outputs.first()).map(|output| output.name.clone())
}

fn trailing_activation(model: &Model, output: &str, passed: &[&str]) -> Option<(Activation, String)> {
    let mut node = model.producer(output)?;
    while node.is_any(&RELABELLING) || node.is_any(passed) {
        node = model.producer(node.input.first()?)?;
    }
    let activation = match node.op_type.as_str() {
        "Softmax" | "LogSoftmax" => Activation::Softmax,
        "Sigmoid" => Activation::Sigmoid,
        _ => return None,
    };
    Some((activation, node.input.first()?.clone()))
}
