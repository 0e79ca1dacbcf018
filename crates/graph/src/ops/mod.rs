//! The primitives. Each family's file holds its shape rules and its gradient rules.

mod attention;
pub(crate) mod check;
mod conv;
mod elementwise;
mod host;
mod indexing;
mod linear_loss;
mod matmul;
mod movement;
mod norm;
mod pool;
mod random;
mod reduce;
mod roi_align;
mod softmax;
mod update;
mod window;

use onnxfit_tensor::{DType, Tensor, TensorType};

pub use attention::Attention;
pub use conv::ConvGeometry;
pub use elementwise::{Binary, Compare, Unary};
pub use host::HostFunction;
pub use indexing::Scatter;
pub use random::RandomStream;
pub use reduce::{Extreme, Reduce};
pub use roi_align::RoiGrid;
pub use softmax::IGNORED_TARGET;
pub use update::{UpdateRule, hyper};
pub use window::Window;

use crate::autodiff::{Backward, Gradients};
use crate::{Builder, Problem, Result, Value};
use check::operands;

/// A primitive operation. Operands share one element type unless stated otherwise, and images are `[N, C, ...]`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// A value given to each run.
    Input(String),
    /// A value in the named store outside the graph.
    Parameter(String),
    Constant(Tensor),

    Unary(Unary),
    /// Broadcasts as NumPy does.
    Binary(Binary),
    /// Broadcasts as NumPy does, and gives bools.
    Compare(Compare),
    /// `(condition, if_true, if_false)`, broadcast together.
    Where,
    Cast(DType),
    /// The identity, through which no gradient flows.
    StopGradient,

    Reshape {
        shape: Vec<usize>,
    },
    /// Output axis `i` is input axis `perm[i]`.
    Transpose {
        perm: Vec<usize>,
    },
    /// Repeats the input up to `shape`, which may have more axes.
    Broadcast {
        shape: Vec<usize>,
    },
    /// `y[i] = x[starts + i * steps]`, where `y` has `shape`.
    Slice {
        starts: Vec<usize>,
        steps: Vec<isize>,
        shape: Vec<usize>,
    },
    /// `y[starts + i * steps] = x[i]`, where `y` has `shape` and is zero elsewhere.
    SliceGrad {
        starts: Vec<usize>,
        steps: Vec<isize>,
        shape: Vec<usize>,
    },
    Concat {
        axis: usize,
    },

    /// `(data, indices)`. Indices are int32 or int64, and negative ones count from the end.
    Gather {
        axis: usize,
    },
    /// `(dy, indices)`: adds slices of `dy` into zeros that have `size` places along `axis`.
    GatherGrad {
        axis: usize,
        size: usize,
    },
    /// `(data, indices)`, as in ONNX.
    GatherElements {
        axis: usize,
    },
    /// `(data, indices, updates)`, as in ONNX. Updates apply in row-major order.
    ScatterElements {
        axis: usize,
        reduction: Scatter,
    },

    /// Reduces `axes`, which ascend, to size 1.
    Reduce {
        kind: Reduce,
        axes: Vec<usize>,
    },
    /// The int64 position of the first (or `last`) extreme along `axis`, which keeps size 1. NaN is the most extreme.
    ArgReduce {
        kind: Extreme,
        axis: usize,
        last: bool,
    },
    /// The int64 positions of the `k` most extreme elements along `axis`, in order. Ties keep their order, and NaN is
    /// larger than any number.
    TopK {
        kind: Extreme,
        axis: usize,
        k: usize,
    },
    CumSum {
        axis: usize,
        exclusive: bool,
        reverse: bool,
    },

    /// `[..., M, K] x [..., K, N]`, with equal leading axes.
    MatMul,

    /// `(x [N, C, ...], w [M, C / groups, ...kernel])`, with no bias.
    Conv(ConvGeometry),
    /// `(dy, w)`: the gradient of a convolution's input, which has `shape`. Also the transposed convolution.
    ConvGradInput {
        geometry: ConvGeometry,
        shape: Vec<usize>,
    },
    /// `(x, dy)`: the gradient of a convolution's weight.
    ConvGradWeight(ConvGeometry),

    /// `x -> (y, tap)`, where the int32 `tap` is the row-major place in the window of the first maximum, or of the
    /// last NaN. Padding never wins; a window that holds only padding gives the lowest value and tap 0.
    MaxPool(Window),
    /// `(dy, tap)`: the gradient of a max pool's input, which has `shape`.
    MaxPoolGrad {
        window: Window,
        shape: Vec<usize>,
    },
    SumPool(Window),
    /// `dy`: the gradient of a sum pool's input, which has `shape`.
    SumPoolGrad {
        window: Window,
        shape: Vec<usize>,
    },
    /// `(x [N, C, H, W], boxes [R, 4], int64 images [R]) -> [R, C, ...bins]`, as ONNX's in its mode `avg`. A region
    /// whose image is not in `0..N` gives zeros. As in torchvision, no gradient flows to the boxes.
    RoiAlign(RoiGrid),
    /// `(dy, boxes, images)`: the gradient of RoiAlign's input, which has `shape`.
    RoiAlignGrad {
        grid: RoiGrid,
        shape: Vec<usize>,
    },

    /// `(x, scale [C], bias [C]) -> (y, mean [C], biased variance [C])`. The statistics carry no gradient.
    BatchNorm {
        eps: f64,
    },
    /// `(dy, x, scale, mean, variance) -> (dx, dscale, dbias)`.
    BatchNormGrad {
        eps: f64,
    },
    /// `x -> (y, inverse_std [..., 1])`: zero mean and unit variance along the last axis.
    Normalize {
        eps: f64,
    },
    /// `(dy, y, inverse_std) -> dx`.
    NormalizeGrad,
    /// `x -> (y, inverse_rms [..., 1])`: a root mean square of 1 along the last axis.
    RmsNormalize {
        eps: f64,
    },
    /// `(dy, y, inverse_rms) -> dx`.
    RmsNormalizeGrad,

    /// `(query [B, H, Q, D], key [B, G, K, D], value [B, G, K, E], masks...) -> [B, H, Q, E]`, where each of the `G`
    /// heads of keys serves `H / G` neighbouring heads of queries. No gradient flows to the bias.
    Attention(Attention),
    /// `(dy, query, key, value, masks...) -> (dquery, dkey, dvalue)`.
    AttentionGrad(Attention),
    /// `(x, cos, sin) -> x * cos + concat(-high, low) * sin`, where `low` and `high` are the halves of the last of the
    /// four axes of `x`. The tables broadcast along the other axes, and get no gradient.
    Rotary,

    /// Along the last axis.
    Softmax,
    /// Along the last axis.
    LogSoftmax,
    /// `(logits [R, C], int64 target [R]) -> loss [R]`. A row whose target is [`IGNORED_TARGET`] gives 0.
    CrossEntropy {
        smoothing: f64,
    },
    /// `(dloss [R], logits, target) -> dlogits`.
    CrossEntropyGrad {
        smoothing: f64,
    },
    /// `(hidden [R, D], weights [D, C], target, bias [C]) -> loss [R]`: [`Op::CrossEntropy`] of a dense layer. The
    /// bias may be left out.
    LinearCrossEntropy {
        smoothing: f64,
    },
    /// `(dloss [R], hidden, weights, target, bias) -> (loss, dhidden, dweights, dbias)`, less the gradients that are not
    /// `wanted`.
    LinearCrossEntropyGrad {
        smoothing: f64,
        wanted: [bool; 3],
    },

    /// `(key, first)`, each one int64: element `i` is `RandomStream::new(key, salt).uniform(first + i)`.
    Random {
        salt: u64,
        ty: TensorType,
    },

    /// `(weight, gradient, hyper, state...) -> (weight, state...)`. See [`hyper`] for that vector's slots.
    Update(UpdateRule),
    /// `(rows, since, history, ...state) -> (rows, ...state)`: updates with a gradient of zero. `history` has one
    /// `hyper` vector for each step, and ends at the first that skips. Each row starts at its int32 step in `since`.
    CatchUp(UpdateRule),

    /// A caller's function of any operands. No gradient flows through it.
    Host(HostFunction),
}

