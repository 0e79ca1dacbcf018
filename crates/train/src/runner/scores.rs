//! Asking for evaluations, and picking the best model from their scores.

use std::time::{Duration, Instant};

use super::Best;
use super::baselines::START;
use super::run::Run;
use super::validation::{MAX_PENDING, Scored};
use crate::{Evaluation, Goal, Learner, Metrics, Result};

/// How often a wait for scores looks for a signal. The scores themselves end the wait at once.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

/// Values this close, relative to their size, are the same sum in another order.
const TIE: f64 = 1e-14;

impl Best {
    pub(super) fn loss(&self) -> Option<f64> {
        self.metrics.first()?.1.get("loss")
    }

    pub(super) fn beats(&self, other: Option<&Self>, goal: Goal) -> bool {
        match other {
            // Outputs that are NaN still have an accuracy.
            _ if self.loss().is_some_and(f64::is_nan) => false,
            // On a small set, accuracy reaches its top long before the model stops improving.
            Some(other) if (self.value - other.value).abs() <= TIE * other.value.abs() => {
                self.loss().is_some_and(|loss| Goal::Lower.improves(loss, other.loss()))
            }
            _ => goal.improves(self.value, other.map(|other| other.value)),
        }
    }
}

impl<L: Learner> Run<L> {
    /// If a signal comes first, the request stays, and goes into the checkpoint.
    pub fn evaluate_as_asked(&mut self) -> Result<()> {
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

    pub fn evaluate(&mut self) -> Result<()> {
        let step = self.state.progress.step;
        let snapshot = self.timed(|timing| &mut timing.evaluation, Self::published_snapshot)?;
        self.state.evaluated = Some(step);
        self.save_last()?;
        if self.validation.has_sets() { self.validation.submit(step, snapshot) } else { Ok(()) }
    }

    /// Waits until at most `pending` evaluations are left. Returns false if a signal or the time-out came first.
    pub fn await_scores(&mut self, pending: usize, timeout: Duration) -> Result<bool> {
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

    /// The model of this step, with the value that would pick it.
    pub fn contender(&self, step: u64, metrics: Vec<(String, Metrics)>) -> Best {
        let metric = self.goal.0.clone();
        let value = metrics.first().and_then(|(_, metrics)| metrics.get(&metric)).unwrap_or(f64::NAN);
        Best { step, metric, value, metrics }
    }

    pub fn receive(&mut self, Scored { step, snapshot, scores }: Scored<L::Snapshot>) -> Result<()> {
        self.note_baselines(&scores, step == START)?;
        if step == START {
            return self.receive_start(snapshot, &scores);
        }
        self.state.metrics = scores.iter().map(|score| (score.dataset.clone(), score.metrics.clone())).collect();
        let own = self.contender(step, self.state.metrics.clone());
        let is_best = own.beats(self.state.best.as_ref(), self.goal.1);
        if is_best {
            self.state.is_start_best &= !self.displaces_start(&own);
            self.state.best = Some(own);
            if !self.state.is_start_best {
                self.save_best(snapshot)?;
            }
        }
        let evaluation = Evaluation { step, scores, is_best };
        self.notify_between_steps(|hook, run| hook.on_evaluation(run, &evaluation))
    }
}
