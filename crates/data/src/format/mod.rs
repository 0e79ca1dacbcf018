//! File formats. Each shows a file as a table of named columns, cut into small blocks of rows.

pub(crate) mod arrays;
pub(crate) mod conll;
pub(crate) mod csv;
mod date;
mod derived;
mod dialect;
pub(crate) mod folder;
pub(crate) mod idx;
pub(crate) mod json;
pub(crate) mod lists;
pub(crate) mod mapped;
mod npy;
pub(crate) mod npz;
pub(crate) mod own;
pub(crate) mod own_cells;
#[cfg(feature = "parquet")]
pub(crate) mod parquet;
#[cfg(feature = "parquet")]
pub(crate) mod partition;
pub(crate) mod passages;
mod quotes;
pub(crate) mod records;
pub(crate) mod shard;
mod shard_keys;
pub(crate) mod spans;
pub(crate) mod squad;
mod text;
pub(crate) mod text_files;
pub(crate) mod texts;
mod value;
pub(crate) mod words;
pub(crate) mod xlsx;

pub use date::DateOrder;
pub(crate) use date::parse_date;
pub use text::TextFormat;
pub use value::composed;
pub(crate) use value::{CellError, NAME_SEPARATOR, Value, is_missing_label, parse_number, without_grouping};

use std::collections::HashMap;
use std::sync::Arc;

use crate::source::Spool;
use crate::{Origin, Result};

/// What opening a file finds out.
pub(crate) struct Index {
    /// The path or URL.
    name: Arc<str>,
    columns: Arc<[String]>,
    blocks: Vec<Span>,
    /// The names of the classes that a column's numbers stand for, where the file declares them.
    pub classes: HashMap<String, Arc<[String]>>,
    /// The columns that pandas calls its index.
    pub row_labels: Vec<String>,
    /// The columns that hold each file's bytes, or else its path.
    pub file_columns: Vec<String>,
    /// The columns whose arrays are decoded images.
    pub image_columns: Vec<String>,
    /// The columns that each hold one field of a list.
    #[cfg_attr(not(feature = "parquet"), expect(dead_code))]
    pub list_columns: Vec<String>,
}

impl Index {
    fn new(name: &str, columns: Vec<String>, mut blocks: Vec<Span>) -> Self {
        blocks.shrink_to_fit();
        Self {
            name: name.into(),
            columns: columns.into(),
            blocks,
            classes: HashMap::new(),
            row_labels: Vec::new(),
            file_columns: Vec::new(),
            image_columns: Vec::new(),
            list_columns: Vec::new(),
        }
    }
}

pub(crate) trait Table: Send + Sync {
    fn index(&self) -> &Index;

    /// Reads a block. Its rows will give the columns at the indices `wanted`, in that order.
    fn read(&self, block: usize, wanted: &[usize]) -> Result<Box<dyn Block>>;

    fn name(&self) -> &str {
        &self.index().name
    }

    fn columns(&self) -> &[String] {
        &self.index().columns
    }

    /// How many of the first columns come from the names of folders, and not from the file.
    fn partitions(&self) -> usize {
        0
    }

    fn blocks(&self) -> &[Span] {
        &self.index().blocks
    }

    /// From now on, no text is taken for a number, and with `keeps_spaces` none is trimmed.
    fn read_verbatim(&mut self, _keeps_spaces: bool) {}
}

pub(crate) trait Block: Send + Sync {
    fn bytes(&self) -> usize;
    fn origin(&self, row: usize) -> Origin;

    /// Appends a row's cells.
    fn push_row<'a>(&'a self, row: usize, cells: &mut Vec<Value<'a>>) -> Result<()>;

    /// The bytes that a row's cells are made from, or some of them. They are only fetched ahead.
    fn stored(&self, _row: usize) -> &[u8] {
        &[]
    }

    /// The chunk of a user's own reader, if the rows are its undecoded records.
    fn records(&self) -> Option<&own::AnyChunk> {
        None
    }

    fn row(&self, row: usize) -> Result<Vec<Value<'_>>> {
        let mut cells = Vec::new();
        self.push_row(row, &mut cells).map(|()| cells)
    }
}

/// Where a block lies in its file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub start: u64,
    pub bytes: u64,
    /// The number that its first row goes by in messages.
    pub first_row: u64,
    pub rows: usize,
}

/// What becomes of a row of a text table in which every cell is empty.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GapRows {
    /// It has no target, so it is only padding.
    Skip,
    /// It cannot be answered, and is counted in a warning.
    Report,
    /// It is a sample, to be answered.
    Keep,
}

/// What the files of one data set share while they are opened.
pub(crate) struct Opening<'a> {
    pub spool: Spool,
    /// The size at which a block is closed.
    pub block_bytes: u64,
    /// Whether the data is small enough to be copied to the spool where that only makes it faster.
    #[cfg_attr(not(feature = "parquet"), expect(dead_code))]
    pub may_copy: bool,
    /// The column of texts that is to be predicted. A `.txt` file that lacks it holds one text on each line.
    pub lone_column: Option<&'a str>,
    /// Whether a `.txt` file of words may be such a list of texts, although no column was asked for.
    pub may_be_lines: bool,
    pub gap_rows: GapRows,
    pub format: TextFormat,
    pub is_first_edition: bool,
    pub is_before_third_edition: bool,
    /// The part whose arrays are wanted, of a file that holds several.
    pub split: Option<crate::Split>,
}

impl Opening<'_> {
    /// For a file that is read through once.
    pub fn plain(format: TextFormat) -> Self {
        Self {
            spool: Spool::default(),
            block_bytes: 64 << 10,
            may_copy: false,
            lone_column: None,
            may_be_lines: false,
            gap_rows: GapRows::Skip,
            format,
            is_first_edition: false,
            is_before_third_edition: false,
            split: None,
        }
    }

    /// Adds the row that lies at `start..end` to the last block, or to a new one if that is full.
    pub fn add_row(&self, blocks: &mut Vec<Span>, start: u64, end: u64, number: u64) {
        match blocks.last_mut() {
            Some(last) if end - last.start <= self.block_bytes => {
                (last.bytes, last.rows) = (end - last.start, last.rows + 1);
            }
            _ => blocks.push(Span { start, bytes: end - start, first_row: number, rows: 1 }),
        }
    }
}

pub(crate) fn at_row(file: &str, row: u64) -> Origin {
    Origin::file(file).at(format_args!("row {row}"))
}

/// The error for a file that differs from when it was opened.
fn changed(file: &str) -> crate::Error {
    crate::Error::io(file, std::io::Error::other("the file changed while it was being read"))
}
