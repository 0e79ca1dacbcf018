//! Inference and training sessions.

use std::path::Path;

use onnxfit_data::{NamedTensors, Rng};
use onnxfit_engine::{Trainer, random_inputs};
use onnxfit_onnx::{Model, TraceOptions};

use super::anchors::Collector;
use super::engine::Engine;
use super::feed::{Feed, Inputs};
use super::options::leading_axes;
use super::tracer::{Tracer, output_name, require_value};
use super::weights::Weights;
use super::{Builder, Optimizer, Return, SessionOptions, Tensors, unknown_name};
use crate::{DType, Error, Result, Tensor};

/// The entry of an optimizer's state that holds the numbers of updates and of batches.
const COUNTS: &str = "onnxfit::counts";

/// What a session is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Inference,
    Training(onnxfit_graph::Optimizer),
    /// Training's forward pass alone, in `float64`.
    ExactLoss,
}

/// A graph on a device, with its own copy of the weights.
pub struct Session {
    builder: Builder,
    /// The builder's graph, which holds the initial weights.
    initial: Model,
    options: SessionOptions,
    pub(super) inputs: Inputs,
    pub(super) engine: Engine,
    /// The batches so far, by which random numbers are keyed.
    batches: u64,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("options", &self.options).finish_non_exhaustive()
    }
}

impl Session {
    /// A session that only runs the graph, with stored statistics in BatchNormalization and no dropout.
    pub fn inference(builder: &Builder, options: &SessionOptions) -> Result<Self> {
        Self::new(builder, Purpose::Inference, options.clone())
    }

    /// A session that lowers the builder's loss. It computes all floats as `float32`.
    pub fn training(builder: &Builder, optimizer: Optimizer, options: &SessionOptions) -> Result<Self> {
        Self::new(builder, Purpose::Training(optimizer.checked()?), options.clone())
    }

    pub(super) fn new(builder: &Builder, purpose: Purpose, mut options: SessionOptions) -> Result<Self> {
        options.check()?;
        let initial = builder.editor.clone().finish()?;
        builder.loss.iter().try_for_each(|loss| require_value(&initial, loss, "to be its loss"))?;
        let loss = || builder.loss.as_deref().ok_or_else(|| Error::input("training needs a loss; call `set_loss`"));
        let (loss, tracing) = match purpose {
            Purpose::Inference => (None, TraceOptions::new()),
            Purpose::Training(_) => (Some(loss()?), TraceOptions::new().float_type(DType::F32)),
            Purpose::ExactLoss => (Some(loss()?), TraceOptions::new().float_type(DType::F64)),
        };
        if options.anchors.is_empty() {
            let names = builder.outputs().into_iter().chain(loss.map(str::to_owned));
            options = names.fold(options, |options, name| options.anchor(name, Return::All));
        }
        if options.anchors.is_empty() {
            return Err(Error::input("the session would return nothing; add an output or an anchor"));
        }

        let weights = Weights::of(builder, &initial)?;
        let anchors: Vec<&str> = options.anchors.iter().map(|(name, _)| name.as_str()).collect();
        let tracing = tracing.parameters(&weights.names).frozen_norms(&builder.frozen);
        let tracer = Tracer::new(builder, &initial, &anchors, loss, tracing)?;
        let leading = leading_axes(options.batches_per_step, options.accumulate);
        let inputs = Inputs::new(&tracer.model, builder.defaults.clone(), leading)?;
        let values = stored(&initial, &weights.names, &tracer.options)?;
        let training = if let Purpose::Training(rule) = purpose { Some((rule, &weights.trained[..])) } else { None };
        let engine = Engine::new(tracer, values, training, &options)?;
        Ok(Self { builder: builder.clone(), initial, options, inputs, engine, batches: 0 })
    }

    /// Compiles now what a [`run`](Self::run) on inputs of these shapes would compile first. Inputs with default data
    /// or a fixed shape can be left out.
    pub fn prepare(&mut self, inputs: &[(&str, &Tensor)]) -> Result<()> {
        let example = self.micro_batch(&self.inputs.example(inputs)?, 0, 0);
        self.engine.prepare(&example)
    }

    /// How often the graph has been compiled: normally once for each set of input shapes.
    pub fn compilations(&self) -> usize {
        self.engine.tracer.traces()
    }

