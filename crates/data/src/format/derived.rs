//! A table with columns that are made from several of another's.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Block, Index, Table, Value};
use crate::{Origin, Result};

pub(crate) type Derive = Arc<dyn Fn(&[&Value<'_>]) -> Value<'static> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Source {
    /// The inner table's column at this index.
    Stored(usize),
    Derived(Vec<usize>, Derive),
}

pub(crate) struct Derived {
    pub table: Box<dyn Table>,
    pub columns: Vec<String>,
    /// One for each column.
    pub sources: Vec<Source>,
}

impl Table for Derived {
    fn index(&self) -> &Index {
        self.table.index()
    }

    fn columns(&self) -> &[String] {
        &self.columns
    }

    fn partitions(&self) -> usize {
        self.table.partitions()
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let (mut stored, mut places) = (Vec::new(), HashMap::new());
        let mut place = |column: usize| {
            *places.entry(column).or_insert_with(|| {
                stored.push(column);
                stored.len() - 1
            })
        };
        let sources = Vec::from_iter(wanted.iter().map(|&column| match &self.sources[column] {
            Source::Stored(column) => Source::Stored(place(*column)),
            Source::Derived(columns, derive) => {
                Source::Derived(columns.iter().map(|&column| place(column)).collect(), derive.clone())
            }
        }));
        Ok(Box::new(Rows { block: self.table.read(block, &stored)?, sources }))
    }
}

struct Rows {
    block: Box<dyn Block>,
    /// These refer to places in the block's rows.
    sources: Vec<Source>,
}

impl Block for Rows {
    fn bytes(&self) -> usize {
        self.block.bytes()
    }

    fn origin(&self, row: usize) -> Origin {
        self.block.origin(row)
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let (mut stored, first) = (self.block.row(row)?, cells.len());
        for source in &self.sources {
            cells.push(match source {
                Source::Stored(_) => Value::Missing,
                Source::Derived(places, derive) => derive(&Vec::from_iter(places.iter().map(|&at| &stored[at]))),
            });
        }
        for (cell, source) in cells[first..].iter_mut().zip(&self.sources) {
            if let Source::Stored(at) = source {
                std::mem::swap(cell, &mut stored[*at]);
            }
        }
        Ok(())
    }
}
