//! Chooses the target's columns.

use super::{Chooser, TARGET_NAMES, plain};
use crate::dataset::describe::some_of;
use crate::dataset::evidence::Evidence;
use crate::dataset::label_sets::PLURAL_NAMES;
use crate::dataset::{ColumnKind, Consumer, Form};
use crate::{Error, Result, TARGET};

/// Names that are hardly ever an input's.
const OUTCOME_NAMES: [&str; 9] =
    ["classlabel", "classname", "groundtruth", "survived", "churn", "exited", "attrition", "diagnosis", "isfraud"];
/// Names of targets that inputs often have too.
const VAGUE_NAMES: [&str; 2] = ["class", "category"];
/// Names that settle it only where the last column cannot be the target.
const LIKELY_NAMES: [&str; 6] = ["species", "activity", "sentiment", "price", "rating", "score"];
const CALENDAR_NAMES: [&str; 5] = ["year", "month", "date", "timestamp", "datetime"];
const FLAG_PREFIXES: [&str; 4] = ["label", "target", "class", "tag"];

/// The first word of a name such as `label_cat`, `ClassA` or `tag1`, but not of `tagged`.
fn flag_prefix(name: &str) -> Option<&'static str> {
    FLAG_PREFIXES.into_iter().find(|prefix| {
        let Some((start, rest)) = name.split_at_checked(prefix.len()) else { return false };
        let is_capitals = !start.contains(char::is_lowercase);
        let goes_on = |c: char| c.is_lowercase() || (is_capitals && c.is_alphabetic());
        start.eq_ignore_ascii_case(prefix) && !rest.strip_prefix('s').unwrap_or(rest).starts_with(goes_on)
    })
}

