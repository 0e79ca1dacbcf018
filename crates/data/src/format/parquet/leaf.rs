//! Reads one leaf column of a row group as cells.

use std::borrow::Cow;

use onnxfit_tensor::{DType, TensorType, f16};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescPtr;

use crate::format::date::SECONDS_IN_DAY;
use crate::format::{NAME_SEPARATOR, Value};
use crate::images::is_image;

/// The values of the rows last read, without the null ones.
enum Values {
    Numbers(Vec<f64>),
    /// The little-endian elements of lists.
    Elements(Vec<u8>),
    Strings(Vec<ByteArray>),
}

/// Parquet's levels. A definition level below the greatest marks a null; a repetition level of 0 starts a row.
#[derive(Default)]
struct Levels {
    definition: Vec<i16>,
    repetition: Vec<i16>,
}

impl Levels {
    fn read<T: DataType>(&mut self, reader: &mut ColumnReaderImpl<T>, skip: usize, rows: usize) -> Result<Vec<T::T>> {
        self.definition.clear();
        self.repetition.clear();
        let mut values = Vec::new();
        let skipped = reader.skip_records(skip)?;
        let (read, ..) =
            reader.read_records(rows, Some(&mut self.definition), Some(&mut self.repetition), &mut values)?;
        if (skipped, read) != (skip, rows) {
            return Err(ParquetError::General("a column has fewer rows than its row group".into()));
        }
        Ok(values)
    }

    /// The library passes impossible levels on, and cells would then take the values of other rows.
    fn check(&self, column: &ColumnDescPtr) -> Result<()> {
        let highest = |levels: &[i16]| levels.iter().fold(0, |most: u16, &level| most.max(level as u16));
        let is_sound = highest(&self.definition) <= column.max_def_level() as u16
            && highest(&self.repetition) <= column.max_rep_level() as u16
            && self.repetition.first().is_none_or(|&level| level == 0);
        if is_sound { Ok(()) } else { Err(ParquetError::General(format!("column {} is damaged", column.path()))) }
    }
}

pub(super) struct Leaf {
    column: ColumnDescPtr,
    reader: ColumnReader,
    is_time: bool,
    /// For dates and timestamps, how many of the stored units make a day.
    units_in_day: Option<f64>,
    /// Whether dates and lists of strings are only refused. Their packed size decided the first edition's blocks.
    is_first_edition: bool,
    levels: Levels,
    values: Values,
    /// The type of the last list. Its element type is that of all.
    list: TensorType,
    next_level: usize,
    next_value: usize,
}

impl Leaf {
    pub fn new(column: ColumnDescPtr, reader: ColumnReader, is_first_edition: bool) -> Self {
        use ConvertedType::{DATE, TIME_MICROS, TIME_MILLIS, TIMESTAMP_MICROS, TIMESTAMP_MILLIS};
        let is_time = column.physical_type() == Physical::INT96
            || matches!(column.logical_type_ref(), Some(LogicalType::Time { .. } | LogicalType::Timestamp { .. }))
            || matches!(
                column.converted_type(),
                DATE | TIME_MICROS | TIME_MILLIS | TIMESTAMP_MICROS | TIMESTAMP_MILLIS
            );
        let units_in_day = match (column.logical_type_ref(), column.converted_type()) {
            _ if is_first_edition || column.max_rep_level() > 0 => None,
            (_, DATE) => Some(1.0),
            (_, TIMESTAMP_MILLIS) => Some(1e3 * SECONDS_IN_DAY),
            (_, TIMESTAMP_MICROS) => Some(1e6 * SECONDS_IN_DAY),
            (Some(LogicalType::Timestamp(stamp)), _) => Some(
                SECONDS_IN_DAY
                    * match stamp.unit {
                        TimeUnit::MILLIS => 1e3,
                        TimeUnit::MICROS => 1e6,
                        TimeUnit::NANOS => 1e9,
                    },
            ),
            _ => None,
        };
        let (levels, values) = (Levels::default(), Values::Numbers(Vec::new()));
        let dtype = match column.physical_type() {
            _ if column.converted_type() == ConvertedType::DECIMAL => DType::F64,
            Physical::DOUBLE => DType::F64,
            Physical::INT32 | Physical::INT64 | Physical::BOOLEAN => DType::I64,
            _ => DType::F32,
        };
        Self {
            column,
            reader,
            is_time,
            units_in_day,
            is_first_edition,
            levels,
            values,
            list: TensorType::new(dtype, []),
            next_level: 0,
            next_value: 0,
        }
    }

