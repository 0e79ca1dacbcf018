//! Precision, recall and F1 over whole entities.

use std::collections::{BTreeMap, HashSet};

use onnxfit_train::{ClassScores, Details, Metrics};
use serde::{Deserialize, Serialize};

use super::entities::Scheme;
use super::model::tagged;
use crate::metrics::{LossSum, Metric};
use crate::{Inference, Result};

pub(super) struct EntityScores(pub Scheme);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Counts {
    right: u64,
    answered: u64,
    wanted: u64,
}

impl Counts {
    fn plus(self, other: Self) -> Self {
        Self {
            right: self.right + other.right,
            answered: self.answered + other.answered,
            wanted: self.wanted + other.wanted,
        }
    }

    /// F1, precision and recall.
    fn scores(self) -> [f64; 3] {
        let Self { right, answered, wanted } = self;
        [(2 * right, answered + wanted), (right, answered), (right, wanted)]
            .map(|(part, whole)| part as f64 / whole.max(1) as f64)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sums {
    by_type: BTreeMap<String, Counts>,
    /// The words of each class, and how many words got theirs.
    words: BTreeMap<usize, u64>,
    right_words: u64,
}

fn metrics(entities: Counts, right_words: u64, words: u64, loss: f64) -> Metrics {
    let [f1, precision, recall] = entities.scores();
    let accuracy = right_words as f64 / words.max(1) as f64;
    [("loss", loss), ("f1", f1), ("precision", precision), ("recall", recall), ("accuracy", accuracy)]
        .into_iter()
        .collect()
}

impl Metric for EntityScores {
    type Sums = Sums;

    fn start(&self) -> Sums {
        Sums::default()
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        for (_, words) in tagged(inference)? {
            let (truth, answers): (Vec<_>, Vec<_>) =
                words.iter().filter_map(|word| Some((word.truth?, word.class))).unzip();
            truth.iter().for_each(|&class| *sums.words.entry(class).or_default() += 1);
            sums.right_words += truth.iter().zip(&answers).filter(|(truth, answer)| truth == answer).count() as u64;
            let wanted = HashSet::<_>::from_iter(self.0.entities(&truth));
            wanted.iter().for_each(|(ty, _)| sums.by_type.entry((*ty).into()).or_default().wanted += 1);
            for entity in self.0.entities(&answers) {
                let counts = sums.by_type.entry(entity.0.into()).or_default();
                *counts = counts.plus(Counts { right: wanted.contains(&entity).into(), answered: 1, wanted: 0 });
            }
        }
        Ok(())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        for (ty, counts) in other.by_type {
            let own = sums.by_type.entry(ty).or_default();
            *own = own.plus(counts);
        }
        other.words.into_iter().for_each(|(class, count)| *sums.words.entry(class).or_default() += count);
        sums.right_words += other.right_words;
    }

    fn finish(&self, sums: &Sums, loss: LossSum) -> Metrics {
        let entities = sums.by_type.values().copied().fold(Counts::default(), Counts::plus);
        metrics(entities, sums.right_words, sums.words.values().sum(), loss.mean())
    }

    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        let ((&commonest, &count), words) =
            (sums.words.iter().max_by_key(|(_, count)| **count)?, sums.words.values().sum());
        // Where each word is an entity, F1 is the accuracy. A constant answer of another kind finds next to none.
        let right = if self.0.entities(&[commonest; 2]).len() == 2 { count } else { 0 };
        let loss = crate::metrics::entropy(sums.words.values().copied());
        Some(metrics(Counts { right, answered: words, wanted: words }, count, words, loss))
    }

    fn details(&self, sums: Sums) -> Details {
        let scores = |(label, counts): (String, Counts)| {
            let [f1, precision, recall] = counts.scores();
            ClassScores { label, precision, recall, f1, support: counts.wanted }
        };
        let mut details = Details::default();
        details.by_class = sums.by_type.into_iter().map(scores).collect();
        details
    }
}
