//! A sample's words as tokens, with each tag on its word's first token.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens, split_words};
use onnxfit_data::{IGNORED, NamedTensors};

use crate::shared::text::tokenizer::Tokenizer;
use crate::shared::text::windows;

/// The label of a word that has no tag, because it is to be predicted or its tag is -100 or -1.
pub(super) const UNTAGGED: i64 = -1;

pub(super) struct Words {
    tokenizer: Arc<Tokenizer>,
    /// The class of each tag. There are none if the samples have no tags.
    classes: Option<HashMap<String, usize>>,
    /// A byte-level tokenizer knows the start of a word by the space before it.
    prefix: &'static str,
    unknown: u32,
}

impl Words {
    pub fn new(tokenizer: Arc<Tokenizer>, classes: Option<HashMap<String, usize>>) -> Self {
        let is_byte_level =
            serde_json::json!(tokenizer.inner.get_pre_tokenizer()).to_string().contains("\"ByteLevel\"");
        let unknown = ["[UNK]", "<unk>"].iter().find_map(|token| tokenizer.inner.token_to_id(token));
        Self {
            prefix: if is_byte_level { " " } else { "" },
            unknown: unknown.unwrap_or(tokenizer.pad_id()),
            tokenizer,
            classes,
        }
    }

    /// The text, and the bytes of each word. The text of a list is its words with spaces between them.
    fn words(&self, cells: TextCells<'_, '_>) -> Result<(String, Vec<Range<usize>>), CellFault> {
        let listed = if self.classes.is_some() { Some(cells.items(0)?) } else { cells.list(0) };
        let Some(words) = listed else { return cells.text(0).map(|text| (text.to_string(), split_words(&text))) };
        let span =
            |start: &mut usize, word: &String| Some(std::mem::replace(start, *start + word.len() + 1)..*start - 1);
        Ok((words.join(" "), words.iter().scan(0, span).collect()))
    }

    fn labels(&self, cells: TextCells<'_, '_>, words: usize) -> Result<Vec<i64>, CellFault> {
        let Some(classes) = &self.classes else { return Ok(vec![UNTAGGED; words]) };
        let (tags, fault) = (cells.items(1)?, |cause| CellFault { cell: 1, cause });
        if tags.len() != words {
            return Err(fault(format!("there are {} tags for {words} words", tags.len())));
        }
        let class = |tag: &String| match classes.get(tag) {
            Some(&class) => Ok(class as i64),
            None if matches!(tag.parse(), Ok(IGNORED | UNTAGGED)) => Ok(UNTAGGED),
            None => Err(fault(format!("the tag {tag:?} is not one of the model's; --labels lists those"))),
        };
        tags.iter().map(class).collect()
    }
}

impl TextEncoder for Words {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        let (text, words) = self.words(cells)?;
        windows::check_size(0, text.len())?;
        let labels = self.labels(cells, words.len())?;
        let pieces = Vec::from_iter(words.iter().map(|word| format!("{}{}", self.prefix, &text[word.clone()])));
        let encoded = self.tokenizer.inner.encode(pieces, false).map_err(|cause| self.tokenizer.fault(0, cause))?;
        let mut found = encoded.get_ids().iter().zip(encoded.get_word_ids()).peekable();
        let (mut tokens, mut spans, (mut byte, mut character)) = (Tokens::default(), Vec::new(), (0, 0));
        for (number, (word, label)) in words.iter().zip(labels).enumerate() {
            let mut ids = Vec::from_iter(
                std::iter::from_fn(|| found.next_if(|(_, own)| **own == Some(number as u32))).map(|(&id, _)| id),
            );
            // A word of invisible characters may give no token, and still has a tag.
            ids.resize(ids.len().max(1), self.unknown);
            let start = character + text[byte..word.start].chars().count();
            (byte, character) = (word.end, start + text[word.clone()].chars().count());
            tokens.labels.push(label);
            tokens.ids.extend(ids);
            tokens.labels.resize(tokens.ids.len(), IGNORED);
            spans.resize(tokens.ids.len(), start..character);
        }
        Ok(vec![Tokens { source: Some((text, spans)), ..tokens }])
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        windows::collate(samples)
    }

    fn bucket(&self, tokens: usize) -> usize {
        // Most tokenizers add a token at each end.
        self.tokenizer.bucket(tokens + 2)
    }

    fn reads_target(&self) -> bool {
        self.classes.is_some()
    }
}
