//! CoNLL files, with a word and its tags on each line and an empty line after each sentence, as JSON Lines.

use std::collections::BTreeSet;
use std::io::{BufRead, Read};

use serde_json::{Map, Value as Json};

use crate::limits::MAX_ROW_BYTES;
use crate::source::text::{not_text, peek};
use crate::source::{Blob, Spool};
use crate::{Origin, Result};

/// The columns are told from this much of a file.
const HEAD_BYTES: u64 = 256 << 10;
/// CoNLL-U has so many columns, and its parts of speech are in the fourth.
const UNIVERSAL_COLUMNS: usize = 10;

/// Tabs part the cells if there are any, since a word may then hold a space.
fn cells(line: &str) -> Vec<&str> {
    if line.trim_ascii().contains('\t') {
        line.split('\t').map(str::trim_ascii).filter(|cell| !cell.is_empty()).collect()
    } else {
        line.split_ascii_whitespace().collect()
    }
}

pub(crate) fn entity_type(tag: &str) -> Option<&str> {
    tag.split_once('-').filter(|(prefix, _)| ["B", "I", "E", "S", "L", "U"].contains(prefix)).map(|(_, ty)| ty)
}

/// The cells of the first lines that have the usual number of them.
struct Head<'a> {
    rows: Vec<Vec<&'a str>>,
    width: usize,
}

impl<'a> Head<'a> {
    fn new(text: &'a str) -> Self {
        let lines = text.lines().filter(|line| !line.starts_with('#') && !line.starts_with("-DOCSTART-"));
        let mut rows = Vec::from_iter(lines.map(cells).filter(|cells| !cells.is_empty()));
        let mut widths = Vec::from_iter(rows.iter().map(Vec::len));
        widths.sort_unstable();
        let width = widths.get(widths.len() / 2).copied().unwrap_or(1);
        rows.retain(|row| row.len() == width);
        Self { rows, width }
    }

    fn mostly(&self, column: usize, test: impl Fn(&str) -> bool) -> bool {
        10 * self.rows.iter().filter(|row| test(row[column])).count() > 9 * self.rows.len()
    }

    fn holds_entities(&self, column: usize) -> bool {
        self.mostly(column, |tag| tag == "O" || entity_type(tag).is_some())
    }

    fn types(&self, column: usize) -> BTreeSet<&str> {
        self.rows.iter().filter_map(|row| entity_type(row[column])).collect()
    }

    fn is_numbered(&self) -> bool {
        self.width > 2 && self.mostly(0, |cell| cell.starts_with(|c: char| c.is_ascii_digit()))
    }

    /// `tokens`, `tags`, and numbers for the other columns. Chunks come before entities, and nested entities after.
    fn names(&self) -> Vec<String> {
        let mut free = usize::from(self.is_numbered())..self.width;
        let words = free.find(|&column| !self.holds_entities(column)).unwrap_or(0);
        let tagged = (0..self.width).filter(|&column| column != words && self.holds_entities(column));
        let tags =
            tagged.reduce(|outer, next| if self.types(next).is_subset(&self.types(outer)) { outer } else { next });
        let usual = if self.is_numbered() && self.width == UNIVERSAL_COLUMNS { 3 } else { self.width - 1 };
        let name = |column: usize| match column {
            _ if column == words => "tokens".into(),
            _ if column == tags.unwrap_or(usual) => "tags".into(),
            _ => (column + 1).to_string(),
        };
        (0..self.width).map(name).collect()
    }
}

/// Whether a file looks like one, with entities for tags.
pub(crate) fn has_entities(file: &Blob) -> bool {
    let text = peek(file, HEAD_BYTES / 8);
    let (head, has_sentences) = (Head::new(&text), text.trim().lines().any(|line| line.trim().is_empty()));
    let is_tagged = |column: usize| {
        let outside = head.rows.iter().filter(|row| row[column] == "O").count();
        let has_bare_types = (head.rows.len() / 2 + 1..head.rows.len()).contains(&outside);
        has_bare_types || (head.holds_entities(column) && !head.types(column).is_empty())
    };
    has_sentences && head.width > 1 && (0..head.width).any(is_tagged)
}

