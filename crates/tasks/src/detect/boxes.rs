//! Boxes in a graph. Each lies along a tensor's last axis.

use onnxfit_graph::{Builder, Result, Unary, Value};

/// The two halves of the last axis: a box's corners or its centre and sides, or a point's x and y.
pub(crate) fn halves(b: &Builder, x: Value) -> Result<[Value; 2]> {
    let axis = b.rank(x) - 1;
    let half = b.shape(x)[axis] / 2;
    Ok([b.narrow(x, axis, 0, half)?, b.narrow(x, axis, half, half)?])
}

/// The corners of boxes with these centres and sides.
pub(super) fn around(b: &Builder, centres: Value, sides: Value) -> Result<Value> {
    let reach = b.mul_scalar(sides, 0.5)?;
    b.concat(&[b.sub(centres, reach)?, b.add(centres, reach)?], b.rank(centres) - 1)
}

/// One minus the generalised IoU of each pair of boxes, of which the `wanted` one must have an area.
pub(super) fn overlap_loss(b: &Builder, predicted: Value, wanted: Value) -> Result<Value> {
    let area = |low: Value, high: Value| {
        let [width, height] = halves(b, b.relu(b.sub(high, low)?)?)?;
        b.mul(width, height)
    };
    let ([low, high], [true_low, true_high]) = (halves(b, predicted)?, halves(b, wanted)?);
    let shared = area(b.max(low, true_low)?, b.min(high, true_high)?)?;
    let union = b.sub(b.add(area(low, high)?, area(true_low, true_high)?)?, shared)?;
    let hull = area(b.min(low, true_low)?, b.max(high, true_high)?)?;
    b.sub(b.scalar_like(hull, 2.0), b.add(b.div(shared, union)?, b.div(union, hull)?)?)
}

/// One minus the complete IoU of each pair of boxes. No gradient passes the weight of the shapes' term.
pub(super) fn complete_overlap_loss(b: &Builder, predicted: Value, wanted: Value) -> Result<Value> {
    const EPSILON: f64 = 1e-7;
    let ([low, high], [true_low, true_high]) = (halves(b, predicted)?, halves(b, wanted)?);
    let area_and_angle = |low: Value, high: Value| -> Result<[Value; 2]> {
        let [width, height] = halves(b, b.sub(high, low)?)?;
        let height = b.add_scalar(height, EPSILON)?;
        Ok([b.mul(width, height)?, b.unary(Unary::Atan, b.div(width, height)?)?])
    };
    let squared_length = |x: Value| b.sum(b.square(x)?, &[b.rank(x) - 1]);
    let ([area, angle], [true_area, true_angle]) = (area_and_angle(low, high)?, area_and_angle(true_low, true_high)?);
    let [width, height] = halves(b, b.relu(b.sub(b.min(high, true_high)?, b.max(low, true_low)?)?)?)?;
    let shared = b.mul(width, height)?;
    let iou = b.div(shared, b.add_scalar(b.sub(b.add(area, true_area)?, shared)?, EPSILON)?)?;
    let missed = b.sub(b.scalar_like(iou, 1.0), iou)?;

    let diagonal = b.add_scalar(squared_length(b.sub(b.max(high, true_high)?, b.min(low, true_low)?)?)?, EPSILON)?;
    let shift = b.mul_scalar(squared_length(b.sub(b.add(true_low, true_high)?, b.add(low, high)?)?)?, 0.25)?;
    let shape = b.square(b.mul_scalar(b.sub(true_angle, angle)?, std::f64::consts::FRAC_2_PI)?)?;
    let weight = b.stop_gradient(b.div(shape, b.max(b.add(missed, shape)?, b.scalar_like(shape, EPSILON))?)?)?;
    b.add(b.add(missed, b.div(shift, diagonal)?)?, b.mul(shape, weight)?)
}
