//! What an option's entry may say about its range, and about its part in a run.

use std::fmt::Display;

use onnxfit_train::OnResume;

use crate::{Error, Result};

/// TOML's integers are signed.
const MAX_COUNT: u64 = i64::MAX as u64;

/// An option's part in a run.
pub(crate) struct Rule {
    /// As a key of a configuration file.
    pub name: String,
    /// What a resume may change, if anything.
    pub on_resume: Option<OnResume>,
    pub is_inherited: bool,
    pub is_of_runner: bool,
    /// The standard hook that carries it out.
    pub hook: Option<&'static str>,
}

impl Rule {
    pub(super) fn new(field: &str) -> Self {
        Self { name: field.replace('_', "-"), on_resume: None, is_inherited: true, is_of_runner: false, hook: None }
    }

    pub(super) fn on_resume(self, rule: OnResume) -> Self {
        Self { on_resume: Some(rule), ..self }
    }

    /// A resume may set it freely, and does not inherit it.
    pub(super) fn of_one_process(self) -> Self {
        Self { is_inherited: false, ..self.on_resume(OnResume::Free) }
    }

    /// The runner carries it out, so it holds for any learner.
    pub(super) fn of_runner(self) -> Self {
        Self { is_of_runner: true, ..self }
    }

    /// The runner carries it out through the hook of this name.
    pub(super) fn of_hook(self, hook: &'static str) -> Self {
        Self { hook: Some(hook), ..self.of_runner() }
    }
}

/// What a value must be, if it is not.
type Unmet = Option<String>;

pub(super) fn check<T: Copy + Display>(field: &str, value: Option<T>, range: impl Fn(T) -> Unmet) -> Result<()> {
    match value.and_then(|value| Some((range(value)?, value))) {
        Some((rule, value)) => Err(Error::input(format!("--{} must be {rule}, not {value}", field.replace('_', "-")))),
        None => Ok(()),
    }
}

fn unless(holds: bool, rule: impl Display) -> Unmet {
    (!holds).then(|| rule.to_string())
}

pub(super) fn up_to(most: usize) -> impl Fn(usize) -> Unmet {
    move |value| unless((1..=most).contains(&value), format_args!("1 to {most}"))
}

pub(super) fn count(value: impl TryInto<i64>) -> Unmet {
    unless(value.try_into().is_ok(), format_args!("at most {MAX_COUNT}"))
}

pub(super) fn positive_count(value: impl TryInto<i64> + Copy) -> Unmet {
    count(value).or(unless(value.try_into().is_ok_and(|value| value > 0), "at least 1"))
}

pub(super) fn non_negative(value: f64) -> Unmet {
    unless((0.0..f64::INFINITY).contains(&value), "finite and at least 0")
}

pub(super) fn fraction(value: f64) -> Unmet {
    unless((0.0..1.0).contains(&value), "at least 0 and below 1")
}

pub(super) fn duration(seconds: f64) -> Unmet {
    unless((0.0..=1e9).contains(&seconds), "0 to a billion seconds")
}

pub(super) fn memory_size(bytes: usize) -> Unmet {
    unless(bytes >= 1 << 20, "a size such as 8GiB")
}
