//! Finds texts that lie in a folder for each class, as IMDB's reviews do in `train/pos` and `train/neg`.

use std::collections::{BTreeMap, BTreeSet};

use super::discover::{Found, form_of_name, split_of_word, warn_unused};
use super::text_forms::{PLAIN_EXTENSIONS, is_note};
use super::{Form, OpenOptions, Split, TextUse, some_of};
use crate::format::conll;
use crate::source::text::peek;
use crate::source::{Entry, Listing};
use crate::{Error, Result};

/// Folders of these names are no chapters or authors.
const CLASS_NAMES: [&str; 6] = ["pos", "neg", "positive", "negative", "spam", "ham"];
const SNIFFED_FILES: usize = 16;

/// Whether files hold words, and neither measurements nor tagged words.
fn hold_words(files: &[&Entry]) -> bool {
    let sample = || files.iter().step_by(files.len().div_ceil(SNIFFED_FILES));
    let heads = String::from_iter(sample().map(|file| peek(&file.blob, 1 << 10)));
    let count = |test: fn(char) -> bool| heads.chars().filter(|&own| test(own)).count();
    count(char::is_alphabetic) > count(char::is_numeric) && !sample().any(|file| conll::has_entities(&file.blob))
}

/// A file's part, and its other folders.
fn place(entry: &Entry) -> (Option<Split>, Vec<&str>) {
    let mut folders = Vec::from_iter(entry.path.split('/'));
    folders.pop();
    let part = folders.iter().position(|folder| split_of_word(folder).is_some());
    (part.and_then(|at| split_of_word(folders.remove(at))), folders)
}

/// The files, each with a path that starts with its class, unless the data is something else.
pub(super) fn discover(name: &str, listing: &Listing, options: &OpenOptions) -> Result<Option<Found>> {
    let found = |splits| Ok(Some(Found { form: Form::TextFiles, splits, shares_files: false, left_out: Vec::new() }));
    let is_text = |entry: &&Entry| PLAIN_EXTENSIONS.contains(&&*entry.extension());
    let (files, others): (Vec<_>, Vec<_>) = listing.entries.iter().filter(|entry| !is_note(entry)).partition(is_text);
    // For a decoder, texts come before a small table or a file of settings, as they do in a corpus.
    let bytes = files.iter().map(|file| file.blob.len()).sum::<u64>();
    let is_data = |entry: &&Entry| {
        let is_small = options.text_use == TextUse::Decoder && 4 * entry.blob.len() <= bytes;
        match form_of_name(entry.file_name()) {
            Some(form) => form != Form::Csv || !is_small,
            None => !is_small && ["json", "npy", "xlsx", "xml"].contains(&&*entry.extension()),
        }
    };
    if options.is_before_third_edition || listing.is_one_file || files.is_empty() || others.iter().any(is_data) {
        return Ok(None);
    } else if !options.labelled {
        let reads_one_text = options.text.as_ref().is_some_and(|columns| !columns.contains(','));
        let is_wanted = reads_one_text && files.len() > others.len().max(1) && hold_words(&files);
        let all = || BTreeMap::from([(Split::Train, files.iter().copied().cloned().collect())]);
        return if is_wanted { found(all()) } else { Ok(None) };
    } else if matches!(options.text_use, TextUse::Tags | TextUse::Generation) || options.images.is_some() {
        return Ok(None);
    }

    let places = Vec::from_iter(files.iter().map(|file| place(file)));
    let is_shared =
        |&depth: &usize| places.iter().all(|(_, own)| own.len() > depth && own[depth] == places[0].1[depth]);
    let depth = (0..).take_while(is_shared).count();
    let has_parts = places.iter().any(|(split, folders)| *split == Some(Split::Train) && folders.len() > depth);
    let (mut splits, mut loose) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (&file, (split, folders)) in files.iter().zip(&places) {
        match (if has_parts { *split } else { Some(Split::Train) }, folders.get(depth)) {
            (Some(split), Some(class)) => {
                let path = format!("{class}/{}", file.file_name());
                splits.entry(split).or_default().push(Entry { path, blob: file.blob.clone() });
            }
            _ => loose.push(file.clone()),
        }
    }
    let training = splits.get(&Split::Train).map_or(&[][..], Vec::as_slice);
    let classes = BTreeSet::from_iter(training.iter().filter_map(|entry| entry.path.split('/').next()));
    if classes.len() < 2 || !hold_words(&files) {
        return Ok(None);
    }
    let are_named = classes.iter().any(|class| CLASS_NAMES.contains(&&*class.to_lowercase()))
        || classes.iter().all(|class| options.classes.iter().any(|known| known == class));
    let (are_samples, classes) =
        (training.len() >= 2 * classes.len() && 4 * loose.len() <= files.len(), some_of(classes));
    let may_be_corpus = options.text_use == TextUse::Decoder && options.target.is_none();
    if !are_samples && are_named && may_be_corpus {
        let advice = "put each text in a file of its own in its class's folder, or give --task generate";
        let cause = format_args!("the folders {classes} are named as classes, but hold few of the files; {advice}");
        return Err(Error::input(name, cause));
    } else if !are_samples {
        return Ok(None);
    } else if may_be_corpus && !are_named {
        if places.iter().any(|(_, folders)| folders.len() > depth + 1) {
            tracing::info!("the folders {classes} are read as one corpus; --task classify takes them for classes");
            return Ok(None);
        }
        let advice = "--task classify learns them, and --task generate learns the texts";
        let cause = format_args!("the folders {classes} may be classes, or only hold a corpus; {advice}");
        return Err(Error::input(name, cause));
    }
    warn_unused(&loose, "not in a class's folder");
    warn_unused(&Vec::from_iter(others.into_iter().cloned()), "no .txt, .md or .rst files");
    found(splits)
}
