//! Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of the image's sides.

use std::collections::HashSet;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value as Json;

use super::Reading;
use super::sheet::{Shape, Shapes, Sheet, read_json, size_of};
use super::summary::Kind;
use crate::dataset::discover::split_of;
use crate::dataset::files::{Files, path_of, places};
use crate::images::is_image_name;
use crate::source::{Blob, Entry};
use crate::{Form, Origin, Result};

pub(super) fn claims(file: &Blob) -> bool {
    let kinds =
        ["\"rectanglelabels\"", "\"polygonlabels\"", "\"ellipselabels\"", "\"keypointlabels\"", "\"brushlabels\""];
    Files::mentions(file, &kinds)
        || (Files::mentions(file, &["\"image_rotation\""]) && Files::mentions(file, &["\"from_name\""]))
}

pub(super) fn read(reading: &mut Reading<'_>, entry: &Entry) -> Result<Vec<Sheet>> {
    let (file, json) = (&entry.blob, read_json(reading, &entry.blob)?);
    let (folders, mut sheets) = (super::coco::image_folders(reading, path_of(file))?, Vec::new());
    for (number, task) in (1..).zip(json.as_array().map_or(std::slice::from_ref(&json), Vec::as_slice)) {
        let origin = Origin::file(file.name()).at(format_args!("task {number}"));
        let Some(regions) = regions(task, &origin, reading) else {
            reading.faults.add(Kind::Unlabelled, origin);
            continue;
        };
        let data = task["data"].as_object().or(task.as_object()).into_iter().flat_map(|data| data.values());
        let written = data.filter_map(Json::as_str).map(path_in).find(|path| is_image_name(path));
        let written = written.ok_or_else(|| origin.clone().error("it names no image"))?;
        let stated = |region: &&Json| size_of(region["original_width"].as_f64(), region["original_height"].as_f64());
        let (size, image) = (regions.iter().find_map(stated), find(&mut reading.files, &folders, &written));
        let split = split_of(&entry.path, Form::LabelStudio);
        let mut sheet = Sheet { origin, split, written, file: image, size, shapes: Ok(Vec::new()) };
        sheet.shapes = shapes(&regions, sheet.sides()).map_err(|cause| sheet.origin.clone().error(cause));
        sheets.push(sheet);
    }
    Ok(sheets)
}

/// The regions of the task's annotation, if it has one: the one marked as the truth, else the last.
fn regions<'a>(task: &'a Json, origin: &Origin, reading: &mut Reading<'_>) -> Option<Vec<&'a Json>> {
    if !task["data"].is_object() {
        let lists = task.as_object()?.values().filter_map(Json::as_array);
        let regions = Vec::from_iter(lists.flatten().filter(|region| region.is_object()));
        return (!regions.is_empty() || task["annotation_id"].is_number()).then_some(regions);
    }
    let all = task["annotations"].as_array().or(task["completions"].as_array())?;
    let done = || all.iter().filter(|annotation| annotation["was_cancelled"] != true);
    reading.faults.add_many(Kind::Superseded, done().count().saturating_sub(1) as u64, origin);
    let chosen = done().max_by_key(|annotation| annotation["ground_truth"] == true)?;
    Some(chosen["result"].as_array()?.iter().collect())
}

/// The path in an address such as `/data/upload/1/a.jpg` or `/data/local-files/?d=set/a.jpg`.
fn path_in(address: &str) -> String {
    let path = address.split_once("?d=").map_or(address, |(_, path)| path);
    percent_decode_str(path.split('?').next().unwrap_or_default()).decode_utf8_lossy().into()
}

/// An upload gets eight hexadecimal digits before its name, which the user's own copy lacks.
fn find(files: &mut Files<'_>, folders: &[PathBuf], written: &str) -> Option<Blob> {
    let name = written.rsplit(['/', '\\']).next().unwrap_or_default().split_once('-');
    let own = name.filter(|(mark, _)| mark.len() == 8 && mark.bytes().all(|byte| byte.is_ascii_hexdigit()));
    // An upload's spaces become underscores.
    let spaced = own.map(|(_, name)| name.replace('_', " "));
    let mut names = [written].into_iter().chain(own.map(|(_, name)| name)).chain(spaced.as_deref());
    names.find_map(|name| places(folders, name, 1).find_map(|path| files.get(&path)))
}

fn label_of(value: &Json) -> Option<&str> {
    value.as_object()?.iter().find(|(key, _)| key.ends_with("labels")).and_then(|(_, labels)| labels[0].as_str())
}

fn shapes(regions: &[&Json], [width, height]: [f64; 2]) -> Result<Shapes, String> {
    let value_of = |region| -> &Json { Json::get(region, "value").unwrap_or(region) };
    // Each control that describes a region repeats it, under the same id.
    let labelled = regions.iter().filter(|region| label_of(value_of(region)).is_some());
    let labelled: HashSet<_> = labelled.filter_map(|region| region["id"].as_str()).collect();
    let (mut shapes, mut seen) = (Shapes::new(), HashSet::new());
    for (position, &region) in (1..).zip(regions) {
        let (value, id) = (value_of(region), region["id"].as_str());
        let label = label_of(value);
        if id.is_some_and(|id| (label.is_none() && labelled.contains(id)) || !seen.insert(id)) {
            continue;
        }
        let fault = |cause: &dyn std::fmt::Display| format!("its region {position}: {cause}");
        let number = |key: &str| value[key].as_f64().ok_or_else(|| fault(&format_args!("`{key}` is not a number")));
        let point = |x, y| Ok::<_, String>([number(x)? * width / 100.0, number(y)? * height / 100.0]);
        let (has, degrees) = (|key| value.get(key).is_some(), value["rotation"].as_f64().unwrap_or(0.0));
        let shape = if has("rle") {
            return Err(fault(&"brush masks are not read; export the project as COCO"));
        } else if has("points") {
            let points = Vec::<[f64; 2]>::deserialize(&value["points"]).map_err(|cause| fault(&cause))?;
            Shape::polygon(points.into_iter().flat_map(|[x, y]| [x * width / 100.0, y * height / 100.0]).collect())
        } else if has("radiusX") {
            Shape::ellipse(point("x", "y")?, point("radiusX", "radiusY")?, degrees)
        } else if has("height") || has("rectanglelabels") {
            let ([x, y], [across, down]) = (point("x", "y")?, point("width", "height")?);
            Shape::rectangle([x, y, x + across, y + down], [x, y], degrees)
        } else if has("x") {
            Shape::Keypoints
        } else {
            Shape::Other
        };
        // A control with no labels draws one class.
        let lone =
            region["from_name"].as_str().filter(|_| !region["type"].as_str().unwrap_or_default().ends_with("labels"));
        shapes.push((label.or(lone).unwrap_or_default().into(), shape));
    }
    Ok(shapes)
}
