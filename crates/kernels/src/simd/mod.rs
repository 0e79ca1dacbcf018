//! One vector interface over AVX-512, AVX2, NEON and plain arrays, and the macros that compile a kernel for each.

mod group;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intrinsics;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

pub(crate) use group::{Group, each_group};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// The widest vector's lane count.
pub(crate) const MAX_LANES: usize = 16;

/// Adding this rounds a float to an integer, which is left in the low bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

/// What is done lane by lane, to a vector or to a [`Group`] of them.
pub(crate) trait Arithmetic:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `value` in every lane.
    fn like(self, value: f32) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `then` where `self > other` or either is NaN; elsewhere `otherwise`.
    fn select_not_at_most(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// `then` where `self > other`; elsewhere `otherwise`.
    fn select_greater(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// `self` where that is larger or NaN; elsewhere `low`.
    fn at_least(self, low: Self) -> Self;
    /// `self` where that is smaller or NaN; elsewhere `high`.
    fn at_most(self, high: Self) -> Self;
    /// `self * 2^exponent`, for whole exponents from -250 to 250.
    fn times_power_of_two(self, exponent: Self) -> Self;
    /// The base-2 logarithm of a positive, normal number, rounded down.
    fn exponent(self) -> Self;

    /// NaN stays NaN.
    #[inline(always)]
    fn clamp(self, low: f32, high: f32) -> Self {
        self.at_least(self.like(low)).at_most(self.like(high))
    }
}

/// A vector of floats. Its constructors are unsafe and require a CPU that has the instructions, so holding a value
/// proves that the other methods can run.
pub(crate) trait Vector: Arithmetic {
    const LANES: usize;
    /// Whether a multiply-add can take one lane of a register for a factor, as cheaply as a whole register.
    const MULTIPLIES_BY_LANE: bool = false;

    unsafe fn splat(value: f32) -> Self;
    /// Reads the first `count` lanes and zeroes the rest.
    unsafe fn load(from: *const f32, count: usize) -> Self;
    /// Writes the first `count` lanes.
    unsafe fn store(self, to: *mut f32, count: usize);

    fn sqrt(self) -> Self;
    /// `then` where `self` is NaN; elsewhere `otherwise`.
    fn select_nan(self, then: Self, otherwise: Self) -> Self;
    /// `then` where the bits of `self` and `other` are equal; elsewhere `otherwise`.
    fn select_same_bits(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// Interleaves the lanes of two vectors.
    fn zip(self, other: Self) -> (Self, Self);
    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// The largest lane. It may overlook a NaN.
    fn largest(self) -> f32;

    /// One of the first four lanes, in every lane.
    #[inline(always)]
    fn lane(self, index: usize) -> Self {
        let mut floats = [0.0; MAX_LANES];
        // SAFETY: the array holds any vector.
        unsafe { self.store(floats.as_mut_ptr(), Self::LANES) };
        self.like(floats[index])
    }

    /// Reads `count` bools as ones and zeros, and zeroes the rest.
    #[inline(always)]
    unsafe fn load_bools(from: *const u8, count: usize) -> Self {
        let mut floats = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count` bytes and for the CPU, and the array holds any vector.
        unsafe {
            for (lane, float) in floats[..count].iter_mut().enumerate() {
                *float = f32::from(*from.add(lane));
            }
            Self::load(floats.as_ptr(), Self::LANES)
        }
    }

    /// `self` in the first `count` lanes, and minus infinity in the rest.
    #[inline(always)]
    fn lowest_from(self, count: usize) -> Self {
        const ONES: [f32; MAX_LANES] = [1.0; MAX_LANES];
        if count >= Self::LANES {
            return self;
        }
        // SAFETY: the array holds any vector, and `self` shows that the CPU has the instructions.
        unsafe { Self::load(ONES.as_ptr(), count) }.select_greater(self.like(0.0), self, self.like(f32::NEG_INFINITY))
    }
}

/// Defines a function that takes an [`Isa`](crate::Isa) first, and runs the body compiled for it. The body sees the
/// vector type as `V`; plain loops in it are vectorised by the compiler. It is one unsafe block, justified by the
/// function's safety comment.
macro_rules! multiversion {
    ($(#[$meta:meta])* $vis:vis unsafe fn $name:ident<$V:ident>($($arg:ident: $ty:ty),* $(,)?) $body:block) => {
        $(#[$meta])*
        #[allow(clippy::too_many_arguments)]
        $vis unsafe fn $name(isa: $crate::Isa, $($arg: $ty),*) {
            #[inline(always)]
            #[allow(unused_unsafe, clippy::extra_unused_type_parameters)]
            unsafe fn generic<$V: $crate::simd::Vector>($($arg: $ty),*) {
                // SAFETY: the caller keeps the contract of the enclosing function.
                unsafe { $body }
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx2,fma")]
            unsafe fn avx512($($arg: $ty),*) {
                // SAFETY: as for `generic`.
                unsafe { generic::<$crate::simd::Avx512>($($arg),*) }
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            unsafe fn avx2($($arg: $ty),*) {
                // SAFETY: as for `generic`.
                unsafe { generic::<$crate::simd::Avx2>($($arg),*) }
            }
            // SAFETY: an `Isa` exists only for instructions that this CPU has.
            unsafe {
                match isa.level() {
                    #[cfg(target_arch = "x86_64")]
                    $crate::isa::Level::Avx512 => avx512($($arg),*),
                    #[cfg(target_arch = "x86_64")]
                    $crate::isa::Level::Avx2 => avx2($($arg),*),
                    #[cfg(target_arch = "aarch64")]
                    $crate::isa::Level::Neon => generic::<$crate::simd::Neon>($($arg),*),
                    $crate::isa::Level::Portable => generic::<$crate::simd::Portable>($($arg),*),
                }
            }
        }
    };
    ($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $body:block) => {
        $(#[$meta])*
        #[allow(clippy::too_many_arguments)]
        $vis fn $name(isa: $crate::Isa, $($arg: $ty),*) {
            #[inline(always)]
            fn plain($($arg: $ty),*) $body
            $crate::simd::multiversion! { unsafe fn dispatch<V>($($arg: $ty),*) { plain($($arg),*) } }
            // SAFETY: the body is safe code.
            unsafe { dispatch(isa, $($arg),*) }
        }
    };
}
pub(crate) use multiversion;

/// Runs the body over `0..len` a vector at a time, with the offset and the number of lanes in use. The body is
/// expanded twice, so that whole vectors pay for no mask.
macro_rules! each_vector {
    ($V:ident, $len:expr, |$at:ident, $lanes:ident| $body:block) => {{
        let (len, mut $at) = ($len, 0);
        while $at + $V::LANES <= len {
            let $lanes = $V::LANES;
            $body
            $at += $V::LANES;
        }
        if $at < len {
            let $lanes = len - $at;
            $body
        }
    }};
}
pub(crate) use each_vector;

/// Floats in a cache line.
pub(crate) const LINE: usize = 16;
/// How many floats ahead a kernel prefetches in a large array. The hardware stops at each page's end.
pub(crate) const STREAM_AHEAD: usize = 2048;

/// Asks for the cache line at `address`, which need not be valid, to be brought to the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

multiversion! {
    /// Sets `to[column * to_stride + row]` to `from[row * from_stride + column]`.
    ///
    /// # Safety
    /// All those places must be valid.
    pub(crate) unsafe fn transpose<V>(
        from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize, rows: usize, columns: usize,
    ) {
        for row in (0..rows).step_by(V::LANES) {
            for column in (0..columns).step_by(V::LANES) {
                let (from, to) = (from.add(row * from_stride + column), to.add(column * to_stride + row));
                let (height, width) = (V::LANES.min(rows - row), V::LANES.min(columns - column));
                if height == V::LANES && width == V::LANES {
                    transpose_block::<V>(from, from_stride, to, to_stride, V::LANES, V::LANES);
                } else {
                    transpose_block::<V>(from, from_stride, to, to_stride, height, width);
                }
            }
        }
    }
}

multiversion! {
    /// [`transpose`] of two to four rows into a dense result, as when an image's planes become pixels.
    ///
    /// # Safety
    /// All the places must be valid.
    pub(crate) unsafe fn interleave_rows<V>(from: *const f32, from_stride: usize, to: *mut f32, rows: usize, columns: usize) {
        #[inline(always)]
        fn interleave<const N: usize>(rows: [&[f32]; N], to: &mut [f32]) {
            for (column, to) in to.as_chunks_mut::<N>().0[..rows[0].len()].iter_mut().enumerate() {
                for row in 0..N {
                    to[row] = rows[row][column];
                }
            }
        }
        let row = |row: usize| std::slice::from_raw_parts(from.add(row * from_stride), columns);
        let to = std::slice::from_raw_parts_mut(to, rows * columns);
        match rows {
            2 => interleave([row(0), row(1)], to),
            3 => interleave([row(0), row(1), row(2)], to),
            _ => interleave([row(0), row(1), row(2), row(3)], to),
        }
    }
}

multiversion! {
    /// Copies `rows` runs of `columns` floats.
    ///
    /// # Safety
    /// They must be valid on both sides.
    pub(crate) unsafe fn copy_rows<V>(
        from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize, rows: usize, columns: usize,
    ) {
        let ahead = (STREAM_AHEAD / 2).div_ceil(columns.max(LINE));
        for row in 0..rows {
            each_vector!(V, columns, |column, lanes| {
                prefetch(from.wrapping_add((row + ahead) * from_stride + column));
                prefetch(to.wrapping_add((row + ahead) * to_stride + column));
                V::load(from.add(row * from_stride + column), lanes).store(to.add(row * to_stride + column), lanes);
            });
        }
    }
}

/// [`transpose`] for at most one vector's worth of rows and columns.
#[inline(always)]
unsafe fn transpose_block<V: Vector>(
    from: *const f32,
    from_stride: usize,
    to: *mut f32,
    to_stride: usize,
    height: usize,
    width: usize,
) {
    // SAFETY: only the `height` by `width` block is touched, which the caller vouches for.
    unsafe {
        let mut block = [V::splat(0.0); MAX_LANES];
        for (row, vector) in block[..V::LANES].iter_mut().enumerate() {
            if row < height {
                *vector = V::load(from.add(row * from_stride), width);
            }
        }
        // Each perfect shuffle rotates the bits of an element's index by one, so log2(lanes) swap row and column.
        block = perfect_shuffle(perfect_shuffle(block));
        if V::LANES >= 8 {
            block = perfect_shuffle(block);
        }
        if V::LANES >= 16 {
            block = perfect_shuffle(block);
        }
        for (column, vector) in block[..V::LANES].iter().enumerate() {
            if column < width {
                vector.store(to.add(column * to_stride), height);
            }
        }
    }
}

#[inline(always)]
fn perfect_shuffle<V: Vector>(block: [V; MAX_LANES]) -> [V; MAX_LANES] {
    let mut shuffled = block;
    for pair in 0..V::LANES / 2 {
        (shuffled[2 * pair], shuffled[2 * pair + 1]) = block[pair].zip(block[pair + V::LANES / 2]);
    }
    shuffled
}
