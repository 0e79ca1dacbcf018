//! How a table's cells become numbers: gaps are filled, categories are one-hot, and dates give their cycles.

use std::collections::HashMap;
use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

use super::Part;
use super::describe::some_of;
use crate::Result;
use crate::format::{DateOrder, Value, parse_date};

/// Rarer categories than these count as unseen.
const MAX_CATEGORIES: usize = 1024;
/// Of a larger part, evenly spaced blocks are read.
const FITTED_BYTES: u64 = 64 << 20;
/// The day, the week and the year, in days.
const CYCLES: [f32; 3] = [1.0, 7.0, 365.2425];

/// What a column of the input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FeatureKind {
    Number,
    Category,
    Date(DateOrder),
}

/// One column of a table model's input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feature {
    /// What stands in for a gap: the mean, or -1 for a category.
    pub fill: f32,
    /// The categories: sorted, and then any that later training added. A cell's number is its position here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub categories: Option<Vec<String>>,
    /// For dates. A cell's number is its days since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dates: Option<DateOrder>,
    /// The periods in days whose phases the first layer reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cycles: Vec<f32>,
    /// Whether the first layer is told of a gap.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub indicator: bool,
}

/// One number that the first layer reads, made from a column's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Term {
    Value,
    IsMissing,
    Equals(f32),
    /// The sine of the phase within a period, after a shift in radians.
    Wave {
        period: f32,
        shift: f32,
    },
}

/// What a saved model's graph does to its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InGraph {
    /// Nothing, so a gap must be filled before it goes in.
    Nothing,
    /// It fills gaps.
    Fill,
    /// It fills gaps, and gives the first layer every [`Term`].
    Expand,
}

/// The encoding of a table's columns, as fitted on its training part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Features {
    /// How much of it the saved graph holds.
    pub in_graph: InGraph,
    /// One for each column of the input.
    pub columns: Vec<Feature>,
}

