//! Opening a model and its data, for any command.

mod columns;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onnxfit_data::sampler::BucketByLength;
use onnxfit_data::{
    Batch, Dataset, Encoding, ImagePipeline, Input, Loader, LoaderOptions, Location, OnBadSample, Part, Target,
};
use onnxfit_onnx::Model;
use onnxfit_repair::{Adapted, Repair, RepairKind, Repaired, Undo};
use onnxfit_runtime::{Precision, SessionOptions};
use onnxfit_tasks::detect::{Form, without_decoding};
use onnxfit_tasks::{Criterion, HeadChoice, Metadata, Network, Pooling, Request, Scored, Tokenizer};
use onnxfit_tensor::Tensor;

use crate::options::Edition;
use crate::{Error, EvalOptions, Result, facts, images, text};

/// Texts are sorted by length within this many batches, which leaves little padding and a well-mixed order.
const BUCKETED_BATCHES: usize = 64;

/// How a data set's samples become a model's inputs.
#[derive(Clone, Default)]
pub(crate) struct Preprocessing {
    pub image: Option<ImagePipeline>,
    pub text: Option<Arc<Tokenizer>>,
    pub pooling: Vec<Pooling>,
}

impl Preprocessing {
    pub fn encoding(&self, target: Target) -> Encoding {
        let encoding = Encoding::new(target).images(self.image.clone());
        self.text.iter().fold(encoding, |encoding, tokenizer| encoding.text(tokenizer.clone()))
    }

    /// Puts texts of similar length into one batch.
    pub fn bucketed(&self, order: LoaderOptions) -> LoaderOptions {
        if self.text.is_some() { order.policy(BucketByLength::new(BUCKETED_BATCHES)) } else { order }
    }

    pub fn request(&self, opened: &Opened, options: &EvalOptions, head: HeadChoice, seed: u64) -> Result<Request> {
        let pad_id = self.text.as_ref().map(|tokenizer| tokenizer.pad_id());
        Ok(Request { pad_id, pooling: self.pooling.clone(), ..opened.request(options, head, seed)? })
    }
}

/// A model as the commands use it.
pub(crate) struct Opened {
    pub network: Network,
    /// What onnxfit recorded when it saved the model.
    pub stored: Option<Metadata>,
    pub repairs: Vec<Repair>,
    /// The tensors that look like tables or masks, each with the reason.
    pub fixed: BTreeMap<String, String>,
    /// Readable names for anonymous weights.
    pub aliases: BTreeMap<String, String>,
    pub undo: Undo,
    /// The model as it came.
    original: Model,
    is_for_training: bool,
}

pub(crate) fn is_model_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

/// Only data can be remote. Anywhere else, a URL would be taken for a path, and its credentials for a file's name.
pub(crate) fn refuse_url(what: &str, path: &Path) -> Result<()> {
    match Location::from(path) {
        url if url.is_url() => Err(Error::input(format!("{what} must be on this machine, not at {url}"))),
        _ => Ok(()),
    }
}

pub(crate) fn check_order(model: &Path, data: &Path) -> Result<()> {
    if is_model_name(data) && !is_model_name(model) {
        let model = Location::from(model);
        return Err(Error::input(format!("the model comes first: swap {model} and {}", data.display())));
    }
    refuse_url("the model", model)
}

pub(crate) fn refuse_overwriting(option: &str, output: &Path, inputs: &[&Path]) -> Result<()> {
    refuse_url(option, output)?;
    let is_output = |input: &&Path| input.canonicalize().is_ok_and(|input| output.canonicalize().ok() == Some(input));
    if inputs.iter().any(is_output) {
        return Err(Error::input(format!("{option} {} would overwrite an input", output.display())));
    }
    Ok(())
}

impl Opened {
    pub fn for_training(model: &Model, options: &EvalOptions) -> Result<Self> {
        Self::new(model, true, &[], options)
    }

    pub fn for_inference(model: &Model, options: &EvalOptions) -> Result<Self> {
        Self::new(model, false, &[], options)
    }

    /// `sample` is a batch of the data, or empty.
    fn new(
        original: &Model,
        is_for_training: bool,
        sample: &[(String, Tensor)],
        options: &EvalOptions,
    ) -> Result<Self> {
        let (stored, form, session) = (Metadata::read(original)?, Form::of(original), options.session());
        let mut skipped = options.repairs_left_out();
        // A detector's outputs are read by their form, and one that chooses its own detections takes one image at a time.
        if form.is_some() {
            skipped.extend([RepairKind::Axes, RepairKind::Softmax]);
        }
        if form == Some(Form::Finished) && !is_for_training {
            skipped.push(RepairKind::Batch);
        }
        // A loss mixes samples, whichever axis they lie along.
        if options.loss_output.is_some() || stored.as_ref().is_some_and(|stored| stored.criterion == Criterion::Own) {
            skipped.push(RepairKind::Axes);
        }
        let repair = if is_for_training { Repaired::new } else { Repaired::for_inference };
        let adapted = Adapted::new(&without_decoding(original)?, sample, &skipped, &session)?;
        let Repaired { model, repairs, fixed, aliases, undo, .. } =
            adapted.then(|model, skipped| repair(model, skipped, &session))?;
        let is_current = |stored: &&Metadata| model.outputs().iter().any(|output| output.name == stored.output);
        let scored = match (&options.loss_output, &options.output, stored.as_ref().filter(is_current)) {
            (Some(loss), ..) => Scored::Loss(loss.clone()),
            (_, Some(output), _) => Scored::Output(output.clone()),
            (.., Some(stored)) if stored.criterion == Criterion::Own => Scored::Loss(stored.output.clone()),
            (.., Some(stored)) => Scored::Output(stored.output.clone()),
            _ => Scored::FirstOutput,
        };
        let (network, original) =
            (Network::new(model, &scored)?.of_first_edition(options.edition == Edition::First), original.clone());
        Ok(Self { network, stored, repairs, fixed, aliases, undo, original, is_for_training })
    }

