//! Local files, which must stay as they were found.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use super::blob::{Store, changed, checksum_of};
use crate::loader::lock;

/// What the file system says of one version of a file.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    inode: u64,
    /// Unlike `modified`, no tool can set this back. But a change of `attributes` moves it too.
    inode_changed: (i64, i64),
    /// The mode, the owner, the group and the number of links.
    attributes: [u64; 4],
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        #[cfg(unix)]
        let (inode, inode_changed, attributes) = {
            use std::os::unix::fs::MetadataExt;
            (
                file.ino(),
                (file.ctime(), file.ctime_nsec()),
                [file.mode().into(), file.uid().into(), file.gid().into(), file.nlink()],
            )
        };
        #[cfg(not(unix))]
        let (inode, inode_changed, attributes) = Default::default();
        Self { len: file.len(), modified: file.modified().ok(), inode, inode_changed, attributes }
    }
}

/// Opened for each read, so that any number of shards needs no more descriptors than threads.
pub(super) struct LocalFile {
    path: PathBuf,
    stamp: Mutex<Option<Stamp>>,
    checksum: OnceLock<u32>,
}

impl LocalFile {
    pub fn new(path: PathBuf, found: Option<&Metadata>) -> Self {
        Self { path, stamp: Mutex::new(found.map(Stamp::of)), checksum: OnceLock::new() }
    }

    fn check_unchanged(&self, mut file: &File) -> io::Result<()> {
        let now = Stamp::of(&file.metadata()?);
        let mut stamp = lock(&self.stamp);
        let known = stamp.ok_or_else(changed)?;
        let is_same = match self.checksum.get() {
            _ if now == known => true,
            // A file that was only touched, or copied over with the same bytes, still serves.
            Some(&checksum) if now.len == known.len => {
                file.rewind()?;
                checksum_of(BufReader::new(file))? == checksum
            }
            // SMB and FUSE mounts may give one file a new inode number, so that alone says nothing.
            _ => {
                let has_new_attributes = now.inode == known.inode && now.attributes != known.attributes;
                (now.len, now.modified) == (known.len, known.modified)
                    && (now.inode_changed == known.inode_changed || has_new_attributes)
            }
        };
        is_same.then(|| *stamp = Some(now)).ok_or_else(changed)
    }
}

impl Store for LocalFile {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let is_gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound && lock(&self.stamp).is_some();
        let mut file = File::open(&self.path).map_err(|error| if is_gone(&error) { changed() } else { error })?;
        if offset > 0 {
            file.seek(SeekFrom::Start(offset))?;
        }
        let outcome = file.read_exact(into);
        // Only afterwards does this cover a write in the middle of the read.
        self.check_unchanged(&file).and(outcome)
    }

    fn remember_checksum(&self, len: u64, checksum: u32) {
        if lock(&self.stamp).is_some_and(|stamp| stamp.len == len) {
            self.checksum.get_or_init(|| checksum);
        }
    }
}
