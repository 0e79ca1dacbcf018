//! Tells the form of a download, whose URL need not end in an extension, from its first bytes.

use std::io::Read;

use super::Form;
use crate::Result;
use crate::images::is_image;
use crate::source::Blob;

const HEAD_BYTES: u64 = 1024;
/// Where a tar header has its magic word.
const TAR_MAGIC_AT: usize = 257;

pub(super) fn form_of_contents(file: &Blob) -> Result<Form> {
    let mut head = file.head(HEAD_BYTES)?;
    if head.starts_with(&[0x1f, 0x8b]) {
        head.clear();
        let mut unpacked = flate2::bufread::MultiGzDecoder::new(file.reader()).take(HEAD_BYTES);
        unpacked.read_to_end(&mut head).map_err(|error| file.io_error(error))?;
    }
    // This follows a byte-order mark.
    let text = crate::source::text::decoded(&head, None);
    let is_text = !text.contains(|c: char| c.is_ascii_control() && !c.is_ascii_whitespace());
    match text.trim_start().chars().next() {
        _ if head.starts_with(b"PK\x03\x04") => Ok(Form::Npz),
        _ if head.get(TAR_MAGIC_AT..).is_some_and(|rest| rest.starts_with(b"ustar")) && !is_text => {
            Ok(Form::WebDataset)
        }
        Some('<') if is_text => Err(file.error("the server sent a web page, not data; it may want a login")),
        Some('{' | '[') if is_text => Ok(Form::JsonLines),
        _ if is_text => Ok(Form::Csv),
        _ if head.starts_with(b"PAR1") => Ok(Form::Parquet),
        _ if is_image(&head) => Ok(Form::Images),
        _ => Err(file.error(format_args!("this kind of file is not read; {}", Form::EXPECTED))),
    }
}
