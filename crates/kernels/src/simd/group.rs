//! Several vectors that are computed on in step.
//!
//! An activation is a chain of some twenty dependent operations, and a core looks too few instructions ahead to overlap
//! one vector's chain with the next. Spelled out side by side, they keep its units busy.

use std::ops::{Add, Div, Mul, Sub};

use super::{Arithmetic, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Group<V, const N: usize>(pub [V; N]);

impl<V: Vector, const N: usize> Group<V, N> {
    /// Reads `lanes` floats from each of these offsets.
    ///
    /// # Safety
    /// As for [`Vector::load`].
    #[inline(always)]
    pub unsafe fn load(from: *const f32, offsets: [usize; N], lanes: usize) -> Self {
        // SAFETY: the caller vouches for the floats and for the CPU.
        unsafe {
            let mut vectors = [V::splat(0.0); N];
            for at in 0..N {
                vectors[at] = V::load(from.add(offsets[at]), lanes);
            }
            Self(vectors)
        }
    }

    /// The same `lanes` floats in each vector.
    ///
    /// # Safety
    /// As for [`Vector::load`].
    #[inline(always)]
    pub unsafe fn repeat(from: *const f32, lanes: usize) -> Self {
        // SAFETY: the caller vouches for the floats and for the CPU.
        Self([unsafe { V::load(from, lanes) }; N])
    }

    /// # Safety
    /// As for [`Vector::store`].
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32, offsets: [usize; N], lanes: usize) {
        for (vector, offset) in self.0.into_iter().zip(offsets) {
            // SAFETY: the caller vouches for the floats.
            unsafe { vector.store(to.add(offset), lanes) }
        }
    }

    /// The sum of the vectors, in order.
    #[inline(always)]
    pub fn total(self) -> V {
        let mut total = self.0[0];
        for at in 1..N {
            total = total + self.0[at];
        }
        total
    }
}

macro_rules! each {
    ($($method:ident($($operand:ident),*))*) => {$(
        #[inline(always)]
        fn $method(mut self, $($operand: Self),*) -> Self {
            for at in 0..N {
                self.0[at] = self.0[at].$method($($operand.0[at]),*);
            }
            self
        }
    )*};
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<V: Vector, const N: usize> $trait for Group<V, N> {
            type Output = Self;
            each!($method(other));
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Vector, const N: usize> Arithmetic for Group<V, N> {
    #[inline(always)]
    fn like(self, value: f32) -> Self {
        Self([self.0[0].like(value); N])
    }

    each! {
        mul_add(factor, addend) at_least(low) at_most(high) times_power_of_two(exponent) exponent()
        select_not_at_most(other, then, otherwise) select_greater(other, then, otherwise)
    }
}

/// Runs the body on `$range` four at a time, and then on the rest one by one. `$items` is an array of them.
macro_rules! each_group {
    ($range:expr, |$items:ident| $body:block) => {{
        let std::ops::Range { start: mut next, end } = $range;
        while next + 4 <= end {
            let $items = [next, next + 1, next + 2, next + 3];
            $body
            next += 4;
        }
        while next < end {
            let $items = [next];
            $body
            next += 1;
        }
    }};
}
pub(crate) use each_group;
