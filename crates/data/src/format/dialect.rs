//! Works out from its first rows how a text table is written: delimiter, title rows, header and decimal mark.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use csv::{ByteRecord, ReaderBuilder};

use super::quotes::Quotes;
use super::{TextFormat, Value, parse_number, without_grouping};
use crate::images::is_image_name;

/// In order of preference: a file that splits as evenly at `;` as at `,` has decimal commas.
const DELIMITERS: [u8; 4] = *b"\t;,|";
const SAMPLE_ROWS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum DecimalMark {
    Point,
    Comma,
    /// The first rows hold no fractions, and the delimiter allows both marks.
    Either,
    /// Numbers such as `1.250` may have either a decimal mark or a thousands separator.
    Unknown,
    /// Cells such as `2,3` may hold either a fraction or two labels.
    CommaOrList,
    /// The user named this mark, so any other sets off thousands.
    Given(char),
}

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    delimiter: u8,
    has_quoting: bool,
    decimal_mark: DecimalMark,
}

pub(super) struct Heading {
    pub dialect: Dialect,
    pub columns: Vec<String>,
    /// The number of rows before the data, not counting blank ones.
    pub rows: usize,
    pub has_numbers: bool,
    /// Whether the header could as well be a sample.
    pub may_be_sample: bool,
    /// The row of units below the header, if there is one.
    pub units: Option<String>,
}

impl Heading {
    /// That of a file with no header, whose every line is one cell.
    pub fn of_lines(column: &str) -> Self {
        let dialect = Dialect { delimiter: 0, has_quoting: false, decimal_mark: DecimalMark::Point };
        Self { dialect, columns: vec![column.into()], rows: 0, has_numbers: false, may_be_sample: false, units: None }
    }
}

pub(super) fn is_blank(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}

/// Whether a row is called a total, and has nothing else but numbers.
pub(super) fn is_total(record: &ByteRecord) -> bool {
    const NAMES: [&str; 6] = ["total", "totals", "total:", "grand total", "sum", "summe"];
    let mut cells = record.iter().map(<[u8]>::trim_ascii).filter(|cell| !cell.is_empty()).peekable();
    cells.next().is_some_and(|first| NAMES.iter().any(|name| first.eq_ignore_ascii_case(name.as_bytes())))
        && cells.peek().is_some()
        && cells.all(|cell| str::from_utf8(cell).is_ok_and(|cell| !is_word(cell)))
}

fn filled(row: &[String]) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

fn with_decimal_comma(cell: &str) -> Option<f64> {
    cell.contains(',').then(|| parse_number(&cell.replacen(',', ".", 1))).flatten()
}

fn is_number(cell: &str) -> bool {
    parse_number(cell).or_else(|| with_decimal_comma(cell)).is_some()
}

/// Whether `mark` could be a thousands separator in the cell, as in `12,345`.
fn may_be_grouped(cell: &str, mark: char) -> bool {
    let Some((whole, rest)) = cell.trim().trim_start_matches(['-', '+']).split_once(mark) else { return false };
    let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    (1..=3).contains(&whole.len()) && !whole.starts_with('0') && rest.len() == 3 && digits(whole) && digits(rest)
}

impl Dialect {
    pub fn reader<R: Read>(&self, stream: R) -> csv::Reader<R> {
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(self.delimiter)
            .quoting(self.has_quoting)
            .has_headers(false)
            .flexible(true)
            .from_reader(stream)
    }

    /// The dialect of plain TSV, if quotes have made this record out of whole rows of `width` cells.
    pub fn plain_if_joined(self, record: &ByteRecord, width: usize) -> Option<Self> {
        if self.delimiter != b'\t' || !self.has_quoting || width < 2 || !record.as_slice().contains(&b'\n') {
            return None;
        }
        let text = Vec::from_iter(record).join(&b'\t');
        let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        let mut widths = lines.map(|line| line.split(|&byte| byte == b'\t').count());
        (widths.clone().count() > 1 && widths.all(|own| own == width)).then_some(Self { has_quoting: false, ..self })
    }

    /// Whether the bytes of a row hold a quote that swallows later rows.
    pub fn has_runaway_quote(&self, row: &[u8]) -> bool {
        self.has_quoting && Quotes::of(row, self.delimiter, true).has_runaway
    }

