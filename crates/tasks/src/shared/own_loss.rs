//! Training on a loss that the model computes itself, under the name of whichever task its targets suggest.

use onnxfit_data::{Batch, NamedTensors, Part, Target, TargetSummary};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_tensor::DType;
use onnxfit_train::Goal;

use super::head_fit::HeadFit;
use super::labels::is_numbered;
use super::{class_list, scores};
use crate::metrics::{AnyMetric, MeanLoss};
use crate::{Adapted, Answer, Error, Inference, Job, LOSSES, Metadata, Network, Result, Targets, Task, TaskModel};

/// What a saved model records.
pub(crate) fn criterion() -> serde_json::Value {
    serde_json::json!({"kind": "own"})
}

pub(crate) fn adapt(job: &Job, task: Task, has_real_targets: bool) -> Result<Adapted> {
    let (fit, target) = (HeadFit::new(job)?, job.description().target.as_ref());
    let mut metadata = Metadata::new(task, fit.network.output(), criterion());
    let stored = job.opened.stored_for_output().map(|stored| stored.labels.clone()).filter(|labels| !labels.is_empty());
    let named = target.filter(|target| target.range.is_none()).map(TargetSummary::labels);
    metadata.labels = job.request.labels.clone().or(stored).or(named).unwrap_or_default();
    let form = match target {
        None => Target::None,
        Some(target) if target.shape.iter().product::<usize>() == 1 && !is_numbered(&metadata.labels) => {
            Target::Classes(metadata.labels.clone())
        }
        Some(_) => Target::Real,
    };
    Ok(fit.finish(metadata, form, OwnLoss { has_real_targets }))
}

struct OwnLoss {
    has_real_targets: bool,
}

/// The mean loss, once for each sample, so that batches count by their size.
fn terms(network: &Network, scope: &Scope, options: TraceOptions) -> Result<Value> {
    let (b, output) = (scope.b, scores::forward(network, scope, false, options)?);
    b.set_name("loss");
    Ok(b.broadcast(b.mean_all(output)?, &b.shape(scope.input(scores::TARGETS)?)[..1])?)
}

impl TaskModel for OwnLoss {
    /// The true targets are among the model's inputs, so these only count the samples.
    fn targets(&self, _: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        scores::targets(part, vec![0.0; part.len()], DType::F32, |_| None)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        Ok(scope.b.sum_all(terms(network, scope, options)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        Ok(scope.b.output(LOSSES, terms(network, scope, options)?)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(MeanLoss.into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        vec![("loss".into(), Goal::Lower)]
    }

    fn answers(&self, _: &Inference, _: f64) -> Result<Vec<Answer>> {
        Err(Error::internal("a loss was asked for answers"))
    }

    fn export(&self, _: &Network, trained: Model, metadata: &Metadata) -> Result<Model> {
        class_list::updated(&trained, metadata, self.has_real_targets)
    }

    fn has_real_targets(&self) -> bool {
        self.has_real_targets
    }
}
