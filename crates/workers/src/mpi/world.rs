//! Collectives over `MPI_COMM_WORLD`. All are non-blocking ones, so that waiting can be given up.

use std::ffi::c_int;
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use super::library::{AllToAll, Api};
use crate::group::{Rank, Transport};
use crate::parts::{add_in_order, chunks, copy_in, copy_out, segment};
use crate::wait::Wait;
use crate::{Error, Result};

/// The floats that are summed in one round.
const CHUNK: usize = 1 << 22;

pub(super) struct World<H: Copy> {
    api: Api<H>,
    pub rank: Rank,
    /// MPI works only on these two, since it may go on using what an abandoned request was given.
    outgoing: Vec<f32>,
    incoming: Vec<f32>,
    is_broken: bool,
    timeout: Duration,
}

impl<H: Copy> World<H> {
    pub fn join(api: Api<H>, timeout: Duration) -> Result<Self> {
        let (mut provided, mut rank, mut size) = (0, 0, 0);
        // SAFETY: the arguments may be null, and this is the process's only initialisation.
        let init =
            || unsafe { (api.init_thread)(ptr::null_mut(), ptr::null_mut(), api.thread_funneled, &mut provided) };
        check(or_exit_after(timeout, "start", init))?;
        // SAFETY: MPI is initialised.
        check(unsafe { (api.comm_rank)(api.world, &mut rank) })?;
        // SAFETY: MPI is initialised.
        check(unsafe { (api.comm_size)(api.world, &mut size) })?;
        let rank = Rank { index: rank as usize, count: size as usize };
        Ok(Self { api, rank, outgoing: Vec::new(), incoming: Vec::new(), is_broken: false, timeout })
    }

    fn make_room(&mut self, bytes: usize) -> Result<()> {
        if self.is_broken {
            return Err(Error::Unsupported("the ranks have fallen apart"));
        }
        for buffer in [&mut self.outgoing, &mut self.incoming] {
            buffer.resize(buffer.len().max(bytes.div_ceil(size_of::<f32>())), 0.0);
        }
        Ok(())
    }

    /// Runs a collective from `outgoing` to `incoming`, in which `bytes` come from each rank.
    fn all_to_all(&mut self, start: AllToAll<H>, bytes: usize, timeout: Duration) -> Result<()> {
        self.make_room(bytes * self.rank.count)?;
        let (Api { world, byte, .. }, bytes) = (&self.api, bytes as c_int);
        let (outgoing, incoming) = (self.outgoing.as_ptr().cast(), self.incoming.as_mut_ptr().cast());
        let mut request = *world;
        // SAFETY: both buffers have room for every rank, and `finish` keeps them in place for as long as MPI needs.
        let code = unsafe { start(outgoing, bytes, *byte, incoming, bytes, *byte, *world, &mut request) };
        self.finish(code, request, timeout)
    }

    fn finish(&mut self, code: c_int, mut request: H, timeout: Duration) -> Result<()> {
        let (mut wait, mut is_done) = (Wait::new(), 0);
        let finished = check(code).and_then(|()| {
            loop {
                // SAFETY: the request is under way.
                check(unsafe { (self.api.test)(&mut request, &mut is_done, self.api.status_ignore) })?;
                if is_done != 0 {
                    return Ok(());
                }
                if wait.exceeds(timeout) {
                    return Err(Error::Silent { who: self.others(), timeout });
                }
                wait.pause();
            }
        });
        if finished.is_err() {
            self.is_broken = true;
            mem::forget([mem::take(&mut self.outgoing), mem::take(&mut self.incoming)]);
        }
        finished
    }

    /// A collective does not say whom it waits for.
    fn others(&self) -> String {
        match self.rank {
            Rank { index, count: 2 } => format!("rank {}", 1 - index),
            Rank { index, .. } => format!("a rank that rank {index} waits for"),
        }
    }
}

impl<H: Copy> Transport for World<H> {
    fn gather(&mut self, block: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        self.make_room(block.len())?;
        bytemuck::cast_slice_mut(&mut self.outgoing)[..block.len()].copy_from_slice(block);
        self.all_to_all(self.api.iallgather, block.len(), timeout)?;
        Ok(bytemuck::cast_slice(&self.incoming)[..block.len() * self.rank.count].to_vec())
    }

    fn broadcast(&mut self, block: &mut [u8], timeout: Duration) -> Result<()> {
        self.make_room(block.len())?;
        bytemuck::cast_slice_mut(&mut self.incoming)[..block.len()].copy_from_slice(block);
        let (Api { world, byte, ibcast, .. }, buffer) = (&self.api, self.incoming.as_mut_ptr().cast());
        let mut request = *world;
        // SAFETY: the buffer has room, and `finish` keeps it in place for as long as MPI needs.
        let code = unsafe { ibcast(buffer, block.len() as c_int, *byte, 0, *world, &mut request) };
        self.finish(code, request, timeout)?;
        block.copy_from_slice(&bytemuck::cast_slice(&self.incoming)[..block.len()]);
        Ok(())
    }

    /// `MPI_Allreduce` would pick its own order of addition. This moves as few bytes as its best algorithms.
    fn sum(&mut self, parts: &mut [&mut [f32]], timeout: Duration) -> Result<()> {
        let Rank { index, count } = self.rank;
        for chunk in chunks(parts, CHUNK) {
            let width = chunk.len().div_ceil(count);
            let bytes = width * size_of::<f32>();
            self.make_room(bytes * count)?;
            copy_out(parts, chunk.clone(), &mut self.outgoing);
            self.all_to_all(self.api.ialltoall, bytes, timeout)?;
            let terms = Vec::from_iter(self.incoming.chunks(width).take(count).map(Some));
            add_in_order(parts, segment(&chunk, index, count), &terms, &mut self.outgoing);
            self.all_to_all(self.api.iallgather, bytes, timeout)?;
            copy_in(parts, chunk, &self.incoming);
        }
        Ok(())
    }
}

impl<H: Copy> Drop for World<H> {
    fn drop(&mut self) {
        // A rank that ends without this makes the launcher end the job, which is then what we want.
        if !self.is_broken {
            // SAFETY: no request is under way, and MPI is not called again.
            or_exit_after(self.timeout, "finish", || unsafe { (self.api.finalize)() });
        }
    }
}

fn check(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Mpi(format!("MPI failed with error code {code}"))) }
}

/// Starting and finishing wait for every rank, and only the end of the process can interrupt them.
fn or_exit_after<T>(timeout: Duration, stage: &'static str, call: impl FnOnce() -> T) -> T {
    let (_returned, watch) = mpsc::channel::<()>();
    thread::spawn(move || {
        if watch.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            let error = Error::Silent { who: format!("a rank that MPI needs in order to {stage}"), timeout };
            let _ = writeln!(io::stderr(), "error: {error}");
            // SAFETY: `_exit` runs no code of this process, so it does not matter what the other threads do.
            unsafe { libc::_exit(1) }
        }
    });
    call()
}
