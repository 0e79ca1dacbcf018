//! The settings that follow from the model and the data. None depends on the machine.

use std::collections::HashSet;

use onnxfit_graph::{Optimizer, UpdateRule};
use onnxfit_train::Schedule;
use serde::{Deserialize, Serialize};

use crate::augmentation::Augmentation;
use crate::{Adapted, Error, Job, Result, word_of};

/// Up to this many trained values, a model takes high rates, and its steps cost next to nothing.
const SMALL: usize = 100_000;
/// Past this many, a model needs a careful rate.
const LARGE: usize = 2_000_000;
/// The smallest image models that are published for fine-tuning have about this many values under their heads.
const BACKBONE: usize = 500_000;
/// Images with a side of this many pixels are taken to be photos.
pub(crate) const PHOTO_SIDE: usize = 64;
/// A run of many short epochs is evaluated about this often.
const MAX_EVALUATIONS: u64 = 50;

/// The update rule, by PyTorch's formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam with decoupled weight decay.
    AdamW,
    /// Adam.
    Adam,
    /// SGD, with momentum if that is given.
    Sgd,
    /// SGD with Nesterov momentum.
    Nesterov,
    /// Adagrad.
    Adagrad,
    /// RMSProp.
    RmsProp,
}

/// Settings that have been chosen so far, by the user or by a task. Each has the name of its option.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Choices {
    pub batch_size: Option<usize>,
    pub drop_last: Option<bool>,
    /// Both `--epochs` and `--steps`, since a default for either holds only if neither is given.
    pub length: Option<Length>,
    pub eval_every: Option<u64>,
    pub augment: Option<Augmentation>,
    pub standardize: Option<bool>,
    pub optimizer: Option<OptimizerKind>,
    pub lr: Option<f64>,
    pub relative_lr: Option<bool>,
    pub first_lr_factor: Option<f64>,
    pub head_lr_factor: Option<f64>,
    pub momentum: Option<f64>,
    pub weight_decay: Option<f64>,
    pub schedule: Option<Schedule>,
    pub warmup: Option<u64>,
    pub clip_norm: Option<f64>,
    pub label_smoothing: Option<f64>,
}

impl Choices {
    /// Whoever names an optimizer gets PyTorch's plain loop, with nothing added. Other runs are tuned.
    pub fn is_tuned(&self) -> bool {
        self.optimizer.is_none()
    }

    fn or(self, other: Self) -> Self {
        Self {
            batch_size: self.batch_size.or(other.batch_size),
            drop_last: self.drop_last.or(other.drop_last),
            length: self.length.or(other.length),
            eval_every: self.eval_every.or(other.eval_every),
            augment: self.augment.or(other.augment),
            standardize: self.standardize.or(other.standardize),
            optimizer: self.optimizer.or(other.optimizer),
            lr: self.lr.or(other.lr),
            first_lr_factor: self.first_lr_factor.or(other.first_lr_factor),
            relative_lr: self.relative_lr.or(other.relative_lr),
            head_lr_factor: self.head_lr_factor.or(other.head_lr_factor),
            momentum: self.momentum.or(other.momentum),
            weight_decay: self.weight_decay.or(other.weight_decay),
            schedule: self.schedule.or(other.schedule),
            warmup: self.warmup.or(other.warmup),
            clip_norm: self.clip_norm.or(other.clip_norm),
            label_smoothing: self.label_smoothing.or(other.label_smoothing),
        }
    }
}

/// When a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// After so many passes over the data.
    Epochs(u64),
    /// After so many updates.
    Steps(u64),
    /// After so many epochs or so many steps, whichever comes first.
    Either(u64, u64),
}

impl Length {
    /// What `--epochs` and `--steps` say, if either is given.
    pub fn new(epochs: Option<u64>, steps: Option<u64>) -> Option<Self> {
        match (epochs, steps) {
            (Some(epochs), Some(steps)) => Some(Self::Either(epochs, steps)),
            _ => epochs.map(Self::Epochs).or(steps.map(Self::Steps)),
        }
    }

