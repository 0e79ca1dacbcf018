//! Files on web servers. Only GET is used, since a presigned URL allows nothing else.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use reqwest::header::{CONTENT_RANGE, DATE, ETAG, HeaderName, LAST_MODIFIED, LOCATION, RANGE};
use reqwest::{Client, Response, StatusCode, redirect};
use url::{Origin, Url};

use super::{PARALLEL_REQUESTS, REQUEST_BYTES, block_on, broken, out_of_reach, variable};
use crate::dataset::ordered_map;
use crate::source::blob::{Store, changed};
use crate::source::pattern::Glob;
use crate::source::{Blob, Entry, Listing, Spool};
use crate::{Error, Result};
use onnxfit_error::url::Parts;

const SILENCE: Duration = Duration::from_secs(30);
/// The pause doubles after each failed attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 7;
const MAX_REDIRECTS: usize = 10;
/// How often a range is asked for again in the hope of reaching a mirror with the version that was opened.
const MIRROR_ATTEMPTS: usize = 32;
const HUB: &str = "https://huggingface.co";

/// A client, and the credentials that it may send, each to one origin alone.
struct Session {
    client: Client,
    login: Option<(Origin, String, String)>,
    hub_token: Option<(Origin, String)>,
}

impl Session {
    fn new(url: &Url, user: Option<&str>) -> io::Result<Self> {
        let builder = Client::builder().user_agent(concat!("onnxfit/", env!("CARGO_PKG_VERSION"))).http1_only();
        let builder = builder.redirect(redirect::Policy::none()).connect_timeout(SILENCE).read_timeout(SILENCE);
        let client = block_on(async { builder.build().map_err(failed) })?;
        let login = user.map(|user| user.split_once(':').unwrap_or((user, "")));
        let hub = Url::parse(&variable("HF_ENDPOINT").unwrap_or(HUB.into())).ok().map(|hub| hub.origin());
        Ok(Self {
            client,
            login: login.map(|(name, password)| (url.origin(), decoded(name), decoded(password))),
            hub_token: hub.zip(variable("HF_TOKEN")),
        })
    }

    /// Follows redirects itself, so that each step gets only its own origin's credentials.
    async fn get(&self, mut url: Url, range: Option<&str>) -> io::Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let request = range.iter().fold(self.client.get(url.clone()), |get, range| get.header(RANGE, *range));
            let request = match (&self.login, &self.hub_token) {
                (Some((origin, name, password)), _) if *origin == url.origin() => {
                    request.basic_auth(name, Some(password))
                }
                (_, Some((hub, token))) if *hub == url.origin() => request.bearer_auth(token),
                _ => request,
            };
            let answer = request.send().await.map_err(failed)?;
            match header(&answer, LOCATION).filter(|_| answer.status().is_redirection()).map(|next| url.join(next)) {
                Some(Ok(next)) => url = next,
                _ if answer.status().is_success() => return Ok(answer),
                _ => return Err(refusal(answer.status())),
            }
        }
        Err(io::Error::other(format!("the server redirects more than {MAX_REDIRECTS} times")))
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn failed(error: reqwest::Error) -> io::Error {
    broken(&error.without_url())
}

/// The answer's body is left out, since servers quote the request in it.
fn refusal(status: StatusCode) -> io::Error {
    let (kind, hint) = match status.as_u16() {
        404 | 410 => (ErrorKind::NotFound, ", so there is no such object"),
        401 | 403 => (ErrorKind::PermissionDenied, "; the credentials may be missing, wrong or out of date"),
        408 | 429 | 500 | 502.. => (ErrorKind::ConnectionAborted, ""),
        _ => (ErrorKind::Unsupported, ""),
    };
    io::Error::new(kind, format!("the server answered {status}{hint}"))
}

fn header(answer: &Response, name: HeaderName) -> Option<&str> {
    answer.headers().get(name)?.to_str().ok()
}

fn retrying<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {
                std::thread::sleep(FIRST_PAUSE * (1 << failures));
            }
            outcome => return outcome,
        }
    }
    attempt()
}

/// What tells one version of a file from another. Dates are compared as text, so their format does not matter.
#[derive(Clone, PartialEq)]
struct Version {
    len: u64,
    validator: Option<String>,
}

