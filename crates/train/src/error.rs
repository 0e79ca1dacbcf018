//! Why a run can fail.

use std::io;
use std::path::{Path, PathBuf};

use onnxfit_error::ErrorKind;

/// Any error of a learner or a hook.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of anything in a run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{0}")]
    Options(String),
    #[error("{} is in use by another run", .0.display())]
    FolderInUse(PathBuf),
    #[error("{} already holds {file}; pass --resume to go on with a run, or choose another --out", folder.display())]
    FolderTaken { folder: PathBuf, file: String },
    #[error("cannot resume {}: {}", folder.display(), changes.join("; "))]
    SettingsChanged { folder: PathBuf, changes: Vec<String> },
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("{} has format version {version}, which needs a later release of onnxfit", path.display())]
    LaterFormat { path: PathBuf, version: u32 },
    #[error("cannot {action} {}: {error}", path.display())]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    /// The loss or the weights are infinite or NaN. `step` counts from 1.
    #[error("training diverged at step {step}: {cause}")]
    NonFinite { step: u64, cause: String },
    #[error(transparent)]
    Data(#[from] onnxfit_data::Error),
    /// Workers could not be started, or one died or fell silent.
    #[error(transparent)]
    Workers(#[from] onnxfit_workers::Error),
    #[error("{last}, and the workers have been restarted {restarts} times already")]
    TooManyDeaths { last: String, restarts: usize },
    /// Another worker met this error.
    #[error("worker {index}: {message}")]
    Worker { index: usize, message: String, is_bad_input: bool },
    /// A learner or a hook was given something that it cannot use.
    #[error(transparent)]
    Input(BoxError),
    /// A learner or a hook failed for another reason.
    #[error(transparent)]
    Other(BoxError),
}

impl Error {
    /// An error for which the user's files or options are at fault.
    pub fn input(error: impl Into<BoxError>) -> Self {
        Self::Input(error.into())
    }

    /// Any other error.
    pub fn other(error: impl Into<BoxError>) -> Self {
        Self::Other(error.into())
    }

    /// For `map_err`: a failure to do `action`, such as "write", to `path`.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }

    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), cause: onnxfit_data::redact(&cause.to_string()).into() }
    }

    /// Who or what is at fault.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Data(error) => error.kind(),
            Self::Worker { is_bad_input: false, .. } => ErrorKind::System,
            Self::Io { .. } | Self::Workers(_) | Self::TooManyDeaths { .. } => ErrorKind::System,
            Self::NonFinite { .. } => ErrorKind::Diverged,
            Self::Other(error) => error.downcast_ref().map_or(ErrorKind::Callback, onnxfit_error::Error::kind),
            _ => ErrorKind::Input,
        }
    }

    /// Whether the user's files or options are at fault, rather than the machine or the program.
    pub fn is_bad_input(&self) -> bool {
        self.kind() == ErrorKind::Input
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::other(error)
    }
}

impl From<onnxfit_tensor::TensorError> for Error {
    fn from(error: onnxfit_tensor::TensorError) -> Self {
        Self::other(error)
    }
}

impl From<crate::EvaluatorError> for Error {
    fn from(error: crate::EvaluatorError) -> Self {
        Self::other(error)
    }
}

impl From<Error> for onnxfit_error::Error {
    fn from(error: Error) -> Self {
        Self::wrapping(error.kind(), error)
    }
}

impl From<onnxfit_error::Error> for Error {
    fn from(error: onnxfit_error::Error) -> Self {
        if error.is_bad_input() { Self::input(error) } else { Self::other(error) }
    }
}
