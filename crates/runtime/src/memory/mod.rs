//! How much memory the process may take, and how its sessions share that.

mod allocator;
mod budget;
mod system;

use std::fmt;

use onnxfit_error::Error;
pub use onnxfit_schedule::Footprint;

pub use allocator::{Allocator, release_free_pages};
pub use budget::{Arena, MemoryBudget, Reservation};
pub use system::{addressable_bytes, available_bytes, count_device_bytes, resident_bytes};

/// What a process holds differs from one start to the next, as its loader has or has not read a batch ahead. A refusal
/// asks for this much more than it measured, so that the figure it names is enough.
const REFUSAL_MARGIN_BYTES: usize = 8 << 20;

/// The most memory that some processes, with equal shares, may take together.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    /// `None` is whatever is [available](available_bytes) at the time.
    pub bytes: Option<usize>,
    /// This one included.
    pub processes: usize,
    /// What an error says would help.
    pub advice: &'static str,
}

impl MemoryLimit {
    /// What this process may take.
    pub fn share(&self) -> usize {
        match self.bytes {
            Some(bytes) => bytes / self.processes,
            None => (available_bytes() / self.processes).min(addressable_bytes()),
        }
    }

    /// The error for a process that needs so many bytes, which `detail` may explain.
    pub fn refusal(&self, bytes: usize, detail: &str) -> Error {
        let bytes = bytes.saturating_add(REFUSAL_MARGIN_BYTES);
        let (need, limit) = (bytes.saturating_mul(self.processes), self.share() * self.processes);
        let workers = if self.processes > 1 { format!(" for {} workers", self.processes) } else { String::new() };
        let (need, limit, advice) = (Bytes(need), Bytes(limit), self.advice);
        Error::input(format!("this needs {need} of memory{workers}{detail}, but the limit is {limit}; {advice}"))
    }
}

/// A size in a message, rounded up to whole MiB.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MiB", self.0.div_ceil(1 << 20))
    }
}
