//! Targets with several labels in a cell, as a list or as tags. They are read as multi-hot rows.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use onnxfit_tensor::{DType, TensorType};

use super::Class;
use super::describe::some_of;
use super::roles::{Finder, plain};
use super::summary::sorted_classes;
use crate::Result;
use crate::format::mapped::{CellMap, Mapped};
use crate::format::{NAME_SEPARATOR, Table, Value, parse_number, without_grouping};
use crate::limits::MAX_CLASSES;

const SEPARATORS: [char; 4] = ['|', ';', ',', ' '];
pub(super) const PLURAL_NAMES: [&str; 6] = ["labels", "tags", "classes", "categories", "genres", "topics"];

/// How the cells of a target name several classes.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelSets {
    /// What parts the tags in a text.
    pub separator: char,
    /// The classes, in order.
    pub classes: Vec<String>,
}

/// The text within a list that Python or JSON wrote into a cell.
fn within_brackets(text: &str) -> Option<&str> {
    text.trim().strip_prefix('[')?.strip_suffix(']')
}

fn split(text: &str, separator: char) -> Vec<String> {
    let label = |text: &str| Value::Text(text.into()).label().ok().map(String::from);
    match within_brackets(text) {
        _ if text.contains(NAME_SEPARATOR) => text.split(NAME_SEPARATOR).filter_map(label).collect(),
        Some(list) if list.contains(['\'', '"']) => {
            let quote = if list.trim_start().starts_with('"') { '"' } else { '\'' };
            list.split(quote).skip(1).step_by(2).filter_map(label).collect()
        }
        Some(list) => list.split(if list.contains(',') { ',' } else { ' ' }).filter_map(label).collect(),
        None => text.split(separator).filter_map(label).collect(),
    }
}

/// A cell as text that [`split`] takes. A gap has no labels.
fn text_of<'a>(cell: &'a Value<'_>) -> Result<Cow<'a, str>, String> {
    match cell {
        _ if matches!(cell, Value::Missing) => Ok("".into()),
        Value::Text(text) | Value::Names(text) => Ok(Cow::Borrowed(text)),
        Value::Array(ty, _) if ty.shape.len() == 1 => {
            let mut text = String::new();
            cell.numbers(|number| text += &format!("{number}{NAME_SEPARATOR}"))?;
            Ok(text.into())
        }
        _ => cell.label(),
    }
}

/// The distinct cells of a column, with their counts. `None` if they are plainly something else than labels.
fn distinct_cells(tables: &[&dyn Table], name: &str) -> Result<Option<HashMap<String, u64>>> {
    let mut cells = HashMap::<String, u64>::new();
    for &table in tables {
        let Ok(column) = Finder::new(table).find(name) else { continue };
        for (index, span) in table.blocks().iter().enumerate() {
            let block = table.read(index, &[column])?;
            for row in (0..span.rows).filter_map(|row| block.row(row).ok()) {
                let mut is_label = row[0].shape().len() <= 1;
                _ = row[0].numbers(|number| is_label &= number >= 0.0 && number.fract() == 0.0);
                if !is_label || cells.len() > 4 * MAX_CLASSES {
                    return Ok(None);
                } else if let Ok(text) = text_of(&row[0]) {
                    *cells.entry(text.into()).or_default() += 1;
                }
            }
        }
    }
    Ok(Some(cells))
}

/// How much the cells look like sets of labels, and not like names that hold the separator, or rows of numbers.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    No,
    /// As with `North`, `East` and `North East`.
    Perhaps,
    Yes,
}

impl From<bool> for Verdict {
    fn from(are_sets: bool) -> Self {
        if are_sets { Self::Yes } else { Self::No }
    }
}

