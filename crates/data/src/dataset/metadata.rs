//! Finds the tables that label a folder's images. Those come before the names of the images' folders.

use std::collections::{BTreeSet, HashMap};

use super::class_folders::part_of;
use super::discover::{form_of_name, holds_images, open_tables, split_of};
use super::files::{Indexed, stem};
use super::roles::{self, plain};
use super::{Form, OpenOptions, listed};
use crate::Result;
use crate::format::{Opening, Table};
use crate::images::is_image_name;
use crate::source::{Entry, Listing};

/// Hugging Face's name, and the usual one.
const NAMES: [&str; 2] = ["metadata", "labels"];

/// The tables, if the listing is of images that those label.
pub(super) fn find(listing: &Listing, archive: Option<Indexed<'_>>, options: &OpenOptions) -> Option<Listing> {
    let is_table = |entry: &&Entry| form_of_name(entry.file_name()).is_some_and(Form::is_table);
    let tables = Vec::from_iter(listing.entries.iter().filter(is_table));
    let images = listing.entries.iter().filter(|entry| is_image_name(&entry.path)).count();
    let is_named = |entry: &Entry| NAMES.contains(&&*stem(&entry.path).to_lowercase());
    if images == 0 || !(tables.iter().all(|table| is_named(table)) || holds_images(listing)) {
        return None;
    }
    let (mut found, mut rows) = (Vec::new(), 0);
    let classes = BTreeSet::from_iter(super::class_folders::likely_classes(&listing.entries).into_iter().map(plain));
    for entry in tables {
        // A file that is no such table is a note.
        if let Ok(Some(count)) = labelled_rows(entry, is_named(entry), &classes, archive, options) {
            found.push(entry.clone());
            rows += count;
        }
    }
    let is_claimed = found.iter().any(is_named) || 2 * rows >= images;
    if is_claimed && rows < images {
        tracing::warn!("left out {} image(s) that {} does not list", images - rows, found[0].blob.name());
    }
    is_claimed.then_some(Listing { entries: found, is_one_file: false })
}

/// The number of images that a table labels, unless their folders say the same.
fn labelled_rows(
    entry: &Entry,
    is_named: bool,
    classes: &BTreeSet<String>,
    archive: Option<Indexed<'_>>,
    options: &OpenOptions,
) -> Result<Option<usize>> {
    let form = form_of_name(entry.file_name()).unwrap_or(Form::Csv);
    let mut opening = Opening::plain(options.format);
    let Some(table) = open_tables("", form, vec![entry.clone()], true, &mut opening)?.pop() else { return Ok(None) };
    // Beside class folders, the last column of a metadata file may say anything, such as where an image is from.
    let ends_in_labels = is_named && (classes.is_empty() || stem(&entry.path).eq_ignore_ascii_case("labels"));
    let Some([image, label]) = roles::image_and_label(&*table, form, ends_in_labels, options)? else { return Ok(None) };
    let is_one_part = split_of(&entry.path, form).is_some();
    // Any other table that only picks among the folders' classes is likelier a model's predictions.
    let is_note = !is_named && !is_one_part && names_only(&*table, label, classes)?;
    if options.target.is_none() && (is_note || folders_suffice(&*table, [image, label], is_one_part)?) {
        return Ok(None);
    }
    let (rows, column) = (table.blocks().iter().map(|span| span.rows).sum(), table.columns()[image].clone());
    listed::with_images(table, &column, archive, options, &mut opening.spool, &mut Vec::new()).map(|_| Some(rows))
}

fn names_only(table: &dyn Table, column: usize, classes: &BTreeSet<String>) -> Result<bool> {
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &[column])?;
        let mut rows = (0..span.rows).filter_map(|row| block.row(row).ok());
        if !rows.all(|cells| cells[0].label().is_ok_and(|label| classes.contains(&plain(&label)))) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether each label is the name of its image's folder, or stands for it in data whose folders also give its parts.
fn folders_suffice(table: &dyn Table, columns: [usize; 2], is_one_part: bool) -> Result<bool> {
    let (mut are_names, mut are_codes) = (true, !is_one_part);
    let (mut labels, mut parts) = (HashMap::new(), BTreeSet::new());
    for (index, span) in table.blocks().iter().enumerate() {
        let block = table.read(index, &columns)?;
        for cells in (0..span.rows).filter_map(|row| block.row(row).ok()) {
            let (Ok(path), Ok(label)) = (cells[0].label(), cells[1].label()) else { return Ok(false) };
            let folder = path.rsplit_once(['/', '\\']).map_or("", |(folder, _)| folder);
            are_names &= folder.rsplit(['/', '\\']).next().is_some_and(|name| plain(name) == plain(&label));
            are_codes &= *labels.entry(folder.to_owned()).or_insert_with(|| label.to_string()) == label;
            parts.extend(folder.split(['/', '\\']).find_map(part_of));
        }
    }
    Ok(parts.len() > 1 && (are_names || are_codes) || (are_names && !is_one_part))
}
