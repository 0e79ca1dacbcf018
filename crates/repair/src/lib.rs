//! Making an inference export trainable, and putting the trained weights back.
//!
//! [`Repaired::new`] gives a model that computes what the original does and can be trained, with a list of what was
//! changed. Some changes serve training alone, and [`Undo`] takes those out of the trained model again.
//! [`StagedRunner`] runs any model, even one whose shapes depend on the data.

#![forbid(unsafe_code)]

mod batch;
mod batchnorm;
mod biases;
mod constants;
mod error;
mod evaluator;
mod fused;
mod image_size;
mod interface;
mod keras;
mod kind;
mod masks;
mod merged;
mod mode;
mod names;
mod nested;
mod patch;
mod provenance;
mod quantized;
mod repaired;
mod shapes;
mod sklearn;
mod staged;
mod tables;
mod tied;
mod undo;

pub use batchnorm::{FoldedNorms, Search};
pub use error::{Error, Result};
pub use image_size::with_input_shape;
pub use interface::Adapted;
pub use kind::{Repair, RepairKind};
pub use repaired::Repaired;
pub use staged::{StagedRunner, Stages};
pub use tables::fixed_tensors;
pub use undo::Undo;
