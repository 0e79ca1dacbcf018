//! From the graph that was trained back to the user's own.

use onnxfit_onnx::Model;

use crate::adapters::Adapters;
use crate::{Quantized, Result, batchnorm, interface, tied};

/// The changes that served only training. The default holds none.
#[derive(Clone, Debug, Default)]
pub struct Undo {
    /// Values that were stored, and are now the transpose of an embedding.
    pub(crate) transposed: Vec<String>,
    pub(crate) norms: Vec<batchnorm::Restored>,
    pub(crate) interface: interface::Changes,
    pub(crate) adapters: Option<Adapters>,
    /// What a quantised model had in the place of its twin's float nodes.
    pub quantized: Option<Quantized>,
}

impl Undo {
    /// Whether the outputs that are put back would still make sense after a new head, for classes or for numbers.
    pub fn suits_new_head(&self, gives_classes: bool) -> bool {
        self.interface.suits_new_head(gives_classes)
    }

    /// The bytes of the matrices that [`apply`](Self::apply) makes anew, by adding their adapters to them.
    pub fn merged_bytes(&self) -> usize {
        self.adapters.as_ref().map_or(0, |adapters| adapters.merged_bytes)
    }

    /// Takes the changes out of a repaired model, which may have new weights and a new head by now.
    pub fn apply(&self, trained: &Model) -> Result<Model> {
        let merged = self.merge_adapters(trained)?;
        let folded = tied::store_copies(&batchnorm::fold(&merged, &self.norms)?, &self.transposed)?;
        let own = self.interface.undo(&folded)?;
        Ok(self.quantized.iter().try_fold(own, |own, quantized| quantized.put_back(&own))?.with_legal_constants()?)
    }
}
