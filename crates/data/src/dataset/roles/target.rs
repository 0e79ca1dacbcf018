//! Chooses the target's columns.

use super::{Chooser, TARGET_NAMES, plain};
use crate::dataset::label_sets::PLURAL_NAMES;
use crate::dataset::{ColumnKind, Form};
use crate::{Error, Result, TARGET};

/// Names that are hardly ever an input's.
const OUTCOME_NAMES: [&str; 9] =
    ["classlabel", "classname", "groundtruth", "survived", "churn", "exited", "attrition", "diagnosis", "isfraud"];
/// Names that settle it only where the last column cannot be the target.
const LIKELY_NAMES: [&str; 6] = ["species", "activity", "sentiment", "price", "rating", "score"];
const CALENDAR_NAMES: [&str; 5] = ["year", "month", "date", "timestamp", "datetime"];
const FLAG_PREFIXES: [&str; 4] = ["label", "target", "class", "tag"];

impl Chooser<'_> {
    pub(super) fn targets(&self, inputs: &[usize]) -> Result<Vec<usize>> {
        let Some(given) = self.options.target.as_deref().filter(|_| self.form.has_names()) else {
            return Ok(self.default_targets(inputs));
        };
        let names: Vec<&str> = if self.finder.has(given) { vec![given] } else { given.split(',').collect() };
        let present = names.iter().filter(|name| self.options.labelled || self.finder.has(name));
        let targets: Vec<usize> = present.map(|name| self.finder.find(name)).collect::<Result<_>>()?;
        match targets.iter().find(|target| inputs.contains(target)) {
            Some(&both) => {
                Err(Error::Options(format!("`{}` is both an input and the target", self.columns[both].name)))
            }
            None => Ok(targets),
        }
    }

    fn default_targets(&self, inputs: &[usize]) -> Vec<usize> {
        let is_current = !self.options.is_first_edition;
        let is_free = |index: &usize| !inputs.contains(index);
        let named = |names: &[&str]| {
            let is_target = |index: &usize| is_free(index) && !(is_current && self.is_coordinate(*index));
            names.iter().find_map(|name| self.finder.find(name).ok().filter(is_target))
        };
        let can_guess = self.form.has_names() && self.columns.len() > 1 && self.options.labelled;
        if matches!(self.form, Form::Npz | Form::Npy) {
            // Any other name may be one of the model's inputs.
            let others = || named(&["y", "label", "labels"]).filter(|_| can_guess && is_current);
            return Vec::from_iter(named(&[TARGET]).or_else(others));
        }
        let free = || (0..self.columns.len()).filter(is_free);
        if !is_current || !can_guess {
            let last =
                || free().rfind(|&index| can_guess && self.is_usable(index)).inspect(|&last| self.announce(last));
            return Vec::from_iter(named(&TARGET_NAMES).or_else(last));
        }
        let declared = free().find(|&index| self.table.index().classes.contains_key(&self.columns[index].name));
        let is_declared =
            |index: &usize| declared.is_none() || self.table.index().classes.contains_key(&self.columns[*index].name);
        let plainest = named(&TARGET_NAMES[..3]).or(named(&TARGET_NAMES).filter(is_declared)).or(declared);
        if let Some(target) = plainest {
            return vec![target];
        }
        let usable = Vec::from_iter(free().filter(|&index| {
            let is_id =
                self.is_index(index) || (self.columns[index].kind == ColumnKind::Text && self.has_id_name(index));
            (self.is_usable(index) || self.evidence[index].has_names) && !is_id && !self.evidence[index].names_images()
        }));
        let flags = self.flags(&usable);
        if flags.len() > 1 {
            return flags;
        } else if let Some(target) = named(&OUTCOME_NAMES) {
            return vec![target];
        }
        let Some(&last) = usable.last() else { return Vec::new() };
        let seen = &self.evidence[last];
        let is_calendar = CALENDAR_NAMES.contains(&plain(&self.columns[last].name).as_str());
        let is_no_target = seen.holds_dates()
            || (self.is_coordinate(last - usize::from(last > 0 && self.is_named(last, &["z"]))) && usable.len() > 3);
        let is_text = seen.kind() == ColumnKind::Text && (seen.is_prose() || seen.is_unique());
        let is_doubtful = is_no_target || is_calendar || is_text || self.is_coordinate(last) || self.is_metadata(last);
        match named(&PLURAL_NAMES).or(named(&LIKELY_NAMES)).filter(|_| is_doubtful) {
            Some(target) => {
                tracing::info!("the target is `{}`, by its name; --target names another", self.columns[target].name);
                vec![target]
            }
            None if is_no_target || self.is_metadata(last) => Vec::new(),
            None => {
                self.announce(last);
                vec![last]
            }
        }
    }

    fn announce(&self, last: usize) {
        tracing::info!("the target is the last column, `{}`; --target names another", self.columns[last].name);
    }

    fn is_usable(&self, index: usize) -> bool {
        !matches!(self.columns[index].kind, ColumnKind::Empty | ColumnKind::Other | ColumnKind::Image)
    }

    /// Whether it is the `y` that follows an `x`, among other columns.
    fn is_coordinate(&self, index: usize) -> bool {
        let is_axis =
            |index: usize, name| self.is_named(index, &[name]) && self.columns[index].kind == ColumnKind::Number;
        self.columns.len() > 2 && index > 0 && is_axis(index, "y") && is_axis(index - 1, "x")
    }

    /// Whether it is an image's own size, which downloaders store beside it.
    fn is_metadata(&self, index: usize) -> bool {
        self.is_named(index, &["width", "height", "originalwidth", "originalheight"])
            && ["width", "height"].iter().all(|side| self.finder.has(side))
            && self.columns.iter().any(|column| column.kind == ColumnKind::Image)
    }

    /// The columns of 0 and 1 that stand for a class each: all that go with an image or a text, or the last few
    /// of a table if they are named like `label_cat`.
    fn flags(&self, usable: &[usize]) -> Vec<usize> {
        let is_flag = |index: &usize| self.evidence[*index].is_binary();
        let is_sample = |index: usize| {
            let seen = &self.evidence[index];
            seen.kind() == ColumnKind::Image || seen.names_images() || seen.is_prose() || self.is_named_text(index)
        };
        let has_measures = usable.iter().any(|index| !is_flag(index) && self.columns[*index].kind != ColumnKind::Text);
        if (0..self.columns.len()).any(is_sample) && !has_measures && usable.last().is_some_and(is_flag) {
            return usable.iter().copied().filter(is_flag).collect();
        }
        let has_prefix =
            |index: &usize| FLAG_PREFIXES.iter().any(|prefix| plain(&self.columns[*index].name).starts_with(prefix));
        let count = usable.iter().rev().take_while(|index| is_flag(index) && has_prefix(index)).count();
        usable[usable.len() - count..].into()
    }
}
