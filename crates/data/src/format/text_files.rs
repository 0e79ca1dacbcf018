//! Files that each hold one text, labelled by their folders.

use std::sync::Arc;

use super::{Block, Index, Opening, Span, Table, Value};
use crate::limits::MAX_ROW_BYTES;
use crate::source::text::{NOT_TEXT, decoded};
use crate::source::{Blob, Entry};
use crate::{Origin, Result};

pub(crate) struct TextFiles {
    index: Index,
    /// Each path starts with its class, if there are classes.
    files: Arc<[Entry]>,
    encoding: Option<&'static encoding_rs::Encoding>,
}

impl TextFiles {
    pub fn new(name: &str, files: Vec<Entry>, labelled: bool, opening: &Opening) -> Self {
        let (mut blocks, mut start) = (Vec::<Span>::new(), 0);
        for (file, row) in files.iter().zip(0..) {
            opening.add_row(&mut blocks, start, start + file.blob.len(), row);
            start += file.blob.len();
        }
        let text = opening.lone_column.unwrap_or("text");
        let columns = [text, "label"][..1 + usize::from(labelled)].iter().map(|&name| name.into()).collect();
        Self { index: Index::new(name, columns, blocks), files: files.into(), encoding: opening.format.encoding }
    }

    fn text(&self, file: &Blob) -> Result<Result<String, String>> {
        if file.len() > MAX_ROW_BYTES {
            return Ok(Err(format!("it is longer than the limit of {MAX_ROW_BYTES} bytes")));
        }
        let bytes = file.read(0, file.len())?;
        let text = decoded(&bytes, self.encoding);
        let is_text = !text.contains('\0') && (!text.contains('\u{fffd}') || str::from_utf8(&bytes).is_ok());
        Ok(if is_text { Ok(text.trim().replace("\r\n", "\n")) } else { Err(NOT_TEXT.into()) })
    }
}

impl Table for TextFiles {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let Span { first_row, rows, .. } = self.index.blocks[block];
        let own = self.files[first_row as usize..][..rows].iter().filter(|_| wanted.contains(&0));
        let texts = own.map(|file| self.text(&file.blob)).collect::<Result<_>>()?;
        Ok(Box::new(Rows { files: self.files.clone(), first: first_row as usize, texts, wanted: wanted.into() }))
    }
}

struct Rows {
    files: Arc<[Entry]>,
    first: usize,
    /// Empty unless they are wanted.
    texts: Vec<Result<String, String>>,
    wanted: Vec<usize>,
}

impl Block for Rows {
    fn bytes(&self) -> usize {
        self.texts.iter().flatten().map(String::len).sum()
    }

    fn origin(&self, row: usize) -> Origin {
        Origin::file(self.files[self.first + row].blob.name())
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let class = self.files[self.first + row].path.split('/').next().unwrap_or_default();
        cells.extend(self.wanted.iter().map(|&column| match (column, self.texts.get(row)) {
            (0, Some(Ok(text))) if text.is_empty() => Value::Missing,
            (0, Some(Ok(text))) => Value::Text(text.into()),
            (0, Some(Err(cause))) => Value::Bad(cause.clone()),
            _ => Value::Text(class.into()),
        }));
        Ok(())
    }
}
