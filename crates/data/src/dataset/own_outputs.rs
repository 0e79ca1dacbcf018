//! What `predict --out` writes, which may lie among the inputs of the next `predict`.

use std::path::Path;

use crate::source::{Blob, Entry, Listing};

/// The file of the rows.
pub const PREDICTIONS_FILE: &str = "predictions.jsonl";
/// How the name of an image with detections drawn on it ends.
pub const DRAWING_SUFFIX: &str = ".drawn.png";
/// How the name of a mask or an image that a model made ends.
pub const PICTURE_SUFFIX: &str = ".predicted.png";

fn has_own_rows(file: &Blob) -> bool {
    const ROW_START: &[u8] = b"{\"input\":\"";
    file.head(ROW_START.len() as u64).is_ok_and(|head| ROW_START.starts_with(&head))
}

/// Whether there is a file at this path that holds something other than the rows of `predict`.
pub fn holds_other_rows(path: &Path) -> bool {
    Blob::open(path).is_ok_and(|file| !has_own_rows(&file))
}

fn is_own(entry: &Entry) -> bool {
    [DRAWING_SUFFIX, PICTURE_SUFFIX].iter().any(|suffix| entry.path.ends_with(suffix))
        || (entry.file_name() == PREDICTIONS_FILE && has_own_rows(&entry.blob))
}

/// Where there is nothing else, they are what the user asked for, and stay.
pub(super) fn leave_out(listing: &mut Listing) {
    if listing.entries.iter().all(is_own) {
        return;
    }
    let own = Vec::from_iter(listing.entries.extract_if(.., |entry| is_own(entry)));
    if let Some(first) = own.first() {
        tracing::info!("left out what an earlier `predict --out` wrote, such as {}", first.blob.name());
    }
}
