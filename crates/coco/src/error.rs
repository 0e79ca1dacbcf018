//! What can go wrong in reading and scoring.

use std::io;
use std::path::PathBuf;

use onnxfit_error::ErrorKind;

use crate::Id;

/// The result of reading or scoring.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the input could not be read or scored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {}: {source}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// The input is malformed, or contradicts itself.
    #[error("{place}: {cause}")]
    Invalid {
        /// The file and the spot in it.
        place: String,
        /// What is wrong there.
        cause: String,
    },
    /// Results name images that the truth does not hold.
    #[error("{file}: {count} result(s) name an image that is not in the truth; the first ids are {}", list(first))]
    UnknownImages {
        /// The results file.
        file: String,
        /// How many results do so.
        count: usize,
        /// The first few distinct ids.
        first: Vec<Id>,
    },
    /// An object's keypoints do not go with the sigmas.
    #[error("{place}: it has {keypoints} keypoints, but there are {sigmas} sigmas")]
    Sigmas {
        /// The object.
        place: String,
        /// How many keypoints it has.
        keypoints: usize,
        /// How many sigmas the parameters hold.
        sigmas: usize,
    },
    /// The parameters make no sense.
    #[error("{0}")]
    Params(String),
    /// Match records were made with other parameters or another truth.
    #[error("the match records come from an evaluator with other parameters or another truth")]
    ForeignMatches,
}

impl Error {
    /// Who or what is at fault.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Read { source, .. } => ErrorKind::of_io(source),
            Self::ForeignMatches => ErrorKind::Callback,
            _ => ErrorKind::Input,
        }
    }

    /// Whether the user's files or options are at fault, rather than the machine or the program.
    pub fn is_bad_input(&self) -> bool {
        self.kind() == ErrorKind::Input
    }

    pub(crate) fn invalid(place: impl Into<String>, cause: impl ToString) -> Self {
        Self::Invalid { place: place.into(), cause: cause.to_string() }
    }
}

impl From<Error> for onnxfit_error::Error {
    fn from(error: Error) -> Self {
        Self::wrapping(error.kind(), error)
    }
}

fn list(ids: &[Id]) -> String {
    ids.iter().map(Id::to_string).collect::<Vec<_>>().join(", ")
}
