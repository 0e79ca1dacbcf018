//! Reading, editing and writing ONNX models, and tracing them into graphs of primitives.
//!
//! A [`Model`] stays the user's own graph. [`Model::trace`] replays it on a builder for concrete input shapes.

#![forbid(unsafe_code)]

mod aliases;
mod editor;
mod elements;
mod error;
mod external;
mod file;
mod inline;
mod labels;
mod model;
mod node;
mod operators;
mod opset;
pub mod proto;
mod sparse;
mod spec;
mod structure;
mod structure_size;
mod support;
mod tensor;
mod trace;
mod weights;

pub use editor::Editor;
pub use error::{Error, Result};
pub use labels::STRING_CODE;
pub use model::Model;
pub use node::{AttributeValue, MICROSOFT_DOMAIN, ML_DOMAIN};
pub use operators::first_opset;
pub use spec::{Dim, ValueSpec, fixed_batch};
pub use structure::visit_nodes;
pub use support::{Unsupported, operator_reference};
pub use tensor::{dtype_code, dtype_from_code};
pub use trace::{Mode, Trace, TraceOptions};
pub use weights::{Weight, WeightKind};