impl Op {
    /// A short name, for messages and profiles.
    pub fn name(&self) -> &'static str {
        macro_rules! names {
            ($($variant:ident)*) => {
                match self {
                    Op::Unary(kind) => kind.name(),
                    Op::Binary(kind) => kind.name(),
                    Op::Compare(kind) => kind.name(),
                    $(Op::$variant { .. } => stringify!($variant),)*
                }
            };
        }
        names!(Input Parameter Constant Where Cast StopGradient Reshape Transpose Broadcast Slice SliceGrad Concat
            Gather GatherGrad GatherElements ScatterElements Reduce ArgReduce TopK CumSum MatMul Conv ConvGradInput
            ConvGradWeight MaxPool MaxPoolGrad SumPool SumPoolGrad BatchNorm BatchNormGrad Normalize NormalizeGrad
            Softmax LogSoftmax CrossEntropy CrossEntropyGrad Random Update CatchUp Host RoiAlign RoiAlignGrad
            RmsNormalize RmsNormalizeGrad Attention AttentionGrad Rotary LinearCrossEntropy LinearCrossEntropyGrad)
    }

    /// Whether this has a twin made of the other primitives, which defines it and which a device may run instead.
    pub fn is_fused(&self) -> bool {
        matches!(self, Op::RmsNormalize { .. } | Op::RmsNormalizeGrad | Op::Rotary)
            || matches!(self, Op::Attention(_) | Op::AttentionGrad(_))
            || matches!(self, Op::LinearCrossEntropy { .. } | Op::LinearCrossEntropyGrad { .. })
    }

    /// Adds the twin of a [fused](Self::is_fused) primitive, and gives its results. Any other is its own twin.
    pub(crate) fn decomposed(&self, b: &Builder, inputs: &[Value]) -> Result<Vec<Value>> {
        match (self, inputs) {
            (Op::RmsNormalize { eps }, &[x]) => norm::decomposed_rms(b, *eps, x),
            (Op::RmsNormalizeGrad, &[dy, y, inverse]) => Ok(vec![norm::decomposed_rms_grad(b, [dy, y, inverse])?]),
            (Op::Attention(attention), _) => Ok(vec![attention.decomposed(b, inputs)?]),
            (Op::AttentionGrad(attention), [dy, rest @ ..]) => attention.decomposed_gradient(b, *dy, rest),
            (Op::Rotary, &[x, cos, sin]) => Ok(vec![attention::decomposed_rotary(b, [x, cos, sin])?]),
            (&Op::LinearCrossEntropy { smoothing }, _) => linear_loss::decomposed(b, smoothing, inputs, None),
            (&Op::LinearCrossEntropyGrad { smoothing, wanted }, [dloss, rest @ ..]) => {
                linear_loss::decomposed(b, smoothing, rest, Some((*dloss, wanted)))
            }
            _ => b.apply(self.clone(), inputs),
        }
    }

    /// Whether this is an input, a parameter or a constant.
    pub fn is_leaf(&self) -> bool {
        matches!(self, Op::Input(_) | Op::Parameter(_) | Op::Constant(_))
    }

    /// The types of the results, given those of the operands.
    pub fn output_types(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>, Problem> {
        let single = match self {
            Op::Input(_) | Op::Parameter(_) => Err(Problem::Invalid("its type is declared, not derived".into())),
            Op::Constant(tensor) => operands(inputs).map(|[]| tensor.ty()),
            Op::Unary(kind) => elementwise::unary_type(*kind, operands(inputs)?),
            Op::Binary(kind) => elementwise::binary_type(*kind, operands(inputs)?),
            Op::Compare(_) => elementwise::compare_type(operands(inputs)?),
            Op::Where => elementwise::where_type(operands(inputs)?),
            Op::Cast(dtype) => operands(inputs).map(|[x]| TensorType::new(*dtype, x.shape.clone())),
            Op::StopGradient => operands(inputs).map(|[x]| x.clone()),
            Op::Reshape { shape } => movement::reshape_type(shape, operands(inputs)?),
            Op::Transpose { perm } => movement::transpose_type(perm, operands(inputs)?),
            Op::Broadcast { shape } => movement::broadcast_type(shape, operands(inputs)?),
            Op::Slice { starts, steps, shape } => movement::slice_type(starts, steps, shape, operands(inputs)?),
            Op::SliceGrad { starts, steps, shape } => movement::unslice_type(starts, steps, shape, operands(inputs)?),
            Op::Concat { axis } => movement::concat_type(*axis, inputs),
            Op::Gather { axis } => indexing::gather_type(*axis, operands(inputs)?),
            Op::GatherGrad { axis, size } => indexing::gather_grad_type(*axis, *size, operands(inputs)?),
            Op::GatherElements { axis } => indexing::gather_elements_type(*axis, operands(inputs)?),
            Op::ScatterElements { axis, .. } => indexing::scatter_elements_type(*axis, operands(inputs)?),
            Op::Reduce { axes, .. } => reduce::reduce_type(axes, operands(inputs)?),
            Op::ArgReduce { axis, .. } => reduce::arg_reduce_type(*axis, operands(inputs)?),
            Op::TopK { axis, k, .. } => reduce::top_k_type(*axis, *k, operands(inputs)?),
            Op::CumSum { axis, .. } => reduce::cumsum_type(*axis, operands(inputs)?),
            Op::MatMul => matmul::matmul_type(operands(inputs)?),
            Op::Conv(geometry) => conv::conv_type(geometry, operands(inputs)?),
            Op::ConvGradInput { geometry, shape } => conv::grad_input_type(geometry, shape, operands(inputs)?),
            Op::ConvGradWeight(geometry) => conv::grad_weight_type(geometry, operands(inputs)?),
            Op::MaxPool(window) => return pool::max_pool_types(window, operands(inputs)?),
            Op::MaxPoolGrad { window, shape } => pool::max_pool_grad_type(window, shape, operands(inputs)?),
            Op::SumPool(window) => pool::sum_pool_type(window, operands(inputs)?),
            Op::SumPoolGrad { window, shape } => pool::sum_pool_grad_type(window, shape, operands(inputs)?),
            Op::RoiAlign(grid) => roi_align::roi_align_type(grid, operands(inputs)?),
            Op::RoiAlignGrad { grid, shape } => roi_align::roi_align_grad_type(grid, shape, operands(inputs)?),
            Op::BatchNorm { .. } => return norm::batch_norm_types(operands(inputs)?),
            Op::BatchNormGrad { .. } => return norm::batch_norm_grad_types(operands(inputs)?),
            Op::Normalize { .. } | Op::RmsNormalize { .. } => return norm::normalize_types(operands(inputs)?),
            Op::NormalizeGrad | Op::RmsNormalizeGrad => norm::normalize_grad_type(operands(inputs)?),
            Op::Attention(attention) => attention.output_type(inputs),
            Op::AttentionGrad(attention) => return attention.gradient_types(inputs),
            Op::Rotary => attention::rotary_type(operands(inputs)?),
            Op::LinearCrossEntropy { smoothing } => linear_loss::loss_type(*smoothing, inputs),
            Op::LinearCrossEntropyGrad { smoothing, wanted } => {
                return linear_loss::gradient_types(*smoothing, *wanted, inputs);
            }
            Op::Softmax | Op::LogSoftmax => softmax::softmax_type(operands(inputs)?),
            Op::CrossEntropy { smoothing } => softmax::cross_entropy_type(*smoothing, operands(inputs)?),
            Op::CrossEntropyGrad { smoothing } => softmax::cross_entropy_grad_type(*smoothing, operands(inputs)?),
            Op::Random { ty, .. } => random::random_type(ty, operands(inputs)?),
            Op::Update(rule) => return update::update_types(*rule, inputs),
            Op::CatchUp(rule) => return update::catch_up_types(*rule, inputs),
            Op::Host(function) if function.outputs.is_empty() => Err(Problem::Invalid("it has no result".into())),
            Op::Host(function) => return Ok(function.outputs.clone()),
        };
        Ok(vec![single?])
    }

    /// The gradient of each wanted operand. It may still have the shape that the operand was broadcast to.
    pub(crate) fn gradient(&self, cx: &Backward) -> Result<Gradients> {
        match self {
            Op::Input(_) | Op::Parameter(_) | Op::Constant(_) => Ok(Vec::new()),
            Op::StopGradient | Op::Compare(_) | Op::ArgReduce { .. } | Op::TopK { .. } | Op::Random { .. } => {
                Ok(Vec::new())
            }
            Op::Unary(kind) => elementwise::unary_gradient(*kind, cx),
            Op::Binary(kind) => elementwise::binary_gradient(*kind, cx),
            Op::Where => elementwise::where_gradient(cx),
            Op::Cast(_) => cx.each(|_, x| cx.b.cast(cx.dy, cx.b.dtype(x))),
            Op::Reshape { .. } => cx.each(|_, x| cx.b.reshape(cx.dy, cx.b.shape(x))),
            Op::Transpose { perm } => movement::transpose_gradient(perm, cx),
            Op::Broadcast { .. } => cx.each(|_, _| Ok(cx.dy)),
            Op::Slice { starts, steps, .. } => movement::slice_gradient(starts, steps, cx),
            Op::SliceGrad { starts, steps, .. } => movement::unslice_gradient(starts, steps, cx),
            Op::Concat { axis } => movement::concat_gradient(*axis, cx),
            Op::Gather { axis } => indexing::gather_gradient(*axis, cx),
            Op::GatherGrad { axis, .. } => cx.each(|_, _| cx.b.gather(cx.dy, cx.inputs[1], *axis)),
            Op::GatherElements { axis } => indexing::gather_elements_gradient(*axis, cx),
            Op::ScatterElements { axis, reduction } => indexing::scatter_elements_gradient(*axis, *reduction, cx),
            Op::Reduce { kind, axes } => reduce::reduce_gradient(*kind, axes, cx),
            Op::CumSum { axis, exclusive, reverse } => cx.each(|_, _| cx.b.cumsum(cx.dy, *axis, *exclusive, !reverse)),
            Op::MatMul => matmul::matmul_gradient(cx),
            Op::Conv(geometry) => conv::conv_gradient(geometry, cx),
            Op::ConvGradInput { geometry, .. } => conv::grad_input_gradient(geometry, cx),
            Op::ConvGradWeight(geometry) => conv::grad_weight_gradient(geometry, cx),
            Op::MaxPool(window) => pool::max_pool_gradient(window, cx),
            Op::SumPool(window) => pool::sum_pool_gradient(window, cx),
            Op::SumPoolGrad { window, .. } => cx.each(|_, _| cx.b.sum_pool(cx.dy, window.clone())),
            &Op::RoiAlign(grid) => roi_align::gradient(|shape| Op::RoiAlignGrad { grid, shape }, cx),
            &Op::RoiAlignGrad { grid, .. } => roi_align::gradient(|_| Op::RoiAlign(grid), cx),
            Op::BatchNorm { eps } => norm::batch_norm_gradient(*eps, cx),
            Op::Normalize { .. } => norm::normalize_gradient(Op::NormalizeGrad, cx),
            Op::RmsNormalize { .. } => norm::normalize_gradient(Op::RmsNormalizeGrad, cx),
            Op::Attention(attention) => attention.gradient(cx),
            Op::Rotary => attention::rotary_gradient(cx),
            Op::LinearCrossEntropy { smoothing } => linear_loss::gradient(*smoothing, cx),
            Op::Softmax => softmax::softmax_gradient(cx),
            Op::LogSoftmax => softmax::log_softmax_gradient(cx),
            Op::CrossEntropy { smoothing } => softmax::cross_entropy_gradient(*smoothing, cx),
            Op::MaxPoolGrad { .. }
            | Op::BatchNormGrad { .. }
            | Op::NormalizeGrad
            | Op::RmsNormalizeGrad
            | Op::AttentionGrad(_)
            | Op::LinearCrossEntropyGrad { .. }
            | Op::CrossEntropyGrad { .. }
            | Op::Host(_)
            | Op::CatchUp(_)
            | Op::Update(_) => Err(cx.no_gradient(self.name())),
        }
    }
}
