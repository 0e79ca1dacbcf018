//! onnxfit trains ONNX models: a model file and a data set go in, a better model file comes out.
//!
//! [`train`], [`evaluate`], [`predict`], [`inspect`] and [`run`] do what the commands of those names do. A model is a path
//! or `hf://OWNER/NAME[/FILE]`, and [`train_starter`] needs none.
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
mod device;
mod evaluation;
mod given;
mod inspection;
mod loaded_model;
mod model_files;
mod options;
mod paths;
mod prediction;
mod predictor;
pub mod session;
mod training;

pub use device::{Device, DeviceInfo, devices};
pub use evaluation::{evaluate, evaluate_with_results};
pub use given::{Data, Loss};
pub use inspection::{Inspection, ModelSummary, inspect};
pub use loaded_model::{LoadedModel, run};
pub use onnxfit_data::{Channels, Layout, Normalize, OnBadSample, Resize};
pub use onnxfit_error::{Error, ErrorKind, Result};
pub use onnxfit_repair::RepairKind;
pub use onnxfit_runtime::Precision;
pub use onnxfit_tasks::augmentation::{Augmentation, Transforms};
pub use onnxfit_tasks::defaults::OptimizerKind;
pub use onnxfit_tasks::{Answer, ClassWeights, Detection, Entity, HeadChoice, ImageSize, ModelLearner, Task};
pub use onnxfit_tensor::{DType, Element, Tensor, TensorError, TensorType, bf16, f16};
pub use onnxfit_train::{Goal, Metric, Metrics, Parallel, Schedule};
pub use options::{BatchNorm, EvalOptions, TrainOptions};
pub use prediction::{Prediction, Predictions, predict};
pub use predictor::Predictor;
pub use training::{Outcome, Training, train, train_starter};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

/// The training loop, with its hooks and its background evaluation, for any kind of model.
///
/// A model takes part by implementing [`Learner`](runner::Learner). [`Runner::standard`](runner::Runner::standard) sets
/// up the usual run, and [`Runner::parallel`](runner::Runner::parallel) the same on many workers.
pub mod runner {
    pub use onnxfit_train::{
        AsyncEvaluator, Baseline, Best, BoxError, Cancellation, ConfusionMatrix, Context, Details, Error, Evaluation,
        EvaluatorError, Goal, Hook, HookRegistry, Interrupt, Launcher, Learner, LossReport, MainWorkerOnly, Metrics,
        Mistake, OnResume, Outcome, Parallel, Pool, Progress, Replica, Result, RunFolder, RunOptions, Runner, Schedule,
        Score, Settings, SharedFloats, Snapshot, StartingModel, Statistics, Step, StopReason, Tensors, Timing,
        WorkerOptions, Workers, hooks,
    };
}

/// A chunked data loader that resumes exactly, and readers for the data that people have.
///
/// [`open`](data::open) reads a data set as it lies. A [`Loader`](data::Loader) turns it, or a
/// [`ChunkReader`](data::ChunkReader) of your own, into batches.
pub mod data {
    pub use onnxfit_data::{
        Augment, BOXES, Batch, COUNTS, Channels, Chunk, ChunkReader, Class, Column, ColumnKind, DType, Dataset,
        Description, Encoding, Error, FEATURES, Fault, Filter, Fingerprint, Form, IGNORED, IMAGE, Image, ImagePipeline,
        InMemory, Input, Layout, Loader, LoaderOptions, LoaderState, MASKS, NamedTensors, Normalize, ObjectSummary,
        ObjectTarget, OnBadSample, OpenOptions, Origin, PLACEMENTS, Part, PartReader, Placement, Resize, Result, Rng,
        Rows, Sample, SampleId, Samples, Split, TARGET, Target, TargetKind, TargetSummary, Tensor, TensorType,
        image_column, open, read_labels, read_npz, sampler, text_column, write_npz,
    };
}

/// COCO's average precision and recall, with the very figures of pycocotools.
///
/// An [`Evaluator`](coco::Evaluator) scores [detections](coco::Detection) against a [`Dataset`](coco::Dataset), all at
/// once or image by image.
pub mod coco {
    pub use onnxfit_coco::{
        Annotation, AreaRange, Category, ClassScores, Dataset, Detection, Document, Error, Evaluation, Evaluator,
        Geometry, Id, Image, IouType, MaskError, Matches, Metric, Pair, Params, RangeMatches, Result, Rle,
        Segmentation, Size, Warning, Warnings, box_iou, write_results,
    };
}
