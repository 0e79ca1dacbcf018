//! From a model's file and a data set to a learner and its loaders.

use std::path::Path;

use onnxfit_data::{
    Augment, Dataset, Description, Encoding, ImagePipeline, Input, Loader, Location, OpenOptions, Part, Target,
};
use onnxfit_onnx::Model;
use onnxfit_tasks::detect::Truth;
use onnxfit_tasks::{
    Criterion, Lesson, Metadata, ModelLearner, Moments, Network, Objective, Scaling, Scorer, Task, imprint,
    looks_trained,
};
use onnxfit_train::Statistics;

use super::defaults::{self, Facts};
use super::{detecting, freezing, restoring};
use crate::detection::has_images;
use crate::opening::{Opened, Preprocessing};
use crate::options::Checksums;
use crate::{Augmentation, Error, EvalOptions, ImageSize, Result, TrainOptions};

/// Enough samples to measure the columns by.
const MEASURED_SAMPLES: usize = 16_384;
/// Enough samples to find each class's mean features by: this many for each class, within bounds.
const IMPRINTED_SAMPLES: (usize, usize, usize) = (16, 256, 2048);
/// The pixels in RGB, the file, and a decoder's own planes.
const DECODING_BYTES_PER_PIXEL: usize = 5;

/// What a run needs.
pub(super) struct Setup {
    pub learner: ModelLearner,
    pub loader: Loader,
    pub validation: Vec<(String, Loader)>,
    /// The first samples, as many as a worker may learn from in one pass, until the memory has been planned.
    pub sample: Option<onnxfit_data::Batch>,
    /// What a thread takes to decode an image of the size of the first.
    pub decoding_bytes: usize,
    pub checksums: Checksums,
}

