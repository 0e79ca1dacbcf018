//! Operations on single elements.

use std::f64::consts::{SQRT_2, TAU};

use onnxfit_tensor::{Tensor, TensorType};

use super::movement::broadcast;
use super::number::Number;
use crate::{Binary, Compare, Problem, Unary};

pub(super) fn unary(kind: Unary, x: &Tensor, ty: &TensorType) -> Tensor {
    if x.dtype().is_float() { map(x, ty, |x| float_unary(kind, x)) } else { map(x, ty, |x| integer_unary(kind, x)) }
}

fn map<T: Number>(x: &Tensor, ty: &TensorType, function: impl Fn(T) -> T) -> Tensor {
    T::store(&T::load(x).into_iter().map(function).collect::<Vec<_>>(), ty)
}

fn float_unary(kind: Unary, x: f64) -> f64 {
    use Unary::*;
    match kind {
        Neg => -x,
        Abs => x.abs(),
        Sign if x == 0.0 => 0.0,
        Sign => x.signum(),
        Exp => x.exp(),
        Log => x.ln(),
        Expm1 => x.exp_m1(),
        Log1p => x.ln_1p(),
        Sqrt => x.sqrt(),
        Reciprocal => x.recip(),
        Tanh => x.tanh(),
        Sigmoid => (1.0 + (-x).exp()).recip(),
        Erf => libm::erf(x),
        Relu => 0.0.larger(x),
        Relu6 => x.clamp(0.0, 6.0),
        HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        Silu => x * float_unary(Sigmoid, x),
        Gelu => x * normal_probability(x),
        Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Floor => x.floor(),
        Ceil => x.ceil(),
        Round => x.round_ties_even(),
        Sin => x.sin(),
        Cos => x.cos(),
        Tan => x.tan(),
        Asin => x.asin(),
        Acos => x.acos(),
        Atan => x.atan(),
        Sinh => x.sinh(),
        Cosh => x.cosh(),
        Asinh => x.asinh(),
        Acosh => x.acosh(),
        Atanh => x.atanh(),
        IsNan => x.is_nan().into(),
        IsInf => x.is_infinite().into(),
        IsFinite => x.is_finite().into(),
        Not | BitNot => unreachable!("the shape rule refuses {kind:?} on floats"),
    }
}

fn normal_probability(x: f64) -> f64 {
    (1.0 + libm::erf(x / SQRT_2)) / 2.0
}

fn integer_unary(kind: Unary, x: i128) -> i128 {
    use Unary::*;
    match kind {
        Neg => -x,
        Abs => x.abs(),
        Sign => x.signum(),
        Relu => x.max(0),
        Floor | Ceil | Round => x,
        Not => x ^ 1,
        BitNot => !x,
        _ => unreachable!("the shape rule refuses {kind:?} on integers"),
    }
}

fn pairs<T: Number>(x: &Tensor, y: &Tensor, ty: &TensorType) -> impl Iterator<Item = (T, T)> {
    T::load(&broadcast(x, &ty.shape)).into_iter().zip(T::load(&broadcast(y, &ty.shape)))
}

pub(super) fn binary(kind: Binary, x: &Tensor, y: &Tensor, ty: &TensorType) -> Result<Tensor, Problem> {
    if ty.dtype.is_float() {
        return Ok(f64::store(&pairs(x, y, ty).map(|(x, y)| float_binary(kind, x, y)).collect::<Vec<_>>(), ty));
    }
    let values: Option<Vec<i128>> = pairs(x, y, ty).map(|(x, y)| integer_binary(kind, x, y)).collect();
    Ok(i128::store(&values.ok_or(Problem::DivisionByZero)?, ty))
}

fn float_binary(kind: Binary, x: f64, y: f64) -> f64 {
    use Binary::*;
    match kind {
        Add => x + y,
        Sub => x - y,
        Mul => x * y,
        Div => x / y,
        Pow => x.powf(y),
        Max => x.larger(y),
        Min => x.smaller(y),
        Mod if x % y == 0.0 => 0f64.copysign(y),
        Mod => with_sign_of(x % y, y),
        Fmod => x % y,
        ReluGrad if y > 0.0 => x,
        Relu6Grad if y > 0.0 && y < 6.0 => x,
        HardSwishGrad if y >= 3.0 => x,
        HardSwishGrad if y > -3.0 => x * (y / 3.0 + 0.5),
        ReluGrad | Relu6Grad | HardSwishGrad => 0.0,
        SiluGrad => {
            let gate = float_unary(Unary::Sigmoid, y);
            x * gate * (1.0 + y * (1.0 - gate))
        }
        GeluGrad => x * (normal_probability(y) + y * (-y * y / 2.0).exp() / TAU.sqrt()),
        And | Or | Xor | BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight => {
            unreachable!("the shape rule refuses {kind:?} on floats")
        }
    }
}

/// `None` stands for a division by zero.
fn integer_binary(kind: Binary, x: i128, y: i128) -> Option<i128> {
    use Binary::*;
    // Any shift by a negative amount, or by the widest type's width or more, moves every bit out.
    let shift = || if (0..64).contains(&y) { y } else { 64 };
    Some(match kind {
        Add => x + y,
        Sub => x - y,
        Mul => x.wrapping_mul(y),
        Div => x.checked_div(y)?,
        Pow if y < 0 => integer_power(1i128.checked_div(x)?, -y),
        Pow => integer_power(x, y),
        Max => x.max(y),
        Min => x.min(y),
        Mod => with_sign_of(x.checked_rem(y)?, y),
        Fmod => x.checked_rem(y)?,
        And | BitAnd => x & y,
        Or | BitOr => x | y,
        Xor | BitXor => x ^ y,
        ShiftLeft => x << shift(),
        ShiftRight => x >> shift(),
        ReluGrad => x * i128::from(y > 0),
        Relu6Grad | HardSwishGrad | SiluGrad | GeluGrad => unreachable!("the shape rule refuses {kind:?} on integers"),
    })
}

fn with_sign_of<T: Number>(remainder: T, divisor: T) -> T {
    if remainder != T::ZERO && (remainder < T::ZERO) != (divisor < T::ZERO) {
        remainder.plus(divisor)
    } else {
        remainder
    }
}

/// `wrapping_pow` takes only 32 bits of exponent, so the high and the low half go separately.
fn integer_power(base: i128, exponent: i128) -> i128 {
    let high = base.wrapping_pow((exponent >> 32) as u32).wrapping_pow(1 << 16).wrapping_pow(1 << 16);
    high.wrapping_mul(base.wrapping_pow(exponent as u32))
}

pub(super) fn compare<T: Number>(kind: Compare, x: &Tensor, y: &Tensor, ty: &TensorType) -> Tensor {
    let holds = |(x, y): (T, T)| match kind {
        Compare::Equal => x == y,
        Compare::NotEqual => x != y,
        Compare::Less => x < y,
        Compare::LessOrEqual => x <= y,
        Compare::Greater => x > y,
        Compare::GreaterOrEqual => x >= y,
    };
    let values: Vec<bool> = pairs(x, y, ty).map(holds).collect();
    Tensor::from_fn(ty.shape.clone(), |index| values[index])
}

pub(super) fn select<T: Number>(condition: &Tensor, x: &Tensor, y: &Tensor, ty: &TensorType) -> Tensor {
    let choices = pairs::<T>(x, y, ty).zip(broadcast(condition, &ty.shape).to_vec::<bool>());
    T::store(&choices.map(|((x, y), holds)| if holds { x } else { y }).collect::<Vec<_>>(), ty)
}
