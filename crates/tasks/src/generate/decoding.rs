//! Greedy decoding, a token at a time.
//!
//! A plan has fixed shapes, so the cache is given to the model with room to spare at its start, which the mask hides.

use onnxfit_data::fields::Tokens;
use onnxfit_data::{Batch, NamedTensors};
use onnxfit_engine::Scope;
use onnxfit_onnx::{TraceOptions, visit_nodes};
use onnxfit_runtime::Outputs;
use onnxfit_tensor::{DType, Tensor};

use crate::shared::decoder::{BRANCH, CacheEntry};
use crate::shared::scores::SCORES;
use crate::shared::text::Role;
use crate::shared::text::tokenizer::Tokenizer;
use crate::{Forward, Network, Result};

/// The input that holds the position of the last true token.
const LAST: &str = "onnxfit::last";
/// Gives the model's outputs for a prompt.
type Reading<'a> = dyn FnMut(&[u32]) -> Result<NamedTensors> + 'a;

/// The cache grows by so many tokens at a time.
const CACHE_STEP: usize = 128;
/// So many prompts are answered together.
const MAX_PROMPTS: usize = 8;

pub(super) struct Decoding {
    pub stop_ids: Vec<u32>,
    pub new_tokens: usize,
    /// The most tokens of a prompt and its answer.
    pub context: usize,
}

/// Declares the scores of the next token, and the keys and values of the new ones under their inputs' names.
pub(super) fn trace(network: &Network, scope: &Scope, options: TraceOptions) -> Result<()> {
    let (b, mut inputs) = (scope.b, Vec::from_iter(scope.model_inputs()));
    let length = |entry: &CacheEntry| scope.input(&entry.input).map(|past| b.shape(past)[entry.axis]);
    let past = network.cache().first().map(length).transpose()?.unwrap_or(0);
    if let Some(ty) = network.model().stored(BRANCH).and_then(|stored| stored.ty()) {
        inputs.push((BRANCH, b.constant(Tensor::full(DType::Bool, ty.shape, f64::from(past > 0)))));
    }
    let presents = network.cache().iter().filter_map(|entry| entry.output.clone());
    let trace =
        network.trace_on(scope, inputs, options, &Vec::from_iter(presents.chain([network.logits().to_owned()])))?;
    b.output(SCORES, b.gather(trace.value(network.logits())?, scope.input(LAST)?, 1)?)?;
    for (entry, present) in network.cache().iter().filter_map(|entry| Some((entry, entry.output.as_ref()?))) {
        let present = trace.value(present)?;
        let all = b.shape(present)[entry.axis];
        b.output(&entry.input, if past > 0 { b.narrow(present, entry.axis, all - 1, 1)? } else { present })?;
    }
    Ok(())
}

/// The likeliest next token of each sample.
fn likeliest(outputs: &Outputs) -> Result<Vec<u32>> {
    let best =
        |scores: &[f32]| (1..scores.len()).fold(0, |best, id| if scores[id] > scores[best] { id } else { best }) as u32;
    Ok(outputs[SCORES].values::<f32>()?.chunks(outputs[SCORES].shape()[2]).map(best).collect())
}

/// The floats of one token in one run of a cache's tensor, and those of a whole run.
fn strides(entry: &CacheEntry, tensor: &Tensor) -> (usize, usize) {
    let token = tensor.shape()[entry.axis + 1..].iter().product();
    (token, token * tensor.shape()[entry.axis])
}

/// Copies the first `tokens` of each run of `from` to the ends of the runs of `to`, from run `first` on.
fn copy_to_end(entry: &CacheEntry, (from, tokens): (&Tensor, usize), to: &mut Tensor, first: usize) -> Result<()> {
    let ((token, source), (_, run)) = (strides(entry, from), strides(entry, to));
    for (to, from) in to.values_mut::<f32>()?.chunks_mut(run).skip(first).zip(from.values::<f32>()?.chunks(source)) {
        to[run - tokens * token..].copy_from_slice(&from[..tokens * token]);
    }
    Ok(())
}

/// A prompt, and as much of its answer as there is so far.
struct Sequence {
    ids: Vec<u32>,
    prompt: usize,
    is_over: bool,
}