/// Tells comments and headers from words.
struct Notes<'a> {
    width: usize,
    column: usize,
    tags: BTreeSet<&'a str>,
}

impl Notes<'_> {
    fn holds(&self, line: &str, row: &[&str], starts_sentence: bool) -> bool {
        let tag = row.get(self.column).filter(|_| row.len() == self.width);
        let is_one_of = |cell: &str, names: &[&str]| names.iter().any(|name| cell.to_lowercase().starts_with(name));
        let is_header = tag.is_some_and(|tag| is_one_of(tag, &["tag", "label", "ner"]))
            && row.iter().any(|cell| is_one_of(cell, &["word", "token", "text"]));
        // A hashtag is a word, and has a tag.
        let is_tagged = tag.is_some_and(|&tag| {
            !starts_sentence || tag == "#" || self.tags.contains(tag) || entity_type(tag).is_some()
        });
        line.starts_with("-DOCSTART-")
            || (line.starts_with('#') && (!is_tagged || line.contains(" = ")))
            || (starts_sentence && is_header)
    }
}

/// Each sentence keeps the number of its first line.
pub(crate) fn as_lines(file: &Blob, spool: &mut Spool) -> Result<Blob> {
    let text = peek(file, HEAD_BYTES);
    let head = Head::new(&text);
    let (names, is_numbered) = (head.names(), head.is_numbered());
    let column = names.iter().position(|name| name == "tags").unwrap_or(0);
    let notes = Notes { width: head.width, column, tags: head.rows.iter().map(|row| row[column]).collect() };
    let (start, mut reader, mut bytes) = (spool.len(), file.reader(), Vec::new());
    let (mut columns, mut unwritten, mut size) = (vec![Vec::<Json>::new(); head.width], 0, 0);
    for number in 1usize.. {
        bytes.clear();
        let read = reader.by_ref().take(MAX_ROW_BYTES).read_until(b'\n', &mut bytes);
        let (len, place) = (read.map_err(|error| file.io_error(error))?, Origin::file(file.name()));
        let refuse = |cause: String| place.at(format_args!("line {number}")).error(cause);
        size += len as u64;
        if size > MAX_ROW_BYTES / 4 {
            return Err(refuse(format!("a sentence may have {} bytes; an empty line ends one", MAX_ROW_BYTES / 4)));
        }
        let line = str::from_utf8(&bytes).map_err(|_| not_text(file, number - 1))?.trim_start_matches('\u{feff}');
        if line.trim_end().contains('\r') {
            return Err(refuse("its lines end in a carriage return alone; save it with line feeds".into()));
        }
        let row = cells(line);
        // CoNLL-U numbers a contraction `1-2`, and then gives its words.
        let is_extra = is_numbered && row.first().is_some_and(|first| first.contains(['-', '.']));
        if !row.is_empty() && !notes.holds(line, &row, columns[0].is_empty()) && !is_extra {
            if row.len() != head.width {
                return Err(refuse(format!("it has {} cells, but the other lines have {}", row.len(), head.width)));
            } else if columns[0].is_empty() {
                spool.append(&vec![b'\n'; std::mem::take(&mut unwritten)])?;
            }
            columns.iter_mut().zip(&row).for_each(|(column, &cell)| column.push(cell.into()));
        } else if row.is_empty() && !columns[0].is_empty() {
            let lists = columns.iter_mut().map(|column| Json::from(std::mem::take(column)));
            let sentence = names.iter().cloned().zip(lists).skip(usize::from(is_numbered));
            spool.append(Json::from(Map::from_iter(sentence)).to_string().as_bytes())?;
        }
        (unwritten, size) = (unwritten + 1, if columns[0].is_empty() { 0 } else { size });
        if len == 0 {
            break;
        }
    }
    spool.since(start, file.name())
}
