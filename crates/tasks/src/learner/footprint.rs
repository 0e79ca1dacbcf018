//! How much memory a learner's steps, snapshots and evaluations take.

use std::sync::atomic::Ordering;

use onnxfit_data::Batch;
use onnxfit_runtime::Parameters;
use onnxfit_runtime::memory::{self, MemoryBudget, Reservation};
use onnxfit_tensor::borrowed;

use super::ModelLearner;
use super::snapshot::Shared;
use crate::Result;

/// The bytes of what a run copies.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Footprint {
    /// The weights that training changes, and so one snapshot.
    pub changing: usize,
    pub optimizer: usize,
    /// What writing a model takes for a moment.
    pub saving: usize,
}

impl Shared {
    /// The changed weights are unpacked and then encoded. The others are written from where they are.
    fn saving_bytes(&self) -> usize {
        2 * self.changing_bytes + self.undo.merged_bytes()
    }

    pub(super) fn reserve_for_saving(&self) -> Reservation {
        self.options.device().memory().reserve(self.saving_bytes())
    }

    pub(super) fn reserve_for_scoring(&self) -> Reservation {
        self.options.device().memory().reserve(self.scoring_bytes.load(Ordering::Relaxed))
    }
}

pub(super) fn bytes_of(store: &Parameters, names: impl IntoIterator<Item = impl AsRef<str>>) -> usize {
    names.into_iter().filter_map(|name| store.ty(name.as_ref())).map(|ty| ty.count() * ty.dtype.size()).sum()
}

#[doc(hidden)]
impl ModelLearner {
    pub fn footprint(&self) -> Footprint {
        Footprint {
            changing: self.shared.changing_bytes,
            optimizer: bytes_of(self.trainer.parameters(), self.trainer.state_names()),
            saving: self.shared.saving_bytes(),
        }
    }

    /// What steps, evaluations and the writing of models share.
    pub fn memory_budget(&self) -> &MemoryBudget {
        self.shared.options.device().memory()
    }

    /// Has each evaluation set so many bytes of that aside, besides its arena.
    pub fn set_scoring_bytes(&self, bytes: usize) {
        self.shared.scoring_bytes.store(bytes, Ordering::Relaxed);
    }

    /// The most tokens of a text, if the model reads texts.
    pub fn max_tokens(&self) -> Option<usize> {
        self.shared.metadata.text.as_ref().map(|text| text.max_length)
    }

    /// Whether a batch of so many samples may have to be gathered in parts.
    pub fn must_accumulate(&self, samples: usize) -> bool {
        self.shared.task.windowed().is_some() || self.shared.network.fixed_batch().is_some_and(|size| samples > size)
    }

    /// The arena for learning from `part`, given so many bytes. Nothing is run.
    pub fn step_memory(&mut self, part: &Batch, accumulates: bool, budget: usize) -> Result<memory::Footprint> {
        let (inputs, _) = self.inputs(&self.passes(part)?[0], 0, |_| 1.0)?;
        self.trainer.footprint(&borrowed(&inputs), accumulates, budget)
    }
}
