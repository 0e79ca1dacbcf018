//! The options as tasks read them, with the device and the loaders that they call for.

use std::path::PathBuf;
use std::sync::Arc;

use onnxfit_data::{LoaderOptions, OnBadSample, TextFormat};
use onnxfit_runtime::SessionOptions;
use onnxfit_tasks::shared::facts::labels_in_config;
use onnxfit_tasks::{Adapted, ClassWeights, Edition, HeadChoice, Request};

use super::{EvalOptions, TrainOptions};
use crate::Result;
use crate::device::{Device, cores};

const INFERENCE_BATCH_SIZE: usize = 64;

impl TrainOptions {
    /// For training. This starts the device that serves the whole command.
    pub(crate) fn request(&self) -> Result<Request> {
        let is_tuned = self.optimizer.is_none() && self.common.edition >= Edition::Third;
        Ok(Request {
            head: self.general().head,
            seed: self.general().seed,
            class_weights: self.class_weights.unwrap_or(if is_tuned { ClassWeights::Auto } else { ClassWeights::None }),
            group: self.group.clone(),
            time: self.time.clone(),
            ..self.common.request()?
        })
    }
}

impl EvalOptions {
    /// For using a model as it is. This starts the device that serves the whole command.
    pub(crate) fn request(&self) -> Result<Request> {
        let (given, for_loaders) = (self.clone(), self.clone());
        let device = self.session()?;
        let cpu = || Device::Cpu.open(self.threads, device.device().memory().clone(), self.usage);
        Ok(Request {
            labels: self.read_labels()?,
            format: self.text_format()?,
            session: if device.device().is_host() { device.clone() } else { cpu()? },
            device,
            loader: Arc::new(move |batch_size| for_loaders.loader(batch_size)),
            task: given.task,
            output: given.output,
            loss_output: given.loss_output,
            images: given.images,
            target: given.target,
            columns: given.columns,
            text: given.text,
            tokenizer: given.tokenizer,
            max_length: given.max_length,
            max_new_tokens: given.max_new_tokens,
            image_size: given.image_size,
            resize: given.resize,
            normalize: given.normalize,
            mean: given.mean,
            std: given.std,
            channels: given.channels,
            layout: given.layout,
            edition: given.edition,
            no_repair: given.no_repair.unwrap_or_default(),
            skips_bad_samples: given.on_bad_sample == Some(OnBadSample::Skip),
            precision: given.precision.unwrap_or_default(),
            head: HeadChoice::Keep,
            seed: 0,
            class_weights: ClassWeights::None,
            group: None,
            time: None,
            measured: Default::default(),
            keeps_results: false,
            own: self.read_own()?,
        })
    }

    pub(crate) fn text_format(&self) -> Result<TextFormat> {
        let Self { encoding, delimiter, decimal, no_header, .. } = self;
        Ok(TextFormat::new(encoding.as_deref(), delimiter.as_deref(), decimal.as_deref(), *no_header == Some(true))?)
    }

    /// Starts a device, in `float32`.
    pub(crate) fn session(&self) -> Result<SessionOptions> {
        self.device.unwrap_or_default().open(self.threads, self.budget(), self.usage)
    }

    /// Batches in the files' order.
    fn loader(&self, batch_size: usize) -> LoaderOptions {
        self.within_limit(LoaderOptions::new(batch_size))
            .shuffle(false)
            .on_bad_sample(self.on_bad_sample.unwrap_or_default())
            .advice("--on-bad-sample skip leaves out such samples")
            .threads(self.loader_threads.unwrap_or(cores().div_ceil(4)))
    }

    pub(crate) fn inference_batch_size(&self, adapted: &Adapted) -> usize {
        self.batch_size.or(adapted.model.batch_size()).unwrap_or(INFERENCE_BATCH_SIZE)
    }

    /// What the file of `--labels` holds.
    pub(crate) fn read_labels(&self) -> Result<Option<Vec<String>>> {
        let format = self.text_format()?;
        let read = |path: &PathBuf| {
            labels_in_config(path)?.map_or_else(|| Ok(onnxfit_data::read_labels_as(path, format)?), Ok)
        };
        self.labels.as_ref().map(read).transpose()
    }
}
