//! What of a run goes into a checkpoint, and how it comes back.

use std::collections::BTreeMap;
use std::sync::Arc;

use onnxfit_data::LoaderState;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::baselines::START;
use super::run::{Run, State};
use crate::store::{BEST, Checkpoint, Contents, Part, Writer};
use crate::{Error, Learner, Result, Snapshot, StopReason, Tensors};

const WEIGHTS: &str = "weights";
const OPTIMIZER: &str = "optimizer";
const EMA: &str = "ema";
const BEST_WEIGHTS: &str = "best-weights";

/// The contents of `state.json`.
#[derive(Serialize, Deserialize)]
struct Saved {
    run: State,
    loader: LoaderState,
    validation: Vec<(String, LoaderState)>,
    hooks: BTreeMap<String, Value>,
    /// The step of each snapshot that is yet to be scored, and the part that holds it.
    pending: Vec<(u64, String)>,
    /// The part that holds the best model's trained weights. With none, its file is in the checkpoint, if there is one.
    #[serde(default)]
    best: Option<String>,
    evaluation_due: bool,
    stopped_early: bool,
    has_ema: bool,
    machine: String,
    workers: usize,
}

fn weights_of(snapshot: Arc<impl Snapshot>) -> Part {
    Box::new(move || snapshot.weights())
}

impl<L: Learner> Run<L> {
    pub(super) fn checkpoint(&mut self) -> Result<()> {
        if self.writer.is_some() {
            // A resume would only repeat a divergence, so what the checkpoint holds must be a model too.
            self.save_last()?;
            // One at a time: each holds a copy of the weights and of the optimizer's state.
            if self.writer.as_ref().is_some_and(Writer::has_checkpoint_under_way) {
                self.finish_writing()?;
            }
            let contents = self.timed(|timing| &mut timing.saving, Self::gather)?;
            let keep = self.plan.keep_checkpoints;
            self.writer.as_mut().map_or(Ok(()), |writer| writer.save_checkpoint(contents, keep))?;
        }
        self.requests.checkpoint = false;
        Ok(())
    }

    fn gather(&mut self) -> Result<Contents> {
        let has_ema = self.ema.as_ref().is_some_and(|ema| ema.is_started());
        let published = self.published_snapshot()?;
        let published_part = if has_ema { EMA } else { WEIGHTS };
        let optimizer = self.learner.optimizer_state()?;
        let mut parts: Vec<(String, Part)> = vec![(OPTIMIZER.into(), Box::new(|| Ok(optimizer)))];
        if has_ema {
            parts.push((WEIGHTS.into(), weights_of(Arc::new(self.learner.snapshot()?))));
        }
        parts.push((published_part.into(), weights_of(published.clone())));
        // A snapshot is stored once, however many roles it has.
        let mut stored = vec![(published, published_part.to_owned())];
        let mut part_of = |snapshot: &Arc<L::Snapshot>, name: String| {
            if let Some((_, part)) = stored.iter().find(|(other, _)| Arc::ptr_eq(other, snapshot)) {
                return part.clone();
            }
            parts.push((name.clone(), weights_of(snapshot.clone())));
            stored.push((snapshot.clone(), name.clone()));
            name
        };
        let pending = self.validation.pending.iter();
        let name = |step: u64| if step == START { "pending-start".into() } else { format!("pending-{step}") };
        let pending = pending.map(|(step, snapshot)| (*step, part_of(snapshot, name(*step)))).collect();
        let best = self.snapshots.best.as_ref().map(|snapshot| part_of(snapshot, BEST_WEIGHTS.into()));
        let copies_best_file = best.is_none();
        let hooks = self.hooks.iter_mut().map(|hook| Ok((hook.name().to_owned(), hook.state()?)));
        let saved = Saved {
            hooks: hooks.collect::<Result<_>>()?,
            run: self.state.clone(),
            loader: self.resume_point.clone().unwrap_or_else(|| self.data.state()),
            validation: self.validation.origins.clone(),
            evaluation_due: self.requests.evaluation,
            stopped_early: self.requests.stop == Some(StopReason::EarlyStopping),
            machine: self.learner.machine(),
            workers: self.worker_count(),
            pending,
            best,
            has_ema,
        };
        Ok(Contents { step: self.state.progress.step, state: serde_json::to_value(saved)?, parts, copies_best_file })
    }

