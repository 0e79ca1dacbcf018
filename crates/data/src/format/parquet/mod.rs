//! Parquet files. Rows are numbered from 0.
//!
//! A row can only be decoded with its whole page, which may hold thousands. So a modest data set is unpacked once
//! into small blocks, which mix well; a large one is read in place, in large slices of its row groups.

mod footer;
mod leaf;
mod packed;
mod pages;
mod records;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use leaf::Leaf;
use packed::{PackedRows, put_cell, put_row, row_starts};
use pages::CheckedPages;
use parquet::column::reader::get_column_reader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;
pub(crate) use records::with_records;
use serde::Deserialize;

use super::{Block, Index, Opening, Span, Table, Value};
use crate::error::guarded;
use crate::limits::{check_sample_bytes, check_unpacked_bytes, max_unpacked_bytes};
use crate::source::{Blob, BlobReader, Spool};
use crate::{Error, Result};

/// How much is decoded at a time while unpacking.
const STEP_BYTES: u64 = 256 << 10;
/// The size of a block that is read in place.
const SLICE_BYTES: u64 = 8 << 20;

impl Length for Blob {
    fn len(&self) -> u64 {
        Blob::len(self)
    }
}

impl ChunkReader for Blob {
    type T = BlobReader;

    fn get_read(&self, start: u64) -> Result<BlobReader, ParquetError> {
        let rest = self.slice(start, Blob::len(self).saturating_sub(start));
        // Only page headers are read this way.
        rest.map(|rest| rest.reader_with_stride(4 << 10)).map_err(|error| ParquetError::External(error.into()))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.read(start, length as u64).map(Bytes::from).map_err(|error| ParquetError::External(error.into()))
    }
}

/// Runs the Parquet library, which panics on some damaged files.
fn decoding<T>(file: &Blob, work: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let damaged = |cause: &dyn std::fmt::Display| file.error(format_args!("it cannot be read as Parquet: {cause}"));
    guarded(|| Ok(work())).map_err(|panic| damaged(&panic))?.map_err(|error| match error {
        ParquetError::External(inner) => match inner.downcast::<std::io::Error>() {
            Ok(error) if error.kind() == std::io::ErrorKind::StaleNetworkFileHandle => file.io_error(*error),
            Ok(error) => damaged(&error),
            Err(inner) => inner.downcast::<Error>().map_or_else(|other| damaged(&other), |own| *own),
        },
        other => damaged(&other),
    })
}

/// A leaf's column name. Hugging Face keeps an image as a `bytes` and a `path`; the first stands for both.
fn column_name(leaf: &ColumnDescPtr, all: &[ColumnDescPtr]) -> Option<String> {
    let has_bytes = |top: &String| all.iter().any(|leaf| leaf.path().parts() == [top, "bytes"]);
    match leaf.path().parts() {
        [top, field] if field == "bytes" => Some(top.clone()),
        [top, field] if field == "path" && has_bytes(top) => None,
        parts => {
            // Writers put groups with these names between a list and its items.
            let is_wrapper = |part: &str| ["list", "element", "item", "array", "bag", "array_element"].contains(&part);
            let named = parts
                .iter()
                .enumerate()
                .filter(|(at, part)| *at == 0 || leaf.max_rep_level() == 0 || !is_wrapper(part));
            Some(Vec::from_iter(named.map(|(_, part)| part.as_str())).join("."))
        }
    }
}

/// The JSON that a writer left under this key.
fn note(metadata: &ParquetMetaData, key: &str) -> Option<serde_json::Value> {
    let note = metadata.file_metadata().key_value_metadata()?.iter().find(|note| note.key == key)?;
    serde_json::from_str(note.value.as_deref()?).ok()
}

