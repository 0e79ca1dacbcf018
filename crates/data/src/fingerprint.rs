//! A short account of a data set, kept with a saved position to notice changes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::redact;

/// A few named facts, such as a sample count and a checksum. A resume is refused if one of them differs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    /// A fact that release 0.1.0 did not store.
    pub(crate) const LISTED_IMAGES: &str = "the checksum of the listed images";

    /// Adds a fact. Its name is shown when it changes, without the credentials of any URL in it.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.insert(redact(&name.into()).into_owned(), value.to_string());
        self
    }

    /// One phrase for each fact that differs in `now`.
    pub(crate) fn changes(&self, now: &Self) -> Vec<String> {
        // Release 0.1.0 stored URLs whole.
        let old = self.0.iter().fold(Self::default(), |old, (name, value)| old.with(name, value));
        let names: BTreeSet<&String> = old.0.keys().chain(now.0.keys()).collect();
        let change = |name: &String| match (old.0.get(name), now.0.get(name)) {
            (Some(old), Some(new)) => (old != new).then(|| format!("{name} was {old} and is now {new}")),
            (Some(_), None) => Some(format!("{name} is gone")),
            (None, _) => (name != Self::LISTED_IMAGES).then(|| format!("{name} is new")),
        };
        names.into_iter().filter_map(change).collect()
    }
}
