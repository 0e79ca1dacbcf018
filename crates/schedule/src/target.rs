//! What the scheduler asks of a device.

use onnxfit_graph::{Binary, Op, Unary};
use onnxfit_tensor::TensorType;

use crate::{Layer, Step};

/// What a device's kernels can do.
pub trait Target {
    /// Whether it has a kernel for the operation on these types. If not, a fused one is decomposed, and the reference
    /// interpreter runs any other. Views and copies are not asked about.
    fn supports(&self, op: &Op, inputs: &[TensorType], outputs: &[TensorType]) -> bool;

    /// Whether an elementwise operation that it supports can be part of a chain. If not, it is a step of its own.
    fn chains(&self, _op: &Op, _inputs: &[TensorType], _outputs: &[TensorType]) -> bool {
        true
    }

    /// Whether one of its kernels does these things at once.
    fn fuses(&self, fusion: Fusion<'_>) -> bool;

    /// The floats of scratch memory that a step needs.
    fn workspace(&self, step: &Step) -> usize;

    /// The sizes that its kernels are built around.
    fn limits(&self) -> Limits;
}

/// See [`Target::limits`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Buffers start at multiples of so many bytes.
    pub alignment: usize,
    /// The output channels in one panel of [packed](crate::Packing) weights.
    pub panel_width: usize,
    /// The most operands and results in one elementwise chain.
    pub chain_values: usize,
    /// An element takes at least so many bytes of a buffer.
    pub word: usize,
    /// Whether a run needs its own copy of the inputs and the constants.
    pub copies_inputs: bool,
}

impl Limits {
    pub(crate) fn bytes_of(&self, ty: &TensorType) -> usize {
        ty.count() * ty.dtype.size().max(self.word)
    }
}

/// Work that may share a kernel.
#[derive(Clone, Copy, Debug)]
pub enum Fusion<'a> {
    /// A product, a convolution or a BatchNorm, and this after it.
    Epilogue(EpilogueOp),
    /// A BatchNorm's gradient, and that of the activation after it.
    NormGradient(Unary),
    /// A BatchNorm's gradient, written over one of its images.
    NormGradientInPlace,
    /// A BatchNorm, its ReLU and a max pool, forward and backward.
    NormAndPool {
        /// The positions in the pool's window.
        taps: usize,
    },
    /// A layer's weight gradient, and the optimizer's update.
    Update(&'a Layer),
    /// A multiple of a gradient, and the update by that.
    ScaledUpdate,
    /// An elementwise product, and its sum.
    SumOfProducts,
}

/// What an epilogue may do. Ordering and lowering both go by this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpilogueOp {
    /// Gives the result another shape.
    Reshape,
    /// Multiplies each column by a number.
    Scale,
    /// Adds a bias or a residual.
    Add,
    /// Applies this function.
    Activate(Unary),
    /// Zeroes the gradient where a ReLU was off.
    ReluGrad,
    /// Multiplies a matrix product's gradient by the slope of another activation.
    Slope(Unary),
}

impl EpilogueOp {
    /// What the operation would be in an epilogue of this target.
    pub(crate) fn of(op: &Op, target: &dyn Target) -> Option<Self> {
        let own = match op {
            Op::Reshape { .. } => Self::Reshape,
            Op::Binary(Binary::Mul) => Self::Scale,
            Op::Binary(Binary::Add) => Self::Add,
            Op::Binary(Binary::ReluGrad) => Self::ReluGrad,
            Op::Binary(rule) => Self::Slope(rule.activation()?),
            Op::Unary(kind) => Self::Activate(*kind),
            _ => return None,
        };
        target.fuses(Fusion::Epilogue(own)).then_some(own)
    }

    /// Whether ordering moves it up to its producer. The others fuse where they follow it anyway: most products with
    /// a tensor are no scale, and a smooth activation's gradient needs the value before it.
    pub(crate) fn is_hoisted(self) -> bool {
        matches!(self, Self::Reshape | Self::Add | Self::ReluGrad | Self::Slope(_) | Self::Activate(Unary::Relu))
    }
}
