//! What the CPU's kernels can do, as the scheduler asks it.

use onnxfit_graph::{Op, Reduce};
use onnxfit_kernels::{ALIGNMENT, Chain, Isa, PooledNorm};
use onnxfit_schedule::{EpilogueOp, Fusion, Layer, Limits, Step, Target};
use onnxfit_tensor::{DType, TensorType};

use crate::calls::{self, activation_of, function_of, indexing};

pub(crate) struct CpuTarget(pub Isa);

impl Target for CpuTarget {
    fn supports(&self, op: &Op, inputs: &[TensorType], outputs: &[TensorType]) -> bool {
        let is_float = |ty: &TensorType| ty.dtype == DType::F32;
        match op {
            _ if self.chains(op, inputs, outputs) || indexing::has_kernel(op, inputs, outputs) => true,
            _ if !is_float(&outputs[0]) => false,
            Op::Update(_) => inputs.iter().all(is_float),
            Op::CatchUp(_) => is_float(&inputs[2]),
            Op::Reduce { kind, .. } => *kind != Reduce::Prod,
            Op::MatMul | Op::Conv(_) | Op::ConvGradInput { .. } | Op::ConvGradWeight(_) => true,
            Op::MaxPool(_) | Op::MaxPoolGrad { .. } | Op::SumPool(_) | Op::SumPoolGrad { .. } => true,
            Op::BatchNorm { .. } | Op::BatchNormGrad { .. } | Op::Normalize { .. } | Op::NormalizeGrad => true,
            Op::Softmax | Op::LogSoftmax | Op::CrossEntropy { .. } | Op::CrossEntropyGrad { .. } => true,
            Op::Random { .. } | Op::RoiAlign(_) | Op::RoiAlignGrad { .. } => true,
            _ => op.is_fused(),
        }
    }

    fn chains(&self, op: &Op, inputs: &[TensorType], outputs: &[TensorType]) -> bool {
        function_of(op).is_some() && inputs.iter().chain(outputs).all(|ty| matches!(ty.dtype, DType::F32 | DType::Bool))
    }

    fn fuses(&self, fusion: Fusion<'_>) -> bool {
        match fusion {
            Fusion::Epilogue(EpilogueOp::Activate(kind) | EpilogueOp::Slope(kind)) | Fusion::NormGradient(kind) => {
                activation_of(kind).is_some()
            }
            Fusion::Epilogue(_) | Fusion::Update(Layer::Dense) | Fusion::ScaledUpdate | Fusion::SumOfProducts => true,
            Fusion::NormGradientInPlace => true,
            Fusion::NormAndPool { taps } => taps <= PooledNorm::MAX_TAPS,
            Fusion::Update(Layer::Conv(shape)) => !shape.is_depthwise(),
        }
    }

    fn workspace(&self, step: &Step) -> usize {
        calls::workspace(self.0, step)
    }

    fn limits(&self) -> Limits {
        let (panel_width, chain_values) = (self.0.panel_width(), Chain::MAX_VALUES);
        Limits { alignment: ALIGNMENT, panel_width, chain_values, word: 1, copies_inputs: false }
    }
}
