//! The rules by which a run reads its model and chooses what no option says.
//!
//! A checkpoint holds weights, and a resume builds the rest of the run again. So when a release changes a repair, a head
//! or a default that `config.toml` does not spell out, it does so for a new edition, and older runs keep theirs.

use onnxfit_repair::RepairKind;
use toml::{Table, Value};

use super::EvalOptions;

/// The key in a run's `config.toml`. Runs of the first edition have none.
pub(super) const KEY: &str = "edition";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Edition {
    First = 1,
    #[default]
    Second = 2,
}

impl Edition {
    /// The edition of the run with these settings.
    pub(super) fn of(settings: &Table) -> Result<Self, String> {
        match settings.get(KEY) {
            None => Ok(Self::First),
            Some(Value::Integer(2)) => Ok(Self::Second),
            Some(other) => Err(format!("its `{KEY}` is {other}, which needs a later onnxfit")),
        }
    }

    pub(super) fn record(self, settings: &mut Table) {
        if self > Self::First {
            settings.insert(KEY.into(), (self as i64).into());
        }
    }
}

impl EvalOptions {
    /// The repairs that the user turned off, and those that the run's edition did not have.
    pub(crate) fn repairs_left_out(&self) -> Vec<RepairKind> {
        let later = RepairKind::SINCE_SECOND_EDITION.iter().filter(|_| self.edition == Edition::First);
        self.skipped_repairs().iter().chain(later).copied().collect()
    }
}
