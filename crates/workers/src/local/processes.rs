//! Starting workers, and making sure that none outlives the main one.
//!
//! A worker inherits two files: the shared memory, and the reading end of a pipe that is never written. The pipe
//! closes when the main process ends, whatever ends it.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::mem::ManuallyDrop;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use super::system;
use crate::group::Rank;
use crate::{Error, Launcher, Result};

/// A worker's index, the number of workers, and the descriptor or handle and the identity of each inherited file.
const WORKER_ENV: &str = "ONNXFIT_WORKER";

/// The processes of workers 1 and up. Dropping this ends them.
pub(super) struct Children {
    processes: Vec<Child>,
    _lifeline: PipeWriter,
}

impl Children {
    pub fn start(count: usize, launcher: &Launcher, memory: &File) -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(Error::io("create a pipe"))?;
        let lifeline = File::from(system::Owned::from(reader));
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
        worker_env += &format!(" {} {}", system::number(file), system::identity(file)?);
    }
    let mut command = launcher.command()?;
    command.env(WORKER_ENV, worker_env).stdin(Stdio::null()).stdout(Stdio::null());
    system::spawn(command, files)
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
        [index, count, memory, memory_id, lifeline, lifeline_id] if index < count => {
            let rank = Rank { index: index as usize, count: count as usize };
            let (memory, mut lifeline) = (inherited(memory, memory_id)?, inherited(lifeline, lifeline_id)?);
            thread::Builder::new().name("onnxfit-lifeline".into()).spawn(move || {
                let _ = io::copy(&mut lifeline, &mut io::sink());
                system::exit_at_once();
            })?;
            Ok(Some((rank, memory)))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    };
    accept().map_err(Error::io(format!("join the workers that {WORKER_ENV} names")))
}

fn inherited(number: u64, identity: u64) -> io::Result<File> {
    // SAFETY: it is closed only if it proves to be the file that the main worker left open for this call, which happens
    // once.
    let file = ManuallyDrop::new(unsafe { system::adopt(number) }?);
    if system::identity(&file)? != identity {
        return Err(io::Error::other("this process did not inherit their files"));
    }
    Ok(ManuallyDrop::into_inner(file))
}
