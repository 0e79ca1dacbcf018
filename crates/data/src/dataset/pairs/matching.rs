//! Pairs each image with its target, by their names alone.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::names::{self, Role, Vocabulary};
use crate::Split;
use crate::dataset::class_folders::{is_plain, words};
use crate::dataset::files::stem;
use crate::source::Entry;

/// An image's file, and what its path says.
pub(super) struct File<'a> {
    pub entry: &'a Entry,
    pub split: Option<Split>,
    pub role: Option<Role>,
    /// Whether only its own name or its format, and not its folder, tells it from the other of its pair.
    pub has_sibling: bool,
    /// The words of its name that say which sample it belongs to.
    pub key: String,
    /// The same for its folder.
    pub place: String,
    tag: String,
}

impl File<'_> {
    pub fn folder(&self) -> &str {
        folder_of(self.entry)
    }

    /// Whether its folder is called one of images, or by nothing but its part.
    pub fn is_called_input(&self) -> bool {
        matches!(self.role, Some(Role::Input | Role::Degraded))
            || (!self.has_sibling && is_plain(self.folder().rsplit('/').next().unwrap_or_default()))
    }

    /// Whether its own name calls it a target.
    pub fn is_tagged(&self) -> bool {
        Vocabulary { has_qualities: true, given: Vec::new() }.role_of(&self.tag).is_some_and(Role::is_target)
    }

    fn description(&self) -> String {
        format!("{} {}", self.folder(), self.tag)
    }
}

fn folder_of(entry: &Entry) -> &str {
    entry.path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// Of two files that differ only in their format, the higher is the mask.
fn format_rank(entry: &Entry) -> u8 {
    match &*entry.extension() {
        "png" => 3,
        "gif" | "bmp" | "pgm" => 2,
        "tif" | "tiff" => 1,
        _ => 0,
    }
}

/// Whether a sample of the paths shows any sign of pairs. Most data has none, and need not be read through.
pub(super) fn may_be_paired(entries: &[Entry], vocabulary: &Vocabulary) -> bool {
    const SAMPLED: usize = 2000;
    let is_named = |entry: &Entry| {
        let roles =
            [vocabulary.role_of_folder(folder_of(entry)), vocabulary.role_of(&vocabulary.parse(stem(&entry.path)).1)];
        roles.iter().any(|&role| role > Some(Role::Input))
    };
    let are_twins =
        |two: &[Entry]| folder_of(&two[0]) == folder_of(&two[1]) && stem(&two[0].path) == stem(&two[1].path);
    let mut neighbours = entries.windows(3.min(entries.len())).step_by(entries.len().div_ceil(SAMPLED));
    neighbours.any(|three| three.iter().any(is_named) || three.windows(2).any(are_twins))
}

/// Reads the paths of all the images.
pub(super) fn files<'a>(entries: &'a [Entry], vocabulary: &Vocabulary) -> Vec<File<'a>> {
    let mut folders = BTreeMap::<&str, Vec<&Entry>>::new();
    entries.iter().for_each(|entry| folders.entry(folder_of(entry)).or_default().push(entry));
    let mut files = Vec::with_capacity(entries.len());
    for (folder, entries) in folders {
        let (own_role, place) = (vocabulary.role_of_folder(folder), vocabulary.place(folder));
        let mut parsed = Vec::from_iter(entries.iter().map(|entry| vocabulary.parse(stem(&entry.path))));
        // An ending that all of a folder's files have, such as `_L`, tells none of them apart.
        let ending = parsed[0].0.last().filter(|word| word.starts_with(char::is_alphabetic)).cloned();
        if parsed.len() > 1 && parsed.iter().all(|(key, _)| key.len() > 1 && key.last() == ending.as_ref()) {
            parsed.iter_mut().for_each(|(key, _)| drop(key.pop()));
        }
        let mut alike = HashMap::<&[String], Vec<usize>>::new();
        parsed.iter().enumerate().for_each(|(at, (key, _))| alike.entry(key).or_default().push(at));
        let (has_tags, split) = (alike.len() < entries.len(), names::split_of(folder));
        for (&entry, (key, tag)) in entries.iter().zip(&parsed) {
            let siblings = &alike[&key[..]];
            let is_twin = matches!(siblings[..], [a, b] if parsed[a].1 == parsed[b].1
                && format_rank(entry) > format_rank(entries[a]).min(format_rank(entries[b])));
            let role = match vocabulary.role_of(tag).filter(|_| has_tags) {
                _ if is_twin && !own_role.is_some_and(Role::is_target) => Some(Role::Target),
                Some(Role::Input) if own_role.is_some_and(Role::is_target) && siblings.len() == 1 => own_role,
                None if siblings.len() > 1 && tag.is_empty() => own_role.filter(|role| !role.is_target()),
                named => named.or(own_role),
            };
            let (place, key, tag) = (place.clone(), key.join(" "), tag.clone());
            files.push(File { entry, split, role, has_sibling: siblings.len() > 1, place, key, tag });
        }
    }
    files
}

