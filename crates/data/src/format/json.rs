//! JSON Lines: one object on each line. Rows are numbered as the file's lines.

use std::borrow::Cow;
use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use onnxfit_tensor::{DType, TensorType};
use serde_json::{Map, Value as Json};

use super::{Block, Index, NAME_SEPARATOR, Opening, Table, Value, at_row, changed, records, spans};
use crate::limits::{MAX_ROW_BYTES, check_axes};
use crate::source::text::{NOT_TEXT, peek};
use crate::source::{Blob, Spool};
use crate::{Origin, Result};

/// The keys of this many rows make the columns.
const KEY_ROWS: u64 = 200;
/// Hugging Face's objects whose fields are columns, named as in Parquet: `answers.text`, `translation.en`.
const NESTED: [&str; 2] = ["answers", "translation"];

pub(super) fn parse_object(text: &[u8]) -> Result<Map<String, Json>, String> {
    let parsed = serde_json::from_slice(text).or_else(|_| serde_json::from_slice(&with_null_for_nan(text)));
    parsed.map_err(|error| match str::from_utf8(text) {
        Err(_) => NOT_TEXT.into(),
        Ok(_) => format!("it is not a JSON object: {error}").replace("line 1 ", ""),
    })
}

/// Python writes a gap as `NaN`, although JSON has no such word.
fn with_null_for_nan(text: &[u8]) -> Vec<u8> {
    let (mut json, mut in_string, mut is_escaped) = (Vec::with_capacity(text.len()), false, false);
    for &byte in text {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = in_string && !is_escaped && byte == b'\\';
        json.push(byte);
        if !in_string && json.ends_with(b"NaN") {
            json.truncate(json.len() - 3);
            json.extend(b"null");
        }
    }
    json
}

/// Whether a `.json` file is really JSON Lines: a whole object on its first line, and more after it.
pub(crate) fn has_lines(file: &Blob) -> bool {
    let text = peek(file, 1 << 20);
    let first = text.trim().split_once('\n');
    first.is_some_and(|(line, rest)| rest.trim_start().starts_with('{') && parse_object(line.as_bytes()).is_ok())
}

/// A JSON value as a cell. Lists of numbers become `float64` arrays.
pub(super) fn cell(json: Option<Json>) -> Value<'static> {
    match json {
        None | Some(Json::Null) => Value::Missing,
        Some(Json::Bool(truth)) => Value::Text(if truth { "true" } else { "false" }.into()),
        Some(Json::Number(number)) => number.as_f64().map_or(Value::Missing, Value::Float),
        Some(Json::String(text)) => Value::Text(text.into()),
        Some(Json::Object(_)) => Value::Bad("it is an object, not a value".into()),
        Some(Json::Array(items)) if !items.is_empty() && items.iter().all(Json::is_string) => {
            let names = items.iter().filter_map(Json::as_str);
            Value::Names(names.flat_map(|name| name.chars().chain([NAME_SEPARATOR])).collect())
        }
        // What reads chats or entities parses them, from any format.
        Some(list) if ["role", "from"].iter().any(|key| list[0][key].is_string()) || spans::lists_entities(&list) => {
            Value::Text(list.to_string().into())
        }
        Some(list) => {
            let firsts = std::iter::successors(list.as_array(), |items| items.first()?.as_array());
            let (shape, mut bytes): (Vec<_>, _) = (firsts.map(Vec::len).collect(), Vec::new());
            if let Err(cause) = check_axes(shape.len()) {
                return Value::Bad(cause);
            }
            match flatten(&list, &shape, &mut bytes) {
                Some(()) => Value::Array(Cow::Owned(TensorType::new(DType::F64, shape)), bytes.into()),
                None => Value::Bad("it is not an even list of numbers".into()),
            }
        }
    }
}

fn flatten(json: &Json, shape: &[usize], bytes: &mut Vec<u8>) -> Option<()> {
    let number = match (json, shape) {
        (Json::Array(items), [len, inner @ ..]) if items.len() == *len => {
            return items.iter().try_for_each(|item| flatten(item, inner, bytes));
        }
        (Json::Null, []) => f64::NAN,
        (Json::Bool(truth), []) => f64::from(*truth),
        (Json::Number(number), []) => number.as_f64()?,
        _ => return None,
    };
    bytes.extend(number.to_le_bytes());
    Some(())
}

