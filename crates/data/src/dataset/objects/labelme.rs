//! LabelMe: a JSON file of shapes for each image.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value as Json;

use super::Reading;
use super::sheet::{Shape, Shapes, Sheet, extent, read_json, size_of};
use crate::dataset::discover::split_of;
use crate::dataset::files::{Files, above, path_of, places, stem};
use crate::source::{Blob, Entry};
use crate::{Form, Origin, Result};

pub(super) fn claims(file: &Blob) -> bool {
    Files::mentions(file, &["\"shapes\""]) && Files::mentions(file, &["\"imagePath\"", "\"imageHeight\""])
}

pub(super) fn read(reading: &mut Reading<'_>, entry: &Entry) -> Result<Vec<Sheet>> {
    let (file, json) = (&entry.blob, read_json(reading, &entry.blob));
    let whole = json.as_ref().unwrap_or(&Json::Null);
    let written = whole["imagePath"].as_str().unwrap_or(stem(file.name())).to_owned();
    let size = size_of(whole["imageWidth"].as_f64(), whole["imageHeight"].as_f64());

    // Files are often renamed in pairs after labelling, which leaves the name inside stale.
    let folders = super::voc::image_folders(reading, &above(path_of(file)))?;
    let image = reading.files.image(&folders, stem(file.name()));
    let image = image.or_else(|| places(&folders, &written, 1).find_map(|path| reading.files.get(&path)));
    let split = entry.path.rsplit_once('/').and_then(|(folder, _)| split_of(folder, Form::LabelMe));
    let shapes = json.and_then(|json| shapes(&json["shapes"], file));
    Ok(vec![Sheet { origin: Origin::file(file.name()), split, written, file: image, size, shapes }])
}

#[derive(Deserialize)]
struct Written {
    label: String,
    points: Vec<[f64; 2]>,
    shape_type: Option<String>,
    group_id: Option<i64>,
}

fn shapes(list: &Json, file: &Blob) -> Result<Shapes> {
    let (mut shapes, mut groups) = (Shapes::new(), HashMap::new());
    for (number, json) in (1..).zip(list.as_array().ok_or_else(|| file.error("it has no list of `shapes`"))?) {
        let origin = || Origin::file(file.name()).at(format_args!("shape {number}"));
        let Written { label, points, shape_type, group_id } =
            Written::deserialize(json).map_err(|cause| origin().error(cause))?;
        let shape = match (shape_type.as_deref().unwrap_or("polygon"), &points[..]) {
            // The corners are in the order in which they were drawn. A painted mask gives its box.
            ("rectangle" | "mask", [_, _] | [_, _, _, _]) => Shape::Box(extent(&points)),
            ("rotation" | "oriented_rectangle", [_, _, _, _]) => Shape::Rotated(points.into_flattened()),
            ("circle", &[centre, [x, y]]) => {
                Shape::ellipse(centre, [libm::hypot(x - centre[0], y - centre[1]); 2], 0.0)
            }
            (kind @ ("rectangle" | "mask" | "circle"), _) => {
                return Err(origin().error(format_args!("a {kind} needs 2 points, but it has {}", points.len())));
            }
            ("polygon", _) => Shape::polygon(points.into_flattened()),
            ("point" | "points", _) => Shape::Keypoints,
            ("line" | "linestrip" | "cuboid", _) => Shape::Other,
            (kind, _) => return Err(origin().error(format_args!("its `shape_type`, {kind:?}, is not known"))),
        };
        // Polygons of one label and one group are the pieces of one object.
        let group = group_id.filter(|_| matches!(shape, Shape::Polygons(_)));
        let first = group.map(|group| *groups.entry((label.clone(), group)).or_insert(shapes.len()));
        match (first.and_then(|first| shapes.get_mut(first)), shape) {
            (Some((_, Shape::Polygons(rings))), Shape::Polygons(more)) => rings.extend(more),
            (_, shape) => shapes.push((label, shape)),
        }
    }
    Ok(shapes)
}
