//! Reading images at fractional places that a tensor gives.

use onnxfit_graph::{Binary, Builder, Op, Reduce, Result, RoiGrid, Value};
use onnxfit_tensor::{DType, shape};

use super::Role::{Data, Discrete, Setting, Static, Weight};
use super::activation::clamp;
use super::convolution::{declared_window, with_bias};
use super::{Operator, one};
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("GridSample", &[Data, Data], grid_sample).with("align_corners mode padding_mode"),
    one("AffineGrid", &[Data, Static], affine_grid).with("align_corners"),
    one("RoiAlign", &[Data, Setting, Discrete], roi_align)
        .with("coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"),
    one("DeformConv", &[Data, Weight, Data, Weight, Data], deform_conv)
        .with("dilations group kernel_shape offset_group pads strides"),
];

/// With more, the corners of a cubic cell would be too many.
const MAX_SPATIAL_AXES: usize = 4;

/// One of the pixels along an axis that a sample draws on.
#[derive(Clone, Copy)]
struct Tap {
    /// A whole number in a float.
    place: Value,
    weight: Value,
}

fn linear_taps(b: &Builder, place: Value) -> Result<Vec<Tap>> {
    let low = b.floor(place)?;
    let fraction = b.sub(place, low)?;
    let rest = b.sub(b.scalar_like(place, 1.0), fraction)?;
    Ok(vec![Tap { place: low, weight: rest }, Tap { place: b.add_scalar(low, 1.0)?, weight: fraction }])
}

fn nearest_taps(b: &Builder, place: Value) -> Result<Vec<Tap>> {
    Ok(vec![Tap { place: b.round(place)?, weight: b.scalar_like(place, 1.0) }])
}

fn cubic_taps(b: &Builder, place: Value) -> Result<Vec<Tap>> {
    // Keys' kernel with a = -0.75 at each of the four neighbours, as polynomials in the fraction.
    const POLYNOMIALS: [[f64; 4]; 4] =
        [[-0.75, 1.5, -0.75, 0.0], [1.25, -2.25, 0.0, 1.0], [-1.25, 1.5, 0.75, 0.0], [0.75, -0.75, 0.0, 0.0]];
    let low = b.floor(place)?;
    let fraction = b.sub(place, low)?;
    let tap = |([first, rest @ ..], offset): ([f64; 4], i32)| {
        let weight = rest
            .iter()
            .try_fold(b.scalar_like(place, first), |sum, &next| b.add_scalar(b.mul(sum, fraction)?, next))?;
        Ok(Tap { place: b.add_scalar(low, offset.into())?, weight })
    };
    POLYNOMIALS.into_iter().zip(-1..).map(tap).collect()
}

/// What lies outside an image.
#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    /// Mirrored about the centres of the edge pixels, or else about their outer sides.
    Reflection {
        about_centres: bool,
    },
}

impl Tap {
    /// Gives the int64 place, within `size`, that the tap reads, and its weight.
    fn resolve(self, b: &Builder, size: usize, outside: Outside) -> Result<(Value, Value)> {
        let (mut place, last) = (b.cast(self.place, DType::I64)?, size as f64 - 1.0);
        if let Outside::Reflection { about_centres } = outside {
            let period = if about_centres { (2.0 * last).max(1.0) } else { 2.0 * size as f64 };
            place = b.binary(Binary::Mod, place, b.scalar_like(place, period))?;
            place = b.min(place, b.sub(b.scalar_like(place, period - f64::from(!about_centres)), place)?)?;
        }
        let inside = clamp(b, place, 0.0, last)?;
        let weight =
            if matches!(outside, Outside::Zeros) { b.mask(b.equal(inside, place)?, self.weight)? } else { self.weight };
        Ok((inside, weight))
    }
}

/// Reads `[images, channels, ...]` at the taps of each spatial axis, which broadcast with the int64 `image` numbers.
/// The weighted corners of each cell are joined by `combine`. Channels come last in the result.
fn sample(n: &Call, x: Value, image: Value, taps: &[Vec<Tap>], outside: Outside, combine: Binary) -> Result<Value> {
    let (b, shape) = (n.b, n.b.shape(x));
    let pixels = shape[0] * shape[2..].iter().product::<usize>();
    let rows = b.reshape(b.move_axis(x, 1, shape.len() - 1)?, [pixels, shape[1]])?;
    let mut corners = vec![(image, None)];
    for (taps, &size) in taps.iter().zip(&shape[2..]) {
        let mut next = Vec::new();
        for tap in taps {
            let (place, weight) = tap.resolve(b, size, outside)?;
            for &(row, so_far) in &corners {
                let weight = Option::map_or(so_far, Ok(weight), |so_far| b.mul(so_far, weight))?;
                next.push((b.add(b.mul_scalar(row, size as f64)?, place)?, Some(weight)));
            }
        }
        corners = next;
    }
    let term = |&(row, weight): &(Value, Option<Value>)| {
        let read = b.gather(rows, row, 0)?;
        weight.map_or(Ok(read), |weight| b.mul(read, b.unsqueeze(b.cast(weight, b.dtype(x))?, b.rank(weight))?))
    };
    corners[1..].iter().try_fold(term(&corners[0])?, |total, corner| b.binary(combine, total, term(corner)?))
}

