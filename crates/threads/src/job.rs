//! One job. Each thread starts on its own range of the tasks, which keeps its data in its cache from one job to the
//! next, and then steals from the others.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::nth_part;

/// The bit of `JobSlot::members` that lets workers join. The other bits count those that have.
const OPEN: usize = 1 << (usize::BITS - 1);

pub(crate) type Work<'a> = dyn Fn(Tasks<'_>) + Sync + 'a;

/// A counter on cache lines of its own.
#[repr(align(128))]
#[derive(Default)]
pub(crate) struct Padded(pub AtomicUsize);

impl Padded {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Writes only a change, so that the readers keep the line in their caches.
    pub fn set(&self, value: usize) {
        if self.get() != value {
            self.0.store(value, Ordering::Relaxed);
        }
    }
}

/// The tasks that one thread draws from a job.
pub struct Tasks<'a> {
    count: usize,
    /// For each thread, the next task of its range. Empty if one thread does the whole job.
    cursors: &'a [Padded],
    /// Set by the first thread to find no task left, which spares the others the search.
    is_drained: Option<&'a Padded>,
    /// The ranges that may have tasks left, by their threads modulo the number of those; or else the tasks themselves.
    left: Range<usize>,
}

impl Tasks<'_> {
    pub(crate) fn alone(tasks: Range<usize>) -> Self {
        Self { count: tasks.len(), cursors: &[], is_drained: None, left: tasks }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let Some(is_drained) = self.is_drained else { return self.left.next() };
        let threads = self.cursors.len();
        while !self.left.is_empty() {
            let owner = self.left.start % threads;
            let (cursor, end) = (&self.cursors[owner], nth_part(self.count, threads, owner).end);
            // A range that is used up is only read, which takes its line from nobody.
            if cursor.get() < end
                && let task = cursor.0.fetch_add(1, Ordering::Relaxed)
                && task < end
            {
                return Some(task);
            }
            self.left.start = if is_drained.get() == 1 { self.left.end } else { self.left.start + 1 };
        }
        is_drained.set(1);
        None
    }
}

#[derive(Default)]
struct Job {
    work: Option<&'static Work<'static>>,
    count: usize,
    cursors: Vec<Padded>,
    is_drained: Padded,
}

/// Room for one job at a time.
#[derive(Default)]
pub(crate) struct JobSlot {
    is_taken: AtomicBool,
    /// Written only by the caller that has taken the slot, while no worker is a member.
    job: UnsafeCell<Job>,
    members: Padded,
    /// The threads that the latest job has places for. The others keep their hands off `members`.
    places: Padded,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is the only field that is not `Sync`, and `is_taken` and `members` order its writes and reads.
unsafe impl Sync for JobSlot {}

impl JobSlot {
    /// Runs a job, unless another has the slot. `announce` is called once workers can join.
    pub fn try_run(&self, threads: usize, count: usize, work: &Work<'_>, announce: impl FnOnce()) -> bool {
        if self.is_taken.swap(true, Ordering::Acquire) {
            return false;
        }
        {
            // SAFETY: this thread has the slot, and no worker is a member, since the last job waited for them.
            let job = unsafe { &mut *self.job.get() };
            // SAFETY: the reference is used only by members, and this call waits for them to leave, even after a panic.
            job.work = Some(unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(work) });
            (job.count, job.is_drained) = (count, Padded::default());
            job.cursors.resize_with(threads, Padded::default);
            for (owner, cursor) in job.cursors.iter_mut().enumerate() {
                *cursor.0.get_mut() = nth_part(count, threads, owner).start;
            }
        }
        self.places.set(threads);
        self.members.0.fetch_or(OPEN, Ordering::Release);
        announce();
        // SAFETY: this thread opened the job.
        unsafe { self.work(0) };
        // A worker that the system has not scheduled yet finds the job closed, so nobody waits for it.
        self.members.0.fetch_and(!OPEN, Ordering::Relaxed);
        wait_until(|| self.members.0.load(Ordering::Acquire) == 0, || false);
        let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.is_taken.store(false, Ordering::Release);
        panic.is_none_or(|payload| resume_unwind(payload))
    }

    /// Has worker `thread` join the job, if there is one.
    pub fn help(&self, thread: usize) {
        if thread >= self.places.get() || self.members.get() & OPEN == 0 {
            return;
        }
        // Unlike a compare-and-swap, this need not be tried again when many join at once. If the job has closed
        // meanwhile, the worker is counted for a moment but touches nothing.
        if self.members.0.fetch_add(1, Ordering::Acquire) & OPEN != 0 {
            // SAFETY: this thread has just become a member.
            unsafe { self.work(thread) };
        }
        self.members.0.fetch_sub(1, Ordering::Release);
    }

    /// Runs tasks until none is left, if the job has a place for `thread`.
    ///
    /// # Safety
    /// The caller is a member of the job, or is the thread that opened it.
    unsafe fn work(&self, thread: usize) {
        // SAFETY: the job is not written, and its closure stays alive, until all members have left.
        let Job { work, count, cursors, is_drained } = unsafe { &*self.job.get() };
        let Some(work) = work.filter(|_| thread < cursors.len()) else { return };
        let tasks =
            Tasks { count: *count, cursors, is_drained: Some(is_drained), left: thread..thread + cursors.len() };
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(tasks))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

/// Spins, giving way to other threads now and then, and parks when `should_park` says so.
pub(crate) fn wait_until(is_ready: impl Fn() -> bool, should_park: impl Fn() -> bool) {
    loop {
        for _ in 0..128 {
            if is_ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if should_park() { thread::park() } else { thread::yield_now() }
    }
}
