//! The system's allocator, with an error where Rust would abort.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Bytes;

static EXITS: AtomicBool = AtomicBool::new(false);

/// A global allocator for a program that runs the command.
pub struct Allocator;

impl Allocator {
    /// From now on, a failed allocation prints an error and ends the process with code 1. Only a command may ask for
    /// this, since it also ends one that could have gone on without the memory.
    pub fn exit_on_failure() {
        EXITS.store(true, Ordering::Relaxed);
    }
}

fn checked(start: *mut u8, bytes: usize) -> *mut u8 {
    if start.is_null() && EXITS.load(Ordering::Relaxed) {
        // Nothing here may allocate, or wait for a lock that another thread holds.
        let mut line = std::io::Cursor::new([0u8; 200]);
        let advice = "a lower --memory-limit or --batch-size may help";
        let _ = writeln!(line, "error: out of memory: {} more were refused; {advice}", Bytes(bytes));
        // SAFETY: the line has that many bytes, and `_exit` runs no code of this process.
        unsafe {
            libc::write(2, line.get_ref().as_ptr().cast(), line.position() as _);
            libc::_exit(1);
        }
    }
    start
}

// SAFETY: each call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps to the same contract.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(start, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Hands freed memory back to the system. glibc otherwise keeps it for the thread that freed it.
pub fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps glibc from reserving 64 MiB of addresses for each new thread, which `ulimit -v` would count.
pub(super) fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this changes only where later allocations lie.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
