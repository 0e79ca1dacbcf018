//! One pass over the targets, to count classes and to tell classes from real values.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::Serialize;

use super::describe::some_of;
use super::mask_coding::{Levels, MaskCoding};
use super::target::IGNORED;
use super::target_name::{names_codes, names_quantity};
use super::unlabelled::DoubtfulLabel;
use super::{Column, ColumnKind};
use crate::format::{Value, is_missing_label, parse_number};
use crate::limits::MAX_CLASSES;

/// What a target looks like. It is a guess: any [`Target`](crate::Target) that fits the values can be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TargetKind {
    /// One name or whole number for each sample.
    Classes,
    /// A row of zeros and ones for each sample.
    MultiHot,
    /// An integer array of class indices for each sample, where -100 is ignored.
    PerPosition,
    /// Real values.
    Real,
    /// Boxes and perhaps masks. The classes count objects.
    Objects,
    /// A file with a class for each pixel. The classes count pixels.
    Masks,
    /// An image's file.
    Images,
    /// A tag for each word. The classes count words, and there is a range if the file numbers its tags.
    Tags,
    /// A text, which completes the input.
    Texts,
}

/// A class, and how often it occurs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Class {
    /// Its name. A number is named by its digits.
    pub name: String,
    /// How many samples have it.
    pub count: u64,
}

/// The targets of the training part and of the part that stands for validation.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TargetSummary {
    /// The column; several are joined by commas. Give it to [`OpenOptions::target`](crate::OpenOptions::target).
    pub name: String,
    /// The guess.
    pub kind: TargetKind,
    /// The shape of one sample's target.
    pub shape: Vec<usize>,
    /// The classes, if each sample has one name or whole number: as the file declares them, or else numbers by value
    /// and then names in order.
    pub classes: Vec<Class>,
    /// The least and the greatest value, if all are numbers. -100 does not count in a `PerPosition` target.
    pub range: Option<(f64, f64)>,
    /// The mean and the standard deviation, if all values are numbers.
    pub moments: Option<(f64, f64)>,
    /// Whether every sample has exactly one 1, in a `MultiHot` target.
    pub one_hot: bool,
    /// The number of samples whose target is missing or unreadable.
    pub bad: u64,
    /// Why the first unreadable one is so.
    #[serde(skip)]
    pub(super) first_fault: Option<String>,
    /// What parts the tags in a cell, if each cell lists its labels.
    #[doc(hidden)]
    #[serde(skip)]
    pub label_separator: Option<char>,
    /// How its values stand for classes, if it seems to be a mask and they are not plain indices.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<MaskCoding>,
    /// A class that may stand for no label, and so must not be learnt unasked.
    #[doc(hidden)]
    #[serde(skip)]
    pub doubt: Option<DoubtfulLabel>,
}

impl TargetSummary {
    /// Of a target that is no array, and has no classes so far.
    pub(super) fn bare(name: String, kind: TargetKind) -> Self {
        let (shape, classes, range, moments, one_hot, bad, first_fault, label_separator, mask) = Default::default();
        Self {
            name,
            kind,
            shape,
            classes,
            range,
            moments,
            one_hot,
            bad,
            first_fault,
            label_separator,
            mask,
            doubt: None,
        }
    }

    /// A name that was typed in two ways makes two classes, which is rarely meant.
    pub(super) fn warn_of_respellings(&self) {
        let mut seen = HashMap::new();
        let mut respellings =
            self.classes.iter().filter_map(|Class { name, .. }| Some((seen.insert(name.to_lowercase(), name)?, name)));
        if let Some((first, second)) = respellings.next() {
            tracing::warn!("{first:?} and {second:?} differ only in letter case, and are taken as two classes");
        }
    }

    /// Gives numbered classes the names that the file declares, with those that no sample has. Other numbers, such as
    /// Hugging Face's -1, are no labels.
    pub(super) fn name_classes(&mut self, declared: Vec<String>) {
        let mut counts: HashMap<_, _> = self.classes.drain(..).map(|class| (class.name, class.count)).collect();
        let class =
            |(number, name): (usize, String)| Class { name, count: counts.remove(&number.to_string()).unwrap_or(0) };
        self.classes = declared.into_iter().enumerate().map(class).collect();
        self.bad += counts.values().sum::<u64>();
    }

