//! Paths and URLs as users give them, with the credentials of a URL kept out of sight.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

/// Stands where a credential was.
const MASK: &str = "***";
/// In the URLs of object stores, `?` is mostly a wildcard, and the name before an `@` is a container.
const STORE_SCHEMES: [&str; 8] = ["s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss"];

pub(crate) fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://")).map(|(scheme, _)| scheme);
    scheme.is_some_and(|scheme| scheme.len() > 1 && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// A URL, cut around the two parts that can hold credentials.
pub(super) struct Parts<'a> {
    /// With its colon and slashes.
    pub scheme: &'a str,
    /// What stands before the `@`.
    pub user: Option<&'a str>,
    /// The host and the path.
    pub address: &'a str,
    /// What follows the path, from its `?` or `#` on.
    pub query: Option<&'a str>,
}

impl<'a> Parts<'a> {
    #[cfg(feature = "object-store")]
    pub fn is_web(&self) -> bool {
        ["http://", "https://"].iter().any(|web| self.scheme.eq_ignore_ascii_case(web))
    }

    /// Unlike a URL parser, this also finds the credentials in a malformed URL, which an error is about to quote.
    fn of(url: &'a str) -> Self {
        let (name, rest) = url.split_once(':').unwrap_or(("", url));
        let (scheme, rest) = url.split_at(url.len() - rest.trim_start_matches('/').len());
        let is_store = STORE_SCHEMES.iter().any(|store| name.eq_ignore_ascii_case(store));
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        // What follows a colon and is no port is a password, and that may hold a `/` which nobody escaped.
        let after_colon = authority.rsplit_once(':').filter(|_| !authority.starts_with('['));
        let has_password = after_colon.is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let at = authority.rfind('@').or_else(|| rest.find('@').filter(|_| has_password));
        let user = at.map(|at| &rest[..at]).filter(|user| !is_store || user.contains(':') || *user == MASK);
        let rest = &rest[user.map_or(0, |user| user.len() + 1)..];

        let starts_parameter = |&mark: &usize| {
            let name = rest[mark + 1..].split_once('=').map_or("", |(name, _)| name);
            &rest[mark + 1..] == MASK
                || !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let mark = if is_store { rest.find('?').filter(starts_parameter) } else { rest.find(['?', '#']) };
        let (address, query) = rest.split_at(mark.unwrap_or(rest.len()));
        Self { scheme, user, address, query: Some(query).filter(|query| query.len() > 1) }
    }
}

/// Shows a mask for each credential.
impl fmt::Display for Parts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.scheme)?;
        self.user.map_or(Ok(()), |_| write!(f, "{MASK}@"))?;
        f.write_str(self.address)?;
        self.query.map_or(Ok(()), |query| write!(f, "{}{MASK}", &query[..1]))
    }
}

/// A path, a glob or a URL that cannot show its credentials.
///
/// It prints and serialises with `***` for a URL's `user:password` and for its query. As a [`Path`] it has neither.
///
/// ```
/// let location = onnxfit_data::Location::from("https://me:secret@example.org/a.csv?sig=secret");
/// assert_eq!(location.to_string(), "https://***@example.org/a.csv?***");
/// assert_eq!(location.display().to_string(), "https://example.org/a.csv");
/// ```
#[derive(Clone)]
pub struct Location {
    given: PathBuf,
    public: PathBuf,
}

impl Location {
    /// The text as it was given, for [`open`](crate::open) and [`OpenOptions::images`](crate::OpenOptions::images).
    pub fn expose_secret(&self) -> &Path {
        &self.given
    }

    /// Whether it is a URL rather than a local path.
    pub fn is_url(&self) -> bool {
        is_url(&self.given)
    }

    /// Whether it was read back from where it was shown, and so has masks in place of its credentials.
    pub fn is_masked(&self) -> bool {
        self.parts().is_some_and(|url| url.user == Some(MASK) || url.query.is_some_and(|query| &query[1..] == MASK))
    }

