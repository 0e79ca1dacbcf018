//! An embedding model's graphs and answers.

use std::cmp::Reverse;
use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::TraceOptions;
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::Tensor;
use onnxfit_train::Goal;

use super::losses::{Objective, ScoreRange};
use super::metric::Similarity;
use super::texts::{self, KEYS};
use super::vectors::{Vectors, normalized};
use crate::defaults::{Choices, Facts, Length};
use crate::metrics::AnyMetric;
use crate::shared::scores::TARGETS;
use crate::shared::text::tokenizer::Tokenizer;
use crate::{Answer, Error, Inference, JointLoss, Network, Result, Targets, TaskModel};

/// The output that holds the first texts' embeddings, as the model gives them.
const EMBEDDINGS: &str = "embeddings";
/// The output that holds all of a sample's embeddings side by side, each of length 1.
pub(super) const UNIT_VECTORS: &str = "unit vectors";
/// So many bits of a hash are exact in `float32`.
const KEY_BITS: u32 = 24;
const BATCH_SIZE: usize = 32;
/// A batch's texts are of all lengths. From this many tokens in all, the padding costs more than further plans do.
const GROUPED_TOKENS: usize = 2048;

pub(super) struct Embedder {
    pub tokenizer: Arc<Tokenizer>,
    pub vectors: Vectors,
    pub objective: Objective,
    pub range: ScoreRange,
    /// The texts of each sample.
    pub texts: usize,
    /// For comparing all the texts of a validation set.
    pub session: SessionOptions,
}

fn input_name(text: usize, group: usize, name: &str) -> String {
    format!("onnxfit::{text}/{group}/{name}")
}

/// The input that holds each sample's row among those of its text's groups.
fn rows_name(text: usize) -> String {
    format!("onnxfit::{text}/rows")
}

impl Embedder {
    fn key_columns(&self) -> usize {
        self.texts + usize::from(self.objective != Objective::Ranking)
    }

    /// The inputs for each sample's text of this number. Long texts go in groups, each padded to its own length.
    fn inputs_of(&self, network: &Network, part: &Batch, text: usize) -> Result<NamedTensors> {
        let (texts, count) = (texts::column(part, text)?, part.len());
        let longest = texts.iter().map(|text| text.ids.len()).max().unwrap_or(0);
        let (mut order, mut ends) = (Vec::from_iter(0..count), vec![0, count]);
        if count * longest > GROUPED_TOKENS && network.fixed_batch().is_none() && !self.tokenizer.is_length_fixed {
            order.sort_by_key(|&sample| Reverse(texts[sample].ids.len()));
            ends = vec![0, count / 8, count / 2, count];
            ends.dedup();
        }
        let mut rows = vec![0; count];
        order.iter().zip(0i64..).for_each(|(&sample, row)| rows[sample] = row);
        let mut inputs = vec![(rows_name(text), Tensor::vector(rows))];
        for (group, ends) in ends.windows(2).enumerate() {
            let own =
                self.tokenizer.padded(&Vec::from_iter(order[ends[0]..ends[1]].iter().map(|&sample| &texts[sample])));
            inputs.extend(
                network
                    .feed(&Batch::new(own)?)?
                    .into_iter()
                    .map(|(name, tensor)| (input_name(text, group, &name), tensor)),
            );
        }
        Ok(inputs)
    }

    /// The embeddings of each text, in the samples' order.
    fn unit_vectors(&self, network: &Network, scope: &Scope, mut options: TraceOptions) -> Result<Vec<Value>> {
        let (b, mut all) = (scope.b, Vec::new());
        for text in 0..self.texts {
            let inputs = |group| {
                scope
                    .model_inputs()
                    .map(|(name, _)| Some((name, scope.find(&input_name(text, group, name))?)))
                    .collect()
            };
            let mut groups = Vec::new();
            for inputs in (0..).map_while(inputs) {
                groups.push(self.vectors.trace(network, scope, inputs, options.clone())?);
                // Running statistics can be updated only once in a step.
                options = options.without_updates();
            }
            all.push(normalized(b, b.gather(b.concat(&groups, 0)?, scope.input(&rows_name(text))?, 0)?)?);
        }
        Ok(all)
    }
}