impl Version {
    fn validator(answer: &Response) -> Option<String> {
        header(answer, ETAG).or(header(answer, LAST_MODIFIED)).map(String::from)
    }

    /// The version of which this answer is the part from `start` on, if it is such a part.
    fn of_part(answer: &Response, start: u64) -> Option<Self> {
        let range = header(answer, CONTENT_RANGE).filter(|_| answer.status() == StatusCode::PARTIAL_CONTENT)?;
        let (range, len) = range.strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
        let version = Self { len: len.parse().ok()?, validator: Self::validator(answer) };
        (range.split_once('-')?.0.parse() == Ok(start)).then_some(version)
    }
}

#[derive(Clone)]
struct WebFile {
    session: Arc<Session>,
    url: Url,
    /// The URL with no credentials.
    name: String,
    /// Its path within the listing.
    path: String,
}

/// What a first request has shown of a file.
enum Found {
    Ranges(Version),
    Fetched(Blob),
}

impl WebFile {
    fn get(&self, range: Option<&str>) -> io::Result<Response> {
        block_on(self.session.get(self.url.clone(), range))
    }

    /// Asks for one byte. From a server that will not give just that, the whole file is fetched.
    fn probe(&self, spool: &mut Spool) -> io::Result<Found> {
        let answer = match retrying(|| self.get(Some("bytes=0-0"))) {
            // A signature may cover the request's headers, and so forbid a range.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => None,
            answer => Some(answer?),
        };
        match answer.as_ref().and_then(|answer| Version::of_part(answer, 0)) {
            Some(version) => Ok(Found::Ranges(version)),
            None => self.fetch(answer.filter(|answer| answer.status() == StatusCode::OK), spool).map(Found::Fetched),
        }
    }

    /// Whether a change would be told from no change. Mirrors have tags of their own, and scripts date a file "now".
    fn has_steady_version(&self, version: &Version) -> io::Result<bool> {
        let answer = retrying(|| self.get(Some("bytes=0-0")))?;
        let is_dated_now = version.validator.is_some() && version.validator.as_deref() == header(&answer, DATE);
        Ok(!is_dated_now && Version::of_part(&answer, 0).as_ref() == Some(version))
    }

    /// Copies the whole file, from `answer` if that has come already. A broken transfer goes on where it stopped if
    /// the server still has the same version, and else starts over.
    fn fetch(&self, mut answer: Option<Response>, spool: &mut Spool) -> io::Result<Blob> {
        let (mut start, mut validator, mut furthest) = (spool.len(), None, 0);
        loop {
            let outcome = retrying(|| {
                let done = spool.len() - start;
                let rest = validator.is_some().then(|| format!("bytes={done}-"));
                let mut answer = answer.take().map_or_else(|| self.get(rest.as_deref()), Ok)?;
                let len = if answer.status() == StatusCode::PARTIAL_CONTENT {
                    let same = Version::of_part(&answer, done).filter(|part| part.validator == validator);
                    validator = validator.take().filter(|_| same.is_some());
                    Some(same.ok_or_else(wrong_part)?.len)
                } else {
                    (start, validator) = (spool.len(), Version::validator(&answer));
                    None
                };
                while let Some(bytes) = block_on(async { answer.chunk().await.map_err(failed) })? {
                    spool.append(&bytes).map_err(io::Error::other)?;
                }
                if len.is_none_or(|len| len == spool.len() - start) { Ok(()) } else { Err(wrong_part()) }
            });
            match outcome {
                // A long transfer may break any number of times, as long as it gets on.
                Err(error) if error.kind() == ErrorKind::ConnectionAborted && spool.len() - start > furthest => {
                    furthest = spool.len() - start;
                }
                outcome => return outcome.and_then(|()| spool.since(start, &self.name).map_err(io::Error::other)),
            }
        }
    }
}

fn wrong_part() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "the server sent other bytes than were asked for")
}

/// A file that is read where it lies.
struct Streamed(WebFile, Version);

