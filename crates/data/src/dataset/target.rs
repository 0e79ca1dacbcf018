//! Turns target cells into the tensor that a loss takes.

use std::collections::HashMap;
use std::path::Path;

use onnxfit_tensor::Tensor;

use super::describe::some_of;
use super::yes_no::YesNo;
use super::{MaskCoding, ObjectTarget};
use crate::format::{TextFormat, Value, composed, is_missing_label, parse_number};
use crate::limits::{MAX_CLASSES, MAX_ROW_BYTES};
use crate::source::text::NOT_TEXT;
use crate::source::{Blob, Spool};
use crate::{Error, Origin, Result};

/// The class index of a position that a loss leaves out.
pub const IGNORED: i64 = -100;

/// How the target is put into a batch, under the name [`TARGET`](crate::TARGET).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// It is not read.
    #[default]
    None,
    /// `int64` of shape `[samples]`: each label's place in this list. If no name in the list is a number, a label
    /// that is a whole number is taken as a place in it.
    Classes(Vec<String>),
    /// `int64` in the target's own shape: class indices below this count, or [`IGNORED`].
    Indices(usize),
    /// As `Indices`, of values in this coding.
    #[doc(hidden)]
    Mask(usize, MaskCoding),
    /// `float32` in the target's own shape, from 0 to 1, or [`IGNORED`] for a label that is not known.
    MultiHot,
    /// `float32` in the target's own shape.
    Real,
    /// Boxes and perhaps masks, with each sample's [`Placement`](crate::Placement).
    Objects(ObjectTarget),
}

/// Reads class names from a text file with one name on each line, or from a JSON list.
pub fn read_labels(path: impl AsRef<Path>) -> Result<Vec<String>> {
    read_labels_as(path.as_ref(), TextFormat::default())
}

/// Reads class names from a file in this format's encoding.
pub fn read_labels_as(path: &Path, format: TextFormat) -> Result<Vec<String>> {
    let (text, refuse) =
        (read_text_as(path, MAX_ROW_BYTES, format)?, |cause: String| Error::input(path.display(), cause));
    let lines = || text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect();
    let names: Vec<String> = serde_json::from_str(&text).unwrap_or_else(|_| lines());
    if names.is_empty() {
        return Err(refuse("it names no classes".into()));
    } else if names.len() > MAX_CLASSES {
        return Err(refuse(format!("its {} classes are over the limit of {MAX_CLASSES}", names.len())));
    }
    Ok(names.iter().map(|name| composed(name).into()).collect())
}

/// The text of a local file of at most `limit` bytes, read as a data file's is.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    read_text_as(path, limit, TextFormat::default())
}

fn read_text_as(path: &Path, limit: u64, format: TextFormat) -> Result<String> {
    let file = Spool::default().text(Blob::open(path)?, format.encoding)?;
    if file.len() > limit {
        return Err(file.error(format_args!("its {} bytes are over the limit of {limit}", file.len())));
    }
    String::from_utf8(file.read(0, file.len())?).map_err(|_| file.error(NOT_TEXT))
}

/// A [`Target`], ready to look labels up.
pub(super) struct TargetEncoder {
    target: Target,
    shape: Vec<usize>,
    coding: Option<MaskCoding>,
    yes_no: Option<YesNo>,
    /// `None` for a name that several classes share, as two of ImageNet's do.
    places: HashMap<String, Option<i64>>,
    takes_places: bool,
    /// The places of the labels 0, 1, 2 and so on, which spares formatting and hashing each.
    numbered: Vec<Option<i64>>,
    /// The names that the file's numbers stand for, if the classes go by those.
    declared: Vec<String>,
}

/// The targets of a batch so far.
#[derive(Default)]
pub(super) struct Targets {
    indices: Vec<i64>,
    reals: Vec<f32>,
}

impl Targets {
    pub fn append(&mut self, other: &Self) {
        self.indices.extend(&other.indices);
        self.reals.extend(&other.reals);
    }

    /// The first class index.
    pub fn class(&self) -> Option<usize> {
        usize::try_from(*self.indices.first()?).ok()
    }
}

impl TargetEncoder {
    pub fn new(target: Target, mut shape: Vec<usize>) -> Self {
        let (target, coding) = match target {
            Target::Mask(classes, coding) => (Target::Indices(classes), Some(coding)),
            other => (other, None),
        };
        let mut places = HashMap::new();
        if let Target::Classes(names) = &target {
            shape.clear();
            for (name, place) in names.iter().zip(0..) {
                let name = Value::Text(name.into()).label().map(String::from).unwrap_or_default();
                places.entry(name).and_modify(|shared| *shared = None).or_insert(Some(place));
            }
        }
        let numbered = (0..=places.len()).map(|number| *places.get(&number.to_string())?).collect();
        let takes_places = places.keys().all(|name| parse_number(name).is_none());
        Self { takes_places, numbered, declared: Vec::new(), target, shape, coding, yes_no: None, places }
    }

