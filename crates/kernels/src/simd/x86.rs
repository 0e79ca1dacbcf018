//! AVX-512 and AVX2 vectors.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::intrinsics::{methods, operators};
use super::{Arithmetic, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

#[inline(always)]
fn first_bits(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as u16
}

impl Arithmetic for Avx512 {
    methods! {
        fn like(self, value: f32) -> Self { Self::splat(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn select_not_at_most(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_NLE_UQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn select_greater(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn at_least(self, low: Self) -> Self { Self(_mm512_max_ps(low.0, self.0)) }
        fn at_most(self, high: Self) -> Self { Self(_mm512_min_ps(high.0, self.0)) }
        fn times_power_of_two(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn exponent(self) -> Self { Self(_mm512_getexp_ps(self.0)) }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    methods! {
        @unsafe fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        @unsafe fn load(from: *const f32, count: usize) -> Self { Self(_mm512_maskz_loadu_ps(first_bits(count), from)) }
        @unsafe fn store(self, to: *mut f32, count: usize) -> () { _mm512_mask_storeu_ps(to, first_bits(count), self.0) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn select_nan(self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0), otherwise.0, then.0))
        }
        fn select_same_bits(self, other: Self, then: Self, otherwise: Self) -> Self {
            let same = _mm512_cmpeq_epi32_mask(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
            Self(_mm512_mask_blend_ps(same, otherwise.0, then.0))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn largest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn zip(self, other: Self) -> (Self, Self) {
            let first = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
            let second = _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8);
            (Self(_mm512_permutex2var_ps(self.0, first, other.0)), Self(_mm512_permutex2var_ps(self.0, second, other.0)))
        }
    }
}

/// Pairs of bf16 numbers, each in the place of one float. These need AVX-512 BF16 and BW.
impl Avx512 {
    /// Rounds the lanes of `self` and then those of `next`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(crate) fn round_before(self, next: Self) -> Self {
        // SAFETY: both types are 512 plain bits.
        Self(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(next.0, self.0)) })
    }

    /// Rounds the lanes of `self` and of `other`, and pairs those of the same place.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub(crate) fn round_between(self, other: Self) -> Self {
        let lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
        let partners = _mm512_slli_epi32::<16>(_mm512_add_epi32(lanes, _mm512_set1_epi32(16)));
        let rounded = _mm512_castps_si512(self.round_before(other).0);
        Self(_mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_or_si512(lanes, partners), rounded)))
    }

    /// `addend`, plus the two products of each pair of `self` with that of `factor`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(crate) fn mul_add_pairs(self, factor: Self, addend: Self) -> Self {
        // SAFETY: both types are 512 plain bits.
        let [left, right] = unsafe { transmute::<[__m512; 2], [__m512bh; 2]>([self.0, factor.0]) };
        Self(_mm512_dpbf16_ps(addend.0, left, right))
    }
}

impl Avx2 {
    methods! {
        @unsafe fn first_lanes(count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_set_epi32(7, 6, 5, 4, 3, 2, 1, 0))
        }
    }
}

impl Arithmetic for Avx2 {
    methods! {
        fn like(self, value: f32) -> Self { Self::splat(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn select_not_at_most(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_NLE_UQ>(self.0, other.0)))
        }
        fn select_greater(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0)))
        }
        fn at_least(self, low: Self) -> Self { Self(_mm256_max_ps(low.0, self.0)) }
        fn at_most(self, high: Self) -> Self { Self(_mm256_min_ps(high.0, self.0)) }
        fn times_power_of_two(self, exponent: Self) -> Self {
            // In two halves, since the whole power may not be a float.
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent.0), _mm256_set1_epi32(2 * 127));
            let half = _mm256_srai_epi32::<1>(biased);
            let first = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(half));
            self * Self(first) * Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_sub_epi32(biased, half))))
        }
        fn exponent(self) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)))) - Self::splat(127.0)
        }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    methods! {
        @unsafe fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        @unsafe fn load(from: *const f32, count: usize) -> Self {
            Self(if count == 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, Self::first_lanes(count)) })
        }
        @unsafe fn store(self, to: *mut f32, count: usize) -> () {
            if count == 8 { _mm256_storeu_ps(to, self.0) } else { _mm256_maskstore_ps(to, Self::first_lanes(count), self.0) }
        }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn select_nan(self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)))
        }
        fn select_same_bits(self, other: Self, then: Self, otherwise: Self) -> Self {
            let same = _mm256_cmpeq_epi32(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0));
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_castsi256_ps(same)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        }
    }
}
