//! A file as a source for the protobuf decoder, which then copies each weight straight to its own place.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use prost::bytes::Buf;

const BUFFER_BYTES: usize = 128 << 10;
/// The decoder cannot be told of a failed read. It gets zeros instead, which no field starts with.
static ZEROS: [u8; 4096] = [0; 4096];

pub(super) struct FileStream {
    reader: BufReader<File>,
    remaining: usize,
    failure: Option<io::Error>,
}

impl FileStream {
    pub fn open(path: &Path, len: usize) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
        reader.fill_buf()?;
        Ok(Self { reader, remaining: len, failure: None })
    }

    /// Whether all that it gave came from the file.
    pub fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    fn skip(&mut self, count: usize) -> io::Result<()> {
        self.reader.seek_relative(count as i64)?;
        let has_ended = self.remaining > 0 && self.reader.fill_buf()?.is_empty();
        if has_ended { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

impl Buf for FileStream {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let read = self.reader.buffer();
        let bytes = if read.is_empty() || self.failure.is_some() { &ZEROS } else { read };
        &bytes[..bytes.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        self.remaining -= count;
        if self.failure.is_none() {
            self.failure = self.skip(count).err();
        }
    }
}
