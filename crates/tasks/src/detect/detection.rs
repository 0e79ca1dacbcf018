//! Detections, from the detector's input to the image and onto it.

use onnxfit_coco::{self as coco, Geometry, Rle, Size};
use onnxfit_data::{Image, Placement};
use onnxfit_objects::{Canvas, Corners, Patch};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{Error, Result};

/// A detection in the pixels of a detector's input.
pub(super) struct RawDetection {
    pub class: usize,
    pub score: f32,
    pub corners: Corners,
    pub patch: Option<Patch>,
    /// The x, y and score of each.
    pub keypoints: Vec<[f32; 3]>,
}

/// An object that a detector found, in the pixels of the original image.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Detection {
    /// The index of its class.
    pub class: usize,
    /// The class's name, or its number if the classes are just 0, 1, 2 and so on.
    pub label: Value,
    /// The detector's confidence, from 0 to 1.
    pub score: f64,
    /// Its box, as x1, y1, x2 and y2.
    pub corners: [f64; 4],
    /// Its mask, if the detector gives any.
    pub mask: Option<Rle>,
    /// The x and y of each keypoint, and the probability that it can be seen, if the detector gives any.
    pub keypoints: Vec<[f64; 3]>,
}

/// The score from which a keypoint is drawn.
const SHOWN_KEYPOINT: f64 = 0.5;

impl RawDetection {
    /// `labels` may be empty.
    pub fn placed(&self, placement: &Placement, labels: &[String]) -> Result<Detection> {
        let size = Size::new(placement.height as u32, placement.width as u32);
        let mask = self.patch.as_ref().map(|patch| patch.to_rle(size, placement.scale, placement.offset));
        let point = |point: &[f32; 3]| {
            let [x, y, score] = point.map(f64::from);
            let [x, y, ..] = placement.to_original([x, y, x, y]);
            [x, y, score]
        };
        Ok(Detection {
            keypoints: self.keypoints.iter().map(point).collect(),
            class: self.class,
            label: labels.get(self.class).map_or(self.class.into(), |label| label.as_str().into()),
            score: self.score.into(),
            corners: placement.to_original(self.corners.map(f64::from)),
            mask: mask.transpose().map_err(|error| Error::input(error.to_string()))?,
        })
    }
}

impl Detection {
    /// As a result for the image at this position of the truth, whose categories are the model's classes.
    pub(super) fn to_result(&self, image: usize) -> coco::Detection<'static> {
        let [left, top, right, bottom] = self.corners;
        let geometry =
            Geometry::from_box([left, top, right - left, bottom - top]).with_keypoints(self.keypoints.concat());
        let geometry = self.mask.iter().fold(geometry, |geometry, mask| geometry.with_mask(mask.into()));
        coco::Detection::new(image, self.class, self.score, geometry)
    }
}

/// `label`, `score`, `box`, and any `segmentation`, in COCO's compressed RLE, or `keypoints`.
impl Serialize for Detection {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rounded = |value: f64, steps: f64| (value * steps).round() / steps;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("label", &self.label)?;
        map.serialize_entry("score", &rounded(self.score, 1e5))?;
        map.serialize_entry("box", &self.corners.map(|side| rounded(side, 1e2)))?;
        if let Some(mask) = &self.mask {
            let Size { height, width } = mask.size();
            map.serialize_entry("segmentation", &json!({"size": [height, width], "counts": mask.to_text()}))?;
        }
        if !self.keypoints.is_empty() {
            let point = |&[x, y, score]: &[f64; 3]| [rounded(x, 1e2), rounded(y, 1e2), rounded(score, 1e5)];
            map.serialize_entry("keypoints", &Vec::from_iter(self.keypoints.iter().map(point)))?;
        }
        map.end()
    }
}

/// A copy of an image that shows detections, with the first on top.
pub(crate) fn draw(image: &Image, detections: &[Detection]) -> Image {
    let (height, width) = (image.height(), image.width());
    let mut canvas = Canvas::new(height, width, image.pixels());
    for found in detections.iter().rev() {
        found.mask.iter().for_each(|mask| canvas.tint(found.class, mask));
    }
    for Detection { class, label, score, corners, .. } in detections.iter().rev() {
        let name = label.as_str().map_or_else(|| label.to_string(), str::to_owned);
        canvas.frame(*class, corners.map(|side| side as f32), &format!("{name} {score:.2}"));
    }
    for (number, &[x, y, score]) in detections.iter().rev().flat_map(|found| found.keypoints.iter().enumerate()) {
        if score >= SHOWN_KEYPOINT {
            canvas.mark(number, [x as f32, y as f32]);
        }
    }
    Image::new(height, width, 3, canvas.into_values()).expect("a canvas keeps its image's size")
}
