//! Average precision by class, precision-recall curves, and images of a model's answers.

use std::cmp::Reverse;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Escaped;
use super::chart::COLOURS;
use crate::{ClassCurve, ClassTable, Details};

const MAX_CLASSES: usize = 100;
/// The plot's corner and size, in a view of 360 by 220.
const PLOT: [f64; 4] = [44.0, 8.0, 304.0, 176.0];

/// As much of those [`Details`] as a page can show.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    tables: Vec<Table>,
    /// Each image's file, and its PNG in Base64.
    drawings: Vec<(String, String)>,
    #[serde(default)]
    panels: String,
    #[serde(default)]
    legend: Vec<(String, [u8; 3])>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Table {
    kind: String,
    #[serde(default)]
    condition: String,
    classes: usize,
    /// The commonest classes first. Only the first few keep their curves.
    rows: Vec<ClassCurve>,
    /// The mean precision of all classes.
    mean: Vec<f64>,
}

impl Findings {
    pub fn of(details: &Details) -> Self {
        let drawings = details.drawings.iter().map(|one| (one.input.clone(), BASE64_STANDARD.encode(&one.png)));
        Self {
            tables: details.classes.iter().map(Table::of).collect(),
            drawings: drawings.collect(),
            panels: details.panels.clone(),
            legend: details.legend.iter().take(MAX_CLASSES).cloned().collect(),
        }
    }
}

impl Table {
    fn of(ClassTable { kind, condition, classes }: &ClassTable) -> Self {
        let points = classes.iter().map(|class| class.precision.len()).min().unwrap_or(0);
        let mean = |at: usize| classes.iter().map(|class| class.precision[at]).sum::<f64>() / classes.len() as f64;
        let mut rows = classes.clone();
        rows.sort_by_key(|row| Reverse(row.objects));
        rows.truncate(MAX_CLASSES);
        rows.iter_mut().skip(COLOURS - 1).for_each(|row| row.precision.clear());
        Self {
            kind: kind.clone(),
            condition: condition.clone(),
            classes: classes.len(),
            rows,
            mean: (0..points).map(mean).collect(),
        }
    }

    fn write_curves(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [left, top, width, height] = PLOT;
        let own =
            self.rows.iter().map(|row| (row.label.as_str(), &row.precision)).filter(|(_, curve)| !curve.is_empty());
        let curves = Vec::from_iter([("all classes", &self.mean)].into_iter().chain(own).enumerate());
        write!(f, "<figure><figcaption><b>precision by recall{}</b>", Escaped(&self.condition))?;
        for (colour, (label, _)) in &curves {
            write!(f, "<span class='key c{colour}'>{}</span>", Escaped(label))?;
        }
        f.write_str("</figcaption><svg viewBox='0 0 360 220' role='img' aria-label='precision by recall'>")?;
        for tick in (0..=5).map(|tick| f64::from(tick) / 5.0) {
            let (x, y) = (left + tick * width, top + (1.0 - tick) * height);
            write!(f, "<path class='grid' d='M{left} {y:.1}h{width}M{x:.1} {top}v{height}'/>")?;
            write!(f, "<text x='{}' y='{:.1}' text-anchor='end'>{tick:.1}</text>", left - 6.0, y + 3.5)?;
            write!(f, "<text x='{x:.1}' y='{}' text-anchor='middle'>{tick:.1}</text>", top + height + 16.0)?;
        }
        for (colour, (_, curve)) in curves.iter().rev() {
            write!(f, "<polyline class='c{colour}' points='")?;
            for (at, precision) in curve.iter().enumerate() {
                let recall = at as f64 / (curve.len() - 1).max(1) as f64;
                write!(f, "{:.1},{:.1} ", left + recall * width, top + (1.0 - precision) * height)?;
            }
            f.write_str("'/>")?;
        }
        f.write_str("</svg></figure>")
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<section><h2>AP by class: {}</h2>", Escaped(&self.kind))?;
        if self.rows.len() < self.classes {
            write!(f, "<p>These are the {} commonest of {} classes.</p>", self.rows.len(), self.classes)?;
        }
        f.write_str("<div class='classes'><div class='scroll'><table><tr><th>class<th>objects<th>AP<th>AP50")?;
        for ClassCurve { label, objects, ap, ap50, .. } in &self.rows {
            write!(f, "<tr><th scope='row'>{}<td>{objects}<td>{ap:.3}<td>{ap50:.3}", Escaped(label))?;
        }
        f.write_str("</table></div>")?;
        self.write_curves(f)?;
        f.write_str("</div></section>")
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables.iter().try_for_each(|table| table.fmt(f))?;
        if self.drawings.is_empty() {
            return Ok(());
        }
        f.write_str("<section><h2>Predictions</h2>")?;
        if self.panels.is_empty() {
            f.write_str("<div class='drawings'>")?;
        } else {
            write!(f, "<p>From left to right: {}. The last three are the worst.", Escaped(&self.panels))?;
            for (label, [red, green, blue]) in &self.legend {
                write!(f, " <span class='swatch' style='--own:rgb({red} {green} {blue})'>{}</span>", Escaped(label))?;
            }
            f.write_str("</p><div class='drawings panels'>")?;
        }
        for (input, png) in &self.drawings {
            write!(
                f,
                "<div><img alt='' src='data:image/png;base64,{}'><small>{}</small></div>",
                Escaped(png),
                Escaped(input)
            )?;
        }
        f.write_str("</div></section>")
    }
}
