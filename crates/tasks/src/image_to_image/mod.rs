//! Image to image: denoising, upscaling and the like, learnt from pairs of image files.

mod fitting;
mod metric;
mod model;
mod tiling;

use serde::{Deserialize, Serialize};

use crate::shared::maps;
use crate::{Adapted, Fit, Job, Purpose, Result, Task, TaskKind};

/// What a saved model records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Criterion {
    /// A level from 0 to 1 is `output * std + mean`.
    SquaredError { scale: usize, mean: Vec<f32>, std: Vec<f32> },
}

pub(crate) struct ImageToImage;

impl TaskKind for ImageToImage {
    fn task(&self) -> Task {
        Task::ImageToImage
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let has_images = job.description().pairs.as_ref().is_some_and(|pairs| pairs.images.is_some());
        Ok(match maps::misfit(job) {
            Some(reason) => Fit::No(reason),
            None if job.purpose == Purpose::Predict => maps::fit_for_answers(job, self.task()),
            None if has_images => Fit::Certain,
            None => Fit::No(format!(
                "{} has no target for each image, such as `clean/` beside `noisy/`; --target names the targets' folder",
                job.path
            )),
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        fitting::adapt(job)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|Criterion::SquaredError { scale, .. }| match scale {
            1 => "mean squared error".into(),
            scale => format!("mean squared error at {scale} times the size"),
        })
    }
}
