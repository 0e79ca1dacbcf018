//! Scoring a model as it is.

use std::path::Path;

use onnxfit_data::{Loader, Location, OpenOptions, Split};
use onnxfit_tasks::measure::warn_of_losses;
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Adapted, Evaluator, Job, Purpose, Request, registry};
use onnxfit_train::{Metrics, Settings, Statistics};

use crate::paths::{check_order, refuse_overwriting, refuse_replacing};
use crate::{Data, Error, EvalOptions, Result, model_files};

/// The metrics of a model on a data set: on its validation part, else its test part, else all of it.
pub fn evaluate(model: impl AsRef<Path>, data: impl Into<Data>, options: &EvalOptions) -> Result<Metrics> {
    score(model.as_ref(), &data.into().0, options, None)
}

/// As [`evaluate`], for a detector. Its detections are written to `results`, as a COCO results file.
pub fn evaluate_with_results(
    model: impl AsRef<Path>,
    data: impl Into<Data>,
    results: impl AsRef<Path>,
    options: &EvalOptions,
) -> Result<Metrics> {
    let (model, data, results) = (model.as_ref(), data.into().0, results.as_ref());
    refuse_overwriting("--results", results, &[model, &data])?;
    refuse_replacing("--results", results, "a COCO results file", |head| {
        let text = String::from_iter(String::from_utf8_lossy(head).split_whitespace());
        text == "[]" || text.starts_with("[{") && text.contains("\"score\":")
    })?;
    score(model, &data, options, Some(results))
}

/// Whether the model is one of a run's folder, and that run was given this data.
fn was_trained_on(model: &Path, data: &Location) -> bool {
    let is_of_run = data.is_stored() && model.file_stem().is_some_and(|stem| stem == "best" || stem == "last");
    let settings = model.parent().filter(|_| is_of_run).and_then(|folder| Settings::stored(folder).ok()?);
    let Some(first) = settings.as_ref().and_then(|settings| settings.get("data")?.as_str()) else { return false };
    let whole = |path: &Path| path.canonicalize().ok();
    first == data.to_string() || whole(first.as_ref()).is_some_and(|first| Some(first) == whole(data.expose_secret()))
}

pub(crate) fn score(model: &Path, path: &Location, options: &EvalOptions, results: Option<&Path>) -> Result<Metrics> {
    options.check()?;
    check_order(model, path)?;
    let (is_its_own, model) = (was_trained_on(model, path), model_files::load(model)?);
    let request = Request { keeps_results: results.is_some(), ..options.request()? };
    let mut opened = Opened::for_inference(&model, &request)?;
    let data = opened.data(path, &request, OpenOptions::new(), true)?;
    registry::check(&opened, &request, data.description().objects.is_some())?;
    opened.learn_from(&data, &request)?;
    let part = data.for_scoring();
    if let Some(split) = [Split::Validation, Split::Test].into_iter().find(|&split| data.part(split).is_some()) {
        tracing::info!("scoring the {split} part: {} samples", part.len());
    } else if is_its_own {
        tracing::warn!(
            "the model was trained on {path}, so this score flatters it; its run's report has the score on held-out \
             samples"
        );
    }
    let adapted = Job::new(&opened, (&data, path, part), &request, Purpose::Score)?.adapt()?;
    request.own.check(&adapted)?;
    warn_of_losses(part, &adapted)?;
    let order = adapted.preprocessing.bucketed(request.loader(options.inference_batch_size(&adapted)));
    let Adapted { network, target, encoding, model: task, .. } = adapted;
    if results.is_some() && !task.writes_results() {
        return Err(Error::input(format!("--results writes detections, but {path} has no boxes")));
    }
    request.check_targets(part, &target)?;
    let metric = task.metric(part, &path.to_string())?;
    let mut loader = Loader::new(part.reader(&encoding)?, order)?;
    let mut evaluator = Evaluator::new(network, task, request.main_session())?.with_own(&request.own);
    let mut stats = evaluator.score(&metric, loader.batches().map(|batch| Ok(batch?)))?;
    stats.finish()?;
    results.into_iter().try_for_each(|file| metric.write_results(file))?;
    stats.constant().iter().for_each(|metrics| tracing::info!("baseline, constant answer: {metrics}"));
    Ok(stats.metrics())
}
