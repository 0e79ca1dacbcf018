//! A log file that a resume can wind back.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use serde_json::Value;

use super::files::truncate;
use crate::{Error, Result};

/// The least time between two writes, in seconds.
const FLUSH_INTERVAL: f64 = 1.0;

/// An append-only file whose length goes into checkpoints. A resume cuts off what came later, and writes it again.
#[derive(Debug, Default)]
pub struct Journal {
    file: Option<(File, PathBuf)>,
    length: u64,
    /// Whole records that are yet to be written.
    pub buffer: Vec<u8>,
    flushed_at: f64,
}

impl Journal {
    /// Opens the file, keeping as much of it as the loaded state says. Returns whether it is now empty.
    pub fn open(&mut self, path: PathBuf) -> Result<bool> {
        let open = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let file = File::options().append(true).create(true).open(&path)?;
            let length = file.metadata()?.len();
            if length > self.length {
                truncate(&path, self.length)?;
            }
            Ok((file, length))
        };
        let (file, length) = open().map_err(Error::io("write", &path))?;
        if length < self.length {
            tracing::warn!("{} is shorter than at the checkpoint, so some of its records are lost", path.display());
            self.length = length;
        }
        self.file = Some((file, path));
        Ok(self.length == 0)
    }

    /// Flushes unless that was done a moment ago. `now` is the run's time in seconds.
    pub fn flush_if_due(&mut self, now: f64) -> Result<()> {
        if self.buffer.is_empty() || now - self.flushed_at < FLUSH_INTERVAL {
            return Ok(());
        }
        self.flushed_at = now;
        self.flush()
    }

    pub fn flush(&mut self) -> Result<()> {
        if let Some((file, path)) = &mut self.file {
            if let Err(error) = file.write_all(&self.buffer) {
                // Leave no half record behind.
                let _ = truncate(path, self.length);
                return Err(Error::io("write", path)(error));
            }
            self.length += self.buffer.len() as u64;
        }
        self.buffer.clear();
        Ok(())
    }

    pub fn state(&mut self) -> Result<Value> {
        self.flush()?;
        Ok(self.length.into())
    }

    pub fn load_state(&mut self, state: Value) -> Result<()> {
        self.length = serde_json::from_value(state)?;
        Ok(())
    }
}
