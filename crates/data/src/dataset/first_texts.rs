//! Columns that list several texts where one is wanted, as SQuAD's answers and BGE's positives do.

use std::sync::Arc;

use super::roles::Finder;
use crate::format::lists::texts_of_record;
use crate::format::mapped::{CellMap, Mapped};
use crate::format::{Table, Value};

struct First;

impl CellMap for First {
    fn map<'a>(&'a self, _: usize, _: usize, cell: Value<'a>) -> Value<'a> {
        let listed = match &cell {
            Value::Text(text) if text.starts_with('{') => texts_of_record(text),
            other => other.list(),
        };
        match listed.map(|texts| texts.into_iter().next()) {
            Some(first) => first.map_or(Value::Missing, |text| Value::Text(text.into())),
            None => cell,
        }
    }
}

/// The table with the first text of each list in this column. An empty list is a gap.
pub(super) fn with_first_texts(table: Box<dyn Table>, column: &str) -> Box<dyn Table> {
    match Finder::new(&*table).find(column) {
        Ok(column) => Box::new(Mapped { table, column, map: Arc::new(First) }),
        Err(_) => table,
    }
}
