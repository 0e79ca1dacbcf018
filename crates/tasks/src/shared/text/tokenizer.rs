//! A `tokenizer.json`, fitted to a model's inputs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens};
use onnxfit_data::{Batch, NamedTensors};
use onnxfit_onnx::{Model, ValueSpec};
use onnxfit_tensor::Tensor;
use tokenizers::{EncodeInput, PaddingDirection, PostProcessor, TruncationDirection, TruncationParams};

use super::{Role, Text, TextPipeline, TokenizerSettings, roles};
use crate::{Error, Network, Result};

/// The most tokens of a text, if neither the user, the model nor the tokenizer says.
pub(super) const USUAL_LENGTH: usize = 256;
/// The most that may be asked for.
const MAX_LENGTH: usize = 1 << 16;
/// Beyond this, a stated length is taken on trust: tracing a mask of its square takes too long.
const MAX_TRACED_LENGTH: usize = 2048;
/// A token is never this many bytes on average, so the rest of a long text need not be read.
const MAX_BYTES_PER_TOKEN: usize = 64;

/// Turns texts into the ids, the mask, the segments and the positions that a model takes.
pub struct Tokenizer {
    pipeline: TextPipeline,
    pub inner: tokenizers::Tokenizer,
    /// All the files that it and its settings came from, for the log.
    pub sources: String,
    /// Where it came from, for messages.
    source: String,
    inputs: Vec<(Role, ValueSpec)>,
    pub is_length_fixed: bool,
    pad_id: u32,
    is_pad_guessed: bool,
    pads_start: bool,
}

impl Tokenizer {
    /// `json` is what the file `source` holds. Without `max_length`, the model, the settings or the tokenizer decides.
    pub fn new(
        network: &Network,
        column: &str,
        (json, source): (String, &str),
        settings: &TokenizerSettings,
        max_length: Option<usize>,
    ) -> Result<Self> {
        let (mut inner, json) = settings.apply(json, source)?;
        let named_pad = || ["[PAD]", "<pad>", "<|endoftext|>"].iter().find_map(|token| inner.token_to_id(token));
        let pad_id = inner.get_padding().map(|padding| padding.pad_id).or_else(named_pad).unwrap_or(0);
        let is_pad_guessed = inner.get_padding().is_none();
        let own_length = inner.get_truncation().map_or(USUAL_LENGTH, |truncation| truncation.max_length);
        let own_length = settings.max_length.unwrap_or(own_length);
        let pads_start = inner.get_padding().is_some_and(|padding| matches!(padding.direction, PaddingDirection::Left));
        inner.with_padding(None);
        let inputs = roles(network.model())?;
        let fixed = inputs.iter().find_map(|(_, input)| input.shape.as_ref()?[1].fixed());
        if let Some((fixed, asked)) = fixed.zip(max_length).filter(|(fixed, asked)| fixed != asked) {
            return Err(network.model().refusal(format!("it takes exactly {fixed} tokens, not --max-length {asked}")));
        }
        let pipeline =
            TextPipeline { column: column.into(), max_length: 0, tokenizer: json, is_pair: false, pooling: Vec::new() };
        let mut tokenizer = Self {
            pipeline,
            inner,
            sources: String::new(),
            source: source.into(),
            inputs,
            is_length_fixed: fixed.is_some(),
            pad_id,
            is_pad_guessed,
            pads_start,
        };
        tokenizer.cut_at(fixed.or(max_length).unwrap_or(own_length.min(MAX_LENGTH)))?;
        tokenizer.check_vocabulary(network.model())?;
        // A model's table of positions bounds the length. Finding that out now saves a failure at the first long text.
        while let Err(error) = tokenizer.trace_longest(network) {
            let length = tokenizer.pipeline.max_length;
            if fixed.or(max_length).is_some() || length <= 16 {
                return Err(Error::input(format!("the model cannot take texts of {length} tokens: {error}")));
            }
            tokenizer.cut_at(length.next_power_of_two() / 2)?;
        }
        Ok(tokenizer)
    }

    /// What a saved model records.
    pub fn pipeline(&self) -> &TextPipeline {
        &self.pipeline
    }

