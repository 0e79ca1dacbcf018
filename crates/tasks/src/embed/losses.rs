//! The losses on a whole batch of embeddings, each of length 1.

use std::fmt;

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

/// What cosines are multiplied by, as in sentence-transformers.
pub(super) const SCALE: f64 = 20.0;
/// A logit that no softmax sees.
const HIDDEN: f64 = -1e4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Objective {
    /// Each first text is to pick its second from all the later texts of the batch.
    Ranking,
    /// The cosines of pairs are to equal their scores. CoSENT, which asks only for their order, makes a model worse
    /// where scores are coarse or noisy.
    Scores,
    /// Each text is to pick the others of its class.
    Labels,
}

/// The least and the greatest score of the data.
#[derive(Clone, Copy)]
pub(super) struct ScoreRange(pub Option<(f64, f64)>);

impl ScoreRange {
    /// Scores that cannot be cosines are scaled to lie from 0 to 1.
    pub fn cosine(self, score: f32) -> f32 {
        let beyond = self.0.filter(|&(least, greatest)| least < greatest && (least < -1.0 || greatest > 1.0));
        beyond.map_or(score, |(least, greatest)| ((f64::from(score) - least) / (greatest - least)) as f32)
    }
}

impl fmt::Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ranking => "cross-entropy with in-batch negatives",
            Self::Scores => "the squared error of cosines",
            Self::Labels => "the supervised contrastive loss",
        })
    }
}

/// Whether each value of the column `a` equals each of the column `other`.
fn matches(b: &Builder, a: Value, other: Value) -> Result<Value> {
    b.equal(a, b.matrix_transpose(other)?)
}

fn off_diagonal(b: &Builder, [rows, columns]: [usize; 2]) -> Value {
    b.constant(Tensor::from_fn([rows, columns], |at| at / columns != at % columns))
}

fn logits(b: &Builder, queries: Value, documents: Value) -> Result<Value> {
    b.mul_scalar(b.matmul(queries, b.matrix_transpose(documents)?)?, SCALE)
}

impl Objective {
    /// `keys` has a column for each text, and then one for any target.
    pub fn sum(self, b: &Builder, vectors: &[Value], keys: &[Value]) -> Result<Value> {
        let (samples, hidden) = (b.shape(vectors[0])[0], b.scalar(DType::F32, HIDDEN));
        match self {
            Self::Ranking => {
                let (documents, texts) = (b.concat(&vectors[1..], 0)?, b.concat(&keys[1..], 0)?);
                let count = b.shape(documents)[0];
                // A text is no negative if it is the query, its own positive, or a positive of the same query.
                let shares_query =
                    b.pad(b.cast(matches(b, keys[0], keys[0])?, DType::F32)?, &[0, 0], &[0, count - samples])?;
                let recurs = b.or(matches(b, keys[0], texts)?, matches(b, keys[1], texts)?)?;
                let is_false = b.or(recurs, b.greater(shares_query, b.scalar(DType::F32, 0.0))?)?;
                let is_hidden = b.and(is_false, off_diagonal(b, [samples, count]))?;
                let logits = b.select(is_hidden, hidden, logits(b, vectors[0], documents)?)?;
                b.sum_all(b.cross_entropy(logits, b.constant(Tensor::from_fn([samples], |at| at as i64)), 1, 0.0)?)
            }
            Self::Scores => {
                let errors = b.sub(b.sum(b.mul(vectors[0], vectors[1])?, &[1])?, keys[2])?;
                b.sum_all(b.mul(errors, errors)?)
            }
            Self::Labels => {
                let is_other = off_diagonal(b, [samples; 2]);
                let logs = b.log_softmax(b.select(is_other, logits(b, vectors[0], vectors[0])?, hidden)?, 1)?;
                let positives = b.cast(b.and(matches(b, keys[1], keys[1])?, is_other)?, DType::F32)?;
                let shares = b.div(positives, b.max(b.sum(positives, &[1])?, b.scalar(DType::F32, 1.0))?)?;
                b.neg(b.sum_all(b.mul(shares, logs)?)?)
            }
        }
    }
}
