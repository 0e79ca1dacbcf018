//! Setting up a run, and what it gives back.

mod baselines;
mod events;
mod failure;
mod hogwild_rounds;
mod models;
mod resume;
mod run;
mod scores;
mod team;
mod validation;

use std::path::PathBuf;

use onnxfit_data::Loader;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Goal, Hook, Interrupt, Learner, Metrics, Progress, Replica, Result, RunFolder, Statistics, StopReason,
    Workers,
};
pub use baselines::{Baseline, StartingModel};
use team::Team;

/// The best model of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step of its weights.
    pub step: u64,
    /// The metric that picked it.
    pub metric: String,
    /// That metric's value on the first validation set.
    pub value: f64,
    /// Its metrics on each validation set.
    pub metrics: Vec<(String, Metrics)>,
}

/// How a run ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<L> {
    /// The learner, with its latest weights rather than their moving average.
    pub learner: L,
    /// Why the run ended.
    pub reason: StopReason,
    /// How far it came, and where its time went.
    pub progress: Progress,
    /// The latest reported training loss.
    pub loss: Option<f64>,
    /// The latest evaluation's metrics on each validation set. Unless a signal came, they are the last model's.
    pub metrics: Vec<(String, Metrics)>,
    /// The best evaluation, if any gave a number. Its step is 0 if training never beat a starting model that competes.
    pub best: Option<Best>,
    /// What the scores on each validation set are to be compared with.
    pub baselines: Vec<Baseline>,
    /// The best model's metrics on a test part, if one was kept for the end.
    pub test: Option<Metrics>,
    /// The best model's file, if one was written.
    pub best_model: Option<PathBuf>,
    /// The last model's file, if the run has a folder.
    pub last_model: Option<PathBuf>,
    /// The number of bad training samples that were skipped, over all epochs.
    pub skipped_samples: u64,
}

impl<L> Outcome<L> {
    /// The code with which a program should exit: 0, or 128 plus the signal that stopped the run.
    pub fn exit_code(&self) -> u8 {
        if let StopReason::Signal(signal) = self.reason { (128 + signal) as u8 } else { 0 }
    }
}

/// The runner's own options.
#[derive(Clone, Debug, Default)]
struct RunPlan {
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub accumulate: usize,
    pub ema: f64,
    pub best_by: Option<String>,
    pub starting_model: StartingModel,
    pub keep_checkpoints: usize,
    pub interrupt: Interrupt,
    pub worker: usize,
}

/// Drives a [`Learner`] over a loader's batches, and does what its hooks ask.
///
/// By itself it stops on a loss that is not finite, and ends with a checkpoint, an evaluation and the best and last
/// model. All else, the learning rate included, comes from hooks; [`Runner::standard`] adds the usual ones.
#[must_use]
pub struct Runner<L: Learner> {
    learner: L,
    data: Loader,
    validation: Vec<(String, Loader)>,
    hooks: Vec<Box<dyn Hook<L>>>,
    folder: Option<RunFolder>,
    team: Option<Team<L>>,
    plan: RunPlan,
}

impl<L: Learner + Replica> Runner<L> {
    /// Trains together with the other workers, which must set up the same run, but with no folder.
    /// [`run`](Self::run) then returns only on the main worker.
    pub fn workers(mut self, workers: Workers) -> Self {
        self.plan.worker = workers.index();
        self.team = Some(Team::new(workers, |learner| learner));
        self
    }
}

impl<L: Learner> Runner<L> {
    /// A run with no hooks, no folder and no end.
    pub fn new(learner: L, data: Loader) -> Self {
        let (validation, hooks, plan) = Default::default();
        Self { learner, data, validation, hooks, folder: None, team: None, plan }
    }

