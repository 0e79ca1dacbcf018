//! AWS's profiles, which `object_store` does not read: `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use chrono::{DateTime, TimeDelta, Utc};
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use serde::Deserialize;

use super::store::Settings;
use crate::loader::lock;

/// Keys are renewed this long before they expire.
const MARGIN: TimeDelta = TimeDelta::minutes(2);

/// A profile's keys and values. A nested one is named like `s3.endpoint_url`.
type Profile = HashMap<String, String>;

/// The section with one of these headings, if the file has it.
fn section(text: &str, headings: &[&[&str]]) -> Option<Profile> {
    let (mut found, mut is_inside, mut parent) = (None, false, None);
    for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if let Some((heading, _)) = line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words = || heading.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
            is_inside = headings.iter().any(|wanted| words().eq(wanted.iter().flat_map(|own| own.split_whitespace())));
            (found, parent) = (found.or(is_inside.then(Profile::new)), None);
        } else if let (true, Some(profile), Some((key, value))) = (is_inside, &mut found, line.split_once('=')) {
            let (key, value) = (key.trim().to_lowercase(), value.trim());
            match parent.as_ref().filter(|_| line.starts_with([' ', '\t'])) {
                Some(parent) => drop(profile.insert(format!("{parent}.{key}"), value.into())),
                None if value.is_empty() => parent = Some(key),
                None => (_, parent) = (profile.insert(key, value.into()), None),
            }
        }
    }
    found
}

fn read(settings: &Settings, variable: &str, name: &str) -> String {
    let home = std::env::home_dir().unwrap_or_default();
    let given = settings.get(variable).map(|path| path.strip_prefix("~/").map_or(path.into(), |path| home.join(path)));
    let path: PathBuf = given.unwrap_or_else(|| home.join(".aws").join(name));
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Fills in what the environment leaves open from the profile. Gives the profile's keys if a program makes them.
pub(super) fn apply_profile(settings: &mut Settings) -> io::Result<Option<AwsCredentialProvider>> {
    let has_any = |settings: &Settings, names: &[&str]| names.iter().any(|name| settings.contains_key(*name));
    let named = settings.get("aws_profile").or(settings.get("aws_default_profile")).cloned();
    let name = named.as_deref().unwrap_or("default");
    let config = read(settings, "aws_config_file", "config");
    let headings: [&[&str]; 2] = [&["profile", name], &[name]];
    let sections = [
        section(&config, &headings[..1 + usize::from(name == "default")]),
        section(&read(settings, "aws_shared_credentials_file", "credentials"), &headings[1..]),
    ];
    let is_missing = named.is_some() && sections.iter().all(Option::is_none);
    let mut profile = Profile::from_iter(sections.into_iter().flatten().flatten());
    let services = profile.get("services").and_then(|services| section(&config, &[&["services", services]]));
    profile.extend(services.into_iter().flatten());

    if !has_any(settings, &["aws_region", "aws_default_region"]) {
        settings.extend(profile.remove("region").map(|region| ("aws_region".into(), region)));
    }
    if !has_any(settings, &["aws_endpoint_url", "aws_endpoint", "aws_endpoint_url_s3"]) {
        let endpoint = profile.remove("s3.endpoint_url").or(profile.remove("endpoint_url"));
        settings.extend(endpoint.map(|endpoint| ("aws_endpoint_url".into(), endpoint)));
    }
    if has_any(settings, &["aws_access_key_id", "aws_web_identity_token_file"]) || is_unsigned(settings) {
        return Ok(None);
    } else if is_missing {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("there is no AWS profile named `{name}`")));
    }
    let words =
        if ["role_arn", "sso_session", "sso_start_url", "login_session"].iter().any(|key| profile.contains_key(*key)) {
            // Signing in and taking on roles is the work of AWS's own command.
            vec!["aws", "configure", "export-credentials", "--format", "process", "--profile", name]
        } else if let (Some(line), None) = (profile.get("credential_process"), profile.get("aws_access_key_id")) {
            return Helper::start(
                shlex::split(&line.replace('\\', if cfg!(windows) { "/" } else { "\\" })).unwrap_or_default(),
            );
        } else {
            let keys = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
            if profile.contains_key(keys[0]) {
                settings.retain(|key, _| !keys.contains(&key.as_str()));
                settings.extend(keys.iter().filter_map(|key| profile.remove_entry(*key)));
            }
            return Ok(None);
        };
    Helper::start(words.into_iter().map(String::from).collect())
}

pub(super) fn is_unsigned(settings: &Settings) -> bool {
    let is_on = |value: &String| ["true", "1", "on", "yes", "y"].contains(&value.to_lowercase().as_str());
    settings.get("aws_skip_signature").is_some_and(is_on)
}

/// What a `credential_process` prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

/// A program that prints keys.
struct Helper {
    words: Vec<String>,
    latest: Mutex<Option<(Arc<AwsCredential>, DateTime<Utc>)>>,
}

impl Helper {
    fn start(words: Vec<String>) -> io::Result<Option<AwsCredentialProvider>> {
        let helper = Self { words, latest: Mutex::default() };
        helper.keys()?;
        Ok(Some(Arc::new(helper)))
    }

    /// Nothing of its output is told in an error.
    fn keys(&self) -> io::Result<Arc<AwsCredential>> {
        let mut latest = lock(&self.latest);
        if let Some((keys, _)) = latest.as_ref().filter(|(_, expiry)| Utc::now() + MARGIN < *expiry) {
            return Ok(keys.clone());
        }
        let (program, arguments) = self.words.split_first().map_or(("", &[][..]), |(first, rest)| (first, rest));
        let refusal = |cause: &dyn std::fmt::Display| {
            let message = format!("the AWS profile takes its keys from `{program}`, which gave none: {cause}");
            io::Error::new(ErrorKind::PermissionDenied, message)
        };
        let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
        let output = output.map_err(|error| refusal(&error))?;
        let keys = serde_json::from_slice::<Keys>(&output.stdout).ok().filter(|_| output.status.success());
        let keys = keys.ok_or_else(|| refusal(&format_args!("{}; a login may have expired", output.status)))?;
        let expiry = keys.expiration.and_then(|time| time.parse().ok()).unwrap_or(DateTime::<Utc>::MAX_UTC);
        let (key_id, secret_key, token) = (keys.access_key_id, keys.secret_access_key, keys.session_token);
        Ok(latest.insert((Arc::new(AwsCredential { key_id, secret_key, token }), expiry)).0.clone())
    }
}

impl std::fmt::Debug for Helper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Helper").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Helper {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.keys().map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}
