//! The threads that work ahead through one epoch.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::decode::{Step, decode};
use super::options::Portion;
use super::order::{Cutter, Helpers, LazyChunk};
use super::state::Cursor;
use super::{Context, lock};
use crate::error::guarded;
use crate::{Error, Result};

/// Small batches are made in bursts of up to this much, so that a thread need not be woken at every step.
const BURST_BYTES: usize = 2 << 20;
const BURST_BATCHES: usize = 32;

/// Delivers an epoch's steps in order, from a cursor on. Dropping it stops its threads without waiting for them.
pub(super) struct Prefetcher(Arc<Shared>);

struct Shared {
    context: Arc<Context>,
    burst_batches: usize,
    queue: Mutex<Queue>,
    work: Condvar,
    ready: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Taken by the thread that is cutting, and gone once the epoch is cut.
    cutter: Option<Cutter>,
    all_cut: bool,
    /// Steps in order; `None` while one is being decoded.
    steps: VecDeque<Option<Result<Step>>>,
    delivered: usize,
    /// How many steps may be ahead of the consumer.
    depth: usize,
    to_read: VecDeque<Arc<LazyChunk>>,
    cancelled: bool,
}

impl Prefetcher {
    pub fn start(context: &Arc<Context>, cursor: Cursor, portion: Portion) -> Result<Self> {
        guarded(|| context.reader.reset(cursor.epoch))?;
        context.forget_failed_chunks();
        // Tickets that are held ahead would keep other workers idle at the end of an epoch.
        let burst_batches = if portion.tickets.is_some() { 0 } else { BURST_BATCHES };
        let cutter = Some(Cutter::new(context.clone(), cursor, portion)?);
        let queue = Mutex::new(Queue { cutter, depth: 1, ..Queue::default() });
        let shared =
            Shared { context: context.clone(), burst_batches, queue, work: Condvar::new(), ready: Condvar::new() };
        let prefetcher = Self(Arc::new(shared));
        for _ in 0..context.options.threads {
            let shared = prefetcher.0.clone();
            let thread = std::thread::Builder::new().name("onnxfit-loader".into());
            thread.spawn(move || shared.preload()).map_err(|error| Error::io("a loader thread", error))?;
        }
        Ok(prefetcher)
    }

    /// Whether every batch has been delivered.
    pub fn is_at_end(&self) -> bool {
        matches!(lock(&self.0.queue).steps.front(), Some(Some(Ok(Step { batch: None, .. }))))
    }

    /// Must not be called again after an error or the step that ends the epoch.
    pub fn next(&self) -> Result<Step> {
        let shared = &*self.0;
        let mut queue = lock(&shared.queue);
        loop {
            if let Some(step) = queue.steps.front_mut().and_then(Option::take) {
                queue.steps.pop_front();
                queue.delivered += 1;
                let slack = (queue.depth / 2).max(shared.context.options.threads);
                if queue.steps.len() <= slack && !queue.all_cut {
                    shared.work.notify_one();
                }
                return step;
            }
            queue = match queue.cutter.take_if(|_| shared.context.options.threads == 0) {
                Some(cutter) => shared.make_step(queue, cutter),
                None => wait(&shared.ready, queue),
            };
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        let mut queue = lock(&self.0.queue);
        queue.cancelled = true;
        queue.to_read.clear();
        self.0.work.notify_all();
    }
}

fn wait<'a>(signal: &Condvar, queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
    signal.wait(queue).unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn preload(&self) {
        let mut queue = lock(&self.queue);
        while !queue.cancelled && !queue.all_cut {
            let has_room = queue.steps.len() < queue.depth;
            queue = if let Some(cutter) = queue.cutter.take_if(|_| has_room) {
                self.make_step(queue, cutter)
            } else if let Some(chunk) = queue.to_read.pop_front() {
                drop(queue);
                chunk.load(&self.context);
                lock(&self.queue)
            } else {
                wait(&self.work, queue)
            };
        }
    }

    /// Cuts the next batch, which one thread does at a time, and then decodes it, which all do at once.
    fn make_step<'a>(&'a self, mut queue: MutexGuard<'a, Queue>, mut cutter: Cutter) -> MutexGuard<'a, Queue> {
        let number = queue.delivered + queue.steps.len();
        queue.steps.push_back(None);
        drop(queue);
        let cut = guarded(|| cutter.cut(self));

        let mut queue = lock(&self.queue);
        // Chunks that the cutter read itself must not be kept alive by the list.
        while queue.to_read.front().is_some_and(|chunk| chunk.is_read()) {
            queue.to_read.pop_front();
        }
        if cut.as_ref().is_ok_and(|cut| !cut.records.is_empty()) {
            queue.cutter = Some(cutter);
            self.wake_if_room(&queue);
        } else {
            queue.all_cut = true;
            self.work.notify_all();
        }
        // Where there is room for fewer batches than there are threads, those share out each batch's samples.
        // The first batch tells how much room there is.
        let threads = if number == 0 { 1 } else { self.context.options.threads.div_ceil(queue.depth).max(1) };
        drop(queue);
        let step = cut.map(|cut| decode(&self.context, cut, threads));

        let mut queue = lock(&self.queue);
        if let Ok(Step { batch: Some(batch), .. }) = &step {
            queue.depth = self.depth(batch.tensors().iter().map(|(_, tensor)| tensor.bytes().len()).sum());
            self.wake_if_room(&queue);
        }
        let index = number - queue.delivered;
        queue.steps[index] = Some(step);
        if index == 0 {
            self.ready.notify_one();
        }
        queue
    }

    fn wake_if_room(&self, queue: &Queue) {
        if self.context.options.threads > 1 && queue.steps.len() < queue.depth {
            self.work.notify_one();
        }
    }

    fn depth(&self, batch_bytes: usize) -> usize {
        let batch_bytes = batch_bytes.max(1);
        let wanted = (BURST_BYTES / batch_bytes).min(self.burst_batches).max(self.context.options.threads + 1);
        wanted.min(self.context.prefetch_bytes() / batch_bytes).max(1)
    }
}

impl Helpers for Shared {
    fn read_ahead(&self, chunks: &[Arc<LazyChunk>]) {
        if self.context.options.threads > 0 {
            lock(&self.queue).to_read.extend(chunks.iter().cloned());
            self.work.notify_all();
        }
    }

    fn is_cancelled(&self) -> bool {
        lock(&self.queue).cancelled
    }
}
