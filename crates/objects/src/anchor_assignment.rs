//! YOLOv5's assignment: an object is learnt by each anchor of about its shape, in the cells nearest to its centre.

use crate::{Grid, Level, Object, centred};

/// An anchor learns an object if neither side is this many times the other's.
const MOST_RATIO: f32 = 4.0;
/// The most cells of one level that learn an object: its own, and those across each near edge.
pub const CELLS_PER_ANCHOR: usize = 5;

/// An anchor of one cell that learns an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnchorMatch {
    /// The number of the prediction. Each cell of the grid has one for each of its anchors.
    pub prediction: usize,
    /// The object's position.
    pub object: usize,
    /// The level's position.
    pub level: usize,
}

/// `anchors` has the same number of widths and heights for each level, in pixels. Objects may share a prediction.
pub fn match_anchors(grid: &Grid, anchors: &[Vec<[f32; 2]>], objects: &[Object]) -> Vec<AnchorMatch> {
    let (mut matches, mut first) = (Vec::new(), 0);
    for (level, (&Level { stride, rows, columns }, anchors)) in grid.levels().iter().zip(anchors).enumerate() {
        for step in [[0.0, 0.0], [-0.5, 0.0], [0.0, -0.5], [0.5, 0.0], [0.0, 0.5]] {
            for (anchor, sides) in anchors.iter().enumerate() {
                for (object, Object { corners, .. }) in objects.iter().enumerate() {
                    let [x, y, width, height] = centred(*corners);
                    let place = |centre: f32, step: f32, count: usize| {
                        let centre = centre / stride as f32;
                        let from_edge = if step < 0.0 { centre } else { count as f32 - centre };
                        let is_near = step == 0.0 || (from_edge.fract() < 0.5 && from_edge > 1.0);
                        is_near.then(|| ((centre + step) as usize).min(count - 1))
                    };
                    let fits = [width / sides[0], height / sides[1]].iter().all(|r| r.max(r.recip()) < MOST_RATIO);
                    if let (true, Some(column), Some(row)) = (fits, place(x, step[0], columns), place(y, step[1], rows))
                    {
                        let prediction = (first + row * columns + column) * anchors.len() + anchor;
                        matches.push(AnchorMatch { prediction, object, level });
                    }
                }
            }
        }
        first += rows * columns;
    }
    matches
}
