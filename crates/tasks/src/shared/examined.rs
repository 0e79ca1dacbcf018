//! What a network's scored output looks like on the first samples, before any task is chosen.

use onnxfit_data::{Batch, Form, Input, Target, TargetKind, TargetSummary};

use super::feed::without_ones;
use super::hidden::Hidden;
use super::labels::OwnLabels;
use super::pooling;
use super::preprocessing::Preprocessing;
use crate::{Edition, HeadChoice, Job, Network, Purpose, Result, Task, registry};

/// What the tasks that give one answer for each sample, from one output, start from.
pub struct Examined {
    /// The network, pooled if it gave a vector for each position and the data has one answer for each sample.
    pub network: Network,
    /// How samples become its inputs.
    pub preprocessing: Preprocessing,
    /// The inputs of the first samples.
    pub sample: Batch,
    /// One sample's output shape. It is empty for a loss.
    pub output: Vec<usize>,
    /// Whether the output holds features, and where.
    pub(crate) hidden: Option<Hidden>,
    pub(crate) is_pooled: bool,
    /// Whether nothing but the graph says what the output means.
    pub(crate) is_unknown: bool,
}

/// Why the job is not one of giving an answer for each sample from one output, if it is not.
pub fn misfit(job: &Job) -> Result<Option<String>> {
    let Job { opened, request, path, purpose, .. } = job;
    let (data, is_scored) = (job.description(), *purpose != Purpose::Predict);
    if data.objects.is_some() && is_scored {
        return Ok(Some(format!("{path} has boxes, and one answer for each sample does not go with boxes")));
    }
    if data.pairs.is_some() && is_scored {
        return Ok(Some(format!("{path} has another image as the target of each")));
    } else if !super::maps::likely_tasks(job).is_empty() {
        return Ok(Some(format!("{} answers for each pixel", job.model_name())));
    }
    let (texts, kind) =
        (data.input.text().map(|_| data.input.columns().len()), data.target.as_ref().map(|target| target.kind));
    let of_texts = match (texts, kind) {
        (_, Some(TargetKind::Tags)) => Some("has a tag for each word"),
        (_, Some(TargetKind::Texts)) => Some("has a text as each target"),
        (Some(3..), _) => Some("has more than two texts in each sample"),
        (Some(_), None) if is_scored && !opened.network.computes_loss() => {
            Some("has no target: call its column of labels `target`, or name it with --target")
        }
        _ => None,
    };
    if let Some(reason) = of_texts {
        return Ok(Some(format!("{path} {reason}")));
    } else if let Some(task) = registry::claimant(job)? {
        return Ok(Some(format!("this is for the task {task}")));
    }
    let is_taken = |task| registry::kind_of(task).map(|kind| request.task.is_none() && !kind.scores_one_output());
    let made_for = match (&opened.stored, &opened.family) {
        (Some(stored), _) => is_taken(stored.task)?.then_some(stored.task),
        (None, Some(family)) if is_scored => {
            (opened.is_left_to_graph(request) && job.has_images()).then_some(family.task)
        }
        (None, Some(family)) => (request.task.is_none() && request.output.is_none()).then_some(family.task),
        (None, None) => None,
    };
    if let Some(task) = made_for {
        let forms = if is_scored && job.has_images() { format!(", and {path} has no boxes") } else { String::new() };
        return Ok(Some(format!("{} is made for the task {task}{forms}", job.model_name())));
    }
    let examined = job.examined()?;
    let advice = match data.input {
        Input::Images { .. } if data.form == Form::WebDataset => {
            "a tar file is read as WebDataset's, with a .cls file for each image; unpack it if it holds class folders"
        }
        Input::Images { .. } => "images need labels, such as a folder for each class",
        _ => "call its array or column `target`, or name it with --target",
    };
    let lacks_target = is_scored && data.target.is_none() && !examined.network.computes_loss();
    Ok(lacks_target.then(|| format!("{} has no target: {advice}", examined.sample.origin(0).path())))
}

impl Examined {
    pub(crate) fn new(job: &Job) -> Result<Self> {
        let (preprocessing, mut network) = Preprocessing::new(job)?;
        let is_scored = job.purpose != Purpose::Predict;
        let sample = job.request.sample(job.part, &preprocessing.encoding(Target::None), 1 + usize::from(is_scored))?;
        let mut output = if network.computes_loss() { Vec::new() } else { network.output_shape(&sample)? };
        let is_unknown = job.opened.stored_for_output().is_none_or(|stored| stored.task == Task::Embed)
            && job.request.edition > Edition::First
            && !network.computes_loss();
        let is_named = job.own_labels.as_ref().is_some_and(|own| output == [own.names.len()]);
        let (is_text, target) = (preprocessing.text.is_some(), job.description().target.as_ref());
        let needs_pooling =
            |hidden| is_scored && ((is_text && output.len() == 2) || has_more_positions(hidden, &output, target));
        let mut hidden = Hidden::of(&network, &output).filter(|_| is_unknown && !is_named);
        if is_unknown && hidden.is_none() {
            hidden = Hidden::of_wide_map(&network, &output).filter(|&map| !is_text && needs_pooling(Some(map)));
        }
        let is_pooled = needs_pooling(hidden);
        if is_pooled {
            if job.request.head == HeadChoice::Keep {
                let places = if is_text { "token" } else { "position" };
                let reason = format!("it gives a vector for each {places} and has no head; `onnxfit train` adds one");
                return Err(network.model().refusal(reason));
            }
            network = pooling::pooled(&network, &output, hidden.map_or(1, |hidden| hidden.axis), &preprocessing)?;
            (output, hidden) = (network.output_shape(&sample)?, Some(Hidden::VECTOR));
        }
        Ok(Self { network, preprocessing, sample, output, hidden, is_pooled, is_unknown })
    }

    /// Whether the output is certainly an encoder's features, and not an answer.
    pub fn has_features(&self) -> bool {
        self.hidden.is_some_and(|hidden| hidden.is_certain)
    }

    /// The names that came with the model, unless `--labels` gives others or the output is no longer the model's own.
    pub(crate) fn own_labels<'a>(&self, job: &'a Job) -> Option<&'a OwnLabels> {
        job.own_labels.as_ref().filter(|_| !self.is_pooled && job.request.labels.is_none())
    }
}

/// Whether the output has a vector for each position, and the data one answer for each sample.
fn has_more_positions(hidden: Option<Hidden>, output: &[usize], target: Option<&TargetSummary>) -> bool {
    let is_per_sample = |(hidden, target): (Hidden, &TargetSummary)| {
        let shape = without_ones(&target.shape);
        let has_no_positions = without_ones(&hidden.positions(output)).is_empty();
        shape.len() <= 1
            && shape != without_ones(output)
            && (has_no_positions || hidden.at_each_position(&shape, output).is_none())
    };
    output.len() > 1 && hidden.zip(target).is_some_and(is_per_sample)
}
