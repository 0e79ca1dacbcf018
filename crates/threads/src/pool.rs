//! The workers, and how they hear of jobs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::job::{JobSlot, Padded, Work, wait_until};

/// How long an idle worker spins before it sleeps: longer than the gap between two steps.
const SPINNING: Duration = Duration::from_micros(300);
/// The most jobs that workers help with at once. The caller of any further one works alone.
const JOBS: usize = 4;

static POOL: Mutex<Weak<Pool>> = Mutex::new(Weak::new());

#[derive(Default)]
struct Shared {
    jobs: [JobSlot; JOBS],
    /// Counts the jobs that have been opened.
    generation: Padded,
    /// The workers of the latest job. Workers beyond those go to sleep, however many jobs there are.
    wanted: Padded,
    stop: AtomicBool,
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Mutex<Vec<Thread>>,
    /// A forked child has its parent's pool but none of its threads, so it starts its own.
    process: u32,
}

impl Pool {
    pub fn of_process() -> Arc<Self> {
        let (mut current, process) = (POOL.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
        current.upgrade().filter(|pool| pool.process == process).unwrap_or_else(|| {
            let pool = Arc::new(Self { shared: Arc::default(), workers: Mutex::default(), process });
            *current = Arc::downgrade(&pool);
            pool
        })
    }

    /// The first `count` workers, which are started if need be.
    pub fn workers(&self, count: usize) -> std::io::Result<Arc<[Thread]>> {
        let mut workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        for number in workers.len() + 1..=count {
            let (shared, builder) = (self.shared.clone(), thread::Builder::new().name(format!("onnxfit-{number}")));
            workers.push(builder.spawn(move || shared.serve(number))?.thread().clone());
        }
        Ok(workers[..count].into())
    }

    /// Runs a job with the help of these workers, unless there is no room for another.
    pub fn run(&self, workers: &[Thread], count: usize, work: &Work<'_>) -> bool {
        let announce = || {
            // Written only if it changes, so that the workers keep the line in their caches.
            if self.shared.wanted.0.load(Ordering::Relaxed) != workers.len() {
                self.shared.wanted.0.store(workers.len(), Ordering::Relaxed);
            }
            self.shared.generation.0.fetch_add(1, Ordering::Release);
            workers.iter().take(count - 1).for_each(Thread::unpark);
        };
        self.shared.jobs.iter().any(|slot| slot.try_run(workers.len() + 1, count, work, announce))
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let (mut seen, mut last_needed) = (0, Instant::now());
        // `stop` is set before the generation moves, so it is read after that.
        while !self.stop.load(Ordering::Acquire) {
            let has_news = || self.generation.0.load(Ordering::Acquire) != seen;
            wait_until(has_news, || last_needed.elapsed() > SPINNING);
            seen = self.generation.0.load(Ordering::Acquire);
            self.jobs.iter().for_each(|slot| slot.help(thread));
            if thread <= self.wanted.0.load(Ordering::Relaxed) {
                last_needed = Instant::now();
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.shared.generation.0.fetch_add(1, Ordering::Release);
        self.workers.get_mut().unwrap_or_else(PoisonError::into_inner).iter().for_each(Thread::unpark);
    }
}
