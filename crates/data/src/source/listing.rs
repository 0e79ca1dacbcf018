//! The files that a path, a glob or a URL stands for.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use walkdir::WalkDir;

use super::pattern::{Glob, with_slashes};
use super::{Blob, Location, Spool};
use crate::limits::MAX_DEPTH;
use crate::{Error, Result};

/// Links that part and meet again double the paths at each level.
const MAX_PATHS_TO_A_FOLDER: usize = 1024;

#[derive(Clone)]
pub(crate) struct Entry {
    /// The path below the listing's root, with `/` between its parts.
    pub path: String,
    pub blob: Blob,
}

impl Entry {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// In lower case, and not counting `.gz`.
    pub fn extension(&self) -> String {
        let name = self.file_name().to_ascii_lowercase();
        name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, extension)| extension).into()
    }
}

#[derive(Clone)]
pub(crate) struct Listing {
    /// Sorted by path.
    pub entries: Vec<Entry>,
    /// Whether the user named one file, rather than a folder or a glob.
    pub is_one_file: bool,
}

/// Hidden files, and those that file managers and editors leave behind.
pub(crate) fn is_stray(name: &str) -> bool {
    name.starts_with('.')
        || name.starts_with("~$")
        || ["Thumbs.db", "desktop.ini", "__MACOSX", "@eaDir"].iter().any(|stray| name.eq_ignore_ascii_case(stray))
}

impl Listing {
    /// The files at a path, a glob or a URL. Remote ones are copied to the spool if they hold at most `copy_bytes`.
    #[cfg_attr(not(feature = "object-store"), expect(unused_variables))]
    pub fn new(data: &Location, copy_bytes: u64, spool: &mut Spool) -> Result<Self> {
        if let Some(crate::dataset::Given::Copy(path)) = data.in_program() {
            let mut listing = Self::local(path)?;
            listing.entries.iter_mut().for_each(|entry| entry.blob.rename(&entry.path));
            return Ok(listing);
        }
        let Some(url) = data.parts() else { return Self::local(data) };
        if data.is_masked() {
            return Err(Error::input(url, "a URL's credentials are never stored, so give the whole URL again"));
        }
        #[cfg(feature = "object-store")]
        return super::remote::list(&url, copy_bytes, spool);
        #[cfg(not(feature = "object-store"))]
        Err(Error::input(url, "reading a URL needs a build with the `object-store` feature"))
    }

    fn local(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        let pattern = with_slashes(&text, MAIN_SEPARATOR);
        let entries = match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => walk(path, None)?,
            Ok(metadata) if metadata.is_file() => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let entry = Entry { path: name, blob: Blob::local(path.into(), Some(&metadata)) };
                return Ok(Self { entries: vec![entry], is_one_file: true });
            }
            Ok(_) => return Err(Error::input(text, "it is not a plain file or a folder, so it cannot be read twice")),
            Err(error) => {
                let glob = Glob::local(&pattern)?.ok_or_else(|| Error::io(&text, error))?;
                let entries = walk(Path::new(glob.root), Some(&glob))?;
                if entries.is_empty() {
                    return Err(Error::input(&text, "no file has this name or matches it as a pattern"));
                }
                glob.check_found(&text, &entries)?;
                entries
            }
        };
        Ok(Self::of_many(entries))
    }

    pub(super) fn of_many(mut entries: Vec<Entry>) -> Self {
        entries.sort_unstable_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
        Self { entries, is_one_file: false }
    }
}

/// The files below a folder that `glob` covers, or all of them. Links are followed.
fn walk(root: &Path, glob: Option<&Glob<'_>>) -> Result<Vec<Entry>> {
    let named = if root.as_os_str().is_empty() { Path::new(".") } else { root };
    let (mut entries, mut folders) = (Vec::new(), Folders::default());
    let mut walker = WalkDir::new(named).follow_links(true).into_iter();
    while let Some(found) = walker.next() {
        let place = found.as_ref().map_or_else(walkdir::Error::path, |entry| Some(entry.path())).unwrap_or(named);
        let below = place.strip_prefix(named).unwrap_or(place);
        let is_wanted = below.file_name().is_none_or(|name| !is_stray(&name.to_string_lossy()));
        let (file, path) = (root.join(below), with_slashes(&below.to_string_lossy(), MAIN_SEPARATOR).to_string());
        match found {
            Ok(entry) if entry.file_type().is_dir() => {
                let is_in_reach = entry.depth() == 0 || glob.is_none_or(|glob| glob.may_reach_into(&path));
                if !(is_wanted && is_in_reach && folders.enter(entry.path(), entry.depth())?) {
                    walker.skip_current_dir();
                }
            }
            Err(error) if error.loop_ancestor().is_some() || !is_wanted => {}
            Err(error) if error.depth() == 0 || file.is_dir() => {
                let folder = error.path().unwrap_or(named).display().to_string();
                return Err(Error::io(folder, error.into_io_error().unwrap_or(ErrorKind::Other.into())));
            }
            // A broken link is listed as an empty file, so that reading it fails like any other bad sample.
            _ if is_wanted && glob.is_none_or(|glob| glob.covers(&path)) => {
                let metadata = fs::metadata(&file).ok();
                entries.push(Entry { path, blob: Blob::local(file, metadata.as_ref()) });
            }
            _ => {}
        }
    }
    Ok(entries)
}

/// The limits on where links may lead a walk.
#[derive(Default)]
struct Folders {
    /// The real paths of the folders being walked. A link to a place above the root comes back to them by plain folders.
    ancestors: Vec<PathBuf>,
    /// By a folder's real path, how often it was entered.
    visits: HashMap<PathBuf, usize>,
}

impl Folders {
    /// Whether to walk a folder, at this depth.
    fn enter(&mut self, folder: &Path, depth: usize) -> Result<bool> {
        let real = folder.canonicalize().map_err(|error| Error::io(folder.display(), error))?;
        self.ancestors.truncate(depth);
        if self.ancestors.contains(&real) {
            return Ok(false);
        } else if depth == MAX_DEPTH {
            return Err(Error::input(folder.display(), format_args!("folders are nested more than {MAX_DEPTH} deep")));
        }
        if *self.visits.entry(real.clone()).and_modify(|visits| *visits += 1).or_insert(1) > MAX_PATHS_TO_A_FOLDER {
            let cause = format_args!("links lead to this folder by more than {MAX_PATHS_TO_A_FOLDER} paths");
            return Err(Error::input(real.display(), cause));
        }
        self.ancestors.push(real);
        Ok(true)
    }
}