impl JointLoss for Embedder {
    fn rows(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<Value> {
        Ok(scope.b.concat(&[self.unit_vectors(network, scope, options)?, vec![scope.input(TARGETS)?]].concat(), 1)?)
    }

    fn sum(&self, b: &Builder, rows: Value) -> Result<Value> {
        let first_key = b.shape(rows)[1] - self.key_columns();
        let width = first_key / self.texts;
        let vectors =
            (0..self.texts).map(|text| b.narrow(rows, 1, text * width, width)).collect::<Result<Vec<_>, _>>()?;
        let keys = (0..self.key_columns()).map(|key| b.stop_gradient(b.narrow(rows, 1, first_key + key, 1)?));
        Ok(self.objective.sum(b, &vectors, &keys.collect::<Result<Vec<_>, _>>()?)?)
    }
}

impl TaskModel for Embedder {
    fn targets(&self, network: &Network, part: &Batch, _: &NamedTensors) -> Result<Targets> {
        let mut tensors =
            (0..self.texts).map(|text| self.inputs_of(network, part, text)).collect::<Result<Vec<_>>>()?.concat();
        let hashes = part.get(KEYS).ok_or_else(|| Error::internal("a batch has no keys"))?.values::<i64>()?;
        let (targets, columns) = (part.target().map(Tensor::to_vec::<f32>).unwrap_or_default(), self.key_columns());
        let key = |sample: usize, column: usize| match column {
            _ if column == self.texts => self.range.cosine(targets[sample]),
            _ => (hashes[sample * self.texts + column] as u64 >> (64 - KEY_BITS)) as f32,
        };
        tensors.push((TARGETS.into(), Tensor::from_fn([part.len(), columns], |at| key(at / columns, at % columns))));
        Ok(Targets { tensors, count: part.len() })
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, _: f64) -> Result<Value> {
        self.sum(scope.b, self.rows(network, scope, options)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        if scope.find(TARGETS).is_none() {
            return Ok(scope
                .b
                .output(EMBEDDINGS, self.vectors.trace(network, scope, scope.model_inputs().collect(), options)?)?);
        }
        Ok(scope.b.output(UNIT_VECTORS, scope.b.concat(&self.unit_vectors(network, scope, options)?, 1)?)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(Similarity { objective: self.objective, range: self.range, session: self.session.clone() }.into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let higher = if self.objective == Objective::Scores {
            &["spearman", "pearson"][..]
        } else {
            &["mrr", "recall@1", "recall@10"]
        };
        higher.iter().map(|&name| (name.into(), Goal::Higher)).chain([("loss".into(), Goal::Lower)]).collect()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        let rows = &inference.outputs[EMBEDDINGS];
        let rows = rows.values::<f32>()?.chunks(rows.shape()[1]).take(inference.part.len());
        Ok(rows.map(|row| Answer::Embedding { embedding: row.to_vec() }).collect())
    }

    fn defaults(&self, _: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let is_fine_tuned = given.is_tuned() && facts.encoder_width().is_some();
        let steps = facts.samples.div_ceil(given.batch_size.or(self.batch_size()).unwrap_or(BATCH_SIZE) as u64);
        Ok(Choices {
            lr: is_fine_tuned.then(|| facts.adam_rate() / 4.0),
            length: is_fine_tuned.then(|| Length::Epochs(25u64.div_ceil(steps.max(1)).min(4))),
            label_smoothing: Some(0.0),
            ..Choices::default()
        })
    }

    /// A text learns only from the others of its class that share its batch.
    fn batch_size(&self) -> Option<usize> {
        Some(if self.objective == Objective::Labels { 2 * BATCH_SIZE } else { BATCH_SIZE })
    }

    fn joint_loss(&self) -> Option<&dyn JointLoss> {
        Some(self)
    }
}
