//! Giving a network the head that a data set calls for, where its own will not do.

use std::sync::Arc;

use onnxfit_data::{Target, TargetSummary};

use super::examined::Examined;
use super::feed::{batch_shape, without_ones};
use super::head::Head;
use super::hidden::Hidden;
use super::network::Activation;
use crate::{Adapted, Error, HeadChoice, Job, Metadata, Network, Purpose, Result, TaskModel};

/// What the data asks of a head.
#[derive(Clone, Copy)]
pub struct Need {
    /// The number of outputs.
    pub outputs: usize,
    /// Whether the model's own head has them.
    pub is_met: bool,
}

impl Need {
    /// For targets that have one value for each of the output's.
    pub fn of_elements(target: &TargetSummary, output: &[usize]) -> Self {
        let (wanted, given) = (without_ones(&target.shape), without_ones(output));
        Self {
            outputs: wanted.first().copied().unwrap_or(1),
            is_met: wanted == given || given.len().max(wanted.len()) > 1,
        }
    }
}

/// A network on its way to fitting a data set.
pub struct HeadFit<'a> {
    job: &'a Job<'a>,
    examined: &'a Examined,
    /// The network so far.
    pub network: Network,
    /// One sample's output shape.
    pub output: Vec<usize>,
    /// What `--head` says, or `New` once it is clear that the model has no head.
    pub choice: HeadChoice,
    /// The outputs of the head that must follow the model's features, if it ends in those.
    pub(crate) lacking: Option<usize>,
    new_weights: Vec<String>,
}

impl<'a> HeadFit<'a> {
    /// Starts from the [examined](Job::examined) network.
    pub fn new(job: &'a Job<'a>) -> Result<Self> {
        let examined = job.examined()?;
        let choice = if examined.is_pooled { HeadChoice::New } else { job.request.head };
        let (network, output) = (examined.network.clone(), examined.output.clone());
        Ok(Self { job, examined, network, output, choice, lacking: None, new_weights: Vec::new() })
    }

