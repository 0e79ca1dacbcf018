//! A decoder's windows, loss and scores.

use std::collections::BTreeMap;
use std::sync::Arc;

use onnxfit_data::fields::Tokens;
use onnxfit_data::{Batch, IGNORED, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_runtime::Outputs;
use onnxfit_tensor::Tensor;
use onnxfit_train::{Goal, Metrics};

use super::decoding::{self, Decoding};
use crate::defaults::{Choices, Facts, Length};
use crate::metrics::{AnyMetric, LossSum, Metric, entropy};
use crate::shared::scores::{self, TARGETS};
use crate::shared::text::tokenizer::Tokenizer;
use crate::shared::text::windows;
use crate::{Answer, Error, Forward, Inference, LOSSES, Network, Result, Targets, TaskModel, Windowed};

/// More make no product faster, and take more memory.
const TOKENS_PER_PASS: usize = 1024;
const BATCH_SIZE: usize = 8;

pub(super) struct Generator {
    pub tokenizer: Arc<Tokenizer>,
    /// If it answers prompts, and scores none.
    pub decoding: Option<Decoding>,
}

impl Generator {
    /// Each token but a text's first is the label of the one before it. Windows are cut from a text's end, so that an
    /// answer has as much of its prompt before it as will fit.
    fn windows(&self, batch: &Batch) -> Result<Vec<Tokens>> {
        let (size, mut all) = (self.tokenizer.pipeline().max_length, Vec::new());
        for Tokens { ids, labels, .. } in windows::texts(batch)? {
            let Some(last) = labels.iter().rposition(|&label| label != IGNORED) else { continue };
            let cut = ids[..last].rchunks(size).zip(labels[1..=last].rchunks(size));
            let learnt = cut.filter(|(_, labels)| labels.iter().any(|&label| label != IGNORED));
            all.extend(learnt.map(|(ids, labels)| Tokens {
                ids: ids.into(),
                labels: labels.into(),
                ..Tokens::default()
            }));
        }
        all.resize(all.len().max(1), Tokens { ids: vec![0], ..Tokens::default() });
        Ok(all)
    }

    fn terms(network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        let logits = scores::forward(network, scope, true, options)?;
        Ok(scope.b.cross_entropy(logits, scope.input(TARGETS)?, 2, label_smoothing)?)
    }
}

impl Windowed for Generator {
    fn passes(&self, network: &Network, batch: &Batch) -> Result<Vec<Batch>> {
        let passes = windows::passes(network, &self.tokenizer, &self.windows(batch)?, TOKENS_PER_PASS)?;
        Ok(passes.into_iter().map(|(_, pass)| pass).collect())
    }

    fn infer(&self, network: &Network, batch: &Batch, forward: &mut Forward) -> Result<Outputs> {
        if let Some(decoding) = &self.decoding {
            let prompts = windows::texts(batch)?.into_iter().map(|text| text.ids).collect();
            let answers = decoding.answers(network, &self.tokenizer, prompts, forward)?;
            return Ok(answers
                .into_iter()
                .enumerate()
                .map(|(sample, ids)| (sample.to_string(), Tensor::vector(ids)))
                .collect());
        }
        let mut losses = Vec::new();
        for pass in self.passes(network, batch)? {
            let outputs = forward(&[network.feed(&pass)?, windows::targets(&pass)?.tensors].concat())?;
            let terms = outputs[LOSSES].values::<f32>()?.iter().zip(scores::target_of(&pass)?.values::<i64>()?);
            losses.extend(terms.filter(|(_, label)| **label != IGNORED).map(|(&term, _)| term));
        }
        Ok([(LOSSES.to_owned(), Tensor::vector(losses))].into_iter().collect())
    }
}

impl TaskModel for Generator {
    fn targets(&self, _: &Network, pass: &Batch, _: &NamedTensors) -> Result<Targets> {
        windows::targets(pass)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        Ok(scope.b.sum_all(Self::terms(network, scope, options, label_smoothing)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        if scope.find(TARGETS).is_none() {
            return decoding::trace(network, scope, options);
        }
        Ok(scope.b.output(LOSSES, Self::terms(network, scope, options, 0.0)?)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(Perplexity.into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        ["loss", "perplexity"].map(|name| (name.into(), Goal::Lower)).into()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        let answer = |(_, ids): (&str, &Tensor)| {
            let text = self.tokenizer.inner.decode(ids.values::<u32>()?, true);
            Ok(Answer::Text { text: text.map_err(|cause| Error::input(self.tokenizer.fault(0, cause).cause))? })
        };
        inference.outputs.iter().map(answer).collect()
    }

    fn defaults(&self, _: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let steps = facts.samples.div_ceil(given.batch_size.unwrap_or(BATCH_SIZE) as u64).max(1);
        // A trained decoder soon learns its samples by heart.
        let epochs = if facts.encoder_width().is_some() {
            600u64.div_ceil(steps).min(3)
        } else {
            3000u64.div_ceil(steps).min(20)
        };
        Ok(Choices {
            length: Some(Length::Epochs(epochs)),
            clip_norm: given.is_tuned().then_some(1.0),
            label_smoothing: Some(0.0),
            ..Choices::default()
        })
    }

    fn batch_size(&self) -> Option<usize> {
        Some(BATCH_SIZE)
    }

    fn samples_per_pass(&self, _: &Network) -> Option<usize> {
        None
    }

    fn windowed(&self) -> Option<&dyn Windowed> {
        Some(self)
    }

    fn may_default_to_adapters(&self) -> bool {
        true
    }
}

struct Perplexity;

fn metrics(loss: f64) -> Metrics {
    [("loss", loss), ("perplexity", loss.exp())].into_iter().collect()
}

impl Metric for Perplexity {
    /// How often each token is a label.
    type Sums = BTreeMap<i64, u64>;

    fn start(&self) -> Self::Sums {
        BTreeMap::new()
    }

    fn update(&self, sums: &mut Self::Sums, inference: &Inference) -> Result<()> {
        let labels = windows::texts(&inference.part)?.into_iter().flat_map(|text| text.labels.into_iter().skip(1));
        labels.filter(|&label| label != IGNORED).for_each(|label| *sums.entry(label).or_default() += 1);
        Ok(())
    }

    fn merge(&self, sums: &mut Self::Sums, other: Self::Sums) {
        other.into_iter().for_each(|(label, count)| *sums.entry(label).or_default() += count);
    }

    fn finish(&self, _: &Self::Sums, loss: LossSum) -> Metrics {
        metrics(loss.mean())
    }

    fn constant(&self, sums: &Self::Sums, _: LossSum) -> Option<Metrics> {
        Some(metrics(entropy(sums.values().copied())))
    }
}
