//! The layers of transformers, spelled out as exporters do, which the fused kernels take over.

use onnxfit_graph::{IGNORED_TARGET, Result, Unary, Value};
use onnxfit_tensor::Tensor;

use crate::harness::{Case, check};

/// `[batch, heads, steps, width]`, lying as a projection leaves it or as a cache does.
fn in_heads(case: &Case, [batch, heads, steps, width]: [usize; 4]) -> Result<Value> {
    match case.int(0..=3) {
        0 => case.input(&[batch, heads, steps, width]),
        1 => case.b.matrix_transpose(case.input(&[batch, heads, width, steps])?),
        _ => case.b.transpose(case.input(&[batch, steps, heads, width])?, [0, 2, 1, 3]),
    }
}

/// Which keys each query sees: those up to its own, within a window, that are not padding. Some queries may see none.
fn visible(case: &Case, [batch, queries, keys]: [usize; 3], sees_some: bool) -> Result<Value> {
    let rows = case.pick(&[1, queries, queries]);
    let (starts, window) = ([0, case.int(0..=keys - 1), keys], case.pick(&[5, 40, keys]));
    let is_seen = |at: usize| {
        let (sample, key) = (at / keys / rows, at % keys);
        let own = (at / keys % rows + keys).saturating_sub(rows).min(keys - 1);
        key <= own && own < key + window && key >= starts[sample % 3] || sees_some && key == own
    };
    case.feed(Tensor::from_fn([batch, 1, rows, keys], is_seen))
}

#[test]
fn attention() {
    check(96, |case| {
        let b = &case.b;
        let [batch, key_heads, group] = [case.int(1..=3), case.int(1..=2), case.pick(&[1, 1, 3])];
        let [queries, keys] = case.pick(&[[1, 1], [1, 70], [5, 5], [16, 16], [17, 33], [50, 50], [100, 100], [3, 300]]);
        let [width, value_width] = case.pick(&[[2, 3], [8, 8], [16, 16], [20, 7], [32, 32], [70, 80]]);
        let [batch, key_heads] = if queries * width > 1000 { [batch.min(2), 1] } else { [batch, key_heads] };
        let heads = key_heads * group;
        let repeated = |width| {
            let own = b.unsqueeze(in_heads(case, [batch, key_heads, keys, width])?, 2)?;
            b.reshape(b.broadcast(own, [batch, key_heads, group, keys, width])?, [batch, heads, keys, width])
        };
        let (query, key) = (in_heads(case, [batch, heads, queries, width])?, b.matrix_transpose(repeated(width)?)?);
        let mut scores = match case.coin() {
            true => b.div(b.matmul(query, key)?, b.sqrt(b.scalar_like(query, width as f64))?)?,
            false => b.matmul(b.mul_scalar(query, 0.5)?, b.mul_scalar(key, 0.75)?)?,
        };
        let (zero, fill) = (b.scalar_like(scores, 0.0), case.pick(&[f32::MIN.into(), f64::NEG_INFINITY, -1e12]));
        let is_guarded = case.coin();
        if case.int(0..=3) == 0 {
            scores = b.add(scores, b.constant(case.tensor(&[heads, queries, case.pick(&[1, keys])])))?;
        }
        let seen = visible(case, [batch, queries, keys], fill.is_infinite() && !is_guarded)?;
        match case.int(0..=3) {
            0 => {}
            1 => scores = b.select(seen, scores, b.scalar_like(scores, fill))?,
            _ => scores = b.add(b.select(seen, zero, b.scalar_like(scores, fill))?, scores)?,
        }
        let mut weights = b.softmax(scores, 3)?;
        if is_guarded {
            weights = b.select(b.unary(Unary::IsNan, weights)?, zero, weights)?;
        }
        if case.int(0..=2) == 0 {
            let [key, first] = [7i64, 3].map(|number| case.feed(Tensor::scalar(number)));
            weights = b.dropout(weights, 0.25, key?, 1, first?)?.0;
        }
        b.matmul(weights, repeated(value_width)?)
    });
}

#[test]
fn rms_norm_and_rotary_positions() {
    check(24, |case| {
        let (b, half) = (&case.b, case.pick(&[1, 5, 16, 20]));
        let [batch, heads, steps] = [case.int(1..=3), case.int(1..=3), case.pick(&[1, 7, 90])];
        let x = in_heads(case, [batch, heads, steps, 2 * half])?;
        let root = b.sqrt(b.add_scalar(b.mean(b.square(x)?, &[3])?, 0.1)?)?;
        let x = match case.int(0..=2) {
            0 => b.div(x, root)?,
            1 => b.mul(b.reciprocal(root)?, x)?,
            _ => x,
        };
        let table = || b.constant(case.tensor(&[case.pick(&[1, batch]), 1, steps, 2 * half]));
        let turned = b.concat(&[b.neg(b.narrow(x, 3, half, half)?)?, b.narrow(x, 3, 0, half)?], 3)?;
        b.add(b.mul(x, table())?, b.mul(turned, table())?)
    });
}

#[test]
fn low_rank_adapters() {
    check(8, |case| {
        let (b, rank, x) = (&case.b, case.pick(&[1, 8, 16]), case.input(&[2, 19, 40])?);
        let adapted = b.matmul(b.matmul(x, case.weight(&[40, rank])?)?, case.weight(&[rank, 70])?)?;
        b.add(b.matmul(x, b.constant(case.tensor(&[40, 70])))?, b.mul_scalar(adapted, 2.0)?)
    });
}

#[test]
fn the_loss_of_a_large_vocabulary() {
    check(5, |case| {
        let (b, width, classes, steps) = (&case.b, case.pick(&[33, 40]), case.pick(&[4096, 4099]), 257);
        let (mut hidden, is_tied) = (case.input(&[2, steps + 1, width])?, case.coin());
        let weights = if is_tied {
            let table = case.any_weight(&[classes, width])?;
            let tokens = case.feed(Tensor::from_fn([2, steps + 1], |at| at as i64))?;
            hidden = b.add(hidden, b.gather(table, tokens, 0)?)?;
            b.matrix_transpose(table)?
        } else {
            case.any_weight(&[width, classes])?
        };
        let mut logits = b.matmul(hidden, weights)?;
        if case.coin() {
            logits = b.add(logits, case.weight(&[classes])?)?;
        }
        let label = |_| if case.int(0..=9) == 0 { IGNORED_TARGET } else { case.int(0..=classes - 1) as i64 };
        let target = case.feed(Tensor::from_fn([2, steps], label))?;
        b.cross_entropy(b.narrow(logits, 1, 0, steps)?, target, 2, case.pick(&[0.0, 0.1]))
    });
}
