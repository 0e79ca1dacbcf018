//! The arithmetic of boxes and masks. It knows slices, not graphs.
//!
//! Training pairs a detector's predictions with true objects: by [`assign`], [`assign_as_yolo`] or [`match_anchors`] on
//! a [`Grid`] of cells, or by [`match_queries`]. Inference picks among the predictions with [`Selection`], and brings
//! masks back to the image through a [`Patch`]. A [`Canvas`] shows the result.

#![forbid(unsafe_code)]

mod aligned;
mod anchor_assignment;
mod anchor_matching;
mod anchors;
mod coding;
mod drawing;
mod geometry;
mod grid;
mod matching;
mod patch;
mod region_masks;
mod selection;
mod voting;
mod yolo_assignment;

pub use aligned::{Positive, assign};
pub use anchor_assignment::{AnchorMatch, CELLS_PER_ANCHOR, match_anchors};
pub use anchor_matching::{
    Fallback, Match, Matcher, balanced_sample, ignore_easy_negatives, keep_random, match_centres,
};
pub use anchors::{Anchors, Candidate, Decoder};
pub use coding::{BoxCoding, MOST_LOG_GROWTH};
pub use drawing::Canvas;
pub use geometry::{Corners, Object, centred, complete_iou, generalized_iou, iou, sigmoid};
pub use grid::{Grid, Level};
pub use matching::{GIOU_WEIGHT, L1_WEIGHT, Scoring, match_queries};
pub use patch::{Patch, Prototypes};
pub use region_masks::{mask_frame, mask_target, paste_mask};
pub use selection::{Pick, Selection};
pub use voting::{VOTING_OVERLAP, VOTING_VARIANCE, vote};
pub use yolo_assignment::{Overlap, assign_as_yolo, yolo_crop};
