//! Knows some forms of text that are not read, so that a refusal can say what the data is.

use super::{Form, OpenOptions};
use crate::Error;
use crate::format::{Opening, Table, csv};
use crate::source::text::peek;
use crate::source::{Blob, Entry};

const HEAD_BYTES: u64 = 16 << 10;
/// In a folder, only so many files are looked into.
const SNIFFED_FILES: usize = 64;

/// Whether it has a word and its tags on each line, and an empty line after each sentence.
fn is_conll(entry: &Entry) -> bool {
    let head = peek(&entry.blob, HEAD_BYTES);
    let is_entity = |tag: &str| ["B-", "I-"].iter().any(|prefix| tag.starts_with(prefix));
    let tags = Vec::from_iter(head.lines().filter_map(|line| line.split_whitespace().skip(1).last()));
    let tagged = tags.iter().filter(|tag| **tag == "O" || is_entity(tag)).count();
    let has_sentences = head.trim().lines().any(|line| line.trim().is_empty());
    ["conll", "conllu"].contains(&&*entry.extension())
        || (has_sentences && tags.iter().any(|tag| is_entity(tag)) && 10 * tagged > 9 * tags.len())
}

fn is_squad(file: &Blob) -> bool {
    let head = peek(file, HEAD_BYTES);
    head.trim_start().starts_with('{') && head.contains("\"paragraphs\"") && head.contains("\"qas\"")
}

/// Whether it is a `.txt` file whose lines have no cells.
fn is_plain_text(entry: &Entry, options: &OpenOptions) -> bool {
    let has_one_column = |head: Blob| {
        csv::open(&head, &mut Opening::plain(options.format)).is_ok_and(|table| table.columns().len() == 1)
    };
    entry.extension() == "txt"
        && peek(&entry.blob, HEAD_BYTES).contains(char::is_alphabetic)
        && entry.blob.slice(0, entry.blob.len().min(HEAD_BYTES)).is_ok_and(has_one_column)
}

/// Why a file cannot be learnt from, if it is of a known form.
pub(super) fn refusal(entry: &Entry, options: &OpenOptions) -> Option<Error> {
    let cause = if entry.extension() == "json" {
        is_squad(&entry.blob).then_some(
            "it holds questions about paragraphs, in SQuAD's form; question answering and retrieval are not trained",
        )?
    } else if is_conll(entry) {
        "it holds a tag for each word, in CoNLL's form; tagging is not trained"
    } else if options.labelled && options.text.is_none() && is_plain_text(entry, options) {
        "it is plain text, with no labels; generating text is not trained, and classifying it needs a table with a \
         text and a label in each row"
    } else {
        return None;
    };
    Some(entry.blob.error(cause))
}

/// The error for a folder that holds no file of a form that is read.
pub(super) fn of_folder(name: &str, entries: &[Entry], options: &OpenOptions) -> Error {
    let mut files = Vec::from_iter(entries);
    // Notes are small, and lie beside the data.
    files.sort_by_key(|entry| (entry.path.matches('/').count(), std::cmp::Reverse(entry.blob.len())));
    let is_note = |entry: &Entry| ["readme", "licen"].iter().any(|note| entry.path.to_lowercase().contains(note));
    files.retain(|entry| !is_note(entry));
    if let Some(error) = files.iter().take(SNIFFED_FILES).find_map(|entry| refusal(entry, options)) {
        return error;
    }
    match files.iter().find(|entry| ["txt", "data", "dat", "json"].contains(&&*entry.extension())) {
        Some(file) => Error::input(
            name,
            format_args!("a file such as {} is read only if it is named itself; {}", file.path, Form::EXPECTED),
        ),
        None => Error::input(name, format_args!("the folder holds no data; {}", Form::EXPECTED)),
    }
}
