//! How much memory a loader holds, and holding less.

use std::sync::Arc;

use super::cache::{BufferPool, DecodedCache};
use super::erased::Pick;
use super::{Context, Loader};
use crate::error::guarded;
use crate::{Error, Result};

#[doc(hidden)]
impl Loader {
    /// About the most that is held besides the batch in use, given the bytes of a decoded sample, of a batch, and
    /// those that decoding one sample takes for a while.
    pub fn held_bytes(&self, sample_bytes: usize, batch_bytes: usize, decoding_bytes: usize) -> usize {
        let Context { options, window_chunks, chunk_count, .. } = &*self.context;
        let stored = self.stored_bytes.unwrap_or(0);
        let window = stored / (*chunk_count).max(1) as u64 * *window_chunks as u64;
        let all = self.samples_per_epoch.map_or(u64::MAX, |samples| stored + 2 * samples * sample_bytes as u64);
        // The next batch is made even if the cache has no room for it, and an epoch's short one is kept for reuse.
        let batches = usize::from(options.threads > 0) + usize::from(options.cache_size > 0);
        (window + all.min(options.cache_size as u64)) as usize
            + batches * batch_bytes
            + options.threads.max(1) * decoding_bytes
    }

    /// The greatest length that the reader gives a sample. This reads all the data, and passes over what it cannot.
    pub fn longest_sample(&self) -> usize {
        let Context { reader, chunk_count, .. } = &*self.context;
        let of_chunk = |index| {
            let chunk = reader.read_chunk(index)?;
            Ok((0..chunk.records).map(|record| reader.length(&chunk, record)).max().unwrap_or(0))
        };
        (0..*chunk_count).filter_map(|index| guarded(|| of_chunk(index)).ok()).max().unwrap_or(0)
    }

    /// Turns off the cache and the reading ahead, which changes no batch. It must come before the first one.
    pub fn economise(&mut self) {
        let context = Arc::get_mut(&mut self.context).expect("no batch has been made");
        (context.options.threads, context.options.cache_size) = (0, 0);
        (context.decoded, context.buffers) = (DecodedCache::new(0, None), BufferPool::new(0));
        context.reader.economise();
    }
}

impl Context {
    /// Refuses a batch that could not be held, before it is allocated. One sample is decoded to tell its size.
    pub(super) fn check_room(&self, picks: &[Pick<'_>], epoch: u64) -> Result<()> {
        let Some((most, refusal)) = self.options.room.as_ref().filter(|_| picks.len() > 1) else { return Ok(()) };
        let sample_bytes = *self.sample_bytes.get_or_init(|| {
            let tensors = guarded(|| self.reader.decode(&picks[..1], epoch, 1, self)).unwrap_or_default();
            tensors.iter().map(|(_, tensor)| tensor.bytes().len()).sum()
        });
        let bytes = sample_bytes.saturating_mul(picks.len());
        if bytes > *most { Err(Error::Options((refusal.0)(picks.len(), bytes))) } else { Ok(()) }
    }
}
