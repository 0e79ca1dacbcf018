//! The training loop.

use std::time::{Duration, Instant};

use onnxfit_data::{Batch, Loader, LoaderState};
use serde::{Deserialize, Serialize};

use super::models::Snapshots;
use super::team::Team;
use super::validation::Validation;
use super::{Baseline, Best, Outcome, RunPlan, Runner};
use crate::ema::Ema;
use crate::hook::Requests;
use crate::learner::learn;
use crate::store::{BEST, LAST, Writer};
use crate::{Error, Goal, Hook, Learner, Metrics, Progress, Result, RunFolder, Step, StopReason};

/// How long the last checkpoint is put off for pending scores, which would otherwise have to be stored in it.
const CLOSING_WAIT: Duration = Duration::from_secs(5);

/// What the runner itself remembers across a resume.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub progress: Progress,
    pub epoch_started: bool,
    /// The step of the latest evaluation, pending or not.
    pub evaluated: Option<u64>,
    pub loss: Option<f64>,
    pub metrics: Vec<(String, Metrics)>,
    /// The best of the evaluations, which the starting model is not among: it must not steer the run.
    pub best: Option<Best>,
    #[serde(default)]
    pub baselines: Vec<Baseline>,
    /// Whether the best model's file is the starting model.
    #[serde(default)]
    pub is_start_best: bool,
    /// The bad samples that were skipped, by all workers.
    pub skipped: u64,
}

/// A run under way.
pub(super) struct Run<L: Learner> {
    pub learner: L,
    pub data: Loader,
    pub hooks: Vec<Box<dyn Hook<L>>>,
    pub plan: RunPlan,
    pub state: State,
    pub requests: Requests,
    pub ema: Option<Ema>,
    pub validation: Validation<L::Snapshot>,
    pub writer: Option<Writer<L::Snapshot>>,
    /// Dropped after the writer, so that the lock outlasts every write.
    pub folder: Option<RunFolder>,
    pub team: Option<Team<L>>,
    /// Where the data stands as far as the finished steps go, while the loader is further on.
    pub resume_point: Option<LoaderState>,
    /// The samples that the loader had skipped when they were last added to the state's.
    pub counted_skips: u64,
    /// Whether the last checkpoint has been taken.
    pub is_closing: bool,
    /// Whether the training data or a hook has failed at a place that a resume can start from.
    pub has_failed_between_steps: bool,
    pub snapshots: Snapshots<L::Snapshot>,
    pub goal: (String, Goal),
    pub clock: Instant,
}

impl<L: Learner> Run<L> {
    pub fn new(runner: Runner<L>, goal: (String, Goal)) -> Result<Self> {
        let Runner { learner, data, validation, hooks, folder, team, plan } = runner;
        Ok(Self {
            ema: (plan.ema > 0.0).then(|| Ema::new(plan.ema)),
            validation: Validation::new(validation)?,
            writer: folder.as_ref().map(|folder| Writer::new(folder.path(), L::EXTENSION)).transpose()?,
            state: State::default(),
            requests: Requests::default(),
            resume_point: None,
            counted_skips: 0,
            is_closing: false,
            has_failed_between_steps: false,
            snapshots: Snapshots::default(),
            clock: Instant::now(),
            learner,
            data,
            hooks,
            plan,
            folder,
            team,
            goal,
        })
    }

    pub fn complete(mut self) -> Result<Outcome<L>> {
        // Hooks have no part in a failed resume: they would overwrite the files of the run that is there.
        self.resume()?;
        if let Err(error) = self.assemble().or_else(|error| self.recover(error)) {
            self.team.iter_mut().for_each(|team| team.workers.fail(&error));
            self.folder.iter().for_each(RunFolder::abandon);
            return Err(error);
        }
        self.folder.iter().for_each(RunFolder::forget_test);
        let reason = self.train().map_err(|error| self.fail(error))?;
        let model = |stem| self.writer.as_ref().map(|writer| writer.model_path(stem)).filter(|path| path.is_file());
        Ok(Outcome {
            best: self.starting_scores().filter(|_| self.state.is_start_best).or(self.state.best),
            test: None,
            best_model: model(BEST),
            last_model: model(LAST),
            skipped_samples: self.state.skipped,
            learner: self.learner,
            reason,
            progress: self.state.progress,
            loss: self.state.loss,
            metrics: self.state.metrics,
            baselines: self.state.baselines,
        })
    }

    fn train(&mut self) -> Result<StopReason> {
        self.measure_length();
        let by_steps = self.plan.steps.zip(self.data.batches_per_epoch()).map(|(all, each)| all.div_ceil(each.max(1)));
        self.data.plan_epochs(self.plan.epochs.into_iter().chain(by_steps).min().unwrap_or(0));
        self.notify(|hook, run| hook.before_run(run))?;
        if self.state.progress.step == 0 {
            // There is then always a good model to fall back on, and one that cannot be saved shows at once.
            self.save_last()?;
            self.score_start()?;
        } else {
            self.snapshots.untried = Some((self.state.progress.step, self.published_snapshot()?));
        }
        loop {
            match self.take_steps().and_then(|reason| self.close(reason)) {
                Ok(reason) => return self.disband().map(|()| reason),
                Err(error) => self.recover(error)?,
            }
        }
    }

