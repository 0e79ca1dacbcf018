//! Tells a data set's form and its own splits from the names of its files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::class_folders::{folders_of, part_of};
use super::describe::some_of;
use super::files::Files;
use super::{Form, LeftOut, OpenOptions, Split, ordered_map, sniff};
use crate::format::folder::Folder;
use crate::format::text_files::TextFiles;
use crate::format::{self, Opening, Table, json};
use crate::images::{IMAGE_EXTENSIONS, is_image, is_image_name};
use crate::source::{Blob, Entry, Listing, Spool, is_url};
use crate::{Error, Result, TARGET};

/// The files of one form, by split.
pub(super) struct Found {
    pub form: Form,
    pub splits: BTreeMap<Split, Vec<Entry>>,
    /// Whether the same files hold every split.
    pub shares_files: bool,
    /// The folders of images that are in no split.
    pub left_out: Vec<LeftOut>,
}

impl Found {
    pub fn files(&self) -> usize {
        self.splits.values().take(if self.shares_files { 1 } else { usize::MAX }).map(Vec::len).sum()
    }

    /// Finds the splits within NPZ files whose arrays are named as Keras's are: `x_train`, `y_train`, `x_test`.
    pub fn split_arrays(&mut self, options: &OpenOptions) -> Result<()> {
        let Some(entries) = self.splits.get(&Split::Train).filter(|_| self.form == Form::Npz && self.splits.len() == 1)
        else {
            return Ok(());
        };
        let Some(first) = entries.first() else { return Ok(()) };
        let names = format::npz::names(&first.blob)?;
        let splits = BTreeSet::from_iter(names.iter().filter_map(|name| Some(format::npz::split_in_name(name)?.0)));
        let is_asked_for =
            |name: &String| name == TARGET || options.target.iter().chain(&options.columns).any(|own| own == name);
        if splits.contains(&Split::Train) && !names.iter().any(is_asked_for) {
            let loose = some_of(names.iter().filter(|name| format::npz::split_in_name(name).is_none()));
            if !loose.is_empty() {
                tracing::warn!("{}: left out {loose}: not in a train, val or test part", first.blob.name());
            }
            self.splits = splits.into_iter().map(|split| (split, entries.clone())).collect();
            self.shares_files = true;
        }
        Ok(())
    }
}

/// The forms that count only in a folder with no other, since their files are often notes or by-products.
fn minor_form(entry: &Entry) -> Option<Form> {
    match &*entry.extension() {
        "xlsx" | "xlsm" => Some(Form::Xlsx),
        "npy" => Some(Form::Npy),
        "json" if format::records::is_list(&entry.blob) || json::has_lines(&entry.blob) => Some(Form::JsonLines),
        _ => None,
    }
}

pub(super) fn form_of_name(name: &str) -> Option<Form> {
    let name = name.to_ascii_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
        "npz" => Some(Form::Npz),
        "csv" | "tsv" | "tab" => Some(Form::Csv),
        "jsonl" | "ndjson" => Some(Form::JsonLines),
        "parquet" | "pq" => Some(Form::Parquet),
        "tar" | "tgz" => Some(Form::WebDataset),
        _ if name.ends_with("ubyte") => Some(Form::Idx),
        _ => is_image_name(name).then_some(Form::Images),
    }
}

