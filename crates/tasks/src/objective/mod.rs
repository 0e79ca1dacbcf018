//! Deciding the task, the head, the labels and the loss from a model and its data.

mod need;
mod new_head;

use onnxfit_data::{Batch, Description, Form, Input, Target, TargetKind, TargetSummary};
use serde::{Deserialize, Serialize};

use crate::error::batch_shape;
use crate::feed::without_ones;
use crate::hidden::Hidden;
use crate::labels::{Known, is_numbered, respelt};
use crate::network::refusal;
use crate::pooling::{self, Pooling};
use crate::{Criterion, Error, Metadata, Network, Result, Task};
use need::{array_need, one_label_need};

/// Whether a model's last layer is replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HeadChoice {
    /// Only if the data's classes, or its number of targets, are not the model's.
    #[default]
    Auto,
    /// Always.
    New,
    /// Never.
    Keep,
}

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The task, unless it is to be inferred.
    pub task: Option<Task>,
    /// Whether to replace the head.
    pub head: HeadChoice,
    /// The names of the classes in order, unless they are to be inferred.
    pub labels: Option<Vec<String>>,
    /// The seed of a new head.
    pub seed: u64,
    /// The token that fills up short texts, if the inputs are texts.
    pub pad_id: Option<u32>,
    /// How the model's makers pool its tokens. With none, it is by their mean.
    pub pooling: Vec<Pooling>,
    /// The names of the classes that came with the model, and where they are from.
    pub own_labels: Option<(Vec<String>, String)>,
    /// Whether any output counts as classes, as it does for a run of the first edition.
    pub trusts_output: bool,
}

impl Request {
    /// The names that came with the model, if they are as many as its classes. Says so in the log.
    pub fn own_labels(&self, count: usize) -> Option<&[String]> {
        let (names, source) = self.own_labels.as_ref().filter(|_| self.labels.is_none())?;
        // A list that is numbered from 1 has a bare number in its first place.
        let names = if names.len() == count + 1 && names[0] == "0" { &names[1..] } else { names };
        if names.len() == count {
            tracing::info!("labels: the model's {count} classes are named in {source}");
        } else {
            tracing::info!(
                "labels: the {} names in {source} are not used for the model's {count} outputs",
                names.len()
            );
        }
        Some(names).filter(|names| names.len() == count)
    }
}

/// A network that fits a data set, and how the two are compared.
#[non_exhaustive]
pub struct Objective {
    /// The network, with any new head.
    pub network: Network,
    /// The task, the criterion and the labels.
    pub metadata: Metadata,
    /// The names of a new head's tensors.
    pub new_weights: Vec<String>,
    /// One sample's output shape.
    output: Vec<usize>,
}

impl Objective {
    /// One whose output is not compared with targets element by element.
    pub(crate) fn of(network: Network, metadata: Metadata) -> Self {
        Self { network, metadata, new_weights: Vec::new(), output: Vec::new() }
    }

