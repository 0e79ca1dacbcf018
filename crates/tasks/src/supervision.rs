//! What sets tasks apart in a training run: their targets, their loss, their scores and their saved model.

use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors};
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::{Model, TraceOptions};
use onnxfit_runtime::{Parameters, SessionOptions};

use crate::detect::{Detector, Finder, Truth};
use crate::scorer::TARGETS;
use crate::{Criterion, Error, Metadata, Network, Result, Scorer, Stats, class_list, ultralytics};

/// How a network is taught.
#[derive(Clone)]
pub(crate) enum Supervision {
    /// One output is compared with each sample's target, with this much label smoothing.
    Samples(Criterion, f64),
    /// Guesses are paired with each image's objects.
    Objects(Arc<Detector>),
}

impl Supervision {
    pub fn new(network: &Network, metadata: &Metadata, label_smoothing: f64) -> Result<Self> {
        Ok(match metadata.criterion {
            Criterion::Detection(convention) => {
                Self::Objects(Detector::new(network.model(), convention, metadata)?.into())
            }
            criterion => Self::Samples(criterion, label_smoothing),
        })
    }

    /// What the loss takes besides the model's `inputs`, and the number by which its sum is divided.
    pub fn targets(&self, network: &Network, part: &Batch, inputs: &NamedTensors) -> Result<(NamedTensors, usize)> {
        match self {
            Self::Samples(criterion, _) => {
                let targets = criterion.targets(part, network.output(), &network.output_shape_for(inputs)?)?;
                Ok((vec![(TARGETS.to_owned(), targets.tensor)], targets.count))
            }
            Self::Objects(detector) => detector.targets(part),
        }
    }

    /// Traces the network, and the sum of its loss.
    pub fn loss(
        &self,
        network: &Network,
        b: &Builder,
        inputs: &[(&str, Value)],
        targets: &[(&str, Value)],
        options: TraceOptions,
    ) -> Result<Value> {
        match self {
            Self::Samples(criterion, smoothing) => {
                let targets = targets[0].1;
                let output = network.forward(b, inputs, b.shape(targets)[0], criterion.takes_logits(), options)?;
                b.set_name("loss");
                Ok(b.sum_all(criterion.terms(b, output, targets, *smoothing)?)?)
            }
            Self::Objects(detector) => {
                let (_, loss) = detector.trace(network, b, inputs, targets, options, true)?;
                Ok(loss.expect("a step has targets"))
            }
        }
    }

    /// Adds to a trained model what it was trained without, and brings what it says about itself up to date.
    pub fn finish(&self, network: &Network, trained: Model, metadata: &Metadata) -> Result<Model> {
        let model = match self {
            Self::Samples(..) => class_list::updated(&trained, metadata)?,
            Self::Objects(detector) => detector.finish(network, trained)?,
        };
        ultralytics::updated(&model, metadata)
    }
}

/// What scores a run's snapshots.
pub(crate) enum Judge {
    Samples(Box<Scorer>),
    Objects(Box<Finder>),
}

impl Judge {
    pub fn new(network: Network, metadata: &Metadata, options: SessionOptions) -> Result<Self> {
        Ok(match metadata.criterion {
            Criterion::Detection(_) => Self::Objects(Finder::new(network, metadata, options)?.into()),
            _ => Self::Samples(Scorer::new(network, metadata, options)?.into()),
        })
    }

    /// A detector needs the `truth` of the set that the batches are of.
    pub fn score(
        &mut self,
        weights: Parameters,
        truth: Option<Arc<Truth>>,
        batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Stats> {
        match self {
            Self::Samples(scorer) => {
                scorer.set_weights(weights);
                scorer.score(batches)
            }
            Self::Objects(finder) => {
                let truth =
                    truth.ok_or_else(|| Error::Mismatch("the validation set's objects are not known".into()))?;
                finder.set_weights(weights);
                finder.score(&truth, batches, drop)
            }
        }
    }
}
