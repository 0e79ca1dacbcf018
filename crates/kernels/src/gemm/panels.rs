//! The order in which weights are kept for the register tile.

use crate::{Convolution, Isa};

/// Weights ordered by group, panel of outputs, tap, input channel, and output within the panel. The last panel is
/// narrower rather than padded, so this is a permutation, and elementwise work can ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Panels {
    pub(crate) groups: usize,
    /// Output channels in each group.
    pub(crate) outputs: usize,
    /// Input channels in each group.
    pub(crate) inputs: usize,
    pub(crate) taps: usize,
    pub(crate) width: usize,
}

impl Panels {
    /// The order for a matrix that maps `inputs` features to `outputs`.
    pub fn matrix(isa: Isa, inputs: usize, outputs: usize) -> Self {
        Self { groups: 1, outputs, inputs, taps: 1, width: isa.panel_width() }
    }

    /// The order for a convolution's weights.
    pub fn convolution(isa: Isa, convolution: &Convolution) -> Self {
        let &Convolution { groups, inputs, outputs, .. } = convolution;
        let taps = convolution.axes.iter().map(|axis| axis.kernel).product();
        if convolution.is_depthwise() {
            Self { groups: 1, outputs, inputs: 1, taps, width: outputs }
        } else {
            Self { groups, outputs: outputs / groups, inputs: inputs / groups, taps, width: isa.panel_width() }
        }
    }

    /// The number of weights.
    pub fn count(&self) -> usize {
        self.groups * self.outputs * self.depth()
    }

    /// The rows of a panel: one for each tap and input channel.
    pub(crate) fn depth(&self) -> usize {
        self.taps * self.inputs
    }

    /// Where the panel whose first output is `first` starts, and its width.
    pub(crate) fn panel(&self, group: usize, first: usize) -> (usize, usize) {
        ((group * self.outputs + first) * self.depth(), self.width.min(self.outputs - first))
    }
}
