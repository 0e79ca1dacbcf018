//! The order of an epoch: which chunks make each window, and how a window is cut into batches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Context;
use super::erased::Loaded;
use super::options::Portion;
use super::state::Cursor;
use crate::batch::share;
use crate::error::guarded;
use crate::sampler::{Draw, Sampler};
use crate::{Error, Result, Rng};

const CHUNK_STREAM: u64 = 1;
const EXAMPLE_STREAM: u64 = 2;

/// A chunk that is read once, by whichever thread asks first.
pub(super) struct LazyChunk {
    pub index: usize,
    loaded: OnceLock<Result<Loaded>>,
}

impl LazyChunk {
    pub fn new(index: usize) -> Arc<Self> {
        Arc::new(Self { index, loaded: OnceLock::new() })
    }

    pub fn load(&self, context: &Context) -> &Result<Loaded> {
        let read = || {
            let (index, chunk) = (self.index, context.reader.read_chunk(self.index)?);
            match context.reader.chunk_len(index) {
                Some(len) if len != chunk.records => {
                    Err(Error::Reader(format!("chunk {index} has {} records, but its length is {len}", chunk.records)))
                }
                _ => Ok(chunk),
            }
        };
        self.loaded.get_or_init(|| guarded(read))
    }

    pub fn is_read(&self) -> bool {
        self.loaded.get().is_some()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.loaded.get(), Some(Err(_)))
    }
}

/// An epoch's chunks, cut into windows of nearly equal size: a small last window would be poorly mixed.
pub(super) struct Windows {
    chunks: Vec<usize>,
    count: usize,
}

impl Windows {
    pub fn of_epoch(context: &Context, epoch: u64) -> Result<Self> {
        let length = |chunk| context.reader.chunk_len(chunk).unwrap_or(0);
        let mut draw = Draw {
            count: context.chunk_count,
            window_chunks: context.window_chunks,
            batch_size: context.options.batch_size,
            position: 0,
            rng: Rng::keyed(&[context.options.seed, epoch, 0, CHUNK_STREAM]),
            weight: &|_| 1.0,
            length: &length,
        };
        let chunks = sample(&*context.options.chunk_sampler, &mut draw)?;
        Ok(Self { count: chunks.len().div_ceil(context.window_chunks), chunks })
    }

    fn get(&self, window: usize) -> &[usize] {
        &self.chunks[share(self.chunks.len(), self.count, window)]
    }

    /// The number of samples that are drawn, if the reader knows its chunks' lengths.
    pub fn samples(&self, context: &Context) -> Option<u64> {
        let drawn = |window| {
            let records = self.get(window).iter().map(|&chunk| context.reader.chunk_len(chunk)).sum::<Option<usize>>();
            Some(context.options.example_sampler.draws(records?) as u64)
        };
        (0..self.count).map(drawn).sum()
    }
}

fn sample(sampler: &dyn Sampler, draw: &mut Draw<'_>) -> Result<Vec<usize>> {
    let order = guarded(|| sampler.order(draw))?;
    match order.iter().find(|&&item| item >= draw.count) {
        Some(item) => Err(Error::Reader(format!("sampler `{}` drew item {item} of {}", sampler.name(), draw.count))),
        None => Ok(order),
    }
}

/// The chunks that are shuffled together. Their records are numbered from 0 as items.
#[derive(Default)]
struct Window {
    chunks: Vec<Arc<LazyChunk>>,
    first_items: Vec<usize>,
    order: Vec<usize>,
    /// How many of the chunks that follow may be read while it is in use.
    read_ahead: usize,
}

impl Window {
    fn locate(&self, item: usize) -> (&Arc<LazyChunk>, usize) {
        let chunk = self.first_items.partition_point(|&first| first <= item) - 1;
        (&self.chunks[chunk], item - self.first_items[chunk])
    }
}

/// The records of one global batch.
pub(super) struct Cut {
    pub records: Vec<(Arc<LazyChunk>, usize)>,
    /// Those that this worker decodes.
    pub own: Range<usize>,
    /// The errors of unreadable chunks whose length is unknown, and which so have no records.
    pub lost_chunks: Vec<Error>,
    pub start: Cursor,
    pub end: Cursor,
}

/// The threads that work beside a [`Cutter`].
pub(super) trait Helpers {
    fn read_ahead(&self, chunks: &[Arc<LazyChunk>]);
    fn is_cancelled(&self) -> bool;
}

/// Walks through one epoch.
pub(super) struct Cutter {
    context: Arc<Context>,
    portion: Portion,
    windows: Windows,
    cursor: Cursor,
    window: Option<Window>,
    /// Chunks from the cursor's window on that were announced for reading but are not yet in use.
    ahead: VecDeque<Arc<LazyChunk>>,
    /// The index in the epoch's order of the first chunk that was not announced.
    announced: usize,
}

impl Cutter {
    pub fn new(context: Arc<Context>, cursor: Cursor, portion: Portion) -> Result<Self> {
        let windows = Windows::of_epoch(&context, cursor.epoch)?;
        let announced = share(windows.chunks.len(), windows.count.max(1), cursor.window.min(windows.count)).start;
        Ok(Self { context, portion, windows, cursor, window: None, ahead: VecDeque::new(), announced })
    }

