//! Finding a text model's tokenizer.

use std::path::Path;
use std::sync::Arc;

use super::tokenizer::Tokenizer;
use super::{Text, TokenizerSettings, roles};
use crate::shared::facts::{self, file_near};
use crate::{Edition, Error, Job, Network, Purpose, Result};

const FILE: &str = "tokenizer.json";
const MAX_BYTES: u64 = 256 << 20;

/// For one answer for each text, or for each pair.
pub(crate) fn open(job: &Job) -> Result<Text> {
    let is_pair = job.description().input.columns().len() == 2;
    let stored = job.opened.stored.as_ref().and_then(|stored| stored.text.as_ref());
    if let Some(stored) = stored.filter(|stored| stored.is_pair != is_pair && job.purpose != Purpose::Train) {
        let (what, column) = (if stored.is_pair { "pairs of texts" } else { "one text at a time" }, &stored.column);
        let (model, input) = (job.model_name(), &job.description().input);
        return Err(Error::input(format!("{model} reads {what} (--text {column}), but {} holds {input}", job.path)));
    }
    let mut tokenizer = find(job, &job.opened.network, None)?;
    if is_pair {
        tokenizer.read_pairs()?;
    }
    let (length, sides) = (tokenizer.pipeline().max_length, tokenizer.describe_sides());
    tracing::info!("text: at most {length} tokens, {sides}; by {}", tokenizer.sources);
    let tokenizer = Arc::new(tokenizer);
    Ok(tokenizer.with_encoder(tokenizer.clone()))
}

/// The options decide, then what the model stores, and last the files beside it. `usual_length` bounds the default.
pub(crate) fn find(job: &Job, network: &Network, usual_length: Option<usize>) -> Result<Tokenizer> {
    let (request, column) = (job.request, &job.description().input.columns().join(","));
    let stored = job.opened.stored.as_ref().and_then(|stored| stored.text.as_ref());
    let model = network.model().path().unwrap_or(Path::new("the model"));
    let read = |path: &Path| -> Result<_> {
        let settings = match request.edition {
            Edition::First => Default::default(),
            _ => facts::tokenizer_settings(network.model(), path)?,
        };
        Ok((onnxfit_data::read_text(path, MAX_BYTES)?, path.display().to_string(), settings))
    };
    let (json, source, (mut settings, mut sources)) = match (&request.tokenizer, stored, file_near(model, FILE)) {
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
    settings.max_length = settings.max_length.into_iter().chain(usual_length).min();
    let mut tokenizer = Tokenizer::new(network, column, (json, &source), &settings, max_length)?;
    // The paths of a hub's cache are long, so a folder is named once.
    for other in &mut sources {
        if let Some(name) =
            Path::new(other).file_name().filter(|_| Path::new(other).parent() == Path::new(&source).parent())
        {
            *other = name.to_string_lossy().into_owned();
        }
    }
    sources.insert(0, source);
    tokenizer.sources = sources.join(" and ");
    Ok(tokenizer)
}
