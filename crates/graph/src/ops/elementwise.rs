//! Operations on single elements.

use std::f64::consts::{FRAC_2_SQRT_PI, TAU};

use onnxfit_tensor::{DType, TensorType};

use super::check::{self, Checked, Operands};
use crate::autodiff::{Backward, Gradients};
use crate::{Builder, Problem, Result, Value};

macro_rules! kinds {
    ($(#[$doc:meta])* $family:ident { $($(#[$kind_doc:meta])* $kind:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum $family {
            $($(#[$kind_doc])* $kind,)*
        }

        impl $family {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// The kind's name.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind),)* }
            }
        }
    };
}

kinds! {
    /// A function of one element.
    Unary {
        Neg, Abs, Sign, Exp, Log, Sqrt, Reciprocal, Tanh, Sigmoid, Erf,
        /// NaN stays NaN.
        Relu,
        Relu6, HardSwish, Silu,
        /// The exact one, by the error function.
        Gelu,
        Softplus, Floor, Ceil,
        /// Halves go to the even neighbour.
        Round,
        Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Expm1, Log1p,
        Not, BitNot, IsNan, IsInf,
        /// A primitive, since a GPU's compiler may assume that `x - x` is 0 and that `x == x`.
        IsFinite,
    }
}

kinds! {
    /// A function of two elements of one type. Integers wrap.
    Binary {
        Add, Sub, Mul,
        /// Integers round towards zero.
        Div,
        Pow,
        /// NaN wins.
        Max,
        /// NaN wins.
        Min,
        /// The remainder with the sign of the divisor.
        Mod,
        /// The remainder with the sign of the dividend.
        Fmod,
        And, Or, Xor, BitAnd, BitOr, BitXor, ShiftLeft, ShiftRight,
        /// `(dy, y)`: `dy` where `y > 0`, and zero elsewhere.
        ReluGrad,
        /// `(dy, x)`: `dy` times the activation's slope at `x`. So are the next three.
        Relu6Grad,
        HardSwishGrad, SiluGrad, GeluGrad,
    }
}

impl Unary {
    /// What gives the gradient of an activation in one step.
    pub fn gradient_rule(self) -> Option<Binary> {
        match self {
            Self::Relu => Some(Binary::ReluGrad),
            Self::Relu6 => Some(Binary::Relu6Grad),
            Self::HardSwish => Some(Binary::HardSwishGrad),
            Self::Silu => Some(Binary::SiluGrad),
            Self::Gelu => Some(Binary::GeluGrad),
            _ => None,
        }
    }
}

impl Binary {
    /// The activation whose [gradient rule](Unary::gradient_rule) this is.
    pub fn activation(self) -> Option<Unary> {
        Unary::ALL.iter().copied().find(|kind| kind.gradient_rule() == Some(self))
    }
}

kinds! {
    /// A comparison of two elements of one type.
    Compare { Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual }
}

pub(super) fn unary_type(kind: Unary, [x]: Operands<1>) -> Checked {
    use Unary::*;
    match kind {
        Neg | Abs | Sign | Relu | Floor | Ceil | Round => check::numeric(x)?,
        Not => check::dtype(x, DType::Bool)?,
        BitNot => check::integer(x)?,
        _ => check::float(x)?,
    }
    Ok(TensorType::new(if matches!(kind, IsNan | IsInf | IsFinite) { DType::Bool } else { x.dtype }, x.shape.clone()))
}

pub(super) fn unary_gradient(kind: Unary, cx: &Backward) -> Result<Gradients> {
    use Unary::*;
    let (b, x, y, dy) = (cx.b, cx.inputs[0], cx.outputs[0], cx.dy);
    let one_minus = |value| b.sub(b.scalar_like(x, 1.0), value);
    let dx = match kind {
        Sign | Floor | Ceil | Round | Not | BitNot | IsNan | IsInf | IsFinite => return Ok(Vec::new()),
        Neg => b.neg(dy),
        Abs => b.mul(dy, b.sign(x)?),
        Exp => b.mul(dy, y),
        Log => b.div(dy, x),
        Expm1 => b.mul(dy, b.exp(x)?),
        Log1p => b.div(dy, b.add_scalar(x, 1.0)?),
        Sqrt => b.div(b.mul_scalar(dy, 0.5)?, y),
        Reciprocal => b.neg(b.mul(dy, b.square(y)?)?),
        Tanh => b.mul(dy, one_minus(b.square(y)?)?),
        Sigmoid => b.mul(dy, b.mul(y, one_minus(y)?)?),
        Erf => b.mul(dy, b.mul_scalar(b.exp(b.neg(b.square(x)?)?)?, FRAC_2_SQRT_PI)?),
        Relu => b.binary(Binary::ReluGrad, dy, y),
        Relu6 | HardSwish | Silu | Gelu => b.binary(kind.gradient_rule().expect("activations have one"), dy, x),
        Softplus => b.mul(dy, b.sigmoid(x)?),
        Sin => b.mul(dy, b.cos(x)?),
        Cos => b.neg(b.mul(dy, b.sin(x)?)?),
        Tan => b.mul(dy, b.add_scalar(b.square(y)?, 1.0)?),
        Asin => b.div(dy, b.sqrt(one_minus(b.square(x)?)?)?),
        Acos => b.div(b.neg(dy)?, b.sqrt(one_minus(b.square(x)?)?)?),
        Atan => b.div(dy, b.add_scalar(b.square(x)?, 1.0)?),
        Sinh => b.mul(dy, b.unary(Cosh, x)?),
        Cosh => b.mul(dy, b.unary(Sinh, x)?),
        Asinh => b.div(dy, b.unary(Cosh, y)?),
        Acosh => b.div(dy, b.unary(Sinh, y)?),
        Atanh => b.div(dy, one_minus(b.square(x)?)?),
    };
    Ok(vec![Some(dx?)])
}

pub(super) fn binary_type(kind: Binary, [x, y]: Operands<2>) -> Checked {
    use Binary::*;
    match kind {
        And | Or | Xor => check::dtype(x, DType::Bool)?,
        BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight => check::integer(x)?,
        Relu6Grad | HardSwishGrad | SiluGrad | GeluGrad => check::float(x)?,
        _ => check::numeric(x)?,
    }
    broadcast_type(x, y)
}

fn broadcast_type(x: &TensorType, y: &TensorType) -> Checked {
    check::dtype(y, x.dtype)?;
    Ok(TensorType::new(x.dtype, check::broadcast(&x.shape, &y.shape)?))
}

pub(super) fn binary_gradient(kind: Binary, cx: &Backward) -> Result<Gradients> {
    use Binary::*;
    let (b, left, right, y, dy) = (cx.b, cx.inputs[0], cx.inputs[1], cx.outputs[0], cx.dy);
    if kind == ReluGrad {
        return Ok(vec![cx.wanted[0].then(|| b.binary(ReluGrad, dy, right)).transpose()?]);
    }
    cx.each(|index, x| match (kind, index) {
        (Add, _) | (Sub | Mod | Fmod, 0) => Ok(dy),
        (Sub, _) => b.neg(dy),
        (Mul, _) => b.mul(dy, cx.inputs[1 - index]),
        (Div, 0) => b.div(dy, right),
        (Div, _) => b.neg(b.mul(dy, b.div(y, right)?)?),
        (Pow, 0) => b.mul(dy, power_slope(cx)?),
        (Pow, _) => b.mask(b.not_equal(left, b.scalar_like(x, 0.0))?, b.mul(dy, b.mul(y, b.log(left)?)?)?),
        // A tie is shared equally, as in PyTorch.
        (Max | Min, _) => b.select(b.equal(left, right)?, b.mul_scalar(dy, 0.5)?, b.mask(b.equal(x, y)?, dy)?),
        (Mod | Fmod, _) => b.mul(dy, b.round(b.div(b.sub(y, left)?, right)?)?),
        (Relu6Grad | HardSwishGrad | SiluGrad | GeluGrad, 0) => b.binary(kind, dy, right),
        (Relu6Grad | HardSwishGrad | SiluGrad | GeluGrad, _) => b.mul(b.mul(dy, left)?, curvature(b, kind, right)?),
        (And | Or | Xor | BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight | ReluGrad, _) => {
            Err(b.error(kind.name(), cx.inputs, Problem::NoGradient))
        }
    })
}

/// The second derivative of the activation that has this gradient rule.
fn curvature(b: &Builder, rule: Binary, x: Value) -> Result<Value> {
    let number = |value| b.scalar_like(x, value);
    match rule {
        Binary::HardSwishGrad => b.select(b.less(b.abs(x)?, number(3.0))?, number(1.0 / 3.0), number(0.0)),
        Binary::SiluGrad => {
            let (gate, rest) = (b.sigmoid(x)?, b.sigmoid(b.neg(x)?)?);
            b.mul(b.mul(gate, rest)?, b.add_scalar(b.mul(x, b.sub(rest, gate)?)?, 2.0)?)
        }
        Binary::GeluGrad => {
            let density = b.mul_scalar(b.exp(b.mul_scalar(b.square(x)?, -0.5)?)?, TAU.sqrt().recip())?;
            b.mul(density, b.sub(number(2.0), b.square(x)?)?)
        }
        _ => Ok(number(0.0)),
    }
}

/// The derivative of a power by its base. With exponent 0 it is 0, even at base 0.
fn power_slope(cx: &Backward) -> Result<Value> {
    let (b, base, exponent) = (cx.b, cx.inputs[0], cx.inputs[1]);
    let slope = b.mul(exponent, b.pow(base, b.add_scalar(exponent, -1.0)?)?)?;
    if b.constant_scalar(exponent).is_some_and(|exponent| exponent != 0.0) {
        return Ok(slope);
    }
    b.mask(b.not_equal(exponent, b.scalar_like(base, 0.0))?, slope)
}

pub(super) fn compare_type([x, y]: Operands<2>) -> Checked {
    Ok(TensorType::new(DType::Bool, broadcast_type(x, y)?.shape))
}

pub(super) fn where_type([condition, x, y]: Operands<3>) -> Checked {
    check::dtype(condition, DType::Bool)?;
    Ok(TensorType::new(x.dtype, check::broadcast(&condition.shape, &broadcast_type(x, y)?.shape)?))
}

pub(super) fn where_gradient(cx: &Backward) -> Result<Gradients> {
    let (b, condition) = (cx.b, cx.inputs[0]);
    cx.each(|index, x| match index {
        1 => b.mask(condition, cx.dy),
        _ => b.select(condition, b.scalar_like(x, 0.0), cx.dy),
    })
}