    /// Among workers, each branch here depends only on what they have agreed on.
    fn take_steps(&mut self) -> Result<StopReason> {
        loop {
            self.poll()?;
            if self.requests.evaluation || self.requests.checkpoint || self.stop_reason().is_some() {
                self.settle()?;
            }
            if self.requests.evaluation {
                self.evaluate_as_asked()?;
                if self.is_in_team() {
                    self.poll()?;
                }
            }
            if let Some(reason) = self.stop_reason() {
                return Ok(reason);
            }
            if self.requests.checkpoint {
                self.checkpoint()?;
            }
            self.advance()?;
        }
    }

    fn stop_reason(&self) -> Option<StopReason> {
        let progress = &self.state.progress;
        let completed = self.plan.epochs.is_some_and(|epochs| progress.epoch >= epochs)
            || self.plan.steps.is_some_and(|steps| progress.step >= steps);
        let signal = self.signal().map(StopReason::Signal);
        signal.or(completed.then_some(StopReason::Completed)).or_else(|| self.requests.stop.clone())
    }

    /// The length of the run in steps, if the options and the data give it.
    pub fn planned_steps(&self) -> Option<u64> {
        let by_epochs = self.plan.epochs.zip(self.data.batches_per_epoch());
        by_epochs.map(|(epochs, steps)| epochs.saturating_mul(steps)).into_iter().chain(self.plan.steps).min()
    }

    fn measure_length(&mut self) {
        self.state.progress.total_steps = self.planned_steps();
        self.state.progress.steps_per_epoch = self.data.batches_per_epoch().or(self.state.progress.steps_per_epoch);
    }

    /// Takes one step, or ends the epoch.
    fn advance(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.state.epoch_started, true) {
            self.notify_between_steps(|hook, run| hook.before_epoch(run))?;
        }
        if self.is_in_team() {
            return self.advance_together();
        }
        let epoch = self.data.epoch();
        match self.timed(|timing| &mut timing.data, |run| run.data.next_batch()) {
            Ok(Some(batch)) => self.step(&batch),
            Ok(None) => self.end_epoch(),
            Err(error) => {
                // The model is sound, so unless the loader has moved on, a resume can try this batch again.
                self.has_failed_between_steps = self.data.epoch() == epoch;
                Err(error.into())
            }
        }
    }

    fn step(&mut self, batch: &Batch) -> Result<()> {
        let (step, parts) = (self.begin_step(batch.len())?, self.plan.accumulate);
        let learnt = self.timed(|timing| &mut timing.learning, |run| learn(&mut run.learner, batch, &step, parts))?;
        let stats = learnt.or_else(|divergence| self.diverge(&divergence, step.number))?;
        self.update_average(1)?;
        self.end_step(&stats, batch.len())
    }

    pub fn begin_step(&mut self, samples: usize) -> Result<Step> {
        self.snapshots.published = None;
        self.notify(|hook, run| hook.before_step(run))?;
        Ok(Step::new(self.state.progress.step, self.state.progress.lr, samples))
    }

    pub fn update_average(&mut self, steps: usize) -> Result<()> {
        if let Some(ema) = &mut self.ema {
            ema.update(&mut self.learner, steps)?;
            self.book(|timing| &mut timing.learning);
        }
        Ok(())
    }

    pub fn end_step(&mut self, stats: &L::Stats, samples: usize) -> Result<()> {
        self.snapshots.good = self.snapshots.untried.take().or(self.snapshots.good.take());
        let progress = &mut self.state.progress;
        progress.step += 1;
        progress.step_in_epoch += 1;
        progress.samples += samples as u64;
        self.notify_between_steps(|hook, run| hook.after_step(run, stats, samples))
    }

    pub fn end_epoch(&mut self) -> Result<()> {
        let progress = &mut self.state.progress;
        if progress.step_in_epoch == 0 {
            return Err(Error::Options(format!("the training data gave no batch in epoch {}", progress.epoch + 1)));
        }
        progress.steps_per_epoch.get_or_insert(progress.step_in_epoch);
        progress.epoch += 1;
        progress.step_in_epoch = 0;
        self.state.epoch_started = false;
        self.notify_between_steps(|hook, run| hook.after_epoch(run))
    }

    /// Hands on whatever the background threads have finished.
    fn poll(&mut self) -> Result<()> {
        let checkpoints = self.writer.as_ref().map_or(Ok(Vec::new()), Writer::poll)?;
        self.announce(checkpoints)?;
        if self.is_in_team() {
            return self.agree(false).map(drop);
        }
        self.state.skipped += self.new_skips();
        while let Some(scored) = self.validation.next(Duration::ZERO)? {
            self.receive(scored)?;
        }
        Ok(())
    }

    pub fn new_skips(&mut self) -> u64 {
        self.data.skipped().saturating_sub(std::mem::replace(&mut self.counted_skips, self.data.skipped()))
    }

    /// The checkpoint comes before all that only the end of a run does. A resume with more time or more steps
    /// therefore goes on as if the run had never stopped.
    fn close(&mut self, reason: StopReason) -> Result<StopReason> {
        self.learner.free_workspace();
        self.save_last()?;
        self.await_scores(0, CLOSING_WAIT)?;
        // A lost worker can bring the run here a second time.
        if !std::mem::replace(&mut self.is_closing, true) {
            self.checkpoint()?;
        }
        if self.signal().is_none() {
            self.notify(|hook, run| hook.after_last_step(run))?;
            if self.state.evaluated != Some(self.state.progress.step) {
                self.evaluate()?;
            }
        }
        self.await_scores(0, Duration::MAX)?;
        self.validation.cancel_all();
        self.finish_writing()?;
        let reason = self.signal().map_or(reason, StopReason::Signal);
        self.notify(|hook, run| hook.after_run(run, &reason))?;
        self.warn_if_start_is_unbeaten();
        Ok(reason)
    }
}
