//! Writing files so that a crash or a full disk leaves the old ones whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use onnxfit_error::os::{is_in_use, synced_if_possible};

use crate::{Error, Result};

/// How long a virus scanner or an indexer may be expected to hold a new file.
const BRIEFLY: Duration = Duration::from_secs(2);
/// How long the user has to close a file that a run must replace.
const PATIENCE: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Forces a file's bytes, or a folder's entries, onto the disk.
pub fn sync(path: &Path) -> Result<()> {
    // Windows flushes only what is open for writing.
    if cfg!(windows) && path.is_dir() {
        return Ok(());
    }
    let file = retrying(BRIEFLY, || File::options().read(true).write(cfg!(windows)).open(path));
    synced_if_possible(file.and_then(|file| file.sync_all())).map_err(Error::io("write", path))
}

/// Windows neither renames nor replaces a file that another program has open, nor a folder that holds one.
fn retrying<T>(patience: Duration, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if is_in_use(&error) && start.elapsed() < patience => thread::sleep(RETRY_INTERVAL),
            outcome => return outcome,
        }
    }
}

/// Renames, and waits for any program that is in the way.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match retrying(BRIEFLY, || fs::rename(from, to)) {
        Err(error) if is_in_use(&error) && !to.is_dir() => {
            let (to_shown, minutes) = (to.display(), PATIENCE.as_secs() / 60);
            tracing::warn!(
                "cannot write {to_shown} while another program has it open; waiting up to {minutes} minutes"
            );
            retrying(PATIENCE, || fs::rename(from, to))
        }
        outcome => outcome,
    }
}

/// Cuts a file short. On Windows, a handle that appends cannot.
pub fn truncate(path: &Path, length: u64) -> io::Result<()> {
    File::options().write(true).open(path)?.set_len(length)
}

/// Replaces a small file in one move.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension("partial");
    let written = File::create(&partial)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .and_then(|()| rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.map_err(Error::io("write", path))
}

/// The names in a folder, sorted; none if there is no such folder.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names = fs::read_dir(folder).and_then(|entries| entries.map(name).collect::<io::Result<Vec<_>>>());
    let mut names = names.map_err(Error::io("read", folder))?;
    names.sort();
    Ok(names)
}

/// A folder in which files are finished before a rename publishes them. Dropping it removes what is left.
pub struct Staging(PathBuf);

impl Staging {
    /// An empty one in `root`, in place of any that a killed run left.
    pub fn new(root: &Path) -> Result<Self> {
        let path = root.join(".partial");
        if path.exists() {
            retrying(BRIEFLY, || fs::remove_dir_all(&path)).map_err(Error::io("remove", &path))?;
        }
        retrying(BRIEFLY, || fs::create_dir(&path)).map_err(Error::io("create", &path))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Moves each file into `folder`. The one named `main` goes last, since it refers to the others.
    pub fn publish_files(self, folder: &Path, main: &str) -> Result<()> {
        let mut names = names_in(&self.0)?;
        names.sort_by_key(|name| name == main);
        names.iter().try_for_each(|name| sync(&self.0.join(name)))?;
        for name in &names {
            let target = folder.join(name);
            rename(&self.0.join(name), &target).map_err(Error::io("write", &target))?;
        }
        sync(folder)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
