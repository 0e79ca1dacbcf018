//! The one error type of the public functions.

use std::io::{self, ErrorKind};
use std::path::Path;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Its message names the file, the place and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    /// With no URL's credentials, whichever library wrote it.
    cause: String,
    is_bad_input: bool,
}

impl Error {
    fn new(cause: &str, is_bad_input: bool) -> Self {
        Self { cause: onnxfit_data::redact(cause).into(), is_bad_input }
    }

    /// An error for which the user's files or options are at fault.
    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(&message.into(), true)
    }

    /// A file that the user named could not be written.
    pub(crate) fn write(path: &Path, cause: io::Error) -> Self {
        use ErrorKind::{AlreadyExists, IsADirectory, NotADirectory, PermissionDenied};
        let is_bad_input = matches!(cause.kind(), AlreadyExists | IsADirectory | NotADirectory | PermissionDenied);
        Self::new(&format!("cannot write {}: {cause}", path.display()), is_bad_input)
    }

    /// Whether the files or the options are at fault, rather than the machine or the program.
    pub fn is_bad_input(&self) -> bool {
        self.is_bad_input
    }
}

macro_rules! from_errors {
    ($($source:ty),*) => {
        $(impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(&error.to_string(), error.is_bad_input())
            }
        })*
    };
}

from_errors!(
    onnxfit_data::Error,
    onnxfit_onnx::Error,
    onnxfit_repair::Error,
    onnxfit_runtime::Error,
    onnxfit_tasks::Error,
    onnxfit_train::Error
);
