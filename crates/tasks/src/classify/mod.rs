//! Classification: a class for each sample or position, or a yes or a no for each class.

mod balance;
mod classes;
mod criterion;
mod fitting;
mod masks;
mod metric;
mod model;
mod need;

use onnxfit_data::{Target, TargetKind, TargetSummary};
use serde::Deserialize;

use crate::shared::examined::{self, Examined};
use crate::shared::feed::without_ones;
use crate::shared::head_fit::HeadFit;
use crate::shared::own_loss;
use crate::{Adapted, Fit, Job, Metadata, Purpose, Result, Task, TaskKind};
use criterion::Criterion;
use model::Classifier;

pub(crate) struct Classify;

impl TaskKind for Classify {
    fn task(&self) -> Task {
        Task::Classify
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        if let Some(reason) = examined::misfit(job)? {
            return Ok(Fit::No(reason));
        }
        let (examined, stored) = (job.examined()?, job.opened.stored_for_output().map(|stored| stored.task));
        let (is_evident, reason) = match &job.description().target {
            _ if job.purpose == Purpose::Predict => {
                (gives_classes(job, examined), "the model's output does not look like classes")
            }
            Some(target) => {
                (holds_classes(target, examined, stored), "the target holds numbers that do not look like classes")
            }
            None => (stored == Some(Task::Classify), "the data has no target"),
        };
        Ok(if is_evident { Fit::Certain } else { Fit::OnRequest(reason.into()) })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        let mut fit = HeadFit::new(job)?;
        if fit.network.computes_loss() {
            return own_loss::adapt(job, self.task(), false);
        }
        let ((criterion, labels), target) = if job.purpose == Purpose::Predict {
            (fitting::for_answers(job)?, Target::None)
        } else {
            let (criterion, labels) = fitting::for_targets(job, &mut fit)?;
            let target = criterion.encoding(&masks::decoded(fit.target()?, job.examined()?), &fit.output, &labels);
            ((criterion, labels), target)
        };
        let pictures = job.examined()?.preprocessing.image.clone().filter(|_| job.purpose == Purpose::Train);
        let mut model = Classifier { pictures, ..Classifier::new(criterion, &labels, &fit.output) };
        if job.purpose == Purpose::Train {
            model.learn_priors(job, &target, &fit.output)?;
        }
        let mut metadata = Metadata::new(self.task(), fit.network.output(), criterion);
        metadata.labels = labels;
        Ok(fit.finish(metadata, target, model))
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|criterion| criterion.to_string())
    }
}

/// Whether an output that comes with no targets has names, an activation, or an axis that can run over classes.
fn gives_classes(job: &Job, examined: &Examined) -> bool {
    let Examined { network, output, .. } = examined;
    let names = job.request.labels.iter().chain(job.own_labels.as_ref().map(|own| &own.names));
    let has_scores = network.activation().is_some() || criterion::likely_class_axis(output).is_some();
    names.into_iter().any(|names| *output == [names.len()]) || (has_scores && !examined.has_features())
}

/// Whether a target holds classes, given the output that it will be compared with and the model's earlier task.
fn holds_classes(target: &TargetSummary, examined: &Examined, stored: Option<Task>) -> bool {
    let Some((least, greatest)) = target.range else { return true };
    // The width of an encoder says nothing about the task.
    let output = if examined.has_features() && examined.output.len() == 1 { &[2] } else { &examined.output[..] };
    let outputs = output.iter().product::<usize>();
    let are_indices = !target.classes.is_empty() && least >= 0.0 && greatest < outputs as f64;
    match (stored, target.kind) {
        (Some(task), _) if task != Task::Classify && outputs == target.shape.iter().product::<usize>() => false,
        _ if masks::coding(target, examined).is_some() => true,
        (Some(Task::Classify), TargetKind::Real) => !target.classes.is_empty(),
        // A few prices or sizes, for a model with an output for each.
        (_, TargetKind::Real) if target.shape.is_empty() && outputs == target.classes.len() && outputs <= 20 => true,
        (_, TargetKind::Real) => are_indices && outputs > 1,
        // Whole numbers, such as ratings, for a model that gives one plain number.
        (None, TargetKind::Classes) if outputs == 1 && examined.network.activation().is_none() => {
            target.classes.len() <= 2
        }
        // A Tanh gives -1 and 1 as they are.
        (None, TargetKind::MultiHot) if least < 0.0 => {
            !examined.network.model().producer(examined.network.output()).is_some_and(|node| node.is("Tanh"))
        }
        (_, TargetKind::PerPosition) => greatest <= 1.0 || without_ones(&target.shape) != without_ones(output),
        _ => true,
    }
}
