//! NEON vectors, which every 64-bit Arm CPU has.

// Most of the intrinsics are unsafe only in older versions of Rust.
#![allow(unused_unsafe)]

use std::arch::aarch64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::intrinsics::{methods, operators};
use super::{Arithmetic, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

operators!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Arithmetic for Neon {
    methods! {
        fn like(self, value: f32) -> Self { Self::splat(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn select_not_at_most(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcleq_f32(self.0, other.0), otherwise.0, then.0))
        }
        fn select_greater(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcgtq_f32(self.0, other.0), then.0, otherwise.0))
        }
        fn at_least(self, low: Self) -> Self { Self(vmaxq_f32(self.0, low.0)) }
        fn at_most(self, high: Self) -> Self { Self(vminq_f32(self.0, high.0)) }
        fn times_power_of_two(self, exponent: Self) -> Self {
            // In two halves, since the whole power may not be a float.
            let biased = vaddq_s32(vcvtnq_s32_f32(exponent.0), vdupq_n_s32(2 * 127));
            let half = vshrq_n_s32::<1>(biased);
            let first = vreinterpretq_f32_s32(vshlq_n_s32::<23>(half));
            self * Self(first) * Self(vreinterpretq_f32_s32(vshlq_n_s32::<23>(vsubq_s32(biased, half))))
        }
        fn exponent(self) -> Self {
            Self(vcvtq_f32_u32(vshrq_n_u32::<23>(vreinterpretq_u32_f32(self.0)))) - Self::splat(127.0)
        }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;
    const MULTIPLIES_BY_LANE: bool = true;

    methods! {
        @unsafe fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        @unsafe fn load(from: *const f32, count: usize) -> Self {
            let (zeros, half) = (vdupq_n_f32(0.0), vdup_n_f32(0.0));
            Self(match count {
                0 => zeros,
                1 => vld1q_lane_f32::<0>(from, zeros),
                2 => vcombine_f32(vld1_f32(from), half),
                3 => vld1q_lane_f32::<2>(from.add(2), vcombine_f32(vld1_f32(from), half)),
                _ => vld1q_f32(from),
            })
        }
        @unsafe fn store(self, to: *mut f32, count: usize) -> () {
            match count {
                0 => {}
                1 => vst1q_lane_f32::<0>(to, self.0),
                2 => vst1_f32(to, vget_low_f32(self.0)),
                3 => {
                    vst1_f32(to, vget_low_f32(self.0));
                    vst1q_lane_f32::<2>(to.add(2), self.0);
                }
                _ => vst1q_f32(to, self.0),
            }
        }
        fn lane(self, index: usize) -> Self {
            Self(match index {
                0 => vdupq_laneq_f32::<0>(self.0),
                1 => vdupq_laneq_f32::<1>(self.0),
                2 => vdupq_laneq_f32::<2>(self.0),
                _ => vdupq_laneq_f32::<3>(self.0),
            })
        }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn select_nan(self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vceqq_f32(self.0, self.0), otherwise.0, then.0))
        }
        fn select_same_bits(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vceqq_u32(vreinterpretq_u32_f32(self.0), vreinterpretq_u32_f32(other.0)), then.0, otherwise.0))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn largest(self) -> f32 { vmaxvq_f32(self.0) }
        fn zip(self, other: Self) -> (Self, Self) { (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))) }
    }
}
