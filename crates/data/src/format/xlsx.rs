//! Excel's workbooks. A sheet is written out as CSV, so that titles and headers are found in the same way.

use std::borrow::Cow;
use std::io;

use calamine::{DataRef, Reader, SheetVisible, Xlsx, XlsxError};

use super::csv::{self, Csv};
use super::{GapRows, Opening, TextFormat};
use crate::Result;
use crate::error::guarded;
use crate::limits::{MAX_SHEET_COLUMNS, MAX_SHEET_ROWS, MAX_SHEETS, check_unpacked_bytes};
use crate::source::{Blob, BlobReader, Spool, archive};

pub(crate) fn open(file: &Blob, opening: &mut Opening) -> Result<Csv> {
    // The library unpacks with no limit.
    archive::for_each_member(file, |_, contents| {
        io::copy(contents, &mut io::sink()).map(drop).map_err(|error| file.io_error(error))
    })?;
    let sheet = guarded(|| Ok(fullest_sheet(file, opening.gap_rows, &mut opening.spool)))
        .map_err(|panic| damaged(file, panic))??;
    let format = TextFormat { delimiter: Some(b','), decimal: Some('.'), ..opening.format };
    csv::of_text(sheet, format, opening)
}

fn damaged(file: &Blob, cause: impl std::fmt::Display) -> crate::Error {
    file.error(format_args!("it cannot be read as a workbook: {cause}"))
}

/// Visits the cells that hold something, with their row and column.
fn for_each_cell(
    (file, book, sheet): (&Blob, &mut Xlsx<BlobReader>, &str),
    mut visit: impl FnMut(u32, u32, &str) -> Result<()>,
) -> Result<()> {
    let mut cells = match book.worksheet_cells_reader(sheet) {
        Err(XlsxError::NotAWorksheet(_)) => return Ok(()),
        cells => cells.map_err(|error| damaged(file, error))?,
    };
    while let Some(cell) = cells.next_cell().map_err(|error| damaged(file, error))? {
        let ((row, column), text) = (cell.get_position(), text_of(cell.get_value()));
        if row >= MAX_SHEET_ROWS || column >= MAX_SHEET_COLUMNS {
            return Err(damaged(file, "a cell lies outside the sheet"));
        } else if !text.is_empty() {
            visit(row, column, &text)?;
        }
    }
    Ok(())
}

/// Any number of cells may share one long text, so that is not copied.
fn text_of<'a>(cell: &'a DataRef<'_>) -> Cow<'a, str> {
    Cow::Owned(match cell {
        DataRef::Empty => String::new(),
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) => number.to_string(),
        DataRef::Bool(truth) => truth.to_string(),
        DataRef::Error(error) => error.to_string(),
        DataRef::SharedString(text) => return Cow::Borrowed(text),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.clone(),
        DataRef::DateTime(time) if time.is_duration() || time.as_f64() < 1.0 => time.as_f64().to_string(),
        DataRef::DateTime(time) => {
            let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
            format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
    })
}

/// The visible sheet with the most cells, since others mostly hold notes.
fn fullest_sheet(file: &Blob, gap_rows: GapRows, spool: &mut Spool) -> Result<Blob> {
    let mut book = Xlsx::new(file.reader()).map_err(|error| damaged(file, error))?;
    let visible = book.sheets_metadata().iter().filter(|sheet| sheet.visible == SheetVisible::Visible);
    let names = Vec::from_iter(visible.map(|sheet| sheet.name.clone()));
    if names.len() > MAX_SHEETS {
        return Err(file.error(format_args!("it has more than {MAX_SHEETS} sheets, which is the limit")));
    }
    let mut sheets = Vec::new();
    for sheet in &names {
        let (mut cells, mut bytes, mut left, mut right) = (0u64, 0u64, u32::MAX, 0);
        for_each_cell((file, &mut book, sheet), |_, column, cell| {
            bytes = bytes.saturating_add(cell.len() as u64);
            (cells, left, right) = (cells + 1, left.min(column), right.max(column));
            Ok(())
        })?;
        sheets.extend((cells > 0).then_some((cells, sheet.as_str(), bytes, left, right)));
    }
    sheets.sort_by_key(|&(cells, ..)| std::cmp::Reverse(cells));
    let [(_, sheet, bytes, left, right), ref others @ ..] = sheets[..] else {
        return Err(file.error("no sheet of it has any cells"));
    };
    check_unpacked_bytes(bytes, file.len()).map_err(|cause| file.error(cause))?;
    if !others.is_empty() {
        let others = Vec::from_iter(others.iter().map(|other| other.1)).join(", ");
        tracing::warn!("{}: read the fullest sheet, `{sheet}`, and left out {others}", file.name());
    }
    let (start, mut text, mut last) = (spool.len(), String::new(), None);
    let commas = |count: u32| ",".repeat(count as usize);
    for_each_cell((file, &mut book, sheet), |row, column, cell| {
        text += &match last.replace((row, column)) {
            None => "\n".repeat(row as usize) + &commas(column - left),
            Some(before) if before >= (row, column) => return Err(damaged(file, "its cells are out of order")),
            Some((above, before)) if above == row => commas(column - before),
            Some((above, before)) => {
                let gap_row =
                    if gap_rows == GapRows::Skip { "\n".into() } else { format!("\"\"{}\n", commas(right - left)) };
                let gaps = (row - above - 1) as usize;
                let bytes = spool.len() - start + gaps as u64 * gap_row.len() as u64;
                check_unpacked_bytes(bytes, file.len()).map_err(|cause| file.error(cause))?;
                commas(right - before) + "\n" + &gap_row.repeat(gaps) + &commas(column - left)
            }
        };
        text += &format!("\"{}\"", cell.replace('"', "\"\""));
        if text.len() > 1 << 18 {
            spool.append(std::mem::take(&mut text).as_bytes())?;
        }
        check_unpacked_bytes(spool.len() - start, file.len()).map_err(|cause| file.error(cause))
    })?;
    spool.append((text + &commas(last.map_or(0, |(_, column)| right - column)) + "\n").as_bytes())?;
    spool.since(start, file.name())
}
