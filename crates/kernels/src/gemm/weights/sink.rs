//! What becomes of a weight gradient.

use crate::Isa;
use crate::buffer::Shared;
use crate::update::{SharedUpdate, Update};

/// Where a gradient goes.
pub enum Gradient<'a> {
    /// Into memory, in the weights' order.
    Store(&'a mut [f32]),
    /// Onto what is there.
    Add(&'a mut [f32]),
    /// Straight into the optimizer, a cache-sized piece at a time.
    Apply(Update<'a>),
}

pub(in crate::gemm) enum Sink<'a> {
    Store(Shared<'a, f32>),
    Add(Shared<'a, f32>),
    Apply(SharedUpdate<'a>),
}

impl Sink<'_> {
    /// # Safety
    /// Nothing else may touch the weights from `at` that the gradient covers.
    pub(in crate::gemm) unsafe fn take(&self, isa: Isa, at: usize, gradient: &[f32]) {
        // SAFETY: the caller has the range alone.
        unsafe {
            match self {
                Self::Store(out) => out.part(at..at + gradient.len()).copy_from_slice(gradient),
                Self::Add(out) => out.part(at..at + gradient.len()).iter_mut().zip(gradient).for_each(|(a, b)| *a += b),
                Self::Apply(update) => update.apply(isa, at, gradient),
            }
        }
    }

    /// The arrays that [`Self::take`] will read from `at`.
    pub(in crate::gemm) fn streams(&self, at: usize) -> Option<[*const f32; 2]> {
        match self {
            Self::Store(_) => None,
            Self::Add(out) => Some([out.at(at); 2]),
            Self::Apply(update) => Some(update.streams(at)),
        }
    }
}
