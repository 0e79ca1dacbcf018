//! CSV and TSV files. Rows are numbered as the file's lines.

use std::cell::Cell;
use std::io::{self, Read};
use std::sync::Arc;

use csv::ByteRecord;

use super::dialect::{Dialect, Heading, is_blank, is_total, sniff};
use super::{Block, GapRows, Index, Opening, Table, TextFormat, Value, at_row, changed};
use crate::limits::{MAX_CSV_COLUMNS, MAX_ROW_BYTES};
use crate::source::Blob;
use crate::source::text::NOT_TEXT;
use crate::{Origin, Result};

/// Separates cells in a block. It never occurs in UTF-8.
const SEPARATOR: u8 = 0xff;
const RUNAWAY_QUOTE: &str = "a quote is never closed at the end of a cell, so it would swallow later rows";

pub(crate) struct Csv {
    index: Index,
    file: Blob,
    dialect: Dialect,
    keeps_gap_rows: bool,
    /// Whether rows that repeat the header are passed over.
    skips_headers: bool,
    is_verbatim: bool,
    keeps_spaces: bool,
}

/// Ends the stream when too much was read since the last row ended, as after a quote that is never closed.
struct RowLimit<'a, R> {
    stream: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for RowLimit<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.by_ref().take(self.left.get()).read(into)?;
        self.left.set(self.left.get() - count as u64);
        Ok(count)
    }
}

fn read_record<R: Read>(reader: &mut csv::Reader<R>, record: &mut ByteRecord, file: &Blob) -> Result<bool> {
    reader.read_byte_record(record).map_err(|error| match error.into_kind() {
        csv::ErrorKind::Io(error) => file.io_error(error),
        other => file.error(format_args!("{other:?}")),
    })
}

/// Whether a row repeats the header, as where files were joined.
fn is_header(record: &ByteRecord, columns: &[String]) -> bool {
    let is_name = |(cell, name): (&[u8], &String)| {
        let cell = cell.strip_prefix("\u{feff}".as_bytes()).unwrap_or(cell).trim_ascii();
        // After a byte-order mark, quotes are still there.
        cell.strip_prefix(b"\"").and_then(|cell| cell.strip_suffix(b"\"")).unwrap_or(cell) == name.as_bytes()
    };
    record.len() >= columns.len() && record.iter().zip(columns).all(is_name)
}

/// The line on which a row starts, given the bytes and the line at which the row before it ended.
fn line_of(bytes: &[u8], line: u64) -> u64 {
    line + bytes.iter().take_while(|byte| b"\r\n".contains(byte)).filter(|&&byte| byte == b'\n').count() as u64
}

/// The start of a file, from which its heading is told. It grows until it holds two whole lines, since a row that is
/// cut would give the table too few columns.
fn head_of(file: &Blob) -> Result<Vec<u8>> {
    let mut len = 1 << 20;
    loop {
        let head = file.head(len)?;
        let mut lines = head.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
        if len >= file.len().min(MAX_ROW_BYTES) || lines.nth(2).is_some() {
            return Ok(head);
        }
        len *= 4;
    }
}

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<Csv> {
    of_text(opening.spool.text(file.clone(), opening.format.encoding)?, opening.format, opening)
}

/// Opens a file of UTF-8.
pub(super) fn of_text(file: Blob, format: TextFormat, opening: &Opening) -> Result<Csv> {
    let head = head_of(&file)?;
    if head.iter().take(1024).any(|&byte| byte == 0) {
        return Err(file.error(NOT_TEXT));
    }
    let sniffed = sniff(&head, head.len() as u64 == file.len(), format, opening.is_first_edition);
    let is_named =
        |column: &str| sniffed.iter().flat_map(|own| &own.columns).any(|own| own.eq_ignore_ascii_case(column));
    let holds_words = sniffed.as_ref().is_some_and(|own| !own.has_numbers) && format.delimiter.is_none();
    let lone_column = opening.lone_column.or((opening.may_be_lines && holds_words).then_some("text"));
    let lone_column = lone_column.filter(|column| file.name().to_lowercase().ends_with(".txt") && !is_named(column));
    let heading = lone_column.map(Heading::of_lines).or(sniffed).ok_or_else(|| file.error("the file has no rows"))?;
    if heading.columns.len() > MAX_CSV_COLUMNS {
        return Err(file.error(format_args!("it has more than {MAX_CSV_COLUMNS} columns, which is the limit")));
    } else if heading.columns.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        return Err(file.error(format_args!("in the header, {NOT_TEXT}")));
    }
    if heading.may_be_sample {
        tracing::warn!("{}: the first row is taken as the header; if it is a sample, give --no-header", file.name());
    }
    if let Some(units) = &heading.units {
        tracing::warn!("{}: left out the row below the header, which holds units: {units}", file.name());
    }
    index(file, heading, opening)
}

