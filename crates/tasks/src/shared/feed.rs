//! Matching a batch's tensors to a model's inputs.

use onnxfit_data::{Batch, IMAGE, NamedTensors, TARGET};
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use crate::{Error, Network, Result};

/// The input by which Hugging Face's detectors are told which pixels are not padding.
const PIXEL_MASK: &str = "pixel_mask";

/// A tensor for each input. A name decides, and else a lone tensor goes to the first input that is left.
///
/// A model that computes its own loss gets the target in the same way.
pub(crate) fn feed(network: &Network, inputs: &[ValueSpec], batch: &Batch) -> Result<NamedTensors> {
    let is_bound = |name: &str| bound_scalar(network.model(), name).is_some();
    let is_spare = |name: &str| inputs.iter().all(|input| input.name != name) && !is_bound(name);
    let mut spare: Vec<&Tensor> = batch.inputs().filter(|(name, _)| is_spare(name)).map(|(_, tensor)| tensor).collect();
    if let ([row], true) = (&spare[..], takes_columns(inputs) && batch.inputs().count() == 1)
        && row.shape()[1..] == [inputs.len()]
    {
        let values = row.to_vec::<f64>();
        let column = |at: usize| Tensor::from_fn([batch.len()], |sample| values[sample * inputs.len() + at]);
        let fitted = |(at, input): (usize, &ValueSpec)| Ok((input.name.clone(), fit(input, &column(at), batch)?));
        return inputs.iter().enumerate().map(fitted).collect();
    } else if spare.len() > 1 {
        spare.clear();
    }
    spare.extend(batch.target().filter(|_| network.computes_loss() && is_spare(TARGET)));
    let mut spare = spare.into_iter();
    let matched = |input: &ValueSpec| {
        if let Some(mask) = full_pixel_mask(input, batch) {
            return Ok((input.name.clone(), mask));
        }
        if let Some(zeros) = zero_state(network, input, batch) {
            return Ok((input.name.clone(), zeros));
        }
        if let Some(entry) =
            network.cache().iter().find(|entry| entry.input == input.name && batch.get(&input.name).is_none())
        {
            return Ok((input.name.clone(), entry.zeros(batch.len(), 0)));
        }
        let tensor = batch.get(&input.name).or_else(|| spare.next()).ok_or_else(|| missing(input, batch))?;
        Ok((input.name.clone(), fit(input, tensor, batch)?))
    };
    // A state's shape may be open only because another input is missing, so that one is reported first.
    let mut fed = Vec::from_iter(inputs.iter().map(matched));
    let is_state = |input: &ValueSpec| network.state_inputs().contains(&input.name);
    let first_fault = inputs.iter().zip(&fed).position(|(input, fed)| fed.is_err() && !is_state(input));
    fed.swap(0, first_fault.unwrap_or(0));
    fed.into_iter().collect()
}

/// Whether there is an input for each column of a table, as skl2onnx makes of a data frame.
pub(crate) fn takes_columns(inputs: &[ValueSpec]) -> bool {
    inputs.len() > 1 && inputs.iter().all(|input| matches!(input.shape.as_deref(), Some([_, Dim::Fixed(1)])))
}

/// The value that a scalar input of this name is held at.
fn bound_scalar(model: &Model, name: &str) -> Option<Tensor> {
    model.stored(name)?.dims.is_empty().then_some(())?;
    model.graph().input.iter().find(|input| input.name == name).and_then(|_| model.tensor(name).ok())
}

/// Refuses a sample that asks for another value of a scalar input than the one that it is held at.
pub(crate) fn check_scalars(model: &Model, batch: &Batch) -> Result<()> {
    for (name, tensor) in batch.inputs().filter(|(_, tensor)| tensor.count() == batch.len()) {
        let Some(bound) = bound_scalar(model, name) else { continue };
        let (values, held) = (tensor.cast(bound.dtype()).to_vec::<f64>(), bound.to_vec::<f64>()[0]);
        if let Some(sample) = values.iter().position(|&value| value != held) {
            let cause =
                format!("`{name}` is {}, but the model takes one value for all samples, here {held}", values[sample]);
            return Err(batch.origin(sample).error(cause).into());
        }
    }
    Ok(())
}

fn zero_state(network: &Network, input: &ValueSpec, batch: &Batch) -> Option<Tensor> {
    (network.state_inputs().contains(&input.name) && batch.get(&input.name).is_none()).then_some(())?;
    let sample = input.shape.as_ref()?.iter().skip(1).map(Dim::fixed);
    let shape = [Some(batch.len())].into_iter().chain(sample).collect::<Option<Vec<_>>>()?;
    onnxfit_tensor::shape::checked_count(&shape).filter(|&count| count <= 1 << 30)?;
    Some(Tensor::zeros(DType::F32, shape))
}

fn full_pixel_mask(input: &ValueSpec, batch: &Batch) -> Option<Tensor> {
    let images = batch.get(IMAGE).filter(|_| input.name == PIXEL_MASK && batch.get(PIXEL_MASK).is_none())?;
    let ([_, height, width], [rows, columns]) = (input.shape.as_deref()?, *images.shape().last_chunk()?) else {
        return None;
    };
    let dtype = input.dtype.filter(|dtype| !dtype.is_float()).unwrap_or(DType::F32);
    Some(Tensor::full(dtype, [batch.len(), height.fixed().unwrap_or(rows), width.fixed().unwrap_or(columns)], 1.0))
}

