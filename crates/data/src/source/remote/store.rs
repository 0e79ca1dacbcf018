//! Object stores, through `object_store`, which retries failed requests and resumes broken ones.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::{PARALLEL_REQUESTS, REQUEST_BYTES, azure, block_on, broken, causes, out_of_reach, s3};
use crate::source::blob::{Store, changed};
use crate::source::pattern::Glob;
use crate::source::{Blob, Entry, Listing, Spool, is_stray};
use crate::{Error, Result, redact};
use onnxfit_error::url::Parts;

const LISTING_ATTEMPTS: usize = 4;
/// The environment variables that configure a store start with one of these.
const PREFIXES: [&str; 3] = ["aws_", "google_", "azure_"];

/// A store's settings, by the lower-case names of their environment variables.
pub(super) type Settings = std::collections::BTreeMap<String, String>;

fn settings() -> Settings {
    let all = std::env::vars_os()
        .filter_map(|(key, value)| Some((key.to_str()?.to_lowercase(), value.to_str()?.trim().to_owned())));
    let own = all.filter(|(key, value)| PREFIXES.iter().any(|prefix| key.starts_with(prefix)) && !value.is_empty());
    // Plain HTTP is used only where the user's own endpoint asks for it.
    own.chain([("allow_http".into(), "true".into())]).collect()
}

/// Retells the library's error. Its own text has the request's URL and the answer's body, and both can hold keys.
pub(super) fn retold(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Precondition, Unauthenticated};
    let kind = match error {
        NotFound { .. } => return io::Error::new(ErrorKind::NotFound, "there is no such object"),
        Precondition { .. } => return changed(),
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
        _ => ErrorKind::ConnectionAborted,
    };
    if let Some(error) = causes(&error).find(|cause| cause.is::<HttpError>()) {
        return broken(error);
    }
    let cause = causes(&error).last().unwrap_or(&error).to_string();
    // The library keeps the type that has the status to itself.
    let Some((status, body)) = cause.split_once("status code: ").and_then(|(_, answer)| answer.split_once(':')) else {
        return io::Error::new(kind, without_secrets(&cause));
    };
    let code = body.split_once("<Code>").and_then(|(_, rest)| Some(format!(" ({})", rest.split_once("</Code>")?.0)));
    let kind = if status.starts_with("401") || status.starts_with("403") { ErrorKind::PermissionDenied } else { kind };
    io::Error::new(kind, format!("the store answered {status}{}", without_secrets(&code.unwrap_or_default())))
}

/// The library's other errors quote the setting that they are about, or the part of it that they could not parse.
fn without_secrets(text: &str) -> String {
    const SECRET_NAMES: [&str; 5] = ["key", "secret", "token", "connection", "service_account"];
    let secrets = settings().into_iter().filter(|(name, _)| SECRET_NAMES.iter().any(|word| name.contains(word)));
    let text = secrets.fold(text.to_owned(), |text, (_, value)| text.replace(&value, "***"));
    let unquoted = text.split('"').enumerate().map(|(index, part)| if index % 2 == 0 { part } else { "***" });
    redact(&Vec::from_iter(unquoted).join("\"")).into()
}

struct Object {
    store: Arc<dyn ObjectStore>,
    meta: ObjectMeta,
}

impl Object {
    /// Reads from the version that was listed, or fails.
    async fn get(&self, start: u64, len: usize) -> io::Result<bytes::Bytes> {
        let strong_tag = self.meta.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let part = (len as u64 != self.meta.size).then_some(start..start + len as u64);
        let options = GetOptions::new().with_range(part).with_if_match(strong_tag);
        let answer = self.store.get_opts(&self.meta.location, options).await.map_err(retold)?;
        let is_same_size = answer.meta.size == self.meta.size;
        let bytes = answer.bytes().await.map_err(retold)?;
        if is_same_size && bytes.len() == len { Ok(bytes) } else { Err(changed()) }
    }
}

impl Store for Object {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&block_on(self.get(offset, into.len())).map_err(out_of_reach)?);
        Ok(())
    }

    fn stride(&self) -> usize {
        REQUEST_BYTES
    }
}

/// The objects at or below a key, with their store.
async fn search(bucket: &str, key: &str, is_folder: bool) -> io::Result<(Arc<dyn ObjectStore>, Path, Vec<ObjectMeta>)> {
    let invalid = |error: &dyn std::fmt::Display| io::Error::new(ErrorKind::InvalidInput, error.to_string());
    let url = Url::parse(bucket).map_err(|error| invalid(&error))?;
    let is_s3 = matches!(url.scheme(), "s3" | "s3a");
    // A key is written as it is, as for the stores' own commands.
    let prefix = Path::parse(if is_s3 { s3::escape(key) } else { key.into() }).map_err(|error| invalid(&error))?;
    let look = async |store: &dyn ObjectStore| find(store, &prefix, is_folder).await;
    let (store, found) = if is_s3 {
        s3::open(&url, settings(), look).await?
    } else {
        let opened = object_store::parse_url_opts(&url, azure::with_connection_string(settings()));
        let (store, _) = opened.map_err(|error| invalid(&retold(error)))?;
        let found = look(&*store).await?;
        (store.into(), found)
    };
    Ok((store, prefix, found))
}

