// Arithmetic on floats. A compiler may assume that no float is NaN or infinite, so those are told by their bits.
// The built-in functions may be far less accurate than a CPU's, so most are replaced by series.

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn infinity() -> f32 { return from_bits(0x7f800000u); }

fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }

fn is_inf(x: f32) -> bool { return magnitude_bits(x) == 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7f800000u; }

fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }

fn copy_sign(x: f32, of_sign: f32) -> f32 {
    return from_bits(magnitude_bits(x) | (bitcast<u32>(of_sign) & 0x80000000u));
}

fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }

fn float_less(a: f32, b: f32) -> bool { return !is_nan(a) & !is_nan(b) & (a < b); }

fn float_equal(a: f32, b: f32) -> bool { return !is_nan(a) & !is_nan(b) & (a == b); }

fn float_max(a: f32, b: f32) -> f32 { return select(a, b, float_less(a, b) | is_nan(b)); }

fn float_min(a: f32, b: f32) -> f32 { return select(a, b, float_less(b, a) | is_nan(b)); }

// As unsigned integers, keys are in the order of their floats. NaN is last.
fn float_key(x: f32) -> vec2u {
    let bits = magnitude_bits(x);
    let key = select(0x80000000u + bits, 0x80000000u - bits, has_sign(x));
    return vec2u(select(key, 0xffffffffu, is_nan(x)), 0u);
}

fn from_half(bits: u32) -> f32 {
    let rest = bits & 0x7fffu;
    let wide = (rest << 13u) + select(0x38000000u, 0x70000000u, rest >= 0x7c00u);
    return copy_sign(select(from_bits(wide), f32(rest) * 0x1p-24f, rest < 0x400u), from_bits(bits << 16u));
}

fn half_bits(x: f32) -> u32 {
    let bits = magnitude_bits(x);
    var rest = min((bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u, 0x7c00u);
    if bits < 0x38800000u { rest = u32(round(abs(x) * 0x1p24f)); }
    return select(rest, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn bfloat_bits(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn float_neg(x: f32) -> f32 { return -x; }

fn float_abs(x: f32) -> f32 { return from_bits(magnitude_bits(x)); }

fn float_sign(x: f32) -> f32 { return keep_nan(x, sign(x)); }

fn float_floor(x: f32) -> f32 { return keep_nan(x, floor(x)); }

fn float_ceil(x: f32) -> f32 { return keep_nan(x, ceil(x)); }

fn float_round(x: f32) -> f32 { return keep_nan(x, round(x)); }

fn float_reciprocal(x: f32) -> f32 { return 1.0 / x; }

fn float_sqrt(x: f32) -> f32 { return keep_nan(x, select(select(sqrt(x), x, is_inf(x)), not_a_number(), x < 0.0)); }

fn float_exp(x: f32) -> f32 { return keep_nan(x, select(select(exp(x), infinity(), x > 88.7228), 0.0, x < -87.3)); }

fn float_expm1(x: f32) -> f32 {
    var sum = 1.0;
    for (var n = 8.0; n > 1.0; n -= 1.0) { sum = fma(sum, x * (1.0 / n), 1.0); }
    return select(float_exp(x) - 1.0, x * sum, float_less(abs(x), 0.5));
}

// For x from -0.25 to 0.25: twice the series of atanh(x / (2 + x)).
fn small_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let q = s * s;
    return s * (2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0)))));
}

fn float_log(x: f32) -> f32 {
    var y = select(log(x), small_log1p(x - 1.0), abs(x - 1.0) < 0.25);
    y = select(select(y, x, is_inf(x)), -infinity(), x == 0.0);
    return keep_nan(x, select(y, not_a_number(), x < 0.0));
}

fn float_log1p(x: f32) -> f32 { return select(float_log(1.0 + x), small_log1p(x), float_less(abs(x), 0.25)); }

fn float_tanh(x: f32) -> f32 {
    let grown = float_expm1(2.0 * min(abs(x), 10.0));
    return keep_nan(x, copy_sign(grown / (grown + 2.0), x));
}

fn float_sigmoid(x: f32) -> f32 {
    let small = float_exp(-abs(x));
    return keep_nan(x, select(1.0, small, has_sign(x)) / (1.0 + small));
}

// Near zero its series, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
fn float_erf(x: f32) -> f32 {
    let a = min(abs(x), 6.0);
    let q = a * a;
    let series = 1.1283791671 * a * (1.0 + q * (-1.0 / 3.0 + q * (0.1 + q * (-1.0 / 42.0 + q / 216.0))));
    let r = 1.0 / (1.0 + 0.3275911 * a);
    let tail = r * (0.254829592 + r * (-0.284496736 + r * (1.421413741 + r * (-1.453152027 + r * 1.061405429))));
    return keep_nan(x, copy_sign(select(1.0 - tail * exp(-q), series, a < 0.4), x));
}

