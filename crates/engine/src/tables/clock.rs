//! The updates that a row of a Hogwild table has missed, all made at once and in closed form.
//!
//! An optimizer also moves the rows that have no gradient: momentum runs on, and weights decay. Most of what Adam does
//! for a rare word happens then, so leaving it out, as PyTorch's `SparseAdam` does, would make such words learn
//! several times more slowly.

use onnxfit_graph::{Optimizer, UpdateRule, hyper};

/// A factor below this counts as 0, which keeps the state clear of subnormal numbers.
const NEGLIGIBLE: f64 = 1e-12;

/// A time in one worker's updates.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    steps: u64,
    /// The logarithm of what weight decay has left of a weight so far.
    decay: f64,
    /// The latest step's factor on the momentum. A row's runs out within a few steps, so it keeps this one.
    rate: f64,
}

impl Clock {
    /// The time after a step with these hyperparameters.
    pub fn next(self, optimizer: &Optimizer, hyper: &[f32]) -> Self {
        let Optimizer { rule, lr, weight_decay, beta1, .. } = *optimizer;
        let corrections = f64::from(hyper[hyper::BIAS_CORRECTION2].sqrt() / hyper[hyper::BIAS_CORRECTION1]);
        let (rate, decay) = match rule {
            UpdateRule::Sgd => (0.0, weight_decay),
            UpdateRule::Momentum { nesterov } => (if nesterov { lr * beta1 } else { lr }, weight_decay / (1.0 - beta1)),
            UpdateRule::Adam { decoupled: true } => (lr * corrections, weight_decay),
            // These scale the decay along with the gradient, which has no closed form. It acts on used rows only.
            UpdateRule::Adam { decoupled: false } => (lr * corrections, 0.0),
            UpdateRule::Adagrad | UpdateRule::RmsProp => (0.0, 0.0),
        };
        Self { steps: self.steps + 1, decay: self.decay + (1.0 - lr * decay).max(NEGLIGIBLE).ln(), rate }
    }

    /// Takes a row and its state from this time to `now`. Gives the time at which they then stand.
    pub fn catch_up(self, now: Self, optimizer: &Optimizer, weights: &mut [f32], state: &mut [&mut [f32]]) -> Self {
        if self.steps == now.steps {
            return self;
        }
        let Optimizer { rule, beta1, beta2, eps, .. } = *optimizer;
        let missed = (now.steps - self.steps) as f64;
        let left = |beta: f64| Some(beta.powf(missed)).filter(|&share| share > NEGLIGIBLE).unwrap_or(0.0);
        let travel = |ratio: f64| {
            let steps = if ratio < 1.0 { ratio * (1.0 - left(ratio)) / (1.0 - ratio) } else { missed };
            (self.rate * steps) as f32
        };
        scale(weights, (now.decay - self.decay).exp());
        match (rule, state) {
            (UpdateRule::Momentum { .. }, [momentum]) => {
                let travel = travel(beta1);
                weights.iter_mut().zip(momentum.iter()).for_each(|(weight, momentum)| *weight -= travel * momentum);
                scale(momentum, left(beta1));
            }
            (UpdateRule::Adam { .. }, [mean, square]) => {
                let (travel, eps) = (travel(beta1 / beta2.sqrt()), eps as f32);
                if travel != 0.0 {
                    for ((weight, mean), square) in weights.iter_mut().zip(mean.iter()).zip(square.iter()) {
                        *weight -= travel * mean / (square.sqrt() + eps);
                    }
                }
                scale(mean, left(beta1));
                scale(square, left(beta2));
            }
            (UpdateRule::RmsProp, [square]) => scale(square, left(beta2)),
            _ => {}
        }
        Self { rate: if left(beta1) > 0.0 { self.rate } else { 0.0 }, ..now }
    }

    pub fn is_before(self, now: Self) -> bool {
        self.steps < now.steps
    }
}

fn scale(values: &mut [f32], factor: f64) {
    let factor = factor as f32;
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}
