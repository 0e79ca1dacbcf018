//! Paths and URLs as users give them, with the credentials of a URL kept out of sight.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use onnxfit_error::url::{MASK, Parts, redact};
use serde::{Serialize, Serializer};

use crate::ChunkReader;
use crate::dataset::Given;
use crate::format::own::Erasing;

pub(crate) fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://")).map(|(scheme, _)| scheme);
    scheme.is_some_and(|scheme| scheme.len() > 1 && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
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
    /// What stands behind the name, if that is not a file's.
    in_program: Option<Arc<Given>>,
}

impl Location {
    /// The samples of a reader, under a name for messages.
    pub fn of_reader(name: &str, reader: impl ChunkReader) -> Self {
        Self { in_program: Some(Given::Reader(Arc::new(Erasing(reader)), OnceLock::new()).into()), ..name.into() }
    }

    /// Texts with no targets, under a name for messages.
    pub fn of_texts(name: &str, column: Option<String>, texts: Arc<[String]>) -> Self {
        Self { in_program: Some(Given::Texts(texts, column).into()), ..name.into() }
    }

    /// A temporary file or folder that holds a program's data. It is read as if it lay in the working folder.
    pub fn of_copy(path: &Path) -> Self {
        Self { in_program: Some(Given::Copy(path.into()).into()), ..path.file_name().unwrap_or_default().into() }
    }

    pub(crate) fn in_program(&self) -> Option<&Given> {
        self.in_program.as_deref()
    }

    /// Whether it names files, rather than data that a program gave.
    pub fn is_stored(&self) -> bool {
        self.in_program.is_none()
    }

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
        let mut given = given.into();
        if cfg!(windows) && is_url(&given) {
            // There, `Path::join` has put a backslash before each name that it added.
            given = given.to_string_lossy().replace('\\', "/").into();
        }
        let url = given.to_str().filter(|_| is_url(&given)).map(Parts::of);
        let public = url.map_or_else(|| given.clone(), |url| [url.scheme, url.address].concat().into());
        Self { public, given, in_program: None }
    }
}

impl std::str::FromStr for Location {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.into())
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

#[cfg(test)]
mod tests {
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
}
