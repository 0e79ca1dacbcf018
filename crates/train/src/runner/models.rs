//! The snapshots that a run holds, and writing them as its last and its best model.

use std::path::PathBuf;
use std::sync::Arc;

use super::run::Run;
use crate::store::{BEST, LAST, Writer};
use crate::{Learner, Result};

pub(super) struct Snapshots<S> {
    /// That of the current step, for all who need one before the next.
    pub published: Option<Arc<S>>,
    /// The step of the last model on disk, if this process wrote it.
    pub last_saved: Option<u64>,
    /// The last model and its step, until a step from its weights has given a finite loss.
    pub untried: Option<(u64, Arc<S>)>,
    /// The latest last model from whose weights a step has given a finite loss. Finite weights can still give NaN, so a
    /// run that diverges falls back on this one.
    pub good: Option<(u64, Arc<S>)>,
    /// The best model, if checkpoints store its trained weights and not a copy of its file.
    pub best: Option<Arc<S>>,
}

impl<S> Default for Snapshots<S> {
    fn default() -> Self {
        Self { published: None, last_saved: None, untried: None, good: None, best: None }
    }
}

impl<L: Learner> Run<L> {
    /// The model as users get it: the moving average, if there is one.
    pub fn published_snapshot(&mut self) -> Result<Arc<L::Snapshot>> {
        if let Some(snapshot) = &self.snapshots.published {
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
        Ok(self.snapshots.published.insert(Arc::new(snapshot)).clone())
    }

    pub fn save_last(&mut self) -> Result<()> {
        let step = self.state.progress.step;
        if self.writer.is_none() || self.snapshots.last_saved == Some(step) {
            return Ok(());
        }
        let snapshot = self.timed(|timing| &mut timing.saving, Self::published_snapshot)?;
        self.snapshots.untried = Some((step, snapshot.clone()));
        self.write_last(step, snapshot)
    }

    /// With no validation set, it is the best model too, once training has begun.
    pub fn write_last(&mut self, step: u64, snapshot: Arc<L::Snapshot>) -> Result<()> {
        self.snapshots.last_saved = Some(step);
        if !self.validation.has_sets() && self.state.progress.step > 0 {
            self.save_best(snapshot.clone())?;
        }
        self.writer.as_mut().map_or(Ok(()), |writer| writer.save_model(LAST, snapshot))
    }

    pub fn save_best(&mut self, snapshot: Arc<L::Snapshot>) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        self.snapshots.best = self.learner.has_frozen_weights().then(|| snapshot.clone());
        writer.save_model(BEST, snapshot)
    }

    pub fn finish_writing(&mut self) -> Result<()> {
        let finish = |run: &mut Self| run.writer.as_ref().map_or(Ok(Vec::new()), Writer::finish);
        let checkpoints = self.timed(|timing| &mut timing.saving, finish)?;
        self.announce(checkpoints)
    }

    pub fn announce(&mut self, checkpoints: Vec<PathBuf>) -> Result<()> {
        checkpoints.iter().try_for_each(|path| self.notify_between_steps(|hook, run| hook.on_checkpoint(run, path)))
    }
}
