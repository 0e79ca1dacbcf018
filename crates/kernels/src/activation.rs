//! Activation functions and their gradients.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::math::{erf, exp, sigmoid};
use crate::simd::Arithmetic;

/// An activation that an [`Epilogue`](crate::Epilogue) can apply, and whose gradient a BatchNorm's can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Activation {
    Relu,
    Relu6,
    HardSwish,
    Silu,
    Gelu,
}

/// Expands the body once for each activation, which is then the constant `$own`.
macro_rules! for_each_kind {
    ($kind:expr, |$own:ident| $body:expr) => {
        for_each_kind!($kind, $own, $body, Relu Relu6 HardSwish Silu Gelu)
    };
    ($kind:expr, $own:ident, $body:expr, $($name:ident)*) => {
        match $kind {
            $($crate::Activation::$name => {
                const $own: $crate::Activation = $crate::Activation::$name;
                $body
            })*
        }
    };
}
pub(crate) use for_each_kind;

impl Activation {
    #[inline(always)]
    pub(crate) fn values<V: Arithmetic>(self, x: V) -> V {
        let (zero, half) = (x.like(0.0), x.like(0.5));
        match self {
            Self::Relu => x.select_not_at_most(zero, x, zero),
            Self::Relu6 => x.clamp(0.0, 6.0),
            Self::HardSwish => x * x.mul_add(x.like(1.0 / 6.0), half).clamp(0.0, 1.0),
            Self::Silu => x / (x.like(1.0) + exp(zero - x)),
            Self::Gelu => x * erf(x * x.like(FRAC_1_SQRT_2)).mul_add(half, half),
        }
    }

    /// The gradient of the input `x`, from that of the output.
    #[inline(always)]
    pub(crate) fn gradients<V: Arithmetic>(self, dy: V, x: V) -> V {
        let (zero, half, one) = (x.like(0.0), x.like(0.5), x.like(1.0));
        match self {
            Self::Relu => x.select_greater(zero, dy, zero),
            Self::Relu6 => x.select_greater(zero, x.like(6.0).select_greater(x, dy, zero), zero),
            Self::HardSwish => {
                let slope = x.like(3.0).select_greater(x, x.mul_add(x.like(1.0 / 3.0), half), one);
                x.select_greater(x.like(-3.0), dy * slope, zero)
            }
            Self::Silu => {
                let gate = sigmoid(x);
                dy * gate * x.mul_add(one - gate, one)
            }
            Self::Gelu => {
                let density = exp(x.like(-0.5) * x * x) * x.like(FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
                dy * x.mul_add(density, erf(x * x.like(FRAC_1_SQRT_2)).mul_add(half, half))
            }
        }
    }
}
