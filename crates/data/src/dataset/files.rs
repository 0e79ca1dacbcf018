//! Finds the files that annotations and tables name, on this machine, in an archive or in an object store.
//!
//! Labelling tools write paths of the machine that they ran on, so a path is only a hint.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::OpenOptions;
use crate::images::{IMAGE_EXTENSIONS, is_later_image_name};
use crate::limits::{MAX_DEPTH, MAX_ROW_BYTES};
use crate::source::text::{decoded, not_text};
use crate::source::{Blob, Listing, Spool, is_url};
use crate::{Result, composed};

/// The folder that holds `path`.
pub(super) fn above(path: &Path) -> PathBuf {
    path.file_name().and(path.parent()).map_or_else(|| path.join(".."), PathBuf::from)
}

pub(super) fn path_of(file: &Blob) -> &Path {
    Path::new(file.name())
}

/// A file's name without its folders and its extension, in either system's spelling.
pub(super) fn stem(written: &str) -> &str {
    let name = written.rsplit(['/', '\\']).next().unwrap_or_default();
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

/// Where a written path may lead from one of `folders`: first as it stands, and then with ever fewer of its leading
/// folders, down to `least` names.
pub(super) fn places<'a>(folders: &'a [PathBuf], written: &'a str, least: usize) -> impl Iterator<Item = PathBuf> + 'a {
    let names = written.trim().rsplit(['/', '\\']).filter(|name| !matches!(*name, "" | "."));
    let mut names: Vec<&str> = names.take(MAX_DEPTH).collect();
    names.reverse();
    let is_absolute = written.starts_with(['/', '\\']) || written.get(1..2) == Some(":");
    let climbs = names.iter().take_while(|name| **name == "..").count();
    let most_dropped = names.len().saturating_sub(if is_absolute { 1 } else { least }).max(climbs);
    let is_here = Path::new(written).is_absolute() && !folders.iter().any(|folder| is_url(folder));
    let joined = (0..=most_dropped).flat_map(move |dropped| {
        let step = |path: PathBuf, name: &&str| if *name == ".." { above(&path) } else { path.join(name) };
        folders.iter().map(|folder| names[dropped..].iter().fold(folder.clone(), step)).collect::<Vec<_>>()
    });
    is_here.then(|| PathBuf::from(written)).into_iter().chain(joined)
}

/// A place whose files are all known already: a URL or an archive.
pub(super) type Indexed<'a> = (&'a Path, &'a Listing);

pub(super) struct Files<'a> {
    spool: &'a mut Spool,
    options: &'a OpenOptions,
    /// The objects below `listed`.
    remote: BTreeMap<PathBuf, Blob>,
    listed: Vec<PathBuf>,
    /// What is listed already. It is indexed only once the data turns out to be annotations.
    given: Option<Indexed<'a>>,
    /// For a folder as it was asked for, what it holds, by [`Self::key`].
    children: RefCell<HashMap<PathBuf, HashMap<String, PathBuf>>>,
}

impl<'a> Files<'a> {
    pub fn new(given: Option<Indexed<'a>>, options: &'a OpenOptions, spool: &'a mut Spool) -> Self {
        Self { spool, options, remote: BTreeMap::new(), listed: Vec::new(), given, children: RefCell::default() }
    }

    fn index(&mut self, root: &Path, listing: &Listing) {
        self.remote.extend(listing.entries.iter().map(|entry| (path_of(&entry.blob).into(), entry.blob.clone())));
        self.listed.push(root.into());
        self.children.get_mut().clear();
    }

    /// Must be called with each folder that will be searched. A remote one is listed.
    pub fn reach(&mut self, folder: &Path) -> Result<()> {
        if let Some((data, listing)) = self.given.take() {
            self.index(data, listing);
        }
        if is_url(folder) && !self.listed.iter().any(|root| folder.starts_with(root)) {
            let listing = Listing::new(&folder.into(), self.options.copy_bytes, self.spool)?;
            self.index(folder, &listing);
        }
        Ok(())
    }

    fn remote_below(&self, folder: &Path) -> impl Iterator<Item = &Blob> {
        let from_here = self.remote.range(folder.to_path_buf()..).skip_while(move |(path, _)| *path == folder);
        from_here.take_while(move |(path, _)| path.starts_with(folder)).map(|(_, blob)| blob)
    }

    fn is_indexed(&self, path: &Path) -> bool {
        is_url(path) || self.listed.iter().any(|root| path.starts_with(root))
    }

    fn is_seen(&self, name: &str) -> bool {
        !(self.options.is_first_edition && is_later_image_name(name))
    }

    fn is_folder_as_spelt(&self, path: &Path) -> bool {
        if self.is_indexed(path) { self.remote_below(path).next().is_some() } else { path.join(".").is_dir() }
    }

    fn file_as_spelt(&self, path: &Path) -> Option<Blob> {
        if self.is_indexed(path) {
            return self.remote.get(path).cloned();
        }
        Some(Blob::local(path.into(), Some(&path.metadata().ok().filter(|file| file.is_file())?)))
    }

