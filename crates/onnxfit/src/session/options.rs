//! The settings of a session.

use onnxfit_tasks::with_precision;

use super::{Device, Return};
use crate::Precision;
use crate::device::Usage;
use crate::options::MAX_THREADS;
use crate::runner::Workers;
use crate::{Error, Result};

/// The most times that one run goes through the graph.
const MAX_MICRO_BATCHES: usize = 1 << 20;

/// An optional pass over the graph. None changes what the graph computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// Removes what no anchor or update needs.
    DeadCode,
    /// Computes ahead what depends on constants only.
    FoldConstants,
    /// Merges chains of reshapes and transposes, and removes arithmetic that does nothing.
    Simplify,
    /// Merges nodes that compute the same thing.
    CommonSubexpressions,
}

impl Pass {
    fn inner(self) -> onnxfit_graph::Pass {
        match self {
            Self::DeadCode => onnxfit_graph::Pass::DeadCode,
            Self::FoldConstants => onnxfit_graph::Pass::FoldConstants,
            Self::Simplify => onnxfit_graph::Pass::Simplify,
            Self::CommonSubexpressions => onnxfit_graph::Pass::CommonSubexpressions,
        }
    }
}

/// A set of [passes](Pass).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PassLevel {
    /// No pass.
    None,
    /// [`Pass::DeadCode`] and [`Pass::FoldConstants`].
    Minimal,
    /// Every pass.
    #[default]
    All,
}

impl PassLevel {
    fn has(self, pass: onnxfit_graph::Pass) -> bool {
        use onnxfit_graph::Pass::{DeadCode, FoldConstants};
        self == Self::All || (self == Self::Minimal && matches!(pass, DeadCode | FoldConstants))
    }
}

/// What a [`Session`](super::Session) returns, and how it runs.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct SessionOptions {
    pub(super) anchors: Vec<(String, Return)>,
    pub(super) batches_per_step: usize,
    pub(super) accumulate: usize,
    pub(super) clip_norm: f64,
    pub(super) seed: u64,
    device: Device,
    precision: Precision,
    threads: Option<usize>,
    usage: Usage,
    level: PassLevel,
    switched: Vec<(Pass, bool)>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            anchors: Vec::new(),
            batches_per_step: 1,
            accumulate: 1,
            clip_norm: 0.0,
            seed: 0,
            device: Device::default(),
            precision: Precision::default(),
            threads: None,
            usage: Usage::default(),
            level: PassLevel::default(),
            switched: Vec::new(),
        }
    }
}

impl SessionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes runs return a value, or its [gradient](super::gradient_of). With no anchor, they return
    /// [all](Return::All) of each output and, in training, of the loss.
    pub fn anchor(mut self, name: impl Into<String>, returned: Return) -> Self {
        let name = name.into();
        self.anchors.retain(|(earlier, _)| *earlier != name);
        self.anchors.push((name, returned));
        self
    }

    /// The batches in one run, each with its own update. Above 1, inputs have a first axis of this size.
    pub fn batches_per_step(self, batches_per_step: usize) -> Self {
        Self { batches_per_step, ..self }
    }

    /// The micro-batches in one batch, whose gradients are averaged. Above 1, inputs have an axis of this size, after
    /// any for the batches.
    pub fn accumulate(self, accumulate: usize) -> Self {
        Self { accumulate, ..self }
    }

    /// The most that the joint norm of an update's gradients may be. The default, 0, is no bound.
    pub fn clip_norm(self, clip_norm: f64) -> Self {
        Self { clip_norm, ..self }
    }

    /// The seed of dropout and the other random operators. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The back end. The default is the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// What products and convolutions multiply. The default is `float32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The number of threads, which changes no result. The default is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Gives this worker its share of the machine: its part of the cores, unless threads are set, and its own GPU.
    pub fn worker(self, workers: &Workers) -> Self {
        let usage = Usage { worker: Some((workers.local_index(), workers.on_this_machine())), ..self.usage };
        Self { threads: self.threads.or((workers.count() > 1).then(|| workers.cores())), usage, ..self }
    }

    /// Chooses the passes by level. The default is all of them.
    pub fn passes(self, level: PassLevel) -> Self {
        Self { level, ..self }
    }

    /// Turns one pass on or off, whatever the level.
    pub fn pass(mut self, pass: Pass, is_on: bool) -> Self {
        self.switched.push((pass, is_on));
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let counts = [
            ("threads", self.threads.unwrap_or(1), MAX_THREADS),
            ("batches_per_step", self.batches_per_step, MAX_MICRO_BATCHES),
            ("accumulate", self.accumulate, MAX_MICRO_BATCHES / self.batches_per_step.max(1)),
        ];
        if let Some((name, count, most)) = counts.into_iter().find(|(_, count, most)| !(1..=*most).contains(count)) {
            return Err(Error::input(format!("`{name}` must be from 1 to {most}, not {count}")));
        }
        if !(0.0..f64::INFINITY).contains(&self.clip_norm) {
            return Err(Error::input(format!("`clip_norm` must be finite, and 0 or more, not {}", self.clip_norm)));
        }
        self.anchors.iter().try_for_each(|(name, returned)| returned.check(name, self.batches_per_step))
    }

    fn pipeline(&self) -> Vec<onnxfit_graph::Pass> {
        let is_on = |&pass: &onnxfit_graph::Pass| {
            let switched = self.switched.iter().rfind(|(switched, _)| switched.inner() == pass);
            switched.map_or(self.level.has(pass), |&(_, is_on)| is_on)
        };
        onnxfit_graph::Pass::PIPELINE.iter().copied().filter(is_on).collect()
    }

    /// The CPU, unless these options are for it.
    pub(super) fn cpu_to_check_against(&self) -> Result<Option<onnxfit_runtime::SessionOptions>> {
        let is_gpu = !self.runtime()?.device().is_host();
        is_gpu.then(|| self.clone().device(Device::Cpu).precision(Precision::F32).runtime()).transpose()
    }

    pub(super) fn runtime(&self) -> Result<onnxfit_runtime::SessionOptions> {
        let device = self.device.open(self.threads, Default::default(), self.usage)?;
        Ok(with_precision(device, self.precision).passes(&self.pipeline()))
    }
}

/// The axes that a run puts before a tensor's own. Those of size 1 are left out.
pub(super) fn leading_axes(batches: usize, accumulate: usize) -> Vec<usize> {
    [batches, accumulate].into_iter().filter(|&size| size != 1).collect()
}

#[cfg(test)]
mod tests {
    use onnxfit_graph::Pass::{DeadCode, Simplify};

    use super::*;

    #[test]
    fn single_passes_outrank_the_level() {
        let options = SessionOptions::new().pass(Pass::FoldConstants, false).pass(Pass::Simplify, true);
        assert_eq!(options.clone().passes(PassLevel::Minimal).pipeline(), [DeadCode, Simplify, DeadCode]);
        assert_eq!(options.passes(PassLevel::None).pipeline(), [Simplify]);
        assert_eq!(SessionOptions::new().pipeline(), onnxfit_graph::Pass::PIPELINE);
    }
}
