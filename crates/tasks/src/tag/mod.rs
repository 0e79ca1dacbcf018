//! Tagging: a class for each word, such as the entity that it belongs to.

mod entities;
mod fitting;
mod metric;
mod model;
mod words;

use onnxfit_data::{Input, TargetKind};
use serde::{Deserialize, Serialize};

use crate::{Adapted, Fit, Job, Purpose, Result, Task, TaskKind};

/// What a saved model records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Criterion {
    CrossEntropy,
}

pub(crate) struct Tag;

impl TaskKind for Tag {
    fn task(&self) -> Task {
        Task::Tag
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let has_tags = job.description().target.as_ref().is_some_and(|target| target.kind == TargetKind::Tags);
        Ok(match job.description().input {
            Input::Text { .. } if has_tags || self.claims(job)? => Fit::Certain,
            Input::Text { .. } if job.purpose == Purpose::Predict => {
                Fit::OnRequest("the model's classes are not named as tags".into())
            }
            _ => Fit::No(format!("{} has no tag for each word", job.path)),
        })
    }

    fn claims(&self, job: &Job) -> Result<bool> {
        let has_entities = job.own_labels.iter().flat_map(|own| &own.names).any(|name| name.starts_with("I-"));
        let has_tokens = job.opened.network.output_spec().shape.is_some_and(|dims| dims.len() == 3);
        Ok(job.purpose == Purpose::Predict
            && matches!(job.description().input, Input::Text { .. })
            && has_entities
            && has_tokens)
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        fitting::adapt(job)
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion)
            .map(|Criterion::CrossEntropy| "cross-entropy at each word's first token".into())
    }

    fn scores_one_output(&self) -> bool {
        false
    }
}
