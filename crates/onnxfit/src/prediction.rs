//! A model's answers for samples that have no targets.

use std::fs;
use std::mem::discriminant;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onnxfit_data::{Image, Loader, Location, OpenOptions, PICTURE_SUFFIX};
use onnxfit_tasks::Answer;
use serde::Serialize;

use crate::paths::{OutputNames, check_order};
use crate::predictor::{Fitted, Loaded};
use crate::{Data, Error, EvalOptions, Predictor, Result};

/// What a model makes of one sample.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The sample's file, and its row if the file holds several.
    pub input: String,
    /// The model's answer.
    #[serde(flatten)]
    pub answer: Answer,
    /// The vector that the model makes of the sample before its head, if [asked for](Predictions::embeddings).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Vec<f32>>,
}

impl Prediction {
    /// The sample's image with the detections drawn on it. Only a detector's answer has one, and it needs the
    /// image to be a file of its own on this machine.
    pub fn draw(&self) -> Result<Option<Image>> {
        if !self.answer.is_drawn() {
            return Ok(None);
        }
        Ok(self.answer.draw(&Image::read(&self.input)?))
    }
}

/// The predictions for some inputs, in order. They are computed as they are asked for, and end at the first error.
#[must_use]
pub struct Predictions {
    loaded: Arc<Loaded>,
    inputs: std::vec::IntoIter<Location>,
    loaders: std::vec::IntoIter<Loader>,
    fitted: Option<Fitted>,
    min_score: f64,
    top_k: Option<usize>,
    with_embeddings: bool,
    ready: std::vec::IntoIter<Prediction>,
    /// Where masks and images are written, and the names that they have taken.
    pictures: Option<(PathBuf, OutputNames)>,
}

/// A model's predictions for every sample of each input: an image, a table, arrays, a folder or a glob.
pub fn predict(
    model: impl AsRef<Path>,
    inputs: impl IntoIterator<Item = impl Into<Data>>,
    options: &EvalOptions,
) -> Result<Predictions> {
    let inputs = Vec::from_iter(inputs.into_iter().map(Into::into));
    inputs.iter().try_for_each(|input: &Data| check_order(model.as_ref(), &input.0))?;
    Ok(Predictor::load(model, options)?.predict(inputs))
}

impl Predictions {
    pub(crate) fn new(loaded: Arc<Loaded>, inputs: Vec<Location>) -> Self {
        let (inputs, min_score) = (inputs.into_iter(), Answer::SHOWN_SCORE);
        let (loaders, fitted, top_k, with_embeddings, ready, pictures) = Default::default();
        Self { loaded, inputs, loaders, fitted, min_score, top_k, with_embeddings, ready, pictures }
    }

    /// Adds to each prediction the vector that the model makes of the sample before its head.
    pub fn embeddings(mut self) -> Self {
        self.with_embeddings = true;
        self
    }

    /// Leaves out detections with a lower score than this. The default is 0.25.
    pub fn min_score(mut self, min_score: f64) -> Self {
        self.min_score = min_score;
        self
    }

    /// Has each answer list its `count` likeliest classes, or all if there are fewer. For a model that gives no class
    /// for a sample, the first prediction is then an error.
    pub fn top_k(mut self, count: usize) -> Self {
        self.top_k = Some(count);
        self
    }

    /// Writes each mask or image that the model makes into this folder, as `<name>.predicted.png`. The answer then has
    /// its path.
    pub fn out(mut self, folder: impl Into<PathBuf>) -> Self {
        self.pictures = Some((folder.into(), OutputNames::default()));
        self
    }

    fn write_picture(&mut self, Prediction { input, answer, .. }: &mut Prediction) -> Result<()> {
        let Some(((folder, names), png)) = self.pictures.as_mut().zip(answer.png()) else { return Ok(()) };
        let path = folder.join(names.next(input) + PICTURE_SUFFIX);
        fs::create_dir_all(&*folder)
            .and_then(|()| fs::write(&path, png))
            .map_err(|error| Error::write(&path, error))?;
        answer.set_path(path.to_string_lossy().into());
        Ok(())
    }

    fn open(&mut self, input: &Location) -> Result<()> {
        let Loaded { opened, request, .. } = &*self.loaded;
        let opened = self.fitted.as_ref().map_or(opened, |fitted| &fitted.opened);
        let data = opened.data(input, request, OpenOptions::new().unlabelled(), true).map_err(|error| {
            let reads_text = opened.stored.as_ref().is_some_and(|stored| stored.text.is_some());
            if reads_text && input.is_stored() && input.extension().is_none() && !input.exists() {
                return Error::input(format!(
                    "{error}; texts are read from a table, or from the lines of a .txt file, and Python gives them as \
                     {{\"text\": [...]}}"
                ));
            }
            error
        })?;
        let (description, mut loaders) = (data.description(), Vec::new());
        self.fitted.take_if(|fitted| discriminant(&fitted.input) != discriminant(&description.input));
        for part in description.splits.keys().filter_map(|&split| data.part(split)).filter(|part| !part.is_empty()) {
            let fitted = self.fitted.take().map_or_else(|| self.loaded.fit(&data, input, part), Ok)?;
            let fitted = self.fitted.insert(fitted);
            let order = request.loader(fitted.batch_size);
            // There is nothing to read ahead of a lone batch, and threads take longer to start than it takes.
            let order = if part.len() <= fitted.batch_size as u64 { order.threads(0) } else { order };
            loaders.push(Loader::new(part.reader(&fitted.encoding)?, order)?);
        }
        self.loaders = loaders.into_iter();
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Prediction>> {
        loop {
            if let Some(mut prediction) = self.ready.next() {
                self.write_picture(&mut prediction)?;
                return Ok(Some(prediction));
            }
            let Some((loader, fitted)) = self.loaders.as_mut_slice().first_mut().zip(self.fitted.as_mut()) else {
                let Some(input) = self.inputs.next() else { return Ok(None) };
                // The loader refuses data in which every sample is bad, as a lone image's file would be.
                let may_skip =
                    self.loaded.request.skips_bad_samples && (self.fitted.is_some() || self.inputs.len() > 0);
                let is_image = input.is_stored() && input.is_file() && onnxfit_data::is_image_name(&input.to_string());
                match (may_skip && is_image).then(|| Image::read(&*input)) {
                    Some(Err(error)) if error.is_bad_input() => tracing::warn!("skipped {error}"),
                    _ => self.open(&input)?,
                }
                continue;
            };
            let Some(batch) = loader.next_batch()? else {
                self.loaders.next();
                continue;
            };
            let answers = fitted.answers(&batch, self.min_score, self.top_k)?.into_iter().enumerate();
            let embeddings = self.with_embeddings.then(|| fitted.embeddings(&batch)).transpose()?;
            let mut embeddings = embeddings.into_iter().flatten();
            let rows = answers.map(|(sample, answer)| Prediction {
                input: batch.origin(sample).to_string(),
                answer,
                embedding: embeddings.next(),
            });
            self.ready = Vec::from_iter(rows).into_iter();
        }
    }
}

impl Iterator for Predictions {
    type Item = Result<Prediction>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().inspect_err(|_| (self.inputs, self.loaders) = Default::default()).transpose()
    }
}

impl Drop for Predictions {
    fn drop(&mut self) {
        self.fitted.take().into_iter().for_each(|fitted| self.loaded.keep(fitted));
    }
}
