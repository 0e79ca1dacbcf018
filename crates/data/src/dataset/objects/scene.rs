//! Images with their objects, in one form for all formats.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use onnxfit_coco::{Annotation, Category, Dataset, Id, Image, Segmentation, Size};

use super::Skeleton;
use super::encode::{corners, labels};
use super::skeleton::Twins;
use super::summary::{Faults, Kind};
use crate::dataset::files::stem;
use crate::images::{Rules, upright_size};
use crate::limits::{MAX_CLASSES, MAX_OBJECTS};
use crate::source::Blob;
use crate::{Error, Form, OpenOptions, Origin, Result};

/// The part of its box that Ultralytics takes an object with keypoints to cover. Their similarity depends on the area.
const COVERED: f64 = 0.53;

pub(in crate::dataset) struct Scene {
    /// Its size is the stated one, else the image's own.
    pub image: Image,
    pub file: Blob,
    /// Why the image cannot be used, as far as opening found out.
    pub image_fault: Option<Error>,
    /// Why it cannot be used for keypoints. Those that are at fault have been left out.
    pub keypoint_fault: Option<Error>,
    /// Where the objects are written.
    pub origin: Origin,
    /// Their categories are positions in [`Scenes::categories`].
    pub objects: Result<Vec<Annotation>>,
}

impl Scene {
    /// A scene with no objects yet. `image` is the file that was found for the name `written`.
    pub fn new(mut image: Image, written: &str, file: Option<Blob>, origin: Origin) -> Self {
        let missing = || origin.clone().error(format_args!("its image, {written}, was not found"));
        let image_fault = file.is_none().then(missing);
        let file = file.unwrap_or_else(|| Blob::local(PathBuf::from(written), None));
        image.file_name.get_or_insert_with(|| file.name().rsplit(['/', '\\']).next().unwrap_or_default().into());
        Self { image, file, image_fault, keypoint_fault: None, origin, objects: Ok(Vec::new()) }
    }

    pub fn file_name(&self) -> &str {
        self.image.file_name.as_deref().unwrap_or_default()
    }

    pub fn check_image(&self) -> Result<()> {
        self.image_fault.clone().map_or(Ok(()), Err)
    }

    /// Refuses an image that is not the size for which the objects were drawn.
    pub fn check_size(&self, found: Size) -> Result<()> {
        let Some(stated) = self.image.size.filter(|&stated| stated != found) else { return Ok(()) };
        let is_turned = (stated.width, stated.height) == (found.height, found.width);
        let hint = if is_turned { "; the tool that labelled it may have ignored its EXIF rotation" } else { "" };
        Err(self.file.error(format_args!(
            "the image is {} wide and {} high, but {} says {} and {}{hint}",
            found.width, found.height, self.origin, stated.width, stated.height
        )))
    }

    /// The objects, unless this is a bad sample.
    pub fn usable(&self) -> Result<&[Annotation]> {
        let objects = self.objects.as_deref().map_err(Error::clone)?;
        self.check_image().map(|()| objects)
    }

    fn measure(&mut self, rules: Rules) -> Result<()> {
        let (height, width) = upright_size(&self.file, rules)?;
        let size = Size::new(height as u32, width as u32);
        self.check_size(size)?;
        self.image.size = Some(size);
        Ok(())
    }

    /// Counts what is odd about the objects. COCO's all stay, so that scores are those of other tools on that file.
    fn audit(&mut self, form: Form, size: Size, faults: &mut Faults) -> Result<()> {
        let Ok(objects) = &mut self.objects else { return Ok(()) };
        let origin = &self.origin;
        if objects.len() > MAX_OBJECTS {
            let cause = format!("its {} objects are over the limit of {MAX_OBJECTS}", objects.len());
            return Err(origin.clone().error(cause));
        }
        let (width, height) = (f64::from(size.width), f64::from(size.height));
        let mut kept = Vec::with_capacity(objects.len());
        for mut object in objects.drain(..) {
            if form == Form::Yolo {
                scale(&mut object, width, height);
            }
            let bounds = object.geometry.bounds(Some(size)).map_err(|cause| origin.clone().error(cause))?;
            let fault = match bounds.map(corners) {
                Some([x1, y1, x2, y2]) if x2 > x1 && y2 > y1 && (x2 - x1 + y2 - y1).is_finite() => match () {
                    () if x2 <= 0.0 || y2 <= 0.0 || x1 >= width || y1 >= height => Some(Kind::Outside),
                    () if x1 < -1.0 || y1 < -1.0 || x2 > width + 1.0 || y2 > height + 1.0 => Some(Kind::SticksOut),
                    () => (x2 <= 1.0 && y2 <= 1.0).then_some(Kind::Fractions),
                },
                _ => Some(Kind::NoArea),
            };
            fault.into_iter().for_each(|kind| faults.add(kind, origin));
            if object.geometry.segmentation.as_ref().and_then(Segmentation::size).is_some_and(|own| own != size) {
                faults.add(Kind::MaskSize, origin);
            }
            if !matches!(fault, Some(Kind::NoArea | Kind::Outside)) || (form == Form::Coco && bounds.is_some()) {
                kept.push(object);
            }
        }
        *objects = kept;
        Ok(())
    }
}

