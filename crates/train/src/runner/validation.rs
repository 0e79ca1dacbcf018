//! Scoring snapshots in the background.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use onnxfit_data::{Fingerprint, Loader, LoaderState};

use super::baselines::START;
use crate::learner::merge_all;
use crate::{AsyncEvaluator, Cancellation, Error, EvaluatorError, Result, Score, Snapshot, Statistics, Workers};

/// One snapshot is being scored and one may wait. More would only cost memory.
pub(super) const MAX_PENDING: usize = 2;

type Scores<S> = Vec<Score<<S as Snapshot>::Stats>>;

/// A snapshot with its scores.
pub(super) struct Scored<S: Snapshot> {
    pub step: u64,
    pub snapshot: Arc<S>,
    pub scores: Scores<S>,
}

/// The validation sets, and the snapshots whose scores have not been taken yet.
pub(super) struct Validation<S: Snapshot> {
    pool: AsyncEvaluator<u64, Result<Scores<S>>>,
    sets: Arc<Mutex<Vec<(String, Loader)>>>,
    /// Each set as it was given. A checkpoint keeps this for its fingerprint.
    pub origins: Vec<(String, LoaderState)>,
    pub fingerprints: Vec<Fingerprint>,
    /// The samples of all sets that know their length.
    pub samples: u64,
    /// Oldest first, with their steps.
    pub pending: VecDeque<(u64, Arc<S>)>,
    /// The scores of the oldest, once they have left the pool.
    oldest: Option<Scores<S>>,
    /// Whether this worker scores only its share of each set.
    is_split: bool,
    /// Whether scoring has failed. The snapshot then stays pending, so that a resume scores it again.
    pub has_failed: bool,
}

impl<S: Snapshot> Validation<S> {
    pub fn new(sets: Vec<(String, Loader)>) -> Result<Self> {
        let pool = AsyncEvaluator::new(1, MAX_PENDING)?;
        let origins = sets.iter().map(|(name, data)| (name.clone(), data.state())).collect();
        let fingerprints = sets.iter().map(|(_, data)| data.fingerprint().clone()).collect();
        let samples = sets.iter().filter_map(|(_, data)| data.samples_per_epoch()).sum();
        let sets = Arc::new(Mutex::new(sets));
        let (pending, oldest, is_split, has_failed) = Default::default();
        Ok(Self { pool, origins, fingerprints, samples, sets, pending, oldest, is_split, has_failed })
    }

    /// Scores only the share of worker `index` of `count` from now on, starting again on all that is pending.
    pub fn split(&mut self, index: usize, count: usize) -> Result<()> {
        let pending = self.pending.clone();
        self.cancel_all();
        self.is_split = count > 1;
        for (_, data) in self.sets.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            data.set_worker(index, count)?;
        }
        pending.into_iter().try_for_each(|(step, snapshot)| self.submit(step, snapshot))
    }

    pub fn has_sets(&self) -> bool {
        !self.origins.is_empty()
    }

    /// Refuses sets other than a checkpoint's, since their scores could not be compared with its best one.
    pub fn check_unchanged(&self, stored: &[(String, LoaderState)]) -> Result<()> {
        let [old, new] = [stored, &self.origins[..]].map(|sets| Vec::from_iter(sets.iter().map(|(name, _)| name)));
        if old != new {
            return Err(Error::input(format!("cannot resume: the validation sets were {old:?} and are now {new:?}")));
        }
        let mut sets = self.sets.lock().unwrap_or_else(PoisonError::into_inner);
        sets.iter_mut().zip(stored).try_for_each(|((name, data), (_, state))| {
            data.load_state(state).map_err(|error| Error::input(format!("validation set `{name}`: {error}")))
        })
    }

    pub fn submit(&mut self, step: u64, snapshot: Arc<S>) -> Result<()> {
        self.pending.push_back((step, snapshot.clone()));
        let (sets, is_split) = (self.sets.clone(), self.is_split);
        Ok(self.pool.submit(step, move |cancellation| {
            let mut sets = sets.lock().unwrap_or_else(PoisonError::into_inner);
            let scored = |(name, data): &mut (String, Loader)| {
                let stats = score(&*snapshot, name, data, cancellation)?;
                if !is_split {
                    return finished(name.clone(), stats);
                }
                let (metrics, details, constant) = Default::default();
                Ok(Score { dataset: name.clone(), stats, metrics, details, constant })
            };
            sets.iter_mut().map(scored).collect()
        })?)
    }

    /// Whether this worker has scored the oldest pending snapshot, or does so within `timeout`.
    pub fn has_scores(&mut self, timeout: Duration) -> Result<bool> {
        // The starting model's scores wait for the first evaluation. Timing must not decide where bad data stops a run.
        let is_due = |step: &u64| *step != START || self.pending.len() > 1;
        if let (Some((step, _)), None) = (self.pending.front(), &self.oldest)
            && (!timeout.is_zero() || (is_due(step) && self.pool.is_done(step)))
        {
            match self.pool.wait(step, Some(timeout)) {
                Err(EvaluatorError::TimedOut(_)) => {}
                result => {
                    self.has_failed = !matches!(result, Ok(Ok(_)));
                    self.oldest = Some(result??);
                }
            }
        }
        Ok(self.oldest.is_some())
    }

    /// Merges the workers' scores of the oldest pending snapshot, in their order. All must have theirs.
    pub fn merge(&mut self, workers: &mut Workers) -> Result<()> {
        let merged = |Score { dataset, stats, .. }: Score<S::Stats>| {
            let stats = merge_all(workers.exchange(stats)?).expect("there is at least one worker");
            finished(dataset, stats)
        };
        let merge = |scores: Scores<S>| scores.into_iter().map(merged).collect::<Result<_>>();
        if self.is_split {
            self.oldest = self.oldest.take().map(merge).transpose()?;
        }
        Ok(())
    }

    /// The oldest pending snapshot, if its scores come within `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Scored<S>>> {
        self.has_scores(timeout)?;
        let Some(scores) = self.oldest.take() else { return Ok(None) };
        Ok(self.pending.pop_front().map(|(step, snapshot)| Scored { step, snapshot, scores }))
    }

    pub fn cancel_all(&mut self) {
        self.oldest = None;
        for (step, _) in self.pending.drain(..).rev() {
            self.pool.cancel(&step);
        }
    }
}

fn finished<S: Statistics>(dataset: String, mut stats: S) -> Result<Score<S>> {
    stats.finish()?;
    Ok(Score { dataset, metrics: stats.metrics(), details: stats.details(), constant: stats.constant(), stats })
}

fn score<S: Snapshot>(snapshot: &S, dataset: &str, data: &mut Loader, cancellation: &Cancellation) -> Result<S::Stats> {
    // Always the same epoch, so that a score does not depend on how many came before it.
    data.start_epoch(0);
    let mut failure = None;
    let stats = {
        let wanted = data.batches().take_while(|_| !cancellation.is_cancelled());
        let sound = wanted.map_while(|batch| batch.map_err(|error| failure = Some(error)).ok());
        snapshot.score(dataset, &mut sound.filter(|share| !share.is_empty()).fuse())
    };
    if let Some(error) = failure {
        return Err(error.into());
    }
    if cancellation.is_cancelled() {
        return Err(Error::other("the evaluation was cancelled"));
    }
    stats
}
