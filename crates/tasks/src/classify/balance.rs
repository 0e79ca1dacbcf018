//! Keeping a rare class from being given up: `--class-weights`.
//!
//! `balanced` weighs the terms of the loss, as scikit-learn does. `auto` aims at the same model by logit adjustment:
//! the loss sees each logit less the logarithm of its class's weight. Unlike weights on terms, that still has an effect
//! once a network fits all its samples, and it leaves the gradients of all samples of one size.

use crate::ClassWeights;
use crate::metrics::frequencies::{Frequencies, LabelSpace};

/// A class is rare if the commonest has more than this many times its samples.
const RARITY: f64 = 8.0;
/// Fewer samples than this are likelier slips than a class that can be learnt.
const LEAST_SAMPLES: f64 = 5.0;

/// How a run evens out its classes.
#[derive(Debug)]
pub(super) struct Balance {
    /// See [`class_weights`].
    pub weights: Vec<f64>,
    /// Whether they act on the logits, and not on the terms of the loss.
    pub adjusts_logits: bool,
}

/// The weight of each class, or of the no and the yes of each label in turn. Their mean over the training samples
/// is 1. `None` if every sample counts the same.
pub(super) fn class_weights(choice: ClassWeights, priors: &Frequencies) -> Option<Vec<f64>> {
    let factors: Vec<Vec<f64>> = match choice {
        ClassWeights::Balanced => priors.groups().map(|counts| evening(counts, |_| f64::INFINITY)).collect(),
        ClassWeights::Auto if has_rare_class(priors) => {
            // A handful of samples says too little about a class to give it a large share of all answers.
            let most = |count: f64| if count < LEAST_SAMPLES { 1.0 } else { count * count };
            // Each rare label brings false alarms of its own, so they share the weight that a lone one would get.
            let sharers = rare_groups(priors).filter(|&is_rare| is_rare).count() as f64;
            let of_group = |(counts, is_rare): (&[f64], bool)| {
                let share = |count: f64| (greatest(counts) / count / sharers).clamp(1.0, most(count));
                evening(counts, |count| if is_rare { share(count) } else { 1.0 })
            };
            priors.groups().zip(rare_groups(priors)).map(of_group).collect()
        }
        _ => return None,
    };
    let normalised = |(counts, factors): (&[f64], Vec<f64>)| {
        let weighted: f64 = counts.iter().zip(&factors).map(|(count, factor)| count * factor).sum();
        let scale = if weighted > 0.0 { counts.iter().sum::<f64>() / weighted } else { 1.0 };
        factors.into_iter().map(move |factor| factor * scale)
    };
    Some(priors.groups().zip(factors).flat_map(normalised).collect())
}

/// The factors that bring each class up to the commonest, as far as `most` allows for its count.
fn evening(counts: &[f64], most: impl Fn(f64) -> f64) -> Vec<f64> {
    let commonest = greatest(counts);
    counts.iter().map(|&count| if count > 0.0 { (commonest / count).min(most(count)) } else { 1.0 }).collect()
}

fn greatest(counts: &[f64]) -> f64 {
    counts.iter().copied().fold(0.0, f64::max)
}

pub(super) fn has_rare_class(priors: &Frequencies) -> bool {
    !priors.has_soft_targets && rare_groups(priors).any(|is_rare| is_rare)
}

/// Among many labels each is mostly a no. So a yes must also be rare beside the commonest label, or beside an even
/// share of the samples.
fn rare_groups(priors: &Frequencies) -> impl Iterator<Item = bool> {
    let labels = priors.groups().len();
    let commonest_yes = priors.groups().map(|counts| counts[1]).fold(0.0, f64::max);
    priors.groups().map(move |counts| {
        let commonest = greatest(counts);
        let usual_yes = commonest_yes.max(counts.iter().sum::<f64>() / labels as f64).min(commonest);
        let rival = |class: usize| if labels > 1 && class == 1 { usual_yes } else { commonest };
        counts.iter().enumerate().any(|(class, &count)| count >= LEAST_SAMPLES && count * RARITY < rival(class))
    })
}

impl Balance {
    pub fn new(choice: ClassWeights, priors: &Frequencies) -> Option<Self> {
        Some(Self { weights: class_weights(choice, priors)?, adjusts_logits: choice == ClassWeights::Auto })
    }

    /// What the loss adds to each class's logit. Label smoothing evens the classes out too, and is allowed for.
    pub fn offsets(&self, priors: &Frequencies, smoothing: f64) -> Vec<f32> {
        let of_group = |(counts, weights): (&[f64], &[f64])| {
            let commonest = greatest(counts).max(1.0) / counts.iter().sum::<f64>().max(1.0);
            let lightest = weights.iter().copied().fold(f64::INFINITY, f64::min);
            let smoothed = |share: f64| (1.0 - smoothing) * share + smoothing / counts.len() as f64;
            let offset = |weight: &f64| (smoothed(commonest * lightest / weight) / smoothed(commonest)).ln() as f32;
            Vec::from_iter(weights.iter().map(offset))
        };
        priors
            .groups()
            .zip(self.weights.chunks(self.weights.len() / priors.groups().len()))
            .flat_map(of_group)
            .collect()
    }

    /// The weight of each target's term. An ignored target has no term.
    pub fn of_terms(&self, targets: &[f32], LabelSpace { groups, classes, .. }: LabelSpace) -> Vec<f32> {
        let weight = |(index, &target): (usize, &f32)| match self.weights[index % groups * classes..][..classes] {
            _ if target < 0.0 => 0.0,
            [no, yes] => no + f64::from(target) * (yes - no),
            ref weights => weights[target as usize],
        };
        targets.iter().enumerate().map(|term| weight(term) as f32).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `auto` multiplies each class by, beside the first.
    fn factors(groups: usize, counts: &[f64]) -> Option<Vec<f64>> {
        let classes = counts.len() / groups;
        let mut priors = Frequencies::new(LabelSpace { groups, classes, has_positions: false });
        priors.counts = counts.to_vec();
        let weights = class_weights(ClassWeights::Auto, &priors)?;
        Some(weights.chunks(classes).flat_map(|own| own.iter().map(|weight| (weight / own[0]).round())).collect())
    }

    #[test]
    fn only_a_rare_class_that_is_no_slip_sets_the_weights() {
        for counts in [&[4650.0, 1680.0][..], &[168.0, 31.0, 120.0], &[900.0, 900.0, 2.0, 1.0, 0.0]] {
            assert_eq!(factors(1, counts), None);
        }
        assert_eq!(factors(1, &[3600.0, 1800.0, 72.0, 6.0, 2.0, 0.0]).unwrap(), [1.0, 2.0, 50.0, 36.0, 1.0, 1.0]);
    }

    #[test]
    fn a_label_is_rare_beside_the_others() {
        assert_eq!(factors(50, &[980.0, 20.0].repeat(50)), None);
        assert_eq!(factors(2, &[1000.0, 20.0].repeat(2)).unwrap(), [1.0, 25.0, 1.0, 25.0]);
        assert_eq!(factors(2, &[700.0, 300.0, 980.0, 20.0]).unwrap(), [1.0, 1.0, 1.0, 49.0]);
    }
}
