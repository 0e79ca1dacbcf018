//! Entities as spans of characters, as spaCy, doccano and Prodigy give them, read as words with a tag for each.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value as Json;

use super::derived::{Derived, Source};
use super::lists::printed_as_json;
use super::words::split_words;
use super::{NAME_SEPARATOR, Table, Value};
use crate::limits::MAX_ENTITY_LABEL_BYTES;
use crate::{Error, Result};

pub(super) const STARTS: [&str; 4] = ["start", "start_offset", "start_char", "begin"];
pub(super) const ENDS: [&str; 3] = ["end", "end_offset", "end_char"];
pub(super) const LABELS: [&str; 7] = ["label", "labels", "entity_group", "entity_type", "entity", "type", "tag"];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entity {
    /// In code points, as Python counts.
    start: usize,
    end: usize,
    label: String,
    /// Its characters, if the file repeats them.
    text: Option<String>,
}

impl Entity {
    fn of(json: &Json) -> Option<Self> {
        let field = |keys: &[&str]| keys.iter().find_map(|key| json.get(key));
        let (start, end, label) = match json.as_array().map(Vec::as_slice) {
            Some([start, end, label]) if label.is_string() => (start, end, label),
            _ => (field(&STARTS)?, field(&ENDS)?, field(&LABELS)?),
        };
        let label = match label.as_array().map_or(std::slice::from_ref(label), Vec::as_slice) {
            [Json::String(name)] => name.clone(),
            [Json::Number(number)] => number.to_string(),
            _ => return None,
        };
        let [start, end] = [start, end].map(|offset| usize::try_from(offset.as_u64()?).ok());
        Some(Self { start: start?, end: end?, label, text: json["text"].as_str().map(String::from) })
    }
}

/// Whether a list starts with an entity.
pub(super) fn lists_entities(json: &Json) -> bool {
    Entity::of(&json[0]).is_some()
}

fn parsed(text: &str) -> Option<Vec<Json>> {
    serde_json::from_str(text).ok().or_else(|| serde_json::from_str(&printed_as_json(text)?).ok())
}

/// Whether a cell's text is a list of entities, as JSON or as Python prints it.
pub(crate) fn is_list(text: &str) -> bool {
    let items = text.trim_start().strip_prefix('[').filter(|rest| rest.trim_start().starts_with(['{', '[', '(']));
    items.and_then(|_| parsed(text)).is_some_and(|items| items.first().and_then(Entity::of).is_some())
}

/// The bytes and the label of each entity, in order.
fn located(text: &str, cell: &Value<'_>) -> Result<Vec<(Range<usize>, String)>, String> {
    let items = match cell {
        Value::Text(list) => parsed(list),
        _ if matches!(cell, Value::Missing) || cell.shape() == [0] => Some(Vec::new()),
        _ => None,
    };
    let items = items.ok_or_else(|| cell.instead_of("a list of entities"))?;
    let entity =
        |(at, item)| Entity::of(item).ok_or_else(|| format!("entity {} lacks a start, an end or a label", at + 1));
    let mut entities = items.iter().enumerate().map(entity).collect::<Result<Vec<_>, _>>()?;
    entities.sort();
    entities.dedup();
    let bytes = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
    let (mut found, mut reached) = (Vec::new(), 0);
    for Entity { start, end, label, text: own } in entities {
        if label.len() > MAX_ENTITY_LABEL_BYTES {
            return Err(format!("the label from {start} to {end} is over the limit of {MAX_ENTITY_LABEL_BYTES} bytes"));
        }
        let name = format!("the entity `{label}` from {start} to {end}");
        if start >= end || end >= bytes.len() {
            return Err(format!("{name} is no span of the text's {} characters", bytes.len() - 1));
        } else if start < std::mem::replace(&mut reached, end) {
            return Err(format!("{name} overlaps another, and a word has only one tag"));
        }
        let span = bytes[start]..bytes[end];
        if let Some(own) = own.filter(|own| own.trim() != text[span.clone()].trim()) {
            return Err(format!("{name} is {own:?}, but those characters are {:?}", &text[span]));
        }
        found.push((span, label));
    }
    Ok(found)
}

/// For each of a row's entities, whether it starts or ends within a word.
fn cut_words(text: &Value<'_>, cell: &Value<'_>) -> Vec<bool> {
    let Value::Text(text) = text else { return Vec::new() };
    let cuts = |at: usize| {
        let is_letter = |own: char| own.is_ascii_alphanumeric();
        text[..at].ends_with(is_letter) && text[at..].starts_with(is_letter)
    };
    located(text, cell).iter().flatten().map(|(span, _)| cuts(span.start) || cuts(span.end)).collect()
}

/// Offsets that count something else would tag the wrong words, with no other sign.
fn check_offsets(table: &dyn Table, columns: [usize; 2]) -> Result<()> {
    let block = table.read(0, &columns)?;
    let rows = (0..table.blocks()[0].rows).filter_map(|row| block.row(row).ok());
    let cuts = Vec::from_iter(rows.flat_map(|cells| cut_words(&cells[0], &cells[1])));
    let (cut, count) = (cuts.iter().filter(|&&cuts| cuts).count(), cuts.len());
    if cut <= 2 || 3 * cut <= count {
        return Ok(());
    }
    let cause = format_args!(
        "{cut} of the first {count} entities in `{}` start or end within a word, so their offsets may count words or \
         bytes, or include the end; an entity must be text[start:end], as in Python",
        table.columns()[columns[1]]
    );
    Err(Error::input(table.name(), cause))
}

/// The words, cut as for `predict` and also where an entity starts or ends, and their IOB2 tags.
fn tagged(cells: &[&Value<'_>]) -> Result<[String; 2], String> {
    let Value::Text(text) = cells[0] else { return Err(cells[0].instead_of("text")) };
    let (mut lists, mut reached) = ([String::new(), String::new()], 0);
    let mut add = |piece: &str, label: Option<&str>| {
        for (at, word) in split_words(piece).into_iter().enumerate() {
            let tag = label.map_or("O".into(), |label| format!("{}-{label}", if at == 0 { 'B' } else { 'I' }));
            for (list, item) in lists.iter_mut().zip([&piece[word], &tag]) {
                list.extend(item.chars().chain([NAME_SEPARATOR]));
            }
        }
    };
    for (span, label) in located(text, cells[1])? {
        add(&text[std::mem::replace(&mut reached, span.end)..span.start], None);
        add(&text[span], Some(&label));
    }
    add(&text[reached..], None);
    Ok(lists)
}

/// The table with words in the place of its texts, and tags in that of their entities.
pub(crate) fn as_tags(mut table: Box<dyn Table>, [text, entities]: [usize; 2]) -> Result<Box<dyn Table>> {
    // Offsets count the spaces at a text's start.
    table.read_verbatim(true);
    check_offsets(&*table, [text, entities])?;
    let columns = table.columns().to_vec();
    let mut sources = Vec::from_iter((0..columns.len()).map(Source::Stored));
    for (at, column) in [text, entities].into_iter().enumerate() {
        let derive = move |cells: &[&Value<'_>]| match (tagged(cells), cells[0]) {
            (Ok(mut lists), _) => Value::Names(std::mem::take(&mut lists[at]).into()),
            // The fault is then reported for the entities' column.
            (Err(_), Value::Text(text)) if at == 0 => Value::Text(text.to_string().into()),
            (Err(cause), _) => Value::Bad(cause),
        };
        sources[column] = Source::Derived(vec![text, entities], Arc::new(derive));
    }
    Ok(Box::new(Derived { table, columns, sources }))
}
