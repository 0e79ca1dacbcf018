//! What a run's scores are compared with: the constant answer, and the model from before the first step.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Best;
use super::run::Run;
use crate::metrics::Rounded;
use crate::store::{BASELINES_FILE, BEST, replace};
use crate::{Goal, Learner, Metrics, Result, Score};

/// Stands for the step of the starting model among pending snapshots, since a hook may have step 0 evaluated too.
pub(super) const START: u64 = u64::MAX;
/// The starting model is scored on so many samples even if the run learns from fewer.
const ALWAYS_SCORED: u64 = 2000;
/// Random weights may be a little below the constant answer's loss by chance, but not below this part of it.
const CLEARLY: f64 = 0.95;

/// What a run does with its model as it is before the first step. No choice changes a bit of training.
///
/// It is not scored if the validation sets have over 2,000 samples, and more than the whole run learns from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartingModel {
    /// Nothing.
    #[default]
    Ignored,
    /// It is scored, as a [`Baseline`].
    Scored,
    /// It is also the best model until training beats it.
    Competes,
}

/// What the scores on one validation set are to be compared with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Baseline {
    /// The name of the set.
    pub dataset: String,
    /// The metrics of always giving the same answer, if the task has one.
    pub constant: Option<Metrics>,
    /// The metrics of the model before the first step, if it was scored.
    pub start: Option<Metrics>,
}

impl Baseline {
    /// Those that are known, under the names that people see.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &Metrics)> {
        let both = [("constant answer", &self.constant), ("starting model", &self.start)];
        both.into_iter().filter_map(|(name, metrics)| Some((name, metrics.as_ref()?)))
    }
}

impl<L: Learner> Run<L> {
    /// Has the starting model scored in the background, unless a resume has brought its snapshot or its scores.
    pub(super) fn score_start(&mut self) -> Result<()> {
        let learnt = self.planned_steps().map_or(u64::MAX, |steps| steps.saturating_mul(self.data.batch_size() as u64));
        let is_wanted = self.plan.starting_model != StartingModel::Ignored && self.validation.has_sets();
        let is_new = self.state.baselines.is_empty() && self.validation.pending.is_empty();
        if !is_wanted || !is_new {
            return Ok(());
        } else if self.validation.samples > learnt.max(ALWAYS_SCORED) {
            tracing::info!("the starting model is not scored, since that would take much of so short a run");
            return Ok(());
        }
        let snapshot = self.timed(|timing| &mut timing.evaluation, Self::published_snapshot)?;
        self.validation.submit(START, snapshot)
    }

    /// The first scores to arrive settle the baselines. If the starting model is scored, they are its own.
    pub(super) fn note_baselines(&mut self, scores: &[Score<L::Stats>], is_start: bool) -> Result<()> {
        if !self.state.baselines.is_empty() || !(is_start || scores.iter().any(|score| score.constant.is_some())) {
            return Ok(());
        }
        let baseline = |score: &Score<L::Stats>| Baseline {
            dataset: score.dataset.clone(),
            constant: score.constant.clone(),
            start: is_start.then(|| score.metrics.clone()),
        };
        self.state.baselines = scores.iter().map(baseline).collect();
        let text = serde_json::to_string_pretty(&self.state.baselines)? + "\n";
        self.folder.iter().try_for_each(|folder| replace(&folder.path().join(BASELINES_FILE), &text))
    }

    pub(super) fn receive_start(&mut self, snapshot: Arc<L::Snapshot>, scores: &[Score<L::Stats>]) -> Result<()> {
        let is_sound = self.starting_scores().is_some_and(|start| start.beats(None, self.goal.1));
        self.state.is_start_best = is_sound && self.plan.starting_model == StartingModel::Competes;
        if self.state.is_start_best {
            self.save_best(snapshot)?;
        }
        self.notify_between_steps(|hook, run| hook.on_starting_scores(run, scores))
    }

    pub(super) fn starting_scores(&self) -> Option<Best> {
        let sets = self.state.baselines.iter().map(|set| Some((set.dataset.clone(), set.start.clone()?)));
        let sets = sets.collect::<Option<Vec<_>>>().filter(|sets| !sets.is_empty())?;
        Some(self.contender(0, sets))
    }

    /// Whether a trained model is to be preferred to the starting one.
    pub(super) fn displaces_start(&self, trained: &Best) -> bool {
        let goal = self.goal.1;
        let Some(start) = self.starting_scores().filter(|start| start.beats(None, goal)) else { return true };
        // On a few samples, random weights can be lucky. Their loss gives them away.
        let constant = |metric: &str| self.state.baselines[0].constant.as_ref()?.get(metric).filter(|x| x.is_finite());
        let has_lower_loss = start.loss().is_some_and(|loss| Goal::Lower.improves(loss / CLEARLY, constant("loss")));
        let knows_nothing = !goal.improves(start.value, constant(&start.metric)) && !has_lower_loss;
        trained.beats(Some(&start), goal)
            || (knows_nothing && trained.loss().is_some_and(|loss| Goal::Lower.improves(loss, start.loss())))
    }

    pub(super) fn warn_if_start_is_unbeaten(&self) {
        let Some((start, trained)) = self.starting_scores().zip(self.state.best.as_ref()) else { return };
        if self.state.is_start_best
            || (self.plan.starting_model == StartingModel::Scored && !self.displaces_start(trained))
        {
            let (metric, dataset) = (&start.metric, &start.metrics[0].0);
            let (before, after) = (Rounded(start.value), Rounded(trained.value));
            let kept = format!(", so {BEST}.{} is the starting model", L::EXTENSION);
            let kept = if self.state.is_start_best { &kept } else { "" };
            tracing::warn!(
                "training never beat the starting model on {dataset} ({metric} {before} before the first step, and at \
                 best {after} after it){kept}"
            );
        }
    }
}
