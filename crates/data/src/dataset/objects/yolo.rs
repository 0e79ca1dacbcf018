//! YOLO: a text file of boxes, polygons or keypoints for each image, and a `data.yaml` or a `classes.txt` that names
//! classes.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use onnxfit_coco::{Annotation, Geometry, Id, Image, Segmentation};

use super::pose::{Pose, has_visibilities};
use super::sheet::extent;
use super::summary::Kind;
use super::yaml::{Settings, settings};
use super::{Reading, SNIFFED_FILES, Scene, Scenes, Splits, with_extension};
use crate::dataset::describe::some_of;
use crate::dataset::discover::{split_by_folder, split_of_word};
use crate::dataset::files::{Files, above, all_lines, lines, path_of, places, stem};
use crate::format::parse_number;
use crate::images::is_image_name;
use crate::limits::{MAX_CLASSES, MAX_SAMPLE_BYTES};
use crate::source::{Blob, Entry};
use crate::{Error, Origin, Result, Split};

/// Coordinates are parts of the image's sides. One beyond this is in pixels, and no box that merely sticks out.
pub(super) const FARTHEST: f64 = 4.0;

const NO_TRAIN: &str = "`train` must name a folder or a list of images, and there must be some";

const PARTS: [(Split, &[&str]); 3] =
    [(Split::Train, &["train"]), (Split::Validation, &["val", "valid", "validation"]), (Split::Test, &["test"])];

struct Labels {
    names: Vec<String>,
    /// What the settings say about keypoints.
    pose: Pose,
}

pub(super) fn read_folder(reading: &mut Reading<'_>, entries: &[Entry]) -> Result<Option<Splits>> {
    let is_settings =
        |file: &Blob| Files::mentions(file, &["train:", "Train:"]) && Files::mentions(file, &["names:", "nc:"]);
    let candidates = with_extension(entries, &["yaml", "yml"]).into_iter().take(SNIFFED_FILES);
    let files: Vec<&Entry> = candidates.filter(|entry| is_settings(&entry.blob)).collect();
    match (&files[..], files.iter().find(|entry| entry.path == "data.yaml")) {
        ([file], _) | (_, Some(file)) => read_settings(reading, &file.blob).map(Some),
        ([], _) => read_without_settings(reading, reading.data, entries, None),
        _ => {
            let names = some_of(files.iter().map(|entry| &entry.path));
            Err(Error::input(reading.data.display(), format!("name the one to use of {names}")))
        }
    }
}

/// labelImg, Label Studio, CVAT and Darknet write only a list of names. One part of an export has its settings above.
/// `named` is a file of settings that has the classes, but no paths.
fn read_without_settings(
    reading: &mut Reading<'_>,
    root: &Path,
    entries: &[Entry],
    named: Option<&Blob>,
) -> Result<Option<Splits>> {
    let is_current = !reading.options.is_first_edition;
    let is_list = |entry: &&Entry| {
        let name = if is_current { entry.file_name().to_lowercase() } else { entry.file_name().into() };
        matches!(&*name, "classes.txt" | "classes.names" | "obj.names" | "_darknet.labels")
            || (is_current && name.ends_with(".names"))
    };
    let is_label = |entry: &Entry| {
        let folder = entry.path.split('/').find(|folder| !is_current || split_of_word(folder).is_none());
        entry.extension() == "txt"
            && folder.is_some_and(|name| name == "labels" || (is_current && name.eq_ignore_ascii_case("labels")))
    };
    let with_names = with_extension(entries, &["yaml", "yml"]).into_iter().take(SNIFFED_FILES).map(|entry| &entry.blob);
    let list = entries.iter().find(is_list).filter(|_| named.is_none());
    let named = named.or_else(|| with_names.filter(|_| is_current).find(|file| Files::mentions(file, &["names:"])));
    if list.is_none() && named.is_none() && !entries.iter().any(is_label) {
        return Ok(None);
    }
    reading.files.reach(root)?;
    let mut images = entries.to_vec();
    if let Some(folder) = reading.options.images.as_deref() {
        reading.files.reach(folder)?;
        let within = |blob: &Blob| path_of(blob).strip_prefix(folder).unwrap_or(path_of(blob)).display().to_string();
        images = reading.files.below(folder)?.into_iter().map(|blob| Entry { path: within(&blob), blob }).collect();
    }
    images.retain(|entry| is_image_name(&entry.path));
    if images.iter().all(|entry| label_file(reading, root, &entry.blob).is_none()) {
        return Ok(None);
    }
    let (labels, source) = match (list, named.cloned().or_else(|| reading.files.get(&above(root).join("data.yaml")))) {
        (Some(Entry { blob, .. }), _) => {
            let names = all_lines(&reading.files.text(blob)?).map(|(_, name)| name.into()).collect();
            (Labels { names, pose: Pose::default() }, blob.clone())
        }
        (None, Some(file)) => (Labels::of(&settings(&reading.files.text(&file)?, file.name())?, &file)?, file),
        (None, None) => {
            let cause = "it has YOLO labels, but no names for their classes; put one on each line of a classes.txt";
            return Err(Error::input(root.display(), cause));
        }
    };
    let mut parts = listed_parts(reading, root, entries)?;
    if !parts.contains_key(&Split::Train) {
        let found = |entry: &Entry| (entry.path.clone(), Some(entry.blob.clone()));
        let by_folder = split_by_folder(images.iter().collect()).into_iter();
        parts = by_folder.map(|(split, images)| (split, images.into_iter().map(found).collect())).collect();
    }
    Ok(Some(parts.into_iter().map(|(split, images)| (split, labels.read(reading, root, images, &source))).collect()))
}

