//! The samples with the highest loss, for the report.

use onnxfit_data::ImagePipeline;
use onnxfit_tensor::Tensor;
use onnxfit_train::Mistake;
use serde::{Deserialize, Serialize};

use crate::shared::labels::label;
use crate::{Inference, LOSSES, Result};

/// How many samples are kept.
const KEPT: usize = 24;
/// How many of a sample's targets the report shows.
const SHOWN_TARGETS: usize = 8;

/// Highest loss first.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Mistakes(pub Vec<Mistake>);

impl Mistakes {
    /// `expected` and `predicted` have a value for each term of the loss. With `labels` those are classes, and with a
    /// `pipeline` each sample gets a picture.
    pub fn update(
        &mut self,
        inference: &Inference,
        (expected, predicted): (&[f32], &[f32]),
        labels: Option<&[String]>,
        pipeline: Option<&ImagePipeline>,
    ) -> Result<()> {
        let (losses, width) = (inference.outputs[LOSSES].values::<f32>()?, expected.len() / inference.part.len());
        let samples = losses.chunks(width).zip(expected.chunks(width).zip(predicted.chunks(width)));
        for (sample, (losses, (expected, predicted))) in samples.enumerate().filter(|(_, (_, (e, p)))| e != p) {
            let loss = losses.iter().copied().map(f64::from).sum::<f64>() / width as f64;
            self.offer(loss, || Mistake {
                input: inference.part.origin(sample).to_string(),
                expected: shown(expected, labels),
                predicted: shown(predicted, labels),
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

fn shown(values: &[f32], labels: Option<&[String]>) -> String {
    let text = |&value: &f32| match labels {
        Some(labels) if value >= 0.0 => label(labels, value.round() as usize),
        _ => value.to_string(),
    };
    let more = (values.len() > SHOWN_TARGETS).then(|| "…".to_owned());
    values.iter().take(SHOWN_TARGETS).map(text).chain(more).collect::<Vec<_>>().join(", ")
}

fn thumbnail(pipeline: &ImagePipeline, input: &Tensor, sample: usize) -> Option<Vec<u8>> {
    let pixels = input.values::<f32>().ok()?.chunks(pipeline.shape().iter().product()).nth(sample)?;
    Some(pipeline.image(pixels)?.to_png())
}
