//! What a graph is built from: a builder, a run's inputs by name, and whatever earlier stages have computed.

use std::cell::Cell;

use onnxfit_error::{Error, Result};
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, Trace, TraceOptions};
use onnxfit_runtime::{Inputs, Parameters};
use onnxfit_tensor::Tensor;

/// Starts the name of each input that is not a model's own.
pub(crate) const RESERVED: &str = "onnxfit::";
const RANDOM_KEY: &str = "onnxfit::random-key";
const FIRST_SAMPLE: &str = "onnxfit::first-sample";

/// The inputs from which dropout and the other random operators draw: a key, and the position of the first sample in
/// the whole batch.
pub fn random_inputs(key: u64, first_sample: usize) -> [(String, Tensor); 2] {
    [(RANDOM_KEY, key as i64), (FIRST_SAMPLE, first_sample as i64)].map(|(name, x)| (name.into(), Tensor::scalar(x)))
}

/// What the stages so far have found out about one run.
#[derive(Default)]
pub(crate) struct Knowledge {
    /// The model's values that shapes and branches follow from, each after those that it depends on.
    pub values: Vec<(String, Tensor)>,
    /// Only a loop or a branch that decides on what it computes with the weights needs to see them. That part of it
    /// runs on the reference interpreter.
    pub weights: Option<Parameters>,
}

impl Knowledge {
    /// The name of the input by which a known value enters a later stage.
    pub fn input_name(value: &str) -> String {
        format!("{RESERVED}known/{value}")
    }
}

/// Which of a computation's graphs is being built.
#[derive(Clone, Copy)]
pub(crate) enum Stage<'a> {
    /// One graph for all inputs of these types.
    Whole,
    /// As much as holds for all inputs of these types.
    First,
    /// What follows from the known values. If that is all that is wanted and `may_finish`, the caller's graph follows.
    Later { known: &'a Knowledge, may_finish: bool },
    /// All of it once more, now that every shape and branch is known, so that gradients can reach the start.
    Again(&'a Knowledge),
}

/// How a stage's graph ended before the caller's own part.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stop {
    /// Its outputs are what the next stage needs.
    Waiting,
    /// No further stage is needed.
    Settled,
}

/// A graph under construction, with the inputs of its run.
///
/// An input that is not the model's own, such as a target, must have a name that starts with `onnxfit::`.
pub struct Scope<'a> {
    /// The graph's builder.
    pub b: &'a Builder,
    inputs: &'a Inputs,
    stage: Stage<'a>,
    pub(crate) stop: Cell<Option<Stop>>,
}

impl<'a> Scope<'a> {
    /// For a graph that must hold for all inputs of these types.
    pub fn new(b: &'a Builder, inputs: &'a Inputs) -> Self {
        Self::at(Stage::Whole, b, inputs)
    }

    pub(crate) fn at(stage: Stage<'a>, b: &'a Builder, inputs: &'a Inputs) -> Self {
        Self { b, inputs, stage, stop: Cell::new(None) }
    }

    /// The same inputs in a copy of the builder, for a graph that is only looked at.
    pub(crate) fn aside<'b>(&'b self, copy: &'b Builder) -> Scope<'b> {
        Scope::at(self.stage, copy, self.inputs)
    }

    /// The input called `name`.
    pub fn input(&self, name: &str) -> Result<Value> {
        self.inputs.get(name)
    }

    /// The input called `name`, if the run has one.
    pub fn find(&self, name: &str) -> Option<Value> {
        self.inputs.find(name)
    }

    /// The inputs that are meant for the model.
    pub fn model_inputs(&self) -> impl Iterator<Item = (&'a str, Value)> + use<'a> {
        self.inputs.iter().filter(|(name, _)| !name.starts_with(RESERVED))
    }

    /// Whether the graph is built in stages.
    pub fn is_staged(&self) -> bool {
        !matches!(self.stage, Stage::Whole)
    }

    /// Binds a model to `inputs`, and to the run's [`random_inputs`] if it has them. `wanted` are all the values that
    /// the caller will ask the trace for.
    ///
    /// In a staged run, this is where each stage but the last ends, with an error that the caller must pass on. So it
    /// must come before the caller's own outputs and updates, and only once.
    pub fn trace<'m>(
        &self,
        model: &'m Model,
        inputs: &[(&str, Value)],
        options: TraceOptions,
        wanted: &[String],
    ) -> Result<Trace<'m>>
    where
        'a: 'm,
    {
        let b = self.b;
        let options = match self.find(RANDOM_KEY).zip(self.find(FIRST_SAMPLE)) {
            Some((key, first_sample)) => options.random(key, first_sample),
            None => options,
        };
        let (mut bound, mut sees_weights) = (inputs.to_vec(), false);
        if let Stage::Later { known, .. } | Stage::Again(known) = self.stage
            && let Some(weights) = &known.weights
        {
            sees_weights = true;
            for name in weights.names().filter(|name| model.stored(name).is_some()) {
                let weight = weights.get(name)?;
                b.assume(b.parameter(name, weight.ty())?, weight)?;
            }
        }
        match self.stage {
            Stage::Whole => return Ok(model.trace(b, bound, &options)?),
            Stage::Again(known) => {
                let trace = model.trace(b, bound, &options)?;
                for (name, value) in &known.values {
                    b.assume(trace.value(name)?, value.clone())?;
                }
                return Ok(trace);
            }
            Stage::First => {}
            Stage::Later { known, .. } => {
                for (name, _) in &known.values {
                    bound.push((name, self.input(&Knowledge::input_name(name))?));
                }
            }
        }
        let trace = model.trace(b, bound.iter().copied(), &options.without_updates())?;
        let mut reached = trace.frontier(wanted)?;
        let is_complete = wanted.iter().all(|name| reached.iter().any(|(own, _)| own == name));
        reached.retain(|(name, _)| bound.iter().all(|(given, _)| given != name));
        let stop = match self.stage {
            Stage::Later { may_finish: true, .. } if is_complete => return Ok(trace),
            Stage::Later { .. } if is_complete => Stop::Settled,
            _ => {
                if sees_weights && reached.is_empty() {
                    // There is nothing more to know, so this names the node that cannot go on.
                    wanted.iter().try_for_each(|name| trace.value(name).map(drop))?;
                }
                reached.sort();
                reached.dedup();
                reached.iter().try_for_each(|(name, value)| b.output(name, *value))?;
                Stop::Waiting
            }
        };
        self.stop.set(Some(stop));
        Err(Error::internal("a stage's graph went on past its end"))
    }
}
