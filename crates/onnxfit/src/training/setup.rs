//! From a model's file and a data set to a learner and its loaders.

use std::path::Path;

use glob::Pattern;
use onnxfit_data::{Augment, Batch, Input, Loader, Location, OpenOptions, Part};
use onnxfit_onnx::Model;
use onnxfit_tasks::defaults::{self, Facts, Hyperparameters};
use onnxfit_tasks::shared::opened::Opened;
use onnxfit_tasks::shared::scaling::standardised;
use onnxfit_tasks::{Adapted, Edition, Job, ModelLearner, Purpose, TrainConfig, registry};

use super::split::split;
use super::{freezing, restoring, workers};
use crate::options::{Checksums, Resolved};
use crate::{Augmentation, Error, Result, TrainOptions};

/// The pixels in RGB, the file, and a decoder's own planes.
const DECODING_BYTES_PER_PIXEL: usize = 5;

/// What a run needs.
pub(super) struct Setup {
    pub learner: ModelLearner,
    pub loader: Loader,
    pub validation: Vec<(String, Loader)>,
    /// What a thread takes to decode an image of the size of the first.
    pub decoding_bytes: usize,
    pub checksums: Checksums,
    pub resolved: Resolved,
    /// What the run folder records.
    pub spelt_out: TrainOptions,
}

impl Setup {
    /// Also gives the first samples, as many as a worker may learn from in one pass.
    pub fn new(model: &Path, path: &Location, mut options: TrainOptions) -> Result<(Self, Batch)> {
        let model = Model::load(model)?;
        let model_checksum = checksum(&model)?;
        options.check_first_model(model_checksum)?;
        let given = options.choices();
        let request = options.request()?;
        if request.edition >= Edition::Third {
            options.class_weights = Some(request.class_weights);
        }
        let mut opened = Opened::for_training(&model, &request)?;
        let data = opened.data(path, &request, OpenOptions::new(), false)?;
        registry::check(&opened, &request, matches!(data.description().input, Input::Images { .. }))?;
        opened.learn_from(&data, &request)?;
        opened.repairs.iter().for_each(|repair| tracing::info!("repair: {repair}"));
        let (train, validation) = split(&opened, &data, &request, &options)?;

        let job = Job::new(&opened, (&data, path, &train), &request, Purpose::Train)?;
        let mut adapted = job.adapt()?;
        [&train].into_iter().chain(&validation).try_for_each(|part| request.check_targets(part, &adapted.target))?;
        let facts = crc32c::crc32c(adapted.preprocessing.fingerprint(&adapted.metadata).as_bytes());
        options.check_first_facts(facts)?;
        tracing::info!("task: {}", adapted.metadata.describe());
        job.description().target.iter().for_each(|target| tracing::info!("target: {target}"));
        if given.is_tuned() && options.freeze.is_none() {
            let frozen = adapted.model.frozen_by_default(&job, &adapted.network)?;
            options.freeze = (!frozen.is_empty()).then(|| frozen.iter().map(|name| Pattern::escape(name)).collect());
        }
        let (resolved, config) = configure(&job, &mut adapted, &options)?;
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
        let decoding_bytes = match job.description().input {
            Input::Images { size: Some([height, width, _]), .. } => height * width * DECODING_BYTES_PER_PIXEL,
            _ => 0,
        };
        let checksums = Checksums { model: model_checksum, facts };
        Ok((Self { learner, loader, validation, decoding_bytes, checksums, resolved, spelt_out }, sample))
    }
}

fn checksum(model: &Model) -> Result<u32> {
    let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
    model.write_to(&mut sum).map_err(Error::internal)?;
    Ok(sum.crc32c())
}

/// Settles what trains and how, and readies the network for that.
fn configure(job: &Job, adapted: &mut Adapted, options: &TrainOptions) -> Result<(Resolved, TrainConfig)> {
    let (general, given, mut undo) = (options.general(), options.choices(), job.opened.undo.clone());
    let mut trainable = freezing::trainable(&adapted.network, job.opened, options, &adapted.new_weights)?;
    let facts =
        |adapted: &Adapted, trainable: &[String]| Facts::new(adapted, trainable, job.is_trained, job.part.len());
    let part_size = defaults::batch_size(&given, adapted, &facts(adapted, &trainable)).div_ceil(general.accumulate);
    if let Some(norms) = restoring::folded_norms(job, &adapted.network, &trainable, general.batchnorm, part_size) {
        let passes = restoring::calibration(job, adapted)?;
        let restored = adapted.network.with_model(norms.restore(&passes, &job.request.session, &mut undo)?)?;
        trainable = restoring::trainable(&adapted.network, &restored, &trainable);
        adapted.network = restored;
    }
    let resolved = options.resolved(Hyperparameters::resolve(&given, adapted, &facts(adapted, &trainable))?);
    let Hyperparameters { standardize, optimizer, head_lr_factor, clip_norm, label_smoothing, .. } =
        resolved.hyperparameters;
    if standardize {
        adapted.network = standardised(job, adapted, &trainable)?;
    }
    adapted.network = adapted.model.initialise(job, adapted)?;
    if let Some(size) = adapted.network.fixed_batch().filter(|&size| size != resolved.part_size()) {
        tracing::warn!("the model's batch size is fixed at {size}, so batches are gathered in parts of that size");
    }
    let (frozen_norms, seed) = (freezing::frozen_norms(adapted, &resolved, &trainable, job.is_trained), general.seed);
    Ok((
        resolved,
        TrainConfig { trainable, frozen_norms, optimizer, head_lr_factor, clip_norm, label_smoothing, seed, undo },
    ))
}

fn training_loader(job: &Job, adapted: &Adapted, resolved: &Resolved) -> Result<Loader> {
    let Hyperparameters { batch_size, drop_last, augment, .. } = resolved.hyperparameters;
    let images = adapted.preprocessing.image.clone().map(|pipeline| {
        let standard = adapted.model.augmentation(&pipeline);
        pipeline.augment(if augment == Augmentation::Standard { standard } else { Augment::default() })
    });
    let order = job.request.loader(batch_size).seed(resolved.general.seed).drop_last(drop_last);
    let order = if resolved.general.no_shuffle { order } else { adapted.preprocessing.bucketed(order.shuffle(true)) };
    Ok(Loader::new(job.part.reader(&adapted.encoding.clone().images(images))?, order)?)
}
