//! A table in which some columns' cells are replaced as they are read.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Block, Index, Table, Value};
use crate::{Origin, Result};

pub(crate) trait CellMap: Send + Sync + 'static {
    /// What stands for the cell in this row of this block.
    fn map<'a>(&'a self, block: usize, row: usize, cell: Value<'a>) -> Value<'a>;
}

pub(crate) struct Mapped {
    pub table: Box<dyn Table>,
    pub columns: BTreeSet<usize>,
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
        let places = Vec::from_iter((0..wanted.len()).filter(|&at| self.columns.contains(&wanted[at])));
        Ok(if places.is_empty() { rows } else { Box::new(Rows { rows, block, places, map: self.map.clone() }) })
    }
}

struct Rows {
    rows: Box<dyn Block>,
    block: usize,
    /// The columns' places in a row.
    places: Vec<usize>,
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
        let first = cells.len();
        self.rows.push_row(row, cells)?;
        for at in self.places.iter().map(|place| first + place) {
            cells[at] = self.map.map(self.block, row, std::mem::replace(&mut cells[at], Value::Missing));
        }
        Ok(())
    }
}
