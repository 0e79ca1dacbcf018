//! Pascal VOC: an XML file for each image, and lists of them in `ImageSets`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use onnxfit_coco::{Annotation, Geometry, Image, Size};
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::Event;

use super::summary::Kind;
use super::{Reading, SNIFFED_FILES, Scene, Scenes, Splits, with_extension};
use crate::dataset::discover::{split_by_folder, split_of_word};
use crate::dataset::files::{Files, above, lines, path_of, places, stem};
use crate::format::parse_number;
use crate::images::is_image_name;
use crate::limits::{MAX_DEPTH, MAX_ROW_BYTES, MAX_SAMPLE_BYTES};
use crate::source::{Blob, Entry};
use crate::{Origin, Result, Split};

/// The folder that holds the `ImageSets` in which a list lies.
pub(super) fn root_of_list(list: &Path) -> Option<PathBuf> {
    let is_sets = |folder: &&Path| folder.file_name().is_some_and(|name| name.eq_ignore_ascii_case("ImageSets"));
    let root = |list: &Path| list.ancestors().take(3).find(is_sets).map(above);
    root(list).or_else(|| root(&list.canonicalize().ok()?))
}

pub(super) fn read_folder(reading: &mut Reading<'_>, entries: &[Entry]) -> Result<Option<Splits>> {
    let is_voc = |entry: &&Entry| {
        Files::mentions(&entry.blob, &["<annotation>", "<annotation ", "<Annotation>", "<ANNOTATION>"])
    };
    let mut files = with_extension(entries, &["xml"]);
    if !files.iter().take(SNIFFED_FILES).any(is_voc) {
        return Ok(None);
    }
    let lists = lists_by_split(entries);
    if lists.contains_key(&Split::Train) {
        let read = |(split, lists): (Split, Vec<&Entry>)| Ok((split, read_lists(reading, &lists)?));
        return lists.into_iter().map(read).collect::<Result<_>>().map(Some);
    }
    files.sort_by_key(|entry| &entry.path);
    let read = |(split, files): (Split, Vec<&Entry>)| Ok((split, read_files(reading, &files)?));
    let splits: Splits = split_by_folder(files).into_iter().map(read).collect::<Result<_>>()?;
    let used: HashSet<&Path> =
        splits.values().flat_map(|part| &part.scenes).map(|scene| path_of(&scene.file)).collect();
    for entry in entries.iter().filter(|entry| is_image_name(&entry.path) && !entry.path.contains("Segmentation")) {
        reading.faults.add_many(Kind::LeftOut, u64::from(!used.contains(path_of(&entry.blob))), entry.blob.name());
    }
    Ok(Some(splits))
}

/// The lists of `ImageSets/Main`. `trainval.txt` is the training part only where there is no `train.txt`.
fn lists_by_split(entries: &[Entry]) -> BTreeMap<Split, Vec<&Entry>> {
    let is_main = |entry: &&Entry| {
        let folder = above(Path::new(&entry.path.to_lowercase()));
        entry.blob.len() > 0 && (folder.ends_with("imagesets/main") || folder.ends_with("imagesets"))
    };
    let (mut lists, mut both) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in with_extension(entries, &["txt"]).into_iter().filter(is_main) {
        match stem(&entry.path) {
            "trainval" => both.push(entry),
            name => split_of_word(name).into_iter().for_each(|split| lists.entry(split).or_default().push(entry)),
        }
    }
    if !both.is_empty() && !lists.contains_key(&Split::Train) {
        lists.remove(&Split::Validation);
        lists.insert(Split::Train, both);
    }
    lists
}

pub(super) fn read_lists(reading: &mut Reading<'_>, lists: &[&Entry]) -> Result<Scenes> {
    let mut reader = Reader::default();
    for Entry { blob: list, .. } in lists {
        let root = root_of_list(path_of(list)).unwrap_or_default();
        reading.files.reach(&root)?;
        let text = reading.files.text_within(list, MAX_SAMPLE_BYTES)?;
        let folders = ["Annotations", "annotations"].map(|name| root.join(name));
        for (number, line) in lines(&text) {
            let find = |id: &str| {
                let name = format!("{id}.xml");
                places(&folders, &name, usize::MAX).find_map(|path| reading.files.get(&path))
            };
            // The list of one class flags each image, with -1 where the class is absent.
            let flagged = line.rsplit_once([' ', '\t']).filter(|(_, flag)| matches!(*flag, "-1" | "0" | "1"));
            let (id, file) = match (find(line), flagged) {
                (None, Some((_, "-1"))) => continue,
                (None, Some((id, _))) if is_image_name(id) => (stem(id), find(stem(id))),
                (None, Some((id, _))) => (id.trim_end(), find(id.trim_end())),
                (None, None) if is_image_name(line) || line.ends_with(".xml") => (stem(line), find(stem(line))),
                (file, _) => (line, file),
            };
            if let Some(file) = file {
                reader.add(reading, &file)?;
                continue;
            }
            let origin = Origin::file(list.name()).at(format_args!("line {number}"));
            let images = reader.image_folders(reading, &folders[0])?;
            let image = reading.files.image(images, id);
            reading.faults.add_many(Kind::NoLabels, u64::from(image.is_some()), &origin);
            reader.scenes.scenes.push(Scene::new(Image::new(0, None), id, image, origin));
        }
    }
    Ok(reader.scenes)
}

