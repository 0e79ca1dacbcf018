//! Regression: numbers for each sample, by mean squared error.

mod model;

use onnxfit_data::Target;
use serde::{Deserialize, Serialize};

use crate::metrics::visit_targets;
use crate::shared::head_fit::{HeadFit, Need, are_shares, classes_in};
use crate::shared::network::Activation;
use crate::shared::{examined, own_loss, scores};
use crate::{Adapted, Fit, HeadChoice, Job, Metadata, Purpose, Result, Task, TaskKind};
use model::Regressor;

/// What a saved model records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Criterion {
    SquaredError,
}

pub(crate) struct Regress;

impl TaskKind for Regress {
    fn task(&self) -> Task {
        Task::Regress
    }

    /// Any numbers can be regressed on, so a task that has more to go by comes first.
    fn fits(&self, job: &Job) -> Result<Fit> {
        let target = job.description().target.as_ref().filter(|_| job.purpose != Purpose::Predict);
        Ok(match (examined::misfit(job)?, target) {
            (Some(reason), _) => Fit::No(reason),
            (_, Some(target)) if target.range.is_none() => {
                Fit::OnRequest(format!("`{}` holds names, not numbers", target.name))
            }
            _ => Fit::Possible,
        })
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        let mut fit = HeadFit::new(job)?;
        if fit.network.computes_loss() {
            return own_loss::adapt(job, self.task(), true);
        }
        let is_scored = job.purpose != Purpose::Predict;
        let labels = if is_scored { fit_head(job, &mut fit)? } else { Vec::new() };
        let mut metadata = Metadata::new(self.task(), fit.network.output(), Criterion::SquaredError);
        metadata.labels = labels;
        let pictures = job.examined()?.preprocessing.image.clone().filter(|_| job.purpose == Purpose::Train);
        let target = if is_scored { Target::Real } else { Target::None };
        let means = target_means(job, &target)?.into();
        Ok(fit.finish(metadata, target, Regressor { pictures, means }))
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|Criterion::SquaredError| "mean squared error".into())
    }
}

/// The mean of each of a sample's targets.
fn target_means(job: &Job, target: &Target) -> Result<Vec<f64>> {
    let (mut sums, mut samples) = (Vec::new(), 0);
    visit_targets(job, target, |targets| {
        let width = (targets.count() / targets.shape()[0]).max(1);
        sums.resize(width, 0.0);
        samples += targets.shape()[0];
        targets.to_vec::<f64>().into_iter().enumerate().for_each(|(index, value)| sums[index % width] += value);
    })?;
    Ok(sums.into_iter().map(|sum| sum / samples as f64).collect())
}

/// Gives the network an output for each target. The names that a saved model has for its outputs stay with its head.
fn fit_head(job: &Job, fit: &mut HeadFit) -> Result<Vec<String>> {
    let (examined, target) = (job.examined()?, fit.target()?);
    if let Some(hidden) = examined.hidden
        && let Some(outputs) = hidden.at_each_position(&target.shape, &fit.output)
    {
        // Numbers may be asked of features, or of a layer whose activation bounds them.
        let is_answer = hidden.could_be(outputs, &fit.output) || (!hidden.is_certain && fit.output.len() == 1);
        if !is_answer {
            fit.lacks_head(outputs)?;
        }
    }
    let (need, activation) = (Need::of_elements(target, &fit.output), fit.network.activation());
    let stays = need.is_met && fit.choice != HeadChoice::New;
    let stored = job.opened.stored_for_output().map(|stored| stored.labels.clone());
    let labels = stored.filter(|labels| stays && labels.len() == classes_in(target, &fit.output)).unwrap_or_default();
    let are_logarithms = target.range.is_some_and(|(_, greatest)| greatest <= 0.0);
    if fit.meet(need, activation.is_some() && !are_shares(target) && !are_logarithms, false)? {
        fit.set_activation(fit.network.activation().filter(|&own| own == Activation::Sigmoid && are_shares(target)))?;
    }
    scores::check_shapes(&examined.sample, &fit.network, &fit.output, &target.shape)?;
    Ok(labels)
}
