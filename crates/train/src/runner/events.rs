//! Telling the hooks of events, and booking where the time goes.

use std::time::Instant;

use super::run::Run;
use crate::{Context, Hook, Learner, Result, RunFolder, Timing};

impl<L: Learner> Run<L> {
    /// As [`notify`](Self::notify), but all hooks hear of the event even if one fails, as one that prints does once its
    /// terminal is closed. A checkpoint can then keep the steps so far.
    pub fn notify_between_steps(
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

    pub fn notify(&mut self, mut event: impl FnMut(&mut dyn Hook<L>, &mut Context<'_, L>) -> Result<()>) -> Result<()> {
        let mut run = Context {
            learner: &mut self.learner,
            progress: &mut self.state.progress,
            requests: &mut self.requests,
            folder: self.folder.as_ref().map(RunFolder::path),
            worker: self.plan.worker,
            baselines: &self.state.baselines,
            is_start_best: self.state.is_start_best,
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

    pub fn book(&mut self, account: fn(&mut Timing) -> &mut f64) {
        let now = Instant::now();
        *account(&mut self.state.progress.timing) += (now - std::mem::replace(&mut self.clock, now)).as_secs_f64();
    }
}
