//! The kinds of repair, and the record of one.

use std::fmt;

use serde::{Deserialize, Serialize};

const NAMES_SHOWN: usize = 3;

/// One way in which an export is made trainable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RepairKind {
    /// Brings the batch to the first axis of each input and output.
    Axes,
    /// Frees a batch size that the exporter baked in.
    Batch,
    /// Puts back BatchNorm layers that were folded into their neighbours.
    Batchnorm,
    /// Puts back biases that were left out for being zero.
    Biases,
    /// Turns weights in Constant nodes into initializers.
    Constants,
    /// Takes apart the layers that onnxruntime fused with their activations.
    Fused,
    /// Puts back what TensorFlow removed from an untrained Keras model.
    Keras,
    /// Splits tensors that were merged because they happened to be equal.
    Merged,
    /// Puts Dropout and BatchNorm layers that were exported in training mode into inference mode.
    Mode,
    /// Moves weights out of local functions, branches and loops.
    Nested,
    /// Lets scikit-learn's linear models train, and keeps the other steps of a pipeline as they were fitted.
    Sklearn,
    /// Makes one node of a softmax that was spelt out.
    Softmax,
    /// Keeps masks, sine tables and other fixed tensors from training.
    Tables,
    /// Ties an embedding to its transposed copy.
    Tied,
}

impl RepairKind {
    /// The kinds that runs of the first edition did not have, and so do not get when they are resumed.
    #[doc(hidden)]
    pub const SINCE_SECOND_EDITION: [Self; 7] =
        [Self::Axes, Self::Fused, Self::Keras, Self::Mode, Self::Nested, Self::Sklearn, Self::Softmax];
}

impl fmt::Display for RepairKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A repair that a model needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// Which one.
    pub kind: RepairKind,
    /// Whether it worked.
    pub applied: bool,
    /// What was done, or why it could not be.
    pub summary: String,
    /// The nodes or tensors that it touched.
    pub names: Vec<String>,
}

impl Repair {
    pub(crate) fn applied(kind: RepairKind, summary: impl Into<String>, names: Vec<String>) -> Self {
        Self { kind, applied: true, summary: summary.into(), names }
    }

    pub(crate) fn failed(kind: RepairKind, summary: impl Into<String>) -> Self {
        Self { kind, applied: false, summary: summary.into(), names: Vec::new() }
    }
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.summary)?;
        let (shown, rest) = self.names.split_at(self.names.len().min(NAMES_SHOWN));
        match (shown.join("`, `"), rest.len()) {
            _ if shown.is_empty() => Ok(()),
            (shown, 0) => write!(f, " (`{shown}`)"),
            (shown, more) => write!(f, " (`{shown}` and {more} more)"),
        }
    }
}