impl Chooser<'_> {
    pub(super) fn targets(&self, inputs: &[usize]) -> Result<Vec<usize>> {
        let Some(given) = self.options.target.as_deref().filter(|_| self.form.has_names()) else {
            // A column that is called the target stays that, so that no other takes its place unnoticed.
            let aside = self.split_columns().into_iter().filter(|&index| !self.is_named(index, &TARGET_NAMES[..4]));
            return self.default_targets(&Vec::from_iter(inputs.iter().copied().chain(aside)));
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

    fn default_targets(&self, inputs: &[usize]) -> Result<Vec<usize>> {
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
            return Ok(Vec::from_iter(named(&[TARGET]).or_else(others).or_else(|| self.spare_array().filter(is_free))));
        }
        let others = self.others(inputs);
        let free = || others.iter().copied();
        if !is_current || !can_guess {
            let last =
                || free().rfind(|&index| can_guess && self.is_usable(index)).inspect(|&last| self.announce(last));
            return Ok(Vec::from_iter(named(&TARGET_NAMES).or_else(last)));
        }
        let declared = free().find(|&index| self.table.index().classes.contains_key(&self.columns[index].name));
        let is_declared =
            |index: &usize| declared.is_none() || self.table.index().classes.contains_key(&self.columns[*index].name);
        let plain_name = named(&TARGET_NAMES).filter(is_declared);
        let is_sure = declared.is_some() || !self.form.is_table();
        if let Some(target) = named(&TARGET_NAMES[..3]).or(plain_name.or(declared).filter(|_| is_sure)) {
            return Ok(vec![target]);
        }
        let usable = Vec::from_iter(free().filter(|&index| {
            // A set with one sample of each known class has codes for labels.
            let are_codes =
                self.evidence[index].holds_codes() && !self.evidence[index].holds_some(&self.options.classes);
            let is_id = are_codes
                || self.is_index(index)
                || (self.columns[index].kind == ColumnKind::Text && self.has_id_name(index));
            (self.is_usable(index) || self.evidence[index].has_names) && !is_id && !self.evidence[index].names_images()
        }));
        let unnumbered = Vec::from_iter(usable.iter().copied().filter(|&index| !self.may_be_index(index)));
        let mut flags = self.flags(&unnumbered, Evidence::is_binary);
        if flags.is_empty() && !self.options.is_before_third_edition {
            flags = self.flags(&unnumbered, Evidence::is_binary_with_mark);
            // Rows with no label have the mark in every column. Other columns of -1 may as well be inputs.
            if !flags.is_sorted_by(|&a, &b| self.evidence[a].marks() == self.evidence[b].marks()) {
                flags.clear();
            }
        }
        let candidates = TARGET_NAMES.iter().chain(&OUTCOME_NAMES).filter_map(|name| named(&[name]));
        let candidates = Vec::from_iter(candidates);
        if plain_name.is_none() && flags.len() > 1 && !flags.iter().any(|flag| candidates.contains(flag)) {
            tracing::warn!(
                "the targets are {}, which each hold a yes or a no; --target names others",
                self.listed(&flags)
            );
            return Ok(flags);
        } else if !candidates.is_empty() {
            return Ok(vec![self.settle(candidates, usable.last().copied())?]);
        }
        let Some(&last) = usable.last() else { return Ok(Vec::new()) };
        let seen = &self.evidence[last];
        let is_calendar = CALENDAR_NAMES.contains(&plain(&self.columns[last].name).as_str());
        let is_no_target = seen.holds_dates()
            || (self.is_coordinate(last - usize::from(last > 0 && self.is_named(last, &["z"]))) && usable.len() > 3);
        let is_text = seen.kind() == ColumnKind::Text && (seen.is_prose() || seen.is_unique());
        let may_be_index = self.may_be_index(last) && !seen.is_shuffled;
        let is_doubtful = is_no_target
            || may_be_index
            || is_calendar
            || is_text
            || self.is_coordinate(last)
            || self.is_metadata(last);
        match named(&PLURAL_NAMES).or(named(&LIKELY_NAMES)).filter(|_| is_doubtful) {
            Some(target) => {
                self.announce_name(target);
                Ok(vec![target])
            }
            None if is_no_target || self.is_metadata(last) => Ok(Vec::new()),
            None if seen.is_prose() && self.labels_text(&usable) => {
                self.announce(usable[0]);
                Ok(vec![usable[0]])
            }
            None if may_be_index => {
                let name = &self.columns[last].name;
                let cause = format_args!("the last column, `{name}`, numbers the rows; name the target with --target");
                Err(Error::input(self.table.name(), cause))
            }
            None => {
                self.announce(last);
                Ok(vec![last])
            }
        }
    }

    /// An array that is called `targets`, or the second of `np.savez(file, x, y)`, unless the model may read it.
    fn spare_array(&self) -> Option<usize> {
        let (inputs, is_pair) = (&self.options.model_inputs, self.table.columns() == ["arr_0", "arr_1"]);
        let name = if is_pair && inputs.len() < 2 { "arr_1" } else { "targets" };
        let is_spare = |&index: &usize| !inputs.contains(&self.columns[index].name);
        let may_guess = self.options.labelled && !self.options.is_before_third_edition && self.columns.len() > 1;
        self.finder.find(name).ok().filter(is_spare).filter(|_| may_guess)
    }

    /// Whether these are a column of classes and then one of free text, as many data sets of texts are laid out.
    fn labels_text(&self, usable: &[usize]) -> bool {
        let &[first, last] = usable else { return false };
        let seen = &self.evidence[first];
        let is_for_text = self.options.consumer != Consumer::Row && !self.options.is_before_third_edition;
        is_for_text
            && self.evidence[last].is_unique()
            && !self.evidence[last].holds_some(&self.options.classes)
            && !seen.holds_dates()
            && (seen.holds_categories() || seen.is_whole())
            && seen.has_repeats()
    }

    /// Chooses among columns that are named like targets, the likeliest first. It is that one if it is also the `last`,
    /// or has no rival. Otherwise only the known classes can tell.
    fn settle(&self, mut candidates: Vec<usize>, last: Option<usize>) -> Result<usize> {
        let first = candidates[0];
        if Some(first) == last {
            return Ok(first);
        } else if self.is_named(first, &VAGUE_NAMES) {
            candidates.extend(last.filter(|&last| self.is_named(last, &LIKELY_NAMES)));
        } else {
            candidates.retain(|&index| !self.is_named(index, &VAGUE_NAMES));
        }
        let known = candidates.iter().filter(|&&index| self.evidence[index].holds_exactly(&self.options.classes));
        let target = match (&candidates[..], &Vec::from_iter(known.copied())[..]) {
            (&[only], _) | (_, &[only]) => only,
            _ => {
                let cause = format!("{} could each be the target; name it with --target", self.listed(&candidates));
                return Err(Error::input(self.table.name(), cause));
            }
        };
        self.announce_name(target);
        Ok(target)
    }

    fn listed(&self, indices: &[usize]) -> String {
        some_of(indices.iter().map(|&index| format!("`{}`", self.columns[index].name)))
    }

    fn announce_name(&self, target: usize) {
        tracing::info!("the target is `{}`, by its name; --target names another", self.columns[target].name);
    }

    fn announce(&self, last: usize) {
        let name = &self.columns[last].name;
        if last + 1 == self.columns.len() {
            tracing::info!("the target is the last column, `{name}`; --target names another");
        } else {
            tracing::info!("the target is `{name}`, since no later column can be; --target names another");
        }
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
    fn flags(&self, usable: &[usize], holds_flags: fn(&Evidence) -> bool) -> Vec<usize> {
        let is_flag = |index: &usize| holds_flags(&self.evidence[*index]);
        let is_sample = |index: usize| {
            let seen = &self.evidence[index];
            let is_name = ["name", "address"].iter().any(|word| plain(&self.columns[index].name).ends_with(word));
            // A model that takes a row reads no text, so the flags are all that it could read.
            let is_text =
                self.options.consumer != Consumer::Row && !is_name && (seen.is_prose() || self.is_named_text(index));
            seen.kind() == ColumnKind::Image || seen.names_images() || is_text
        };
        let has_measures = usable.iter().any(|index| !is_flag(index) && self.columns[*index].kind != ColumnKind::Text);
        if (0..self.columns.len()).any(is_sample) && !has_measures && usable.last().is_some_and(is_flag) {
            return usable.iter().copied().filter(is_flag).collect();
        }
        let prefix = |index: &usize| flag_prefix(&self.columns[*index].name);
        let Some(shared) = usable.last().and_then(prefix) else { return Vec::new() };
        let count = usable.iter().rev().take_while(|index| is_flag(index) && prefix(index) == Some(shared)).count();
        usable[usable.len() - count..].into()
    }
}
