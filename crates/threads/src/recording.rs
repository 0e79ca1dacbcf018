//! Timing each task of work that is cut up for many threads but runs on one, to model a machine that is not at hand.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::Tasks;
use crate::job::Work;

/// What was done between two [marks](crate::Threads::mark).
#[derive(Clone, Debug, Default)]
pub struct Stretch {
    /// The time outside jobs.
    pub serial: Duration,
    /// The time of each task of each job. A job starts once the one before it is done.
    pub jobs: Vec<Vec<Duration>>,
}

pub(crate) struct Recording {
    pub threads: usize,
    state: Mutex<State>,
}

struct State {
    done: Vec<Stretch>,
    current: Stretch,
    /// When the present serial part began.
    since: Duration,
}

/// The thread's CPU time, since other processes may take the core in the middle of any long task.
#[cfg(unix)]
fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(not(unix))]
fn now() -> Duration {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed()
}

impl Recording {
    pub fn new(threads: usize) -> Self {
        Self { threads, state: Mutex::new(State { done: Vec::new(), current: Stretch::default(), since: now() }) }
    }

    /// Ends the present serial part, and begins another after `change`.
    fn between<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let serial = now().saturating_sub(state.since);
        state.current.serial += serial;
        let result = change(&mut state);
        state.since = now();
        result
    }

    pub fn run(&self, count: usize, work: &Work<'_>) {
        self.between(|state| {
            let mut start = now();
            let time = |task| {
                work(Tasks::alone(task..task + 1));
                let end = now();
                end - std::mem::replace(&mut start, end)
            };
            state.current.jobs.push((0..count).map(time).collect());
        });
    }

    pub fn mark(&self) {
        self.between(|state| state.done.push(std::mem::take(&mut state.current)));
    }

    pub fn take(&self) -> Vec<Stretch> {
        self.between(|state| {
            state.current = Stretch::default();
            std::mem::take(&mut state.done)
        })
    }
}