/// The names of each `ClassLabel` column, which Hugging Face's `datasets` stores as numbers.
fn declared_classes(metadata: &ParquetMetaData, with_lists: bool) -> Option<HashMap<String, Arc<[String]>>> {
    let note = note(metadata, "huggingface")?;
    let named = note["info"]["features"].as_object()?.iter().filter_map(|(column, feature)| {
        let forms = [feature, &feature["feature"], &feature[0]];
        let feature =
            forms.into_iter().take(if with_lists { 3 } else { 1 }).find(|own| own["_type"] == "ClassLabel")?;
        let names = Vec::<String>::deserialize(&feature["names"]).ok()?;
        let are_distinct = HashSet::<&String>::from_iter(&names).len() == names.len();
        (are_distinct && !names.is_empty()).then(|| (column.clone(), names.into()))
    });
    Some(named.collect())
}

/// About the size of a row group's packed rows.
fn packed_bytes(group: &RowGroupMetaData) -> u64 {
    let sizes =
        group.columns().iter().map(|column| column.uncompressed_size().max(column.num_values().saturating_mul(5)));
    sizes.fold(0, |sum: u64, size| sum.saturating_add(size.max(0) as u64))
}

/// The rows of a group, cut into runs of about `bytes`: the first row of each, and its length.
fn runs(group: &RowGroupMetaData, bytes: u64) -> impl Iterator<Item = (usize, usize)> {
    let rows = group.num_rows().max(0) as usize;
    let step = (bytes.saturating_mul(rows as u64) / packed_bytes(group).max(1)).max(1) as usize;
    (0..rows).step_by(step).map(move |first| (first, step.min(rows - first)))
}

/// A column's leaf, and that of its paths if it has one.
type Leaves = (Leaf, Option<Leaf>);

fn next_cell((leaf, path): &mut Leaves) -> Value<'_> {
    match (leaf.next_cell(), path.as_mut().map(Leaf::next_cell)) {
        (Value::Missing, Some(path)) => path,
        (cell, _) => cell,
    }
}

struct Source {
    file: Arc<Blob>,
    metadata: ParquetMetaData,
    /// The leaf of each column.
    leaves: Vec<usize>,
    /// For a column of files' bytes, the leaf of their paths, which stand in for missing ones.
    paths: Vec<Option<usize>>,
    is_first_edition: bool,
}

impl Source {
    fn readers(&self, group: &RowGroupMetaData, columns: impl Iterator<Item = usize>) -> Result<Vec<Leaves>> {
        let reader = |leaf: usize| -> Result<Leaf, ParquetError> {
            let chunk = group.column(leaf);
            let pages = SerializedPageReader::new(self.file.clone(), chunk, group.num_rows() as usize, None)?;
            let pages = Box::new(CheckedPages::new(pages, chunk));
            Ok(Leaf::new(
                chunk.column_descr_ptr(),
                get_column_reader(chunk.column_descr_ptr(), pages),
                self.is_first_edition,
            ))
        };
        let leaves = |column: usize| Ok((reader(self.leaves[column])?, self.paths[column].map(reader).transpose()?));
        decoding(&self.file, || columns.map(leaves).collect())
    }

    fn pack(&self, leaves: &mut [Leaves], skip: usize, rows: usize) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        decoding(&self.file, || {
            for (leaf, path) in leaves.iter_mut() {
                std::iter::once(leaf).chain(path).try_for_each(|leaf| leaf.read(skip, rows))?;
            }
            for _ in 0..rows {
                put_row(&mut packed, |row| leaves.iter_mut().for_each(|leaves| put_cell(row, &next_cell(leaves))));
                check_sample_bytes(packed.len() as u64).map_err(ParquetError::General)?;
            }
            Ok(())
        })?;
        Ok(packed)
    }

    /// Packs every row into the spool.
    fn unpack(&self, opening: &mut Opening, blocks: &mut Vec<Span>) -> Result<Blob> {
        let (start, mut row) = (opening.spool.len(), 0);
        let written = |spool: &Spool| spool.len() - start;
        for group in self.metadata.row_groups() {
            let mut leaves = self.readers(group, 0..self.leaves.len())?;
            for (_, rows) in runs(group, STEP_BYTES) {
                let (packed, base) = (self.pack(&mut leaves, 0, rows)?, written(&opening.spool));
                let starts = row_starts(&packed);
                for (&first, &end) in starts.iter().zip(starts.iter().skip(1).chain([&packed.len()])) {
                    opening.add_row(blocks, base + first as u64, base + end as u64, row);
                    row += 1;
                }
                opening.spool.append(&packed)?;
                check_unpacked_bytes(written(&opening.spool), self.file.len())
                    .map_err(|cause| self.file.error(cause))?;
            }
        }
        opening.spool.since(start, self.file.name())
    }
}

