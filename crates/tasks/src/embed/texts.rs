//! A sample's texts, each as a sequence of its own.

use std::sync::Arc;

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens};
use onnxfit_data::{Batch, NamedTensors, Rng};
use onnxfit_tensor::Tensor;

use crate::shared::text::TOKEN_PREFIX;
use crate::shared::text::tokenizer::Tokenizer;
use crate::{Error, Result};

/// A hash of each of a sample's texts, by which one that recurs is known.
pub(super) const KEYS: &str = "target/keys";

/// The ids of each sample's text of this number, and then -1. The first is also there as the model's inputs.
fn name(text: usize) -> String {
    format!("{TOKEN_PREFIX}{text}")
}

/// Each sample's text of this number.
pub(super) fn column(batch: &Batch, text: usize) -> Result<Vec<Tokens>> {
    let ids = batch.get(&name(text)).ok_or_else(|| Error::internal("a batch lacks a text"))?;
    let tokens =
        |ids: &[i64]| Tokens { ids: ids.iter().map_while(|&id| id.try_into().ok()).collect(), ..Tokens::default() };
    Ok(ids.values::<i64>()?.chunks(ids.shape()[1]).map(tokens).collect())
}

pub(super) struct Texts {
    pub tokenizer: Arc<Tokenizer>,
    pub count: usize,
}

impl TextEncoder for Texts {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        (0..self.count).map(|cell| self.tokenizer.tokens(cells, cell)).collect()
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        let column = |text: usize| {
            let length = samples.iter().map(|texts| texts[text].ids.len()).max().unwrap_or(0).max(1);
            let id = |at: usize| samples[at / length][text].ids.get(at % length).map_or(-1, |&id| i64::from(id));
            (name(text), Tensor::from_fn([samples.len(), length], id))
        };
        let inputs = self.tokenizer.padded(&Vec::from_iter(samples.iter().map(|texts| &texts[0])));
        let key = |text: &Tokens| Rng::keyed(&Vec::from_iter(text.ids.iter().map(|&id| u64::from(id)))).bits() as i64;
        let keys = Tensor::from_fn([samples.len(), self.count], |at| key(&samples[at / self.count][at % self.count]));
        inputs.into_iter().chain((0..self.count).map(column)).chain([(KEYS.into(), keys)]).collect()
    }

    fn bucket(&self, tokens: usize) -> usize {
        self.tokenizer.bucket(tokens)
    }
}
