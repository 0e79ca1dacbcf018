//! The CPU kernels of onnxfit. They know slices and sizes, not graphs.
//!
//! A kernel is planned once for its sizes and then run on a [`Cpu`], which holds the threads and the instruction set.
//! Images are channels-last. The order of every sum depends on sizes alone, so the thread count changes no bit.
//! A slice of the wrong length is a bug in the caller, and panics.

#![allow(unsafe_code)]

mod activation;
mod batch_norm;
mod buffer;
mod cache;
mod catch_up;
mod chain;
mod copy;
mod cpu;
mod depthwise;
mod float_mode;
mod function;
mod gather;
mod gemm;
mod integers;
mod isa;
mod math;
mod max_pool;
mod pooled_norm;
mod random;
mod ranking;
mod reduce;
mod roi_align;
mod rotary;
mod rowwise;
mod scratch;
mod simd;
mod strided_rows;
mod update;
mod window;
mod window_sum;

pub use activation::Activation;
pub use batch_norm::BatchNorm;
pub use buffer::{ALIGNMENT, Buffer, OutOfMemory};
pub use catch_up::CatchUp;
pub use chain::{Chain, Instruction, Operand, Source, Target};
pub use copy::{CopyAxis, StridedCopy};
pub use cpu::Cpu;
pub use depthwise::Depthwise;
pub use function::Function;
pub use gather::{Gather, OutOfRange};
pub use gemm::{
    Attention, AttentionOperands, Convolution, Epilogue, Gemm, Gradient, LinearCrossEntropy, LinearGradients, Matrix,
    Rounding, WeightGradient, Winograd,
};
pub use integers::{DivisionByZero, Elements, IntegerFunction, IntegerMap};
pub use isa::{Isa, IsaError};
pub use max_pool::MaxPool;
pub use pooled_norm::PooledNorm;
pub use random::uniform;
pub use ranking::Ranking;
pub use reduce::{Reducer, Reduction};
pub use roi_align::RoiAlign;
pub use rotary::rotary;
pub use rowwise::{CrossEntropy, Norm, softmax};
pub use scratch::scratch_bytes;
pub use strided_rows::StridedRows;
pub use update::{Hyper, Rule, Update};
pub use window::{Direction, WindowAxis};
pub use window_sum::WindowSum;

/// Elements in one task of a kernel that is bound by memory: a few microseconds of work.
const GRAIN: usize = 8192;
