//! The values that options take, and reading them from text.

use onnxfit_tasks::registry;
use serde::de::DeserializeOwned;
use serde::de::value::{Error as WordError, StrDeserializer};
use serde::{Deserialize, Serialize};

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

/// The help of `--task`.
pub(super) fn task_help() -> String {
    let mut names = registry::names();
    let last = names.pop().unwrap_or_default();
    format!("{} or {last} (default: inferred)", names.join(", "))
}

pub(crate) fn byte_count(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a number of bytes, or a size such as 500MB or 2GiB";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit).trim_start();
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or(EXPECTED)?;
    let bytes = number.parse::<f64>().map_err(|_| EXPECTED)? * base.powi(power as i32);
    Ok(bytes.min(isize::MAX as f64 / 2.0) as usize)
}

pub(super) fn seconds(text: &str) -> Result<f64, &'static str> {
    // A capital M would be months, and a fraction needs its zero.
    let zero = if text.starts_with('.') { "0" } else { "" };
    let time = || humantime::parse_duration(&format!("{zero}{}", text.to_lowercase())).map(|time| time.as_secs_f64());
    text.trim().parse().or_else(|_| time()).map_err(|_| "expected seconds, or a time such as 90s, 20m or 1h30m")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ImageSize;

    #[test]
    fn sizes_and_times_are_read_as_people_type_them() {
        assert_eq!(["4096", "2k", "1.5 MB", "2GiB"].map(byte_count), [4096, 2000, 1_500_000, 2 << 30].map(Ok));
        assert_eq!(["90", "2.5s", "1h 30m", "20min", ".5M"].map(seconds), [90.0, 2.5, 5400.0, 1200.0, 30.0].map(Ok));
        assert!(["", "MB", "-1", "1 parsec", "1k2"].iter().all(|text| byte_count(text).is_err()));
        assert!(["", "h", "1h30", "1:30"].iter().all(|text| seconds(text).is_err()));
        assert_eq!(["32", "24X48"].map(str::parse), [ImageSize::side(32), ImageSize::new(24, 48)].map(Ok));
    }
}