impl Setup {
    /// Fills each choice that it makes into `options`.
    pub fn new(model: &Path, path: &Location, options: &mut TrainOptions) -> Result<Self> {
        let model = Model::load(model)?;
        let model_checksum = crc32c::crc32c(&model.to_bytes());
        options.check_first_model(model_checksum)?;
        let is_tuned = options.optimizer.is_none();
        let mut opened = Opened::for_training(&model, &options.common)?;
        let data = opened.data(path, &options.common, OpenOptions::new(), false)?;
        opened.refuse_unknown_detector(&options.common, has_images(&data))?;
        opened.learn_from(&data, &options.common)?;
        opened.repairs.iter().for_each(|repair| tracing::info!("repair: {repair}"));
        let is_trained = looks_trained(&opened.network)?;
        let seed = *options.seed.get_or_insert(0);
        let (train, validation) = split(&opened, &data, options, seed)?;
        let description = data.description();
        let (objective, preprocessing, target) = match &description.objects {
            Some(objects) => detecting::prepare(&opened, (&data, objects), options, is_trained)?,
            None => {
                opened.refuse_if_boxes_are_needed((&data, path), &options.common)?;
                prepare(&mut opened, &data, &train, options, is_trained)?
            }
        };
        let common = &options.common;
        common.check_targets(&train, &target)?;
        validation.iter().try_for_each(|part| common.check_targets(part, &target))?;
        let encoding = preprocessing.encoding(target);
        let Objective { mut network, mut metadata, new_weights, .. } = objective;
        metadata.image = preprocessing.image.clone();
        metadata.text = preprocessing.text.as_ref().map(|tokenizer| tokenizer.pipeline().clone());
        metadata.columns = input_columns(description).unwrap_or_default();
        if description.form.has_names() {
            metadata.target = description.target.as_ref().map(|target| target.name.clone());
        }
        let checksums = Checksums { model: model_checksum, facts: facts_checksum(&metadata, &preprocessing) };
        options.check_first_facts(checksums.facts)?;
        record(&metadata, &opened.network, &mut options.common);
        tracing::info!("task: {}, by {} on `{}`", metadata.task, metadata.criterion, metadata.output);
        description.target.iter().for_each(|target| tracing::info!("target: {target}"));

        let mut trainable = freezing::trainable(&network, &opened, options, &new_weights)?;
        let facts = |network: &Network, trainable: &[String]| {
            Facts::new(network, trainable, is_trained, train.len(), &metadata)
        };
        let batch_size = options.common.batch_size.unwrap_or(facts(&network, &trainable).batch_size());
        if let Some(norms) = restoring::folded_norms(&network, &trainable, options, batch_size) {
            let passes = restoring::calibration(&network, &train, &encoding, options, is_trained)?;
            let restored =
                network.with_model(norms.restore(&passes, &options.common.session(), &mut opened.undo)?)?;
            trainable = restoring::trainable(&network, &restored, &trainable);
            network = restored;
        }
        if let Criterion::Detection(convention) = metadata.criterion {
            detecting::fill(options, &network, convention, is_trained, (description, train.len()))?;
        }
        let (optimizer, batch_size) = defaults::fill(options, &facts(&network, &trainable))?;
        let part_size = batch_size.div_ceil(options.accumulate.unwrap_or(1));
        let has_raw_numbers = metadata.image.is_none() && (metadata.text.is_none() || metadata.task == Task::Regress);
        if options.standardize == Some(true) && has_raw_numbers && Scaling::is_possible(&network) {
            let moments = measure(&network, &train, &encoding, options)?;
            let scaling = Scaling::new(&network, &moments, metadata.task == Task::Regress, &trainable);
            if let Some(what) = scaling.describe() {
                tracing::info!("scaling: training on standardised {what}; the saved model still uses raw ones");
                let as_fresh = scaling.clone().apply(&network, false, true)?;
                let keeps_function =
                    is_trained || does_better(&network, &as_fresh, &metadata, &train, &encoding, options)?;
                network = scaling.apply(&network, keeps_function, !new_weights.is_empty())?;
            }
        }
        let is_one_class = matches!(metadata.criterion, Criterion::CrossEntropy { .. });
        if metadata.text.is_some() && is_trained && is_one_class && !new_weights.is_empty() {
            network = imprinted(&network, &train, &encoding, &preprocessing, metadata.labels.len(), options)?;
        }
        if let Some(size) = network.fixed_batch().filter(|&size| size != part_size) {
            tracing::warn!("the model's batch size is fixed at {size}, so batches are gathered in parts of that size");
        }
        let lesson = Lesson {
            frozen_norms: freezing::frozen_norms(&network, options, (&trainable, &new_weights), part_size, is_trained),
            trainable,
            optimizer,
            head_rate: (new_weights, *options.head_lr_factor.get_or_insert(1.0)),
            clip_norm: options.clip_norm.filter(|&norm| norm > 0.0),
            label_smoothing: options.label_smoothing.unwrap_or_default(),
            seed,
            undo: opened.undo,
        };

        let common = &options.common;
        let augmented = metadata.image.clone().map(|pipeline| augmented(pipeline, metadata.task, options.augment));
        let order = match options.no_shuffle {
            Some(true) => common.loader(batch_size).seed(seed),
            _ => preprocessing.bucketed(common.loader(batch_size).seed(seed).shuffle(true)),
        };
        let reader = train.reader(&encoding.clone().images(augmented))?;
        let loader = Loader::new(reader, order.drop_last(options.drop_last == Some(true)))?;
        let sample = common.sample(&train, &encoding, super::workers::largest_part(options, true))?;
        let (task, labels) = (metadata.task, metadata.labels.clone());
        let learner = ModelLearner::new(network, metadata, lesson, &sample, common.main_session())?;
        let validate = |(index, part): (usize, &Part)| {
            learner.check(&common.sample(part, &encoding, 2)?)?;
            let name = if index == 0 { "val".to_owned() } else { format!("val{}", index + 1) };
            if task.finds_objects() {
                let truth = part.truth(&labels)?;
                if truth.annotations().is_empty() {
                    tracing::warn!("the images of `{name}` have no objects, so each of its APs will be -1");
                }
                learner.set_truth(&name, Truth::new(truth, task == Task::Segment)?);
            }
            Ok((name, Loader::new(part.reader(&encoding)?, preprocessing.bucketed(common.loader(part_size)))?))
        };
        let validation = validation.iter().enumerate().map(validate).collect::<Result<_>>()?;
        let state = if is_trained { "trained" } else { "freshly initialised" };
        tracing::info!("model: {} values to train, which look {state}", learner.trained_values());
        defaults::announce(options, is_tuned);
        let decoding_bytes = match description.input {
            Input::Images { size: Some([height, width, _]), .. } => height * width * DECODING_BYTES_PER_PIXEL,
            _ => 0,
        };
        Ok(Self { learner, loader, validation, sample: Some(sample), decoding_bytes, checksums })
    }
}

