//! The persistent thread pool. A job is a count of tasks; each thread starts on its own run of them, which keeps
//! its data in its cache from one job to the next, and then helps the others.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::buffer::Shared;
use crate::{GRAIN, Isa};

/// Floats of working memory that each thread has.
pub(crate) const SCRATCH_FLOATS: usize = 96 << 10;
/// How long an idle worker polls before it sleeps: longer than the gap between two steps.
const POLLING: Duration = Duration::from_micros(300);
/// The bit of `Board::gate` that lets workers join. The other bits count those that have.
const OPEN: usize = 1 << (usize::BITS - 1);

/// One thread's working memory. Its contents mean nothing at the start of a task.
pub(crate) struct Scratch {
    lines: Vec<Line>,
    pub(crate) rows: Vec<[usize; 2]>,
    pub(crate) terms: Vec<[usize; 2]>,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

impl Scratch {
    fn new() -> Self {
        Self { lines: vec![Line([0.0; 16]); SCRATCH_FLOATS / 16], rows: Vec::new(), terms: Vec::new() }
    }

    /// The start of [`SCRATCH_FLOATS`] aligned floats.
    pub(crate) fn floats(&mut self) -> *mut f32 {
        self.lines.as_mut_ptr().cast()
    }

    /// The start of so many aligned floats. The memory grows the first time, which ends earlier pointers into it.
    pub(crate) fn at_least(&mut self, floats: usize) -> *mut f32 {
        self.lines.resize(self.lines.len().max(floats.div_ceil(16)), Line([0.0; 16]));
        self.floats()
    }
}

type Task<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

#[repr(align(128))]
#[derive(Default)]
struct Padded(AtomicUsize);

struct Board {
    /// The tasks and their count. Written only while the gate is shut and no worker is inside.
    job: UnsafeCell<(&'static Task<'static>, usize)>,
    /// For each thread, the next task of its run.
    cursors: Vec<Padded>,
    gate: Padded,
    generation: Padded,
    stop: AtomicBool,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

// SAFETY: `job` is the only field that is not `Sync`, and the gate orders its writes and reads.
unsafe impl Sync for Board {}

impl Board {
    /// Runs tasks until none is left.
    ///
    /// # Safety
    /// The caller is inside the gate, or is the thread that opened it.
    unsafe fn work(&self, thread: usize, scratch: &mut Scratch) {
        // SAFETY: the job is not written, and its closure stays alive, until everyone has left.
        let (task, count) = unsafe { *self.job.get() };
        let threads = self.cursors.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let end = share(count, threads, owner).end;
                loop {
                    let index = self.cursors[owner].0.fetch_add(1, Ordering::Relaxed);
                    if index >= end {
                        break;
                    }
                    task(index, scratch);
                }
            }
        }));
        if let Err(payload) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }

    fn serve(&self, thread: usize) {
        let (mut scratch, mut seen) = (Scratch::new(), 0);
        let _flush = FlushDenormals::new();
        while !self.stop.load(Ordering::Acquire) {
            let idle = Instant::now();
            wait_until(|| self.generation.0.load(Ordering::Acquire) != seen, || idle.elapsed() > POLLING);
            seen = self.generation.0.load(Ordering::Acquire);
            let join = |gate| (gate & OPEN != 0).then_some(gate + 1);
            if self.gate.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, join).is_ok() {
                // SAFETY: this thread has just passed the gate.
                unsafe { self.work(thread, &mut scratch) };
                self.gate.0.fetch_sub(1, Ordering::Release);
            }
        }
    }
}

/// Polls, giving way to other threads now and then, and parks when `tired` says so.
fn wait_until(ready: impl Fn() -> bool, tired: impl Fn() -> bool) {
    loop {
        for _ in 0..128 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if tired() { thread::park() } else { thread::yield_now() }
    }
}

