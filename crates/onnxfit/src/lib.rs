//! onnxfit trains ONNX models: a model file and a data set go in, a better model file comes out.
//!
//! [`train`], [`evaluate`], [`predict`], [`inspect`] and [`run`] do what the commands of those names do.
//!
//! ```no_run
//! use onnxfit::{EvalOptions, TrainOptions};
//!
//! let outcome = onnxfit::train("model.onnx", "photos", TrainOptions::new().epochs(5).out("runs/photos"))?;
//! if let Some(best) = outcome.best_model {
//!     println!("{}", onnxfit::evaluate(best, "more-photos", &EvalOptions::new())?);
//! }
//! # Ok::<(), onnxfit::Error>(())
//! ```
//!
//! [`Training`] adds hooks to a run. Underneath, [`runner`] is the training loop, for any kind of model, and
//! [`session`] builds and runs graphs.

#![forbid(unsafe_code)]

// The commands use only what is public, and say so by its public name.
extern crate self as onnxfit;

#[doc(hidden)]
pub mod commands;
mod detection;
mod error;
mod facts;
mod images;
mod inference;
mod inspection;
mod memory;
mod opening;
mod options;
mod running;
pub mod session;
mod text;
mod training;

pub use error::{Error, Result};
pub use inference::{Prediction, Predictions, evaluate, evaluate_with_results, predict};
pub use inspection::{Inspection, ModelSummary, inspect};
#[doc(inline)]
pub use onnxfit_coco as coco;
#[doc(inline)]
pub use onnxfit_data as data;
pub use onnxfit_data::{Channels, Layout, Normalize, OnBadSample, Resize};
pub use onnxfit_repair::RepairKind;
pub use onnxfit_runtime::Precision;
pub use onnxfit_tasks::detect::Detection;
pub use onnxfit_tasks::{Answer, HeadChoice, ModelLearner, Task};
pub use onnxfit_tensor::{DType, Element, Tensor, TensorError, TensorType, bf16, f16};
pub use onnxfit_train::{Metrics, Parallel, Schedule};
pub use options::{Augmentation, BatchNorm, EvalOptions, ImageSize, OptimizerKind, TrainOptions};
pub use running::{LoadedModel, run};
pub use training::{Outcome, Training, train};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

/// The training loop, with its hooks and its background evaluation, for any kind of model.
///
/// A model takes part by implementing [`Learner`](runner::Learner). [`Runner::standard`](runner::Runner::standard) sets
/// up the usual run, and [`Runner::parallel`](runner::Runner::parallel) the same on many workers.
pub mod runner {
    pub use onnxfit_train::{
        AsyncEvaluator, Best, BoxError, Cancellation, ConfusionMatrix, Context, Details, Error, Evaluation,
        EvaluatorError, Goal, Hook, HookRegistry, Interrupt, Launcher, Learner, LossReport, MainWorkerOnly, Metrics,
        Mistake, OnResume, Outcome, Parallel, Pool, Progress, Replica, Result, RunFolder, RunOptions, Runner, Schedule,
        Score, Settings, SharedFloats, Snapshot, Statistics, Step, StopReason, Tensors, Timing, WorkerOptions, Workers,
        hooks,
    };
}