    /// Goes on from the folder's newest sound checkpoint, if it has one.
    pub(super) fn resume(&mut self) -> Result<()> {
        let Some(folder) = self.folder.as_ref().filter(|folder| !folder.is_new()) else { return Ok(()) };
        let root = folder.path().to_owned();
        let Some(checkpoint) = Checkpoint::newest_sound(&root)? else {
            tracing::warn!("{} has no checkpoint, so the run starts over", root.display());
            return folder.record_settings();
        };
        let saved: Saved = checkpoint.state()?;
        let (old_machine, old_workers) = (saved.machine.clone(), saved.workers);
        self.restore(saved, |part| checkpoint.tensors(part))?;
        self.folder.iter().try_for_each(|folder| folder.record_settings())?;
        match self.snapshots.best.clone() {
            Some(best) => self.save_best(best)?,
            None => checkpoint.restore_best_model(&root, &format!("{BEST}.{}", L::EXTENSION))?,
        }
        tracing::info!("resuming from step {}", self.state.progress.step);
        let (machine, workers) = (self.learner.machine(), self.worker_count());
        if machine != old_machine {
            tracing::warn!("the run moved from {old_machine} to {machine}, so the result's bits will differ");
        } else if workers != old_workers {
            tracing::warn!("the run moved from {old_workers} to {workers} workers, so the result's bits will differ");
        }
        Ok(())
    }

    /// Gives the other workers a checkpoint of the main one's run, by way of memory. They need no run folder.
    pub(super) fn hand_over(&mut self) -> Result<()> {
        if self.plan.worker == 0 {
            let Contents { state, parts, .. } = self.gather()?;
            let names = Vec::from_iter(parts.iter().map(|(name, _)| name.clone()));
            self.workers().send((state.to_string(), names))?;
            return parts.into_iter().try_for_each(|(_, part)| self.workers().send_tensors(&Vec::from_iter(part()?)));
        }
        let (state, names): (String, Vec<String>) = self.workers().receive()?;
        let mut parts = BTreeMap::new();
        for name in names {
            parts.insert(name, Tensors::from_iter(self.workers().receive_tensors()?));
        }
        let part = |name: &str| parts.get(name).cloned().ok_or_else(|| Error::other(format!("`{name}` did not come")));
        self.restore(serde_json::from_str(&state)?, part)
    }

    fn restore(&mut self, mut saved: Saved, tensors: impl Fn(&str) -> Result<Tensors>) -> Result<()> {
        self.data.load_state(&saved.loader)?;
        self.validation.check_unchanged(&saved.validation)?;
        // Each set of weights passes through the learner, which alone knows how to pack it; its own come last.
        for (step, part) in &saved.pending {
            self.learner.load_weights(tensors(part)?)?;
            self.validation.submit(*step, Arc::new(self.learner.snapshot()?))?;
        }
        if let Some(part) = saved.best.as_ref().filter(|_| self.writer.is_some()) {
            self.learner.load_weights(tensors(part)?)?;
            self.snapshots.best = Some(Arc::new(self.learner.snapshot()?));
        }
        if let Some(ema) = self.ema.as_mut().filter(|_| saved.has_ema) {
            self.learner.load_weights(tensors(EMA)?)?;
            ema.copy_from(&mut self.learner)?;
        }
        self.learner.load_weights(tensors(WEIGHTS)?)?;
        self.learner.load_optimizer_state(tensors(OPTIMIZER)?)?;
        for hook in &mut self.hooks {
            if let Some(state) = saved.hooks.remove(hook.name()).filter(|state| !state.is_null()) {
                hook.load_state(state)?;
            }
        }
        self.state = saved.run;
        self.counted_skips = self.data.skipped();
        self.state.skipped = self.state.skipped.max(self.counted_skips);
        self.requests.evaluation = saved.evaluation_due;
        self.requests.stop = saved.stopped_early.then_some(StopReason::EarlyStopping);
        Ok(())
    }
}
