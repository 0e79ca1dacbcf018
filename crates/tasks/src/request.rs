//! What the options say about a model and its data.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use onnxfit_data::{
    Batch, Channels, Encoding, Layout, Loader, LoaderOptions, Location, Normalize, Part, Resize, Target, TextFormat,
};
use onnxfit_repair::RepairKind;
use onnxfit_runtime::{Precision, SessionOptions};
use serde::{Deserialize, Serialize, Serializer};
use tracing::subscriber::NoSubscriber;

use crate::measure::{Levels, Normalisation, Shapes};
use crate::{Error, Result, Task};

/// The options that tasks read, under their own names. `None` leaves a choice to the model and the data.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Request {
    pub task: Option<Task>,
    pub output: Option<String>,
    pub loss_output: Option<String>,
    pub images: Option<Location>,
    /// What the file of `--labels` holds.
    pub labels: Option<Vec<String>>,
    pub target: Option<String>,
    pub columns: Option<Vec<String>>,
    pub text: Option<String>,
    pub format: TextFormat,
    pub tokenizer: Option<PathBuf>,
    pub max_length: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub image_size: Option<ImageSize>,
    pub resize: Option<Resize>,
    pub normalize: Option<Normalize>,
    pub mean: Option<Vec<f64>>,
    pub std: Option<Vec<f64>>,
    pub channels: Option<Channels>,
    pub layout: Option<Layout>,
    pub no_repair: Vec<RepairKind>,
    pub skips_bad_samples: bool,
    pub head: HeadChoice,
    pub seed: u64,
    pub class_weights: ClassWeights,
    pub group: Option<String>,
    pub time: Option<String>,
    pub measured: Measured,
    /// Whether what is scored will be written to a file.
    pub keeps_results: bool,
    pub own: crate::own::Own,
    pub edition: Edition,
    /// The CPU, for looking into the model. So what is found there, and repaired, is the same for any device.
    pub session: SessionOptions,
    /// The run's device, in `float32`: for measurements on the data, and for scores.
    pub device: SessionOptions,
    pub precision: Precision,
    /// Gives a loader's options for batches of a size, in the files' order.
    pub loader: Arc<dyn Fn(usize) -> LoaderOptions + Send + Sync>,
}

/// What a training run has measured on its images. It settles what options and the model's own facts leave open.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Measured {
    pub shapes: Shapes,
    pub levels: Option<Levels>,
    pub normalisation: Option<Normalisation>,
}

impl Request {
    /// For the work that the user asked for, in the precision that was asked for.
    pub fn main_session(&self) -> SessionOptions {
        with_precision(self.device.clone(), self.precision)
    }

    /// Batches in the files' order.
    pub fn loader(&self, batch_size: usize) -> LoaderOptions {
        (self.loader)(batch_size)
    }

    /// The repairs that the user turned off, and those that the run's edition did not have.
    pub fn repairs_left_out(&self) -> Vec<RepairKind> {
        let later = RepairKind::SINCE_SECOND_EDITION.iter().filter(|_| self.edition == Edition::First);
        self.no_repair.iter().chain(later).copied().collect()
    }

    /// Finds unknown and missing labels before any work is done, unless they are to be skipped.
    pub fn check_targets(&self, part: &Part, target: &Target) -> Result<()> {
        match (!self.skips_bad_samples).then(|| part.check_targets(target)) {
            Some(Err(error)) => Err(self.loader(1).advised(error).into()),
            _ => Ok(()),
        }
    }

    /// The first samples, at most `count` of them.
    pub fn sample(&self, part: &Part, encoding: &Encoding, count: usize) -> Result<Batch> {
        // Skipped samples are reported when the data is read in earnest, unless it never will be.
        self.probe(part, encoding, count).or_else(|_| self.first_batch(part, encoding, count))
    }

    /// As [`Self::sample`], but silent even if it fails: for a look at the data that the work does not depend on.
    pub(crate) fn probe(&self, part: &Part, encoding: &Encoding, count: usize) -> Result<Batch> {
        tracing::subscriber::with_default(NoSubscriber::default(), || self.first_batch(part, encoding, count))
    }

    fn first_batch(&self, part: &Part, encoding: &Encoding, count: usize) -> Result<Batch> {
        let mut loader = Loader::new(part.reader(encoding)?, self.loader(count).threads(0).cache_size(0))?;
        loader.next_batch()?.ok_or_else(|| Error::input(format!("none of the {part:?} can be used")))
    }
}

/// Sets a precision, with a warning if the device does not have it.
pub fn with_precision(options: SessionOptions, wanted: Precision) -> SessionOptions {
    if options.device().has(wanted) {
        return options.precision(wanted);
    }
    tracing::warn!("the precision bf16 needs AVX-512 BF16, which this device lacks, so f32 is used");
    options
}

/// The rules by which a run reads its model and chooses what no option says.
///
/// A checkpoint holds weights, and a resume builds the rest of the run again. So when a release changes a repair, a head
/// or a default that `config.toml` does not spell out, it does so for a new edition, and older runs keep theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edition {
    /// That of the first release.
    First = 1,
    /// It reads what came with a model, and a table's categories.
    Second = 2,
    /// Today's. It measures its defaults on the data, and keeps copies of a sample on one side of its split.
    #[default]
    Third = 3,
}

/// Whether a model's last layer is replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HeadChoice {
    /// Only if the data's classes, or its number of targets, are not the model's.
    #[default]
    Auto,
    /// Always.
    New,
    /// Never.
    Keep,
}

/// How much each class counts in a classifier's loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClassWeights {
    /// Balanced if some class is rare, and else none.
    #[default]
    Auto,
    /// Every class counts the same, however few samples it has.
    Balanced,
    /// Every sample counts the same.
    None,
}

/// An image's height and width in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSize {
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) is_one_side: bool,
}

impl ImageSize {
    /// A size of this many rows and columns.
    pub fn new(height: usize, width: usize) -> Self {
        Self { height, width, is_one_side: false }
    }

    /// One number: both sides for classes and numbers, and the longer side for boxes and masks.
    pub fn side(side: usize) -> Self {
        Self { height: side, width: side, is_one_side: true }
    }
}

impl FromStr for ImageSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |side: &str| side.trim().parse().map_err(|_| "expected a size such as 224 or 192x256");
        match text.split_once(['x', 'X', '×']) {
            Some((height, width)) => Ok(Self::new(side(height)?, side(width)?)),
            None => side(text).map(Self::side),
        }
    }
}

impl Serialize for ImageSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_one_side {
            return self.height.serialize(serializer);
        }
        serializer.collect_str(&format_args!("{}x{}", self.height, self.width))
    }
}

/// How an enum's variant is spelt in options.
pub fn word_of(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
