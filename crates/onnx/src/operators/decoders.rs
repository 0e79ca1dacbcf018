//! The operators that onnxruntime's exports of decoders have.

use onnxfit_graph::{Result, Value};
use onnxfit_tensor::DType;

use super::Role::{Data, Discrete, Setting, Static, Weight};
use super::attention::{capped, merge_heads, rotate, scores, split_heads};
use super::movement::pieces;
use super::shape::repeat;
use super::{Operator, many, one};
use crate::MICROSOFT_DOMAIN as MICROSOFT;
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("RotaryEmbedding", &[Data, Discrete, Setting, Setting], rotary)
        .of(MICROSOFT)
        .with("interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
    many(
        "GroupQueryAttention",
        &[Data, Data, Data, Data, Data, Discrete, Static, Setting, Setting, Discrete, Data, Weight],
        group_query_attention,
    )
    .of(MICROSOFT)
    .with(
        "causal do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale smooth_softmax \
         softcap",
    ),
];

/// The rows of the two tables from this input on, for `[batch, steps]` positions.
fn angles(n: &Call, first: usize, positions: Value) -> Result<[Value; 2]> {
    let table = |index| n.b.unsqueeze(n.b.gather(n.input(index)?, positions, 0)?, 1);
    Ok([table(first)?, table(first + 1)?])
}

/// onnxruntime ignores `scale`.
fn rotary(n: &Call) -> Result<Value> {
    let (b, [x, positions, cos]) = (n.b, n.inputs()?);
    n.require(!n.flag("is_packed_batching", false)?, "is_packed_batching = 1 is not supported")?;
    let (half, given) = (n.dims::<2>(cos)?[1], n.size(n.int("rotary_embedding_dim", 0)?)?);
    n.require(half > 0, "the tables are empty")?;
    let in_heads = match (&b.shape(x)[..], n.size(n.int("num_heads", 0)?)?) {
        (&[_, _, features], 0) => split_heads(n, x, (features / (2 * half)).max(1))?,
        ([_, _, _], heads) => split_heads(n, x, heads)?,
        _ => x,
    };
    let [_, _, steps, width] = n.dims(in_heads)?;
    let mut positions = b.cast(positions, DType::I64)?;
    if b.rank(positions) < 2 {
        positions = b.add(b.reshape(positions, [1, 1])?, n.positions(steps, 1, 2)?)?;
    }
    let (rotated, [cos, sin]) = (if given > 0 { given } else { width }, angles(n, 2, positions)?);
    let tables = [b.narrow(cos, 3, 0, rotated / 2)?, b.narrow(sin, 3, 0, rotated / 2)?];
    let y = rotate(n, in_heads, tables, rotated, n.flag("interleaved", false)?)?;
    if in_heads == x { Ok(y) } else { merge_heads(n, y) }
}

