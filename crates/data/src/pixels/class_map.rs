//! A class for each pixel of an image.

use crate::Placement;

/// The class of a pixel that has none.
pub const VOID: u16 = u16::MAX;

/// A mask, once its coding is undone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassMap {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// Row by row.
    pub classes: Vec<u16>,
}

impl ClassMap {
    /// The likeliest class at each pixel of a map of this `size` that covers the placed image. `scores` has the `shape`
    /// rows, columns and classes, covers an `input` of that height and width, and is interpolated bilinearly.
    pub fn likeliest(
        (scores, shape): (&[f32], [usize; 3]),
        (placement, input): (&Placement, [usize; 2]),
        size @ [height, width]: [usize; 2],
    ) -> Self {
        let [_, columns, count] = shape;
        let taps = |axis: usize| {
            let (own, xy) = ([placement.height, placement.width][axis] as f64, 1 - axis);
            Vec::from_iter((0..size[axis]).map(|at| {
                let in_input = (at as f64 + 0.5) * own / size[axis] as f64 * placement.scale[xy] + placement.offset[xy];
                let place = (in_input * shape[axis] as f64 / input[axis] as f64 - 0.5).max(0.0);
                let last = shape[axis] - 1;
                ((place as usize).min(last), (place as usize + 1).min(last), place.fract() as f32)
            }))
        };
        let (across, stride) = (taps(1), columns * count);
        let (mut row, mut classes) = (vec![0.0; stride], Vec::with_capacity(height * width));
        for (top, bottom, down) in taps(0) {
            let (upper, lower) = (&scores[top * stride..][..stride], &scores[bottom * stride..][..stride]);
            for at in 0..stride {
                row[at] = upper[at] * (1.0 - down) + lower[at] * down;
            }
            for &(left, right, share) in &across {
                let (left, right) = (&row[left * count..][..count], &row[right * count..][..count]);
                let mut best = (0, f32::NEG_INFINITY);
                for class in 0..count {
                    let score = left[class] * (1.0 - share) + right[class] * share;
                    if score > best.1 {
                        best = (class, score);
                    }
                }
                classes.push(best.0 as u16);
            }
        }
        Self { height, width, classes }
    }

    /// Shows each run of pixels that have one class here and one in `other`, as those two and its length.
    pub fn compare(&self, other: &Self, mut visit: impl FnMut(u16, u16, u64)) {
        let mut start = 0;
        for run in self.classes.chunk_by(u16::eq) {
            for part in other.classes[start..][..run.len()].chunk_by(u16::eq) {
                visit(run[0], part[0], part.len() as u64);
            }
            start += run.len();
        }
    }
}
