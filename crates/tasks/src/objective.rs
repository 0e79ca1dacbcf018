//! Deciding the task, the head, the labels and the loss from a model and its data.

use onnxfit_data::{Batch, Description, Form, Input, Target, TargetKind, TargetSummary};
use serde::{Deserialize, Serialize};

use crate::error::batch_shape;
use crate::feed::without_ones;
use crate::head::Head;
use crate::hidden::Hidden;
use crate::labels::{Found, Known, is_numbered, respelt};
use crate::network::{Activation, refusal};
use crate::pooling::{self, Pooling};
use crate::{Criterion, Error, Metadata, Network, Result, Task};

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
        if names.len() == count {
            tracing::info!("labels: the model's {count} classes are named in {source}");
        } else {
            tracing::info!(
                "labels: the {} names in {source} are not used for the model's {count} outputs",
                names.len()
            );
        }
        Some(&names[..]).filter(|names| names.len() == count)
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

/// What the data asks of a head.
struct Need {
    outputs: usize,
    labels: Vec<String>,
    is_met: bool,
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

    /// Puts a head after `hidden` features, and else in place of the model's own.
    fn replace_head(&mut self, need: &Need, hidden: Option<Hidden>, sample: &Batch, request: &Request) -> Result<()> {
        let is_unusual = hidden.is_none() && !request.trusts_output && Head::find(&self.network).is_err();
        let picks =
            is_unusual && Head::before_choice(&self.network).is_some_and(|head| self.output == [head.outputs()]);
        let find =
            |network: &Network| Head::before_choice(network).filter(|_| picks).map_or_else(|| Head::find(network), Ok);
        if let Some(heads) = is_unusual.then(|| Head::of_branches(&self.network)).flatten() {
            return self.replace_branches(&heads, need, sample, request.seed);
        } else if is_unusual && !picks {
            self.network = Head::simplify(&self.network, sample)?.unwrap_or(self.network.clone());
        }
        // A pooler's Tanh would keep logits between -1 and 1, so for classes that layer stays, and a head follows it.
        let is_pooler = self.network.model().producer(self.network.logits()).is_some_and(|node| node.is("Tanh"));
        let is_features = self.network.activation().is_none() && self.output.len() == 1;
        let keeps_layer = hidden.is_some() || (is_features && is_pooler && self.metadata.task == Task::Classify);
        let outputs = match find(&self.network) {
            Ok(head) if !keeps_layer => {
                let outputs = if need.is_met { head.outputs() } else { need.outputs };
                tracing::info!("head: new, with {outputs} outputs in place of {}", head.outputs());
                // What squeezes out the axis of a lone logit cannot take several.
                if self.output.is_empty() && outputs > 1 {
                    let cut = head.as_end(&self.network)?;
                    if cut.output_shape(sample)? == [1] {
                        (self.metadata.output, self.network) = (cut.output().to_owned(), cut);
                    }
                }
                outputs
            }
            Err(error) if !is_features && hidden.is_none() => return Err(error),
            _ => {
                let axis = hidden.map_or(0, |hidden| hidden.axis);
                let features = self.output[axis];
                tracing::info!("head: new, with {} outputs after the model's {features} features", need.outputs);
                self.network = Head::append(&self.network, &self.output, axis, need.outputs)?;
                self.metadata.output = self.network.output().to_owned();
                need.outputs
            }
        };
        self.network = find(&self.network)?.replace(&self.network, outputs, request.seed)?;
        self.new_weights = find(&self.network)?.weights();
        self.output = self.network.output_shape(sample)?;
        Ok(())
    }

    fn replace_branches(&mut self, heads: &[Head], need: &Need, sample: &Batch, seed: u64) -> Result<()> {
        let (count, old) = (heads.len(), heads[0].outputs());
        let outputs = if need.is_met { old } else { need.outputs };
        tracing::info!("head: new on each of {count} branches, with {outputs} outputs in place of {old}");
        for (head, branch) in heads.iter().zip(0..) {
            self.network = head.replace(&self.network, outputs, seed.wrapping_add(branch))?;
        }
        self.new_weights = Head::of_branches(&self.network).iter().flatten().flat_map(Head::weights).collect();
        self.output = self.network.output_shape(sample)?;
        Ok(())
    }

