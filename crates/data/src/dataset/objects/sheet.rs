//! What LabelMe, CVAT, Label Studio and tables of boxes share: images with named shapes, and their way into scenes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::f64::consts::TAU;
use std::path::Path;

use onnxfit_coco::{Annotation, Geometry, Image, Segmentation, Size};
use serde_json::Value as Json;

use super::summary::Kind;
use super::{Reading, Scene, Scenes, Splits};
use crate::dataset::files::path_of;
use crate::images::{Rules, is_image_name, upright_size};
use crate::limits::MAX_EXPORT_BYTES;
use crate::source::{Blob, Entry};
use crate::{Origin, Result, Split};

const ELLIPSE_POINTS: usize = 48;

/// In the image's pixels.
#[derive(Debug)]
pub(super) enum Shape {
    /// Two opposite corners.
    Box([f64; 4]),
    /// The corners of a box that is not upright.
    Rotated(Vec<f64>),
    Polygons(Vec<Vec<f64>>),
    /// With the corners of its box.
    Mask([f64; 4], Segmentation<'static>),
    Keypoints,
    /// Something with no area, such as a line or a tag.
    Other,
}

/// Turns points clockwise, as an image shows it.
fn turned(points: impl Iterator<Item = [f64; 2]>, [x0, y0]: [f64; 2], degrees: f64) -> Vec<f64> {
    let (sin, cos) = libm::sincos(degrees.to_radians());
    points.flat_map(|[x, y]| [x0 + (x - x0) * cos - (y - y0) * sin, y0 + (x - x0) * sin + (y - y0) * cos]).collect()
}

/// The corners of the box around some points.
pub(super) fn extent<'a>(points: impl IntoIterator<Item = &'a [f64; 2]>) -> [f64; 4] {
    let grow = |[x1, y1, x2, y2]: [f64; 4], &[x, y]: &[f64; 2]| [x1.min(x), y1.min(y), x2.max(x), y2.max(y)];
    points.into_iter().fold([f64::MAX, f64::MAX, f64::MIN, f64::MIN], grow)
}

impl Shape {
    pub fn rectangle(corners @ [x1, y1, x2, y2]: [f64; 4], pivot: [f64; 2], degrees: f64) -> Self {
        if degrees % 360.0 == 0.0 {
            return Self::Box(corners);
        }
        Self::Rotated(turned([[x1, y1], [x2, y1], [x2, y2], [x1, y2]].into_iter(), pivot, degrees))
    }

    pub fn ellipse(centre: [f64; 2], radii: [f64; 2], degrees: f64) -> Self {
        let angles = (0..ELLIPSE_POINTS).map(|step| libm::sincos(TAU * step as f64 / ELLIPSE_POINTS as f64));
        let points = angles.map(|(sin, cos)| [centre[0] + radii[0] * cos, centre[1] + radii[1] * sin]);
        Self::Polygons(vec![turned(points, centre, degrees)])
    }

    pub fn polygon(ring: Vec<f64>) -> Self {
        if ring.len() < 6 { Self::Other } else { Self::Polygons(vec![ring]) }
    }

    /// What it gives an object, and what there is to say about it.
    fn geometry(self) -> (Option<Geometry<'static>>, Option<Kind>) {
        let boxed =
            |[x1, y1, x2, y2]: [f64; 4]| Geometry::from_box([x1.min(x2), y1.min(y2), (x2 - x1).abs(), (y2 - y1).abs()]);
        match self {
            Self::Box(corners @ [x1, y1, x2, y2]) => {
                (Some(boxed(corners)), (x2 < x1 || y2 < y1).then_some(Kind::Reversed))
            }
            Self::Rotated(ring) => (Some(boxed(extent(ring.as_chunks().0))), Some(Kind::Rotated)),
            Self::Polygons(rings) => {
                let bounds = boxed(extent(rings.iter().flat_map(|ring| ring.as_chunks().0)));
                (Some(bounds.with_mask(Segmentation::Polygons(rings.into()))), None)
            }
            Self::Mask(corners, mask) => (Some(boxed(corners).with_mask(mask)), None),
            Self::Keypoints => (None, Some(Kind::Keypoints)),
            Self::Other => (None, Some(Kind::OtherShape)),
        }
    }
}

/// Each with its class.
pub(super) type Shapes = Vec<(String, Shape)>;

