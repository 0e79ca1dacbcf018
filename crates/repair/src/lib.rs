//! Making an inference export trainable, and putting the trained weights back.
//!
//! [`Repaired::new`] gives a model that computes what the original does and can be trained, with a list of what was
//! changed. Some changes serve training alone, and [`Undo`] takes those out of the trained model again.

#![forbid(unsafe_code)]

mod adapters;
mod batch;
mod batchnorm;
mod biases;
mod constants;
mod evaluator;
mod fused;
mod graphs;
mod image_size;
mod interface;
mod keras;
mod kind;
mod masks;
mod merged;
mod mode;
mod moments;
mod names;
mod nested;
mod patch;
mod provenance;
mod quantized;
mod recentring;
mod repaired;
mod shapes;
mod sklearn;
mod tables;
mod tied;
mod undo;

pub use adapters::is_adapter;
pub use batchnorm::{FoldedNorms, Search};
pub use image_size::with_input_shape;
pub use interface::Adapted;
pub use kind::{Repair, RepairKind};
pub use mode::switch_off;
use onnxfit_error::Result;
pub use quantized::Quantized;
pub use recentring::recentred;
pub use repaired::Repaired;
pub use tables::fixed_tensors;
pub use undo::Undo;
