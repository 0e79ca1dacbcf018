//! Data sets as people keep them: [`open`] finds the form, the splits, the input and the target.

mod class_folders;
mod copies;
mod describe;
mod discover;
mod evidence;
mod features;
pub(crate) mod fields;
mod files;
mod first_texts;
mod given;
mod holdout;
mod identity;
mod label_sets;
mod listed;
mod mask_coding;
mod mask_files;
mod metadata;
mod objects;
pub(crate) mod ordered_map;
mod own_outputs;
pub(crate) mod pairs;
mod part;
mod reader;
mod roles;
mod sniff;
mod spot_checks;
mod summary;
mod tables;
mod target;
mod target_name;
mod target_values;
mod text_folders;
mod text_forms;
mod unlabelled;
mod yes_no;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use describe::some_of;
pub use describe::{Column, ColumnKind, Description, Form, Input, LeftOut, Split};
pub(crate) use discover::split_of_word;
pub use features::{Feature, Features, InGraph, Term};
pub use fields::{FEATURES, IMAGE};
pub(crate) use given::Given;
pub use holdout::HoldOut;
use holdout::TablesBeside;
use label_sets::LabelSets;
pub use mask_coding::MaskCoding;
pub use objects::{BOXES, COUNTS, Fault, KEYPOINTS, MASKS, ObjectSummary, ObjectTarget, Skeleton};
pub use own_outputs::{DRAWING_SUFFIX, PICTURE_SUFFIX, PREDICTIONS_FILE, holds_other_rows};
use pairs::Pairing;
pub use part::Part;
pub use reader::{Encoding, PartReader, Rows};
pub use roles::TextUse;
pub use summary::{Class, TargetKind, TargetSummary};
pub use target::{IGNORED, Target, read_labels, read_labels_as, read_text};

use crate::Result;
use crate::format::{GapRows, Opening, TextFormat, records};
use crate::images::{Rules, is_later_image_name};
use crate::source::{Listing, Location, Spool, archive, is_url};

/// Data of 256 MiB to 16 GiB is cut into this many blocks, so that its index takes about 1 MiB whatever its size.
const USUAL_BLOCKS: u64 = 1 << 14;

/// What will read a table's input, which decides the columns that can be part of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consumer {
    /// Something that takes numbers as they are.
    #[default]
    Numbers,
    /// A model that takes one row, and will be given [`Features`].
    Row,
    /// Whichever model suits the data.
    Unknown,
}

/// Which columns to use, where that cannot be inferred. Names match whatever their letter case and spaces.
/// Image folders, IDX files and annotations have no names of their own, and ignore them.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct OpenOptions {
    target: Option<String>,
    columns: Vec<String>,
    text: Option<String>,
    images: Option<Location>,
    group: Option<String>,
    time: Option<String>,
    labelled: bool,
    copy_bytes: u64,
    format: TextFormat,
    consumer: Consumer,
    row_width: Option<usize>,
    classes: Vec<String>,
    classes_may_combine: bool,
    knows_all_classes: bool,
    label_separator: Option<char>,
    is_first_edition: bool,
    is_before_third_edition: bool,
    /// Whether a table is known to label images, whatever else it holds.
    labels_images: bool,
    pairing: Pairing,
    text_use: TextUse,
    wants_keypoints: bool,
    model_inputs: Vec<String>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            target: None,
            columns: Vec::new(),
            text: None,
            images: None,
            group: None,
            time: None,
            labelled: true,
            copy_bytes: 1 << 30,
            format: TextFormat::default(),
            consumer: Consumer::Numbers,
            row_width: None,
            classes: Vec::new(),
            classes_may_combine: false,
            knows_all_classes: false,
            label_separator: None,
            is_first_edition: false,
            is_before_third_edition: false,
            labels_images: false,
            pairing: Pairing::Never,
            text_use: TextUse::IfEvident,
            wants_keypoints: false,
            model_inputs: Vec::new(),
        }
    }
}

impl OpenOptions {
    /// Infers everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// The target's column or array. Several columns are joined by commas.
    pub fn target(self, name: impl Into<String>) -> Self {
        Self { target: Some(name.into()), ..self }
    }

    /// The input's columns or arrays, in order. With none, they are inferred.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The column of text that is the input. Those of a pair are joined by a comma.
    pub fn text(self, name: impl Into<String>) -> Self {
        Self { text: Some(name.into()), ..self }
    }

    /// The folder of the images that annotations or a table name, where they are not found near those.
    pub fn images(self, folder: impl Into<PathBuf>) -> Self {
        Self { images: Some(Location::from(folder)), ..self }
    }

