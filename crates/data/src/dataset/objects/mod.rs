//! Images with boxes, masks and keypoints: COCO, Pascal VOC, YOLO, and the labelling tools' own files.
//!
//! Annotations are read whole when the data is opened. The images then stream like those of a folder.

mod box_table;
mod coco;
mod cvat;
mod encode;
mod label_studio;
mod labelme;
mod pose;
mod scene;
mod sheet;
mod skeleton;
mod summary;
mod voc;
mod yaml;
mod yolo;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use encode::{BOXES, COUNTS, KEYPOINTS, MASKS, ObjectTarget};
pub(super) use encode::{ObjectEncoder, Placed};
pub(super) use scene::{Scene, Scenes};
pub use skeleton::Skeleton;
use summary::Faults;
pub use summary::{Fault, ObjectSummary};

use super::files::{Files, Indexed};
use super::part::Schema;
use super::{
    Column, ColumnKind, Consumer, Dataset, Description, Form, IMAGE, Input, OpenOptions, Part, Split, identity,
};
use crate::format::folder::Folder;
use crate::format::{json, records};
use crate::source::{Blob, Entry, Listing, Spool, is_url};
use crate::{Error, Image, Result};

/// In a folder, only so many files of one kind are looked into, to tell its form.
const SNIFFED_FILES: usize = 64;

/// What the readers of one data set share.
struct Reading<'a> {
    /// The file or folder that the user named.
    data: &'a Path,
    options: &'a OpenOptions,
    files: Files<'a>,
    faults: Faults,
}

type Splits = BTreeMap<Split, Scenes>;

/// A form whose files each describe some images.
struct Tool {
    form: Form,
    extensions: &'static [&'static str],
    claims: fn(&Blob) -> bool,
    read: fn(&mut Reading<'_>, &Entry) -> Result<Vec<sheet::Sheet>>,
}

const TOOLS: [Tool; 4] = [
    Tool { form: Form::LabelMe, extensions: &["json"], claims: labelme::claims, read: labelme::read },
    Tool { form: Form::Cvat, extensions: &["xml"], claims: cvat::claims, read: cvat::read },
    Tool { form: Form::LabelStudio, extensions: &["json"], claims: label_studio::claims, read: label_studio::read },
    Tool { form: Form::BoxTable, extensions: &["csv", "tsv"], claims: box_table::claims, read: box_table::read },
];

/// The files with one of these extensions, the least deep first.
fn with_extension<'a>(entries: &'a [Entry], extensions: &[&str]) -> Vec<&'a Entry> {
    let mut found: Vec<_> = entries.iter().filter(|entry| extensions.contains(&entry.extension().as_str())).collect();
    found.sort_by_key(|entry| entry.path.matches('/').count());
    found
}

impl Reading<'_> {
    fn tool(&mut self, entries: &[Entry]) -> Result<Option<(Form, Splits)>> {
        let OpenOptions { target, columns, text, consumer, is_first_edition, .. } = self.options;
        let wants_table =
            target.is_some() || !columns.is_empty() || text.is_some() || matches!(consumer, Consumer::Row);
        for tool in TOOLS.iter().filter(|tool| !(*is_first_edition || (wants_table && tool.form == Form::BoxTable))) {
            let candidates = with_extension(entries, tool.extensions);
            if !candidates.iter().take(SNIFFED_FILES).any(|entry| (tool.claims)(&entry.blob)) {
                continue;
            }
            let (mut files, others): (Vec<_>, Vec<_>) =
                candidates.into_iter().partition(|entry| (tool.claims)(&entry.blob));
            let others = Vec::from_iter(others.into_iter().cloned());
            super::discover::warn_unused(&others, &format!("not in the form of the others, {}", tool.form));
            files.sort_by_key(|entry| &entry.path);
            let mut sheets = Vec::new();
            for entry in &files {
                sheets.extend((tool.read)(self, entry)?);
            }
            let images = entries.iter().filter(|entry| crate::images::is_image_name(&entry.path)).count();
            if 2 * sheets.len() < images && !super::class_folders::likely_classes(entries).is_empty() {
                let files = Vec::from_iter(files.into_iter().cloned());
                super::discover::warn_unused(&files, "boxes for too few of the images, which lie in class folders");
                continue;
            }
            // Any table may have ids, and columns called `x`, `y`, `width` and `height`.
            let shows_image =
                |sheet: &sheet::Sheet| sheet.file.is_some() || crate::images::is_image_name(&sheet.written);
            if tool.form == Form::BoxTable
                && self.options.images.is_none()
                && !sheets.is_empty()
                && !sheets.iter().any(shows_image)
            {
                continue;
            }
            return Ok(Some((tool.form, sheet::into_splits(self, sheets, files.len(), entries)?)));
        }
        Ok(None)
    }

    fn file(&mut self, entry: &Entry) -> Result<Option<(Form, Splits)>> {
        if let Some(found) = self.tool(std::slice::from_ref(entry))? {
            return Ok(Some(found));
        }
        let whole = |scenes| Splits::from([(Split::Train, scenes)]);
        Ok(match entry.extension().as_str() {
            "json" if !json::has_lines(&entry.blob) && !records::is_list(&entry.blob) => {
                Some((Form::Coco, whole(coco::read(self, &entry.blob)?)))
            }
            "yaml" | "yml" => Some((Form::Yolo, yolo::read_settings(self, &entry.blob)?)),
            "txt" if voc::root_of_list(self.data).is_some() => {
                Some((Form::Voc, whole(voc::read_lists(self, &[entry])?)))
            }
            "xml" => Some((Form::Voc, whole(voc::read_files(self, &[entry])?))),
            _ => None,
        })
    }

    /// Where a folder holds several forms, the one that says most wins.
    fn folder(&mut self, entries: &[Entry]) -> Result<Option<(Form, Splits)>> {
        if let Some(splits) = coco::read_folder(self, entries)? {
            Ok(Some((Form::Coco, splits)))
        } else if let Some(splits) = voc::read_folder(self, entries)? {
            Ok(Some((Form::Voc, splits)))
        } else {
            yolo::read_folder(self, entries)?
                .map_or_else(|| self.tool(entries), |splits| Ok(Some((Form::Yolo, splits))))
        }
    }
}