/// The form of a file that was named on its own, and so must be data whatever its extension.
fn form_of_lone_file(entry: &Entry) -> Result<Form> {
    if let Some(form) = form_of_name(entry.file_name()).or_else(|| minor_form(entry)) {
        return Ok(form);
    }
    let name = entry.file_name().to_ascii_lowercase();
    match &entry.blob.head(32)? {
        _ if [".txt", ".data", ".dat"].iter().any(|extension| name.ends_with(extension)) => Ok(Form::Csv),
        _ if entry.extension() == "json" => Ok(Form::JsonLines),
        head if head.starts_with(b"PAR1") => Ok(Form::Parquet),
        head if is_image(head) => Ok(Form::Images),
        _ if ["xls", "xlsb", "ods", "numbers"].contains(&&*entry.extension()) => {
            Err(entry.blob.error("this kind of spreadsheet is not read; save the sheet as CSV or XLSX"))
        }
        _ if ["zip", "7z", "rar", "xz", "bz2", "zst"].contains(&&*entry.extension()) => {
            Err(entry.blob.error("this kind of archive is not read; unpack it, and give its folder"))
        }
        _ if is_url(entry.blob.name().as_ref()) => sniff::form_of_contents(&entry.blob),
        _ => Err(entry.blob.error(format_args!("this kind of file is not read; {}", Form::EXPECTED))),
    }
}

/// The IDX file of labels that lies beside a local file of images.
fn labels_beside(images: &Entry) -> Option<Entry> {
    let name = images.file_name().replace("images", "labels").replace("idx3", "idx1");
    let path = std::path::Path::new(images.blob.name()).with_file_name(&name);
    let blob = Blob::open(&path).ok().filter(|_| name != images.file_name())?;
    Some(Entry { path: name, blob })
}

pub(crate) fn split_of_word(word: &str) -> Option<Split> {
    match word.trim_end_matches(|c: char| c.is_ascii_digit()).to_ascii_lowercase().as_str() {
        "train" | "training" => Some(Split::Train),
        "val" | "valid" | "validation" | "dev" => Some(Split::Validation),
        "test" | "testing" | "t10k" => Some(Split::Test),
        _ => None,
    }
}

pub(super) fn split_of(path: &str, form: Form) -> Option<Split> {
    let split_of_name =
        |name: &str| name.split(|c: char| !c.is_ascii_alphanumeric()).filter_map(split_of_word).next_back();
    match (form, path.split_once('/')) {
        (Form::Images, Some((folder, _))) => split_of_word(folder.trim_start_matches("seg_").trim_end_matches("_set")),
        (Form::Images, None) => None,
        _ => path.split('/').find_map(split_of_name),
    }
}

/// Files by the split that their folders name. If none is in a training folder, all are the training part.
pub(super) fn split_by_folder(entries: Vec<&Entry>) -> BTreeMap<Split, Vec<&Entry>> {
    let split = |entry: &Entry| split_of(entry.path.rsplit_once('/')?.0, Form::Voc);
    if !entries.iter().any(|entry| split(entry) == Some(Split::Train)) {
        return BTreeMap::from([(Split::Train, entries)]);
    }
    let (mut splits, mut loose) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in entries {
        match split(entry) {
            Some(split) => splits.entry(split).or_default().push(entry),
            None => loose.push(entry.clone()),
        }
    }
    warn_unused(&loose, "not in a train, val or test part");
    splits
}

/// Goes down through folders that hold nothing but one more folder of folders, as archives unpack.
pub(super) fn unwrap_folders(entries: &mut [Entry]) {
    while let Some((top, _)) = entries.first().and_then(|entry| entry.path.split_once('/')) {
        let top = format!("{top}/");
        if !entries.iter().all(|entry| entry.path.strip_prefix(&top).is_some_and(|rest| rest.contains('/'))) {
            break;
        }
        entries.iter_mut().for_each(|entry| drop(entry.path.drain(..top.len())));
    }
}

pub(super) fn warn_unused(entries: &[Entry], why: &str) {
    match entries {
        [] => {}
        [only] => tracing::warn!("left out {}: {why}", only.blob.name()),
        [first, rest @ ..] => tracing::warn!("left out {} and {} more: {why}", first.blob.name(), rest.len()),
    }
}

