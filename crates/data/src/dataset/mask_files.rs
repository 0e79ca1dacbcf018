//! Tells images that are the masks of others, by their names and by how they look.

use std::collections::{BTreeMap, HashMap};

use super::OpenOptions;
use super::class_folders::{part_of, words};
use super::files::stem;
use super::pairs::{Pairing, are_related};
use crate::Image;
use crate::limits::check_sample_bytes;
use crate::source::{Blob, Entry};

const MASK_WORDS: [&str; 18] = [
    "mask",
    "masks",
    "label",
    "labels",
    "annot",
    "annots",
    "annotation",
    "annotations",
    "gt",
    "gtfine",
    "truth",
    "groundtruth",
    "seg",
    "segmentation",
    "segmentations",
    "segmentationclass",
    "segmentationobject",
    "trimaps",
];
const IMAGE_WORDS: [&str; 14] = [
    "image",
    "images",
    "img",
    "imgs",
    "jpegimages",
    "leftimg8bit",
    "photos",
    "input",
    "inputs",
    "raw",
    "frames",
    "original",
    "originals",
    "rgb",
];
/// Beyond so many, folders are compared by their names alone.
const COMPARED_FOLDERS: usize = 16;
const COMPARED_PAIRS: usize = 4;

pub(super) fn is_mask_folder(name: &str) -> bool {
    let is_mask = |word: &String| {
        MASK_WORDS
            .iter()
            .any(|mask| word.strip_suffix(mask).is_some_and(|rest| rest.is_empty() || part_of(rest).is_some()))
    };
    part_of(name).is_none() && words(name).iter().any(is_mask)
}

fn is_image_folder(name: &str) -> bool {
    !is_mask_folder(name) && words(name).iter().any(|word| IMAGE_WORDS.contains(&&**word))
}

/// The stem of the image whose mask is named like `scan_mask` or `scan_mask_2`.
fn without_mask_word(stem: &str) -> Option<&str> {
    let (rest, word) = stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_').rsplit_once(['_', '-', '.'])?;
    MASK_WORDS.iter().any(|mask| word.eq_ignore_ascii_case(mask)).then_some(rest)
}

/// An image's size, and the share of its pixels that equal the one before.
fn flatness(file: &Blob) -> Option<([usize; 2], f64)> {
    check_sample_bytes(file.len()).ok()?;
    let image = Image::decode(&file.read(0, file.len()).ok()?, "").ok()?;
    let pixels = || image.pixels().chunks_exact(image.channels());
    let same = pixels().zip(pixels().skip(1)).filter(|(first, second)| first == second).count();
    Some(([image.height(), image.width()], (same + 1) as f64 / pixels().len() as f64))
}

/// Whether the second of each pair is as large as the first, but made of flat areas where that is not.
fn look_like_masks(pairs: &[(&Blob, &Blob)]) -> bool {
    let mut has_shapes = false;
    let is_mask = |(image, mask): &(&Blob, &Blob)| {
        let Some((size, flat)) = flatness(mask).filter(|(_, flat)| *flat > 0.85) else { return false };
        has_shapes |= flat < 1.0;
        flatness(image).is_some_and(|image| image.0 == size && image.1 < 0.65)
    };
    pairs.iter().step_by(pairs.len().div_ceil(COMPARED_PAIRS).max(1)).all(is_mask) && has_shapes
}

/// A top folder of images, and the one beside it that holds their masks. Where the user calls that a class, it
/// takes more than flatness to say otherwise.
pub(super) fn folders<'a>(entries: &'a [Entry], options: &OpenOptions) -> Option<(&'a str, &'a str)> {
    let (images, masks) = likely_folders(entries)?;
    if options.pairing == Pairing::Classes || options.classes.iter().any(|class| class.eq_ignore_ascii_case(masks)) {
        return folders_by(entries, |pairs| look_like_masks(pairs) && are_related(pairs));
    }
    Some((images, masks))
}

/// The same by names and flatness alone, so the second may as well be a class of drawings.
pub(super) fn likely_folders(entries: &[Entry]) -> Option<(&str, &str)> {
    folders_by(entries, look_like_masks)
}