fn grid_sample(n: &Call) -> Result<Value> {
    let (b, [x, grid], aligned) = (n.b, n.inputs()?, n.flag("align_corners", false)?);
    let shape = n.shape_from(x, 3)?;
    let (rank, axes) = (shape.len(), shape.len() - 2);
    n.require(axes <= MAX_SPATIAL_AXES, "the input has too many axes")?;
    n.require(
        b.rank(grid) == rank && b.shape(grid)[rank - 1] == axes && b.shape(grid)[0] == shape[0],
        "the grid does not fit the input",
    )?;
    type Filter = fn(&Builder, Value) -> Result<Vec<Tap>>;
    let filters: [(_, Filter); 5] = [
        ("linear", linear_taps),
        ("bilinear", linear_taps),
        ("nearest", nearest_taps),
        ("cubic", cubic_taps),
        ("bicubic", cubic_taps),
    ];
    let filter = n.choice("mode", &filters)?;
    let paddings = [
        ("zeros", Outside::Zeros),
        ("border", Outside::Border),
        ("reflection", Outside::Reflection { about_centres: aligned }),
    ];
    let taps = |axis: usize| {
        // The grid lists the fastest axis first.
        let from_edge = b.add_scalar(b.squeeze(b.narrow(grid, rank - 1, axes - 1 - axis, 1)?, &[rank - 1])?, 1.0)?;
        let (extent, shift) =
            if aligned { (shape[axis + 2] as f64 - 1.0, 0.0) } else { (shape[axis + 2] as f64, -0.5) };
        filter(b, b.add_scalar(b.mul_scalar(from_edge, extent / 2.0)?, shift)?)
    };
    let taps = (0..axes).map(taps).collect::<Result<Vec<_>>>()?;
    let source = if b.dtype(x).is_float() { x } else { b.cast(x, DType::F64)? };
    let y = sample(
        n,
        source,
        n.positions(shape[0], 0, rank - 1)?,
        &taps,
        n.choice("padding_mode", &paddings)?,
        Binary::Add,
    )?;
    b.cast(b.move_axis(y, rank - 1, 1)?, b.dtype(x))
}

fn affine_grid(n: &Call) -> Result<Value> {
    let (b, theta, aligned) = (n.b, n.input(0)?, n.flag("align_corners", false)?);
    let (size, [batch, axes, _]) = (n.sizes(&n.known_ints(1)?)?, n.dims(theta)?);
    n.require(size.len() == axes + 2, "theta and the size differ in their number of axes")?;
    let sides = &size[2..];
    let (points, strides) = (n.table_size(sides)?, shape::strides(sides));
    let homogeneous = n.table(b.dtype(theta), &[points, axes + 1], |index| {
        let Some(axis) = axes.checked_sub(1 + index % (axes + 1)) else { return 1.0 };
        let (place, side) = ((index / (axes + 1) / strides[axis] % sides[axis]) as f64, sides[axis] as f64);
        if aligned { 2.0 * place / (side - 1.0).max(1.0) - 1.0 } else { (2.0 * place + 1.0) / side - 1.0 }
    })?;
    b.reshape(b.matmul(homogeneous, b.matrix_transpose(theta)?)?, [&[batch], sides, &[axes]].concat())
}

/// The taps of RoiAlign's maximum along one axis, with the axes
/// `[boxes, rows of bins, rows of samples, columns of bins, columns of samples]`.
fn roi_axis(n: &Call, grid: RoiGrid, boxes: Value, axis: usize, size: usize) -> Result<Vec<Tap>> {
    let (b, bins) = (n.b, grid.bins[axis]);
    let edge = |column| {
        let edge = b.reshape(b.narrow(boxes, 1, column, 1)?, [b.shape(boxes)[0], 1, 1, 1, 1])?;
        b.add_scalar(b.mul_scalar(edge, grid.scale)?, if grid.is_aligned { -0.5 } else { 0.0 })
    };
    let start = edge(1 - axis)?;
    let length = b.sub(edge(3 - axis)?, start)?;
    let length = if grid.is_aligned { length } else { b.max(length, b.scalar_like(length, 1.0))? };
    let bin = b.div(length, b.scalar_like(length, bins as f64))?;
    let (samples, most) = match grid.samples {
        0 => {
            let samples = b.ceil(bin)?;
            (samples, n.known(samples)?.to_vec::<i64>().into_iter().fold(1, i64::max) as usize)
        }
        ratio => (b.scalar_like(bin, ratio as f64), ratio),
    };
    let counting = |size, axis| b.cast(n.positions(size, axis, 5)?, b.dtype(bin));
    let divisor = b.max(samples, b.scalar_like(bin, 1.0))?;
    // A box with fewer samples than another repeats its last.
    let sample = b.min(counting(most, 2 + 2 * axis)?, b.add_scalar(divisor, -1.0)?)?;
    let within = b.div(b.mul(b.add_scalar(sample, 0.5)?, bin)?, divisor)?;
    let place = b.add(b.add(start, b.mul(counting(bins, 1 + 2 * axis)?, bin)?)?, within)?;
    let counts = b.and(b.less(sample, samples)?, b.equal(place, clamp(b, place, -1.0, size as f64)?)?)?;
    let taps = linear_taps(b, clamp(b, place, 0.0, size as f64 - 1.0)?)?.into_iter();
    taps.map(|tap| Ok(Tap { weight: b.mask(counts, tap.weight)?, ..tap })).collect()
}