    /// Passes over `skip` rows, and reads `rows` for [`next_cell`](Self::next_cell) to give.
    pub fn read(&mut self, skip: usize, rows: usize) -> Result<()> {
        fn numbers<T>(values: Vec<T>, convert: impl Fn(T) -> f64) -> Values {
            Values::Numbers(values.into_iter().map(convert).collect())
        }
        fn elements<T, const N: usize>(values: Vec<T>, convert: impl Fn(T) -> [u8; N]) -> Values {
            Values::Elements(values.into_iter().map(convert).collect::<Vec<_>>().into_flattened())
        }
        let (levels, converted) = (&mut self.levels, self.column.converted_type());
        let is_decimal = converted == ConvertedType::DECIMAL;
        let unit = if is_decimal { 10f64.powi(self.column.type_scale()) } else { 1.0 };
        let is_unsigned = matches!(converted, ConvertedType::UINT_32 | ConvertedType::UINT_64);
        let is_half = self.column.logical_type_ref() == Some(&LogicalType::Float16);
        let strings = |strings: Vec<ByteArray>| match () {
            () if is_decimal => numbers(strings, |bytes| big_endian_integer(bytes.data()) / unit),
            () if is_half => {
                numbers(strings, |bytes| bytes.data().try_into().map_or(f16::NAN, f16::from_le_bytes).into())
            }
            () => Values::Strings(strings),
        };
        let is_list = self.column.max_rep_level() > 0;
        let values = match &mut self.reader {
            ColumnReader::FloatColumnReader(reader) if is_list => {
                elements(levels.read(reader, skip, rows)?, f32::to_le_bytes)
            }
            // Whole numbers beyond 2^53 would not survive `f64`.
            ColumnReader::Int64ColumnReader(reader) if is_list && !is_decimal => {
                let all = levels.read(reader, skip, rows)?;
                if let Some(&bits) = all.iter().find(|&&bits| is_unsigned && bits < 0) {
                    let cause =
                        format!("column {} holds {}, which is too large for int64", self.column.path(), bits as u64);
                    return Err(ParquetError::General(cause));
                }
                elements(all, i64::to_le_bytes)
            }
            ColumnReader::BoolColumnReader(reader) => numbers(levels.read(reader, skip, rows)?, f64::from),
            ColumnReader::FloatColumnReader(reader) => numbers(levels.read(reader, skip, rows)?, f64::from),
            ColumnReader::DoubleColumnReader(reader) => Values::Numbers(levels.read(reader, skip, rows)?),
            ColumnReader::Int32ColumnReader(reader) => numbers(levels.read(reader, skip, rows)?, |bits| {
                if is_unsigned { f64::from(bits as u32) } else { f64::from(bits) / unit }
            }),
            ColumnReader::Int64ColumnReader(reader) => {
                let whole = |bits: i64| if is_unsigned { i128::from(bits as u64) } else { i128::from(bits) };
                let all = levels.read(reader, skip, rows)?;
                if is_decimal || self.is_time || all.iter().all(|&bits| whole(bits).abs() <= 1 << 53) {
                    numbers(all, |bits| if is_unsigned { bits as u64 as f64 } else { bits as f64 / unit })
                } else {
                    Values::Strings(all.into_iter().map(|bits| whole(bits).to_string().into_bytes().into()).collect())
                }
            }
            ColumnReader::ByteArrayColumnReader(reader) => strings(levels.read(reader, skip, rows)?),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                strings(levels.read(reader, skip, rows)?.into_iter().map(ByteArray::from).collect())
            }
            ColumnReader::Int96ColumnReader(_) => Values::Numbers(Vec::new()),
        };
        self.levels.check(&self.column)?;
        self.values = match (values, self.list.dtype) {
            (Values::Numbers(numbers), DType::F32) if is_list => elements(numbers, |x| (x as f32).to_le_bytes()),
            (Values::Numbers(numbers), DType::I64) if is_list => elements(numbers, |x| (x as i64).to_le_bytes()),
            (Values::Numbers(numbers), _) if is_list => elements(numbers, f64::to_le_bytes),
            (values, _) => values,
        };
        (self.next_level, self.next_value) = (0, 0);
        Ok(())
    }

    pub fn next_cell(&mut self) -> Value<'_> {
        if self.is_time && self.units_in_day.is_none() {
            return Value::Bad("it is a date or a time, not a number".into());
        }
        let rest = self.levels.repetition.get(self.next_level + 1..).unwrap_or_default();
        let levels = self.next_level..self.next_level + 1 + rest_of_row(rest, self.list.count().saturating_sub(1));
        let definitions = self.levels.definition.get(levels.clone()).unwrap_or_default();
        let present = self.column.max_def_level();
        let has_nulls = definitions.iter().fold(present, |least, &level| least.min(level)) < present;
        let nulls = if has_nulls { definitions.iter().filter(|&&level| level < present).count() } else { 0 };
        let values = self.next_value..self.next_value + levels.len() - nulls;
        (self.next_level, self.next_value) = (levels.end, values.end);

        let physical = self.column.physical_type();
        match (&self.values, self.column.max_rep_level()) {
            _ if nulls > 0 => Value::Missing,
            (Values::Numbers(numbers), _) if physical == Physical::BOOLEAN => {
                Value::Text(if numbers[values.start] == 0.0 { "false" } else { "true" }.into())
            }
            (Values::Numbers(numbers), _) => match self.units_in_day {
                Some(units) => Value::Date(numbers[values.start] / units),
                None => Value::Float(numbers[values.start]),
            },
            (Values::Strings(strings), 0) => {
                let bytes = strings[values.start].data();
                let may_be_text = self.column.converted_type() == ConvertedType::UTF8 || !is_image(bytes);
                str::from_utf8(bytes)
                    .ok()
                    .filter(|_| may_be_text)
                    .map_or(Value::Bytes(bytes), |text| Value::Text(text.into()))
            }
            (Values::Strings(strings), 1) if !self.is_first_edition => {
                let name = |bytes: &ByteArray| Some(format!("{}{NAME_SEPARATOR}", str::from_utf8(bytes.data()).ok()?));
                let names: Option<String> = strings[values].iter().map(name).collect();
                names.map_or_else(|| Value::Bad("it is a list of bytes".into()), |names| Value::Names(names.into()))
            }
            (Values::Strings(_), _) => Value::Bad("it is a list of strings, not of numbers".into()),
            (Values::Elements(bytes), axes) => {
                if set_list_shape(&self.levels.repetition[levels], axes, &mut self.list.shape).is_none() {
                    return Value::Bad("it is not an even list of numbers".into());
                }
                let size = self.list.dtype.size();
                Value::Array(Cow::Borrowed(&self.list), bytes[values.start * size..values.end * size].into())
            }
        }
    }
}