/// `are_masks` decides where the names say nothing.
fn folders_by(entries: &[Entry], are_masks: impl Fn(&[(&Blob, &Blob)]) -> bool) -> Option<(&str, &str)> {
    let mut folders = BTreeMap::<&str, BTreeMap<&str, &Blob>>::new();
    for entry in entries {
        let Some((top, rest)) = entry.path.split_once('/') else { continue };
        folders.entry(top).or_default().insert(without_mask_word(stem(rest)).unwrap_or(stem(rest)), &entry.blob);
    }
    let named = |test: fn(&str) -> bool| folders.keys().copied().find(|name| test(name));
    let by_name = named(|name| is_image_folder(name) || part_of(name).is_some()).zip(named(is_mask_folder));
    let pairs_of = |images: &str, masks: &str| {
        Vec::from_iter(folders[masks].iter().filter_map(|(stem, &mask)| Some((*folders[images].get(stem)?, mask))))
    };
    // Photographs of two classes may be numbered alike, so JPEG files must also look the part.
    let could_be_masks = |pairs: &[(&Blob, &Blob)]| {
        let is_jpeg = |file: &Blob| [".jpg", ".jpeg"].iter().any(|end| file.name().to_lowercase().ends_with(end));
        pairs.first().is_some_and(|(_, mask)| !is_jpeg(mask)) || look_like_masks(pairs)
    };
    let by_name = by_name
        .filter(|&(images, masks)| super::class_folders::is_plain(images) || could_be_masks(&pairs_of(images, masks)));
    let are_paired = |&(images, masks): &(&str, &str)| {
        let pairs = pairs_of(images, masks);
        // `mask` beside `no_mask` is a class.
        let is_named = folders.len() == 2 && is_mask_folder(masks) && masks.ends_with('s') && !is_mask_folder(images);
        images != masks
            && 10 * pairs.len() >= 9 * folders[masks].len()
            && if is_named { could_be_masks(&pairs) } else { are_masks(&pairs) }
    };
    let names = || folders.keys().copied().filter(|_| folders.len() <= COMPARED_FOLDERS);
    let by_name = by_name.filter(|(images, masks)| {
        is_image_folder(images)
            || words(masks).iter().any(|word| word.starts_with(&images.to_lowercase()))
            || folders.keys().all(|name| part_of(name).is_some() || is_mask_folder(name))
    });
    by_name.or_else(|| names().flat_map(|images| names().map(move |masks| (images, masks))).find(are_paired))
}

/// For each file of a class, whether it is a mask: one in a folder of masks, or one named after an image beside it.
pub(super) fn within_classes(entries: &[Entry]) -> Vec<bool> {
    fn bare(entry: &Entry) -> &str {
        entry.path.rsplit_once('.').map_or(&*entry.path, |(bare, _)| bare)
    }
    let is_png = |entry: &Entry| entry.extension() == "png";
    let mut by_stem = HashMap::new();
    for entry in entries {
        by_stem
            .entry(bare(entry))
            .and_modify(|kept: &mut &Entry| *kept = if is_png(kept) { entry } else { kept })
            .or_insert(entry);
    }
    let twin = |entry: &Entry| Some(by_stem[bare(entry)]).filter(|other| is_png(entry) && !is_png(other));
    let twins = Vec::from_iter(entries.iter().filter_map(|entry| Some((&twin(entry)?.blob, &entry.blob))));
    let twins_are_masks = look_like_masks(&twins);

    // The first folder is the class, and a folder of masks lies beside one of images.
    fn inner(entry: &Entry) -> Option<(&str, &str)> {
        entry.path.rsplit_once('/')?.0.rsplit_once('/')
    }
    let with_images = entries.iter().filter_map(inner).filter(|(_, name)| is_image_folder(name));
    let with_images = std::collections::HashSet::<&str>::from_iter(with_images.map(|(above, _)| above));
    let is_mask = |entry: &Entry| {
        inner(entry).is_some_and(|(above, name)| with_images.contains(above) && is_mask_folder(name))
            || without_mask_word(bare(entry)).is_some_and(|image| by_stem.contains_key(image))
            || (twins_are_masks && twin(entry).is_some())
    };
    entries.iter().map(is_mask).collect()
}
