//! A group of workers, and its collectives.

use std::time::Duration;

use memmap2::MmapRaw;

use crate::{Error, Launcher, Result, SharedCounter, SharedFloats};

/// The most bytes that one worker gives to one call of a transport.
pub(crate) const BLOCK_BYTES: usize = 256 << 10;
/// A message of up to this size, its length included, takes a single round.
const FIRST_BLOCK_BYTES: usize = 1024;
const LENGTH_BYTES: usize = size_of::<u64>();

/// Where a worker stands in its group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rank {
    pub index: usize,
    pub count: usize,
}

/// What carries a group's collectives. Each call fails if it has to wait for longer than `timeout`.
pub(crate) trait Transport {
    /// Each worker's block, in order. All have the same size.
    fn gather(&mut self, block: &[u8], timeout: Duration) -> Result<Vec<u8>>;

    /// Fills `block` with the main worker's.
    fn broadcast(&mut self, block: &mut [u8], timeout: Duration) -> Result<()>;

    fn sum(&mut self, parts: &mut [&mut [f32]], timeout: Duration) -> Result<()>;

    /// New zeroed memory that all workers see.
    fn share(&mut self, _bytes: usize) -> Result<MmapRaw> {
        Err(Error::Unsupported("the ranks of an MPI job share no memory"))
    }
}

/// This process's place among workers that run the same code. Worker 0 is the main one.
///
/// All workers must call the same collectives in the same order. Dropping the main worker's side of a spawned group
/// ends the other processes. They also end as soon as the main process does, however it ends.
pub struct Group {
    rank: Rank,
    is_spawned: bool,
    /// The number of workers on this machine.
    neighbours: usize,
    local_index: usize,
    cores: usize,
    timeout: Duration,
    transport: Box<dyn Transport>,
}

impl Group {
    /// The group that this process was started for, by [`spawn`](Self::spawn) or by an MPI launcher, if any.
    ///
    /// A process can join only once. Under a launcher, finding no fitting MPI library is an error.
    pub fn join(timeout: Duration) -> Result<Option<Self>> {
        if let Some((rank, local)) = crate::local::Local::join()? {
            return Ok(Some(Self::spawned(rank, Box::new(local), timeout)));
        }
        let Some(job) = crate::mpi::Job::of_this_process() else { return Ok(None) };
        let (rank, transport) = job.join(timeout)?;
        let mut group = Self { rank, is_spawned: false, neighbours: 1, local_index: 0, cores: 1, timeout, transport };
        (group.neighbours, group.local_index, group.cores) =
            crate::cores::share(rank.index, allowed_cores(), |own| group.exchange(own))?;
        Ok(Some(group))
    }

    /// Whether this process is a rank of an MPI job in which an earlier rank has the same `work`. All ranks that the
    /// launcher started itself must ask. A script shares out its own work.
    pub fn is_repeating(work: &[u8], timeout: Duration) -> Result<bool> {
        let Some(job) = crate::mpi::Job::of_this_process().filter(|job| !job.is_in_script()) else { return Ok(false) };
        // With no MPI to compare the work by, it is the same, since launchers start one command unless told otherwise.
        let Ok(Some(mut group)) = Self::join(timeout) else { return Ok(job.rank() > 0) };
        Ok(group.exchange(work)?[..group.index()].iter().any(|earlier| earlier == work))
    }

    /// Starts `count - 1` more processes, each of which must [`join`](Self::join). This one is the main worker.
    pub fn spawn(count: usize, launcher: &Launcher, timeout: Duration) -> Result<Self> {
        let rank = Rank { index: 0, count: count.max(1) };
        Ok(Self::spawned(rank, Box::new(crate::local::Local::spawn(rank, launcher)?), timeout))
    }

    fn spawned(rank: Rank, transport: Box<dyn Transport>, timeout: Duration) -> Self {
        let cores = (allowed_cores() / rank.count).max(1);
        Self { rank, is_spawned: true, neighbours: rank.count, local_index: rank.index, cores, timeout, transport }
    }

    /// Which worker this is, from 0.
    pub fn index(&self) -> usize {
        self.rank.index
    }

    /// The number of workers.
    pub fn count(&self) -> usize {
        self.rank.count
    }

    /// Whether the workers are processes of the main one, rather than the ranks of an MPI job.
    pub fn is_spawned(&self) -> bool {
        self.is_spawned
    }

    /// This worker's share of the machine's cores, and at least 1.
    pub fn cores(&self) -> usize {
        self.cores
    }

    /// The number of workers on this machine, this one included.
    pub fn neighbours(&self) -> usize {
        self.neighbours
    }

    /// Which of those this is, from 0.
    pub fn local_index(&self) -> usize {
        self.local_index
    }

    /// Sets how long a collective may wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The main worker gives up first, so that it can save its work before a launcher ends the job. Spawned workers
    /// leave it to the main one altogether.
    fn patience(&self) -> Duration {
        match self.rank.index {
            0 => self.timeout,
            _ if self.is_spawned => Duration::MAX,
            _ => self.timeout.saturating_add(self.timeout / 2),
        }
    }

    /// Every worker's message, in order. They may differ in size. No worker returns before all have called.
    pub fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let framed = [&(message.len() as u64).to_le_bytes(), message].concat();
        let mut frames = vec![Vec::new(); self.rank.count];
        let (mut sent, mut size) = (0, FIRST_BLOCK_BYTES);
        while size > 0 {
            let mut block = framed[sent.min(framed.len())..(sent + size).min(framed.len())].to_vec();
            block.resize(size, 0);
            let blocks = self.transport.gather(&block, self.patience())?;
            for (frame, block) in frames.iter_mut().zip(blocks.chunks(size)) {
                let wanted = framed_len(if sent == 0 { block } else { frame }) - frame.len();
                frame.extend_from_slice(&block[..wanted.min(size)]);
            }
            sent += size;
            size = frames.iter().map(|frame| framed_len(frame) - frame.len()).max().unwrap_or(0).min(BLOCK_BYTES);
        }
        Ok(frames.into_iter().map(|mut frame| frame.split_off(LENGTH_BYTES)).collect())
    }

    /// Fills `bytes` with the main worker's, which must be as many.
    pub fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()> {
        let patience = self.patience();
        bytes.chunks_mut(BLOCK_BYTES).try_for_each(|block| self.transport.broadcast(block, patience))
    }

    /// Replaces each number by its sum over the workers, added in the workers' order. All must give as many numbers.
    pub fn sum(&mut self, parts: &mut [&mut [f32]]) -> Result<()> {
        self.transport.sum(parts, self.patience())
    }

    /// Zeros that all workers see. Only a spawned group has them. This does not wait for the others.
    pub fn shared_floats(&mut self, len: usize) -> Result<SharedFloats> {
        Ok(SharedFloats::new(self.transport.share(len * size_of::<f32>())?, len))
    }

    /// A counter at 0, on the same terms.
    pub fn shared_counter(&mut self) -> Result<SharedCounter> {
        Ok(SharedCounter::new(self.transport.share(size_of::<u64>())?))
    }
}

fn allowed_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn framed_len(frame: &[u8]) -> usize {
    LENGTH_BYTES + u64::from_le_bytes(*frame.first_chunk().expect("a frame starts with its length")) as usize
}