fn roi_align(n: &Call) -> Result<Value> {
    let (b, [x, boxes, image]) = (n.b, n.inputs()?);
    let ([batch, _, height, width], [count, _]) = (n.dims(x)?, n.dims(boxes)?);
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let grid = RoiGrid {
        bins: [n.positive("output_height", Some(1))?, n.positive("output_width", Some(1))?],
        scale: n.float("spatial_scale", 1.0)?,
        samples: n.size(n.int("sampling_ratio", 0)?)?,
        is_aligned: n.choice("coordinate_transformation_mode", &modes)?
            && (n.opset >= 16 || n.node.get("coordinate_transformation_mode").is_some()),
    };
    // As in torchvision, no gradient flows to the boxes.
    let (boxes, image) = (b.stop_gradient(boxes)?, b.cast(image, DType::I64)?);
    if n.choice("mode", &[("avg", true), ("max", false)])? {
        // The lookup refuses an image that is out of range.
        let image = b.gather(n.positions(batch, 0, 1)?, b.reshape(image, [count])?, 0)?;
        return b.op(Op::RoiAlign(grid), &[x, b.cast(boxes, b.dtype(x))?, image]);
    }
    let taps = [roi_axis(n, grid, boxes, 0, height)?, roi_axis(n, grid, boxes, 1, width)?];
    let samples = sample(n, x, b.reshape(image, [count, 1, 1, 1, 1])?, &taps, Outside::Border, Binary::Max)?;
    b.move_axis(b.squeeze(b.reduce(Reduce::Max, samples, &[2, 4])?, &[2, 4])?, 3, 1)
}

fn deform_conv(n: &Call) -> Result<Value> {
    let (b, [x, weight, offsets]) = (n.b, n.inputs()?);
    let (shape, kernel) = (n.shape_from(x, 3)?, n.shape_from(weight, 3)?);
    let (batch, channels, axes) = (shape[0], shape[1], shape.len() - 2);
    n.require(axes <= MAX_SPATIAL_AXES, "the input has too many axes")?;
    let window = declared_window(n, axes, Some(&kernel[2..]))?;
    let output = window.output_sizes(&shape[2..]).map_err(|problem| n.error(problem))?;
    let (groups, offset_groups) = (n.positive("group", Some(1))?, n.positive("offset_group", Some(1))?);
    let (taps, places) = (n.table_size(&window.kernel)?, n.table_size(&output)?);

    // Each group of channels that shares its offsets is an image of its own.
    let images = n.table_size(&[batch, offset_groups])?;
    let x = b.reshape(x, [&[images, channels / offset_groups], &shape[2..]].concat())?;
    let offsets = b.reshape(offsets, [images, taps, axes, places])?;
    let (tap_strides, place_strides) = (shape::strides(&window.kernel), shape::strides(&output));
    let axis_taps = |axis: usize| {
        let regular = n.table(b.dtype(x), &[taps, places], |index| {
            let tap = index / places / tap_strides[axis] % window.kernel[axis];
            let place = index % places / place_strides[axis] % output[axis];
            (place * window.strides[axis] + tap * window.dilations[axis]) as f64 - window.pads_begin[axis] as f64
        })?;
        linear_taps(b, b.add(b.squeeze(b.narrow(offsets, 2, axis, 1)?, &[2])?, regular)?)
    };
    let axis_taps = (0..axes).map(axis_taps).collect::<Result<Vec<_>>>()?;
    let mut samples = sample(n, x, n.positions(images, 0, 3)?, &axis_taps, Outside::Zeros, Binary::Add)?;
    if let Some(mask) = n.optional(4)? {
        samples = b.mul(samples, b.reshape(mask, [images, taps, places, 1])?)?;
    }
    let columns = b.reshape(b.move_axis(samples, 3, 1)?, [batch, groups, channels / groups * taps, places])?;
    let y = b.matmul(b.reshape(weight, [groups, kernel[0] / groups, kernel[1] * taps])?, columns)?;
    with_bias(n, b.reshape(y, [&[batch, kernel[0]], &output[..]].concat())?, 3)
}
