//! A model's answers for samples that have no targets.

use std::collections::HashSet;
use std::fs;
use std::mem::{Discriminant, discriminant};
use std::path::{Path, PathBuf};

use onnxfit_data::{Batch, Dataset, Encoding, Image, Input, Loader, Location, OpenOptions, PICTURE_SUFFIX, Part};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Answer, Evaluator, Job, Purpose, Request, Task, registry};
use serde::Serialize;

use crate::paths::check_order;
use crate::{Error, EvalOptions, Result};

/// What a model makes of one sample.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The sample's file, and its row if the file holds several.
    pub input: String,
    /// The model's answer.
    #[serde(flatten)]
    pub answer: Answer,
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
    opened: Opened,
    options: EvalOptions,
    request: Request,
    inputs: std::vec::IntoIter<Location>,
    loaders: std::vec::IntoIter<Loader>,
    predictor: Option<Predictor>,
    min_score: f64,
    top_k: Option<usize>,
    ready: std::vec::IntoIter<Prediction>,
    /// Where masks and images are written, and the names that they have taken.
    pictures: Option<(PathBuf, HashSet<String>)>,
}

/// The model, adapted to one kind of input. The first such input decides its preprocessing.
struct Predictor {
    kind: Discriminant<Input>,
    task: Task,
    encoding: Encoding,
    batch_size: usize,
    evaluator: Evaluator,
}

impl Predictor {
    fn answers(&mut self, batch: &Batch, min_score: f64, top_k: Option<usize>) -> Result<Vec<Answer>> {
        if top_k == Some(0) {
            return Err(Error::input("--top-k must be at least 1"));
        }
        self.evaluator.set_top_k(top_k);
        let answers = self.evaluator.predict(batch, min_score)?;
        if top_k.is_some() && !answers.iter().all(|answer| matches!(answer, Answer::Class { .. })) {
            let task = self.task;
            return Err(Error::input(format!(
                "--top-k lists a sample's likeliest classes, but the model's task is {task}, which has none"
            )));
        }
        Ok(answers)
    }
}

/// A model's predictions for every sample of each input: an image, a table, arrays, a folder or a glob.
pub fn predict(
    model: impl AsRef<Path>,
    inputs: impl IntoIterator<Item = impl Into<PathBuf>>,
    options: &EvalOptions,
) -> Result<Predictions> {
    options.check()?;
    let inputs: Vec<Location> = inputs.into_iter().map(Location::from).collect();
    inputs.iter().try_for_each(|input| check_order(model.as_ref(), input))?;
    let (model, request) = (crate::model_files::load(model.as_ref())?, options.request()?);
    let opened = Opened::for_inference(&model, &request)?;
    registry::check(&opened, &request, false)?;
    if opened.network.computes_loss() {
        let loss = opened.network.output();
        return Err(Error::input(format!("the output `{loss}` is a loss; name the one that predicts with --output")));
    }
    let (options, inputs, min_score) = (options.clone(), inputs.into_iter(), Answer::SHOWN_SCORE);
    let (loaders, predictor, top_k, ready, pictures) = Default::default();
    Ok(Predictions { opened, options, request, inputs, loaders, predictor, min_score, top_k, ready, pictures })
}

impl Predictions {
    /// Leaves out detections with a lower score than this. The default is 0.25.
    pub fn min_score(self, min_score: f64) -> Self {
        Self { min_score, ..self }
    }

    /// Has each answer list its `count` likeliest classes, or all if there are fewer. For a model that gives no class
    /// for a sample, the first prediction is then an error.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Writes each mask or image that the model makes into this folder, as `<name>.predicted.png`. The answer then has
    /// its path.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self { pictures: Some((folder.into(), HashSet::new())), ..self }
    }

    fn write_picture(&mut self, Prediction { input, answer }: &mut Prediction) -> Result<()> {
        let Some(((folder, taken), png)) = self.pictures.as_mut().zip(answer.png()) else { return Ok(()) };
        let stem = Path::new(input).file_stem().unwrap_or_default().to_string_lossy();
        let (mut name, mut number) = (stem.to_string(), taken.len());
        // Some file systems ignore letter case.
        while !taken.insert(name.to_lowercase()) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        let path = folder.join(name + PICTURE_SUFFIX);
        fs::create_dir_all(&*folder)
            .and_then(|()| fs::write(&path, png))
            .map_err(|error| Error::write(&path, error))?;
        answer.set_path(path.to_string_lossy().into());
        Ok(())
    }

    fn open(&mut self, input: &Location) -> Result<()> {
        let data = self.opened.data(input, &self.request, OpenOptions::new().unlabelled(), true).map_err(|error| {
            let reads_text = self.opened.stored.as_ref().is_some_and(|stored| stored.text.is_some());
            if reads_text && input.extension().is_none() && !input.exists() {
                return Error::input(format!("{error}; texts are read from a table, or from the lines of a .txt file"));
            }
            error
        })?;
        let (kind, mut loaders) = (discriminant(&data.description().input), Vec::new());
        self.predictor.take_if(|predictor| predictor.kind != kind);
        for part in
            data.description().splits.keys().filter_map(|&split| data.part(split)).filter(|part| !part.is_empty())
        {
            let predictor = self.predictor.take().map_or_else(|| self.adapt(&data, input, part), Ok)?;
            let predictor = self.predictor.insert(predictor);
            loaders.push(Loader::new(part.reader(&predictor.encoding)?, self.request.loader(predictor.batch_size))?);
        }
        self.loaders = loaders.into_iter();
        Ok(())
    }

    fn adapt(&mut self, data: &Dataset, input: &Location, part: &Part) -> Result<Predictor> {
        self.opened.learn_from(data, &self.request)?;
        let adapted = Job::new(&self.opened, (data, input, part), &self.request, Purpose::Predict)?.adapt()?;
        Ok(Predictor {
            kind: discriminant(&data.description().input),
            task: adapted.metadata.task,
            batch_size: self.options.inference_batch_size(&adapted),
            encoding: adapted.encoding,
            evaluator: Evaluator::new(adapted.network, adapted.model, self.request.main_session())?,
        })
    }

    fn advance(&mut self) -> Result<Option<Prediction>> {
        loop {
            if let Some(mut prediction) = self.ready.next() {
                self.write_picture(&mut prediction)?;
                return Ok(Some(prediction));
            }
            let Some((loader, predictor)) = self.loaders.as_mut_slice().first_mut().zip(self.predictor.as_mut()) else {
                let Some(input) = self.inputs.next() else { return Ok(None) };
                // The loader refuses data in which every sample is bad, as a lone image's file would be.
                let may_skip = self.request.skips_bad_samples && (self.predictor.is_some() || self.inputs.len() > 0);
                let is_image = input.is_file() && onnxfit_data::is_image_name(&input.to_string());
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
            let answers = predictor.answers(&batch, self.min_score, self.top_k)?.into_iter().enumerate();
            let rows = answers.map(|(sample, answer)| Prediction { input: batch.origin(sample).to_string(), answer });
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
