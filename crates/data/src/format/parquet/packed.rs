//! Rows in a plain form that can be stored and read back. It never outlives the process.
//!
//! A row is its length and then its cells. A cell is a tag and then what the tag needs.

use std::borrow::Cow;
use std::sync::Arc;

use onnxfit_tensor::{DType, TensorType};

use crate::format::{Block, Value, at_row};
use crate::{Origin, Result};

const MISSING: u8 = 0;
const SINGLE: u8 = 1;
const DOUBLE: u8 = 2;
const TEXT: u8 = 3;
const BYTES: u8 = 4;
const BAD: u8 = 5;
const ARRAY: u8 = 6;
const DATE: u8 = 7;
const NAMES: u8 = 8;

fn put_len(out: &mut Vec<u8>, len: usize) {
    out.extend_from_slice(&(len as u32).to_le_bytes());
}

fn put_run(out: &mut Vec<u8>, tag: u8, run: &[u8]) {
    out.push(tag);
    put_len(out, run.len());
    out.extend_from_slice(run);
}

/// Appends a row, whose cells `fill` writes with [`put_cell`].
pub(super) fn put_row(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    put_len(out, 0);
    fill(out);
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

pub(super) fn put_cell(out: &mut Vec<u8>, cell: &Value<'_>) {
    match cell {
        Value::Missing | Value::File(_) => out.push(MISSING),
        &Value::Float(number) if f64::from(number as f32) == number => {
            out.push(SINGLE);
            out.extend_from_slice(&(number as f32).to_le_bytes());
        }
        Value::Float(number) => {
            out.push(DOUBLE);
            out.extend_from_slice(&number.to_le_bytes());
        }
        Value::Date(days) => {
            out.push(DATE);
            out.extend_from_slice(&days.to_le_bytes());
        }
        Value::Names(names) => put_run(out, NAMES, names.as_bytes()),
        Value::Text(text) => put_run(out, TEXT, text.as_bytes()),
        Value::Bytes(bytes) => put_run(out, BYTES, bytes),
        Value::Bad(cause) => put_run(out, BAD, cause.as_bytes()),
        Value::Array(ty, bytes) => {
            put_run(out, ARRAY, bytes);
            out.extend([ty.dtype as u8, ty.shape.len() as u8]);
            ty.shape.iter().for_each(|&size| put_len(out, size));
        }
    }
}

struct Unpacker<'a>(&'a [u8]);

impl<'a> Unpacker<'a> {
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn len(&mut self) -> Option<usize> {
        Some(u32::from_le_bytes(self.fixed()?) as usize)
    }

    fn run(&mut self) -> Option<&'a [u8]> {
        let len = self.len()?;
        self.0.split_off(..len)
    }

    /// An array that is of the type `usual` borrows that.
    #[inline]
    fn cell(&mut self, usual: Option<&'a TensorType>) -> Option<Value<'a>> {
        Some(match self.fixed()? {
            [SINGLE] => Value::Float(f32::from_le_bytes(self.fixed()?).into()),
            [DOUBLE] => Value::Float(f64::from_le_bytes(self.fixed()?)),
            [TEXT] => Value::Text(String::from_utf8_lossy(self.run()?)),
            [DATE] => Value::Date(f64::from_le_bytes(self.fixed()?)),
            [NAMES] => Value::Names(String::from_utf8_lossy(self.run()?)),
            [BYTES] => Value::Bytes(self.run()?),
            [BAD] => Value::Bad(String::from_utf8_lossy(self.run()?).into()),
            [ARRAY] => {
                let (bytes, [dtype, axes]) = (self.run()?, self.fixed()?);
                let (dtype, sizes) = (DType::ALL[usize::from(dtype)], self.0.split_off(..4 * usize::from(axes))?);
                let shape = || sizes.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size) as usize);
                let usual = usual.filter(|usual| usual.dtype == dtype && shape().eq(usual.shape.iter().copied()));
                let own = || Cow::Owned(TensorType::new(dtype, shape().collect::<Vec<_>>()));
                Value::Array(usual.map_or_else(own, Cow::Borrowed), bytes.into())
            }
            _ => Value::Missing,
        })
    }
}

/// The offset at which each row starts.
pub(super) fn row_starts(packed: &[u8]) -> Vec<usize> {
    let mut rest = Unpacker(packed);
    std::iter::from_fn(|| Some(packed.len() - rest.0.len()).filter(|_| rest.run().is_some())).collect()
}

pub(super) struct PackedRows {
    name: Arc<str>,
    first_row: u64,
    packed: Vec<u8>,
    starts: Vec<usize>,
    /// For each cell up to the last that is wanted: its place among those given, and its type in the first row.
    cells: Vec<(Option<usize>, Option<TensorType>)>,
    width: usize,
}

impl PackedRows {
    /// Rows that give the cells at the indices `wanted`.
    pub fn new(name: Arc<str>, first_row: u64, packed: Vec<u8>, wanted: &[usize]) -> Self {
        let mut first = Unpacker(packed.get(4..).unwrap_or_default());
        let usual = |_| match first.cell(None) {
            Some(Value::Array(ty, _)) => (None, Some(ty.into_owned())),
            _ => (None, None),
        };
        let mut cells: Vec<_> = (0..wanted.iter().max().map_or(0, |last| last + 1)).map(usual).collect();
        wanted.iter().enumerate().for_each(|(place, &column)| cells[column].0 = Some(place));
        Self { name, first_row, starts: row_starts(&packed), packed, cells, width: wanted.len() }
    }
}

impl Block for PackedRows {
    fn bytes(&self) -> usize {
        self.packed.len() + size_of_val(self.starts.as_slice())
    }

    fn stored(&self, row: usize) -> &[u8] {
        &self.packed[self.starts[row] + 4..self.starts.get(row + 1).map_or(self.packed.len(), |&next| next)]
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let (mut rest, first) = (Unpacker(self.stored(row)), cells.len());
        cells.resize_with(first + self.width, || Value::Missing);
        for (place, usual) in &self.cells {
            if let (Some(value), Some(place)) = (rest.cell(usual.as_ref()), place) {
                cells[first + place] = value;
            }
        }
        Ok(())
    }

    fn origin(&self, row: usize) -> Origin {
        at_row(&self.name, self.first_row + row as u64)
    }
}
