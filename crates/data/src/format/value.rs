//! One cell of a row, in any format.

use std::borrow::Cow;

use onnxfit_tensor::{DType, Element, TensorType, with_element};
use unicode_normalization::UnicodeNormalization;

use crate::limits::check_sample_bytes;
use crate::source::Blob;

pub(crate) const NAME_SEPARATOR: char = '\u{1f}';

pub(crate) enum Value<'a> {
    Missing,
    /// Text that may spell a number.
    Text(Cow<'a, str>),
    Float(f64),
    /// Days since 1970.
    #[cfg_attr(not(feature = "parquet"), expect(dead_code))]
    Date(f64),
    /// A list of strings, each followed by [`NAME_SEPARATOR`].
    Names(Cow<'a, str>),
    /// Little-endian elements in row-major order.
    Array(Cow<'a, TensorType>, Cow<'a, [u8]>),
    /// The contents of a file, such as an image's.
    Bytes(&'a [u8]),
    /// An image's file, not yet read.
    File(&'a Blob),
    /// Why the cell cannot be used.
    Bad(String),
}

/// Why a cell could not be used.
pub(crate) enum CellError {
    /// Bad input, still to be given its file and row.
    Cause(String),
    Read(crate::Error),
}

impl From<String> for CellError {
    fn from(cause: String) -> Self {
        Self::Cause(cause)
    }
}

/// A name with each accent in its one usual form. macOS stores those of folders apart from their letters.
pub fn composed(name: &str) -> Cow<'_, str> {
    if name.is_ascii() { name.into() } else { name.nfc().collect() }
}

/// A finite number as people and spreadsheets write it, with a decimal point.
pub(crate) fn parse_number(text: &str) -> Option<f64> {
    let plain = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite());
    plain(text).or_else(|| match text.trim() {
        text if text.eq_ignore_ascii_case("true") => Some(1.0),
        text if text.eq_ignore_ascii_case("false") => Some(0.0),
        text => text.strip_prefix('\u{2212}').map_or_else(|| plain(text), |size| Some(-plain(size)?)),
    })
}

/// A number with this decimal mark, whose thousands are set off by the other mark, a space or an apostrophe.
pub(crate) fn without_grouping(text: &str, decimal: char) -> Option<f64> {
    let (whole, fraction) = text.trim().split_once(decimal).unwrap_or((text.trim(), "0"));
    let separators = [if decimal == '.' { ',' } else { '.' }, ' ', '\'', '\u{a0}', '\u{202f}'];
    let (first, rest) = whole.trim_start_matches(['-', '+']).split_once(separators)?;
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(separators).all(|group| group.len() == 3);
    is_grouped.then(|| parse_number(&format!("{}.{fraction}", whole.replace(separators, ""))))?
}

fn stands_for_missing(text: &str) -> bool {
    const MARKS: [&str; 10] = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "<na>"];
    MARKS.iter().any(|mark| text.trim().eq_ignore_ascii_case(mark))
}

/// Whether a name in a column of classes is what R, pandas, SQL or a spreadsheet writes for no value. It could be a
/// class all the same, as `NA` is among regions.
pub(crate) fn is_missing_label(name: &str) -> bool {
    ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"].contains(&name)
}

const MISSING: &str = "the value is missing";

/// The start of a text, for a message.
fn excerpt(text: &str) -> String {
    const SHOWN: usize = 40;
    let cut = if text.chars().nth(SHOWN).is_some() { "..." } else { "" };
    format!("{:?}{cut}", text.chars().take(SHOWN).collect::<String>())
}

fn element<T: Element>(bytes: &[u8]) -> f64 {
    macro_rules! read {
        ($($tag:ident $ty:ty),*) => {
            match T::DTYPE {
                $(DType::$tag => Element::to_f64(bytemuck::pod_read_unaligned::<$ty>(bytes)),)*
                DType::Bool => f64::from(bytes[0] != 0),
                other => unreachable!("{other} is not read from files"),
            }
        };
    }
    read!(F32 f32, F64 f64, F16 onnxfit_tensor::f16, BF16 onnxfit_tensor::bf16, I8 i8, I16 i16, I32 i32, I64 i64,
        U8 u8, U16 u16, U32 u32, U64 u64)
}

