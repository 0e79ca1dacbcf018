//! A regressor's loss, metrics and answers.

use std::sync::Arc;

use onnxfit_data::{Batch, ImagePipeline, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_tensor::DType;
use onnxfit_train::{Details, Goal, Metrics};

use crate::metrics::mistakes::{Mistakes, listed};
use crate::metrics::residuals::Residuals;
use crate::metrics::{AnyMetric, LossSum, Metric};
use crate::shared::class_list;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::{Answer, HeadLoss, Inference, LOSSES, Metadata, Network, Result, Targets, TaskModel};

#[derive(Clone)]
pub(super) struct Regressor {
    /// How to turn inputs back into images, if the report is to show them.
    pub pictures: Option<ImagePipeline>,
    /// The constant answer: the mean of each target.
    pub means: Arc<[f64]>,
}

fn squared_errors(b: &Builder, output: Value, targets: Value) -> onnxfit_graph::Result<Value> {
    b.square(b.sub(b.reshape(output, b.shape(targets))?, targets)?)
}

impl TaskModel for Regressor {
    fn targets(&self, network: &Network, part: &Batch, inputs: &NamedTensors) -> Result<Targets> {
        let (output, given) = (network.output_shape_for(inputs)?, scores::target_of(part)?);
        scores::check_shapes(part, network, &output, &given.shape()[1..])?;
        scores::targets(part, given.to_vec(), DType::F32, |_| None)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        let (b, output) = (scope.b, scores::forward(network, scope, false, options)?);
        b.set_name("loss");
        Ok(b.sum_all(squared_errors(b, output, scope.input(TARGETS)?)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        let (b, output) = (scope.b, scores::forward(network, scope, false, options)?);
        if let Some(targets) = scope.find(TARGETS) {
            b.output(LOSSES, squared_errors(b, output, targets)?)?;
        }
        Ok(b.output(SCORES, output)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(self.clone().into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let goals = [("loss", Goal::Lower), ("rmse", Goal::Lower), ("mae", Goal::Lower), ("r2", Goal::Higher)];
        goals.map(|(name, goal)| (name.to_owned(), goal)).into()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        scores::each_sample(inference, Answer::numbers)
    }

    fn export(&self, _: &Network, trained: Model, metadata: &Metadata) -> Result<Model> {
        class_list::updated(&trained, metadata, true)
    }

    fn head_loss(&self) -> Option<HeadLoss> {
        Some(Box::new(squared_errors))
    }

    fn has_real_targets(&self) -> bool {
        true
    }
}

impl Metric for Regressor {
    type Sums = (Residuals, Mistakes);

    fn start(&self) -> Self::Sums {
        Default::default()
    }

    fn update(&self, (residuals, mistakes): &mut Self::Sums, inference: &Inference) -> Result<()> {
        let (expected, predicted) = (inference.input(TARGETS)?.values()?, inference.outputs[SCORES].values()?);
        residuals.update(inference.part.ids(), expected, predicted, &self.means);
        let shown = |values: &[f32]| listed(values.iter().map(f32::to_string));
        mistakes.update(inference, (expected, predicted), shown, self.pictures.as_ref())
    }

    fn merge(&self, (residuals, mistakes): &mut Self::Sums, other: Self::Sums) {
        residuals.merge(other.0);
        mistakes.merge(other.1);
    }

    fn finish(&self, (residuals, _): &Self::Sums, loss: LossSum) -> Metrics {
        residuals.scores(loss)
    }

    fn constant(&self, (residuals, _): &Self::Sums, loss: LossSum) -> Option<Metrics> {
        Some(residuals.constant_scores(loss.count))
    }

    fn details(&self, (residuals, mistakes): Self::Sums) -> Details {
        let mut details = Details::default();
        (details.residuals, details.worst) = (residuals.into_points(), mistakes.0);
        details
    }
}