fn are_sets(cells: &HashMap<String, u64>, separator: char, is_plural: bool) -> Verdict {
    let sets = Vec::from_iter(cells.keys().map(|cell| split(cell, separator)));
    let labels = HashSet::<&String>::from_iter(sets.iter().flatten());
    let is_list = |cell: &String| cell.contains(NAME_SEPARATOR) || within_brackets(cell).is_some();
    let filled = || sets.iter().filter(|set| !set.is_empty());
    let is_uneven = filled().map(Vec::len).min() != filled().map(Vec::len).max();
    let are_numbers = labels.iter().all(|label| parse_number(label).is_some());
    let repeats = sets.iter().any(|set| HashSet::<&String>::from_iter(set).len() < set.len());
    if cells.keys().all(|cell| cell.is_empty() || is_list(cell)) {
        let are_flags = labels.iter().all(|label| ["0", "1"].contains(&label.as_str()));
        let has_several = filled().any(|set| set.len() > 1);
        return (!are_numbers || (!repeats && (is_uneven || (is_plural && has_several && !are_flags)))).into();
    }
    let mut joined = cells.keys().filter(|cell| cell.trim().contains(separator));
    if joined.all(|cell| without_grouping(cell, '.').is_some()) || (repeats && are_numbers) {
        return Verdict::No;
    }
    let alone = HashSet::<&String>::from_iter(filled().filter(|set| set.len() == 1).flatten());
    let recur = labels.len() < filled().map(Vec::len).sum();
    let could_be = match separator {
        ' ' => is_uneven && (alone.len() == labels.len() || (is_plural && 2 * labels.len() <= sets.len())),
        _ if is_plural => recur,
        // Decimal commas join numbers too.
        ',' if are_numbers => is_uneven && 2 * alone.len() > labels.len() && labels.len() < filled().count(),
        _ => is_uneven && labels.len() < filled().count(),
    };
    if !could_be || are_numbers || !" ,".contains(separator) {
        return could_be.into();
    }
    // Names hold spaces and commas too. But their words keep their places, and make few of the possible combinations.
    let firsts = HashSet::<&String>::from_iter(filled().map(|set| &set[0]));
    if !filled().flat_map(|set| &set[1..]).any(|label| firsts.contains(label)) {
        return if is_plural { Verdict::Perhaps } else { Verdict::No };
    }
    let pairs = HashSet::<_>::from_iter(filled().flat_map(|set| set.windows(2)).map(|pair| (&pair[0], &pair[1])));
    let has_any_order = pairs.iter().any(|&(first, second)| pairs.contains(&(second, first)));
    let has_three = filled().any(|set| set.len() > 2) && 2 * alone.len() > labels.len();
    let combine_freely = has_any_order || has_three || filled().count() >= 3 * labels.len();
    if is_plural || (combine_freely && !repeats) { Verdict::Yes } else { Verdict::Perhaps }
}

/// The classes that the user, the model or the file gives.
pub(super) struct Known<'a> {
    /// They are taken if they cover the data's.
    pub names: &'a [String],
    /// Whether a cell that is made of several of them lists labels, whatever the other cells show.
    pub may_combine: bool,
    /// Given if the column is known to hold sets of these classes and no others.
    pub separator: Option<char>,
}

/// What parts the labels in these cells, if they hold several.
fn separator_of(cells: &HashMap<String, u64>, (file, column): (&str, &str), known: &Known<'_>) -> Option<char> {
    let places = places(known.names);
    let joined = |separator| cells.keys().filter(move |cell| split(cell, separator).len() > 1);
    let is_class = |cell: &String| Value::Text(cell.into()).label().is_ok_and(|name| places.contains_key(&*name));
    let is_plural = PLURAL_NAMES.contains(&plain(column).as_str());
    let mut doubt = None;
    for separator in SEPARATORS.into_iter().filter(|&separator| !joined(separator).any(is_class)) {
        let is_covered = || {
            let mut labels = cells.keys().flat_map(|cell| split(cell, separator));
            joined(separator).any(|cell| cell.contains(separator) && within_brackets(cell).is_none())
                && labels.all(|label| places.contains_key(&label))
        };
        match are_sets(cells, separator, is_plural) {
            Verdict::Yes => return Some(separator),
            _ if known.may_combine && is_covered() => return Some(separator),
            Verdict::Perhaps => doubt = doubt.or(joined(separator).min()),
            Verdict::No => {}
        }
    }
    if let Some(cell) = doubt {
        tracing::warn!("{file}: {cell:?} in `{column}` is taken as one class; if it is several, list them in --labels");
    }
    None
}

