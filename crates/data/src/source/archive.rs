//! Zip archives, read as the folder that they unpack to.

use std::io::Read;

use zip::ZipArchive;
use zip::result::ZipError;

use super::{Blob, Entry, Listing, Spool, is_stray};
use crate::Result;
use crate::limits::{MAX_MEMBERS, check_unpacked_bytes};

/// Visits each file with its path. All together give no more bytes than the limit, whatever sizes they claim.
pub(crate) fn for_each_member(file: &Blob, mut visit: impl FnMut(&str, &mut dyn Read) -> Result<()>) -> Result<()> {
    let unreadable = |error| match error {
        ZipError::Io(error) => file.io_error(error),
        other => file.error(format_args!("it cannot be read as a zip archive ({other})")),
    };
    let mut archive = ZipArchive::new(file.reader()).map_err(unreadable)?;
    if archive.len() > MAX_MEMBERS {
        return Err(file.error(format_args!("it has more than {MAX_MEMBERS} members, which is the limit")));
    }
    let mut unpacked = 0u64;
    for index in 0..archive.len() {
        unpacked = unpacked.saturating_add(archive.by_index_raw(index).map_err(unreadable)?.size());
    }
    check_unpacked_bytes(unpacked, file.len()).map_err(|cause| file.error(cause))?;
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(unreadable)?;
        let (path, size) = (member.name().map_err(unreadable)?.replace('\\', "/"), member.size());
        if member.is_file() {
            let mut contents = member.take(size + 1);
            visit(&path, &mut contents)?;
            if contents.limit() == 0 {
                return Err(file.error(format_args!("its member {path} is larger than it claims")));
            }
        }
    }
    Ok(())
}

/// The archive's files, under names such as `pets.zip/train.csv`.
pub(crate) fn list(file: &Blob, spool: &mut Spool) -> Result<Listing> {
    let mut entries = Vec::new();
    for_each_member(file, |path, contents| {
        let path = path.trim_start_matches("./");
        if !path.split('/').any(is_stray) {
            let start = spool.len();
            spool.unpack(file, contents)?;
            entries.push(Entry { path: path.into(), blob: spool.since(start, &format!("{}/{path}", file.name()))? });
        }
        Ok(())
    })?;
    Ok(Listing { is_one_file: entries.len() == 1, ..Listing::of_many(entries) })
}
