//! A run's settings once nothing is left open, and spelling them out as options again for its `config.toml`.

use onnxfit_tasks::defaults::{Choices, Hyperparameters, Interval, Length};
use onnxfit_tasks::{Edition, ImageSize, Metadata, Network, registry};
use onnxfit_train::Parallel;

use super::{General, TrainOptions};
use crate::Result;

/// Each setting is what was given, else the task's default, else the general one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resolved {
    pub general: General,
    pub hyperparameters: Hyperparameters,
    pub workers: usize,
    pub parallel: Parallel,
    pub edition: Edition,
}

impl Resolved {
    /// The samples in each part of a batch.
    pub fn part_size(&self) -> usize {
        self.hyperparameters.batch_size.div_ceil(self.general.accumulate)
    }

    /// The workers among which each batch is divided.
    pub fn sharers(&self) -> usize {
        if self.parallel == Parallel::Hogwild { 1 } else { self.workers }
    }
}

impl TrainOptions {
    /// What is given of the settings that depend on the model and the data.
    pub(crate) fn choices(&self) -> Choices {
        Choices {
            batch_size: self.common.batch_size,
            length: Length::new(self.epochs, self.steps),
            drop_last: self.drop_last,
            eval_every: self.eval_every,
            augment: self.augment,
            standardize: self.standardize,
            optimizer: self.optimizer,
            lr: self.lr,
            first_lr_factor: self.first_lr_factor,
            relative_lr: self.relative_lr,
            head_lr_factor: self.head_lr_factor,
            momentum: self.momentum,
            weight_decay: self.weight_decay,
            schedule: self.schedule,
            warmup: self.warmup,
            clip_norm: self.clip_norm,
            label_smoothing: self.label_smoothing,
        }
    }

    pub(crate) fn resolved(&self, hyperparameters: Hyperparameters) -> Resolved {
        let (workers, parallel) = (self.workers.unwrap_or(1), self.parallel.unwrap_or_default());
        Resolved { general: self.general(), hyperparameters, workers, parallel, edition: self.common.edition }
    }

    /// The options that give the same run with nothing left to infer. They apply to the network as it was `given`.
    pub(crate) fn spelt_out(mut self, chosen: &Hyperparameters, metadata: &Metadata, given: &Network) -> Result<Self> {
        self.spell_out_general();
        self.common.batch_size = Some(chosen.batch_size);
        (self.epochs, self.steps) = chosen.length.options();
        self.eval_every = if let Interval::Steps(steps) = chosen.eval_every { Some(steps) } else { None };
        self.augment = metadata.image.is_some().then_some(chosen.augment).or(self.augment);
        (self.drop_last, self.standardize) = (Some(chosen.drop_last), Some(chosen.standardize));
        (self.optimizer, self.lr) = (Some(chosen.optimizer_kind), Some(chosen.optimizer.lr));
        (self.momentum, self.weight_decay) = (Some(chosen.optimizer.beta1), Some(chosen.optimizer.weight_decay));
        (self.schedule, self.warmup) = (Some(chosen.schedule), Some(chosen.warmup));
        (self.clip_norm, self.label_smoothing) = (Some(chosen.clip_norm), Some(chosen.label_smoothing));
        self.head_lr_factor = Some(chosen.head_lr_factor);
        self.first_lr_factor = Some(chosen.first_lr_factor).filter(|&factor| factor != 1.0);
        self.relative_lr = chosen.relative_lr.then_some(true);

        let options = &mut self.common;
        options.on_bad_sample.get_or_insert_default();
        options.precision.get_or_insert_default();
        options.task = Some(metadata.task);
        if registry::kind_of(metadata.task)?.scores_one_output() {
            let output = if given.computes_loss() { &mut options.loss_output } else { &mut options.output };
            *output = Some(given.output().to_owned());
        }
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
        Ok(self)
    }

    /// Logs the main settings, as the options that would give the same run. Naming the optimizer would change others.
    pub(crate) fn announce(&self, is_tuned: bool) {
        const ALWAYS: [&str; 8] =
            ["epochs", "steps", "batch-size", "optimizer", "lr", "weight-decay", "schedule", "augment"];
        const UNLESS_OFF: [&str; 4] = ["first-lr-factor", "warmup", "clip-norm", "label-smoothing"];
        let all = serde_json::to_value(self).unwrap_or_default();
        let always = ALWAYS.iter().filter(|&&name| !(all[name].is_null() || is_tuned && name == "optimizer"));
        let unless_off = UNLESS_OFF.iter().filter(|&&name| all[name].as_f64().is_some_and(|value| value > 0.0));
        let mut shown = Vec::from_iter(always.chain(unless_off).map(|&name| format!("--{name} {}", all[name])));
        shown.extend(self.relative_lr.map(|_| "--relative-lr".to_owned()));
        tracing::info!("settings: {}{}", if is_tuned { "AdamW with " } else { "" }, shown.join(" ").replace('"', ""));
    }
}
