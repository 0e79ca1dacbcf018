//! A sample as one sequence of tokens, with a label on each that is to be learnt.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens};
use onnxfit_data::{Form, IGNORED, NamedTensors};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::chat::{self, Template};
use crate::shared::facts::generation::GenerationSettings;
use crate::shared::text::tokenizer::Tokenizer;
use crate::shared::text::windows;
use crate::{Job, Purpose, Result};

/// A template ends an answer within so many tokens.
const CLOSING_TOKENS: usize = 3;

/// How a prompt that is no chat is given to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Format {
    Plain,
    Lines,
    Chat,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "as it is written",
            Self::Lines => "with a line break after each prompt",
            Self::Chat => "through the model's chat template",
        })
    }
}

pub(super) struct Sequences {
    tokenizer: Arc<Tokenizer>,
    template: Result<Template, String>,
    format: Format,
    eos: Option<u32>,
    /// Whether it encodes prompts to be answered.
    is_for_answers: bool,
    has_completions: bool,
    /// The cell that holds the system's message.
    system: Option<usize>,
    /// Whether samples are cut out of a longer text, and so do not end one.
    are_passages: bool,
    /// Whether any sample so far went through the template.
    pub has_seen_chat: AtomicBool,
}

fn fault(cause: String) -> CellFault {
    CellFault { cell: 0, cause }
}

impl Sequences {
    pub fn new(job: &Job, tokenizer: Arc<Tokenizer>, settings: &GenerationSettings, format: Format) -> Result<Self> {
        let (data, model) = (job.description(), job.model_name());
        let template = match &settings.chat_template {
            Some(source) => Template::new(source, settings)
                .map_err(|cause| format!("the chat template of {model} cannot be read: {cause}")),
            None => Err(format!(
                "it is a chat, but {model} has no chat_template.jinja beside it, nor one in tokenizer_config.json"
            )),
        };
        let columns = data.input.columns();
        Ok(Self {
            eos: settings.eos_token.as_ref().and_then(|token| tokenizer.inner.token_to_id(token)),
            is_for_answers: job.purpose == Purpose::Predict,
            has_completions: data.target.is_some(),
            system: columns.iter().position(|name| columns.len() > 1 && name.to_lowercase().starts_with("system")),
            are_passages: data.form == Form::PlainText,
            has_seen_chat: AtomicBool::new(false),
            tokenizer,
            template,
            format,
        })
    }

    /// The token that training teaches at the end of an answer.
    pub fn closing_token(&self) -> Option<u32> {
        let chat = [chat::message("user", "a"), chat::message("assistant", "b")];
        let (text, answers) = self.template.as_ref().ok()?.with_answers(&chat, 0).ok()?;
        let last = self.tokens(&text, &answers, false).ok()?.labels.into_iter().rfind(|&label| label != IGNORED)?;
        last.try_into().ok().filter(|&id| self.is_special(id))
    }

    fn is_special(&self, id: u32) -> bool {
        let inner = &self.tokenizer.inner;
        inner.id_to_token(id).is_some_and(|token| inner.get_added_vocabulary().is_special_token(&token))
    }