/// The threads and the instruction set that kernels run on.
pub struct Cpu {
    isa: Isa,
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Cpu {
    /// Starts `threads - 1` workers. The thread that calls a kernel is the last.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        let board = Arc::new(Board {
            job: UnsafeCell::new((&|_, _| (), 0)),
            cursors: (0..threads.max(1)).map(|_| Padded::default()).collect(),
            gate: Padded::default(),
            generation: Padded::default(),
            stop: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut cpu = Self { isa, board, workers: Vec::new(), scratch: Scratch::new() };
        for index in 1..threads {
            let board = cpu.board.clone();
            cpu.workers
                .push(thread::Builder::new().name(format!("onnxfit-{index}")).spawn(move || board.serve(index))?);
        }
        Ok(cpu)
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Sets each element of `out` to a function of its index.
    pub fn fill<T: Copy + Send>(&mut self, out: &mut [T], element: impl Fn(usize) -> T + Sync) {
        let out = Shared::new(out);
        self.run_ranges(out.len(), GRAIN, |range, _| {
            // SAFETY: the ranges are disjoint.
            unsafe { out.part(range.clone()) }.iter_mut().zip(range).for_each(|(out, index)| *out = element(index));
        });
    }

    /// Runs `task` once for each index below `count`, and returns when all are done.
    pub(crate) fn run(&mut self, count: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_erased(count, &task);
    }

    /// Runs `task` on consecutive ranges of `0..len`, each `grain` long but the last.
    pub(crate) fn run_ranges(&mut self, len: usize, grain: usize, task: impl Fn(Range<usize>, &mut Scratch) + Sync) {
        let grain = grain.max(1);
        self.run(len.div_ceil(grain), |index, scratch| task(index * grain..len.min((index + 1) * grain), scratch));
    }

    /// As [`Self::run_ranges`], but each thread starts where it would have ended. After a pass over the same data, that
    /// is the part which is still in its cache.
    pub(crate) fn run_ranges_backwards(&mut self, len: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
        let (count, threads) = (len.div_ceil(grain), self.threads());
        self.run(count, |index, _| {
            let own = share(count, threads, ((index + 1) * threads - 1) / count);
            let index = own.end - 1 - (index - own.start);
            task(index * grain..len.min((index + 1) * grain));
        });
    }

    fn run_erased(&mut self, count: usize, task: &Task<'_>) {
        let _flush = FlushDenormals::new();
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|index| task(index, &mut self.scratch));
        }
        let board = &*self.board;
        // SAFETY: no worker is inside, since the last job waited for them. The lifetime is a lie that ends with
        // this call, which shuts the gate and waits for the workers to leave, even after a panic.
        unsafe { *board.job.get() = (std::mem::transmute::<&Task<'_>, &'static Task<'static>>(task), count) };
        for (owner, cursor) in board.cursors.iter().enumerate() {
            cursor.0.store(share(count, board.cursors.len(), owner).start, Ordering::Relaxed);
        }
        board.gate.0.store(OPEN, Ordering::Release);
        board.generation.0.fetch_add(1, Ordering::Release);
        self.workers.iter().take(count - 1).for_each(|worker| worker.thread().unpark());
        // SAFETY: this thread opened the gate.
        unsafe { board.work(0, &mut self.scratch) };
        // A worker that the system has not scheduled yet finds the gate shut, so nobody waits for it.
        board.gate.0.fetch_and(!OPEN, Ordering::Relaxed);
        wait_until(|| board.gate.0.load(Ordering::Acquire) == 0, || false);
        let panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        self.board.stop.store(true, Ordering::Release);
        self.board.generation.0.fetch_add(1, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is no error to report.
            let _ = worker.join();
        }
    }
}

/// The `index`th of `parts` nearly equal ranges that cover `0..len`.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// While it lives, this thread treats subnormal floats as zero. The momentum of a dead unit decays into that
/// range, where x86 arithmetic is a hundred times slower.
struct FlushDenormals {
    #[cfg(target_arch = "x86_64")]
    saved: u32,
}

#[cfg(target_arch = "x86_64")]
impl FlushDenormals {
    fn new() -> Self {
        const FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO: u32 = 1 << 15 | 1 << 6;
        let mut saved = 0u32;
        // SAFETY: stores the control register into a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut saved, options(nostack)) };
        Self::set(saved | FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO);
        Self { saved }
    }

    fn set(control: u32) {
        // SAFETY: only kernels run under the changed mode, and no float decides an address or a length in them.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushDenormals {
    fn drop(&mut self) {
        Self::set(self.saved);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushDenormals {
    fn new() -> Self {
        Self {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(threads: usize) -> Cpu {
        Cpu::new(Isa::available()[0], threads).unwrap()
    }

    #[test]
    fn every_task_runs_once() {
        for threads in 1..=4 {
            let mut cpu = cpu(threads);
            for count in (0..40).cycle().take(2000) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                cpu.run(count, |index, _| _ = runs[index].fetch_add(1, Ordering::Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut cpu = cpu(3);
        assert!(catch_unwind(AssertUnwindSafe(|| cpu.run(9, |index, _| assert_ne!(index, 7)))).is_err());
        let sum = AtomicUsize::new(0);
        cpu.run(5, |index, _| _ = sum.fetch_add(index, Ordering::Relaxed));
        assert_eq!(sum.into_inner(), 10);
    }

    #[test]
    fn the_callers_float_mode_is_restored() {
        cpu(1).run(1, |_, _| ());
        assert!(std::hint::black_box(f32::MIN_POSITIVE) / 2.0 > 0.0);
    }
}
