//! Chooses the part of an image that is used, and its size in the input.

use std::ops::Range;

use super::augment::random_crop;
use super::{ImagePipeline, Placement, Resize};
use crate::Rng;

pub(super) struct Plan {
    pub rows: Range<usize>,
    /// Left, top, width and height within those rows.
    pub crop: [f64; 4],
    pub height: usize,
    pub width: usize,
    /// The top and the left at which the result lies in the input, unless it is centred.
    pub corner: Option<[usize; 2]>,
}

impl Plan {
    /// A whole image, at its own size.
    pub fn unchanged(height: usize, width: usize) -> Self {
        Self { rows: 0..height, crop: [0.0, 0.0, width as f64, height as f64], height, width, corner: None }
    }

    pub fn new(pipeline: &ImagePipeline, height: usize, width: usize, rng: &mut Rng) -> Self {
        let (h, w) = (height as f64, width as f64);
        let whole = Self { height: pipeline.height, width: pipeline.width, ..Self::unchanged(height, width) };
        let (out_h, out_w) = (pipeline.height as f64, pipeline.width as f64);
        if let Some(min_area) = pipeline.augment.min_crop_area {
            let (aspect, scale) = match pipeline.resize {
                _ if !pipeline.augment.crop_follows_resize => (1.0, None),
                Resize::Crop => (out_w / out_h, None),
                Resize::Stretch => (w / h, None),
                Resize::Letterbox => (w / h, Some((out_h / h).min(out_w / w))),
            };
            let boxed = scale.map(|scale| [h, w].map(|side| ((side * scale).round() as usize).max(1)));
            let [left, top, w, h] = random_crop(width, height, min_area, aspect, rng);
            let [height, width] = boxed.unwrap_or([whole.height, whole.width]);
            return Self { rows: top..top + h, crop: [left as f64, 0.0, w as f64, h as f64], height, width, ..whole };
        }
        if let Some(scaled) = pipeline.scaled {
            let [scaled_h, scaled_w] = scaled.size([h, w]);
            if pipeline.augment.patches {
                let zoom = rng.uniform(1.0 - pipeline.augment.zoom, 1.0 + pipeline.augment.zoom);
                let rows = Window::patch(h, scaled_h * zoom, out_h, rng);
                return Self::of(rows, Window::patch(w, scaled_w * zoom, out_w, rng), height);
            }
            return Self::of(Window::central(h, scaled_h, out_h), Window::central(w, scaled_w, out_w), height);
        }
        let fraction = pipeline.crop_fraction;
        let [scale_y, scale_x] = match pipeline.resize {
            Resize::Stretch => [out_h / h, out_w / w],
            Resize::Letterbox => [(out_h / h).min(out_w / w); 2],
            Resize::Crop => [((out_h / fraction).round() / h).max((out_w / fraction).round() / w); 2],
        };
        if pipeline.augment.crops() {
            let zoom = rng.uniform(1.0 - pipeline.augment.zoom, 1.0 + pipeline.augment.zoom);
            let rows = Window::random(h, scale_y * zoom, out_h, pipeline.augment.translate, rng);
            let columns = Window::random(w, scale_x * zoom, out_w, pipeline.augment.translate, rng);
            return Self::of(rows, columns, height);
        }
        match pipeline.resize {
            Resize::Stretch => whole,
            Resize::Letterbox => {
                let scaled = |side: f64| ((side * scale_x).round() as usize).max(1);
                Self { height: scaled(h), width: scaled(w), ..whole }
            }
            // The same pixels as resizing the whole image to whole numbers and then cropping, as torchvision does.
            Resize::Crop => {
                let span = |side: f64, out: f64| {
                    let scaled = (side * scale_x + 1e-6).floor().max(out);
                    let start = ((scaled - out) / 2.0).round_ties_even() * side / scaled;
                    (start, (out * side / scaled).min(side - start))
                };
                let ((left, crop_w), (top, crop_h)) = (span(w, out_w), span(h, out_h));
                Self { crop: [left, top, crop_w, crop_h], ..whole }
            }
        }
    }

    fn of(rows: Window, columns: Window, height: usize) -> Self {
        let crop = [columns.from, rows.from, columns.span, rows.span];
        Self { rows: 0..height, crop, height: rows.len, width: columns.len, corner: Some([rows.at, columns.at]) }
    }

    /// How an image of this size maps to the plan's result.
    pub fn placement(&self, height: usize, width: usize) -> Placement {
        let [left, top, crop_width, crop_height] = self.crop;
        let scale = [self.width as f64 / crop_width, self.height as f64 / crop_height];
        let offset = [-left * scale[0], -(top + self.rows.start as f64) * scale[1]];
        Placement { index: 0, height, width, scale, offset }
    }
}

/// Along one axis: `span` pixels of the image from `from` become `len` pixels of the input from `at`.
struct Window {
    from: f64,
    span: f64,
    at: usize,
    len: usize,
}

impl Window {
    /// Scales a side, and lays it anywhere within the input's, or the input's within it, before moving it further.
    fn random(side: f64, scale: f64, out: f64, translate: f64, rng: &mut Rng) -> Self {
        let scaled = (side * scale).round().max(1.0);
        let start = rng.uniform(0.0, out - scaled) + rng.uniform(-translate, translate) * out;
        Self::placed(side, scaled, out, start.round().clamp(1.0 - scaled, out - 1.0))
    }

    /// Lays the input's side within the scaled one. It is often flush with an end, or the edges would be seldom seen.
    fn patch(side: f64, scaled: f64, out: f64, rng: &mut Rng) -> Self {
        let scaled = scaled.round().max(1.0);
        let (least, most) = ((out - scaled).min(0.0), (out - scaled).max(0.0));
        Self::placed(side, scaled, out, rng.uniform(least - out / 8.0, most + out / 8.0).round().clamp(least, most))
    }

    fn central(side: f64, scaled: f64, out: f64) -> Self {
        Self::placed(side, scaled, out, ((out - scaled) / 2.0).trunc())
    }

    /// The scaled side begins at `start` in the input.
    fn placed(side: f64, scaled: f64, out: f64, start: f64) -> Self {
        let (at, end) = (start.max(0.0), (start + scaled).min(out));
        let from = (at - start) * side / scaled;
        Self { from, span: ((end - at) * side / scaled).min(side - from), at: at as usize, len: (end - at) as usize }
    }
}
