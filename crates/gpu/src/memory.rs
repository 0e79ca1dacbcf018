//! A GPU's memory, in pages that each fit one binding, and the copies to and from it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use onnxfit_error::Result;
use onnxfit_tensor::{Tensor, TensorType};
use wgpu::BufferUsages;

use crate::context::Context;
use crate::words::{WORD, narrow, words_of};
use crate::{GpuKind, Shared};

/// A larger tensor crosses to or from the host in pieces of so many bytes, so that it is not there twice.
const STAGED_BYTES: usize = 32 << 20;

/// Zeros at first.
pub(crate) struct Allocation {
    gpu: Arc<Shared>,
    /// No other allocation has had it.
    pub id: u64,
    pub pages: Vec<wgpu::Buffer>,
}

impl Allocation {
    pub fn new(gpu: &Arc<Shared>, words: usize) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mut allocation = Self { gpu: gpu.clone(), id: COUNT.fetch_add(1, Ordering::Relaxed), pages: Vec::new() };
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        for start in (0..words).step_by(gpu.page_words) {
            let page = gpu.context.buffer(WORD * gpu.page_words.min(words - start), usage)?;
            allocation.count(page.size() as isize);
            allocation.pages.push(page);
        }
        Ok(allocation)
    }

    fn count(&self, bytes: isize) {
        let Shared { context, held, peak, .. } = &*self.gpu;
        peak.fetch_max(held.fetch_add(bytes, Ordering::Relaxed) + bytes, Ordering::Relaxed);
        // A software driver's memory is the process's own.
        if context.info.kind != GpuKind::Software {
            onnxfit_runtime::memory::count_device_bytes(bytes);
        }
    }

    /// Each page that has some of these words, with the offset and the length of its part in bytes.
    fn pieces(&self, words: Range<usize>) -> impl Iterator<Item = (&wgpu::Buffer, u64, usize)> {
        let (size, mut start) = (self.gpu.page_words, words.start);
        std::iter::from_fn(move || {
            let len = (words.end - start).min(size - start % size).min(STAGED_BYTES / WORD);
            let first = start;
            start += len;
            (len > 0).then(|| (&self.pages[first / size], (WORD * (first % size)) as u64, WORD * len))
        })
    }

    /// Takes effect after all that has been submitted, and before the next submission.
    pub fn write(&self, word: usize, mut bytes: &[u8]) {
        for (page, offset, len) in self.pieces(word..word + bytes.len() / WORD) {
            self.gpu.context.queue.write_buffer(page, offset, &bytes[..len]);
            bytes = &bytes[len..];
        }
    }

    /// As [`write`](Self::write), for weights. A write holds a staging buffer until it is done, so this waits at times.
    pub fn upload(&self, word: usize, bytes: &[u8]) -> Result<()> {
        for (piece, word) in bytes.chunks(STAGED_BYTES).zip((word..).step_by(STAGED_BYTES / WORD)) {
            self.write(word, piece);
            if self.gpu.staged.fetch_add(piece.len(), Ordering::Relaxed) + piece.len() >= STAGED_BYTES {
                self.gpu.staged.store(0, Ordering::Relaxed);
                self.gpu.context.finish()?;
            }
        }
        self.gpu.context.check()
    }

    /// Adds a copy of some words to the commands.
    pub fn download(&self, encoder: &mut wgpu::CommandEncoder, words: Range<usize>) -> Result<Download> {
        let ((sender, mapped), mut pieces) = (mpsc::channel(), Vec::new());
        for (page, offset, len) in self.pieces(words) {
            let staging = self.gpu.context.buffer(len, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
            encoder.copy_buffer_to_buffer(page, offset, &staging, 0, len as u64);
            let sender = sender.clone();
            encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
            pieces.push((staging, len));
        }
        Ok(Download { pieces, mapped })
    }

    /// The tensor that it holds, once all that has been submitted has run.
    pub fn read(&self, ty: &TensorType) -> Result<Tensor> {
        let (context, words) = (&self.gpu.context, words_of(ty));
        let piece = |start: usize| {
            let mut encoder = context.encoder();
            let download = self.download(&mut encoder, start..words.min(start + STAGED_BYTES / WORD))?;
            context.submit(encoder).map(|()| download)
        };
        tensor_of(context, ty, (0..words).step_by(STAGED_BYTES / WORD).map(piece))
    }

    pub fn duplicate(&self, words: usize) -> Result<Self> {
        let (copy, mut encoder) = (Self::new(&self.gpu, words)?, self.gpu.context.encoder());
        self.pages
            .iter()
            .zip(&copy.pages)
            .for_each(|(from, to)| encoder.copy_buffer_to_buffer(from, 0, to, 0, to.size()));
        self.gpu.context.submit(encoder).map(|()| copy)
    }
}

/// The bind groups of idle plans would keep the pages otherwise.
impl Drop for Allocation {
    fn drop(&mut self) {
        for page in &self.pages {
            self.count(-(page.size() as isize));
            page.destroy();
        }
    }
}

/// The tensor that these downloads make up.
pub(crate) fn tensor_of(
    context: &Context,
    ty: &TensorType,
    downloads: impl IntoIterator<Item = Result<Download>>,
) -> Result<Tensor> {
    Tensor::filled_by(ty, |bytes| {
        let mut filled = 0;
        let mut take = |words: &[u8]| filled += narrow(ty.dtype, words, &mut bytes[filled..]);
        downloads.into_iter().try_for_each(|download| download?.wait(context, &mut take))
    })
}

/// Words on their way to the host.
pub(crate) struct Download {
    pieces: Vec<(wgpu::Buffer, usize)>,
    mapped: mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Download {
    /// Waits for the submission that has the copy, and shows `take` each piece.
    pub fn wait(self, context: &Context, mut take: impl FnMut(&[u8])) -> Result<()> {
        for _ in &self.pieces {
            context.receive(&self.mapped)?.unwrap_or_else(|cause| context.fail(format_args!("was lost: {cause}")));
        }
        context.check()?;
        for (staging, len) in &self.pieces {
            match staging.get_mapped_range(..) {
                Ok(bytes) => take(&bytes[..*len]),
                Err(cause) => context.fail(format_args!("was lost: {cause}")),
            }
        }
        context.check()
    }
}