    pub fn value<'a>(&self, cell: &'a str) -> Value<'a> {
        if cell.is_empty() {
            return Value::Missing;
        }
        let is_ambiguous = match self.decimal_mark {
            DecimalMark::Comma => may_be_grouped(cell, '.'),
            DecimalMark::Unknown => may_be_grouped(cell, '.') || may_be_grouped(cell, ','),
            _ => false,
        };
        if is_ambiguous {
            return Value::Bad(format!(
                "{cell:?} is ambiguous: its mark may set off thousands; name the decimal mark with --decimal"
            ));
        }
        let number = match self.decimal_mark {
            DecimalMark::CommaOrList if with_decimal_comma(cell).is_some() => {
                return Value::Bad(format!(
                    "{cell:?} is ambiguous: give --decimal , if it is one number, or --decimal . if it lists labels"
                ));
            }
            DecimalMark::Point => None,
            DecimalMark::Given('.') => without_grouping(cell, '.'),
            DecimalMark::Given(mark) => without_grouping(cell, mark).or_else(|| with_decimal_comma(cell)),
            _ => with_decimal_comma(cell),
        };
        number.map_or(Value::Text(cell.into()), Value::Float)
    }

    fn sample(&self, head: &[u8], is_whole: bool) -> Vec<Vec<String>> {
        let records = self.reader(head).into_byte_records().flatten().filter(|record| !is_blank(record));
        let cells =
            |record: ByteRecord| record.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect();
        let mut rows: Vec<_> = records.take(SAMPLE_ROWS).map(cells).collect();
        if !is_whole && rows.len() > 1 {
            rows.pop();
        }
        rows
    }
}

/// The commonest number of cells, and how many rows have it.
fn usual_width(rows: &[Vec<String>]) -> (usize, usize) {
    let count = |width| rows.iter().filter(|row| row.len() == width).count();
    rows.iter().map(|row| (row.len(), count(row.len()))).max_by_key(|&(width, count)| (count, width)).unwrap_or((0, 0))
}

/// Reads the heading from the file's first bytes, which are all of it if `is_whole`. `None` if it has no rows.
pub(super) fn sniff(head: &[u8], is_whole: bool, format: TextFormat, is_first_edition: bool) -> Option<Heading> {
    let delimiters = format.delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    let candidates = delimiters.iter().rev().map(|&delimiter| {
        // pandas and Excel quote the cells of a TSV file. Most other programs leave quotes as they are.
        let has_quoting = delimiter != b'\t' || !Quotes::of(head, delimiter, is_whole).are_text();
        let dialect = Dialect { delimiter, has_quoting, decimal_mark: DecimalMark::Point };
        (dialect, dialect.sample(head, is_whole))
    });
    let (mut dialect, rows) = candidates.max_by_key(|(_, rows)| match usual_width(rows) {
        (0 | 1, _) => 0,
        (_, count) => count * SAMPLE_ROWS / rows.len(),
    })?;
    let (width, _) = usual_width(&rows);
    // A title fills few cells, whether or not a spreadsheet padded it. A header may leave the index column unnamed.
    let fullest = rows.iter().filter(|row| row.len() == width).map(|row| filled(row)).max()?;
    let first = (0..rows.len()).find(|&index| {
        let row = &rows[index];
        let is_full = 2 * filled(row) > fullest || (row[0].is_empty() && filled(row) + 1 == fullest);
        // A row of another width is a title, unless the data follows at once.
        let precedes_data = || rows.get(index + 1).is_some_and(|next| next.iter().any(|cell| is_number(cell)));
        is_full && (row.len() == width || precedes_data())
    })?;
    let (mut top, body) = (&rows[first][..], &rows[first + 1..]);
    while let [rest @ .., last] = top
        && last.is_empty()
        && body.iter().all(|row| row.get(rest.len()).is_none_or(String::is_empty))
    {
        top = rest;
    }
    dialect.decimal_mark = match format.decimal {
        Some(mark) => DecimalMark::Given(mark),
        None if is_first_edition => likely_mark(dialect.delimiter, &rows[first..]),
        None => decimal_mark(dialect.delimiter, &rows[first..]),
    };
    let top_row = match () {
        () if format.no_header || !is_header(top, body) => TopRow::Sample,
        () if is_first_edition => TopRow::Header,
        () => judge_words(top, body),
    };
    let has_header = top_row != TopRow::Sample;
    let units = body.split_first().filter(|(row, rest)| has_header && !is_first_edition && are_units(row, rest));
    let units = units.map(|(row, _)| row.join(" ").trim().to_owned());
    let has_numbers = (0..top.len()).any(|column| is_numeric(&rows[first + usize::from(has_header)..], column));
    let mut columns: Vec<_> =
        if has_header { top.to_vec() } else { (1..=top.len()).map(|number| number.to_string()).collect() };
    // NumPy writes a header as a comment.
    if let Some(name) = columns.first().and_then(|first| first.strip_prefix("# ")) {
        columns[0] = name.into();
    }
    Some(Heading {
        dialect,
        columns,
        rows: first + usize::from(has_header) + usize::from(units.is_some()),
        has_numbers,
        may_be_sample: top_row == TopRow::Either,
        units,
    })
}

