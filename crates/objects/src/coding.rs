//! Boxes as numbers relative to an anchor or a region.

use crate::Corners;

/// The bound on the logarithm of a side's growth, `ln(1000 / 16)`.
pub const MOST_LOG_GROWTH: f32 = 4.135_166_6;

/// What a detector's four numbers for a box mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BoxCoding {
    /// R-CNN's: the centre's shift in anchor sides and the logarithm of each side's growth, times these weights.
    Offsets([f32; 4]),
    /// FCOS's: the distances from the anchor's centre to the left, top, right and bottom, in anchor sides.
    Distances,
}

fn centre_and_side(corners: Corners, axis: usize) -> (f32, f32) {
    let side = corners[axis + 2] - corners[axis];
    (corners[axis] + 0.5 * side, side)
}

impl BoxCoding {
    /// The numbers that [`decode`](Self::decode) to `wanted`.
    pub fn encode(self, anchor: Corners, wanted: Corners) -> [f32; 4] {
        std::array::from_fn(|at| {
            let ((centre, side), (own_centre, own_side)) =
                (centre_and_side(anchor, at % 2), centre_and_side(wanted, at % 2));
            match (self, at < 2) {
                (Self::Offsets(weights), true) => weights[at] * (own_centre - centre) / side,
                (Self::Offsets(weights), false) => weights[at] * (own_side / side).ln(),
                (Self::Distances, true) => (centre - wanted[at]) / side,
                (Self::Distances, false) => (wanted[at] - centre) / side,
            }
        })
    }

    /// The box that these numbers stand for, cut to an image of `[height, width]`.
    pub fn decode(self, anchor: Corners, numbers: [f32; 4], size: [usize; 2]) -> Corners {
        let [[left, right], [top, bottom]] = [0, 1].map(|axis| {
            let (centre, side) = centre_and_side(anchor, axis);
            let edges = match self {
                Self::Offsets(weights) => {
                    let centre = numbers[axis] / weights[axis] * side + centre;
                    let reach = 0.5 * (numbers[axis + 2] / weights[axis + 2]).min(MOST_LOG_GROWTH).exp() * side;
                    [centre - reach, centre + reach]
                }
                Self::Distances => [centre - numbers[axis] * side, centre + numbers[axis + 2] * side],
            };
            edges.map(|edge| edge.clamp(0.0, size[1 - axis] as f32))
        });
        [left, top, right, bottom]
    }
}