/// The sets that a column holds, if it does, and each class with its count.
pub(super) fn find(tables: &[&dyn Table], column: &str, known: &Known<'_>) -> Result<Option<(LabelSets, Vec<Class>)>> {
    let Some(cells) = distinct_cells(tables, column)? else { return Ok(None) };
    let found = || separator_of(&cells, (tables[0].name(), column), known);
    let Some(separator) = known.separator.or_else(found) else { return Ok(None) };
    let (names, is_closed) = (known.names, known.separator.is_some());
    let mut counts = HashMap::<String, u64>::new();
    for (cell, count) in &cells {
        split(cell, separator).into_iter().for_each(|label| *counts.entry(label).or_default() += count);
    }
    let places = places(names);
    let classes = if !names.is_empty() && (is_closed || counts.keys().all(|label| places.contains_key(label))) {
        let mut classes = Vec::from_iter(names.iter().map(|name| Class { name: name.clone(), count: 0 }));
        counts
            .iter()
            .filter_map(|(label, count)| Some((*places.get(label)?, count)))
            .for_each(|(at, count)| classes[at].count += count);
        classes
    } else {
        // Numbers are indices, so one that no sample has keeps its place.
        let numbers: Option<Vec<usize>> = counts.keys().map(|label| label.parse().ok()).collect();
        let last = numbers.and_then(|numbers| numbers.into_iter().max()).filter(|&last| last < 2 * counts.len());
        (0..last.unwrap_or(0)).for_each(|number| _ = counts.entry(number.to_string()).or_default());
        sorted_classes(counts)
    };
    let sets = LabelSets { separator, classes: classes.iter().map(|class| class.name.clone()).collect() };
    Ok((2..=MAX_CLASSES).contains(&classes.len()).then_some((sets, classes)))
}

/// Each label's class. Numbers count into a list of names.
fn places(classes: &[String]) -> HashMap<String, usize> {
    let are_names = classes.iter().all(|name| parse_number(name).is_none());
    let numbers = (0..classes.len()).filter(|_| are_names).map(|at| (at.to_string(), at));
    numbers.chain(classes.iter().cloned().zip(0..)).collect()
}

struct Encoder {
    sets: LabelSets,
    places: HashMap<String, usize>,
    row_type: TensorType,
}

impl Encoder {
    fn row(&self, cell: &Value<'_>) -> Result<Value<'_>, String> {
        let LabelSets { separator, classes } = &self.sets;
        let mut row = vec![0; classes.len()];
        for label in split(&text_of(cell)?, *separator) {
            let unknown =
                || format!("the label {label:?} is not one of the {} classes: {}", classes.len(), some_of(classes));
            row[*self.places.get(&label).ok_or_else(unknown)?] = 1;
        }
        Ok(Value::Array(Cow::Borrowed(&self.row_type), row.into()))
    }
}

impl CellMap for Encoder {
    fn map<'a>(&'a self, _: usize, _: usize, cell: Value<'a>) -> Value<'a> {
        self.row(&cell).unwrap_or_else(Value::Bad)
    }
}

/// What makes a table give this column as multi-hot rows.
pub(super) fn multi_hot(sets: &LabelSets, column: &str) -> impl Fn(Box<dyn Table>) -> Box<dyn Table> + use<> {
    let (row_type, name) = (TensorType::new(DType::U8, [sets.classes.len()]), column.to_owned());
    let encoder = Arc::new(Encoder { sets: sets.clone(), places: places(&sets.classes), row_type });
    move |table| match Finder::new(&*table).find(&name) {
        Ok(column) => Box::new(Mapped { table, columns: [column].into(), map: encoder.clone() }),
        Err(_) => table,
    }
}
