//! A user's own [`ChunkReader`] as a table, so that it gets targets, splits and validation as a file does.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::own_cells::{cell, column_name, holds_images};
use super::{Block, Index, Span, Table, Value};
use crate::batch::common_len;
use crate::error::guarded;
use crate::loader::cache::{BufferPool, DecodedCache};
use crate::{Chunk, ChunkReader, Error, Fingerprint, NamedTensors, Origin, Result, Sample, SampleId, Samples};

/// The records that are decoded together when a whole chunk is looked through.
const RUN: usize = 32;
/// Targets are looked through several times before a run. A column up to this size is decoded only once for that.
const KEPT_COLUMN_BYTES: usize = 64 << 20;
const KEPT_CELL_BYTES: usize = 4 << 10;
/// The runs, spread over the data, whose larger columns count in its checksum.
const PROBES: usize = 4;

/// A reader of any type.
pub(crate) type AnyReader = Arc<dyn ChunkReader<Chunk = AnyChunk>>;

pub(crate) struct AnyChunk {
    index: usize,
    chunk: Box<dyn Any + Send + Sync>,
    records: usize,
    bytes: usize,
}

impl Chunk for AnyChunk {
    fn records(&self) -> usize {
        self.records
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

pub(crate) struct Erasing<R>(pub R);

impl<R: ChunkReader> Erasing<R> {
    fn own(chunk: &AnyChunk) -> &R::Chunk {
        chunk.chunk.downcast_ref().expect("a reader gets only its own chunks")
    }
}

impl<R: ChunkReader> ChunkReader for Erasing<R> {
    type Chunk = AnyChunk;

    fn chunk_count(&self) -> usize {
        self.0.chunk_count()
    }

    fn read_chunk(&self, index: usize) -> Result<AnyChunk> {
        let chunk = guarded(|| self.0.read_chunk(index))?;
        Ok(AnyChunk { index, records: chunk.records(), bytes: chunk.bytes(), chunk: Box::new(chunk) })
    }

    fn decode(&self, samples: &Samples<'_, AnyChunk>) -> Result<NamedTensors> {
        let own =
            samples.iter().map(|&Sample { chunk, id, key, cache }| Sample { chunk: Self::own(chunk), id, key, cache });
        let tensors = guarded(|| self.0.decode(&samples.with(own)))?;
        match common_len(&tensors).map_err(Error::Reader)? {
            rows if rows == samples.len() => Ok(tensors),
            rows => Err(Error::Reader(format!("it decoded {} records into {rows} rows", samples.len()))),
        }
    }

    fn reset(&self, epoch: u64) -> Result<()> {
        self.0.reset(epoch)
    }

    fn chunk_len(&self, index: usize) -> Option<usize> {
        self.0.chunk_len(index)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint()
    }

    fn shuffle_chunks(&self) -> usize {
        self.0.shuffle_chunks()
    }

    fn total_bytes(&self) -> Option<u64> {
        self.0.total_bytes()
    }

    fn origin(&self, chunk: &AnyChunk, id: SampleId) -> Origin {
        self.0.origin(Self::own(chunk), id)
    }
}

/// Decoded records that follow each other, or the fault of one.
#[derive(Clone)]
struct Run {
    records: Range<usize>,
    tensors: Result<NamedTensors>,
}

/// The table. Each chunk that has records is a block, and each of a sample's tensors is a column.
pub(crate) struct OwnTable {
    pub reader: AnyReader,
    index: Index,
    is_kept: Vec<bool>,
    /// The kept columns of each block.
    kept: Vec<OnceLock<Arc<[Run]>>>,
    checksum: OnceLock<u32>,
}

impl OwnTable {
    pub fn open(name: &str, reader: AnyReader) -> Result<Self> {
        guarded(|| reader.reset(0))?;
        let mut blocks = Vec::new();
        for index in 0..reader.chunk_count() {
            let rows = reader.chunk_len(index).map_or_else(|| reader.read_chunk(index).map(|read| read.records), Ok)?;
            blocks.extend((rows > 0).then_some(Span { start: index as u64, rows, ..Span::default() }));
        }
        let first = blocks.first().ok_or_else(|| Error::input(name, "it holds no samples"))?;
        let chunk = reader.read_chunk(first.start as usize)?;
        let runs = decode(&reader, &chunk, 0..chunk.records.min(RUN))?;
        let Some(run) = runs.iter().find(|run| run.tensors.is_ok()).or(runs.first()) else {
            return Err(miscounted(&chunk, first.rows));
        };
        let (tensors, samples) = (run.tensors.clone()?, blocks.iter().map(|span| span.rows).sum::<usize>());
        let sizes = Vec::from_iter(tensors.iter().map(|(_, tensor)| tensor.bytes().len() / run.records.len()));
        blocks.iter_mut().for_each(|span| span.bytes = (span.rows * sizes.iter().sum::<usize>()) as u64);
        let names = || tensors.iter().map(|(name, _)| name.as_str());
        let mut index = Index::new(name, names().map(|name| column_name(name).into()).collect(), Vec::new());
        index.image_columns = names().filter(|name| holds_images(name)).map(|name| column_name(name).into()).collect();
        Ok(Self {
            reader,
            is_kept: sizes.iter().map(|&size| size <= KEPT_CELL_BYTES.min(KEPT_COLUMN_BYTES / samples)).collect(),
            kept: blocks.iter().map(|_| OnceLock::new()).collect(),
            checksum: OnceLock::new(),
            index: Index { blocks, ..index },
        })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let lengths = Vec::from_iter(self.index.blocks.iter().map(|span| span.rows as u64));
        let checksum = crc32fast::hash(bytemuck::cast_slice(&lengths));
        let sizes = format!("{} in chunks with checksum {checksum:08x}", lengths.iter().sum::<u64>());
        self.reader.fingerprint().with("the number of the reader's samples", sizes)
    }

    /// A checksum of the kept columns, and of some samples of the others. `None` if the reader has a fingerprint.
    ///
    /// A column that differs between two decodings has randomness of its own, and says nothing of a change.
    pub fn checksum(&self) -> Result<Option<u32>> {
        if self.reader.fingerprint() != Fingerprint::default() {
            return Ok(None);
        } else if let Some(&checksum) = self.checksum.get() {
            return Ok(Some(checksum));
        }
        let (columns, blocks) = (&self.index.columns, &self.index.blocks);
        let add = |sums: &mut [crc32fast::Hasher], runs: &[Run]| {
            for (name, tensor) in runs.iter().flat_map(|run| run.tensors.iter().flatten()) {
                let column = columns.iter().position(|own| own == column_name(name));
                column.into_iter().for_each(|column| sums[column].update(tensor.bytes()));
            }
        };
        let [mut sums, mut again] = [(); 2].map(|()| vec![crc32fast::Hasher::new(); columns.len()]);
        for probe in 0..PROBES {
            let Span { start, rows, .. } = blocks[probe * blocks.len() / PROBES];
            let (chunk, first) = (self.reader.read_chunk(start as usize)?, probe * rows / PROBES);
            for sums in [&mut sums, &mut again] {
                add(sums, &decode(&self.reader, &chunk, first..chunk.records.min(first + RUN))?);
            }
        }
        let is_same =
            |(one, other): (&crc32fast::Hasher, crc32fast::Hasher)| one.clone().finalize() == other.finalize();
        let are_steady = Vec::from_iter(sums.iter().zip(again).map(is_same));
        for block in (0..blocks.len()).filter(|_| self.is_kept.contains(&true)) {
            add(&mut sums, &self.kept(block)?);
        }
        let steady = sums.into_iter().zip(are_steady).filter_map(|(sum, is_steady)| is_steady.then(|| sum.finalize()));
        Ok(Some(*self.checksum.get_or_init(|| crc32fast::hash(&Vec::from_iter(steady.flat_map(u32::to_le_bytes))))))
    }

    /// A block whose records are decoded only if its cells are asked for.
    pub fn undecoded(&self, block: usize, wanted: &[usize]) -> Result<OwnBlock> {
        let Span { start, rows, .. } = self.index.blocks[block];
        let chunk = self.reader.read_chunk(start as usize)?;
        if chunk.records != rows {
            return Err(miscounted(&chunk, rows));
        }
        Ok(self.block(block, wanted, Cells::Undecoded(chunk, Mutex::default())))
    }

    fn block(&self, block: usize, wanted: &[usize], cells: Cells) -> OwnBlock {
        let columns = wanted.iter().map(|&column| self.index.columns[column].clone()).collect();
        OwnBlock { reader: self.reader.clone(), chunk: self.index.blocks[block].start as usize, columns, cells }
    }

    fn kept(&self, block: usize) -> Result<Arc<[Run]>> {
        if let Some(runs) = self.kept[block].get() {
            return Ok(runs.clone());
        }
        let (undecoded, mut runs) = (self.undecoded(block, &[])?, Vec::new());
        let is_kept = |name: &str| self.index.columns.iter().zip(&self.is_kept).any(|(own, &is)| is && own == name);
        let chunk = undecoded.records().expect("it is undecoded");
        for first in (0..chunk.records).step_by(RUN) {
            for mut run in decode(&self.reader, chunk, first..chunk.records.min(first + RUN))? {
                run.tensors.iter_mut().for_each(|tensors| tensors.retain(|(name, _)| is_kept(column_name(name))));
                runs.push(run);
            }
        }
        Ok(self.kept[block].get_or_init(|| runs.into()).clone())
    }

    /// Decodes a batch as the reader would for a loader, with its random numbers and its padding. The block's rows are
    /// the `samples`, which are records of [undecoded](Self::undecoded) blocks.
    pub fn batch(&self, samples: &Samples<'_, AnyChunk>, wanted: &[usize]) -> Result<OwnBlock> {
        let run = Run { records: 0..samples.len(), tensors: Ok(self.reader.decode(samples)?) };
        let origins = samples.iter().map(|sample| self.reader.origin(sample.chunk, sample.id)).collect();
        Ok(self.block(0, wanted, Cells::Batch(run, origins)))
    }
}

fn miscounted(chunk: &AnyChunk, expected: usize) -> Error {
    Error::Reader(format!("chunk {} has {} records, where {expected} were counted", chunk.index, chunk.records))
}

/// One run, unless a record is bad. Its random numbers depend only on the record's place.
fn decode(reader: &AnyReader, chunk: &AnyChunk, records: Range<usize>) -> Result<Vec<Run>> {
    let (cache, buffers) = (&DecodedCache::new(0, None), &BufferPool::new(0));
    let sample = |record| Sample { chunk, id: chunk.id(record), key: chunk.id(record).plain_key(), cache };
    if records.is_empty() {
        return Ok(Vec::new());
    }
    match reader.decode(&Samples { samples: records.clone().map(sample).collect(), buffers, threads: 1 }) {
        Err(error) if !error.is_bad_input() => Err(error),
        Err(_) if records.len() > 1 => {
            let alone = records.map(|record| decode(reader, chunk, record..record + 1));
            Ok(alone.collect::<Result<Vec<_>>>()?.concat())
        }
        tensors => Ok(vec![Run { records, tensors }]),
    }
}

impl AnyChunk {
    pub fn id(&self, record: usize) -> SampleId {
        SampleId { chunk: self.index, record }
    }
}

impl Table for Arc<OwnTable> {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        Ok(Box::new(if wanted.iter().all(|&column| self.is_kept[column]) {
            self.block(block, wanted, Cells::Kept(self.kept(block)?))
        } else {
            self.undecoded(block, wanted)?
        }))
    }
}

enum Cells {
    Kept(Arc<[Run]>),
    /// With the records that were decoded last.
    Undecoded(AnyChunk, Mutex<Vec<Run>>),
    Batch(Run, Vec<Origin>),
}

pub(crate) struct OwnBlock {
    reader: AnyReader,
    chunk: usize,
    columns: Vec<String>,
    cells: Cells,
}

impl OwnBlock {
    fn push(&self, runs: &[Run], row: usize, cells: &mut Vec<Value<'_>>) -> Result<()> {
        let run = &runs[runs.partition_point(|run| run.records.end <= row)];
        let tensors = run.tensors.as_ref().map_err(Error::clone)?;
        for column in &self.columns {
            let found = tensors.iter().find(|(name, _)| column_name(name) == column);
            let named @ (_, tensor) =
                found.ok_or_else(|| self.origin(row).error(format_args!("it has no `{column}`")))?;
            let size = tensor.bytes().len() / run.records.len();
            cells.push(cell(named, &tensor.bytes()[(row - run.records.start) * size..][..size]));
        }
        Ok(())
    }
}

impl Block for OwnBlock {
    fn bytes(&self) -> usize {
        self.records().map_or(0, Chunk::bytes)
    }

    fn origin(&self, row: usize) -> Origin {
        match &self.cells {
            Cells::Kept(_) => Origin::file(format_args!("chunk {}", self.chunk)).at(format_args!("record {row}")),
            Cells::Undecoded(chunk, _) => self.reader.origin(chunk, chunk.id(row)),
            Cells::Batch(_, origins) => origins[row].clone(),
        }
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        match &self.cells {
            Cells::Kept(runs) => self.push(runs, row, cells),
            Cells::Batch(run, _) => self.push(std::slice::from_ref(run), row, cells),
            Cells::Undecoded(chunk, latest) => {
                let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
                if !latest.iter().any(|run| run.records.contains(&row)) {
                    let first = row / RUN * RUN;
                    *latest = decode(&self.reader, chunk, first..chunk.records.min(first + RUN))?;
                }
                self.push(&latest, row, cells)
            }
        }
    }

    fn records(&self) -> Option<&AnyChunk> {
        if let Cells::Undecoded(chunk, _) = &self.cells { Some(chunk) } else { None }
    }
}