    /// `sample` is a batch of the data's inputs. `stored` is what the model records about the scored output.
    pub fn new(
        mut network: Network,
        stored: Option<&Metadata>,
        data: &Description,
        sample: &Batch,
        request: &Request,
    ) -> Result<Self> {
        let output = if network.computes_loss() { Vec::new() } else { network.output_shape(sample)? };
        let is_unknown = stored.is_none() && !request.trusts_output && !network.computes_loss();
        let is_named = request.own_labels.as_ref().is_some_and(|(names, _)| output == [names.len()]);
        let mut hidden = Hidden::of(&network, &output).filter(|_| is_unknown && !is_named);
        if is_unknown && hidden.is_none() {
            let map = Hidden::of_wide_map(&network, &output);
            hidden =
                map.filter(|_| request.pad_id.is_none() && needs_pooling(map, &output, data.target.as_ref(), request));
        }
        let mut request = request.clone();
        let is_pooled = needs_pooling(hidden, &output, data.target.as_ref(), &request);
        if is_pooled {
            if request.head == HeadChoice::Keep {
                let places = if request.pad_id.is_some() { "token" } else { "position" };
                let reason = format!("it gives a vector for each {places} and has no head; `onnxfit train` adds one");
                return Err(refusal(network.model(), &reason));
            }
            network = pooling::pooled(&network, &output, hidden.map_or(1, |hidden| hidden.axis), &request)?;
            (request.head, request.own_labels, hidden) = (HeadChoice::New, None, Some(Hidden::VECTOR));
        }
        let output = if is_pooled { network.output_shape(sample)? } else { output };
        // The width of an encoder says nothing about the task.
        let is_vector = hidden.is_some_and(|hidden| hidden.is_certain) && output.len() == 1;
        let telling = if is_vector { &[2] } else { &output[..] };
        let task = request.task.unwrap_or_else(|| infer_task(&network, stored, data.target.as_ref(), telling));
        let mut known_labels = stored.map_or(Vec::new(), |stored| stored.labels.clone());
        if network.computes_loss() {
            let mut metadata = Metadata::new(task, network.output(), Criterion::Own);
            let named = data.target.as_ref().filter(|target| target.range.is_none()).map(TargetSummary::labels);
            let known = (!known_labels.is_empty()).then_some(known_labels);
            metadata.labels = request.labels.clone().or(known).or(named).unwrap_or_default();
            return Ok(Self { network, metadata, new_weights: Vec::new(), output });
        }
        let file = sample.origin(0).path().to_owned();
        let advice = match data.input {
            Input::Images { .. } if data.form == Form::WebDataset => {
                "a tar file is read as WebDataset's, with a .cls file for each image; unpack it if it holds class folders"
            }
            Input::Images { .. } => "images need labels, such as a folder for each class",
            _ => "call its array or column `target`, or name it with --target",
        };
        let target = data.target.as_ref().ok_or_else(|| Error::Mismatch(format!("{file} has no target: {advice}")))?;
        let width = target.shape.iter().product::<usize>();
        let lacking = hidden.and_then(|hidden| hidden.lacking(task, target, &output, &request));
        if let Some(outputs) = lacking {
            let could_answer =
                |hidden: Hidden| hidden.could_be(outputs, &output) || hidden.could_include(outputs, &output);
            if request.head == HeadChoice::Keep && !hidden.is_some_and(could_answer) {
                let (name, shape) = (network.output(), batch_shape(&output));
                let reason = format!(
                    "its output `{name}` of shape {shape} holds features, not answers; `onnxfit train` adds a head"
                );
                return Err(refusal(network.model(), &reason));
            } else if request.head == HeadChoice::Auto {
                request.head = HeadChoice::New;
            }
        }
        let (request, is_one_label) = (&request, task == Task::Classify && width == 1);
        let classes = if is_one_label { class_count(&output) } else { classes_in(target, &output) };
        if let Some(own) = (task == Task::Classify && lacking.is_none()).then(|| request.own_labels(classes)).flatten()
        {
            known_labels = if is_one_label { respelt(own, &target.labels()) } else { own.to_vec() };
        }
        let mut need = if is_one_label {
            let known = Known { count: classes, names: &known_labels };
            one_label_need(&file, target, known, matches!(data.input, Input::Arrays { .. }), request)?
        } else {
            array_need(task, target, &output, request)
        };
        // Columns of yes and no name their classes. Those of the model's own names were read in its order.
        let columns = Vec::from_iter(target.name.split(',').map(str::to_owned));
        let are_named = is_unknown && !is_one_label && columns.len() == classes && known_labels.len() == classes;
        if are_named && respelt(&known_labels, &columns) != columns {
            if request.head == HeadChoice::Keep {
                let (name, known) = (&target.name, known_labels.join(", "));
                let cause =
                    format!("the targets `{name}` are not the model's classes, {known}; --labels names its outputs");
                return Err(Error::Mismatch(format!("{file}: {cause}")));
            }
            (need.labels, need.is_met) = (columns, false);
        }
        if need.labels.is_empty() && need.is_met && request.head != HeadChoice::New && known_labels.len() == classes {
            need.labels = known_labels;
        }
        if let Some(outputs) = lacking.filter(|_| output.len() > 1) {
            (need.outputs, need.is_met) = (outputs, false);
        }
        let mut objective = Self {
            metadata: Metadata::new(task, network.output(), Criterion::Own),
            network,
            new_weights: Vec::new(),
            output,
        };
        let is_barred = objective.is_barred(target);
        if is_barred && request.head == HeadChoice::Keep {
            tracing::warn!("the model's last activation cannot give these targets; a new head would change it");
        }
        if request.head == HeadChoice::New || (request.head == HeadChoice::Auto && (is_barred || !need.is_met)) {
            objective.replace_head(&need, hidden.filter(|_| lacking.is_some() || is_pooled), sample, request)?;
            objective.suit_activation(target)?;
        }
        // A multi-label model stays one, even on data in which each sample happens to have a single label.
        let is_one_hot = target.one_hot && stored.is_none_or(|stored| stored.criterion != Criterion::Binary);
        objective.metadata.criterion = Criterion::choose(task, &objective.network, sample, &target.shape, is_one_hot)?;
        objective.metadata.labels = need.labels;
        Ok(objective)
    }