    /// Changes the Softmax or Sigmoid after a new head, if the targets call for the other one or for none.
    fn suit_activation(&mut self, target: &TargetSummary) -> Result<()> {
        let Some(own) = self.network.activation() else { return Ok(()) };
        let wanted = match (self.metadata.task, &self.output[..]) {
            (Task::Regress, _) => Some(own).filter(|&own| own == Activation::Sigmoid && are_shares(target)),
            (_, &[classes]) if classes > 1 && without_ones(&target.shape).is_empty() => Some(Activation::Softmax),
            _ if has_several_labels(target) => Some(Activation::Sigmoid),
            _ => Some(own),
        };
        if wanted != Some(own) {
            let new = wanted.map_or("no activation".into(), |wanted| format!("a {wanted:?}"));
            tracing::info!("head: followed by {new} in place of the model's own, to suit the targets");
            self.network = self.network.with_activation(wanted)?;
        }
        Ok(())
    }

    /// Whether the model's last activation keeps it from ever giving these targets.
    fn is_barred(&self, target: &TargetSummary) -> bool {
        let are_logarithms = target.range.is_some_and(|(_, greatest)| greatest <= 0.0);
        match (self.metadata.task, self.network.activation()) {
            (Task::Regress, Some(_)) => !are_shares(target) && !are_logarithms,
            (_, activation) => activation == Some(Activation::Softmax) && has_several_labels(target),
        }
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

fn has_several_labels(target: &TargetSummary) -> bool {
    target.kind == TargetKind::MultiHot && !target.one_hot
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

fn one_label_need(file: &str, target: &TargetSummary, known: Known, is_array: bool, request: &Request) -> Result<Need> {
    let refuse = |cause: String| Err(Error::Mismatch(format!("{file}: the target `{}` {cause}", target.name)));
    let (found, is_kept) = (Found::new(&target.classes), request.head == HeadChoice::Keep);
    let for_this_head = match &request.labels {
        Some(given) => Some(given.clone())
            .filter(|given| given.len() == known.count && (is_kept || known.names.is_empty() || known.names == given)),
        None if target.classes.is_empty() && are_shares(target) && known.count == 2 => Some(Vec::new()),
        None if target.classes.is_empty() => {
            return refuse("holds real values, not classes; try --task regress".into());
        }
        None if is_kept => found.forced(known, is_array),
        None if request.head == HeadChoice::New => Some(found.names()).filter(|names| names.len() == known.count),
        None => found.matching(known),
    };
    let is_met = for_this_head.is_some();
    if is_met && is_kept && request.labels.is_none() && known.names.is_empty() && target.range.is_none() {
        let (count, outputs) = (found.names().len(), known.count);
        let taken = if count < outputs { "as its first" } else { "to be in its order" };
        tracing::warn!(
            "the model does not name its {outputs} classes, so the data's {count} are taken {taken}; --labels names them"
        );
    }
    let labels = for_this_head.or(request.labels.clone()).unwrap_or_else(|| found.names());
    if !is_met && is_kept {
        return refuse(format!("has {} classes, but the model has {}", labels.len(), known.count));
    } else if !is_met && labels.len() < 2 {
        return refuse("has fewer than two classes, so there is nothing to tell apart".into());
    }
    Ok(Need { outputs: labels.len(), labels, is_met })
}

/// For real values, multi-hot rows and a class at each position.
fn array_need(task: Task, target: &TargetSummary, output: &[usize], request: &Request) -> Need {
    let labels = request.labels.clone().filter(|_| task == Task::Classify).unwrap_or_default();
    let (wanted, given) = (without_ones(&target.shape), without_ones(output));
    if task == Task::Classify && given.len() == wanted.len() + 1 {
        let classes = (target.range.map_or(0.0, |(_, greatest)| greatest) as usize).saturating_add(1).max(2);
        let has = classes_in(target, output);
        // Far more classes than the model has, such as 255 for "no label", are a mistake for the loader to report.
        let is_met = if labels.is_empty() { classes <= has || classes > 10 * has } else { labels.len() == has };
        return Need { outputs: if labels.is_empty() { classes } else { labels.len() }, labels, is_met };
    }
    Need {
        outputs: wanted.first().copied().unwrap_or(1),
        labels,
        is_met: wanted == given || given.len().max(wanted.len()) > 1,
    }
}
