//! Semantic segmentation: a class for each pixel, learnt from masks in image files.

mod backbone;
mod classes;
mod decoder;
mod defaults;
mod fitting;
mod heads;
mod images;
mod logits;
mod metric;
mod model;

use onnxfit_data::dense::MaskCodes;
use onnxfit_onnx::Model;
use serde::{Deserialize, Serialize};

use crate::shared::maps;
use crate::{Adapted, Family, Fit, Job, Purpose, Result, Task, TaskKind};

/// What a saved model records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Criterion {
    CrossEntropy { masks: MaskCodes },
}

pub(crate) struct Semantic;

impl TaskKind for Semantic {
    fn task(&self) -> Task {
        Task::Semantic
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let has_masks = job.description().pairs.as_ref().is_some_and(|pairs| pairs.masks.is_some());
        Ok(match maps::misfit(job) {
            Some(reason) => Fit::No(reason),
            None if job.purpose == Purpose::Predict => maps::fit_for_answers(job, self.task()),
            None if has_masks => Fit::Certain,
            None => Fit::No(format!("{} has no mask for each image, such as `masks/` beside `images/`", job.path)),
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        fitting::adapt(job)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        let Criterion::CrossEntropy { masks } = Criterion::deserialize(criterion)?;
        if !(2..=MaskCodes::MAX_CLASSES).contains(&masks.classes.len()) {
            return Err(serde::de::Error::custom("its masks have too few or too many classes"));
        }
        Ok("cross-entropy at each pixel".into())
    }

    fn recognise(&self, model: &Model) -> Option<Family> {
        decoder::backbone(model).map(|backbone| Family {
            task: self.task(),
            name: "decoder".into(),
            description: "cross-entropy at each pixel".into(),
            takes_one_image: false,
            unit_range_since: None,
            head_weights: decoder::weights(model),
            backbone: Some(backbone),
        })
    }
}
