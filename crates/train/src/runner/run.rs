//! The training loop.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use onnxfit_data::{Batch, Loader, LoaderState};
use serde::{Deserialize, Serialize};

use super::team::Team;
use super::validation::{MAX_PENDING, Scored, Validation};
use super::{Best, Outcome, Plan, Runner};
use crate::ema::Ema;
use crate::hook::Requests;
use crate::learner::{Divergence, learn};
use crate::store::{BEST, LAST, Writer};
use crate::{
    Context, Error, Evaluation, Goal, Hook, Learner, Metrics, Progress, Result, RunFolder, Step, StopReason, Timing,
};

/// How often a wait for scores looks for a signal. The scores themselves end the wait at once.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);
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
    pub best: Option<Best>,
    /// The bad samples that were skipped, by all workers.
    pub skipped: u64,
}

/// A run under way.
pub(super) struct Run<L: Learner> {
    pub learner: L,
    pub data: Loader,
    pub hooks: Vec<Box<dyn Hook<L>>>,
    pub plan: Plan,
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
    is_closing: bool,
    /// Whether the training data or a hook has failed at a place that a resume can start from.
    has_failed_between_steps: bool,
    /// A snapshot of the current step, for all who need one before the next.
    pub published: Option<Arc<L::Snapshot>>,
    /// The step of the last model on disk, if this process wrote it.
    last_saved: Option<u64>,
    /// The last model and its step, until a step from its weights has given a finite loss.
    untried: Option<(u64, Arc<L::Snapshot>)>,
    /// The latest that passed that test. Weights can be finite and still give NaN.
    good: Option<(u64, Arc<L::Snapshot>)>,
    goal: (String, Goal),
    clock: Instant,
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
            published: None,
            last_saved: None,
            untried: None,
            good: None,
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
        let reason = self.train().map_err(|error| self.fail(error))?;
        let model = |stem| self.writer.as_ref().map(|writer| writer.model_path(stem)).filter(|path| path.is_file());
        Ok(Outcome {
            best_model: model(BEST),
            last_model: model(LAST),
            skipped_samples: self.state.skipped,
            learner: self.learner,
            reason,
            progress: self.state.progress,
            loss: self.state.loss,
            metrics: self.state.metrics,
            best: self.state.best,
        })
    }

    fn train(&mut self) -> Result<StopReason> {
        self.measure_length();
        self.notify(|hook, run| hook.before_run(run))?;
        if self.state.progress.step == 0 {
            // There is then always a good model to fall back on, and one that cannot be saved shows at once.
            self.save_last()?;
        } else {
            self.untried = Some((self.state.progress.step, self.published_snapshot()?));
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
    fn planned_steps(&self) -> Option<u64> {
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
        self.update_average(1);
        self.end_step(&stats, batch.len())
    }

    pub fn begin_step(&mut self, samples: usize) -> Result<Step> {
        self.published = None;
        self.notify(|hook, run| hook.before_step(run))?;
        Ok(Step::new(self.state.progress.step, self.state.progress.lr, samples))
    }

    pub fn update_average(&mut self, steps: usize) {
        if let Some(ema) = &mut self.ema {
            ema.update(&mut self.learner, steps);
            self.book(|timing| &mut timing.learning);
        }
    }

    pub fn end_step(&mut self, stats: &L::Stats, samples: usize) -> Result<()> {
        self.good = self.untried.take().or(self.good.take());
        let progress = &mut self.state.progress;
        progress.step += 1;
        progress.step_in_epoch += 1;
        progress.samples += samples as u64;
        self.notify_between_steps(|hook, run| hook.after_step(run, stats, samples))
    }

    /// Ends the run, at the step with this index.
    pub fn diverge<T>(&mut self, divergence: &Divergence, index: u64) -> Result<T> {
        if index == 0 {
            let cause = format!("{divergence}. Nothing is trained yet, so the model or the data is the cause");
            return Err(Error::NonFinite { step: 1, cause });
        }
        if self.untried.is_some()
            && let Some((step, snapshot)) = self.good.take()
        {
            self.write_last(step, snapshot)?;
        }
        Err(self.diverged(index + 1, divergence.to_string()))
    }

    /// Keeps bad weights out of models and checkpoints. A bad gradient can make them while the loss is still finite.
    fn check_weights(&mut self) -> Result<()> {
        let mut finite = true;
        let mut check = |values: &mut [f32]| finite &= values.iter().fold(true, |all, x| all & x.is_finite());
        self.learner.visit_parameters(&mut check);
        if let Some(team) = &self.team {
            (team.replica)(&mut self.learner).running_averages().into_iter().for_each(check);
        }
        if finite { Ok(()) } else { Err(self.diverged(self.state.progress.step, "some weights are not finite".into())) }
    }

    fn diverged(&self, step: u64, cause: String) -> Error {
        let kept = self.writer.as_ref().map_or(String::new(), |writer| {
            let from = self.last_saved.map_or(String::new(), |step| format!(", from step {step}"));
            format!("; {} keeps the last good model{from}", writer.model_path(LAST).display())
        });
        Error::NonFinite { step, cause: format!("{cause}. Try a new run with a lower learning rate{kept}") }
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

    pub fn finish_writing(&mut self) -> Result<()> {
        let finish = |run: &mut Self| run.writer.as_ref().map_or(Ok(Vec::new()), Writer::finish);
        let checkpoints = self.timed(|timing| &mut timing.saving, finish)?;
        self.announce(checkpoints)
    }

    fn announce(&mut self, checkpoints: Vec<PathBuf>) -> Result<()> {
        checkpoints.iter().try_for_each(|path| self.notify_between_steps(|hook, run| hook.on_checkpoint(run, path)))
    }

    /// If a signal comes first, the request stays, and goes into the checkpoint.
    fn evaluate_as_asked(&mut self) -> Result<()> {
        if self.state.evaluated != Some(self.state.progress.step) {
            if !self.await_scores(if self.is_steered() { 0 } else { MAX_PENDING - 1 }, Duration::MAX)? {
                return Ok(());
            }
            self.notify(|hook, run| hook.before_evaluation(run))?;
            self.evaluate()?;
        }
        self.requests.evaluation = false;
        Ok(())
    }

    fn evaluate(&mut self) -> Result<()> {
        let step = self.state.progress.step;
        let snapshot = self.timed(|timing| &mut timing.evaluation, Self::published_snapshot)?;
        self.state.evaluated = Some(step);
        self.save_last()?;
        if self.validation.has_sets() { self.validation.submit(step, snapshot) } else { Ok(()) }
    }

    /// Waits until at most `pending` evaluations are left. Returns false if a signal or the time-out came first.
    fn await_scores(&mut self, pending: usize, timeout: Duration) -> Result<bool> {
        let (start, mut is_late) = (Instant::now(), false);
        while self.validation.pending.len() > pending {
            if self.signal().is_some() || is_late {
                return Ok(false);
            }
            self.timed(|timing| &mut timing.evaluation, |run| run.validation.has_scores(SIGNAL_CHECK))?;
            is_late = start.elapsed() > timeout;
            if self.is_in_team() {
                is_late = self.agree(is_late)?;
            } else if let Some(scored) = self.validation.next(Duration::ZERO)? {
                self.receive(scored)?;
            }
        }
        Ok(true)
    }

    pub fn receive(&mut self, Scored { step, snapshot, scores }: Scored<L::Snapshot>) -> Result<()> {
        let (metric, goal) = &self.goal;
        self.state.metrics = scores.iter().map(|score| (score.dataset.clone(), score.metrics.clone())).collect();
        let on_first_set =
            |sets: &[(String, Metrics)], name: &str| sets.first().and_then(|(_, metrics)| metrics.get(name));
        let value = on_first_set(&self.state.metrics, metric).unwrap_or(f64::NAN);
        let loss = on_first_set(&self.state.metrics, "loss");
        let is_best = match &self.state.best {
            // Outputs that are NaN still have an accuracy.
            _ if loss.is_some_and(f64::is_nan) => false,
            // On a small set, accuracy reaches its top long before the model stops improving.
            Some(best) if best.value == value => {
                loss.is_some_and(|loss| Goal::Lower.improves(loss, on_first_set(&best.metrics, "loss")))
            }
            best => goal.improves(value, best.as_ref().map(|best| best.value)),
        };
        if is_best {
            self.state.best = Some(Best { step, metric: metric.clone(), value, metrics: self.state.metrics.clone() });
            self.save_best(snapshot)?;
        }
        let evaluation = Evaluation { step, scores, is_best };
        self.notify_between_steps(|hook, run| hook.on_evaluation(run, &evaluation))
    }

    /// The model as users get it: the moving average, if there is one.
    pub fn published_snapshot(&mut self) -> Result<Arc<L::Snapshot>> {
        if let Some(snapshot) = &self.published {
            return Ok(snapshot.clone());
        }
        // Bad initial weights are left to the first step, which can say where they are.
        if self.state.progress.step > 0 {
            self.check_weights()?;
        }
        let snapshot = match &mut self.ema {
            Some(ema) => ema.snapshot(&mut self.learner)?,
            None => self.learner.snapshot()?,
        };
        Ok(self.published.insert(Arc::new(snapshot)).clone())
    }

    pub fn save_last(&mut self) -> Result<()> {
        let step = self.state.progress.step;
        if self.writer.is_none() || self.last_saved == Some(step) {
            return Ok(());
        }
        let snapshot = self.timed(|timing| &mut timing.saving, Self::published_snapshot)?;
        self.untried = Some((step, snapshot.clone()));
        self.write_last(step, snapshot)
    }

    /// With no validation set, it is the best model too, once training has begun.
    fn write_last(&mut self, step: u64, snapshot: Arc<L::Snapshot>) -> Result<()> {
        self.last_saved = Some(step);
        if !self.validation.has_sets() && self.state.progress.step > 0 {
            self.save_best(snapshot.clone())?;
        }
        self.writer.as_mut().map_or(Ok(()), |writer| writer.save_model(LAST, snapshot))
    }

    fn save_best(&mut self, snapshot: Arc<L::Snapshot>) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), |writer| writer.save_model(BEST, snapshot))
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
        Ok(reason)
    }

    /// Saves what can be saved. The first error is the one to report, so later ones are only warnings.
    fn fail(&mut self, error: Error) -> Error {
        let warn = |result: Result<()>| {
            if let Err(later) = result
                && later.to_string() != error.to_string()
            {
                tracing::warn!("{later}");
            }
        };
        let is_sound = self.validation.has_failed || self.has_failed_between_steps;
        let saved = self.leave_team(&error).and_then(|is_teams_error| {
            let can_resume = (is_sound || is_teams_error) && self.state.progress.step > 0;
            // At a run's end, its last checkpoint has been taken already.
            if can_resume && !self.is_closing {
                self.checkpoint()?;
            }
            Ok(can_resume)
        });
        let is_saved = matches!(saved, Ok(true));
        warn(saved.map(drop));
        if matches!(error, Error::NonFinite { .. }) {
            // A snapshot from before the divergence may be the best model.
            warn(self.await_scores(0, Duration::MAX).map(drop));
        }
        self.validation.cancel_all();
        let written = self.finish_writing();
        if is_saved && written.is_ok() {
            self.say_how_to_go_on(&error);
        }
        warn(written);
        warn(self.notify(|hook, run| {
            warn(hook.on_error(run, &error));
            Ok(())
        }));
        if self.state.progress.step == 0 && error.is_bad_input() {
            self.folder.iter().for_each(RunFolder::abandon);
        }
        error
    }

    fn say_how_to_go_on(&self, error: &Error) {
        let Some(folder) = self.folder.as_ref().map(|folder| folder.path().display()) else { return };
        let advice = match error {
            Error::Data(onnxfit_data::Error::Input { .. }) | Error::Worker { is_bad_input: true, .. } => {
                " --on-bad-sample skip"
            }
            Error::Data(onnxfit_data::Error::Io { .. }) => ", once the data can be read as before",
            _ => return,
        };
        tracing::info!("the run is saved; to go on, give the same command with --out {folder} --resume{advice}");
    }

    /// As [`notify`](Self::notify), but all hooks hear of the event even if one fails, as one that prints does once its
    /// terminal is closed. A checkpoint can then keep the steps so far.
    fn notify_between_steps(
        &mut self,
        mut event: impl FnMut(&mut dyn Hook<L>, &mut Context<'_, L>) -> Result<()>,
    ) -> Result<()> {
        let mut first = Ok(());
        let later = self.notify(|hook, run| {
            first = std::mem::replace(&mut first, Ok(())).and(event(hook, run));
            Ok(())
        });
        first.and(later).inspect_err(|_| self.has_failed_between_steps = true)
    }

    fn notify(&mut self, mut event: impl FnMut(&mut dyn Hook<L>, &mut Context<'_, L>) -> Result<()>) -> Result<()> {
        let mut run = Context {
            learner: &mut self.learner,
            progress: &mut self.state.progress,
            requests: &mut self.requests,
            folder: self.folder.as_ref().map(RunFolder::path),
            worker: self.plan.worker,
        };
        self.hooks.iter_mut().try_for_each(|hook| event(hook.as_mut(), &mut run))?;
        if let Some(report) = run.requests.loss.take() {
            self.state.loss = Some(report.loss);
            let outcomes = Vec::from_iter(self.hooks.iter_mut().map(|hook| hook.on_loss(&mut run, &report)));
            return outcomes.into_iter().collect();
        }
        Ok(())
    }

    /// Books the time that `work` takes to `account`, and the time since the last booking to `other`.
    pub fn timed<T>(&mut self, account: fn(&mut Timing) -> &mut f64, work: impl FnOnce(&mut Self) -> T) -> T {
        self.book(|timing| &mut timing.other);
        let result = work(self);
        self.book(account);
        result
    }

    fn book(&mut self, account: fn(&mut Timing) -> &mut f64) {
        let now = Instant::now();
        *account(&mut self.state.progress.timing) += (now - std::mem::replace(&mut self.clock, now)).as_secs_f64();
    }
}
