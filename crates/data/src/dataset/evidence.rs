//! What a sample of a table's rows shows about each column.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::fields::raw_image;
use super::{ColumnKind, Form};
use crate::format::{DateOrder, NAME_SEPARATOR, Table, Value, parse_date, parse_number, spans};
use crate::images::{is_image, is_image_name};
use crate::{Image, Origin, Result};

const FIRST_EDITION_ROWS: usize = 200;
const SAMPLE_BLOCKS: usize = 32;
const SAMPLE_ROWS: usize = 8192;
const SAMPLE_BYTES: usize = 4 << 20;
/// Fewer values may all differ by chance.
const ENOUGH_VALUES: usize = 20;

/// Cells that cannot be read in some way.
#[derive(Default)]
pub(super) struct Faults {
    pub count: usize,
    /// Where the first is, and why.
    pub first: Option<(Origin, String)>,
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Default)]
pub(super) struct Evidence {
    /// How many cells are no gaps.
    pub filled: usize,
    pub unreadable: Faults,
    /// These include the unreadable ones.
    pub no_numbers: Faults,
    numbers: usize,
    pub texts: usize,
    /// How many of the texts are named as image files are.
    image_names: usize,
    unusable: usize,
    other: Option<ColumnKind>,
    pub image_size: Option<[usize; 3]>,
    /// Hashes of the texts and the whole numbers.
    distinct: HashSet<u64>,
    words: usize,
    /// Whether some text could list several labels.
    has_separators: bool,
    /// Whether some number is not 0, 1, 2 or so on.
    has_measures: bool,
    /// How many numbers are -1, and how many are 0 or 1.
    signs: [usize; 2],
    greatest: f64,
    least: Option<f64>,
    /// Whether some whole number is below an earlier one.
    pub is_shuffled: bool,
    /// How many texts are dates with the day first, and with the month first; and how many read the same both ways.
    dates: [usize; 3],
    stored_dates: usize,
    pub has_names: bool,
    /// How many items the lists of strings have, their words, and their hashes.
    items: usize,
    item_words: usize,
    distinct_items: HashSet<u64>,
    /// Whether some cell is a gap or an empty list.
    pub has_gaps: bool,
    /// How many texts list entities by their characters.
    pub spans: usize,
    empty_lists: usize,
    /// Whether some text is SQuAD's record of answers.
    pub has_answer_records: bool,
}

impl Evidence {
    fn note(&mut self, value: impl Hash) {
        self.distinct.insert(hash_of(value));
    }

    fn add_faults(&mut self, value: &Value<'_>, origin: impl Fn() -> Origin) {
        let (is_bad, is_text) = match value {
            _ if value.seems_missing() => return,
            Value::Text(text) => (false, parse_number(text).is_none()),
            other => (matches!(other, Value::Bad(_)), false),
        };
        self.filled += 1;
        for (faults, is_one) in [(&mut self.unreadable, is_bad), (&mut self.no_numbers, is_bad || is_text)] {
            if is_one {
                faults.count += 1;
                faults.first.get_or_insert_with(|| (origin(), value.numbers(drop).err().unwrap_or_default()));
            }
        }
    }

    fn add_number(&mut self, number: Option<f64>) {
        self.numbers += 1;
        self.signs[0] += usize::from(number == Some(-1.0));
        self.signs[1] += usize::from(number == Some(0.0) || number == Some(1.0));
        match number.filter(|number| *number >= 0.0 && number.fract() == 0.0 && !self.has_measures) {
            Some(whole) => {
                self.is_shuffled |= whole < self.greatest;
                self.greatest = self.greatest.max(whole);
                self.least = Some(self.least.map_or(whole, |least| least.min(whole)));
                self.note(whole.to_bits());
            }
            None => self.has_measures = true,
        }
    }

