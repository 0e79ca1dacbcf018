//! Decides whether a folder holds pairs, which they are, and why each other image is left out.

use std::collections::{BTreeMap, BTreeSet};

use super::matching::{self, File, Matches};
use super::names::{Role, Vocabulary};
use super::{PairKind, Pairing, are_related, lists, looks, pieces};
use crate::dataset::class_folders::{is_plain, likely_classes, part_of, words};
use crate::dataset::discover::unwrap_folders;
use crate::dataset::{LeftOut, OpenOptions, Split, mask_files};
use crate::source::{Blob, Entry};
use crate::{Error, Result};

/// Pairs that have been found.
pub(super) struct Claim {
    pub kind: PairKind,
    /// Each image, and its target.
    pub splits: BTreeMap<Split, Vec<[Entry; 2]>>,
    /// By a target's name, the other masks of its image.
    pub pieces: BTreeMap<String, Vec<Blob>>,
    pub left_out: Vec<LeftOut>,
    /// The names of all the targets' files.
    pub targets: BTreeSet<String>,
}

/// The images of a data set.
pub(super) struct Images<'a> {
    pub name: &'a str,
    pub entries: Vec<Entry>,
    /// The names of those in the folder of `--images`.
    pub given_inputs: BTreeSet<String>,
    /// All its files.
    pub others: &'a [Entry],
}

impl Images<'_> {
    pub fn claim(&self, options: &OpenOptions) -> Result<Option<Claim>> {
        let given = options.target.as_deref().map(words).unwrap_or_default();
        for has_qualities in [false, true] {
            let vocabulary = Vocabulary { has_qualities, given: given.clone() };
            if let Some(claim) = self.by_words(&vocabulary, options, !given.is_empty())? {
                return Ok(Some(claim));
            }
        }
        match self.unnamed_masks().filter(|_| given.is_empty()) {
            Some(given) => self.by_words(&Vocabulary { has_qualities: false, given }, options, false),
            None => Ok(None),
        }
    }

    /// The words of a folder that holds masks by their looks, whatever it is called.
    fn unnamed_masks(&self) -> Option<Vec<String>> {
        let in_training = |entry: &Entry| {
            let (part, rest) = entry.path.split_once('/')?;
            (part_of(part) == Some(Split::Train)).then(|| Entry { path: rest.into(), blob: entry.blob.clone() })
        };
        let mut entries = self.entries.clone();
        unwrap_folders(&mut entries);
        let training = Vec::from_iter(entries.iter().filter_map(in_training));
        let found = mask_files::likely_folders(if training.is_empty() { &entries } else { &training });
        found.map(|(_, masks)| words(masks))
    }

    fn by_words(&self, vocabulary: &Vocabulary, options: &OpenOptions, is_told: bool) -> Result<Option<Claim>> {
        let pairing = options.pairing;
        if vocabulary.given.is_empty()
            && self.given_inputs.is_empty()
            && !matching::may_be_paired(&self.entries, vocabulary)
        {
            return Ok(None);
        }
        let files = matching::files(&self.entries, vocabulary);
        let is_given = |file: &File| self.given_inputs.contains(file.entry.blob.name());
        let is_named = |file: &File| file.role.is_some_and(Role::is_target) && !is_given(file);
        let is_wanted = |file: &File| pairing != Pairing::Images || file.role != Some(Role::Mask);
        let (has_named, has_given) =
            (files.iter().any(|file| is_named(file) && is_wanted(file)), !self.given_inputs.is_empty());
        let has_degraded = files.iter().any(|file| file.role == Some(Role::Degraded));
        let are_targets = Vec::from_iter(files.iter().map(|file| match () {
            () if is_given(file) => false,
            () if !vocabulary.given.is_empty() => matching::is_called(file, &vocabulary.given),
            () if !is_wanted(file) => false,
            () if has_named => is_named(file),
            // The other side of `noisy` may be called anything.
            () => has_given || (has_degraded && file.role != Some(Role::Degraded)),
        }));
        if !are_targets.contains(&true) {
            return Ok(None);
        }
        let is_input = |(file, &is_target): (&File, &bool)| match has_given {
            true => is_given(file),
            false => !is_target && !is_named(file),
        };
        let are_inputs = Vec::from_iter(files.iter().zip(&are_targets).map(is_input));
        let mut found = matching::find(&files, &are_targets, &are_inputs);
        pieces::attach(&files, &are_inputs, vocabulary, is_told, &mut found);
        let mut unused = BTreeMap::<&'static str, Vec<usize>>::new();
        set_aside(&files, &mut found, &mut unused);

        let pairs = Vec::from_iter(found.pairs.iter().map(|(&image, &target)| (&files[image], &files[target])));
        let asked = [(Pairing::Masks, PairKind::Masks), (Pairing::Images, PairKind::Images)];
        let asked = asked.into_iter().find(|(own, _)| *own == pairing).map(|(_, kind)| kind);
        let is_sure = asked.is_some() || is_told || has_given;
        if pairs.is_empty() || (!is_sure && !self.is_enough(&files, &are_inputs, &found)) {
            return Ok(None);
        }
        let Some(kind) = asked.or_else(|| looks::kind(&pairs, is_sure)) else { return Ok(None) };
        if kind == PairKind::Masks && pairing == Pairing::IfEvident && !is_sure && may_be_classes(&pairs) {
            let [images, masks] = [pairs[0].0, pairs[0].1].map(File::folder);
            let is_known = |name: &str| options.classes.iter().any(|class| class.eq_ignore_ascii_case(name));
            if masks.split('/').any(is_known) {
                return Ok(None);
            }
            let cause = format_args!(
                "`{masks}` could be a class beside `{images}`, or hold its masks; give --task classify or --task semantic"
            );
            return Err(Error::input(self.name, cause));
        }
        if let Some(doubt) = found.doubt {
            return Err(Error::input(self.name, doubt));
        }
        if kind == PairKind::Images {
            found.spare.extend(std::mem::take(&mut found.pieces).into_values().flatten());
        }
        let blob = |&at: &usize| files[at].entry.blob.clone();
        let pieces = found.pieces.iter().filter_map(|(image, own)| {
            Some((blob(found.pairs.get(image)?).name().to_owned(), own.iter().map(blob).collect()))
        });
        let pieces = pieces.collect();

        let top = |file: &File| file.folder().split('/').find(|name| !is_plain(name)).map(str::to_owned);
        if !is_sure && BTreeSet::from_iter(pairs.iter().map(|(image, _)| top(image))).len() > 1 {
            tracing::info!("data: the pairs of all folders are one set; --task classify takes the folders for classes");
        }

        let is_unpaired = |at: &usize| are_inputs[*at] && !found.pairs.contains_key(at);
        let aside = BTreeSet::from_iter(unused.values().flatten().copied());
        let unpaired = (0..files.len()).filter(is_unpaired).filter(|at| !aside.contains(at)).collect();
        unused.insert(if kind == PairKind::Masks { "images with no mask" } else { "images with no target" }, unpaired);
        unused.insert("targets with no image", found.lone.clone());
        let others = (0..files.len()).filter(|&at| !are_inputs[at] && !are_targets[at]);
        unused.insert("other targets, which --target chooses", others.chain(found.spare.iter().copied()).collect());
        let splits = self.split(&files, &found, &mut unused);
        let left_out = unused.into_iter().filter_map(|(reason, those)| {
            let first = files[*those.first()?].entry.blob.name();
            let name = if those.len() == 1 { first.into() } else { format!("{} files such as {first}", those.len()) };
            Some(LeftOut { name, reason })
        });
        let targets = files.iter().zip(&are_inputs).filter(|(_, is_input)| !**is_input);
        let targets = targets.map(|(file, _)| file.entry.blob.name().to_owned()).collect();
        Ok(Some(Claim { kind, splits, pieces, left_out: left_out.collect(), targets }))
    }

    /// A few masks among class folders, or masks for the test part alone, are a note on other data.
    fn is_enough(&self, files: &[File], are_inputs: &[bool], found: &Matches) -> bool {
        let inputs = || files.iter().zip(are_inputs).filter(|(_, is_input)| **is_input).map(|(file, _)| file);
        let is_training = |file: &File| file.split == Some(Split::Train);
        let unnamed = Vec::from_iter(inputs().filter(|file| !file.is_called_input()).map(|file| file.entry.clone()));
        let has_classes = !likely_classes(&unnamed).is_empty();
        found.pairs.len() >= found.lone.len()
            && (!has_classes || 2 * found.pairs.len() >= inputs().count())
            && (!inputs().any(is_training) || found.pairs.keys().any(|&at| is_training(&files[at])))
    }

    /// By their folders, else by lists, else all as the training part.
    fn split(
        &self,
        files: &[File],
        found: &Matches,
        unused: &mut BTreeMap<&'static str, Vec<usize>>,
    ) -> BTreeMap<Split, Vec<[Entry; 2]>> {
        let pairs = || found.pairs.iter().map(|(&image, &target)| (&files[image], &files[target]));
        let mut parts = Vec::from_iter(pairs().map(|(image, target)| image.split.or(target.split)));
        let is_usable = |parts: &[Option<Split>]| parts.contains(&Some(Split::Train));
        if !is_usable(&parts) {
            let listed = lists::listed_splits(self.others);
            parts = pairs().map(|(image, _)| listed.get(&lists::key_of(&image.entry.path)).copied()).collect();
        }
        if !is_usable(&parts) {
            parts.fill(Some(Split::Train));
        }
        let mut splits = BTreeMap::<_, Vec<_>>::new();
        for ((&image, &target), part) in found.pairs.iter().zip(parts) {
            match part {
                Some(split) => splits.entry(split).or_default().push([image, target].map(|at| files[at].entry.clone())),
                None => unused.entry("not in a train, val or test part").or_default().push(image),
            }
        }
        splits
    }
}