pub(super) fn is_list_of_images(file: &Path) -> bool {
    voc::root_of_list(file).is_some()
}

/// The data set, or `None` if the files hold no annotations.
pub(super) fn open(
    data: &Path,
    listing: &Listing,
    archive: Option<Indexed<'_>>,
    options: &OpenOptions,
    spool: &mut Spool,
) -> Result<Option<Dataset>> {
    let files = Files::new(archive.or(is_url(data).then_some((data, listing))), options, spool);
    let unpacked = archive.map(|(file, listing)| unpacked(file, &listing.entries));
    let (data, entries) = unpacked.as_ref().map_or((data, &listing.entries), |(root, entries)| (root, entries));
    let mut reading = Reading { data, options, files, faults: Faults::default() };
    let found = match &entries[..] {
        [entry] if listing.is_one_file => reading.file(entry)?,
        entries if options.labelled => reading.folder(entries)?,
        _ => None,
    };
    found.map(|(form, splits)| assemble(form, splits, reading)).transpose()
}

/// The folder that an archive was made of, and its files.
fn unpacked(archive: &Path, entries: &[Entry]) -> (std::path::PathBuf, Vec<Entry>) {
    let top = entries.first().and_then(|entry| entry.path.split_inclusive('/').next()).unwrap_or_default();
    let top = if top.ends_with('/') && entries.iter().all(|entry| entry.path.starts_with(top)) { top } else { "" };
    let within = |entry: &Entry| Entry { path: entry.path[top.len()..].into(), blob: entry.blob.clone() };
    (archive.join(top).components().as_path().into(), entries.iter().map(within).collect())
}

fn assemble(form: Form, mut splits: Splits, reading: Reading<'_>) -> Result<Dataset> {
    let Reading { data, options, mut faults, .. } = reading;
    let name = data.display().to_string();
    let mut kept = BTreeMap::new();
    while let Some((split, mut scenes)) = splits.pop_first() {
        scenes.settle(form, options, &mut faults);
        match scenes.check_usable(&name, options.labelled) {
            Ok(()) => drop(kept.insert(split, Arc::new(scenes))),
            // A competition's test part has no labels.
            Err(error) if split == Split::Test => tracing::warn!("left out the test part: {error}"),
            Err(error) => return Err(error),
        }
    }
    let first = kept.get(&Split::Train).ok_or_else(|| Error::input(&name, "it has no training part"))?;
    let image = first
        .scenes
        .iter()
        .find(|scene| scene.check_image().is_ok())
        .and_then(|scene| Image::decode(&scene.file.read(0, scene.file.len()).ok()?, "").ok());
    let size = image.map(|image| [image.height(), image.width(), image.channels()]);
    let input = Input::Images { column: IMAGE.into(), size };
    let (input_names, all_names) = (input.columns(), input.columns());
    let schema = Arc::new(Schema {
        name,
        input,
        input_names,
        targets: Vec::new(),
        features: Vec::new(),
        all_names,
        is_text: false,
        image_rules: options.image_rules(),
    });

    let part = |(&split, scenes): (&Split, &Arc<Scenes>)| Ok((split, part_of(scenes, &schema)?));
    let parts: BTreeMap<_, _> = kept.iter().map(part).collect::<Result<_>>()?;
    let splits: BTreeMap<_, _> = parts.iter().map(|(&split, part)| (split, part.len())).collect();
    // The first two are the training part and the one that stands for validation.
    let counted: Vec<&Scenes> = kept.values().take(2).map(|scenes| &**scenes).collect();
    let objects = ObjectSummary::new(&counted, faults);
    if options.labelled {
        objects.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
    }
    let description = Description {
        categories: Vec::new(),
        dates: Vec::new(),
        left_out: Vec::new(),
        form,
        files: kept.values().map(|scenes| scenes.files + scenes.scenes.len()).sum(),
        samples: splits.values().sum(),
        splits,
        columns: vec![Column { name: IMAGE.into(), kind: ColumnKind::Image }],
        input: schema.input.clone(),
        target: options.labelled.then(|| summary::classes(&counted, form)),
        objects: options.labelled.then_some(objects),
        pairs: None,
    };
    Ok(Dataset { description, parts, tables: Default::default() })
}

fn part_of(scenes: &Arc<Scenes>, schema: &Arc<Schema>) -> Result<Part> {
    let entry = |scene: &Scene| Entry { path: scene.file_name().into(), blob: scene.file.clone() };
    let images: Vec<_> = scenes.scenes.iter().map(entry).collect();
    let checksum = format!("{:08x}", scenes.checksum.clone().finalize());
    let fingerprint = identity::fingerprint(&images).with("the checksum of the annotations", checksum);
    let table = Folder::new(&schema.name, images.into_iter().map(|entry| (entry.blob, None)).collect());
    let mut part = Part::new(schema.clone(), vec![schema.bind(Box::new(table))?], fingerprint);
    part.scenes = Some(scenes.clone());
    part.lists_files = true;
    Ok(part)
}
