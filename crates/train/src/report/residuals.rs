//! A regression's residuals: by prediction, and as a histogram.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::chart::Frame;

const BARS: usize = 24;

/// Some predictions, each with its residual.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Residuals(pub Vec<[f32; 2]>);

impl Residuals {
    fn range(&self, axis: usize) -> [f64; 2] {
        let values = self.0.iter().map(|point| f64::from(point[axis]));
        values.fold([f64::INFINITY, f64::NEG_INFINITY], |[low, high], value| [low.min(value), high.max(value)])
    }

    fn write_scatter(&self, f: &mut fmt::Formatter<'_>, residuals: [f64; 2]) -> fmt::Result {
        let (count, predictions) = (self.0.len(), self.range(0));
        write!(f, "<section><h2>Residuals by prediction</h2><p>Target less prediction, for {count} values.</p>")?;
        let frame = Frame::covering(predictions, residuals);
        frame.open(f, "residuals by prediction")?;
        frame.write_ideal(f, [predictions[0], 0.0], [predictions[1], 0.0])?;
        f.write_str("<g class='c0 cloud'>")?;
        for &[prediction, residual] in &self.0 {
            let (x, y) = frame.place(prediction.into(), residual.into());
            write!(f, "<circle cx='{x:.1}' cy='{y:.1}' r='2'/>")?;
        }
        f.write_str("</g></svg></section>")
    }

    fn write_histogram(&self, f: &mut fmt::Formatter<'_>, [low, high]: [f64; 2]) -> fmt::Result {
        let (width, mut counts) = ((high - low) / BARS as f64, [0.0; BARS]);
        for &[_, residual] in &self.0 {
            counts[(((f64::from(residual) - low) / width) as usize).min(BARS - 1)] += 1.0;
        }
        f.write_str("<section><h2>Residuals by size</h2><p>How many of those values have each residual.</p>")?;
        let frame = Frame::covering([low, high], [0.0, counts.into_iter().fold(5.0, f64::max)]);
        frame.open(f, "histogram of residuals")?;
        f.write_str("<path class='c0 cloud' d='")?;
        for (bar, count) in counts.into_iter().enumerate() {
            let (left, bottom) = frame.place(low + bar as f64 * width, 0.0);
            let (right, top) = frame.place(low + (bar as f64 + 0.9) * width, count);
            write!(f, "M{left:.1} {bottom:.1}V{top:.1}H{right:.1}V{bottom:.1}Z")?;
        }
        f.write_str("'/></svg></section>")
    }
}

impl fmt::Display for Residuals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        // Zero lies in the middle, so that a bias shows.
        let reach = self.range(1).into_iter().fold(1e-12, |reach, end| end.abs().max(reach));
        self.write_scatter(f, [-reach, reach])?;
        self.write_histogram(f, [-reach, reach])
    }
}
