//! Slicing, joining and padding.

use onnxfit_graph::{Result, Value};
use onnxfit_tensor::DType;

use super::Role::{Data, Setting, Static};
use super::{Operator, many, one};
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Slice", &[Data, Static, Static, Static, Static], slice).with("axes ends starts"),
    one("Concat", &[Data], concat).variadic().with("axis"),
    many("Split", &[Data, Static], split).with("axis num_outputs split"),
    one("Pad", &[Data, Static, Setting, Static], pad).with("mode pads value"),
    one("CenterCropPad", &[Data, Static], center_crop_pad).with("axes"),
    one("Trilu", &[Data, Setting], triangle).with("upper"),
];

/// The axes in an attribute or input named `axes`, or else the first `count`.
fn axes_or_first(n: &Call, index: usize, count: usize, rank: usize) -> Result<Vec<usize>> {
    let axes = n.ints_or_input("axes", index)?.unwrap_or_else(|| (0..count as i64).collect());
    n.require(axes.len() == count, &format!("expected {count} axes, got {}", axes.len()))?;
    n.axes(&axes, rank)
}

pub(super) fn slice(n: &Call) -> Result<Value> {
    let x = n.input(0)?;
    let firsts = n.required("starts", n.ints_or_input("starts", 1)?)?;
    let ends = n.required("ends", n.ints_or_input("ends", 2)?)?;
    let strides = n.ints_or_input("steps", 4)?.unwrap_or_else(|| vec![1; firsts.len()]);
    n.require(ends.len() == firsts.len() && strides.len() == firsts.len(), "starts, ends and steps differ in length")?;
    n.require(!strides.contains(&0), "a step is 0")?;
    let mut shape = n.b.shape(x);
    let (mut starts, mut steps) = (vec![0; shape.len()], vec![1; shape.len()]);
    for (index, axis) in axes_or_first(n, 3, firsts.len(), shape.len())?.into_iter().enumerate() {
        let (size, step) = (shape[axis] as i64, strides[index]);
        let place = |place: i64, low: i64, high: i64| if place < 0 { place + size } else { place }.max(low).min(high);
        let (start, distance) = if step > 0 {
            let start = place(firsts[index], 0, size);
            (start, place(ends[index], 0, size) - start)
        } else {
            let start = place(firsts[index], 0, size - 1);
            (start, start - place(ends[index], -1, size - 1))
        };
        shape[axis] = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        starts[axis] = if shape[axis] > 0 { start as usize } else { 0 };
        steps[axis] = if shape[axis] > 1 { step as isize } else { 1 };
    }
    n.b.slice(x, &starts, &steps, &shape)
}

fn concat(n: &Call) -> Result<Value> {
    let mut parts = n.all_inputs()?;
    // PyTorch lets an empty vector join tensors of any rank, and exports it as it is.
    if parts.iter().any(|&part| n.b.shape(part) != [0]) {
        parts.retain(|&part| n.b.shape(part) != [0]);
    }
    n.b.concat(&parts, n.axis(n.required("axis", n.optional_int("axis")?)?, n.b.rank(parts[0]))?)
}

pub(super) fn pieces(n: &Call, x: Value, axis: usize, sizes: &[usize]) -> Result<Vec<Value>> {
    let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
    n.require(total == Some(n.b.shape(x)[axis]), "the parts do not add up to the size of the axis")?;
    let mut end = 0;
    let piece = |&size: &usize| {
        n.scope.step()?;
        end += size;
        n.b.narrow(x, axis, end - size, size)
    };
    sizes.iter().map(piece).collect()
}

fn split(n: &Call) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let (axis, count) = (n.axis_of(x, 0)?, n.node.output.len().max(1));
    n.require(n.int("num_outputs", count as i64)? == count as i64, "num_outputs is not the number of outputs")?;
    let size = n.b.shape(x)[axis];
    let even = size.div_ceil(count);
    let sizes = match n.ints_or_input("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => n.sizes(&sizes)?,
        None => (0..count).map(|part| size.saturating_sub(part * even).min(even)).collect(),
    };
    pieces(n, x, axis, &sizes)
}

/// Maps a place outside `0..size` to the one that padding copies there.
type Source = fn(place: i64, size: i64) -> i64;

