//! What a model is trained for: its head, its loss, its metrics and its answers.
//!
//! Each task is a folder with a [`TaskKind`], which the [`registry`] lists. For a [`Job`], the kind that fits adapts the
//! network and gives a [`TaskModel`]. [`ModelLearner`] trains any such model, and [`Evaluator`] scores and runs it.
#![forbid(unsafe_code)]

mod answer;
pub mod augmentation;
mod classify;
pub mod defaults;
mod detect;
#[cfg(feature = "text")]
mod embed;
mod embedding;
mod evaluator;
#[cfg(feature = "text")]
mod generate;
mod image_to_image;
mod job;
mod keypoints;
mod learner;
mod loss_source;
pub mod measure;
mod metadata;
pub mod metrics;
pub mod own;
pub mod registry;
mod regress;
mod request;
mod segment;
mod semantic;
pub mod shared;
#[cfg(feature = "text")]
mod tag;
mod task;

pub use answer::{Answer, Entity};
pub use detect::Detection;
pub use evaluator::{Evaluator, Inference, LOSSES};
pub use job::{Job, Purpose};
pub use learner::{ModelLearner, ModelSnapshot, TrainConfig};
pub use metadata::Metadata;
use onnxfit_error::{Error, Result};
pub use request::{ClassWeights, Edition, HeadChoice, ImageSize, Measured, Request, with_precision, word_of};
pub use shared::network::Network;
pub use task::{Adapted, Family, Fit, Forward, HeadLoss, JointLoss, Targets, Task, TaskKind, TaskModel, Windowed};
