//! What the user says about text files, where they leave it open.

use encoding_rs::Encoding;

use crate::{Error, Result};

/// How text files are written. What is not set is UTF-8, or is told from the first rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct TextFormat {
    pub(crate) encoding: Option<&'static Encoding>,
    pub(crate) delimiter: Option<u8>,
    pub(crate) decimal: Option<char>,
    pub(crate) no_header: bool,
}

impl TextFormat {
    /// From the values of the options with these names.
    pub fn new(
        encoding: Option<&str>,
        delimiter: Option<&str>,
        decimal: Option<&str>,
        no_header: bool,
    ) -> Result<Self> {
        let refuse =
            |option, given: &str, expected| Error::Options(format!("--{option} is {given:?}; expected {expected}"));
        let encoding = encoding.map(|label| {
            // Python and Windows spell these otherwise than the web's standard does.
            let plain = label.to_lowercase().replace("latin-", "latin").replace("-sig", "").replace("cp932", "sjis");
            let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
            let found = known(&plain).or(known(&plain.replace('_', "-")));
            found.ok_or_else(|| refuse("encoding", label, "a label such as windows-1252, shift_jis or utf-16le"))
        });
        let delimiter = delimiter.map(|given| match given.as_bytes() {
            b"tab" | b"\\t" => Ok(b'\t'),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
            _ => Err(refuse("delimiter", given, "one ASCII character, or tab")),
        });
        let decimal = decimal.map(|given| match given {
            "." => Ok('.'),
            "," => Ok(','),
            _ => Err(refuse("decimal", given, "a point or a comma")),
        });
        Ok(Self {
            encoding: encoding.transpose()?,
            delimiter: delimiter.transpose()?,
            decimal: decimal.transpose()?,
            no_header,
        })
    }
}
