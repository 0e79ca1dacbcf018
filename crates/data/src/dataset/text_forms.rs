//! Finds the forms of text that are no tables: CoNLL's tags, SQuAD's questions, and plain text.

use std::collections::BTreeMap;

use super::discover::{Found, form_of_name, split_of_word, warn_unused};
use super::{Form, OpenOptions, Split, TextUse};
use crate::format::{Opening, Table, conll, csv, squad};
use crate::source::text::peek;
use crate::source::{Entry, Listing};

const HEAD_BYTES: u64 = 16 << 10;
/// In a folder, only so many files are looked into before its form is settled.
const SNIFFED_FILES: usize = 64;
const CONLL_EXTENSIONS: [&str; 6] = ["conll", "conllu", "iob", "iob2", "bio", "bmes"];
pub(super) const PLAIN_EXTENSIONS: [&str; 4] = ["txt", "md", "text", "rst"];

/// The extension under a `.gz`.
fn extension(entry: &Entry) -> String {
    let name = entry.file_name().to_ascii_lowercase();
    name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default().1.to_owned()
}

/// Prose has commas, so for a decoder only tabs make a table of it.
fn is_plain_text(entry: &Entry, options: &OpenOptions) -> bool {
    let head = peek(&entry.blob, HEAD_BYTES);
    let has_one_column = || {
        let start = entry.blob.slice(0, entry.blob.len().min(HEAD_BYTES));
        let table = start.and_then(|start| csv::open(&start, &mut Opening::plain(options.format)));
        table.is_ok_and(|table| table.columns().len() == 1)
    };
    match options.text_use {
        TextUse::Decoder | TextUse::Generation => {
            !head.trim().lines().take(20).all(|line| line.trim().contains('\t')) || head.trim().is_empty()
        }
        _ => options.text.is_none() && head.contains(char::is_alphabetic) && has_one_column(),
    }
}

fn form_of(entry: &Entry, options: &OpenOptions) -> Option<Form> {
    let (extension, named) = (extension(entry), form_of_name(entry.file_name()));
    let is_plain = PLAIN_EXTENSIONS.contains(&&*extension) && options.labelled;
    if extension == "json" {
        squad::is_one(&entry.blob).then_some(Form::Squad)
    } else if CONLL_EXTENSIONS.contains(&&*extension) {
        Some(Form::Conll)
    } else if named.is_some_and(|form| form != Form::Csv) {
        None
    } else if conll::has_entities(&entry.blob) || (is_plain && options.text_use == TextUse::Tags) {
        Some(Form::Conll)
    } else {
        (is_plain && is_plain_text(entry, options)).then_some(Form::PlainText)
    }
}

/// Such corpora have names like `wnut17train.conll` and `eng.testa`.
fn split_of(path: &str) -> Option<Split> {
    let of_word = |word: &str| match &*word.to_ascii_lowercase() {
        "testa" | "devel" => Some(Split::Validation),
        "testb" => Some(Split::Test),
        word => split_of_word(word),
    };
    path.split('/').find_map(|name| name.split(|c: char| !c.is_ascii_alphabetic()).filter_map(of_word).next_back())
}

pub(super) fn is_note(entry: &Entry) -> bool {
    ["readme", "licen"].iter().any(|note| entry.file_name().to_lowercase().starts_with(note))
}

/// The files of such a form, unless the data is something else.
pub(super) fn discover(listing: &Listing, options: &OpenOptions) -> Option<Found> {
    let mut files = Vec::from_iter(listing.entries.iter().filter(|entry| listing.is_one_file || !is_note(entry)));
    let has = |test: fn(Form) -> bool| files.iter().filter_map(|entry| form_of_name(entry.file_name())).any(test);
    if options.is_before_third_edition || has(|form| form != Form::Csv) {
        return None;
    }
    // A corpus may come with a small table or a file of settings.
    let bytes_of = |test: &dyn Fn(&Entry) -> bool| files.iter().filter(|own| test(own)).map(|own| own.blob.len()).sum();
    let plain_bytes: u64 = bytes_of(&|entry| PLAIN_EXTENSIONS.contains(&&*extension(entry)));
    let is_for_decoder = matches!(options.text_use, TextUse::Decoder | TextUse::Generation);
    let matter = |bytes: u64| bytes > if is_for_decoder { plain_bytes / 4 } else { 0 };
    let has_tables = matter(bytes_of(&|entry| form_of_name(entry.file_name()).is_some()));
    let has_other = matter(bytes_of(&|entry| ["json", "npy", "xlsx", "xml"].contains(&&*extension(entry))));
    let is_named = |entry: &&Entry| CONLL_EXTENSIONS.contains(&&*extension(entry));
    if files.iter().any(is_named) {
        files.retain(is_named);
    } else if has_tables {
        files.retain(|entry| form_of_name(entry.file_name()).is_some());
    }
    let mut nearest = files.clone();
    nearest.sort_by_key(|entry| (entry.path.matches('/').count(), std::cmp::Reverse(entry.blob.len())));
    let form = nearest.iter().take(SNIFFED_FILES).filter_map(|entry| form_of(entry, options)).min()?;
    // Texts in a folder for each class are labelled, and notes may lie beside data of a rarer form.
    let is_nested = files.iter().any(|entry| entry.path.contains('/') && split_of(&entry.path).is_none());
    if form == Form::PlainText && (has_other || (is_nested && options.text_use == TextUse::IfEvident)) {
        return None;
    }
    // A small part may have no entity, and a short text may look like a table.
    let kinds = nearest.iter().take(SNIFFED_FILES).filter(|entry| form_of(entry, options) == Some(form));
    let kinds = Vec::from_iter(kinds.map(|entry| extension(entry)));
    let is_akin = |entry: &Entry| {
        kinds.contains(&extension(entry)) && (form == Form::PlainText || split_of(&entry.path).is_some())
    };
    let (files, others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|entry| is_akin(entry) || form_of(entry, options) == Some(form));
    if form == Form::PlainText {
        warn_unused(&Vec::from_iter(others.into_iter().cloned()), "no .txt, .md or .rst files");
    }

    // A title may have such a word by chance.
    let are_all_named = files.iter().all(|entry| split_of(&entry.path).is_some());
    let is_train = |entry: &&Entry| {
        let is_whole_name = entry.path.split(['/', '.']).any(|name| split_of_word(name) == Some(Split::Train));
        split_of(&entry.path) == Some(Split::Train) && (form != Form::PlainText || are_all_named || is_whole_name)
    };
    let has_parts = files.iter().any(is_train);
    let (mut splits, mut loose) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in files.into_iter().cloned() {
        match if has_parts { split_of(&entry.path) } else { Some(Split::Train) } {
            Some(split) => splits.entry(split).or_default().push(entry),
            None => loose.push(entry),
        }
    }
    warn_unused(&loose, "not in a train, val or test part");
    Some(Found { form, splits, shares_files: false, left_out: Vec::new() })
}