    /// Whether nearly every sample has a class of its own, as when the column holds ids or sentences.
    #[doc(hidden)]
    pub fn has_class_for_each_sample(&self) -> bool {
        let samples: u64 = self.classes.iter().map(|class| class.count).sum();
        let lone = self.classes.iter().filter(|class| class.count == 1).count() as u64;
        self.kind == TargetKind::Classes && samples >= 20 && 4 * lone > 3 * samples
    }

    /// Whether its name, such as `label` or `category_id`, says that its numbers stand for classes.
    #[doc(hidden)]
    pub fn is_named_like_classes(&self) -> bool {
        names_codes(&self.name)
    }

    /// The classes' names, in order.
    pub fn labels(&self) -> Vec<String> {
        self.classes.iter().map(|class| class.name.clone()).collect()
    }
}

impl fmt::Display for TargetSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, shape, classes, .. } = self;
        let (least, greatest) = self.range.unwrap_or_default();
        write!(f, "`{name}`, ")?;
        match self.kind {
            _ if self.mask.is_some() => self.mask.iter().try_for_each(|mask| write!(f, "{mask}, of shape {shape:?}")),
            TargetKind::Classes | TargetKind::Objects => {
                let counts = some_of(classes.iter().map(|class| format!("{} ({})", class.name, class.count)));
                write!(f, "{} {}: {counts}", classes.len(), if classes.len() == 1 { "class" } else { "classes" })
            }
            TargetKind::Masks => {
                let pixels = classes.iter().map(|class| class.count).sum::<u64>().max(1) as f64;
                let share = |class: &Class| format!("{} ({:.2}%)", class.name, 100.0 * class.count as f64 / pixels);
                write!(f, "masks of {} classes: {}", classes.len(), some_of(classes.iter().map(share)))
            }
            TargetKind::Images => f.write_str("images"),
            TargetKind::Texts => f.write_str("text"),
            TargetKind::Tags => {
                let counts = some_of(classes.iter().map(|class| format!("{} ({})", class.name, class.count)));
                write!(f, "one of {} tags for each word: {counts}", classes.len())
            }
            TargetKind::MultiHot if !classes.is_empty() => {
                let counts = some_of(classes.iter().map(|class| format!("{} ({})", class.name, class.count)));
                write!(f, "any of {} labels: {counts}", classes.len())
            }
            TargetKind::MultiHot => write!(f, "zeros and ones of shape {shape:?}"),
            TargetKind::PerPosition => write!(f, "class indices from {least} to {greatest}, of shape {shape:?}"),
            TargetKind::Real if shape.is_empty() => write!(f, "real values from {least} to {greatest}"),
            TargetKind::Real => write!(f, "real values from {least} to {greatest}, of shape {shape:?}"),
        }?;
        if self.has_class_for_each_sample() {
            f.write_str("; nearly every sample has its own, so it cannot be learnt")?;
        }
        self.doubt.iter().try_for_each(|doubt| write!(f, "; {} may stand for no label", doubt.name))?;
        if self.bad > 0 {
            write!(f, "; {} missing or unreadable", self.bad)?;
        }
        self.first_fault.iter().try_for_each(|cause| write!(f, " ({cause})"))
    }
}

pub(super) fn name_of(targets: &[Column]) -> String {
    targets.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(",")
}

pub(super) fn shape_of(targets: &[Column]) -> Vec<usize> {
    match targets {
        [Column { kind: ColumnKind::Array { shape, .. }, .. }] => shape.clone(),
        [_] => Vec::new(),
        several => vec![several.len()],
    }
}

/// Running statistics of numbers.
#[derive(Default)]
struct Numbers {
    count: u64,
    /// Sums are taken about the first number, which keeps them accurate far from zero.
    origin: f64,
    sum: f64,
    squares: f64,
    /// Without -100.
    range: Option<(f64, f64)>,
    any_ignored: bool,
    any_fraction: bool,
    levels: Levels,
}

