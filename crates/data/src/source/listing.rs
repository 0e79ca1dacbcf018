//! The files that a path, a glob or a URL stands for.

use std::collections::HashMap;
use std::fs;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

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
        let mut walk = Walk::default();
        match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => walk.folder(path, "")?,
            Ok(metadata) if metadata.is_file() => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let entry = Entry { path: name, blob: Blob::local(path.into(), Some(&metadata)) };
                return Ok(Self { entries: vec![entry], is_one_file: true });
            }
            Ok(_) => return Err(Error::input(text, "it is not a plain file or a folder, so it cannot be read twice")),
            Err(error) => {
                let glob = Glob::parse(&pattern)?.ok_or_else(|| Error::io(&text, error))?;
                let root = Path::new(glob.root);
                walk.glob = Some(glob);
                walk.folder(root, "")?;
                if walk.entries.is_empty() {
                    return Err(Error::input(&text, "no file has this name or matches it as a pattern"));
                }
                walk.glob.map_or(Ok(()), |glob| glob.check_found(&text, &walk.entries))?;
            }
        }
        Ok(Self::of_many(walk.entries))
    }

    pub(super) fn of_many(mut entries: Vec<Entry>) -> Self {
        entries.sort_unstable_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
        Self { entries, is_one_file: false }
    }
}

#[derive(Default)]
struct Walk<'a> {
    entries: Vec<Entry>,
    glob: Option<Glob<'a>>,
    /// The real paths of the folders being walked, to notice a link that leads back up.
    ancestors: Vec<PathBuf>,
    /// By a folder's real path, how often it was entered.
    visits: HashMap<PathBuf, usize>,
}

impl Walk<'_> {
    fn folder(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        let named = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        let failed = |error| Error::io(named.display(), error);
        let real = named.canonicalize().map_err(failed)?;
        if self.ancestors.contains(&real) {
            return Ok(());
        }
        if self.ancestors.len() == MAX_DEPTH {
            return Err(Error::input(named.display(), format_args!("folders are nested more than {MAX_DEPTH} deep")));
        }
        if *self.visits.entry(real.clone()).and_modify(|visits| *visits += 1).or_insert(1) > MAX_PATHS_TO_A_FOLDER {
            let cause = format_args!("links lead to this folder by more than {MAX_PATHS_TO_A_FOLDER} paths");
            return Err(Error::input(real.display(), cause));
        }
        self.ancestors.push(real);
        for child in fs::read_dir(named).map_err(failed)? {
            let name = child.map_err(failed)?.file_name();
            if is_stray(&name.to_string_lossy()) {
                continue;
            }
            let (child, path) = (folder.join(&name), format!("{prefix}{}", name.to_string_lossy()));
            // A broken link is listed as an empty file, so that reading it fails like any other bad sample.
            let metadata = fs::metadata(&child).ok();
            if metadata.as_ref().is_some_and(fs::Metadata::is_dir) {
                if self.glob.as_ref().is_none_or(|glob| glob.may_reach_into(&path)) {
                    self.folder(&child, &format!("{path}/"))?;
                }
            } else if self.glob.as_ref().is_none_or(|glob| glob.covers(&path)) {
                self.entries.push(Entry { path, blob: Blob::local(child, metadata.as_ref()) });
            }
        }
        self.ancestors.pop();
        Ok(())
    }
}