    /// Ends the run after this many epochs.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.plan.epochs = Some(epochs);
        self
    }

    /// Ends the run after this many updates.
    pub fn steps(mut self, steps: u64) -> Self {
        self.plan.steps = Some(steps);
        self
    }

    /// Cuts each batch into this many parts.
    pub fn accumulate(mut self, parts: usize) -> Self {
        self.plan.accumulate = parts;
        self
    }

    /// Scores and saves a moving average of the weights, with this decay per step. 0 turns it off.
    pub fn ema(mut self, decay: f64) -> Self {
        self.plan.ema = decay;
        self
    }

    /// Adds a validation set. The first one picks the best model.
    pub fn validate(mut self, name: impl Into<String>, data: Loader) -> Self {
        self.validation.push((name.into(), data));
        self
    }

    /// The metric that picks the best model, among [`Statistics::goals`]. In a tie, a lower `loss` wins.
    pub fn best_by(mut self, metric: impl Into<String>) -> Self {
        self.plan.best_by = Some(metric.into());
        self
    }

    /// What is done with the model as it is before the first step. By default, nothing.
    pub fn starting_model(mut self, role: StartingModel) -> Self {
        self.plan.starting_model = role;
        self
    }

    /// Writes into this folder, and goes on from its newest sound checkpoint.
    pub fn folder(mut self, folder: RunFolder) -> Self {
        self.folder = Some(folder);
        self
    }

    /// Keeps only the newest checkpoints. 0 keeps them all.
    pub fn keep_checkpoints(mut self, count: usize) -> Self {
        self.plan.keep_checkpoints = count;
        self
    }

    /// Stops cleanly when this is raised.
    pub fn interrupt(mut self, interrupt: Interrupt) -> Self {
        self.plan.interrupt = interrupt;
        self
    }

    /// Says which of several workers this is. Worker 0, the default, is the main one.
    #[doc(hidden)]
    pub fn worker(mut self, index: usize) -> Self {
        self.plan.worker = index;
        self
    }

    /// Adds a hook, in place of any of the same name.
    pub fn hook(self, hook: impl Hook<L> + 'static) -> Self {
        self.hooks([Box::new(hook) as Box<dyn Hook<L>>])
    }

    /// Adds hooks, such as those from [`HookRegistry::build`](crate::HookRegistry::build), in the same way.
    pub fn hooks(mut self, hooks: impl IntoIterator<Item = Box<dyn Hook<L>>>) -> Self {
        for hook in hooks {
            match self.hooks.iter_mut().find(|old| old.name() == hook.name()) {
                Some(old) => *old = hook,
                None => self.hooks.push(hook),
            }
        }
        self
    }

    /// Trains until the run's length is reached, a hook asks to stop, or a signal comes.
    pub fn run(mut self) -> Result<Outcome<L>> {
        let goal = self.check().inspect_err(|error| {
            self.team.iter_mut().for_each(|team| team.workers.fail(error));
            self.folder.iter().for_each(RunFolder::abandon);
        })?;
        self.hooks.sort_by_key(|hook| hook.priority());
        run::Run::new(self, goal)?.complete()
    }

    /// Refuses options that cannot work, and finds the metric that picks the best model.
    pub(crate) fn check(&self) -> Result<(String, Goal)> {
        let refuse = |message: String| Err(Error::Options(message));
        if !(0.0..1.0).contains(&self.plan.ema) {
            return refuse(format!("the EMA decay must be at least 0 and below 1, not {}", self.plan.ema));
        }
        if self.plan.epochs == Some(0) || self.plan.steps == Some(0) {
            return refuse("a run needs at least 1 epoch and 1 step".into());
        }
        if self.validation.is_empty()
            && let Some(hook) = self.hooks.iter().find(|hook| hook.waits_for_evaluations())
        {
            return refuse(format!("`{}` follows a validation set's scores, and this run has none", hook.name()));
        }
        for (index, (name, _)) in self.validation.iter().enumerate() {
            if self.validation[..index].iter().any(|(earlier, _)| earlier == name) {
                return refuse(format!("two validation sets are named `{name}`"));
            }
        }
        let goals = self.learner.empty_stats().goals();
        let Some(wanted) = &self.plan.best_by else {
            return Ok(goals.into_iter().next().unwrap_or(("loss".into(), Goal::Lower)));
        };
        goals.iter().find(|(name, _)| name == wanted).cloned().ok_or_else(|| {
            let names: Vec<_> = goals.iter().map(|(name, _)| name.as_str()).collect();
            Error::Options(format!("cannot pick the best model by `{wanted}`; the metrics are {}", names.join(", ")))
        })
    }
}
