//! The IR, autodiff and reference interpreter of onnxfit.
//!
//! A [`Builder`] traces a model into a [`Graph`] of primitives with fixed shapes. [`gradients`] and an [`Optimizer`]
//! add a training step to it as more nodes, [`optimize`] tidies it, and a back end such as [`mod@reference`] runs it.
//!
//! ```
//! use onnxfit_graph::reference::{self, Tensors};
//! use onnxfit_graph::{Builder, gradients};
//! use onnxfit_tensor::Tensor;
//!
//! let data = Tensor::vector(vec![1.0f32, -3.0]);
//! let b = Builder::new();
//! let x = b.input("x", data.ty())?;
//! let loss = b.sum_all(b.square(x)?)?;
//! b.output("dx", gradients(&b, loss, &[x])?[0].unwrap())?;
//!
//! let results = reference::run(&b.finish(), &Tensors::from([("x".into(), data)]), &Tensors::new())?;
//! assert_eq!(results.outputs["dx"].to_vec::<f32>(), [2.0, -6.0]);
//! # Ok::<(), onnxfit_graph::Error>(())
//! ```

#![forbid(unsafe_code)]

mod activation;
mod autodiff;
mod budget;
mod builder;
mod error;
mod fusion;
mod graph;
mod normalization;
mod ops;
mod optimizer;
mod passes;
mod pattern;
pub mod reference;
mod rewrite;

pub use activation::SpelledOutActivation;
pub use autodiff::{gradients, unfused_gradients};
pub use builder::{BatchNormUpdate, Builder, RunningStatistics};
pub use error::{Error, Problem, Result};
pub use fusion::decompose;
pub use graph::{Graph, Node, Value};
pub use normalization::SpelledOutNorm;
pub use ops::check::{MAX_RANK, MAX_TENSOR_BYTES};
pub use ops::{
    Attention, Binary, Compare, ConvGeometry, Extreme, HostFunction, IGNORED_TARGET, Op, RandomStream, Reduce, RoiGrid,
    Scatter, Unary, UpdateRule, Window, hyper,
};
pub use optimizer::{Optimizer, clip_factor, clip_grad_norm, skip_unless_finite};
pub use passes::{Pass, optimize, verify};
pub use rewrite::{copy_node, rewrite};