    pub(super) fn parts(&self) -> Option<Parts<'_>> {
        self.given.to_str().filter(|_| self.is_url()).map(Parts::of)
    }
}

impl<T: Into<PathBuf>> From<T> for Location {
    fn from(given: T) -> Self {
        let given = given.into();
        let url = given.to_str().filter(|_| is_url(&given)).map(Parts::of);
        Self { public: url.map_or_else(|| given.clone(), |url| [url.scheme, url.address].concat().into()), given }
    }
}

impl Deref for Location {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.public
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            Some(url) => url.fmt(f),
            None => {
                // A URL whose scheme was forgotten, as in `me:secret@host/a.csv`.
                let text = self.given.to_string_lossy();
                let login = text.split_once('@').filter(|(user, _)| user.contains(':') && !user.contains(['/', '\\']));
                match login.filter(|_| !self.given.exists()) {
                    Some(_) => f.write_str(&Parts::of(&format!("http://{text}")).to_string()["http://".len()..]),
                    None => f.write_str(&redact(&text)),
                }
            }
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}

impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_url() { serializer.collect_str(self) } else { self.given.serialize(serializer) }
    }
}

/// Masks the credentials of every URL in a text that did not come from a [`Location`], such as a library's message.
pub fn redact(text: &str) -> Cow<'_, str> {
    let (mut masked, mut done) = (String::new(), 0);
    for (colon, _) in text.match_indices(":/") {
        let Some(before) = text.get(done..colon) else { continue };
        let start = done + before.trim_end_matches(|c: char| c.is_ascii_alphanumeric()).len();
        // Python's `pathlib` leaves one slash of a URL's two.
        let is_web = ["http", "https"].iter().any(|web| text[start..colon].eq_ignore_ascii_case(web));
        if is_web || (colon - start > 1 && text[colon..].starts_with("://")) {
            let url = text[start..].split(|c: char| c.is_whitespace() || "\"`<>".contains(c)).next();
            let url = url.unwrap_or_default().trim_end_matches([':', ',', ';', '.', ')', '\'']);
            let parts = Parts::of(url);
            masked += &text[done..start];
            masked += &if parts.user.or(parts.query).is_some() { parts.to_string() } else { url.to_owned() };
            done = start + url.len();
        }
    }
    if done == 0 { text.into() } else { (masked + &text[done..]).into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn credentials_are_masked_and_all_else_stays() {
        for (given, shown) in [
            ("http://me:KEY@host:81/a.csv", "http://***@host:81/a.csv"),
            ("https://KEY@host/a@b.csv#KEY", "https://***@host/a@b.csv#***"),
            ("https://me:K/E+Y@host/a.csv?KEY", "https://***@host/a.csv?***"),
            ("https://me@work:K@Y@[::1]/a?x=me@KEY", "https://***@[::1]/a?***"),
            ("http://host:81/a?x=me@KEY", "http://host:81/a?***"),
            ("http:/me:KEY@host/a?x=KEY", "http:/***@host/a?***"),
            ("s3://id:K/Y@bucket/a", "s3://***@bucket/a"),
            ("az://box/a.csv?sv=1&sig=KEY", "az://box/a.csv?***"),
        ] {
            assert_eq!(format!("{:?}", Location::from(given)), format!("{shown:?}"));
            assert_eq!(redact(&format!("at '{given}': and {given}.")), format!("at '{shown}': and {shown}."));
            assert_eq!(Location::from(shown).is_masked(), Location::from(given).is_url());
        }
        assert_eq!(Location::from("me:KEY@host/a.csv?KEY").to_string(), "***@host/a.csv?***");
        for same in ["s3://b/year=202?/month=1/a?.csv", "abfss://box@a.dfs.core.windows.net/a", "C:/a?b=c", "a@b/c?"] {
            assert_eq!([Location::from(same).to_string(), redact(same).into()], [same; 2]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn masking_twice_is_masking_once(text in "(http:/|s3://|[a/:@?#= é*])*") {
            let once = redact(&text);
            prop_assert_eq!(&redact(&once), &once);
        }
    }
}