    /// The form in which the loader should give targets like these.
    pub fn encoding(&self, target: Option<&TargetSummary>) -> Target {
        let Metadata { criterion, labels, .. } = &self.metadata;
        let Some(target) = target else {
            return if *criterion == Criterion::Own { Target::None } else { Target::Real };
        };
        let is_single = target.shape.iter().product::<usize>() == 1;
        let is_like_output = without_ones(&target.shape) == without_ones(&self.output);
        match criterion {
            Criterion::SquaredError => Target::Real,
            _ if is_single && !is_numbered(labels) => Target::Classes(labels.clone()),
            Criterion::Own => Target::Real,
            _ if is_like_output && matches!(target.kind, TargetKind::MultiHot | TargetKind::Real) => Target::MultiHot,
            _ => Target::Indices(criterion.classes(&self.output).unwrap_or(2)),
        }
    }
}

/// Whether the output has a vector for each position, and the data one answer for each sample.
fn needs_pooling(hidden: Option<Hidden>, output: &[usize], target: Option<&TargetSummary>, request: &Request) -> bool {
    let is_per_sample = |(hidden, target): (Hidden, &TargetSummary)| {
        let shape = without_ones(&target.shape);
        let has_no_positions = without_ones(&hidden.positions(output)).is_empty();
        shape.len() <= 1
            && shape != without_ones(output)
            && (has_no_positions || hidden.at_each_position(&shape, output).is_none())
    };
    (request.pad_id.is_some() && output.len() == 2)
        || (output.len() > 1 && hidden.zip(target).is_some_and(is_per_sample))
}

/// The classes that an output tells apart, for targets with a class at each position or a yes or a no for each class.
fn classes_in(target: &TargetSummary, output: &[usize]) -> usize {
    let (wanted, given) = (without_ones(&target.shape), without_ones(output));
    match given.len().checked_sub(wanted.len()) {
        Some(1) if output.len() == 2 => output[1],
        Some(1) if given[1..] == wanted => given[0],
        _ => given.last().copied().unwrap_or(1),
    }
}

fn are_shares(target: &TargetSummary) -> bool {
    target.range.is_some_and(|(least, greatest)| least >= 0.0 && greatest <= 1.0)
}

/// The classes that an output with one answer for each sample tells apart. A lone logit tells two.
fn class_count(output: &[usize]) -> usize {
    output.iter().product::<usize>().max(2)
}

fn infer_task(network: &Network, stored: Option<&Metadata>, target: Option<&TargetSummary>, output: &[usize]) -> Task {
    let Some(target) = target else { return stored.map_or(Task::Regress, |stored| stored.task) };
    let Some((least, greatest)) = target.range else { return Task::Classify };
    let outputs = output.iter().product::<usize>();
    let are_indices = !target.classes.is_empty() && least >= 0.0 && greatest < outputs as f64;
    let is_classes = match (stored.map(|stored| stored.task), target.kind) {
        (Some(Task::Regress), _) if outputs == target.shape.iter().product::<usize>() => false,
        (Some(Task::Classify), TargetKind::Real) => !target.classes.is_empty(),
        (_, TargetKind::Real) => are_indices && outputs > 1,
        // Whole numbers, such as ratings, for a model that gives one plain number.
        (None, TargetKind::Classes) if outputs == 1 && network.activation().is_none() => target.classes.len() <= 2,
        (_, TargetKind::PerPosition) => greatest <= 1.0 || without_ones(&target.shape) != without_ones(output),
        _ => true,
    };
    if is_classes { Task::Classify } else { Task::Regress }
}
