//! The text files beside pairs of images: the names of the classes, and the lists of the parts.

use std::collections::{HashMap, HashSet};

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

/// A line with a name, and perhaps an index or a colour before or after it.
fn class_in(line: &str) -> (Option<Code>, String) {
    let cells = line.split([',', ':', ';', '\t', ' ', '"']).filter(|cell| !cell.is_empty());
    let (numbers, name): (Vec<_>, Vec<_>) = cells.partition(|cell| cell.parse::<u16>().is_ok());
    let code = match Vec::from_iter(numbers.iter().filter_map(|cell| cell.parse::<u16>().ok()))[..] {
        [level] => Some(Code::gray(level)),
        [.., red, green, blue] => Some(Code::of([red, green, blue].map(|level| level.min(255) as u8))),
        _ => None,
    };
    (code, name.join(" "))
}

/// The coding and the names that a file of classes gives, if it accounts for all the masks' values.
fn named_by(file: &Entry, codes: &MaskCodes) -> Option<(MaskCodes, Vec<String>)> {
    let text = peek(&file.blob, MAX_ROW_BYTES);
    // Titles and headers have no value.
    let mut rows = Vec::from_iter(lines(&text).map(|(_, line)| class_in(line)).filter(|(code, _)| code.is_some()));
    let are_distinct = HashSet::<&String>::from_iter(rows.iter().map(|(_, name)| name)).len() == rows.len();
    if rows.len() < 2 || 2 * rows.len() < lines(&text).count() || !are_distinct {
        // Any numbers are parts of names such as `grade 2`. LabelMe lists its void first, as -1.
        let names = lines(&text).map(|(_, line)| line).skip_while(|line| *line == "__ignore__");
        rows = names.map(|name| (None, name.to_owned())).collect();
    }
    let names = Vec::from_iter(rows.iter().map(|(_, name)| name.clone()));
    if rows.len() > MaskCodes::MAX_CLASSES || names.iter().any(|name| name.is_empty() || crate::is_image_name(name)) {
        return None;
    }
    let given = rows.iter().map(|(code, _)| *code).collect::<Option<Vec<_>>>();
    let by_value = given.map(|classes| {
        let void = codes.void.iter().copied().filter(|code| !classes.contains(code)).collect();
        MaskCodes { classes, void, is_soft: codes.is_soft, palette: Vec::new() }
    });
    let looks = |code: &Code| code.level().and_then(|at| codes.palette.get(usize::from(at))).map(|&own| Code::of(own));
    let has = |named: &MaskCodes, code: Code| {
        named.classes.iter().any(|own| *own == code || (codes.is_soft && own.squared_distance(code) < 100))
    };
    let found = match by_value {
        Some(named) if codes.classes.iter().all(|&code| has(&named, code)) => {
            MaskCodes { palette: codes.palette.clone(), ..named }
        }
        Some(named) if codes.classes.iter().all(|code| looks(code).is_some_and(|own| has(&named, own))) => {
            let place = |colour: &Code| codes.palette.iter().position(|&own| Code::of(own) == *colour);
            let classes = named.classes.iter().map(|colour| Some(Code::gray(place(colour)? as u16)));
            MaskCodes { classes: classes.collect::<Option<_>>()?, ..codes.clone() }
        }
        // Colours have no order that a bare list could follow.
        _ if codes.classes.iter().any(|code| code.level().is_none()) => return None,
        // A list that is one short lacks either the background or the void.
        _ => codes.for_count(names.len()).filter(|fitted| fitted.void.len() <= codes.void.len())?,
    };
    Some((found, names))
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
