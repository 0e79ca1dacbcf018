//! The seam between a format and the loader.

use std::ops::Deref;
use std::sync::Arc;

use onnxfit_tensor::{DType, Tensor};

use crate::loader::cache::{BufferPool, DecodedCache};
use crate::{Fingerprint, Origin, Result, Rng, SampleId};

/// Tensors by name, in order.
pub type NamedTensors = Vec<(String, Tensor)>;

/// Undecoded records that are read together.
pub trait Chunk: Send + Sync + 'static {
    /// The number of records.
    fn records(&self) -> usize;
    /// The memory that the chunk holds, which counts against the loader's cache.
    fn bytes(&self) -> usize;
}

impl<T: Copy + Send + Sync + 'static> Chunk for Vec<T> {
    fn records(&self) -> usize {
        self.len()
    }

    fn bytes(&self) -> usize {
        size_of_val(self.as_slice())
    }
}

/// A data set that is read in chunks. The loader calls it from several threads at once.
///
/// The same chunk must always hold the same records: that is what makes order and resumption exact.
pub trait ChunkReader: Send + Sync + 'static {
    /// What a read gives.
    type Chunk: Chunk;

    /// The number of chunks.
    fn chunk_count(&self) -> usize;

    /// Reads one chunk, leaving its records undecoded.
    fn read_chunk(&self, index: usize) -> Result<Self::Chunk>;

    /// Decodes one or more records into tensors whose first axis runs over `samples`.
    ///
    /// Return the first error met: the loader then finds the bad samples by decoding each alone.
    fn decode(&self, samples: &Samples<'_, Self::Chunk>) -> Result<NamedTensors>;

    /// Called before an epoch starts or resumes, to reopen files or connections.
    fn reset(&self, _epoch: u64) -> Result<()> {
        Ok(())
    }

    /// The number of records in a chunk, if it is known without reading. An epoch's length is known only with it.
    fn chunk_len(&self, _index: usize) -> Option<usize> {
        None
    }

    /// Facts that change when the data does.
    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::default()
    }

    /// How many chunks to shuffle together, unless the options say.
    fn shuffle_chunks(&self) -> usize {
        64
    }

    /// About how many bytes all chunks hold, if they are the same in every epoch. Small data is then read only once.
    fn total_bytes(&self) -> Option<u64> {
        None
    }

    /// Where a record came from.
    fn origin(&self, _chunk: &Self::Chunk, id: SampleId) -> Origin {
        Origin::file(format_args!("chunk {}", id.chunk)).at(format_args!("record {}", id.record))
    }

    /// A record's weight, for the [`Weighted`](crate::sampler::Weighted) sampler.
    fn weight(&self, _chunk: &Self::Chunk, _record: usize) -> f64 {
        1.0
    }

    /// A record's length, for [`BucketByLength`](crate::sampler::BucketByLength).
    fn length(&self, _chunk: &Self::Chunk, _record: usize) -> usize {
        0
    }

    /// Memory is short, so nothing is to be kept only to save time.
    #[doc(hidden)]
    fn economise(&mut self) {}
}

impl<R: ChunkReader> ChunkReader for Arc<R> {
    type Chunk = R::Chunk;

    fn chunk_count(&self) -> usize {
        R::chunk_count(self)
    }
    fn read_chunk(&self, index: usize) -> Result<R::Chunk> {
        R::read_chunk(self, index)
    }
    fn decode(&self, samples: &Samples<'_, R::Chunk>) -> Result<NamedTensors> {
        R::decode(self, samples)
    }
    fn reset(&self, epoch: u64) -> Result<()> {
        R::reset(self, epoch)
    }
    fn chunk_len(&self, index: usize) -> Option<usize> {
        R::chunk_len(self, index)
    }
    fn fingerprint(&self) -> Fingerprint {
        R::fingerprint(self)
    }
    fn shuffle_chunks(&self) -> usize {
        R::shuffle_chunks(self)
    }
    fn total_bytes(&self) -> Option<u64> {
        R::total_bytes(self)
    }
    fn origin(&self, chunk: &R::Chunk, id: SampleId) -> Origin {
        R::origin(self, chunk, id)
    }
    fn weight(&self, chunk: &R::Chunk, record: usize) -> f64 {
        R::weight(self, chunk, record)
    }
    fn length(&self, chunk: &R::Chunk, record: usize) -> usize {
        R::length(self, chunk, record)
    }
}

impl SampleId {
    /// The key of a [plain](Sample::is_plain) sample.
    pub(crate) fn plain_key(self) -> [u64; 3] {
        [u64::MAX, self.chunk as u64, self.record as u64]
    }
}

/// One record that is to be decoded.
pub struct Sample<'a, C> {
    /// The chunk that holds it.
    pub chunk: &'a C,
    /// The chunk's index, and the record's index within the chunk.
    pub id: SampleId,
    pub(crate) key: [u64; 3],
    pub(crate) cache: &'a DecodedCache,
}

impl<C> Sample<'_, C> {
    /// Random numbers for augmentation: a pure function of the seed, the epoch and the position in the epoch.
    pub fn rng(&self) -> Rng {
        Rng::keyed(&self.key)
    }

    /// Whether it is looked at or held out, rather than learnt from. Its random numbers then depend on its place alone.
    #[doc(hidden)]
    pub fn is_plain(&self) -> bool {
        self.key == self.id.plain_key()
    }

    /// Whether [`cached`](Self::cached) may keep what it is given.
    pub fn is_caching(&self) -> bool {
        self.cache.is_open()
    }

    /// The result of `decode`, which also gives its size in bytes. It is computed only once for each record if the
    /// results for the whole data set fit in the loader's cache.
    pub fn cached<T: Send + Sync + 'static>(&self, decode: impl FnOnce() -> Result<(T, usize)>) -> Result<Arc<T>> {
        if let Some(found) =
            self.cache.get(self.id, std::any::TypeId::of::<T>()).and_then(|value| value.downcast().ok())
        {
            return Ok(found);
        }
        let (value, bytes) = decode()?;
        let value = Arc::new(value);
        self.cache.offer(self.id, value.clone(), bytes);
        Ok(value)
    }
}

/// The records of one batch. There is at least one.
pub struct Samples<'a, C> {
    pub(crate) samples: Vec<Sample<'a, C>>,
    pub(crate) buffers: &'a BufferPool,
    /// How many threads may work on this batch.
    pub(crate) threads: usize,
}

impl<'a, C> Samples<'a, C> {
    /// The same batch, with its records seen in other chunks.
    pub(crate) fn with<D>(&self, samples: impl Iterator<Item = Sample<'a, D>>) -> Samples<'a, D> {
        Samples { samples: samples.collect(), buffers: self.buffers, threads: self.threads }
    }

    /// A tensor to fill, with an axis for the samples before `shape`. It may hold an earlier batch's values.
    pub fn buffer(&self, dtype: DType, shape: &[usize]) -> Tensor {
        self.buffers.take(dtype, [&[self.samples.len()], shape].concat())
    }
}

impl<'a, C> Deref for Samples<'a, C> {
    type Target = [Sample<'a, C>];

    fn deref(&self) -> &Self::Target {
        &self.samples
    }
}
