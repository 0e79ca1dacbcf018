//! What the loader hands out.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use onnxfit_tensor::Tensor;

use crate::loader::Provenance;
use crate::{Error, NamedTensors, Origin, Result};

/// The name of the tensor that holds what a model should learn to give.
pub const TARGET: &str = "target";

/// A record's place in its reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SampleId {
    /// The index of the chunk.
    pub chunk: usize,
    /// The index within the chunk.
    pub record: usize,
}

/// Named tensors whose first axis runs over samples, and where each sample came from.
///
/// With several workers this is one worker's share of a global batch. A share can be empty; it then has no tensors.
#[derive(Clone)]
pub struct Batch {
    pub(crate) tensors: NamedTensors,
    pub(crate) ids: Vec<SampleId>,
    pub(crate) number: u64,
    pub(crate) offset: usize,
    pub(crate) global_len: usize,
    pub(crate) provenance: Option<Arc<Provenance>>,
}

impl Batch {
    /// A batch of these tensors, which must agree in their first axis.
    pub fn new(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Result<Self> {
        let tensors: NamedTensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
        let len = common_len(&tensors).map_err(Error::Options)?;
        let ids = (0..len).map(|record| SampleId { chunk: 0, record }).collect();
        Ok(Self { tensors, ids, number: 0, offset: 0, global_len: len, provenance: None })
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Every tensor, in the reader's order.
    pub fn tensors(&self) -> &[(String, Tensor)] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor)
    }

    /// The tensor named [`TARGET`].
    pub fn target(&self) -> Option<&Tensor> {
        self.get(TARGET)
    }

    /// Every tensor but the target and those named `target/...`, such as [`BOXES`](crate::BOXES).
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let inputs = self.tensors.iter().filter(|(name, _)| name.split('/').next() != Some(TARGET));
        inputs.map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Takes the tensors out.
    pub fn into_tensors(mut self) -> NamedTensors {
        std::mem::take(&mut self.tensors)
    }

    /// Each sample's place in its reader.
    pub fn ids(&self) -> &[SampleId] {
        &self.ids
    }

    /// The file and row that a sample came from.
    ///
    /// # Panics
    /// If `sample` is not below [`len`](Self::len).
    pub fn origin(&self, sample: usize) -> Origin {
        let id = self.ids[sample];
        let known = self.provenance.as_ref().and_then(|provenance| provenance.origin(id));
        known.unwrap_or_else(|| Origin::file(format_args!("sample {}", id.record)))
    }

    /// Which batch of its epoch this is, counted from 0.
    #[doc(hidden)]
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The position of the first sample within the global batch.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The size of the global batch, over all workers and before bad samples are skipped.
    pub fn global_len(&self) -> usize {
        self.global_len
    }

    /// A copy of some of the samples. The range is clipped to the batch.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len());
        let range = range.start.min(end)..end;
        if range.len() == self.len() {
            return self.clone();
        }
        let rows = |(name, tensor): &(String, Tensor)| {
            let rows = take_rows(tensor, range.clone()).expect("every tensor has a row for each sample");
            (name.clone(), rows)
        };
        Self {
            tensors: self.tensors.iter().map(rows).collect(),
            ids: self.ids[range.clone()].to_vec(),
            number: self.number,
            offset: self.offset + range.start,
            global_len: self.global_len,
            provenance: self.provenance.clone(),
        }
    }

    /// The batch cut into `parts` nearly equal slices, leaving out empty ones.
    pub fn split(&self, parts: usize) -> impl Iterator<Item = Self> {
        let parts = parts.max(1).min(self.len());
        (0..parts).map(move |part| self.slice(share(self.len(), parts, part)))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Some(provenance) = &self.provenance {
            provenance.recycle(self.tensors.drain(..).map(|(_, tensor)| tensor));
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).field("tensors", &self.tensors).finish_non_exhaustive()
    }
}

/// Part `index` of `0..len` cut into `parts` nearly equal ranges, the longer ones first.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// The size of the first axis, on which all tensors must agree.
pub(crate) fn common_len(tensors: &[(String, Tensor)]) -> Result<usize, String> {
    let Some((first_name, first)) = tensors.first() else { return Ok(0) };
    let len = *first.shape().first().ok_or_else(|| format!("`{first_name}` has no axis for samples"))?;
    match tensors.iter().find(|(_, tensor)| tensor.shape().first() != Some(&len)) {
        Some((name, other)) => {
            Err(format!("`{first_name}` is {} but `{name}` is {}: their first axes differ", first.ty(), other.ty()))
        }
        None => Ok(len),
    }
}

/// The given rows of the first axis.
pub(crate) fn take_rows(tensor: &Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Result<Tensor> {
    let row_shape = &tensor.shape()[1..];
    let row_bytes = row_shape.iter().product::<usize>() * tensor.dtype().size();
    let shape = [&[rows.len()], row_shape].concat();
    let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
    for row in rows {
        bytes.extend_from_slice(&tensor.bytes()[row * row_bytes..][..row_bytes]);
    }
    Ok(Tensor::from_bytes(tensor.dtype(), shape, &bytes)?)
}