    fn add(&mut self, value: &Value<'_>, form: Form) {
        self.has_gaps |= value.seems_missing() || value.shape() == [0];
        match value {
            _ if value.seems_missing() => {}
            Value::Text(text) if parse_number(text).is_none() && !looks_numeric(text) => {
                self.texts += 1;
                self.spans += usize::from(spans::is_list(text));
                self.empty_lists += usize::from(text == "[]");
                self.has_answer_records |= text.starts_with('{') && text.contains("answer_start");
                self.image_names += usize::from(text.contains('.') && is_image_name(text));
                // Scripts with no spaces have a word for every few letters.
                self.words += text.split_whitespace().count() + text.chars().filter(|&c| c >= '\u{2e80}').count() / 2;
                self.has_separators |= text.contains([' ', ',', ';', '|']);
                self.note(text);
                let [day, month] = [DateOrder::DayFirst, DateOrder::MonthFirst].map(|order| parse_date(text, order));
                for (count, is_one) in
                    self.dates.iter_mut().zip([day.is_some(), month.is_some(), day.is_some() && day == month])
                {
                    *count += usize::from(is_one);
                }
            }
            Value::Text(text) => self.add_number(parse_number(text)),
            Value::Float(number) => self.add_number(Some(*number)),
            Value::Bad(_) if matches!(form, Form::Csv | Form::Xlsx) => self.add_number(None),
            Value::Date(_) => (self.unusable, self.stored_dates) = (self.unusable + 1, self.stored_dates + 1),
            Value::Names(names) => {
                (self.unusable, self.has_names) = (self.unusable + 1, true);
                // Several people may have given one row the same answer.
                for item in HashSet::<&str>::from_iter(names.split_terminator(NAME_SEPARATOR)) {
                    self.items += 1;
                    self.item_words += item.split_whitespace().count();
                    self.distinct_items.insert(hash_of(item));
                }
            }
            Value::Bad(_) => self.unusable += 1,
            Value::Bytes(bytes) if !is_image(bytes) => self.unusable += 1,
            _ if self.other.is_some() => {}
            Value::Array(ty, _) => {
                self.other = Some(ColumnKind::Array { dtype: ty.dtype, shape: ty.shape.clone() });
                self.image_size = raw_image(value).map(|view| [view.height, view.width, view.channels]);
            }
            _ => {
                let image = value.file().ok().and_then(|file| Image::decode(&file, "").ok());
                self.image_size = image.map(|image| [image.height(), image.width(), image.channels()]);
                self.other = Some(ColumnKind::Image);
            }
        }
    }

    pub fn kind(&self) -> ColumnKind {
        if self.lists_entities() {
            return ColumnKind::Other;
        }
        self.other.clone().unwrap_or(match (self.numbers, self.texts) {
            (0, 0) if self.unusable > 0 => ColumnKind::Other,
            (0, 0) => ColumnKind::Empty,
            (numbers, texts) if numbers >= texts => ColumnKind::Number,
            _ => ColumnKind::Text,
        })
    }

    pub fn lists_entities(&self) -> bool {
        2 * self.spans > self.texts - self.empty_lists
    }

    /// Whether it lists strings that recur, as labels do.
    pub fn lists_labels(&self) -> bool {
        self.has_names && self.items >= 4 * self.distinct_items.len()
    }

    /// Whether it lists sentences, or strings that hardly ever recur.
    pub fn lists_texts(&self) -> bool {
        let distinct = self.distinct_items.len();
        (self.items >= ENOUGH_VALUES && 10 * distinct > 9 * self.items)
            || (self.item_words >= 3 * self.items && 2 * distinct > self.items)
    }

    pub fn names_images(&self) -> bool {
        2 * self.image_names > self.texts
    }

    pub fn is_binary(&self) -> bool {
        self.kind() == ColumnKind::Number && self.texts == 0 && !self.has_measures && self.greatest <= 1.0
    }

    /// How many of its numbers are -1.
    pub fn marks(&self) -> usize {
        self.signs[0]
    }

    /// Whether it holds -1, and else only 0 and 1.
    pub fn is_binary_with_mark(&self) -> bool {
        let [marks, flags] = self.signs;
        self.kind() == ColumnKind::Number && self.texts == 0 && marks > 0 && marks + flags == self.numbers
    }

    /// Whether there are enough whole numbers or texts to tell, and hardly any repeats.
    pub fn is_unique(&self) -> bool {
        let count = self.numbers + self.texts;
        count >= ENOUGH_VALUES
            && (!self.has_measures || self.texts > self.numbers)
            && 10 * self.distinct.len() > 9 * count
    }

    pub fn is_whole(&self) -> bool {
        self.kind() == ColumnKind::Number && !self.has_measures
    }

    /// Whether its texts and whole numbers recur, as classes do.
    pub fn has_repeats(&self) -> bool {
        self.numbers + self.texts >= 4 * self.distinct.len()
    }

    /// Whether each row has a code of its own, such as `ed00q6i`.
    pub fn holds_codes(&self) -> bool {
        let are_distinct = self.texts >= ENOUGH_VALUES && self.distinct.len() >= self.texts;
        are_distinct && self.kind() == ColumnKind::Text && !self.has_separators && !self.holds_dates()
    }

