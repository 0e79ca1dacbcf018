//! Transcendental functions of whole vectors.

use std::f32::consts::LOG2_E;

use crate::simd::{ROUNDER, Vector};

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, rising: [f32; N]) -> V {
    let mut sum = x.like(rising[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.like(rising[power]));
    }
    sum
}

/// Within 2 units in the last place. Results below the normal range may be zero.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // ln 2 in two parts. The first has few enough bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    // Fitted for the least relative error within half of ln 2.
    const SERIES: [f32; 7] = [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_71, 0.001_381_461];
    let x = x.clamp(-104.0, 89.0);
    let turns = x.mul_add(x.like(LOG2_E), x.like(ROUNDER)) - x.like(ROUNDER);
    let rest = turns.mul_add(x.like(-LN_2[1]), turns.mul_add(x.like(-LN_2[0]), x));
    polynomial(rest, SERIES).times_power_of_two(turns)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    x.like(1.0) / (x.like(1.0) + exp(x.like(0.0) - x))
}

#[inline(always)]
fn abs<V: Vector>(x: V) -> V {
    x.at_least(x.like(0.0) - x)
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    const TAYLOR: [f32; 6] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let (size, zero, one) = (abs(x), x.like(0.0), x.like(1.0));
    let far = one - x.like(2.0) / (exp(size + size) + one);
    x.like(0.4).select_greater(size, x * polynomial(x * x, TAYLOR), x.select_greater(zero, far, zero - far))
}

/// `ln(1 + exp(x))`, by the series of `ln(1 + y) = 2 atanh(y / (2 + y))`.
#[inline(always)]
pub(crate) fn softplus<V: Vector>(x: V) -> V {
    const SERIES: [f32; 7] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0];
    let small = exp(x.like(0.0) - abs(x));
    let ratio = small / (x.like(2.0) + small);
    ratio.mul_add(polynomial(ratio * ratio, SERIES), x.at_least(x.like(0.0)))
}

/// A ratio of polynomials, fitted for the least relative error up to where the function rounds to 1. It passes 1 there.
#[inline(always)]
#[allow(clippy::approx_constant)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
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
        unsafe fn each_function<V>(x: f32, results: &mut [f32; 5]) {
            let x = V::splat(x);
            for (result, y) in results.iter_mut().zip([exp(x), sigmoid(x), tanh(x), erf(x), softplus(x)]) {
                y.store(result, 1);
            }
        }
    }

    fn results(isa: Isa, x: f32) -> [f32; 5] {
        let mut results = [0.0; 5];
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
    fn extremes_and_nan_pass_through() {
        const INFINITY: f32 = f32::INFINITY;
        for isa in Isa::available() {
            assert_eq!([-200.0, 0.0, 88.8].map(|x| results(isa, x)[0]), [0.0, 1.0, INFINITY]);
            assert_eq!(results(isa, -INFINITY), [0.0, 0.0, -1.0, -1.0, 0.0]);
            assert_eq!(results(isa, INFINITY), [INFINITY, 1.0, 1.0, 1.0, INFINITY]);
            assert!(results(isa, f32::NAN).iter().all(|y| y.is_nan()));
        }
    }
}