fn float_relu(x: f32) -> f32 { return keep_nan(x, max(x, 0.0)); }

fn float_relu6(x: f32) -> f32 { return keep_nan(x, clamp(x, 0.0, 6.0)); }

fn float_hardswish(x: f32) -> f32 { return x * saturate(x / 6.0 + 0.5); }

fn float_silu(x: f32) -> f32 { return x * float_sigmoid(x); }

fn normal_probability(x: f32) -> f32 { return 0.5 + 0.5 * float_erf(x * 0.70710678119); }

fn float_gelu(x: f32) -> f32 { return x * normal_probability(x); }

fn float_softplus(x: f32) -> f32 { return float_relu(x) + float_log1p(float_exp(-abs(x))); }

fn float_relugrad(dy: f32, y: f32) -> f32 { return select(0.0, dy, float_less(0.0, y)); }

fn float_relu6grad(dy: f32, x: f32) -> f32 { return select(0.0, dy, float_less(0.0, x) & (x < 6.0)); }

fn float_hardswishgrad(dy: f32, x: f32) -> f32 {
    return select(0.0, dy * select(x / 3.0 + 0.5, 1.0, x >= 3.0), float_less(-3.0, x));
}

fn float_silugrad(dy: f32, x: f32) -> f32 {
    let gate = float_sigmoid(x);
    return dy * gate * (1.0 + x * (1.0 - gate));
}

fn float_gelugrad(dy: f32, x: f32) -> f32 {
    return dy * (normal_probability(x) + x * float_exp(-0.5 * x * x) * 0.39894228040);
}

// A large x as the nearest number of quarter turns, modulo 4, and the angle that is left. This is Payne and Hanek's
// reduction: only 64 bits of 2/pi matter, and x's exponent says which.
fn quarter_turns(x: f32) -> vec2f {
    var digits = array(0u, 0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u);
    let start = clamp(magnitude_bits(x) >> 23u, 140u, 254u) - 88u;
    let word = start / 32u;
    let high = long_shiftleft(vec2u(digits[word + 1u], digits[word]), vec2u(start % 32u, 0u)).y;
    let low = long_shiftleft(vec2u(digits[word + 2u], digits[word + 1u]), vec2u(start % 32u, 0u)).y;
    let mantissa = vec2u((magnitude_bits(x) & 0x7fffffu) | 0x800000u, 0u);
    let turns = long_add(long_mul(mantissa, vec2u(low, high)), vec2u(0u, 0x20000000u));
    let rest = f32(i32(turns.y & 0x3fffffffu) - 0x20000000) + f32(turns.x) * 2.3283064365e-10;
    return vec2f(f32(turns.y >> 30u), rest * 1.4629180793e-9) * select(1.0, -1.0, has_sign(x));
}

// The sine of x plus so many quarter turns. A quarter turn is taken off in parts whose multiples are exact.
fn turned_sine(x: f32, quarters: u32) -> f32 {
    var turns = round(x * 0.63661977237);
    var r = fma(turns, -1.5703125, x);
    r = fma(turns, -4.8351287841796875e-4, r);
    r = fma(turns, -3.1385570764541626e-7, r);
    r = clamp(fma(turns, -6.0771006282767104e-11, r), -1.0, 1.0);
    if abs(x) >= 8192.0 {
        let reduced = quarter_turns(x);
        turns = reduced.x;
        r = reduced.y;
    }
    let q = r * r;
    let sine = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q / 362880.0)));
    let cosine = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0 - q / 3628800.0))));
    let quadrant = u32(turns - 4.0 * floor(turns * 0.25)) + quarters;
    let y = select(sine, cosine, (quadrant & 1u) != 0u);
    return select(not_a_number(), select(y, -y, (quadrant & 2u) != 0u), is_finite(x));
}

fn float_sin(x: f32) -> f32 { return turned_sine(x, 0u); }

fn float_cos(x: f32) -> f32 { return turned_sine(x, 1u); }

fn float_tan(x: f32) -> f32 { return float_sin(x) / float_cos(x); }

// The angle of a point with no negative coordinate. Halving it makes the series short.
fn angle(y: f32, x: f32) -> f32 {
    let slope = min(x, y) / max(x, y);
    let s = slope / (1.0 + sqrt(1.0 + slope * slope));
    var sum = 0.0;
    for (var n = 17.0; n > 0.0; n -= 2.0) { sum = fma(sum, -s * s, 1.0 / n); }
    return select(2.0 * s * sum, 1.57079632679 - 2.0 * s * sum, y > x);
}