    /// Reads numbers as these names, unless none of them is a class.
    pub fn declaring(self, declared: Vec<String>) -> Self {
        if declared.iter().any(|name| self.places.contains_key(name)) { Self { declared, ..self } } else { self }
    }

    /// Reads multi-hot labels in this way.
    pub fn coded(self, yes_no: Option<YesNo>) -> Self {
        Self { yes_no: yes_no.filter(|_| self.target == Target::MultiHot), ..self }
    }

    /// Adds one sample's cells. The error says what is wrong with them.
    pub fn push(&self, cells: &[Value<'_>], targets: &mut Targets) -> Result<(), String> {
        if let Target::Classes(names) = &self.target {
            let [cell] = cells else { return Err(format!("expected one label, found {}", cells.len())) };
            let number = cell.whole_number();
            let place = if self.declared.is_empty() {
                let known = number.and_then(|number| *self.numbered.get(number)?);
                known.map_or_else(|| self.place(&cell.label()?, names), Ok)
            } else if let Some(name) = number.and_then(|number| self.declared.get(number)) {
                self.place(name, names)
            } else {
                Err(format!(
                    "the label {} stands for none of the file's {} classes",
                    cell.label()?,
                    self.declared.len()
                ))
            };
            targets.indices.push(place?);
            return Ok(());
        }
        if let Some(yes_no) = self.yes_no {
            return cells.iter().try_for_each(|cell| yes_no.read(cell).map(|value| targets.reals.push(value as f32)));
        }
        if let [cell] = cells
            && cell.shape() != self.shape
        {
            return Err(cell.instead_of(&format!("shape {:?}", self.shape)));
        }
        let mut misfit = None;
        let mut push = |number: f64| {
            let number = self.coding.map_or(number, |coding| coding.class_of(number));
            let fits = match self.target {
                Target::Indices(classes) => {
                    let index = number as i64;
                    targets.indices.push(index);
                    index as f64 == number && (index == IGNORED || (index as u64) < classes as u64)
                }
                Target::MultiHot => (0.0..=1.0).contains(&number),
                _ => (number as f32).is_finite(),
            };
            if !matches!(self.target, Target::Indices(_)) {
                targets.reals.push(number as f32);
            }
            misfit = misfit.or((!fits).then_some(number));
        };
        cells.iter().try_for_each(|cell| cell.numbers(&mut push))?;
        match (misfit, &self.target) {
            (None, _) => Ok(()),
            (Some(label), Target::Indices(classes)) => Err(out_of_range(label, *classes)),
            (Some(number), Target::MultiHot) => Err(format!("{number} is out of range: expected 0 or 1")),
            (Some(number), _) => Err(format!("{number} is too large for float32")),
        }
    }

    /// The place of the class with this name.
    pub fn class_of(&self, name: &str) -> Result<usize, String> {
        let mut targets = Targets::default();
        self.push(&[Value::Text(name.into())], &mut targets).map(|()| targets.class().unwrap_or_default())
    }

    fn place(&self, label: &str, names: &[String]) -> Result<i64, String> {
        match (self.places.get(label), label.parse::<i64>()) {
            (Some(Some(place)), _) => Ok(*place),
            (Some(None), _) => Err(format!("the label {label:?} names more than one class")),
            (None, Ok(place)) if self.takes_places && (place as u64) < names.len() as u64 => Ok(place),
            (None, Ok(place)) if self.takes_places => Err(out_of_range(place as f64, names.len())),
            (None, _) if is_missing_label(label) => {
                Err(format!("the value is missing ({label:?}); if that is a class, list the classes with --labels"))
            }
            (None, _) => {
                Err(format!("the label {label:?} is not one of the {} classes: {}", names.len(), some_of(names)))
            }
        }
    }

    pub fn finish(&self, samples: usize, targets: Targets) -> Result<Tensor> {
        let shape = [&[samples], &self.shape[..]].concat();
        Ok(match self.target {
            Target::Classes(_) | Target::Indices(_) => Tensor::new(shape, targets.indices),
            _ => Tensor::new(shape, targets.reals),
        }?)
    }
}

fn out_of_range(label: f64, classes: usize) -> String {
    format!("the label {label} is out of range: there are {classes} classes, numbered from 0")
}

/// The error for a cell of `column`. An image's file needs no column.
pub(super) fn cell_error(origin: Origin, column: &str, cause: &str) -> Error {
    match origin.place() {
        Some(_) => origin.error(format_args!("`{column}`: {cause}")),
        None => origin.error(cause),
    }
}
