//! Attention and its companions.

use onnxfit_graph::{Binary, Builder, Reduce, Result, Scatter, Value};
use onnxfit_tensor::DType;

use super::Role::{Data, Discrete, Setting};
use super::sequence::stack;
use super::shape::repeat;
use super::{Operator, many, one};
use crate::trace::{Call, along};

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", &[Data, Data, Data, Data, Data, Data, Discrete], attention).with(
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap \
         softmax_precision",
    ),
    one("RotaryEmbedding", &[Data, Setting, Setting, Discrete], rotary)
        .with("interleaved num_heads rotary_embedding_dim"),
    one("TensorScatter", &[Data, Data, Discrete], write_cache).with("axis mode"),
];

/// From `[batch, steps, heads * width]` to `[batch, heads, steps, width]`.
pub(super) fn split_heads(n: &Call, x: Value, heads: usize) -> Result<Value> {
    let [batch, steps, features] = n.dims(x)?;
    n.b.transpose(n.b.reshape(x, [batch, steps, heads, features / heads])?, [0, 2, 1, 3])
}

pub(super) fn merge_heads(n: &Call, x: Value) -> Result<Value> {
    let [batch, heads, steps, width] = n.dims(x)?;
    n.b.reshape(n.b.transpose(x, [0, 2, 1, 3])?, [batch, steps, heads * width])
}

/// `x` in heads, of which the attribute `heads` gives the number if `x` does not have them yet.
fn in_heads(n: &Call, x: Value, heads: &str) -> Result<Value> {
    if n.b.rank(x) == 3 { split_heads(n, x, n.positive(heads, None)?) } else { Ok(x) }
}

/// Scaled dot products. A missing or zero `scale` attribute stands for the usual one.
pub(super) fn scores(n: &Call, query: Value, key: Value) -> Result<Value> {
    let [.., width] = n.dims::<4>(query)?;
    let scale = n.optional_float("scale")?.filter(|&scale| scale != 0.0).unwrap_or((width as f64).sqrt().recip());
    n.b.matmul(n.b.mul_scalar(query, scale)?, n.b.matrix_transpose(key)?)
}

/// The scores, squashed to within the attribute `softcap` if that is positive.
pub(super) fn capped(n: &Call, scores: Value) -> Result<Value> {
    let (b, cap) = (n.b, n.float("softcap", 0.0)?);
    if cap > 0.0 { b.mul_scalar(b.tanh(b.mul_scalar(scores, cap.recip())?)?, cap) } else { Ok(scores) }
}

/// How far each key lies after each query, as `[queries, keys]`.
pub(super) fn lead_of_keys(n: &Call, queries: usize, keys: usize) -> Result<Value> {
    n.b.sub(n.positions(keys, 1, 2)?, n.positions(queries, 0, 2)?)
}

fn attention(n: &Call) -> Result<Vec<Value>> {
    let b = n.b;
    let query = in_heads(n, n.input(0)?, "q_num_heads")?;
    let with_past = |index: usize| {
        let new = in_heads(n, n.input(index)?, "kv_num_heads")?;
        n.optional(index + 3)?.map_or(Ok(new), |past| b.concat(&[past, new], 2))
    };
    let (key, value) = (with_past(1)?, with_past(2)?);
    let ([_, heads, ..], [_, key_heads, ..], _) = (n.dims::<4>(query)?, n.dims::<4>(key)?, n.dims::<4>(value)?);
    n.require(key_heads > 0 && heads % key_heads == 0, "the query heads do not split evenly among the key heads")?;
    let shared = |x| repeat(n, x, 1, heads / key_heads, true);

    let products = scores(n, query, shared(key)?)?;
    let capped = capped(n, products)?;
    let (biased, weights) = match attention_bias(n, capped)? {
        Some(bias) => (b.add(capped, bias)?, masked_softmax(b, capped, bias)?),
        None => (capped, b.softmax(capped, 3)?),
    };
    let y = b.matmul(weights, b.cast(shared(value)?, b.dtype(weights))?)?;
    let shown = [products, capped, biased, weights].get(n.size(n.int("qk_matmul_output_mode", 0)?)?).copied();
    let shown = shown.ok_or_else(|| n.invalid("qk_matmul_output_mode must be from 0 to 3"))?;
    Ok(vec![if b.rank(n.input(0)?) == 3 { merge_heads(n, y)? } else { y }, key, value, shown])
}

/// A query that may see no key gets weights of zero, where a plain softmax would give NaN.
fn masked_softmax(b: &Builder, scores: Value, bias: Value) -> Result<Value> {
    let peak = b.reduce(Reduce::Max, bias, &[b.rank(bias) - 1])?;
    let sees_a_key = b.not_equal(peak, b.scalar_like(peak, f64::NEG_INFINITY))?;
    b.mask(sees_a_key, b.softmax(b.add(scores, b.mask(sees_a_key, bias)?)?, 3)?)
}

