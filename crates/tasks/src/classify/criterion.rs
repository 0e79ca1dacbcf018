//! The two losses of a classifier, and the targets that each takes.

use std::fmt;

use onnxfit_data::{Batch, Target, TargetKind, TargetSummary};
use onnxfit_graph::{Builder, IGNORED_TARGET, Value};
use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::metrics::frequencies::LabelSpace;
use crate::shared::feed::without_ones;
use crate::shared::labels::is_numbered;
use crate::shared::network::Activation;
use crate::shared::scores;
use crate::{Network, Result, Targets};

/// A loss on logits, and with it the meaning of a model's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(super) enum Criterion {
    /// One class at each position. The output's `axis` runs over the classes.
    CrossEntropy { axis: usize },
    /// A yes or a no for each element.
    Binary,
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Binary { "binary cross-entropy" } else { "cross-entropy" })
    }
}

/// All shapes here are those of one sample.
impl Criterion {
    /// The criterion under which an output can be compared with targets of this shape.
    pub fn choose(network: &Network, output: &[usize], target: &[usize], is_one_hot: bool) -> Option<Self> {
        let picks_one_class = match network.activation() {
            Some(activation) => activation == Activation::Softmax,
            None => is_one_hot && without_ones(target).len() == 1,
        };
        let cross_entropies = class_axes(output).map(|axis| Self::CrossEntropy { axis });
        (!picks_one_class)
            .then_some(Self::Binary)
            .into_iter()
            .chain(cross_entropies)
            .find(|criterion| criterion.fits(output, target))
    }

    /// The likeliest criterion for an output that comes with no targets.
    pub fn guess(network: &Network, output: &[usize]) -> Self {
        let axis = likely_class_axis(output).filter(|_| network.activation() != Some(Activation::Sigmoid));
        axis.map_or(Self::Binary, |axis| Self::CrossEntropy { axis })
    }

    /// The number of classes that an output tells apart, if a target names just one of them.
    pub fn classes(self, output: &[usize]) -> Option<usize> {
        match self {
            Self::CrossEntropy { axis } => output.get(axis.checked_sub(1)?).copied(),
            Self::Binary => without_ones(output).is_empty().then_some(2),
        }
    }

    /// What is decided for a sample that has this output.
    pub fn space(self, output: &[usize]) -> LabelSpace {
        match (self, &without_ones(output)[..]) {
            // A lone logit for each step of a sequence.
            (Self::Binary, [_]) if matches!(output, [_, 1]) => {
                LabelSpace { groups: 1, classes: 2, has_positions: true }
            }
            (Self::Binary, &[groups]) => LabelSpace { groups, classes: 2, has_positions: false },
            (_, axes) => {
                LabelSpace { groups: 1, classes: self.classes(output).unwrap_or(2), has_positions: axes.len() > 1 }
            }
        }
    }

    /// Adds an offset to the logit of each class. Those of a yes-or-no output come in pairs.
    pub fn shifted(self, b: &Builder, logits: Value, offsets: Vec<f32>) -> onnxfit_graph::Result<Value> {
        let shape = b.shape(logits);
        let (offsets, axis) = match self {
            Self::CrossEntropy { axis } => (offsets, axis),
            Self::Binary => {
                let labels = (1..shape.len()).find(|&axis| shape[axis] > 1).unwrap_or(0);
                (offsets.chunks(2).map(|pair| pair[1] - pair[0]).collect(), labels)
            }
        };
        let mut along = vec![1; shape.len()];
        along[axis] = offsets.len();
        b.add(logits, b.cast(b.reshape(b.constant(Tensor::vector(offsets)), along)?, b.dtype(logits))?)
    }

    /// Classes may also be given one-hot.
    fn fits(self, output: &[usize], target: &[usize]) -> bool {
        let target = without_ones(target);
        let Self::CrossEntropy { axis } = self else { return target == without_ones(output) };
        let is_one_hot = || target == without_ones(output) && target.len() == 1;
        self.classes(output).is_some_and(|classes| classes > 1)
            && (target == without_ones(&[&output[..axis - 1], &output[axis..]].concat()) || is_one_hot())
    }

    /// The form in which the loader should give targets like these.
    pub fn encoding(self, target: &TargetSummary, output: &[usize], labels: &[String]) -> Target {
        let is_like_output = without_ones(&target.shape) == without_ones(output);
        if let Some(coding) = target.mask {
            Target::Mask(self.classes(output).unwrap_or(2), coding)
        } else if target.shape.iter().product::<usize>() == 1 && !is_numbered(labels) {
            Target::Classes(labels.to_vec())
        } else if is_like_output && matches!(target.kind, TargetKind::MultiHot | TargetKind::Real) {
            Target::MultiHot
        } else {
            Target::Indices(self.classes(output).unwrap_or(2))
        }
    }

    /// Checks a batch's targets against the output.
    pub fn targets(self, batch: &Batch, network: &Network, output: &[usize]) -> Result<Targets> {
        let given = scores::target_of(batch)?;
        if !self.fits(output, &given.shape()[1..]) {
            return Err(scores::shape_error(batch, network, output, &given.shape()[1..]));
        }
        let (mut values, classes, is_binary) =
            (given.to_vec::<f64>(), self.classes(output).unwrap_or(2), self == Self::Binary);
        if !is_binary && values.len() == batch.len() * output.iter().product::<usize>() {
            values = one_hot_labels(&values, classes, batch)?;
        }
        let is_ignored = |value: f64| value == IGNORED_TARGET as f64;
        let fault = |value: f64| match self {
            _ if is_ignored(value) => None,
            Self::Binary => (!(0.0..=1.0).contains(&value))
                .then(|| format!("label {value} is out of range for a yes-or-no output, which takes 0 to 1")),
            _ if value.fract() != 0.0 => Some(format!("label {value} is not a whole number")),
            _ => (!(0.0..classes as f64).contains(&value)).then(|| {
                format!("label {value} is out of range for the model's {classes} classes, 0 to {}", classes - 1)
            }),
        };
        let count = values.iter().filter(|&&value| !is_ignored(value)).count();
        Ok(Targets { count, ..scores::targets(batch, values, if is_binary { DType::F32 } else { DType::I64 }, fault)? })
    }

    /// The terms of the loss, shaped like `targets`. Those of ignored targets are zero.
    pub fn terms(self, b: &Builder, logits: Value, targets: Value, smoothing: f64) -> onnxfit_graph::Result<Value> {
        let shape = b.shape(targets);
        match self {
            Self::CrossEntropy { axis } => {
                let mut positions = b.shape(logits);
                positions.remove(axis);
                b.reshape(b.cross_entropy(logits, b.reshape(targets, positions)?, axis, smoothing)?, shape)
            }
            Self::Binary => {
                let counted = b.greater_or_equal(targets, b.scalar_like(targets, 0.0))?;
                let smoothed = b.add_scalar(b.mul_scalar(targets, 1.0 - smoothing)?, smoothing / 2.0)?;
                b.mask(counted, b.binary_cross_entropy(b.reshape(logits, shape)?, smoothed)?)
            }
        }
    }
}

/// Where a batch's classes may lie, likeliest first: last in `[N, T, C]`, and second in `[N, C, H, W]`.
fn class_axes(output: &[usize]) -> impl Iterator<Item = usize> + use<> {
    let last = output.len();
    (if last == 2 { [2, 1] } else { [1, last] }).into_iter().filter(move |_| last > 0)
}

/// The likeliest of those axes that is longer than 1.
pub(super) fn likely_class_axis(output: &[usize]) -> Option<usize> {
    class_axes(output).find(|axis| output[axis - 1] > 1)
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