fn group_query_attention(n: &Call) -> Result<Vec<Value>> {
    let (b, heads, key_heads) = (n.b, n.positive("num_heads", None)?, n.positive("kv_num_heads", None)?);
    n.require(heads % key_heads == 0, "the query heads do not split evenly among the key heads")?;
    n.require(n.int("qk_output", 0)? == 0, "qk_output is not supported")?;
    let [batch, steps, features] = n.dims(n.input(0)?)?;
    let parts = if n.optional(1)?.is_some() {
        n.inputs::<3>()?.into()
    } else {
        let width = features / (heads + 2 * key_heads);
        pieces(n, n.input(0)?, 2, &[heads, key_heads, key_heads].map(|heads| heads * width))?
    };
    let (mut query, mut key) = (split_heads(n, parts[0], heads)?, split_heads(n, parts[1], key_heads)?);
    n.require(b.shape(key)[2] == steps, "the queries and the new keys differ in number")?;

    // A cache may be longer than what it holds, and each sample says how many keys it has with the new ones.
    let cached = n.optional(3)?.map_or(Ok(0), |past| n.dims::<4>(past).map(|shape| shape[2]))?;
    let total = if cached == 0 { steps } else { n.size(n.known_int(6)?)?.max(steps) };
    let lengths = b.add_scalar(b.reshape(b.cast(n.input(5)?, DType::I64)?, [batch, 1])?, 1.0)?;
    let starts = (total != steps).then(|| b.relu(b.add_scalar(lengths, -(steps as f64))?)).transpose()?;
    let places = starts.map_or(n.positions(steps, 1, 2), |starts| b.add(starts, n.positions(steps, 1, 2)?))?;
    if n.flag("do_rotary", false)? {
        let positions = match n.optional(9)? {
            Some(given) if starts.is_some() => b.cast(given, DType::I64)?,
            // In a first prompt, onnxruntime counts on from the first of them.
            Some(given) => {
                b.add(b.narrow(b.reshape(b.cast(given, DType::I64)?, [b.count(given)])?, 0, 0, 1)?, places)?
            }
            None => places,
        };
        let (tables, interleaved) = (angles(n, 7, positions)?, n.flag("rotary_interleaved", false)?);
        let turned = |x| rotate(n, x, tables, 2 * n.dims::<4>(tables[0])?[3], interleaved);
        (query, key) = (turned(query)?, turned(key)?);
    }
    let keys = total.max(cached);
    let key = with_cache(n, n.optional(3)?, key, starts, keys)?;
    let value = with_cache(n, n.optional(4)?, split_heads(n, parts[2], key_heads)?, starts, keys)?;

    let shared = |x| repeat(n, x, 1, heads / key_heads, true);
    let mut scores = capped(n, scores(n, query, shared(key)?)?)?;
    if let Some(bias) = n.optional(10)? {
        scores = b.add(scores, b.pad(bias, &[0; 4], &[0, 0, 0, keys.saturating_sub(n.dims::<4>(bias)?[3])])?)?;
    }
    let visible = visible_keys(n, places, lengths, keys)?;
    let weights = softmax_with_sink(n, b.select(visible, scores, b.scalar_like(scores, f64::NEG_INFINITY))?)?;
    Ok(vec![merge_heads(n, b.matmul(weights, shared(value)?)?)?, key, value])
}

/// A cache of `keys` places: for each sample, what it held before its start, then the `new` rows, and then zeros.
fn with_cache(n: &Call, past: Option<Value>, new: Value, starts: Option<Value>, keys: usize) -> Result<Value> {
    let (b, [batch, heads, steps, width]) = (n.b, n.dims(new)?);
    let Some(starts) = starts else { return b.pad(new, &[0; 4], &[0, 0, keys - steps, 0]) };
    let past = past.ok_or_else(|| n.invalid("there are more keys than are new, but there is no cache"))?;
    let all = b.concat(&[past, new, b.full(b.dtype(new), [batch, heads, 1, width], 0.0)?], 2)?;
    let (cached, places, starts) = (b.shape(past)[2], n.positions(keys, 2, 3)?, b.reshape(starts, [batch, 1, 1])?);
    let among_new = b.min(b.sub(places, starts)?, b.scalar_like(places, steps as f64))?;
    let sources = b.select(b.less(places, starts)?, places, b.add_scalar(among_new, cached as f64)?)?;
    let length = cached + steps + 1;
    let rows = b.add(sources, n.indices(&[batch, heads, 1], |head| (head * length) as i64)?)?;
    b.gather(b.reshape(all, [batch * heads * length, width])?, rows, 0)
}

/// Which keys the queries at `places` see, as `[batch, 1, steps, keys]`. One that is padding counts as the last real one.
fn visible_keys(n: &Call, places: Value, lengths: Value, keys: usize) -> Result<Value> {
    let (b, columns) = (n.b, n.positions(keys, 3, 4)?);
    let last = b.add_scalar(lengths, -1.0)?;
    let last = if n.flag("causal", true)? { b.min(places, last)? } else { last };
    let last = b.unsqueeze(b.unsqueeze(last, 2)?, 1)?;
    let visible = b.less_or_equal(columns, last)?;
    match n.int("local_window_size", -1)? {
        window @ 1.. => b.and(visible, b.greater(columns, b.add_scalar(last, -(window as f64))?)?),
        _ => Ok(visible),
    }
}

/// A sink is one more score for each head, whose weight goes to no key.
fn softmax_with_sink(n: &Call, scores: Value) -> Result<Value> {
    let (b, [batch, heads, steps, keys]) = (n.b, n.dims(scores)?);
    let sink = match n.optional(11)? {
        Some(sink) => b.reshape(sink, [heads, 1, 1])?,
        None if n.int("smooth_softmax", 0)? == 1 => b.scalar_like(scores, 0.0),
        None => return b.softmax(scores, 3),
    };
    b.narrow(b.softmax(b.concat(&[scores, b.broadcast(sink, [batch, heads, steps, 1])?], 3)?, 3)?, 3, 0, keys)
}
