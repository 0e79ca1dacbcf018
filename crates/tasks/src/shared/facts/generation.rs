//! What the files beside a decoder say about its texts.

use std::path::Path;

use onnxfit_data::read_text;
use onnxfit_onnx::Model;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{File, MAX_BYTES, file_near};
use crate::Result;

/// A saved model keeps these, so that it needs no other file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GenerationSettings {
    /// A Jinja template, which turns messages into one text.
    pub chat_template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// The tokens that end an answer.
    pub stop_ids: Vec<u32>,
    /// The most tokens that the model can read.
    pub context: Option<usize>,
}

/// Files beside the `--tokenizer` come before those beside the model.
pub(crate) fn settings(model: &Model, tokenizer: Option<&Path>) -> Result<GenerationSettings> {
    let beside =
        |name: &str| tokenizer.map(|path| if path.is_dir() { path.join(name) } else { path.with_file_name(name) });
    let find = |name: &str| beside(name).filter(|path| path.is_file()).or_else(|| file_near(model.path()?, name));
    let read =
        |name: &str| find(name).map(File::read).transpose().map(|file| file.map_or(Value::Null, |file| file.value));
    let (own, special, generation) =
        (read("tokenizer_config.json")?, read("special_tokens_map.json")?, read("generation_config.json")?);
    let genai = &read("genai_config.json")?["model"];
    let config = File::config(model, "model_type")?.map_or(Value::Null, |file| file.value);

    let token = |key: &str| {
        [&own[key], &special[key]].into_iter().find_map(|token| token.as_str().or(token["content"].as_str()))
    };
    let named = own["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    let inline = named.map_or(&own["chat_template"], |named| &named["template"]).as_str();
    let in_file = find("chat_template.jinja").map(|path| read_text(&path, MAX_BYTES)).transpose()?;
    let stops = [&generation, &config, genai].into_iter().map(|file| &file["eos_token_id"]).find(|ids| !ids.is_null());
    let stops = stops.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let context = ["max_position_embeddings", "n_positions"].iter().find_map(|key| config[key].as_u64());
    let context = context.or(genai["context_length"].as_u64());
    Ok(GenerationSettings {
        chat_template: in_file.map(|text| text.replace("\r\n", "\n")).or(inline.map(str::to_owned)),
        bos_token: token("bos_token").map(str::to_owned),
        eos_token: token("eos_token").map(str::to_owned),
        stop_ids: stops.filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
        context: context.map(|tokens| tokens as usize),
    })
}
