//! The arithmetic of boxes and masks. It knows slices, not graphs.
//!
//! Training pairs a detector's predictions with true objects: by [`assign`] on a [`Grid`] of cells, or by
//! [`match_queries`]. Inference picks among the predictions with [`Selection`], and brings masks back to the image
//! through a [`Patch`]. A [`Canvas`] shows the result.

#![forbid(unsafe_code)]

mod aligned;
mod drawing;
mod geometry;
mod grid;
mod matching;
mod patch;
mod selection;

pub use aligned::{Positive, assign};
pub use drawing::Canvas;
pub use geometry::{Corners, Object, centred, generalized_iou, iou, sigmoid};
pub use grid::{Grid, Level};
pub use matching::{GIOU_WEIGHT, L1_WEIGHT, Scoring, match_queries};
pub use patch::{Patch, Prototypes};
pub use selection::{Pick, Selection};