impl Numbers {
    fn add(&mut self, number: f64) {
        if self.count == 0 {
            self.origin = number;
        }
        self.count += 1;
        self.levels.add(number);
        self.sum += number - self.origin;
        self.squares += (number - self.origin) * (number - self.origin);
        self.any_fraction |= number != number as i64 as f64;
        if number == IGNORED as f64 {
            self.any_ignored = true;
        } else {
            self.include(number);
        }
    }

    fn include(&mut self, number: f64) {
        let (least, greatest) = self.range.unwrap_or((number, number));
        self.range = Some((least.min(number), greatest.max(number)));
    }

    fn moments(&self) -> (f64, f64) {
        let mean = self.sum / self.count as f64;
        (self.origin + mean, (self.squares / self.count as f64 - mean * mean).max(0.0).sqrt())
    }
}

pub(super) struct Tally<'a> {
    targets: &'a [Column],
    is_single: bool,
    /// Whether the format calls them labels, as folders and IDX files do.
    is_label: bool,
    numbers: Numbers,
    /// Whole numbers are counted apart from names, which spares formatting each.
    integers: BTreeMap<i64, u64>,
    names: HashMap<String, u64>,
    overflowed: bool,
    all_one_hot: bool,
    bad: u64,
    first_fault: Option<String>,
}

impl<'a> Tally<'a> {
    pub fn new(targets: &'a [Column], is_label: bool) -> Self {
        Self {
            targets,
            is_single: shape_of(targets).iter().product::<usize>() == 1,
            is_label,
            numbers: Numbers::default(),
            integers: BTreeMap::new(),
            names: HashMap::new(),
            overflowed: false,
            all_one_hot: true,
            bad: 0,
            first_fault: None,
        }
    }