/// What the mask, the causal rule, the window and the padding add to the scores.
fn attention_bias(n: &Call, scores: Value) -> Result<Option<Value>> {
    let (b, [batch, _, queries, keys]) = (n.b, n.dims(scores)?);
    let mut allowed = Vec::new();
    let mut added = None;
    if let Some(mask) = n.optional(3)? {
        // A short mask hides the keys past its end.
        let shape = n.shape_from(mask, 1)?;
        let (last, length) = (shape.len() - 1, shape[shape.len() - 1]);
        let mut after = vec![0; shape.len()];
        after[last] = keys.saturating_sub(length);
        let padded = b.pad(mask, &vec![0; shape.len()], &after)?;
        if b.dtype(mask) == DType::Bool {
            allowed.push(padded);
        } else {
            added = Some(b.cast(padded, b.dtype(scores))?);
            if length < keys {
                allowed.push(b.less(n.positions(keys, 0, 1)?, b.scalar(DType::I64, length as f64))?);
            }
        }
    }
    let mut first_query = b.scalar(DType::I64, n.optional(4)?.map_or(0, |past| b.shape(past)[2]) as f64);
    if let Some(lengths) = n.optional(6)? {
        let lengths = b.reshape(lengths, [batch, 1, 1, 1])?;
        allowed.push(b.less(n.positions(keys, 0, 1)?, lengths)?);
        first_query = b.add_scalar(lengths, -(queries as f64))?;
    }
    let lead = b.sub(lead_of_keys(n, queries, keys)?, first_query)?;
    if let behind @ 0.. = n.int("left_window_size", -1)? {
        allowed.push(b.greater_or_equal(lead, b.scalar_like(lead, -(behind as f64)))?);
    }
    if let ahead @ 0.. = if n.flag("is_causal", false)? { 0 } else { n.int("right_window_size", -1)? } {
        allowed.push(b.less_or_equal(lead, b.scalar_like(lead, ahead as f64))?);
    }
    allowed.into_iter().try_fold(added, |bias, allowed| {
        b.select(allowed, bias.unwrap_or_else(|| b.scalar_like(scores, 0.0)), b.scalar_like(scores, f64::NEG_INFINITY))
            .map(Some)
    })
}

fn rotary(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, in_heads(n, n.input(0)?, "num_heads")?);
    let rotated = match n.size(n.int("rotary_embedding_dim", 0)?)? {
        0 => n.dims::<4>(x)?[3],
        given => given,
    };
    let table =
        |index| b.unsqueeze(n.optional(3)?.map_or(n.input(index), |places| b.gather(n.input(index)?, places, 0))?, 1);
    let y = rotate(n, x, [table(1)?, table(2)?], rotated, n.flag("interleaved", false)?)?;
    if b.rank(n.input(0)?) == 3 { merge_heads(n, y) } else { Ok(y) }
}

/// Turns pairs of the first `rotated` features of each head. They are neighbours if `interleaved`, and else lie half of
/// those features apart. The tables have a column for each pair.
pub(super) fn rotate(n: &Call, x: Value, [cos, sin]: [Value; 2], rotated: usize, interleaved: bool) -> Result<Value> {
    let (b, [batch, heads, steps, width], half) = (n.b, n.dims(x)?, rotated / 2);
    let own = b.narrow(x, 3, 0, rotated)?;
    let y = if interleaved {
        let part = |start: usize| b.slice(own, &[0, 0, 0, start], &[1, 1, 1, 2], &[batch, heads, steps, half]);
        let (first, second) = (part(0)?, part(1)?);
        let turned = [b.sub(b.mul(cos, first)?, b.mul(sin, second)?)?, b.add(b.mul(sin, first)?, b.mul(cos, second)?)?];
        b.reshape(stack(n, &turned, 4)?, b.shape(own))?
    } else {
        // As transformers spells it, which has a fused kernel.
        let turned = b.concat(&[b.neg(b.narrow(own, 3, half, half)?)?, b.narrow(own, 3, 0, half)?], 3)?;
        b.add(b.mul(own, b.concat(&[cos; 2], 3)?)?, b.mul(turned, b.concat(&[sin; 2], 3)?)?)?
    };
    if rotated < width { b.concat(&[y, b.narrow(x, 3, rotated, width - rotated)?], 3) } else { Ok(y) }
}

fn write_cache(n: &Call) -> Result<Value> {
    let (b, [cache, update]) = (n.b, n.inputs()?);
    let (axis, rank) = (n.axis_of(cache, -2)?, b.rank(cache));
    let shape = n.shape_from(update, rank)?;
    let mut places = n.positions(shape[axis], axis, rank)?;
    if let Some(starts) = n.optional(2)? {
        places = b.add(places, b.reshape(starts, along(shape[0], 0, rank))?)?;
    }
    if n.choice("mode", &[("linear", false), ("circular", true)])? {
        places = b.binary(Binary::Mod, places, b.scalar_like(places, b.shape(cache)[axis] as f64))?;
    }
    b.scatter_elements(cache, b.broadcast(places, shape)?, update, axis, Scatter::Replace)
}
