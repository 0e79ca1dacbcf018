//! Data sets as people keep them: [`open`] finds the form, the splits, the input and the target.

mod describe;
mod discover;
pub(crate) mod fields;
mod files;
mod identity;
mod listed;
mod objects;
pub(crate) mod ordered_map;
mod own_outputs;
mod part;
mod reader;
mod roles;
mod sniff;
mod summary;
mod target;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use describe::{Column, ColumnKind, Description, Form, Input, Split};
pub use fields::{FEATURES, IMAGE};
pub use objects::{BOXES, COUNTS, Fault, MASKS, ObjectSummary, ObjectTarget};
pub use own_outputs::{DRAWING_SUFFIX, PREDICTIONS_FILE, holds_other_rows};
pub use part::Part;
use part::Schema;
pub use reader::{Encoding, PartReader, Rows};
use summary::Tally;
pub use summary::{Class, TargetKind, TargetSummary};
pub use target::{IGNORED, Target, read_labels, read_text};

use crate::format::Opening;
use crate::source::{Listing, Location, Spool, is_url};
use crate::{Error, Result};

/// Data of 256 MiB to 16 GiB is cut into this many blocks, so that its index takes about 1 MiB whatever its size.
const USUAL_BLOCKS: u64 = 1 << 14;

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
    labelled: bool,
    copy_bytes: u64,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self { target: None, columns: Vec::new(), text: None, images: None, labelled: true, copy_bytes: 1 << 30 }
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

    /// The column of text that is the input.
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
}

/// An opened data set.
#[derive(Clone, Debug)]
pub struct Dataset {
    description: Description,
    parts: BTreeMap<Split, Part>,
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
    let data = open_path(&data.as_ref().into(), options)?;
    data.description.target.iter().for_each(TargetSummary::warn_of_respellings);
    Ok(data)
}

fn open_path(data: &Location, options: &OpenOptions) -> Result<Dataset> {
    let name = data.display().to_string();
    let mut spool = Spool::default();
    let mut listing = Listing::new(data, options.copy_bytes, &mut spool)?;
    if !options.labelled {
        own_outputs::leave_out(&mut listing);
    }
    if let Some(annotated) = objects::open(data, &listing, options, &mut spool)? {
        return Ok(annotated);
    }
    let found = discover::discover(&name, listing, options.labelled)?;
    let (form, files) = (found.form, found.splits.values().map(Vec::len).sum());
    let bytes: u64 = found.splits.values().flatten().map(|entry| entry.blob.len()).sum();
    let may_copy = bytes <= options.copy_bytes;
    // Small blocks let a window mix widely. They grow only to keep the index small, or requests few.
    let block_bytes = if is_url(data) && !may_copy { 1 << 20 } else { (bytes / USUAL_BLOCKS).clamp(16 << 10, 1 << 20) };
    let lone_column = options.text.as_deref().filter(|_| !options.labelled);
    let mut opening = Opening { spool, block_bytes, may_copy, lone_column };

    let (mut first, mut image_names, mut parts) = (None, None, BTreeMap::new());
    for (split, entries) in found.splits {
        let fingerprint = identity::fingerprint(&entries);
        let tables = discover::open_tables(&name, form, entries, options.labelled, &mut opening)?;
        let tables: Vec<_> = tables.into_iter().filter(|table| !table.blocks().is_empty()).collect();
        if let (None, Some(table)) = (&first, tables.first()) {
            image_names = roles::image_names(&**table, form, options)?;
        }
        let with_images = |table| match &image_names {
            Some(column) => listed::with_images(table, column, options, &mut opening.spool),
            None => Ok(table),
        };
        let tables = match tables.into_iter().map(with_images).collect::<Result<Vec<_>>>() {
            Err(error) if split == Split::Test => {
                tracing::warn!("left out the test part: {error}");
                continue;
            }
            tables => tables?,
        };
        let (schema, _) = match (&first, tables.first()) {
            (Some(first), _) => first,
            (None, None) => return Err(Error::input(&name, "it holds no samples")),
            (None, Some(table)) => {
                let roles::Roles { columns, input, targets } = roles::assign(&**table, form, options)?;
                let (input_names, all_names) = (input.columns(), table.columns().to_vec());
                let is_text = matches!(form, Form::Csv | Form::JsonLines);
                let schema = Schema { name: name.clone(), input, input_names, targets, all_names, is_text };
                &*first.insert((Arc::new(schema), columns))
            }
        };
        match tables.into_iter().map(|table| schema.bind(table)).collect::<Result<Vec<_>>>() {
            Ok(files) if files.is_empty() => tracing::warn!("{name}: left out the {split} part, which is empty"),
            Ok(files) => drop(parts.insert(split, Part::new(schema.clone(), files, fingerprint))),
            // A competition's test part has no labels.
            Err(error) if split == Split::Test => tracing::warn!("left out the test part: {error}"),
            Err(error) => return Err(error),
        }
    }
    let (schema, columns) = first.ok_or_else(|| Error::input(&name, "it holds no samples"))?;
    let splits: BTreeMap<_, _> = parts.iter().map(|(&split, part)| (split, part.len())).collect();
    let (samples, input, target) = (splits.values().sum(), schema.input.clone(), summarise(&schema, form, &parts)?);
    let description = Description { form, files, samples, splits, columns, input, target, objects: None };
    Ok(Dataset { description, parts })
}

fn summarise(schema: &Schema, form: Form, parts: &BTreeMap<Split, Part>) -> Result<Option<TargetSummary>> {
    if schema.targets.is_empty() {
        return Ok(None);
    }
    let declared = parts.values().next().map(Part::declared_classes).filter(|names| !names.is_empty());
    let mut tally = Tally::new(&schema.targets, declared.is_some() || matches!(form, Form::Idx | Form::Images));
    // The first two are the training part and the one that stands for validation.
    for part in parts.values().take(2) {
        part.for_each_target(&mut |_, _, cells| {
            tally.add(cells.ok());
            Ok(())
        })?;
    }
    let mut summary = tally.finish().map_err(|cause| Error::input(&schema.name, cause))?;
    declared.into_iter().for_each(|declared| summary.name_classes(declared));
    Ok(Some(summary))
}
