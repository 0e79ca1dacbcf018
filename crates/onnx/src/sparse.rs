//! Sparse initializers, which are made dense when a model is read.

use onnxfit_tensor::Tensor;
use prost::Message;

use crate::error::Checked;
use crate::file::MAX_FILE_BYTES;
use crate::proto::{GraphProto, RawData, SparseTensorProto, TensorProto};

/// Replaces a graph's sparse initializers by dense ones of the same names.
pub(crate) fn densify(graph: &mut GraphProto) -> Checked<()> {
    let mut room = MAX_FILE_BYTES;
    for encoded in std::mem::take(&mut graph.sparse_initializer) {
        let sparse = SparseTensorProto::decode(encoded).map_err(|_| "a sparse initializer is damaged")?;
        let dense = dense(&sparse, &mut room).map_err(|reason| format!("tensor '{}': {reason}", sparse.values.name))?;
        graph.initializer.push(dense);
    }
    Ok(())
}

fn dense(sparse: &SparseTensorProto, room: &mut usize) -> Checked<TensorProto> {
    let SparseTensorProto { values, indices, dims } = sparse;
    let dense = TensorProto {
        name: values.name.clone(),
        dims: dims.clone(),
        data_type: values.data_type,
        ..Default::default()
    };
    let ty = dense.checked_type()?;
    let (size, values) = (ty.dtype.size(), values.to_tensor()?);
    *room = room
        .checked_sub(ty.count() * size)
        .ok_or_else(|| format!("made dense, the sparse tensors are past the limit of {MAX_FILE_BYTES} bytes"))?;
    let mut bytes = vec![0; ty.count() * size];
    if values.count() > 0 {
        for (place, value) in places(&indices.to_tensor()?, values.count(), &ty.shape)?.into_iter().enumerate() {
            bytes[value * size..][..size].copy_from_slice(&values.bytes()[place * size..][..size]);
        }
    }
    Ok(TensorProto { raw_data: Some(RawData::Bytes(bytes.into())), ..dense })
}

/// Each value has a position in the flattened tensor, or else one along each axis.
fn places(indices: &Tensor, count: usize, shape: &[usize]) -> Checked<Vec<usize>> {
    let sizes = if indices.shape().len() == 1 { vec![shape.iter().product()] } else { shape.to_vec() };
    if indices.count() != count * sizes.len() || sizes.is_empty() {
        return Err("its indices do not match its values".into());
    }
    let place = |index: &[i64]| {
        index.iter().zip(&sizes).try_fold(0, |place, (&at, &size)| {
            usize::try_from(at).ok().filter(|&at| at < size).map(|at| place * size + at)
        })
    };
    let places: Option<_> = indices.to_vec::<i64>().chunks(sizes.len()).map(place).collect();
    places.ok_or_else(|| format!("an index is outside its shape {shape:?}"))
}
