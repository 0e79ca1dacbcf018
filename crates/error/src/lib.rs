//! The error that onnxfit's crates share, and the kinds by which every failure is sorted.
//!
//! A crate whose callers match on its failures keeps an enum of its own, gives that a `kind`, and converts it to
//! [`Error`]. All others use [`Error`] directly.

#![forbid(unsafe_code)]

pub mod os;
pub mod url;

use std::error::Error as StdError;
use std::path::Path;
use std::{fmt, io};

use url::redact;

/// A result with onnxfit's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Who or what is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The user's files or options. Only this kind makes the command exit with 2.
    Input,
    /// The machine: a full disk, refused memory, the network, a worker that died.
    System,
    /// The loss or the weights have become infinite or NaN.
    Diverged,
    /// A hook, a learner or a reader of the caller's own.
    Callback,
    /// A bug in onnxfit.
    Internal,
}

impl ErrorKind {
    /// The kind of a failure to read or write a path that the user named.
    pub fn of_io(error: &io::Error) -> Self {
        use io::ErrorKind::{
            AlreadyExists, FileTooLarge, InvalidFilename, IsADirectory, NotADirectory, NotFound, PermissionDenied,
        };
        match error.kind() {
            NotFound | PermissionDenied | AlreadyExists | IsADirectory | NotADirectory | InvalidFilename => Self::Input,
            // With a code, it is the system's limit on what is written. Without one, it is ours on what is read.
            FileTooLarge if error.raw_os_error().is_none() => Self::Input,
            _ => Self::System,
        }
    }
}

/// Why something failed. Its message names the file, the place and the cause, and never shows a URL's credentials.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Where the message goes on after the file's name.
    reason_start: usize,
    source: Option<Box<dyn StdError + Send + Sync>>,
}

impl Error {
    /// Who or what is at fault.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the files or the options are at fault, rather than the machine or the program.
    pub fn is_bad_input(&self) -> bool {
        self.kind == ErrorKind::Input
    }
}

#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: redact(&message.to_string()).into(), reason_start: 0, source: None }
    }

    pub fn input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Bad input in a file.
    pub fn in_file(file: impl fmt::Display, reason: impl fmt::Display) -> Self {
        let [file, reason] = [Self::input(file), Self::input(reason)].map(|part| part.message);
        Self {
            kind: ErrorKind::Input,
            reason_start: file.len() + 2,
            message: format!("{file}: {reason}"),
            source: None,
        }
    }

    /// A file that the user named could not be written.
    pub fn write(path: &Path, cause: io::Error) -> Self {
        Self::new(ErrorKind::of_io(&cause), format_args!("cannot write {}: {cause}", path.display())).with_source(cause)
    }

    /// Another error, with the same message.
    pub fn wrapping(kind: ErrorKind, source: impl StdError + Send + Sync + 'static) -> Self {
        Self::new(kind, &source).with_source(source)
    }

    /// Keeps the cause, unless printing it or its own causes would show credentials.
    #[must_use]
    pub fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        let is_safe =
            |cause: &dyn StdError| [format!("{cause}"), format!("{cause:?}")].iter().all(|text| redact(text) == **text);
        let is_kept = std::iter::successors(Some(&source as &dyn StdError), |&cause| cause.source()).all(is_safe);
        Self { source: is_kept.then(|| source.into()), ..self }
    }

    /// The message without the file's name, for use inside another.
    pub fn reason(&self) -> &str {
        &self.message[self.reason_start..]
    }

    /// The error that this one was made from, if it is of this type.
    pub fn cause<T: StdError + 'static>(&self) -> Option<&T> {
        self.source.as_ref()?.downcast_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_kept_unless_it_holds_credentials() {
        let full = Error::write(Path::new("a.onnx"), io::ErrorKind::StorageFull.into());
        assert_eq!(full.kind(), ErrorKind::System);
        assert_eq!(full.source().unwrap().downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::StorageFull);

        let secret = Error::wrapping(ErrorKind::System, io::Error::other("cannot reach https://me:KEY@host/a.csv"));
        assert!(secret.source().is_none() && !format!("{secret} {secret:?}").contains("KEY"));
    }
}
