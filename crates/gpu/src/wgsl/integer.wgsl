// Arithmetic on integers of any type, each held in 64 bits as its low and its high word. Not every GPU has such a type.

fn long_of_bool(x: bool) -> vec2u { return vec2u(u32(x), 0u); }

fn is_zero(a: vec2u) -> bool { return (a.x | a.y) == 0u; }

fn is_negative(a: vec2u, is_signed: bool) -> bool { return is_signed & (bitcast<i32>(a.y) < 0); }

// Extends the sign of a word whose top so many bits are unused.
fn extended(word: u32, unused: u32) -> vec2u {
    let low = bitcast<i32>(word << unused) >> unused;
    return vec2u(bitcast<u32>(low), bitcast<u32>(low >> 31u));
}

// As unsigned integers, keys are in the order of their numbers.
fn long_key(a: vec2u, is_signed: bool) -> vec2u { return vec2u(a.x, a.y ^ select(0u, 0x80000000u, is_signed)); }

fn is_below(a: vec2u, b: vec2u) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }

fn long_less(a: vec2u, b: vec2u, is_signed: bool) -> bool {
    return is_below(long_key(a, is_signed), long_key(b, is_signed));
}

fn long_max(a: vec2u, b: vec2u, is_signed: bool) -> vec2u { return select(a, b, long_less(a, b, is_signed)); }

fn long_min(a: vec2u, b: vec2u, is_signed: bool) -> vec2u { return select(a, b, long_less(b, a, is_signed)); }

fn long_add(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }

fn long_sub(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn negated_if(a: vec2u, holds: bool) -> vec2u { return select(a, long_sub(vec2u(), a), holds); }

fn long_abs(a: vec2u, is_signed: bool) -> vec2u { return negated_if(a, is_negative(a, is_signed)); }

fn long_sign(a: vec2u, is_signed: bool) -> vec2u {
    return negated_if(long_of_bool(!is_zero(a)), is_negative(a, is_signed));
}

fn long_mul(a: vec2u, b: vec2u) -> vec2u {
    let p = vec2u(a.x & 0xffffu, a.x >> 16u);
    let q = vec2u(b.x & 0xffffu, b.x >> 16u);
    let middle = p.y * q.x + ((p.x * q.x) >> 16u);
    let high = p.y * q.y + (middle >> 16u) + ((p.x * q.y + (middle & 0xffffu)) >> 16u);
    return vec2u(a.x * b.x, high + a.x * b.y + a.y * b.x);
}

// A shift by 64 or more, or by a negative amount, moves every bit out.
fn long_shiftleft(a: vec2u, by: vec2u) -> vec2u {
    let n = by.x & 31u;
    let within = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(vec2u(), select(within, vec2u(0u, a.x << n), by.x >= 32u), is_below(by, vec2u(64u, 0u)));
}

fn shifted_down(a: vec2u, by: u32) -> vec2u {
    let n = by & 31u;
    return select(vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n), vec2u(a.y >> n, 0u), by >= 32u);
}

fn long_shiftright(a: vec2u, by: vec2u, is_signed: bool) -> vec2u {
    let fill = vec2u(select(0u, 0xffffffffu, is_negative(a, is_signed)));
    return fill ^ select(vec2u(), shifted_down(a ^ fill, by.x), is_below(by, vec2u(64u, 0u)));
}

// The quotient and the remainder of unsigned numbers.
fn divided(a: vec2u, b: vec2u) -> vec4u {
    if (a.y | b.y) == 0u { return vec4u(a.x / b.x, 0u, a.x % b.x, 0u); }
    var quotient = vec2u();
    var rest = vec2u();
    for (var bit = 64u; bit > 0u; bit--) {
        let overflows = rest.y >= 0x80000000u;
        rest = long_add(rest, rest) | vec2u(shifted_down(a, bit - 1u).x & 1u, 0u);
        let fits = overflows | !is_below(rest, b);
        rest = select(rest, long_sub(rest, b), fits);
        quotient = long_add(quotient, quotient) | long_of_bool(fits);
    }
    return vec4u(quotient, rest);
}

fn long_div(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    return negated_if(divided(long_abs(a, is_signed), long_abs(b, is_signed)).xy, is_negative(a ^ b, is_signed));
}

fn long_fmod(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    return negated_if(divided(long_abs(a, is_signed), long_abs(b, is_signed)).zw, is_negative(a, is_signed));
}

fn long_mod(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    let rest = long_fmod(a, b, is_signed);
    return select(rest, long_add(rest, b), !is_zero(rest) & is_negative(rest ^ b, is_signed));
}

fn long_pow(a: vec2u, b: vec2u, is_signed: bool) -> vec2u {
    let one = vec2u(1u, 0u);
    var base = select(a, vec2u(), is_negative(b, is_signed) & any(long_abs(a, is_signed) != one));
    var power = one;
    for (var rest = long_abs(b, is_signed); !is_zero(rest); rest = shifted_down(rest, 1u)) {
        power = select(power, long_mul(power, base), (rest.x & 1u) != 0u);
        base = long_mul(base, base);
    }
    return power;
}

// The bits that are cut off leave a trace in the last, so that the number is rounded only once.
fn float_of_long(a: vec2u, is_signed: bool) -> f32 {
    let size = long_abs(a, is_signed);
    let cut = 32u - countLeadingZeros(size.y);
    let is_inexact = long_shiftleft(size, vec2u(64u - cut, 0u)).y != 0u;
    let x = f32(shifted_down(size, cut).x | u32(is_inexact)) * from_bits((127u + cut) << 23u);
    return select(x, -x, is_negative(a, is_signed));
}

// Truncates, and saturates at the type's lowest and highest value.
fn long_of_float(x: f32, lowest: vec2u, highest: vec2u) -> vec2u {
    let exponent = magnitude_bits(x) >> 23u;
    let digits = (magnitude_bits(x) & 0x7fffffu) | 0x800000u;
    var size = long_shiftleft(vec2u(digits, 0u), vec2u(exponent - 150u, 0u));
    if exponent < 150u { size = vec2u(digits >> min(150u - exponent, 31u), 0u); }
    if exponent > 190u { size = vec2u(0xffffffffu); }
    let bound = select(highest, long_sub(vec2u(), lowest), has_sign(x));
    return select(negated_if(long_min(size, bound, false), has_sign(x)), vec2u(), is_nan(x));
}

// Of two keys, each with a position, the lower or else the earlier.
fn lowest_entry(a: vec3u, b: vec3u) -> vec3u {
    return select(a, b, is_below(b.xy, a.xy) | (all(a.xy == b.xy) & (b.z < a.z)));
}

fn split_mix(seed: vec2u, position: vec2u) -> vec2u {
    var bits = long_add(seed, long_mul(long_add(position, vec2u(1u, 0u)), vec2u(0x7f4a7c15u, 0x9e3779b9u)));
    bits = long_mul(bits ^ shifted_down(bits, 30u), vec2u(0x1ce4e5b9u, 0xbf58476du));
    bits = long_mul(bits ^ shifted_down(bits, 27u), vec2u(0x133111ebu, 0x94d049bbu));
    return bits ^ shifted_down(bits, 31u);
}
