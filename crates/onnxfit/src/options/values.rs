//! The values that options take, and reading them from text.

use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::de::value::{Error as WordError, StrDeserializer};
use serde::{Deserialize, Serialize, Serializer};

/// The update rule, by PyTorch's formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam with decoupled weight decay.
    AdamW,
    /// Adam.
    Adam,
    /// SGD, with momentum if that is given.
    Sgd,
    /// SGD with Nesterov momentum.
    Nesterov,
    /// Adagrad.
    Adagrad,
    /// RMSProp.
    RmsProp,
}

/// How BatchNormalization nodes train.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BatchNorm {
    /// On each batch's statistics, unless the node's weights are frozen or batches are too small. Those that the
    /// exporter folded away are put back, on the same terms.
    #[default]
    Auto,
    /// Puts folded ones back whatever the batch size, and after every inner convolution if none left a trace.
    Restore,
    /// Always on each batch's statistics.
    Keep,
    /// Always on the stored statistics, which do not change.
    Freeze,
}

/// Random changes to training images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Augmentation {
    /// There are none.
    None,
    /// Random crops and mirroring for photos, and small shifts for images below 64 pixels.
    Standard,
}

/// An image's height and width in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSize {
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) is_one_side: bool,
}

impl ImageSize {
    /// A size of this many rows and columns.
    pub fn new(height: usize, width: usize) -> Self {
        Self { height, width, is_one_side: false }
    }

    /// One number: both sides for classes and numbers, and the longer side for boxes and masks.
    pub fn side(side: usize) -> Self {
        Self { height: side, width: side, is_one_side: true }
    }
}

impl FromStr for ImageSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |side: &str| side.trim().parse().map_err(|_| "expected a size such as 224 or 192x256");
        match text.split_once(['x', 'X', '×']) {
            Some((height, width)) => Ok(Self::new(side(height)?, side(width)?)),
            None => side(text).map(Self::side),
        }
    }
}

impl Serialize for ImageSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_one_side {
            return self.height.serialize(serializer);
        }
        serializer.collect_str(&format_args!("{}x{}", self.height, self.width))
    }
}

/// A flag that is on when it is named, and that `=false` turns off again, as against a configuration file.
pub(super) trait Switch {
    fn switch(self) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self) -> Self {
        self.num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_name("BOOL")
            .hide_possible_values(true)
    }
}

pub(super) fn list<T>(items: impl IntoIterator<Item = impl Into<T>>) -> Vec<T> {
    items.into_iter().map(Into::into).collect()
}

/// One of an enum's variants, in any letter case.
pub(super) fn word<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let lower = text.trim().to_lowercase();
    T::deserialize(StrDeserializer::<WordError>::new(&lower)).map_err(|error| {
        let message = error.to_string();
        message.rfind("expected").map_or(message.clone(), |start| message[start..].to_owned())
    })
}

/// How an enum's variant is spelt in options.
pub(crate) fn word_of(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Splits off a leading number and the letters that follow it.
fn quantity(text: &str) -> Option<(f64, String, &str)> {
    let text = text.trim_start();
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit.to_ascii_lowercase(), rest.trim_start()))
}

pub(crate) fn byte_count(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a number of bytes, or a size such as 500MB or 2GiB";
    let (number, unit, _) = quantity(text).filter(|(.., rest)| rest.is_empty()).ok_or(EXPECTED)?;
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or(EXPECTED)?;
    Ok((number * base.powi(power as i32)).min(isize::MAX as f64 / 2.0) as usize)
}

pub(super) fn seconds(text: &str) -> Result<f64, &'static str> {
    const EXPECTED: &str = "expected seconds, or a time such as 90s, 20m or 1h30m";
    if let Ok(seconds) = text.trim().parse() {
        return Ok(seconds);
    }
    let (mut total, mut rest) = (0.0, text);
    loop {
        let (number, unit, after) = quantity(rest).ok_or(EXPECTED)?;
        total += match unit.as_str() {
            "ms" => number / 1000.0,
            "s" | "sec" => number,
            "m" | "min" => number * 60.0,
            "h" => number * 3600.0,
            "d" => number * 86400.0,
            _ => return Err(EXPECTED),
        };
        if after.is_empty() {
            return Ok(total);
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_are_read_as_people_type_them() {
        assert_eq!(["4096", "2k", "1.5 MB", "2GiB"].map(byte_count), [4096, 2000, 1_500_000, 2 << 30].map(Ok));
        assert_eq!(["90", "2.5s", "1h 30m", "20min"].map(seconds), [90.0, 2.5, 5400.0, 1200.0].map(Ok));
        assert!(["", "MB", "-1", "1 parsec", "1k2"].iter().all(|text| byte_count(text).is_err()));
        assert!(["", "h", "1h30", "1:30"].iter().all(|text| seconds(text).is_err()));
        assert_eq!(["32", "24X48"].map(str::parse), [ImageSize::side(32), ImageSize::new(24, 48)].map(Ok));
    }
}