    /// Takes from the data what a graph leaves open: the values of its scalar inputs, and whether it takes a batch.
    pub fn learn_from(&mut self, data: &Dataset, options: &EvalOptions) -> Result<()> {
        let description = data.description();
        let part = description.splits.keys().find_map(|&split| data.part(split));
        let has_numbers = matches!(description.input, Input::Arrays { .. } | Input::Features { .. });
        // A bad sample is reported when the data is read in earnest.
        let first =
            part.filter(|_| has_numbers).and_then(|part| options.sample(part, &Encoding::new(Target::None), 1).ok());
        let sample = first.map_or(Vec::new(), Batch::into_tensors);
        if Adapted::learns_from(&self.original, &sample) {
            *self = Self::new(&self.original, self.is_for_training, &sample, options)?;
        }
        for name in self.network.state_inputs().iter().filter(|&name| sample.iter().all(|(own, _)| own != name)) {
            tracing::info!("state: the data has no `{name}`, so it is zeros at the start of each sample");
        }
        Ok(())
    }

    /// What the options ask for, and what came with the model about its classes.
    pub fn request(&self, options: &EvalOptions, head: HeadChoice, seed: u64) -> Result<Request> {
        let own_labels = if self.stored.is_none() { facts::labels(&self.original, options.edition)? } else { None };
        let (labels, trusts_output) = (options.read_labels()?, options.edition == Edition::First);
        Ok(Request { task: options.task, head, labels, seed, own_labels, trusts_output, ..Request::default() })
    }

    /// The stored metadata, if it is about the output that is scored now.
    pub fn stored_objective(&self) -> Option<&Metadata> {
        self.stored.as_ref().filter(|stored| stored.output == self.network.output())
    }

    /// How the data becomes the model's input. The model is made to take an image size that the options ask for.
    pub fn preprocessing(&mut self, data: &Dataset, options: &EvalOptions, is_trained: bool) -> Result<Preprocessing> {
        if let Input::Text { column } = &data.description().input {
            let stored = self.stored.as_ref().and_then(|stored| stored.text.as_ref());
            let tokenizer = text::tokenizer(&self.network, stored, options, column)?;
            let pooling = if stored.is_none() && options.edition > Edition::First {
                facts::pooling(&self.original)?
            } else {
                None
            };
            let pooling = pooling.inspect(|(_, source)| tracing::info!("pooling: from {source}")).unwrap_or_default().0;
            return Ok(Preprocessing { image: None, text: Some(tokenizer.into()), pooling });
        }
        let Input::Images { size, .. } = data.description().input else { return Ok(Preprocessing::default()) };
        let stored = self.stored.as_ref().and_then(|stored| stored.image.as_ref());
        let pipeline = images::pipeline(&self.network, stored, options, size, is_trained)?;
        if options.image_size.is_some() {
            let resized = onnxfit_repair::with_input_shape(self.network.model(), &pipeline.shape())?;
            self.network = self.network.with_model(resized)?;
        }
        Ok(Preprocessing { image: Some(pipeline), ..Preprocessing::default() })
    }
}

/// The precision that can be had here, with a warning if it is not the wanted one.
pub(crate) fn available(wanted: Precision) -> Precision {
    if wanted.is_available() {
        return wanted;
    }
    tracing::warn!("the precision bf16 needs AVX-512 BF16, which is not available here, so f32 is used");
    Precision::F32
}

impl EvalOptions {
    /// For the work that the user asked for, in the precision that was asked for.
    pub(crate) fn main_session(&self) -> SessionOptions {
        self.session().precision(available(self.precision.unwrap_or_default()))
    }

    /// For checks and measurements, in `float32`.
    pub(crate) fn session(&self) -> SessionOptions {
        self.threads.into_iter().fold(SessionOptions::default().memory(self.budget()), SessionOptions::threads)
    }

    pub(crate) fn skipped_repairs(&self) -> &[RepairKind] {
        self.no_repair.as_deref().unwrap_or_default()
    }

    /// Batches in the files' order.
    pub(crate) fn loader(&self, batch_size: usize) -> LoaderOptions {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.within_limit(LoaderOptions::new(batch_size))
            .shuffle(false)
            .on_bad_sample(self.on_bad_sample.unwrap_or_default())
            .threads(self.loader_threads.unwrap_or(cores.div_ceil(4)))
    }

    /// What the file of `--labels` holds.
    pub(crate) fn read_labels(&self) -> Result<Option<Vec<String>>> {
        let read =
            |path: &PathBuf| facts::labels_in_config(path)?.map_or_else(|| Ok(onnxfit_data::read_labels(path)?), Ok);
        self.labels.as_ref().map(read).transpose()
    }

    /// Finds unknown and missing labels before any work is done, unless they are to be skipped.
    pub(crate) fn check_targets(&self, part: &Part, target: &Target) -> Result<()> {
        if self.on_bad_sample == Some(OnBadSample::Skip) { Ok(()) } else { Ok(part.check_targets(target)?) }
    }

    /// The first samples, at most `count` of them.
    pub(crate) fn sample(&self, part: &Part, encoding: &Encoding, count: usize) -> Result<Batch> {
        let mut loader = Loader::new(part.reader(encoding)?, self.loader(count).threads(0).cache_size(0))?;
        loader.next_batch()?.ok_or_else(|| Error::input(format!("none of the {part:?} can be used")))
    }
}
