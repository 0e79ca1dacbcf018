//! What can go wrong in a session.

use onnxfit_kernels::{IsaError, OutOfMemory};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of the code that builds a program's graph.
pub type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// Why a session could not be made or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program could not build its graph for these inputs.
    #[error(transparent)]
    Program(BoxedError),
    /// A node failed on its operands, or an input or a parameter is missing or has the wrong type.
    #[error(transparent)]
    Graph(#[from] onnxfit_graph::Error),
    /// `ONNXFIT_ISA` names nothing that this CPU has.
    #[error(transparent)]
    Isa(#[from] IsaError),
    /// The system refused memory.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// The work does not fit the memory limit, even with recomputation.
    #[error("{0}")]
    MemoryLimit(String),
    /// The system refused a thread.
    #[error("could not start {threads} threads: {source}")]
    #[allow(missing_docs)]
    Threads { threads: usize, source: std::io::Error },
}

impl Error {
    /// Whether the model, the data or a setting is at fault, rather than the machine.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::OutOfMemory(_) | Self::Threads { .. })
    }
}
