//! Each thread's working memory.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Floats of working memory that each thread has.
pub(crate) const SCRATCH_FLOATS: usize = 96 << 10;

static LINES: AtomicUsize = AtomicUsize::new(0);

/// The working memory that all threads hold now. Each takes its own when it first gets a task.
pub fn scratch_bytes() -> usize {
    LINES.load(Ordering::Relaxed) * size_of::<Line>()
}

thread_local! {
    pub(crate) static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch::new());
}

/// One thread's working memory. Its contents mean nothing at the start of a task.
#[derive(Default)]
pub(crate) struct Scratch {
    lines: Vec<Line>,
    pub(crate) rows: Vec<[usize; 2]>,
    pub(crate) terms: Vec<[usize; 2]>,
    /// The rows that come next, and places to prefetch.
    pub(crate) next_rows: Vec<[usize; 2]>,
    pub(crate) spans: Vec<*const f32>,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

impl Scratch {
    fn new() -> Self {
        let mut scratch = Self::default();
        scratch.at_least(SCRATCH_FLOATS);
        scratch
    }

    /// The start of [`SCRATCH_FLOATS`] aligned floats.
    pub(crate) fn floats(&mut self) -> *mut f32 {
        self.lines.as_mut_ptr().cast()
    }

    /// The start of so many aligned floats. The memory grows the first time, which ends earlier pointers into it.
    pub(crate) fn at_least(&mut self, floats: usize) -> *mut f32 {
        let lines = floats.div_ceil(16);
        if lines > self.lines.len() {
            LINES.fetch_add(lines - self.lines.len(), Ordering::Relaxed);
            self.lines.resize(lines, Line([0.0; 16]));
        }
        self.floats()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        LINES.fetch_sub(self.lines.len(), Ordering::Relaxed);
    }
}
