//! A classifier's loss and answers.

use std::sync::Arc;

use onnxfit_data::{Batch, ImagePipeline, NamedTensors, Part, Target};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_objects::sigmoid;
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_tensor::Tensor;
use onnxfit_train::Goal;

use super::balance::{Balance, has_rare_class};
use super::criterion::Criterion;
use crate::defaults::{Choices, Facts};
use crate::metrics::frequencies::{Frequencies, LabelSpace};
use crate::metrics::{AnyMetric, visit_targets};
use crate::shared::class_list;
use crate::shared::feed::without_ones;
use crate::shared::labels::is_numbered;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::{Answer, Edition, HeadLoss, Inference, Job, LOSSES, Metadata, Network, Result, Targets, TaskModel};

/// The input by which each term of the loss is multiplied, with `--class-weights balanced`.
const TERM_WEIGHTS: &str = "onnxfit::term-weights";
/// Keeps a linear probe's weights finite where features tell all samples apart, so that fine-tuning still has gradients.
const PROBE_SMOOTHING: f64 = 0.01;

#[derive(Clone)]
pub(super) struct Classifier {
    pub criterion: Criterion,
    pub labels: Arc<[String]>,
    /// How to turn inputs back into images, if the report is to show them.
    pub pictures: Option<ImagePipeline>,
    pub space: LabelSpace,
    /// The classes of the training part, if there is one.
    pub priors: Option<Arc<Frequencies>>,
    pub has_rare_class: bool,
    pub balance: Option<Arc<Balance>>,
}

impl Classifier {
    pub fn new(criterion: Criterion, labels: &[String], output: &[usize]) -> Self {
        let (pictures, priors, has_rare_class, balance) = Default::default();
        Self {
            criterion,
            labels: labels.into(),
            space: criterion.space(output),
            pictures,
            priors,
            has_rare_class,
            balance,
        }
    }

    /// Counts the classes of the training part, and settles how much each weighs.
    pub fn learn_priors(&mut self, job: &Job, target: &Target, output: &[usize]) -> Result<()> {
        let (mut priors, outputs) = (Frequencies::new(self.space), output.iter().product::<usize>());
        visit_targets(job, target, |targets| {
            let mut values = targets.to_vec::<f32>();
            if self.criterion != Criterion::Binary && values.len() == targets.shape()[0] * outputs {
                values = values.chunks(outputs).map(|one_hot| argmax(one_hot) as f32).collect();
            }
            priors.add(&values);
        })?;
        self.has_rare_class = job.request.edition >= Edition::Third && has_rare_class(&priors);
        self.balance = Balance::new(job.request.class_weights, &priors).map(Arc::new);
        if self.balance.as_ref().is_some_and(|balance| balance.adjusts_logits) {
            tracing::info!(
                "class weights: a class is rare, so the model learns to answer as if the classes were equally common; \
                 --class-weights none keeps their true shares"
            );
        }
        self.priors = Some(priors.into());
        Ok(())
    }

    fn named(&self) -> &[String] {
        if is_numbered(&self.labels) { &[] } else { &self.labels }
    }

    /// The `count` likeliest classes at each position, with their probabilities, and the shape of the positions.
    fn ranked(&self, logits: &[f32], shape: &[usize], count: usize) -> (Vec<Vec<(usize, f32)>>, Vec<usize>) {
        let best = |logits: &[f32], probability: &dyn Fn(f32) -> f32| {
            let order = |a: &usize, b: &usize| (logits[*b] + 0.0).total_cmp(&(logits[*a] + 0.0)).then(a.cmp(b));
            let mut classes = Vec::from_iter(0..logits.len());
            if count < classes.len() {
                classes.select_nth_unstable_by(count, order);
                classes.truncate(count);
            }
            classes.sort_unstable_by(order);
            Vec::from_iter(classes.into_iter().map(|class| (class, probability(logits[class]))))
        };
        match (self.criterion, &without_ones(shape)[..]) {
            (Criterion::CrossEntropy { .. }, [positions @ .., classes]) => {
                let rank = |logits: &[f32]| {
                    let highest = logits[argmax(logits)];
                    let sum: f32 = logits.iter().map(|logit| (logit - highest).exp()).sum();
                    best(logits, &|logit| (logit - highest).exp() / sum)
                };
                (logits.chunks(*classes).map(rank).collect(), positions.to_vec())
            }
            (_, [_]) => (vec![best(logits, &sigmoid)], Vec::new()),
            (_, positions) => {
                (logits.iter().map(|&logit| best(&[-logit, logit], &sigmoid)).collect(), positions.to_vec())
            }
        }
    }

