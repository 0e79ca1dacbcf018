//! How a data set's samples become a model's inputs.

use std::sync::Arc;

use onnxfit_data::sampler::BucketByLength;
use onnxfit_data::{Column, ColumnKind, Encoding, Features, ImagePipeline, Input, LoaderOptions, Target};
use onnxfit_tensor::DType;

use super::pooling::{self, Pooling};
use super::text::{self, Text};
use super::{images, table};
use crate::{Error, Job, Metadata, Network, Purpose, Result};

/// Texts are sorted by length within this many batches, which leaves little padding and a well-mixed order.
const BUCKETED_BATCHES: usize = 64;

/// What is done to images, texts or a table's rows. Arrays go in as they are.
#[derive(Clone, Default)]
pub struct Preprocessing {
    /// For images.
    pub image: Option<ImagePipeline>,
    /// For texts.
    pub text: Option<Text>,
    /// For a table.
    pub(crate) features: Option<Arc<Features>>,
    /// How the model's makers pool its tokens. With none, it is by their mean.
    pub(crate) pooling: Vec<Pooling>,
}

impl Preprocessing {
    /// Also gives the network, made to take any image size that the options ask for.
    pub(crate) fn new(job: &Job) -> Result<(Self, Network)> {
        let (network, stored, request) = (&job.opened.network, job.opened.stored.as_ref(), job.request);
        // Training can measure the scale, and learns whichever it takes.
        let is_used_as_is = job.purpose != Purpose::Train;
        let guesses_scale =
            is_used_as_is && request.normalize.is_none() && request.mean.is_none() && request.std.is_none();
        let takes_floats = network.model().inputs().iter().all(|input| input.dtype.is_some_and(DType::is_float));
        let is_raw = |array: &Column| {
            is_used_as_is && takes_floats && matches!(array.kind, ColumnKind::Array { dtype: DType::U8, .. })
        };
        match &job.description().input {
            Input::Text { .. } | Input::Texts { .. } => {
                let text = Some(text::open(job)?);
                Ok((Self { text, pooling: pooling::own_pooling(job)?, ..Self::default() }, network.clone()))
            }
            Input::Images { .. } if stored.is_some_and(|stored| stored.image.is_none()) && guesses_scale => {
                Err(Error::input(format!(
                    "{} was trained on arrays, so it does not say how image files become its input; give \
                     --normalize, or --mean and --std",
                    job.model_name()
                )))
            }
            Input::Arrays { arrays }
                if stored.is_some_and(|stored| stored.image.is_some()) && arrays.iter().any(is_raw) =>
            {
                Err(Error::input(format!(
                    "{} holds bytes, but {} was trained on image files; give such files, or floats that are prepared as \
                     its metadata says",
                    job.path,
                    job.model_name()
                )))
            }
            Input::Images { size, .. } => {
                let stored = stored.and_then(|stored| stored.image.as_ref());
                let pipeline = images::pipeline(network, stored, request, *size, job.is_trained)?;
                let network = match request.image_size {
                    Some(_) => {
                        network.with_model(onnxfit_repair::with_input_shape(network.model(), &pipeline.shape())?)?
                    }
                    None => network.clone(),
                };
                Ok((Self::of_images(pipeline), network))
            }
            Input::Features { .. } => {
                let (features, network) = table::fit(job)?;
                Ok((Self { features: features.map(Arc::new), ..Self::default() }, network))
            }
            _ => Ok((Self::default(), network.clone())),
        }
    }

    /// For images alone.
    pub fn of_images(pipeline: ImagePipeline) -> Self {
        Self { image: Some(pipeline), ..Self::default() }
    }

    /// For texts alone.
    pub fn of_text(text: Text) -> Self {
        Self { text: Some(text), ..Self::default() }
    }

    /// The fields that the loader reads: the input, and then targets in this form.
    pub fn encoding(&self, target: Target) -> Encoding {
        let encoding = Encoding::new(target).images(self.image.clone()).features(self.features.clone());
        self.text.iter().fold(encoding, |encoding, text| encoding.text(text.encoder.clone()))
    }

    /// Puts texts of similar length into one batch.
    pub fn bucketed(&self, order: LoaderOptions) -> LoaderOptions {
        if self.text.is_some() { order.policy(BucketByLength::new(BUCKETED_BATCHES)) } else { order }
    }

    /// What a resume must find unchanged, though no option spells it out. Run folders store a checksum of this text.
    pub fn fingerprint(&self, metadata: &Metadata) -> String {
        let image = self.image.as_ref().map(|image| (image.crop_fraction, image.scaled, image.filter));
        let tokenizer = self.text.as_ref().map(|text| &text.pipeline.tokenizer);
        let pooling = Vec::from_iter(self.pooling.iter().map(|&pooling| pooling as u8));
        serde_json::json!([metadata.labels, image, tokenizer, pooling]).to_string()
    }

    pub(crate) fn pad_id(&self) -> Option<u32> {
        self.text.as_ref().map(|text| text.pad_id)
    }
}
