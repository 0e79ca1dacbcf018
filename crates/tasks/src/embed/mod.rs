//! Embeddings: a vector for each text, trained so that texts which belong together lie near each other.

mod losses;
mod metric;
mod model;
mod ranking;
mod texts;
mod vectors;

use std::sync::Arc;

use onnxfit_data::fields::Tokens;
use onnxfit_data::{Batch, Target, TargetKind, TargetSummary};
use serde::{Deserialize, Serialize};

use crate::shared::feed::batch_shape;
use crate::shared::hidden::{Hidden, is_answer};
use crate::shared::pooling::{Pooling, own_pooling};
use crate::shared::preprocessing::Preprocessing;
use crate::shared::{facts, text};
use crate::{Adapted, Error, Fit, Job, Metadata, Purpose, Result, Task, TaskKind};
use losses::{Objective, ScoreRange};
use model::Embedder;
use texts::Texts;
use vectors::Vectors;

/// What a saved model records.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Criterion {
    kind: Objective,
    /// Whether pooled tokens are scaled to length 1.
    normalizes: bool,
}

pub(crate) struct Embed;

/// Whether a target grades pairs, rather than sorting them into classes.
fn holds_scores(target: &TargetSummary) -> bool {
    let is_named = ["score", "sim", "related"].iter().any(|word| target.name.to_lowercase().contains(word));
    target.shape.is_empty()
        && target.range.is_some()
        && (target.kind == TargetKind::Real || (is_named && target.classes.len() > 2))
}

/// What the data calls for, or why embeddings cannot be learnt from it.
fn objective(job: &Job) -> Result<Objective, String> {
    let (data, path) = (job.description(), job.path);
    match (data.input.text().map(|_| data.input.columns().len()), &data.target) {
        (None, _) => Err(format!("{path} holds no texts")),
        _ if job.purpose == Purpose::Predict => Ok(Objective::Ranking),
        (Some(2..), None) => Ok(Objective::Ranking),
        (Some(2), Some(target)) if target.range.is_some() && target.shape.is_empty() => Ok(Objective::Scores),
        (Some(1), Some(target)) if target.kind == TargetKind::Classes => Ok(Objective::Labels),
        _ => Err(format!(
            "{path} holds neither pairs or triplets with no target, nor pairs with a number, nor texts with a class"
        )),
    }
}

fn has_head(job: &Job) -> bool {
    let network = &job.opened.network;
    let is_stored = job.opened.stored_task() == Some(Task::Embed);
    !is_stored && (job.opened.stored_for_output().is_some() || is_answer(network.model(), network.output()))
}

impl TaskKind for Embed {
    fn task(&self) -> Task {
        Task::Embed
    }

    fn fits(&self, job: &Job) -> Result<Fit> {
        let is_plain = job.purpose != Purpose::Predict && !job.opened.is_decoder;
        Ok(match objective(job) {
            Err(reason) => Fit::No(reason),
            Ok(_) if has_head(job) && job.request.output.is_none() => {
                Fit::No(format!("{} ends in a head, and gives no embedding", job.model_name()))
            }
            Ok(objective) if (objective == Objective::Ranking && is_plain) || self.claims(job)? => Fit::Certain,
            Ok(_) => Fit::OnRequest("the data suits other tasks too".into()),
        })
    }

    /// A model with no head would have to get one to read a pair as one text, and so would no longer drop in.
    fn claims(&self, job: &Job) -> Result<bool> {
        let is_scored =
            objective(job) == Ok(Objective::Scores) && job.description().target.as_ref().is_some_and(holds_scores);
        Ok(is_scored && !has_head(job) && !job.opened.is_decoder)
    }

    fn adapt(&self, job: &Job) -> Result<Adapted> {
        let (network, objective) = (job.opened.network.clone(), objective(job).map_err(Error::input)?);
        let tokenizer = Arc::new(text::find(job, &network, None)?);
        let (length, sides) = (tokenizer.pipeline().max_length, tokenizer.describe_sides());
        tracing::info!("text: at most {length} tokens, {sides}; by {}", tokenizer.sources);
        let output = network.output_shape(&Batch::new(tokenizer.padded(&[&Tokens::default()]))?)?;
        let is_vague =
            job.opened.stored.is_none() && job.request.output.is_none() && Hidden::of(&network, &output).is_none();
        if !(1..=2).contains(&output.len()) || (is_vague && network.activation().is_some()) || job.opened.is_decoder {
            let (name, shape) = (network.output(), batch_shape(&output));
            return Err(network
                .model()
                .refusal(format!("its output `{name}` of shape {shape} is no embedding; --output names another")));
        }
        let stored = job.opened.stored_for_output().and_then(|stored| Criterion::deserialize(&stored.criterion).ok());
        let (modules, mut pooling) = (facts::module_types(&job.opened.original)?, Vec::new());
        if output.len() == 2 {
            if modules.iter().any(|module| module == "Dense") {
                let reason = "modules.json has a Dense layer follow its pooling, which the graph lacks; export the whole SentenceTransformer";
                return Err(network.model().refusal(reason));
            }
            pooling = own_pooling(job)?;
            if pooling.is_empty() {
                tracing::info!("pooling: the mean of the tokens, a guess");
                pooling.push(Pooling::Mean);
            }
        }
        let normalizes = stored.map_or(modules.iter().any(|module| module == "Normalize"), |stored| stored.normalizes);
        let columns = job.description().input.columns();
        if job.purpose == Purpose::Predict && columns.len() > 1 {
            tracing::info!("the embeddings are those of `{}`; --text names another column", columns[0]);
        } else if objective == Objective::Scores && job.request.task.is_none() && job.purpose == Purpose::Train {
            tracing::info!(
                "each text gets an embedding; --task regress trains a cross-encoder, which reads both at once"
            );
        }
        let count = if job.purpose == Purpose::Predict { 1 } else { columns.len() };
        let mut text = tokenizer.with_encoder(Arc::new(Texts { tokenizer: tokenizer.clone(), count }));
        text.pipeline.pooling.clone_from(&pooling);
        let preprocessing = Preprocessing { pooling: pooling.clone(), ..Preprocessing::of_text(text) };
        let doubt = job.description().target.as_ref().and_then(|target| target.doubt.as_ref());
        if let Some(doubt) = doubt.filter(|_| objective == Objective::Labels) {
            return Err(Error::input(doubt.to_string()));
        }
        let target = match (objective, &job.description().target) {
            (Objective::Scores, _) => Target::Real,
            (Objective::Labels, Some(target)) => Target::Classes(target.labels()),
            _ => Target::None,
        };
        let scores = job.description().target.as_ref().filter(|_| objective == Objective::Scores);
        let range = ScoreRange(scores.and_then(|scores| scores.range));
        let vectors = Vectors::new(&tokenizer, pooling, normalizes);
        let model = Arc::new(Embedder {
            tokenizer,
            vectors,
            objective,
            range,
            texts: count,
            session: job.request.session.clone(),
        });
        let metadata = Metadata::new(self.task(), network.output(), Criterion { kind: objective, normalizes });
        let encoding = preprocessing.encoding(target.clone());
        Ok(Adapted { network, metadata, new_weights: Vec::new(), preprocessing, target, encoding, model })
    }

    fn describe(&self, criterion: &serde_json::Value) -> serde_json::Result<String> {
        Criterion::deserialize(criterion).map(|criterion| criterion.kind.to_string())
    }
}
