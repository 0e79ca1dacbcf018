//! Handing open files to a new process, on Unix.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

pub type Owned = std::os::fd::OwnedFd;

/// What a process that inherits the file knows it by.
pub fn number(file: &File) -> u64 {
    file.as_raw_fd() as u64
}

/// What tells the file from another that has its number by chance.
pub fn identity(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.ino())
}

/// Starts a process that inherits these files.
pub fn spawn(mut command: Command, files: [&File; 2]) -> io::Result<Child> {
    // In a process group of its own, a worker leaves Ctrl-C to the main one, which stops them all between two steps.
    command.process_group(0);
    let descriptors = files.map(File::as_raw_fd);
    // SAFETY: the closure only calls `fcntl`, which is safe between fork and exec.
    unsafe { command.pre_exec(move || descriptors.into_iter().try_for_each(|file| set_flags(file, 0))) };
    command.spawn()
}

/// The open file with this number, which the processes that this one starts then do not inherit.
///
/// # Safety
/// The file must not be dropped if anything else owns it.
pub unsafe fn adopt(number: u64) -> io::Result<File> {
    let descriptor = RawFd::try_from(number).map_err(io::Error::other)?;
    set_flags(descriptor, libc::FD_CLOEXEC)?;
    // SAFETY: the descriptor is open, and the caller answers for its ownership.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

fn set_flags(descriptor: RawFd, flags: libc::c_int) -> io::Result<()> {
    // SAFETY: the call touches no memory, and fails for a descriptor that is not open.
    if unsafe { libc::fcntl(descriptor, libc::F_SETFD, flags) } == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

pub fn write_zero_at(file: &File, offset: u64) -> io::Result<()> {
    file.write_all_at(&[0], offset)
}

pub fn exit_at_once() {
    // SAFETY: `_exit` runs no code of this process, so it does not matter what the other threads do.
    unsafe { libc::_exit(1) }
}
