//! A JSON list of records, written out with one on each line so that it reads as JSON Lines.

use std::io::BufRead;

use crate::source::text::peek;
use crate::source::{Blob, Listing, Spool};
use crate::{Error, Result};

/// Whether the file's text starts a list of objects.
pub(crate) fn is_list(file: &Blob) -> bool {
    peek(file, 4096).trim_start().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'))
}

/// A better error for a lone JSON file that failed as annotations, if it is laid out as pandas' other orientations are.
pub(crate) fn explain(error: Error, listing: &Listing) -> Error {
    const COCO_KEYS: [&str; 3] = ["\"images\"", "\"annotations\"", "\"categories\""];
    let is_json = |entry: &&crate::source::Entry| listing.is_one_file && entry.extension() == "json";
    let Some(entry) = listing.entries.first().filter(is_json).filter(|_| error.is_bad_input()) else { return error };
    let head = peek(&entry.blob, 64 << 10);
    let first_value = head.trim_start().strip_prefix('{').and_then(|rest| rest.split_once("\":"));
    let holds_columns = first_value.is_some_and(|(_, value)| value.trim_start().starts_with(['{', '[']));
    if !holds_columns || COCO_KEYS.iter().any(|key| head.contains(key)) {
        return error;
    }
    entry.blob.error(
        "it is one JSON object, and no COCO annotations; save a table as a list of records, as pandas does with \
         to_json(orient=\"records\")",
    )
}

/// Only the brackets are followed here. Each record is parsed when it is read.
pub(super) fn as_lines(file: &Blob, spool: &mut Spool) -> Result<Blob> {
    let (start, mut reader, mut lines) = (spool.len(), file.reader_with_stride(256 << 10), Vec::new());
    let (mut depth, mut is_closed, mut in_string, mut is_escaped) = (0usize, false, false, false);
    while let bytes @ [_, ..] = reader.fill_buf().map_err(|error| file.io_error(error))? {
        for &byte in bytes {
            if in_string {
                (in_string, is_escaped) = (is_escaped || byte != b'"', !is_escaped && byte == b'\\');
                lines.push(byte);
                continue;
            }
            match (byte, depth) {
                (b'\r' | b'\n', _) => lines.push(b' '),
                _ if byte.is_ascii_whitespace() => lines.push(byte),
                _ if is_closed => return Err(file.error("there is more text after its list of records")),
                (b'[', 0) => depth = 1,
                (b']', 1) => (depth, is_closed) = (0, true),
                (b',', 1) => lines.push(b'\n'),
                _ => {
                    in_string = byte == b'"';
                    depth = (depth + usize::from(b"[{".contains(&byte))).saturating_sub(b"]}".contains(&byte).into());
                    lines.push(byte);
                }
            }
        }
        let count = bytes.len();
        reader.consume(count);
        spool.append(&lines)?;
        lines.clear();
    }
    if is_closed { spool.since(start, file.name()) } else { Err(file.error("its list of records is cut short")) }
}
