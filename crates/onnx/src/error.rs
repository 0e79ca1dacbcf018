//! What can go wrong with a model.

use std::io;
use std::path::PathBuf;

use onnxfit_error::ErrorKind;

use crate::Unsupported;

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be read, changed, traced or written. `model` is its path, or a stand-in if it has none.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    /// The model is malformed, or what was asked of it does not fit it.
    #[error("{model}: {reason}")]
    Invalid { model: String, reason: String },
    #[error("{model} uses operators that are not supported:{}", lines(.operators))]
    Unsupported { model: String, operators: Vec<Unsupported> },
    /// A node does not fit its inputs, or is malformed.
    #[error("{model}: {cause}")]
    Node { model: String, cause: Box<onnxfit_graph::Error> },
    /// A shape or a branch depends on input data. A trace gets past this if the builder [assumes] values for its inputs
    /// and parameters; the graph then holds for those values only.
    ///
    /// [assumes]: onnxfit_graph::Builder::assume
    #[error("{model}: {}", data_dependent(.node, .op_type))]
    DataDependent { model: String, node: String, op_type: &'static str },
}

fn data_dependent(node: &str, op_type: &str) -> String {
    format!("node `{node}` ({op_type}) makes a shape or a branch depend on the data")
}

fn lines(operators: &[Unsupported]) -> String {
    operators.iter().map(|operator| format!("\n  {operator}")).collect()
}

impl Error {
    /// Who or what is at fault.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Read { cause, .. } | Self::Write { cause, .. } => ErrorKind::of_io(cause),
            _ => ErrorKind::Input,
        }
    }
}

impl From<Error> for onnxfit_error::Error {
    fn from(error: Error) -> Self {
        match &error {
            Error::Invalid { model, reason } => Self::in_file(model, reason),
            Error::Node { model, cause } => Self::in_file(model, cause),
            Error::DataDependent { model, node, op_type } => Self::in_file(model, data_dependent(node, op_type)),
            _ => Self::new(error.kind(), &error),
        }
        .with_source(error)
    }
}

/// A failure that its caller has yet to place in a model.
pub(crate) type Checked<T> = std::result::Result<T, String>;