    /// The values of `--epochs` and `--steps`.
    pub fn options(self) -> (Option<u64>, Option<u64>) {
        match self {
            Self::Epochs(epochs) => (Some(epochs), None),
            Self::Steps(steps) => (None, Some(steps)),
            Self::Either(epochs, steps) => (Some(epochs), Some(steps)),
        }
    }

    /// The number of updates.
    pub fn steps(self, steps_per_epoch: u64) -> u64 {
        match self {
            Self::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Self::Steps(steps) => steps,
            Self::Either(epochs, steps) => epochs.saturating_mul(steps_per_epoch).min(steps),
        }
    }
}

/// How often a run is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interval {
    /// After each epoch.
    Epoch,
    /// After so many steps, or with 0 only at the end.
    Steps(u64),
}

/// Every one of the [`Choices`], settled.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Hyperparameters {
    pub batch_size: usize,
    pub drop_last: bool,
    pub length: Length,
    pub eval_every: Interval,
    pub augment: Augmentation,
    pub standardize: bool,
    pub optimizer_kind: OptimizerKind,
    /// With the highest learning rate, the momentum and the weight decay.
    pub optimizer: Optimizer,
    pub relative_lr: bool,
    pub first_lr_factor: f64,
    pub head_lr_factor: f64,
    pub schedule: Schedule,
    pub warmup: u64,
    pub clip_norm: f64,
    pub label_smoothing: f64,
}

/// What the defaults depend on.
pub struct Facts {
    /// The number of samples to train on.
    pub samples: u64,
    trained_values: usize,
    all_values: usize,
    /// Whether the weights look trained.
    pub is_trained: bool,
    /// Whether a new head has been fitted to the frozen features.
    is_probed: bool,
    has_random_head: bool,
    has_batch_norm: bool,
    has_adapters: bool,
    fixed_batch: Option<usize>,
    image_side: Option<usize>,
    /// The size of a token's embedding, if the model reads text.
    text_width: Option<usize>,
}

impl Facts {
    /// The facts of a run in which the `trainable` weights may change.
    pub fn new(job: &Job, adapted: &Adapted, trainable: &[String], is_probed: bool) -> Self {
        let (samples, is_trained) = (job.part.len(), job.is_trained);
        let Adapted { network, metadata, .. } = adapted;
        let trainable: HashSet<&String> = trainable.iter().collect();
        let weights = || network.weights().iter();
        let embedding = weights().filter(|weight| weight.ty.shape.len() == 2).max_by_key(|weight| weight.ty.count());
        Self {
            samples,
            trained_values: weights().filter(|weight| trainable.contains(&weight.name)).map(|w| w.ty.count()).sum(),
            all_values: weights().map(|weight| weight.ty.count()).sum(),
            is_trained,
            is_probed,
            has_random_head: !is_probed && !adapted.new_weights.is_empty(),
            has_batch_norm: network.model().graph().node.iter().any(|node| node.is("BatchNormalization")),
            has_adapters: trainable.iter().any(|name| onnxfit_repair::is_adapter(name)),
            fixed_batch: network.fixed_batch(),
            image_side: metadata.image.as_ref().map(|pipeline| pipeline.height.min(pipeline.width)),
            text_width: embedding
                .filter(|_| metadata.text.is_some())
                .map(|table| table.ty.shape[0].min(table.ty.shape[1])),
        }
    }

    /// The width of a pretrained text encoder that is to be fine-tuned.
    pub(crate) fn encoder_width(&self) -> Option<usize> {
        let tuned_values = if self.has_adapters { self.all_values } else { self.trained_values };
        self.text_width.filter(|_| self.is_trained && tuned_values >= LARGE)
    }

    /// Whether a pretrained image model is to be fine-tuned.
    fn has_backbone(&self) -> bool {
        self.is_trained && self.image_side.is_some() && self.all_values >= BACKBONE
    }

