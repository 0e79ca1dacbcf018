//! Scoring a detector on one set of images.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use onnxfit_coco::{self as coco, Matches};
use onnxfit_data::{Batch, IMAGE};
use onnxfit_train::{Details, Drawing, Metrics};
use serde::{Deserialize, Serialize};

use super::detection::{RawDetection, draw};
use super::detector::{Detector, placement};
use super::rows;
use crate::metrics::average_precision::AveragePrecision;
use crate::metrics::{LossSum, Metric};
use crate::{Answer, Error, Inference, LOSSES, Result};

/// The report shows the first images of a set: as many as have this many pixels in all, within bounds.
const DRAWN: (usize, usize, usize) = (600_000, 2, 12);

pub(super) struct DetectionMetric {
    pub detector: Arc<Detector>,
    pub truth: AveragePrecision,
    /// For each of the truth's categories, whether its detections are kept in `results`.
    pub is_written: Vec<bool>,
    pub results: Mutex<Vec<coco::Detection<'static>>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Sums {
    matches: Vec<Matches>,
    has_loss: bool,
    /// Each with its image's position.
    drawings: Vec<(usize, Drawing)>,
}

impl DetectionMetric {
    /// The input as the detector saw it, with what it found there.
    fn drawing(&self, part: &Batch, sample: usize, raw: &[RawDetection]) -> Result<Option<Drawing>> {
        let mut unmoved = placement(part, sample)?;
        [unmoved.height, unmoved.width] = self.detector.size();
        (unmoved.scale, unmoved.offset) = ([1.0; 2], [0.0; 2]);
        let shown =
            self.detector.placed(raw.iter().filter(|one| f64::from(one.score) >= Answer::SHOWN_SCORE), &unmoved)?;
        let image = part.get(IMAGE).and_then(|images| self.detector.pipeline.image(rows(images).nth(sample)?));
        Ok(image.map(|image| Drawing { input: part.origin(sample).to_string(), png: draw(&image, &shown).to_png() }))
    }
}

impl Metric for DetectionMetric {
    type Sums = Sums;

    fn start(&self) -> Sums {
        Sums { matches: self.truth.start(), has_loss: false, drawings: Vec::new() }
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        let (detector, part) = (&self.detector, &inference.part);
        let drawn = (DRAWN.0 / detector.size().iter().product::<usize>()).clamp(DRAWN.1, DRAWN.2);
        sums.has_loss |= inference.outputs.get(LOSSES).is_some();
        for sample in 0..part.len() {
            let (raw, placement) = (detector.select(inference, sample, 0.0)?, placement(part, sample)?);
            let found = detector.placed(raw.iter().filter(|one| one.class < detector.labels.len()), &placement)?;
            let results = Vec::from_iter(found.iter().map(|found| found.to_result(placement.index)));
            self.truth.update(&mut sums.matches, placement.index, &results)?;
            let written = results.into_iter().filter(|one| self.is_written[one.category]);
            self.results.lock().unwrap_or_else(PoisonError::into_inner).extend(written);
            if placement.index < drawn {
                sums.drawings.extend(self.drawing(part, sample, &raw)?.map(|drawing| (placement.index, drawing)));
            }
        }
        Ok(())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        AveragePrecision::merge(&mut sums.matches, other.matches);
        sums.has_loss |= other.has_loss;
        sums.drawings.extend(other.drawings);
    }

    fn finish(&self, sums: &Sums, loss: LossSum) -> Metrics {
        let loss = sums.has_loss.then(|| ("loss".to_owned(), loss.sum / loss.count.max(1.0)));
        loss.into_iter().chain(self.truth.scores(&sums.matches)).collect()
    }

    /// An answer that ignores the image finds nothing.
    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        Some(self.truth.scores(&sums.matches).into_iter().map(|(name, value)| (name, value.min(0.0))).collect())
    }

    fn details(&self, mut sums: Sums) -> Details {
        sums.drawings.sort_by_key(|(image, _)| *image);
        let mut details = Details::default();
        details.classes = self.truth.class_tables(&sums.matches);
        details.drawings = sums.drawings.into_iter().map(|(_, drawing)| drawing).collect();
        details
    }

    fn write_results(&self, path: &Path) -> Result<()> {
        let results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
        let file = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create(path));
        file.and_then(|file| coco::write_results(file, self.truth.dataset(), &*results))
            .map_err(|cause| Error::write(path, cause))
    }
}
