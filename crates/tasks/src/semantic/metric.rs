//! Scoring a segmenter, on each mask at its own size.

use onnxfit_data::dense::{ClassMap, Picture, VOID, whole_files};
use onnxfit_train::{Details, Drawing, Metrics};
use serde::{Deserialize, Serialize};

use super::model::{Segmenter, placement};
use crate::metrics::accuracy::ClassCounts;
use crate::metrics::frequencies::{Frequencies, LabelSpace};
use crate::metrics::gallery::Gallery;
use crate::metrics::{LossSum, Metric};
use crate::{Error, Inference, Purpose, Result};

/// The longer side of an image in the report.
const DRAWN_SIDE: usize = 200;
/// How much of a class's colour a drawing lays over the image.
const OPACITY: f32 = 0.6;

#[derive(Serialize, Deserialize)]
pub(super) struct Sums {
    counts: ClassCounts,
    seen: Frequencies,
    gallery: Gallery,
}

fn scores(counts: &ClassCounts, loss: f64) -> Metrics {
    let scores = [("miou", counts.mean_iou()), ("dice", counts.macro_f1()), ("accuracy", counts.accuracy())];
    scores.into_iter().chain([("loss", loss)]).collect()
}

/// Hues a golden angle apart, after a dark one for the background.
fn distinct_colour(class: usize) -> [u8; 3] {
    let channel = |phase: f64| {
        let place = (phase + 6.0 * 0.381_966 * class.saturating_sub(1) as f64) % 6.0;
        (255.0 - 215.0 * place.min(4.0 - place).clamp(0.0, 1.0)) * if class % 2 == 1 { 1.0 } else { 0.8 }
    };
    if class == 0 { [30, 30, 70] } else { [5.0, 3.0, 1.0].map(|phase| channel(phase) as u8) }
}

impl Segmenter {
    fn space(&self) -> LabelSpace {
        LabelSpace { groups: 1, classes: self.labels.len(), has_positions: true }
    }

    fn colours(&self) -> Vec<[u8; 3]> {
        self.codes.colours().into_iter().enumerate().map(|(class, own)| own.unwrap_or(distinct_colour(class))).collect()
    }

    /// The image, and beside it the image under each of the maps.
    fn draw(&self, file: &[u8], maps: [&ClassMap; 2]) -> Vec<u8> {
        let size = [maps[0].height, maps[0].width];
        let [height, width] = size.map(|side| (side * DRAWN_SIDE / size[0].max(size[1])).max(1));
        let image =
            Picture::decode(file, 3).map_or(Picture::new([height, width], 3), |own| own.resized([height, width]));
        let colours = self.colours();
        let [truth, answer] = maps.map(|map| {
            let mut drawn = image.clone();
            for (at, pixel) in drawn.levels.chunks_exact_mut(3).enumerate() {
                let class = map.classes[at / width * map.height / height * map.width + at % width * map.width / width];
                for (level, &own) in pixel.iter_mut().zip(colours.get(usize::from(class)).into_iter().flatten()) {
                    *level += OPACITY * (f32::from(own) / 255.0 - *level);
                }
            }
            drawn
        });
        Picture::side_by_side(&[image, truth, answer]).to_png()
    }
}

impl Metric for Segmenter {
    type Sums = Sums;

    fn start(&self) -> Sums {
        Sums {
            counts: ClassCounts::new(self.space()),
            seen: Frequencies::new(self.space()),
            gallery: Gallery::default(),
        }
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        for sample in 0..inference.part.len() {
            let [Some(image), Some(mask)] = whole_files(&inference.part, sample) else {
                return Err(Error::internal("a scored image comes without its mask's file"));
            };
            let truth = self.codes.read(mask).map_err(|cause| inference.part.origin(sample).error(cause))?;
            let answer = self.classes(inference, sample, Some([truth.height, truth.width]))?;
            let (mut wrong, mut counted) = (0, 0);
            truth.compare(&answer, |truth, answer, pixels| {
                if truth != VOID {
                    sums.counts.add_many(truth.into(), answer.into(), pixels);
                    sums.seen.counts[usize::from(truth)] += pixels as f64;
                    (wrong, counted) = (wrong + if truth == answer { 0 } else { pixels }, counted + pixels);
                }
            });
            if self.purpose == Purpose::Train {
                let accuracy = 1.0 - wrong as f64 / counted.max(1) as f64;
                sums.gallery.offer(placement(inference, sample)?.index, accuracy, || Drawing {
                    input: format!("{}: accuracy {accuracy:.3}", inference.part.origin(sample)),
                    png: self.draw(image, [&truth, &answer]),
                });
            }
        }
        Ok(())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        sums.counts.merge(other.counts);
        sums.seen.merge(&other.seen);
        sums.gallery.merge(other.gallery);
    }

    fn finish(&self, sums: &Sums, loss: LossSum) -> Metrics {
        scores(&sums.counts, loss.mean())
    }

    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        let mut priors = Frequencies::new(self.space());
        priors.counts.iter_mut().zip(self.counts.iter()).for_each(|(prior, count)| *prior = count.all as f64);
        Some(scores(&sums.counts.of_constant(&priors), priors.cross_entropy(&sums.seen)))
    }

    fn details(&self, sums: Sums) -> Details {
        let mut details = Details::default();
        (details.by_class, details.drawings) = (sums.counts.by_class(&self.labels), sums.gallery.into_drawings());
        details.confusion = sums.counts.into_matrix(&self.labels);
        details.panels = "the image, its mask and the model's answer".into();
        details.legend = self.labels.iter().cloned().zip(self.colours()).collect();
        details
    }
}
