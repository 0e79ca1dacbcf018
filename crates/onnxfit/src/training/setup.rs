//! From a model's file and a data set to a learner and its loaders.

use std::path::Path;
use std::time::Instant;

use glob::Pattern;
use onnxfit_data::{Augment, Batch, Input, Loader, Location, OpenOptions, Part, Target};
use onnxfit_onnx::Model;
use onnxfit_runtime::SessionOptions;
use onnxfit_tasks::augmentation::Transform;
use onnxfit_tasks::defaults::Hyperparameters;
use onnxfit_tasks::measure::{Levels, Normalisation, Shapes, decoding_bytes, warn_of_losses};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::{Adapted, Edition, Job, ModelLearner, Purpose, registry};
use onnxfit_train::Workers;

use super::recipe::configure;
use super::split::{Parts, split};
use super::workers;
use crate::options::{Checksums, Resolved};
use crate::{Augmentation, Error, Result, TrainOptions};

/// What a run needs.
pub(super) struct Setup {
    pub learner: ModelLearner,
    pub loader: Loader,
    pub validation: Vec<(String, Loader)>,
    /// Whether the finished model is to be scored on the data's test part.
    pub ends_with_test: bool,
    /// What a thread takes to decode an image of the size of the first.
    pub decoding_bytes: usize,
    /// What a GPU is checked against.
    pub cpu: SessionOptions,
    pub checksums: Checksums,
    pub resolved: Resolved,
    /// What the run folder records.
    pub spelt_out: TrainOptions,
}

impl Setup {
    /// Also gives the first samples, as many as a worker may learn from in one pass.
    pub fn new(
        model: &Path,
        path: &Location,
        mut options: TrainOptions,
        workers: &mut Workers,
    ) -> Result<(Self, Batch)> {
        let started = Instant::now();
        let model = Model::load(model)?;
        let model_checksum = checksum(&model)?;
        options.check_first_model(model_checksum)?;
        let given = options.choices();
        let mut request = options.request()?;
        if request.edition >= Edition::Third {
            options.class_weights = Some(request.class_weights);
            options.keep_start.get_or_insert(given.is_tuned());
        }
        let mut opened = Opened::for_training(&model, &request)?;
        let data = opened.data(path, &request, OpenOptions::new(), false)?;
        // On pairs of images, a map of few channels is a segmenter's.
        let has_images = matches!(data.description().input, Input::Images { .. });
        registry::check(&opened, &request, has_images && data.description().pairs.is_none())?;
        opened.learn_from(&data, &request)?;
        opened.repairs.iter().for_each(|repair| tracing::info!("repair: {repair}"));
        let Parts { train, validation, ends_with_test } = split(&opened, &data, &request, &options)?;

        let source = (&data, path, &train);
        if request.edition >= Edition::Third {
            request.measured.levels = Levels::measure(&Job::new(&opened, source, &request, Purpose::Train)?)?;
            request.measured.shapes = Shapes::measure(&Job::new(&opened, source, &request, Purpose::Train)?)?;
            let job = Job::new(&opened, source, &request, Purpose::Train)?;
            request.measured.normalisation = Normalisation::measure(&job)?;
        }
        let mut job = Job::new(&opened, source, &request, Purpose::Train)?;
        job.held_out = validation.iter().map(Part::len).sum();
        let mut adapted = job.adapt()?;
        request.own.check(&adapted)?;
        warn_of_losses(&train, &adapted)?;
        [&train].into_iter().chain(&validation).try_for_each(|part| request.check_targets(part, &adapted.target))?;
        let facts = crc32c::crc32c(adapted.preprocessing.fingerprint(&adapted.metadata).as_bytes());
        options.check_first_facts(facts)?;
        tracing::info!("task: {}", adapted.metadata.describe());
        job.description().target.iter().for_each(|target| tracing::info!("target: {target}"));
        if given.is_tuned() && options.freeze.is_none() {
            let frozen = adapted.model.frozen_by_default(&job, &adapted.network)?;
            options.freeze = (!frozen.is_empty()).then(|| frozen.iter().map(|name| Pattern::escape(name)).collect());
        }
        let (resolved, config) = configure(&job, &mut adapted, &mut options, (workers, started))?;
        let spelt_out = options.spelt_out(&resolved.hyperparameters, &adapted.metadata, &opened.network)?;

        let loader = training_loader(&job, &adapted, &resolved)?;
        let sample = request.sample(&train, &adapted.encoding, workers::largest_part(&resolved, true))?;
        let (task, encoding) = (adapted.model.clone(), adapted.encoding.clone());
        let order = adapted.preprocessing.bucketed(request.loader(resolved.part_size()));
        let learner = ModelLearner::new(adapted, config, &sample, request.main_session())?;
        let validate = |(index, part): (usize, &Part)| {
            learner.check(&request.sample(part, &encoding, 2)?)?;
            let name = if index == 0 { "val".to_owned() } else { format!("val{}", index + 1) };
            learner.set_metric(&name, task.metric(part, &name)?);
            Ok((name, Loader::new(part.reader(&encoding)?, order.clone())?))
        };
        let validation = validation.iter().enumerate().map(validate).collect::<Result<_>>()?;
        let state = if job.is_trained { "trained" } else { "freshly initialised" };
        tracing::info!("model: {} values to train, which look {state}", learner.trained_values());
        spelt_out.announce(given.is_tuned());
        let decoding_bytes = decoding_bytes(&job);
        let checksums = Checksums { model: model_checksum, facts };
        let cpu = request.session.clone();
        let setup =
            Self { learner, loader, validation, ends_with_test, decoding_bytes, cpu, checksums, resolved, spelt_out };
        Ok((setup, sample))
    }
}

fn checksum(model: &Model) -> Result<u32> {
    let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
    model.write_to(&mut sum).map_err(Error::internal)?;
    Ok(sum.crc32c())
}

pub(super) fn training_loader(job: &Job, adapted: &Adapted, resolved: &Resolved) -> Result<Loader> {
    let Hyperparameters { batch_size, drop_last, augment, .. } = resolved.hyperparameters;
    if matches!(augment, Augmentation::Only(transforms) if transforms.has(Transform::Mosaic))
        && !matches!(adapted.target, Target::Objects(_))
    {
        return Err(Error::input(
            "--augment mosaic is for boxes and masks; it would mix images that have one answer each",
        ));
    }
    let images = adapted.preprocessing.image.clone().map(|pipeline| {
        let augment = match augment {
            Augmentation::Standard => adapted.model.augmentation(&pipeline),
            Augmentation::Only(transforms) => transforms.augment(&pipeline),
            _ => Augment::default(),
        };
        adapted.model.training_images(pipeline.augment(augment))
    });
    let images = images.transpose()?;
    let order = job.request.loader(batch_size).seed(resolved.general.seed).drop_last(drop_last);
    let order = order.shuffle(!resolved.general.no_shuffle);
    // Sorted by length, the queries of one document would fill a batch, and have no negatives.
    let is_bucketed = !resolved.general.no_shuffle && adapted.model.joint_loss().is_none();
    let order = if is_bucketed { adapted.preprocessing.bucketed(order) } else { order };
    Ok(Loader::new(job.part.reader(&adapted.encoding.clone().images(images))?, order)?)
}
