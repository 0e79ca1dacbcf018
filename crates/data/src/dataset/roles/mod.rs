//! Decides which columns are the input and which the target.

mod input;
mod language;
mod refusals;
mod target;
mod text_or_row;

use std::collections::HashMap;
use std::sync::OnceLock;

pub use language::TextUse;

use super::describe::some_of;
use super::evidence::{Evidence, survey};
use super::features::FeatureKind;
use super::{Column, ColumnKind, Consumer, Form, Input, LeftOut, OpenOptions, TargetKind};
use crate::format::Table;
use crate::{Error, Result};

const TARGET_NAMES: [&str; 9] = ["target", "label", "labels", "class", "cls", "y", "category", "intent", "outcome"];
const TEXT_NAMES: [&str; 6] = ["text", "sentence", "review", "content", "message", "txt"];
const ROW_NUMBER_NAMES: [&str; 6] = ["", "id", "idx", "index", "unnamed:0", "indexlevel0"];

/// A name without its letter case, spaces and underscores.
pub(super) fn plain(name: &str) -> String {
    name.chars().filter(|&c| !c.is_whitespace() && c != '_').flat_map(char::to_lowercase).collect()
}

/// Finds columns by name: exactly, or else whatever the letter case and spaces. It may be asked once for each column,
/// so no answer takes a pass over them all.
pub(super) struct Finder<'a> {
    table: &'a dyn Table,
    by_name: HashMap<&'a str, Vec<usize>>,
    by_plain_name: HashMap<String, Vec<usize>>,
    /// The names, for a message.
    listed: OnceLock<String>,
}

impl<'a> Finder<'a> {
    pub fn new(table: &'a dyn Table) -> Self {
        let (mut by_name, mut by_plain_name) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, name) in table.columns().iter().enumerate() {
            by_name.entry(name.as_str()).or_default().push(index);
            by_plain_name.entry(plain(name)).or_default().push(index);
        }
        Self { table, by_name, by_plain_name, listed: OnceLock::new() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_plain_name.contains_key(&plain(name))
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let list = || some_of(self.table.columns().iter().map(|name| format!("`{name}`")));
        let alike = self.by_plain_name.get(&plain(name)).map(Vec::as_slice).unwrap_or_default();
        let exact = self.by_name.get(name).map(Vec::as_slice).unwrap_or_default();
        let cause = match (exact, alike) {
            (&[index], _) | (_, &[index]) => return Ok(index),
            (_, []) => format!("it has no `{name}`; it has {}", self.listed.get_or_init(list)),
            _ => format!("{} columns are named `{name}`; rename all but one", alike.len()),
        };
        Err(Error::input(self.table.name(), cause))
    }
}

