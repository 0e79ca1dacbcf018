//! How a model's output is compared with targets.

use std::fmt;

use onnxfit_data::{Batch, TARGET};
use onnxfit_graph::{Builder, IGNORED_TARGET, Problem, Value};
use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::detect::Convention;
use crate::error::batch_shape;
use crate::feed::without_ones;
use crate::hidden::Hidden;
use crate::network::Activation;
use crate::{Error, Network, Result};

/// What a model learns to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// Give classes, by mean cross-entropy.
    Classify,
    /// Give numbers, by mean squared error.
    Regress,
    /// Give a box, a class and a score for each object in an image.
    Detect,
    /// The same, with a mask for each object.
    Segment,
}

impl Task {
    /// Whether the answer for an image is a list of objects.
    pub fn finds_objects(self) -> bool {
        matches!(self, Self::Detect | Self::Segment)
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classify => "classify",
            Self::Regress => "regress",
            Self::Detect => "detect",
            Self::Segment => "segment",
        })
    }
}

/// A loss, and with it the meaning of a model's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Criterion {
    /// One class at each position.
    CrossEntropy {
        /// The output's axis that runs over the classes.
        axis: usize,
    },
    /// A yes or a no for each element.
    Binary,
    /// A number for each element.
    SquaredError,
    /// The output is the loss.
    Own,
    /// The outputs describe objects.
    Detection(Convention),
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CrossEntropy { .. } => "cross-entropy",
            Self::Binary => "binary cross-entropy",
            Self::SquaredError => "mean squared error",
            Self::Own => "the model's own loss",
            Self::Detection(convention) => return convention.form.fmt(f),
        })
    }
}

/// A batch's targets, in the type that the loss takes.
pub(crate) struct Targets {
    pub tensor: Tensor,
    /// How many terms the mean loss has.
    pub count: usize,
}

impl Criterion {
    /// The criterion under which the network's output for `sample` can be compared with targets of this shape.
    pub(crate) fn choose(
        task: Task,
        network: &Network,
        sample: &Batch,
        target: &[usize],
        is_one_hot: bool,
    ) -> Result<Self> {
        let output = network.output_shape(sample)?;
        let picks_one_class = match network.activation() {
            Some(activation) => activation == Activation::Softmax,
            None => is_one_hot && without_ones(target).len() == 1,
        };
        let mut candidates = match task {
            Task::Regress => vec![Self::SquaredError],
            Task::Classify if picks_one_class => Vec::new(),
            Task::Classify => vec![Self::Binary],
            Task::Detect | Task::Segment => Vec::new(),
        };
        if task == Task::Classify {
            candidates.extend(class_axes(output.len() + 1).map(|axis| Self::CrossEntropy { axis }));
        }
        let fitting = candidates.into_iter().find(|criterion| criterion.fits(&output, target));
        fitting.ok_or_else(|| misfit(sample, network.output(), &output, target))
    }

    /// The likeliest criterion for an output that comes with no targets.
    pub fn guess(task: Option<Task>, network: &Network, sample: &Batch) -> Result<Self> {
        let output = network.output_shape(sample)?;
        let axis = class_axes(output.len() + 1).find(|axis| output[axis - 1] > 1);
        let is_hidden = task.is_none() && Hidden::of(network, &output).is_some_and(|hidden| hidden.is_certain);
        Ok(match (task, network.activation(), axis) {
            _ if is_hidden => Self::SquaredError,
            (Some(Task::Regress), ..) | (None, None, None) => Self::SquaredError,
            (_, Some(Activation::Sigmoid), _) | (.., None) => Self::Binary,
            (.., Some(axis)) => Self::CrossEntropy { axis },
        })
    }

    /// Whether the loss is taken before a trailing Softmax or Sigmoid.
    pub fn takes_logits(self) -> bool {
        matches!(self, Self::CrossEntropy { .. } | Self::Binary)
    }

    /// The number of classes that one sample's output of this shape tells apart, if a target names just one of them.
    pub fn classes(self, output: &[usize]) -> Option<usize> {
        match self {
            Self::CrossEntropy { axis } => output.get(axis.checked_sub(1)?).copied(),
            Self::Binary => without_ones(output).is_empty().then_some(2),
            Self::SquaredError | Self::Own | Self::Detection(_) => None,
        }
    }

    /// Both shapes are those of one sample. Classes may also be given one-hot.
    fn fits(self, output: &[usize], target: &[usize]) -> bool {
        let target = without_ones(target);
        match self {
            Self::CrossEntropy { axis } => {
                let is_one_hot = || target == without_ones(output) && target.len() == 1;
                self.classes(output).is_some_and(|classes| classes > 1)
                    && (target == without_ones(&[&output[..axis - 1], &output[axis..]].concat()) || is_one_hot())
            }
            _ => target == without_ones(output),
        }
    }