    /// `logits` are one sample's, in `shape`, with any axis of classes last.
    fn answer(&self, logits: &[f32], shape: &[usize]) -> Answer {
        let labels = self.named();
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
pub(super) fn argmax(logits: &[f32]) -> usize {
    (1..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
}

impl TaskModel for Classifier {
    fn targets(&self, network: &Network, part: &Batch, inputs: &NamedTensors) -> Result<Targets> {
        let mut targets = self.criterion.targets(part, network, &network.output_shape_for(inputs)?)?;
        if let Some(balance) = self.balance.as_ref().filter(|balance| !balance.adjusts_logits) {
            let classes = &targets.tensors[0].1;
            let weights = Tensor::new(classes.shape(), balance.of_terms(&classes.to_vec::<f32>(), self.space))?;
            targets.tensors.push((TERM_WEIGHTS.into(), weights));
        }
        Ok(targets)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        let (b, mut logits) = (scope.b, scores::forward(network, scope, true, options)?);
        b.set_name("loss");
        if let (Some(balance @ Balance { adjusts_logits: true, .. }), Some(priors)) =
            (self.balance.as_deref(), &self.priors)
        {
            logits = self.criterion.shifted(b, logits, balance.offsets(priors, label_smoothing))?;
        }
        let terms = self.criterion.terms(b, logits, scope.input(TARGETS)?, label_smoothing)?;
        Ok(b.sum_all(scope.find(TERM_WEIGHTS).map_or(Ok(terms), |weights| b.mul(terms, weights))?)?)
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
        self.metric_goals()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        scores::each_sample(inference, |logits, shape| {
            let answer = self.answer(logits, shape);
            let Some(count) = inference.top_k else { return answer };
            let (ranked, positions) = self.ranked(logits, shape, count);
            answer.with_top(ranked, &positions, self.named())
        })
    }

    fn export(&self, _: &Network, trained: Model, metadata: &Metadata) -> Result<Model> {
        class_list::updated(&trained, metadata, false)
    }

    fn defaults(&self, _: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let smooths = given.is_tuned() && facts.learns_images_afresh() && self.criterion != Criterion::Binary;
        // Smoothing would swamp a label that is seldom a yes.
        let label_smoothing = smooths.then_some(0.1).or((self.space.groups > 1).then_some(0.0));
        Ok(Choices { label_smoothing, ..Choices::default() })
    }

    fn head_loss(&self) -> Option<HeadLoss> {
        let (criterion, balanced) = (self.criterion, self.balance.as_ref().zip(self.priors.as_ref()));
        let is_one_class = self.space.groups == 1;
        let offsets = balanced.map(|(balance, priors)| balance.offsets(priors, 0.0));
        Some(Box::new(move |b, logits, targets| {
            let logits = offsets.clone().map_or(Ok(logits), |offsets| criterion.shifted(b, logits, offsets))?;
            // A label that is seldom a yes would be swamped by it.
            criterion.terms(b, logits, targets, if is_one_class { PROBE_SMOOTHING } else { 0.0 })
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_criterion_has_its_own_kind_of_answer() {
        let answer = |criterion, logits: &[f32], shape: &[usize]| {
            json!(Classifier::new(criterion, &["a", "b"].map(String::from), shape).answer(logits, shape))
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
