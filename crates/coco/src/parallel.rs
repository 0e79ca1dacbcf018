//! A parallel map over borrowed data.

use std::num::NonZero;
use std::thread;

use onnxfit_threads::Threads;

const MAX_THREADS: usize = 256;

/// As many as are wanted, or else one for each core.
pub(crate) fn thread_count(wanted: Option<NonZero<usize>>) -> usize {
    wanted.or_else(|| thread::available_parallelism().ok()).map_or(1, |threads| threads.get().min(MAX_THREADS))
}

/// Returns `job(0..count)` in order. Each thread reuses one scratch value for all its jobs.
pub(crate) fn map<S: Default, T: Send>(
    threads: usize,
    count: usize,
    job: impl Fn(&mut S, usize) -> T + Sync,
) -> Vec<T> {
    match Threads::new(threads.min(count)) {
        Ok(threads) => threads.map(count, job),
        // A system that refuses threads leaves the work to the caller.
        Err(_) => (0..count).scan(S::default(), |scratch, index| Some(job(scratch, index))).collect(),
    }
}
