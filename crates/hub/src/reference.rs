//! `hf://OWNER/NAME[@REVISION][/FILE]`.

use std::fmt;
use std::path::{MAIN_SEPARATOR, Path};

use onnxfit_error::{Error, Result};

const MAIN: &str = "main";

/// A model's repository, and perhaps a file in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// `OWNER/NAME`.
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// A path from the repository's root.
    pub file: Option<String>,
}

/// Whether a relative path stays within its folder, on any system.
pub fn is_plain_path(path: &str) -> bool {
    !path.contains(|c: char| c.is_control() || "\\:".contains(c))
        && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

pub(crate) fn is_name(name: &str) -> bool {
    is_plain_path(name) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Reference {
    /// The main branch of `OWNER/NAME`.
    pub fn main(repository: &str) -> Self {
        Self { repository: repository.into(), revision: MAIN.into(), file: None }
    }

    /// `None` for a path, or the URL of anything else.
    pub fn parse(given: &Path) -> Result<Option<Self>> {
        // Python's `pathlib` leaves one slash of the two, and on Windows turns them all round.
        let text = given.to_str().unwrap_or_default().replace(MAIN_SEPARATOR, "/");
        let Some(rest) = text.strip_prefix("hf:/") else { return Ok(None) };
        let mut parts = rest.trim_matches('/').splitn(3, '/');
        let (owner, name, file) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default(), parts.next());
        if ["datasets", "spaces"].contains(&owner) {
            return Ok(None);
        }
        let (name, revision) = name.split_once('@').unwrap_or((name, MAIN));
        let revision = revision.replace("%2F", "/");
        let is_file = |file: &str| is_plain_path(file) && !file.contains(['?', '#']);
        // What was given is not quoted, since a token may have been written into it.
        if !(is_name(owner) && is_name(name) && revision.split('/').all(is_name) && file.is_none_or(is_file)) {
            return Err(Error::input(
                "a model on the hub is written hf://OWNER/NAME[@REVISION][/FILE], and a token goes into HF_TOKEN",
            ));
        }
        Ok(Some(Self { repository: format!("{owner}/{name}"), revision, file: file.map(str::to_owned) }))
    }

    /// The revision as one part of a path.
    pub(crate) fn quoted_revision(&self) -> String {
        self.revision.replace('/', "%2F")
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.repository)?;
        if self.revision != MAIN {
            write!(f, "@{}", self.quoted_revision())?;
        }
        self.file.iter().try_for_each(|file| write!(f, "/{file}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_and_other_paths_are_left() {
        let parse = |text: &str| Reference::parse(Path::new(text)).map(|found| found.map(|found| found.to_string()));
        for same in ["hf://a/b", "hf://a/b.c/onnx/model one.onnx", "hf://a/b@v1/m.onnx", "hf://a/b@refs%2Fpr%2F1"] {
            assert_eq!(parse(same).unwrap().unwrap(), same);
        }
        assert_eq!(parse("hf:/a/b@main/").unwrap().unwrap(), "hf://a/b");
        assert_eq!([parse("hf/a/b").unwrap(), parse("hf://datasets/a/b").unwrap()], [None, None]);
        for bad in ["hf://", "hf://a", "hf://a/..", "hf://a/b/../c", "hf://a/b@..", "hf://KEY@a/b", "hf://a/b/c?t=KEY"]
        {
            assert!(!parse(bad).unwrap_err().to_string().contains("KEY"));
        }
    }
}
