//! A user's own loss and metrics, for the tasks that compare one output with each sample's target.

use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, TraceOptions, ValueSpec};
use onnxfit_tensor::DType;
use onnxfit_train::{Goal, Metric};

pub use crate::loss_source::LossSource;
use crate::shared::scores::{self, TARGETS};
use crate::{Adapted, Error, Network, Result, Task};

/// The inputs of a loss's graph, and the outputs of the pass that scores with it.
pub const OUTPUT: &str = "output";
#[allow(missing_docs)]
pub const TARGET: &str = "target";
pub(crate) const LOSS_SUM: &str = "loss sum";

/// A graph from `output` and `target` to a loss.
#[derive(Clone, Debug)]
pub struct LossGraph {
    /// With no declared shapes, since an exporter declares those of its example.
    model: Model,
    target: ValueSpec,
}

impl LossGraph {
    /// Checks the graph's inputs and its operators.
    pub fn new(model: &Model) -> Result<Self> {
        let (inputs, outputs) = (model.inputs(), model.outputs());
        let names = Vec::from_iter(inputs.iter().map(|input| input.name.as_str()));
        if !names.contains(&OUTPUT) || names.iter().any(|name| ![OUTPUT, TARGET].contains(name)) {
            let names = names.join("`, `");
            return Err(model.refusal(format!("a loss has the inputs `output` and `target`, but these are `{names}`")));
        } else if outputs.len() != 1 {
            return Err(model.refusal(format!("a loss has one output, but this has {}", outputs.len())));
        }
        model.check_operators()?;
        let untyped = ValueSpec { name: TARGET.into(), dtype: None, shape: None };
        let target = inputs.iter().find(|input| input.name == TARGET).cloned().unwrap_or(untyped);
        let mut editor = model.edit();
        let graph = editor.graph_mut();
        graph.value_info.clear();
        graph.input.iter_mut().chain(&mut graph.output).for_each(|value| value.r#type = None);
        Ok(Self { model: editor.finish()?, target })
    }

    /// The graph, by which a resume tells that the loss is the same.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The mean of the graph's output, times the number of samples.
    fn sum(&self, b: &Builder, output: Value, mut target: Value) -> Result<Value> {
        let (shape, declared) = (b.shape(target), self.target.shape.as_ref().map(Vec::len));
        // One number for each sample is as often a column as a vector.
        if b.ty(target).count() == shape[0] && declared.is_some_and(|rank| rank > 0) {
            target = b.reshape(target, [vec![shape[0]], vec![1; declared.unwrap_or(1) - 1]].concat())?;
        }
        if let Some(dtype) = self.target.dtype {
            target = b.cast(target, if dtype.is_float() { DType::F32 } else { dtype })?;
        }
        let is_input = |(name, _): &(&str, Value)| self.model.inputs().iter().any(|input| input.name == *name);
        let inputs = Vec::from_iter([(OUTPUT, output), (TARGET, target)].into_iter().filter(is_input));
        let types = format!("`output` is {} and `target` is {}", b.ty(output), b.ty(target));
        let traced = self.model.trace(b, inputs, &TraceOptions::new().float_type(DType::F32));
        let terms = traced.and_then(|trace| trace.value(&self.model.outputs()[0].name));
        let terms =
            terms.map_err(|error| Error::input(format!("the loss cannot be computed where {types}: {error}")))?;
        if !b.dtype(terms).is_float() {
            return Err(Error::input(format!("the loss is {}, and must hold floats", b.ty(terms))));
        }
        let factor = shape[0] as f64 / b.ty(terms).count().max(1) as f64;
        Ok(b.mul(b.sum_all(terms)?, b.scalar(DType::F32, factor))?)
    }
}

/// What a user puts in the place of a task's loss, and beside its metrics.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Own {
    pub loss: Option<LossSource>,
    pub metrics: Vec<Metric>,
}

impl Own {
    pub(crate) fn is_empty(&self) -> bool {
        self.loss.is_none() && self.metrics.is_empty()
    }

    /// Refuses a task that has no one output to compare with the target.
    pub fn check(&self, adapted: &Adapted) -> Result<()> {
        let (what, task) = (if self.loss.is_some() { "loss" } else { "metric" }, adapted.metadata.task);
        let cause = match task {
            _ if self.is_empty() => return Ok(()),
            _ if adapted.network.computes_loss() => "the model computes its loss itself".into(),
            Task::Classify | Task::Regress => return Ok(()),
            _ => format!("the task is {task}"),
        };
        Err(Error::input(format!("a {what} of your own is for the tasks classify and regress, but {cause}")))
    }

    /// The task's goals, and then those of the metrics, each of which takes the place of any of its name.
    pub(crate) fn goals(&self, of_task: Vec<(String, Goal)>) -> Vec<(String, Goal)> {
        let (mut goals, own) = (of_task, self.metrics.iter().map(Metric::goal));
        for (name, goal) in own {
            match goals.iter_mut().find(|(other, _)| *other == name) {
                Some(replaced) => replaced.1 = goal,
                None => goals.push((name, goal)),
            }
        }
        goals
    }

    /// Traces the network, and gives its output, the target in a shape to match, and the sum of the loss.
    pub(crate) fn trace(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<[Value; 3]> {
        let (b, output, target) = (scope.b, scores::forward(network, scope, false, options)?, scope.input(TARGETS)?);
        let (shape, count) = (b.shape(output), b.ty(target).count());
        // Classes lack the output's class axis, which is its second or its last.
        let without = |axis: usize| Vec::from_iter((0..shape.len()).filter(|&own| own != axis).map(|own| shape[own]));
        let shapes = [shape.clone(), without(1), without(shape.len() - 1), b.shape(target)];
        let fitting = shapes.into_iter().find(|shape| shape.iter().product::<usize>() == count);
        let target = b.reshape(target, fitting.expect("the last is the target's own"))?;
        b.set_name("loss");
        let loss = self.loss.as_ref().map(|loss| loss.graph([b.ty(output), b.ty(target)])).transpose()?;
        let sum = loss.map_or(Ok(b.scalar(DType::F32, 0.0)), |loss| loss.sum(b, output, target))?;
        Ok([output, target, sum])
    }
}