fn is_word(cell: &str) -> bool {
    !is_number(cell)
        && without_grouping(cell, '.').or(without_grouping(cell, ',')).is_none()
        && !Value::Text(cell.into()).seems_missing()
}

fn cells_of(rows: &[Vec<String>], column: usize) -> impl Iterator<Item = &String> + Clone {
    rows.iter().filter_map(move |row| row.get(column))
}

fn is_numeric(rows: &[Vec<String>], column: usize) -> bool {
    let count = |test: fn(&str) -> bool| cells_of(rows, column).filter(|cell| test(cell)).count();
    count(is_number) > 0 && count(is_number) >= count(is_word)
}

#[derive(Clone, Copy, PartialEq)]
enum TopRow {
    Header,
    Sample,
    Either,
}

/// Whether a column's first cell is unlike the others: a new value where all recur, or one word above sentences.
fn stands_out(cell: &String, body: &[Vec<String>], column: usize) -> bool {
    let mut counts = HashMap::<&String, usize>::new();
    cells_of(body, column).for_each(|own| *counts.entry(own).or_default() += 1);
    let is_one_word = |text: &String| text.is_ascii() && !text.contains(' ');
    let are_rare = |count: usize| 10 * count < body.len();
    !cell.is_empty()
        && !counts.contains_key(cell)
        && (are_rare(counts.values().filter(|&&count| count == 1).count())
            || (is_one_word(cell) && are_rare(cells_of(body, column).filter(|own| is_one_word(own)).count())))
}

/// A first row that holds words is a sample all the same if each cell is like those below it, and it shares a value,
/// such as a label, with them.
fn judge_words(top: &[String], body: &[Vec<String>]) -> TopRow {
    let others = Vec::from_iter(body.iter().filter(|row| !row.starts_with(top)));
    let recurs =
        |(column, cell): (usize, &String)| !cell.is_empty() && others.iter().any(|row| row.get(column) == Some(cell));
    let names_numbers = |(column, cell): (usize, &String)| is_word(cell) && is_numeric(body, column);
    let numbers = top.iter().filter(|cell| is_number(cell)).count();
    let repeats = |(column, _): &(usize, &String)| {
        HashSet::<&String>::from_iter(cells_of(body, *column)).len() < cells_of(body, *column).count()
    };
    let (shared, repeating) =
        (top.iter().enumerate().filter(|&cell| recurs(cell)).count(), top.iter().enumerate().filter(repeats).count());
    let is_usual_name = |cell: &String| ["text", "label", "target", "class"].contains(&cell.to_lowercase().as_str());
    let is_like_body = numbers <= 2
        && shared > 0
        && 2 * shared >= repeating
        && !top.iter().any(is_usual_name)
        && !top
            .iter()
            .enumerate()
            .any(|(column, cell)| names_numbers((column, cell)) || stands_out(cell, body, column));
    let could_be_name = |cell: &String| {
        cell.split_whitespace().count() <= 2 && !cell.contains(['!', ',', '/']) && !cell.ends_with(['.', '。'])
    };
    match is_like_body {
        false => TopRow::Header,
        // One column may well have its own name among its values.
        true if shared == 1 && top.iter().all(could_be_name) => TopRow::Either,
        true => TopRow::Sample,
    }
}

/// Whether a row has short words such as `kg` above the columns of numbers, no number, and no other row's value.
fn are_units(row: &[String], rest: &[Vec<String>]) -> bool {
    let words = || row.iter().enumerate().filter(|(_, cell)| is_word(cell));
    let above_numbers = words().filter(|(column, _)| is_numeric(rest, *column)).count();
    let is_short = |cell: &String| cell.chars().count() <= 16;
    rest.len() > 1
        && row.len() == rest[0].len()
        && (above_numbers > 0 || row.iter().all(|cell| ["", "-"].contains(&cell.as_str())))
        && (above_numbers > 1 || above_numbers == words().count())
        && row.iter().all(|cell| is_short(cell) && !is_number(cell))
        && words().all(|(column, cell)| cells_of(rest, column).all(|other| other != cell))
}