    /// The next batch; it has no records at the end of the epoch.
    pub fn cut(&mut self, helpers: &dyn Helpers) -> Result<Cut> {
        let batch_size = self.context.options.batch_size;
        let (mut records, mut lost_chunks) = (Vec::new(), Vec::new());
        let others = self.samples_before_ticket()?;
        self.advance(others, helpers, &mut lost_chunks, |_, _| {})?;
        let start = self.cursor;
        self.advance(batch_size, helpers, &mut lost_chunks, |window, items| {
            let located = items.iter().map(|&item| window.locate(item));
            records.extend(located.map(|(chunk, record)| (chunk.clone(), record)));
        })?;
        if self.context.options.drop_last && records.len() < batch_size {
            records.clear();
        }
        let own = self.portion.share_of(records.len());
        Ok(Cut { records, own, lost_chunks, start, end: self.cursor })
    }

    /// Draws a ticket, if there are any. The samples from here to its batch are other loaders'.
    fn samples_before_ticket(&self) -> Result<usize> {
        let Some(tickets) = &self.portion.tickets else { return Ok(0) };
        let number = tickets(self.cursor.epoch);
        let gap = number.saturating_mul(self.context.options.batch_size as u64).checked_sub(self.cursor.position);
        let gap =
            gap.ok_or_else(|| Error::Reader(format!("it drew the ticket of batch {number}, which it has passed")))?;
        Ok(usize::try_from(gap).unwrap_or(usize::MAX))
    }

    /// Moves over `count` samples, or as many as the epoch has left, and shows them to `visit` window by window.
    fn advance(
        &mut self,
        mut count: usize,
        helpers: &dyn Helpers,
        lost: &mut Vec<Error>,
        mut visit: impl FnMut(&Window, &[usize]),
    ) -> Result<()> {
        while count > 0 && self.cursor.window < self.windows.count {
            let window = match self.window.take() {
                Some(window) => window,
                None => self.open_window(helpers, lost)?,
            };
            let rest = window.order.get(self.cursor.offset..).unwrap_or_default();
            let taken = rest.len().min(count);
            visit(&window, &rest[..taken]);
            count -= taken;
            self.cursor.position += taken as u64;
            if taken < rest.len() {
                self.cursor.offset += taken;
                // Until then, batches that wait for the consumer may hold the window before this one.
                if self.cursor.offset >= window.order.len() / 4 {
                    self.read_ahead(window.read_ahead, helpers);
                }
                self.window = Some(window);
            } else {
                self.cursor = Cursor { window: self.cursor.window + 1, offset: 0, ..self.cursor };
            }
        }
        Ok(())
    }

    /// Makes sure that `count` chunks are on their way, or as many as the epoch has left.
    fn read_ahead(&mut self, count: usize, helpers: &dyn Helpers) {
        let coming = self.windows.chunks[self.announced..].iter().take(count.saturating_sub(self.ahead.len()));
        let fresh: Vec<_> = coming.map(|&index| self.context.chunk(index)).collect();
        if !fresh.is_empty() {
            helpers.read_ahead(&fresh);
            self.announced += fresh.len();
            self.ahead.extend(fresh);
        }
    }

    fn open_window(&mut self, helpers: &dyn Helpers, lost: &mut Vec<Error>) -> Result<Window> {
        let context = self.context.clone();
        let size = self.windows.get(self.cursor.window).len();
        self.read_ahead(size, helpers);
        let mut window = Window { chunks: self.ahead.drain(..size).collect(), ..Window::default() };
        let (mut items, mut bytes) = (0, 0);
        for chunk in &window.chunks {
            if helpers.is_cancelled() {
                return Err(Error::Reader("the loader was stopped".into()));
            }
            window.first_items.push(items);
            // A bad chunk keeps its places if it can, so that the order of the others does not depend on it.
            match (chunk.load(&context), context.reader.chunk_len(chunk.index)) {
                (Ok(loaded), _) => (items, bytes) = (items + loaded.records, bytes + loaded.bytes),
                (Err(_), Some(len)) if len > 0 => items += len,
                (Err(error), _) if self.cursor.offset == 0 => lost.push(error.clone()),
                (Err(_), _) => {}
            }
        }
        let affordable = context.read_ahead_bytes().saturating_sub(bytes) / (bytes / size.max(1)).max(1);
        if context.options.threads > 0 {
            window.read_ahead = affordable.min(size.max(2 * context.options.threads));
        }
        window.order = self.order_examples(&window, items)?;
        Ok(window)
    }

    fn order_examples(&self, window: &Window, count: usize) -> Result<Vec<usize>> {
        let Context { reader, options, window_chunks, .. } = &*self.context;
        let record = |item| {
            let (chunk, record) = window.locate(item);
            Some((chunk.load(&self.context).as_ref().ok()?, record))
        };
        let mut draw = Draw {
            count,
            window_chunks: *window_chunks,
            batch_size: options.batch_size,
            position: self.cursor.position - self.cursor.offset as u64,
            rng: Rng::keyed(&[options.seed, self.cursor.epoch, self.cursor.window as u64, EXAMPLE_STREAM]),
            weight: &|item| record(item).map_or(1.0, |(chunk, record)| reader.weight(chunk, record)),
            length: &|item| record(item).map_or(0, |(chunk, record)| reader.length(chunk, record)),
        };
        let mut order = sample(&*options.example_sampler, &mut draw)?;
        if let Some(policy) = &options.policy {
            policy.arrange(&mut order, &mut draw);
        }
        Ok(order)
    }
}