pub(crate) struct JsonLines {
    index: Index,
    file: Blob,
}

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<JsonLines> {
    let mut file = opening.spool.text(file.clone(), opening.format.encoding)?;
    if records::is_list(&file) {
        file = records::as_lines(&file, &mut opening.spool)?;
    }
    index(file, opening)
}

/// Opens a file of another form, which `as_lines` writes out as JSON Lines.
pub(crate) fn open_as(
    file: &Blob,
    opening: &mut Opening,
    as_lines: fn(&Blob, &mut Spool) -> Result<Blob>,
) -> Result<JsonLines> {
    let text = opening.spool.text(file.clone(), opening.format.encoding)?;
    index(as_lines(&text, &mut opening.spool)?, opening)
}

fn columns_of(row: Map<String, Json>, opening: &Opening) -> impl Iterator<Item = String> {
    row.into_iter().flat_map(|(key, value)| match value {
        Json::Object(fields) if NESTED.contains(&&*key) && !opening.is_before_third_edition => {
            fields.keys().map(|field| format!("{key}.{field}")).collect()
        }
        _ => vec![key],
    })
}

fn take(row: &mut Map<String, Json>, column: &str) -> Option<Json> {
    row.get_mut(column).map(Json::take).or_else(|| {
        let (key, field) = column.split_once('.')?;
        row.get_mut(key)?.get_mut(field).map(Json::take)
    })
}

fn index(file: Blob, opening: &Opening) -> Result<JsonLines> {
    let (mut reader, mut line, mut blocks) = (file.reader(), Vec::new(), Vec::new());
    let (mut keys, mut first_error, mut start, mut rows) = (Map::new(), None, 0, 0);
    for number in 1.. {
        line.clear();
        let read = reader.by_ref().take(MAX_ROW_BYTES + 1).read_until(b'\n', &mut line);
        let len = read.map_err(|error| file.io_error(error))? as u64;
        if len == 0 {
            break;
        } else if len > MAX_ROW_BYTES {
            let cause = format_args!("the row is longer than the limit of {MAX_ROW_BYTES} bytes");
            return Err(at_row(file.name(), number).error(cause));
        } else if !line.trim_ascii().is_empty() {
            opening.add_row(&mut blocks, start, start + len, number);
            rows += 1;
            match (rows <= KEY_ROWS).then(|| parse_object(&line)) {
                Some(Ok(object)) => keys.extend(columns_of(object, opening).map(|key| (key, Json::Null))),
                Some(Err(cause)) => first_error = first_error.or(Some(at_row(file.name(), number).error(cause))),
                None => {}
            }
        }
        start += len;
    }
    match first_error {
        Some(error) if keys.is_empty() => Err(error),
        _ => Ok(JsonLines { index: Index::new(file.name(), keys.keys().cloned().collect(), blocks), file }),
    }
}

impl Table for JsonLines {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let span = self.index.blocks[block];
        let text = self.file.read(span.start, span.bytes)?;
        let (mut rows, mut start) = (Vec::with_capacity(span.rows), 0);
        for (line, number) in text.split_inclusive(|&byte| byte == b'\n').zip(span.first_row..) {
            if !line.trim_ascii().is_empty() {
                rows.push((start..start + line.len(), number));
            }
            start += line.len();
        }
        if rows.len() != span.rows {
            return Err(changed(self.name()));
        }
        Ok(Box::new(Lines {
            name: self.name().into(),
            columns: self.index.columns.clone(),
            wanted: wanted.into(),
            text,
            rows,
        }))
    }
}

struct Lines {
    name: String,
    columns: Arc<[String]>,
    wanted: Vec<usize>,
    text: Vec<u8>,
    rows: Vec<(Range<usize>, u64)>,
}

impl Block for Lines {
    fn bytes(&self) -> usize {
        self.text.len() + size_of_val(self.rows.as_slice())
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let line = self.text[self.rows[row].0.clone()].trim_ascii_end();
        let mut object = parse_object(line).map_err(|cause| self.origin(row).error(cause))?;
        cells.extend(self.wanted.iter().map(|&column| cell(take(&mut object, &self.columns[column]))));
        Ok(())
    }

    fn origin(&self, row: usize) -> Origin {
        at_row(&self.name, self.rows[row].1)
    }
}
