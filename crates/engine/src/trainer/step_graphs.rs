//! The graphs of a trainer's steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::{Builder, Op, Optimizer, Value, clip_grad_norm, gradients, hyper, skip_unless_finite};
use onnxfit_runtime::Program;
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::{Computation, Scope, Trainer};

/// The input that holds the optimizer's hyperparameters.
pub const HYPER: &str = "onnxfit::hyper";
/// The input by which gathered gradients are multiplied.
pub const GRADIENT_SCALE: &str = "onnxfit::gradient-scale";

pub type Loss = dyn Fn(&Scope) -> Result<Value> + Send + Sync;

/// What a step's graphs are built from.
#[derive(Clone)]
pub struct StepSpec {
    pub loss: Arc<Loss>,
    pub trained: Vec<(String, TensorType)>,
    pub optimizer: Optimizer,
    pub clip_norm: Option<f64>,
    /// The parameters whose learning rate is a multiple of the others', each with its factor.
    pub lr_factors: BTreeMap<String, f64>,
}

pub struct StepGraphs {
    pub spec: Arc<StepSpec>,
    /// The forward pass, the backward pass and the update.
    pub fused: Computation,
    /// Overwrites the gradient sums. Running it on a batch's first part saves zeroing them and then adding to zeros.
    pub store: Computation,
    /// Adds to the gradient sums.
    pub accumulate: Computation,
    /// Updates the weights from the gradient sums.
    pub apply: Program,
}

impl StepGraphs {
    pub fn new(spec: StepSpec) -> Self {
        let spec = Arc::new(spec);
        let computation = |build: fn(&StepSpec, &Scope) -> Result<()>| {
            let spec = spec.clone();
            Computation::new(move |scope| build(&spec, scope))
        };
        let applied = spec.clone();
        Self {
            fused: computation(StepSpec::fused),
            store: computation(StepSpec::store),
            accumulate: computation(StepSpec::accumulate),
            apply: Program::new(move |b, inputs| applied.apply(&Scope::new(b, inputs))),
            spec,
        }
    }
}

impl StepSpec {
    fn parameters(&self, b: &Builder) -> Result<Vec<Value>> {
        self.trained.iter().map(|(name, ty)| Ok(b.parameter(name, ty.clone())?)).collect()
    }

    pub fn sums(&self) -> impl Iterator<Item = (String, TensorType)> {
        self.trained.iter().map(|(name, ty)| (format!("gradient/{name}"), ty.clone()))
    }

    /// Adds the loss, also as an output.
    pub fn forward(&self, scope: &Scope) -> Result<Value> {
        let loss = scope.b.reshape((self.loss)(scope)?, [])?;
        scope.b.output(Trainer::LOSS, loss)?;
        Ok(loss)
    }

    fn backward(&self, b: &Builder, loss: Value) -> Result<Vec<Value>> {
        gradients_or_zeros(b, loss, &self.parameters(b)?)
    }

    fn update(&self, b: &Builder, hyper: Value, mut gradients: Vec<Value>) -> Result<()> {
        if let Some(max_norm) = self.clip_norm {
            gradients = clip_grad_norm(b, &gradients, b.scalar(DType::F32, max_norm))?.0;
        }
        self.step(b, hyper, &Vec::from_iter(self.parameters(b)?.into_iter().zip(gradients)))
    }

    /// Adds the optimizer's step for each parameter and its gradient.
    pub fn step(&self, b: &Builder, hyper: Value, pairs: &[(Value, Value)]) -> Result<()> {
        for pair in pairs {
            let factor =
                if let Op::Parameter(name) = b.producer(pair.0).op { self.lr_factors.get(&name) } else { None };
            let factors = |&factor: &f64| {
                Tensor::from_fn([hyper::COUNT], |slot| if slot == hyper::LR { factor as f32 } else { 1.0 })
            };
            let own = factor.map(|factor| b.mul(hyper, b.constant(factors(factor))));
            self.optimizer.apply(b, own.unwrap_or(Ok(hyper))?, &[*pair])?;
        }
        Ok(())
    }

    fn fused(&self, scope: &Scope) -> Result<()> {
        let (b, loss) = (scope.b, self.forward(scope)?);
        // The guard precedes the backward pass, so that each update is ready, and can fuse, as soon as its gradient is.
        let hyper = skip_unless_finite(b, scope.input(HYPER)?, loss)?;
        self.update(b, hyper, self.backward(b, loss)?)
    }

    fn store(&self, scope: &Scope) -> Result<()> {
        for ((name, _), gradient) in self.sums().zip(self.backward(scope.b, self.forward(scope)?)?) {
            scope.b.update(&name, gradient)?;
        }
        Ok(())
    }

    fn accumulate(&self, scope: &Scope) -> Result<()> {
        let b = scope.b;
        for ((name, ty), gradient) in self.sums().zip(self.backward(b, self.forward(scope)?)?) {
            b.update(&name, b.add(b.parameter(&name, ty)?, gradient)?)?;
        }
        Ok(())
    }

    fn apply(&self, scope: &Scope) -> Result<()> {
        let (b, scale) = (scope.b, scope.input(GRADIENT_SCALE)?);
        let scaled = self.sums().map(|(name, ty)| b.mul(b.parameter(&name, ty)?, scale));
        self.update(b, scope.input(HYPER)?, scaled.collect::<Result<_, _>>()?)
    }
}

pub fn gradients_or_zeros(b: &Builder, loss: Value, values: &[Value]) -> Result<Vec<Value>> {
    let found = gradients(b, loss, values)?.into_iter().zip(values);
    found.map(|(gradient, &value)| Ok(gradient.map_or_else(|| b.full_like(value, 0.0), Ok)?)).collect()
}
