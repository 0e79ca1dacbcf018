//! The settings that a run folder records, and what a resume may change of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use onnxfit_data::redact;
use toml::{Table, Value};

use crate::{Error, Result};

pub(crate) const CONFIG_FILE: &str = "config.toml";
/// The version is a comment, so that the file can be given back as a configuration.
const HEADER: &str = "# The settings of an onnxfit run, format ";
/// Format 2 added keys, so settings of format 1 are read as they are.
const VERSION: u32 = 2;

/// How a setting may differ when a run is resumed. A setting with no such rule may not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnResume {
    /// Freely: the result does not depend on it.
    Free,
    /// With a warning that the result's bits will differ.
    ChangesBits,
    /// It is a limit, which may be raised or removed.
    MayRise,
}

/// Every setting of a run as it was resolved, for `config.toml` and the report.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    pub(crate) table: Table,
    rules: BTreeMap<String, OnResume>,
}

impl Settings {
    /// Settings of which none may change. The credentials of any URL among them are masked.
    pub fn new(table: Table) -> Self {
        Self { table: masked(table), rules: BTreeMap::new() }
    }

    /// Lets a resume change these top-level keys.
    pub fn allow(mut self, rule: OnResume, keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.rules.extend(keys.into_iter().map(|key| (key.into(), rule)));
        self
    }

    /// The settings of the run in `folder`, if it holds one. A resume should take its defaults from them.
    pub fn stored(folder: &Path) -> Result<Option<Table>> {
        let path = folder.join(CONFIG_FILE);
        if !path.is_file() {
            return Ok(None);
        }
        let bytes = std::fs::read(&path).map_err(Error::io("read", &path))?;
        let text = String::from_utf8(bytes).map_err(|error| Error::damaged(&path, error))?;
        let version = text.lines().find_map(|line| line.split_once(HEADER)?.1.trim().parse().ok());
        match version {
            None => Ok(None),
            Some(version) if version > VERSION => Err(Error::LaterFormat { path, version }),
            Some(_) => text.parse().map(Some).map_err(|error| Error::damaged(&path, error)),
        }
    }

    /// The settings on which the result depends, as text.
    pub(crate) fn binding(&self) -> impl Iterator<Item = (String, String)> {
        let binding = self.table.iter().filter(|(key, _)| self.rules.get(*key) != Some(&OnResume::Free));
        binding.map(|(key, value)| (format!("`{key}`"), value.to_string()))
    }

    pub(crate) fn to_text(&self) -> String {
        format!("{HEADER}{VERSION}\n{}", self.table)
    }

    /// Refuses every change from `stored` that no rule allows.
    pub(crate) fn check_resume(&self, stored: &Table, folder: &Path) -> Result<()> {
        // Release 0.1.0 stored URLs whole.
        let stored = masked(stored.clone());
        let (mut refused, mut warnings) = (Vec::new(), Vec::new());
        for key in stored.keys().chain(self.table.keys()).collect::<BTreeSet<_>>() {
            let (old, new) = (stored.get(key), self.table.get(key));
            if old == new {
                continue;
            }
            let show = |value: Option<&Value>| value.map_or("unset".to_owned(), Value::to_string);
            let change = format!("`{key}` was {} and is now {}", show(old), show(new));
            match self.rules.get(key) {
                Some(OnResume::Free) => {}
                Some(OnResume::ChangesBits) => warnings.push(change),
                Some(OnResume::MayRise) if limit(new) >= limit(old) => {}
                Some(OnResume::MayRise) if old.is_none() => {
                    refused.push(format!("{change}, but a limit cannot be added"))
                }
                Some(OnResume::MayRise) => refused.push(format!("{change}, but it may only be raised")),
                None => refused.push(change),
            }
        }
        if !refused.is_empty() {
            return Err(Error::SettingsChanged { folder: folder.to_owned(), changes: refused });
        }
        for change in warnings {
            tracing::warn!("{change}, so the result's bits will differ from an uninterrupted run's");
        }
        Ok(())
    }
}

fn masked(table: Table) -> Table {
    fn mask(value: Value) -> Value {
        match value {
            Value::String(text) => redact(&text).into_owned().into(),
            Value::Array(items) => Value::Array(items.into_iter().map(mask).collect()),
            Value::Table(table) => masked(table).into(),
            other => other,
        }
    }
    table.into_iter().map(|(key, value)| (key, mask(value))).collect()
}

fn limit(value: Option<&Value>) -> f64 {
    value
        .map_or(Some(f64::INFINITY), |value| value.as_float().or(value.as_integer().map(|n| n as f64)))
        .unwrap_or(f64::NAN)
}