fn missing(input: &ValueSpec, batch: &Batch) -> Error {
    let held: Vec<String> =
        batch.tensors().iter().map(|(name, tensor)| format!("`{name}` {}", shown(tensor))).collect();
    let (file, name) = (batch.origin(0), &input.name);
    Error::input(format!(
        "{} has nothing for the model's input `{name}`, which is {input}; it has {}",
        file.path(),
        held.join(", ")
    ))
}

fn shown(tensor: &Tensor) -> String {
    format!("{}{}", tensor.dtype(), batch_shape(&tensor.shape()[1..]))
}

fn fit(input: &ValueSpec, tensor: &Tensor, batch: &Batch) -> Result<Tensor> {
    let misfit = |why: &str| {
        let (file, name, given) = (batch.origin(0), &input.name, shown(tensor));
        Error::input(format!("{} gives {given}{why}, but the model's input `{name}` is {input}", file.path()))
    };
    let mut fitted = tensor.clone();
    if let Some(dims) = &input.shape {
        let lacks_axis = dims.len() == tensor.shape().len() + 1;
        let why = if lacks_axis { " (the first axis runs over the samples, even if there is just one)" } else { "" };
        let sample =
            dims.get(1..).and_then(|dims| sample_shape(dims, &tensor.shape()[1..])).ok_or_else(|| misfit(why))?;
        fitted = tensor.reshape([&[batch.len()], &sample[..]].concat())?;
    }
    let dtype = input.dtype.unwrap_or(tensor.dtype());
    if dtype.is_float() {
        return Ok(fitted.cast(DType::F32));
    }
    let cast = fitted.cast(dtype);
    if dtype != tensor.dtype() && cast.cast(tensor.dtype()) != fitted {
        return Err(misfit(&format!(" with values that {dtype} cannot hold")));
    }
    Ok(cast)
}

/// The shape under which a sample fits `dims`: it may gain or lose axes of size 1, or be flattened or unflattened.
fn sample_shape(dims: &[Dim], sample: &[usize]) -> Option<Vec<usize>> {
    let allows = |dim: &Dim, size: usize| dim.fixed().is_none_or(|fixed| fixed == size);
    if dims.len() == sample.len() && dims.iter().zip(sample).all(|(dim, &size)| allows(dim, size)) {
        return Some(sample.to_vec());
    }
    let given = without_ones(sample);
    let wanted = dims.iter().filter(|dim| dim.fixed() != Some(1)).count();
    if wanted == given.len() {
        let mut sizes = given.into_iter();
        let next = |dim: &Dim| if dim.fixed() == Some(1) { Some(1) } else { sizes.next().filter(|&n| allows(dim, n)) };
        return dims.iter().map(next).collect();
    }
    let fixed: Vec<usize> = dims.iter().map(Dim::fixed).collect::<Option<_>>()?;
    let holds_as_many = onnxfit_tensor::shape::checked_count(&fixed) == Some(given.iter().product());
    (holds_as_many && wanted.min(given.len()) == 1).then_some(fixed)
}

pub(crate) fn without_ones(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// Shows the shape of a batch as `[N, 3, 8]`, given that of one sample.
pub(crate) fn batch_shape(sample: &[usize]) -> String {
    format!("[N{}]", sample.iter().map(|size| format!(", {size}")).collect::<String>())
}

/// A batch in pieces of at most `size` samples.
pub(crate) fn parts(batch: &Batch, size: Option<usize>) -> impl Iterator<Item = Batch> + use<'_> {
    let size = size.unwrap_or(batch.len()).max(1);
    (0..batch.len()).step_by(size).map(move |start| batch.slice(start..start.saturating_add(size)))
}

/// Repeats a tensor's rows until there are `rows` of them.
pub(crate) fn padded(tensor: Tensor, rows: usize) -> Result<Tensor> {
    let given = tensor.shape()[0];
    if given >= rows {
        return Ok(tensor);
    }
    let shape = [&[rows], &tensor.shape()[1..]].concat();
    let too_large = || Error::input(format!("the model's fixed batch size of {rows} is too large"));
    let bytes = (tensor.bytes().len() / given).checked_mul(rows).filter(|&n| n <= 1 << 32).ok_or_else(too_large)?;
    let repeated: Vec<u8> = tensor.bytes().iter().copied().cycle().take(bytes).collect();
    Ok(Tensor::from_bytes(tensor.dtype(), shape, &repeated)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_reshaped_only_where_that_is_unambiguous() {
        let fit = |dims: &[usize], sample: &[usize]| {
            let dims: Vec<Dim> = dims.iter().map(|&n| if n == 0 { Dim::Unknown } else { Dim::Fixed(n) }).collect();
            sample_shape(&dims, sample)
        };
        assert_eq!(fit(&[1, 0, 0], &[8, 6]), Some(vec![1, 8, 6]));
        assert_eq!(fit(&[1, 8, 8], &[64]), Some(vec![1, 8, 8]));
        assert_eq!(fit(&[64], &[1, 8, 8]), Some(vec![64]));
        assert_eq!(fit(&[1], &[]), Some(vec![1]));
        assert_eq!(fit(&[3, 8, 8], &[8, 8, 3]), None);
        assert_eq!(fit(&[4, 16], &[2, 4, 8]), None);
        assert_eq!(fit(&[1, 0, 0], &[64]), None);
        assert_eq!(fit(&[5], &[4]), None);
    }
}
