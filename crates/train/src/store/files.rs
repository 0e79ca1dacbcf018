//! Writing files so that a crash or a full disk leaves the old ones whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Forces a file's bytes, or a folder's entries, onto the disk.
pub fn sync(path: &Path) -> Result<()> {
    if cfg!(not(unix)) && path.is_dir() {
        return Ok(());
    }
    let file = File::options().read(true).write(cfg!(not(unix))).open(path);
    match file.and_then(|file| file.sync_all()) {
        // Some network file systems cannot do this, above all for folders.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced.map_err(Error::io("write", path)),
    }
}

/// Replaces a small file in one move.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension("partial");
    let written = File::create(&partial)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .and_then(|()| fs::rename(&partial, path));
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
            fs::remove_dir_all(&path).map_err(Error::io("remove", &path))?;
        }
        fs::create_dir(&path).map_err(Error::io("create", &path))?;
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
            fs::rename(self.0.join(name), &target).map_err(Error::io("write", &target))?;
        }
        sync(folder)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
