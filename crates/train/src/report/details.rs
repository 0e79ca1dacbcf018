//! The confusion matrix and the worst predictions.

use std::cmp::Reverse;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Escaped;
use crate::metrics::Rounded;
use crate::{ConfusionMatrix, Details};

const MAX_CLASSES: usize = 30;
const MAX_PREDICTIONS: usize = 24;

/// As much of [`Details`] as a page can show.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mistakes {
    classes: usize,
    rows: Vec<Row>,
    worst: Vec<Card>,
    /// Whether the targets are classes.
    #[serde(default)]
    are_labels: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Row {
    label: String,
    /// The class's samples, counting those taken for a class that is not shown.
    total: u64,
    counts: Vec<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Card {
    input: String,
    expected: String,
    predicted: String,
    loss: String,
    png_base64: Option<String>,
}

impl Mistakes {
    pub fn of(details: &Details) -> Self {
        let cards = details.worst.iter().take(MAX_PREDICTIONS).map(|prediction| Card {
            input: prediction.input.clone(),
            expected: prediction.expected.clone(),
            predicted: prediction.predicted.clone(),
            loss: Rounded(prediction.loss).to_string(),
            png_base64: prediction.png.as_ref().map(|png| BASE64_STANDARD.encode(png)),
        });
        let matrix = details.confusion.as_ref();
        Self {
            classes: matrix.map_or(0, |matrix| matrix.labels.len()),
            rows: matrix.map(most_confused).unwrap_or_default(),
            worst: cards.collect(),
            are_labels: !details.by_class.is_empty(),
        }
    }

    fn write_matrix(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<section><h2>Confusion matrix</h2><p>Rows are true classes, and columns are predictions.")?;
        if self.rows.len() < self.classes {
            write!(f, " These are the {} most confused of {} classes.", self.rows.len(), self.classes)?;
        }
        f.write_str("</p><div class='scroll'><table class='confusion'><tr><td></td>")?;
        for row in &self.rows {
            write!(f, "<th scope='col' title='{0}'><span>{0}</span></th>", Escaped(&row.label))?;
        }
        for (truth, row) in self.rows.iter().enumerate() {
            write!(f, "<tr><th scope='row' title='{0}'>{0}</th>", Escaped(&row.label))?;
            for (guess, &count) in row.counts.iter().enumerate() {
                let class = if count == 0 {
                    "none"
                } else if guess == truth {
                    "right"
                } else {
                    "wrong"
                };
                // The root makes rare mistakes visible beside a strong diagonal.
                let share = (count as f64 / row.total.max(1) as f64).sqrt();
                write!(f, "<td class='{class}' style='--share:{share:.2}'>{count}</td>")?;
            }
        }
        f.write_str("</table></div></section>")
    }

    fn write_worst(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.are_labels {
            "<section><h2>Worst predictions: the likeliest wrong labels</h2><p>The model gives these samples' labels \
             the least probability. Each shows the answer, and then the label.</p>"
        } else {
            "<section><h2>Worst predictions</h2>"
        })?;
        f.write_str("<div class='cards'>")?;
        for card in &self.worst {
            f.write_str("<div>")?;
            if let Some(png) = &card.png_base64 {
                write!(f, "<img alt='' src='data:image/png;base64,{}'>", Escaped(png))?;
            }
            let [input, expected, predicted, loss] =
                [&card.input, &card.expected, &card.predicted, &card.loss].map(|text| Escaped(text));
            write!(
                f,
                "<b>{predicted}</b>, not <b>{expected}</b><small>loss {loss}</small><small>{input}</small></div>"
            )?;
        }
        f.write_str("</div></section>")
    }
}

/// The rows and columns of the classes that take part in the most mistakes, in their own order.
fn most_confused(matrix: &ConfusionMatrix) -> Vec<Row> {
    let classes = matrix.labels.len();
    let count = |truth: usize, guess: usize| matrix.counts.get(truth * classes + guess).copied().unwrap_or(0);
    let mut shown: Vec<usize> = (0..classes).collect();
    shown.sort_by_cached_key(|&class| {
        let others = (0..classes).filter(|&other| other != class);
        Reverse(others.map(|other| count(class, other) + count(other, class)).sum::<u64>())
    });
    shown.truncate(MAX_CLASSES);
    shown.sort_unstable();
    let row = |&truth: &usize| Row {
        label: matrix.labels[truth].clone(),
        total: (0..classes).map(|guess| count(truth, guess)).sum(),
        counts: shown.iter().map(|&guess| count(truth, guess)).collect(),
    };
    shown.iter().map(row).collect()
}

impl fmt::Display for Mistakes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() {
            self.write_matrix(f)?;
        }
        if self.worst.is_empty() { Ok(()) } else { self.write_worst(f) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_matrix_shows_its_most_confused_classes() {
        let mut counts = vec![0; 100 * 100];
        (0..100).for_each(|class| counts[class * 101] = 50);
        counts[98 * 100 + 77] = 9;
        let rows =
            most_confused(&ConfusionMatrix { labels: (0..100).map(|class| class.to_string()).collect(), counts });
        let [.., guess, truth] = &rows[..] else { panic!("too few rows") };
        assert_eq!((rows.len(), guess.label.as_str(), truth.label.as_str()), (MAX_CLASSES, "77", "98"));
        assert_eq!((truth.total, &truth.counts[MAX_CLASSES - 2..]), (59, &[9, 50][..]));
    }
}
