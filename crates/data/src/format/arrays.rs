//! Dense arrays that share their first axis, as NPZ and IDX files hold them.

use std::borrow::Cow;
use std::sync::Arc;

use onnxfit_tensor::{DType, TensorType};

use super::{Block, Index, Opening, Span, Table, Value, at_row};
use crate::limits::check_sample_bytes;
use crate::source::{Blob, Spool};
use crate::{Error, Origin, Result};

/// How one element is stored.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Item {
    Number(DType),
    /// This many UTF-32 code points, padded with zeros.
    Unicode(usize),
    /// This many bytes of text, padded with zeros.
    Ascii(usize),
}

#[derive(Clone)]
pub(super) struct Header {
    pub item: Item,
    pub big_endian: bool,
    pub shape: Vec<usize>,
}

impl Header {
    pub fn item_bytes(&self) -> usize {
        match self.item {
            Item::Number(dtype) => dtype.size(),
            Item::Unicode(len) => len.saturating_mul(4),
            Item::Ascii(len) => len,
        }
    }

    /// The size of the elements in `shape`, saturating so that an absurd header fails the usual size checks.
    pub fn bytes_of(&self, shape: &[usize]) -> u64 {
        shape.iter().fold(self.item_bytes() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
    }

    pub fn make_little_endian(&self, bytes: &mut [u8]) {
        let width = if let Item::Unicode(_) = self.item { 4 } else { self.item_bytes() };
        if self.big_endian && width > 1 && !matches!(self.item, Item::Ascii(_)) {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
    }
}

/// A row-major array in a file.
pub(super) struct Array {
    header: Header,
    data: Blob,
    row_type: TensorType,
    row_bytes: usize,
}

impl Array {
    /// The array that starts `data`.
    pub fn new(header: Header, data: &Blob) -> Result<Self> {
        let row_shape = header.shape.get(1..).unwrap_or_default();
        let row_bytes = check_sample_bytes(header.bytes_of(row_shape)).map_err(|cause| data.error(cause))?;
        let dtype = if let Item::Number(dtype) = header.item { dtype } else { DType::U8 };
        let data = data.slice(0, header.bytes_of(&header.shape))?;
        Ok(Self { row_type: TensorType::new(dtype, row_shape), row_bytes, data, header })
    }

    pub fn rows(&self) -> Option<usize> {
        self.header.shape.first().copied().filter(|_| self.row_bytes > 0)
    }

    /// A single number, such as a sampling rate, holds for each of the rows.
    pub fn repeat_if_scalar(&mut self, rows: usize, spool: &mut Spool) -> Result<()> {
        const STRIPE: usize = 1 << 16;
        if self.header.shape.is_empty() && matches!(self.header.item, Item::Number(_)) {
            let (start, number) = (spool.len(), self.data.read(0, self.data.len())?);
            (0..rows).step_by(STRIPE).try_for_each(|first| spool.append(&number.repeat(STRIPE.min(rows - first))))?;
            (self.data, self.header.shape) = (spool.since(start, self.data.name())?, vec![rows]);
        }
        Ok(())
    }

    fn value<'a>(&'a self, bytes: &'a [u8]) -> Value<'a> {
        let text = match self.header.item {
            Item::Number(_) => return Value::Array(Cow::Borrowed(&self.row_type), bytes.into()),
            _ if self.row_type.count() != 1 => None,
            Item::Ascii(_) => String::from_utf8(bytes.into()).ok(),
            Item::Unicode(_) => {
                bytes.as_chunks().0.iter().map(|&code| char::from_u32(u32::from_le_bytes(code))).collect()
            }
        };
        match text {
            Some(text) => Value::Text(text.trim_end_matches('\0').to_owned().into()),
            None => Value::Bad("it is not one valid string".into()),
        }
    }
}

/// Takes out, with a warning, what is saved beside the samples to describe them: strings, such as the names of classes,
/// and the values along one of a sample's axes, such as times. They are told by having another length.
pub(super) fn leave_out_legends(file: &str, arrays: &mut Vec<(String, Array)>) {
    let is_target = |name: &str| ["target", "targets", "y", "label"].contains(&name.to_lowercase().as_str());
    let shapes = Vec::from_iter(arrays.iter().map(|(_, array)| array.header.shape.clone()));
    let widest = shapes.iter().filter(|shape| shape.len() > 1).max_by_key(|shape| shape.len());
    let target = arrays.iter().find(|(name, _)| is_target(name)).map(|(_, array)| &array.header.shape);
    let Some(rows) = widest.or(target).and_then(|shape| shape.first().copied()) else { return };
    let has_rows = |shape: &&Vec<usize>| shape.first() == Some(&rows);
    arrays.retain(|(name, Array { header, .. })| {
        let is_text = !matches!(header.item, Item::Number(_));
        let is_legend = match header.shape[..] {
            [] => is_text,
            [own] => own != rows && (is_text || shapes.iter().filter(has_rows).any(|shape| shape[1..].contains(&own))),
            _ => false,
        };
        if is_legend && !is_target(name) {
            tracing::warn!("{file}: left out `{name}`, which has no entry for each of the {rows} samples");
        }
        !is_legend || is_target(name)
    });
}

pub(crate) struct Arrays {
    index: Index,
    arrays: Vec<Arc<Array>>,
}

impl Arrays {
    pub(super) fn new(name: &str, arrays: Vec<(String, Array)>, opening: &Opening) -> Result<Self> {
        let Some((first_name, first)) = arrays.first() else { return Err(Error::input(name, "it holds no arrays")) };
        let rows = first.header.shape.first().copied().unwrap_or(0);
        for (column, Array { header: Header { shape, .. }, row_bytes, .. }) in &arrays {
            let cause = match shape.first() {
                None => format!("`{column}` is a single value, with no axis for samples"),
                Some(_) if *row_bytes == 0 => format!("`{column}` has shape {shape:?}, so its samples are empty"),
                Some(&own) if own == rows => continue,
                Some(own) => format!("`{first_name}` has {rows} samples, but `{column}` has {own}"),
            };
            return Err(Error::input(name, cause));
        }
        let row_bytes: u64 = arrays.iter().map(|(_, array)| array.row_bytes as u64).sum();
        let step = (opening.block_bytes / row_bytes).max(1) as usize;
        let block = |first: usize| {
            let rows = step.min(rows - first);
            Span { start: 0, bytes: rows as u64 * row_bytes, first_row: first as u64, rows }
        };
        let blocks = (0..rows).step_by(step).map(block).collect();
        let (columns, arrays) = arrays.into_iter().map(|(column, array)| (column, Arc::new(array))).unzip();
        Ok(Self { index: Index::new(name, columns, blocks), arrays })
    }
}

impl Table for Arrays {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let Span { first_row, rows, .. } = self.index.blocks[block];
        let read = |&column: &usize| {
            let array = self.arrays[column].clone();
            let mut bytes = array.data.read(first_row * array.row_bytes as u64, (rows * array.row_bytes) as u64)?;
            array.header.make_little_endian(&mut bytes);
            Ok((array, bytes))
        };
        let columns = wanted.iter().map(read).collect::<Result<_>>()?;
        Ok(Box::new(ArrayBlock { name: self.index.name.clone(), first_row, columns }))
    }
}

struct ArrayBlock {
    name: Arc<str>,
    first_row: u64,
    columns: Vec<(Arc<Array>, Vec<u8>)>,
}

impl Block for ArrayBlock {
    fn bytes(&self) -> usize {
        self.columns.iter().map(|(_, bytes)| bytes.len()).sum()
    }

    fn stored(&self, row: usize) -> &[u8] {
        self.columns.first().map_or(&[], |(array, bytes)| &bytes[row * array.row_bytes..][..array.row_bytes])
    }

    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()> {
        let columns = self.columns.iter();
        cells.extend(columns.map(|(array, bytes)| array.value(&bytes[row * array.row_bytes..][..array.row_bytes])));
        Ok(())
    }

    fn origin(&self, row: usize) -> Origin {
        at_row(&self.name, self.first_row + row as u64)
    }
}