impl Feature {
    /// The cell's number in the model's row. `None` for a gap or an unseen category.
    fn number(&self, cell: &Value<'_>) -> Result<Option<f32>, String> {
        if let Some(categories) = &self.categories {
            let name = if cell.seems_missing() { return Ok(None) } else { cell.label()? };
            let sorted = categories.binary_search_by(|known| known.as_str().cmp(&name)).ok();
            return Ok(sorted.or_else(|| categories.iter().position(|known| *known == name)).map(|at| at as f32));
        }
        let mut number = 0.0;
        let read = match (cell, self.dates) {
            (Value::Date(days), Some(_)) => return Ok(Some(*days as f32)),
            (Value::Text(text), Some(order)) => {
                parse_date(text, order).map(|days| number = days as f32).ok_or_else(|| cell.instead_of("a date"))
            }
            (_, Some(_)) => Err(cell.instead_of("a date")),
            (Value::Array(ty, _), _) if ty.count() != 1 => Err(cell.instead_of("a number")),
            _ => cell.numbers(|own| number = own as f32),
        };
        match read {
            Ok(()) if number.is_finite() => Ok(Some(number)),
            Ok(()) => Err("the value is too large for float32".into()),
            Err(_) if cell.seems_missing() => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    fn for_each_term(&self, in_graph: InGraph, mut visit: impl FnMut(Term)) {
        match &self.categories {
            _ if in_graph != InGraph::Expand => return visit(Term::Value),
            Some(categories) => (0..categories.len()).for_each(|at| visit(Term::Equals(at as f32))),
            None => visit(Term::Value),
        }
        for &period in &self.cycles {
            [0.0, TAU / 4.0].into_iter().for_each(|shift| visit(Term::Wave { period, shift }));
        }
        if self.indicator {
            visit(Term::IsMissing);
        }
    }
}

/// What fitting has seen of a column.
#[derive(Clone, Default)]
struct Sums {
    total: f64,
    count: u64,
    has_gaps: bool,
    has_fractions: bool,
    names: HashMap<String, u64>,
}

impl Features {
    /// Each number that the first layer reads, after the column that it is made from.
    pub fn terms(&self) -> Vec<(usize, Term)> {
        let mut terms = Vec::new();
        for (column, feature) in self.columns.iter().enumerate() {
            feature.for_each_term(self.in_graph, |term| terms.push((column, term)));
        }
        terms
    }

    /// Writes a row's terms, as the saved graph computes them. The error has the cell's position.
    pub(super) fn write(&self, cells: &[Value<'_>], place: &mut [f32]) -> Result<(), (usize, String)> {
        let mut next = 0;
        for (at, (feature, cell)) in self.columns.iter().zip(cells).enumerate() {
            let number = feature.number(cell).map_err(|cause| (at, cause))?;
            let value = number.unwrap_or(feature.fill);
            feature.for_each_term(self.in_graph, |term| {
                place[next] = match term {
                    Term::Value => value,
                    Term::IsMissing => number.is_none().into(),
                    Term::Equals(position) => (value == position).into(),
                    Term::Wave { period, shift } => {
                        libm::sinf((value / period - (value / period).floor()) * TAU + shift)
                    }
                };
                next += 1;
            });
        }
        Ok(())
    }

    /// Whether every column holds numbers, and had no gaps.
    pub fn is_plain(&self) -> bool {
        self.columns.iter().all(|feature| feature.categories.is_none() && feature.dates.is_none() && !feature.indicator)
    }

    /// This encoding, which was fitted on other data, with a part's new categories after its own, whose positions stay.
    pub fn extended(&self, part: &Part) -> Result<Self> {
        let mut extended = self.clone();
        if self.columns.iter().all(|feature| feature.categories.is_none()) {
            return Ok(extended);
        }
        let columns = extended.columns.iter_mut().zip(Sums::of(part, &self.columns)?).zip(&part.schema.input_names);
        for ((feature, mut sums), name) in columns {
            let Some(categories) = &mut feature.categories else { continue };
            categories.iter().for_each(|known| _ = sums.names.remove(known));
            let new = commonest(name, sums.names, categories.len());
            if !new.is_empty() {
                tracing::info!("input: `{name}` gains the categories {}", some_of(&new));
            }
            categories.extend(new);
        }
        Ok(extended)
    }

    /// Fits the encoding on a part. `None` unless each of the input's columns holds one value.
    pub fn fit(part: &Part) -> Result<Option<Self>> {
        let unfitted = |kind: &FeatureKind| Feature {
            fill: -1.0,
            categories: (*kind == FeatureKind::Category).then(Vec::new),
            dates: if let FeatureKind::Date(order) = kind { Some(*order) } else { None },
            cycles: Vec::new(),
            indicator: false,
        };
        let mut columns = Vec::from_iter(part.schema.features.iter().map(unfitted));
        if columns.is_empty() {
            return Ok(None);
        }
        let sums = Sums::of(part, &columns)?;
        for ((feature, sums), name) in columns.iter_mut().zip(sums).zip(&part.schema.input_names) {
            if feature.categories.is_some() {
                feature.categories = Some(commonest(name, sums.names, 0));
                continue;
            }
            (feature.fill, feature.indicator) = ((sums.total / sums.count.max(1) as f64) as f32, sums.has_gaps);
            if feature.dates.is_some() {
                feature.cycles = CYCLES[usize::from(!sums.has_fractions)..].into();
            }
        }
        let mut features = Self { in_graph: InGraph::Expand, columns };
        if features.is_plain() {
            features.in_graph = InGraph::Nothing;
        }
        Ok(Some(features))
    }
}

/// The commonest names that there is room for beside so many `known` ones, sorted.
fn commonest(column: &str, counts: HashMap<String, u64>, known: usize) -> Vec<String> {
    let (mut names, room) = (Vec::from_iter(counts), MAX_CATEGORIES.saturating_sub(known));
    names.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    if names.len() > room {
        let count = known + names.len();
        tracing::warn!("`{column}` has {count} categories; only the commonest {MAX_CATEGORIES} are told apart");
    }
    let mut names = Vec::from_iter(names.into_iter().take(room).map(|(name, _)| name));
    names.sort_unstable();
    names
}

impl Sums {
    fn of(part: &Part, columns: &[Feature]) -> Result<Vec<Self>> {
        let mut sums = vec![Self::default(); columns.len()];
        let step = (part.mean_block_bytes() * part.pieces.len() as u64).div_ceil(FITTED_BYTES).max(1);
        for piece in part.pieces.iter().step_by(step as usize) {
            let block = part.read(piece, false)?;
            // A bad cell is reported when its sample is read.
            for cells in part.rows(piece).filter_map(|row| block.row(row).ok()) {
                columns.iter().zip(&mut sums).zip(&cells).for_each(|((feature, sums), cell)| sums.add(feature, cell));
            }
        }
        Ok(sums)
    }

    fn add(&mut self, feature: &Feature, cell: &Value<'_>) {
        if feature.categories.is_some() {
            if let Some(name) = cell.label().ok().filter(|_| !cell.seems_missing()) {
                *self.names.entry(name.into()).or_default() += 1;
            }
            return;
        }
        match feature.number(cell) {
            Ok(Some(number)) => {
                (self.total, self.count) = (self.total + f64::from(number), self.count + 1);
                self.has_fractions |= feature.dates.is_some() && number.fract() != 0.0;
            }
            Ok(None) => self.has_gaps = true,
            Err(_) => {}
        }
    }
}