/// The network to train on samples that each have a target, its preprocessing, and the form of those targets.
fn prepare(
    opened: &mut Opened,
    data: &Dataset,
    train: &Part,
    options: &mut TrainOptions,
    is_trained: bool,
) -> Result<(Objective, Preprocessing, Target)> {
    let (common, description) = (&options.common, data.description());
    let preprocessing = opened.preprocessing(data, common, is_trained)?;
    let sample = common.sample(train, &preprocessing.encoding(Target::None), 2)?;
    let request =
        preprocessing.request(opened, common, *options.head.get_or_insert_default(), options.seed.unwrap_or(0))?;
    let objective = Objective::new(opened.network.clone(), opened.stored_objective(), description, &sample, &request)?;
    if !objective.new_weights.is_empty() && !opened.undo.suits_new_head(objective.metadata.task == Task::Classify) {
        let file = opened.network.model().path().unwrap_or(Path::new("the model")).display();
        return Err(Error::input(format!(
            "{file}: it gives only a label, by nodes that would not suit the new head that this data needs. Export it with its scores as an output"
        )));
    }
    let target = objective.encoding(description.target.as_ref());
    Ok((objective, preprocessing, target))
}

/// The part to train on, and those to validate on.
fn split(opened: &Opened, data: &Dataset, options: &TrainOptions, seed: u64) -> Result<(Part, Vec<Part>)> {
    let description = data.description();
    let is_none = |path: &Path| path.as_os_str().eq_ignore_ascii_case("none");
    let (train, validation) = match options.val.as_deref() {
        None | Some([]) => {
            let (train, validation) = data.for_training(seed);
            (train, Vec::from_iter(validation))
        }
        Some([only]) if is_none(only) => (data.train().clone(), Vec::new()),
        Some(paths) if paths.iter().any(|path| is_none(path)) => {
            return Err(Error::input("--val none cannot go with other validation data"));
        }
        Some(paths) => {
            let open =
                |path: &Location| Ok(open_alike(opened, path, description, &options.common)?.for_scoring().clone());
            (data.train().clone(), paths.iter().map(open).collect::<Result<_>>()?)
        }
    };
    let held: u64 = validation.iter().map(Part::len).sum();
    tracing::info!("data: {} samples to train on and {held} to validate on; {}", train.len(), description.input);
    Ok((train, validation))
}

/// The columns of numbers, or the column of images, that a table gives the model.
fn input_columns(data: &Description) -> Option<Vec<String>> {
    let has_columns = data.form.has_names() && matches!(data.input, Input::Features { .. } | Input::Images { .. });
    has_columns.then(|| data.input.columns())
}

/// Opens validation data. A table is read by the `training` data's columns, in whatever order it has them.
fn open_alike(opened: &Opened, path: &Location, training: &Description, options: &EvalOptions) -> Result<Dataset> {
    // --images is the training data's folder, whose images may have the same names as these.
    let open = |options: &EvalOptions| match opened.data(
        path,
        &EvalOptions { images: None, ..options.clone() },
        OpenOptions::new(),
        false,
    ) {
        Ok(data) if options.images.is_none() || matches!(data.description().input, Input::Images { .. }) => Ok(data),
        Err(error) if options.images.is_none() => Err(error),
        _ => opened.data(path, options, OpenOptions::new(), false),
    };
    let mut alike = options.clone();
    alike.columns = input_columns(training).or(alike.columns);
    if let Input::Text { column } = &training.input {
        alike.text = Some(column.clone());
    }
    if alike.columns.is_some() || alike.text.is_some() {
        alike.target = training.target.as_ref().map(|target| target.name.clone());
    }
    open(&alike).or_else(|error| {
        // Each form has its own names for images and their labels.
        let own = EvalOptions { columns: None, target: None, ..options.clone() };
        let other = matches!(training.input, Input::Images { .. }).then(|| open(&own).ok()).flatten();
        other.filter(|data| data.description().form != training.form).ok_or(error)
    })
}