    /// Opens inputs for prediction: a target need not be there, and is left out if it is. Images are all taken,
    /// in whatever folders they lie.
    pub fn unlabelled(self) -> Self {
        Self { labelled: false, ..self }
    }

    /// Up to this size, 1 GiB by default, remote files are fetched once and Parquet is unpacked once, both into a
    /// temporary file. Larger data is read in place, in larger chunks.
    #[doc(hidden)]
    pub fn copy_bytes(self, copy_bytes: u64) -> Self {
        Self { copy_bytes, ..self }
    }

    /// The columns by which a part will be held out. Neither is a target, and the group is an input only if asked for.
    #[doc(hidden)]
    pub fn split_by(self, group: Option<String>, time: Option<String>) -> Self {
        Self { group, time, ..self }
    }

    /// How text files are written.
    #[doc(hidden)]
    pub fn format(self, format: TextFormat) -> Self {
        Self { format, ..self }
    }

    /// What will read the input, and how many numbers it takes if that is one row.
    #[doc(hidden)]
    pub fn consumer(self, consumer: Consumer, row_width: Option<usize>) -> Self {
        Self { consumer, row_width, ..self }
    }

    /// Whether a cell that is made of several of the known classes lists labels, whatever the other cells show.
    #[doc(hidden)]
    pub fn classes_may_combine(self, classes_may_combine: bool) -> Self {
        Self { classes_may_combine, ..self }
    }

    /// Whether no class can be added to the known ones, as when the user lists them or a model is scored. It stays set.
    #[doc(hidden)]
    pub fn knows_all_classes(self, knows_all: bool) -> Self {
        Self { knows_all_classes: self.knows_all_classes || knows_all, ..self }
    }

    /// The classes for a target with several labels in a cell, unless they are set already. With the separator of its
    /// tags, the target is known to be such, and any other label is a bad sample.
    #[doc(hidden)]
    pub fn label_sets(self, classes: Vec<String>, label_separator: Option<char>) -> Self {
        if self.classes.is_empty() { Self { classes, label_separator, ..self } } else { self }
    }

    /// Whether image files may be each other's targets.
    #[doc(hidden)]
    pub fn pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// What texts are read for.
    #[doc(hidden)]
    pub fn text_use(self, text_use: TextUse) -> Self {
        Self { text_use, ..self }
    }

    /// Whether a file of keypoints comes before one of instances, where a folder has both.
    #[doc(hidden)]
    pub fn wants_keypoints(self, wants_keypoints: bool) -> Self {
        Self { wants_keypoints, ..self }
    }

    /// The names of the model's inputs. An array of such a name is never left out.
    #[doc(hidden)]
    pub fn model_inputs(self, names: impl IntoIterator<Item = String>) -> Self {
        Self { model_inputs: names.into_iter().collect(), ..self }
    }

    /// Chooses columns, headers and parts as this edition did, for a run that began with it. The first is 1.
    #[doc(hidden)]
    pub fn of_edition(self, edition: u8) -> Self {
        Self { is_first_edition: edition == 1, is_before_third_edition: edition < 3, ..self }
    }

    fn image_rules(&self) -> Rules {
        match self {
            Self { is_first_edition: true, .. } => Rules::FirstEdition,
            Self { is_before_third_edition: true, .. } => Rules::SecondEdition,
            _ => Rules::Current,
        }
    }
}

/// An opened data set.
#[derive(Clone, Debug)]
pub struct Dataset {
    description: Description,
    parts: BTreeMap<Split, Part>,
    /// Where images' groups and times may be found.
    tables: TablesBeside,
}

impl Dataset {
    /// What the data set holds.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The training part: everything, if the data has no splits.
    pub fn train(&self) -> &Part {
        &self.parts[&Split::Train]
    }

    /// One of the data's own parts.
    pub fn part(&self, split: Split) -> Option<&Part> {
        self.parts.get(&split)
    }

    /// The part to score a finished model on: the validation part, else the test part, else everything.
    pub fn for_scoring(&self) -> &Part {
        self.part(Split::Validation).or(self.part(Split::Test)).unwrap_or(self.train())
    }

    /// Parts to train and to validate on. The second is the data's own validation part, else its test part, with a
    /// warning, else a seeded tenth that is held out of the first. A single sample gives none.
    pub fn for_training(&self, seed: u64) -> (Part, Option<Part>) {
        let train = self.train().clone();
        match (self.part(Split::Validation), self.part(Split::Test)) {
            (Some(validation), _) => (train, Some(validation.clone())),
            (None, Some(test)) => {
                tracing::warn!("the data has no validation part, so its test part stands in, and picks the best model");
                (train, Some(test.clone()))
            }
            (None, None) => train.hold_out(seed).map_or((train, None), |(rest, tenth)| (rest, Some(tenth))),
        }
    }
}