/// Whether tables name the images, which lie in no more than a folder for each split.
fn lists_images(entries: &[Entry], form: Form) -> bool {
    let is_split = |folder: &&str| split_of_word(folder.trim_end_matches("_images")).is_some();
    let images = entries.iter().filter(|entry| is_image_name(&entry.path));
    let folders = images.filter_map(|entry| Some(entry.path.rsplit_once('/')?.0.split('/')));
    let mut classes = folders.map(|folders| Vec::from_iter(folders.filter(|folder| !is_split(folder))));
    let first = classes.next();
    let mut tables = entries.iter().filter(|entry| form_of_name(entry.file_name()) == Some(form));
    let extensions = IMAGE_EXTENSIONS.iter().flat_map(|own| [format!(".{own}"), format!(".{}", own.to_uppercase())]);
    let extensions = Vec::from_iter(extensions);
    let extensions = Vec::from_iter(extensions.iter().map(String::as_str));
    classes.all(|class| Some(class) == first) && tables.any(|table| Files::mentions(&table.blob, &extensions))
}

fn choose_form(entries: &[Entry], labelled: bool) -> Option<Form> {
    let mut counts = BTreeMap::new();
    for form in entries.iter().filter_map(|entry| form_of_name(entry.file_name())) {
        *counts.entry(form).or_insert(0usize) += 1;
    }
    // A few images beside tables are illustrations; a few files beside many images are notes or the download.
    let image_count = counts.remove(&Form::Images).unwrap_or(0);
    match counts.first_key_value() {
        Some((&form, &count)) if image_count <= 3 * count || form <= Form::Parquet => Some(form),
        Some((&form @ (Form::JsonLines | Form::Csv), _)) if labelled && lists_images(entries, form) => Some(form),
        _ => (image_count > 0).then_some(Form::Images),
    }
}

pub(super) fn holds_images(listing: &Listing) -> bool {
    choose_form(&listing.entries, true) == Some(Form::Images)
}

fn holds_no_data(name: &str, entries: &[Entry]) -> Error {
    let is_note = |entry: &Entry| ["readme", "licen"].iter().any(|note| entry.path.to_lowercase().contains(note));
    let files = entries.iter().filter(|entry| ["txt", "data", "dat", "json"].contains(&&*entry.extension()));
    // Notes are small, and lie beside the data.
    let files = files.filter(|entry| !is_note(entry));
    let cause = match files.min_by_key(|entry| (entry.path.matches('/').count(), std::cmp::Reverse(entry.blob.len()))) {
        Some(file) => format!("a file such as {} is read only if it is named itself", file.path),
        None => "the folder holds no data".into(),
    };
    Error::input(name, format_args!("{cause}; {}", Form::EXPECTED))
}

