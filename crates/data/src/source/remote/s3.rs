//! What S3 needs beyond `object_store`: finding keys and the bucket's region, and object keys that are no paths.

use std::io::{self, ErrorKind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, ObjectStore};
use url::Url;

use super::aws;
use super::store::{Settings, retold};

/// Off EC2, nothing answers at the address where an instance asks for its keys.
const INSTANCE_WAIT: Duration = Duration::from_secs(3);
/// With none of these, keys can only come from the instance.
const KEY_SOURCES: [&str; 5] = [
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_web_identity_token_file",
    "aws_container_credentials_relative_uri",
    "aws_container_credentials_full_uri",
];
/// A private-use character, as it is and as a URL has it.
const FILLER: (&str, &str) = ("\u{e000}", "%EE%80%80");

/// The library refuses a key with `//`, `.` or a control character, and with it the whole listing. So it is shown a
/// filler in such places, which [`Transport`] takes out of its requests again.
pub(super) fn escape(key: &str) -> String {
    let escaped = |part: &str| match part {
        "" | "." | ".." => [part, FILLER.0].concat(),
        _ => part.chars().map(|c| if c.is_ascii_control() { control_stand_in(c as u8) } else { c.into() }).collect(),
    };
    let (path, end) = key.strip_suffix('/').map_or((key, ""), |path| (path, "/"));
    if key.is_empty() { key.into() } else { Vec::from_iter(path.split('/').map(escaped)).join("/") + end }
}

pub(super) fn unescape(key: &str) -> String {
    let restored = |key: String, code: u8| key.replace(&control_stand_in(code), &char::from(code).to_string());
    if key.contains(FILLER.0) { controls().fold(key.into(), restored).replace(FILLER.0, "") } else { key.into() }
}

/// Its code between two fillers.
fn control_stand_in(code: u8) -> String {
    format!("{0}{code:02X}{0}", FILLER.0)
}

fn controls() -> impl Iterator<Item = u8> {
    (0..=u8::MAX).filter(u8::is_ascii_control)
}

fn escape_listing(page: &str) -> String {
    let mut pieces = page.split("<Key>");
    let mut escaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (written, rest) = piece.split_at(piece.find('<').unwrap_or(piece.len()));
        let key = quick_xml::escape::unescape(written).unwrap_or(written.into());
        escaped.extend(["<Key>", &quick_xml::escape::escape(escape(&key)), rest]);
    }
    escaped
}

#[derive(Debug, Default)]
struct Shared {
    /// The region that the store has named in refusing a request.
    named_region: OnceLock<String>,
    /// The keys and the region that requests are signed with.
    signing: OnceLock<(AwsCredentialProvider, String)>,
}

#[derive(Debug)]
struct Connector(Arc<Shared>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Transport { client: ReqwestConnector::default().connect(options)?, shared: self.0.clone() }))
    }
}

/// Stands between the library and the network.
#[derive(Debug)]
struct Transport {
    client: HttpClient,
    shared: Arc<Shared>,
}

impl Transport {
    async fn remove_fillers(&self, request: &mut HttpRequest) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let restored =
            |uri: String, code: u8| uri.replace(&format!("{0}{code:02X}{0}", FILLER.1), &format!("%{code:02X}"));
        *request.uri_mut() = controls().fold(request.uri().to_string(), restored).replace(FILLER.1, "").parse()?;
        if let (Some(_), Some((keys, region))) =
            (request.headers_mut().remove("authorization"), self.shared.signing.get())
        {
            AwsAuthorizer::new(&*keys.get_credential().await?, "s3", region).try_authorize(request, None)?;
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.uri().to_string().contains(FILLER.1) {
            let removed = self.remove_fillers(&mut request).await;
            removed.map_err(|error| HttpError::new_boxed(HttpErrorKind::Unknown, error))?;
        }
        let is_listing = request.uri().query().is_some_and(|query| query.contains("list-type="));
        let (head, body) = self.client.execute(request).await?.into_parts();
        if !head.status.is_success() {
            let region = head.headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
            // It becomes part of a host's name.
            let is_name = |region: &&str| region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
            region.filter(is_name).map(|region| self.shared.named_region.get_or_init(|| region.into()));
        } else if is_listing {
            let page = escape_listing(&String::from_utf8_lossy(&body.bytes().await?));
            return Ok(HttpResponse::from_parts(head, page.into()));
        }
        Ok(HttpResponse::from_parts(head, body))
    }
}

fn connect(url: &Url, settings: &Settings, keys: Option<AwsCredentialProvider>) -> io::Result<(AmazonS3, Arc<Shared>)> {
    let shared = Arc::<Shared>::default();
    let builder = AmazonS3Builder::new().with_url(url.as_str()).with_http_connector(Connector(shared.clone()));
    let known = settings.iter().filter_map(|(key, value)| Some((key.parse().ok()?, value)));
    let builder = known.fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let store = keys.into_iter().fold(builder, AmazonS3Builder::with_credentials).build();
    let store = store.map_err(|error| io::Error::new(ErrorKind::InvalidInput, retold(error)))?;
    shared.signing.get_or_init(|| (store.credentials().clone(), region(settings).into()));
    Ok((store, shared))
}

fn region(settings: &Settings) -> &str {
    settings.get("aws_region").or(settings.get("aws_default_region")).map_or("us-east-1", String::as_str)
}

async fn instance_keys(url: &Url, mut settings: Settings) -> Option<AwsCredentialProvider> {
    if settings.get("aws_ec2_metadata_disabled").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    if let Some(endpoint) = settings.remove("aws_ec2_metadata_service_endpoint") {
        settings.entry("aws_metadata_endpoint".into()).or_insert(endpoint.trim_end_matches('/').into());
    }
    let keys = connect(url, &settings, None).ok()?.0.credentials().clone();
    tokio::time::timeout(INSTANCE_WAIT, keys.get_credential()).await.ok()?.ok()?;
    Some(keys)
}

/// The bucket, and what `look` finds in it. With no keys anywhere, it is read as a public one.
pub(super) async fn open<T>(
    url: &Url,
    mut settings: Settings,
    look: impl AsyncFn(&dyn ObjectStore) -> io::Result<T>,
) -> io::Result<(Arc<dyn ObjectStore>, T)> {
    let (mut keys, mut has_no_keys) = (aws::apply_profile(&mut settings)?, false);
    if keys.is_none() && !aws::is_unsigned(&settings) && !KEY_SOURCES.iter().any(|name| settings.contains_key(*name)) {
        keys = instance_keys(url, settings.clone()).await;
        has_no_keys = keys.is_none();
        settings.insert("aws_skip_signature".into(), has_no_keys.to_string());
    }
    let (mut store, shared) = connect(url, &settings, keys.clone())?;
    let mut found = look(&store).await;
    if let (Err(_), Some(named)) = (&found, shared.named_region.get().filter(|named| *named != region(&settings))) {
        settings.insert("aws_region".into(), named.clone());
        (store, _) = connect(url, &settings, keys)?;
        found = look(&store).await;
    }
    match found {
        Err(error) if has_no_keys && error.kind() == ErrorKind::PermissionDenied => {
            let advice = "no AWS keys were found in the environment, in a profile or on the instance";
            Err(io::Error::new(error.kind(), format!("{error}; {advice}")))
        }
        found => Ok((Arc::new(store), found?)),
    }
}
