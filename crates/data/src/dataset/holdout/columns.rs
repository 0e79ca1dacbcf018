//! Reads the column that gives each sample's group or time: the data's own, or that of a table beside its images.

use std::collections::HashMap;

use crate::dataset::copies::hash;
use crate::dataset::describe::some_of;
use crate::dataset::discover::{form_of_name, open_tables};
use crate::dataset::part::Row;
use crate::dataset::roles::Finder;
use crate::dataset::target::cell_error;
use crate::dataset::{Dataset, Form};
use crate::format::{DateOrder, Opening, Table, TextFormat, Value, parse_date};
use crate::images::is_image_name;
use crate::source::Entry;
use crate::{Error, Result};

/// Says why a cell, which is no gap, cannot be read.
type Parse<T> = fn(&Value<'_>) -> Result<T, String>;

/// The tables that lie among a data set's files.
#[derive(Clone, Default)]
pub(in crate::dataset) struct TablesBeside {
    files: Vec<(Entry, Form)>,
    format: TextFormat,
}

impl std::fmt::Debug for TablesBeside {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} tables", self.files.len())
    }
}

impl TablesBeside {
    pub fn new(entries: &[Entry], format: TextFormat) -> Self {
        let table = |entry: &Entry| {
            form_of_name(entry.file_name()).filter(|form| form.is_table()).map(|form| (entry.clone(), form))
        };
        Self { files: entries.iter().filter_map(table).collect(), format }
    }

    /// A column's values by the paths of the images that its rows name. `None` if no table has the column.
    fn by_path<T: Copy>(&self, name: &str, parse: Parse<T>) -> Result<Option<HashMap<String, T>>> {
        let mut values = None;
        for (entry, form) in &self.files {
            // A file that is no table is a note.
            let tables = open_tables("", *form, vec![entry.clone()], true, &mut Opening::plain(self.format));
            for table in tables.iter().flatten().filter(|table| Finder::new(&***table).has(name)) {
                add_rows(&**table, name, parse, values.get_or_insert_default())?;
            }
        }
        Ok(values)
    }
}

/// Each value goes under its image's path as written, and under that path from the table's folder.
fn add_rows<T: Copy>(table: &dyn Table, name: &str, parse: Parse<T>, values: &mut HashMap<String, T>) -> Result<()> {
    let (column, all) = (Finder::new(table).find(name)?, Vec::from_iter(0..table.columns().len()));
    let path = table.name().replace('\\', "/");
    let folder = &path[..path.rfind('/').map_or(0, |at| at + 1)];
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &all)?;
        for row in 0..span.rows {
            let cells = block.row(row)?;
            let labels = all.iter().filter(|&&own| own != column).filter_map(|&own| cells[own].label().ok());
            let image = labels.clone().find(|label| label.contains('.') && is_image_name(label));
            let Some(image) = image.or_else(|| labels.clone().next()) else { continue };
            if !cells[column].seems_missing() {
                let value = parse(&cells[column]).map_err(|cause| cell_error(block.origin(row), name, &cause))?;
                let image = image.replace('\\', "/").trim_start_matches("./").to_owned();
                values.extend([(format!("{folder}{image}"), value), (image, value)]);
            }
        }
    }
    Ok(())
}

/// The value of the longest end of a path that has one, with or without its extension.
fn find_by_path<T: Copy>(values: &HashMap<String, T>, path: &str) -> Option<T> {
    let path = crate::composed(path).replace('\\', "/");
    let mut ends = [0].into_iter().chain(path.match_indices('/').map(|(at, _)| at + 1)).map(|at| &path[at..]);
    ends.find_map(|end| values.get(end).or_else(|| values.get(end.rsplit_once('.')?.0)).copied())
}

/// The value of each training sample, unless it has a gap or is a bad sample.
fn read<T: Copy + Send + Sync>(data: &Dataset, option: &str, name: &str, parse: Parse<T>) -> Result<Vec<Option<T>>> {
    let (part, mut values) = (data.train(), Vec::new());
    let refuse = |cause: String| Error::input(&part.schema.name, format_args!("{option} {name}: {cause}"));
    if data.description.form.has_names() && part.has_column(name) {
        let value = |(): &mut (), row: Row<'_, '_>| match row.cells {
            Some([cell]) if !cell.seems_missing() => {
                parse(cell).map(Some).map_err(|cause| cell_error(row.origin(), name, &cause))
            }
            _ => Ok(None),
        };
        part.map_rows(Some(name), 1, || (), value, |value| values.push(value))?;
    } else if let Some(by_path) = part.lists_files.then(|| data.tables.by_path(name, parse)).transpose()?.flatten() {
        let value = |(): &mut (), row: Row<'_, '_>| match row.cells {
            Some([Value::File(file)]) => Ok(find_by_path(&by_path, file.name())),
            _ => Ok(None),
        };
        part.map_rows(None, 1, || (), value, |value| values.push(value))?;
    } else if data.description.form.has_names() {
        return Err(refuse(format!("there is no such column; there are {}", some_of(&part.schema.all_names))));
    } else {
        let advice = "put one, such as metadata.csv, in the data's folder, with a column of the images' names";
        return Err(refuse(format!("no table beside the images has this column; {advice}")));
    }
    match values.iter().filter(|value| value.is_none()).count() {
        0 => {}
        gaps if gaps == values.len() => return Err(refuse("no sample has a value there".into())),
        gaps => tracing::warn!("{option}: {gaps} of the samples have no `{name}`"),
    }
    Ok(values)
}

/// A hash of each sample's group.
pub(super) fn groups(data: &Dataset, name: &str) -> Result<Vec<Option<u64>>> {
    read(data, "--group", name, |cell| hash::of_cell(cell).ok_or_else(|| cell.instead_of("a group's name")))
}

/// A time, read with the day first and with the month first.
fn both_readings(cell: &Value<'_>) -> Result<[Option<f64>; 2], String> {
    let mut number = None;
    let readings = match cell {
        Value::Date(days) => [Some(*days); 2],
        _ if cell.shape().iter().all(|&side| side == 1) && cell.numbers(|own| number = Some(own)).is_ok() => {
            [number; 2]
        }
        // A month, such as 2024-03, is its first day.
        Value::Text(text) => [DateOrder::DayFirst, DateOrder::MonthFirst]
            .map(|order| parse_date(text, order).or_else(|| parse_date(&format!("{text}-01"), order))),
        _ => [None; 2],
    };
    if readings == [None; 2] { Err(cell.instead_of("a date or a number")) } else { Ok(readings) }
}

/// Each sample's time.
pub(super) fn times(data: &Dataset, name: &str) -> Result<Vec<Option<f64>>> {
    let readings = read(data, "--time", name, both_readings)?;
    let in_order = |order: usize| -> Option<Vec<Option<f64>>> {
        readings.iter().map(|both| both.map_or(Some(None), |both| both[order].map(Some))).collect()
    };
    match [0, 1].map(in_order) {
        [Some(day_first), Some(month_first)] if day_first == month_first => Ok(day_first),
        [Some(times), None] | [None, Some(times)] => Ok(times),
        _ => Err(Error::input(
            &data.train().schema.name,
            format_args!("--time {name}: its days and months cannot be told apart; write dates as 2024-01-31"),
        )),
    }
}
