//! Giving an objective's network a new head, and the activation that suits its targets.

use onnxfit_data::{Batch, TargetKind, TargetSummary};

use super::need::Need;
use super::{Objective, Request, are_shares};
use crate::feed::without_ones;
use crate::head::Head;
use crate::hidden::Hidden;
use crate::network::{Activation, refusal};
use crate::{Network, Result, Task};

impl Objective {
    /// Puts a head after `hidden` features, and else in place of the model's own.
    pub(super) fn replace_head(
        &mut self,
        need: &Need,
        hidden: Option<Hidden>,
        sample: &Batch,
        request: &Request,
    ) -> Result<()> {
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
    pub(super) fn suit_activation(&mut self, target: &TargetSummary) -> Result<()> {
        let Some(own) = self.network.activation() else { return Ok(()) };
        let wanted = match (self.metadata.task, &self.output[..]) {
            (Task::Regress, _) => Some(own).filter(|&own| own == Activation::Sigmoid && are_shares(target)),
            (_, &[classes]) if classes > 1 && without_ones(&target.shape).is_empty() => Some(Activation::Softmax),
            _ if has_several_labels(target) => Some(Activation::Sigmoid),
            _ => Some(own),
        };
        if wanted != Some(own) && self.network.has_inner_activations() {
            let reason = "its probabilities are put together from others, so a new head could not give these targets";
            return Err(refusal(self.network.model(), reason));
        } else if wanted != Some(own) {
            let new = wanted.map_or("no activation".into(), |wanted| format!("a {wanted:?}"));
            tracing::info!("head: followed by {new} in place of the model's own, to suit the targets");
            self.network = self.network.with_activation(wanted)?;
        }
        Ok(())
    }

    /// Whether the model's last activation keeps it from ever giving these targets.
    pub(super) fn is_barred(&self, target: &TargetSummary) -> bool {
        let are_logarithms = target.range.is_some_and(|(_, greatest)| greatest <= 0.0);
        match (self.metadata.task, self.network.activation()) {
            (Task::Regress, Some(_)) => !are_shares(target) && !are_logarithms,
            (_, activation) => activation == Some(Activation::Softmax) && has_several_labels(target),
        }
    }
}

fn has_several_labels(target: &TargetSummary) -> bool {
    target.kind == TargetKind::MultiHot && !target.one_hot
}