/// Writes what was inferred into the options, for the run's `config.toml`. They apply to the network as it was given.
fn record(metadata: &Metadata, given: &Network, options: &mut EvalOptions) {
    options.task = Some(metadata.task);
    // A detector's outputs are told by their form, and the model that the run starts from may not have them yet.
    if !metadata.task.finds_objects() {
        let output = if given.computes_loss() { &mut options.loss_output } else { &mut options.output };
        *output = Some(given.output().to_owned());
    }
    options.on_bad_sample.get_or_insert_default();
    options.precision.get_or_insert_default();
    if !metadata.columns.is_empty() {
        (options.columns, options.target) = (Some(metadata.columns.clone()), metadata.target.clone());
    }
    if let Some(text) = &metadata.text {
        options.max_length = Some(text.max_length);
    }
    if let Some(image) = &metadata.image {
        // Through text, so that 0.485 does not become 0.48500001.
        let widened = |values: &[f32]| values.iter().map(|value| value.to_string().parse().ok()).collect();
        options.image_size = Some(ImageSize::new(image.height, image.width));
        (options.resize, options.channels, options.layout) =
            (Some(image.resize), Some(image.channels), Some(image.layout));
        (options.mean, options.std) = (widened(&image.mean), widened(&image.std));
        options.normalize.get_or_insert_default();
    }
}

/// Run folders store this, so what goes into it must stay as it is.
fn facts_checksum(metadata: &Metadata, preprocessing: &Preprocessing) -> u32 {
    let image = metadata.image.as_ref().map(|image| (image.crop_fraction, image.scaled, image.filter));
    let tokenizer = metadata.text.as_ref().map(|text| &text.tokenizer);
    let pooling = Vec::from_iter(preprocessing.pooling.iter().map(|&pooling| pooling as u8));
    crc32c::crc32c(serde_json::json!([metadata.labels, image, tokenizer, pooling]).to_string().as_bytes())
}

fn augmented(pipeline: ImagePipeline, task: Task, augmentation: Option<Augmentation>) -> ImagePipeline {
    let standard = if task.finds_objects() { Augment::for_objects() } else { Augment::standard(&pipeline) };
    pipeline.augment(if augmentation == Some(Augmentation::Standard) { standard } else { Augment::default() })
}

/// Whether `network` has a clearly lower loss than `other`. A small trained model shows itself this way only, since
/// its weights are too few to judge.
fn does_better(
    network: &Network,
    other: &Network,
    metadata: &Metadata,
    train: &Part,
    encoding: &Encoding,
    options: &TrainOptions,
) -> Result<bool> {
    let order = options.common.loader(256).shuffle(true).threads(0);
    let batch = Loader::new(train.reader(encoding)?, order)?.next_batch()?;
    let loss = |network: &Network| -> Result<f64> {
        let mut scorer = Scorer::new(network.clone(), metadata, options.common.session())?;
        Ok(scorer.score(batch.iter().cloned().map(Ok))?.loss())
    };
    Ok(loss(network)? < 0.8 * loss(other)?)
}

fn imprinted(
    network: &Network,
    train: &Part,
    encoding: &Encoding,
    preprocessing: &Preprocessing,
    classes: usize,
    options: &TrainOptions,
) -> Result<Network> {
    const BATCH_SIZE: usize = 32;
    let (for_each_class, least, most) = IMPRINTED_SAMPLES;
    let order = preprocessing.bucketed(options.common.loader(BATCH_SIZE).shuffle(true).threads(0));
    let mut loader = Loader::new(train.reader(encoding)?, order)?;
    let batches = loader.batches().take((for_each_class * classes).clamp(least, most) / BATCH_SIZE);
    tracing::info!("head: starts from the mean features of each class");
    Ok(imprint(network, batches, options.common.session())?)
}

fn measure(network: &Network, train: &Part, encoding: &Encoding, options: &TrainOptions) -> Result<Moments> {
    const BATCH_SIZE: usize = 256;
    let order = options.common.loader(BATCH_SIZE).shuffle(true).threads(0);
    let mut moments = Moments::default();
    for batch in Loader::new(train.reader(encoding)?, order)?.batches().take(MEASURED_SAMPLES / BATCH_SIZE) {
        moments.add(network, &batch?)?;
    }
    Ok(moments)
}
