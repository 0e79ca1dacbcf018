//! Keeping the credentials of URLs out of messages.

use std::borrow::Cow;
use std::fmt;

/// Stands where a credential was.
pub const MASK: &str = "***";
/// In the URLs of object stores, `?` is mostly a wildcard, and the name before an `@` is a container.
const STORE_SCHEMES: [&str; 8] = ["s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss"];

/// A URL, cut around the two parts that can hold credentials.
pub struct Parts<'a> {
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
    /// Whether the scheme is HTTP or HTTPS.
    pub fn is_web(&self) -> bool {
        ["http://", "https://"].iter().any(|web| self.scheme.eq_ignore_ascii_case(web))
    }

    /// Unlike a URL parser, this also finds the credentials in a malformed URL, which an error is about to quote.
    pub fn of(url: &'a str) -> Self {
        let (name, rest) = url.split_once(':').unwrap_or(("", url));
        let (scheme, rest) = url.split_at(url.len() - rest.trim_start_matches(['/', '\\']).len());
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

/// Masks the credentials of every URL in a text that did not come from a `Location`, such as a library's message.
pub fn redact(text: &str) -> Cow<'_, str> {
    let (mut masked, mut done) = (String::new(), 0);
    for (colon, _) in text.match_indices(':').filter(|(colon, _)| text[colon + 1..].starts_with(['/', '\\'])) {
        let Some(before) = text.get(done..colon) else { continue };
        let start = done + before.trim_end_matches(|c: char| c.is_ascii_alphanumeric()).len();
        // Python's `pathlib` leaves one slash of a URL's two, and on Windows turns it round.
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
    fn a_url_that_went_through_a_windows_path_is_masked_and_a_drive_is_no_scheme() {
        assert_eq!(redact(r"no https:\me:KEY@host\a.csv?sig=KEY here"), r"no https:\***@host\a.csv?*** here");
        for path in [r"C:\me@work\a?.csv", "C://me@work/a?.csv", r"\\?\C:\a#1.csv"] {
            assert_eq!(redact(path), path);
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