/// The column that names image files, if those are the table's input. Beside numbers or a column that is named like
/// text, the options must say so. In a given folder, the names need no extension.
pub(super) fn image_names(table: &dyn Table, form: Form, options: &OpenOptions) -> Result<Option<String>> {
    if !form.is_table() || options.text.is_some() || options.columns.len() > 1 {
        return Ok(None);
    }
    let chooser = Chooser::new(table, form, options)?;
    let evidence = &chooser.evidence;
    let mut columns = table.columns().iter().zip(evidence);
    if let Some((name, _)) =
        columns.find(|(name, seen)| seen.names_images() && table.index().file_columns.contains(name))
    {
        return Ok(Some(name.clone()));
    } else if evidence.iter().any(|seen| seen.kind() == ColumnKind::Image) {
        return Ok(None);
    }
    let is_one_of = |name: &str, names: &[&str]| names.iter().any(|other| plain(other) == plain(name));
    let has_extension = Evidence::names_images;
    let mut free = Vec::from_iter(table.columns().iter().zip(evidence).skip(table.partitions()));
    free.retain(|(name, _)| !options.group.iter().chain(&options.time).any(|own| plain(own) == plain(name)));
    let is_current = !options.is_first_edition;
    let is_index = |name: &str| {
        chooser.finder.find(name).is_ok_and(|index| chooser.is_index(index) || chooser.may_be_index(index))
    };
    let others = || free.iter().filter(|(name, seen)| !has_extension(seen) && !is_index(name));
    let are_flags =
        is_current && options.target.is_none() && others().count() > 1 && others().all(|(_, seen)| seen.is_binary());
    let targets = options.target.as_ref().map_or(TARGET_NAMES.into(), |given| Vec::from_iter(given.split(',')));
    if let [given] = &options.columns[..] {
        free.retain(|(name, _)| is_one_of(name, &[given]));
    } else if free.iter().any(|(name, _)| is_one_of(name, &targets)) {
        free.retain(|(name, _)| !is_one_of(name, &targets));
    } else if are_flags {
        free.retain(|(_, seen)| !seen.is_binary());
    } else if let Some(last) = free.iter().rposition(|(_, seen)| !has_extension(seen)).filter(|_| options.labelled) {
        free.remove(last);
    }
    free.retain(|(name, seen)| !name.is_empty() && seen.kind() != ColumnKind::Empty);
    let is_rival = |(name, seen): &(&String, &Evidence)| match seen.kind() {
        ColumnKind::Text => is_one_of(name, &TEXT_NAMES) && !has_extension(seen),
        _ => !is_one_of(name, &ROW_NUMBER_NAMES) && !is_index(name),
    };
    match (free.iter().find(|(_, seen)| has_extension(seen)), &free[..]) {
        (Some((name, _)), _) if options.images.is_some() || options.labels_images || !free.iter().any(is_rival) => {
            Ok(Some((*name).clone()))
        }
        _ if options.images.is_none() => Ok(None),
        (_, [(only, _)]) => Ok(Some((*only).clone())),
        _ => Err(Error::input(table.name(), "no column plainly names the images; choose one with --columns")),
    }
}

/// The column that names images, and one that labels them. Unless the table `is_for_labels`, that must be named so.
pub(super) fn image_and_label(
    table: &dyn Table,
    form: Form,
    is_for_labels: bool,
    options: &OpenOptions,
) -> Result<Option<[usize; 2]>> {
    let chooser = Chooser::new(table, form, options)?;
    let image = chooser.evidence.iter().position(Evidence::names_images);
    let names = options.target.as_ref().map_or(TARGET_NAMES.into(), |given| Vec::from_iter(given.split(',')));
    let named = names.iter().find_map(|name| chooser.finder.find(name).ok());
    let holds_labels = |&index: &usize| {
        let seen = &chooser.evidence[index];
        let are_names = seen.holds_categories() && !seen.is_prose() && !seen.is_unique() && !seen.holds_dates();
        Some(index) != image && (are_names || seen.is_binary() || seen.has_names)
    };
    let last = (0..chooser.columns.len()).rfind(|index| !chooser.split_columns().contains(index));
    let last = last.filter(|_| is_for_labels && options.target.is_none());
    Ok(image.zip(named.or(last.filter(holds_labels))).map(<[usize; 2]>::from))
}

pub(super) struct Roles {
    pub columns: Vec<Column>,
    pub input: Input,
    pub targets: Vec<Column>,
    /// What the target is, if it is neither classes nor numbers.
    pub target_kind: Option<TargetKind>,
    /// What each column of the input holds, if they are to be encoded.
    pub features: Vec<FeatureKind>,
    pub left_out: Vec<LeftOut>,
    /// Whether the target lists entities by their characters in the input.
    pub has_spans: bool,
    /// The columns that list texts, of which the first is read.
    pub text_lists: Vec<String>,
}

