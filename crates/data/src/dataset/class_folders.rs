//! Decides which folders of images are classes, and says why each of the others is left out.

use std::collections::{BTreeMap, BTreeSet};

use super::describe::some_of;
use super::discover::{split_of_word, unwrap_folders};
use super::{LeftOut, OpenOptions, Split, mask_files};
use crate::source::Entry;
use crate::{Error, Result};

/// These say only that a folder holds images.
const PLAIN_WORDS: [&str; 8] = ["images", "image", "imgs", "img", "jpegimages", "data", "dataset", "set"];
const UNLABELLED_NAMES: [&str; 9] =
    ["unlabeled", "unlabelled", "unannotated", "unsorted", "unsup", "unsupervised", "nolabel", "nolabels", "tolabel"];
const MASKS: &str = "masks, which only the task `semantic` trains on";
const LONE_PART: &str = "named as a part, with no `train` beside it";

pub(super) fn words(name: &str) -> Vec<String> {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// A folder's name without the words that say nothing.
fn gist(name: &str) -> String {
    words(name).into_iter().filter(|word| !PLAIN_WORDS.contains(&&**word)).collect()
}

/// The part that a folder such as `train`, `seg_test` or `Validation Images` holds.
pub(super) fn part_of(folder: &str) -> Option<Split> {
    split_of_word(&gist(folder.trim_start_matches("seg_")))
}

/// The names of the folders that hold images and could be classes, if there are several.
pub(super) fn likely_classes(entries: &[Entry]) -> BTreeSet<&str> {
    let images = entries.iter().filter(|entry| crate::images::is_image_name(&entry.path));
    let mut folders = BTreeSet::from_iter(images.filter_map(|entry| entry.path.rsplit('/').nth(1)));
    folders.retain(|folder| !is_plain(folder));
    if folders.len() > 1 { folders } else { BTreeSet::new() }
}

/// Whether a folder's name says only that it holds images, or which part they are.
pub(super) fn is_plain(folder: &str) -> bool {
    gist(folder).is_empty() || part_of(folder).is_some()
}

fn top(entry: &Entry) -> Option<&str> {
    entry.path.split_once('/').map(|(top, _)| top)
}

/// The path by which the user knows the first `len` bytes of the entry's.
fn shown(entry: &Entry, len: usize) -> &str {
    let name = entry.blob.name();
    name.get(..(name.len() + len).saturating_sub(entry.path.len())).unwrap_or(name).trim_end_matches(['/', '\\'])
}

/// The top folders of these files; for files in none, the folder that holds them.
pub(super) fn folders_of(entries: &[Entry], reason: &'static str) -> Vec<LeftOut> {
    let name = |entry| match top(entry) {
        Some(top) => shown(entry, top.len()).to_owned(),
        None => format!("{}/*", shown(entry, 0)),
    };
    BTreeSet::from_iter(entries.iter().map(name)).into_iter().map(|name| LeftOut { name, reason }).collect()
}

/// Takes a data set's parts in order, the training part first.
#[derive(Default)]
pub(super) struct ClassFolders {
    /// The training part's, in lower case.
    classes: BTreeSet<String>,
    /// Whether the classes lie one folder further down.
    are_nested: bool,
    pub left_out: Vec<LeftOut>,
}

impl ClassFolders {
    /// The part's samples. Each path then starts with its class, or has no folder if there are no classes.
    pub fn samples(
        &mut self,
        name: &str,
        split: Split,
        mut entries: Vec<Entry>,
        options: &OpenOptions,
    ) -> Result<Vec<Entry>> {
        if !entries.first().and_then(top).is_some_and(|top| self.has(top)) {
            unwrap_folders(&mut entries);
        }
        if let Some((images, masks)) = mask_files::folders(&entries, options).filter(|_| split == Split::Train) {
            let cause = format_args!(
                "`{masks}` holds the masks of `{images}`, so they are no classes; the task `semantic` trains on \
                 masks that are named as their images are"
            );
            return Err(Error::input(name, cause));
        }
        let mut is_mask = mask_files::within_classes(&entries).into_iter();
        let masks = Vec::from_iter(entries.extract_if(.., |_| is_mask.next() == Some(true)));
        if let Some(first) = masks.first() {
            let name = format!("{} files such as {}", masks.len(), first.blob.name());
            self.leave_out(vec![LeftOut { name, reason: MASKS }]);
        }

        let known = Known::new(options);
        if split == Split::Train && !options.is_before_third_edition {
            self.are_nested = has_nested_classes(name, &entries, &known)?;
        }
        for entry in entries.iter_mut().filter(|entry| self.are_nested && entry.path.matches('/').count() > 1) {
            entry.path.drain(..=entry.path.find('/').unwrap_or(0));
        }

        let folders = BTreeSet::from_iter(entries.iter().filter_map(top).map(String::from));
        let is_plain = folders.len() <= 1 && folders.iter().all(|folder| gist(folder).is_empty());
        if if split == Split::Train { is_plain } else { self.classes.is_empty() } {
            entries.iter_mut().for_each(|entry| entry.path = entry.file_name().into());
            return Ok(entries);
        } else if split == Split::Train && !masks.is_empty() && folders.len() > 1 && folders.len() == entries.len() {
            return Err(Error::input(name, format_args!("each folder holds one image and its {MASKS}")));
        }
        let reasons = match split {
            Split::Train => in_training(name, &folders, &known)?,
            _ => self.in_scoring(&folders),
        };
        if split == Split::Train && !options.is_before_third_edition {
            check_parts(name, &entries, &reasons, &known)?;
        }
        let mut unused = BTreeMap::<_, Vec<_>>::new();
        for entry in std::mem::take(&mut entries) {
            match top(&entry).map_or(Some("not in a class's folder"), |top| reasons.get(top).copied()) {
                Some(reason) => unused.entry(reason).or_default().push(entry),
                None => entries.push(entry),
            }
        }
        unused.into_iter().for_each(|(reason, files)| self.leave_out(folders_of(&files, reason)));
        if split == Split::Train {
            self.classes = entries.iter().filter_map(top).map(folded).collect();
        }
        Ok(entries)
    }

    fn has(&self, folder: &str) -> bool {
        self.classes.contains(&folded(folder))
    }

    fn leave_out(&mut self, unused: Vec<LeftOut>) {
        tracing::warn!("left out {}", some_of(&unused));
        self.left_out.extend(unused);
    }

    /// Why folders of a validation or a test part are no classes.
    fn in_scoring<'a>(&self, folders: &'a BTreeSet<String>) -> BTreeMap<&'a str, &'static str> {
        let has_classes = folders.iter().any(|folder| self.has(folder));
        let is_unlabelled = |folder: &&String| {
            let gist = gist(folder);
            let is_vague = ["", "unknown"].contains(&&*gist) || UNLABELLED_NAMES.contains(&&*gist);
            !self.has(folder) && (!has_classes || is_vague || part_of(folder).is_some())
        };
        folders.iter().filter(is_unlabelled).map(|folder| (&**folder, "no class of the training part")).collect()
    }
}

