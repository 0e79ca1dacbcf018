//! A tagger's windows, loss and answers.

use std::sync::Arc;

use onnxfit_data::fields::Tokens;
use onnxfit_data::{Batch, IGNORED, NamedTensors, Part};
use onnxfit_engine::Scope;
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_runtime::Outputs;
use onnxfit_tensor::Tensor;
use onnxfit_train::Goal;

use super::entities::Scheme;
use super::metric::EntityScores;
use super::words::UNTAGGED;
use crate::answer::number;
use crate::defaults::{Choices, Facts};
use crate::metrics::AnyMetric;
use crate::shared::scores::{self, SCORES, TARGETS};
use crate::shared::text::tokenizer::Tokenizer;
use crate::shared::text::windows;
use crate::{Answer, Entity, Error, Forward, Inference, LOSSES, Network, Result, Targets, TaskModel, Windowed};

/// The likeliest class of each word of a batch, and its probability.
const CLASSES: &str = "classes";
const PROBABILITIES: &str = "probabilities";
const TOKENS_PER_PASS: usize = 8192;
/// A window's tokens are tagged by it, but for one part in so many at each end, which are there as context.
const PARTS_PER_MARGIN: usize = 8;

pub(super) struct Tagger {
    tokenizer: Arc<Tokenizer>,
    /// The special tokens before and after a text.
    frame: [Vec<u32>; 2],
    scheme: Scheme,
}

/// A word, as it was read and tagged.
pub(super) struct Word {
    pub characters: std::ops::Range<usize>,
    pub truth: Option<usize>,
    pub class: usize,
    pub probability: f32,
}

/// Each sample's text and words.
pub(super) fn tagged(inference: &Inference) -> Result<Vec<(String, Vec<Word>)>> {
    let Inference { outputs, part, .. } = inference;
    let mut picks = outputs[CLASSES].values::<i64>()?.iter().zip(outputs[PROBABILITIES].values::<f32>()?);
    let sample = |Tokens { labels, source, .. }| {
        let (text, spans) = source.unwrap_or_default();
        let firsts = labels.into_iter().zip(spans).filter(|(label, _)| *label != IGNORED);
        let words = firsts.zip(&mut picks).map(|((label, characters), (&class, &probability))| Word {
            characters,
            truth: usize::try_from(label).ok(),
            class: class as usize,
            probability,
        });
        (text, words.collect())
    };
    Ok(windows::texts(part)?.into_iter().map(sample).collect())
}

impl Tagger {
    pub fn new(tokenizer: Arc<Tokenizer>, labels: &[String]) -> Result<Self> {
        let framed =
            tokenizer.inner.encode_fast("a", true).map_err(|cause| Error::input(tokenizer.fault(0, cause).cause))?;
        let specials = || framed.get_special_tokens_mask().iter().map(|&flag| flag == 1);
        let (before, after) = (specials().take_while(|&is| is).count(), specials().rev().take_while(|&is| is).count());
        let (ids, before) = (framed.get_ids(), if before == framed.len() { before.div_ceil(2) } else { before });
        let frame = [ids[..before].to_vec(), ids[before.max(ids.len() - after)..].to_vec()];
        Ok(Self { tokenizer, frame, scheme: Scheme::new(labels) })
    }

    /// Overlapping windows, in the texts' order. Each word has its label in just one.
    fn windows(&self, batch: &Batch) -> Result<Vec<Tokens>> {
        let ([before, after], mut all) = (&self.frame, Vec::new());
        let size = self.tokenizer.pipeline().max_length - before.len() - after.len();
        for Tokens { ids, labels, .. } in windows::texts(batch)? {
            let mut done = 0usize;
            loop {
                let start = done.saturating_sub(size / PARTS_PER_MARGIN).min(ids.len().saturating_sub(size));
                let end = ids.len().min(start + size);
                let last = if end == ids.len() { end } else { end - size / PARTS_PER_MARGIN };
                let labels = [&vec![IGNORED; before.len() + done - start], &labels[done..last]].concat();
                all.push(Tokens { ids: [before, &ids[start..end], after].concat(), labels, ..Tokens::default() });
                done = last;
                if done == ids.len() {
                    break;
                }
            }
        }
        Ok(all)
    }
}