    /// Runs one step of [`batches_per_step`](SessionOptions::batches_per_step) batches, and gives the anchors, which
    /// no later run changes.
    ///
    /// In training, each batch updates the weights, unless its loss is not finite. Anchors hold the values from before
    /// that update. If a batch fails, the updates of the earlier ones stay.
    pub fn run(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Tensors> {
        let feed = self.inputs.feed(inputs)?;
        let options = self.options.clone();
        let anchors = options.anchors.iter().map(|(name, returned)| Collector::new(name, *returned, &options));
        let mut collectors: Vec<Collector> = anchors.collect();
        for batch in 0..options.batches_per_step {
            let is_finite = self.run_batch(&feed, batch, &mut collectors);
            if let Some(trainer) = self.engine.trainer().filter(|_| options.accumulate > 1) {
                match is_finite {
                    Ok(true) => trainer.apply((options.accumulate as f64).recip())?,
                    _ => trainer.discard(),
                }
            }
            if !is_finite? {
                tracing::warn!("the loss of batch {} is not finite, so it updates no weight", self.batches + 1);
            }
            self.batches += 1;
        }
        Ok(collectors.into_iter().map(Collector::finish).collect())
    }

    /// Runs the micro-batches of one batch, and tells whether every loss was finite.
    fn run_batch(&mut self, feed: &Feed, batch: usize, collectors: &mut [Collector]) -> Result<bool> {
        let mut is_finite = true;
        for part in 0..self.options.accumulate {
            let outputs = self.engine.run(&self.micro_batch(feed, batch, part))?;
            is_finite &= outputs.get(Trainer::LOSS).is_none_or(|loss| loss.to_vec::<f32>()[0].is_finite());
            for (position, collector) in collectors.iter_mut().enumerate() {
                collector.add(batch, &outputs[&output_name(position)])?;
            }
        }
        Ok(is_finite)
    }

    pub(super) fn micro_batch(&self, feed: &Feed, batch: usize, part: usize) -> NamedTensors {
        let mut inputs = feed.micro_batch(batch * self.options.accumulate + part);
        let samples = inputs.iter().find_map(|(_, data)| data.shape().first()).map_or(1, |&rows| rows);
        inputs.extend(random_inputs(Rng::keyed(&[self.options.seed, self.batches]).bits(), part * samples));
        inputs
    }

    /// Changes the hyperparameters of later updates, without compiling again. An optimizer of another rule is
    /// compiled, and starts with no state.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        self.trainer()?.set_optimizer(optimizer.checked()?)
    }

    pub(super) fn trainer(&mut self) -> Result<&mut Trainer> {
        self.engine.trainer().ok_or_else(|| Error::input("an inference session has no optimizer"))
    }

    /// All but the weights that later updates depend on: the optimizer's averages, and the counts of updates and of
    /// batches. With it and the weights, another session goes on to the same bytes.
    pub fn optimizer_state(&mut self) -> Result<Tensors> {
        let counts = Tensor::vector(vec![self.trainer()?.steps() as i64, self.batches as i64]);
        Ok(self.trainer()?.state()?.into_iter().chain([(COUNTS.into(), counts)]).collect())
    }

    /// Takes over what [`optimizer_state`](Self::optimizer_state) gave, or nothing if it is another model's or another
    /// rule's. The hyperparameters stay this session's.
    pub fn load_optimizer_state(&mut self, state: &Tensors) -> Result<()> {
        let own = self.optimizer_state()?;
        for name in own.keys().chain(state.keys()) {
            let [own, given] = [&own, state].map(|side| side.get(name).map_or("absent".into(), |x| x.ty().to_string()));
            if own != given {
                return Err(Error::input(format!(
                    "`{name}` is {own} in this optimizer's state, but {given} in the given one"
                )));
            }
        }
        let mut state = state.clone();
        let counts = state.remove(COUNTS).map(|counts| counts.to_vec::<u64>()).unwrap_or_default();
        self.batches = counts[1];
        self.trainer()?.set_steps(counts[0]);
        self.trainer()?.load(state)
    }

    /// A copy of the current weights and running statistics, in the types that the session computes in.
    pub fn read_weights(&self) -> Result<Tensors> {
        self.engine.weights()
    }

    /// Replaces some of the weights with floats of the same shapes, or none if one does not fit. The optimizer keeps
    /// its state.
    pub fn write_weights(&mut self, weights: &Tensors) -> Result<()> {
        let names = self.engine.weight_names();
        let mut fitted = Vec::new();
        for (name, weight) in weights {
            let ty = self.engine.parameters().ty(name).filter(|_| names.binary_search(name).is_ok());
            let ty = ty.ok_or_else(|| unknown_name("weight", name, names.iter().map(String::as_str)))?;
            if weight.shape() != ty.shape || !weight.dtype().is_float() {
                return Err(Error::input(format!("the weight `{name}` is {ty}, but its new value is {}", weight.ty())));
            }
            fitted.push((name, weight.cast(ty.dtype)));
        }
        fitted.into_iter().try_for_each(|(name, weight)| self.engine.parameters_mut()?.insert(name, &weight))
    }

    /// Goes back to the builder's weights, and starts the optimizer's state and the random numbers anew.
    pub fn reset_weights(&mut self) -> Result<()> {
        self.write_weights(&stored(&self.initial, self.engine.weight_names(), &self.engine.tracer.options)?)?;
        self.batches = 0;
        self.engine.trainer().map_or(Ok(()), Trainer::restart)
    }

    /// The builder that the session was made from, with the current weights.
    pub fn to_builder(&self) -> Result<Builder> {
        self.builder.with_weights(self.read_weights()?)
    }

    /// Saves the model with the current weights, as [`Builder::save`] does.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.to_builder()?.save(path)
    }
}

/// Stored tensors, in the types that a trace computes them in.
fn stored(model: &Model, names: &[String], options: &TraceOptions) -> Result<Tensors> {
    let computed = |tensor: Tensor| tensor.cast(options.computed(tensor.dtype()));
    names.iter().map(|name| Ok((name.clone(), computed(model.tensor(name)?)))).collect()
}
