//! Refusing options that cannot work, before any file is read.

use onnxfit_data::Location;

use super::{EvalOptions, TrainOptions};
use crate::opening::{is_model_name, refuse_url};
use crate::{Error, Result};

pub(crate) const MAX_THREADS: usize = 1024;
const MAX_WORKERS: usize = 1024;
const MAX_BATCH_SIZE: usize = 1 << 24;
/// TOML's integers are signed.
const MAX_COUNT: u64 = i64::MAX as u64;

fn require<T: Copy + std::fmt::Display>(
    name: &str,
    value: Option<T>,
    rule: &str,
    holds: impl Fn(T) -> bool,
) -> Result<()> {
    match value {
        Some(value) if !holds(value) => Err(Error::input(format!("--{name} must be {rule}, not {value}"))),
        _ => Ok(()),
    }
}

impl EvalOptions {
    pub(crate) fn check(&self) -> Result<()> {
        if self.output.is_some() && self.loss_output.is_some() {
            return Err(Error::input("give --output or --loss-output, not both"));
        }
        for (name, file) in [("--labels", &self.labels), ("--tokenizer", &self.tokenizer)] {
            file.iter().try_for_each(|file| refuse_url(name, file))?;
        }
        for (name, value, most) in
            [("threads", self.threads, MAX_THREADS), ("batch-size", self.batch_size, MAX_BATCH_SIZE)]
        {
            require(name, value, &format!("1 to {most}"), |value| (1..=most).contains(&value))?;
        }
        require("memory-limit", self.memory_limit, "a size such as 8GiB", |bytes| bytes >= 1 << 20)
    }
}

impl TrainOptions {
    pub(crate) fn check(&self) -> Result<()> {
        self.common.check()?;
        for (name, value) in [
            ("lr", self.lr),
            ("head-lr-factor", self.head_lr_factor),
            ("weight-decay", self.weight_decay),
            ("clip-norm", self.clip_norm),
        ] {
            require(name, value, "finite and at least 0", |value| (0.0..f64::INFINITY).contains(&value))?;
        }
        for (name, value) in [("momentum", self.momentum), ("ema", self.ema), ("label-smoothing", self.label_smoothing)]
        {
            require(name, value, "at least 0 and below 1", |value| (0.0..1.0).contains(&value))?;
        }
        for (name, value) in [("time-limit", self.time_limit), ("worker-timeout", self.worker_timeout)] {
            require(name, value, "0 to a billion seconds", |value| (0.0..=1e9).contains(&value))?;
        }
        require("workers", self.workers, &format!("1 to {MAX_WORKERS}"), |value| (1..=MAX_WORKERS).contains(&value))?;
        let [accumulate, kept] = [self.accumulate, self.keep_checkpoints].map(|count| count.map(|count| count as u64));
        for (name, value) in [
            ("seed", self.seed),
            ("epochs", self.epochs),
            ("steps", self.steps),
            ("accumulate", accumulate),
            ("patience", self.patience),
            ("warmup", self.warmup),
            ("eval-every", self.eval_every),
            ("checkpoint-every", self.checkpoint_every),
            ("keep-checkpoints", kept),
        ] {
            require(name, value, &format!("at most {MAX_COUNT}"), |value| value <= MAX_COUNT)?;
        }
        for (name, value) in [("epochs", self.epochs), ("steps", self.steps), ("accumulate", accumulate)] {
            require(name, value, "at least 1", |value| value > 0)?;
        }
        self.out.iter().try_for_each(|out| refuse_url("--out", out))?;
        if self.resume == Some(true) && self.out.is_none() {
            return Err(Error::input("--resume needs --out, to say which run to resume, as in --out runs/photos"));
        }
        if let Some(file) = self.out.as_ref().filter(|out| is_model_name(out) && !out.is_dir()) {
            let file = file.display();
            return Err(Error::input(format!("--out names a folder, not {file}; the model is best.onnx in it")));
        }
        let is_share = |path: &&Location| {
            let number = path.to_str().and_then(|text| text.trim_end_matches('%').parse::<f64>().ok());
            number.is_some() && !path.exists()
        };
        if let Some(share) = self.val.iter().flatten().find(is_share) {
            let share = share.display();
            return Err(Error::input(format!(
                "--val names data, not a share of {share}; without it, a tenth is held out"
            )));
        }
        Ok(())
    }
}
