//! Parquet keeps each field of a list of records in a column of its own. Messages and entities are put together again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Map, Value as Json};

use crate::format::derived::{Derived, Source};
use crate::format::{Table, Value, spans};

/// The names that each needed field may have.
const KINDS: [&[&[&str]]; 3] =
    [&[&["role"], &["content"]], &[&["from"], &["value"]], &[&spans::STARTS, &spans::ENDS, &spans::LABELS]];

/// The records as JSON Lines would give them.
fn joined(keys: &[&str], cells: &[&Value<'_>]) -> Value<'static> {
    // An empty list reads as a gap.
    if cells.iter().all(|cell| matches!(cell, Value::Missing)) {
        return if spans::STARTS.contains(&keys[0]) { Value::Text("[]".into()) } else { Value::Missing };
    }
    let lists = Vec::from_iter(cells.iter().map(|cell| cell.list().unwrap_or_default()));
    let count = lists.iter().map(Vec::len).max().unwrap_or(0);
    if let Some(at) = lists.iter().position(|list| list.len() < count || list.is_empty()) {
        return Value::Bad(format!("one of its records has no `{}`", keys[at]));
    }
    let record = |at: usize| {
        let field = |((key, list), cell): ((&&str, &Vec<String>), &&Value<'_>)| {
            let number = list[at].parse::<u64>().ok().filter(|_| matches!(cell, Value::Array(..)));
            (key.to_string(), number.map_or_else(|| Json::from(&*list[at]), Json::from))
        };
        Json::from(Map::from_iter(keys.iter().zip(&lists).zip(cells).map(field)))
    };
    Value::Text(Json::from_iter((0..count).map(record)).to_string().into())
}

/// The table with one column for each such list, in the place of its fields.
pub(crate) fn with_records(table: Box<dyn Table>) -> Box<dyn Table> {
    let (names, lists) = (table.columns(), HashSet::<&String>::from_iter(&table.index().list_columns));
    let places: HashMap<&String, usize> = names.iter().enumerate().rev().map(|(at, name)| (name, at)).collect();
    let fields_of = |list: &str| {
        let field = |&key: &&'static str| {
            let name = format!("{list}.{key}");
            Some((key, *places.get(&name).filter(|_| lists.contains(&name))?))
        };
        KINDS.iter().find_map(|kind| kind.iter().map(|keys| keys.iter().find_map(field)).collect::<Option<Vec<_>>>())
    };
    let (mut columns, mut sources) = (Vec::<String>::new(), Vec::new());
    for (column, name) in names.iter().enumerate() {
        let list = name.rsplit_once('.').filter(|_| lists.contains(name)).map(|(list, _)| list);
        match list.and_then(|list| Some((list, fields_of(list)?))) {
            Some((list, fields)) if fields[0].1 == column => {
                let (keys, places): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
                columns.push(list.into());
                sources.push(Source::Derived(places, Arc::new(move |cells| joined(&keys, cells))));
            }
            Some((_, fields)) if fields.iter().any(|field| field.1 == column) => {}
            _ => {
                columns.push(name.clone());
                sources.push(Source::Stored(column));
            }
        }
    }
    if columns.len() == names.len() { table } else { Box::new(Derived { table, columns, sources }) }
}
