//! Images with boxes and masks: COCO, Pascal VOC and YOLO.
//!
//! Annotations are read whole when the data is opened. The images then stream like those of a folder.

mod coco;
mod encode;
mod scene;
mod summary;
mod voc;
mod yaml;
mod yolo;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use encode::{BOXES, COUNTS, MASKS, ObjectTarget};
pub(super) use encode::{ObjectEncoder, Placed};
pub(super) use scene::{Scene, Scenes};
use summary::Faults;
pub use summary::{Fault, ObjectSummary};

use super::files::Files;
use super::part::Schema;
use super::{Column, ColumnKind, Dataset, Description, Form, IMAGE, Input, OpenOptions, Part, Split, identity};
use crate::format::folder::Folder;
use crate::format::{json, records};
use crate::source::{Entry, Listing, Spool};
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

/// The files with one of these extensions, the least deep first.
fn with_extension<'a>(entries: &'a [Entry], extensions: &[&str]) -> Vec<&'a Entry> {
    let mut found: Vec<_> = entries.iter().filter(|entry| extensions.contains(&entry.extension().as_str())).collect();
    found.sort_by_key(|entry| entry.path.matches('/').count());
    found
}

impl Reading<'_> {
    fn file(&mut self, entry: &Entry) -> Result<Option<(Form, Splits)>> {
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
            Ok(yolo::read_folder(self, entries)?.map(|splits| (Form::Yolo, splits)))
        }
    }
}

/// The data set, or `None` if the files hold no annotations.
pub(super) fn open(
    data: &Path,
    listing: &Listing,
    options: &OpenOptions,
    spool: &mut Spool,
) -> Result<Option<Dataset>> {
    let files = Files::new(Some((data, listing)), options, spool);
    let mut reading = Reading { data, options, files, faults: Faults::default() };
    let found = match &listing.entries[..] {
        [entry] if listing.is_one_file => reading.file(entry)?,
        entries if options.labelled => reading.folder(entries)?,
        _ => None,
    };
    found.map(|(form, splits)| assemble(form, splits, reading)).transpose()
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
    };
    Ok(Dataset { description, parts })
}

fn part_of(scenes: &Arc<Scenes>, schema: &Arc<Schema>) -> Result<Part> {
    let entry = |scene: &Scene| Entry { path: scene.file_name().into(), blob: scene.file.clone() };
    let images: Vec<_> = scenes.scenes.iter().map(entry).collect();
    let checksum = format!("{:08x}", scenes.checksum.clone().finalize());
    let fingerprint = identity::fingerprint(&images).with("the checksum of the annotations", checksum);
    let table = Folder::new(&schema.name, images.into_iter().map(|entry| (entry.blob, None)).collect());
    let mut part = Part::new(schema.clone(), vec![schema.bind(Box::new(table))?], fingerprint);
    part.scenes = Some(scenes.clone());
    Ok(part)
}
