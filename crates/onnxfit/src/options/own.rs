//! The options that only a program can give: a loss that is built in code, and metrics.

use onnxfit_tasks::own::Own;
use onnxfit_train::Metric;

use super::{EvalOptions, TrainOptions};
use crate::{Error, Loss, Result};

impl EvalOptions {
    /// A loss in the place of a classifier's or a regressor's own, as [`loss`](Self::loss) reads one from a file.
    pub fn loss_graph(mut self, loss: Loss) -> Self {
        self.own.loss = Some(loss.0);
        self
    }

    /// Adds a metric of a classifier's or a regressor's output.
    pub fn metric(mut self, metric: Metric) -> Self {
        self.own.metrics.push(metric);
        self
    }

    pub(crate) fn has_own_loss(&self) -> bool {
        self.loss.is_some() || self.own.loss.is_some()
    }

    pub(crate) fn read_own(&self) -> Result<Own> {
        let mut own = self.own.clone();
        if let (None, Some(path)) = (&own.loss, &self.loss) {
            own.loss = Some(Loss::load(path)?.0);
        }
        Ok(own)
    }
}

impl TrainOptions {
    /// A loss in the place of a classifier's or a regressor's own, as [`loss`](Self::loss) reads one from a file.
    pub fn loss_graph(self, loss: Loss) -> Self {
        Self { common: self.common.loss_graph(loss), ..self }
    }

    /// Adds a metric of a classifier's or a regressor's output. [`best_by`](Self::best_by) can name it.
    pub fn metric(self, metric: Metric) -> Self {
        Self { common: self.common.metric(metric), ..self }
    }

    /// Turns off what belongs to the task's loss, if that is replaced.
    pub(crate) fn suit_own_loss(&mut self) -> Result<()> {
        if !self.common.has_own_loss() {
            return Ok(());
        }
        let weighs_classes = self.class_weights.is_some_and(|weights| weights != crate::ClassWeights::None);
        if weighs_classes || self.label_smoothing.is_some_and(|share| share > 0.0) {
            return Err(Error::input("--class-weights and --label-smoothing do not apply to a loss of your own"));
        }
        (self.class_weights, self.label_smoothing) = (Some(crate::ClassWeights::None), Some(0.0));
        Ok(())
    }
}
