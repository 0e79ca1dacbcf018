//! Using a model as it is: its metrics and its predictions.

use std::path::{Path, PathBuf};

use onnxfit_data::{Image, Input, Loader, Location, OpenOptions, Split, Target};
use onnxfit_onnx::Model;
use onnxfit_tasks::detect::Finder;
use onnxfit_tasks::{Answer, Criterion, HeadChoice, Metadata, Objective, Scorer, Task, looks_trained};
use onnxfit_train::{Metrics, Statistics};
use serde::Serialize;

use crate::opening::{Opened, Preprocessing, check_order, refuse_overwriting};
use crate::{Error, EvalOptions, Result, detection, facts};

const BATCH_SIZE: usize = 64;

/// The metrics of a model on a data set: on its validation part, else its test part, else all of it.
pub fn evaluate(model: impl AsRef<Path>, data: impl AsRef<Path>, options: &EvalOptions) -> Result<Metrics> {
    score(model.as_ref(), &data.as_ref().into(), options, None)
}

/// As [`evaluate`], for a detector. Its detections are written to `results`, as a COCO results file.
pub fn evaluate_with_results(
    model: impl AsRef<Path>,
    data: impl AsRef<Path>,
    results: impl AsRef<Path>,
    options: &EvalOptions,
) -> Result<Metrics> {
    let (model, data, results) = (model.as_ref(), data.as_ref(), results.as_ref());
    refuse_overwriting("--results", results, &[model, data])?;
    score(model, &data.into(), options, Some(results))
}

fn score(model: &Path, path: &Location, options: &EvalOptions, results: Option<&Path>) -> Result<Metrics> {
    options.check()?;
    check_order(model, path)?;
    let mut opened = Opened::for_inference(&Model::load(model)?, options)?;
    let data = opened.data(path, options, OpenOptions::new(), true)?;
    opened.refuse_unknown_detector(options, data.description().objects.is_some())?;
    opened.learn_from(&data, options)?;
    let (part, description) = (data.for_scoring(), data.description());
    if let Some(split) = [Split::Validation, Split::Test].into_iter().find(|&split| data.part(split).is_some()) {
        tracing::info!("scoring the {split} part: {} samples", part.len());
    }
    if let Some(objects) = &description.objects {
        if !opened.is_detector(options) && options.task.is_none() && options.output.is_none() {
            let (model, data) = (model.display(), path.display());
            return Err(Error::input(format!(
                "{data} has boxes, but {model} is not a detector; `onnxfit train` makes it one"
            )));
        }
        return detection::evaluate(&opened, (&data, part, objects), options, results);
    }
    opened.refuse_if_boxes_are_needed((&data, path), options)?;
    if results.is_some() {
        return Err(Error::input(format!("--results writes detections, but {} has no boxes", path.display())));
    }
    let preprocessing = opened.preprocessing(&data, options, looks_trained(&opened.network)?)?;
    let sample = options.sample(part, &preprocessing.encoding(Target::None), 2)?;
    let (stored, mut request) =
        (opened.stored_objective(), preprocessing.request(&opened, options, HeadChoice::Keep, 0)?);
    request.task = request.task.or(stored.map(|stored| stored.task));
    let objective = Objective::new(opened.network.clone(), stored, description, &sample, &request)?;
    let target = objective.encoding(description.target.as_ref());
    options.check_targets(part, &target)?;
    let order = preprocessing.bucketed(options.loader(options.batch_size.unwrap_or(BATCH_SIZE)));
    let mut loader = Loader::new(part.reader(&preprocessing.encoding(target))?, order)?;
    let mut scorer = Scorer::new(objective.network, &objective.metadata, options.main_session())?;
    Ok(scorer.score(loader.batches().map(|batch| Ok(batch?)))?.metrics())
}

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
        if !matches!(self.answer, Answer::Objects { .. }) {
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
    inputs: std::vec::IntoIter<Location>,
    loaders: std::vec::IntoIter<Loader>,
    preprocessing: Preprocessing,
    scorer: Option<Scorer>,
    finder: Option<Finder>,
    min_score: f64,
    ready: std::vec::IntoIter<Prediction>,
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
    let opened = Opened::for_inference(&Model::load(model)?, options)?;
    opened.refuse_unknown_detector(options, false)?;
    if opened.network.computes_loss() {
        let loss = opened.network.output();
        return Err(Error::input(format!("the output `{loss}` is a loss; name the one that predicts with --output")));
    }
    let (loaders, mut preprocessing, ready) = <(_, Preprocessing, _)>::default();
    let mut finder = None;
    if opened.is_detector(options) {
        let Objective { network, metadata, .. } = opened.detector(None, options)?;
        finder = Some(Finder::new(network, &metadata, options.main_session())?);
        preprocessing.image = metadata.image;
    }
    let (options, inputs, min_score) = (options.clone(), inputs.into_iter(), Finder::SHOWN_SCORE);
    Ok(Predictions { opened, options, inputs, loaders, preprocessing, scorer: None, finder, min_score, ready })
}