fn folded(folder: &str) -> String {
    crate::composed(folder).to_lowercase()
}

/// The classes that the user or the model gives, in lower case.
struct Known(BTreeSet<String>);

impl Known {
    fn new(options: &OpenOptions) -> Self {
        Self(options.classes.iter().filter(|_| !options.is_before_third_edition).map(|name| folded(name)).collect())
    }

    fn has(&self, folder: &str) -> bool {
        self.0.contains(&folded(folder))
    }
}

/// The folders within each top folder. A file that lies in none counts as `""`.
fn subfolders(entries: &[Entry]) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut inner = BTreeMap::<_, BTreeSet<_>>::new();
    for (top, rest) in entries.iter().filter_map(|entry| entry.path.split_once('/')) {
        inner.entry(top).or_default().insert(rest.split_once('/').map_or("", |(folder, _)| folder));
    }
    inner
}

/// Where the top folders all hold folders of the same names, either level may be the classes.
fn has_nested_classes(name: &str, entries: &[Entry], known: &Known) -> Result<bool> {
    let inner = subfolders(entries);
    let is_shared = |folder: &&str| !is_plain(folder) && inner.values().all(|own| own.contains(folder));
    let shared = Vec::from_iter(inner.values().take(1).flatten().copied().filter(is_shared));
    if inner.len() < 2 || shared.len() < 2 || inner.keys().all(|top| known.has(top)) {
        return Ok(false);
    } else if shared.iter().all(|folder| known.has(folder)) {
        return Ok(true);
    }
    let (tops, shared) = (some_of(inner.keys()), some_of(shared));
    let cause =
        format_args!("the classes could be {tops}, or the folders within them, {shared}; list them in --labels");
    Err(Error::input(name, cause))
}

/// Refuses to leave out a folder such as `test` or `dev` if only its name says that it is no class.
fn check_parts(name: &str, entries: &[Entry], reasons: &BTreeMap<&str, &str>, known: &Known) -> Result<()> {
    let inner = subfolders(entries);
    let classes = Vec::from_iter(inner.keys().copied().filter(|top| !reasons.contains_key(top)));
    let is_settled = classes.iter().all(|class| known.has(class));
    let is_open = |folder: &str| {
        let is_one_word = folder.chars().all(char::is_alphabetic);
        is_one_word && !inner[folder].iter().any(|own| classes.contains(own))
    };
    match reasons.iter().find(|(folder, reason)| **reason == LONE_PART && !is_settled && is_open(folder)) {
        Some((folder, _)) => Err(Error::input(
            name,
            format_args!(
                "`{folder}` could be a class beside {}, or a part with no labels; list the classes in --labels",
                some_of(classes)
            ),
        )),
        None => Ok(()),
    }
}

/// Why folders of the training part are no classes.
fn in_training<'a>(
    name: &str,
    folders: &'a BTreeSet<String>,
    known: &Known,
) -> Result<BTreeMap<&'a str, &'static str>> {
    let parts = Vec::from_iter(folders.iter().filter(|folder| !known.has(folder)).filter_map(|folder| part_of(folder)));
    if parts.len() > 1 && (parts.len() == folders.len() || parts.contains(&Split::Train)) {
        let cause = format!(
            "its folders {} are parts and no classes; it needs a `train` with a folder for each class, or a table \
             that labels the images",
            some_of(folders.iter().filter(|folder| part_of(folder).is_some()))
        );
        return Err(Error::input(name, cause));
    }
    let has = |names: &[&str]| folders.iter().any(|folder| names.contains(&&*gist(folder)));
    let (has_invalid, has_control) = (has(&["invalid", "notvalid", "nonvalid"]), has(&["control"]));
    let reason = |folder: &str| match &*folded(folder) {
        _ if known.has(folder) => None,
        // These are words of their own, too.
        "train" => None,
        "valid" if has_invalid => None,
        "test" if has_control => None,
        _ if part_of(folder).is_some() && folders.len() > 1 => Some(LONE_PART),
        _ => UNLABELLED_NAMES.contains(&&*gist(folder)).then_some("unlabelled"),
    };
    Ok(folders.iter().filter_map(|folder| Some((&**folder, reason(folder)?))).collect())
}
