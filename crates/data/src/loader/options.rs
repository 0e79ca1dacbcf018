//! How a loader orders, batches and prefetches.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::batch::share;
use crate::sampler::{Policy, Random, Sampler, Sequential, Spread};
use crate::{Error, Result};

const MAX_THREADS: usize = 1024;

/// What to do with a sample that cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnBadSample {
    /// Return its error.
    #[default]
    Fail,
    /// Count it, warn, and leave it out of its batch.
    Skip,
}

/// What falls to one of several loaders.
#[derive(Clone)]
pub(super) struct Portion {
    pub worker: usize,
    pub workers: usize,
    pub least_share: usize,
    /// Gives the number of the next batch to make, given the epoch.
    pub tickets: Option<Arc<dyn Fn(u64) -> u64 + Send + Sync>>,
}

impl Portion {
    /// This loader's samples in a batch of `len`.
    pub fn share_of(&self, len: usize) -> Range<usize> {
        let sharers = (len / self.least_share).clamp(1, self.workers);
        if self.worker < sharers { share(len, sharers, self.worker) } else { len..len }
    }
}

/// The message for a batch of so many samples and bytes, which is too large.
#[derive(Clone)]
pub(super) struct Refusal(pub Arc<dyn Fn(usize, usize) -> String + Send + Sync>);

impl std::fmt::Debug for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Refusal")
    }
}

pub(super) fn check_worker(index: usize, count: usize) -> Result<()> {
    let fault = || Error::Options(format!("worker {index} is not one of {count} workers, which count from 0"));
    if index < count { Ok(()) } else { Err(fault()) }
}

/// The settings of a [`Loader`](crate::Loader). Threads, cache size and workers never change the order.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct LoaderOptions {
    pub(super) batch_size: usize,
    pub(super) seed: u64,
    pub(super) drop_last: bool,
    pub(super) threads: usize,
    pub(super) cache_size: usize,
    pub(super) room: Option<(usize, Refusal)>,
    pub(super) worker: usize,
    pub(super) workers: usize,
    pub(super) on_bad_sample: OnBadSample,
    pub(super) advice: Option<&'static str>,
    pub(super) shuffle_chunks: Option<usize>,
    pub(super) chunk_sampler: Arc<dyn Sampler>,
    pub(super) example_sampler: Arc<dyn Sampler>,
    pub(super) policy: Option<Arc<dyn Policy>>,
}

impl LoaderOptions {
    /// The default of [`cache_size`](Self::cache_size).
    pub const DEFAULT_CACHE_SIZE: usize = 512 << 20;

    /// Shuffled batches of this many samples, counted over all workers, with seed 0 and one preloader thread.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            seed: 0,
            drop_last: false,
            threads: 1,
            cache_size: Self::DEFAULT_CACHE_SIZE,
            room: None,
            worker: 0,
            workers: 1,
            on_bad_sample: OnBadSample::Fail,
            advice: None,
            shuffle_chunks: None,
            chunk_sampler: Arc::new(Spread),
            example_sampler: Arc::new(Random),
            policy: None,
        }
    }

    /// Ends the error for a bad sample with how to skip it, in the caller's own words.
    #[doc(hidden)]
    pub fn advice(self, advice: &'static str) -> Self {
        Self { advice: Some(advice), ..self }
    }

    /// A bad sample's error, with that advice.
    #[doc(hidden)]
    pub fn advised(&self, error: Error) -> Error {
        match (error, self.advice) {
            (Error::Input { origin, cause }, Some(advice)) => {
                Error::Input { origin, cause: format!("{cause}; {advice}") }
            }
            (error, _) => error,
        }
    }

    /// The seed of the order and of augmentation.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets both samplers and the window: to the defaults if true, to exactly the reader's order if false.
    pub fn shuffle(self, shuffle: bool) -> Self {
        if shuffle {
            Self { shuffle_chunks: None, ..self }.chunk_sampler(Spread).example_sampler(Random)
        } else {
            self.shuffle_chunks(1).chunk_sampler(Sequential).example_sampler(Sequential)
        }
    }

    /// Whether to leave out an epoch's last batch if it is short.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// The number of preloader threads. With 0, the caller's thread does the work.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The memory for reading ahead and for keeping decoded samples. One window and one batch are always held.
    pub fn cache_size(self, cache_size: usize) -> Self {
        Self { cache_size, ..self }
    }

    /// The most bytes of one batch. `refusal` words the error, given a larger one's samples and bytes.
    #[doc(hidden)]
    pub fn room(self, bytes: usize, refusal: impl Fn(usize, usize) -> String + Send + Sync + 'static) -> Self {
        Self { room: Some((bytes, Refusal(Arc::new(refusal)))), ..self }
    }

    /// Makes this loader decode only the share of each batch that belongs to worker `index` of `count`.
    /// Every worker gets the same number of batches.
    pub fn worker(self, index: usize, count: usize) -> Self {
        Self { worker: index, workers: count, ..self }
    }

    /// Keeps only the threads, if any, that can each hold so many bytes within an eighth of the [room](Self::room).
    #[doc(hidden)]
    pub fn threads_within_room(self, bytes_each: usize) -> Self {
        let most = self.room.as_ref().and_then(|(room, _)| (room / 8).checked_div(bytes_each));
        Self { threads: self.threads.min(most.unwrap_or(usize::MAX)), ..self }
    }

    /// What to do with a sample that cannot be read.
    pub fn on_bad_sample(self, on_bad_sample: OnBadSample) -> Self {
        Self { on_bad_sample, ..self }
    }

    /// How many chunks make a window, within which examples are shuffled. The default is the reader's.
    pub fn shuffle_chunks(self, chunks: usize) -> Self {
        Self { shuffle_chunks: Some(chunks), ..self }
    }

    /// The order of chunks in an epoch.
    pub fn chunk_sampler(self, sampler: impl Sampler) -> Self {
        Self { chunk_sampler: Arc::new(sampler), ..self }
    }

    /// The order of examples in a window.
    pub fn example_sampler(self, sampler: impl Sampler) -> Self {
        Self { example_sampler: Arc::new(sampler), ..self }
    }

    /// A rearrangement of each window, such as bucketing by length.
    pub fn policy(self, policy: impl Policy) -> Self {
        Self { policy: Some(Arc::new(policy)), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let fault = if self.batch_size == 0 {
            "the batch size must be at least 1".into()
        } else if self.shuffle_chunks == Some(0) {
            "the number of chunks to shuffle together must be at least 1".into()
        } else if self.threads > MAX_THREADS {
            format!("{} loader threads are more than the limit of {MAX_THREADS}", self.threads)
        } else {
            return check_worker(self.worker, self.workers);
        };
        Err(Error::Options(fault))
    }
}