/// Finds where the rows lie.
fn index(file: Blob, heading: Heading, opening: &Opening) -> Result<Csv> {
    let left = Cell::new(MAX_ROW_BYTES);
    let mut reader = heading.dialect.reader(RowLimit { stream: file.reader(), left: &left });
    let (mut record, mut blocks, mut skipped) = (ByteRecord::new(), Vec::new(), 0);
    // The first row that looks like a total is held back, until it is clear that others follow.
    let (mut total, mut may_have_total) = (None, !opening.is_first_edition);
    let (keeps_gap_rows, mut gap_rows) = (opening.gap_rows == GapRows::Keep, 0);
    let may_repeat = heading.rows > 0 && heading.columns.len() > 1 && !opening.is_before_third_edition;
    let mut headers = 0;
    loop {
        let start = reader.position().clone();
        if !read_record(&mut reader, &mut record, &file)? {
            if reader.position().byte() < file.len() {
                let cause = format_args!("more than {MAX_ROW_BYTES} bytes of empty lines start here");
                return Err(at_row(file.name(), start.line()).error(cause));
            }
            break;
        }
        if let Some(dialect) = heading.dialect.plain_if_joined(&record, heading.columns.len()) {
            return index(file, Heading { dialect, ..heading }, opening);
        }
        let end = reader.position().byte();
        let is_too_long = left.replace(MAX_ROW_BYTES) == 0;
        if is_too_long || (end == file.len() && record.as_slice().contains(&b'\n')) {
            let bytes = file.read(start.byte(), end - start.byte())?;
            let origin = at_row(file.name(), line_of(&bytes, start.line()));
            if heading.dialect.has_runaway_quote(&bytes) {
                return Err(origin.error(RUNAWAY_QUOTE));
            } else if is_too_long {
                return Err(origin.error(format_args!("the row is longer than the limit of {MAX_ROW_BYTES} bytes")));
            }
        }
        let is_whole = skipped == heading.rows && record.len() >= heading.columns.len();
        if is_blank(&record) && !(is_whole && keeps_gap_rows) {
            gap_rows += u64::from(is_whole);
            continue;
        } else if skipped < heading.rows {
            skipped += 1;
        } else if may_repeat && is_header(&record, &heading.columns) {
            headers += 1;
        } else {
            // Files that end lines with a bare carriage return have no lines to count.
            let row = (start.byte(), end, start.line().max(start.record()));
            if may_have_total && is_total(&record) {
                (total, may_have_total) = (Some(row), false);
                continue;
            }
            for (start, end, line) in total.take().into_iter().chain([row]) {
                opening.add_row(&mut blocks, start, end, line);
            }
        }
    }
    if total.is_some() {
        tracing::warn!("{}: left out the last row, which holds totals", file.name());
    }
    if headers > 0 {
        tracing::warn!("{}: left out the rows that repeat the header ({headers})", file.name());
    }
    if gap_rows > 0 && opening.gap_rows == GapRows::Report {
        tracing::warn!("{}: left out the rows in which every cell is empty ({gap_rows})", file.name());
    }
    let index = Index::new(file.name(), heading.columns, blocks);
    Ok(Csv {
        index,
        dialect: heading.dialect,
        file,
        keeps_gap_rows,
        skips_headers: headers > 0,
        is_verbatim: false,
        keeps_spaces: false,
    })
}

