//! The cells at which a dense detector predicts.

use std::ops::Range;

use crate::{Corners, centred};

/// One feature map of a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// The side of a cell, in input pixels.
    pub stride: usize,
    /// The map's height.
    pub rows: usize,
    /// The map's width.
    pub columns: usize,
}

impl Level {
    /// The power of two by which an input of `[height, width]` has shrunk to a map of `[rows, columns]`.
    pub fn stride_between(input: [usize; 2], map: [usize; 2]) -> usize {
        let axis = usize::from(input[1] > input[0]);
        1 << (input[axis] as f64 / map[axis].max(1) as f64).log2().round() as u32
    }
}

/// The cells of several feature maps, numbered from the finest map on, and within each map row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid(Vec<Level>);

impl Grid {
    /// The grid of an input of `[height, width]`, from the sizes of its maps.
    pub fn new(input: [usize; 2], maps: impl IntoIterator<Item = [usize; 2]>) -> Self {
        let mut levels: Vec<Level> = Vec::new();
        for [rows, columns] in maps {
            // A map of a cell or two says little about its stride.
            let least = levels.last().map_or(1, |finer| 2 * finer.stride);
            levels.push(Level { stride: Level::stride_between(input, [rows, columns]).max(least), rows, columns });
        }
        Self(levels)
    }

    /// Each cell's centre and stride, as x, y and the stride.
    pub fn cells(&self) -> impl Iterator<Item = [f32; 3]> {
        self.0.iter().flat_map(|&Level { stride, rows, columns }| {
            let middle = move |index: usize| (index as f32 + 0.5) * stride as f32;
            (0..rows * columns).map(move |cell| [middle(cell % columns), middle(cell / columns), stride as f32])
        })
    }

    /// The maps, finest first.
    pub fn levels(&self) -> &[Level] {
        &self.0
    }

    /// The cells whose centres lie in a box. A small box is widened first, so that it has some.
    pub(crate) fn cells_in(&self, corners: Corners) -> Vec<usize> {
        self.cells_between(corners, |low, high| low.ceil() as usize..(high + 1.0) as usize)
    }

    /// The same, without those whose centres are on its edges.
    pub(crate) fn cells_strictly_in(&self, corners: Corners) -> Vec<usize> {
        self.cells_between(corners, |low, high| (low + 1.0) as usize..high.ceil() as usize)
    }

    /// `between` gives the whole numbers between two positions.
    fn cells_between(&self, corners: Corners, between: impl Fn(f32, f32) -> Range<usize>) -> Vec<usize> {
        let [x, y, width, height] = centred(corners);
        let least = self.0.first().map_or(0.0, |finest| 2.0 * finest.stride as f32);
        let (mut cells, mut first) = (Vec::new(), 0);
        for &Level { stride, rows, columns } in &self.0 {
            let span = |middle: f32, length: f32, count: usize| -> Range<usize> {
                let [low, high] = [-0.5, 0.5].map(|side| (middle + side * length.max(least)) / stride as f32 - 0.5);
                let Range { start, end } = between(low, high);
                start..end.min(count)
            };
            for row in span(y, height, rows) {
                cells.extend(span(x, width, columns).map(|column| first + row * columns + column));
            }
            first += rows * columns;
        }
        cells
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_holds_the_cells_whose_centres_it_covers() {
        let grid = Grid::new([72, 96], [[9, 12], [5, 6], [3, 3]]);
        let corners = [13.0, 2.0, 61.5, 47.0];
        let is_inside = |[x, y, _]: [f32; 3]| (13.0..=61.5).contains(&x) && (2.0..=47.0).contains(&y);
        let expected = grid.cells().enumerate().filter(|(_, cell)| is_inside(*cell)).map(|(index, _)| index);
        assert_eq!(grid.cells_in(corners), Vec::from_iter(expected));
        assert_eq!(grid.cells().last(), Some([80.0, 80.0, 32.0]));
        assert_eq!(grid.cells_in([0.0, 0.0, 1.0, 1.0]), [0, 108]);
    }
}
