//! What a data set holds, for choosing a task and for `inspect`.

use std::fmt;

use onnxfit_tensor::DType;
use serde::{Serialize, Serializer};

use super::pairs::PairSummary;
use super::{IMAGE, ObjectSummary, TargetSummary};

/// The format of a data set's files. In a folder that holds several, annotations win, and then the earlier here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Form {
    /// MNIST's files.
    Idx,
    /// NumPy arrays.
    Npz,
    /// Parquet.
    Parquet,
    /// WebDataset's tar shards.
    WebDataset,
    /// JSON Lines.
    JsonLines,
    /// CSV or TSV.
    Csv,
    /// Excel's workbooks.
    Xlsx,
    /// NumPy arrays, each in a file of its own.
    Npy,
    /// Image files.
    Images,
    /// COCO's JSON files, and their images.
    Coco,
    /// Pascal VOC's XML files, and their images.
    Voc,
    /// YOLO's text files, and their images.
    Yolo,
    /// LabelMe's JSON files, and their images.
    #[serde(rename = "labelme")]
    LabelMe,
    /// CVAT's XML files, and their images.
    Cvat,
    /// Label Studio's JSON files, and their images.
    LabelStudio,
    /// CSV files with a row for each box, and their images.
    BoxTable,
    /// Image files, each with another as its target.
    Pairs,
    /// CoNLL's files, with a word and its tags on each line.
    Conll,
    /// SQuAD's questions about paragraphs.
    Squad,
    /// Plain text, which is cut into passages.
    PlainText,
    /// Files that each hold one text, in a folder for each class.
    TextFiles,
}

impl Form {
    /// Whether its files name their columns or arrays, so that options can refer to them.
    pub fn has_names(self) -> bool {
        matches!(self, Self::Npz | Self::Npy | Self::WebDataset) || self.is_table()
    }

    pub(super) fn is_table(self) -> bool {
        matches!(self, Self::Parquet | Self::JsonLines | Self::Csv | Self::Xlsx)
            || matches!(self, Self::Conll | Self::Squad | Self::PlainText | Self::TextFiles)
    }

    pub(super) const EXPECTED: &str = "expected NPZ, NPY, IDX, CSV, TSV, JSON, Parquet, XLSX, CoNLL, text, \
        tar or zip files, a folder of images or texts for each class, images beside their masks, or COCO, VOC, YOLO, \
        LabelMe, CVAT or Label Studio annotations";
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idx => "IDX",
            Self::Npz => "NPZ",
            Self::Parquet => "Parquet",
            Self::WebDataset => "WebDataset",
            Self::JsonLines => "JSON Lines",
            Self::Csv => "CSV",
            Self::Xlsx => "XLSX",
            Self::Npy => "NPY",
            Self::Images => "image files",
            Self::Pairs => "pairs of images",
            Self::Conll => "CoNLL",
            Self::Squad => "SQuAD",
            Self::PlainText => "plain text",
            Self::TextFiles => "text files",
            Self::Coco => "COCO",
            Self::Voc => "Pascal VOC",
            Self::Yolo => "YOLO",
            Self::LabelMe => "LabelMe",
            Self::Cvat => "CVAT",
            Self::LabelStudio => "Label Studio",
            Self::BoxTable => "CSV of boxes",
        })
    }
}

/// One of a data set's own parts. Data that is not split is all `Train`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// `train`
    Train,
    /// `val`, `valid`, `validation` or `dev`
    Validation,
    /// `test` or `t10k`
    Test,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        })
    }
}

fn dtype_name<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(dtype.name())
}

/// What the cells of a column hold, judged by a sample of rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ColumnKind {
    /// One number.
    Number,
    /// Text.
    Text,
    /// An array.
    Array {
        /// The element type.
        #[serde(serialize_with = "dtype_name")]
        dtype: DType,
        /// The shape of one sample.
        shape: Vec<usize>,
    },
    /// An image's file.
    Image,
    /// Something that a model cannot take, such as a date.
    Other,
    /// Only missing values.
    Empty,
}

impl fmt::Display for ColumnKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number => f.write_str("numbers"),
            Self::Text => f.write_str("text"),
            Self::Array { dtype, shape } => write!(f, "{dtype}{shape:?}"),
            Self::Image => f.write_str("images"),
            Self::Other => f.write_str("other values"),
            Self::Empty => f.write_str("nothing"),
        }
    }
}

/// A column of a table, or an array of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Column {
    /// Its name, as the file spells it.
    pub name: String,
    /// What it holds.
    #[serde(flatten)]
    pub kind: ColumnKind,
}

/// A column, a folder or some rows that are neither input nor target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its name.
    pub name: String,
    /// Why it is not used.
    pub reason: &'static str,
}

