//! A reader without its chunk type, so that the loader is compiled once and is not generic.

use std::any::Any;

use super::Context;
use crate::{Chunk, ChunkReader, NamedTensors, Origin, Result, Sample, SampleId, Samples};

pub(super) struct Loaded {
    chunk: Box<dyn Any + Send + Sync>,
    pub records: usize,
    pub bytes: usize,
}

/// A record to decode, and its position in the epoch.
#[derive(Clone, Copy)]
pub(super) struct Pick<'a> {
    pub chunk: &'a Loaded,
    pub id: SampleId,
    pub position: u64,
}

pub(super) trait AnyReader: Send + Sync {
    fn read_chunk(&self, index: usize) -> Result<Loaded>;
    fn decode(&self, picks: &[Pick<'_>], epoch: u64, threads: usize, context: &Context) -> Result<NamedTensors>;
    fn reset(&self, epoch: u64) -> Result<()>;
    fn chunk_len(&self, index: usize) -> Option<usize>;
    fn origin(&self, chunk: &Loaded, id: SampleId) -> Origin;
    fn weight(&self, chunk: &Loaded, record: usize) -> f64;
    fn length(&self, chunk: &Loaded, record: usize) -> usize;
    fn economise(&mut self);
}

impl Loaded {
    fn typed<C: Chunk>(&self) -> &C {
        self.chunk.downcast_ref().expect("a chunk goes back only to the reader that read it")
    }
}

impl<R: ChunkReader> AnyReader for R {
    fn read_chunk(&self, index: usize) -> Result<Loaded> {
        let chunk = ChunkReader::read_chunk(self, index)?;
        Ok(Loaded { records: chunk.records(), bytes: chunk.bytes(), chunk: Box::new(chunk) })
    }

    fn decode(&self, picks: &[Pick<'_>], epoch: u64, threads: usize, context: &Context) -> Result<NamedTensors> {
        let samples = picks.iter().map(|pick| Sample {
            chunk: pick.chunk.typed(),
            id: pick.id,
            key: [context.options.seed, epoch, pick.position],
            cache: &context.decoded,
        });
        ChunkReader::decode(self, &Samples { samples: samples.collect(), buffers: &context.buffers, threads })
    }

    fn reset(&self, epoch: u64) -> Result<()> {
        ChunkReader::reset(self, epoch)
    }

    fn chunk_len(&self, index: usize) -> Option<usize> {
        ChunkReader::chunk_len(self, index)
    }

    fn origin(&self, chunk: &Loaded, id: SampleId) -> Origin {
        ChunkReader::origin(self, chunk.typed(), id)
    }

    fn weight(&self, chunk: &Loaded, record: usize) -> f64 {
        ChunkReader::weight(self, chunk.typed(), record)
    }

    fn length(&self, chunk: &Loaded, record: usize) -> usize {
        ChunkReader::length(self, chunk.typed(), record)
    }

    fn economise(&mut self) {
        ChunkReader::economise(self);
    }
}
