//! Chooses between a table's free text and its row of features, by which says more about the target.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Chooser;
use crate::dataset::{ColumnKind, Consumer};
use crate::format::{Value, parse_number};

const SAMPLE_BLOCKS: usize = 16;
const SAMPLE_ROWS: usize = 2048;
const MOST_WORDS: usize = 256;
/// Numbers with more values than this are cut into quantiles.
const MOST_VALUES: usize = 20;
const QUANTILES: usize = 5;
/// So many columns are also tried in pairs.
const MOST_PAIRED: usize = 16;
const SMOOTHING: f64 = 0.5;

/// A name for each cell of a column, which alike cells share.
fn levels(cells: &[String]) -> Vec<String> {
    let mut numbers = Vec::from_iter(cells.iter().filter_map(|cell| parse_number(cell)));
    numbers.sort_by(f64::total_cmp);
    let has_many = numbers.chunk_by(|a, b| a == b).count() > MOST_VALUES;
    let level = |cell: &String| match parse_number(cell).filter(|_| has_many) {
        Some(number) => (QUANTILES * numbers.partition_point(|&other| other < number) / numbers.len()).to_string(),
        None => cell.clone(),
    };
    cells.iter().map(level).collect()
}

fn words(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.take(MOST_WORDS).map(str::to_lowercase).collect()
}

/// What each sample adds to the sum of the classes' recalls, under multinomial naive Bayes that is fitted to the other
/// samples. By chance, that sum is 1.
fn credits(samples: &[BTreeSet<String>], classes: &[usize]) -> Vec<f64> {
    let count = classes.iter().max().map_or(0, |last| last + 1);
    let (mut sizes, mut totals) = (vec![0.0; count], vec![0.0; count]);
    let mut counts = HashMap::<&str, BTreeMap<usize, f64>>::new();
    for (tokens, &class) in samples.iter().zip(classes) {
        sizes[class] += 1.0;
        totals[class] += tokens.len() as f64;
        tokens.iter().for_each(|token| *counts.entry(token).or_default().entry(class).or_default() += 1.0);
    }
    let credit = |(tokens, &own): (&BTreeSet<String>, &usize)| {
        let (mut scores, mut known) = (vec![0.0; count], 0.0);
        let by_class = tokens.iter().map(|token| &counts[token.as_str()]);
        for by_class in by_class.filter(|by_class| by_class.len() > 1 || by_class[&own] > 1.0) {
            known += 1.0;
            for (&class, &times) in by_class {
                scores[class] += ((times - f64::from(class == own)) / SMOOTHING).ln_1p();
            }
        }
        for (class, score) in scores.iter_mut().enumerate() {
            let total = totals[class] - if class == own { tokens.len() as f64 } else { 0.0 };
            *score -= known * (total + SMOOTHING * counts.len() as f64).ln();
        }
        let is_right = sizes[own] > 1.0 && (0..count).all(|class| class == own || scores[class] < scores[own]);
        f64::from(is_right) / sizes[own]
    };
    samples.iter().zip(classes).map(credit).collect()
}

/// Whether `text` is twice as far above chance as `row`, and better by two standard errors.
fn is_far_better(text: &[f64], row: &[f64]) -> bool {
    let [own, other] = [text, row].map(|credits| credits.iter().sum::<f64>() - 1.0);
    let error = text.iter().zip(row).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    own > 2.0 * other && own - other.max(0.0) > 2.0 * error
}