impl LeftOut {
    /// The reason for the column of `--group`.
    pub const GROUPS: &str = "it gives the groups of the split";
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.is_empty() {
            return write!(f, "the column with no name ({})", self.reason);
        }
        write!(f, "`{}` ({})", self.name, self.reason)
    }
}

/// What a batch holds beside its target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Input {
    /// A tensor for each array, under its own name and unchanged.
    Arrays {
        /// The arrays; each is a [`ColumnKind::Array`].
        arrays: Vec<Column>,
    },
    /// One `float32` tensor, [`FEATURES`](crate::FEATURES), of shape `[samples, width]`.
    Features {
        /// The columns that fill it, in order.
        columns: Vec<String>,
        /// The numbers in one row.
        width: usize,
    },
    /// One `float32` tensor, [`IMAGE`](crate::IMAGE), made by an [`ImagePipeline`](crate::ImagePipeline).
    Images {
        /// The column that holds them.
        column: String,
        /// The first image's height, width and channels (1 or 3), if it can be read.
        size: Option<[usize; 3]>,
    },
    /// The tensors that a tokenizer makes.
    Text {
        /// The column that holds it.
        column: String,
    },
    /// The same, of a pair of texts or more.
    Texts {
        /// The columns that hold them.
        columns: Vec<String>,
    },
}

impl Input {
    /// The columns of text, as `--text` names them.
    #[doc(hidden)]
    pub fn text(&self) -> Option<String> {
        matches!(self, Self::Text { .. } | Self::Texts { .. }).then(|| self.columns().join(","))
    }

    /// The columns that are read. Give them to [`OpenOptions::columns`](crate::OpenOptions::columns) to read other
    /// data in the same way.
    pub fn columns(&self) -> Vec<String> {
        match self {
            Self::Arrays { arrays } => arrays.iter().map(|array| array.name.clone()).collect(),
            Self::Features { columns, .. } | Self::Texts { columns } => columns.clone(),
            Self::Images { column, .. } | Self::Text { column } => vec![column.clone()],
        }
    }
}

/// What a data set holds. It prints as a few lines for people, and serialises for programs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The files' format.
    pub form: Form,
    /// The number of files.
    pub files: usize,
    /// The number of samples in all splits.
    pub samples: u64,
    /// The number of samples in each split.
    pub splits: std::collections::BTreeMap<Split, u64>,
    /// Every column or array.
    pub columns: Vec<Column>,
    /// What is fed to a model.
    pub input: Input,
    /// The input's columns that hold categories.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub categories: Vec<String>,
    /// The input's columns that hold dates.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dates: Vec<String>,
    /// The columns and the folders that are neither input nor target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<LeftOut>,
    /// What is to be learnt, if the data has it.
    pub target: Option<TargetSummary>,
    /// The boxes and masks, if the data has them.
    pub objects: Option<ObjectSummary>,
    /// The sizes and the coding, if each image has another file as its target.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pairs: Option<PairSummary>,
}

/// The first few items, and how many more there are.
pub(crate) fn some_of<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Arrays { arrays } => f.write_str(&some_of(arrays.iter().map(|a| format!("`{}` {}", a.name, a.kind)))),
            Self::Features { columns, width } => write!(f, "{width} numbers from {}", some_of(columns)),
            Self::Images { column, size } => {
                if column == IMAGE { f.write_str("images") } else { write!(f, "images from `{column}`") }?;
                let Some([height, width, channels]) = size else { return Ok(()) };
                write!(f, " (the first is {height}x{width}, {})", if *channels == 1 { "gray" } else { "colour" })
            }
            Self::Text { column } => write!(f, "text from `{column}`"),
            Self::Texts { columns } => write!(f, "texts from `{}`", columns.join("`, `")),
        }
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "form:    {} ({} {})", self.form, self.files, if self.files == 1 { "file" } else { "files" })?;
        write!(f, "samples: {}", self.samples)?;
        if self.splits.len() > 1 {
            write!(f, " ({})", some_of(self.splits.iter().map(|(split, samples)| format!("{split} {samples}"))))?;
        }
        writeln!(f, "\ninput:   {}", self.input)?;
        for (kind, columns) in [("categories", &self.categories), ("dates", &self.dates)] {
            if !columns.is_empty() {
                writeln!(f, "         {kind}: {}", columns.join(", "))?;
            }
        }
        self.left_out.iter().try_for_each(|column| writeln!(f, "unused:  {column}"))?;
        match &self.target {
            Some(target) => write!(f, "target:  {target}"),
            None => write!(f, "target:  none"),
        }?;
        self.pairs.iter().try_for_each(|pairs| write!(f, "\n{pairs}"))?;
        self.objects.iter().try_for_each(|objects| write!(f, "\n{objects}"))
    }
}
