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

/// The table with the first text of each list in these columns. An empty list is a gap.
pub(super) fn with_first_texts(table: Box<dyn Table>, names: &[String]) -> Box<dyn Table> {
    if names.is_empty() {
        return table;
    }
    let finder = Finder::new(&*table);
    let columns = names.iter().filter_map(|name| finder.find(name).ok()).collect();
    Box::new(Mapped { table, columns, map: Arc::new(First) })
}