fn float_atan(x: f32) -> f32 { return keep_nan(x, copy_sign(angle(min(abs(x), 1e30), 1.0), x)); }

fn within_one(x: f32, result: f32) -> f32 { return select(not_a_number(), result, magnitude_bits(x) <= 0x3f800000u); }

fn float_asin(x: f32) -> f32 { return within_one(x, copy_sign(angle(abs(x), sqrt((1.0 - x) * (1.0 + x))), x)); }

fn float_acos(x: f32) -> f32 { return within_one(x, 2.0 * angle(sqrt(1.0 - x), sqrt(1.0 + x))); }

// Half of e^|x|, which is finite a little further than e^|x| is.
fn half_growth(x: f32) -> f32 { return float_exp(abs(x) - 1.0) * 1.35914091423; }

fn float_sinh(x: f32) -> f32 {
    return select(0.5 * float_expm1(x) - 0.5 * float_expm1(-x), copy_sign(half_growth(x), x), float_less(80.0, abs(x)));
}

fn float_cosh(x: f32) -> f32 {
    return select(0.5 * float_exp(x) + 0.5 * float_exp(-x), half_growth(x), float_less(80.0, abs(x)));
}

fn float_asinh(x: f32) -> f32 {
    let a = float_abs(x);
    let near = float_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
    return copy_sign(select(float_log(a) + 0.69314718056, near, float_less(a, 1e9)), x);
}

fn float_acosh(x: f32) -> f32 {
    let near = float_log1p(x - 1.0 + sqrt((x - 1.0) * (x + 1.0)));
    return select(select(float_log(x) + 0.69314718056, near, float_less(x, 1e9)), not_a_number(), float_less(x, 1.0));
}

fn float_atanh(x: f32) -> f32 { return within_one(x, 0.5 * (float_log1p(x) - float_log1p(-x))); }

fn float_add(a: f32, b: f32) -> f32 { return a + b; }

fn float_sub(a: f32, b: f32) -> f32 { return a - b; }

fn float_mul(a: f32, b: f32) -> f32 { return a * b; }

fn float_div(a: f32, b: f32) -> f32 { return a / b; }

// C's powf. A small whole exponent takes plain products.
fn float_pow(x: f32, y: f32) -> f32 {
    if float_equal(y, 0.0) | float_equal(x, 1.0) | (float_equal(x, -1.0) & is_inf(y)) { return 1.0; }
    let is_whole = floor(y) == y;
    if is_nan(x) | is_nan(y) | (is_finite(x) & (x < 0.0) & !is_whole) { return not_a_number(); }
    var power = 1.0;
    if is_whole & (abs(y) <= 8.0) {
        for (var n = 0.0; n < abs(y); n += 1.0) { power *= abs(x); }
        power = select(power, 1.0 / power, y < 0.0);
    } else {
        power = float_exp(y * float_log(abs(x)));
    }
    return select(power, copy_sign(power, x), is_whole & (floor(0.5 * y) != 0.5 * y));
}

// By long division, which is exact.
fn float_fmod(x: f32, y: f32) -> f32 {
    let divisor = magnitude_bits(y);
    if !is_finite(x) | is_nan(y) | (divisor < 0x800000u) { return not_a_number(); }
    var rest = magnitude_bits(x);
    // Two rounds at least halve the rest. The bound is for drivers that optimise the test for infinity away.
    for (var rounds = 0; (rounds < 600) & (rest >= divisor); rounds++) {
        let multiple = divisor + ((rest - divisor) & 0x7f800000u);
        rest = magnitude_bits(from_bits(rest) - from_bits(multiple));
    }
    return copy_sign(from_bits(rest), x);
}

fn float_mod(x: f32, y: f32) -> f32 {
    let rest = float_fmod(x, y);
    if magnitude_bits(rest) == 0u { return copy_sign(rest, y); }
    return select(rest, rest + y, has_sign(rest) != has_sign(y));
}

// Joins two sets, each given as its count, its mean and its sum of squared deviations.
fn join_moments(a: vec3f, b: vec3f) -> vec3f {
    let share = b.x / max(a.x + b.x, 1.0);
    let gap = b.y - a.y;
    return vec3f(a.x + b.x, a.y + gap * share, a.z + b.z + (gap * share) * (gap * a.x));
}

fn add_pairs(a: vec2f, b: vec2f) -> vec2f { return a + b; }