/// Whether only their flatness calls the targets masks, in a folder of their own. Drawings are flat too.
fn may_be_classes(pairs: &[(&File, &File)]) -> bool {
    let (image, target) = pairs[pairs.len() / 2];
    let is_named = target.is_tagged()
        || target.folder().split('/').any(mask_files::is_mask_folder)
        || (image.is_called_input() && target.role.is_some_and(Role::is_target));
    let blobs = pairs.iter().map(|(image, target)| (&image.entry.blob, &target.entry.blob));
    image.folder() != target.folder() && !is_named && !are_related(&Vec::from_iter(blobs))
}

/// Takes out the pairs that are no samples, if others remain.
fn set_aside(files: &[File], found: &mut Matches, unused: &mut BTreeMap<&'static str, Vec<usize>>) {
    let mut take = |reason, most: usize, test: &dyn Fn(&File) -> bool| {
        let those = Vec::from_iter(found.pairs.keys().copied().filter(|&at| test(&files[at])));
        if those.len() <= most && those.len() < found.pairs.len() {
            those.iter().for_each(|at| _ = found.pairs.remove(at));
            unused.insert(reason, those);
        }
    };
    take("illustrations beside the folders", 2, &|file| file.folder().is_empty());
    // Their originals could lie on the other side of a split.
    take("augmented copies", usize::MAX, &|file| {
        file.split != Some(Split::Validation)
            && file.folder().split('/').any(|name| ["aug", "augmented"].contains(&&*name.to_lowercase()))
    });
}
