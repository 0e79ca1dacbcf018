//! A table in which one column's cells are replaced as they are read.

use std::sync::Arc;

use super::{Block, Index, Table, Value};
use crate::{Origin, Result};

pub(crate) trait CellMap: Send + Sync + 'static {
    /// What stands for the cell in this row of this block.
    fn map<'a>(&'a self, block: usize, row: usize, cell: Value<'a>) -> Value<'a>;
}

pub(crate) struct Mapped {
    pub table: Box<dyn Table>,
    pub column: usize,
    pub map: Arc<dyn CellMap>,
}

impl Table for Mapped {
    fn index(&self) -> &Index {
        self.table.index()
    }

    fn columns(&self) -> &[String] {
        self.table.columns()
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let rows = self.table.read(block, wanted)?;
        Ok(match wanted.iter().position(|&column| column == self.column) {
            Some(at) => Box::new(Rows { rows, block, at, map: self.map.clone() }),
            None => rows,
        })
    }
}

struct Rows {
    rows: Box<dyn Block>,
    block: usize,
    /// The column's place in a row.
    at: usize,
    map: Arc<dyn CellMap>,
}

impl Block for Rows {
    fn bytes(&self) -> usize {
        self.rows.bytes()
    }

    fn origin(&self, row: usize) -> Origin {
        self.rows.origin(row)
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let at = cells.len() + self.at;
        self.rows.push_row(row, cells)?;
        cells[at] = self.map.map(self.block, row, std::mem::replace(&mut cells[at], Value::Missing));
        Ok(())
    }
}
