//! Vectors as plain arrays, which the compiler maps to the target's baseline instructions.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::{Arithmetic, ROUNDER, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 4]);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Portable {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Portable {
    #[inline(always)]
    fn select(self, other: Self, then: Self, otherwise: Self, test: impl Fn(f32, f32) -> bool) -> Self {
        Self(from_fn(|lane| if test(self.0[lane], other.0[lane]) { then.0[lane] } else { otherwise.0[lane] }))
    }
}

impl Arithmetic for Portable {
    #[inline(always)]
    fn like(self, value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Where the baseline has no fused instruction, `f32::mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            Self(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    fn select_not_at_most(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.select(other, otherwise, then, |a, b| a <= b)
    }

    #[inline(always)]
    fn select_greater(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.select(other, then, otherwise, |a, b| a > b)
    }

    #[inline(always)]
    fn at_least(self, low: Self) -> Self {
        self.select(low, low, self, |a, b| a < b)
    }

    #[inline(always)]
    fn at_most(self, high: Self) -> Self {
        self.select(high, high, self, |a, b| a > b)
    }

    #[inline(always)]
    fn times_power_of_two(self, exponent: Self) -> Self {
        let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
        Self(from_fn(|lane| {
            let whole = (exponent.0[lane] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            // In two halves, since the whole power may not be a float.
            self.0[lane] * power(whole >> 1) * power(whole.wrapping_sub(whole >> 1))
        }))
    }

    #[inline(always)]
    fn exponent(self) -> Self {
        Self(self.0.map(|x| ((x.to_bits() >> 23) as i32 - 127) as f32))
    }
}

impl Vector for Portable {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` floats.
        Self(from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize) {
        for (lane, value) in self.0.into_iter().enumerate() {
            if lane < count {
                // SAFETY: the caller vouches for `count` floats.
                unsafe { *to.add(lane) = value };
            }
        }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    #[inline(always)]
    fn select_nan(self, then: Self, otherwise: Self) -> Self {
        self.select(self, then, otherwise, |a, _| a.is_nan())
    }

    #[inline(always)]
    fn select_same_bits(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.select(other, then, otherwise, |a, b| a.to_bits() == b.to_bits())
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]))
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.0, other.0);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }
}
