//! The training step, and running graphs whose shapes depend on the data.
//!
//! A [`Computation`] runs a graph as one plan where it can, and in stages where a shape or a branch depends on the data.
//! A [`Trainer`] takes optimizer steps on any loss that a [`Scope`] can express, with sparse updates for embedding
//! tables. A [`ModelRunner`] runs an ONNX model as it is written.

#![forbid(unsafe_code)]

mod computation;
mod model_runner;
mod scope;
mod tables;
mod trainer;

pub use computation::{Computation, needs_stages};
pub use model_runner::ModelRunner;
pub use scope::{Scope, random_inputs};
pub use trainer::Trainer;
