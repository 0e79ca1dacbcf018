//! Requests to the hub. The token goes to its origin alone, and no message quotes a URL or an answer's body.

use std::error::Error as StdError;
use std::time::Duration;

use onnxfit_error::url::Parts;
use onnxfit_error::{Error, ErrorKind, Result};
use reqwest::header::{HeaderMap, HeaderValue, LOCATION, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};
use tokio::runtime::Runtime;

use super::variable;
use crate::Reference;
use crate::reference::is_name;
use crate::settings::location;

const HUB: &str = "https://huggingface.co";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_SECONDS: u64 = 30;
const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: usize = 64 << 20;
/// The pause doubles after each failed attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 5;

pub(super) enum Failure {
    NotFound,
    Refused(StatusCode),
    /// No whole answer came, and another attempt may get one.
    Network(String),
    Local(Error),
}

impl From<reqwest::Error> for Failure {
    /// Only the innermost cause is told, since the others quote the URL.
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn StdError), |&cause| cause.source());
        Self::Network(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

/// What the hub says of a file.
pub(super) struct Remote {
    pub name: String,
    pub url: Url,
    pub commit: String,
    /// The SHA-256 of a large file, and Git's hash of a small one.
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) struct Client {
    http: reqwest::Client,
    runtime: Runtime,
    endpoint: Url,
    token: Option<String>,
}

fn endpoint() -> String {
    variable("HF_ENDPOINT").map_or(HUB.into(), |endpoint| endpoint.trim_end_matches('/').into())
}

/// A file's address, to be shown.
pub(super) fn file_url(reference: &Reference, file: &str) -> String {
    format!("{}/{}/resolve/{}/{file}", Parts::of(&endpoint()), reference.repository, reference.quoted_revision())
}

pub(super) fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(Failure::Network(_)) => std::thread::sleep(FIRST_PAUSE * (1 << failures)),
            outcome => return outcome,
        }
    }
    attempt()
}

impl Client {
    pub fn new() -> Result<Self> {
        let endpoint = Url::parse(&endpoint()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| Error::input(format!("HF_ENDPOINT must be a URL such as {HUB}")))?;
        let saved = || Some(std::fs::read_to_string(location(&["HF_TOKEN_PATH"], "token")).ok()?.trim().to_owned());
        let token = variable("HF_TOKEN").or_else(saved).filter(|token| !token.is_empty());
        if token.as_deref().is_some_and(|token| HeaderValue::from_str(token).is_err()) {
            return Err(Error::input("the hub's token holds characters that no token has; check HF_TOKEN"));
        }
        #[allow(deprecated, reason = "the other provider, aws-lc, needs CMake")]
        let provider = rustls::crypto::ring::default_provider();
        // This fails only if the program has chosen its own provider, which then serves.
        drop(provider.install_default());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let builder = reqwest::Client::builder()
            .user_agent(concat!("onnxfit/", env!("CARGO_PKG_VERSION")))
            .http1_only()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(Duration::from_secs(seconds.map_or(READ_SECONDS, u64::from)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::wrapping(ErrorKind::System, cause))?;
        let http = builder.build().map_err(|cause| {
            let cause = cause.source().unwrap_or(&cause).to_string();
            Error::new(ErrorKind::System, format_args!("cannot set up requests to the hub: {cause}"))
        })?;
        Ok(Self { http, runtime, endpoint, token })
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// Follows redirects, unless the answer is already `enough`.
    async fn send(
        &self,
        mut method: Method,
        mut url: Url,
        start: u64,
        enough: fn(&HeaderMap) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let answer = request.send().await?;
            let (status, next) = (answer.status(), header(answer.headers(), LOCATION.as_str()));
            match (status.as_u16(), next.and_then(|next| url.join(next).ok())) {
                (200..=299, _) => return Ok(answer),
                (300..=399, _) if enough(answer.headers()) => return Ok(answer),
                (300..=399, Some(next)) => url = next,
                // Of a mirror that knows no HEAD, the headers of a GET will do.
                (405 | 501, _) if method == Method::HEAD => method = Method::GET,
                (404, _) => return Err(Failure::NotFound),
                (401 | 403, _) => return Err(Failure::Refused(status)),
                _ => return Err(Failure::Network(format!("it answered {status}"))),
            }
        }
        Err(Failure::Network(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    /// The first request is made once, so that a machine with no network hears of it soon.
    pub fn look_up(&self, reference: &Reference, file: &str, was_reached: bool) -> Result<Remote, Failure> {
        let revision = ["resolve", reference.revision.as_str()];
        let url = self.url(reference.repository.split('/').chain(revision).chain(file.split('/')));
        // The hub describes a large file as it redirects to its store, which knows nothing of commits.
        let is_described = |headers: &HeaderMap| headers.contains_key("x-linked-etag");
        let ask = || self.block_on(self.send(Method::HEAD, url.clone(), 0, is_described));
        let answer = if was_reached { retrying(ask) } else { ask() }?;
        let headers = answer.headers();
        let etag = header(headers, "x-linked-etag").or(header(headers, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        // Both become names in the cache.
        let [commit, etag] = [header(headers, "x-repo-commit"), etag].map(|name| name.filter(|name| is_name(name)));
        let Some((commit, etag)) = commit.zip(etag) else {
            return Err(Failure::Network("what answered is no hub, since it gave no commit or no ETag".into()));
        };
        let own_size = header(headers, "content-length").filter(|_| answer.status().is_success());
        let size = header(headers, "x-linked-size").or(own_size).and_then(|size| size.parse().ok());
        let name = Reference { file: Some(file.into()), ..reference.clone() }.to_string();
        Ok(Remote { name, url, commit: commit.into(), etag: etag.into(), size: size.filter(|&size| size > 0) })
    }

    /// A file from this byte on, or all of it if the server knows no ranges.
    pub async fn get(&self, url: &Url, start: u64) -> Result<Response, Failure> {
        self.send(Method::GET, url.clone(), start, |_| false).await
    }

    pub fn list(&self, reference: &Reference) -> Option<Vec<String>> {
        let repository = ["api", "models"].into_iter().chain(reference.repository.split('/'));
        let url = self.url(repository.chain(["revision", reference.revision.as_str()]));
        let body = self.block_on(async {
            let (mut answer, mut body) = (self.get(&url, 0).await.ok()?, Vec::new());
            while let Some(chunk) = answer.chunk().await.ok()?.filter(|_| body.len() < MAX_LISTING_BYTES) {
                body.extend_from_slice(&chunk);
            }
            Some(body)
        })?;
        let info: serde_json::Value = serde_json::from_slice(&body).ok()?;
        Some(info["siblings"].as_array()?.iter().filter_map(|file| Some(file["rfilename"].as_str()?.into())).collect())
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
