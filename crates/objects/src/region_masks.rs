//! Mask R-CNN's masks, each of which is a small square over a region.

use crate::{Corners, Patch};

/// The two neighbours of a place along an axis of `size`, with their weights.
fn neighbours(place: f32, size: usize) -> [(usize, f32); 2] {
    let place = place.clamp(0.0, size as f32 - 1.0);
    let low = (place as usize).min(size - 1);
    [(low, 1.0 - (place - low as f32)), ((low + 1).min(size - 1), place - low as f32)]
}

/// What a mask head is to give for a region: RoiAlign of an object's mask, with `side` bins each way.
///
/// The mask has `size` cells, in which 255 is whole. `region` is in the model's pixels, of which a cell spans `cell` in
/// x and y.
pub fn mask_target(mask: &[u8], size: [usize; 2], cell: [f32; 2], region: Corners, side: usize) -> Vec<f32> {
    let taps = |axis: usize| {
        let (cells, bin_side) = (size[1 - axis], (region[axis + 2] - region[axis]).max(1.0) / side as f32);
        let samples = bin_side.ceil() as usize;
        let of_bin = |bin: usize| {
            let places =
                (0..samples).map(|at| region[axis] + bin_side * (bin as f32 + (at as f32 + 0.5) / samples as f32));
            // torchvision takes a whole number for a pixel's centre.
            let taps = places.flat_map(|place| neighbours((place + 0.5) / cell[axis] - 0.5, cells));
            Vec::from_iter(taps.map(|(at, weight)| (at, weight / samples as f32)))
        };
        Vec::from_iter((0..side).map(of_bin))
    };
    let (across, mut target) = (taps(0), vec![0.0; side * side]);
    for (sums, down) in target.chunks_mut(side).zip(taps(1)) {
        for (row, row_weight) in down {
            let row = &mask[row * size[1]..][..size[1]];
            for (sum, across) in sums.iter_mut().zip(&across) {
                *sum +=
                    row_weight / 255.0 * across.iter().map(|&(at, weight)| weight * f32::from(row[at])).sum::<f32>();
            }
        }
    }
    target
}

/// The first and the last pixel, in x and y, that a detection's mask of `side` cells and its border of one cell cover.
pub fn mask_frame(corners: Corners, side: usize) -> [i64; 4] {
    std::array::from_fn(|at| {
        let (low, high) = (corners[at % 2], corners[at % 2 + 2]);
        let reach = (high - low) * 0.5 * ((side + 2) as f32 / side as f32);
        ((high + low) * 0.5 + if at < 2 { -reach } else { reach }) as i64
    })
}

/// A mask of `side` cells each way and a border of zeros, stretched over its [frame](mask_frame) in an input.
pub fn paste_mask(mask: &[f32], side: usize, frame: [i64; 4], size: [usize; 2]) -> Patch {
    let [(columns, across), (rows, down)] = [0, 1].map(|axis| {
        let (first, length) = (frame[axis], (frame[axis + 2] - frame[axis] + 1).max(1));
        let [start, end] = [first, first + length].map(|edge| edge.clamp(0, size[1 - axis] as i64) as usize);
        let place = |pixel: usize| ((pixel as i64 - first) as f32 + 0.5) * (side + 2) as f32 / length as f32 - 0.5;
        (start..end, Vec::from_iter((start..end).map(|pixel| neighbours(place(pixel), side + 2))))
    });
    let mut bordered = vec![0.0; (side + 2) * (side + 2)];
    for (to, from) in bordered.chunks_mut(side + 2).skip(1).zip(mask.chunks(side)) {
        to[1..=side].copy_from_slice(from);
    }
    let (mut values, mut line) = (Vec::with_capacity(down.len() * across.len()), vec![0.0; side + 2]);
    for [(above, upper), (below, lower)] in down {
        for (column, value) in line.iter_mut().enumerate() {
            *value = upper * bordered[above * (side + 2) + column] + lower * bordered[below * (side + 2) + column];
        }
        values.extend(across.iter().map(|&[left, right]| left.1 * line[left.0] + right.1 * line[right.0]));
    }
    Patch::within(rows, columns, values)
}
