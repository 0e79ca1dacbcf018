//! Normalisation layers.

use onnxfit_graph::{BatchNormUpdate, Builder, Op, Result, RunningStatistics, Value, Window};
use onnxfit_tensor::DType;

use super::Role::{Data, Statistic, Weight};
use super::convolution::lp_norm;
use super::{Operator, many, one};
use crate::Mode;
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", &[Data, Weight, Weight, Statistic, Statistic], batch_norm)
        .with("epsilon momentum spatial training_mode"),
    many("LayerNormalization", &[Data, Weight, Weight], layer_norm).with("axis epsilon stash_type"),
    one("RMSNormalization", &[Data, Weight], rms_norm).with("axis epsilon stash_type"),
    one("InstanceNormalization", &[Data, Weight, Weight], |n| group_norm(n, n.shape_from(n.input(0)?, 2)?[1]))
        .with("epsilon"),
    one("GroupNormalization", &[Data, Weight, Weight], |n| group_norm(n, n.positive("num_groups", None)?))
        .with("epsilon num_groups stash_type"),
    one("LpNormalization", &[Data], lp_normalize).with("axis p"),
    one("MeanVarianceNormalization", &[Data], mean_variance).with("axes epsilon"),
    one("LRN", &[Data], local_response).with("alpha beta bias size"),
];

fn batch_norm(n: &Call) -> Result<Vec<Value>> {
    let (b, [x, scale, bias, mean, variance]) = (n.b, n.inputs()?);
    let shape = n.shape_from(x, 1)?;
    // `spatial = 0` asks for statistics of each element. MXNet writes it beside those of each channel too.
    let is_per_element = !n.flag("spatial", true)? && b.rank(scale) > 1;
    let x = if is_per_element || shape.len() == 1 { b.reshape(x, [shape[0], shape[1..].iter().product()])? } else { x };
    let like_x = |value| b.cast(b.reshape(value, [b.count(value)])?, b.dtype(x));
    let (scale, bias) = (like_x(scale)?, like_x(bias)?);
    let running = RunningStatistics { mean: like_x(mean)?, variance: like_x(variance)? };
    let (eps, momentum) = (n.float("epsilon", 1e-5)?, n.float("momentum", 0.9)?);

    let options = n.scope.options();
    let parameter = |value| if let Op::Parameter(name) = b.producer(value).op { Some(name) } else { None };
    let is_frozen = [n.node.label(), &n.node.input[3]].iter().any(|&name| options.frozen_norms.contains(name));
    let updated = parameter(mean).zip(parameter(variance)).filter(|_| options.mode == Mode::Training && !is_frozen);
    let written_for_training = if n.opset >= 14 { n.flag("training_mode", false)? } else { n.wants(1) };
    // A layer that tracks no statistics, or standardises a weight, is exported with computed ones that only fill in.
    let has_statistics = b.producer(mean).op.is_leaf();
    let is_as_written = options.mode == Mode::AsWritten || !has_statistics;

    let (y, next) = if updated.is_some() || (is_as_written && written_for_training) {
        b.batch_norm_training(x, scale, bias, running, eps, BatchNormUpdate { momentum, unbiased: updated.is_some() })?
    } else {
        (b.batch_norm_inference(x, scale, bias, running, eps)?, running)
    };
    let as_stored = |new, old| b.cast(b.reshape(new, b.shape(old))?, b.dtype(old));
    let (next_mean, next_variance) = (as_stored(next.mean, mean)?, as_stored(next.variance, variance)?);
    if let Some((mean_name, variance_name)) = updated.filter(|_| !options.keeps_statistics) {
        // A batch that is not finite updates no weight, and must not spoil the statistics for good either.
        let is_finite = b.is_finite(next_variance)?;
        b.update(&mean_name, b.select(b.reshape(is_finite, b.shape(mean))?, next_mean, mean)?)?;
        b.update(&variance_name, b.select(is_finite, next_variance, variance)?)?;
    }
    let mut outputs = vec![b.reshape(y, shape)?, next_mean, next_variance];
    if n.wants(3) || n.wants(4) {
        outputs.extend(&b.apply(Op::BatchNorm { eps }, &[x, scale, bias])?[1..]);
    }
    Ok(outputs)
}