/// Its diagonals are equally long, and halve each other.
fn is_rectangle(ring: &[f64]) -> bool {
    let &[x1, y1, x2, y2, x3, y3, x4, y4] = ring else { return false };
    let (first, second) = (libm::hypot(x3 - x1, y3 - y1), libm::hypot(x4 - x2, y4 - y2));
    (first - second).abs().max(libm::hypot(x1 + x3 - x2 - x4, y1 + y3 - y2 - y4)) <= 0.02 * first
}

/// Turns parts of the image's sides into pixels.
fn scale(object: &mut Annotation, width: f64, height: f64) {
    let scale = |values: &mut [f64]| {
        values.iter_mut().zip([width, height].into_iter().cycle()).for_each(|(value, side)| *value *= side);
    };
    object.geometry.bbox.iter_mut().for_each(|bbox| scale(bbox));
    if let Some(Segmentation::Polygons(rings)) = &mut object.geometry.segmentation {
        rings.to_mut().iter_mut().for_each(|ring| scale(ring));
    }
    if !object.geometry.keypoints.is_empty() {
        object.geometry.keypoints.to_mut().chunks_mut(3).for_each(|point| scale(&mut point[..2]));
        object.area = object.geometry.bbox.map(|[_, _, width, height]| COVERED * width * height);
    }
}

/// One split of a data set.
#[derive(Default)]
pub(in crate::dataset) struct Scenes {
    /// In the order of the classes. VOC has no ids, so it gives none.
    pub categories: Vec<(String, Option<Id>)>,
    pub scenes: Vec<Scene>,
    /// Its count is 0 if no object has keypoints.
    pub skeleton: Skeleton,
    /// What is wrong with the files' description of the keypoints.
    pub skeleton_fault: Option<Error>,
    /// For each category, the point that each of its keypoints becomes in a mirror, if that is known.
    pub twins: Vec<Option<Twins>>,
    /// The number of annotation files, and a checksum of them.
    pub files: usize,
    pub checksum: crc32fast::Hasher,
}

impl Scenes {
    /// Notes the contents of an annotation file.
    pub fn record(&mut self, contents: &[u8]) {
        self.files += 1;
        self.checksum.update(contents);
    }

    /// Finds the images' sizes, and checks the objects against them.
    pub(super) fn settle(&mut self, form: Form, options: &OpenOptions, faults: &mut Faults) {
        // In larger data, a stated size is checked when its image is decoded.
        let is_small = self.scenes.iter().map(|scene| scene.file.len()).sum::<u64>() <= options.copy_bytes;
        for scene in &mut self.scenes {
            if !options.labelled {
                (scene.image.size, scene.objects) = (None, Ok(Vec::new()));
                continue;
            }
            if scene.image_fault.is_none() && (is_small || scene.image.size.is_none()) {
                scene.image_fault = scene.measure(options.image_rules()).err();
            }
            if let Some(Err(error)) = scene.image.size.map(|size| scene.audit(form, size, faults)) {
                scene.objects = Err(error);
            }
            if let Err(error) = scene.usable() {
                faults.add(Kind::BadSample, error);
            }
        }
        if form == Form::Yolo && !options.is_first_edition {
            self.find_rotated_boxes(faults);
        }
        if form != Form::Coco {
            self.name_images();
        }
        self.tell_categories_apart();
    }

    /// YOLO writes a rotated box as a polygon. If all polygons are rectangles, they are no masks.
    fn find_rotated_boxes(&mut self, faults: &mut Faults) {
        let mut masks = self
            .scenes
            .iter()
            .flat_map(|scene| scene.objects.iter().flatten())
            .flat_map(|object| &object.geometry.segmentation);
        if !masks.all(|mask| matches!(mask, Segmentation::Polygons(rings) if is_rectangle(&rings[0]))) {
            return;
        }
        for Scene { objects, origin, .. } in &mut self.scenes {
            for object in objects.iter_mut().flatten() {
                if let Some(Segmentation::Polygons(rings)) = &object.geometry.segmentation
                    && rings[0][0] != rings[0][2]
                    && rings[0][1] != rings[0][3]
                {
                    faults.add(Kind::Rotated, &origin);
                    object.geometry.segmentation = None;
                }
            }
        }
    }