pub(super) fn list(url: &Parts<'_>, copy_bytes: u64, spool: &mut Spool) -> Result<Listing> {
    if url.user.is_some() {
        tracing::warn!("{url}: the credentials in this URL are not used; a store's come from the environment");
    }
    // What looks like a query may be a wildcard.
    let text = &[url.scheme, url.address, url.query.unwrap_or_default()].concat();
    let name = &[url.scheme, url.address].concat();
    let glob =
        Glob::parse(text).map_err(|_| Error::input(name, "its braces or wildcards are malformed, or too many"))?;
    let root = glob.as_ref().map_or(text.as_str(), |glob| glob.root);
    let key_at = root[url.scheme.len()..].find('/').map_or(root.len(), |slash| url.scheme.len() + slash + 1);
    let (bucket, key) = root.split_at(key_at);
    let is_folder = key.is_empty() || key.ends_with('/');
    let (store, prefix, mut found) =
        block_on(search(bucket, key, is_folder)).map_err(|error| Error::io(name, error))?;

    // Some programs keep an empty object for each folder.
    let folders = found.iter().flat_map(|meta| {
        let key = meta.location.as_ref();
        key.match_indices('/').map(|(end, _)| key[..end].to_owned())
    });
    let folders: HashSet<String> = folders.collect();
    found.retain(|meta| meta.size > 0 || !folders.contains(meta.location.as_ref()));
    let is_one_file = matches!(&found[..], [only] if only.location == prefix);
    let mut objects = Vec::new();
    for meta in found {
        let below = meta.location.as_ref().get(prefix.as_ref().len()..).unwrap_or_default();
        let below = s3::unescape(below.trim_start_matches('/'));
        let (path, name) = match meta.location.filename() {
            Some(file_name) if is_one_file => (file_name.to_owned(), name.clone()),
            _ => (below.clone(), format!("{}/{below}", root.strip_suffix('/').unwrap_or(root))),
        };
        if is_one_file || (!path.split('/').any(is_stray) && glob.as_ref().is_none_or(|glob| glob.covers(&path))) {
            let size = meta.size;
            let object = Arc::new(Object { store: store.clone(), meta });
            objects.push((Entry { path, blob: Blob::new(&name, object.clone(), 0..size) }, object));
        }
    }
    if objects.is_empty() {
        return Err(Error::input(url, "no object has this name, lies below it or matches it"));
    }
    if objects.iter().map(|(entry, _)| entry.blob.len()).sum::<u64>() <= copy_bytes {
        copy(&mut objects, spool)?;
    }
    let listing = Listing { is_one_file, ..Listing::of_many(objects.into_iter().map(|(entry, _)| entry).collect()) };
    glob.map_or(Ok(()), |glob| glob.check_found(name, &listing.entries))?;
    Ok(listing)
}

async fn find(store: &dyn ObjectStore, prefix: &Path, is_folder: bool) -> io::Result<Vec<ObjectMeta>> {
    let mut refusal = None;
    if !is_folder {
        match store.head(prefix).await.map_err(retold) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // Keys that are limited to `data/*` may not ask about `data` itself.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => refusal = Some(error),
            // Some stores keep an empty object for each folder.
            Ok(meta) if meta.size == 0 => {}
            found => return Ok(vec![found?]),
        }
    }
    let list = async || {
        let below = store.list(Some(prefix)).try_filter(|meta| std::future::ready(meta.location != *prefix));
        below.try_collect::<Vec<_>>().await.map_err(retold)
    };
    // The library does not ask again for a page that breaks off. Not every store lists in order, so it starts over.
    let mut listed = list().await;
    for _ in 1..LISTING_ATTEMPTS {
        if listed.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionAborted) {
            listed = list().await;
        }
    }
    let found = listed?;
    refusal.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

fn copy(objects: &mut [(Entry, Arc<Object>)], spool: &mut Spool) -> Result<()> {
    let sources: Vec<_> = objects.iter().map(|(_, object)| object.clone()).collect();
    let requests = sources.iter().flat_map(|object| {
        let size = object.meta.size;
        (0..size)
            .step_by(REQUEST_BYTES)
            .map(move |start| object.get(start, (size - start).min(REQUEST_BYTES as u64) as usize))
    });
    let mut parts = stream::iter(requests).buffered(PARALLEL_REQUESTS);
    for (Entry { blob, .. }, _) in objects {
        let start = spool.len();
        for _ in 0..blob.len().div_ceil(REQUEST_BYTES as u64) {
            spool.append(&block_on(parts.try_next()).map_err(|error| blob.io_error(error))?.unwrap_or_default())?;
        }
        *blob = spool.since(start, blob.name())?;
    }
    Ok(())
}
