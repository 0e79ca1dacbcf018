//! Turning texts into a model's inputs.

#[cfg(feature = "text")]
mod finding;
#[cfg(feature = "text")]
mod settings;
#[cfg(feature = "text")]
pub(crate) mod tokenizer;
#[cfg(feature = "text")]
pub(crate) mod windows;

use std::sync::Arc;

use onnxfit_data::TextUse;
use onnxfit_data::fields::TextEncoder;
use onnxfit_onnx::{Model, ValueSpec};
use serde::{Deserialize, Serialize};

#[cfg(feature = "text")]
pub(crate) use {finding::find, finding::open, settings::TokenizerSettings};

use super::pooling::Pooling;
use crate::{Result, Task};

/// Starts the name of each tensor that a task adds to a batch, and whose second axis runs over tokens.
pub const TOKEN_PREFIX: &str = "target/text/";

/// What texts are read for under a task, or for whichever suits them.
pub fn text_use(task: Option<Task>) -> TextUse {
    match task {
        Some(Task::Tag) => TextUse::Tags,
        Some(Task::Embed) => TextUse::Embeddings,
        Some(Task::Generate) => TextUse::Generation,
        Some(_) => TextUse::Labels,
        None => TextUse::IfEvident,
    }
}

/// A tokenizer, fitted to a model.
#[derive(Clone)]
pub struct Text {
    /// What the loader encodes texts with.
    pub encoder: Arc<dyn TextEncoder>,
    /// What a saved model records.
    pub pipeline: TextPipeline,
    /// The token that fills up short texts.
    pub pad_id: u32,
}

#[cfg(not(feature = "text"))]
pub(crate) fn open(job: &crate::Job) -> Result<Text> {
    Err(crate::Error::input(format!("{} holds text, but this build lacks the feature `text`", job.path)))
}

/// How texts become a model's input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TextPipeline {
    /// The column that held the texts. Several are joined by commas.
    pub column: String,
    /// Longer texts are cut to this many tokens.
    pub max_length: usize,
    /// The contents of `tokenizer.json`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tokenizer: String,
    /// Whether the model reads two texts as one sequence.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pair: bool,
    /// How an embedding model's tokens are pooled, if its graph does not do that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) pooling: Vec<Pooling>,
}

/// What a text model's input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Ids,
    Mask,
    Segments,
    Positions,
}

/// Each input that a tokenizer can fill. The ids are the first that no name gives another role.
pub(crate) fn roles(model: &Model) -> Result<Vec<(Role, ValueSpec)>> {
    let mut found: Vec<(Role, ValueSpec)> = Vec::new();
    for input in model.inputs() {
        let name = input.name.to_lowercase();
        let named = [("mask", Role::Mask), ("type", Role::Segments), ("seg", Role::Segments), ("pos", Role::Positions)];
        let role = named.into_iter().find(|(word, _)| name.contains(word)).map_or(Role::Ids, |(_, role)| role);
        let fits = input.shape.as_ref().is_none_or(|dims| dims.len() == 2)
            && (role == Role::Mask || input.dtype.is_none_or(|dtype| dtype.is_integer()));
        if fits && found.iter().all(|(taken, _)| *taken != role) {
            found.push((role, input));
        }
    }
    if found.iter().all(|(role, _)| *role != Role::Ids) {
        let inputs = Vec::from_iter(model.inputs().iter().map(|input| format!("`{}` {input}", input.name)));
        let reason = format!("the data is text, but no input takes token ids; it has {}", inputs.join(", "));
        return Err(model.refusal(reason));
    }
    Ok(found)
}
