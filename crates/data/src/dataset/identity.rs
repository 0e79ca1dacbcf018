//! The fingerprint of a set of files. It leaves out where they lie and when they were written, so a copy resumes.

use crc32fast::Hasher;

use crate::source::{Blob, Entry};
use crate::{Fingerprint, Result};

/// Up to this many files get a line each, so that a change names its file.
const NAMED_FILES: usize = 32;
/// Contents are read whole up to this cost, where opening a file costs as much as reading `END_BYTES`.
const READ_BYTES: u64 = 256 << 20;
const END_BYTES: u64 = 16 << 10;

fn checksum(file: &Blob, is_whole: bool) -> Result<u32> {
    if is_whole {
        return file.checksum();
    }
    let (mut hasher, len) = (Hasher::new(), END_BYTES.min(file.len()));
    hasher.update(&file.read(0, len)?);
    hasher.update(&file.read(file.len() - len, len)?);
    Ok(hasher.finalize())
}

pub(super) fn fingerprint(entries: &[Entry]) -> Fingerprint {
    let is_whole = entries.iter().map(|entry| entry.blob.len().max(END_BYTES)).sum::<u64>() <= READ_BYTES;
    let is_read = is_whole || entries.len() <= NAMED_FILES;
    // A file that cannot be read is reported by whatever needs its samples.
    let checksum = |entry: &Entry| if is_read { checksum(&entry.blob, is_whole).unwrap_or(0) } else { 0 };
    let account = |entry: &Entry| format!("{} bytes with checksum {:08x}", entry.blob.len(), checksum(entry));
    if entries.len() <= NAMED_FILES {
        let add = |facts: Fingerprint, entry: &Entry| facts.with(format!("file {}", entry.path), account(entry));
        return entries.iter().fold(Fingerprint::default(), add);
    }
    let (mut names, mut contents) = (Hasher::new(), Hasher::new());
    for entry in entries {
        names.update(entry.path.as_bytes());
        contents.update(account(entry).as_bytes());
    }
    Fingerprint::default()
        .with("the number of files", entries.len())
        .with("the checksum of the files' names", format_args!("{:08x}", names.finalize()))
        .with("the checksum of the files' contents", format_args!("{:08x}", contents.finalize()))
}

/// Adds the images that a table lists, if there are any, as one fact.
pub(super) fn with_listed(table: Fingerprint, images: &[Entry]) -> Fingerprint {
    if images.is_empty() {
        return table;
    }
    let facts = serde_json::to_vec(&fingerprint(images)).expect("the facts are strings");
    table.with(Fingerprint::LISTED_IMAGES, format_args!("{:08x}", crc32fast::hash(&facts)))
}
