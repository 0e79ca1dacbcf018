//! A named run of bytes that can be read at any offset, from any thread.

use std::fs::Metadata;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::local::LocalFile;
use crate::{Error, Result};

/// Something that holds bytes.
pub(crate) trait Store: Send + Sync {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// The size of read that makes going through it in order efficient.
    fn stride(&self) -> usize {
        32 << 10
    }

    /// Tells it the checksum of `len` of its bytes, by which it can know its contents again if those are all.
    fn remember_checksum(&self, _len: u64, _checksum: u32) {}
}

/// The error for a file that is no longer the one that was opened. It is no bad sample, so it is never skipped.
pub(super) fn changed() -> io::Error {
    io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "it has changed since it was opened")
}

pub(super) fn checksum_of(mut reader: impl BufRead) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(hasher.finalize())
}

#[derive(Clone)]
pub(crate) struct Blob {
    name: Arc<str>,
    store: Arc<dyn Store>,
    span: Range<u64>,
}

impl Blob {
    pub fn new(name: &str, store: Arc<dyn Store>, span: Range<u64>) -> Self {
        Self { name: name.into(), store, span }
    }

    /// The file as it was `found`; reading any later version is an error. One that was not found is empty.
    pub fn local(path: PathBuf, found: Option<&Metadata>) -> Self {
        let span = 0..found.map_or(0, Metadata::len);
        Self::new(&path.display().to_string(), Arc::new(LocalFile::new(path, found)), span)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let found = path.metadata().map_err(|error| Error::io(path.display(), error))?;
        Ok(Self::local(path.into(), Some(&found)))
    }

    /// The path or URL that the user knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rename(&mut self, name: &str) {
        self.name = name.into();
    }

    pub fn len(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// Bad input in this file.
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::input(&self.name, cause)
    }

    pub fn io_error(&self, error: io::Error) -> Error {
        Error::io(&self.name, error)
    }

    pub fn slice(&self, start: u64, len: u64) -> Result<Self> {
        match start.checked_add(len) {
            Some(end) if end <= self.len() => {
                Ok(Self { span: self.span.start + start..self.span.start + end, ..self.clone() })
            }
            _ => Err(self.error(format_args!(
                "the file is cut short: it should hold {len} bytes from byte {start}, but ends at {}",
                self.len()
            ))),
        }
    }

    pub fn read(&self, start: u64, len: u64) -> Result<Vec<u8>> {
        let part = self.slice(start, len)?;
        let mut bytes = vec![0; len as usize];
        if len > 0 {
            self.store.read_at(part.span.start, &mut bytes).map_err(|error| self.io_error(error))?;
        }
        Ok(bytes)
    }

    /// Up to `len` bytes from the start.
    pub fn head(&self, len: u64) -> Result<Vec<u8>> {
        self.read(0, len.min(self.len()))
    }

    /// The CRC-32 of all its bytes.
    pub fn checksum(&self) -> Result<u32> {
        let checksum = checksum_of(self.reader()).map_err(|error| self.io_error(error))?;
        self.store.remember_checksum(self.len(), checksum);
        Ok(checksum)
    }

    pub fn reader(&self) -> BlobReader {
        self.reader_with_stride(self.store.stride())
    }

    /// A reader that fetches `stride` bytes at a time.
    pub fn reader_with_stride(&self, stride: usize) -> BlobReader {
        BlobReader { blob: self.clone(), position: 0, stride, buffer: Vec::new(), buffered: 0..0 }
    }
}

/// Unlike the standard buffered reader, it keeps its buffer through a seek, which archives do at every member.
pub(crate) struct BlobReader {
    blob: Blob,
    position: u64,
    stride: usize,
    buffer: Vec<u8>,
    buffered: Range<u64>,
}

impl BufRead for BlobReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.buffered.contains(&self.position) {
            let count = self.blob.len().saturating_sub(self.position).min(self.stride as u64);
            self.buffered = 0..0;
            self.buffer.resize(count as usize, 0);
            if count > 0 {
                self.blob.store.read_at(self.blob.span.start + self.position, &mut self.buffer)?;
            }
            self.buffered = self.position..self.position + count;
        }
        Ok(&self.buffer[(self.position - self.buffered.start) as usize..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count as u64;
    }
}

impl Read for BlobReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for BlobReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.blob.len().checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.position)
    }
}
