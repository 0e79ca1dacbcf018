//! The text files beside pairs of images: the names of the classes, and the lists of the parts.

use std::collections::{HashMap, HashSet};

use super::class_rows::{self, Row, is_tabular, is_title_of_names};
use super::names::Vocabulary;
use crate::Split;
use crate::dataset::discover::split_of_word;
use crate::dataset::files::{lines, stem};
use crate::limits::MAX_ROW_BYTES;
use crate::pixels::{Code, MaskCodes};
use crate::source::Entry;
use crate::source::text::peek;

const CLASS_FILES: [&str; 9] =
    ["classes", "classnames", "classdict", "labels", "labelmap", "labelcolors", "labelcolours", "codes", "colormap"];

/// The coding with these values for its classes, if they account for all the masks' values.
fn with_values(codes: &MaskCodes, classes: Vec<Code>) -> Option<MaskCodes> {
    let looks = |code: &Code| code.level().and_then(|at| codes.palette.get(usize::from(at))).map(|&own| Code::of(own));
    let has =
        |code: Code| classes.iter().any(|own| *own == code || (codes.is_soft && own.squared_distance(code) < 100));
    if HashSet::<&Code>::from_iter(&classes).len() < classes.len() {
        None
    } else if codes.classes.iter().all(|&code| has(code)) {
        let void = codes.void.iter().copied().filter(|code| !classes.contains(code)).collect();
        Some(MaskCodes { classes, void, ..codes.clone() })
    } else if codes.classes.iter().all(|code| looks(code).is_some_and(has)) {
        let place = |colour: &Code| codes.palette.iter().position(|&own| Code::of(own) == *colour);
        let classes = classes.iter().map(|colour| Some(Code::gray(place(colour)? as u16)));
        Some(MaskCodes { classes: classes.collect::<Option<_>>()?, ..codes.clone() })
    } else {
        None
    }
}

/// The coding for names that follow the order of the masks' values.
fn in_order(codes: &MaskCodes, count: usize) -> Option<MaskCodes> {
    // Colours have no order, and a list that is one short lacks either the background or the void.
    let has_order = codes.classes.iter().all(|code| code.level().is_some());
    codes.for_names(count).filter(|fitted| has_order && fitted.void.len() <= codes.void.len())
}

/// The coding and the names that a file of classes gives, if it accounts for all the masks' values.
fn named_by(file: &Entry, codes: &MaskCodes) -> Option<(MaskCodes, Vec<String>)> {
    let text = peek(&file.blob, MAX_ROW_BYTES);
    let lines = Vec::from_iter(lines(&text).map(|(_, line)| line).take(2 * MaskCodes::MAX_CLASSES));
    let rows = class_rows::rows(&lines);
    let are_distinct = HashSet::<&String>::from_iter(rows.iter().map(|row| &row.name)).len() == rows.len();
    let (fitted, names) = if rows.len() >= 2 && 2 * rows.len() >= lines.len() && are_distinct {
        let by = |value: fn(&Row) -> Option<Code>| with_values(codes, rows.iter().map(value).collect::<Option<_>>()?);
        let fitted = by(|row| row.colour).or_else(|| by(|row| row.index));
        // A row whose value cannot be read would shift all later names.
        let is_whole = lines.iter().rev().take(rows.len()).all(|line| !class_rows::rows(&[line]).is_empty());
        let fitted = fitted.or_else(|| in_order(codes, rows.len()).filter(|_| is_whole));
        (fitted, Vec::from_iter(rows.into_iter().map(|row| row.name)))
    } else {
        // Any numbers are parts of names such as `grade 2`. LabelMe lists its void first, as -1.
        let has_title = file.extension() == "csv" && lines.first().is_some_and(|line| is_title_of_names(line));
        let names = lines.iter().skip(has_title.into()).skip_while(|line| **line == "__ignore__");
        let names = Vec::from_iter(names.map(|name| name.trim_matches('"').to_owned()));
        let is_table = rows.iter().any(|row| row.name.is_empty()) || lines.iter().any(|line| is_tabular(line));
        (in_order(codes, names.len()).filter(|_| !is_table), names)
    };
    let are_names = names.iter().all(|name| !name.is_empty() && !crate::is_image_name(name));
    Some((fitted.filter(|_| are_names && names.len() <= MaskCodes::MAX_CLASSES)?, names))
}

/// The coding and the names of the classes, by the first file beside the masks that fits them.
pub(super) fn class_names(entries: &[Entry], codes: &MaskCodes) -> Option<(MaskCodes, Vec<String>)> {
    let is_list = |entry: &&Entry| {
        let name = stem(&entry.path).to_lowercase().replace(['_', '-'], "");
        ["txt", "csv"].contains(&&*entry.extension()) && CLASS_FILES.contains(&&*name)
    };
    entries.iter().filter(is_list).take(8).find_map(|file| {
        let Some((mut codes, names)) = named_by(file, codes) else {
            tracing::warn!("left out {}: it does not name the classes that the masks hold", file.blob.name());
            return None;
        };
        tracing::info!("labels: the classes are named in {}", file.blob.name());
        let names = codes.without_void(&names);
        Some((codes, names))
    })
}

/// What identifies a sample in a list, or in a file's path.
pub(super) fn key_of(path: &str) -> String {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default();
    let stem = if crate::is_image_name(name) { stem(name) } else { name };
    Vocabulary { has_qualities: false, given: Vec::new() }.parse(stem).0.join(" ")
}

/// The part of each sample that files such as `train.txt` list. VOC's lists for segmentation come before its others.
pub(super) fn listed_splits(entries: &[Entry]) -> HashMap<String, Split> {
    let lists = entries.iter().filter(|entry| entry.extension() == "txt");
    let mut lists = Vec::from_iter(lists.filter_map(|entry| Some((entry, split_of_word(stem(&entry.path))?))));
    let is_for_masks = |entry: &Entry| entry.path.to_lowercase().contains("imagesets/segmentation/");
    if lists.iter().any(|(entry, _)| is_for_masks(entry)) {
        lists.retain(|(entry, _)| is_for_masks(entry));
    }
    // A sample that is listed twice is not trained on.
    lists.sort_by_key(|(_, split)| [Split::Train, Split::Test, Split::Validation].iter().position(|own| own == split));
    let mut splits = HashMap::new();
    for (file, split) in lists {
        let text = peek(&file.blob, MAX_ROW_BYTES);
        splits.extend(lines(&text).filter_map(|(_, line)| Some((key_of(line.split_whitespace().next()?), split))));
    }
    splits
}
