//! Boxes in a graph. Each lies along a tensor's last axis.

use onnxfit_graph::{Builder, Result, Value};

/// The two halves of the last axis: a box's corners or its centre and sides, or a point's x and y.
pub(super) fn halves(b: &Builder, x: Value) -> Result<[Value; 2]> {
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