/// The pairs, as positions among the files.
#[derive(Default)]
pub(super) struct Matches {
    /// Each image's target.
    pub pairs: BTreeMap<usize, usize>,
    /// For an image, its further masks, each of which holds some of its objects.
    pub pieces: BTreeMap<usize, Vec<usize>>,
    /// Targets whose image has a likelier one.
    pub spare: Vec<usize>,
    /// Targets that have no image.
    pub lone: Vec<usize>,
    /// A choice that the names leave open.
    pub doubt: Option<String>,
}

/// Whether a file's folder and its telling words hold all of these.
pub(super) fn is_called(file: &File, given: &[String]) -> bool {
    let own = HashSet::<String>::from_iter(words(&file.description()));
    given.iter().all(|word| own.contains(word))
}

/// `are_targets` and `are_inputs` have a value for each file.
pub(super) fn find(files: &[File], are_targets: &[bool], are_inputs: &[bool]) -> Matches {
    // For each key the two likeliest inputs, so that many folders of the same names take no longer.
    let (mut by_place, mut by_split) = (HashMap::<_, Vec<usize>>::new(), HashMap::<_, Vec<usize>>::new());
    let rank = |at: &usize| !files[*at].is_called_input();
    for (at, file) in files.iter().enumerate().filter(|(at, _)| are_inputs[*at]) {
        let key = &*file.key;
        for kept in [by_place.entry((&*file.place, key)).or_default(), by_split.entry((file.split, key)).or_default()] {
            kept.push(at);
            kept.sort_by_key(rank);
            kept.truncate(2);
        }
    }
    // For each image, a target that is as likely as its own.
    let mut rivals = BTreeMap::new();
    let (mut found, name) = (Matches::default(), |at: usize| files[at].entry.blob.name());
    for (at, target) in files.iter().enumerate().filter(|(at, _)| are_targets[*at]) {
        let key = &*target.key;
        let inputs = by_place.get(&(&*target.place, key)).or(by_split.get(&(target.split, key)));
        let input = match inputs.or(by_split.get(&(None, key))).map(Vec::as_slice) {
            Some(&[first, second]) if files[first].tag != target.tag && files[second].tag == target.tag => second,
            Some(&[first, second]) if rank(&first) == rank(&second) && files[first].tag == files[second].tag => {
                let [own, a, b] = [at, first, second].map(name);
                found
                    .doubt
                    .get_or_insert(format!("{own} could be the target of {a} or of {b}; --images names a folder"));
                first
            }
            Some(&[first, ..]) => first,
            _ => {
                found.lone.push(at);
                continue;
            }
        };
        let Some(other) = found.pairs.insert(input, at) else { continue };
        let [own_rank, other_rank] = [at, other].map(|at| names::target_rank(&files[at].description()));
        match own_rank.cmp(&other_rank) {
            Ordering::Less => drop(rivals.remove(&input)),
            Ordering::Equal => drop(rivals.insert(input, at)),
            Ordering::Greater => {}
        }
        found.pairs.insert(input, if own_rank < other_rank { at } else { other });
        found.spare.push(if own_rank < other_rank { other } else { at });
    }
    if let Some((input, rival)) = rivals.pop_first() {
        let [image, a, b] = [input, found.pairs[&input], rival].map(name);
        found.doubt.get_or_insert(format!("the target of {image} could be {a} or {b}; --target names one's folder"));
    }
    found
}
