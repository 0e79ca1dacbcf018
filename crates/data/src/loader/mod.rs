//! The loader: batches in an order that is a pure function of the seed, the epoch and the position.

pub(crate) mod cache;
mod decode;
mod erased;
mod footprint;
mod options;
mod order;
mod prefetch;
mod state;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cache::{BufferPool, DecodedCache};
pub(crate) use decode::Provenance;
use decode::{Fault, Step};
use erased::AnyReader;
pub use options::{LoaderOptions, OnBadSample};
use options::{Portion, check_worker};
use order::{LazyChunk, Windows};
use prefetch::Prefetcher;
use state::Cursor;
pub use state::LoaderState;

use crate::{Batch, ChunkReader, Error, Fingerprint, Result};

/// How many skipped samples are reported one by one.
const WARNINGS: usize = 10;

/// Users' code never runs under our locks, so a poisoned one holds nothing half-done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What every epoch and every thread of a loader share.
struct Context {
    reader: Box<dyn AnyReader>,
    options: LoaderOptions,
    chunk_count: usize,
    window_chunks: usize,
    /// Every chunk, if they are small or all make one window, so that they need not be read again.
    resident: Mutex<Vec<Arc<LazyChunk>>>,
    decoded: DecodedCache,
    buffers: BufferPool,
    sample_bytes: OnceLock<usize>,
}

// The cache is shared out as a quarter for chunks, a quarter for batches and half for decoded samples.
impl Context {
    fn read_ahead_bytes(&self) -> usize {
        self.options.cache_size / 4
    }

    fn prefetch_bytes(&self) -> usize {
        self.options.cache_size / 4
    }

    fn chunk(&self, index: usize) -> Arc<LazyChunk> {
        lock(&self.resident).get(index).cloned().unwrap_or_else(|| LazyChunk::new(index))
    }

    fn forget_failed_chunks(&self) {
        for chunk in lock(&self.resident).iter_mut().filter(|chunk| chunk.has_failed()) {
            *chunk = LazyChunk::new(chunk.index);
        }
    }
}

/// Batches from a [`ChunkReader`], epoch after epoch.
///
/// ```
/// use onnxfit_data::{InMemory, Loader, LoaderOptions, Tensor};
///
/// let data = InMemory::new([("x", Tensor::from_fn([10, 3], |index| index as f32))])?;
/// let mut loader = Loader::new(data.clone(), LoaderOptions::new(4).seed(7))?;
/// loader.next_batch()?;
///
/// let mut resumed = Loader::new(data, LoaderOptions::new(4).seed(7).threads(2))?;
/// resumed.load_state(&loader.state())?;
/// while let Some(batch) = loader.next_batch()? {
///     assert_eq!(batch.tensors(), resumed.next_batch()?.unwrap().tensors());
/// }
/// assert_eq!(loader.epoch(), 1);
/// # Ok::<(), onnxfit_data::Error>(())
/// ```
pub struct Loader {
    context: Arc<Context>,
    portion: Portion,
    fingerprint: Fingerprint,
    samples_per_epoch: Option<u64>,
    stored_bytes: Option<u64>,
    cursor: Cursor,
    skipped: u64,
    warnings: HashSet<String>,
    /// The first error skipped in an epoch that has given no sample yet.
    only_faults: Option<Error>,
    gave_samples: bool,
    prefetcher: Option<Result<Prefetcher>>,
    /// The epochs before this one are started while the last batch of the one before is in use.
    planned_epochs: u64,
    next_epoch: Option<Result<Prefetcher>>,
    /// A step whose errors are still being delivered.
    pending: Option<Step>,
}

impl Loader {
    /// A loader at the start of epoch 0. Nothing is read until the first batch is asked for.
    pub fn new(reader: impl ChunkReader, options: LoaderOptions) -> Result<Self> {
        let (chunk_count, window, fingerprint) = (reader.chunk_count(), reader.shuffle_chunks(), reader.fingerprint());
        let stored_bytes = reader.total_bytes();
        Self::from_parts(Box::new(reader), chunk_count, stored_bytes, window, fingerprint, options)
    }

