//! Charts in SVG.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Escaped;
use crate::metrics::Rounded;

const MAX_POINTS: usize = 400;
/// Curves with fewer points than this show each as a dot.
const MAX_DOTS: usize = 40;
pub const COLOURS: usize = 6;
const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 200.0;
const LEFT: f64 = 50.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 22.0;

/// Values by step. A long curve keeps the means of ever longer stretches.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Curve {
    points: Vec<(u64, f64)>,
    /// Each point is the mean of 2 to this power values.
    halvings: u32,
    /// How many values the last point holds, if it has room for more.
    partial: u64,
}

impl Curve {
    pub fn push(&mut self, step: u64, value: f64) {
        if !value.is_finite() {
            return;
        }
        if self.partial == 0 && self.points.len() >= MAX_POINTS {
            self.points = self.points.chunks_exact(2).map(|pair| (pair[1].0, pair[0].1.midpoint(pair[1].1))).collect();
            self.halvings += 1;
        }
        match self.points.last_mut().filter(|_| self.partial > 0) {
            Some(last) => *last = (step, last.1 + (value - last.1) / (self.partial + 1) as f64),
            None => self.points.push((step, value)),
        }
        self.partial = (self.partial + 1) % (1 << self.halvings);
    }
}

/// Named curves on common axes.
pub struct Chart<'a> {
    pub title: &'a str,
    /// Each with its name and the index of its colour.
    pub curves: Vec<(&'a str, usize, &'a Curve)>,
    pub last_step: u64,
}

/// A range widened to round numbers.
struct Axis {
    first_tick: f64,
    spacing: f64,
    intervals: usize,
}

impl Axis {
    fn covering(low: f64, high: f64, least_spacing: f64) -> Self {
        let span = if high > low { high - low } else { low.abs().max(1e-12) };
        let rough = (span / 5.0).max(least_spacing).max(high.abs() * 1e-6);
        let power = 10f64.powf(rough.log10().floor());
        let spacing = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= rough).unwrap_or(10.0);
        let first_tick = (low / spacing).floor();
        Self { first_tick, spacing, intervals: (((high / spacing).ceil() - first_tick) as usize).clamp(1, 10) }
    }

    /// Where `value` lies when the axis runs from `from` to `to`.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * (value / self.spacing - self.first_tick) / self.intervals as f64
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.spacing.log10().floor()).max(0.0) as usize;
        (0..=self.intervals).map(move |tick| {
            let value = (self.first_tick + tick as f64) * self.spacing;
            let plain = format!("{value:.decimals$}");
            (value, if plain.len() > 7 { format!("{value:.1e}") } else { plain })
        })
    }
}

/// Two axes, with their grid and their numbers.
pub struct Frame {
    across: Axis,
    up: Axis,
}

impl Frame {
    /// Each range is its lowest and its highest value.
    pub fn covering(across: [f64; 2], up: [f64; 2]) -> Self {
        Self { across: Axis::covering(across[0], across[1], 0.0), up: Axis::covering(up[0], up[1], 0.0) }
    }

    pub fn place(&self, x: f64, y: f64) -> (f64, f64) {
        (self.across.place(x, LEFT, RIGHT), self.up.place(y, BOTTOM, TOP))
    }

    /// Begins an `svg` element, which `label` describes.
    pub fn open(&self, f: &mut fmt::Formatter<'_>, label: &str) -> fmt::Result {
        write!(f, "<svg viewBox='0 0 {WIDTH} {HEIGHT}' role='img' aria-label='{}'>", Escaped(label))?;
        for (value, label) in self.up.ticks() {
            let y = self.up.place(value, BOTTOM, TOP);
            write!(f, "<path class='grid' d='M{LEFT} {y:.1}H{RIGHT}'/>")?;
            write!(f, "<text x='{}' y='{:.1}' text-anchor='end'>{label}</text>", LEFT - 6.0, y + 3.5)?;
        }
        for (value, label) in self.across.ticks() {
            let x = self.across.place(value, LEFT, RIGHT);
            write!(f, "<text x='{x:.1}' y='{}' text-anchor='middle'>{label}</text>", BOTTOM + 16.0)?;
        }
        Ok(())
    }

    /// A dashed line between two points, on which a perfect model would lie.
    pub fn write_ideal(&self, f: &mut fmt::Formatter<'_>, from: [f64; 2], to: [f64; 2]) -> fmt::Result {
        let [(x1, y1), (x2, y2)] = [from, to].map(|[x, y]| self.place(x, y));
        write!(f, "<path class='ideal' d='M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}'/>")
    }
}

impl fmt::Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = || self.curves.iter().flat_map(|(_, _, curve)| &curve.points).map(|point| point.1);
        let (Some(low), Some(high)) = (values().reduce(f64::min), values().reduce(f64::max)) else { return Ok(()) };
        let frame =
            Frame { across: Axis::covering(0.0, self.last_step as f64, 1.0), up: Axis::covering(low, high, 0.0) };
        write!(f, "<figure><figcaption><b>{}</b>", Escaped(self.title))?;
        for (name, colour, _) in &self.curves {
            write!(f, "<span class='key c{}'>{}</span>", colour % COLOURS, Escaped(name))?;
        }
        f.write_str("</figcaption>")?;
        frame.open(f, &format!("{} by step", self.title))?;
        let place = |step: u64, value| frame.place(step as f64, value);
        for (_, colour, Curve { points, .. }) in &self.curves {
            write!(f, "<g class='c{}'><polyline points='", colour % COLOURS)?;
            for &(step, value) in points {
                let (x, y) = place(step, value);
                write!(f, "{x:.1},{y:.1} ")?;
            }
            f.write_str("'/>")?;
            for &(step, value) in points.iter().filter(|_| points.len() < MAX_DOTS) {
                let ((x, y), value) = (place(step, value), Rounded(value));
                write!(f, "<circle cx='{x:.1}' cy='{y:.1}' r='2.5'><title>step {step}: {value}</title></circle>")?;
            }
            f.write_str("</g>")?;
        }
        f.write_str("</svg></figure>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_keeps_its_shape_in_few_points() {
        let mut curve = Curve::default();
        (1..=100_000).for_each(|step| curve.push(step, step as f64));
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&curve.points.len()));
        assert_eq!(curve.points[0], (256, 128.5));
        assert_eq!(curve.points.last().unwrap().0, 100_000);
    }

    #[test]
    fn axes_cover_flat_tiny_and_huge_ranges() {
        for (low, high) in [(0.0, 0.0), (0.1, 0.1), (-3.0, 7.0), (1e-9, 3e-9), (0.2, 1e38), (1.0, 1.0 + 1e-15)] {
            let axis = Axis::covering(low, high, 0.0);
            for value in [low, high] {
                assert!((-1e-6..=1.000001).contains(&axis.place(value, 0.0, 1.0)), "{value} in {low}..{high}");
            }
        }
    }
}
