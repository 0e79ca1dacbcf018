//! Cutting an image of any size into inputs that a model takes, with no resizing.

use onnxfit_data::dense::Region;

/// An image of up to this many pixels goes in whole, if the model takes any size.
const WHOLE_PIXELS: usize = 1 << 19;
const TILE_SIDE: usize = 512;
/// What a tile's answer says this near to a cut is dropped, since the model could not see around it.
const MARGIN: usize = 32;

/// The sizes that a model takes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tiling {
    /// This height and width.
    Fixed([usize; 2]),
    /// Any whose sides are multiples of this.
    Free(usize),
}

/// An input, and the part of the image that it answers for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub fed: Region,
    pub kept: Region,
}

impl Tiling {
    pub fn tiles(self, size: [usize; 2]) -> Vec<Tile> {
        let [rows, columns] = [0, 1].map(|axis| self.along(axis, size));
        let tile = |y: &[usize; 4], x: &[usize; 4]| {
            let region = |at: usize| Region { start: [y[at], x[at]], size: [y[at + 1], x[at + 1]] };
            Tile { fed: region(0), kept: region(2) }
        };
        rows.iter().flat_map(|y| columns.iter().map(move |x| tile(y, x))).collect()
    }

    /// The start and the length of each piece of an axis that is fed, and then of what is kept of it.
    fn along(self, axis: usize, size: [usize; 2]) -> Vec<[usize; 4]> {
        let len = size[axis];
        let (side, margin) = match self {
            Self::Fixed(sides) => (sides[axis], MARGIN.min(sides[axis] / 4)),
            Self::Free(_) if size[0] * size[1] <= WHOLE_PIXELS => (len, 0),
            Self::Free(_) => (TILE_SIDE, MARGIN),
        };
        let (mut pieces, mut done) = (Vec::new(), 0_usize);
        while done < len {
            let start = done.saturating_sub(margin);
            let end = if start + side >= len { len } else { start + side - margin };
            pieces.push(match self {
                Self::Fixed(_) => [start.min(len.saturating_sub(side)), side, done, end - done],
                Self::Free(multiple) => [start, side.min(len - start).next_multiple_of(multiple), done, end - done],
            });
            done = end;
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pixel_is_kept_from_one_tile_that_holds_it() {
        for tiling in [Tiling::Fixed([3, 40]), Tiling::Fixed([64, 64]), Tiling::Free(1), Tiling::Free(32)] {
            for size in [[1, 1], [64, 65], [97, 31], [1100, 481]] {
                let mut counts = vec![0; size[0] * size[1]];
                for Tile { fed, kept } in tiling.tiles(size) {
                    let end = |region: Region, axis: usize| region.start[axis] + region.size[axis];
                    assert!(
                        (0..2).all(|axis| fed.start[axis] <= kept.start[axis] && end(kept, axis) <= end(fed, axis))
                    );
                    for y in kept.start[0]..end(kept, 0) {
                        (kept.start[1]..end(kept, 1)).for_each(|x| counts[y * size[1] + x] += 1);
                    }
                }
                assert!(counts.iter().all(|&count| count == 1));
            }
        }
    }
}