    /// What a run reads its texts with, if that is an encoder which is built on this tokenizer.
    pub fn with_encoder(&self, encoder: Arc<dyn TextEncoder>) -> Text {
        Text { encoder, pipeline: self.pipeline.clone(), pad_id: self.pad_id }
    }

    /// The token that fills up short texts.
    pub fn pad_id(&self) -> u32 {
        self.pad_id
    }

    /// Has it read two texts as one sequence. The longer of them is cut first.
    pub fn read_pairs(&mut self) -> Result<()> {
        self.pipeline.is_pair = true;
        self.cut_at(self.pipeline.max_length)
    }

    /// For a task that cuts texts into windows itself, and pads those on the right.
    pub fn uncut(mut self) -> Result<Self> {
        self.pads_start = false;
        let unset = self.inner.with_truncation(None).map(drop);
        unset.map_err(|cause| self.failure(cause))?;
        Ok(self)
    }

    /// The name of the input with this role.
    pub fn input(&self, wanted: Role) -> Option<&str> {
        self.inputs.iter().find(|(role, _)| *role == wanted).map(|(_, input)| input.name.as_str())
    }

    /// A tensor for each input.
    pub fn by_role(&self, tensor: impl Fn(Role) -> Tensor) -> NamedTensors {
        self.inputs.iter().map(|(role, input)| (input.name.clone(), tensor(*role))).collect()
    }

    /// The length that a batch is padded to, if its longest text has so many tokens.
    pub fn padded_length(&self, tokens: usize) -> usize {
        if self.is_length_fixed {
            self.pipeline.max_length
        } else {
            bucket(tokens).min(self.pipeline.max_length.max(tokens))
        }
    }

    /// How texts are cut and padded, in words.
    pub fn describe_sides(&self) -> String {
        let side = |is_start| if is_start { "left" } else { "right" };
        let (cut, padded) = (side(matches!(self.cut_side(), TruncationDirection::Left)), side(self.pads_start));
        let token = self.inner.id_to_token(self.pad_id).unwrap_or_else(|| self.pad_id.to_string());
        let doubt = if self.is_pad_guessed { ", a guess" } else { "" };
        format!("cut on the {cut}, and padded on the {padded} with `{token}`{doubt}")
    }

    fn failure(&self, cause: impl std::fmt::Display) -> onnxfit_data::Error {
        onnxfit_data::Error::input(&self.source, cause)
    }

    fn cut_side(&self) -> TruncationDirection {
        self.inner.get_truncation().map(|truncation| truncation.direction).unwrap_or_default()
    }

