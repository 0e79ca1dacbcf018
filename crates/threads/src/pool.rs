//! The workers, and how they hear of jobs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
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
    workers: RwLock<Vec<Worker>>,
}

#[derive(Clone)]
pub(crate) struct Worker {
    pub thread: Thread,
    /// Set from before it parks until it has seen a job. Only such a worker need be woken.
    is_asleep: Arc<AtomicBool>,
}

impl Worker {
    fn is_asleep(&self) -> bool {
        self.is_asleep.load(Ordering::SeqCst)
    }
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    /// A forked child has its parent's pool but none of its threads, so it starts its own.
    process: u32,
}

impl Pool {
    pub fn of_process() -> Arc<Self> {
        let (mut current, process) = (POOL.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
        current.upgrade().filter(|pool| pool.process == process).unwrap_or_else(|| {
            let pool = Arc::new(Self { shared: Arc::default(), process });
            *current = Arc::downgrade(&pool);
            pool
        })
    }

    /// The first `count` workers, which are started if need be.
    pub fn workers(&self, count: usize) -> std::io::Result<Arc<[Worker]>> {
        let mut workers = self.shared.workers.write().unwrap_or_else(PoisonError::into_inner);
        for number in workers.len() + 1..=count {
            let (shared, builder) = (self.shared.clone(), thread::Builder::new().name(format!("onnxfit-{number}")));
            let is_asleep = Arc::<AtomicBool>::default();
            let own = is_asleep.clone();
            workers.push(Worker {
                thread: builder.spawn(move || shared.serve(number, &own))?.thread().clone(),
                is_asleep,
            });
        }
        Ok(workers[..count].into())
    }

    /// Runs a job with the help of these workers, unless there is no room for another.
    pub fn run(&self, workers: &[Worker], count: usize, work: &Work<'_>) -> bool {
        let helpers = &workers[..workers.len().min(count - 1)];
        let announce = || {
            self.shared.wanted.set(workers.len());
            self.shared.generation.0.fetch_add(1, Ordering::SeqCst);
            // Waking takes a system call, so the workers form a binary tree, in which one that wakes calls its children.
            for (worker, number) in helpers.iter().zip(1usize..) {
                if worker.is_asleep() && (number == 1 || !helpers[number / 2 - 1].is_asleep()) {
                    worker.thread.unpark();
                }
            }
        };
        self.shared.jobs.iter().any(|slot| slot.try_run(helpers.len() + 1, count, work, announce))
    }
}

impl Shared {
    fn serve(&self, thread: usize, is_asleep: &AtomicBool) {
        let (mut seen, mut last_needed) = (0, Instant::now());
        // `stop` is set before the generation moves, so it is read after that.
        while !self.stop.load(Ordering::Acquire) {
            let has_news = || self.generation.0.load(Ordering::SeqCst) != seen;
            // It looks for news once more after it has said that it sleeps, so that no job finds it awake and leaves it so.
            wait_until(has_news, || last_needed.elapsed() > SPINNING && is_asleep.swap(true, Ordering::SeqCst));
            if is_asleep.load(Ordering::Relaxed) {
                is_asleep.store(false, Ordering::SeqCst);
                self.wake_children(thread);
            }
            seen = self.generation.0.load(Ordering::Acquire);
            self.jobs.iter().for_each(|slot| slot.help(thread));
            if thread <= self.wanted.get() {
                last_needed = Instant::now();
            }
        }
    }

    fn wake_children(&self, thread: usize) {
        let workers = self.workers.read().unwrap_or_else(PoisonError::into_inner);
        let children = workers.iter().take(self.wanted.get()).skip(2 * thread - 1).take(2);
        children.filter(|child| child.is_asleep()).for_each(|child| child.thread.unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A forked child has none of the workers, and may have inherited the lock as one of them held it.
        if self.process == std::process::id() {
            self.shared.stop.store(true, Ordering::Release);
            self.shared.generation.0.fetch_add(1, Ordering::SeqCst);
            let workers = self.shared.workers.read().unwrap_or_else(PoisonError::into_inner);
            workers.iter().for_each(|worker| worker.thread.unpark());
        }
    }
}