impl Table for Csv {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read_verbatim(&mut self, keeps_spaces: bool) {
        (self.is_verbatim, self.keeps_spaces) = (true, keeps_spaces);
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let span = self.index.blocks[block];
        let mut bytes = self.file.read(span.start, span.bytes)?;
        // Joined files have byte-order marks within. The library would drop one that starts a block.
        if span.start > 0 && bytes.starts_with("\u{feff}".as_bytes()) {
            bytes.insert(0, b'\r');
        }
        let mut rows = Rows {
            name: self.index.name.clone(),
            dialect: self.dialect,
            is_verbatim: self.is_verbatim,
            width: self.columns().len(),
            wanted_count: wanted.len(),
            cells: Vec::new(),
            rows: Vec::with_capacity(span.rows),
        };
        let (mut reader, mut record) = (self.dialect.reader(&bytes[..]), ByteRecord::new());
        let mut line = span.first_row - 1;
        loop {
            let start = reader.position().clone();
            if !read_record(&mut reader, &mut record, &self.file)? {
                break;
            }
            line = line_of(&bytes[start.byte() as usize..], span.first_row + start.line() - 1).max(line + 1);
            let (from, to) = (start.byte() as usize, reader.position().byte() as usize);
            if record.as_slice().contains(&b'\n') && self.dialect.has_runaway_quote(&bytes[from..to]) {
                return Err(at_row(self.name(), line).error(RUNAWAY_QUOTE));
            } else if self.skips_headers && is_header(&record, self.columns()) {
                continue;
            } else if !is_blank(&record) || (self.keeps_gap_rows && record.len() >= rows.width) {
                rows.push(&record, wanted, line, self.keeps_spaces);
            }
        }
        rows.cells.shrink_to_fit();
        if rows.rows.len() == span.rows { Ok(Box::new(rows)) } else { Err(changed(self.name())) }
    }
}

struct Row {
    end: u32,
    /// The number of cells, not counting empty ones beyond the header's.
    width: u32,
    line: u64,
}

/// The wanted cells of each row, unquoted but not yet parsed.
struct Rows {
    name: Arc<str>,
    dialect: Dialect,
    is_verbatim: bool,
    width: usize,
    wanted_count: usize,
    cells: Vec<u8>,
    rows: Vec<Row>,
}

impl Rows {
    fn push(&mut self, record: &ByteRecord, wanted: &[usize], line: u64, keeps_spaces: bool) {
        for &column in wanted {
            let cell = record.get(column).unwrap_or_default();
            self.cells.extend_from_slice(if keeps_spaces { cell } else { cell.trim_ascii() });
            self.cells.push(SEPARATOR);
        }
        let has_surplus = (self.width..record.len()).any(|column| !record[column].trim_ascii().is_empty());
        let width = if has_surplus { record.len() } else { record.len().min(self.width) };
        self.rows.push(Row { end: self.cells.len() as u32, width: width as u32, line });
    }
}

impl Block for Rows {
    fn bytes(&self) -> usize {
        self.cells.len() + size_of_val(self.rows.as_slice())
    }

    fn stored(&self, row: usize) -> &[u8] {
        let start = row.checked_sub(1).map_or(0, |before| self.rows[before].end);
        &self.cells[start as usize..self.rows[row].end as usize]
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let width = self.rows[row].width;
        if width as usize != self.width {
            return Err(self.origin(row).error(format_args!("it has {width} cells, but the table has {}", self.width)));
        }
        let end = cells.len() + self.wanted_count;
        for cell in self.stored(row).split_inclusive(|&byte| byte == SEPARATOR) {
            cells.push(match str::from_utf8(&cell[..cell.len() - 1]) {
                Ok(text) if self.is_verbatim && !text.is_empty() => Value::Text(text.into()),
                Ok(text) => self.dialect.value(text),
                Err(_) => Value::Bad(NOT_TEXT.into()),
            });
        }
        if cells.len() == end { Ok(()) } else { Err(self.origin(row).error(NOT_TEXT)) }
    }

    fn origin(&self, row: usize) -> Origin {
        at_row(&self.name, self.rows[row].line)
    }
}