/// One image, as a tool describes it.
pub(super) struct Sheet {
    pub origin: Origin,
    pub split: Option<Split>,
    /// The image's name as it is written, and its file if that was found.
    pub written: String,
    pub file: Option<Blob>,
    pub size: Option<Size>,
    pub shapes: Result<Shapes>,
}

impl Sheet {
    /// The width and the height, as stated or else as measured, for shapes that are given as parts of them.
    pub fn sides(&self) -> [f64; 2] {
        // An image that cannot be measured is reported as a bad sample later.
        let measured = || self.file.as_ref().and_then(|file| upright_size(file, Rules::Current).ok());
        let stated = self.size.map(|size| (size.height as usize, size.width as usize));
        stated.or_else(measured).map_or([1.0; 2], |(height, width)| [width as f64, height as f64])
    }
}

/// Tools write 0 for a size that they could not read.
pub(super) fn size_of(width: Option<f64>, height: Option<f64>) -> Option<Size> {
    let side = |side: Option<f64>| side.map(|side| side as u32).filter(|&side| side > 0);
    Some(Size::new(side(height)?, side(width)?))
}

pub(super) fn read_json(reading: &mut Reading<'_>, file: &Blob) -> Result<Json> {
    let text = reading.files.text_within(file, MAX_EXPORT_BYTES)?;
    serde_json::from_str(&text).map_err(|error| file.error(format_args!("it is not valid JSON: {error}")))
}

/// Sorts the sheets of so many files into parts. `entries` are all that the data's folder holds.
pub(super) fn into_splits(
    reading: &mut Reading<'_>,
    sheets: Vec<Sheet>,
    files: usize,
    entries: &[Entry],
) -> Result<Splits> {
    let used: HashSet<&Path> = sheets.iter().flat_map(|sheet| &sheet.file).map(path_of).collect();
    for entry in entries.iter().filter(|entry| is_image_name(&entry.path) && !used.contains(path_of(&entry.blob))) {
        reading.faults.add(Kind::LeftOut, entry.blob.name());
    }
    let has_parts = sheets.iter().any(|sheet| sheet.split == Some(Split::Train));
    let mut parts = BTreeMap::<_, Part>::from([(Split::Train, Part::default())]);
    for sheet in sheets {
        match if has_parts { sheet.split } else { Some(Split::Train) } {
            Some(split) => parts.entry(split).or_default().add(reading, sheet)?,
            None => reading.faults.add(Kind::NoPart, sheet.origin),
        }
    }
    parts.entry(Split::Train).or_default().scenes.files = files;
    Ok(parts.into_iter().map(|(split, part)| (split, part.scenes)).collect())
}

#[derive(Default)]
struct Part {
    scenes: Scenes,
    categories: HashMap<String, usize>,
    /// Where each image is described.
    claims: HashMap<String, Origin>,
}

impl Part {
    fn add(&mut self, reading: &mut Reading<'_>, sheet: Sheet) -> Result<()> {
        let Sheet { origin, written, file, size, shapes, .. } = sheet;
        if let Some(file) = &file
            && let Some(other) = self.claims.insert(file.name().into(), origin.clone())
        {
            return Err(origin.error(format_args!("its image, {}, is also that of {other}", file.name())));
        }
        self.scenes.checksum.update(format!("{:?}", shapes.as_ref().ok()).as_bytes());
        let mut scene = Scene::new(Image::new(0, size), &written, file, origin.clone());
        scene.objects = shapes.and_then(|shapes| {
            let mut objects = Vec::new();
            for (number, (name, shape)) in (1..).zip(shapes) {
                let (geometry, remark) = shape.geometry();
                remark.into_iter().for_each(|kind| reading.faults.add(kind, &origin));
                let Some(geometry) = geometry else { continue };
                if name.trim().is_empty() {
                    return Err(origin.clone().error(format_args!("its shape {number} has no label")));
                }
                objects.push(Annotation::new(0, self.category(name.trim()), geometry));
            }
            Ok(objects)
        });
        self.scenes.scenes.push(scene);
        Ok(())
    }

    fn category(&mut self, name: &str) -> usize {
        *self.categories.entry(crate::composed(name).into()).or_insert_with_key(|name| {
            self.scenes.categories.push((name.clone(), None));
            self.scenes.categories.len() - 1
        })
    }
}
