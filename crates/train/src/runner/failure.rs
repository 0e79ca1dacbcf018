//! Divergence and other failures, and what is saved of a run that meets one.

use std::time::Duration;

use super::run::Run;
use crate::learner::{Divergence, are_finite};
use crate::store::LAST;
use crate::{Error, Learner, Result, RunFolder};

impl<L: Learner> Run<L> {
    /// Ends the run, at the step with this index.
    pub fn diverge<T>(&mut self, divergence: &Divergence, index: u64) -> Result<T> {
        if index == 0 {
            let cause = format!("{divergence}. Nothing is trained yet, so the model or the data is the cause");
            return Err(Error::NonFinite { step: 1, cause });
        }
        if self.snapshots.untried.is_some()
            && let Some((step, snapshot)) = self.snapshots.good.take()
        {
            self.write_last(step, snapshot)?;
        }
        Err(self.diverged(index + 1, divergence.to_string()))
    }

    /// Keeps bad weights out of models and checkpoints. A bad gradient can make them while the loss is still finite.
    pub fn check_weights(&mut self) -> Result<()> {
        let mut finite = self.learner.has_finite_weights()?;
        if let Some(team) = &self.team {
            finite &= (team.replica)(&mut self.learner).running_averages().iter().all(|values| are_finite(values));
        }
        if finite { Ok(()) } else { Err(self.diverged(self.state.progress.step, "some weights are not finite".into())) }
    }

    fn diverged(&self, step: u64, cause: String) -> Error {
        let kept = self.writer.as_ref().map_or(String::new(), |writer| {
            let from = self.snapshots.last_saved.map_or(String::new(), |step| format!(", from step {step}"));
            format!("; {} keeps the last good model{from}", writer.model_path(LAST).display())
        });
        Error::NonFinite { step, cause: format!("{cause}. Try a new run with a lower learning rate{kept}") }
    }

    /// Saves what can be saved. The first error is the one to report, so later ones are only warnings.
    pub fn fail(&mut self, error: Error) -> Error {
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
}
