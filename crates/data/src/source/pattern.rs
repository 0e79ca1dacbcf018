//! Globs, with a shell's braces: `{a,b}`, and the `{000..127}` that shards are usually named by.

use std::collections::{BTreeSet, HashSet};

use glob::{MatchOptions, Pattern};

use super::Entry;
use crate::limits::MAX_DEPTH;
use crate::{Error, Result};

const MAX_EXPANSIONS: usize = 100_000;
/// The text that expanding may write, over all pairs of braces.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
/// No file's name is longer.
const MAX_DIGITS: usize = 255;

/// A glob, cut at the folder before its first wildcard.
pub(super) struct Glob<'a> {
    /// Empty, or a folder with its closing `/`.
    pub root: &'a str,
    names: HashSet<String>,
    patterns: Vec<Pattern>,
    depth: usize,
    ignores_case: bool,
}

impl<'a> Glob<'a> {
    /// `None` if the text has no wildcard.
    pub fn parse(text: &'a str) -> Result<Option<Self>> {
        let Some(wildcard) = text.find(['*', '?', '[', '{']) else { return Ok(None) };
        let (root, rest) = text.split_at(text[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        let expanded = expand_braces(rest.trim_end_matches('/')).map_err(|cause| Error::input(text, cause))?;
        let (patterns, names): (HashSet<_>, _) = expanded.into_iter().partition(|name| name.contains(['*', '?', '[']));
        let patterns = patterns.iter().map(|pattern| Pattern::new(pattern).map_err(|error| Error::input(text, error)));
        let depth = if rest.contains("**") { MAX_DEPTH } else { rest.matches('/').count() + 1 };
        Ok(Some(Self { root, names, patterns: patterns.collect::<Result<_>>()?, depth, ignores_case: false }))
    }

    /// As [`parse`](Self::parse), for files on this machine. On Windows, `*.jpg` also matches `A.JPG`, as in its shells.
    pub fn local(text: &'a str) -> Result<Option<Self>> {
        Ok(Self::parse(text)?.map(|glob| Self { ignores_case: cfg!(windows), ..glob }))
    }

    /// What the braces stand for, where there is no other wildcard.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Refuses a listing that lacks something which the braces name outright, such as a lost shard.
    pub fn check_found(&self, text: &str, entries: &[Entry]) -> Result<()> {
        let mut missing: BTreeSet<&str> = self.names().collect();
        for Entry { path, .. } in entries {
            for end in path.match_indices('/').map(|(end, _)| end).chain([path.len()]) {
                missing.remove(&path[..end]);
            }
        }
        missing.first().map_or(Ok(()), |name| Err(Error::input(text, format_args!("{name} is missing"))))
    }

    fn matches(&self, path: &str) -> bool {
        let options =
            MatchOptions { case_sensitive: !self.ignores_case, require_literal_separator: true, ..MatchOptions::new() };
        self.names.contains(path) || self.patterns.iter().any(|pattern| pattern.matches_with(path, options))
    }

    /// Whether the path, or a folder that holds it, matches.
    pub fn covers(&self, path: &str) -> bool {
        self.matches(path) || path.match_indices('/').any(|(end, _)| self.matches(&path[..end]))
    }

    pub fn may_reach_into(&self, folder: &str) -> bool {
        folder.matches('/').count() + 1 < self.depth || self.covers(folder)
    }
}

/// A local pattern with `/` for the system's `separator`. Windows' `\\?\` goes, since its `?` is no wildcard.
pub(super) fn with_slashes(text: &str, separator: char) -> String {
    let text = text.replace(separator, "/");
    match text.strip_prefix("//?/") {
        Some(path) if separator != '/' => path.strip_prefix("UNC/").map_or(path.into(), |share| format!("//{share}")),
        _ => text,
    }
}

fn expand_braces(mut rest: &str) -> Result<Vec<String>, String> {
    let (mut expanded, mut written) = (vec![String::new()], 0);
    while let Some((before, after)) = rest.split_once('{') {
        let (inside, after) = after.split_once('}').ok_or("a brace is never closed")?;
        let choices: Vec<String> =
            match inside.split_once("..").map(|(first, last)| (first, first.parse(), last.parse())) {
                Some((padded, Ok(first), Ok(last))) if padded.len() <= MAX_DIGITS => {
                    let numbers = std::ops::RangeInclusive::<u64>::new(first, last).take(MAX_EXPANSIONS + 1);
                    numbers.map(|number| format!("{number:0width$}", width = padded.len())).collect()
                }
                _ => inside.split(',').map(String::from).collect(),
            };
        if expanded.len() * choices.len() > MAX_EXPANSIONS {
            return Err(format!("its braces stand for more than {MAX_EXPANSIONS} names"));
        }
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        written +=
            expanded.len() * choices.len() * (longest(&expanded) + before.len() + longest(&choices) + after.len());
        if written > MAX_EXPANDED_BYTES {
            return Err(format!("its braces stand for more than {MAX_EXPANDED_BYTES} bytes of names"));
        }
        let join = |start: &String| choices.iter().map(|choice| format!("{start}{before}{choice}")).collect::<Vec<_>>();
        expanded = expanded.iter().flat_map(join).collect();
        rest = after;
    }
    Ok(expanded.into_iter().map(|start| start + rest).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backslashes_part_folders_on_windows_alone() {
        for (text, root) in [(r"parts\*\a?.csv", "parts/"), (r"\\?\C:\*\*", "C:/"), (r"\\?\UNC\a\b\*\*", "//a/b/")] {
            let text = with_slashes(text, '\\');
            let glob = Glob::parse(&text).unwrap().unwrap();
            assert_eq!(glob.root, root);
            assert!(glob.may_reach_into("2020") && glob.covers("2020/a1.csv") && !glob.covers("a1.csv"));
        }
        assert_eq!(with_slashes(r"a\b/*", '/'), r"a\b/*");
    }

    #[test]
    fn only_local_files_on_windows_match_in_any_case() {
        assert_eq!(Glob::local("*.jpg").unwrap().unwrap().covers("A.JPG"), cfg!(windows));
        assert!(!Glob::parse("*.jpg").unwrap().unwrap().covers("A.JPG"));
    }
}
