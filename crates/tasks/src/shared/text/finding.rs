//! Finding a text model's tokenizer.

use std::path::Path;
use std::sync::Arc;

use super::tokenizer::Tokenizer;
use super::{Text, TextPipeline, TokenizerSettings, roles};
use crate::shared::facts::{self, file_near};
use crate::{Edition, Error, Network, Request, Result};

const FILE: &str = "tokenizer.json";
const MAX_BYTES: u64 = 256 << 20;

/// The options decide, then what the model stores, and last the files beside it.
pub(crate) fn open(network: &Network, stored: Option<&TextPipeline>, request: &Request, column: &str) -> Result<Text> {
    let model = network.model().path().unwrap_or(Path::new("the model"));
    let read = |path: &Path| -> Result<_> {
        let settings = match request.edition {
            Edition::First => Default::default(),
            _ => facts::tokenizer_settings(network.model(), path)?,
        };
        Ok((onnxfit_data::read_text(path, MAX_BYTES)?, path.display().to_string(), settings))
    };
    let (json, source, (settings, mut sources)) = match (&request.tokenizer, stored, file_near(model, FILE)) {
        (Some(folder), ..) if folder.is_dir() => read(&folder.join(FILE))?,
        (Some(file), ..) => read(file)?,
        (_, Some(stored), _) => {
            let source = format!("the tokenizer stored in {}", model.display());
            (stored.tokenizer.clone(), source, (TokenizerSettings::default(), Vec::new()))
        }
        (.., Some(file)) => read(&file)?,
        _ => {
            roles(network.model())?;
            let advice = format!("there is no {FILE} beside {} or one folder up", model.display());
            return Err(Error::input(format!(
                "the column `{column}` holds text, but {advice}; name it with --tokenizer"
            )));
        }
    };
    let max_length = request.max_length.or(stored.map(|stored| stored.max_length));
    let tokenizer = Tokenizer::new(network, column, (json, &source), &settings, max_length)?;
    sources.insert(0, source);
    let (length, sides) = (tokenizer.pipeline().max_length, tokenizer.describe_sides());
    tracing::info!("text: at most {length} tokens, {sides}; by {}", sources.join(" and "));
    Ok(Text { pipeline: tokenizer.pipeline().clone(), pad_id: tokenizer.pad_id(), encoder: Arc::new(tokenizer) })
}
