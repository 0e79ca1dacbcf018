//! Each thread's working memory.

use std::cell::RefCell;

/// Floats of working memory that each thread has.
pub(crate) const SCRATCH_FLOATS: usize = 96 << 10;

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
        Self { lines: vec![Line([0.0; 16]); SCRATCH_FLOATS / 16], ..Self::default() }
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
