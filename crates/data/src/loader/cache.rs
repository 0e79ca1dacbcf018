//! Memory that outlives a batch: decoded samples, and tensors to reuse.

use std::any::{Any, TypeId};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use onnxfit_tensor::{DType, Tensor};

use super::lock;
use crate::SampleId;

type Decoded = Arc<dyn Any + Send + Sync>;

/// Keeps decoded samples for as long as it seems that all of them will fit.
///
/// An epoch visits each sample once, so a cache of a small part of the data would only waste memory.
pub(crate) struct DecodedCache {
    open: AtomicBool,
    budget: usize,
    samples: Option<u64>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// A sample may have one of each type, such as its image and its mask.
    values: HashMap<(SampleId, TypeId), Decoded>,
    samples: HashSet<SampleId>,
    bytes: usize,
}

impl DecodedCache {
    pub(crate) fn new(budget: usize, samples: Option<u64>) -> Self {
        Self { open: AtomicBool::new(budget > 0), budget, samples, held: Mutex::default() }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Ordering::Relaxed)
    }

    pub(crate) fn get(&self, id: SampleId, kind: TypeId) -> Option<Decoded> {
        self.is_open().then(|| lock(&self.held).values.get(&(id, kind)).cloned()).flatten()
    }

    pub(crate) fn offer(&self, id: SampleId, value: Decoded, bytes: usize) {
        const ENTRY_BYTES: usize = 128;
        const ENOUGH_TO_JUDGE: usize = 16;
        if !self.is_open() {
            return;
        }
        let mut held = lock(&self.held);
        held.samples.insert(id);
        if held.values.insert((id, (*value).type_id()), value).is_none() {
            held.bytes += bytes + ENTRY_BYTES;
        }
        let expected = match self.samples {
            Some(all) if held.samples.len() >= ENOUGH_TO_JUDGE => (held.bytes / held.samples.len()) as u64 * all,
            _ => 0,
        };
        if held.bytes > self.budget || expected > self.budget as u64 {
            self.open.store(false, Ordering::Relaxed);
            *held = Held::default();
        }
    }
}

/// Large tensors of dropped batches. Writing to fresh pages costs about as much as resizing an image.
pub(crate) struct BufferPool {
    spare: Mutex<Spare>,
    capacity: usize,
}

#[derive(Default)]
struct Spare {
    tensors: Vec<Tensor>,
    /// Whether the reader asks for buffers at all.
    wanted: bool,
}

impl BufferPool {
    const WORTH_KEEPING: usize = 128 << 10;

    pub(crate) fn new(capacity: usize) -> Self {
        Self { spare: Mutex::default(), capacity }
    }

    pub(crate) fn take(&self, dtype: DType, shape: Vec<usize>) -> Tensor {
        let mut spare = lock(&self.spare);
        spare.wanted = true;
        let found = spare.tensors.iter().position(|tensor| tensor.dtype() == dtype && tensor.shape() == shape);
        let found = found.map(|index| spare.tensors.remove(index));
        drop(spare);
        found.unwrap_or_else(|| Tensor::zeros(dtype, shape))
    }

    pub(super) fn give(&self, tensor: Tensor) {
        if tensor.bytes().len() < Self::WORTH_KEEPING {
            return;
        }
        let mut spare = lock(&self.spare);
        if spare.wanted && self.capacity > 0 {
            if spare.tensors.len() == self.capacity {
                spare.tensors.remove(0);
            }
            spare.tensors.push(tensor);
        }
    }
}
