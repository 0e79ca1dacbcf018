//! Joining pieces of WGSL by the names that they use. A shader gets only what it needs, and so compiles sooner.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

/// In these files, a blank line ends a function.
static LIBRARY: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    let pieces = [include_str!("float.wgsl"), include_str!("integer.wgsl")].map(|file| file.split("\n\n"));
    let code = |piece: &'static str| Some(&piece[piece.find("fn ")?..]);
    pieces.into_iter().flatten().filter_map(code).map(|function| (name_of(function), function)).collect()
});

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character| !is_in_word(character)).filter(|word| !word.is_empty())
}

/// The name that a function defines.
pub(super) fn name_of(function: &str) -> &str {
    words(function).nth(1).expect("a function has a name")
}

/// Replaces whole words, except the names of fields.
pub(super) fn rename(text: &str, names: &HashMap<String, String>) -> String {
    let mut renamed = String::with_capacity(text.len());
    for piece in text.split_inclusive(|character| !is_in_word(character)) {
        let word = piece.trim_end_matches(|character| !is_in_word(character));
        renamed.push_str(names.get(word).filter(|_| !renamed.ends_with('.')).map_or(word, String::as_str));
        renamed.push_str(&piece[word.len()..]);
    }
    renamed
}

/// `main`, with all that it refers to among the named `pieces` and in the library.
pub(super) fn link(main: &str, pieces: &HashMap<String, String>) -> String {
    let (mut source, mut waiting, mut seen) = (String::new(), vec![main], HashSet::new());
    while let Some(piece) = waiting.pop() {
        let definition = |word: &str| pieces.get(word).map(String::as_str).or_else(|| LIBRARY.get(word).copied());
        waiting.extend(words(piece).filter(|&word| seen.insert(word)).filter_map(definition).filter(|&it| it != piece));
        source.extend(piece.lines().flat_map(|line| [line.trim(), "\n"]));
    }
    source
}
