//! What the GPU's kernels can do, as the scheduler asks it.

use onnxfit_graph::Op;
use onnxfit_schedule::{EpilogueOp, Fusion, Kernel, Limits, Step, Target};
use onnxfit_tensor::{DType, TensorType};

use crate::Shared;
use crate::kernels::{Checked, Generator};
use crate::words::{ALIGNMENT, WORD};

/// Wider than any layer, so that packed weights are one panel: a row-major matrix of terms by outputs.
const PANEL_WIDTH: usize = 1 << 30;
/// The most values in a chain. A longer one would gain little, and need many registers.
const CHAIN_VALUES: usize = 32;

impl Target for Shared {
    /// Not every GPU can compute in `float64`, but any can move it.
    fn supports(&self, op: &Op, inputs: &[TensorType], outputs: &[TensorType]) -> bool {
        match op {
            Op::Host(_) => false,
            _ if op.is_fused() => false,
            Op::Gather { .. } | Op::GatherElements { .. } => true,
            _ => inputs.iter().chain(outputs).all(|ty| ty.dtype != DType::F64),
        }
    }

    fn fuses(&self, fusion: Fusion<'_>) -> bool {
        match fusion {
            Fusion::Epilogue(EpilogueOp::Activate(kind)) | Fusion::NormGradient(kind) => kind.gradient_rule().is_some(),
            Fusion::Epilogue(EpilogueOp::Slope(_)) => false,
            Fusion::Epilogue(_) | Fusion::Update(_) => true,
            Fusion::NormAndPool { .. } | Fusion::NormGradientInPlace | Fusion::ScaledUpdate | Fusion::SumOfProducts => {
                false
            }
        }
    }

    fn workspace(&self, step: &Step) -> usize {
        let has_none = matches!(step.kernel, Kernel::Copy(_) | Kernel::Elementwise(_) | Kernel::Update(_));
        if has_none { 0 } else { Generator::run(step, self.tiles, &mut Checked::new()).workspace }
    }

    fn limits(&self) -> Limits {
        Limits {
            alignment: ALIGNMENT,
            panel_width: PANEL_WIDTH,
            // Each value may need a binding, and so does the status.
            chain_values: CHAIN_VALUES.min(self.max_bindings - 1),
            word: WORD,
            copies_inputs: true,
        }
    }
}
