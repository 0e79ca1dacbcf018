//! How soon a search by cosine finds a right document.

use std::collections::{BTreeMap, BTreeSet};

use onnxfit_runtime::{Program, Session, SessionOptions};
use onnxfit_tensor::Tensor;
use onnxfit_train::Metrics;

use super::losses::SCALE;
use crate::Result;

/// Each query meets every document, so only this many are scored. Their keys are hashes, so they are a fair sample.
const MAX_QUERIES: usize = 5000;
const QUERIES_PER_PRODUCT: usize = 256;

/// Texts go by their keys.
pub(super) struct Search<'a> {
    pub vectors: &'a BTreeMap<i64, Vec<f32>>,
    pub documents: Vec<i64>,
    /// The right documents for each group of queries.
    pub groups: BTreeMap<i64, BTreeSet<i64>>,
    /// Each query's group.
    pub queries: BTreeMap<i64, i64>,
}

/// The mean of each query's loss, reciprocal rank, and hits among the first and the first ten.
fn means(rows: &[[f64; 4]]) -> Metrics {
    let mean = |column: usize| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64;
    ["loss", "mrr", "recall@1", "recall@10"].into_iter().zip((0..4).map(mean)).collect()
}

impl Search<'_> {
    /// The queries that have a right document other than themselves, each with all its right ones.
    fn answerable(&self) -> Vec<(i64, &BTreeSet<i64>)> {
        let queries = self.queries.iter().map(|(&query, group)| (query, &self.groups[group]));
        queries.filter(|(query, right)| right.iter().any(|document| document != query)).take(MAX_QUERIES).collect()
    }

    fn matrix(&self, keys: impl ExactSizeIterator<Item = i64>) -> Result<Tensor> {
        let (rows, values) = (keys.len(), Vec::from_iter(keys.flat_map(|key| &self.vectors[&key]).copied()));
        Ok(Tensor::new([rows, values.len() / rows.max(1)], values)?)
    }

    pub fn scores(&self, options: &SessionOptions) -> Metrics {
        let rows = self.rows(options).inspect_err(|error| tracing::warn!("the embeddings cannot be compared: {error}"));
        means(&rows.unwrap_or_default())
    }

    fn rows(&self, options: &SessionOptions) -> Result<Vec<[f64; 4]>> {
        let product = Program::new(|b, inputs| {
            Ok(b.output("cosines", b.matmul(inputs.get("queries")?, b.matrix_transpose(inputs.get("documents")?)?)?)?)
        });
        let (mut session, mut rows) = (Session::new(options.clone()), Vec::new());
        let documents = self.matrix(self.documents.iter().copied())?;
        for block in self.answerable().chunks(QUERIES_PER_PRODUCT) {
            let queries = self.matrix(block.iter().map(|query| query.0))?;
            let outputs = session.run(&product, &[("queries", &queries), ("documents", &documents)])?;
            for ((query, right), cosines) in
                block.iter().zip(outputs["cosines"].values::<f32>()?.chunks(self.documents.len()))
            {
                let others = self.documents.iter().zip(cosines).filter(|(document, _)| *document != query);
                let (hits, misses): (Vec<_>, Vec<_>) = others.partition(|(document, _)| right.contains(*document));
                let best = hits.iter().fold(f32::NEG_INFINITY, |best, (_, cosine)| best.max(**cosine));
                // A tie counts against the model, or one that gives all texts the same vector would be perfect.
                let rank = 1 + misses.iter().filter(|(_, cosine)| **cosine >= best).count();
                let weight = |side: &[(&i64, &f32)]| {
                    side.iter().map(|(_, cosine)| (SCALE * f64::from(**cosine)).exp()).sum::<f64>()
                };
                rows.push([
                    (weight(&misses) / weight(&hits)).ln_1p(),
                    (rank as f64).recip(),
                    f64::from(rank == 1),
                    f64::from(rank <= 10),
                ]);
            }
        }
        Ok(rows)
    }

    /// The scores of ordering the documents at random.
    pub fn by_chance(&self) -> Metrics {
        let row = |(query, right): (i64, &BTreeSet<i64>)| {
            let hits = right.len() - usize::from(right.contains(&query));
            let documents = self.documents.len() - usize::from(self.documents.binary_search(&query).is_ok());
            let (mut row, mut none_yet) = ([(documents as f64 / hits as f64).ln(), 0.0, 0.0, 0.0], 1.0);
            for rank in 1..=documents - hits + 1 {
                let first = none_yet * hits as f64 / (documents - rank + 1) as f64;
                let gains = [(rank as f64).recip(), f64::from(rank == 1), f64::from(rank <= 10)];
                row[1..].iter_mut().zip(gains).for_each(|(sum, gain)| *sum += first * gain);
                none_yet -= first;
            }
            row
        };
        means(&Vec::from_iter(self.answerable().into_iter().map(row)))
    }
}
