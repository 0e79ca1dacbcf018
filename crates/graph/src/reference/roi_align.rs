//! RoiAlign and its gradient.

use onnxfit_tensor::{Tensor, TensorType};

use super::number::Number;
use crate::RoiGrid;

/// The pixels along an axis of `size` that each bin of a region reads, with their weights.
fn taps(grid: &RoiGrid, bins: usize, edges: [f64; 2], size: usize) -> Vec<Vec<(usize, f64)>> {
    let [start, end] = edges.map(|edge| edge * grid.scale - if grid.is_aligned { 0.5 } else { 0.0 });
    let side = if grid.is_aligned { end - start } else { (end - start).max(1.0) } / bins as f64;
    let samples = if grid.samples > 0 { grid.samples } else { (side.ceil() as usize).min(RoiGrid::MAX_SAMPLES) };
    let neighbours = |place: f64| {
        let place = place.clamp(0.0, size as f64 - 1.0);
        let (low, share) = (place as usize, place.fract());
        [(low, 1.0 - share), ((low + 1).min(size - 1), share)].map(|(pixel, weight)| (pixel, weight / samples as f64))
    };
    let of_bin = |bin: usize| {
        let places = (0..samples).map(|sample| start + side * (bin as f64 + (sample as f64 + 0.5) / samples as f64));
        places.filter(|place| (-1.0..=size as f64).contains(place)).flat_map(neighbours).collect()
    };
    (0..bins).map(of_bin).collect()
}

/// Visits each term as its place in the images, which have `shape`, its place in the result, and its weight.
fn walk(grid: &RoiGrid, shape: &[usize], boxes: &Tensor, images: &Tensor, mut visit: impl FnMut(usize, usize, f64)) {
    let (&[batch, channels, height, width], [rows, columns]) = (shape, grid.bins) else { return };
    for (region, (corners, image)) in f64::load(boxes).chunks(4).zip(images.to_vec::<i64>()).enumerate() {
        let Some(image) = usize::try_from(image).ok().filter(|&image| image < batch) else { continue };
        let down = taps(grid, rows, [corners[1], corners[3]], height);
        let across = taps(grid, columns, [corners[0], corners[2]], width);
        for (channel, bin) in (0..channels).flat_map(|channel| (0..rows * columns).map(move |bin| (channel, bin))) {
            for &(y, y_weight) in &down[bin / columns] {
                for &(x, x_weight) in &across[bin % columns] {
                    let pixel = ((image * channels + channel) * height + y) * width + x;
                    visit(pixel, (region * channels + channel) * rows * columns + bin, y_weight * x_weight);
                }
            }
        }
    }
}

pub(super) fn roi_align(grid: &RoiGrid, [x, boxes, images]: [&Tensor; 3], ty: &TensorType) -> Tensor {
    let (values, mut y) = (f64::load(x), vec![0.0; ty.count()]);
    walk(grid, x.shape(), boxes, images, |pixel, bin, weight| y[bin] += weight * values[pixel]);
    f64::store(&y, ty)
}

pub(super) fn roi_align_grad(grid: &RoiGrid, [dy, boxes, images]: [&Tensor; 3], ty: &TensorType) -> Tensor {
    let (slopes, mut dx) = (f64::load(dy), vec![0.0; ty.count()]);
    walk(grid, &ty.shape, boxes, images, |pixel, bin, weight| dx[pixel] += weight * slopes[bin]);
    f64::store(&dx, ty)
}
