//! What can go wrong while a graph is built or run.

use onnxfit_error::ErrorKind;
use onnxfit_tensor::{DType, TensorError, TensorType};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph could not be built or run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{}{op}({}): {problem}", place(.name), list(.inputs))]
    Node { name: String, op: &'static str, inputs: Vec<TensorType>, problem: Box<Problem> },
    #[error("no value was given for `{name}`")]
    Missing { name: String },
    #[error("`{name}` must be {expected}, got {got}")]
    Mismatch { name: String, expected: TensorType, got: TensorType },
    #[error("`{name}` is set twice")]
    Duplicate { name: String },
}

impl Error {
    pub(crate) fn node(name: &str, op: &'static str, inputs: Vec<TensorType>, problem: Problem) -> Self {
        Self::Node { name: name.to_owned(), op, inputs, problem: Box::new(problem) }
    }

    /// What was wrong with the node, if a node was at fault.
    pub fn problem(&self) -> Option<&Problem> {
        if let Self::Node { problem, .. } = self { Some(problem) } else { None }
    }
}

/// A model's own nodes are reported by whoever traces them. Any other that is malformed was built by onnxfit, in a loss,
/// a gradient or a pass.
impl From<Error> for onnxfit_error::Error {
    fn from(error: Error) -> Self {
        use Problem::{DivisionByZero, Index, Label, NoGradient, Refused, TooLarge, Unknown};
        let kind = match error.problem() {
            Some(
                Index { .. } | Label { .. } | DivisionByZero | TooLarge { .. } | NoGradient | Unknown | Refused(_),
            ) => ErrorKind::Input,
            _ => ErrorKind::Internal,
        };
        Self::wrapping(kind, error)
    }
}

/// What is wrong with one operation, wherever it stands.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Problem {
    #[error("expected {expected} inputs, got {got}")]
    Arity { expected: usize, got: usize },
    #[error("expected {expected} elements, got {got}")]
    DType { expected: &'static str, got: DType },
    #[error("expected shape {expected:?}, got {got:?}")]
    Shape { expected: Vec<usize>, got: Vec<usize> },
    #[error("expected {expected} axes, got {got}")]
    Rank { expected: usize, got: usize },
    #[error("expected at least {expected} axes, got {got}")]
    MinRank { expected: usize, got: usize },
    #[error("axis {axis} does not exist in a tensor of {rank} axes")]
    Axis { axis: usize, rank: usize },
    #[error("shapes {left:?} and {right:?} do not broadcast")]
    Broadcast { left: Vec<usize>, right: Vec<usize> },
    #[error("a {ty} tensor is past the limit of {limit} bytes")]
    TooLarge { ty: TensorType, limit: u64 },
    #[error("{0}")]
    Invalid(String),
    /// A limit has been passed, or a host function has failed on the data.
    #[error("{0}")]
    Refused(String),
    #[error("index {index} is out of range for an axis of size {size}")]
    Index { index: i64, size: usize },
    #[error("label {label} is out of range for {classes} classes")]
    Label { label: i64, classes: usize },
    #[error("integer division by zero")]
    DivisionByZero,
    #[error("a gradient has to pass through this operation, which has no gradient rule")]
    NoGradient,
    #[error("a shape or a branch depends on a value that is not known while the graph is built")]
    Unknown,
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

fn place(name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("node `{name}`: ") }
}

fn list(types: &[TensorType]) -> String {
    types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
