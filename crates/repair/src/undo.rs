//! From the graph that was trained back to the user's own.

use onnxfit_onnx::Model;

use crate::{Result, batchnorm, interface, tied};

/// The changes that served only training. The default holds none.
#[derive(Clone, Debug, Default)]
pub struct Undo {
    /// Values that were stored, and are now the transpose of an embedding.
    pub(crate) transposed: Vec<String>,
    pub(crate) norms: Vec<batchnorm::Restored>,
    pub(crate) interface: interface::Changes,
}

impl Undo {
    /// Whether the outputs that are put back would still make sense after a new head, for classes or for numbers.
    pub fn suits_new_head(&self, gives_classes: bool) -> bool {
        self.interface.suits_new_head(gives_classes)
    }

    /// Takes the changes out of a repaired model, which may have new weights and a new head by now.
    pub fn apply(&self, trained: &Model) -> Result<Model> {
        let folded = tied::store_copies(&batchnorm::fold(trained, &self.norms)?, &self.transposed)?;
        Ok(self.interface.undo(&folded)?.with_legal_constants()?)
    }
}
