//! The samples with the highest loss, for the report.

use onnxfit_data::ImagePipeline;
use onnxfit_tensor::Tensor;
use onnxfit_train::Mistake;
use serde::{Deserialize, Serialize};

use crate::{Inference, LOSSES, Result};

/// How many samples are kept.
const KEPT: usize = 24;
/// How many of a sample's targets the report shows.
const SHOWN_TARGETS: usize = 8;

/// Highest loss first.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Mistakes(pub Vec<Mistake>);

impl Mistakes {
    /// `expected` and `predicted` have a value for each term of the loss. `shown` puts one sample's into words, and
    /// with a `pipeline` each sample gets a picture.
    pub fn update(
        &mut self,
        inference: &Inference,
        (expected, predicted): (&[f32], &[f32]),
        shown: impl Fn(&[f32]) -> String,
        pipeline: Option<&ImagePipeline>,
    ) -> Result<()> {
        let (losses, width) = (inference.outputs[LOSSES].values::<f32>()?, expected.len() / inference.part.len());
        let samples = losses.chunks(width).zip(expected.chunks(width).zip(predicted.chunks(width)));
        for (sample, (losses, (expected, predicted))) in samples.enumerate().filter(|(_, (_, (e, p)))| e != p) {
            let loss = losses.iter().copied().map(f64::from).sum::<f64>() / width as f64;
            self.offer(loss, || Mistake {
                input: inference.part.origin(sample).to_string(),
                expected: shown(expected),
                predicted: shown(predicted),
                loss,
                png: pipeline.and_then(|pipeline| thumbnail(pipeline, &inference.inputs[0].1, sample)),
            });
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|mistake| self.offer(mistake.loss, || mistake));
    }

    /// Keeps a sample if it is among the worst so far.
    fn offer(&mut self, loss: f64, describe: impl FnOnce() -> Mistake) {
        let place = self.0.partition_point(|kept| kept.loss >= loss);
        if place < KEPT {
            self.0.insert(place, describe());
            self.0.truncate(KEPT);
        }
    }
}

/// The first few of a sample's targets or answers.
pub(crate) fn listed(mut items: impl Iterator<Item = String>) -> String {
    let mut shown = Vec::from_iter(items.by_ref().take(SHOWN_TARGETS));
    shown.extend(items.next().map(|_| "…".to_owned()));
    shown.join(", ")
}

fn thumbnail(pipeline: &ImagePipeline, input: &Tensor, sample: usize) -> Option<Vec<u8>> {
    let pixels = input.values::<f32>().ok()?.chunks(pipeline.shape().iter().product()).nth(sample)?;
    Some(pipeline.image(pixels)?.to_png())
}
