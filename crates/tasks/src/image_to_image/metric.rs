//! The mean of each whole image's peak signal-to-noise ratio.

use onnxfit_data::dense::{Picture, Region};
use onnxfit_data::{Channels, ImagePipeline, Layout, Placement};
use onnxfit_train::{Details, Drawing, Metrics};
use serde::{Deserialize, Serialize};

use super::model::Translator;
use crate::metrics::gallery::Gallery;
use crate::metrics::{LossSum, Metric};
use crate::{Inference, Purpose, Result};

/// What an exact answer scores, in decibels.
const MOST_PSNR: f64 = 100.0;
/// The report shows this much of an image's middle, pixel for pixel.
const DRAWN_SIDE: usize = 160;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sums {
    images: f64,
    /// The sums of the PSNRs and of the mean squared errors: of the model, of its input, and of the constant answer.
    totals: [[f64; 2]; 3],
    gallery: Gallery,
}

fn psnr(mean_squared_error: f64) -> f64 {
    (-10.0 * mean_squared_error.log10()).clamp(f64::NEG_INFINITY, MOST_PSNR)
}

impl Sums {
    fn scores(&self, of: usize) -> Metrics {
        let ([psnr, error], input) = (self.totals[of].map(|sum| sum / self.images), self.totals[1][0] / self.images);
        [("psnr", psnr), ("psnr_gain", psnr - input), ("loss", error)].into_iter().collect()
    }
}

fn draw(pictures: [&Picture; 3]) -> Vec<u8> {
    let mut plain = ImagePipeline::new(1, 1, if pictures[0].channels == 1 { Channels::Gray } else { Channels::Rgb });
    plain.layout = Layout::Nhwc;
    let whole = [pictures[0].height, pictures[0].width];
    let size = whole.map(|side| side.min(DRAWN_SIDE));
    let middle = Region { start: [0, 1].map(|axis| (whole[axis] - size[axis]) / 2), size };
    let cut =
        |picture: &Picture| Picture { levels: picture.tile(&plain, middle), ..Picture::new(size, picture.channels) };
    Picture::side_by_side(&pictures.map(cut)).to_png()
}

impl Metric for Translator {
    type Sums = Sums;

    fn start(&self) -> Sums {
        Sums::default()
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        let part = &inference.part;
        let (input, target) = (self.picture(part, 0)?, self.picture(part, 1)?);
        let answer = self.answer(inference, &input)?;
        let size = [answer.height, answer.width];
        let (input, mut constant) =
            (input.with_channels(answer.channels).resized(size), Picture::new(size, answer.channels));
        let colour = Picture { levels: self.mean.into(), ..Picture::new([1, 1], 3) }.with_channels(answer.channels);
        constant.levels = colour.levels.repeat(size[0] * size[1]);
        let errors = [&answer, &input, &constant].map(|own| own.mean_squared_error(&target));
        for (totals, error) in sums.totals.iter_mut().zip(errors) {
            *totals = [totals[0] + psnr(error), totals[1] + error];
        }
        sums.images += 1.0;
        if let Some(Placement { index, .. }) = Placement::of(part, 0).filter(|_| self.purpose == Purpose::Train) {
            let [after, before] = [psnr(errors[0]), psnr(errors[1])];
            sums.gallery.offer(index, after, || Drawing {
                input: format!("{}: from {before:.2} to {after:.2} dB", part.origin(0)),
                png: draw([&input, &target, &answer]),
            });
        }
        Ok(())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        sums.images += other.images;
        sums.totals.iter_mut().flatten().zip(other.totals.iter().flatten()).for_each(|(sum, other)| *sum += other);
        sums.gallery.merge(other.gallery);
    }

    fn finish(&self, sums: &Sums, _: LossSum) -> Metrics {
        sums.scores(0)
    }

    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        Some(sums.scores(2))
    }

    fn details(&self, sums: Sums) -> Details {
        let mut details = Details::default();
        details.drawings = sums.gallery.into_drawings();
        details.panels = "the middle of the input, of its target and of the model's answer".into();
        details
    }
}
