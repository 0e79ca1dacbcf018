//! What a model is trained for: its head, its loss, its metrics and its predictions.
//!
//! A [`Network`] is a model seen through the output that is scored, and a [`Criterion`] compares that output with
//! targets. [`ModelLearner`] joins the two for the training loop, and [`Scorer`] for evaluation and prediction.
//! [`detect`] does the same for boxes and masks. Underneath, a [`Trainer`] takes optimizer steps on any loss that a builder can express.

#![forbid(unsafe_code)]

pub mod class_list;
mod criterion;
pub mod detect;
mod error;
mod feed;
mod head;
mod hidden;
mod imprint;
mod input_scaling;
mod labels;
mod learner;
mod maturity;
mod metadata;
mod network;
mod objective;
mod parallel;
mod pooling;
mod prediction;
mod scaling;
mod scorer;
mod state;
mod stats;
mod supervision;
mod text;
mod trainer;
pub mod ultralytics;

pub use criterion::{Criterion, Task};
pub use error::{Error, Result};
pub use imprint::imprint;
pub use input_scaling::InputScaling;
pub use labels::respelt;
pub use learner::{Lesson, ModelLearner, ModelSnapshot};
pub use maturity::looks_trained;
pub use metadata::Metadata;
pub use network::{Network, Scored};
pub use objective::{HeadChoice, Objective, Request};
pub use pooling::Pooling;
pub use prediction::Answer;
pub use scaling::{Moments, Scaling};
pub use scorer::Scorer;
pub use stats::Stats;
pub use text::{TextPipeline, Tokenizer, TokenizerSettings};
pub use trainer::Trainer;