pub(super) fn read_files(reading: &mut Reading<'_>, files: &[&Entry]) -> Result<Scenes> {
    let mut reader = Reader::default();
    files.iter().try_for_each(|entry| reader.add(reading, &entry.blob))?;
    Ok(reader.scenes)
}

/// Where the images of the annotation files in the folder `own` may lie, the likeliest first.
pub(super) fn image_folders(reading: &mut Reading<'_>, own: &Path) -> Result<Vec<PathBuf>> {
    let given = reading.options.images.as_deref();
    reading.files.reach(given.unwrap_or(reading.data))?;
    // Images lie beside the files, or in a tree like theirs: `Annotations/a/1.xml`, `JPEGImages/a/1.jpg`.
    let mut folders = Vec::from_iter(given.is_none().then(|| own.to_path_buf()));
    let (mut top, mut inner) = (own.to_path_buf(), PathBuf::new());
    for _ in 0..2 {
        let usual = ["JPEGImages", "images", "Images", ""].map(|name| above(&top).join(name));
        let bases = given.map_or(usual.to_vec(), |given| vec![given.into()]);
        folders.extend(bases.iter().map(|base| base.join(&inner)));
        (inner, top) = (Path::new(top.file_name().unwrap_or_default()).join(inner), above(&top));
    }
    if given.is_none() && !reading.options.is_first_edition {
        folders.extend(["image", "img", "imgs", "photos"].map(|name| above(own).join(name)));
        // TensorFlow's layout has `annotations/xmls`.
        folders.extend(own.ends_with("xmls").then(|| top.join("images")));
    }
    folders.retain(|folder| reading.files.is_folder(folder));
    Ok(folders)
}

#[derive(Default)]
struct Reader {
    scenes: Scenes,
    categories: HashMap<String, usize>,
    /// For each folder of XML files, where its images may lie.
    folders: HashMap<PathBuf, Vec<PathBuf>>,
}

impl Reader {
    fn image_folders(&mut self, reading: &mut Reading<'_>, own: &Path) -> Result<&[PathBuf]> {
        if !self.folders.contains_key(own) {
            self.folders.insert(own.into(), image_folders(reading, own)?);
        }
        Ok(&self.folders[own])
    }

    fn add(&mut self, reading: &mut Reading<'_>, file: &Blob) -> Result<()> {
        let text = reading.files.text_with_marks(file, MAX_ROW_BYTES);
        self.scenes.record(text.as_deref().unwrap_or_default().as_bytes());
        let parsed = text.and_then(|text| parse(&text, file.name()));
        let (written, size) = parsed.as_ref().map_or(("", None), |fields| (fields.text("filename"), fields.size()));

        // Files are often renamed in pairs after labelling, which leaves the name inside stale.
        let folders = self.image_folders(reading, &above(path_of(file)))?;
        let files = &mut reading.files;
        let image = files.image(folders, stem(file.name()));
        let image = image.or_else(|| places(folders, written, 1).find_map(|path| files.get(&path)));
        let written = if written.is_empty() { stem(file.name()) } else { written };
        let mut scene = Scene::new(Image::new(0, size), written, image, Origin::file(file.name()));
        scene.objects = parsed.and_then(|fields| {
            let object = |(number, fields): (usize, &Fields)| {
                let origin = Origin::file(file.name()).at(format_args!("object {number}"));
                self.object(fields, &origin, reading).map_err(|cause| origin.error(cause))
            };
            (1..).zip(&fields.objects).map(object).collect()
        });
        self.scenes.scenes.push(scene);
        Ok(())
    }

