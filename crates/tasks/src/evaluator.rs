//! Running a network for its metrics and its answers.

use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors};
use onnxfit_engine::Computation;
use onnxfit_onnx::{Mode, TraceOptions};
use onnxfit_runtime::{Outputs, Parameters, Session, SessionOptions};
use onnxfit_tensor::{Tensor, borrowed};

use crate::metrics::{AnyMetric, LossSum, Stats};
use crate::shared::feed::parts;
use crate::{Answer, Error, Network, Result, Targets, TaskModel};

/// The output that holds the terms of the loss, in any shape.
pub const LOSSES: &str = "losses";

/// One forward pass in inference mode.
pub struct Inference {
    /// The samples.
    pub part: Batch,
    /// The model's inputs, and then any targets.
    pub inputs: NamedTensors,
    /// What [`TaskModel::outputs`] declared.
    pub outputs: Outputs,
    /// The same for all but the last of the [tiles](TaskModel::tiles), if there are any.
    pub earlier_tiles: Vec<Outputs>,
    /// How many of the likeliest classes each answer is to list.
    pub top_k: Option<usize>,
}

impl Inference {
    /// The input of this name.
    pub fn input(&self, name: &str) -> Result<&Tensor> {
        let found = self.inputs.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor);
        found.ok_or_else(|| Error::internal(format!("a forward pass has no input `{name}`")))
    }
}

/// A network in inference mode, on a session of its own.
pub struct Evaluator {
    network: Arc<Network>,
    task: Arc<dyn TaskModel>,
    session: Session,
    computation: Computation,
    top_k: Option<usize>,
}

impl Evaluator {
    /// An evaluator with the network's own weights.
    pub fn new(network: Network, task: Arc<dyn TaskModel>, options: SessionOptions) -> Result<Self> {
        let session = network.session(options)?;
        Ok(Self::on(session, network.into(), task))
    }

    /// An evaluator with the session's weights.
    pub(crate) fn on(session: Session, network: Arc<Network>, task: Arc<dyn TaskModel>) -> Self {
        let (traced, tracing) = (network.clone(), task.clone());
        let computation = Computation::forward(move |scope| {
            tracing.outputs(&traced, scope, TraceOptions::new().mode(Mode::Inference))
        });
        Self { network, task, session, computation, top_k: None }
    }

    /// Has each answer that is a class list so many of the likeliest classes too.
    pub fn set_top_k(&mut self, top_k: Option<usize>) {
        self.top_k = top_k;
    }

    pub(crate) fn parameters_mut(&mut self) -> &mut Parameters {
        self.session.parameters_mut()
    }

    /// The statistics of all the samples of `batches`.
    pub fn score(&mut self, metric: &AnyMetric, batches: impl Iterator<Item = Result<Batch>>) -> Result<Stats> {
        let (mut loss, mut sums) = (LossSum::default(), metric.start());
        for batch in batches {
            for part in parts(&batch?, self.task.samples_per_pass(&self.network)) {
                let mut inputs = self.task.inputs(&self.network, &part)?;
                let Targets { tensors, count } = self.task.targets(&self.network, &part, &inputs)?;
                inputs.extend(tensors);
                let inference = self.infer(part, inputs)?;
                if let Some(terms) = inference.outputs.get(LOSSES) {
                    loss.add(LossSum { sum: terms.to_vec::<f64>().iter().sum(), count: count as f64 });
                }
                sums.update(&inference)?;
            }
        }
        Stats::scored(loss, metric, &*sums)
    }

    /// The answer for each sample of a batch. Where that is a list, it leaves out what scores below `min_score`.
    pub fn predict(&mut self, batch: &Batch, min_score: f64) -> Result<Vec<Answer>> {
        let mut answers = Vec::with_capacity(batch.len());
        for part in parts(batch, self.task.samples_per_pass(&self.network)) {
            let inputs = self.task.inputs(&self.network, &part)?;
            let inference = self.infer(part, inputs)?;
            answers.extend(self.task.answers(&inference, min_score)?);
        }
        Ok(answers)
    }

    fn infer(&mut self, part: Batch, inputs: NamedTensors) -> Result<Inference> {
        let mut run = |inputs: &NamedTensors| self.computation.run(&mut self.session, &borrowed(inputs));
        let mut earlier_tiles =
            self.task.tiles(&self.network, &part)?.iter().map(&mut run).collect::<Result<Vec<_>>>()?;
        let mut outputs = earlier_tiles.pop().map_or_else(|| run(&inputs), Ok)?;
        if let Some(further) = self.task.second_pass(&outputs) {
            let second = run(&further)?;
            outputs = outputs.iter().chain(second.iter()).map(|(name, x)| (name.to_owned(), x.clone())).collect();
        }
        Ok(Inference { part, inputs, outputs, earlier_tiles, top_k: self.top_k })
    }
}