/// The images that Darknet's `train.txt`, `valid.txt` and `test.txt` name.
fn listed_parts(reading: &mut Reading<'_>, root: &Path, entries: &[Entry]) -> Result<BTreeMap<Split, Images>> {
    let (roots, mut parts) = ([root.to_path_buf()], BTreeMap::<_, Images>::new());
    for list in with_extension(entries, &["txt"]).into_iter().filter(|entry| !entry.path.contains('/')) {
        let Some(split) = split_of_word(stem(&list.path)) else { continue };
        let images = images_at(&mut reading.files, &roots, &list.path)?;
        // A file that leads to no image holds the labels of one that is called so.
        if let Some(images) = images.filter(|images| images.iter().any(|(_, file)| file.is_some())) {
            parts.entry(split).or_default().extend(images);
        }
    }
    Ok(parts)
}

pub(super) fn read_settings(reading: &mut Reading<'_>, file: &Blob) -> Result<Splits> {
    let settings = settings(&reading.files.text(file)?, file.name())?;
    let labels = Labels::of(&settings, file)?;
    let paths = |keys: &[&str]| -> Vec<&String> {
        let items = keys.iter().find_map(|key| settings.get(*key)).into_iter().flat_map(|setting| &setting.items);
        items.filter(|item| !matches!(item.as_str(), "" | "~" | "null")).collect()
    };

    // `path` is often relative to a folder that only its author's tool knew, so the file's own folder is tried too.
    let own = [reading.options.images.as_deref().map_or_else(|| above(path_of(file)), PathBuf::from)];
    reading.files.reach(&own[0])?;
    if paths(&["train"]).is_empty() {
        let root = above(path_of(file));
        reading.files.reach(&root)?;
        let entry = |blob: Blob| {
            let within = path_of(&blob).strip_prefix(&root).unwrap_or(path_of(&blob)).to_string_lossy();
            Entry { path: within.replace('\\', "/").trim_start_matches("./").into(), blob }
        };
        let entries = Vec::from_iter(reading.files.below(&root)?.into_iter().map(entry));
        return read_without_settings(reading, &root, &entries, Some(file))?.ok_or_else(|| file.error(NO_TRAIN));
    }
    let stated = paths(&["path"]).into_iter().flat_map(|path| places(&own, path, 1));
    let mut roots: Vec<PathBuf> = stated.filter(|root| reading.files.is_folder(root)).collect();
    // Ultralytics also takes it from the working folder.
    let from_here =
        paths(&["path"]).into_iter().map(PathBuf::from).filter(|root| root.is_dir() && own[0].join(".").is_dir());
    roots.extend(from_here.filter(|_| !reading.options.is_first_edition));
    roots.extend(own);

    let mut splits = Splits::new();
    for (split, keys) in PARTS {
        let (written, mut images) = (paths(keys), Vec::new());
        for path in &written {
            match images_at(&mut reading.files, &roots, path)? {
                Some(found) => images.extend(found),
                // Exports name all three parts, whichever they have.
                None if split != Split::Train && written.len() == 1 => {
                    tracing::warn!("{}: left out the {split} part, as {path} was not found", file.name());
                }
                None => return Err(file.error(format_args!("`{}`: {path} was not found", keys[0]))),
            }
        }
        if !images.is_empty() {
            splits.insert(split, labels.read(reading, &above(path_of(file)), images, file));
        } else if split == Split::Train {
            return Err(file.error(NO_TRAIN));
        }
    }
    Ok(splits)
}

