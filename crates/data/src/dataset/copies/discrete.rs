//! Tells rows that are equal by chance from copies.
//!
//! A few columns of a few values each make few inputs. New data will repeat them too, so a model must be trained on all.

use std::collections::HashMap;

use super::{UnionFind, hash};
use crate::format::Value;
use crate::{Part, Result};

/// With more distinct inputs than this, little is lost by holding some out.
const MAX_INPUTS: usize = 256;
const MAX_LEVELS: usize = 32;
/// A column's further values are taken not to repeat.
const MAX_COUNTED: usize = 4096;
const MAX_WIDTH: usize = 256;
/// Columns that depend on each other repeat more than independent ones would.
const DEPENDENCE: f64 = 8.0;

/// The chance that two samples have the same value, given how many have each.
fn collision(counts: impl Iterator<Item = usize> + Clone) -> f64 {
    let total = counts.clone().sum::<usize>() as f64;
    counts.map(|count| count * count).sum::<usize>() as f64 / (total * total)
}

/// Whether chance explains the repeats, given the sorted hash of each sample's input.
pub(super) fn repeats_by_chance(part: &Part, hashes: &[(u64, u32)], threads: usize) -> Result<bool> {
    let repeats = hashes.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
    let inputs = repeats.clone().count();
    if inputs > MAX_INPUTS || hashes.len() < 3 * inputs {
        return Ok(false);
    }
    let columns = column_counts(&[part], threads)?;
    let by_chance: f64 = columns.iter().map(|counts| collision(counts.values().copied())).product();
    let are_discrete = !columns.is_empty() && columns.iter().all(|counts| counts.len() <= MAX_LEVELS);
    Ok(are_discrete && collision(repeats) <= DEPENDENCE * by_chance)
}

/// Whether the parts' rows are `equal` no more often than their columns' values explain, however many inputs there are.
pub(in crate::dataset) fn are_equal_by_chance(parts: &[&Part], equal: &UnionFind, threads: usize) -> Result<bool> {
    let samples = parts.iter().map(|part| part.len()).sum::<u64>();
    let share = |pairs: usize| pairs as f64 / (samples * (samples - 1)) as f64;
    let columns = column_counts(parts, threads)?;
    let of_column = |counts: &HashMap<u64, usize>| share(counts.values().map(|count| count * (count - 1)).sum());
    let by_chance: f64 = columns.iter().map(of_column).product();
    let seen = share((0..samples as u32).map(|sample| equal.size(sample) - 1).sum());
    Ok(!columns.is_empty() && seen <= DEPENDENCE * by_chance)
}

/// How often each of the input's columns has each value.
fn column_counts(parts: &[&Part], threads: usize) -> Result<Vec<HashMap<u64, usize>>> {
    let values = |cells: &[Value<'_>]| {
        let mut values = Vec::new();
        for cell in cells {
            match cell {
                Value::Array(ty, _) if ty.count() > MAX_WIDTH => return None,
                Value::Array(..) => cell.numbers(|number| values.push(number.to_bits())).ok()?,
                _ => values.push(hash::of_cell(cell)?),
            }
        }
        Some(values)
    };
    let mut columns = Vec::<HashMap<u64, usize>>::new();
    let mut count = |values: Option<Vec<u64>>| {
        let values = values.unwrap_or_default();
        columns.resize_with(columns.len().max(values.len()), HashMap::new);
        for (counts, value) in columns.iter_mut().zip(values) {
            if counts.len() < MAX_COUNTED || counts.contains_key(&value) {
                *counts.entry(value).or_default() += 1;
            }
        }
    };
    for part in parts {
        part.map_rows(None, threads, || (), |(), row| Ok(row.cells.and_then(values)), &mut count)?;
    }
    Ok(columns)
}