pub(super) fn discover(name: &str, listing: Listing, options: &OpenOptions) -> Result<Found> {
    let labelled = options.labelled;
    let whole = |form, entries| {
        Ok(Found { form, splits: BTreeMap::from([(Split::Train, entries)]), shares_files: false, left_out: Vec::new() })
    };
    if listing.is_one_file {
        let (form, mut entries) = (form_of_lone_file(&listing.entries[0])?, listing.entries);
        entries.extend((form == Form::Idx).then(|| labels_beside(&entries[0])).flatten());
        return whole(form, entries);
    }
    // Downloads that braces name, such as `export/{1..9}`, are data whatever they are called.
    if name.starts_with("http")
        && is_url(name.as_ref())
        && listing.entries.iter().all(|entry| form_of_name(entry.file_name()).is_none())
    {
        return whole(form_of_lone_file(&listing.entries[0])?, listing.entries);
    }
    let has_major = listing.entries.iter().any(|entry| form_of_name(entry.file_name()).is_some());
    let minor = listing.entries.iter().filter(|_| !has_major).filter_map(minor_form).min();
    let form = match minor.or_else(|| choose_form(&listing.entries, labelled)) {
        Some(form) => form,
        None if listing.entries.is_empty() => return Err(Error::input(name, "the folder is empty")),
        None => return Err(holds_no_data(name, &listing.entries)),
    };
    let form_of = |entry: &Entry| if has_major { form_of_name(entry.file_name()) } else { minor_form(entry) };
    let (mut entries, mut others): (Vec<_>, Vec<_>) =
        listing.entries.into_iter().partition(|entry| form_of(entry) == Some(form));
    others.retain(|entry| entry.path.contains('/') && form == Form::Images);
    warn_unused(&others, "not named as an image");
    if form == Form::Parquet {
        // Spark keeps the files of unfinished jobs in `_temporary`.
        let is_hidden = |entry: &mut Entry| entry.path.split('/').any(|part| part.starts_with('_'));
        warn_unused(&Vec::from_iter(entries.extract_if(.., is_hidden)), "a name that starts with `_` is Spark's own");
    } else if form == Form::Csv && entries.len() > 1 {
        let is_example =
            |entry: &mut Entry| entry.file_name().to_lowercase().replace('_', "").starts_with("samplesubmission");
        warn_unused(&Vec::from_iter(entries.extract_if(.., is_example)), "a competition's example has made-up labels");
    } else if form == Form::Images {
        if !labelled {
            return whole(form, entries);
        }
        unwrap_folders(&mut entries);
    }

    let split_of = |path: &str, form| match path.split_once('/') {
        Some((folder, _)) if form == Form::Images && !options.is_first_edition => part_of(folder),
        _ => split_of(path, form),
    };
    // A folder of images called `train` is a class of vehicle, unless there are classes inside it.
    let is_training = |entry: &Entry| {
        split_of(&entry.path, form) == Some(Split::Train)
            && (form != Form::Images || entry.path.matches('/').count() > 1)
    };
    if !entries.iter().any(is_training) {
        return whole(form, entries);
    }
    let (mut splits, mut loose) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for mut entry in entries {
        let Some(split) = split_of(&entry.path, form) else {
            loose.push(entry);
            continue;
        };
        if form == Form::Images {
            entry.path.drain(..=entry.path.find('/').unwrap_or(0));
        }
        splits.entry(split).or_default().push(entry);
    }
    let reason = "not in a train, val or test part";
    warn_unused(&loose, reason);
    let left_out = if form == Form::Images { folders_of(&loose, reason) } else { Vec::new() };
    Ok(Found { form, splits, shares_files: false, left_out })
}

/// Opens and indexes the files of one split.
pub(super) fn open_tables(
    name: &str,
    form: Form,
    entries: Vec<Entry>,
    labelled: bool,
    opening: &mut Opening,
) -> Result<Vec<Box<dyn Table>>> {
    match form {
        Form::Npz => open_each(&entries, opening, format::npz::open),
        Form::Npy => Ok(vec![Box::new(format::npz::open_bare(name, &entries, opening)?)]),
        Form::Xlsx => open_each(&entries, opening, format::xlsx::open),
        Form::Csv => open_each(&entries, opening, format::csv::open),
        Form::JsonLines => open_each(&entries, opening, json::open),
        Form::Conll => open_each(&entries, opening, |file, own| json::open_as(file, own, format::conll::as_lines)),
        Form::Squad => open_each(&entries, opening, |file, own| json::open_as(file, own, format::squad::as_lines)),
        Form::PlainText => {
            open_each(&entries, opening, |file, own| json::open_as(file, own, format::passages::as_lines))
        }
        Form::TextFiles => Ok(vec![Box::new(TextFiles::new(name, entries, labelled, opening))]),
        Form::WebDataset => open_each(&entries, opening, format::shard::open),
        #[cfg(feature = "parquet")]
        Form::Parquet => {
            let tables = open_each(&entries, opening, format::parquet::open)?.into_iter();
            let tables = tables.map(format::parquet::with_records).zip(&entries);
            Ok(tables.map(|(table, entry)| format::partition::with_partitions(table, &entry.path)).collect())
        }
        #[cfg(not(feature = "parquet"))]
        Form::Parquet => Err(Error::input(name, "reading Parquet needs a build with the `parquet` feature")),
        Form::Idx => open_idx(name, entries, opening),
        _ => Ok(vec![Box::new(open_images(name, entries, labelled, opening.is_first_edition))]),
    }
}

