//! Scoring a classifier.

use onnxfit_objects::sigmoid;
use onnxfit_train::{Details, Goal, Metrics};
use serde::{Deserialize, Serialize};

use super::criterion::Criterion;
use super::model::{Classifier, argmax};
use crate::metrics::accuracy::{ClassCounts, TOP};
use crate::metrics::calibration::Calibration;
use crate::metrics::frequencies::Frequencies;
use crate::metrics::mistakes::{Mistakes, listed};
use crate::metrics::roc::RocCurves;
use crate::metrics::{LossSum, Metric};
use crate::shared::labels::label;
use crate::shared::scores::{SCORES, TARGETS};
use crate::{Inference, LOSSES, Result};

/// With more classes or labels, each curve would have too few of the scores that are kept.
const MAX_ROC_CURVES: usize = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct Sums {
    counts: ClassCounts,
    seen: Frequencies,
    roc: RocCurves,
    calibration: Calibration,
    mistakes: Mistakes,
}

impl Classifier {
    fn is_binary(&self) -> bool {
        self.criterion == Criterion::Binary
    }

    fn has_auc(&self) -> bool {
        !self.space.has_positions && self.space.groups.max(self.space.classes) <= MAX_ROC_CURVES
    }

    fn has_top(&self) -> bool {
        self.space.classes > TOP
    }

    pub(super) fn metric_goals(&self) -> Vec<(String, Goal)> {
        let mut names = vec!["accuracy", "balanced_accuracy", "loss", "macro_f1"];
        if self.has_rare_class {
            names.swap(0, 1);
        }
        let others = [("f1", self.is_binary()), ("auc", self.has_auc()), ("top5", self.has_top())];
        names.extend(others.into_iter().filter_map(|(name, applies)| applies.then_some(name)));
        names.into_iter().map(|name| (name.into(), if name == "loss" { Goal::Lower } else { Goal::Higher })).collect()
    }

    fn scores(&self, loss: f64, counts: &ClassCounts, auc: Option<f64>) -> Metrics {
        let scores = [
            ("loss", Some(loss)),
            ("accuracy", Some(counts.accuracy())),
            ("f1", self.is_binary().then(|| counts.f1())),
            ("balanced_accuracy", Some(counts.balanced_accuracy())),
            ("macro_f1", Some(counts.macro_f1())),
            ("auc", auc),
            ("top5", self.has_top().then(|| counts.top_accuracy())),
        ];
        scores.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// The labels of a map of yes and no name its channels, if anything.
    fn names(&self) -> &[String] {
        if self.is_binary() && self.space.has_positions { &[] } else { &self.labels }
    }

    /// One sample's targets or answers, in words.
    fn shown(&self, values: &[f32]) -> String {
        if self.space.groups == 1 {
            let name =
                |&value: &f32| if value >= 0.0 { label(self.names(), value.round() as usize) } else { "–".into() };
            return listed(values.iter().map(name));
        }
        let present = values.iter().enumerate().filter(|(_, value)| **value >= 0.5);
        Some(listed(present.map(|(class, _)| label(self.names(), class))))
            .filter(|names| !names.is_empty())
            .unwrap_or_else(|| "(none)".into())
    }

    /// Counts one decision, whose term of the loss is `loss`. Gives the answer.
    fn decide(&self, sums: &mut Sums, group: usize, logits: &[f32], target: usize, loss: f32) -> Option<usize> {
        if logits.iter().any(|logit| logit.is_nan()) {
            sums.counts.add(group, target, None, false);
            return None;
        }
        let (answer, own) = (argmax(logits), logits[target]);
        // As in scikit-learn, the later of two equal classes ranks higher here.
        let is_ahead = |(class, logit): &(usize, &f32)| **logit > own || (**logit == own && *class > target);
        let is_in_top = self.has_top() && logits.iter().enumerate().filter(is_ahead).count() < TOP;
        sums.counts.add(group, target, Some(answer), is_in_top);
        let confidence = match logits {
            [no, yes] => sigmoid((yes - no).abs()),
            // The loss holds the softmax's sum already.
            _ => (logits[answer] - own - loss).exp().min(1.0),
        };
        sums.calibration.add(confidence, answer == target);
        match logits {
            _ if !self.has_auc() => {}
            [no, yes] => sums.roc.add(group, yes - no, target == 1),
            _ => log_odds(logits, answer)
                .enumerate()
                .for_each(|(class, odds)| sums.roc.add(class, odds, class == target)),
        }
        Some(answer)
    }
}

/// Each class against the rest. These rank as the probabilities do, but do not round to 0 or 1.
fn log_odds(logits: &[f32], best: usize) -> impl Iterator<Item = f32> {
    let margins = logits.iter().map(move |&logit| f64::from(logit) - f64::from(logits[best]));
    let others: f64 = margins.clone().enumerate().filter(|(class, _)| *class != best).map(|(_, x)| x.exp()).sum();
    let rest = move |class: usize, margin: f64| if class == best { others } else { 1.0 + others - margin.exp() };
    margins.enumerate().map(move |(class, margin)| (margin - rest(class, margin).ln()) as f32)
}

impl Metric for Classifier {
    type Sums = Sums;

    fn start(&self) -> Sums {
        let (roc, calibration, mistakes) = Default::default();
        Sums { counts: ClassCounts::new(self.space), seen: Frequencies::new(self.space), roc, calibration, mistakes }
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        let (expected, scores) = (inference.input(TARGETS)?.to_vec::<f32>(), &inference.outputs[SCORES]);
        let (losses, each) = (inference.outputs[LOSSES].values::<f32>()?, scores.count() / expected.len());
        sums.seen.add(&expected);
        let mut predicted = expected.clone();
        let decisions = scores.values::<f32>()?.chunks(each).zip(&mut predicted).zip(losses).enumerate();
        for (index, ((logits, class), &loss)) in decisions.filter(|(_, ((_, target), _))| **target >= 0.0) {
            let pair = [0.0, logits[0]];
            let logits = if self.is_binary() { &pair[..] } else { logits };
            let answer = self.decide(sums, index % self.space.groups, logits, class.round() as usize, loss);
            *class = answer.map_or(f32::NAN, |answer| answer as f32);
        }
        sums.mistakes.update(inference, (&expected, &predicted), |values| self.shown(values), self.pictures.as_ref())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        sums.counts.merge(other.counts);
        sums.seen.merge(&other.seen);
        sums.roc.merge(other.roc);
        sums.calibration.merge(&other.calibration);
        sums.mistakes.merge(other.mistakes);
    }

    fn finish(&self, sums: &Sums, loss: LossSum) -> Metrics {
        let auc = sums.roc.mean_area().map(|area| if loss.mean().is_nan() { f64::NAN } else { area });
        self.scores(loss.mean(), &sums.counts, auc)
    }

    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        let priors = self.priors.as_deref().unwrap_or(&sums.seen);
        let auc = sums.roc.mean_area().map(|_| 0.5);
        Some(self.scores(priors.cross_entropy(&sums.seen), &sums.counts.of_constant(priors), auc))
    }

    fn details(&self, sums: Sums) -> Details {
        let mut details = Details::default();
        (details.by_class, details.calibration) = (sums.counts.by_class(self.names()), sums.calibration.bins());
        (details.confusion, details.worst) = (sums.counts.into_matrix(self.names()), sums.mistakes.0);
        details
    }
}