/// How many of these repetition levels go on with the row before them. It is usually as many as `likely`, and
/// checking that vectorises.
fn rest_of_row(levels: &[i16], likely: usize) -> usize {
    let goes_on = |levels: &[i16]| levels.iter().fold(1, |least, &level| least.min(level)) > 0;
    let known = levels.get(..likely).filter(|levels| goes_on(levels)).map_or(0, <[i16]>::len);
    known + levels[known..].iter().take_while(|&&level| level > 0).count()
}

fn big_endian_integer(bytes: &[u8]) -> f64 {
    let sign = if bytes.first().is_some_and(|&first| first >= 0x80) { -1.0 } else { 0.0 };
    bytes.iter().fold(sign, |number, &byte| number * 256.0 + f64::from(byte))
}

/// Finds the shape of one row's nested lists, from its repetition levels. `None` if they are uneven.
fn set_list_shape(repetition: &[i16], axes: i16, shape: &mut Vec<usize>) -> Option<()> {
    let mut outer_len = repetition.len();
    shape.clear();
    for axis in 1..axes {
        let starts = || repetition.iter().enumerate().filter(|&(_, &level)| level <= axis).map(|(index, _)| index);
        let len = starts().nth(1).unwrap_or(repetition.len());
        if len == 0 || !starts().eq((0..repetition.len()).step_by(len)) {
            return None;
        }
        shape.push(outer_len / len);
        outer_len = len;
    }
    shape.push(outer_len);
    (shape.iter().product::<usize>() == repetition.len()).then_some(())
}
