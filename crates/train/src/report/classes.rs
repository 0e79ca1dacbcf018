//! A classifier's scores by class, and its calibration.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Escaped;
use super::chart::Frame;
use crate::{ClassScores, ReliabilityBin};

const MAX_CLASSES: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ByClass {
    classes: usize,
    /// The lowest F1 first, and among equals the commonest class.
    rows: Vec<ClassScores>,
    #[serde(default)]
    are_pixels: bool,
}

impl ByClass {
    pub fn of(classes: &[ClassScores], are_pixels: bool) -> Self {
        let mut rows = Vec::from_iter(classes);
        rows.sort_by(|a, b| a.f1.total_cmp(&b.f1).then(b.support.cmp(&a.support)));
        Self { classes: classes.len(), rows: rows.into_iter().take(MAX_CLASSES).cloned().collect(), are_pixels }
    }
}

impl fmt::Display for ByClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        f.write_str("<section><h2>Scores by class</h2><p>The lowest F1 comes first.")?;
        if self.rows.len() < self.classes {
            write!(f, " These are {} of {} classes.", self.rows.len(), self.classes)?;
        }
        f.write_str("</p><div class='classes'><div class='scroll'><table>")?;
        f.write_str("<tr><th>class<th>precision<th>recall<th>F1")?;
        f.write_str(if self.are_pixels { "<th>IoU<th>pixels" } else { "<th>support" })?;
        for ClassScores { label, precision, recall, f1, support } in &self.rows {
            let label = Escaped(label);
            write!(f, "<tr><th scope='row'>{label}<td>{precision:.3}<td>{recall:.3}<td>{f1:.3}")?;
            if self.are_pixels {
                write!(f, "<td>{:.3}", f1 / (2.0 - f1))?;
            }
            write!(f, "<td>{support}")?;
        }
        f.write_str("</table></div></div></section>")
    }
}

/// A reliability diagram.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Calibration(pub Vec<ReliabilityBin>);

impl fmt::Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let all: f64 = self.0.iter().map(|bin| bin.answers as f64).sum();
        let error: f64 =
            self.0.iter().map(|bin| bin.answers as f64 / all * (bin.accuracy - bin.confidence).abs()).sum();
        write!(
            f,
            "<section><h2>Calibration</h2><p>The share of answers that are right, by the probability that the model \
             gives them. Larger dots hold more answers. The expected calibration error is <b>{error:.4}</b>.</p>"
        )?;
        let frame = Frame::covering([0.0, 1.0], [0.0, 1.0]);
        frame.open(f, "reliability diagram")?;
        frame.write_ideal(f, [0.0, 0.0], [1.0, 1.0])?;
        for &ReliabilityBin { answers, confidence, accuracy } in &self.0 {
            let ((x, y), radius) = (frame.place(confidence, accuracy), 2.0 + 5.0 * (answers as f64 / all).sqrt());
            write!(f, "<circle class='c0' cx='{x:.1}' cy='{y:.1}' r='{radius:.1}'>")?;
            write!(f, "<title>{answers} answers: probability {confidence:.3}, right {accuracy:.3}</title></circle>")?;
        }
        f.write_str("</svg></section>")
    }
}
