//! What scoring a model gives.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Which way a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// As for a loss.
    Lower,
    /// As for an accuracy.
    Higher,
}

impl Goal {
    /// Whether `value` is strictly better than the best so far. A value that is not finite never is.
    pub(crate) fn improves(self, value: f64, best: Option<f64>) -> bool {
        value.is_finite() && best.is_none_or(|best| if self == Self::Lower { value < best } else { value > best })
    }
}

/// Named numbers, in order. In JSON they are one object, with `null` for a value that is not finite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(Vec<(String, f64)>);

impl Metrics {
    /// The value of this name.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// Leaves out the metrics of a group, named `GROUP/NAME`, that are -1, which says that no sample counts for them.
    pub(crate) fn measured(&self) -> impl Iterator<Item = (&str, f64)> {
        self.iter().filter(|(name, value)| !(name.contains('/') && *value == -1.0))
    }
}

impl<Name: Into<String>> FromIterator<(Name, f64)> for Metrics {
    fn from_iter<I: IntoIterator<Item = (Name, f64)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}

/// One line, with no more than the first five that were measured. `{:#}` shows them all, on a line each if there are more than that.
impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ON_A_LINE: usize = 5;
        let (shown, separator) = if f.alternate() && self.0.len() > ON_A_LINE {
            (Vec::from_iter(self.iter()), "\n")
        } else {
            (self.measured().take(ON_A_LINE).collect(), ", ")
        };
        for (index, (name, value)) in shown.into_iter().enumerate() {
            write!(f, "{}{name} {}", if index == 0 { "" } else { separator }, Rounded(value))?;
        }
        Ok(())
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Metrics {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = serde_json::Map::deserialize(deserializer)?;
        Ok(object.into_iter().map(|(name, value)| (name, value.as_f64().unwrap_or(f64::NAN))).collect())
    }
}

/// Shows a number to about four digits.
pub(crate) struct Rounded(pub f64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.abs() {
            0.0 => f.write_str("0"),
            0.001..10.0 => write!(f, "{:.4}", self.0),
            10.0..1e5 => write!(f, "{:.2}", self.0),
            _ => write!(f, "{:.2e}", self.0),
        }
    }
}

/// Shows seconds as `4.2 s`, `3:05` or `1:03:05`.
pub(crate) struct Clock(pub f64);

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as u64 {
            0..60 => write!(f, "{:.1} s", self.0),
            whole @ 60..3600 => write!(f, "{}:{:02}", whole / 60, whole % 60),
            whole => write!(f, "{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60),
        }
    }
}

/// What the report shows of a validation set, besides its metrics.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Details {
    /// Which classes are taken for which.
    pub confusion: Option<ConfusionMatrix>,
    /// The samples with the highest loss, worst first.
    pub worst: Vec<Mistake>,
    /// The average precision of each class.
    #[doc(hidden)]
    pub classes: Vec<ClassTable>,
    /// Some images with the model's answers drawn on them.
    #[doc(hidden)]
    pub drawings: Vec<Drawing>,
    /// What each drawing shows from left to right, if it has several panels.
    #[doc(hidden)]
    pub panels: String,
    /// The colour in which each class of pixels is drawn.
    #[doc(hidden)]
    pub legend: Vec<(String, [u8; 3])>,
    /// The scores of each class that is a target or an answer.
    #[doc(hidden)]
    pub by_class: Vec<ClassScores>,
    /// The answers, grouped by their probability, from low to high.
    #[doc(hidden)]
    pub calibration: Vec<ReliabilityBin>,
    /// Some predictions, each with its target less the prediction.
    #[doc(hidden)]
    pub residuals: Vec<[f32; 2]>,
}

/// How well a classifier does on one class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClassScores {
    /// Its name.
    pub label: String,
    /// The share of the answers with this class that are right.
    pub precision: f64,
    /// The share of its targets that are found.
    pub recall: f64,
    /// Their harmonic mean.
    pub f1: f64,
    /// The number of its targets.
    pub support: u64,
}

/// Answers of about the same probability.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReliabilityBin {
    /// How many there are.
    pub answers: u64,
    /// Their mean probability.
    pub confidence: f64,
    /// The share of them that are right.
    pub accuracy: f64,
}

/// The scores of each class that has objects, by one way of comparing them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClassTable {
    /// What is compared, such as `bbox`.
    pub kind: String,
    /// What follows the title of the curves, such as `, at IoU 0.5`.
    pub condition: String,
    /// The classes.
    pub classes: Vec<ClassCurve>,
}

/// How well one class is found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClassCurve {
    /// Its name.
    pub label: String,
    /// How many objects there are to find.
    pub objects: usize,
    /// Average precision, over all thresholds of overlap.
    pub ap: f64,
    /// Average precision at an overlap of 0.5.
    pub ap50: f64,
    /// The precision at that overlap, at evenly spaced recalls from 0 to 1.
    pub precision: Vec<f64>,
}

/// An image that shows a model's answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drawing {
    /// The sample's file.
    pub input: String,
    /// The bytes of a PNG file.
    pub png: Vec<u8>,
}

/// How often each class was taken for each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfusionMatrix {
    /// The names of the classes.
    pub labels: Vec<String>,
    /// A row for each true class and a column for each predicted one, row by row.
    pub counts: Vec<u64>,
}

/// A sample with a high loss, and what the model made of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mistake {
    /// The sample's file or row.
    pub input: String,
    /// The right answer.
    pub expected: String,
    /// The model's answer.
    pub predicted: String,
    /// The sample's loss.
    pub loss: f64,
    /// A small image of the sample, as the bytes of a PNG file.
    pub png: Option<Vec<u8>>,
}
