//! Plain text, cut into passages, as JSON Lines.

use std::io::BufRead;

use crate::Result;
use crate::source::text::not_text;
use crate::source::{Blob, Spool};

/// About 400 tokens of English.
const PASSAGE_BYTES: usize = 1536;

/// Where a passage ends: after a paragraph if one ends in its second half, else a line, a word or a character.
fn end_of(passage: &[u8]) -> usize {
    let half = passage.len() / 2;
    let after =
        |mark: &[u8]| Some(half + passage[half..].windows(mark.len()).rposition(|own| own == mark)? + mark.len());
    let before_word = || after(b" ").map(|end| end - 1);
    let before_character = || passage.iter().rposition(|byte| byte & 0xc0 != 0x80).filter(|&at| at > 0);
    after(b"\n\n").or_else(|| after(b"\n")).or_else(before_word).or_else(before_character).unwrap_or(passage.len())
}

/// Each passage keeps the number of its first line, unless the one before starts on that too.
pub(crate) fn as_lines(file: &Blob, spool: &mut Spool) -> Result<Blob> {
    let (start, mut reader, mut pending) = (spool.len(), file.reader(), Vec::new());
    let (mut lines, mut written, mut previous) = (0, 0, 0);
    loop {
        let bytes = reader.fill_buf().map_err(|error| file.io_error(error))?;
        let count = bytes.len().min(4 * PASSAGE_BYTES);
        pending.extend(bytes[..count].iter().filter_map(|&byte| {
            match (std::mem::replace(&mut previous, byte), byte) {
                (b'\r', b'\n') => None,
                (_, b'\r') => Some(b'\n'),
                _ => Some(byte),
            }
        }));
        reader.consume(count);
        // The last passage may be longer, so that it is never a scrap.
        while pending.len() > PASSAGE_BYTES * 5 / 4 || (count == 0 && !pending.is_empty()) {
            let end =
                if pending.len() > PASSAGE_BYTES * 5 / 4 { end_of(&pending[..PASSAGE_BYTES]) } else { pending.len() };
            let lines_in = |end: usize| pending[..end].iter().filter(|&&byte| byte == b'\n').count();
            let text =
                str::from_utf8(&pending[..end]).map_err(|bad| not_text(file, lines + lines_in(bad.valid_up_to())))?;
            if text.contains('\0') {
                return Err(not_text(file, lines));
            } else if !text.trim().is_empty() {
                let gap = "\n".repeat(lines.saturating_sub(written));
                spool.append(format!("{gap}{}\n", serde_json::json!({"text": text})).as_bytes())?;
                written = written.max(lines) + 1;
            }
            lines += lines_in(end);
            pending.drain(..end);
        }
        if count == 0 {
            return spool.since(start, file.name());
        }
    }
}
