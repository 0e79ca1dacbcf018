//! Targets with a yes or a no for each of several labels, where some are marked, missing, or coded as -1 and 1.

use super::unlabelled::{self, DoubtfulLabel, NUMBERS, Parts};
use super::{IGNORED, LeftOut, Part, Split, TargetKind, TargetSummary};
use crate::format::Value;
use crate::{Origin, Result};

/// How such columns are read for a classifier. An empty cell is a label that is not known.
#[derive(Clone, Copy)]
pub(super) struct YesNo {
    mark: f64,
    /// Whether the mark is a no. Otherwise it is not known either.
    is_no: bool,
}

impl YesNo {
    /// The cell's number as a loss takes it.
    pub fn read(self, cell: &Value<'_>) -> Result<f64, String> {
        let mut value = IGNORED as f64;
        if !cell.seems_missing() {
            cell.numbers(|number| value = number)?;
        }
        match value {
            _ if value == self.mark && self.is_no => Ok(0.0),
            _ if value == self.mark || cell.seems_missing() => Ok(IGNORED as f64),
            0.0 | 1.0 => Ok(value),
            _ => Err(format!("{value} is out of range: expected 0 or 1")),
        }
    }
}

/// What the targets of some parts hold.
#[derive(Default)]
struct Census {
    zeros: u64,
    ones: u64,
    fractions: u64,
    has_other_negatives: bool,
    /// Rows that hold nothing but the mark.
    marked_rows: u64,
    /// Marks in other rows, and the first of them in the training part.
    lone_marks: u64,
    first_in_training: Option<Origin>,
    gaps: u64,
    rows: u64,
    /// Rows with no gap, and those of them with a single 1.
    whole_rows: u64,
    one_hot_rows: u64,
}

impl Census {
    fn of(parts: &Parts, mark: f64) -> Result<Self> {
        let mut census = Self::default();
        for (split, part) in parts.iter().take(2) {
            part.for_each_target(&mut |block, row, cells| {
                if let Ok(cells) = cells
                    && census.add(cells, mark)
                    && *split == Split::Train
                {
                    census.first_in_training.get_or_insert_with(|| block.origin(row));
                }
                Ok(())
            })?;
        }
        Ok(census)
    }

    /// Gives whether the row has the mark beside something else.
    fn add(&mut self, cells: &[Value<'_>], mark: f64) -> bool {
        let (ones, mut marks) = (self.ones, 0);
        for cell in cells {
            let _ = cell.numbers(|number| match number {
                _ if number == mark => marks += 1,
                0.0 => self.zeros += 1,
                1.0 => self.ones += 1,
                _ if number > 0.0 => self.fractions += 1,
                _ => self.has_other_negatives = true,
            });
        }
        let (gaps, is_marked) = (cells.iter().filter(|cell| cell.seems_missing()).count(), is_all(cells, mark));
        self.gaps += gaps as u64;
        self.rows += 1;
        self.whole_rows += u64::from(gaps == 0);
        self.one_hot_rows += u64::from(gaps == 0 && self.ones == ones + 1);
        self.marked_rows += u64::from(is_marked);
        self.lone_marks += if is_marked { 0 } else { marks };
        marks > 0 && !is_marked
    }
}

fn is_all(cells: &[Value<'_>], mark: f64) -> bool {
    let mut is_mark = true;
    cells.iter().all(|cell| cell.numbers(|number| is_mark &= number == mark).is_ok()) && is_mark
}

/// The value that may be a mark, if the target is a row of values up to 1 that has such a value or gaps.
fn possible_mark(target: &TargetSummary) -> Option<f64> {
    let (least, greatest) = target.range.filter(|_| matches!(target.shape[..], [labels] if labels > 1))?;
    let mark = NUMBERS.contains(&least).then_some(least).or((least >= 0.0 && target.bad > 0).then_some(-1.0));
    mark.filter(|_| greatest <= 1.0 && target.kind != TargetKind::PerPosition)
}

fn has_columns(train: &Part) -> bool {
    train.schema.targets.len() > 1
}

/// Leaves out the rows that have the mark for every label, where the training part has it in no others.
pub(super) fn leave_out_marked(target: &TargetSummary, parts: &mut Parts) -> Result<Option<LeftOut>> {
    let Some(mark) = possible_mark(target) else { return Ok(None) };
    let (census, has_columns) = (Census::of(parts, mark)?, has_columns(&parts[&Split::Train]));
    let is_whole = if has_columns { census.first_in_training.is_none() } else { census.lone_marks == 0 };
    // Beside 1 alone, it is the no.
    let is_no_answer = census.zeros + census.fractions > 0 || (has_columns && census.ones == 0);
    if census.marked_rows == 0 || census.has_other_negatives || !is_whole || !is_no_answer {
        return Ok(None);
    }
    let which = format!("with {mark} for every label");
    unlabelled::leave_out(parts, &which, "it stands for no label", |cells| is_all(cells, mark))
}

/// Makes multi-hot labels of columns that have a mark or gaps among their 0 and 1, or that hold -1 and 1.
pub(super) fn settle(target: &mut TargetSummary, parts: &mut Parts) -> Result<()> {
    let Some(mark) = possible_mark(target).filter(|_| has_columns(&parts[&Split::Train])) else { return Ok(()) };
    let census = Census::of(parts, mark)?;
    let marks = census.lone_marks + census.marked_rows * target.shape[0] as u64;
    let is_no = census.zeros == 0 && marks > 0 && mark == -1.0;
    let is_one_hot = census.one_hot_rows == census.whole_rows && 2 * census.whole_rows > census.rows;
    // With no zeros, a gap may be the no. In one-hot rows it spoils the sample's only label.
    let are_gaps_unknown = census.gaps > 0 && census.zeros > 0 && !is_one_hot;
    if census.fractions > 0 || census.has_other_negatives || !(marks > 0 || are_gaps_unknown) {
        return Ok(());
    }
    parts.values_mut().for_each(|part| part.yes_no = Some(YesNo { mark, is_no }));
    let unknown = census.gaps + if is_no { 0 } else { marks };
    target.kind = TargetKind::MultiHot;
    target.one_hot = is_one_hot && unknown == 0;
    target.bad = target.bad.saturating_sub(census.rows - census.whole_rows);
    target.doubt = census.first_in_training.filter(|_| mark == -1.0 && !is_no).map(DoubtfulLabel::among_columns);
    if unknown > 0 {
        let (name, what) = (&parts[&Split::Train].schema.name, if is_no || marks == 0 { "" } else { "marked or " });
        tracing::warn!(
            "{name}: a classifier's loss and scores leave out the labels that are {what}missing ({unknown})"
        );
    }
    Ok(())
}