    /// Checks a batch's targets against one sample's `output` shape.
    pub(crate) fn targets(self, batch: &Batch, name: &str, output: &[usize]) -> Result<Targets> {
        if self == Self::Own {
            return Ok(Targets { tensor: Tensor::zeros(DType::F32, [batch.len()]), count: batch.len() });
        }
        let given = target_of(batch)?;
        if !self.fits(output, &given.shape()[1..]) {
            return Err(misfit(batch, name, output, &given.shape()[1..]));
        }
        let mut values = given.to_vec::<f64>();
        let classes = self.classes(output).unwrap_or(2);
        let is_labels = matches!(self, Self::CrossEntropy { .. });
        if is_labels && values.len() == batch.len() * output.iter().product::<usize>() {
            values = one_hot_labels(&values, classes, batch)?;
        }
        let is_ignored = |value: f64| self.takes_logits() && value == IGNORED_TARGET as f64;
        let fault = |value: f64| match self {
            _ if is_ignored(value) => None,
            Self::CrossEntropy { .. } if value.fract() != 0.0 => Some(format!("label {value} is not a whole number")),
            Self::CrossEntropy { .. } if !(0.0..classes as f64).contains(&value) => {
                Some(format!("label {value} is out of range for the model's {classes} classes, 0 to {}", classes - 1))
            }
            Self::Binary if !(0.0..=1.0).contains(&value) => {
                Some(format!("label {value} is out of range for a yes-or-no output, which takes 0 to 1"))
            }
            _ => (!(value as f32).is_finite()).then(|| format!("the target {value} is not a finite float32")),
        };
        if let Some((index, cause)) = values.iter().enumerate().find_map(|(index, &value)| Some((index, fault(value)?)))
        {
            return Err(batch.origin(index * batch.len() / values.len()).error(cause).into());
        }
        let count = values.iter().filter(|&&value| !is_ignored(value)).count();
        let tensor = Tensor::new([batch.len(), values.len() / batch.len()], values)?;
        Ok(Targets { tensor: tensor.cast(if is_labels { DType::I64 } else { DType::F32 }), count })
    }

    /// The terms of the loss, shaped like `targets`. Those of ignored targets are zero.
    pub(crate) fn terms(
        self,
        b: &Builder,
        output: Value,
        targets: Value,
        smoothing: f64,
    ) -> onnxfit_graph::Result<Value> {
        let shape = b.shape(targets);
        match self {
            Self::CrossEntropy { axis } => {
                let mut positions = b.shape(output);
                positions.remove(axis);
                b.reshape(b.cross_entropy(output, b.reshape(targets, positions)?, axis, smoothing)?, shape)
            }
            Self::Binary => {
                let counted = b.greater_or_equal(targets, b.scalar_like(targets, 0.0))?;
                let smoothed = b.add_scalar(b.mul_scalar(targets, 1.0 - smoothing)?, smoothing / 2.0)?;
                b.mask(counted, b.binary_cross_entropy(b.reshape(output, shape)?, smoothed)?)
            }
            Self::SquaredError => b.square(b.sub(b.reshape(output, shape)?, targets)?),
            Self::Own => b.broadcast(b.mean_all(output)?, shape),
            Self::Detection(_) => Err(b.error("Loss", &[output], Problem::Invalid("it needs a detector".into()))),
        }
    }
}

/// Where the classes of an output may lie, likeliest first: last in `[N, T, C]`, and second in `[N, C, H, W]`.
fn class_axes(rank: usize) -> impl Iterator<Item = usize> {
    let axes = if rank == 3 { [2, 1] } else { [1, rank - 1] };
    axes.into_iter().filter(move |_| rank > 1)
}

fn target_of(batch: &Batch) -> Result<&Tensor> {
    batch.target().ok_or_else(|| Error::Mismatch(format!("{} has no `{TARGET}`", batch.origin(0).path())))
}

fn misfit(batch: &Batch, name: &str, output: &[usize], target: &[usize]) -> Error {
    let (file, output, target) = (batch.origin(0), batch_shape(output), batch_shape(target));
    Error::Mismatch(format!(
        "the targets of {} have shape {target}, which does not fit the model's output `{name}` of shape {output}",
        file.path()
    ))
}

fn one_hot_labels(values: &[f64], classes: usize, batch: &Batch) -> Result<Vec<f64>> {
    let label = |(sample, row): (usize, &[f64])| {
        let is_lone = row.iter().filter(|&&value| value != 0.0).count() == 1;
        let hot = row.iter().position(|&value| value == 1.0).filter(|_| is_lone);
        let cause = "the model picks one class, so a target must be a label or have a single 1 among zeros";
        Ok(hot.ok_or_else(|| batch.origin(sample).error(cause))? as f64)
    };
    values.chunks(classes).enumerate().map(label).collect()
}