    fn object(&mut self, fields: &Fields, origin: &Origin, reading: &mut Reading<'_>) -> Result<Annotation, String> {
        let corner = |name: &str| match fields.text(&format!("bndbox/{name}")) {
            "" => Err(format!("its <bndbox> has no <{name}>")),
            text => parse_number(&text.replace(',', ".")).ok_or_else(|| format!("<{name}> is {text:?}, not a number")),
        };
        let (x1, y1, x2, y2) = (corner("xmin")?, corner("ymin")?, corner("xmax")?, corner("ymax")?);
        reading.faults.add_many(Kind::Reversed, u64::from(x2 < x1 || y2 < y1), origin);
        let name = fields.text("name");
        if name.is_empty() {
            return Err("it has no <name>".into());
        } else if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err("its <name> is not UTF-8; name the file's encoding with --encoding".into());
        }
        let category = *self.categories.entry(name.into()).or_insert_with(|| {
            self.scenes.categories.push((name.into(), None));
            self.scenes.categories.len() - 1
        });
        let (width, height) = ((x2 - x1).abs(), (y2 - y1).abs());
        let mut object = Annotation::new(0, category, Geometry::from_box([x1.min(x2), y1.min(y2), width, height]));
        object.area = Some(width * height);
        object.crowd = parse_number(fields.text("difficult")).is_some_and(|flag| flag != 0.0);
        object.difficult = object.crowd && !reading.options.is_first_edition;
        Ok(object)
    }
}

/// The texts within an element, by their paths below it.
#[derive(Default)]
struct Fields {
    texts: HashMap<String, String>,
    objects: Vec<Fields>,
}

impl Fields {
    fn text(&self, path: &str) -> &str {
        self.texts.get(path).map_or("", |text| text.trim())
    }

    /// Tools write 0 for a size that they could not read.
    fn size(&self) -> Option<Size> {
        let side = |path| parse_number(self.text(path)).map(|side| side as u32).filter(|&side| side > 0);
        Some(Size::new(side("size/height")?, side("size/width")?))
    }

    /// The text of the element at `path`, which starts at the root. Only those that can matter are kept.
    fn text_mut(&mut self, path: &[String]) -> Option<&mut String> {
        let (fields, inner) = match path {
            [_, object, inner @ ..] if object == "object" => (self.objects.last_mut()?, inner),
            [_, inner @ ..] => (self, inner),
            [] => return None,
        };
        (inner.len() <= 2 && inner.iter().all(|name| name.len() < 16))
            .then(|| fields.texts.entry(inner.join("/")).or_default())
    }
}

fn parse(text: &str, file: &str) -> Result<Fields> {
    let mut reader = quick_xml::Reader::from_str(text);
    let config = reader.config_mut();
    (config.expand_empty_elements, config.allow_dangling_amp) = (true, true);
    let error_at = |offset: u64, cause: &dyn std::fmt::Display| {
        let line = 1 + text.bytes().take(offset as usize).filter(|&byte| byte == b'\n').count();
        Origin::file(file).at(format_args!("line {line}")).error(cause)
    };
    let (mut fields, mut path, mut has_root) = (Fields::default(), Vec::new(), false);
    loop {
        let event = reader.read_event().map_err(|error| error_at(reader.error_position(), &error))?;
        let fail = |cause: &str| Err(error_at(reader.buffer_position(), &cause));
        let piece = match event {
            Event::Start(tag) => {
                path.push(String::from_utf8_lossy(tag.local_name().as_ref()).to_lowercase());
                match &path[..] {
                    [root] if root != "annotation" || has_root => return fail("a VOC file is one <annotation>"),
                    [_, object] if object == "object" => fields.objects.push(Fields::default()),
                    deep if deep.len() > MAX_DEPTH => return fail(&format!("it is nested more than {MAX_DEPTH} deep")),
                    // A repeated element replaces the earlier one, rather than running on from it.
                    _ => fields.text_mut(&path).into_iter().for_each(String::clear),
                }
                has_root = true;
                continue;
            }
            Event::End(_) => {
                path.pop();
                continue;
            }
            Event::Text(text) => String::from_utf8_lossy(&text).into_owned(),
            Event::CData(text) => String::from_utf8_lossy(&text).into_owned(),
            Event::GeneralRef(entity) => {
                let name = String::from_utf8_lossy(&entity);
                let known = entity.resolve_char_ref().ok().flatten().map(String::from);
                known.or(resolve_xml_entity(&name).map(String::from)).unwrap_or_else(|| format!("&{name};"))
            }
            Event::Eof if !has_root => return fail("it holds no <annotation>"),
            Event::Eof if !path.is_empty() => return fail("the file is cut short"),
            Event::Eof => return Ok(fields),
            _ => continue,
        };
        fields.text_mut(&path).into_iter().for_each(|text| text.push_str(&piece));
    }
}
