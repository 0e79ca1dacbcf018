//! Instance segmentation: detection, with a mask for each object.

pub(crate) mod mask_loss;

use crate::detect::{self, Detect};
use crate::{Adapted, Fit, Job, Purpose, Result, Task, TaskKind};

/// The side of a cell of the true masks that the loss takes, in input pixels.
pub(crate) const MASK_STRIDE: usize = 4;

pub(crate) struct Segment;

impl TaskKind for Segment {
    fn task(&self) -> Task {
        Task::Segment
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let has_masks =
            job.purpose == Purpose::Predict || job.description().objects.iter().all(|objects| objects.has_masks);
        Ok(match Detect.fits(job)? {
            Fit::No(reason) => Fit::No(reason),
            _ if !detect::can_give_masks(job) => Fit::No(format!("{} gives no masks", job.model_name())),
            // Even a model that was trained on masks is then scored on its boxes.
            _ if !has_masks && job.request.task != Some(self.task()) => Fit::No("most objects have no mask".into()),
            Fit::OnRequest(reason) => Fit::OnRequest(reason),
            Fit::Possible | Fit::Certain => Fit::Certain,
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        detect::adapt(job, self.task(), true)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Detect.describe(criterion)
    }

    fn scores_one_output(&self) -> bool {
        false
    }
}
