//! An unnamed temporary file for data that cannot be read at random as it lies, such as a gzip stream.

use std::io::{self, Read};
use std::sync::Arc;

use positioned_io::{RandomAccessFile, ReadAt, WriteAt};

use super::Blob;
use super::blob::Store;
use crate::limits::{check_unpacked_bytes, max_unpacked_bytes};
use crate::{Error, Result};

/// One file serves many of a data set's files. It is made on first use, and vanishes with the last blob in it.
#[derive(Default)]
pub(crate) struct Spool {
    file: Option<Arc<RandomAccessFile>>,
    len: u64,
}

impl Store for RandomAccessFile {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(offset, into)
    }
}

fn temporary_error(error: io::Error) -> Error {
    Error::io(format_args!("a temporary file in {}", std::env::temp_dir().display()), io::Error::other(error))
}

impl Spool {
    pub fn len(&self) -> u64 {
        self.len
    }

    fn file(&mut self) -> Result<Arc<RandomAccessFile>> {
        let file = match self.file.take() {
            Some(file) => file,
            None => Arc::new(tempfile::tempfile().and_then(RandomAccessFile::try_new).map_err(temporary_error)?),
        };
        Ok(self.file.insert(file).clone())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        (&*self.file()?).write_all_at(self.len, bytes).map_err(temporary_error)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// What was appended since the spool's length was `start`.
    pub fn since(&mut self, start: u64, name: &str) -> Result<Blob> {
        Ok(Blob::new(name, self.file()?, start..self.len))
    }

    /// Stores `stream`, which is the unpacked form of `packed`.
    pub fn unpack(&mut self, packed: &Blob, stream: impl Read) -> Result<Blob> {
        let start = self.len;
        let mut stream = stream.take(max_unpacked_bytes(packed.len()).saturating_add(1));
        let mut buffer = vec![0; 256 << 10];
        loop {
            match stream.read(&mut buffer).map_err(|error| packed.io_error(error))? {
                0 => break,
                count => self.append(&buffer[..count])?,
            }
        }
        check_unpacked_bytes(self.len - start, packed.len()).map_err(|cause| packed.error(cause))?;
        self.since(start, packed.name())
    }

    /// The blob's contents, unpacked if they are gzipped.
    pub fn gunzip(&mut self, blob: Blob) -> Result<Blob> {
        if blob.head(2)? != [0x1f, 0x8b] {
            return Ok(blob);
        }
        self.unpack(&blob, flate2::bufread::MultiGzDecoder::new(blob.reader()))
    }
}
