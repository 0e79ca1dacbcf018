//! A classifier's loss, metrics and answers.

use std::sync::Arc;

use onnxfit_data::{Batch, ImagePipeline, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_objects::sigmoid;
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_train::{Details, Goal, Metrics};

use super::criterion::Criterion;
use crate::metrics::accuracy::ClassCounts;
use crate::metrics::mistakes::Mistakes;
use crate::metrics::{AnyMetric, LossSum, Metric};
use crate::shared::class_list;
use crate::shared::feed::without_ones;
use crate::shared::labels::is_numbered;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::{Answer, HeadLoss, Inference, LOSSES, Metadata, Network, Result, Targets, TaskModel};

#[derive(Clone)]
pub(super) struct Classifier {
    pub criterion: Criterion,
    pub labels: Arc<[String]>,
    /// How to turn inputs back into images, if the report is to show them.
    pub pictures: Option<ImagePipeline>,
}

impl Classifier {
    /// `logits` are one sample's, in `shape`, with any axis of classes last.
    fn answer(&self, logits: &[f32], shape: &[usize]) -> Answer {
        let labels = if is_numbered(&self.labels) { &[] } else { &self.labels[..] };
        match (self.criterion, &without_ones(shape)[..]) {
            (Criterion::CrossEntropy { .. }, [positions @ .., classes]) => {
                let pick = |logits: &[f32]| {
                    let best = argmax(logits);
                    (best, logits.iter().map(|logit| (logit - logits[best]).exp()).sum::<f32>().recip())
                };
                Answer::classes(logits.chunks(*classes).map(pick).collect(), positions, labels)
            }
            (_, [_]) => {
                let present = logits.iter().enumerate().filter(|(_, logit)| **logit > 0.0);
                let picks = Vec::from_iter(present.map(|(class, &logit)| (class, sigmoid(logit))));
                let count = picks.len();
                Answer::classes(picks, &[count], labels)
            }
            (_, positions) => {
                let picks = logits.iter().map(|&logit| (usize::from(logit > 0.0), sigmoid(logit.abs())));
                Answer::classes(picks.collect(), positions, labels)
            }
        }
    }
}

/// The position of the first highest logit.
fn argmax(logits: &[f32]) -> usize {
    (1..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
}

impl TaskModel for Classifier {
    fn targets(&self, network: &Network, part: &Batch, inputs: &NamedTensors) -> Result<Targets> {
        self.criterion.targets(part, network, &network.output_shape_for(inputs)?)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        let (b, logits) = (scope.b, scores::forward(network, scope, true, options)?);
        b.set_name("loss");
        Ok(b.sum_all(self.criterion.terms(b, logits, scope.input(TARGETS)?, label_smoothing)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        let (b, mut logits) = (scope.b, scores::forward(network, scope, true, options)?);
        let classes = self.criterion.classes(&b.shape(logits)[1..]);
        if self.criterion != Criterion::Binary && classes.is_none_or(|classes| classes < 2) {
            let reason = format!("its output `{}` has no classes where its metadata says", network.output());
            return Err(network.model().refusal(reason));
        }
        if let Some(targets) = scope.find(TARGETS) {
            b.output(LOSSES, self.criterion.terms(b, logits, targets, 0.0)?)?;
        }
        if let Criterion::CrossEntropy { axis } = self.criterion {
            logits = b.move_axis(logits, axis, b.rank(logits) - 1)?;
        }
        Ok(b.output(SCORES, logits)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(self.clone().into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let f1 = (self.criterion == Criterion::Binary).then_some(("f1", Goal::Higher));
        let goals = [("accuracy", Goal::Higher), ("loss", Goal::Lower)].into_iter().chain(f1);
        goals.map(|(name, goal)| (name.to_owned(), goal)).collect()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        scores::each_sample(inference, |logits, shape| self.answer(logits, shape))
    }

    fn export(&self, _: &Network, trained: Model, metadata: &Metadata) -> Result<Model> {
        class_list::updated(&trained, metadata, false)
    }

    fn head_loss(&self) -> Option<HeadLoss> {
        let criterion = self.criterion;
        Some(Box::new(move |b, logits, targets| criterion.terms(b, logits, targets, 0.0)))
    }
}

impl Metric for Classifier {
    type Sums = (ClassCounts, Mistakes);

    fn start(&self) -> Self::Sums {
        Default::default()
    }

    fn update(&self, (counts, mistakes): &mut Self::Sums, inference: &Inference) -> Result<()> {
        let (expected, scores) = (inference.input(TARGETS)?.to_vec::<f32>(), &inference.outputs[SCORES]);
        let (is_binary, each) = (self.criterion == Criterion::Binary, scores.count() / expected.len());
        let predict = |logits: &[f32]| match is_binary {
            _ if logits.iter().any(|logit| logit.is_nan()) => f32::NAN,
            true => f32::from(logits[0] > 0.0),
            false => argmax(logits) as f32,
        };
        let predicted = Vec::from_iter(scores.values()?.chunks(each).map(predict));
        let classes = if is_binary { self.criterion.classes(&scores.shape()[1..]) } else { Some(each) };
        counts.update(&expected, &predicted, classes);
        mistakes.update(inference, (&expected, &predicted), classes.map(|_| &*self.labels), self.pictures.as_ref())
    }

    fn merge(&self, (counts, mistakes): &mut Self::Sums, other: Self::Sums) {
        counts.merge(other.0);
        mistakes.merge(other.1);
    }

    fn finish(&self, (counts, _): &Self::Sums, loss: LossSum) -> Metrics {
        let f1 = (self.criterion == Criterion::Binary).then(|| ("f1", counts.f1(loss.count)));
        [("loss", loss.mean()), ("accuracy", counts.accuracy(loss.count))].into_iter().chain(f1).collect()
    }

    fn details(&self, (counts, mistakes): Self::Sums) -> Details {
        let mut details = Details::default();
        (details.confusion, details.worst) = (counts.into_matrix(&self.labels), mistakes.0);
        details
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_criterion_has_its_own_kind_of_answer() {
        let answer = |criterion, logits: &[f32], shape: &[usize]| {
            json!(
                Classifier { criterion, labels: ["a", "b"].map(String::from).into(), pictures: None }
                    .answer(logits, shape)
            )
        };
        let classes = Criterion::CrossEntropy { axis: 1 };
        assert_eq!(answer(classes, &[0.0, 0.0], &[2]), json!({"label": "a", "score": 0.5}));
        assert_eq!(
            answer(classes, &[0.0, 99.0, 99.0, 0.0], &[2, 2]),
            json!({"label": ["b", "a"], "score": [1.0, 1.0]})
        );
        assert_eq!(answer(Criterion::Binary, &[-99.0], &[1]), json!({"label": "a", "score": 1.0}));
        assert_eq!(answer(Criterion::Binary, &[-1.0, 99.0], &[2]), json!({"label": ["b"], "score": [1.0]}));
    }
}
