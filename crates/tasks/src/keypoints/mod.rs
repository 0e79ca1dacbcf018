//! Keypoints: detection, with the same list of points on each object.

pub(crate) mod loss;

use crate::detect::{self, Detect};
use crate::{Adapted, Fit, Job, Purpose, Result, Task, TaskKind};

pub(crate) struct Keypoints;

impl TaskKind for Keypoints {
    fn task(&self) -> Task {
        Task::Keypoints
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let is_scored = job.purpose != Purpose::Predict;
        let has_points = job.description().objects.as_ref().is_some_and(|objects| objects.skeleton.is_some());
        Ok(match Detect.fits(job)? {
            Fit::No(reason) => Fit::No(reason),
            _ if is_scored && !has_points => Fit::No(format!("{} has no keypoints in COCO's or YOLO's form", job.path)),
            _ if !detect::can_give_keypoints(job) => {
                Fit::No(format!("{} gives no keypoints; start from a pose model or a classifier", job.model_name()))
            }
            Fit::OnRequest(reason) if !is_scored => Fit::OnRequest(reason),
            _ => Fit::Certain,
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        detect::adapt(job, self.task(), false)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Detect.describe(criterion)
    }

    fn scores_one_output(&self) -> bool {
        false
    }
}
