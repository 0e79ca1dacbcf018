//! What a step does. Each variant lists the views that it reads, and after the arrow those that it writes.
//!
//! Images are channels-last, vectors are dense, and all arithmetic is `float32` unless a variant says otherwise.

use onnxfit_graph::{Op, Reduce, RoiGrid, Unary, UpdateRule, Window};

use crate::StridedCopy;

/// One kernel, with all that is fused into it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kernel {
    /// `source -> target`, of any type.
    Copy(Vec<StridedCopy>),
    /// `-> target`: zeros.
    Fill,
    /// `operands -> kept results`, of floats and bools.
    Elementwise(Chain),
    /// `left, right -> product`, row-major. Packed weights on the right are read in this direction; others by strides.
    MatMul { packed: Option<Direction>, epilogue: Epilogue },
    /// `x, weights -> y`, or backward `dy, weights -> dx`. If a gradient will pass through it and then a
    /// ReLU, its rounding matters more.
    Conv { shape: ConvShape, direction: Direction, is_trained_through: bool, epilogue: Epilogue },
    /// `x, dy -> packed gradient`; or with an update, `x, dy, hyper -> weights, ...state`.
    WeightGradient { layer: Layer, update: Option<UpdateRule> },
    /// `gradient, hyper -> weights, ...state`, all in one order. A third read is a number that scales the gradient.
    Update(UpdateRule),
    /// `x, scale -> y, mean, variance`. The bias is the epilogue's.
    BatchNorm { norm: NormShape, epilogue: Epilogue },
    /// `dy, x, scale, mean, variance, bias -> dx, dscale, dbias`, where `dy` comes from after the activation. If it
    /// `overwrites` one of the first two, that is not among the reads, and `dx` holds it at first.
    BatchNormGrad { norm: NormShape, activation: Option<Unary>, overwrites: Option<usize> },
    /// `x, scale, bias -> pooled, mean, variance, winners`, where each window's winning tap is a byte.
    PooledNorm { norm: NormShape, pool: ConvShape, has_relu: bool },
    /// `dy, scale, mean, variance, winners -> dx, dscale, dbias`, where `dx` holds `x` at first.
    PooledNormGrad { norm: NormShape, pool: ConvShape },
    /// The operands and results of the pooling operation or its gradient. A max pool's winners are left out if unused.
    Pool { kind: PoolKind, shape: ConvShape, direction: Direction },
    /// `x, boxes, images -> y`, or backward `dy, boxes, images -> dx`. The images are int64.
    RoiAlign { grid: RoiGrid, direction: Direction },
    /// `x -> y`, over the middle of three dense axes. A sum's second read has a factor for each element.
    Reduce { kind: Reduce, outer: usize, len: usize, inner: usize },
    /// A [fused](Op::is_fused) operation's own operands, by any strides but with dense rows, and its results.
    ///
    /// Those of attention lie in the order batch, position, head. That of `Rotary` lies as its operand does. A linear
    /// loss's weights may have any strides or be packed, and their gradient lies as they do.
    Fused(Op),
    /// The operation's own operands and results, row-major.
    Primitive(Op),
    /// The same, on the reference interpreter. Host calls are among these.
    Interpret(Op),
}

impl Kernel {
    /// What kind of work it is, for profiles.
    pub fn name(&self) -> &'static str {
        use Direction::{Backward, Forward};
        match self {
            Self::Copy(_) => "copy",
            Self::Fill => "fill",
            Self::Elementwise(_) => "elementwise",
            Self::MatMul { .. } => "matmul",
            Self::Conv { shape, .. } if shape.is_depthwise() => "depthwise convolution",
            Self::Conv { direction: Forward, .. } => "convolution",
            Self::Conv { direction: Backward, .. } => "convolution input gradient",
            Self::WeightGradient { update: Some(_), .. } => "weight gradient and update",
            Self::WeightGradient { layer: Layer::Conv(shape), .. } if shape.is_depthwise() => {
                "depthwise weight gradient"
            }
            Self::WeightGradient { .. } => "weight gradient",
            Self::Update(_) => "update",
            Self::BatchNorm { .. } => "batch norm",
            Self::BatchNormGrad { .. } => "batch norm gradient",
            Self::PooledNorm { .. } => "batch norm and max pool",
            Self::PooledNormGrad { .. } => "batch norm and max pool gradient",
            Self::Pool { kind: PoolKind::Sum, .. } => "sum pool",
            Self::Pool { direction: Forward, .. } => "max pool",
            Self::Pool { direction: Backward, .. } => "max pool gradient",
            Self::RoiAlign { direction: Forward, .. } => "RoiAlign",
            Self::RoiAlign { direction: Backward, .. } => "RoiAlign gradient",
            Self::Reduce { .. } => "reduction",
            Self::Fused(op) | Self::Primitive(op) => op.name(),
            Self::Interpret(Op::Host(_)) => "host call",
            Self::Interpret(_) => "reference",
        }
    }

    pub(crate) fn epilogue_mut(&mut self) -> Option<&mut Epilogue> {
        match self {
            Self::MatMul { epilogue, .. } | Self::Conv { epilogue, .. } | Self::BatchNorm { epilogue, .. } => {
                Some(epilogue)
            }
            _ => None,
        }
    }
}

/// Whether a kernel computes a layer, or the gradient of the layer's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    Forward,
    Backward,
}

/// What a pool makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PoolKind {
    Max,
    Sum,
}

/// What is done to a kernel's result before it is stored, in this order. The numbers are positions among the reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epilogue {
    /// A factor for each column.
    pub scale: Option<usize>,
    /// A term for each column.
    pub bias: Option<usize>,
    /// A term for each element.
    pub addend: Option<usize>,
    /// A function of each element.
    pub activation: Option<Unary>,
    /// The result is zeroed where this is not positive.
    pub gate: Option<usize>,
    /// With this, the result is instead multiplied by this activation's slope at the gate. Only a matrix product has it.
    pub slope: Option<Unary>,
}

/// The sizes of a forward convolution or pool.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct ConvShape {
    pub window: Window,
    /// A pool has a group for each channel.
    pub groups: usize,
    /// `[N, C, ...]`, like the output.
    pub input: Vec<usize>,
    pub output: Vec<usize>,
}

impl ConvShape {
    /// Whether each output channel comes from the input channel of its own number alone.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.input[1] == self.groups && self.output[1] == self.groups
    }
}

/// The sizes of a BatchNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct NormShape {
    /// The values of each channel.
    pub rows: usize,
    pub channels: usize,
    pub eps: f64,
}

/// A layer whose weights get a gradient.
#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    /// Its input is a matrix of any strides.
    Dense,
    /// A convolution of these sizes.
    Conv(ConvShape),
}

/// Elementwise operations over one shape, whose inner values never reach memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// The sizes of the axes, outermost first, in the order in which the results lie.
    pub shape: Vec<usize>,
    /// Each operand's strides along those axes.
    pub strides: Vec<Vec<usize>>,
    /// In order.
    pub instructions: Vec<Instruction>,
    /// The instructions whose results are written.
    pub kept: Vec<usize>,
}

/// One operation of a chain.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    /// An elementwise one.
    pub op: Op,
    /// Positions among the chain's operands, followed by the results of its instructions.
    pub arguments: Vec<usize>,
}