    /// The prompt's parts, with an empty line between them. Alpaca's `input` is often empty.
    fn prompt(&self, cells: TextCells<'_, '_>, without: Option<usize>) -> Result<String, CellFault> {
        let mut filled =
            Vec::from_iter((0..cells.inputs).filter(|&cell| Some(cell) != without && !cells.is_missing(cell)));
        filled.resize(filled.len().max(1), cells.inputs - 1);
        let parts = filled.into_iter().map(|cell| cells.text(cell)).collect::<Result<Vec<_>, _>>()?;
        Ok(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n"))
    }

    /// The messages of the input, if it is to go through the template.
    fn messages(&self, cells: TextCells<'_, '_>) -> Result<Option<Vec<Value>>, CellFault> {
        let prompt = self.prompt(cells, self.system)?;
        let own = chat::messages(&prompt).map_err(fault)?;
        let Some(mut messages) =
            own.or_else(|| (self.format == Format::Chat).then(|| vec![chat::message("user", &prompt)]))
        else {
            return Ok(None);
        };
        let system = self.system.filter(|&cell| !cells.is_missing(cell)).map(|cell| cells.text(cell)).transpose()?;
        messages.splice(..0, system.filter(|text| !text.is_empty()).map(|text| chat::message("system", &text)));
        Ok(Some(messages))
    }

    fn of_chat(&self, cells: TextCells<'_, '_>, mut messages: Vec<Value>) -> Result<Tokens, CellFault> {
        let template = self.template.as_ref().map_err(|cause| fault(cause.clone()))?;
        if self.is_for_answers {
            messages.pop_if(|last| chat::is_answer(last));
            return self.tokens(&template.render(&messages, true).map_err(fault)?, &[], false);
        }
        let first = if self.has_completions { messages.len() } else { 0 };
        if self.has_completions {
            let (cell, text) = (cells.inputs, cells.text(cells.inputs)?);
            let own = chat::messages(&text).map_err(|cause| CellFault { cell, cause })?;
            messages.extend(own.unwrap_or_else(|| vec![chat::message("assistant", &text)]));
        }
        let (text, answers) = template.with_answers(&messages, first).map_err(fault)?;
        if answers.is_empty() {
            return Err(fault("no message is the assistant's, so there is nothing to learn".into()));
        }
        self.tokens(&text, &answers, false)
    }

    /// Labels the tokens of the `answers`, and what closes each.
    fn tokens(&self, text: &str, answers: &[Range<usize>], is_plain: bool) -> Result<Tokens, CellFault> {
        windows::check_size(0, text.len())?;
        let inner = &self.tokenizer.inner;
        let encoded = inner.encode(text, is_plain).map_err(|cause| self.tokenizer.fault(0, cause))?;
        // A prompt is not over, so it loses what the tokenizer puts at the end of a text.
        let count = encoded
            .get_special_tokens_mask()
            .iter()
            .rposition(|&flag| flag == 0)
            .map_or(encoded.len().min(1), |last| last + 1);
        let (mut ids, offsets) = (encoded.get_ids()[..count].to_vec(), &encoded.get_offsets()[..count]);
        let (mut is_learnt, mut is_closed) = (vec![false; count], true);
        for answer in answers {
            let first = offsets.partition_point(|&(_, end)| end <= answer.start);
            let after = if answer.end == text.len() {
                count
            } else {
                offsets.partition_point(|&(start, _)| start < answer.end).max(first)
            };
            let mark = (after..count.min(after + CLOSING_TOKENS)).find(|&at| self.is_special(ids[at]));
            is_closed = mark.is_some() || ids.last().copied() == self.eos;
            is_learnt[first..count.min(mark.unwrap_or(after) + 1)].fill(true);
        }
        // The model learns to stop. With no tokens at all, it starts as after the end of another text.
        ids.extend(self.eos.filter(|_| (!is_closed && !self.are_passages) || ids.is_empty()));
        is_learnt.resize(ids.len(), true);
        if ids.is_empty() {
            return Err(fault("it has no tokens".into()));
        }
        let labels =
            ids.iter().zip(is_learnt).map(|(&id, is_learnt)| if is_learnt { id.into() } else { IGNORED }).collect();
        Ok(Tokens { ids, labels, ..Tokens::default() })
    }
}

impl TextEncoder for Sequences {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        if let Some(messages) = if self.are_passages { None } else { self.messages(cells)? } {
            self.has_seen_chat.store(true, Ordering::Relaxed);
            return Ok(vec![self.of_chat(cells, messages)?]);
        }
        let mut text = self.prompt(cells, None)?;
        if self.format == Format::Lines && !text.ends_with('\n') {
            text.push('\n');
        }
        let start = if self.has_completions { text.len() } else { 0 };
        if self.has_completions {
            text += &cells.text(cells.inputs)?;
        }
        let answer = (!self.is_for_answers).then_some(start..text.len());
        Ok(vec![self.tokens(&text, answer.as_slice(), true)?])
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        windows::collate(samples)
    }

    fn bucket(&self, tokens: usize) -> usize {
        self.tokenizer.bucket(tokens.saturating_sub(1))
    }

    fn reads_target(&self) -> bool {
        self.has_completions
    }
}
