//! The fused operators that onnxruntime's optimizers write.

use onnxfit_graph::{Result, Value};
use onnxfit_tensor::DType;

use super::Role::{Data, Discrete, Weight};
use super::activation::{gelu, swish};
use super::attention::{lead_of_keys, merge_heads, scores, split_heads};
use super::convolution::conv;
use super::linear::{gemm, transposed_if};
use super::movement::pieces;
use super::normalization::{affine, inverse_rms, rms_norm};
use super::sequence::stack;
use super::{Operator, many, one};
use crate::MICROSOFT_DOMAIN as MICROSOFT;
use crate::trace::{Call, Item};

pub(super) const OPERATORS: &[Operator] = &[
    one("FusedConv", &[Data, Weight, Weight, Data], |n| activate(n, plus(n, conv(n)?, 3)?))
        .of(MICROSOFT)
        .with("activation activation_params auto_pad dilations group kernel_shape pads strides"),
    one("FusedGemm", &[Weight, Weight, Weight], |n| activate(n, gemm(n)?))
        .of(MICROSOFT)
        .with("activation activation_alpha activation_beta activation_gamma alpha beta transA transB"),
    one("FusedMatMul", &[Weight, Weight], fused_matmul)
        .of(MICROSOFT)
        .with("alpha transA transB transBatchA transBatchB"),
    one("Gelu", &[Data], |n| gelu(n.b, n.input(0)?, false)).of(MICROSOFT),
    one("BiasGelu", &[Data, Weight], |n| gelu(n.b, plus(n, n.input(0)?, 1)?, false)).of(MICROSOFT),
    one("FastGelu", &[Data, Weight], |n| gelu(n.b, plus(n, n.input(0)?, 1)?, true)).of(MICROSOFT),
    one("QuickGelu", &[Data], |n| swish(n.b, n.input(0)?, n.float("alpha", 1.702)?)).of(MICROSOFT).with("alpha"),
    one("SimplifiedLayerNormalization", &[Data, Weight], rms_norm).with("axis epsilon stash_type"),
    many("SkipLayerNormalization", &[Data, Data, Weight, Weight, Weight], skip_layer_norm)
        .of(MICROSOFT)
        .with("epsilon"),
    many("SkipSimplifiedLayerNormalization", &[Data, Data, Weight, Weight], skip_rms_norm)
        .of(MICROSOFT)
        .with("epsilon"),
    many(
        "EmbedLayerNormalization",
        &[Discrete, Discrete, Weight, Weight, Weight, Weight, Weight, Discrete, Discrete],
        embed,
    )
    .of(MICROSOFT)
    .with("epsilon mask_index_type"),
    many("Attention", &[Data, Weight, Weight, Discrete, Data, Data], packed_attention).of(MICROSOFT).with(
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale \
         unidirectional",
    ),
    many("MultiHeadAttention", &[Data, Data, Data, Weight, Discrete, Data, Data, Data], multi_head_attention)
        .of(MICROSOFT)
        .with("mask_filter_value num_heads scale unidirectional"),
];

const NORM_EPSILON: f32 = 1e-12;

/// `x` plus an optional input.
fn plus(n: &Call, x: Value, index: usize) -> Result<Value> {
    n.optional(index)?.map_or(Ok(x), |term| n.b.add(x, term))
}

fn activate(n: &Call, x: Value) -> Result<Value> {
    let Some(activation) = n.node.fused_activation() else { return Ok(x) };
    n.tensor_of(n.scope.lower(&activation, vec![x.into()])?.first().unwrap_or(&Item::Nothing))
}

fn fused_matmul(n: &Call) -> Result<Value> {
    let b = n.b;
    let operand = |index, batch_flag, flag| {
        let x = n.input(index)?;
        let x = if n.flag(batch_flag, false)? && b.rank(x) > 2 { b.move_axis(x, 0, b.rank(x) - 2)? } else { x };
        transposed_if(n, x, flag)
    };
    b.mul_scalar(
        b.matmul(operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?)?,
        n.float("alpha", 1.0)?,
    )
}

fn last_axis(n: &Call, x: Value) -> Result<usize> {
    n.axis(-1, n.b.rank(x))
}

fn skip_layer_norm(n: &Call) -> Result<Vec<Value>> {
    let sum = plus(n, n.b.add(n.input(0)?, n.input(1)?)?, 4)?;
    let (normalized, inverse_std) = n.b.normalize(sum, last_axis(n, sum)?, n.float("epsilon", NORM_EPSILON)?)?;
    Ok(vec![affine(n, normalized, 2, n.optional(3)?)?, n.b.mean(sum, &[last_axis(n, sum)?])?, inverse_std, sum])
}

fn skip_rms_norm(n: &Call) -> Result<Vec<Value>> {
    let sum = plus(n, n.b.add(n.input(0)?, n.input(1)?)?, 3)?;
    let inverse = inverse_rms(n.b, sum, last_axis(n, sum)?, n.float("epsilon", NORM_EPSILON)?)?;
    Ok(vec![affine(n, n.b.mul(sum, inverse)?, 2, None)?, n.b.full_like(inverse, 0.0)?, inverse, sum])
}