/// `x * scale + bias`, where the scale is the input at this position.
pub(super) fn affine(n: &Call, x: Value, scale: usize, bias: Option<Value>) -> Result<Value> {
    let b = n.b;
    let scaled = b.mul(x, b.cast(n.input(scale)?, b.dtype(x))?)?;
    let y = bias.map_or(Ok(scaled), |bias| b.add(scaled, b.cast(bias, b.dtype(x))?))?;
    n.require(b.shape(y) == b.shape(x), "the scale or the bias is larger than the input")?;
    Ok(y)
}

fn layer_norm(n: &Call) -> Result<Vec<Value>> {
    let (b, x) = (n.b, n.input(0)?);
    let axis = n.axis_of(x, -1)?;
    let (normalized, inverse_std) = b.normalize(x, axis, n.float("epsilon", 1e-5)?)?;
    let mut outputs = vec![affine(n, normalized, 1, n.optional(2)?)?];
    if n.node.output.len() > 1 {
        let stash = n.dtype("stash_type", Some(DType::F32))?;
        outputs.extend([b.cast(b.mean(x, &Vec::from_iter(axis..b.rank(x)))?, stash)?, b.cast(inverse_std, stash)?]);
    }
    Ok(outputs)
}

/// The inverse root mean square over the axes from `axis` on.
pub(super) fn inverse_rms(b: &Builder, x: Value, axis: usize, eps: f64) -> Result<Value> {
    b.reciprocal(b.sqrt(b.add_scalar(b.mean(b.square(x)?, &Vec::from_iter(axis..b.rank(x)))?, eps)?)?)
}

pub(super) fn rms_norm(n: &Call) -> Result<Value> {
    let x = n.input(0)?;
    affine(n, n.b.mul(x, inverse_rms(n.b, x, n.axis_of(x, -1)?, n.float("epsilon", 1e-5)?)?)?, 1, None)
}

fn group_norm(n: &Call, groups: usize) -> Result<Value> {
    let (b, [x, scale, bias]) = (n.b, n.inputs()?);
    let normalized = b.group_normalize(x, groups, n.float("epsilon", 1e-5)?)?;
    let channels = b.shape(x)[1];
    // Opset 18 has one scale and one bias per group.
    let per_channel = |values| match b.count(values) {
        count if count == groups && count != channels => {
            b.per_channel(b.broadcast(b.reshape(values, [groups, 1])?, [groups, channels / groups])?, x)
        }
        _ => b.per_channel(values, x),
    };
    b.add(b.mul(normalized, per_channel(scale)?)?, per_channel(bias)?)
}

fn lp_normalize(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let axis = n.axis_of(x, -1)?;
    let norm = lp_norm(b, x, n.positive("p", Some(2))? as i64, |powers| b.sum(powers, &[axis]))?;
    b.div(x, b.select(b.equal(norm, b.scalar_like(x, 0.0))?, b.scalar_like(x, 1.0), norm)?)
}

fn mean_variance(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let axes = n.axes(n.ints("axes")?.unwrap_or(&[0, 2, 3]), b.rank(x))?;
    let centred = b.sub(x, b.mean(x, &axes)?)?;
    b.div(centred, b.add_scalar(b.sqrt(b.mean(b.square(centred)?, &axes)?)?, n.float("epsilon", 1e-9)?)?)
}

fn local_response(n: &Call) -> Result<Value> {
    let (b, x, size) = (n.b, n.input(0)?, n.positive("size", None)?);
    let shape = n.shape_from(x, 2)?;
    // With the channels as a spatial axis, the sum over neighbouring channels is a pooling.
    let squares = b.reshape(b.square(x)?, [shape[0], 1, shape[1], shape[2..].iter().product()])?;
    let window = Window { pads_begin: vec![(size - 1) / 2, 0], pads_end: vec![size / 2, 0], ..Window::new([size, 1]) };
    let sums = b.reshape(b.sum_pool(squares, window)?, shape)?;
    let base = b.add_scalar(b.mul_scalar(sums, n.float("alpha", 1e-4)? / size as f64)?, n.float("bias", 1.0)?)?;
    b.mul(x, b.pow(base, b.scalar_like(x, -n.float("beta", 0.75)?))?)
}