fn class_names(settings: &Settings) -> Result<Vec<String>, String> {
    let index = |text: &String| {
        let number = text.parse::<f64>().ok().filter(|number| number.fract() == 0.0);
        number.filter(|number| (0.0..=MAX_CLASSES as f64).contains(number)).map(|number| number as usize)
    };
    let count = settings.get("nc").map(|count| index(&count.items.concat()));
    let count =
        count.map(|count| count.ok_or(format!("`nc` must be a whole number up to {MAX_CLASSES}"))).transpose()?;
    let names: Vec<String> = match settings.get("names") {
        None => (0..count.ok_or("it has no `names` of classes")?).map(|index| index.to_string()).collect(),
        Some(names) if names.is_partial => return Err("`names` must be a plain list, or map numbers to names".into()),
        Some(names) if names.is_map => {
            let pair = |[key, name]: &[String; 2]| Some((index(key)?, name.clone()));
            let by_index: Option<BTreeMap<_, _>> = names.items.as_chunks().0.iter().map(pair).collect();
            let mut by_index = by_index.ok_or(format!("the keys of `names` must be numbers up to {MAX_CLASSES}"))?;
            let end = by_index.last_key_value().map_or(0, |(last, _)| last + 1);
            (0..end).map(|index| by_index.remove(&index).unwrap_or_else(|| index.to_string())).collect()
        }
        Some(names) if matches!(&names.items[..], [file] if file.ends_with(".txt") || file.ends_with(".names")) => {
            return Err("`names` must list the classes themselves, and not a file of them".into());
        }
        Some(names) => names.items.clone(),
    };
    match count {
        Some(count) if count != names.len() => Err(format!("`nc` is {count}, but there are {} names", names.len())),
        _ => Ok(names),
    }
}

/// Images as they are written, each with its file if it was found.
type Images = Vec<(String, Option<Blob>)>;

/// The images in a folder, or those that a text file lists. `None` if there is neither.
fn images_at(files: &mut Files<'_>, roots: &[PathBuf], written: &str) -> Result<Option<Images>> {
    for path in places(roots, written, 2) {
        if files.is_folder(&path) {
            let images = files.below(&path)?.into_iter().filter(|file| is_image_name(file.name()));
            return Ok(Some(images.map(|file| (file.name().into(), Some(file))).collect()));
        } else if let Some(list) = files.get(&path) {
            if is_image_name(list.name()) {
                return Ok(Some(vec![(written.into(), Some(list))]));
            }
            let (text, folders) = (files.text_within(&list, MAX_SAMPLE_BYTES)?, [&[above(&path)], roots].concat());
            let find =
                |(_, line): (usize, &str)| (line.into(), places(&folders, line, 2).find_map(|at| files.get(&at)));
            return Ok(Some(lines(&text).map(find).collect()));
        }
    }
    Ok(None)
}

/// An image's labels. One from the folder of `--images` is first taken to lie in the data's own `root`.
fn label_file(reading: &mut Reading<'_>, root: &Path, image: &Blob) -> Option<Blob> {
    let within = reading.options.images.as_deref().and_then(|folder| path_of(image).strip_prefix(folder).ok());
    let moved = within.into_iter().flat_map(|within| [root.join(within), root.join("images").join(within)]);
    moved.chain([path_of(image).into()]).find_map(|path| labels_near(&mut reading.files, &path))
}

/// Labels lie in a tree like the image's own, with `labels` for the last `images`, or else beside it.
fn labels_near(files: &mut Files<'_>, image: &Path) -> Option<Blob> {
    let beside = image.with_extension("txt");
    let is_images = |folder: &&Path| {
        folder.file_name().is_some_and(|name| name.eq_ignore_ascii_case("images") || name == "JPEGImages")
    };
    let images = beside.ancestors().find(is_images);
    let apart = images.and_then(|images| Some((above(images), beside.strip_prefix(images).ok()?)));
    let apart = apart.iter().flat_map(|(root, inner)| ["labels", "Labels"].map(|name| root.join(name).join(inner)));
    apart.chain([beside.clone()]).find_map(|path| files.get(&path))
}

fn at_line(file: &Origin, number: usize) -> Origin {
    file.clone().at(format_args!("line {number}"))
}

fn numbers_of(line: &str) -> Result<Vec<f64>, String> {
    let number = |word: &str| {
        let number = parse_number(&word.trim_end_matches(',').replace(',', "."));
        number.ok_or_else(|| format!("{:?} is not a number", word.chars().take(40).collect::<String>()))
    };
    line.split_whitespace().map(number).collect()
}

