//! Scoring embeddings on a whole validation set, so that no score depends on its batches.

use std::collections::{BTreeMap, BTreeSet};

use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;
use onnxfit_train::Metrics;
use serde::{Deserialize, Serialize};

use super::losses::{Objective, ScoreRange};
use super::model::UNIT_VECTORS;
use super::ranking::Search;
use super::texts::KEYS;
use crate::metrics::{LossSum, Metric};
use crate::{Error, Inference, Result};

pub(super) struct Similarity {
    pub objective: Objective,
    pub range: ScoreRange,
    pub session: SessionOptions,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sums {
    /// Each text's embedding, by its key.
    vectors: BTreeMap<i64, Vec<f32>>,
    /// Each sample's texts, and its score or its class.
    samples: Vec<(Vec<i64>, f32)>,
}

impl Sums {
    /// Each pair's score and cosine, by rising score.
    fn scored(&self) -> Vec<(f64, f64)> {
        let cosine = |keys: &[i64]| {
            self.vectors[&keys[0]].iter().zip(&self.vectors[&keys[1]]).map(|(a, b)| f64::from(a * b)).sum()
        };
        let mut pairs: Vec<(f64, f64)> =
            self.samples.iter().map(|(keys, score)| (f64::from(*score), cosine(keys))).collect();
        pairs.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        pairs
    }

    fn search(&self, objective: Objective) -> Search<'_> {
        let (mut documents, mut groups, mut queries) =
            (BTreeSet::new(), BTreeMap::<i64, BTreeSet<i64>>::new(), BTreeMap::new());
        for (keys, class) in &self.samples {
            let (group, answers) =
                if objective == Objective::Labels { (*class as i64, &keys[..]) } else { (keys[0], &keys[1..]) };
            documents.extend(answers);
            groups.entry(group).or_default().insert(answers[0]);
            queries.entry(keys[0]).and_modify(|own: &mut i64| *own = group.min(*own)).or_insert(group);
        }
        Search { vectors: &self.vectors, documents: documents.into_iter().collect(), groups, queries }
    }
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let (mut order, mut ranks, mut below) = (Vec::from_iter(0..values.len()), vec![0.0; values.len()], 0.0);
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    for equal in order.chunk_by(|&a, &b| values[a] == values[b]) {
        equal.iter().for_each(|&at| ranks[at] = below + equal.len() as f64 / 2.0);
        below += equal.len() as f64;
    }
    ranks
}

/// It is 0 if either side never varies.
fn pearson(a: &[f64], b: &[f64]) -> f64 {
    let [a, b] = [a, b].map(|side| {
        let mean = side.iter().sum::<f64>() / side.len() as f64;
        Vec::from_iter(side.iter().map(|value| value - mean))
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt().max(f64::MIN_POSITIVE)
}

fn correlations(pairs: &[(f64, f64)]) -> Metrics {
    let loss = pairs.iter().map(|(score, cosine)| (score - cosine).powi(2)).sum::<f64>() / pairs.len() as f64;
    let (scores, cosines): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    let spearman = pearson(&ranks(&scores), &ranks(&cosines));
    [("loss", loss), ("spearman", spearman), ("pearson", pearson(&scores, &cosines))].into_iter().collect()
}

impl Metric for Similarity {
    type Sums = Sums;

    fn start(&self) -> Sums {
        Sums::default()
    }

    fn update(&self, sums: &mut Sums, inference: &Inference) -> Result<()> {
        let (part, vectors) = (&inference.part, &inference.outputs[UNIT_VECTORS]);
        let keys = part.get(KEYS).ok_or_else(|| Error::internal("a batch has no keys"))?;
        let (texts, keys) = (keys.shape()[1], keys.values::<i64>()?);
        for (&key, vector) in keys.iter().zip(vectors.values::<f32>()?.chunks(vectors.shape()[1] / texts)) {
            sums.vectors.entry(key).or_insert_with(|| vector.to_vec());
        }
        let targets = part.target().map_or(vec![0.0; part.len()], Tensor::to_vec);
        sums.samples
            .extend(keys.chunks(texts).map(<[i64]>::to_vec).zip(targets.into_iter().map(|own| self.range.cosine(own))));
        Ok(())
    }

    fn merge(&self, sums: &mut Sums, other: Sums) {
        sums.vectors.extend(other.vectors);
        sums.samples.extend(other.samples);
    }

    fn finish(&self, sums: &Sums, _: LossSum) -> Metrics {
        if self.objective == Objective::Scores {
            correlations(&sums.scored())
        } else {
            sums.search(self.objective).scores(&self.session)
        }
    }

    fn constant(&self, sums: &Sums, _: LossSum) -> Option<Metrics> {
        let scores = || sums.samples.iter().map(|(_, score)| f64::from(*score));
        // As a `float32`, its sum is exact, so it never seems to vary.
        let mean = f64::from((scores().sum::<f64>() / sums.samples.len() as f64) as f32);
        let all_alike = || correlations(&Vec::from_iter(scores().map(|score| (score, mean))));
        Some(if self.objective == Objective::Scores { all_alike() } else { sums.search(self.objective).by_chance() })
    }
}
