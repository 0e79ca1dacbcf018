//! Claiming a run folder.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::files::{Staging, names_in};
use crate::settings::CONFIG_FILE;
use crate::{Error, Result, Settings};

pub const BEST: &str = "best";
pub const LAST: &str = "last";
pub const CHECKPOINTS: &str = "checkpoints";
/// Tells a run whose checkpoints were removed from one that was killed before its first.
pub const CHECKPOINTED: &str = ".checkpointed";
const TEST_FILE: &str = "test-scores.json";
pub const BASELINES_FILE: &str = "baselines.json";
pub const METRICS_FILE: &str = "metrics.jsonl";
pub const REPORT_FILE: &str = "report.html";
const TENSORBOARD: &str = "tensorboard";
pub const TENSORBOARD_FILE: &str = "tensorboard/events.out.tfevents.0.onnxfit";

/// A folder that this process alone may write a run into.
#[derive(Debug)]
pub struct RunFolder {
    path: PathBuf,
    is_new: bool,
    settings: Settings,
    /// The system releases the lock when the process ends, however it ends.
    lock: File,
}

impl RunFolder {
    /// Creates and locks the folder, and writes the `config.toml` of a new run.
    ///
    /// A folder that holds a run is refused, unless `resume` is set and `settings` differ only as they allow.
    pub fn open(path: impl Into<PathBuf>, settings: &Settings, resume: bool) -> Result<Self> {
        let path = path.into();
        let lock = lock(&path)?;
        let stored = if resume { Settings::stored(&path)? } else { None };
        if let Some(stored) = &stored {
            settings.check_resume(stored, &path)?;
        } else if let Some(file) = run_files(&path)?.into_iter().next() {
            return Err(if resume || Settings::stored(&path).is_ok_and(|stored| stored.is_none()) {
                let path = path.display();
                Error::Options(format!("{path} holds {file}, but no run to resume; choose another --out"))
            } else {
                Error::FolderTaken { folder: path, file }
            });
        }
        let folder = Self { path, is_new: stored.is_none(), settings: settings.clone(), lock };
        if folder.is_new {
            // Left behind if the visible files of an earlier run were removed.
            let _ = fs::remove_file(folder.path.join(CHECKPOINTED));
            folder.record_settings()?;
        }
        Ok(folder)
    }

    /// Writes `config.toml`. A resume does so only once nothing can refuse it.
    pub(crate) fn record_settings(&self) -> Result<()> {
        let staging = Staging::new(&self.path)?;
        let written = fs::write(staging.path().join(CONFIG_FILE), self.settings.to_text());
        written.map_err(Error::io("write", &self.path.join(CONFIG_FILE)))?;
        staging.publish_files(&self.path, CONFIG_FILE)
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the folder held no run before.
    pub(crate) fn is_new(&self) -> bool {
        self.is_new
    }

    /// Removes the files of a new run that failed before its first step, so that the folder can be used again.
    pub(crate) fn abandon(&self) {
        if self.is_new {
            for name in run_files(&self.path).unwrap_or_default() {
                let path = self.path.join(name);
                let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            }
        }
    }

    /// Writes the scores on a test part into the folder of a run that has ended.
    #[doc(hidden)]
    pub fn record_test(folder: &Path, metrics: &crate::Metrics) -> Result<()> {
        super::replace(&folder.join(TEST_FILE), &(serde_json::to_string_pretty(metrics)? + "\n"))
    }

    /// A run that goes on may find another best model.
    pub(crate) fn forget_test(&self) {
        let _ = fs::remove_file(self.path.join(TEST_FILE));
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // Closing the file is not enough while a forked child holds a copy of it.
        let _ = self.lock.unlock();
    }
}

fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(".lock");
    // Windows does not lock through a handle that only appends.
    let open = || File::options().read(true).append(true).create(true).open(&path);
    let opened = fs::create_dir_all(folder).and_then(|()| open());
    let file = opened.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::NotADirectory | ErrorKind::NotFound | ErrorKind::PermissionDenied => {
            Error::Options(format!("{} cannot be a run folder: {error}", folder.display()))
        }
        _ => Error::io("create", folder)(error),
    })?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::FolderInUse(folder.to_owned())),
        // Lustre and NFS can be mounted with no locks.
        Err(TryLockError::Error(error)) => {
            tracing::warn!("cannot lock {}: {error}; nothing keeps a second run out of this folder", path.display());
            Ok(file)
        }
    }
}

/// The entries of `folder` that a run might overwrite.
fn run_files(folder: &Path) -> Result<Vec<String>> {
    let mut names = names_in(folder)?;
    names.retain(|name| {
        [CONFIG_FILE, CHECKPOINTS, BASELINES_FILE, TEST_FILE, METRICS_FILE, REPORT_FILE, TENSORBOARD]
            .contains(&name.as_str())
            || name.split_once('.').is_some_and(|(stem, _)| stem == BEST || stem == LAST)
    });
    Ok(names)
}
