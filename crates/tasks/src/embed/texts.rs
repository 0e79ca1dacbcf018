//! A sample's texts, each as a sequence of its own.

use std::sync::Arc;

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens};
use onnxfit_data::{NamedTensors, Rng};
use onnxfit_tensor::Tensor;

use crate::shared::text::TOKEN_PREFIX;
use crate::shared::text::tokenizer::Tokenizer;

/// A hash of each of a sample's texts, by which one that recurs is known.
pub(super) const KEYS: &str = "target/keys";

/// What the names of a later text's inputs start with. The first text's are the model's own.
pub(super) fn prefix(text: usize) -> String {
    format!("{TOKEN_PREFIX}{text}/")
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
            let inputs = self.tokenizer.padded(&Vec::from_iter(samples.iter().map(|texts| &texts[text])));
            inputs.into_iter().map(move |(name, tensor)| (if text == 0 { name } else { prefix(text) + &name }, tensor))
        };
        let key = |text: &Tokens| Rng::keyed(&Vec::from_iter(text.ids.iter().map(|&id| u64::from(id)))).bits() as i64;
        let keys = Tensor::from_fn([samples.len(), self.count], |at| key(&samples[at / self.count][at % self.count]));
        (0..self.count).flat_map(column).chain([(KEYS.into(), keys)]).collect()
    }

    fn bucket(&self, tokens: usize) -> usize {
        self.tokenizer.bucket(tokens)
    }
}