    /// Where files give no ids, an image goes by its file's name, as other tools' results files do.
    fn name_images(&mut self) {
        let id = |scene: &Scene| {
            let stem = stem(scene.file_name());
            stem.parse().map_or_else(|_| Id::from(stem), Id::Integer)
        };
        let mut ids: Vec<Id> = self.scenes.iter().map(id).collect();
        if ids.iter().collect::<HashSet<_>>().len() < ids.len() {
            ids = (1..).take(ids.len()).map(Id::Integer).collect();
        }
        self.scenes.iter_mut().zip(ids).for_each(|(scene, id)| scene.image.id = id);
    }

    /// Classes are matched by name. Of those that share one, the one with most objects keeps it as it is.
    fn tell_categories_apart(&mut self) {
        let (counts, mut owners) = (self.counts(), HashMap::<String, usize>::new());
        for (position, (name, _)) in self.categories.iter().enumerate() {
            let owner = owners.entry(name.clone()).or_insert(position);
            *owner = if counts[position] > counts[*owner] { position } else { *owner };
        }
        for (position, (name, id)) in self.categories.iter_mut().enumerate() {
            if let Some(id) = id.as_ref().filter(|_| owners[&*name] != position || name.is_empty()) {
                *name = format!("{name} ({id})").trim_start().into();
            }
        }
    }

    /// Whether some keypoint is labelled, or was meant to be.
    pub(super) fn has_keypoints(&self) -> bool {
        let is_labelled = |object: &Annotation| object.geometry.keypoints.iter().skip(2).step_by(3).any(|&v| v > 0.0);
        self.scenes
            .iter()
            .any(|scene| scene.keypoint_fault.is_some() || scene.objects.iter().flatten().any(is_labelled))
    }

    /// The number of objects of each category, without crowds.
    pub(super) fn counts(&self) -> Vec<u64> {
        let mut counts = vec![0; self.categories.len()];
        let objects = self.scenes.iter().flat_map(|scene| scene.objects.as_deref().unwrap_or_default());
        objects.for_each(|object| counts[object.category] += u64::from(!object.crowd));
        counts
    }

    /// Refuses a part that nothing can be learnt from or scored on.
    pub(super) fn check_usable(&self, name: &str, labelled: bool) -> Result<()> {
        let Some(first) = self.scenes.first() else { return Err(Error::input(name, "it names no images")) };
        let cause = if self.categories.len() > MAX_CLASSES {
            format!("it has more than {MAX_CLASSES} classes")
        } else if let Some(Err(error)) = self.scenes.iter().all(|scene| scene.usable().is_err()).then(|| first.usable())
        {
            let is_lost = first.objects.is_ok() && first.file.len() == 0;
            let advice = if is_lost { "; --images names the images' folder" } else { "" };
            format!("none of its {} images can be used. The first: {error}{advice}", self.scenes.len())
        } else if labelled && self.scenes.iter().all(|scene| scene.objects.as_ref().is_ok_and(Vec::is_empty)) {
            format!("no image has an object, starting with {}", first.origin)
        } else {
            return Ok(());
        };
        Err(Error::input(name, cause))
    }

    /// Some of the scenes as COCO's ground truth. Bad samples are in it, with no objects.
    pub fn truth(&self, scenes: impl Iterator<Item = usize>, classes: &[String], name: &str) -> Result<Dataset> {
        let labels = labels(self, classes);
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for scene in scenes.map(|index| &self.scenes[index]) {
            for object in scene.usable().unwrap_or_default() {
                let mut object = object.clone();
                object.category = labels[object.category].clone().map_err(|cause| scene.origin.clone().error(cause))?;
                object.image = images.len();
                annotations.push(object);
            }
            images.push(scene.image.clone());
        }
        let mut ids = vec![None; classes.len()];
        for ((_, id), label) in self.categories.iter().zip(&labels) {
            label.iter().for_each(|&label| ids[label].clone_from(id));
        }
        let taken: HashSet<&Id> = self.categories.iter().filter_map(|(_, id)| id.as_ref()).collect();
        let mut unused = (1..).map(Id::Integer).filter(|id| !taken.contains(id));
        let category = |(id, name): (Option<Id>, &String)| Some(Category::new(id.or_else(|| unused.next())?, name));
        let categories = ids.into_iter().zip(classes).filter_map(category).collect();
        Dataset::new(images, categories, annotations).map_err(|error| Error::input(name, error))
    }
}
