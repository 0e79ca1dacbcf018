//! The metadata of Ultralytics' exports, which its predictor reads back.

use onnxfit_data::Skeleton;
use onnxfit_onnx::{Dim, Model, ValueSpec};

use crate::shared::labels::numbered;
use crate::{Metadata, Result};

/// The classes, as Python writes a dictionary: `{0: 'person'}`.
const NAMES: &str = "names";
/// The input's height and width.
const SIZE: &str = "imgsz";
/// A pose model's number of points and of numbers for each, and for each class the points' names.
const KEYPOINT_SHAPE: &str = "kpt_shape";
const KEYPOINT_NAMES: &str = "kpt_names";
/// What the predictor scales images to if it takes their size to be free.
const USUAL_SIDE: usize = 640;
/// All that the predictor reads.
const KEYS: [&str; 8] = [NAMES, SIZE, "task", "head", "stride", "batch", "args", "end2end"];

/// Whether the model carries such metadata.
pub fn is_export(model: &Model) -> bool {
    ["stride", SIZE].iter().all(|key| model.metadata(key).is_some())
}

/// The height and the width that it was exported for.
pub fn image_size(model: &Model) -> Option<[usize; 2]> {
    let text = model.metadata(SIZE)?;
    serde_json::from_str(text).or_else(|_| serde_json::from_str(text).map(|side| [side; 2])).ok()
}

/// The names of its classes in order, or none.
pub fn labels(model: &Model) -> Vec<String> {
    let text = model.metadata(NAMES).unwrap_or_default().trim();
    let (mut characters, mut labels) = (text.chars(), Vec::new());
    let (is_dictionary, mut key) = (text.starts_with('{'), None);
    let mut digits = String::new();
    while let Some(character) = characters.next() {
        match character {
            '0'..='9' => digits.push(character),
            ':' => key = std::mem::take(&mut digits).parse::<usize>().ok(),
            '\'' | '"' if is_dictionary && key.is_none() => digits = quoted(&mut characters, character),
            '\'' | '"' => labels.push((key.take().unwrap_or(labels.len()), quoted(&mut characters, character))),
            _ => {}
        }
    }
    labels.sort();
    let is_whole = labels.iter().enumerate().all(|(class, (key, _))| class == *key);
    labels.into_iter().filter(|_| is_whole).map(|(_, label)| label).collect()
}

/// The names of the keypoints of its first class, or none.
pub(crate) fn keypoint_names(model: &Model) -> Vec<String> {
    let list = model.metadata(KEYPOINT_NAMES).and_then(|text| text.split_once('[')).unwrap_or_default().1;
    let (mut characters, mut names) = (list.chars(), Vec::new());
    while let Some(character) = characters.next().filter(|&character| character != ']') {
        names.extend(matches!(character, '\'' | '"').then(|| quoted(&mut characters, character)));
    }
    names
}

/// A pose model with these points in that metadata, if it has any.
pub(crate) fn with_keypoints(model: &Model, skeleton: &Skeleton, numbers: usize, classes: usize) -> Result<Model> {
    let mut editor = model.edit();
    if model.metadata(KEYPOINT_SHAPE).is_some() {
        editor.set_metadata(KEYPOINT_SHAPE, &format!("{:?}", [skeleton.count, numbers]));
        let names = if skeleton.names.is_empty() { numbered(skeleton.count) } else { skeleton.names.clone() };
        let entries = Vec::from_iter((0..classes).map(|class| format!("{class}: {}", serde_json::json!(names))));
        editor.set_metadata(KEYPOINT_NAMES, &format!("{{{}}}", entries.join(", ")));
    }
    Ok(editor.finish()?)
}

/// A model that has lost its masks or its keypoints, with metadata that says so.
pub(crate) fn as_plain_detector(model: &Model) -> Result<Model> {
    let mut editor = model.edit();
    for (key, value) in
        [("task", "detect"), ("head", "Detect")].into_iter().filter(|(key, _)| model.metadata(key).is_some())
    {
        editor.set_metadata(key, value);
    }
    editor.proto_mut().metadata_props.retain(|entry| ![KEYPOINT_SHAPE, KEYPOINT_NAMES].contains(&entry.key.as_str()));
    Ok(editor.finish()?)
}

/// The rest of a Python string.
fn quoted(characters: &mut std::str::Chars, quote: char) -> String {
    let mut text = String::new();
    while let Some(character) = characters.next().filter(|&character| character != quote) {
        let escape = if character == '\\' { characters.next() } else { None };
        let mut code =
            |length| char::from_u32(u32::from_str_radix(&String::from_iter(characters.take(length)), 16).ok()?);
        text.extend(match escape {
            None => Some(character),
            Some('x') => code(2),
            Some('u') => code(4),
            Some('U') => code(8),
            Some('n') => Some('\n'),
            Some('r') => Some('\r'),
            Some('t') => Some('\t'),
            other => other,
        });
    }
    text
}

/// The model without that metadata, if it was exported as a classifier.
pub(crate) fn without_classifier_metadata(model: &Model) -> Result<Model> {
    let mut editor = model.edit();
    if is_export(model) && model.metadata("task") == Some("classify") {
        editor.proto_mut().metadata_props.retain(|entry| !KEYS.contains(&entry.key.as_str()));
    }
    Ok(editor.finish()?)
}

/// The model with its new classes and size in that metadata, if it has any, and with the batch size that it came with.
pub(crate) fn updated(model: &Model, metadata: &Metadata) -> Result<Model> {
    let mut editor = model.edit();
    let output = model.outputs().into_iter().find(|output| output.name == metadata.output);
    let outputs = output.and_then(|output| output.shape?.get(1)?.fixed()).unwrap_or_default();
    let names = if metadata.labels.is_empty() { numbered(outputs) } else { metadata.labels.clone() };
    if !labels(model).is_empty() {
        let entry = |(class, label): (usize, &String)| format!("{class}: {}", serde_json::json!(label));
        editor.set_metadata(NAMES, &format!("{{{}}}", Vec::from_iter(names.iter().enumerate().map(entry)).join(", ")));
    }
    if let Some(image) = metadata.image.as_ref().filter(|_| model.metadata(SIZE).is_some()) {
        editor.set_metadata(SIZE, &format!("{:?}", [image.height, image.width]));
    }
    // The predictor takes a batch axis with a name to mean that the image's size is free too, and then ignores `imgsz`.
    let has_one_size = |input: &ValueSpec| input.shape.iter().flatten().skip(1).all(|dim| dim.fixed().is_some());
    let batch = if model.inputs().iter().all(has_one_size) {
        Some(Dim::Fixed(model.metadata("batch").and_then(|batch| batch.parse().ok()).unwrap_or(1)))
    } else {
        metadata.image.as_ref().filter(|image| image.height.max(image.width) != USUAL_SIDE).map(|_| Dim::Unknown)
    };
    if let Some(batch) = batch.filter(|_| is_export(model)) {
        let declared = |mut spec: ValueSpec| {
            let leading = spec.shape.iter_mut().filter_map(|dims| dims.first_mut());
            leading.filter(|dim| dim.fixed().is_none()).for_each(|dim| *dim = batch.clone());
            spec
        };
        model.inputs().into_iter().for_each(|input| editor.set_input(&declared(input)));
        model.outputs().into_iter().for_each(|output| editor.set_output(&declared(output)));
        editor.forget_inner_shapes();
    }
    Ok(editor.finish()?)
}