impl Streamed {
    /// Fills the start of `into`, and says how much: some servers cap their ranges. `None` is another version.
    fn read_some(&self, offset: u64, into: &mut [u8]) -> io::Result<Option<usize>> {
        let Self(file, version) = self;
        let mut answer = file.get(Some(&format!("bytes={offset}-{}", offset + into.len() as u64 - 1)))?;
        let is_whole = answer.status() == StatusCode::OK && offset == 0;
        let whole = answer.content_length().filter(|_| is_whole);
        let whole = whole.map(|len| Version { len, validator: Version::validator(&answer) });
        if whole.or(Version::of_part(&answer, offset)).as_ref() != Some(version) {
            return Ok(None);
        }
        let mut filled = 0;
        while let Some(bytes) = block_on(async { answer.chunk().await.map_err(failed) })? {
            into.get_mut(filled..filled + bytes.len()).ok_or_else(wrong_part)?.copy_from_slice(&bytes);
            filled += bytes.len();
        }
        if filled == 0 { Err(wrong_part()) } else { Ok(Some(filled)) }
    }
}

impl Store for Streamed {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        while filled < into.len() {
            let attempt = |_| retrying(|| self.read_some(offset + filled as u64, &mut into[filled..])).transpose();
            filled += (0..MIRROR_ATTEMPTS).find_map(attempt).ok_or_else(changed)?.map_err(out_of_reach)?;
        }
        Ok(())
    }

    fn stride(&self) -> usize {
        REQUEST_BYTES
    }
}

/// The file at a URL, or those that its braces stand for.
pub(super) fn list(url: &Parts<'_>, copy_bytes: u64) -> Result<Listing> {
    let name = [url.scheme, url.address].concat();
    let (host, path) = url.address.split_at(url.address.find('/').unwrap_or(url.address.len()));
    let glob = if path.contains('{') { Glob::parse(path)? } else { None };
    let (root, mut names) = glob.as_ref().map_or((path, vec![""]), |glob| (glob.root, glob.names().collect()));
    if names.is_empty() || path.contains('*') {
        return Err(Error::input(name, "a web server cannot list its files; name them with braces, as in {00..15}"));
    }
    names.sort_unstable();
    let root = [url.scheme, host, root].concat();
    // The path goes out as it was written, so that `%2F` stays what it is.
    let parse = |name: &str| {
        let parsed = Url::parse(&[name, url.query.unwrap_or_default()].concat());
        parsed.map_err(|error| Error::input(name, format_args!("it is not a URL: {error}")))
    };
    let session = Arc::new(Session::new(&parse(&root)?, url.user).map_err(|error| Error::io(&name, error))?);
    let file = |below: &str| {
        let name = [&root, below].concat();
        let path = if glob.is_some() { below.into() } else { decoded(path).rsplit('/').next().unwrap_or("").into() };
        Ok(WebFile { session: session.clone(), url: parse(&name)?, name, path })
    };
    let files = names.into_iter().map(file).collect::<Result<Vec<_>>>()?;

    let found = in_parallel(&files, |file| file, |file, spool| file.probe(spool))?;
    let len = |found: &Found| match found {
        Found::Ranges(version) => version.len,
        Found::Fetched(blob) => blob.len(),
    };
    let is_small = found.iter().map(len).fold(0, u64::saturating_add) <= copy_bytes;
    let open = |(file, found): &(WebFile, Found), spool: &mut Spool| {
        let blob = match found {
            Found::Fetched(blob) => blob.clone(),
            Found::Ranges(version) if is_small || !file.has_steady_version(version)? => file.fetch(None, spool)?,
            Found::Ranges(version) => {
                Blob::new(&file.name, Arc::new(Streamed(file.clone(), version.clone())), 0..version.len)
            }
        };
        Ok(Entry { path: file.path.clone(), blob })
    };
    let entries = in_parallel(&Vec::from_iter(files.into_iter().zip(found)), |(file, _)| file, open)?;
    Ok(Listing { is_one_file: glob.is_none(), ..Listing::of_many(entries) })
}

fn in_parallel<Item: Sync, T: Send>(
    items: &[Item],
    file: fn(&Item) -> &WebFile,
    work: impl Fn(&Item, &mut Spool) -> io::Result<T> + Sync,
) -> Result<Vec<T>> {
    let mut results = Vec::new();
    let work = |spool: &mut Spool, item: &Item| work(item, spool).map_err(|error| Error::io(&file(item).name, error));
    ordered_map::in_order_on(PARALLEL_REQUESTS, items, Spool::default, work, |result| {
        results.push(result);
        Ok(())
    })?;
    Ok(results)
}
