//! Experimental operators that left ONNX with opset 10. Old files hold them, and onnxruntime still runs them.

use onnxfit_graph::{Result, Value};

use super::Role::{Data, Static};
use super::movement::slice;
use super::{Operator, one};
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Affine", &[Data], |n| {
        n.b.add_scalar(n.b.mul_scalar(n.input(0)?, n.float("alpha", 1.0)?)?, n.float("beta", 0.0)?)
    })
    .with("alpha beta"),
    one("Crop", &[Data], crop).with("border scale"),
    one("DynamicSlice", &[Data, Static, Static, Static], slice),
    one("ImageScaler", &[Data], scale_image).with("bias scale"),
    one("ParametricSoftplus", &[Data], |n| stretched(n, |x| n.b.softplus(x))).with("alpha beta"),
    one("Scale", &[Data], |n| n.b.mul_scalar(n.input(0)?, n.float("scale", 1.0)?)).with("scale"),
    one("ScaledTanh", &[Data], |n| stretched(n, |x| n.b.tanh(x))).with("alpha beta"),
];

/// `alpha * function(beta * x)`.
fn stretched(n: &Call, function: impl Fn(Value) -> Result<Value>) -> Result<Value> {
    n.b.mul_scalar(function(n.b.mul_scalar(n.input(0)?, n.float("beta", 1.0)?)?)?, n.float("alpha", 1.0)?)
}

fn scale_image(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let scaled = b.mul_scalar(x, n.float("scale", 1.0)?)?;
    match n.floats("bias")?.unwrap_or_default() {
        [] => Ok(scaled),
        bias => b.add_bias(scaled, n.table(b.dtype(x), &[bias.len()], |channel| bias[channel].into())?),
    }
}

fn crop(n: &Call) -> Result<Value> {
    let x = n.input(0)?;
    let [batch, channels, height, width] = n.dims(x)?;
    let [left, top, right, bottom] = n.sizes(n.required("border", n.ints("border")?)?)?[..] else {
        return Err(n.invalid("border needs four sizes"));
    };
    let kept = match n.sizes(n.ints("scale")?.unwrap_or_default())?[..] {
        [] => height.checked_sub(top + bottom).zip(width.checked_sub(left + right)),
        [rows, columns] => Some((rows, columns)),
        _ => return Err(n.invalid("scale needs a height and a width")),
    };
    let (rows, columns) = kept.ok_or_else(|| n.invalid("the border is larger than the image"))?;
    n.b.slice(x, &[0, 0, top, left], &[1; 4], &[batch, channels, rows, columns])
}
