//! 3x3 convolutions by Winograd's minimal filtering, which needs 2.25 or 4 times fewer multiplications.
//!
//! An image is cut into patches of `M` by `M` results. Each patch's inputs, and the weights, are transformed into
//! `M + 2` by `M + 2` *planes*; each plane is one matrix product over the channels; and the products are transformed
//! back. A task does all three for a few patches, so the planes never leave the cache.
//!
//! In a network's last layers the patches are [few](Patches::are_few), and the weights' planes are by far the largest.
//! There the images are transformed first, and a task does the rest for a few weights.

mod blocks;
mod forward;
mod transforms;
mod weights;

pub use forward::Winograd;
pub(super) use weights::{planes_len, sum_patches};

use super::Convolution;
use crate::{Direction, Isa};

/// With fewer channels on either side, the transforms cost more than the products save.
const MIN_CHANNELS: usize = 32;
/// So that no vector is partial.
const CHANNEL_MULTIPLE: usize = 16;

/// How much rounding a result can bear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// No more than a plain sum's. What feeds a ReLU in training needs this: each sign that rounding flips changes the
    /// gradient by far more than the rounding did.
    Least,
    /// A few times as much.
    Usual,
}

/// How a convolution's target images are cut into patches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Patches {
    /// The side of a patch: 2 or 4.
    side: usize,
    batch: usize,
    /// Height, then width.
    source: [usize; 2],
    target: [usize; 2],
    pad: [usize; 2],
    /// In the source, then in the target.
    channels: [usize; 2],
}

/// Where a square of pixels lies in a batch of images.
#[derive(Clone, Copy)]
struct Square {
    /// The offset of its first element, which wraps if that lies outside.
    start: usize,
    /// Between rows, and between columns.
    strides: [usize; 2],
    /// Bit `8 * row + column` says whether that pixel is inside the image.
    inside: u64,
}

impl Square {
    #[inline(always)]
    fn offset(&self, row: usize, column: usize) -> Option<usize> {
        let offset = self.start.wrapping_add(row * self.strides[0] + column * self.strides[1]);
        if self.inside >> (8 * row + column) & 1 == 1 { Some(offset) } else { None }
    }
}

impl Patches {
    /// The fastest patches for a convolution or its input's gradient, unless the plain product is about as fast.
    pub(super) fn best(isa: Isa, convolution: &Convolution, direction: Direction, rounding: Rounding) -> Option<Self> {
        let &Convolution { batch, inputs, outputs, groups, ref axes } = convolution;
        let axes: &[_; 2] = axes[..].try_into().ok()?;
        // Products in bf16 round far more than any patch does.
        let rounding = if isa.is_bf16() { Rounding::Usual } else { rounding };
        let least = if rounding == Rounding::Least { 2 * MIN_CHANNELS } else { MIN_CHANNELS };
        let suits = groups == 1
            && axes.iter().all(|axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) && axis.pad <= 2)
            && [inputs, outputs].iter().all(|&count| count >= least && count.is_multiple_of(CHANNEL_MULTIPLE));
        if !suits {
            return None;
        }
        let (x, y, pad) = (axes.map(|axis| axis.input), axes.map(|axis| axis.output), axes.map(|axis| axis.pad));
        let with_side = |side| match direction {
            Direction::Forward => Self { side, batch, source: x, target: y, pad, channels: [inputs, outputs] },
            Direction::Backward => {
                Self { side, batch, source: y, target: x, pad: pad.map(|pad| 2 - pad), channels: [outputs, inputs] }
            }
        };
        let sides: &[usize] = if rounding == Rounding::Least { &[2] } else { &[2, 4] };
        let best = sides.iter().copied().map(with_side).min_by(|a, b| a.cost().total_cmp(&b.cost()))?;
        // The plain product skips the taps in the padding.
        let plain: usize = axes.iter().map(|axis| (3 * axis.output).saturating_sub(2 * axis.pad)).product();
        let worthwhile = if isa.is_bf16() { 0.5 } else { 0.95 };
        (best.cost() < worthwhile * (batch * plain) as f64).then_some(best)
    }

    /// The time, in multiply-adds of the plain product for each pair of channels. The factors were measured.
    fn cost(&self) -> f64 {
        const PRODUCT: f64 = 1.15;
        const TRANSFORM: f64 = 14.0;
        /// Transformed weights make a round trip to memory, unless the patches are few.
        const WEIGHTS: [f64; 2] = [40.0, 10.0];
        let transforms: f64 = self.channels.iter().map(|&channels| TRANSFORM / channels as f64).sum();
        let weights = WEIGHTS[usize::from(self.are_few())];
        self.planes() as f64 * (self.count() as f64 * (PRODUCT + transforms) + weights)
    }

    /// Whether the images' planes are much smaller than the weights'.
    pub(super) fn are_few(&self) -> bool {
        2 * self.count() <= self.channels[0].min(self.channels[1])
    }

    fn planes(&self) -> usize {
        (self.side + 2).pow(2)
    }

    pub(super) fn count(&self) -> usize {
        self.batch * self.target.iter().map(|len| len.div_ceil(self.side)).product::<usize>()
    }

    /// The elements in all source images, and in all target images.
    fn lens(&self) -> [usize; 2] {
        let len = |[height, width]: [usize; 2], channels: usize| self.batch * height * width * channels;
        [len(self.source, self.channels[0]), len(self.target, self.channels[1])]
    }

    /// What patch `index` reads.
    fn source_square(&self, index: usize) -> Square {
        self.square(index, self.source, self.pad, self.channels[0])
    }

    /// What it writes.
    fn target_square(&self, index: usize) -> Square {
        self.square(index, self.target, [0, 0], self.channels[1])
    }

    fn square(&self, index: usize, [height, width]: [usize; 2], pad: [usize; 2], channels: usize) -> Square {
        let [down, across] = self.target.map(|len| len.div_ceil(self.side));
        let (image, row, column) = (index / across / down, index / across % down, index % across);
        let (top, left) = ((row * self.side).wrapping_sub(pad[0]), (column * self.side).wrapping_sub(pad[1]));
        let within = |first: usize, len: usize| (0..self.side + 2).filter(move |&at| first.wrapping_add(at) < len);
        let columns: u64 = within(left, width).map(|at| 1 << at).sum();
        Square {
            start: (image * height).wrapping_add(top).wrapping_mul(width).wrapping_add(left).wrapping_mul(channels),
            strides: [width * channels, channels],
            inside: within(top, height).map(|at| columns << (8 * at)).sum(),
        }
    }
}

/// The distance between planes of `len` floats. The extra line keeps them out of each other's cache sets.
fn plane_stride(len: usize) -> usize {
    len.next_multiple_of(2 * super::tile::LINE) + super::tile::LINE
}