    /// Counts one sample; `None` if its row is unreadable.
    pub fn add(&mut self, values: Option<&[Value<'_>]>) {
        let Some(values) = values else { return self.bad += 1 };
        if let (None, [Value::Bad(cause), ..]) = (&self.first_fault, values) {
            self.first_fault = Some(cause.clone());
        }
        let mut total = 0.0;
        let mut add = |number| {
            self.numbers.add(number);
            total += number;
        };
        let is_numeric = values.iter().all(|value| value.numbers(&mut add).is_ok());
        self.all_one_hot &= total == 1.0 || !is_numeric;
        let has_room = self.integers.len() + self.names.len() < MAX_CLASSES;
        self.overflowed |= !has_room;
        match &values[0] {
            _ if !self.is_single => self.bad += u64::from(!is_numeric),
            _ if is_numeric && (!has_room || (self.numbers.any_fraction && !self.is_label)) => {}
            Value::Array(..) | Value::Float(_) if is_numeric && !self.numbers.any_fraction => {
                *self.integers.entry(total as i64).or_default() += 1;
            }
            value => match value.label() {
                Ok(label) => match self.names.get_mut(&*label) {
                    Some(count) => *count += 1,
                    None => self.names.extend(has_room.then(|| (label.into(), 1))),
                },
                Err(_) => self.bad += 1,
            },
        }
    }

    /// Unless `goes_by_words`, the name counts only if it is just `label` or the like.
    pub fn finish(mut self, goes_by_words: bool) -> Result<TargetSummary, String> {
        let name = name_of(self.targets);
        for (number, count) in std::mem::take(&mut self.integers) {
            *self.names.entry(number.to_string()).or_default() += count;
        }
        if !self.is_label {
            self.bad += self.names.extract_if(|name, _| is_missing_label(name)).map(|(_, count)| count).sum::<u64>();
        }
        let mut classes = sorted_classes(std::mem::take(&mut self.names));
        let first_word = classes.partition_point(|class| parse_number(&class.name).is_some());
        if !self.is_label && self.are_slips(&classes[first_word..]) {
            self.bad += classes.drain(first_word..).map(|class| class.count).sum::<u64>();
        }
        let is_numeric = classes.len() <= first_word && self.numbers.count > 0;
        if !is_numeric && classes.is_empty() {
            let cause = self.first_fault.map_or(String::new(), |cause| format!(": {cause}"));
            return Err(format!("the target `{name}` holds no usable values{cause}"));
        } else if !is_numeric && self.overflowed {
            return Err(format!("the target `{name}` has more than {MAX_CLASSES} classes"));
        }
        if is_numeric && (self.overflowed || (self.numbers.any_fraction && !self.is_label)) {
            classes.clear();
        }
        let kind =
            if is_numeric { self.numeric_kind(&name, classes.len(), goes_by_words) } else { TargetKind::Classes };
        let has_pixels = shape_of(self.targets).iter().filter(|&&side| side > 1).count() > 1;
        let range = self.numbers.range.filter(|_| has_pixels && !self.numbers.any_fraction);
        // Among floats, -1 is a number like any other, and does not mark void pixels.
        let is_float =
            matches!(self.targets, [Column { kind: ColumnKind::Array { dtype, .. }, .. }] if dtype.is_float());
        let range = range.filter(|&(least, _)| least >= 0.0 || !is_float);
        let mask = range.and_then(|range| self.numbers.levels.coding(range, kind == TargetKind::Real));
        if self.numbers.any_ignored && kind != TargetKind::PerPosition {
            self.numbers.include(IGNORED as f64);
        }
        Ok(TargetSummary {
            shape: shape_of(self.targets),
            range: self.numbers.range.filter(|_| is_numeric),
            moments: is_numeric.then(|| self.numbers.moments()),
            one_hot: kind == TargetKind::MultiHot && self.all_one_hot,
            bad: self.bad,
            first_fault: self.first_fault,
            label_separator: None,
            mask,
            doubt: None,
            name,
            kind,
            classes,
        })
    }

    /// Whether the words in a column of numbers are mistakes or marks for missing values, rather than classes.
    fn are_slips(&self, words: &[Class]) -> bool {
        let is_mark = |class: &&Class| Value::Text(class.name.as_str().into()).seems_missing();
        let others: u64 = words.iter().filter(|class| !is_mark(class)).map(|class| class.count).sum();
        let rare = if self.numbers.any_fraction { self.numbers.count / 10 } else { (self.numbers.count / 10).min(2) };
        self.numbers.count > 0 && others <= rare
    }

    fn numeric_kind(&self, name: &str, classes: usize, goes_by_words: bool) -> TargetKind {
        let Numbers { count, range, any_ignored, any_fraction, .. } = self.numbers;
        let (least, greatest) = range.unwrap_or_default();
        let is_integer_array =
            matches!(self.targets, [Column { kind: ColumnKind::Array { dtype, .. }, .. }] if !dtype.is_float());
        if self.is_single {
            let is_named = ["label", "labels", "class", "cls", "category"].contains(&name.to_lowercase().as_str())
                || (goes_by_words && names_codes(name));
            let are_few = classes <= 20 && !(goes_by_words && names_quantity(name));
            let is_dense = (0.0..=1.0).contains(&least) && greatest < 1.1 * classes as f64;
            let repeats = count >= 4 * classes as u64;
            let seems_classes =
                self.is_label || is_integer_array || is_named || classes <= 2 || (repeats && (are_few || is_dense));
            if classes > 0 && seems_classes { TargetKind::Classes } else { TargetKind::Real }
        } else if any_fraction || least < 0.0 {
            TargetKind::Real
        } else if greatest <= 1.0 && !any_ignored && shape_of(self.targets).len() == 1 {
            TargetKind::MultiHot
        } else if is_integer_array || any_ignored {
            TargetKind::PerPosition
        } else {
            TargetKind::Real
        }
    }
}

pub(super) fn sorted_classes(counts: HashMap<String, u64>) -> Vec<Class> {
    let keyed =
        counts.into_iter().map(|(name, count)| (parse_number(&name).unwrap_or(f64::INFINITY), Class { name, count }));
    let mut keyed: Vec<_> = keyed.collect();
    keyed.sort_unstable_by(|(a, first), (b, second)| a.total_cmp(b).then_with(|| first.name.cmp(&second.name)));
    keyed.into_iter().map(|(_, class)| class).collect()
}
