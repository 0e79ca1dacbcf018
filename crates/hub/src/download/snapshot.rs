//! One commit of a repository in the cache, laid out as `huggingface_hub` does.

use std::fs;
use std::path::{Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use onnxfit_error::{Error, ErrorKind, Result};

use super::client::{Client, Failure, Remote, file_url};
use super::transfer::transfer;
use super::{is_on, unreadable};
use crate::reference::is_name;
use crate::settings::location;
use crate::{Fetched, Reference, Watcher};

pub(super) struct Snapshot<'a> {
    reference: &'a Reference,
    watcher: Watcher<'a>,
    cache: CacheRepo,
    /// The repository's folder in the cache.
    root: PathBuf,
    /// `None` offline.
    client: Option<Client>,
    /// Online, it is known from the first file that exists.
    commit: Option<String>,
    found: Vec<String>,
    absent: Vec<String>,
    is_unreachable: bool,
}

impl<'a> Snapshot<'a> {
    pub fn new(reference: &'a Reference, watcher: Watcher<'a>) -> Self {
        let cache = Cache::new(location(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub"));
        let repo = Repo::with_revision(reference.repository.clone(), RepoType::Model, reference.revision.clone());
        let (root, cache) = (cache.path().join(repo.folder_name()), cache.repo(repo));
        let (client, commit, found, absent) = Default::default();
        Self { reference, watcher, cache, root, client, commit, found, absent, is_unreachable: false }
    }

    /// These files, if the cache has them all.
    pub fn cached(self, files: &[&str]) -> Option<Fetched> {
        self.offline(|snapshot| files.iter().try_for_each(|file| snapshot.need(file)))
    }

    /// The files that `choose` asks for: from the hub, or from the cache if that cannot be reached. `wanted` are those
    /// that a user would have to download.
    pub fn gather(mut self, wanted: &[&str], choose: impl Fn(&mut Self) -> Result<()>) -> Result<Fetched> {
        let reference = self.reference;
        let failure = if is_on("HF_HUB_OFFLINE") {
            Error::input("HF_HUB_OFFLINE is set")
        } else {
            self.client = Some(Client::new()?);
            match choose(&mut self) {
                Ok(()) => return Ok(self.finish()),
                Err(failure) if self.is_unreachable => failure,
                Err(failure) => return Err(failure),
            }
        };
        let cached = Self::new(reference, self.watcher).offline(choose);
        if cached.is_some() && self.is_unreachable {
            tracing::warn!("{reference} is taken from the cache, since {failure}");
        }
        let advice = || self.advice(wanted);
        cached.ok_or_else(|| {
            Error::new(failure.kind(), format_args!("{reference} is not in the cache, and {failure}. {}", advice()))
        })
    }

    /// Looks in the commit that was last fetched, and then in the folder for files that were put there by hand.
    fn offline(mut self, choose: impl Fn(&mut Self) -> Result<()>) -> Option<Fetched> {
        let last = fs::read_to_string(self.root.join("refs").join(&self.reference.revision)).ok();
        let last = last.map(|commit| commit.trim().to_owned()).filter(|commit| is_name(commit));
        for commit in last.into_iter().chain([self.reference.quoted_revision()]) {
            (self.commit, self.found) = (Some(commit), Vec::new());
            if choose(&mut self).is_ok() {
                return Some(self.finish());
            }
        }
        None
    }

    fn advice(&self, wanted: &[&str]) -> String {
        let folder = self.cache.pointer_path(&self.reference.quoted_revision());
        let (files, rest) = match wanted {
            [] => (&["FILE"][..], "\nfor the model's file, and for those beside it, such as config.json"),
            [_] => (wanted, "\nand likewise the files beside it, such as config.json"),
            _ => (wanted, ""),
        };
        let line = |file: &&str| format!("\n  {}  to  {}", file_url(self.reference, file), folder.join(file).display());
        format!("On a machine with a network, download{}{rest}", String::from_iter(files.iter().map(line)))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.cache.pointer_path(self.commit.as_deref().unwrap_or_default()).join(file)
    }

    fn absence_marker(&self, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(self.commit.as_deref().unwrap_or_default()).join(file)
    }

    /// Fetches a file unless the cache has it. Says whether there is such a file.
    pub fn get(&mut self, file: &str) -> Result<bool> {
        let is_cached = self.commit.is_some() && self.path(file).is_file();
        let is_absent =
            self.absent.iter().any(|own| own == file) || (self.commit.is_some() && self.absence_marker(file).exists());
        let exists = is_cached || (!is_absent && self.download(file)?);
        let list = if exists { &mut self.found } else { &mut self.absent };
        if !list.iter().any(|own| own == file) {
            list.push(file.into());
        }
        Ok(exists)
    }

    pub fn need(&mut self, file: &str) -> Result<()> {
        let repository = Reference { file: None, ..self.reference.clone() };
        self.get(file)?.then_some(()).ok_or_else(|| Error::input(format!("{repository} has no file {file}")))
    }

    pub fn text(&mut self, file: &str) -> Result<Option<String>> {
        if !self.get(file)? {
            return Ok(None);
        }
        let path = self.path(file);
        Ok(Some(String::from_utf8_lossy(&fs::read(&path).map_err(|cause| unreadable(&path, cause))?).into_owned()))
    }

    /// The repository's files, if the hub lists them, as not every mirror does. Offline, those in the cache.
    pub fn listing(&self) -> Option<Vec<String>> {
        self.client.as_ref().map_or_else(|| Some(files_in(&self.path(""))), |client| client.list(self.reference))
    }

    fn download(&mut self, file: &str) -> Result<bool> {
        let Some(client) = &self.client else { return Ok(false) };
        let remote = match client.look_up(self.reference, file, self.commit.is_some()) {
            Ok(remote) => remote,
            Err(Failure::NotFound) => return Ok(false),
            Err(failure) => return Err(self.error(failure)),
        };
        if *self.commit.get_or_insert_with(|| remote.commit.clone()) != remote.commit {
            let message = format!("{} changed while it was fetched; try again", self.reference);
            return Err(Error::new(ErrorKind::System, message));
        }
        let (blob, pointer) = (self.root.join("blobs").join(&remote.etag), self.path(file));
        if !pointer.is_file() {
            transfer(client, &remote, &blob, self.watcher).map_err(|failure| self.error(failure))?;
            link(&remote, file, &blob, &pointer).map_err(|cause| Error::write(&pointer, cause))?;
        }
        Ok(true)
    }

    fn error(&mut self, failure: Failure) -> Error {
        let reference = self.reference;
        match failure {
            Failure::Network(cause) => {
                self.is_unreachable = true;
                Error::new(ErrorKind::System, format_args!("the hub cannot be reached ({cause})"))
            }
            Failure::Refused(status) => Error::input(format!(
                "{reference}: the hub answered {status}. Either there is no such repository, or it is private or gated, \
                 and HF_TOKEN must hold a token that may read it"
            )),
            Failure::NotFound => Error::input(format!("{reference}: the hub no longer has one of its files")),
            Failure::Local(error) => error,
        }
    }

    /// Only a whole snapshot becomes the one that is used offline.
    fn finish(self) -> Fetched {
        // These only spare later requests, so a cache that is read-only can do without them.
        if let Some(commit) = self.commit.as_ref().filter(|_| self.client.is_some()) {
            for marker in self.absent.iter().map(|file| self.absence_marker(file)) {
                let _ = fs::create_dir_all(marker.parent().unwrap_or(&marker)).and_then(|()| fs::write(&marker, ""));
            }
            let last = fs::read_to_string(self.root.join("refs").join(&self.reference.revision)).unwrap_or_default();
            if ![&last, &self.reference.revision].contains(&commit) {
                let _ = self.cache.create_ref(commit);
            }
        }
        let mut files = self.found.clone();
        files.sort_by_key(|file| file != crate::SAFETENSORS && !super::is_onnx(file));
        Fetched { folder: self.path(""), files }
    }
}

/// Makes `pointer` a relative link to the blob. On Windows, where that takes a privilege, it is a hard link. Where the
/// file system has no links, it is a copy.
#[cfg_attr(windows, expect(unused_variables))]
fn link(remote: &Remote, file: &str, blob: &Path, pointer: &Path) -> std::io::Result<()> {
    fs::create_dir_all(pointer.parent().unwrap_or(pointer))?;
    #[cfg(unix)]
    let linked = {
        let target = format!("{}blobs/{}", "../".repeat(2 + file.matches('/').count()), remote.etag);
        std::os::unix::fs::symlink(target, pointer)
    };
    #[cfg(windows)]
    let linked = fs::hard_link(blob, pointer);
    // Another process may have made it meanwhile.
    if linked.is_ok() || pointer.is_file() {
        return Ok(());
    }
    let partial = blob.with_extension(format!("{}.copy", std::process::id()));
    fs::copy(blob, &partial).and_then(|_| fs::rename(&partial, pointer))
}

fn files_in(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_in(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            files.push(name);
        }
    }
    files
}
