//! Transcendental functions of whole vectors.

use std::f32::consts::{LN_2, LOG2_E};

use crate::simd::{Arithmetic, ROUNDER};

#[inline(always)]
fn polynomial<V: Arithmetic, const N: usize>(x: V, rising: [f32; N]) -> V {
    let mut sum = x.like(rising[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.like(rising[power]));
    }
    sum
}

/// Within 2 units in the last place. Results below the normal range may be zero.
#[inline(always)]
pub(crate) fn exp<V: Arithmetic>(x: V) -> V {
    // ln 2 in two parts. The first has few enough bits that its multiples are exact.
    const PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    // Fitted for the least relative error within half of ln 2.
    const SERIES: [f32; 7] = [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_71, 0.001_381_461];
    let x = x.clamp(-104.0, 89.0);
    let turns = x.mul_add(x.like(LOG2_E), x.like(ROUNDER)) - x.like(ROUNDER);
    let rest = turns.mul_add(x.like(-PARTS[1]), turns.mul_add(x.like(-PARTS[0]), x));
    polynomial(rest, SERIES).times_power_of_two(turns)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Arithmetic>(x: V) -> V {
    x.like(1.0) / (x.like(1.0) + exp(x.like(0.0) - x))
}

#[inline(always)]
fn abs<V: Arithmetic>(x: V) -> V {
    x.at_least(x.like(0.0) - x)
}

#[inline(always)]
pub(crate) fn tanh<V: Arithmetic>(x: V) -> V {
    const TAYLOR: [f32; 6] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let (size, zero, one) = (abs(x), x.like(0.0), x.like(1.0));
    let far = one - x.like(2.0) / (exp(size + size) + one);
    x.like(0.4).select_greater(size, x * polynomial(x * x, TAYLOR), x.select_greater(zero, far, zero - far))
}

/// `ln(1 + x)` for `x` from -0.5 to 1, by the series of `2 atanh(x / (2 + x))`.
#[inline(always)]
fn log_near_one<V: Arithmetic>(x: V) -> V {
    const SERIES: [f32; 7] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0];
    let ratio = x / (x.like(2.0) + x);
    ratio * polynomial(ratio * ratio, SERIES)
}

/// A subnormal number counts as the least normal one, or as zero where those are flushed.
#[inline(always)]
pub(crate) fn log<V: Arithmetic>(x: V) -> V {
    let (zero, normal) = (x.like(0.0), x.clamp(f32::MIN_POSITIVE, f32::MAX));
    // The rest lies from 0.75 to 1.5, so that no digits cancel just below 1.
    let turns = (normal * x.like(4.0 / 3.0)).at_most(x.like(f32::MAX)).exponent();
    let rest = normal.times_power_of_two(zero - turns) - x.like(1.0);
    let finite = x.select_greater(x.like(f32::MAX), x, turns.mul_add(x.like(LN_2), log_near_one(rest)));
    x.select_not_at_most(zero, finite, zero.select_greater(x, x.like(f32::NAN), x.like(f32::NEG_INFINITY)))
}

/// `ln(1 + exp(x))`.
#[inline(always)]
pub(crate) fn softplus<V: Arithmetic>(x: V) -> V {
    x.at_least(x.like(0.0)) + log_near_one(exp(x.like(0.0) - abs(x)))
}

/// A ratio of polynomials, fitted for the least relative error up to where the function rounds to 1. It passes 1 there.
#[inline(always)]
#[allow(clippy::approx_constant)]
pub(crate) fn erf<V: Arithmetic>(x: V) -> V {
    const ABOVE: [f32; 6] = [1.128_379_1, 0.190_400_73, 0.052_747_97, 0.003_765_37, 0.000_284_877_02, 2.050_130_4e-6];
    const BELOW: [f32; 6] = [1.0, 0.502_071, 0.114_106_745, 0.014_968_725, 0.001_162_475_2, 3.809_186e-5];
    let x = x.clamp(-4.1, 4.1);
    (x * polynomial(x * x, ABOVE) / polynomial(x * x, BELOW)).clamp(-1.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::multiversion;

    multiversion! {
        unsafe fn each_function<V>(x: f32, results: &mut [f32; 6]) {
            let x = V::splat(x);
            for (result, y) in results.iter_mut().zip([exp(x), sigmoid(x), tanh(x), erf(x), softplus(x), log(x)]) {
                y.store(result, 1);
            }
        }
    }

    fn results(isa: Isa, x: f32) -> [f32; 6] {
        let mut results = [0.0; 6];
        // SAFETY: it writes only to the array.
        unsafe { each_function(isa, x, &mut results) };
        results
    }

    #[test]
    fn functions_are_accurate() {
        let exact: [fn(f64) -> f64; 5] =
            [f64::exp, |x| 1.0 / (1.0 + (-x).exp()), f64::tanh, libm::erf, |x| x.exp().ln_1p()];
        let ranges_and_errors = [(87.0, 2.5e-7), (80.0, 4e-7), (12.0, 6e-7), (6.0, 6e-7), (80.0, 5e-7)];
        for isa in Isa::available() {
            for (index, (limit, most)) in ranges_and_errors.into_iter().enumerate() {
                let points = (-20_000..20_000).map(|step| (step as f32 + 0.5) / 20_000.0).map(|x| x * x.abs() * limit);
                let errors = points.map(|x| (f64::from(results(isa, x)[index]) / exact[index](x.into()) - 1.0).abs());
                let worst = errors.fold(0.0, f64::max);
                assert!(worst < most, "function {index} on {isa}: {worst}");
            }
        }
    }

    #[test]
    fn logarithms_are_accurate() {
        for isa in Isa::available() {
            let near_one = (1..4000).map(|step| step as f32 / 1999.0);
            for x in near_one.chain((-8700..8870).map(|step| (step as f32 / 100.0).exp())).filter(|&x| x != 1.0) {
                assert!((f64::from(results(isa, x)[5]) / f64::from(x).ln() - 1.0).abs() < 4e-7, "{x} on {isa}");
            }
            assert!(results(isa, 0.0)[5] == f32::NEG_INFINITY && results(isa, -1.0)[5].is_nan());
        }
    }

    #[test]
    fn extremes_and_nan_pass_through() {
        const INFINITY: f32 = f32::INFINITY;
        for isa in Isa::available() {
            assert_eq!([-200.0, 0.0, 88.8].map(|x| results(isa, x)[0]), [0.0, 1.0, INFINITY]);
            assert_eq!(results(isa, -INFINITY)[..5], [0.0, 0.0, -1.0, -1.0, 0.0]);
            assert_eq!(results(isa, INFINITY), [INFINITY, 1.0, 1.0, 1.0, INFINITY, INFINITY]);
            assert!(results(isa, f32::NAN).iter().all(|y| y.is_nan()));
        }
    }
}
