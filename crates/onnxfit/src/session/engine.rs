//! Running one micro-batch, for inference or for training.

use std::sync::Arc;

use onnxfit_data::NamedTensors;
use onnxfit_engine::{Computation, Trainer};
use onnxfit_runtime::{Parameters, Session};
use onnxfit_tensor::borrowed;

use super::tracer::Tracer;
use super::{SessionOptions, Tensors};
use crate::Result;

enum Runner {
    Inference(Box<Session>, Computation),
    /// With whether gradients are accumulated.
    Training(Box<Trainer>, bool),
}

pub(super) struct Engine {
    pub tracer: Arc<Tracer>,
    weights: Vec<String>,
    runner: Runner,
}

impl Engine {
    /// With an optimizer, it trains the weights that are named with that.
    pub fn new(
        tracer: Tracer,
        weights: Tensors,
        training: Option<(onnxfit_graph::Optimizer, &[String])>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let (tracer, mut session) = (Arc::new(tracer), Session::new(options.runtime()?));
        weights.iter().try_for_each(|(name, weight)| session.parameters_mut().insert(name, weight))?;
        let shared = tracer.clone();
        let runner = match training {
            None => Runner::Inference(session.into(), Computation::forward(move |scope| shared.trace(scope).map(drop))),
            Some((optimizer, trained)) => {
                let clip_norm = Some(options.clip_norm).filter(|&norm| norm > 0.0);
                let trainer = Trainer::new(session, trained, optimizer, clip_norm, move |scope| shared.trace(scope))?;
                Runner::Training(trainer.into(), options.accumulate > 1)
            }
        };
        Ok(Self { tracer, weights: weights.into_keys().collect(), runner })
    }

    pub fn trainer(&mut self) -> Option<&mut Trainer> {
        if let Runner::Training(trainer, _) = &mut self.runner { Some(trainer) } else { None }
    }

    pub fn weight_names(&self) -> &[String] {
        &self.weights
    }

    pub fn parameters(&self) -> &Parameters {
        match &self.runner {
            Runner::Inference(session, _) => session.parameters(),
            Runner::Training(trainer, _) => trainer.parameters(),
        }
    }

    pub fn parameters_mut(&mut self) -> Result<&mut Parameters> {
        match &mut self.runner {
            Runner::Inference(session, _) => Ok(session.parameters_mut()),
            Runner::Training(trainer, _) => trainer.parameters_mut(),
        }
    }

    pub fn weights(&self) -> Result<Tensors> {
        self.weights.iter().map(|name| Ok((name.clone(), self.parameters().get(name)?))).collect()
    }

    /// Compiles for inputs of these types, unless the plan depends on their values too.
    pub fn prepare(&mut self, inputs: &NamedTensors) -> Result<()> {
        let inputs = &borrowed(inputs);
        match &mut self.runner {
            Runner::Inference(session, computation) => computation.prepare(session, inputs),
            Runner::Training(trainer, false) => trainer.prepare(inputs),
            Runner::Training(trainer, true) => trainer.prepare_accumulation(inputs),
        }
    }

    /// In training, this updates the weights, or else adds to the accumulated gradients.
    pub fn run(&mut self, inputs: &NamedTensors) -> Result<Tensors> {
        let inputs = &borrowed(inputs);
        let outputs = match &mut self.runner {
            Runner::Inference(session, computation) => computation.run(session, inputs),
            Runner::Training(trainer, false) => trainer.step(inputs),
            Runner::Training(trainer, true) => trainer.accumulate(inputs),
        };
        Ok(outputs?.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect())
    }
}
