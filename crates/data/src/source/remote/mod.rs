//! Web servers and object stores.

mod aws;
mod azure;
mod s3;
mod store;
mod web;

use std::error::Error as StdError;
use std::io;
use std::sync::LazyLock;

use tokio::runtime::Runtime;

use super::{Listing, Spool};
use crate::Result;
use onnxfit_error::url::Parts;

const REQUEST_BYTES: usize = 4 << 20;
const PARALLEL_REQUESTS: usize = 8;

/// The files at a URL. If they hold at most `copy_bytes`, they are fetched now, once.
pub(super) fn list(url: &Parts<'_>, copy_bytes: u64, spool: &mut Spool) -> Result<Listing> {
    if url.is_web() { web::list(url, copy_bytes) } else { store::list(url, copy_bytes, spool) }
}

fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        #[allow(deprecated, reason = "the other provider, aws-lc, needs CMake")]
        let provider = rustls::crypto::ring::default_provider();
        // This fails only if the program has chosen its own provider, which then serves.
        drop(provider.install_default());
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("onnxfit-store").enable_all().build()
    });
    RUNTIME.as_ref().map_err(|error| io::Error::from(error.kind()))?.block_on(work)
}

/// An environment variable, unless it is blank.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// An error and its causes, the innermost last.
fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// A request that got no whole answer. Only the innermost cause is told, since the others quote the URL.
fn broken(error: &(dyn StdError + 'static)) -> io::Error {
    let cause = causes(error).last().unwrap_or(error);
    io::Error::new(io::ErrorKind::ConnectionAborted, format!("the request failed: {cause}"))
}

/// A file that was there has gone, or its credentials have expired. That is no bad sample, so it is never skipped.
fn out_of_reach(error: io::Error) -> io::Error {
    let is_refusal = matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied);
    if is_refusal { io::Error::other(error) } else { error }
}