impl Predictions {
    /// Leaves out detections with a lower score than this. The default is 0.25.
    pub fn min_score(self, min_score: f64) -> Self {
        Self { min_score, ..self }
    }

    fn open(&mut self, input: &Location) -> Result<()> {
        let (opened, options) = (&mut self.opened, &self.options);
        let data = opened.data(input, options, OpenOptions::new().unlabelled(), true).map_err(|error| {
            let reads_text = opened.stored.as_ref().is_some_and(|stored| stored.text.is_some());
            if reads_text && input.extension().is_none() && !input.exists() {
                return Error::input(format!("{error}; texts are read from a table, or from the lines of a .txt file"));
            }
            error
        })?;
        if self.scorer.is_none() && self.finder.is_none() {
            opened.learn_from(&data, options)?;
        }
        if self.preprocessing.image.is_none() && self.preprocessing.text.is_none() {
            self.preprocessing = opened.preprocessing(&data, options, looks_trained(&opened.network)?)?;
        }
        let (encoding, batch_size) = match (&self.finder, self.preprocessing.encoding(Target::None)) {
            (None, encoding) => (encoding, BATCH_SIZE),
            (Some(_), encoding) if matches!(data.description().input, Input::Images { .. }) => {
                (encoding.placements(), detection::BATCH_SIZE)
            }
            _ => return Err(Error::input(format!("{} has no images, which a detector needs", input.display()))),
        };
        let loader = options.loader(options.batch_size.unwrap_or(batch_size));
        let parts = data.description().splits.keys().filter_map(|&split| data.part(split));
        let loaders = parts.map(|part| Loader::new(part.reader(&encoding)?, loader.clone()));
        self.loaders = loaders.collect::<Result<Vec<_>, _>>()?.into_iter();
        Ok(())
    }

    fn new_scorer(&self, sample: &onnxfit_data::Batch) -> Result<Scorer> {
        let (network, options) = (&self.opened.network, &self.options);
        let stored =
            self.opened.stored_objective().filter(|stored| options.task.is_none_or(|task| task == stored.task));
        let mut metadata = match stored {
            Some(stored) => stored.clone(),
            None => {
                let (request, shape) =
                    (self.opened.request(options, HeadChoice::Keep, 0)?, network.output_shape(sample)?);
                let is_named = [&request.labels, &request.own_labels.clone().map(|own| own.0)]
                    .into_iter()
                    .flatten()
                    .any(|names| shape == [names.len()]);
                let mut criterion =
                    Criterion::guess(options.task.or(is_named.then_some(Task::Classify)), network, sample)?;
                if criterion.takes_logits() && shape.len() == 1 && facts::is_multi_label(network.model())? {
                    criterion = Criterion::Binary;
                }
                let task = if criterion.takes_logits() { Task::Classify } else { Task::Regress };
                let mut metadata = Metadata::new(task, network.output(), criterion);
                let classes = criterion.classes(&shape).or(shape.last().copied()).filter(|_| task == Task::Classify);
                metadata.labels = classes.and_then(|classes| request.own_labels(classes)).unwrap_or_default().to_vec();
                metadata
            }
        };
        metadata.labels = options.read_labels()?.unwrap_or(metadata.labels);
        let classes = metadata.criterion.classes(&network.output_shape(sample)?);
        if let Some(classes) = classes.filter(|&classes| ![0, classes].contains(&metadata.labels.len())) {
            return Err(Error::input(format!("there are {} labels, but {classes} classes", metadata.labels.len())));
        }
        Ok(Scorer::new(network.clone(), &metadata, options.main_session())?)
    }

    fn advance(&mut self) -> Result<Option<Prediction>> {
        loop {
            if let Some(prediction) = self.ready.next() {
                return Ok(Some(prediction));
            }
            let Some(loader) = self.loaders.as_mut_slice().first_mut() else {
                let Some(input) = self.inputs.next() else { return Ok(None) };
                self.open(&input)?;
                continue;
            };
            let Some(batch) = loader.next_batch()? else {
                self.loaders.next();
                continue;
            };
            let answers = match &mut self.finder {
                Some(finder) => finder.predict(&batch, self.min_score)?,
                None => {
                    let scorer = self.scorer.take().map_or_else(|| self.new_scorer(&batch), Ok)?;
                    self.scorer.insert(scorer).predict(&batch)?
                }
            };
            let answers = answers.into_iter().enumerate();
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
