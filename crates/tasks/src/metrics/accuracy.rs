//! Accuracy, F1, the scores of each class and the confusion matrix, as scikit-learn defines them.

use onnxfit_train::{ClassScores, ConfusionMatrix};
use serde::{Deserialize, Serialize};

use super::frequencies::{Frequencies, LabelSpace, by_frequency};
use crate::shared::labels::label;

/// A confusion matrix grows with the square of this.
const MAX_CONFUSED_CLASSES: usize = 1024;
/// The 5 of `top5`.
pub(crate) const TOP: usize = 5;

/// How often a class is the target, how often it is the answer, and how often it is both.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
struct Tally {
    support: u64,
    answered: u64,
    correct: u64,
}

impl From<[u64; 3]> for Tally {
    fn from([support, answered, correct]: [u64; 3]) -> Self {
        Self { support, answered, correct }
    }
}

impl From<Tally> for [u64; 3] {
    fn from(tally: Tally) -> Self {
        [tally.support, tally.answered, tally.correct]
    }
}

impl Tally {
    fn plus(self, other: &Self) -> Self {
        [self.support + other.support, self.answered + other.answered, self.correct + other.correct].into()
    }

    fn recall(&self) -> f64 {
        self.correct as f64 / self.support.max(1) as f64
    }

    fn f1(&self) -> f64 {
        2.0 * self.correct as f64 / (self.support + self.answered).max(1) as f64
    }

    fn occurs(&self) -> bool {
        self.support + self.answered > 0
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ClassCounts {
    classes: usize,
    /// For each class of each group.
    tallies: Vec<Tally>,
    in_top: u64,
    /// A row for each true class, if there is one group and its classes are few enough.
    confusion: Vec<u64>,
}

pub(super) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

impl ClassCounts {
    pub fn new(LabelSpace { groups, classes, .. }: LabelSpace) -> Self {
        let cells = if groups == 1 && classes <= MAX_CONFUSED_CLASSES { classes * classes } else { 0 };
        Self { classes, tallies: vec![Tally::default(); groups * classes], in_top: 0, confusion: vec![0; cells] }
    }

    /// With no `answer`, as when the logits are NaN, the target is missed.
    pub fn add(&mut self, group: usize, target: usize, answer: Option<usize>, is_in_top: bool) {
        let tallies = &mut self.tallies[group * self.classes..];
        tallies[target].support += 1;
        // An output whose width follows its input's can answer with a class that no target has.
        let Some(answer) = answer.filter(|&answer| answer < self.classes) else { return };
        tallies[answer].answered += 1;
        tallies[answer].correct += u64::from(answer == target);
        self.in_top += u64::from(is_in_top);
        if let Some(count) = self.confusion.get_mut(target * self.classes + answer) {
            *count += 1;
        }
    }

    /// So many decisions of the one group, all with this target and this answer.
    pub fn add_many(&mut self, target: usize, answer: usize, count: u64) {
        self.tallies[target].support += count;
        self.tallies[answer].answered += count;
        self.tallies[answer].correct += if answer == target { count } else { 0 };
        self.confusion.get_mut(target * self.classes + answer).into_iter().for_each(|sum| *sum += count);
    }

    pub fn merge(&mut self, other: Self) {
        self.tallies.iter_mut().zip(&other.tallies).for_each(|(sum, tally)| *sum = sum.plus(tally));
        self.in_top += other.in_top;
        self.confusion.iter_mut().zip(&other.confusion).for_each(|(sum, count)| *sum += count);
    }

    /// The counts of always answering with the commonest of `priors`, on the same targets.
    pub fn of_constant(&self, priors: &Frequencies) -> Self {
        let (mut tallies, mut in_top) = (self.tallies.clone(), 0);
        for (tallies, priors) in tallies.chunks_mut(self.classes).zip(priors.groups()) {
            let (order, targets) = (by_frequency(priors), tallies.iter().map(|tally| tally.support).sum());
            tallies.iter_mut().for_each(|tally| (tally.answered, tally.correct) = (0, 0));
            let commonest = &mut tallies[order[0]];
            (commonest.answered, commonest.correct) = (targets, commonest.support);
            in_top += order.iter().take(TOP).map(|&class| tallies[class].support).sum::<u64>();
        }
        Self { classes: self.classes, tallies, in_top, confusion: Vec::new() }
    }

    fn total(&self) -> Tally {
        self.tallies.iter().fold(Tally::default(), Tally::plus)
    }

    fn of_yes(&self) -> impl Iterator<Item = &Tally> {
        self.tallies.iter().skip(1).step_by(2)
    }

    /// What is reported class by class: each label's yes, or else each class that is a target or an answer.
    fn reported(&self) -> Vec<(usize, &Tally)> {
        if self.tallies.len() > self.classes {
            return self.of_yes().enumerate().collect();
        }
        self.tallies.iter().enumerate().filter(|(_, tally)| tally.occurs()).collect()
    }

    pub fn accuracy(&self) -> f64 {
        let total = self.total();
        total.correct as f64 / total.support as f64
    }

    pub fn top_accuracy(&self) -> f64 {
        self.in_top as f64 / self.total().support as f64
    }

    /// The mean recall of the classes that are targets, and the mean of that over the groups.
    pub fn balanced_accuracy(&self) -> f64 {
        let of_group = |tallies: &[Tally]| mean(tallies.iter().filter(|tally| tally.support > 0).map(Tally::recall));
        mean(self.tallies.chunks(self.classes).filter_map(of_group)).unwrap_or(f64::NAN)
    }

    /// For targets of yes and no.
    pub fn f1(&self) -> f64 {
        self.of_yes().fold(Tally::default(), Tally::plus).f1()
    }

    pub fn macro_f1(&self) -> f64 {
        mean(self.reported().into_iter().map(|(_, tally)| tally.f1())).unwrap_or(f64::NAN)
    }

    /// The mean intersection over union of the classes that are targets or answers.
    pub fn mean_iou(&self) -> f64 {
        let iou = |tally: &Tally| tally.correct as f64 / (tally.support + tally.answered - tally.correct) as f64;
        mean(self.reported().into_iter().map(|(_, tally)| iou(tally))).unwrap_or(f64::NAN)
    }

    pub fn by_class(&self, labels: &[String]) -> Vec<ClassScores> {
        let scores = |(class, tally): (usize, &Tally)| ClassScores {
            label: label(labels, class),
            precision: tally.correct as f64 / tally.answered.max(1) as f64,
            recall: tally.recall(),
            f1: tally.f1(),
            support: tally.support,
        };
        self.reported().into_iter().filter(|(_, tally)| tally.occurs()).map(scores).collect()
    }

    pub fn into_matrix(self, labels: &[String]) -> Option<ConfusionMatrix> {
        let labels = Vec::from_iter((0..self.confusion.len().isqrt()).map(|class| label(labels, class)));
        (!labels.is_empty()).then_some(ConfusionMatrix { labels, counts: self.confusion })
    }
}
