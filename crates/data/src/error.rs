//! What can go wrong, and where.

use std::fmt;
use std::io;
use std::sync::Arc;

use onnxfit_error::ErrorKind;

use crate::redact;

/// The result of anything that reads data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a sample or a fault lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    file: String,
    place: Option<String>,
}

impl Origin {
    /// A whole file, folder or URL.
    pub fn file(file: impl fmt::Display) -> Self {
        Self { file: file.to_string(), place: None }
    }

    /// A place within the file, such as `row 12`.
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.place = Some(place.to_string());
        self
    }

    /// The file's path or URL.
    pub fn path(&self) -> &str {
        &self.file
    }

    /// The place within the file, unless the sample is the whole file.
    pub fn place(&self) -> Option<&str> {
        self.place.as_deref()
    }

    /// The error for bad input here.
    pub fn error(self, cause: impl fmt::Display) -> Error {
        let origin = Self { file: redact(&self.file).into(), ..self };
        Error::Input { origin, cause: redact(&cause.to_string()).into() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some(place) => write!(f, "{}, {place}", self.file),
            None => f.write_str(&self.file),
        }
    }
}

/// Why data could not be loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The data is malformed, or does not fit what was asked of it.
    #[error("{origin}: {cause}")]
    Input {
        /// The file and the place in it.
        origin: Origin,
        /// What is wrong there.
        cause: String,
    },
    /// An option has a value that cannot work.
    #[error("{0}")]
    Options(String),
    /// A saved state belongs to other data or other settings.
    #[error("cannot resume: {0}")]
    Changed(String),
    /// The system or an object store failed.
    #[error("{path}: {error}")]
    Io {
        /// The path or URL.
        path: String,
        /// The system's error.
        error: Arc<io::Error>,
    },
    /// A reader, sampler or policy panicked or broke its contract.
    #[error("the data reader failed: {0}")]
    Reader(String),
}

impl Error {
    /// Bad input in `file` as a whole.
    pub fn input(file: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Origin::file(file).error(cause)
    }

    /// A failure to read or write `path`. Decoders report malformed bytes as I/O errors; those become bad input.
    pub fn io(path: impl fmt::Display, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::input(path, "the file is cut short"),
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Self::input(path, error),
            _ => Self::Io { path: redact(&path.to_string()).into(), error: Arc::new(error) },
        }
    }

    /// Who or what is at fault.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Input { .. } | Self::Options(_) | Self::Changed(_) => ErrorKind::Input,
            Self::Io { error, .. } => ErrorKind::of_io(error),
            Self::Reader(_) => ErrorKind::Callback,
        }
    }

    /// Whether the user's files or options are at fault, rather than the machine or the program.
    pub fn is_bad_input(&self) -> bool {
        self.kind() == ErrorKind::Input
    }
}

impl From<onnxfit_tensor::TensorError> for Error {
    fn from(error: onnxfit_tensor::TensorError) -> Self {
        Self::Reader(error.to_string())
    }
}

impl From<Error> for onnxfit_error::Error {
    fn from(error: Error) -> Self {
        Self::wrapping(error.kind(), error)
    }
}

/// Runs users' code, turning a panic into an error.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::Reader(format!("it panicked: {}", text.unwrap_or("no message"))))
    })
}
