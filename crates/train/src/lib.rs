//! The training loop of onnxfit: hooks, evaluation in the background, checkpoints and the run folder.
//!
//! A model takes part by implementing [`Learner`]. [`Runner::standard`] sets up the usual run from [`RunOptions`];
//! [`Runner::new`] is the bare loop, to which [`Hook`]s are added one by one. A learner that is also a
//! [`Replica`] can train on many [`Workers`]: for a whole run with [`Runner::parallel`], or call by call in a [`Pool`].

#![forbid(unsafe_code)]

mod ema;
mod error;
mod evaluator;
mod hook;
pub mod hooks;
mod interrupt;
mod learner;
mod metrics;
mod options;
mod own_metrics;
mod parallel;
mod registry;
mod report;
mod runner;
mod settings;
mod store;

pub use ema::MovingAverage;
pub use error::{BoxError, Error, Result};
pub use evaluator::{AsyncEvaluator, Cancellation, EvaluatorError};
pub use hook::{Context, Evaluation, Hook, LossReport, MainWorkerOnly, Progress, Score, StopReason, Timing};
pub use hooks::Schedule;
pub use interrupt::Interrupt;
pub use learner::{Learner, Preview, Snapshot, Statistics, Step, Tensors};
pub use metrics::{
    ClassCurve, ClassScores, ClassTable, ConfusionMatrix, Details, Drawing, Goal, Metrics, Mistake, ReliabilityBin,
};
pub use onnxfit_workers::{Launcher, SharedFloats};
pub use options::RunOptions;
pub use own_metrics::{Gathered, Metric};
pub use parallel::{Parallel, Pool, Replica, WorkerOptions, Workers};
pub use registry::HookRegistry;
pub use runner::{Baseline, Best, Outcome, Runner, StartingModel};
pub use settings::{OnResume, Settings};
pub use store::RunFolder;
