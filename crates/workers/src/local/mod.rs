//! Collectives in shared memory, for the workers of one machine.
//!
//! Each worker has a slot, which only it writes. A barrier stands between each write and the reads of it, and another
//! between those reads and the next write, so plain slices never see a change. A worker whose barrier fails touches no
//! slot again.

mod memory;
mod processes;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::MmapRaw;

use crate::group::{BLOCK_BYTES, Rank, Transport};
use crate::parts::{add_in_order, chunks, copy_in, copy_out, segment};
use crate::wait::Wait;
use crate::{Error, Launcher, Result};
use memory::Memory;
use processes::Children;

/// The floats that are summed in one round. The memory is therefore the same for any model.
const CHUNK: usize = 1 << 19;

// The parts of a slot, in bytes. It starts with the number of barriers that its worker has reached.
/// Collectives use them in turn, so that one barrier is enough for each.
const MAILBOXES: [usize; 2] = [128, 128 + BLOCK_BYTES];
/// The worker's own numbers, for those who add them up.
const TERMS: usize = MAILBOXES[1] + BLOCK_BYTES;
/// The sums of the worker's segment, which is at most half a chunk.
const SUMS: usize = TERMS + CHUNK * size_of::<f32>();
const SLOT_BYTES: usize = SUMS + CHUNK / 2 * size_of::<f32>();

pub(crate) struct Local {
    rank: Rank,
    memory: Memory,
    slots: MmapRaw,
    barriers: u64,
    is_broken: bool,
    /// Only the main worker has them.
    children: Option<Children>,
}

impl Local {
    pub fn spawn(rank: Rank, launcher: &Launcher) -> Result<Self> {
        let mut local = Self::new(rank, Memory::new()?)?;
        local.children = Some(Children::start(rank.count, launcher, &local.memory.file)?);
        Ok(local)
    }

    pub fn join() -> Result<Option<(Rank, Self)>> {
        let Some((rank, file)) = processes::read_worker_env()? else { return Ok(None) };
        Ok(Some((rank, Self::new(rank, Memory::of(file))?)))
    }

    fn new(rank: Rank, mut memory: Memory) -> Result<Self> {
        let slots = memory.next_region(rank.count * SLOT_BYTES)?;
        Ok(Self { rank, memory, slots, barriers: 0, is_broken: false, children: None })
    }

    /// Elements `range` of the part of a worker's slot that starts at byte `part`.
    fn area<T>(&self, worker: usize, part: usize, range: Range<usize>) -> *mut [T] {
        assert!(worker < self.rank.count && part + range.end * size_of::<T>() <= SLOT_BYTES);
        let start = self.slots.as_mut_ptr().wrapping_add(worker * SLOT_BYTES + part).cast::<T>();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.len())
    }

    fn arrivals(&self, worker: usize) -> &AtomicU64 {
        // SAFETY: a slot is aligned and lives as long as `self`, and its first bytes are used only through this atomic.
        unsafe { AtomicU64::from_ptr(self.area::<u64>(worker, 0, 0..1).cast()) }
    }

    fn is_late(&self, worker: usize) -> bool {
        self.arrivals(worker).load(Ordering::Acquire) < self.barriers
    }

    fn check(&self) -> Result<()> {
        if self.is_broken { Err(Error::Unsupported("the workers have fallen apart")) } else { Ok(()) }
    }

    fn barrier(&mut self, timeout: Duration) -> Result<()> {
        self.barriers += 1;
        self.arrivals(self.rank.index).store(self.barriers, Ordering::Release);
        self.await_others(timeout).inspect_err(|_| self.is_broken = true)
    }

    fn await_others(&mut self, timeout: Duration) -> Result<()> {
        let mut wait = Wait::new();
        for worker in 0..self.rank.count {
            while self.is_late(worker) {
                let dead = self.children.as_mut().filter(|_| wait.is_long()).and_then(Children::find_dead);
                // A worker ends by itself once all have reached the last barrier, which may have been just now.
                if let Some(error) = dead.filter(|_| (worker..self.rank.count).any(|worker| self.is_late(worker))) {
                    return Err(error);
                }
                if wait.exceeds(timeout) {
                    return Err(Error::Silent { who: format!("worker {worker}"), timeout });
                }
                wait.pause();
            }
        }
        Ok(())
    }

    /// Leaves `block` in this worker's next mailbox, and waits until all have done so. Gives that mailbox.
    fn post(&mut self, block: &[u8], timeout: Duration) -> Result<usize> {
        self.check()?;
        assert!(block.len() <= BLOCK_BYTES);
        let mailbox = MAILBOXES[(self.barriers % 2) as usize];
        // SAFETY: the others read this mailbox before they came to the latest barrier.
        unsafe { &mut *self.area(self.rank.index, mailbox, 0..block.len()) }.copy_from_slice(block);
        self.barrier(timeout).map(|()| mailbox)
    }

    /// A reduce-scatter and an all-gather: each worker adds up one segment, and then copies the others' sums.
    fn sum_chunk(&mut self, parts: &mut [&mut [f32]], chunk: Range<usize>, timeout: Duration) -> Result<()> {
        let Rank { index, count } = self.rank;
        let others = || (0..count).filter(|&worker| worker != index);
        let segment = |worker: usize| segment(&chunk, worker, count);
        let within_chunk = |worker: usize| segment(worker).start - chunk.start..segment(worker).end - chunk.start;
        for worker in others() {
            // SAFETY: terms are read only between the two barriers below.
            copy_out(parts, segment(worker), unsafe { &mut *self.area(index, TERMS, within_chunk(worker)) });
        }
        self.barrier(timeout)?;

        // SAFETY: terms are written only outside the two barriers.
        let terms = |worker| (worker != index).then(|| unsafe { &*self.area(worker, TERMS, within_chunk(index)) });
        // SAFETY: sums are read only outside the two barriers.
        let sums = unsafe { &mut *self.area(index, SUMS, 0..segment(index).len()) };
        add_in_order(parts, segment(index), &Vec::from_iter((0..count).map(terms)), sums);
        self.barrier(timeout)?;

        for worker in others() {
            // SAFETY: sums are written only between the two barriers.
            copy_in(parts, segment(worker), unsafe { &*self.area(worker, SUMS, 0..segment(worker).len()) });
        }
        Ok(())
    }
}

impl Transport for Local {
    fn gather(&mut self, block: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        let mailbox = self.post(block, timeout)?;
        // SAFETY: nobody writes this mailbox until this worker has come to the next barrier.
        let posted = |worker| unsafe { &*self.area::<u8>(worker, mailbox, 0..block.len()) };
        Ok(Vec::from_iter((0..self.rank.count).map(posted)).concat())
    }

    fn broadcast(&mut self, block: &mut [u8], timeout: Duration) -> Result<()> {
        if self.rank.index == 0 {
            return self.post(block, timeout).map(drop);
        }
        let mailbox = self.post(&[], timeout)?;
        // SAFETY: as in `gather`.
        block.copy_from_slice(unsafe { &*self.area(0, mailbox, 0..block.len()) });
        Ok(())
    }

    fn sum(&mut self, parts: &mut [&mut [f32]], timeout: Duration) -> Result<()> {
        self.check()?;
        if self.rank.count == 1 {
            return Ok(());
        }
        chunks(parts, CHUNK).try_for_each(|chunk| self.sum_chunk(parts, chunk, timeout))
    }

    fn share(&mut self, bytes: usize) -> Result<MmapRaw> {
        self.memory.next_region(bytes)
    }
}
