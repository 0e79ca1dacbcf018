//! Models on Hugging Face's hub: their references, and fetching them into the cache that its other clients share.

#![forbid(unsafe_code)]

#[cfg(feature = "download")]
mod download;
mod reference;
mod settings;

use std::path::PathBuf;

#[cfg(feature = "download")]
pub use download::{fetch_files, fetch_model};
pub use reference::{Reference, is_plain_path};
pub use settings::assets_folder;
#[cfg(not(feature = "download"))]
pub use unavailable::{fetch_files, fetch_model};

/// The file of weights of a repository that has no graph.
pub const SAFETENSORS: &str = "model.safetensors";

/// Some files of one commit of a repository, on this machine.
#[derive(Clone, Debug)]
pub struct Fetched {
    /// Where the repository's root lies.
    pub folder: PathBuf,
    /// The files, relative to that. The first is the model.
    pub files: Vec<String>,
}

/// How the caller follows a download.
#[derive(Clone, Copy)]
pub struct Watcher<'a> {
    /// Whether a terminal gets a progress bar.
    pub shows_progress: bool,
    /// Whether to give up.
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl Default for Watcher<'_> {
    fn default() -> Self {
        Self { shows_progress: true, is_interrupted: &|| false }
    }
}

#[cfg(not(feature = "download"))]
mod unavailable {
    use onnxfit_error::{Error, Result};

    use crate::{Fetched, Reference, Watcher};

    /// Fails, since this build cannot download.
    pub fn fetch_files(reference: &Reference, _: &[&str], _: Watcher) -> Result<Fetched> {
        Err(Error::input(format!("{reference} needs a build of onnxfit with the feature `hub`")))
    }

    /// Fails, since this build cannot download.
    pub fn fetch_model(reference: &Reference, _: fn(&str) -> bool, watcher: Watcher) -> Result<Fetched> {
        fetch_files(reference, &[], watcher)
    }
}