impl Windowed for Tagger {
    fn passes(&self, network: &Network, batch: &Batch) -> Result<Vec<Batch>> {
        let mut all = self.windows(batch)?;
        all.iter_mut()
            .flat_map(|window| &mut window.labels)
            .filter(|label| **label == UNTAGGED)
            .for_each(|label| *label = IGNORED);
        Ok(windows::passes(network, &self.tokenizer, &all, TOKENS_PER_PASS)?
            .into_iter()
            .map(|(_, pass)| pass)
            .collect())
    }

    fn infer(&self, network: &Network, batch: &Batch, forward: &mut Forward) -> Result<Outputs> {
        let all = self.windows(batch)?;
        let (mut picks, mut losses) = (vec![Vec::new(); all.len()], Vec::new());
        for (numbers, pass) in windows::passes(network, &self.tokenizer, &all, TOKENS_PER_PASS)? {
            let scores = &forward(&network.feed(&pass)?)?[SCORES];
            let (length, classes) = (scores.shape()[1], scores.shape()[2]);
            for (&window, row) in numbers.iter().zip(scores.values::<f32>()?.chunks(length * classes)) {
                for (&label, logs) in
                    all[window].labels.iter().zip(row.chunks(classes)).filter(|(label, _)| **label != IGNORED)
                {
                    let best = (1..classes).fold(0, |best, class| if logs[class] > logs[best] { class } else { best });
                    picks[window].push((best as i64, logs[best].exp()));
                    losses.extend(usize::try_from(label).ok().and_then(|label| Some(-logs.get(label)?)));
                }
            }
        }
        let (classes, probabilities) = picks.into_iter().flatten().unzip();
        let outputs = [
            (CLASSES, Tensor::vector::<i64>(classes)),
            (PROBABILITIES, Tensor::vector::<f32>(probabilities)),
            (LOSSES, Tensor::vector(losses)),
        ];
        Ok(outputs.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect())
    }
}

impl TaskModel for Tagger {
    fn targets(&self, _: &Network, pass: &Batch, _: &NamedTensors) -> Result<Targets> {
        windows::targets(pass)
    }

    fn loss(&self, network: &Network, scope: &Scope, options: TraceOptions, label_smoothing: f64) -> Result<Value> {
        let (b, logits) = (scope.b, scores::forward(network, scope, true, options)?);
        Ok(b.sum_all(b.cross_entropy(logits, scope.input(TARGETS)?, 2, label_smoothing)?)?)
    }

    fn outputs(&self, network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
        Ok(scope.b.output(SCORES, scope.b.log_softmax(scores::forward(network, scope, true, options)?, 2)?)?)
    }

    fn metric(&self, _: &Part, _: &str) -> Result<AnyMetric> {
        Ok(EntityScores(self.scheme.clone()).into())
    }

    fn goals(&self) -> Vec<(String, Goal)> {
        let higher = ["f1", "precision", "recall", "accuracy"].map(|name| (name.into(), Goal::Higher));
        higher.into_iter().chain([("loss".into(), Goal::Lower)]).collect()
    }

    fn answers(&self, inference: &Inference, _: f64) -> Result<Vec<Answer>> {
        let answer = |(text, words): (String, Vec<Word>)| {
            let characters = Vec::from_iter(text.chars());
            let entity = |(label, span): (&str, std::ops::Range<usize>)| {
                let (start, end) = (words[span.start].characters.start, words[span.end - 1].characters.end);
                let score = words[span.clone()].iter().map(|word| word.probability).sum::<f32>() / span.len() as f32;
                let score = number(score).as_f64().unwrap_or_default();
                Entity { label: label.into(), text: characters[start..end].iter().collect(), start, end, score }
            };
            let classes = Vec::from_iter(words.iter().map(|word| word.class));
            Answer::Entities { entities: self.scheme.entities(&classes).into_iter().map(entity).collect() }
        };
        Ok(tagged(inference)?.into_iter().map(answer).collect())
    }

    fn defaults(&self, _: &Network, facts: &Facts, given: &Choices) -> Result<Choices> {
        let is_fine_tuned = given.is_tuned() && facts.encoder_width().is_some();
        Ok(Choices { label_smoothing: Some(0.0), head_lr_factor: is_fine_tuned.then_some(10.0), ..Choices::default() })
    }

    fn samples_per_pass(&self, _: &Network) -> Option<usize> {
        None
    }

    fn windowed(&self) -> Option<&dyn Windowed> {
        Some(self)
    }
}