/// Whether a column's numbers with commas could all be pairs of labels, as where `2,3` stands among `2` and `3`.
fn may_list_pairs(rows: &[Vec<String>], column: usize) -> bool {
    let is_label = |part: &str| part.parse::<u16>().is_ok_and(|number| number < 100 && number.to_string() == part);
    let with_commas = cells_of(rows, column).filter(|cell| with_decimal_comma(cell).is_some());
    let mut pairs = with_commas.filter_map(|cell| cell.split_once(','));
    let stands_alone = |part: &str| cells_of(rows, column).any(|cell| cell == part);
    (column + 1 == rows[0].len() || pairs.clone().any(|(_, second)| stands_alone(second)))
        && pairs.all(|(first, second)| first != second && is_label(first) && is_label(second))
}

/// The likely mark, unless all that speaks for it could be thousands separators or lists of labels.
fn decimal_mark(delimiter: u8, rows: &[Vec<String>]) -> DecimalMark {
    let cells = || rows.iter().flatten();
    let is_list = |cell: &String| {
        cell.matches(',').count() > 1
            && cell.split(',').all(|part| part.parse::<u32>().is_ok())
            && without_grouping(cell, '.').is_none()
    };
    let lists_labels = |column: usize| {
        let is_named = ["labels", "tags"].iter().any(|name| rows[0][column].eq_ignore_ascii_case(name));
        is_named || cells_of(rows, column).any(is_list)
    };
    let has_comma = |column: &usize| cells_of(rows, *column).any(|cell| with_decimal_comma(cell).is_some());
    match Vec::from_iter((0..rows[0].len()).filter(has_comma))[..] {
        [] => {}
        ref columns if columns.iter().copied().all(lists_labels) => return DecimalMark::Point,
        // Semicolons part the cells where commas are decimal marks.
        [only] if delimiter != b';' && may_list_pairs(rows, only) => return DecimalMark::CommaOrList,
        _ => {}
    }
    let is_grouped = |cell: &String| may_be_grouped(cell, '.') || may_be_grouped(cell, ',');
    let is_fraction = |cell: &String| cell.contains(['.', ',']) && is_number(cell) && !is_grouped(cell);
    // Among whole numbers in the hundreds, `1.022` is likelier a thousand than one.
    let is_mixed = |column: usize| {
        let is_hundreds =
            |cell: &String| cell.parse::<i32>().is_ok_and(|number| (100..1000).contains(&number.unsigned_abs()));
        cells_of(rows, column).any(is_hundreds) && cells_of(rows, column).any(is_grouped)
    };
    let likely = likely_mark(delimiter, rows);
    let is_open = !cells().any(is_fraction)
        && ((delimiter == b';' && likely != DecimalMark::Comma) || (0..rows[0].len()).any(is_mixed));
    if is_open { DecimalMark::Unknown } else { likely }
}

fn is_header(top: &[String], body: &[Vec<String>]) -> bool {
    let is_name = |cell: &str| !is_number(cell) && !Value::Text(cell.into()).seems_missing();
    let holds_numbers = |column: usize| body.iter().any(|row| row.get(column).is_some_and(|cell| is_number(cell)));
    // pandas names unnamed columns 0, 1, 2 and so on.
    let numbers: Vec<_> = top.iter().filter(|cell| is_number(cell)).collect();
    let counts_up = numbers.len() > 2 && numbers.iter().enumerate().all(|(index, cell)| **cell == index.to_string());
    let names_image = top.iter().any(|cell| cell.contains('.') && is_image_name(cell));
    (numbers.is_empty() && !names_image)
        || counts_up
        || top.iter().enumerate().any(|(column, cell)| is_name(cell) && holds_numbers(column))
}

fn likely_mark(delimiter: u8, rows: &[Vec<String>]) -> DecimalMark {
    let cells = || rows.iter().flatten();
    let commas = || cells().filter(|cell| with_decimal_comma(cell).is_some());
    let has_points = cells().any(|cell| cell.contains('.') && parse_number(cell).is_some());
    if commas().any(|cell| !may_be_grouped(cell, ',') || (delimiter == b';' && !has_points)) {
        DecimalMark::Comma
    } else if delimiter == b';' && !has_points {
        DecimalMark::Either
    } else {
        DecimalMark::Point
    }
}
