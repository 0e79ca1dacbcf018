//! Deciding a tagger's head and its labels.

use std::collections::HashMap;
use std::sync::Arc;

use onnxfit_data::fields::Tokens;
use onnxfit_data::{Batch, Target, TargetSummary};
use onnxfit_onnx::{Dim, ValueSpec};
use onnxfit_tensor::DType;

use super::Criterion;
use super::entities::absent_siblings;
use super::model::Tagger;
use super::words::Words;
use crate::shared::feed::batch_shape;
use crate::shared::head::Head;
use crate::shared::hidden::Hidden;
use crate::shared::labels::{is_numbered, numbered};
use crate::shared::pooling::token_vectors;
use crate::shared::preprocessing::Preprocessing;
use crate::shared::text;
use crate::{Adapted, HeadChoice, Job, Metadata, Network, Purpose, Result, Task};

pub(super) fn adapt(job: &Job) -> Result<Adapted> {
    let mut network = by_token(job)?;
    let tokenizer = Arc::new(text::find(job, &network, None)?.uncut()?);
    let sample = Batch::new(tokenizer.padded(&[&Tokens::default()]))?;
    let output = network.output_shape(&sample)?;
    if output.len() != 2 || output[0] != tokenizer.padded_length(0) {
        let (name, shape) = (network.output(), batch_shape(&output));
        return Err(network
            .model()
            .refusal(format!("tagging needs a vector for each token, but its output `{name}` is {shape}")));
    }
    let stored = job.opened.stored.as_ref().filter(|stored| stored.task == Task::Tag);
    let own = job.own_labels.as_ref().and_then(|own| own.for_classes(output[1]));
    let known = stored.map(|stored| &stored.labels[..]).or(own).filter(|known| known.len() == output[1]);
    let has_head = known.is_some() || Hidden::of(&network, &output).is_none();
    let (given, target) = (job.request.labels.as_deref(), job.description().target.as_ref());
    // Whose tags a file's bare numbers stand for, only the user knows.
    let covers = |known: &[String]| {
        target.is_none_or(|target| target.classes.iter().all(|class| class.count == 0 || known.contains(&class.name)))
    };
    // A list of the model's own tags, in any order, only says what the data's numbers stand for.
    let numbering = given;
    let reorders =
        |given: &[String], own: &[String]| given.len() == own.len() && own.iter().all(|tag| given.contains(tag));
    let given = given.map(|given| known.filter(|known| reorders(given, known)).unwrap_or(given));
    let keeps_head = match (job.request.head, given) {
        (HeadChoice::New, _) => false,
        (HeadChoice::Keep, _) => true,
        (_, Some(given)) => has_head && given.len() == output[1] && known.is_none_or(|known| known == given),
        (_, None) => known.is_some_and(covers),
    };
    let labels = match given.or(known.filter(|_| keeps_head)) {
        Some(labels) => labels.to_vec(),
        None if keeps_head => numbered(output[1]),
        None => target.map(TargetSummary::labels).unwrap_or_default(),
    };
    let mut new_weights = Vec::new();
    if keeps_head && !has_head {
        return Err(network
            .model()
            .refusal("it gives a vector for each token and has no head; `onnxfit train` adds one"));
    } else if keeps_head && labels.len() != output[1] {
        return Err(network.model().refusal(format!("there are {} labels, but {} classes", labels.len(), output[1])));
    } else if labels.len() < 2 {
        return Err(crate::Error::input(format!(
            "{}: every word has the same tag, so there is nothing to learn",
            job.path
        )));
    } else if !keeps_head {
        network = with_new_head(&network, (&sample, has_head), labels.len(), job.request.seed)?;
        new_weights = Head::find(&network)?.weights();
        tracing::info!("head: new, with {} tags for each token", labels.len());
    }
    if job.purpose != Purpose::Predict && is_numbered(&labels) {
        tracing::warn!(
            "the tags are bare numbers, so each word is scored as an entity of its own; --labels names them"
        );
    }
    tracing::info!("text: in windows of {} tokens; by {}", tokenizer.pipeline().max_length, tokenizer.sources);
    // Data that is only scored may have a tag of a known type that training never met. The model misses those words.
    let taught = target.filter(|_| job.purpose == Purpose::Train).map(TargetSummary::labels).unwrap_or_default();
    let mut scored = labels.clone();
    scored.extend(absent_siblings(&labels).into_iter().filter(|tag| !taught.contains(tag)));
    let classes = target.map(|target| classes(job, target, &scored, numbering)).transpose()?;
    let words = Words::new(tokenizer.clone(), classes);
    let preprocessing = Preprocessing::of_text(tokenizer.with_encoder(Arc::new(words)));
    let mut metadata = Metadata::new(Task::Tag, network.output(), Criterion::CrossEntropy);
    let model = Arc::new(Tagger::new(tokenizer, &scored)?);
    metadata.labels = labels;
    let encoding = preprocessing.encoding(Target::None);
    Ok(Adapted { network, metadata, new_weights, preprocessing, target: Target::None, encoding, model })
}

/// The network, seen through an output with an axis of tokens if its usual one has none.
fn by_token(job: &Job) -> Result<Network> {
    let network = &job.opened.network;
    let has_tokens = |output: &ValueSpec| output.shape.as_ref().is_none_or(|dims| dims.len() == 3);
    let is_settled = job.request.output.is_some() || has_tokens(&network.output_spec());
    let other = network.model().outputs().into_iter().find(|output| !is_settled && has_tokens(output));
    other.map_or_else(|| Ok(network.clone()), |other| network.scoring(&other.name))
}

fn with_new_head(network: &Network, (sample, has_head): (&Batch, bool), tags: usize, seed: u64) -> Result<Network> {
    let mut network = network.clone();
    if has_head && Head::find(&network).is_err() {
        // A language model's last layer may be its embedding table.
        let features = token_vectors(network.model(), network.logits());
        let dtype = network.output_spec().dtype.unwrap_or(DType::F32);
        let features = ValueSpec::new(features, dtype, [network.batch_dim(), Dim::Unknown, Dim::Unknown]);
        network = network.ending_in(network.model().edit(), features)?;
    } else if has_head {
        return Head::find(&network)?.replace(&network, tags, seed);
    }
    network = Head::append(&network, &network.output_shape(sample)?, 1, tags)?;
    Head::find(&network)?.replace(&network, tags, seed)
}

/// The class of each tag, as the data spells it. Numbers stand for the names that the file declares, or else for places
/// in the `numbering`.
fn classes(
    job: &Job,
    target: &TargetSummary,
    labels: &[String],
    numbering: Option<&[String]>,
) -> Result<HashMap<String, usize>> {
    let by_name = HashMap::from_iter(labels.iter().cloned().zip(0..));
    let is_number = |name: &String| name.parse::<u32>().is_ok();
    let are_bare = target.labels().iter().all(is_number);
    let names = match numbering {
        _ if target.range.is_none() || (are_bare && labels.iter().any(is_number)) => return Ok(by_name),
        _ if !are_bare => target.classes.iter().map(|class| class.name.clone()).collect(),
        Some(names) => names.to_vec(),
        None => {
            let (path, model) = (job.path, job.model_name());
            let advice = "--labels lists the names in the order of those numbers";
            return Err(crate::Error::input(format!("{path} has numbers for tags, but {model} has names; {advice}")));
        }
    };
    Ok(names.iter().enumerate().filter_map(|(number, name)| Some((number.to_string(), *by_name.get(name)?))).collect())
}