impl Decoding {
    /// The tokens that follow each prompt.
    pub fn answers(
        &self,
        network: &Network,
        tokenizer: &Tokenizer,
        prompts: Vec<Vec<u32>>,
        forward: &mut Forward,
    ) -> Result<Vec<Vec<u32>>> {
        let room = (self.context - self.new_tokens.min(self.context / 2)).max(1);
        if prompts.iter().any(|ids| ids.len() > room) {
            tracing::warn!(
                "a prompt leaves its answer no room in the model's {} tokens, so only its last {room} are read",
                self.context
            );
        }
        let start = |ids: Vec<u32>| Sequence {
            prompt: ids.len().min(room),
            ids: ids[ids.len().saturating_sub(room)..].into(),
            is_over: false,
        };
        let mut sequences = Vec::from_iter(prompts.into_iter().map(start));
        let has_cache = !network.cache().is_empty()
            && network.cache().iter().all(|entry| entry.output.is_some())
            && network.fixed_batch().is_none_or(|size| size == 1)
            && !tokenizer.is_length_fixed;
        // Such a node, or a model that counts its positions itself, would take the spare room for tokens.
        let mut has_room = tokenizer.input(Role::Mask).and(tokenizer.input(Role::Positions)).is_some();
        visit_nodes(&network.model().graph().node, &mut |node| has_room &= node.op_type != "GroupQueryAttention");
        let mut read = |ids: &[u32]| {
            let text = Tokens { ids: ids.into(), ..Tokens::default() };
            let last = (LAST.to_owned(), Tensor::vector(vec![ids.len() as i64 - 1]));
            Ok::<_, crate::Error>([network.feed(&Batch::new(tokenizer.padded(&[&text]))?)?, vec![last]].concat())
        };
        for group in
            sequences.chunks_mut(if has_cache && has_room { network.fixed_batch().unwrap_or(MAX_PROMPTS) } else { 1 })
        {
            if has_cache {
                self.with_cache(
                    network,
                    tokenizer,
                    group,
                    (&mut read, forward),
                    if has_room { CACHE_STEP } else { 1 },
                )?;
            }
            while !group[0].is_over {
                let next = likeliest(&forward(&read(&group[0].ids)?)?)?[0];
                self.extend(&mut group[0], next);
            }
        }
        Ok(sequences.into_iter().map(|mut sequence| sequence.ids.split_off(sequence.prompt)).collect())
    }

    fn extend(&self, sequence: &mut Sequence, next: u32) {
        sequence.is_over |= self.stop_ids.contains(&next);
        if !sequence.is_over {
            sequence.ids.push(next);
            sequence.is_over = sequence.ids.len() >= self.context.min(sequence.prompt + self.new_tokens);
        }
    }

    /// Each prompt is read alone, and then all go on together. `read` gives the inputs for a whole sequence.
    fn with_cache(
        &self,
        network: &Network,
        tokenizer: &Tokenizer,
        group: &mut [Sequence],
        (read, forward): (&mut Reading<'_>, &mut Forward),
        step: usize,
    ) -> Result<()> {
        let (entries, samples) = (network.cache(), group.len());
        let mut filled = group.iter().map(|sequence| sequence.prompt).max().unwrap_or(0);
        let mut room = filled.next_multiple_of(step);
        let mut cache: NamedTensors =
            entries.iter().map(|entry| (entry.input.clone(), entry.zeros(samples, room))).collect();
        for (sample, sequence) in group.iter_mut().enumerate() {
            let outputs = forward(&read(&sequence.ids)?)?;
            for (entry, (name, past)) in entries.iter().zip(&mut cache) {
                let first = sample * past.shape()[1..entry.axis].iter().product::<usize>();
                copy_to_end(entry, (&outputs[name.as_str()], sequence.prompt), past, first)?;
            }
            self.extend(sequence, likeliest(&outputs)?[0]);
        }
        while group.iter().any(|sequence| !sequence.is_over) {
            let last = |sample: usize| group[sample].ids.len() - 1;
            let tokens = tokenizer.by_role(|role| match role {
                Role::Ids => Tensor::from_fn([samples, 1], |sample| i64::from(group[sample].ids[last(sample)])),
                Role::Mask => Tensor::from_fn([samples, room + 1], |at| {
                    i64::from(room - at % (room + 1) <= last(at / (room + 1)))
                }),
                Role::Segments => Tensor::zeros(DType::I64, [samples, 1]),
                Role::Positions => Tensor::from_fn([samples, 1], |sample| last(sample) as i64),
            });
            let others =
                network.feed(&Batch::new(tokens)?)?.into_iter().filter(|(_, tensor)| tensor.shape().len() == 2);
            cache.extend(others.chain([(LAST.to_owned(), Tensor::vector(vec![0i64]))]));
            let outputs = forward(&cache)?;
            cache.truncate(entries.len());
            let before = std::mem::replace(&mut room, (filled + 1).next_multiple_of(step));
            for (entry, (name, past)) in entries.iter().zip(&mut cache) {
                if room > before {
                    let old = std::mem::replace(past, entry.zeros(samples, room));
                    copy_to_end(entry, (&old, before), past, 0)?;
                }
                let (token, _) = strides(entry, past);
                past.values_mut::<f32>()?.copy_within(token.., 0);
                copy_to_end(entry, (&outputs[name.as_str()], 1), past, 0)?;
            }
            filled += 1;
            group.iter_mut().zip(likeliest(&outputs)?).for_each(|(sequence, next)| self.extend(sequence, next));
        }
        Ok(())
    }
}
