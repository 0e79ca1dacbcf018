//! RoiAlign: a grid of bins over each region of an image, and the mean of bilinear samples in each bin.

use onnxfit_tensor::{DType, TensorType};

use super::check::{self, Checked, Operands};
use crate::autodiff::{Backward, Gradients};
use crate::{Op, Result};

/// Where RoiAlign samples a region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoiGrid {
    /// The rows and columns of bins.
    pub bins: [usize; 2],
    /// What a region's corners are multiplied by, to be in the image's pixels.
    pub scale: f64,
    /// The samples along each side of a bin. With 0, they are that side's length rounded up.
    pub samples: usize,
    /// Whether corners move back by half a pixel. If not, a region is made at least one pixel wide and high.
    pub is_aligned: bool,
}

impl RoiGrid {
    /// The most samples along a bin's side, which bounds the work for a region of any size.
    pub const MAX_SAMPLES: usize = 4096;
}

pub(super) fn roi_align_type(grid: &RoiGrid, [x, boxes, images]: Operands<3>) -> Checked {
    check::float(x)?;
    check::rank(x, 4)?;
    check::rank(images, 1)?;
    check::dtype(images, DType::I64)?;
    check::same(boxes, &TensorType::new(x.dtype, [images.shape[0], 4]))?;
    check::require(x.shape[2] > 0 && x.shape[3] > 0, || "the images have no pixels".into())?;
    check::require(grid.samples <= RoiGrid::MAX_SAMPLES, || {
        format!("{} samples are past the limit of {}", grid.samples, RoiGrid::MAX_SAMPLES)
    })?;
    Ok(TensorType::new(x.dtype, [images.shape[0], x.shape[1], grid.bins[0], grid.bins[1]]))
}

pub(super) fn roi_align_grad_type(grid: &RoiGrid, shape: &[usize], [dy, boxes, images]: Operands<3>) -> Checked {
    let x = TensorType::new(dy.dtype, shape);
    check::same(dy, &roi_align_type(grid, [&x, boxes, images])?)?;
    Ok(x)
}

/// Each of the two operations is linear in its first operand, and is the other's transpose.
pub(super) fn gradient(transposed: impl Fn(Vec<usize>) -> Op, cx: &Backward) -> Result<Gradients> {
    cx.each(|index, x| match index {
        0 => cx.b.op(transposed(cx.b.shape(x)), &[cx.dy, cx.inputs[1], cx.inputs[2]]),
        _ => cx.b.full_like(x, 0.0),
    })
}
