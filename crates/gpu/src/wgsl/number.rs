//! Elementwise operations as expressions. Every float is computed as an `f32`, and every integer or bool as a `vec2u`.

use onnxfit_graph::{Binary, Compare, Op, Unary};
use onnxfit_tensor::DType;

/// The type that elements are computed in.
pub(crate) fn type_of(dtype: DType) -> &'static str {
    if dtype.is_float() { "f32" } else { "vec2u" }
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64)
}

/// The number that these bits stand for. They are a `u32`, or for a type of 64 bits a `vec2u`.
pub(crate) fn decode(dtype: DType, bits: &str) -> String {
    match dtype {
        DType::F32 => format!("bitcast<f32>({bits})"),
        DType::F16 => format!("from_half({bits})"),
        DType::BF16 => format!("from_bits({bits} << 16u)"),
        _ if dtype.size() == 8 => bits.into(),
        _ if is_signed(dtype) => format!("extended({bits}, {}u)", 32 - 8 * dtype.size()),
        _ => format!("vec2u({bits}, 0u)"),
    }
}

/// The bits of a number, rounded or wrapped to the type.
pub(crate) fn encode(dtype: DType, x: &str) -> String {
    match dtype {
        DType::F32 => format!("bitcast<u32>({x})"),
        DType::F16 => format!("half_bits({x})"),
        DType::BF16 => format!("bfloat_bits({x})"),
        DType::Bool => format!("u32(!is_zero({x}))"),
        _ if dtype.size() == 8 => x.into(),
        _ => format!("(({x}).x & {}u)", u32::MAX >> (32 - 8 * dtype.size())),
    }
}

/// A number as it would be after a trip through memory.
pub(crate) fn stored(dtype: DType, x: &str) -> String {
    if dtype == DType::F32 { x.into() } else { decode(dtype, &encode(dtype, x)) }
}

pub(crate) fn long(value: u64) -> String {
    format!("vec2u({}u, {}u)", value as u32, value >> 32)
}

pub(crate) fn whole(dtype: DType, value: u32) -> String {
    if dtype.is_float() { format!("{value}f") } else { long(value.into()) }
}

/// The lowest and the highest number of a type.
pub(crate) fn limits(dtype: DType) -> [String; 2] {
    let highest = u64::MAX >> (64 - 8 * dtype.size() + usize::from(is_signed(dtype)));
    match dtype {
        _ if dtype.is_float() => ["(-infinity())".into(), "infinity()".into()],
        DType::Bool => [long(0), long(1)],
        _ => [long(if is_signed(dtype) { !highest } else { 0 }), long(highest)],
    }
}

/// A `vec2u` that sorts as the number does, with NaN last.
pub(crate) fn key(dtype: DType, x: &str) -> String {
    if dtype.is_float() { format!("float_key({x})") } else { format!("long_key({x}, {})", is_signed(dtype)) }
}

pub(crate) fn unary(kind: Unary, dtype: DType, x: &str) -> String {
    let (name, is_signed) = (kind.name().to_lowercase(), is_signed(dtype));
    match kind {
        Unary::IsNan => format!("long_of_bool(is_nan({x}))"),
        Unary::IsInf => format!("long_of_bool(is_inf({x}))"),
        Unary::IsFinite => format!("long_of_bool(is_finite({x}))"),
        _ if dtype.is_float() => format!("float_{name}({x})"),
        Unary::Neg => format!("long_sub(vec2u(), {x})"),
        Unary::Relu => format!("long_max({x}, vec2u(), {is_signed})"),
        Unary::Floor | Unary::Ceil | Unary::Round => x.into(),
        Unary::Not => format!("long_of_bool(is_zero({x}))"),
        Unary::BitNot => format!("(~{x})"),
        _ => format!("long_{name}({x}, {is_signed})"),
    }
}

pub(crate) fn binary(kind: Binary, dtype: DType, a: &str, b: &str) -> String {
    use Binary::*;
    let (name, is_signed) = (kind.name().to_lowercase(), is_signed(dtype));
    match kind {
        _ if dtype.is_float() => format!("float_{name}({a}, {b})"),
        And | BitAnd => format!("({a} & {b})"),
        Or | BitOr => format!("({a} | {b})"),
        Xor | BitXor => format!("({a} ^ {b})"),
        ReluGrad => format!("select(vec2u(), {a}, long_less(vec2u(), {b}, {is_signed}))"),
        Add | Sub | Mul | ShiftLeft => format!("long_{name}({a}, {b})"),
        _ => format!("long_{name}({a}, {b}, {is_signed})"),
    }
}

/// A `bool` that holds if the operation would divide an integer by zero.
pub(crate) fn divides_by_zero(kind: Binary, dtype: DType, a: &str, b: &str) -> Option<String> {
    match kind {
        _ if dtype.is_float() => None,
        Binary::Div | Binary::Mod | Binary::Fmod => Some(format!("is_zero({b})")),
        Binary::Pow => Some(format!("is_zero({a}) & is_negative({b}, {})", is_signed(dtype))),
        _ => None,
    }
}

/// A `bool`.
pub(crate) fn compare(kind: Compare, dtype: DType, a: &str, b: &str) -> String {
    let either = |strict| format!("({} | {})", compare(strict, dtype, a, b), compare(Compare::Equal, dtype, a, b));
    match kind {
        Compare::Equal if dtype.is_float() => format!("float_equal({a}, {b})"),
        Compare::Equal => format!("all({a} == {b})"),
        Compare::NotEqual => format!("!{}", compare(Compare::Equal, dtype, a, b)),
        Compare::Less if dtype.is_float() => format!("float_less({a}, {b})"),
        Compare::Less => format!("long_less({a}, {b}, {})", is_signed(dtype)),
        Compare::Greater => compare(Compare::Less, dtype, b, a),
        Compare::LessOrEqual => either(Compare::Less),
        Compare::GreaterOrEqual => either(Compare::Greater),
    }
}

fn cast(from: DType, to: DType, x: &str) -> String {
    match (from.is_float(), to.is_float()) {
        (true, false) if to == DType::Bool => format!("long_of_bool(magnitude_bits({x}) != 0u)"),
        (true, false) => format!("long_of_float({x}, {})", limits(to).join(", ")),
        (false, true) if from == DType::Bool => format!("f32({x}.x)"),
        (false, true) => format!("float_of_long({x}, {})", is_signed(from)),
        _ => x.into(),
    }
}

/// The result of an elementwise operation on some variables, and its type.
pub(crate) fn apply(op: &Op, operands: &[&(String, DType)]) -> (String, DType) {
    let (a, dtype) = (&operands[0].0, operands[0].1);
    let (result, dtype) = match *op {
        Op::Unary(kind @ (Unary::IsNan | Unary::IsInf | Unary::IsFinite)) => (unary(kind, dtype, a), DType::Bool),
        Op::Unary(kind) => (unary(kind, dtype, a), dtype),
        Op::Binary(kind) => (binary(kind, dtype, a, &operands[1].0), dtype),
        Op::Compare(kind) => (format!("long_of_bool({})", compare(kind, dtype, a, &operands[1].0)), DType::Bool),
        Op::Where => (format!("select({}, {}, {a}.x != 0u)", operands[2].0, operands[1].0), operands[1].1),
        Op::Cast(to) => (cast(dtype, to, a), to),
        _ => unreachable!("{} is not elementwise", op.name()),
    };
    (stored(dtype, &result), dtype)
}
