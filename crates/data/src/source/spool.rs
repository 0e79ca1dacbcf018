//! An unnamed temporary file for data that cannot be read at random as it lies, such as a gzip stream.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex};

use super::Blob;
use crate::limits::{check_unpacked_bytes, max_unpacked_bytes};
use crate::loader::lock;
use crate::{Error, Result};

/// One file serves many of a data set's files. It is made on first use, and vanishes with the last blob in it.
#[derive(Default)]
pub(crate) struct Spool {
    file: Option<Arc<Mutex<File>>>,
    len: u64,
}

fn temporary_error(error: io::Error) -> Error {
    Error::io(format_args!("a temporary file in {}", std::env::temp_dir().display()), io::Error::other(error))
}

impl Spool {
    pub fn len(&self) -> u64 {
        self.len
    }

    fn file(&mut self) -> Result<Arc<Mutex<File>>> {
        let file = match self.file.take() {
            Some(file) => file,
            None => Arc::new(Mutex::new(tempfile::tempfile().map_err(temporary_error)?)),
        };
        Ok(self.file.insert(file).clone())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let file = self.file()?;
        let mut file = lock(&file);
        file.seek(SeekFrom::Start(self.len)).and_then(|_| file.write_all(bytes)).map_err(temporary_error)?;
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