    fn from_parts(
        reader: Box<dyn AnyReader>,
        chunk_count: usize,
        stored_bytes: Option<u64>,
        default_window: usize,
        fingerprint: Fingerprint,
        options: LoaderOptions,
    ) -> Result<Self> {
        options.check()?;
        let window_chunks = options.shuffle_chunks.unwrap_or(default_window).clamp(1, chunk_count.max(1));
        let records: Option<u64> = (0..chunk_count).map(|chunk| Some(reader.chunk_len(chunk)? as u64)).sum();
        let mut fingerprint = fingerprint
            .with("the number of chunks", chunk_count)
            .with("the number of samples", records.map_or("unknown".into(), |count| count.to_string()))
            .with("the seed", options.seed)
            .with("the chunk sampler", options.chunk_sampler.name())
            .with("the example sampler", options.example_sampler.name())
            .with("the number of chunks shuffled together", window_chunks);
        if let Some(policy) = &options.policy {
            fingerprint = fingerprint.with("the policy", policy.name()).with("the batch size", options.batch_size);
        }
        let is_small = stored_bytes.is_some_and(|bytes| bytes <= options.cache_size as u64 / 16);
        let resident = if is_small || chunk_count <= window_chunks {
            (0..chunk_count).map(LazyChunk::new).collect()
        } else {
            vec![]
        };
        let context = Arc::new(Context {
            decoded: DecodedCache::new(options.cache_size / 2, records),
            buffers: BufferPool::new(options.threads + 2),
            sample_bytes: OnceLock::new(),
            resident: Mutex::new(resident),
            reader,
            options,
            chunk_count,
            window_chunks,
        });
        Ok(Self {
            samples_per_epoch: Windows::of_epoch(&context, 0)?.samples(&context),
            portion: Portion {
                worker: context.options.worker,
                workers: context.options.workers,
                least_share: 1,
                tickets: None,
            },
            stored_bytes,
            context,
            fingerprint,
            cursor: Cursor::default(),
            skipped: 0,
            warnings: HashSet::new(),
            only_faults: None,
            gave_samples: false,
            prefetcher: None,
            planned_epochs: 0,
            next_epoch: None,
            pending: None,
        })
    }

