//! Optimizers, as graph nodes and the numbers that feed them.

use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::{Builder, Op, Problem, Result, UpdateRule, Value, hyper};

/// An update rule and its hyperparameters. Only the rule shapes a graph, so the rest can change at any step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Optimizer {
    /// The formula.
    pub rule: UpdateRule,
    /// The learning rate.
    pub lr: f64,
    /// The weight decay.
    pub weight_decay: f64,
    /// SGD's momentum, or Adam's first beta.
    pub beta1: f64,
    /// Adam's second beta, or RMSProp's alpha.
    pub beta2: f64,
    /// What is added to a denominator.
    pub eps: f64,
}

impl Optimizer {
    /// An optimizer with PyTorch's default hyperparameters, and a momentum of 0.9 if the rule has one.
    pub fn new(rule: UpdateRule, lr: f64) -> Self {
        Self {
            rule,
            lr,
            weight_decay: if rule == (UpdateRule::Adam { decoupled: true }) { 0.01 } else { 0.0 },
            beta1: 0.9,
            beta2: if rule == UpdateRule::RmsProp { 0.99 } else { 0.999 },
            eps: if rule == UpdateRule::Adagrad { 1e-10 } else { 1e-8 },
        }
    }

    /// The `hyper` operand for the update that follows `steps_done` earlier ones.
    pub fn hyper(&self, steps_done: u64, dtype: DType) -> Tensor {
        let step = steps_done as f64 + 1.0;
        let mut slots = vec![0.0; hyper::COUNT];
        slots[hyper::LR] = self.lr;
        slots[hyper::WEIGHT_DECAY] = self.weight_decay;
        slots[hyper::BETA1] = self.beta1;
        slots[hyper::BETA2] = self.beta2;
        slots[hyper::EPS] = self.eps;
        slots[hyper::BIAS_CORRECTION1] = 1.0 - self.beta1.powf(step);
        slots[hyper::BIAS_CORRECTION2] = 1.0 - self.beta2.powf(step);
        slots[hyper::ONE_MINUS_BETA1] = 1.0 - self.beta1;
        slots[hyper::ONE_MINUS_BETA2] = 1.0 - self.beta2;
        Tensor::vector(slots).cast(dtype)
    }

    /// The names of the parameters that hold the state for `parameter`. They share its type, and start as zeros.
    pub fn state_names(&self, parameter: &str) -> Vec<String> {
        self.rule.state_names().iter().map(|state| format!("optimizer/{state}/{parameter}")).collect()
    }

    /// Updates each parameter from its gradient. Gives the name and type of each state parameter.
    ///
    /// Groups of parameters with their own hyperparameters take one call, and one `hyper` value, each.
    pub fn apply(&self, b: &Builder, hyper: Value, gradients: &[(Value, Value)]) -> Result<Vec<(String, TensorType)>> {
        let mut states = Vec::new();
        for &(parameter, gradient) in gradients {
            let Op::Parameter(name) = b.producer(parameter).op else {
                return Err(b.error(
                    "Update",
                    &[parameter],
                    Problem::Invalid("only a parameter can be updated".into()),
                ));
            };
            let names = self.state_names(&name);
            b.named(name.as_str(), || {
                let mut operands = vec![parameter, gradient, hyper];
                for state in &names {
                    operands.push(b.parameter(state, b.ty(parameter))?);
                }
                let results = b.apply(Op::Update(self.rule), &operands)?;
                std::iter::once(&name).chain(&names).zip(results).try_for_each(|(name, value)| b.update(name, value))
            })?;
            states.extend(names.into_iter().map(|state| (state, b.ty(parameter))));
        }
        Ok(states)
    }
}

/// The hyperparameters of an update, with [`hyper::SKIP`] set unless the scalar `loss` is finite.
pub fn skip_unless_finite(b: &Builder, hyper: Value, loss: Value) -> Result<Value> {
    let skipping = Tensor::from_fn([hyper::COUNT], |slot| slot == hyper::SKIP).cast(b.dtype(hyper));
    b.select(b.is_finite(loss)?, hyper, b.constant(skipping))
}

/// PyTorch's `clip_grad_norm_`, for a scalar `max_norm`. Gives the scaled gradients, and their joint norm before that.
pub fn clip_grad_norm(b: &Builder, gradients: &[Value], max_norm: Value) -> Result<(Vec<Value>, Value)> {
    let (factor, norm) = clip_factor(b, gradients, max_norm)?;
    let scaled = gradients.iter().map(|&gradient| b.mul(gradient, b.cast(factor, b.dtype(gradient))?));
    Ok((scaled.collect::<Result<_>>()?, norm))
}

/// What [`clip_grad_norm`] multiplies the gradients by, and their joint norm.
pub fn clip_factor(b: &Builder, gradients: &[Value], max_norm: Value) -> Result<(Value, Value)> {
    let mut squares = b.scalar_like(max_norm, 0.0);
    for &gradient in gradients {
        squares = b.add(squares, b.sum_all(b.square(b.cast(gradient, b.dtype(max_norm))?)?)?)?;
    }
    let norm = b.sqrt(squares)?;
    Ok((b.min(b.div(b.reshape(max_norm, [])?, b.add_scalar(norm, 1e-6)?)?, b.scalar_like(norm, 1.0))?, norm))
}
