//! A detection's mask, from the detector's input back to the image.

use std::ops::Range;

use onnxfit_coco::{MaskError, Rle, Size};

use crate::{Corners, sigmoid};

/// The maps of one image whose weighted sums are its masks' logits. They span the whole input.
#[derive(Clone, Copy, Debug)]
pub struct Prototypes<'a> {
    /// Map by map, and within each row by row.
    pub values: &'a [f32],
    /// The height and width of a map.
    pub size: [usize; 2],
    /// The height and width of the input.
    pub input: [usize; 2],
}

/// A mask's probabilities over a rectangle of the input. Outside, they are zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
    values: Vec<f32>,
}

/// Linear interpolation between two neighbours.
#[derive(Clone, Copy)]
struct Blend {
    first: usize,
    second: usize,
    weight: f32,
}

impl Blend {
    /// At a position whose whole numbers are the centres of pixels, and that is held within `low..=high`.
    fn at(position: f64, low: f64, high: f64) -> Self {
        let held = position.min(high).max(low).max(0.0);
        Self { first: held as usize, second: held.ceil() as usize, weight: held.fract() as f32 }
    }

    fn of(self, value: impl Fn(usize) -> f32) -> f32 {
        value(self.first) * (1.0 - self.weight) + value(self.second) * self.weight
    }
}

impl Patch {
    /// The probabilities of a whole input of `[height, width]`, row by row.
    pub fn whole(values: Vec<f32>, [height, width]: [usize; 2]) -> Self {
        Self { rows: 0..height, columns: 0..width, values }
    }

    /// The probabilities of these rows and columns of an input, row by row.
    pub(crate) fn within(rows: Range<usize>, columns: Range<usize>, values: Vec<f32>) -> Self {
        Self { rows, columns, values }
    }

    /// The weighted sum of the prototypes, enlarged to the input and cut to the pixels whose centres are in a box.
    pub fn blended(prototypes: Prototypes<'_>, coefficients: &[f32], [left, top, right, bottom]: Corners) -> Self {
        let Prototypes { values: maps, size, input } = prototypes;
        let inside =
            |low: f32, high: f32, length: usize| (low + 0.5) as usize..((high - 0.5).ceil() as usize).min(length);
        let (rows, columns) = (inside(top, bottom, input[0]), inside(left, right, input[1]));
        let blends = |pixels: &Range<usize>, axis: usize| {
            let (scale, last) = (size[axis] as f64 / input[axis] as f64, size[axis] as f64 - 1.0);
            Vec::from_iter(pixels.clone().map(|pixel| Blend::at((pixel as f64 + 0.5) * scale - 0.5, 0.0, last)))
        };
        let (down, across) = (blends(&rows, 0), blends(&columns, 1));
        let reach = |blends: &[Blend]| Some(blends.first()?.first..blends.last()?.second + 1);
        let (Some(tall), Some(wide)) = (reach(&down), reach(&across)) else { return Self::whole(Vec::new(), [0, 0]) };

        let mut logits = vec![0.0; tall.len() * wide.len()];
        for (map, coefficient) in maps.chunks(size[0] * size[1]).zip(coefficients) {
            for (sums, row) in logits.chunks_mut(wide.len()).zip(tall.clone()) {
                let terms = &map[row * size[1]..][wide.clone()];
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += coefficient * term);
            }
        }
        let logit = |row: usize, column: usize| logits[(row - tall.start) * wide.len() + column - wide.start];
        let mut values = Vec::with_capacity(down.len() * across.len());
        for y in down {
            values.extend(across.iter().map(|x| sigmoid(y.of(|row| x.of(|column| logit(row, column))))));
        }
        Self { rows, columns, values }
    }

    fn value(&self, row: usize, column: usize) -> f32 {
        if self.rows.contains(&row) && self.columns.contains(&column) {
            self.values[(row - self.rows.start) * self.columns.len() + column - self.columns.start]
        } else {
            0.0
        }
    }

    /// The pixels that are likelier than not, in an image for which `input = image * scale + offset` in x and y.
    pub fn to_rle(&self, image: Size, scale: [f64; 2], offset: [f64; 2]) -> Result<Rle, MaskError> {
        let touching = |length: u32, axis: usize, own: &Range<usize>| {
            let (scale, low) = (scale[axis], offset[axis]);
            let high = low + f64::from(length) * scale - 1.0;
            let centres = (0..length).map(|at| (at, (f64::from(at) + 0.5) * scale + low));
            // A crop leaves part of the image outside the input.
            let seen = centres.filter(|(_, centre)| *centre >= 0.0);
            let blends = seen.map(|(at, centre)| (at, Blend::at(centre - 0.5, low, high)));
            Vec::from_iter(blends.filter(|(_, blend)| own.contains(&blend.first) || own.contains(&blend.second)))
        };
        let pixels = image.height.checked_mul(image.width).ok_or(MaskError::TooLarge(image))?;
        let down = touching(image.height, 1, &self.rows);
        let (mut counts, mut end) = (Vec::new(), 0);
        for (column, x) in touching(image.width, 0, &self.columns) {
            for (row, _) in down.iter().filter(|(_, y)| y.of(|row| x.of(|column| self.value(row, column))) > 0.5) {
                let place = column * image.height + row;
                match counts.last_mut() {
                    Some(run) if place == end => *run += 1,
                    _ => counts.extend([place - end, 1]),
                }
                end = place + 1;
            }
        }
        counts.extend((end < pixels).then_some(pixels - end));
        Rle::from_counts(image, &counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_cut_to_its_box_and_follows_the_letterbox() {
        // Positive in the left half of a 16x16 input, whose rows 4 to 12 hold an image of 16x32.
        let values = Vec::from_iter((0..16).map(|cell| if cell % 4 < 2 { 4.0 } else { -4.0 }));
        let prototypes = Prototypes { values: &values, size: [4, 4], input: [16, 16] };
        let mask = |corners| {
            Patch::blended(prototypes, &[2.0], corners).to_rle(Size::new(16, 32), [0.5, 0.5], [0.0, 4.0]).unwrap()
        };
        assert_eq!(mask([2.0, 6.0, 16.0, 16.0]).bbox(), [4.0, 4.0, 12.0, 12.0]);
        assert_eq!(mask([-9.0, -9.0, 99.0, 99.0]).area(), 16 * 16);
        assert_eq!(mask([5.0, 5.0, 5.2, 9.0]).area(), 0);
    }
}