/// Opens a file, a folder, a glob or a URL. The files are indexed and the targets are counted; inputs are not decoded.
pub fn open(data: impl AsRef<Path>, options: &OpenOptions) -> Result<Dataset> {
    Location::from(data.as_ref()).open(options)
}

impl Location {
    /// As [`open`], also for data that is not in files.
    pub fn open(&self, options: &OpenOptions) -> Result<Dataset> {
        let data = match self.in_program() {
            Some(given) => given.open(self, options)?,
            None => open_path(self, options)?,
        };
        data.description.target.iter().for_each(TargetSummary::warn_of_respellings);
        Ok(data)
    }
}

fn open_path(data: &Location, options: &OpenOptions) -> Result<Dataset> {
    let name = data.display().to_string();
    let mut spool = Spool::default();
    let mut listing = Listing::new(data, options.copy_bytes, &mut spool)?;
    if !options.labelled {
        own_outputs::leave_out(&mut listing);
    }
    if options.is_first_edition && !listing.is_one_file {
        listing.entries.retain(|entry| !is_later_image_name(&entry.path));
    }
    let mut members = None;
    if listing.is_one_file && listing.entries[0].extension() == "zip" {
        let file = listing.entries[0].blob.clone();
        listing = archive::list(&file, &mut spool)?;
        members = Some((PathBuf::from(file.name()), listing.clone()));
    }
    let archive = members.as_ref().map(|(file, listing)| (&**file, listing));
    let beside = TablesBeside::new(&listing.entries, options.format);
    // A list of images is a part of a VOC data set.
    let is_list = listing.is_one_file && objects::is_list_of_images(data);
    let texts = text_folders::discover(&name, &listing, options)?;
    if let Some(found) = texts.or_else(|| text_forms::discover(&listing, options)).filter(|_| !is_list) {
        return Ok(Dataset { tables: beside, ..open_found((data, &name), found, archive, options, spool)? });
    }
    let wants_pairs = !matches!(options.pairing, Pairing::Never | Pairing::Classes | Pairing::IfEvident);
    if wants_pairs && !options.labelled {
        pairs::leave_out_targets(&name, &mut listing, options, &mut spool);
    } else if wants_pairs && let Some(paired) = pairs::open(&name, &listing, options, &mut spool)? {
        return Ok(Dataset { tables: beside, ..paired });
    }
    if let Some(annotated) = objects::open(data, &listing, archive, options, &mut spool)
        .map_err(|error| records::explain(error, &listing))?
    {
        return Ok(Dataset { tables: beside, ..annotated });
    }
    let may_have_tables = options.labelled && !options.is_first_edition && !listing.is_one_file;
    let tables = may_have_tables.then(|| metadata::find(&listing, archive, options)).flatten();
    if options.pairing == Pairing::IfEvident
        && options.labelled
        && tables.is_none()
        && let Some(paired) = pairs::open(&name, &listing, options, &mut spool)?
    {
        return Ok(Dataset { tables: beside, ..paired });
    }
    let options = &OpenOptions { labels_images: tables.is_some(), ..options.clone() };
    let found = discover::discover(&name, tables.unwrap_or(listing), options)?;
    Ok(Dataset { tables: beside, ..open_found((data, &name), found, archive, options, spool)? })
}

fn open_found(
    (data, name): (&Location, &str),
    mut found: discover::Found,
    archive: Option<files::Indexed<'_>>,
    options: &OpenOptions,
    spool: Spool,
) -> Result<Dataset> {
    let bytes: u64 = found.splits.values().flatten().map(|entry| entry.blob.len()).sum();
    let may_copy = bytes <= options.copy_bytes;
    // Small blocks let a window mix widely. They grow only to keep the index small, or requests few.
    let block_bytes = if is_url(data) && !may_copy { 1 << 20 } else { (bytes / USUAL_BLOCKS).clamp(16 << 10, 1 << 20) };
    let lone_column = options.text.as_deref().filter(|_| !options.labelled);
    let (format, is_first_edition) = (options.format, options.is_first_edition);
    if !is_first_edition {
        found.split_arrays(options)?;
    }
    let may_be_lines = !options.labelled && options.columns.is_empty();
    let gap_rows = match options.consumer {
        _ if options.labelled || is_first_edition => GapRows::Skip,
        Consumer::Row => GapRows::Keep,
        _ => GapRows::Report,
    };
    let mut opening = Opening {
        spool,
        block_bytes,
        may_copy,
        lone_column,
        may_be_lines,
        gap_rows,
        format,
        is_first_edition,
        is_before_third_edition: options.is_before_third_edition,
        split: None,
    };
    tables::open(name, found, archive, options, &mut opening)
}
