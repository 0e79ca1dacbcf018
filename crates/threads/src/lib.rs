//! The one pool of compute threads that a process has, for kernels and for scoring.
//!
//! A job is a count of tasks. Its caller always works on it, and idle workers join in, so a job never waits for
//! another: a training step and a background evaluation simply share the workers.

#![allow(unsafe_code)]

mod cores;
mod job;
mod pool;
mod recording;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

pub use cores::physical_cores;
pub use job::Tasks;
use pool::{Pool, Worker};
use recording::Recording;
pub use recording::Stretch;

/// The use of some of the pool's threads. They end when the last such handle is dropped.
#[derive(Clone)]
pub struct Threads {
    pool: Arc<Pool>,
    workers: Arc<[Worker]>,
    recording: Option<Arc<Recording>>,
}

impl Threads {
    /// Grows the pool to `count - 1` workers if it has fewer. The thread that calls [`run`](Self::run) is the last.
    pub fn new(count: usize) -> std::io::Result<Self> {
        let pool = Pool::of_process();
        Ok(Self { workers: pool.workers(count.saturating_sub(1))?, pool, recording: None })
    }

    /// Stands for `count` threads, but runs every task on the caller's and [times it](Self::take_recording).
    pub fn recorded(count: usize) -> Self {
        Self { pool: Pool::of_process(), workers: Arc::new([]), recording: Some(Arc::new(Recording::new(count))) }
    }

    /// Ends a stretch of the recording, if there is one.
    pub fn mark(&self) {
        if let Some(recording) = &self.recording {
            recording.mark();
        }
    }

    /// The stretches that have ended since the last call.
    pub fn take_recording(&self) -> Vec<Stretch> {
        self.recording.as_ref().map_or(Vec::new(), |recording| recording.take())
    }

    /// The number of threads, the caller's included.
    pub fn count(&self) -> usize {
        self.recording.as_ref().map_or(self.workers.len() + 1, |recording| recording.threads)
    }

    /// Shares out the tasks `0..count`, and returns when all are done. Each thread that takes part calls `work` once,
    /// which must do every task that it draws.
    pub fn run(&self, count: usize, work: &(dyn Fn(Tasks<'_>) + Sync)) {
        if let Some(recording) = &self.recording {
            recording.run(count, work);
        } else if count <= 1 || self.workers.is_empty() || !self.pool.run(&self.workers, count, work) {
            work(Tasks::alone(0..count));
        }
    }

    /// The results of `task(0..count)`, in order. Each thread reuses one scratch value for all its tasks.
    pub fn map<S: Default, T: Send>(&self, count: usize, task: impl Fn(&mut S, usize) -> T + Sync) -> Vec<T> {
        let all = Mutex::new(Vec::with_capacity(count));
        self.run(count, &|tasks| {
            let mut scratch = S::default();
            let own = Vec::from_iter(tasks.map(|index| (index, task(&mut scratch, index))));
            all.lock().unwrap_or_else(PoisonError::into_inner).extend(own);
        });
        let mut all = all.into_inner().unwrap_or_else(PoisonError::into_inner);
        all.sort_by_key(|&(index, _)| index);
        all.into_iter().map(|(_, result)| result).collect()
    }
}

/// The `index`th of `parts` nearly equal ranges that cover `0..len`.
#[inline]
pub fn nth_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::thread;

    use super::*;

    #[test]
    fn every_task_runs_once_whoever_else_uses_the_pool() {
        // More callers than the pool has room for jobs.
        thread::scope(|scope| {
            for threads in (1..=4).cycle().take(7) {
                scope.spawn(move || {
                    let threads = Threads::new(threads).unwrap();
                    for count in (0..40).cycle().take(800) {
                        assert_eq!(threads.map(count, |(), index| index), Vec::from_iter(0..count));
                    }
                });
            }
        });
    }

    #[test]
    fn handles_share_their_workers_and_keep_to_their_count() {
        let [two, four] = [2, 4].map(|count| Threads::new(count).unwrap());
        assert_eq!(two.workers[0].thread.id(), four.workers[0].thread.id());
        for _ in 0..50 {
            four.run(64, &|tasks| tasks.for_each(drop));
            let used = two.map(64, |(), _| thread::current().id());
            assert!(HashSet::<_>::from_iter(used).len() <= 2);
        }
    }

    #[test]
    fn a_recording_has_each_task_of_each_job() {
        let threads = Threads::recorded(64);
        assert_eq!((threads.count(), threads.map(3, |(), index| index)), (64, vec![0, 1, 2]));
        threads.map(5, |(), _| ());
        threads.mark();
        threads.mark();
        let tasks = |stretch: Stretch| Vec::from_iter(stretch.jobs.iter().map(Vec::len));
        assert_eq!(Vec::from_iter(threads.take_recording().into_iter().map(tasks)), [vec![3, 5], vec![]]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let threads = Threads::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| threads.map(9, |(), index| assert_ne!(index, 7)))).is_err());
        assert_eq!(threads.map(3, |(), index| index), [0, 1, 2]);
    }
}