impl Chooser<'_> {
    /// The column of free text that is the input in place of the `row`, for a model that takes tokens, or if any model
    /// will do and the text says far more.
    pub(super) fn text_in_place_of(&self, row: &[usize], taken: &[usize]) -> Option<usize> {
        let options = self.options;
        let is_free = |index: &usize| !taken.contains(index) && !self.is_index(*index);
        let texts = Vec::from_iter((0..self.columns.len()).filter(|i| is_free(i) && self.evidence[*i].is_prose()));
        let is_feature = |&index: &usize| {
            !matches!(self.columns[index].kind, ColumnKind::Array { .. } | ColumnKind::Image)
                && !texts.contains(&index)
                && !self.is_named_text(index)
        };
        let takes_tokens = options.model_inputs.iter().any(|name| name == "input_ids" || name == "attention_mask")
            && options.row_width != Some(row.len());
        let is_open = !options.is_before_third_edition && self.form.is_table() && row.iter().all(is_feature);
        if !is_open || texts.is_empty() || !(takes_tokens || options.consumer == Consumer::Unknown) {
            return None;
        }
        let target = Vec::from_iter(taken.iter().copied().filter(|&index| Some(index) != self.group));
        let best =
            if let ([target], true) = (&target[..], options.labelled) { self.best(&texts, row, *target) } else { None };
        match best {
            Some((text, is_better)) => (is_better || takes_tokens).then_some(text),
            None => takes_tokens.then_some(texts[0]),
        }
    }

    /// The text that says most about the target, and whether that is far more than the row does.
    fn best(&self, texts: &[usize], row: &[usize], target: usize) -> Option<(usize, bool)> {
        // In a file that is sorted by its classes, dates would give those away.
        let row = Vec::from_iter(row.iter().copied().filter(|&index| !self.evidence[index].holds_dates()));
        let mut cells =
            self.sample(&BTreeSet::from_iter(texts.iter().chain(&row).chain([&target]).copied()), target)?;
        let mut numbers = HashMap::new();
        let number = |level: String| {
            let next = numbers.len();
            *numbers.entry(level).or_insert(next)
        };
        let classes = Vec::from_iter(levels(&cells.remove(&target)?).into_iter().map(number));
        let mut features = vec![BTreeSet::new(); classes.len()];
        for column in &row {
            for (tokens, level) in features.iter_mut().zip(levels(&cells[column])) {
                tokens.insert(format!("{column} {level}"));
            }
        }
        let singly = credits(&features, &classes);
        // Columns may tell only together.
        for tokens in features.iter_mut().filter(|tokens| tokens.len() <= MOST_PAIRED) {
            let own = Vec::from_iter(tokens.iter().cloned());
            for (at, first) in own.iter().enumerate() {
                tokens.extend(own[..at].iter().map(|other| format!("{other} & {first}")));
            }
        }
        let scored =
            |&text: &usize| (text, credits(&Vec::from_iter(cells[&text].iter().map(|cell| words(cell))), &classes));
        let sum = |credits: &[f64]| credits.iter().sum::<f64>();
        let (text, own) = texts.iter().map(scored).max_by(|(_, a), (_, b)| sum(a).total_cmp(&sum(b)))?;
        Some((text, is_far_better(&own, &singly) && is_far_better(&own, &credits(&features, &classes))))
    }

    /// These columns' cells, in rows from all over the table that have a target.
    fn sample(&self, columns: &BTreeSet<usize>, target: usize) -> Option<BTreeMap<usize, Vec<String>>> {
        let (wanted, blocks) = (Vec::from_iter(columns.iter().copied()), self.table.blocks());
        let target = wanted.binary_search(&target).ok()?;
        let each = SAMPLE_ROWS / blocks.len().clamp(1, SAMPLE_BLOCKS);
        let mut cells = BTreeMap::<usize, Vec<String>>::new();
        for (index, span) in blocks.iter().enumerate().step_by(blocks.len().div_ceil(SAMPLE_BLOCKS).max(1)) {
            // A fault is reported when the data is read in earnest.
            let block = self.table.read(index, &wanted).ok()?;
            let rows = (0..span.rows).step_by(span.rows.div_ceil(each).max(1)).filter_map(|row| block.row(row).ok());
            for values in rows.filter(|values| !values[target].seems_missing()) {
                for (&column, value) in wanted.iter().zip(&values) {
                    cells.entry(column).or_default().push(match value {
                        Value::Text(text) | Value::Names(text) => text.chars().take(16 * MOST_WORDS).collect(),
                        Value::Float(number) => number.to_string(),
                        _ => String::new(),
                    });
                }
            }
        }
        Some(cells)
    }
}
