//! Testing whether an axis runs over samples: a change to one slice along it must reach one slice of each output.

use onnxfit_error::ErrorKind;
use onnxfit_graph::RandomStream;
use onnxfit_onnx::{Dim, Model, ValueSpec, WeightKind};
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::Result;
use crate::evaluator::Evaluator;

/// The sizes that are tried for free axes other than the batch, if the data gives none. Models of sound need
/// hundreds of samples.
const FREE_SIZES: [usize; 3] = [32, 512, 4096];
/// The largest input that is made up.
const MAX_BYTES: usize = 1 << 26;
/// What other samples may change by rounding, as a share of what the changed one does.
const LEAK: f64 = 1e-4;

/// How an output depends on the slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dependence {
    /// Each slice along this axis follows from its own sample.
    Batched(usize),
    /// It is the same whatever the samples are.
    Constant,
    Mixed,
}

pub(super) struct Output {
    pub name: String,
    pub shape: Vec<usize>,
    pub dependence: Dependence,
}

/// Runs a model on made-up inputs.
pub(super) struct Probe {
    inputs: Vec<ValueSpec>,
    /// For each input, the shape of one sample of the data, or none.
    given: Vec<Vec<usize>>,
    outputs: Vec<String>,
    evaluator: Evaluator,
}

impl Probe {
    /// Each of the model's inputs must declare its type and shape. `sample` is a batch of the data, or empty.
    pub fn new(model: &Model, sample: &[(String, Tensor)], session: &SessionOptions) -> Result<Self> {
        let outputs = model.outputs().into_iter().filter(|output| output.dtype.is_some());
        let outputs = Vec::from_iter(outputs.map(|output| output.name));
        // A matrix of zeros, as some new layers have, would hide what flows through it.
        let mut noisy = Vec::new();
        for weight in model.weights().into_iter().filter(|w| w.kind == WeightKind::Trainable && w.ty.shape.len() > 1) {
            if model.stored(&weight.name).and_then(|stored| stored.uniform_value()) == Some(0.0) {
                noisy.push((weight.name, Tensor::from_fn(weight.ty.shape, |at| noise(0, at) - 0.5)));
            }
        }
        let evaluator = Evaluator::new(&model.with_weights(noisy)?, outputs.clone(), |_, value| Ok(value), session)?;
        let inputs = model.inputs();
        let given = inputs.iter().map(|input| sample_shape(input, sample).unwrap_or_default().to_vec()).collect();
        Ok(Self { inputs, given, outputs, evaluator })
    }

    /// The outputs for `count` samples along the `axes`, one for each input. There are none if the model does not run so.
    pub fn run(&mut self, axes: &[usize], count: usize) -> Result<Option<Vec<Output>>> {
        let mut tried = Vec::new();
        for free in FREE_SIZES {
            let ty = |((input, given), &batch): ((&ValueSpec, &Vec<usize>), &usize)| {
                let dims = input.shape.as_deref().unwrap_or_default();
                let mut given = given.iter().copied().filter(|_| given.len() + 1 == dims.len());
                let size = |(axis, dim): (usize, &Dim)| match axis == batch {
                    true => count,
                    false => dim.fixed().or(given.next()).unwrap_or(free),
                };
                TensorType::new(input.dtype.unwrap_or(DType::F32), Vec::from_iter(dims.iter().enumerate().map(size)))
            };
            let types = Vec::from_iter(self.inputs.iter().zip(&self.given).zip(axes).map(ty));
            if types == tried || types.iter().any(|ty| ty.checked_bytes().is_none_or(|bytes| bytes > MAX_BYTES)) {
                break;
            }
            match self.compare(&types, axes, count) {
                Err(error) if error.kind() != ErrorKind::System => tried = types,
                outputs => return outputs.map(Some),
            }
        }
        Ok(None)
    }

    fn compare(&mut self, types: &[TensorType], axes: &[usize], count: usize) -> Result<Vec<Output>> {
        let base = self.evaluate(types, axes, None)?;
        // Along time, a change flows one way only, so both ends are tried.
        let mut changed = Vec::new();
        for slice in [0, count - 1] {
            changed.push((slice, self.evaluate(types, axes, Some(slice))?));
        }
        let output = |(at, base): (usize, &Tensor)| {
            let shape = base.shape().to_vec();
            let changes = Vec::from_iter(changed.iter().map(|(slice, run)| (*slice, differences(base, &run[at]))));
            let is_own = |&axis: &usize| {
                shape[axis] == count && changes.iter().all(|(slice, change)| is_confined(change, &shape, axis, *slice))
            };
            let dependence = match (0..shape.len()).find(is_own) {
                Some(axis) => Dependence::Batched(axis),
                None if changes.iter().flat_map(|(_, change)| change).all(|&change| change == 0.0) => {
                    Dependence::Constant
                }
                None => Dependence::Mixed,
            };
            Output { name: self.outputs[at].clone(), shape, dependence }
        };
        Ok(base.iter().enumerate().map(output).collect())
    }

    fn evaluate(&mut self, types: &[TensorType], axes: &[usize], changed: Option<usize>) -> Result<Vec<Tensor>> {
        let tensor = |input: usize| {
            let (TensorType { dtype, shape }, name) = (&types[input], &self.inputs[input].name);
            // Masks, lengths and settings stay at 1, which is always valid. 0 and 1 are both valid token ids.
            let is_data = !shape.is_empty()
                && (input == 0 || (!name.to_lowercase().contains("mask") && (dtype.is_float() || shape.len() > 1)));
            let element = |at: usize| {
                let is_changed = changed == Some(coordinate(shape, axes[input], at));
                let value = if is_changed { 1.0 - noise(input, at) } else { noise(input, at) };
                match *dtype {
                    DType::U8 => (255.0 * value).round(),
                    dtype if dtype.is_float() => 2.0 * value - 1.0,
                    _ => value.round(),
                }
            };
            let tensor = Tensor::from_fn(shape.clone(), |at| if is_data { element(at) } else { 1.0 });
            (name.clone(), tensor.cast(*dtype))
        };
        self.evaluator.run(&Vec::from_iter((0..types.len()).map(tensor)))
    }
}

/// The shape of one sample of the data for this input. A lone array is for any.
pub(super) fn sample_shape<'a>(input: &ValueSpec, sample: &'a [(String, Tensor)]) -> Option<&'a [usize]> {
    let given = match sample {
        [only] => Some(only),
        _ => sample.iter().find(|(name, _)| *name == input.name),
    };
    given?.1.shape().get(1..)
}

fn noise(stream: usize, place: usize) -> f64 {
    RandomStream::new(stream as i64, 0).uniform(place as u64).into()
}

/// The place along an axis of an element in row-major order.
fn coordinate(shape: &[usize], axis: usize, element: usize) -> usize {
    element / shape[axis + 1..].iter().product::<usize>() % shape[axis]
}

fn differences(old: &Tensor, new: &Tensor) -> Vec<f64> {
    let pairs = old.to_vec::<f64>().into_iter().zip(new.to_vec::<f64>());
    pairs.map(|(old, new)| (old - new).abs()).map(|change| if change.is_finite() { change } else { 0.0 }).collect()
}

fn is_confined(changes: &[f64], shape: &[usize], axis: usize, slice: usize) -> bool {
    let [mut outside, mut inside] = [0.0f64; 2];
    for (element, &change) in changes.iter().enumerate() {
        let largest = if coordinate(shape, axis, element) == slice { &mut inside } else { &mut outside };
        *largest = largest.max(change);
    }
    outside <= LEAK * inside
}
