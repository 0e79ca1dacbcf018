//! A sample's texts, as tokens.

use std::borrow::Cow;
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
    /// Their segments, unless all are in the first.
    pub type_ids: Vec<u32>,
    /// What is to be learnt at each, if anything is.
    pub labels: Vec<i64>,
    /// Whether the text had more, which did not fit.
    pub is_cut: bool,
    /// If answers refer to the text: the text, and the characters that each token starts.
    pub source: Option<(String, Vec<Range<usize>>)>,
}

/// What is wrong with a sample's cell at this position.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct CellFault {
    pub cell: usize,
    pub cause: String,
}

/// A sample's cells: the input's, and then the target's if the encoder reads those.
#[derive(Clone, Copy)]
pub struct TextCells<'a, 'chunk> {
    pub(in crate::dataset) cells: &'a [Value<'chunk>],
    /// How many are the input's.
    pub inputs: usize,
}

impl<'a> TextCells<'a, '_> {
    /// Whether a cell is empty.
    pub fn is_missing(self, cell: usize) -> bool {
        matches!(self.cells[cell], Value::Missing)
    }

    /// A cell's text.
    pub fn text(self, cell: usize) -> Result<Cow<'a, str>, CellFault> {
        match &self.cells[cell] {
            Value::Text(text) => Ok(Cow::Borrowed(text)),
            Value::Float(number) => Ok(number.to_string().into()),
            other => Err(CellFault { cell, cause: other.instead_of("text") }),
        }
    }

    /// A cell's items, if it is a list.
    pub fn list(self, cell: usize) -> Option<Vec<String>> {
        self.cells[cell].list()
    }

    /// The items of a list, or else what spaces part.
    pub fn items(self, cell: usize) -> Result<Vec<String>, CellFault> {
        self.cells[cell].items().map_err(|cause| CellFault { cell, cause })
    }
}

/// A tokenizer, fitted to a model's inputs and a task.
pub trait TextEncoder: Send + Sync + 'static {
    /// The tokens of each text that the model is to read of a sample.
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault>;

    /// Pads samples into tensors whose first axis runs over them.
    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors;

    /// What [`BucketByLength`](crate::sampler::BucketByLength) sorts samples by, given their number of tokens.
    fn bucket(&self, tokens: usize) -> usize {
        tokens
    }

    /// Whether it needs the target's cells.
    fn reads_target(&self) -> bool {
        false
    }
}

pub(in crate::dataset) struct TextField(pub Arc<dyn TextEncoder>);

struct Texts<'a> {
    encoder: &'a dyn TextEncoder,
    samples: Vec<Vec<Tokens>>,
}

impl Field for TextField {
    fn start<'a>(&'a self, _: &Samples<'_, Rows>) -> Result<Box<dyn Collator + 'a>> {
        Ok(Box::new(Texts { encoder: &*self.0, samples: Vec::new() }))
    }
}

impl Collator for Texts<'_> {
    fn push(&mut self, sample: &mut SampleContext<'_, '_>) -> Result<()> {
        let row = sample.split()?;
        let inputs = row.input_cells().len();
        let known = row.sample.chunk.take_tokens(row.sample.id.record);
        let encoded = known.map_or_else(|| self.encoder.encode(TextCells { cells: row.cells, inputs }), Ok);
        self.samples.push(encoded.map_err(|CellFault { cell, cause }| {
            if cell < inputs { row.input_error(cell, cause) } else { row.target_error(&cause) }
        })?);
        Ok(())
    }

    fn finish(self: Box<Self>, tensors: &mut NamedTensors) -> Result<()> {
        tensors.extend(self.encoder.collate(&self.samples));
        Ok(())
    }
}