fn reflect(place: i64, size: i64) -> i64 {
    let period = (2 * size - 2).max(1);
    place.rem_euclid(period).min(period - place.rem_euclid(period))
}

/// Pads each axis by `[before, after]`, where a negative amount crops.
fn crop_and_pad(
    n: &Call,
    mut x: Value,
    amounts: &[[i64; 2]],
    source: Option<Source>,
    fill: Option<Value>,
) -> Result<Value> {
    let b = n.b;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for (axis, &[front, back]) in amounts.iter().enumerate() {
        let (front, size) = (i128::from(front), b.shape(x)[axis] as i128);
        let total = front + size + i128::from(back);
        n.require((0..=i64::MAX.into()).contains(&total), "the pads crop more than there is, or are too large")?;
        let (start, end) = (front.clamp(0, total), (front + size).clamp(0, total));
        x = b.narrow(x, axis, (-front).clamp(0, size) as usize, (end - start) as usize)?;
        before.push(start as usize);
        after.push((total - end) as usize);
    }
    if let Some(source) = source {
        for axis in (0..amounts.len()).filter(|&axis| before[axis] + after[axis] > 0) {
            let size = b.shape(x)[axis];
            n.require(size > 0, "an empty axis has nothing to copy into its padding")?;
            let padded = size.saturating_add(before[axis] + after[axis]);
            x = b.gather(
                x,
                n.indices(&[padded], |place| source(place as i64 - before[axis] as i64, size as i64))?,
                axis,
            )?;
        }
        return Ok(x);
    }
    let padded = b.pad(x, &before, &after)?;
    match fill.filter(|&fill| b.constant_scalar(fill) != Some(0.0)) {
        Some(fill) => {
            b.select(b.pad(b.full(DType::Bool, b.shape(x), 1.0)?, &before, &after)?, padded, b.reshape(fill, [])?)
        }
        None => Ok(padded),
    }
}

fn pad(n: &Call) -> Result<Value> {
    let (b, x, pads) = (n.b, n.input(0)?, n.required("pads", n.ints_or_input("pads", 1)?)?);
    let count = if n.optional(3)?.is_some() { pads.len() / 2 } else { b.rank(x) };
    n.require(pads.len() == 2 * count, "each axis needs two pads")?;
    let mut amounts = vec![[0, 0]; b.rank(x)];
    for (index, axis) in axes_or_first(n, 3, count, b.rank(x))?.into_iter().enumerate() {
        amounts[axis] = [pads[index], pads[count + index]];
    }
    let modes: [(_, Option<Source>); 4] = [
        ("constant", None),
        ("edge", Some(|place, size| place.clamp(0, size - 1))),
        ("reflect", Some(reflect)),
        ("wrap", Some(i64::rem_euclid)),
    ];
    let fill = n
        .optional(2)?
        .filter(|&fill| b.count(fill) > 0)
        .or(n.optional_float("value")?.map(|value| b.scalar_like(x, value)));
    crop_and_pad(n, x, &amounts, n.choice("mode", &modes)?, fill)
}

fn center_crop_pad(n: &Call) -> Result<Value> {
    let (x, wanted) = (n.input(0)?, n.sizes(&n.known_ints(1)?)?);
    let shape = n.b.shape(x);
    let mut amounts = vec![[0, 0]; shape.len()];
    for (axis, size) in axes_or_first(n, 2, wanted.len(), shape.len())?.into_iter().zip(&wanted) {
        let total = *size as i64 - shape[axis] as i64;
        amounts[axis] = [total / 2, total - total / 2];
    }
    crop_and_pad(n, x, &amounts, None, None)
}

fn triangle(n: &Call) -> Result<Value> {
    let (b, x) = (n.b, n.input(0)?);
    let shape = n.shape_from(x, 2)?;
    let (rows, columns) = (n.positions(shape[shape.len() - 2], 0, 2)?, n.positions(shape[shape.len() - 1], 1, 2)?);
    let offset = n.optional(1)?.map_or(Ok(b.scalar_like(rows, 0.0)), |offset| b.reshape(offset, []))?;
    let diagonal = b.sub(columns, rows)?;
    b.mask(
        if n.flag("upper", true)? { b.greater_or_equal(diagonal, offset)? } else { b.less_or_equal(diagonal, offset)? },
        x,
    )
}