    /// A name without what other systems and tools change in it: letter case, percent escapes and Unicode's form.
    fn key(&self, path: &Path) -> String {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if self.options.is_first_edition {
            return name.to_lowercase();
        }
        composed(&percent_decode_str(&name).decode_utf8().unwrap_or_else(|_| name.clone())).to_lowercase()
    }

    /// The path that differs from this one only in how its names are spelt.
    fn respelt(&self, path: &Path) -> Option<PathBuf> {
        let asked = path.file_name().map(|_| above(path)).filter(|_| path.components().nth(4 * MAX_DEPTH).is_none())?;
        if !self.children.borrow().contains_key(&asked) {
            let mut children: Vec<PathBuf> = match self.folder(&asked) {
                Some(folder) if self.is_indexed(&folder) && !self.options.is_first_edition => {
                    let first = |file| Some(folder.join(path_of(file).strip_prefix(&folder).ok()?.iter().next()?));
                    self.remote_below(&folder).filter_map(first).collect()
                }
                Some(folder) => {
                    let children = fs::read_dir(folder.join(".")).into_iter().flatten().flatten();
                    children.map(|child| folder.join(child.file_name())).collect()
                }
                None => Vec::new(),
            };
            children.sort_unstable();
            let children = children.into_iter().map(|child| (self.key(&child), child)).collect();
            self.children.borrow_mut().insert(asked.clone(), children);
        }
        self.children.borrow()[&asked].get(&self.key(path)).cloned()
    }

    /// The folder at `path`, however that is spelt.
    fn folder(&self, path: &Path) -> Option<PathBuf> {
        if self.is_folder_as_spelt(path) {
            return Some(path.into());
        }
        (!self.options.is_first_edition).then(|| self.respelt(path))?.filter(|path| self.is_folder_as_spelt(path))
    }

    pub fn is_folder(&self, path: &Path) -> bool {
        self.folder(path).is_some()
    }

    /// The files in a folder and in the folders within it, in order.
    pub fn below(&mut self, folder: &Path) -> Result<Vec<Blob>> {
        let folder = self.folder(folder).unwrap_or_else(|| folder.into());
        let mut files = if self.is_indexed(&folder) {
            Vec::from_iter(self.remote_below(&folder).cloned())
        } else {
            let folder = if folder.as_os_str().is_empty() { ".".into() } else { folder };
            Listing::new(&folder.into(), 0, self.spool)?.entries.into_iter().map(|entry| entry.blob).collect()
        };
        files.retain(|file| self.is_seen(file.name()));
        Ok(files)
    }

    /// The file at `path`, however that is spelt.
    pub fn get(&self, path: &Path) -> Option<Blob> {
        self.file_as_spelt(path).or_else(|| self.file_as_spelt(&self.respelt(path)?))
    }

    /// The image of this name, whatever its extension.
    pub fn image(&self, folders: &[PathBuf], stem: &str) -> Option<Blob> {
        let names = |folder: &PathBuf| IMAGE_EXTENSIONS.map(|extension| folder.join(format!("{stem}.{extension}")));
        let paths = folders.iter().flat_map(names);
        paths.filter(|path| self.is_seen(&path.to_string_lossy())).find_map(|path| self.get(&path))
    }

    /// A small text file.
    pub fn text(&mut self, file: &Blob) -> Result<String> {
        self.text_within(file, MAX_ROW_BYTES)
    }

    pub fn text_within(&mut self, file: &Blob, limit: u64) -> Result<String> {
        let text = self.text_with_marks(file, limit)?;
        match text.find(char::REPLACEMENT_CHARACTER).filter(|_| !self.options.is_first_edition) {
            Some(at) => Err(not_text(file, text[..at].matches('\n').count())),
            None => Ok(text),
        }
    }

    /// The text with U+FFFD for invalid bytes, for a file in which those mostly lie in paths that nobody needs.
    pub fn text_with_marks(&mut self, file: &Blob, limit: u64) -> Result<String> {
        Ok(decoded(&self.bytes_within(file, limit)?, self.options.format.encoding))
    }

    /// A file's contents, unpacked if they are gzipped.
    pub fn bytes_within(&mut self, file: &Blob, limit: u64) -> Result<Vec<u8>> {
        let file = self.spool.gunzip(file.clone())?;
        if file.len() > limit {
            return Err(file.error(format_args!("its {} bytes are over the limit of {limit}", file.len())));
        }
        file.read(0, file.len())
    }

    /// Whether the text at either end of a file holds one of these words.
    pub fn mentions(file: &Blob, words: &[&str]) -> bool {
        let len = file.len().min(64 << 10);
        let head = file.head(len).unwrap_or_default();
        let encoding = encoding_rs::Encoding::for_bom(&head).map(|(encoding, _)| encoding);
        let holds = |bytes: &[u8]| {
            let text = decoded(bytes, encoding);
            words.iter().any(|word| text.contains(word))
        };
        holds(&head) || (file.len() > len && file.read(file.len() - len, len).is_ok_and(|tail| holds(&tail)))
    }
}

/// The lines that hold something other than a comment, with their numbers.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    all_lines(text).filter(|(_, line)| !line.starts_with('#'))
}

/// The lines that hold something, with their numbers.
pub(super) fn all_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    (1..).zip(text.split(ending).map(str::trim)).filter(|(_, line)| !line.is_empty())
}
