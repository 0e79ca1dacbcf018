//! Generating text: a decoder learns the next token, of whole texts or of answers alone.

mod chat;
mod decoding;
mod model;
mod sequences;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use onnxfit_data::{Target, TargetKind};
use serde::{Deserialize, Serialize};

use crate::shared::decoder;
use crate::shared::facts::generation::{self, GenerationSettings};
use crate::shared::preprocessing::Preprocessing;
use crate::shared::text::tokenizer::Tokenizer;
use crate::shared::text::{self, Role};
use crate::{Adapted, Fit, Job, Metadata, Purpose, Result, Task, TaskKind};
use decoding::Decoding;
use model::Generator;
use sequences::{Format, Sequences};

/// The tokens of a window, unless the model takes fewer.
const USUAL_LENGTH: usize = 1024;
const USUAL_NEW_TOKENS: usize = 256;
/// The tokens that a model reads while it generates, if nothing says how many it can.
const USUAL_CONTEXT: usize = 2048;

/// What a saved model records.
#[derive(Clone, Serialize, Deserialize)]
struct Criterion {
    /// How it was given its prompts.
    format: Format,
    #[serde(flatten)]
    settings: GenerationSettings,
}

pub(crate) struct Generate;

impl TaskKind for Generate {
    fn task(&self) -> Task {
        Task::Generate
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let (data, path) = (job.description(), job.path);
        let is_pair = data.input.columns().len() > 1;
        Ok(match data.target.as_ref().map(|target| target.kind) {
            _ if data.input.text().is_none() => Fit::No(format!("{path} holds no texts")),
            _ if !job.opened.is_decoder => Fit::No(format!(
                "{} is no decoder, which scores each token of its vocabulary from the earlier ones alone",
                job.model_name()
            )),
            None if is_pair && job.purpose != Purpose::Predict => {
                Fit::No(format!("{path} does not say which text completes the other; name that with --target"))
            }
            None | Some(TargetKind::Texts) => Fit::Certain,
            Some(_) => Fit::OnRequest(format!("{path} has labels")),
        })
    }

    fn claims(&self, job: &Job) -> Result<bool> {
        Ok(job.opened.is_decoder && job.purpose == Purpose::Predict && job.description().input.text().is_some())
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        let (network, request) = (job.opened.network.clone(), job.request);
        let stored = job.opened.stored.as_ref().and_then(|stored| Criterion::deserialize(&stored.criterion).ok());
        let mut settings = match stored.as_ref().filter(|_| request.tokenizer.is_none()) {
            Some(stored) => stored.settings.clone(),
            None => generation::settings(&job.opened.original, request.tokenizer.as_deref())?,
        };
        settings.context = settings.context.into_iter().chain(positions(job)).min();
        let usual = settings.context.map_or(USUAL_LENGTH, |context| context.min(USUAL_LENGTH));
        let tokenizer = Arc::new(text::find(job, &network, Some(usual))?.uncut()?);
        let length = tokenizer.pipeline().max_length;
        if let Some(context) = settings.context.filter(|&context| context < length && !tokenizer.is_length_fixed) {
            return Err(network
                .model()
                .refusal(format!("it reads at most {context} tokens, not --max-length {length}")));
        }
        settle_ends(&mut settings, &tokenizer);

        let data = job.description();
        let has_template = settings.chat_template.is_some();
        let format = match (&stored, &data.target) {
            (Some(stored), _) if job.purpose == Purpose::Predict => stored.format,
            (None, _) if job.purpose == Purpose::Predict && has_template => Format::Chat,
            (_, Some(target)) if !target.name.eq_ignore_ascii_case("completion") => {
                if has_template {
                    Format::Chat
                } else {
                    Format::Lines
                }
            }
            _ => Format::Plain,
        };
        let sequences = Arc::new(Sequences::new(job, tokenizer.clone(), &settings, format)?);
        let preprocessing = Preprocessing::of_text(tokenizer.with_encoder(sequences.clone()));
        let encoding = preprocessing.encoding(Target::None);
        request.sample(job.part, &encoding, 1)?;
        let is_chat = sequences.has_seen_chat.load(Ordering::Relaxed);
        let format = if is_chat { Format::Chat } else { format };
        tracing::info!("text: {format}, in windows of {length} tokens; by {}", tokenizer.sources);

        let decoding = (job.purpose == Purpose::Predict).then(|| Decoding {
            stop_ids: settings.stop_ids.iter().copied().chain(sequences.closing_token()).collect(),
            new_tokens: request.max_new_tokens.unwrap_or(USUAL_NEW_TOKENS),
            context: if tokenizer.is_length_fixed {
                length
            } else {
                settings.context.unwrap_or(USUAL_CONTEXT.max(length))
            },
        });
        let metadata = Metadata::new(self.task(), network.output(), Criterion { format, settings });
        let model = Arc::new(Generator { tokenizer, decoding });
        Ok(Adapted { network, metadata, new_weights: Vec::new(), preprocessing, target: Target::None, encoding, model })
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|_| "cross-entropy of the next token".into())
    }
}

/// The rows of the table of positions, if an input looks those up. Tracing cannot tell that such an index is too large.
fn positions(job: &Job) -> Option<usize> {
    let model = job.opened.network.model();
    let (_, input) = text::roles(model).ok()?.into_iter().find(|(role, _)| *role == Role::Positions)?;
    let is_position = |name: &str| {
        name == input.name || model.producer(name).is_some_and(|node| node.is("Reshape") && node.input[0] == input.name)
    };
    decoder::tables(model).into_iter().filter(|table| is_position(table.1)).map(|table| table.0).min()
}

/// Finds the token that ends a text, and makes it one of those that end an answer.
fn settle_ends(settings: &mut GenerationSettings, tokenizer: &Tokenizer) {
    let id_of = |token: &String| tokenizer.inner.token_to_id(token);
    let by_id = settings.stop_ids.iter().filter_map(|&id| tokenizer.inner.id_to_token(id));
    let usual = ["<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>"].map(String::from);
    settings.eos_token =
        settings.eos_token.take().into_iter().chain(by_id).chain(usual).find(|token| id_of(token).is_some());
    let end = settings.eos_token.as_ref().and_then(id_of).filter(|id| !settings.stop_ids.contains(id));
    settings.stop_ids.extend(end);
}