fn open_each<T: Table + 'static>(
    entries: &[Entry],
    opening: &Opening,
    open: fn(&Blob, &mut Opening) -> Result<T>,
) -> Result<Vec<Box<dyn Table>>> {
    let mut tables = Vec::<Box<dyn Table>>::new();
    let keep = |table| {
        tables.push(Box::new(table));
        Ok(())
    };
    let with_own_spool = || Opening { spool: Spool::default(), ..*opening };
    ordered_map::in_order(entries, with_own_spool, |opening, entry| open(&entry.blob, opening), keep)?;
    Ok(tables)
}

/// Folders that are named like splits, or that hold folders of the same names, are seldom the classes.
fn warn_of_wrong_level(name: &str, entries: &[Entry]) {
    let mut inner = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (class, rest) in entries.iter().filter_map(|entry| entry.path.split_once('/')) {
        inner.entry(class).or_default().extend(rest.split_once('/').map(|(folder, _)| folder));
    }
    let classes = some_of(inner.keys());
    match Vec::from_iter(inner.values())[..] {
        [first, second, ..] if first.intersection(second).count() > 1 => {
            let shared = some_of(first.intersection(second));
            tracing::warn!("{name}: the classes are {classes}; if they should be {shared}, name the folder below");
        }
        [_, _, ..] if inner.keys().all(|class| split_of_word(class).is_some()) => {
            tracing::warn!("{name}: the classes are {classes}, since those hold no folder for each class");
        }
        _ => {}
    }
}

fn open_images(name: &str, mut entries: Vec<Entry>, labelled: bool, is_first_edition: bool) -> Folder {
    if labelled && entries.iter().any(|entry| entry.path.contains('/')) {
        // Later editions have chosen the classes' folders by now.
        if is_first_edition {
            unwrap_folders(&mut entries);
            let loose: Vec<_> = entries.extract_if(.., |entry| !entry.path.contains('/')).collect();
            warn_unused(&loose, "not in a class's folder");
            warn_of_wrong_level(name, &entries);
        }
    }
    let mut class: Option<Arc<str>> = None;
    let with_class = |entry: Entry| {
        let folder = entry.path.split_once('/').map(|(folder, _)| folder);
        if class.as_deref() != folder {
            class = folder.map(Arc::from);
        }
        (entry.blob, class.clone())
    };
    Folder::new(name, entries.into_iter().map(with_class).collect())
}

/// Pairs each file of images with the file of labels that is named like it.
fn open_idx(name: &str, entries: Vec<Entry>, opening: &mut Opening) -> Result<Vec<Box<dyn Table>>> {
    let mut pairs = BTreeMap::<String, [Option<Entry>; 2]>::new();
    for entry in entries {
        let file_name = entry.file_name().to_ascii_lowercase();
        let labels_at = file_name.find("label");
        let stem = &file_name[..labels_at.or(file_name.find("image")).unwrap_or(file_name.len())];
        // A gzipped copy beside an unpacked file is the same data. The unpacked one is listed first.
        pairs.entry(stem.into()).or_default()[usize::from(labels_at.is_some())].get_or_insert(entry);
    }
    let open = |[images, labels]: [Option<Entry>; 2]| -> Result<Box<dyn Table>> {
        let labels = labels.as_ref().map(|labels| &labels.blob);
        let lone = labels.map_or(name, |labels| labels.name());
        let images = images.ok_or_else(|| Error::input(lone, "these labels come with no file of images"))?;
        Ok(Box::new(format::idx::open(&images.blob, labels, opening)?))
    };
    pairs.into_values().map(open).collect()
}
