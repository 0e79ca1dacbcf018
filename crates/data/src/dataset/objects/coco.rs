//! COCO annotation files, and the many places in which their images are kept.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use onnxfit_coco::{Dataset, Document, Warning};

use super::summary::Kind;
use super::{Reading, SNIFFED_FILES, Scene, Scenes, Splits, with_extension};
use crate::dataset::describe::some_of;
use crate::dataset::discover::{split_of, split_of_word, warn_unused};
use crate::dataset::files::{Files, above, path_of, places, stem};
use crate::format::json::has_lines;
use crate::limits::MAX_COCO_BYTES;
use crate::source::{Blob, Entry};
use crate::{Error, Form, Origin, Result, Split};

fn is_coco(file: &Blob) -> bool {
    Files::mentions(file, &["\"file_name\"", "\"category_id\""])
        && Files::mentions(file, &["\"images\"", "\"annotations\"", "\"categories\""])
        && !has_lines(file)
}

/// The splits of a folder that holds COCO files.
pub(super) fn read_folder(reading: &mut Reading<'_>, entries: &[Entry]) -> Result<Option<Splits>> {
    let candidates = with_extension(entries, &["json"]).into_iter().take(SNIFFED_FILES);
    let mut files: Vec<&Entry> = candidates.filter(|entry| is_coco(&entry.blob)).collect();
    let is_empty_part = |entry: &&Entry| entry.blob.len() == 0 && split_of(&entry.path, Form::Coco).is_some();
    if let Some(empty) =
        with_extension(entries, &["json"]).into_iter().find(is_empty_part).filter(|_| !files.is_empty())
    {
        return Err(empty.blob.error("the file is empty"));
    }
    // COCO's own download has captions and keypoints beside the instances.
    let is_instances: fn(&&Entry) -> bool = |entry| entry.file_name().starts_with("instances");
    let is_keypoints: fn(&&Entry) -> bool = |entry| entry.file_name().to_lowercase().contains("keypoints");
    let has_captions = files.iter().any(|entry| entry.file_name().starts_with("captions"));
    let chosen = match (files.iter().any(is_instances), files.iter().any(is_keypoints)) {
        (has_instances, true) if reading.options.wants_keypoints || (has_captions && !has_instances) => {
            Some((is_keypoints, "the `keypoints` files come first"))
        }
        (true, true) => Some((is_instances, "the `instances` files come first, but for --task keypoints")),
        (true, false) => Some((is_instances, "the `instances` files come first")),
        _ => None,
    };
    if let Some((is_chosen, reason)) = chosen {
        warn_unused(&Vec::from_iter(files.extract_if(.., |entry| !is_chosen(entry)).cloned()), reason);
    }
    let mut by_split = BTreeMap::<_, Vec<Entry>>::new();
    for &entry in &files {
        by_split.entry(split_of(&entry.path, Form::Coco)).or_default().push(entry.clone());
    }
    if by_split.contains_key(&Some(Split::Train)) {
        warn_unused(&by_split.remove(&None).unwrap_or_default(), "not a train, val or test part");
    } else if !files.is_empty() {
        by_split = BTreeMap::from([(None, files.into_iter().cloned().collect())]);
    }
    let mut splits = Splits::new();
    for (split, files) in by_split {
        let [file] = &files[..] else {
            let names = some_of(files.iter().map(|entry| &entry.path));
            let cause = format!("it holds several COCO files for one part ({names}); name the one to use");
            return Err(Error::input(reading.data.display(), cause));
        };
        splits.insert(split.unwrap_or(Split::Train), read(reading, &file.blob)?);
    }
    Ok((!splits.is_empty()).then_some(splits))
}

/// The folders that the file's images may lie in, the likeliest first.
pub(super) fn image_folders(reading: &mut Reading<'_>, file: &Path) -> Result<Vec<PathBuf>> {
    let own = above(file);
    let bases =
        reading.options.images.as_deref().map_or_else(|| vec![own.clone(), above(&own)], |given| vec![given.into()]);
    let is_apart = own.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().starts_with("annot"));
    reading.files.reach(&bases[if is_apart { bases.len() - 1 } else { 0 }])?;

    // `instances_train2017.json` goes with `train2017/`, and CVAT's `instances_default.json` with `images/default/`.
    let name = file.to_string_lossy();
    let words = || stem(&name).rsplit(['_', '-', '.', ' ']);
    let word = words().find(|word| split_of_word(word).is_some()).or(words().next()).unwrap_or_default();
    let named = [word.into(), format!("images/{word}"), format!("{word}/images"), format!("{word}_images")];
    let usual = ["", "images", "Images", "JPEGImages", "data"].map(String::from);
    let folders = bases.iter().flat_map(|base| named.iter().chain(&usual).map(|name| base.join(name)));
    Ok(folders.filter(|folder| reading.files.is_folder(folder)).collect())
}

pub(super) fn read(reading: &mut Reading<'_>, file: &Blob) -> Result<Scenes> {
    let mut scenes = Scenes::default();
    let contents = reading.files.bytes_within(file, MAX_COCO_BYTES)?;
    if contents.trim_ascii_start().starts_with(b"[") {
        let advice =
            "save a table as JSON Lines, with one object on each line, and give COCO results to `onnxfit coco`";
        return Err(file.error(format_args!("it is one JSON list, which is not read as data; {advice}")));
    }
    scenes.record(&contents);
    let contents = match reading.options.format.encoding {
        Some(_) => reading.files.text_within(file, MAX_COCO_BYTES)?.into_bytes(),
        None => contents,
    };
    let truth = Dataset::parse(&Document::new(file.name(), contents)).map_err(|error| match error {
        onnxfit_coco::Error::Invalid { place, cause } => Error::input(place, cause),
        other => file.error(other),
    })?;
    reading.faults.add_many(Kind::Unlisted, truth.warnings().count(Warning::UnlistedAnnotation), file.name());

    let folders = image_folders(reading, path_of(file))?;
    let mut claims = HashMap::new();
    for image in truth.images() {
        let origin = Origin::file(file.name()).at(format_args!("image {}", image.id));
        let written = image.file_name.as_deref().unwrap_or("which has no file_name");
        let found = places(&folders, written, 1).find_map(|path| reading.files.get(&path));
        // With its folders left off, a name may have led to another image's file.
        if let Some(found) = &found
            && let Some(other) = claims.insert(found.name().to_owned(), written).filter(|other| *other != written)
        {
            let cause = format!("{written} and {other} both lead to {}; --images names their folder", found.name());
            return Err(origin.error(cause));
        }
        scenes.scenes.push(Scene::new(image.clone(), written, found, origin));
    }

    let mut by_id: Vec<_> = truth.categories().iter().enumerate().collect();
    by_id.sort_by_key(|&(_, category)| &category.id);
    let mut positions = vec![0; by_id.len()];
    for &(listed, category) in &by_id {
        positions[listed] = scenes.categories.len();
        scenes.categories.push((category.name.trim().into(), Some(category.id.clone())));
    }
    for mut object in truth.annotations().iter().cloned() {
        object.category = positions[object.category];
        if let Ok(objects) = &mut scenes.scenes[object.image].objects {
            objects.push(object);
        }
    }
    scenes.find_skeleton(&Vec::from_iter(by_id.iter().map(|&(_, category)| category)), file.name());
    Ok(scenes)
}
