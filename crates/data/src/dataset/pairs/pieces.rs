//! An image's mask that comes in several files, as `7_mask.png` and `7_mask_1.png` do, or `7/masks/*.png`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::contents;
use super::matching::{File, Matches};
use super::names::{self, Role, Vocabulary};
use crate::dataset::class_folders::words;
use crate::dataset::files::stem;
use crate::dataset::{ordered_map, some_of};
use crate::pixels::{ClassMap, Code, MaskCodes, MaskImage, VOID};
use crate::source::{Blob, Entry, Spool};
use crate::{Error, Result};

/// A key less its last word, its last two, and so on, each with the words that it has lost.
fn shortened(key: &str) -> impl Iterator<Item = (&str, &str)> {
    key.rmatch_indices(' ').map(|(at, _)| (&key[..at], &key[at + 1..]))
}

/// Gives their images to the targets that have found none, if they are called as one is and then numbered, or lie in a
/// folder of its name. `is_told` says that the user chose among the targets.
pub(super) fn attach(files: &[File], are_inputs: &[bool], vocabulary: &Vocabulary, is_told: bool, found: &mut Matches) {
    let mut inputs = HashMap::<&str, Vec<usize>>::new();
    (0..files.len()).filter(|&at| are_inputs[at]).for_each(|at| inputs.entry(&files[at].key).or_default().push(at));
    // Where `7` and `7_1` are both images, a mask `8_1` has lost its own.
    let are_nested = inputs.keys().any(|key| shortened(key).any(|(start, _)| inputs.contains_key(start)));
    let owner = |target: &File, key: &str| {
        let all = inputs.get(key)?;
        let only = |test: &dyn Fn(&File) -> bool| {
            let mut those = all.iter().copied().filter(|&at| test(&files[at]));
            those.next().filter(|_| those.next().is_none())
        };
        only(&|image| image.place == target.place).or_else(|| only(&|image| image.split == target.split))
    };

    // For each image, its targets by what sets them apart.
    let mut claimed = BTreeMap::<usize, BTreeMap<&str, usize>>::new();
    for &at in found.lone.iter().filter(|&&at| files[at].role != Some(Role::Clean)) {
        let target = &files[at];
        let follows_tag = |rest: &str| {
            let words = words(stem(&target.entry.path));
            let before = words.len().checked_sub(1 + rest.split(' ').count());
            before.is_some_and(|at| vocabulary.role_of(&words[at]).is_some_and(Role::is_target))
        };
        let mut by_name = shortened(&target.key).filter(|(_, rest)| !are_nested || follows_tag(rest));
        let by_folder = |name: &str| Some((owner(target, &vocabulary.parse(name).0.join(" "))?, &*target.key));
        let own = by_name.find_map(|(start, rest)| Some((owner(target, start)?, rest)));
        let own = own.or_else(|| target.folder().rsplit('/').take(2).find_map(by_folder));
        if let Some((image, rest)) = own.filter(|_| !names::is_avoided(&target.entry.path)) {
            claimed.entry(image).or_default().entry(rest).or_insert(at);
        }
    }

    let sets = BTreeSet::from_iter(claimed.values().map(|own| Vec::from_iter(own.keys())));
    let are_same = sets.len() == 1 && claimed.len() > 1 && found.pairs.keys().all(|image| claimed.contains_key(image));
    let mut taken = BTreeSet::new();
    for (&image, own) in &claimed {
        let targets = Vec::from_iter(found.pairs.get(&image).into_iter().chain(own.values()).copied());
        let are_numbered = own.keys().all(|rest| rest.contains(|c: char| c.is_ascii_digit()));
        let is_open = !are_numbered || (are_same && targets.len() > 1);
        if is_open && (targets.len() == 1 || (is_told && found.pairs.contains_key(&image))) {
            continue;
        } else if is_open {
            let (image, masks) = (files[image].entry.blob.name(), targets.iter().map(|&at| &files[at].entry.path));
            found.doubt.get_or_insert(format!(
                "{image} has several masks ({}), which may be for different classes or by different people; merge \
                 them, or put one for each image in a folder that --target names",
                some_of(masks)
            ));
        }
        found.pairs.insert(image, targets[0]);
        found.pieces.extend((targets.len() > 1).then(|| (image, targets[1..].to_vec())));
        taken.extend(targets);
    }
    found.lone.retain(|at| !taken.contains(at));
}