    /// The next batch, or `None` once at the end of each epoch; the call after that starts the next epoch.
    ///
    /// Errors come in order, just before the batch that they belong to. Calling again after an error goes on with
    /// the good samples of that batch. A batch is empty only if there are several workers.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        loop {
            let mut step = self.next_step()?;
            while let Some(fault) = step.faults.pop() {
                if let Err(error) = self.skip(fault) {
                    self.pending = Some(step);
                    return Err(error);
                }
            }
            self.cursor = step.end;
            match step.batch {
                Some(batch) if batch.is_empty() && self.portion.workers == 1 => {}
                Some(batch) => {
                    self.gave_samples = true;
                    self.look_ahead();
                    return Ok(Some(batch));
                }
                None => {
                    let all_bad = self.only_faults.take().filter(|_| !self.gave_samples);
                    let started = self.next_epoch.take();
                    self.start_epoch(self.cursor.epoch + 1);
                    self.prefetcher = started;
                    return all_bad.map_or(Ok(None), |error| {
                        Err(Error::Options(format!("every sample was skipped as bad; the first: {error}")))
                    });
                }
            }
        }
    }

    /// The batches from here to the end of the epoch.
    pub fn batches(&mut self) -> impl Iterator<Item = Result<Batch>> {
        std::iter::from_fn(|| self.next_batch().transpose()).fuse()
    }

    fn next_step(&mut self) -> Result<Step> {
        if let Some(step) = self.pending.take() {
            return Ok(step);
        }
        let start = || Prefetcher::start(&self.context, self.cursor, self.portion.clone());
        let prefetcher = self.prefetcher.take().unwrap_or_else(start)?;
        let step = prefetcher.next()?;
        self.prefetcher = Some(Ok(prefetcher));
        Ok(step)
    }

    fn look_ahead(&mut self) {
        let epoch = self.cursor.epoch + 1;
        // Workers that share tickets must end an epoch together before any draws from the next.
        if epoch < self.planned_epochs
            && self.portion.tickets.is_none()
            && self.prefetcher.iter().flatten().any(Prefetcher::is_at_end)
        {
            let cursor = Cursor { epoch, ..Cursor::default() };
            self.next_epoch = Some(Prefetcher::start(&self.context, cursor, self.portion.clone()));
        }
    }

    fn skip(&mut self, Fault { error, samples }: Fault) -> Result<()> {
        let is_skippable = error.is_bad_input() && !matches!(error, Error::Options(_));
        if self.context.options.on_bad_sample == OnBadSample::Fail || !is_skippable {
            return Err(self.context.options.advised(error));
        }
        self.skipped += samples;
        if self.warnings.len() < WARNINGS && self.warnings.insert(error.to_string()) {
            let last = if self.warnings.len() == WARNINGS { " (further ones are only counted)" } else { "" };
            tracing::warn!("skipped a bad sample: {error}{last}");
        }
        self.only_faults.get_or_insert(error);
        Ok(())
    }

    /// The current epoch, counted from 0.
    pub fn epoch(&self) -> u64 {
        self.cursor.epoch
    }

    /// The number of samples of this epoch that were handed out, over all workers.
    pub fn position(&self) -> u64 {
        self.cursor.position
    }

    /// The number of bad samples that this loader has skipped, over all epochs.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// The size of a global batch.
    pub fn batch_size(&self) -> usize {
        self.context.options.batch_size
    }

    /// The number of samples in an epoch, over all workers, if the reader gives its chunks' lengths.
    /// Where a chunk sampler makes epochs differ, this is the first one's.
    pub fn samples_per_epoch(&self) -> Option<u64> {
        let batch_size = self.batch_size() as u64;
        let kept = |samples| if self.context.options.drop_last { samples / batch_size * batch_size } else { samples };
        self.samples_per_epoch.map(kept)
    }

    /// The number of batches in an epoch, if the reader gives its chunks' lengths.
    pub fn batches_per_epoch(&self) -> Option<u64> {
        Some(self.samples_per_epoch()?.div_ceil(self.batch_size() as u64))
    }

    /// Goes to the start of an epoch, dropping what was prefetched.
    pub fn start_epoch(&mut self, epoch: u64) {
        self.seek(Cursor { epoch, ..Cursor::default() });
    }

    /// Says how many epochs will be read, so that each is prefetched before the one before it ends.
    pub fn plan_epochs(&mut self, epochs: u64) {
        self.planned_epochs = epochs;
    }

    /// Goes back to the start of the current epoch.
    pub fn reset(&mut self) {
        self.start_epoch(self.cursor.epoch);
    }

    /// As [`LoaderOptions::worker`], from the next batch on.
    pub fn set_worker(&mut self, index: usize, count: usize) -> Result<()> {
        check_worker(index, count)?;
        (self.portion.worker, self.portion.workers) = (index, count);
        self.seek(self.cursor);
        Ok(())
    }

    /// Shares each batch among only as many workers as get at least so many samples. The others' batches are empty.
    #[doc(hidden)]
    pub fn set_least_share(&mut self, samples: usize) {
        self.portion.least_share = samples.max(1);
        self.seek(self.cursor);
    }

    /// From now on, makes only the batches whose [numbers](Batch::number) `draw` gives, so that workers which do not
    /// step together can share an epoch through one counter. The batches in between are not decoded.
    ///
    /// `draw` is given the epoch, and its numbers must rise within it. One past the last batch ends the epoch. It is
    /// called from the loader's threads, ahead of the consumer by at most one batch more than there are threads.
    #[doc(hidden)]
    pub fn set_tickets(&mut self, draw: impl Fn(u64) -> u64 + Send + Sync + 'static) {
        self.portion.tickets = Some(Arc::new(draw));
        self.seek(self.cursor);
    }

    /// The facts about the data and its order that a saved state is checked against.
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    /// The position after the last batch that was handed out.
    pub fn state(&self) -> LoaderState {
        LoaderState::new(self.cursor, self.skipped, self.fingerprint.clone())
    }

    /// Goes on from a saved position, reading only from its window on. Changed data or order is refused.
    pub fn load_state(&mut self, state: &LoaderState) -> Result<()> {
        self.seek(state.cursor_for(&self.fingerprint)?);
        self.skipped = state.skipped;
        Ok(())
    }

    fn seek(&mut self, cursor: Cursor) {
        (self.prefetcher, self.next_epoch, self.pending, self.only_faults) = (None, None, None, None);
        self.gave_samples = cursor.position > 0;
        self.cursor = cursor;
    }
}

impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loader").field("cursor", &self.cursor).finish_non_exhaustive()
    }
}
