//! Reading and writing COCO's JSON files.
//!
//! The reader is our own because Python writes `NaN` and `Infinity`, which JSON libraries refuse, and because
//! a results file is parsed in parallel pieces that leave RLE text where it lies.

mod cursor;
mod fields;
mod number;
mod pieces;
mod results;
mod truth;
mod write;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::Encoding;

use crate::{Error, IouType, Result};
use cursor::{Cursor, Fault};
pub(crate) use fields::Entry;
pub(crate) use results::ResultList;
pub(crate) use truth::parse_truth;
pub use write::write_results;

/// The text of a JSON file, and the name by which messages call it.
pub struct Document {
    name: String,
    contents: Vec<u8>,
}

/// What a pipe may hold, since it could be endless.
const MAX_PIPED_BYTES: u64 = 4 << 30;

/// Mapping the file would be a little faster, but the process would then die if another one truncated it.
fn load(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let length = file.metadata()?.len();
    bytes.try_reserve_exact(length.try_into().unwrap_or(usize::MAX))?;
    let most = length.max(MAX_PIPED_BYTES);
    if file.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        let cause = format!("a pipe may hold at most {MAX_PIPED_BYTES} bytes; save a longer text as a file");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

impl Document {
    /// Reads a file whole.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let contents = load(path).map_err(|source| Error::Read { path: path.into(), source })?;
        Ok(Self::new(path.display().to_string(), contents))
    }

    /// Takes UTF-8, or whatever encoding a byte order mark names.
    pub fn new(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        let mut document = Self { name: name.into(), contents: bytes.into() };
        if let Some((encoding, _)) = Encoding::for_bom(document.bytes()) {
            document.contents = encoding.decode(document.bytes()).0.into_owned().into();
        }
        document
    }

    /// The text, in UTF-8.
    #[doc(hidden)]
    pub fn bytes(&self) -> &[u8] {
        &self.contents
    }

    /// What the first entry of a results file carries: a box, a mask, keypoints or several.
    #[doc(hidden)]
    pub fn result_types(&self) -> Result<Vec<IouType>> {
        let Some(Entry { geometry, .. }) = ResultList::open(self)?.first()? else { return Ok(Vec::new()) };
        let mut kinds = vec![IouType::Bbox, IouType::Segm, IouType::Keypoints];
        kinds.retain(|&kind| geometry.has(kind));
        // Models with no masks write `[]` too, so it tells of one only where there is nothing else.
        Ok(if kinds.is_empty() && geometry.segmentation.is_some() { vec![IouType::Segm] } else { kinds })
    }

    /// What messages call the document.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn cursor(&self, offset: usize) -> Cursor<'_> {
        Cursor::new(self.bytes(), offset)
    }

    /// Names the line and column of a byte.
    fn place(&self, offset: usize) -> String {
        let before = &self.bytes()[..offset.min(self.bytes().len())];
        let line = memchr::memchr_iter(b'\n', before).count() + 1;
        let column = before.len() - memchr::memrchr(b'\n', before).map_or(0, |newline| newline + 1) + 1;
        format!("{}:{line}:{column}", self.name)
    }

    fn error(&self, fault: &Fault) -> Error {
        Error::invalid(self.place(fault.offset), &fault.cause)
    }
}