    /// Whether a fresh model has enough images to learn them well, given the time.
    pub(crate) fn learns_images_afresh(&self) -> bool {
        !self.is_trained && self.image_side.is_some() && (10_000..=500_000).contains(&self.samples)
    }

    /// Whether the first layers of a probed backbone had best stay as they are. They take much of a step's time, and a
    /// few samples have little to teach them.
    pub fn keeps_first_layers(&self) -> bool {
        self.is_probed && self.has_backbone() && self.samples < 2000
    }

    fn batch_size(&self) -> usize {
        let size: usize = match self.samples {
            ..500 => 16,
            500..5000 => 32,
            _ if self.encoder_width().is_some() => 32,
            _ if self.image_side.is_some_and(|side| side > 2 * PHOTO_SIDE) => 32,
            _ => 64,
        };
        self.fixed_batch.map_or(size, |fixed| size.next_multiple_of(fixed))
    }

    /// Enough epochs for a number of updates, within bounds.
    fn epochs(&self, steps_per_epoch: u64) -> u64 {
        let is_fine_tuning = self.has_backbone() || (self.is_trained && self.all_values > LARGE);
        let (steps, least, most) = match self.encoder_width() {
            Some(_) => (400, 2, 10),
            None if self.is_probed && self.has_backbone() => (400, 3, 6),
            None if is_fine_tuning => (400, 3, 10),
            None if self.learns_images_afresh() => (3000, 12, 200),
            None => (3000, 6, 200),
        };
        u64::div_ceil(steps, steps_per_epoch).clamp(if self.samples > 500_000 { 2 } else { least }, most)
    }

    /// The peak of the one-cycle schedule, for Adam.
    pub(crate) fn adam_rate(&self) -> f64 {
        if let Some(width) = self.encoder_width().filter(|_| self.has_adapters) {
            // This gives a model of 7 billion values the rate that PEFT's users give it, at their scale of 2.
            return 1e-3 * (576.0 / width as f64).sqrt();
        } else if let Some(width) = self.encoder_width() {
            // This gives BERT's base and large sizes the rates that they are usually given.
            return (2e-4 * (384.0 / width as f64).powi(2)).min(4e-4);
        }
        match (self.is_trained, self.trained_values) {
            (_, SMALL..) if self.has_backbone() => match (self.is_probed, self.has_batch_norm) {
                (true, true) => 4e-4,
                (true, false) => 2e-4,
                (false, true) => 5e-4,
                (false, false) => 1e-4,
            },
            (false, ..SMALL) => 1e-2,
            (false, SMALL..LARGE) | (true, ..SMALL) => 3e-3,
            (false, _) | (true, SMALL..LARGE) => 1e-3,
            // Without BatchNorm to absorb them, large steps undo what a deep network has learnt.
            (true, _) if self.has_batch_norm => 5e-4,
            (true, _) => 1e-4,
        }
    }
}

/// The batch size that [`Hyperparameters::resolve`] would give.
pub fn batch_size(given: &Choices, adapted: &Adapted, facts: &Facts) -> usize {
    given.batch_size.or(adapted.model.batch_size()).unwrap_or_else(|| facts.batch_size())
}

