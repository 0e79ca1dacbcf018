//! What the files beside a `tokenizer.json` add to it.

use std::panic::catch_unwind;

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::{Error, Result};

/// Each setting overrules the tokenizer's own. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenizerSettings {
    /// The token that fills up short texts.
    pub pad_token: Option<String>,
    /// The id of that token, for when neither it nor the tokenizer names one.
    pub pad_id: Option<u32>,
    /// Whether the padding comes before the text.
    pub pads_start: Option<bool>,
    /// Whether a long text loses its start.
    pub cuts_start: Option<bool>,
    /// The most tokens of a text.
    pub max_length: Option<usize>,
    /// Whether texts are put in lower case first.
    pub lowers_case: bool,
}

impl TokenizerSettings {
    /// The tokenizer with these settings, and its JSON. That holds them too, so a saved model needs no other file.
    pub(super) fn apply(&self, json: String, source: &str) -> Result<(Tokenizer, String)> {
        let refuse = |cause: String| Error::input(format!("{source}: {cause}"));
        let parse = |json: &str| {
            // The library panics on some damaged files.
            let parsed = catch_unwind(|| Tokenizer::from_bytes(json)).map_err(|_| refuse("it is damaged".into()))?;
            parsed.map_err(|cause| refuse(format!("it is not a tokenizer.json: {cause}")))
        };
        let mut tokenizer = parse(&json)?;
        let mut changes = Vec::new();
        let (old, side) = (json!(tokenizer.get_padding()), |is_start| if is_start { "Left" } else { "Right" });
        let id_of = |token: &String| {
            tokenizer.token_to_id(token).ok_or_else(|| refuse(format!("it lacks the pad token `{token}`")))
        };
        let named = self.pad_token.as_ref().map(id_of).transpose()?;
        let usual = || ["[PAD]", "<pad>", "<|endoftext|>"].iter().find_map(|token| tokenizer.token_to_id(token));
        let pad_id = named.or(tokenizer.get_padding().map(|padding| padding.pad_id)).or(self.pad_id);
        if let Some(pad_id) = pad_id.or_else(|| (self.pads_start == Some(true)).then(|| usual().unwrap_or(0))) {
            let mut padding = if old.is_null() { json!(tokenizers::PaddingParams::default()) } else { old.clone() };
            if old.is_null() || named.is_some() {
                (padding["pad_id"], padding["pad_token"]) =
                    (pad_id.into(), tokenizer.id_to_token(pad_id).unwrap_or_default().into());
            }
            self.pads_start.into_iter().for_each(|is_start| padding["direction"] = side(is_start).into());
            changes.extend((padding != old).then_some(("padding", padding)));
        }
        let old = json!(tokenizer.get_truncation());
        if let Some(direction) =
            self.cuts_start.map(side).filter(|&side| old["direction"].as_str().unwrap_or("Right") != side)
        {
            let max_length = self.max_length.unwrap_or(super::tokenizer::USUAL_LENGTH);
            let mut truncation = if old.is_null() {
                json!(tokenizers::TruncationParams { max_length, ..Default::default() })
            } else {
                old
            };
            truncation["direction"] = direction.into();
            changes.push(("truncation", truncation));
        }
        if self.lowers_case {
            let steps = [json!({"type": "Lowercase"}), json!(tokenizer.get_normalizer())]
                .into_iter()
                .filter(|step| !step.is_null());
            changes.push(("normalizer", json!({"type": "Sequence", "normalizers": Vec::from_iter(steps)})));
        }
        if changes.is_empty() {
            return Ok((tokenizer, json));
        }
        let mut whole: serde_json::Map<String, Value> =
            serde_json::from_str(&json).map_err(|cause| refuse(cause.to_string()))?;
        whole.extend(changes.into_iter().map(|(key, value)| (key.to_owned(), value)));
        let json = Value::from(whole).to_string();
        tokenizer = parse(&json)?;
        Ok((tokenizer, json))
    }
}
