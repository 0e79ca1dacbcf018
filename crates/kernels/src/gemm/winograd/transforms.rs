//! The transforms into planes and back, a vector of channels at a time.
//!
//! Patches of side 2 interpolate at 0, 1, -1 and infinity. Those of side 4 use 0, infinity, and plus and minus `A` and
//! `B`, whose product is 1: that rounds several times less than the customary 1 and 2.

use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};
use std::ops::Range;

use super::{Patches, Square};
use crate::Epilogue;
use crate::simd::{Vector, multiversion, prefetch};

/// One row or column. Only as many places as a transform has are used.
type Line<V> = [V; 6];

/// What the weights' polynomial is divided by at `A` and at `B`.
const SCALES: [f32; 2] = [-2.0 / 3.0, 1.0 / 6.0];

/// Defines a transform of a line, for each side of a patch. In its bodies, `k!(x)` is the constant `x`.
macro_rules! transform {
    ($(#[$doc:meta])* fn $name:ident($line:ident, $k:ident) $small:block $large:block) => {
        $(#[$doc])*
        #[inline(always)]
        unsafe fn $name<V: Vector, const SIDE: usize>($line: Line<V>) -> Line<V> {
            macro_rules! $k {
                // SAFETY: the caller holds vectors, so the CPU has their instructions.
                ($value:expr) => { unsafe { V::splat($value) } };
            }
            if SIDE == 2 $small else $large
        }
    };
}

transform! {
    fn from_source(d, k) {
        [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1], d[0], d[0]]
    } {
        let (even_a, odd_a) = (k!(-2.0).mul_add(d[2], d[4]), k!(-2.0).mul_add(d[1], d[3]));
        let (even_b, odd_b) = (k!(-0.5).mul_add(d[2], d[4]), k!(-0.5).mul_add(d[1], d[3]));
        [
            k!(-2.5).mul_add(d[2], d[0] + d[4]),
            k!(A).mul_add(odd_a, even_a),
            k!(-A).mul_add(odd_a, even_a),
            k!(B).mul_add(odd_b, even_b),
            k!(-B).mul_add(odd_b, even_b),
            k!(-2.5).mul_add(d[3], d[1] + d[5]),
        ]
    }
}

transform! {
    fn from_taps(g, k) {
        let (even, odd) = (k!(0.5) * (g[0] + g[2]), k!(0.5) * g[1]);
        [g[0], even + odd, even - odd, g[2], g[0], g[0]]
    } {
        let (even_a, odd_a) = (k!(SCALES[0]) * k!(0.5).mul_add(g[2], g[0]), k!(SCALES[0] * A) * g[1]);
        let (even_b, odd_b) = (k!(SCALES[1]) * k!(2.0).mul_add(g[2], g[0]), k!(SCALES[1] * B) * g[1]);
        [g[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]]
    }
}

transform! {
    fn to_target(m, k) {
        [m[0] + m[1] + m[2], m[1] - m[2] + m[3], m[0], m[0], m[0], m[0]]
    } {
        let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        [
            m[0] + even_a + even_b,
            k!(A).mul_add(odd_a, k!(B) * odd_b),
            k!(0.5).mul_add(even_a, even_b + even_b),
            k!(0.5 * A).mul_add(odd_a, k!(2.0 * B).mul_add(odd_b, m[5])),
            m[0],
            m[0],
        ]
    }
}

transform! {
    /// The transpose of [`to_target`].
    fn from_target(y, k) {
        [y[0], y[0] + y[1], y[0] - y[1], y[1], y[0], y[0]]
    } {
        let (even_a, odd_a) = (k!(0.5).mul_add(y[2], y[0]), k!(A) * k!(0.5).mul_add(y[3], y[1]));
        let (even_b, odd_b) = (k!(2.0).mul_add(y[2], y[0]), k!(B) * k!(2.0).mul_add(y[3], y[1]));
        [y[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, y[3]]
    }
}

transform! {
    /// The transpose of [`from_taps`].
    fn to_taps(u, k) {
        let even = k!(0.5) * (u[1] + u[2]);
        [u[0] + even, k!(0.5) * (u[1] - u[2]), even + u[3], u[0], u[0], u[0]]
    } {
        let (even_a, even_b) = (k!(SCALES[0]) * (u[1] + u[2]), k!(SCALES[1]) * (u[3] + u[4]));
        let odd = k!(SCALES[0] * A).mul_add(u[1] - u[2], k!(SCALES[1] * B) * (u[3] - u[4]));
        [u[0] + even_a + even_b, odd, k!(0.5).mul_add(even_a, k!(2.0).mul_add(even_b, u[5])), u[0], u[0], u[0]]
    }
}

/// Applies a transform down the columns and then along the rows of a square, for patches of side `$side`. The sizes
/// and the two bodies see that as the constant `SIDE`.
macro_rules! both_ways {
    ($V:ident, $side:expr, $($rest:tt)*) => {
        if $side == 2 { both_ways!(@for $V, 2, $($rest)*) } else { both_ways!(@for $V, 4, $($rest)*) }
    };
    (@for $V:ident, $side:literal, $SIDE:ident, $transform:ident: $from:expr => $to:expr,
     |$row:ident, $column:ident| $load:expr, |$value:ident| $store:expr) => {{
        const $SIDE: usize = $side;
        let mut half = [[$V::splat(0.0); 6]; 6];
        for $column in 0..$from {
            let mut line = [$V::splat(0.0); 6];
            for $row in 0..$from {
                line[$row] = $load;
            }
            let line = $transform::<$V, $side>(line);
            for row in 0..$to {
                half[row][$column] = line[row];
            }
        }
        for $row in 0..$to {
            let line = $transform::<$V, $side>(half[$row]);
            for $column in 0..$to {
                let $value = line[$column];
                $store;
            }
        }
    }};
}

/// Some channels of some patches, as planes that have a row for each patch.
#[derive(Clone)]
pub(super) struct Planes {
    pub(super) start: *mut f32,
    pub(super) stride: usize,
    pub(super) patches: Range<usize>,
    pub(super) channels: Range<usize>,
}

impl Planes {
    #[inline(always)]
    fn at(&self, patch: usize, channel: usize) -> *mut f32 {
        self.start.wrapping_add((patch - self.patches.start) * self.channels.len() + channel - self.channels.start)
    }
}

/// A pixel's channels from `image`, or zeros outside. It also asks for that pixel of the patch after the next.
#[inline(always)]
unsafe fn pixel<V: Vector>(image: *const f32, square: &Square, side: usize, row: usize, column: usize) -> V {
    // SAFETY: the caller vouches for the pixels inside the image.
    unsafe {
        let Some(offset) = square.offset(row, column) else { return V::splat(0.0) };
        if column < side {
            prefetch(image.wrapping_add(offset + 2 * side * square.strides[1]));
        }
        V::load(image.add(offset), V::LANES)
    }
}

// The kernels below are safe to call with images of the patches' lengths and planes that nothing else touches.

multiversion! {
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn read_sources<V>(patches: &Patches, images: *const f32, planes: &Planes) {
        for patch in planes.patches.clone() {
            let square = patches.source_square(patch);
            for channel in planes.channels.clone().step_by(V::LANES) {
                let (to, stride) = (planes.at(patch, channel), planes.stride);
                both_ways!(V, patches.side, SIDE, from_source: SIDE + 2 => SIDE + 2,
                    |row, column| pixel::<V>(images.add(channel), &square, SIDE, row, column),
                    |value| value.store(to.add((row * (SIDE + 2) + column) * stride), V::LANES));
            }
        }
    }
}

multiversion! {
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn read_targets<V>(patches: &Patches, images: *const f32, planes: &Planes) {
        for patch in planes.patches.clone() {
            let square = patches.target_square(patch);
            for channel in planes.channels.clone().step_by(V::LANES) {
                let (to, stride) = (planes.at(patch, channel), planes.stride);
                both_ways!(V, patches.side, SIDE, from_target: SIDE => SIDE + 2,
                    |row, column| pixel::<V>(images.add(channel), &square, SIDE, row, column),
                    |value| value.store(to.add((row * (SIDE + 2) + column) * stride), V::LANES));
            }
        }
    }
}

multiversion! {
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn write_targets<V>(patches: &Patches, planes: &Planes, epilogue: &Epilogue, images: *mut f32) {
        let epilogue = *epilogue;
        let streams = [None, epilogue.addend, epilogue.gate].map(|operand| operand.map_or(images.cast_const(), <[f32]>::as_ptr));
        for patch in planes.patches.clone() {
            let square = patches.target_square(patch);
            for channel in planes.channels.clone().step_by(V::LANES) {
                let (from, stride) = (planes.at(patch, channel), planes.stride);
                both_ways!(V, patches.side, SIDE, to_target: SIDE + 2 => SIDE,
                    |row, column| V::load(from.add((row * (SIDE + 2) + column) * stride), V::LANES),
                    |value| if let Some(offset) = square.offset(row, column) {
                        let at = offset + channel;
                        let ahead = at + 2 * SIDE * square.strides[1];
                        streams.iter().for_each(|stream| prefetch(stream.wrapping_add(ahead)));
                        epilogue.apply(value, at, channel, V::LANES).store(images.add(at), V::LANES);
                    });
            }
        }
    }
}

multiversion! {
    /// Turns nine taps of `len` floats, `tap_stride` apart, into planes.
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn read_taps<V>(
        side: usize, taps: *const f32, tap_stride: isize, len: usize, planes: *mut f32, stride: usize,
    ) {
        for at in (0..len).step_by(V::LANES) {
            both_ways!(V, side, SIDE, from_taps: 3 => SIDE + 2,
                |row, column| V::load(taps.offset((3 * row + column) as isize * tap_stride).add(at), V::LANES),
                |value| value.store(planes.add((row * (SIDE + 2) + column) * stride + at), V::LANES));
        }
    }
}

multiversion! {
    /// Turns planes of `len` floats into the gradients of nine taps, which take the places of the first nine.
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn write_taps<V>(side: usize, planes: *mut f32, stride: usize, len: usize) {
        for at in (0..len).step_by(V::LANES) {
            both_ways!(V, side, SIDE, to_taps: SIDE + 2 => 3,
                |row, column| V::load(planes.add((row * (SIDE + 2) + column) * stride + at), V::LANES),
                |value| value.store(planes.add((3 * row + column) * stride + at), V::LANES));
        }
    }
}