/// A PNG file of all that the masks hold. Or else the position of one that cannot be decoded.
fn union(files: &[Blob]) -> Result<Result<Vec<u8>, usize>> {
    let decoded = |file: &Blob| Ok::<_, Error>(MaskImage::decode(&contents(file)?).ok());
    let Some(first) = decoded(&files[0])? else { return Ok(Err(0)) };
    let (height, width) = (first.height, first.width);
    // The background is the commonest value along the borders. An image may have hundreds of masks, so none is kept.
    let (mut border, mut has_one_palette) = (BTreeMap::<Code, usize>::new(), true);
    for (at, file) in files.iter().enumerate() {
        let Some(mask) = decoded(file)? else { return Ok(Err(at)) };
        if (mask.height, mask.width) != (height, width) {
            let (rows, columns, other) = (mask.height, mask.width, files[0].name());
            return Err(file.error(format_args!("the mask is {rows}x{columns}, but {other} is {height}x{width}")));
        }
        has_one_palette &= mask.palette == first.palette;
        let ends = mask.values.chunks(width).flat_map(|row| [&row[0], &row[width - 1]]);
        let edge = ends.chain(&mask.values[..width]).chain(&mask.values[(height - 1) * width..]);
        edge.for_each(|&value| *border.entry(mask.shown(value)).or_default() += 1);
    }
    let background = border.into_iter().max_by_key(|&(_, count)| count).map_or(Code::BLACK, |(code, _)| code);

    // For each pixel, the value that is farthest from the background.
    let mut pixels = vec![None; height * width];
    for (at, file) in files.iter().enumerate() {
        let Some(mask) = decoded(file)? else { return Ok(Err(at)) };
        let mut start = 0;
        for run in mask.values.chunk_by(Code::eq) {
            let shown = mask.shown(run[0]);
            let distance = (shown.settled(false).squared_distance(background.settled(false)), shown != background);
            let own = Some((distance, if has_one_palette { run[0] } else { shown }));
            pixels[start..][..run.len()].iter_mut().for_each(|pixel| *pixel = own.max(*pixel));
            start += run.len();
        }
    }
    let values = || pixels.iter().flatten().map(|(_, value)| value);
    let classes = Vec::from_iter(BTreeSet::from_iter(values().copied()));
    if classes.len() >= usize::from(VOID) {
        return Err(files[0].error("it and the other masks of its image hold too many colours to be masks"));
    }
    let map = values().map(|value| classes.partition_point(|own| own < value) as u16).collect();
    let palette = if has_one_palette { first.palette } else { Vec::new() };
    Ok(Ok(MaskCodes { classes, palette, ..MaskCodes::default() }.to_png(&ClassMap { height, width, classes: map })))
}

/// Puts a file of all its image's masks in the place of each target that has `pieces`, by its name.
pub(super) fn merge(pairs: &mut [[Entry; 2]], pieces: &BTreeMap<String, Vec<Blob>>, spool: &mut Spool) -> Result<()> {
    let files_of = |(at, [_, target]): (usize, &[Entry; 2])| {
        Some((at, [std::slice::from_ref(&target.blob), pieces.get(target.blob.name())?].concat()))
    };
    let groups = Vec::from_iter(pairs.iter().enumerate().filter_map(files_of));
    let mut next = groups.iter();
    let keep = |merged: Result<Vec<u8>, usize>| {
        let ((at, files), start) = (next.next().expect("each group has one result"), spool.len());
        pairs[*at][1].blob = match merged {
            Ok(file) => spool.append(&file).and_then(|()| spool.since(start, files[0].name()))?,
            // The sample is then reported or skipped, as any other with a bad mask.
            Err(bad) => files[bad].clone(),
        };
        Ok(())
    };
    ordered_map::in_order(&groups, || (), |(), (_, files)| union(files), keep)
}
