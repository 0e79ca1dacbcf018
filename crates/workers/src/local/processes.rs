//! Starting workers, and making sure that none outlives the main one.
//!
//! A worker inherits two files: the shared memory, and the reading end of a pipe that is never written. The pipe
//! closes when the main process ends, whatever ends it.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use crate::group::Rank;
use crate::{Error, Launcher, Result};

/// A worker's index, the number of workers, and the descriptor and inode of each inherited file.
const WORKER_ENV: &str = "ONNXFIT_WORKER";

/// The processes of workers 1 and up. Dropping this ends them.
pub(super) struct Children {
    processes: Vec<Child>,
    _lifeline: PipeWriter,
}

impl Children {
    pub fn start(count: usize, launcher: &Launcher, memory: &File) -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(Error::io("create a pipe"))?;
        let lifeline = File::from(OwnedFd::from(reader));
        let mut children = Self { processes: Vec::new(), _lifeline: writer };
        for index in 1..count {
            let started = start_one(Rank { index, count }, launcher, [memory, &lifeline]);
            children.processes.push(started.map_err(Error::io(format!("start worker {index}")))?);
        }
        Ok(children)
    }

    /// An error that names the first worker that has ended, if any has.
    pub fn find_dead(&mut self) -> Option<Error> {
        self.processes.iter_mut().zip(1..).find_map(|(child, index)| {
            Some(Error::Died { index, process: child.id(), status: child.try_wait().ok()?? })
        })
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        // They hold nothing that is worth keeping. These calls fail only for one that is gone already.
        self.processes.iter_mut().for_each(|child| drop(child.kill()));
        self.processes.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn start_one(rank: Rank, launcher: &Launcher, files: [&File; 2]) -> io::Result<Child> {
    let mut worker_env = format!("{} {}", rank.index, rank.count);
    for file in files {
        worker_env += &format!(" {} {}", file.as_raw_fd(), file.metadata()?.ino());
    }
    let mut command = launcher.command()?;
    // In a process group of its own, a worker leaves Ctrl-C to the main one, which stops them all between two steps.
    command.env(WORKER_ENV, worker_env).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
    let descriptors = files.map(File::as_raw_fd);
    // SAFETY: the closure only calls `fcntl`, which is safe between fork and exec.
    unsafe { command.pre_exec(move || descriptors.into_iter().try_for_each(|file| set_flags(file, 0))) };
    command.spawn()
}

fn set_flags(descriptor: RawFd, flags: libc::c_int) -> io::Result<()> {
    // SAFETY: the call touches no memory, and fails for a descriptor that is not open.
    if unsafe { libc::fcntl(descriptor, libc::F_SETFD, flags) } == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// If this process was started as a worker: its rank and the shared memory. It then ends when the main one does.
pub(super) fn read_worker_env() -> Result<Option<(Rank, File)>> {
    static IS_ACCEPTED: AtomicBool = AtomicBool::new(false);
    let Ok(worker_env) = env::var(WORKER_ENV) else { return Ok(None) };
    if IS_ACCEPTED.swap(true, Ordering::Relaxed) {
        return Err(Error::Unsupported("a worker cannot start workers of its own"));
    }
    let numbers: Vec<u64> = worker_env.split(' ').map_while(|number| number.parse().ok()).collect();
    let accept = || match numbers[..] {
        [index, count, memory, memory_inode, lifeline, lifeline_inode] if index < count => {
            let rank = Rank { index: index as usize, count: count as usize };
            let (memory, mut lifeline) = (inherited(memory, memory_inode)?, inherited(lifeline, lifeline_inode)?);
            thread::Builder::new().name("onnxfit-lifeline".into()).spawn(move || {
                let _ = io::copy(&mut lifeline, &mut io::sink());
                // SAFETY: `_exit` runs no code of this process, so it does not matter what the other threads do.
                unsafe { libc::_exit(1) }
            })?;
            Ok(Some((rank, memory)))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    };
    accept().map_err(Error::io(format!("join the workers that {WORKER_ENV} names")))
}

fn inherited(descriptor: u64, inode: u64) -> io::Result<File> {
    let descriptor = RawFd::try_from(descriptor).map_err(io::Error::other)?;
    // This also keeps the file from the processes that this one starts.
    set_flags(descriptor, libc::FD_CLOEXEC)?;
    // SAFETY: the descriptor is open. It is closed only if it proves to be the file that the main worker left open for
    // this call, which happens once.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    if file.metadata()?.ino() != inode {
        return Err(io::Error::other("this process did not inherit their files"));
    }
    Ok(ManuallyDrop::into_inner(file))
}