enum Rows {
    Unpacked(Blob),
    /// With each block's row group. A block's `start` is its first row in that group.
    InPlace(Source, Vec<usize>),
}

pub(crate) struct Parquet {
    index: Index,
    rows: Rows,
}

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<Parquet> {
    footer::check_nesting(file)?;
    let metadata = decoding(file, || ParquetMetaDataReader::new().parse_and_finish(file))?;
    let all = metadata.file_metadata().schema_descr().columns();
    let named = all.iter().enumerate().filter_map(|(index, leaf)| Some((index, column_name(leaf, all)?)));
    let (leaves, columns): (Vec<usize>, Vec<String>) = named.unzip();
    let path_leaf = |&leaf: &usize| match all[leaf].path().parts() {
        [top, field] if field == "bytes" && !opening.is_first_edition => {
            all.iter().position(|other| other.path().parts() == [top, "path"])
        }
        _ => None,
    };
    let paths = Vec::from_iter(leaves.iter().map(path_leaf));
    let file_columns = columns.iter().zip(&paths).filter_map(|(name, path)| path.map(|_| name.clone())).collect();
    let lists = columns.iter().zip(&leaves).filter(|(_, leaf)| all[**leaf].max_rep_level() == 1);
    let list_columns = lists.filter(|_| !opening.is_before_third_edition).map(|(name, _)| name.clone()).collect();
    let size = |group: &RowGroupMetaData| packed_bytes(group).max(group.num_rows().max(0) as u64);
    let bytes = metadata.row_groups().iter().map(size).fold(0, u64::saturating_add);
    check_unpacked_bytes(bytes / 8, file.len()).map_err(|cause| file.error(cause))?;

    let (classes, mut blocks) =
        (declared_classes(&metadata, !opening.is_first_edition).unwrap_or_default(), Vec::new());
    let row_labels =
        note(&metadata, "pandas").and_then(|note| Vec::deserialize(&note["index_columns"]).ok()).unwrap_or_default();
    let source =
        Source { file: Arc::new(file.clone()), metadata, leaves, paths, is_first_edition: opening.is_first_edition };
    let rows = if opening.may_copy && bytes <= max_unpacked_bytes(file.len()) / 2 {
        Rows::Unpacked(source.unpack(opening, &mut blocks)?)
    } else {
        let (mut groups, mut first_row) = (Vec::new(), 0);
        for (index, group) in source.metadata.row_groups().iter().enumerate() {
            for (first, rows) in runs(group, SLICE_BYTES) {
                let bytes = SLICE_BYTES.min(packed_bytes(group));
                blocks.push(Span { start: first as u64, bytes, first_row, rows });
                groups.push(index);
                first_row += rows as u64;
            }
        }
        Rows::InPlace(source, groups)
    };
    let index = Index { classes, row_labels, file_columns, list_columns, ..Index::new(file.name(), columns, blocks) };
    Ok(Parquet { index, rows })
}

impl Table for Parquet {
    fn index(&self) -> &Index {
        &self.index
    }

    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>> {
        let Span { start, bytes, first_row, rows } = self.index.blocks[block];
        let (packed, wanted) = match &self.rows {
            Rows::Unpacked(spooled) => (spooled.read(start, bytes)?, wanted.to_vec()),
            Rows::InPlace(source, groups) => {
                let mut leaves = source.readers(source.metadata.row_group(groups[block]), wanted.iter().copied())?;
                (source.pack(&mut leaves, start as usize, rows)?, (0..wanted.len()).collect())
            }
        };
        Ok(Box::new(PackedRows::new(self.index.name.clone(), first_row, packed, &wanted)))
    }
}