    /// The data's target.
    pub fn target(&self) -> Result<&'a TargetSummary> {
        self.job.description().target.as_ref().ok_or_else(|| Error::input(format!("{} has no target", self.job.path)))
    }

    /// Notes that the output holds features, which a head with so many outputs must follow.
    pub(crate) fn lacks_head(&mut self, outputs: usize) -> Result<()> {
        // Training can make answers of any features that are many enough, if the user insists.
        let trains = self.job.purpose == Purpose::Train;
        let could_answer = |hidden: Hidden| {
            hidden.could_be(outputs, &self.output)
                || hidden.could_include(outputs, &self.output)
                || (trains && outputs < self.output[hidden.axis])
        };
        if self.choice == HeadChoice::Keep && !self.examined.hidden.is_some_and(could_answer) {
            let (name, shape) = (self.network.output(), batch_shape(&self.output));
            let unless = if trains { ", unless --head keep is given" } else { "" };
            let reason = format!(
                "its output `{name}` of shape {shape} holds features, not answers; `onnxfit train` adds a head{unless}"
            );
            return Err(self.network.model().refusal(reason));
        } else if self.choice == HeadChoice::Auto {
            self.choice = HeadChoice::New;
        }
        self.lacking = Some(outputs);
        Ok(())
    }

    /// Replaces the head if the user, the `need` or an activation that `is_barred` from the targets calls for that.
    /// Says whether it did.
    pub fn meet(&mut self, need: Need, is_barred: bool, gives_logits: bool) -> Result<bool> {
        let lacking = self.lacking.filter(|_| self.output.len() > 1);
        let need = lacking.map_or(need, |outputs| Need { outputs, is_met: false });
        if is_barred && self.choice == HeadChoice::Keep {
            tracing::warn!("the model's last activation cannot give these targets; a new head would change it");
        }
        let replaces =
            self.choice == HeadChoice::New || (self.choice == HeadChoice::Auto && (is_barred || !need.is_met));
        if replaces {
            self.new_weights = self.replace(need, gives_logits)?;
            self.output = self.network.output_shape(&self.examined.sample)?;
            if !self.job.opened.undo.suits_new_head(gives_logits) {
                let reason = "it gives only a label, by nodes that would not suit the new head that this data needs. \
                              Export it with its scores as an output";
                return Err(self.job.opened.network.model().refusal(reason));
            }
        }
        Ok(replaces)
    }

    /// Puts a head after the model's features, or else in place of its own. Gives the names of the new weights.
    fn replace(&mut self, need: Need, gives_logits: bool) -> Result<Vec<String>> {
        let (Examined { sample, hidden, is_pooled, .. }, request) = (self.examined, self.job.request);
        let hidden = hidden.filter(|_| self.lacking.is_some() || *is_pooled);
        let is_unusual =
            hidden.is_none() && request.edition > crate::Edition::First && Head::find(&self.network).is_err();
        let picks =
            is_unusual && Head::before_choice(&self.network).is_some_and(|head| self.output == [head.outputs()]);
        let find =
            |network: &Network| Head::before_choice(network).filter(|_| picks).map_or_else(|| Head::find(network), Ok);
        if let Some(heads) = is_unusual.then(|| Head::of_branches(&self.network)).flatten() {
            return self.replace_branches(&heads, need);
        } else if is_unusual && !picks {
            self.network = Head::simplify(&self.network, sample)?.unwrap_or(self.network.clone());
        }
        // A pooler's Tanh would keep logits between -1 and 1, so that layer stays, and a head follows it.
        let is_pooler = self.network.model().producer(self.network.logits()).is_some_and(|node| node.is("Tanh"));
        let is_features = self.network.activation().is_none() && self.output.len() == 1;
        let keeps_layer = hidden.is_some() || (is_features && is_pooler && gives_logits);
        let outputs = match find(&self.network) {
            Ok(head) if !keeps_layer => {
                let outputs = if need.is_met { head.outputs() } else { need.outputs };
                tracing::info!("head: new, with {outputs} outputs in place of {}", head.outputs());
                // What squeezes out the axis of a lone logit cannot take several.
                if self.output.is_empty() && outputs > 1 {
                    let cut = head.as_end(&self.network)?;
                    if cut.output_shape(sample)? == [1] {
                        self.network = cut;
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
                need.outputs
            }
        };
        self.network = find(&self.network)?.replace(&self.network, outputs, request.seed)?;
        Ok(find(&self.network)?.weights())
    }

    fn replace_branches(&mut self, heads: &[Head], need: Need) -> Result<Vec<String>> {
        let (count, old) = (heads.len(), heads[0].outputs());
        let outputs = if need.is_met { old } else { need.outputs };
        tracing::info!("head: new on each of {count} branches, with {outputs} outputs in place of {old}");
        for (head, branch) in heads.iter().zip(0..) {
            self.network = head.replace(&self.network, outputs, self.job.request.seed.wrapping_add(branch))?;
        }
        Ok(Head::of_branches(&self.network).iter().flatten().flat_map(Head::weights).collect())
    }

    /// Changes the Softmax or Sigmoid after a new head to the `wanted` one, or to none.
    pub(crate) fn set_activation(&mut self, wanted: Option<Activation>) -> Result<()> {
        if wanted == self.network.activation() {
            return Ok(());
        } else if self.network.has_inner_activations() {
            let reason = "its probabilities are put together from others, so a new head could not give these targets";
            return Err(self.network.model().refusal(reason));
        }
        let new = wanted.map_or("no activation".into(), |wanted| format!("a {wanted:?}"));
        tracing::info!("head: followed by {new} in place of the model's own, to suit the targets");
        self.network = self.network.with_activation(wanted)?;
        Ok(())
    }

    /// The result, for targets that the loader gives in this form.
    pub fn finish(self, metadata: Metadata, target: Target, model: impl TaskModel + 'static) -> Adapted {
        let preprocessing = self.examined.preprocessing.clone();
        let encoding = preprocessing.encoding(target.clone());
        let Self { network, new_weights, .. } = self;
        Adapted { network, metadata, new_weights, preprocessing, target, encoding, model: Arc::new(model) }
    }
}

/// Whether all of a target's values lie between 0 and 1.
pub(crate) fn are_shares(target: &TargetSummary) -> bool {
    target.range.is_some_and(|(least, greatest)| least >= 0.0 && greatest <= 1.0)
}

/// The length of an output's axis of classes, for targets with a class at each position or a value for each class.
pub(crate) fn classes_in(target: &TargetSummary, output: &[usize]) -> usize {
    let (wanted, given) = (without_ones(&target.shape), without_ones(output));
    match given.len().checked_sub(wanted.len()) {
        Some(1) if output.len() == 2 => output[1],
        Some(1) if given[1..] == wanted => given[0],
        _ => given.last().copied().unwrap_or(1),
    }
}
