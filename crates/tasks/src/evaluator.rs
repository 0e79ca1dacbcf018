//! Running a network for its metrics and its answers.

use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors};
use onnxfit_engine::Computation;
use onnxfit_onnx::{Mode, TraceOptions};
use onnxfit_runtime::{Outputs, Parameters, Session, SessionOptions};
use onnxfit_tensor::{Tensor, borrowed};
use onnxfit_train::Gathered;

use crate::embedding::{EMBEDDINGS, embeddings};
use crate::metrics::{AnyMetric, LossSum, Stats};
use crate::own::{LOSS_SUM, OUTPUT, Own, TARGET};
use crate::shared::feed::parts;
use crate::{Answer, Error, Network, Result, TaskModel};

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
    /// With the forward pass that they read.
    own: Option<(Own, Computation)>,
    embeddings: Option<Computation>,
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
        Self { network, task, session, computation, own: None, embeddings: None, top_k: None }
    }

    /// Scores with a user's own loss and metrics too.
    #[must_use]
    pub fn with_own(self, own: &Own) -> Self {
        let (network, tracing) = (self.network.clone(), own.clone());
        let computation = Computation::forward(move |scope| {
            let values = tracing.trace(&network, scope, TraceOptions::new().mode(Mode::Inference))?;
            Ok([OUTPUT, TARGET, LOSS_SUM].into_iter().zip(values).try_for_each(|(name, x)| scope.b.output(name, x))?)
        });
        Self { own: (!own.is_empty()).then(|| (own.clone(), computation)), ..self }
    }

    /// The vector that the network makes of each sample of a batch, before its head.
    pub fn embed(&mut self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        let computation = self.embeddings.get_or_insert_with(|| embeddings(Network::clone(&self.network)));
        let mut vectors = Vec::with_capacity(batch.len());
        for part in parts(batch, self.network.fixed_batch()) {
            let outputs = computation.run(&mut self.session, &borrowed(&self.network.feed(&part)?))?;
            let rows = &outputs[EMBEDDINGS];
            vectors.extend(rows.values::<f32>()?.chunks(rows.shape()[1]).take(part.len()).map(<[f32]>::to_vec));
        }
        Ok(vectors)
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
        let mut own_loss = self.own.as_ref().and_then(|(own, _)| own.loss.as_ref()).map(|_| LossSum::default());
        let mut gathered = Gathered::new(self.own.as_ref().map_or(&[], |(own, _)| &own.metrics));
        for batch in batches {
            for part in parts(&batch?, self.task.samples_per_pass(&self.network)) {
                let (mut inputs, mut count) = (self.inputs(&part)?, None);
                if self.task.windowed().is_none() {
                    let targets = self.task.targets(&self.network, &part, &inputs)?;
                    inputs.extend(targets.tensors);
                    count = Some(targets.count);
                }
                if let Some((_, computation)) = &mut self.own {
                    let outputs = computation.run(&mut self.session, &borrowed(&inputs))?;
                    let sum = LossSum { sum: outputs[LOSS_SUM].to_vec::<f64>()[0], count: part.len() as f64 };
                    own_loss.iter_mut().for_each(|total| total.add(sum));
                    gathered.add(&part, &outputs[OUTPUT], &outputs[TARGET]);
                }
                let inference = self.infer(part, inputs)?;
                if let Some(terms) = inference.outputs.get(LOSSES) {
                    loss.add(LossSum {
                        sum: terms.to_vec::<f64>().iter().sum(),
                        count: count.unwrap_or(terms.count()) as f64,
                    });
                }
                sums.update(&inference)?;
            }
        }
        Ok(Stats::scored(loss, metric, &*sums)?.with_own(own_loss, gathered))
    }

    /// The answer for each sample of a batch. Where that is a list, it leaves out what scores below `min_score`.
    pub fn predict(&mut self, batch: &Batch, min_score: f64) -> Result<Vec<Answer>> {
        let mut answers = Vec::with_capacity(batch.len());
        for part in parts(batch, self.task.samples_per_pass(&self.network)) {
            let inputs = self.inputs(&part)?;
            let inference = self.infer(part, inputs)?;
            answers.extend(self.task.answers(&inference, min_score)?);
        }
        Ok(answers)
    }

    fn inputs(&self, part: &Batch) -> Result<NamedTensors> {
        if self.task.windowed().is_some() { Ok(Vec::new()) } else { self.task.inputs(&self.network, part) }
    }

    fn infer(&mut self, part: Batch, inputs: NamedTensors) -> Result<Inference> {
        let mut run = |inputs: &NamedTensors| self.computation.run(&mut self.session, &borrowed(inputs));
        let mut earlier_tiles =
            self.task.tiles(&self.network, &part)?.iter().map(&mut run).collect::<Result<Vec<_>>>()?;
        let mut outputs = match self.task.windowed() {
            Some(windowed) => windowed.infer(&self.network, &part, &mut run)?,
            None => earlier_tiles.pop().map_or_else(|| run(&inputs), Ok)?,
        };
        if let Some(further) = self.task.second_pass(&outputs) {
            let second = run(&further)?;
            outputs = outputs.iter().chain(second.iter()).map(|(name, x)| (name.to_owned(), x.clone())).collect();
        }
        Ok(Inference { part, inputs, outputs, earlier_tiles, top_k: self.top_k })
    }
}
