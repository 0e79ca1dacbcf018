//! Memory that has no name, and so is gone with the last process that holds it.

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};

use super::system::write_zero_at;
use crate::{Error, Result};

/// A multiple of every page size, and of the granularity of Windows' views.
const ALIGNMENT: u64 = 64 << 10;

/// A file in memory, handed out from its start on. Processes that ask for the same sizes get the same regions.
pub(super) struct Memory {
    pub file: File,
    used: u64,
}

impl Memory {
    pub fn new() -> Result<Self> {
        anonymous_file().map(Self::of).map_err(Error::io("create shared memory"))
    }

    pub fn of(file: File) -> Self {
        Self { file, used: 0 }
    }

    pub fn next_region(&mut self, bytes: usize) -> Result<MmapRaw> {
        let (start, bytes) = (self.used, bytes.max(1));
        let end = (start + bytes as u64).next_multiple_of(ALIGNMENT);
        self.used = end + ALIGNMENT;
        // Writing a spare byte grows the file. Setting its length could shrink it under a worker that is further on.
        // The byte lies in no mapped page, since Windows does not promise to keep writes and views coherent.
        let grown = write_zero_at(&self.file, end);
        let mapped = grown.and_then(|()| MmapOptions::new().offset(start).len(bytes).map_raw(&self.file));
        mapped.map_err(Error::io(format!("map {bytes} bytes of shared memory")))
    }
}

#[cfg(target_os = "linux")]
fn anonymous_file() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"onnxfit-workers".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) }),
    }
}

/// On Unix it is unlinked at once. On Windows it is opened with no sharing, so nobody can open it by its name, and the
/// system deletes it with its last handle.
#[cfg(not(target_os = "linux"))]
fn anonymous_file() -> io::Result<File> {
    tempfile::tempfile()
}