    fn cut_at(&mut self, max_length: usize) -> Result<()> {
        let special =
            self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(self.pipeline.is_pair));
        if !(special + 1..=MAX_LENGTH).contains(&max_length) {
            let least = special + 1;
            return Err(Error::input(format!("--max-length must be {least} to {MAX_LENGTH}, not {max_length}")));
        }
        self.pipeline.max_length = max_length;
        let truncation = TruncationParams { max_length, direction: self.cut_side(), ..TruncationParams::default() };
        let set = self.inner.with_truncation(Some(truncation)).map(drop);
        set.map_err(|cause| self.failure(cause))?;
        self.check_special_tokens()
    }

    /// The library looks these up only as it adds them to a text, and panics if one is missing.
    fn check_special_tokens(&self) -> Result<()> {
        let empty: EncodeInput = if self.pipeline.is_pair { ("", "").into() } else { "".into() };
        let tried = catch_unwind(AssertUnwindSafe(|| drop(self.inner.encode_fast(empty, true))));
        Ok(tried.map_err(|_| self.failure("its `post_processor` is damaged"))?)
    }

    /// Refuses another model's tokenizer, where the embedding table is plain to see.
    fn check_vocabulary(&self, model: &Model) -> Result<()> {
        let ids = self.inputs.iter().filter(|(role, _)| *role == Role::Ids);
        let lookups = ids.flat_map(|(_, input)| model.consumers(&input.name)).filter(|node| node.is("Gather"));
        let rows = lookups.filter_map(|node| model.stored(&node.input[0])?.ty()?.shape.first().copied()).min();
        let tokens = self.inner.get_vocab_size(false);
        match rows.filter(|&rows| rows < tokens) {
            Some(rows) => Err(self.failure(format!("it has {tokens} tokens, but the model knows only {rows}")).into()),
            None => Ok(()),
        }
    }

    fn trace_longest(&self, network: &Network) -> Result<()> {
        if network.computes_loss() {
            return Ok(());
        }
        let length = self.pipeline.max_length.min(if self.is_length_fixed { MAX_LENGTH } else { MAX_TRACED_LENGTH });
        network.output_shape(&Batch::new(self.tensors(&[&Tokens::default()], length))?).map(drop)
    }

    /// As much of a text as could be left after it is cut.
    fn start_of<'a>(&self, text: &'a str) -> &'a str {
        let mut lengths = (0..=text.len().min(self.pipeline.max_length * MAX_BYTES_PER_TOKEN)).rev();
        let kept = match self.cut_side() {
            TruncationDirection::Right => lengths.find_map(|length| text.get(..length)),
            TruncationDirection::Left => lengths.find_map(|length| text.get(text.len() - length..)),
        };
        kept.unwrap_or_default()
    }

    /// The tokens of the text in a cell, or of the pair that starts there.
    pub fn tokens(&self, cells: TextCells<'_, '_>, cell: usize) -> Result<Tokens, CellFault> {
        let first = cells.text(cell)?;
        let encoded = if self.pipeline.is_pair {
            self.inner.encode_fast((self.start_of(&first), self.start_of(&cells.text(cell + 1)?)), true)
        } else {
            self.inner.encode_fast(self.start_of(&first), true)
        };
        let encoded = encoded.map_err(|cause| self.fault(cell, cause))?;
        let (ids, type_ids) = (encoded.get_ids().to_vec(), encoded.get_type_ids().to_vec());
        Ok(Tokens { ids, type_ids, is_cut: !encoded.get_overflowing().is_empty(), ..Tokens::default() })
    }

    /// The fault of a cell that the tokenizer fails on.
    pub fn fault(&self, cell: usize, cause: impl std::fmt::Display) -> CellFault {
        CellFault { cell, cause: format!("{} cannot read it: {cause}", self.source) }
    }

    /// The model's inputs for some texts.
    pub fn padded(&self, texts: &[&Tokens]) -> NamedTensors {
        self.tensors(texts, self.padded_length(texts.iter().map(|text| text.ids.len()).max().unwrap_or(0)))
    }

    fn tensors(&self, texts: &[&Tokens], length: usize) -> NamedTensors {
        let tensor = |role: Role| {
            Tensor::from_fn([texts.len(), length], |index| {
                let (text, place) = (&texts[index / length], index % length);
                let padding = if self.pads_start { length - text.ids.len() } else { 0 };
                let at = place.checked_sub(padding).unwrap_or(length);
                match role {
                    Role::Ids => i64::from(text.ids.get(at).copied().unwrap_or(self.pad_id)),
                    Role::Mask => i64::from(at < text.ids.len()),
                    Role::Segments => i64::from(text.type_ids.get(at).copied().unwrap_or(0)),
                    Role::Positions => place.saturating_sub(padding) as i64,
                }
            })
        };
        self.by_role(tensor)
    }
}

/// Each length needs a plan of its own, so there are only four between one power of two and the next.
fn bucket(length: usize) -> usize {
    length.max(1).next_multiple_of((length.next_power_of_two() / 8).max(2))
}

impl TextEncoder for Tokenizer {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        Ok(vec![self.tokens(cells, 0)?])
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        self.padded(&Vec::from_iter(samples.iter().flatten()))
    }

    /// Texts of one bucket stay in their shuffled order.
    fn bucket(&self, tokens: usize) -> usize {
        if self.is_length_fixed { 0 } else { bucket(tokens.min(self.pipeline.max_length)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_and_tight() {
        let mut buckets = Vec::from_iter((0..=512).map(bucket));
        assert!(buckets.iter().enumerate().all(|(length, &size)| size >= length && size <= length + 2 + length / 4));
        buckets.dedup();
        assert_eq!(buckets.len(), 28);
    }
}
