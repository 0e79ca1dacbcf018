//! Moving the pixels of a sample that is already normalised, in either layout.

use super::{ImagePipeline, Layout};

/// A sample as planes of rows, in which each pixel is `depth` values.
#[derive(Clone, Copy)]
pub(crate) struct Planes {
    pub height: usize,
    pub width: usize,
    depth: usize,
}

impl Planes {
    pub fn of(pipeline: &ImagePipeline) -> Self {
        let depth = if pipeline.layout == Layout::Nhwc { pipeline.channels.count() } else { 1 };
        Self { height: pipeline.height, width: pipeline.width, depth }
    }

    fn plane_len(self) -> usize {
        self.height * self.width * self.depth
    }

    fn at(self, x: usize, y: usize) -> usize {
        (y * self.width + x) * self.depth
    }

    pub fn flip_vertical(self, sample: &mut [f32]) {
        for plane in sample.chunks_exact_mut(self.plane_len()) {
            let mut rows = plane.chunks_exact_mut(self.width * self.depth);
            while let Some((upper, lower)) = rows.next().zip(rows.next_back()) {
                upper.swap_with_slice(lower);
            }
        }
    }

    /// Turns it about its centre, by bilinear sampling. The corners repeat the nearest edge.
    pub fn rotate(self, sample: &mut [f32], degrees: f64) {
        let ((sin, cos), source) = (libm::sincos(degrees.to_radians()), sample.to_vec());
        let [last_x, last_y] = [self.width - 1, self.height - 1];
        let neighbours = |offset: f64, last: usize| {
            let place = (offset + last as f64 / 2.0).clamp(0.0, last as f64);
            (place as usize, last.min(place as usize + 1), place.fract() as f32)
        };
        for (x, y) in (0..self.height).flat_map(|y| (0..self.width).map(move |x| (x, y))) {
            let (dx, dy) = (x as f64 - last_x as f64 / 2.0, y as f64 - last_y as f64 / 2.0);
            let (left, right, across) = neighbours(dx * cos - dy * sin, last_x);
            let (top, bottom, down) = neighbours(dx * sin + dy * cos, last_y);
            for first in (0..source.len()).step_by(self.plane_len()).flat_map(|plane| plane..plane + self.depth) {
                let value = |x, y| source[first + self.at(x, y)];
                let [upper, lower] = [top, bottom].map(|y| value(left, y) * (1.0 - across) + value(right, y) * across);
                sample[first + self.at(x, y)] = upper * (1.0 - down) + lower * down;
            }
        }
    }

    /// Fills the part `[x1, y1, x2, y2]` of `into` with the part of `from` that starts at `[x, y]`.
    pub fn copy(self, from: &[f32], [x, y]: [usize; 2], into: &mut [f32], [x1, y1, x2, y2]: [usize; 4]) {
        let len = (x2 - x1) * self.depth;
        for (from, into) in from.chunks_exact(self.plane_len()).zip(into.chunks_exact_mut(self.plane_len())) {
            for row in 0..y2 - y1 {
                into[self.at(x1, y1 + row)..][..len].copy_from_slice(&from[self.at(x, y + row)..][..len]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quarter_turn_and_a_flip_move_whole_pixels() {
        let planes = Planes { height: 2, width: 2, depth: 2 };
        let mut sample = [1.0, 10.0, 2.0, 20.0, 3.0, 30.0, 4.0, 40.0];
        planes.rotate(&mut sample, 90.0);
        assert_eq!(sample.map(f32::round), [2.0, 20.0, 4.0, 40.0, 1.0, 10.0, 3.0, 30.0]);
        planes.flip_vertical(&mut sample);
        assert_eq!(sample.map(f32::round), [1.0, 10.0, 3.0, 30.0, 2.0, 20.0, 4.0, 40.0]);
    }
}
