//! The input's gradient of a depthwise convolution with a stride of 2, over channels-last images.
//!
//! Each vector of the output's gradient is spread over the results under its window, a few of which stay in registers.

use crate::buffer::Shared;
use crate::simd::{STREAM_AHEAD, Vector, each_vector, multiversion, prefetch};
use crate::{Convolution, Cpu, Direction, Epilogue, GRAIN, WindowAxis};

/// The results that are summed together. It is even, so that a result's place among them says which taps reach it.
const SPAN: usize = 8;

/// A planned gradient, with `[taps, channels]` weights. No size may be zero.
pub(super) struct Spreading {
    batch: usize,
    channels: usize,
    /// Rows, then columns, of the forward convolution.
    axes: [WindowAxis; 2],
}

impl Spreading {
    /// `None` unless the images have two axes, and the window is of a common width.
    pub(super) fn new(sizes: &Convolution, direction: Direction) -> Option<Self> {
        let axes: [WindowAxis; 2] = sizes.axes[..].try_into().ok()?;
        let is_halved = axes.iter().all(|axis| axis.dilation == 1 && axis.stride == 2 && axis.pad < axis.kernel);
        let fits = direction == Direction::Backward && is_halved && matches!(axes[1].kernel, 3 | 5 | 7);
        fits.then_some(Self { batch: sizes.batch, channels: sizes.inputs, axes })
    }

    pub(super) fn run(&self, cpu: &mut Cpu, [dy, weights]: [&[f32]; 2], epilogue: Epilogue, dx: &mut [f32]) {
        let ([rows, columns], planes) = (self.axes, self.batch * self.channels);
        let lens = [planes * rows.output * columns.output, planes * rows.input * columns.input];
        assert!([dy.len(), dx.len()] == lens && weights.len() == rows.kernel * columns.kernel * self.channels);
        epilogue.check(self.channels, dx.len());
        let (isa, dx) = (cpu.isa(), Shared::new(dx));
        cpu.run_ranges(self.batch * rows.input, GRAIN / (columns.input * self.channels), |own, _| {
            // SAFETY: the lengths were checked, and each task has its own rows.
            own.for_each(|row| unsafe { spread(isa, self, row, [dy.as_ptr(), weights.as_ptr()], &epilogue, dx.at(0)) });
        });
    }
}

multiversion! {
    /// # Safety
    /// The arrays have the lengths that `Spreading::run` checks, and nothing else touches this row of `dx`.
    unsafe fn spread<V>(plan: &Spreading, row: usize, operands: [*const f32; 2], epilogue: &Epilogue, dx: *mut f32) {
        match plan.axes[1].kernel {
            3 => spread_row::<V, 3>(plan, row, operands, dx),
            5 => spread_row::<V, 5>(plan, row, operands, dx),
            _ => spread_row::<V, 7>(plan, row, operands, dx),
        }
        if !epilogue.is_empty() {
            let (epilogue, width) = (*epilogue, plan.axes[1].input);
            for start in (row * width..(row + 1) * width).map(|position| position * plan.channels) {
                each_vector!(V, plan.channels, |channel, lanes| {
                    let at = start + channel;
                    epilogue.apply(V::load(dx.add(at), lanes), at, channel, lanes).store(dx.add(at), lanes);
                });
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn spread_row<V: Vector, const WIDTH: usize>(
    plan: &Spreading,
    row: usize,
    [dy, weights]: [*const f32; 2],
    dx: *mut f32,
) {
    let Spreading { channels, axes: [rows, columns], .. } = *plan;
    let (image, padded_row) = (row / rows.input, row % rows.input + rows.pad);
    let sources = (padded_row + 1).saturating_sub(rows.kernel).div_ceil(2)..rows.output.min(padded_row / 2 + 1);
    // SAFETY: as for `spread`. Only columns inside the images are touched.
    unsafe {
        // Columns are counted from the start of the padding.
        for first in (0..columns.pad + columns.input).step_by(SPAN) {
            each_vector!(V, channels, |channel, lanes| {
                let mut sums = [V::splat(0.0); SPAN];
                for source in sources.clone() {
                    let dy = dy.add((image * rows.output + source) * columns.output * channels + channel);
                    let weights = weights.add((padded_row - 2 * source) * WIDTH * channels + channel);
                    let mut own = [V::splat(0.0); WIDTH];
                    for tap in 0..WIDTH {
                        own[tap] = V::load(weights.add(tap * channels), lanes);
                    }
                    for step in 0..SPAN / 2 + WIDTH / 2 {
                        let column = (first / 2 + step).wrapping_sub(WIDTH / 2);
                        if column < columns.output {
                            let value = V::load(dy.add(column * channels), lanes);
                            prefetch(dy.wrapping_add((columns.output + column) * channels));
                            for result in 0..SPAN {
                                let tap = (result + WIDTH - 1).wrapping_sub(2 * step);
                                if tap < WIDTH {
                                    sums[result] = value.mul_add(own[tap], sums[result]);
                                }
                            }
                        }
                    }
                }
                for result in 0..SPAN {
                    let column = (first + result).wrapping_sub(columns.pad);
                    if column < columns.input {
                        let dx = dx.add((row * columns.input + column) * channels + channel);
                        prefetch(dx.wrapping_add(STREAM_AHEAD.max(2 * SPAN * channels)));
                        sums[result].store(dx, lanes);
                    }
                }
            });
        }
    }
}