fn embed(n: &Call) -> Result<Vec<Value>> {
    let (b, tokens) = (n.b, n.input(0)?);
    let [batch, steps] = n.dims(tokens)?;
    let places = n.optional(8)?.map_or_else(|| n.positions(steps, 1, 2), Ok)?;
    let mut sum = b.add(b.gather(n.input(2)?, tokens, 0)?, b.gather(n.input(3)?, places, 0)?)?;
    if let Some(segments) = n.optional(1)? {
        sum = b.add(sum, b.gather(n.input(4)?, segments, 0)?)?;
    }
    let (normalized, _) = b.normalize(sum, 2, n.float("epsilon", NORM_EPSILON)?)?;
    let lengths = match n.optional(7)? {
        Some(mask) => b.reshape(b.sum(b.cast(mask, DType::I32)?, &[1])?, [batch])?,
        None => b.full(DType::I32, [batch], 0.0)?,
    };
    Ok(vec![affine(n, normalized, 5, n.optional(6)?)?, lengths, sum])
}

/// Which keys a query may see, by a mask in any of onnxruntime's forms.
fn visible_keys(n: &Call, mask: Value, batch: usize, keys: usize) -> Result<Value> {
    let (b, mask, places) = (n.b, n.b.cast(mask, DType::I64)?, n.positions(keys, 3, 4)?);
    let bounds = |first| b.reshape(b.narrow(mask, 0, first, batch)?, [batch, 1, 1, 1]);
    match b.shape(mask)[..] {
        [ends] if ends == batch => b.less(places, bounds(0)?),
        [ends_then_starts] if ends_then_starts == 2 * batch => {
            b.and(b.less(places, bounds(0)?)?, b.greater_or_equal(places, bounds(batch)?)?)
        }
        [samples, length] => b.greater(b.reshape(mask, [samples, 1, 1, length])?, b.scalar_like(mask, 0.0)),
        [_, _, _] => b.greater(b.unsqueeze(mask, 1)?, b.scalar_like(mask, 0.0)),
        _ => Err(n.invalid("only a mask of ends, of ends and starts, or with 2 or 3 axes, is supported")),
    }
}

/// Attention of a query, a key and a value in heads, with the mask of keys and the bias of scores at these inputs.
/// The first `past` keys come before the first query.
fn attend(n: &Call, [query, key, value]: [Value; 3], past: usize, mask: usize, bias: usize) -> Result<Value> {
    let b = n.b;
    let mut scores = plus(n, scores(n, query, key)?, bias)?;
    let [batch, _, queries, keys] = n.dims(scores)?;
    if let Some(mask) = n.optional(mask)? {
        let penalty = b.scalar_like(scores, n.float("mask_filter_value", -10000.0)?);
        scores = b.add(scores, b.mask(b.not(visible_keys(n, mask, batch, keys)?)?, penalty)?)?;
    }
    if n.flag("unidirectional", false)? {
        let is_earlier = b.less_or_equal(lead_of_keys(n, queries, keys)?, b.scalar(DType::I64, past as f64))?;
        // onnxruntime hides nothing from the last query, which shows only with more new keys than queries.
        let is_last = b.equal(n.positions(queries, 0, 2)?, b.scalar(DType::I64, queries as f64 - 1.0))?;
        let allowed = b.or(is_earlier, is_last)?;
        scores = b.select(allowed, scores, b.scalar_like(scores, f64::NEG_INFINITY))?;
    }
    merge_heads(n, b.matmul(b.softmax(scores, 3)?, value)?)
}

fn packed_attention(n: &Call) -> Result<Vec<Value>> {
    for setting in ["do_rotary", "past_present_share_buffer"] {
        n.require(!n.flag(setting, false)?, &format!("{setting} = 1 is not supported"))?;
    }
    let (b, heads) = (n.b, n.positive("num_heads", None)?);
    let packed = plus(n, b.matmul(n.input(0)?, n.input(1)?)?, 2)?;
    let [_, _, width] = n.dims(packed)?;
    let widths = n.ints("qkv_hidden_sizes")?.map_or(Ok(vec![width / 3; 3]), |widths| n.sizes(widths))?;
    n.require(widths.len() == 3, "qkv_hidden_sizes needs three sizes")?;
    let (parts, cache) = (pieces(n, packed, 2, &widths)?, n.optional(4)?);
    let with_past = |part: usize| {
        let new = split_heads(n, parts[part], heads)?;
        cache.map_or(Ok(new), |cache| b.concat(&[b.squeeze(b.narrow(cache, 0, part - 1, 1)?, &[0])?, new], 2))
    };
    let (query, key, value) = (split_heads(n, parts[0], heads)?, with_past(1)?, with_past(2)?);
    let mut outputs = vec![attend(n, [query, key, value], b.shape(key)[2] - b.shape(query)[2], 3, 5)?];
    if n.wants(1) {
        outputs.push(stack(n, &[key, value], 0)?);
    }
    Ok(outputs)
}

fn multi_head_attention(n: &Call) -> Result<Vec<Value>> {
    let (b, heads, given) = (n.b, n.positive("num_heads", None)?, n.inputs::<3>()?);
    let [_, _, width] = n.dims(given[0])?;
    let in_heads = |index: usize| {
        // Keys and values that are in heads already come from a cache, and have their bias.
        let (x, 3) = (given[index], b.rank(given[index])) else { return Ok(given[index]) };
        let bias = n.optional(3)?.map(|bias| b.narrow(bias, 0, index * width, b.shape(x)[2])).transpose()?;
        split_heads(n, bias.map_or(Ok(x), |bias| b.add(x, bias))?, heads)
    };
    let with_past = |index: usize| {
        let new = in_heads(index)?;
        n.optional(5 + index)?.map_or(Ok(new), |past| b.concat(&[past, new], 2))
    };
    let (query, key, value) = (in_heads(0)?, with_past(1)?, with_past(2)?);
    let past = n.dims::<4>(key)?[2].saturating_sub(n.dims::<4>(in_heads(1)?)?[2]);
    Ok(vec![attend(n, [query, key, value], past, 4, 5)?, key, value])
}
