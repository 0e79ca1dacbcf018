//! One step of an optimizer, for one tensor.

use onnxfit_tensor::{DType, TensorType};

use super::check::{self, Checked};
use crate::Problem;

/// The slots of the `hyper` vector of [`Op::Update`](crate::Op::Update), which may have any floating-point type.
pub mod hyper {
    /// The learning rate.
    pub const LR: usize = 0;
    /// The weight decay.
    pub const WEIGHT_DECAY: usize = 1;
    /// SGD's momentum, or Adam's first beta.
    pub const BETA1: usize = 2;
    /// Adam's second beta, or RMSProp's alpha.
    pub const BETA2: usize = 3;
    /// What is added to a denominator.
    pub const EPS: usize = 4;
    /// `1 - beta1^step`.
    pub const BIAS_CORRECTION1: usize = 5;
    /// `1 - beta2^step`.
    pub const BIAS_CORRECTION2: usize = 6;
    /// `1 - beta1`, rounded once.
    pub const ONE_MINUS_BETA1: usize = 7;
    /// `1 - beta2`, rounded once.
    pub const ONE_MINUS_BETA2: usize = 8;
    /// Unless this is 0, the step changes nothing. So a graph can keep a non-finite loss from spoiling the weights.
    pub const SKIP: usize = 9;
    /// The number of slots.
    pub const COUNT: usize = 10;
}

/// PyTorch's update formulas. All but decoupled Adam first add `weight_decay * w` to the gradient `g`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UpdateRule {
    /// `w -= lr * g`.
    Sgd,
    /// `m = beta1 * m + g; w -= lr * m`.
    Momentum {
        /// Steps by `g + beta1 * m` instead of `m`.
        nesterov: bool,
    },
    /// `m = beta1 * m + (1 - beta1) * g; v = beta2 * v + (1 - beta2) * g^2;`
    /// `w -= lr / correction1 * m / (sqrt(v / correction2) + eps)`.
    Adam {
        /// AdamW: first multiplies `w` by `1 - lr * weight_decay`.
        decoupled: bool,
    },
    /// `v += g^2; w -= lr * g / (sqrt(v) + eps)`.
    Adagrad,
    /// `v = beta2 * v + (1 - beta2) * g^2; w -= lr * g / (sqrt(v) + eps)`.
    RmsProp,
}

impl UpdateRule {
    /// PyTorch's names for the tensors that are kept per weight, in operand order. Each starts as zeros.
    pub fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd => &[],
            Self::Momentum { .. } => &["momentum_buffer"],
            Self::Adam { .. } => &["exp_avg", "exp_avg_sq"],
            Self::Adagrad => &["sum"],
            Self::RmsProp => &["square_avg"],
        }
    }
}

pub(super) fn update_types(rule: UpdateRule, inputs: &[&TensorType]) -> Checked<Vec<TensorType>> {
    let states = rule.state_names().len();
    if inputs.len() != 3 + states {
        return Err(Problem::Arity { expected: 3 + states, got: inputs.len() });
    }
    let (weight, gradient, hyper) = (inputs[0], inputs[1], inputs[2]);
    check::float(weight)?;
    check::same(gradient, weight)?;
    check::float(hyper)?;
    check::shape(hyper, &[hyper::COUNT])?;
    inputs[3..].iter().try_for_each(|state| check::same(state, weight))?;
    Ok(vec![weight.clone(); 1 + states])
}

pub(super) fn catch_up_types(rule: UpdateRule, inputs: &[&TensorType]) -> Checked<Vec<TensorType>> {
    let states = rule.state_names().len();
    if inputs.len() != 3 + states {
        return Err(Problem::Arity { expected: 3 + states, got: inputs.len() });
    }
    let (rows, since, history) = (inputs[0], inputs[1], inputs[2]);
    check::float(rows)?;
    check::dtype(since, DType::I32)?;
    check::shape(since, &[rows.shape.first().copied().unwrap_or(1)])?;
    check::float(history)?;
    check::shape(history, &[history.count() / hyper::COUNT, hyper::COUNT])?;
    inputs[3..].iter().try_for_each(|state| check::same(state, rows))?;
    Ok(vec![rows.clone(); 1 + states])
}
