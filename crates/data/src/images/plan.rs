//! Chooses the part of an image that is used, and its size in the input.

use std::ops::Range;

use onnxfit_jpeg::MAX_REDUCTION;

use super::augment::{least_crop, random_crop};
use super::{Augment, Filter, ImagePipeline, Placement, Resize};
use crate::Rng;

/// A reduced image stays at least this many times as large as scoring would make it, which hides that the decoder's
/// filter is a plain box. It is Pillow's `reducing_gap` for thumbnails, and leaves room for any zoom.
const REDUCING_GAP: f64 = 2.0;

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
        Self::augmented(pipeline, &pipeline.augment, height, width, rng)
    }

    fn augmented(pipeline: &ImagePipeline, augment: &Augment, height: usize, width: usize, rng: &mut Rng) -> Self {
        let (h, w) = (height as f64, width as f64);
        let whole = Self { height: pipeline.height, width: pipeline.width, ..Self::unchanged(height, width) };
        let (out_h, out_w) = (pipeline.height as f64, pipeline.width as f64);
        if let Some(min_area) = augment.min_crop_area {
            let (aspect, size) = crop_shape(pipeline, h, w);
            let ([left, top, w, h], [height, width]) = (random_crop(width, height, min_area, aspect, rng), size);
            return Self { rows: top..top + h, crop: [left as f64, 0.0, w as f64, h as f64], height, width, ..whole };
        }
        if let Some(scaled) = pipeline.scaled {
            let [scaled_h, scaled_w] = scaled.size([h, w]);
            if augment.patches {
                let zoom = rng.uniform(1.0 - augment.zoom, 1.0 + augment.zoom);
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
        if augment.crops() {
            let zoom = rng.uniform(1.0 - augment.zoom, 1.0 + augment.zoom);
            let rows = Window::random(h, scale_y * zoom, out_h, augment.translate, rng);
            let columns = Window::random(w, scale_x * zoom, out_w, augment.translate, rng);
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

    /// By how much an image may be reduced as it is decoded, so that no plan for it has to enlarge it again.
    ///
    /// It is the same for every crop, so a cache can keep the reduced image. Only training's images are reduced: scores
    /// and answers must be those that a user gets with Pillow.
    pub fn reduction(pipeline: &ImagePipeline, [height, width]: [usize; 2]) -> usize {
        if pipeline.augment == Augment::default() {
            return 1;
        }
        let scored = Self::augmented(pipeline, &Augment::default(), height, width, &mut Rng::keyed(&[]));
        let [shrink_y, shrink_x] = scored.shrinking();
        let mut most = shrink_y.min(shrink_x) / REDUCING_GAP;
        if let Some(min_area) = pipeline.augment.min_crop_area {
            let (aspect, size) = crop_shape(pipeline, height as f64, width as f64);
            let least = least_crop(width, height, min_area, aspect);
            most = most.min(least[0] / size[0] as f64).min(least[1] / size[1] as f64);
        }
        1 << (most as usize).clamp(1, MAX_REDUCTION).ilog2()
    }

    /// The image's pixels for each of the result's, down and across.
    pub fn shrinking(&self) -> [f64; 2] {
        [self.crop[3] / self.height as f64, self.crop[2] / self.width as f64]
    }

    /// Which of `rows` the filter reads, counted from the first, and which columns of an image so wide.
    pub fn reach(&self, filter: Filter, width: usize) -> [Range<usize>; 2] {
        let support = if filter == Filter::Bicubic { 2.0 } else { 1.0 };
        [0, 1].map(|axis| {
            let (start, span) = (self.crop[1 - axis], self.crop[3 - axis]);
            let margin = support * self.shrinking()[axis].max(1.0) + 1.0;
            (start - margin) as usize..((start + span + margin).ceil() as usize).min([self.rows.len(), width][axis])
        })
    }

    /// How an image of this size maps to the plan's result.
    pub fn placement(&self, height: usize, width: usize) -> Placement {
        let [left, top, crop_width, crop_height] = self.crop;
        let scale = [self.width as f64 / crop_width, self.height as f64 / crop_height];
        let offset = [-left * scale[0], -(top + self.rows.start as f64) * scale[1]];
        Placement { index: 0, height, width, scale, offset }
    }
}

/// The ratio of width to height around which an image's random crops vary, and the height and width that they get.
fn crop_shape(pipeline: &ImagePipeline, height: f64, width: f64) -> (f64, [usize; 2]) {
    let (size, out_h, out_w) = ([pipeline.height, pipeline.width], pipeline.height as f64, pipeline.width as f64);
    match pipeline.resize {
        _ if !pipeline.augment.crop_follows_resize => (1.0, size),
        Resize::Crop => (out_w / out_h, size),
        Resize::Stretch => (width / height, size),
        Resize::Letterbox => {
            let scale = (out_h / height).min(out_w / width);
            (width / height, [height, width].map(|side| ((side * scale).round() as usize).max(1)))
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Channels, Scaled};

    #[test]
    fn no_plan_enlarges_a_reduced_image() {
        let (mut rng, mut seen) = (Rng::keyed(&[0]), [0; MAX_REDUCTION + 1]);
        for _ in 0..4000 {
            let mut pipeline = ImagePipeline::new(16 + rng.below(48), 16 + rng.below(48), Channels::Rgb);
            pipeline.resize = [Resize::Crop, Resize::Stretch, Resize::Letterbox][rng.below(3)];
            pipeline.scaled = rng.chance(0.2).then_some(Scaled::Shorter(70));
            let size = [(); 2].map(|()| 100 + rng.below(2000));
            assert_eq!(Plan::reduction(&pipeline, size), 1);
            pipeline.augment = Augment {
                min_crop_area: rng.chance(0.6).then(|| rng.uniform(0.0, 1.0)),
                crop_follows_resize: rng.chance(0.5),
                patches: rng.chance(0.5),
                zoom: rng.uniform(0.0, 0.8),
                ..Augment::default()
            };
            let reduction = Plan::reduction(&pipeline, size);
            seen[reduction] += 1;
            for _ in 0..if reduction > 1 { 20 } else { 0 } {
                let shrinking = Plan::new(&pipeline, size[0], size[1], &mut rng).shrinking();
                assert!(shrinking.iter().all(|&own| own >= reduction as f64), "{size:?} {pipeline:?}");
            }
        }
        assert!([1, 2, 4, 8].iter().all(|&reduction| seen[reduction] > 100), "{seen:?}");
    }
}
