//! Matrix products and convolutions, all on one register tile.
//!
//! The tile computes `c[row] += a[row + term] * b[term]` for a few rows and one panel of columns, where rows and
//! terms are lists of offsets. A matrix of any strides, a convolution of any geometry over channels-last images, and
//! both of their gradients differ only in those lists, so nothing is unfolded or padded.
//!
//! Every output element is one chain of multiply-adds in term order, however the work is shared out.

mod attention;
mod bf16;
mod epilogue;
mod forward;
mod linear_loss;
mod panels;
mod peak;
mod right;
mod rows;
mod tile;
mod weights;
mod winograd;

pub use attention::{Attention, AttentionOperands};
pub use epilogue::Epilogue;
pub use forward::Gemm;
pub use linear_loss::{LinearCrossEntropy, LinearGradients};
pub(crate) use panels::Panels;
pub use rows::{Convolution, Matrix};
pub(crate) use tile::tiles;
pub use weights::{Gradient, WeightGradient};
pub use winograd::{Rounding, Winograd};