impl Labels {
    fn of(settings: &Settings, file: &Blob) -> Result<Self> {
        let names = class_names(settings).map_err(|cause| file.error(cause))?;
        Ok(Self { names, pose: Pose::of(settings, file) })
    }

    /// `source` is the file that led to the images, and `root` the data's folder.
    fn read(&self, reading: &mut Reading<'_>, root: &Path, images: Images, source: &Blob) -> Scenes {
        let categories = self.names.iter().zip(0..).map(|(name, id)| (name.trim().into(), Some(Id::Integer(id))));
        let mut scenes = Scenes { categories: categories.collect(), ..Scenes::default() };
        scenes.record(self.names.join("\n").as_bytes());
        let is_current = !reading.options.is_first_edition;
        // Each image's lines wait until it is known whether they hold keypoints.
        let mut rows_by_image = Vec::new();
        for (written, image) in images {
            let file = image.as_ref().and_then(|image| label_file(reading, root, image));
            let origin = Origin::file(file.as_ref().or(image.as_ref()).unwrap_or(source).name());
            reading.faults.add_many(Kind::NoLabels, u64::from(image.is_some() && file.is_none()), &origin);
            let mut scene = Scene::new(Image::new(0, None), &written, image, origin);
            let mut rows = Vec::new();
            if let Some(file) = file {
                scene.objects = reading.files.text(&file).and_then(|text| {
                    scenes.record(text.as_bytes());
                    let mut seen = HashSet::new();
                    for (number, line) in lines(&text) {
                        let numbers = numbers_of(line).map_err(|cause| at_line(&scene.origin, number).error(cause))?;
                        if is_current && !seen.insert(Vec::from_iter(numbers.iter().map(|number| number.to_bits()))) {
                            reading.faults.add(Kind::Repeated, at_line(&scene.origin, number));
                        } else {
                            rows.push((number, numbers));
                        }
                    }
                    Ok(Vec::new())
                });
            }
            scenes.scenes.push(scene);
            rows_by_image.push(rows);
        }
        let mut rows = rows_by_image.iter().flatten().map(|(_, numbers)| numbers).filter(|_| is_current);
        let pose = self.pose.seen_in(rows.find(|numbers| has_visibilities(numbers)).map(Vec::len));
        for (scene, rows) in scenes.scenes.iter_mut().zip(rows_by_image).filter(|(scene, _)| scene.objects.is_ok()) {
            let object = |(number, numbers): (usize, Vec<f64>)| -> Result<Annotation> {
                let (place, has_keypoints) = (|| at_line(&scene.origin, number), pose.claims(&numbers));
                let mut object = self.object(&numbers, has_keypoints).map_err(|cause| place().error(cause))?;
                match has_keypoints.then(|| pose.keypoints(&numbers[5..])) {
                    Some(Ok(keypoints)) => object.geometry.keypoints = keypoints.into(),
                    Some(Err(cause)) => _ = scene.keypoint_fault.get_or_insert(place().error(cause)),
                    None => {}
                }
                Ok(object)
            };
            scene.objects = rows.into_iter().map(object).collect();
        }
        pose.describe(&mut scenes);
        scenes
    }

    /// One line, with its coordinates still as parts of the image's sides.
    fn object(&self, numbers: &[f64], has_keypoints: bool) -> Result<Annotation, String> {
        let (class, coordinates) = match numbers.len() {
            // A sixth number is a model's confidence.
            count if count == 5 || count == 6 || has_keypoints => (numbers[0], &numbers[1..5]),
            count if count > 6 && count % 2 == 1 => (numbers[0], &numbers[1..]),
            count => {
                return Err(format!(
                    "expected a class and then a box's centre and size or a polygon's points, but found {count} numbers"
                ));
            }
        };
        if class as usize as f64 != class || class as usize >= self.names.len() {
            return Err(format!("class {class} is out of range: there are {}, numbered from 0", self.names.len()));
        } else if let Some(far) = coordinates.iter().find(|value| value.abs() > FARTHEST) {
            return Err(format!("{far} is out of range: coordinates run from 0 to 1, and are not pixels"));
        }
        let geometry = match *coordinates {
            [x, y, width, height] => Geometry::from_box([x - width / 2.0, y - height / 2.0, width, height]),
            _ => {
                let [x, y, right, bottom] = extent(coordinates.as_chunks().0);
                let outline = Segmentation::Polygons(vec![coordinates.to_vec()].into());
                Geometry::from_box([x, y, right - x, bottom - y]).with_mask(outline)
            }
        };
        Ok(Annotation::new(0, class as usize, geometry))
    }
}