    /// Whether it holds a run of whole numbers, one for each of so many rows, in any order and from any start.
    pub fn is_run(&self, rows: usize) -> bool {
        let span = self.greatest - self.least.unwrap_or_default();
        self.is_unique() && self.texts == 0 && self.distinct.len() == self.numbers && span <= rows as f64
    }

    /// Whether it is a run that starts at 0 or 1.
    pub fn counts_rows(&self, rows: usize) -> bool {
        self.is_run(rows) && self.greatest <= rows as f64
    }

    /// Whether its values are these classes, and no others.
    pub fn holds_exactly(&self, classes: &[String]) -> bool {
        let hash = |name: &String| parse_number(name).map_or_else(|| hash_of(name), |number| hash_of(number.to_bits()));
        !classes.is_empty() && !self.has_measures && HashSet::from_iter(classes.iter().map(hash)) == self.distinct
    }

    pub fn holds_some(&self, classes: &[String]) -> bool {
        classes.iter().any(|name| self.distinct.contains(&hash_of(name)))
    }

    pub fn is_prose(&self) -> bool {
        self.kind() == ColumnKind::Text
            && !self.holds_dates()
            && self.words >= 3 * self.texts
            && 2 * self.distinct.len() > self.texts
    }

    /// Whether its cells are single words, of which there are at most so many, and those recur.
    pub fn repeats_words(&self, most: usize) -> bool {
        self.words <= self.texts && self.distinct.len() <= most && self.texts >= 4 * self.distinct.len()
    }

    /// Whether it holds names, or a few numbers among which a word such as `3+` recurs.
    pub fn holds_categories(&self) -> bool {
        let is_mixed = self.texts > 2 && !self.has_measures && self.distinct.len() <= ENOUGH_VALUES;
        self.other.is_none() && (self.kind() == ColumnKind::Text || is_mixed)
    }

    pub fn holds_dates(&self) -> bool {
        self.stored_dates > 0
            || (self.kind() == ColumnKind::Text && 10 * self.dates[0].max(self.dates[1]) > 9 * self.texts)
    }

    /// `None` if the dates read in two ways.
    pub fn date_order(&self) -> Option<DateOrder> {
        let [day, month, alike] = self.dates;
        if month > day {
            Some(DateOrder::MonthFirst)
        } else {
            (day > month || day == alike).then_some(DateOrder::DayFirst)
        }
    }
}

/// Whether text is a dressed-up number, such as `$1,200` or `15%`. Its column must be refused, not left out as text.
fn looks_numeric(text: &str) -> bool {
    let bare: String = text.chars().filter(|&c| !c.is_whitespace() && !",.'$€£¥%()".contains(c)).collect();
    // Dots that do not set off thousands are a date's, as in `02.01.2024`.
    let is_date = matches!(text.split('.').collect::<Vec<_>>()[..], [_, month, _] if month.len() < 3);
    !is_date && parse_number(&bare).is_some()
}

/// Looks at blocks from all over a table, since its rows may be sorted. The first edition looked at the first rows.
pub(super) fn survey(table: &dyn Table, form: Form, is_first_edition: bool) -> Result<Vec<Evidence>> {
    let all: Vec<usize> = (0..table.columns().len()).collect();
    let mut evidence: Vec<_> = all.iter().map(|_| Evidence::default()).collect();
    let is_spread = form.is_table() && !is_first_edition;
    let step = if is_spread { table.blocks().len().div_ceil(SAMPLE_BLOCKS).max(1) } else { 1 };
    let (mut left, mut bytes) = (if is_spread { SAMPLE_ROWS } else { FIRST_EDITION_ROWS }, 0);
    let each = if is_spread { left / table.blocks().len().clamp(1, SAMPLE_BLOCKS) } else { left };
    for (index, span) in table.blocks().iter().enumerate().step_by(step) {
        let (block, rows) = (table.read(index, &all)?, span.rows.min(each).min(left));
        for (row, values) in (0..rows).filter_map(|row| Some((row, block.row(row).ok()?))) {
            for (evidence, value) in evidence.iter_mut().zip(&values) {
                evidence.add(value, form);
                evidence.add_faults(value, || block.origin(row));
            }
        }
        (left, bytes) = (left - rows, bytes + block.bytes());
        if left == 0 || bytes > SAMPLE_BYTES {
            break;
        }
    }
    Ok(evidence)
}
