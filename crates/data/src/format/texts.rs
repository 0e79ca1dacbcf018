//! Texts in memory, as a table of one column.

use std::sync::Arc;

use super::{Block, Index, Span, Table, Value, at_row};
use crate::{Origin, Result};

const BLOCK_ROWS: usize = 256;

pub(crate) struct Texts {
    index: Index,
    texts: Arc<[String]>,
}

impl Texts {
    pub fn new(name: &str, column: &str, texts: Arc<[String]>) -> Self {
        let span = |(block, rows): (usize, &[String])| {
            let bytes = rows.iter().map(String::len).sum::<usize>() as u64;
            Span { start: 0, bytes, first_row: (block * BLOCK_ROWS) as u64, rows: rows.len() }
        };
        let blocks = texts.chunks(BLOCK_ROWS).enumerate().map(span).collect();
        Self { index: Index::new(name, vec![column.into()], blocks), texts }
    }
}

impl Table for Texts {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let (name, texts) = (self.index.name.clone(), self.texts.clone());
        Ok(Box::new(Rows { name, texts, first: block * BLOCK_ROWS, cells: wanted.len() }))
    }
}

struct Rows {
    name: Arc<str>,
    texts: Arc<[String]>,
    first: usize,
    cells: usize,
}

impl Block for Rows {
    fn bytes(&self) -> usize {
        0
    }

    fn origin(&self, row: usize) -> Origin {
        at_row(&self.name, (self.first + row) as u64)
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        cells.extend((0..self.cells).map(|_| Value::Text(self.texts[self.first + row].as_str().into())));
        Ok(())
    }
}
