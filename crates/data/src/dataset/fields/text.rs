//! A text, as tokens.

use std::ops::Range;
use std::sync::Arc;

use super::{Collator, Field, SampleContext};
use crate::format::Value;
use crate::{NamedTensors, Result, Rows, Samples};

/// One text's tokens.
#[derive(Clone, Debug, Default)]
pub struct Tokens {
    /// Their numbers in the vocabulary.
    pub ids: Vec<u32>,
    /// Their segments.
    pub type_ids: Vec<u32>,
    /// If they were asked for, the bytes of the text that each stands for. A special token's are empty.
    pub offsets: Vec<Range<usize>>,
}

/// A tokenizer, fitted to a model's inputs.
pub trait TextEncoder: Send + Sync + 'static {
    /// A text's tokens, cut to the greatest length.
    fn encode(&self, text: &str, with_offsets: bool) -> Result<Tokens>;

    /// Pads texts into tensors whose first axis runs over them.
    fn collate(&self, texts: &[Tokens]) -> NamedTensors;

    /// A text's length, for [`BucketByLength`](crate::sampler::BucketByLength).
    fn length(&self, text: &str) -> usize {
        text.len()
    }
}

pub(in crate::dataset) struct TextField {
    pub encoder: Arc<dyn TextEncoder>,
    pub with_offsets: bool,
}

struct Texts<'a> {
    field: &'a TextField,
    tokens: Vec<Tokens>,
}

impl Field for TextField {
    fn start<'a>(&'a self, _: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Texts { field: self, tokens: Vec::new() }))
    }
}

impl Collator for Texts<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let (row, TextField { encoder, with_offsets }) = (sample.split()?, self.field);
        let mut tokens = match &row.input_cells()[0] {
            Value::Text(text) => encoder.encode(text, *with_offsets),
            Value::Float(number) => encoder.encode(&number.to_string(), *with_offsets),
            other => Err(row.input_error(0, other.instead_of("text"))),
        }?;
        sample.token_offsets = std::mem::take(&mut tokens.offsets);
        self.tokens.push(tokens);
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.extend(self.field.encoder.collate(&self.tokens));
        Ok(())
    }
}