impl Value<'_> {
    /// Whether the cell is empty, or holds a usual mark for that.
    pub fn seems_missing(&self) -> bool {
        match self {
            Self::Text(text) => stands_for_missing(text),
            Self::Float(number) => number.is_nan(),
            other => matches!(other, Self::Missing),
        }
    }

    /// The shape of the numbers in the cell.
    pub fn shape(&self) -> &[usize] {
        if let Self::Array(ty, _) = self { &ty.shape } else { &[] }
    }

    /// Calls `take` with each number in the cell. All are finite.
    pub fn numbers(&self, mut take: impl FnMut(f64)) -> Result<(), String> {
        let mut take_finite = |number: f64| match number {
            _ if number.is_finite() => {
                take(number);
                Ok(())
            }
            _ if number.is_nan() => Err(format!("{MISSING} (NaN)")),
            _ => Err("the value is infinite".to_owned()),
        };
        match self {
            Self::Float(number) => take_finite(*number),
            Self::Text(text) => match parse_number(text) {
                Some(number) => take_finite(number),
                None if stands_for_missing(text) => Err(format!("{MISSING} ({})", excerpt(text))),
                None if without_grouping(text, '.').or(without_grouping(text, ',')).is_some() => Err(format!(
                    "{} is not a plain number; in a CSV file, thousands may be set off once --decimal names the \
                     decimal mark",
                    excerpt(text)
                )),
                None => Err(format!("{} is not a plain number", excerpt(text))),
            },
            Self::Array(ty, bytes) => with_element!(ty.dtype, T => {
                bytes.chunks_exact(size_of::<T>()).try_for_each(|bytes| take_finite(element::<T>(bytes)))
            }),
            other => Err(other.instead_of("a number")),
        }
    }

    /// The cell's one number, if it is stored as a number and is 0, 1, 2 or so on.
    pub fn whole_number(&self) -> Option<usize> {
        let number = match self {
            Self::Float(number) => *number,
            Self::Array(ty, bytes) if bytes.len() == ty.dtype.size() => {
                with_element!(ty.dtype, T => element::<T>(bytes))
            }
            _ => return None,
        };
        (f64::from(number as u32) == number).then_some(number as usize)
    }

    /// The cell as a class name. `3`, `3.0` and `" 3 "` name one class, as do `TRUE` and `true`.
    pub fn label(&self) -> Result<Cow<'_, str>, String> {
        match self {
            Self::Text(text) => Ok(match (text.trim(), parse_number(text)) {
                ("", _) => return Err(MISSING.into()),
                (text, Some(number)) if text.contains('.') && number.fract() == 0.0 => number.to_string().into(),
                (text, Some(_)) if text.starts_with(['T', 'F', 't', 'f']) => text.to_ascii_lowercase().into(),
                (text, _) => composed(text),
            }),
            Self::Array(ty, _) if ty.count() != 1 => Err(self.instead_of("one label")),
            Self::Array(..) | Self::Float(_) => {
                let mut label = String::new();
                self.numbers(|number| label = (number + 0.0).to_string())?;
                Ok(label.into())
            }
            other => Err(other.instead_of("a label")),
        }
    }

    /// The contents of the image's file in the cell.
    pub fn file(&self) -> Result<Cow<'_, [u8]>, CellError> {
        match self {
            Self::Bytes(bytes) => Ok(Cow::Borrowed(bytes)),
            Self::File(file) => {
                check_sample_bytes(file.len()).map_err(CellError::Cause)?;
                file.read(0, file.len()).map(Cow::Owned).map_err(CellError::Read)
            }
            other => Err(CellError::Cause(other.instead_of("an image"))),
        }
    }

    /// Says why this cell is not what was `expected`.
    pub fn instead_of(&self, expected: &str) -> String {
        let found = match self {
            Self::Missing => return MISSING.into(),
            Self::Bad(cause) => return cause.clone(),
            Self::Text(text) => excerpt(text),
            Self::Float(number) => number.to_string(),
            Self::Array(ty, _) => ty.to_string(),
            Self::Date(_) => "a date".into(),
            Self::Names(_) => "a list of strings".into(),
            Self::Bytes(_) | Self::File(_) => "a file".into(),
        };
        format!("expected {expected}, found {found}")
    }
}