impl Hyperparameters {
    /// Each setting is what was `given`, else the task's default, else the general one.
    pub fn resolve(given: &Choices, adapted: &Adapted, facts: &Facts) -> Result<Self> {
        let (is_tuned, batch_size) = (given.is_tuned(), batch_size(given, adapted, facts));
        let chosen = given.or(adapted.model.defaults(&adapted.network, facts, given)?);
        let (samples, size) = (facts.samples, batch_size as u64);
        let leaves_lone_sample = samples > size && samples % size == 1;
        let drop_last = chosen.drop_last.unwrap_or(is_tuned && facts.has_batch_norm && leaves_lone_sample);
        let steps_per_epoch = if drop_last { samples / size } else { samples.div_ceil(size) };
        if steps_per_epoch == 0 {
            return Err(Error::input(format!("--drop-last leaves no batch of {batch_size} from {samples} samples")));
        }
        let length = chosen.length.unwrap_or_else(|| Length::Epochs(facts.epochs(steps_per_epoch)));
        let epochs = match length {
            Length::Epochs(epochs) | Length::Either(epochs, _) => epochs,
            Length::Steps(steps) => steps / steps_per_epoch,
        };
        let has_many_epochs = chosen.length.is_none() && epochs > MAX_EVALUATIONS;
        let eval_every =
            chosen.eval_every.or(has_many_epochs.then(|| steps_per_epoch * epochs.div_ceil(MAX_EVALUATIONS)));
        // On small images, shifts pay off only once a run is long enough to learn the samples by heart.
        let augments = facts.image_side.is_some_and(|side| side >= PHOTO_SIDE || epochs >= 15);
        let smoothing = if is_tuned && facts.encoder_width().is_some() { 0.1 } else { 0.0 };
        let chooses_rates = is_tuned && given.lr.is_none() && facts.has_backbone();
        let optimizer_kind = chosen.optimizer.unwrap_or(OptimizerKind::AdamW);
        let mut optimizer = optimizer(optimizer_kind, &chosen, facts)?;
        let weight_decay = if is_tuned && facts.all_values < SMALL { 0.1 } else { optimizer.weight_decay };
        optimizer.weight_decay = chosen.weight_decay.unwrap_or(weight_decay);
        Ok(Self {
            batch_size,
            drop_last,
            length,
            eval_every: eval_every.map_or(Interval::Epoch, Interval::Steps),
            augment: chosen.augment.unwrap_or(if augments { Augmentation::Standard } else { Augmentation::None }),
            standardize: chosen.standardize.unwrap_or(is_tuned),
            optimizer_kind,
            optimizer,
            relative_lr: chosen.relative_lr.unwrap_or(chooses_rates),
            first_lr_factor: chosen.first_lr_factor.unwrap_or(if chooses_rates && facts.is_probed { 0.1 } else { 1.0 }),
            head_lr_factor: chosen.head_lr_factor.unwrap_or(if chooses_rates && facts.has_random_head {
                10.0
            } else {
                1.0
            }),
            schedule: chosen.schedule.unwrap_or(Schedule::OneCycle),
            warmup: chosen.warmup.unwrap_or(0),
            clip_norm: chosen.clip_norm.unwrap_or(0.0),
            label_smoothing: chosen.label_smoothing.unwrap_or(smoothing),
        })
    }
}

fn optimizer(kind: OptimizerKind, chosen: &Choices, facts: &Facts) -> Result<Optimizer> {
    use OptimizerKind::{Adagrad, Adam, AdamW, Nesterov, RmsProp, Sgd};
    let momentum = chosen.momentum.unwrap_or(if matches!(kind, AdamW | Adam | Nesterov) { 0.9 } else { 0.0 });
    let sgd_rate = if facts.is_trained { 0.01 } else { 0.05 };
    let (rule, rate) = match kind {
        AdamW | Adam => (UpdateRule::Adam { decoupled: kind == AdamW }, facts.adam_rate()),
        Sgd | Nesterov if momentum == 0.0 => (UpdateRule::Sgd, 2.0 * sgd_rate),
        Sgd | Nesterov => (UpdateRule::Momentum { nesterov: kind == Nesterov }, sgd_rate),
        Adagrad | RmsProp if momentum > 0.0 => {
            return Err(Error::input(format!("--optimizer {} takes no --momentum", word_of(kind))));
        }
        Adagrad => (UpdateRule::Adagrad, 10.0 * facts.adam_rate()),
        RmsProp => (UpdateRule::RmsProp, facts.adam_rate()),
    };
    let mut optimizer = Optimizer::new(rule, chosen.lr.unwrap_or(rate));
    optimizer.beta1 = momentum;
    Ok(optimizer)
}