pub(super) fn assign(table: &dyn Table, form: Form, options: &OpenOptions) -> Result<Roles> {
    let chooser = Chooser::new(table, form, options)?;
    let given = chooser.given_inputs()?;
    let (language, is_given) = (chooser.language(&given)?, !given.is_empty());
    let targets = language.as_ref().map_or_else(|| chooser.targets(&given), |layout| Ok(layout.targets.clone()))?;
    if let Some(both) = chooser.split_columns().into_iter().find(|column| targets.contains(column)) {
        let option = if Some(both) == chooser.group { "--group" } else { "--time" };
        return Err(Error::Options(format!(
            "`{}` is the target, so it cannot be {option} too",
            chooser.columns[both].name
        )));
    }
    let inputs = match &language {
        Some(layout) => layout.inputs.clone(),
        None if is_given => given,
        None => chooser.default_inputs(&[&targets[..], chooser.group.as_slice()].concat()),
    };
    let input = language.as_ref().map_or_else(|| chooser.input(&inputs), |layout| Ok(layout.input(&chooser)))?;
    let target_kind = language.as_ref().and_then(|layout| layout.kind);
    if let ([target], None, Some(_)) = (&targets[..], target_kind, input.text())
        && options.labelled
        && !options.is_before_third_edition
    {
        chooser.check_lists_labels(*target)?;
    }
    let text_lists = language.as_ref().map_or(Vec::new(), |layout| layout.text_lists(&chooser));
    if !text_lists.is_empty() {
        tracing::info!("{}: of each list in `{}`, the first text is read", table.name(), text_lists.join("` and `"));
    }
    let has_spans = options.labelled
        && target_kind == Some(TargetKind::Tags)
        && targets.iter().any(|&target| chooser.evidence[target].lists_entities());
    let unused = if form.has_names() { chooser.others(&[&inputs[..], &targets].concat()) } else { Vec::new() };
    if !is_given && language.is_none() {
        chooser.check_lone_text(&input, &unused)?;
    }
    let left_out = Vec::from_iter(unused.into_iter().map(|index| LeftOut {
        name: chooser.columns[index].name.clone(),
        reason: chooser.reason_to_leave_out(index, &input, is_given),
    }));
    if !is_given && left_out.iter().any(|column| !column.name.is_empty() && column.reason != LeftOut::GROUPS) {
        tracing::warn!("{}: left out {}; --columns chooses", table.name(), some_of(&left_out));
    }
    let targets = targets.iter().filter(|_| options.labelled).map(|&index| chooser.columns[index].clone()).collect();
    let features = chooser.features(&inputs, &input);
    if options.consumer == Consumer::Unknown {
        chooser.check_cells(&inputs, &features)?;
    }
    Ok(Roles { features, columns: chooser.columns, input, targets, target_kind, left_out, has_spans, text_lists })
}

struct Chooser<'a> {
    table: &'a dyn Table,
    form: Form,
    options: &'a OpenOptions,
    finder: Finder<'a>,
    columns: Vec<Column>,
    evidence: Vec<Evidence>,
    rows: usize,
    group: Option<usize>,
    time: Option<usize>,
}

impl<'a> Chooser<'a> {
    fn new(table: &'a dyn Table, form: Form, options: &'a OpenOptions) -> Result<Self> {
        let mut evidence = survey(table, form, options.is_first_edition)?;
        // A decoder may be taught to write entities out.
        let answers = table.columns().iter().zip(&mut evidence).filter(|(name, _)| language::names_answer(name));
        answers.for_each(|(_, seen)| seen.spans = 0);
        let named = table.columns().iter().zip(&evidence);
        let columns = named.map(|(name, evidence)| Column { name: name.clone(), kind: evidence.kind() }).collect();
        let rows = table.blocks().iter().map(|span| span.rows).sum();
        let finder = Finder::new(table);
        let find = |name: &Option<String>| finder.find(name.as_ref().filter(|_| form.has_names())?).ok();
        let (group, time) = (find(&options.group), find(&options.time));
        Ok(Self { table, form, options, finder, columns, evidence, rows, group, time })
    }

    /// The columns that are not `taken`, in order.
    fn others(&self, taken: &[usize]) -> Vec<usize> {
        let mut is_taken = vec![false; self.columns.len()];
        taken.iter().for_each(|&index| is_taken[index] = true);
        (0..is_taken.len()).filter(|&index| !is_taken[index]).collect()
    }

    /// The columns by which a part will be held out.
    fn split_columns(&self) -> Vec<usize> {
        self.group.into_iter().chain(self.time).collect()
    }

    fn is_named(&self, index: usize, names: &[&str]) -> bool {
        names.contains(&plain(&self.columns[index].name).as_str())
    }

    fn given_inputs(&self) -> Result<Vec<usize>> {
        let names = match self.options.text.as_deref() {
            Some(name) if self.finder.has(name) => vec![name],
            Some(names) => names.split(',').collect(),
            None => self.options.columns.iter().map(String::as_str).collect(),
        };
        names.into_iter().filter(|_| self.form.has_names()).map(|name| self.finder.find(name)).collect()
    }
}
