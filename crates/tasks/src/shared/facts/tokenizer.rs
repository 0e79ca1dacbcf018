//! The settings of transformers' tokenizers.

use std::path::Path;

use onnxfit_onnx::Model;

use super::File;
use crate::Result;
use crate::shared::text::TokenizerSettings;

/// transformers writes 1e30 for a tokenizer with no limit.
const NO_LIMIT: u64 = 1 << 32;

/// The settings for the tokenizer in this file, and the names of the files that they are from.
pub(crate) fn tokenizer_settings(model: &Model, tokenizer: &Path) -> Result<(TokenizerSettings, Vec<String>)> {
    let (mut settings, mut sources) = (TokenizerSettings::default(), Vec::new());
    let beside = |name: &str| Some(tokenizer.with_file_name(name)).filter(|path| path.is_file());
    let own = |name: &str| beside(name).map_or_else(|| File::near(model, name), |path| File::read(path).map(Some));
    // A later file overrules an earlier one.
    for name in ["special_tokens_map.json", "tokenizer_config.json", "sentence_bert_config.json"] {
        let Some(file) = own(name)? else { continue };
        let (before, value) = (settings.clone(), &file.value);
        let is_left = |key: &str| match value[key].as_str() {
            None => Ok(None),
            Some(side @ ("left" | "right")) => Ok(Some(side == "left")),
            Some(other) => Err(file.refuse(format_args!("`{key}` must be left or right, not `{other}`"))),
        };
        let length = |key: &str| value[key].as_f64().filter(|&length| (1.0..NO_LIMIT as f64).contains(&length));
        let pad_token = value["pad_token"].as_str().or(value["pad_token"]["content"].as_str());
        settings.pad_token = pad_token.map(str::to_owned).or(settings.pad_token);
        settings.pads_start = is_left("padding_side")?.or(settings.pads_start);
        settings.cuts_start = is_left("truncation_side")?.or(settings.cuts_start);
        let max_length = length("max_seq_length").or(length("model_max_length")).or(length("max_len"));
        settings.max_length = max_length.map(|length| length as usize).or(settings.max_length);
        settings.lowers_case = name.starts_with("sentence") && value["do_lower_case"] == true;
        sources.extend((settings != before).then(|| file.name()));
    }
    if settings.pad_token.is_none()
        && let Some(config) = File::config(model, "pad_token_id")?
    {
        settings.pad_id = config.value["pad_token_id"].as_u64().and_then(|id| id.try_into().ok());
        sources.extend(settings.pad_id.map(|_| config.name()));
    }
    Ok((settings, sources))
}
