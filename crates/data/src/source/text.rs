//! The one place where bytes become text.

use std::io::{BufRead, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{Blob, Spool};
use crate::{Error, Origin, Result};

pub(crate) const NOT_TEXT: &str =
    "the text is not UTF-8; name the file's encoding with --encoding, such as windows-1252";

/// A byte-order mark decides, then `encoding`, and else it is UTF-8. Invalid bytes become U+FFFD.
fn decoder(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new().encoding(encoding.or(Some(UTF_8))).bom_override(true).strip_bom(true).build(bytes)
}

/// As [`decoder`], which also drops a second mark. That may cut its last character short if it is read in small pieces.
pub(crate) fn decoded(bytes: &[u8], encoding: Option<&'static Encoding>) -> String {
    let (text, ..) = encoding.unwrap_or(UTF_8).decode(bytes);
    text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned()
}

/// The error for invalid bytes after so many lines.
pub(crate) fn not_text(file: &Blob, lines: usize) -> Error {
    let cause = "the text is not valid; name the file's encoding with --encoding, such as windows-1252";
    Origin::file(file.name()).at(format_args!("line {}", lines + 1)).error(cause)
}

/// The start of a file, to tell its form by.
pub(crate) fn peek(file: &Blob, bytes: u64) -> String {
    decoded(&file.head(bytes).unwrap_or_default(), None)
}

impl Spool {
    /// The blob's text as UTF-8 with no byte-order mark. UTF-8 stays where it lies, and is checked as it is read.
    pub fn text(&mut self, blob: Blob, encoding: Option<&'static Encoding>) -> Result<Blob> {
        let blob = self.gunzip(blob)?;
        let (own, mark) = Encoding::for_bom(&blob.head(3)?).unwrap_or((encoding.unwrap_or(UTF_8), 0));
        if own == UTF_8 {
            return blob.slice(mark as u64, blob.len() - mark as u64);
        }
        let text = self.unpack(&blob, decoder(blob.reader(), encoding))?;
        let (mut reader, mut last, mut lines) = (text.reader(), [0; 3], 0);
        while let bytes @ [_, ..] = reader.fill_buf().map_err(|error| text.io_error(error))? {
            for &byte in bytes {
                (last, lines) = ([last[1], last[2], byte], lines + usize::from(byte == b'\n'));
                if last == "\u{fffd}".as_bytes() {
                    return Err(not_text(&text, lines));
                }
            }
            let count = bytes.len();
            reader.consume(count);
        }
        Ok(text)
    }
}
