//! Depthwise convolution of the usual geometries, over channels-last images.
//!
//! A [`WindowSum`](crate::WindowSum) loads a vector for each multiply-add. Here the window slides along a few results
//! of one row in registers, so that each load serves every tap of that row.

use std::ops::Range;

use crate::buffer::Shared;
use crate::simd::{Vector, each_vector, multiversion, prefetch};
use crate::{Convolution, Cpu, Direction, Epilogue, GRAIN, Reducer, Reduction, WindowAxis};
use onnxfit_threads::nth_part;

/// The results that slide together. With the widest row of weights, they fit 16 registers.
const SPAN: usize = 7;
/// The channels in a task, so that the rows under a window stay in the first-level cache. The last takes the rest.
const STRIP: usize = 64;
/// The weights' gradient takes about this many positions for all taps, while they are in that cache.
const PASS_POSITIONS: usize = 56;
/// The most partial sums of that gradient, unless each has ample positions. Their number decides its order, so it follows
/// from sizes alone.
const MOST_SPLITS: usize = 16;
const AMPLE_POSITIONS: usize = 1024;
const AMPLE_TASKS: usize = 128;

/// A planned depthwise convolution, with `[taps, channels]` weights. No size may be zero.
pub(super) struct Sliding {
    batch: usize,
    channels: usize,
    /// Rows, then columns. Backward, the gradient of the output is their input.
    axes: [WindowAxis; 2],
    /// Whether the taps are taken from last to first, as they are backward.
    is_flipped: bool,
}

impl Sliding {
    /// `None` unless the images have two axes, and the window is of a common width and stride.
    pub(super) fn new(sizes: &Convolution, direction: Direction) -> Option<Self> {
        let (axes, is_flipped): ([WindowAxis; 2], _) =
            (sizes.axes[..].try_into().ok()?, direction == Direction::Backward);
        let most_stride = if is_flipped { 1 } else { 2 };
        let is_plain = |axis: &WindowAxis| axis.dilation == 1 && axis.stride <= most_stride && axis.pad < axis.kernel;
        let turned = |axis: WindowAxis| WindowAxis {
            input: axis.output,
            output: axis.input,
            pad: axis.kernel - 1 - axis.pad,
            ..axis
        };
        let fits = axes.iter().all(is_plain) && matches!(axes[1].kernel, 3 | 5 | 7) && 2 * axes[1].output > SPAN;
        fits.then(|| Self {
            batch: sizes.batch,
            channels: sizes.inputs,
            axes: if is_flipped { axes.map(turned) } else { axes },
            is_flipped,
        })
    }

    /// Convolves `source`.
    pub(super) fn run(&self, cpu: &mut Cpu, [source, weights]: [&[f32]; 2], epilogue: Epilogue, out: &mut [f32]) {
        self.check([source.len(), out.len(), weights.len()]);
        epilogue.check(self.channels, out.len());
        let (isa, out, [rows, columns]) = (cpu.isa(), Shared::new(out), self.axes);
        let each_image = self.strips() * rows.output;
        let grain = (GRAIN / (columns.output * self.channels.min(STRIP))).max(1);
        cpu.run_ranges(self.batch * each_image, grain, |tasks, _| {
            for task in tasks {
                let row = task / each_image * rows.output + task % rows.output;
                let strip = self.strip(task % each_image / rows.output);
                // SAFETY: the lengths were checked, and each task has its own channels of its own row.
                unsafe { convolve(isa, self, row, strip, [source.as_ptr(), weights.as_ptr()], &epilogue, out.at(0)) }
            }
        });
    }

    /// The floats of workspace that [`Self::weight_gradient`] needs.
    pub(super) fn workspace_len(&self) -> usize {
        self.splits() * self.weights_len()
    }

    /// The gradient of the weights of a forward convolution.
    pub(super) fn weight_gradient(&self, cpu: &mut Cpu, x: &[f32], dy: &[f32], workspace: &mut [f32], out: &mut [f32]) {
        self.check([x.len(), dy.len(), out.len()]);
        let (isa, strips, splits, count) = (cpu.isa(), self.strips(), self.splits(), self.weights_len());
        let (partial, pass) = (&mut workspace[..self.workspace_len()], PASS_POSITIONS.div_ceil(self.axes[1].output));
        partial.fill(0.0);
        let sums = Shared::new(partial);
        cpu.run(splits * strips, |task, _| {
            let (rows, strip) = (nth_part(self.rows(), splits, task / strips), self.strip(task % strips));
            for rows in rows.clone().step_by(pass).map(|first| first..rows.end.min(first + pass)) {
                // SAFETY: the lengths were checked, and each task has its own channels of its own split's sums.
                unsafe {
                    correlate(isa, self, rows, strip.clone(), [x.as_ptr(), dy.as_ptr()], sums.at(task / strips * count))
                }
            }
        });
        Reduction { reducer: Reducer::Sum, outer: 1, len: splits, inner: count }.run(cpu, partial, &mut [], out);
    }

    /// The rows of results in all images.
    fn rows(&self) -> usize {
        self.batch * self.axes[0].output
    }

    fn weights_len(&self) -> usize {
        self.axes[0].kernel * self.axes[1].kernel * self.channels
    }

    fn splits(&self) -> usize {
        let positions = self.rows() * self.axes[1].output;
        let ample = (positions / AMPLE_POSITIONS).min(AMPLE_TASKS / self.strips());
        (positions / (2 * PASS_POSITIONS)).min(MOST_SPLITS).max(ample).clamp(1, self.rows())
    }

    fn strips(&self) -> usize {
        ((self.channels + STRIP / 2 - 1) / STRIP).max(1)
    }

    fn strip(&self, index: usize) -> Range<usize> {
        index * STRIP..if index + 1 == self.strips() { self.channels } else { (index + 1) * STRIP }
    }

    fn check(&self, lens: [usize; 3]) {
        let ([rows, columns], planes) = (self.axes, self.batch * self.channels);
        assert_eq!(
            lens,
            [planes * rows.input * columns.input, planes * rows.output * columns.output, self.weights_len()]
        );
    }

    /// For a row of results: the rows of taps that fall inside the image, and where in the source the first tap's row
    /// starts. That may lie before the source, and so wrap around.
    #[inline(always)]
    fn window_of(&self, row: usize) -> (Range<usize>, usize) {
        let [rows, columns] = self.axes;
        let top = row % rows.output * rows.stride;
        let taps = rows.pad.saturating_sub(top)..rows.kernel.min((rows.input + rows.pad).saturating_sub(top));
        let first = (row / rows.output * rows.input + top).wrapping_sub(rows.pad);
        (taps, first.wrapping_mul(columns.input * self.channels))
    }
}

/// Calls `$kernel::<V, WIDTH, STRIDE>` for the window's columns.
macro_rules! for_its_width {
    ($plan:expr, $kernel:ident::<$V:ident>$arguments:tt) => {
        match ($plan.axes[1].kernel, $plan.axes[1].stride) {
            (3, 1) => $kernel::<$V, 3, 1>$arguments,
            (5, 1) => $kernel::<$V, 5, 1>$arguments,
            (_, 1) => $kernel::<$V, 7, 1>$arguments,
            (3, _) => $kernel::<$V, 3, 2>$arguments,
            (5, _) => $kernel::<$V, 5, 2>$arguments,
            (_, _) => $kernel::<$V, 7, 2>$arguments,
        }
    };
}

/// Calls `$pair` with each result of the span from `$first`, each tap, and the vector of `$row` where they meet.
/// It is spelled out, since the sums stay in registers only if every index is a constant.
macro_rules! slide {
    ($plan:expr, $row:expr, $first:expr, $lanes:expr, |$result:ident, $tap:ident, $value:ident| $pair:expr) => {
        let (columns, row) = ($plan.axes[1], $row);
        let left = ($first * STRIDE).wrapping_sub(columns.pad);
        slide!(@each step in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18] {
            let column = left.wrapping_add(step);
            if step < (SPAN - 1) * STRIDE + WIDTH && column < columns.input {
                let $value = V::load(row.wrapping_add(column * $plan.channels), $lanes);
                for $result in 0..SPAN {
                    let $tap = step.wrapping_sub($result * STRIDE);
                    if $tap < WIDTH {
                        $pair;
                    }
                }
            }
        });
    };
    (@each $step:ident in [$($number:literal)*] $body:block) => { $({ let $step: usize = $number; $body })* };
}

// The kernels below are safe to call with arrays of the lengths that `Sliding` checks, on results that nothing else
// touches.

multiversion! {
    unsafe fn convolve<V>(
        plan: &Sliding, row: usize, strip: Range<usize>, operands: [*const f32; 2], epilogue: &Epilogue, y: *mut f32,
    ) {
        for_its_width!(plan, convolve_row::<V>(plan, row, strip.clone(), operands, y));
        if !epilogue.is_empty() {
            let (epilogue, width) = (*epilogue, plan.axes[1].output);
            each_vector!(V, strip.len(), |at, lanes| {
                for position in row * width..(row + 1) * width {
                    let (channel, at) = (strip.start + at, position * plan.channels + strip.start + at);
                    epilogue.apply(V::load(y.add(at), lanes), at, channel, lanes).store(y.add(at), lanes);
                }
            });
        }
    }
}

#[inline(always)]
unsafe fn convolve_row<V: Vector, const WIDTH: usize, const STRIDE: usize>(
    plan: &Sliding,
    row: usize,
    strip: Range<usize>,
    [x, weights]: [*const f32; 2],
    y: *mut f32,
) {
    let (&Sliding { channels, axes: [rows, columns], .. }, (taps, top)) = (plan, plan.window_of(row));
    let (first_weight, weight_step) = match plan.is_flipped {
        true => (plan.weights_len() - channels, channels.wrapping_neg()),
        false => (0, channels),
    };
    let (x_row, y_row) = (columns.input * channels, columns.output * channels);
    // SAFETY: as for the kernels.
    unsafe {
        for first in (0..columns.output).step_by(SPAN) {
            each_vector!(V, strip.len(), |at, lanes| {
                let (x, mut sums) = (x.wrapping_add(top).wrapping_add(strip.start + at), [V::splat(0.0); SPAN]);
                let y = y.add(row * y_row + first * channels + strip.start + at);
                for index in 0..SPAN {
                    prefetch(y.wrapping_add(y_row + index * channels));
                }
                for ahead in rows.kernel..rows.kernel + rows.stride {
                    for column in first * STRIDE..(first + SPAN) * STRIDE {
                        prefetch(x.wrapping_add(ahead * x_row + column * channels));
                    }
                }
                for tap_row in taps.clone() {
                    let mut own = [V::splat(0.0); WIDTH];
                    for (tap, weight) in own.iter_mut().enumerate() {
                        let offset = first_weight.wrapping_add((tap_row * WIDTH + tap).wrapping_mul(weight_step));
                        *weight = V::load(weights.add(offset + strip.start + at), lanes);
                    }
                    slide!(plan, x.wrapping_add(tap_row * x_row), first, lanes, |result, tap, value| {
                        sums[result] = value.mul_add(own[tap], sums[result])
                    });
                }
                for (index, sum) in sums.into_iter().enumerate() {
                    if first + index < columns.output {
                        sum.store(y.add(index * channels), lanes);
                    }
                }
            });
        }
    }
}

multiversion! {
    unsafe fn correlate<V>(plan: &Sliding, rows: Range<usize>, strip: Range<usize>, images: [*const f32; 2], sums: *mut f32) {
        for_its_width!(plan, correlate_rows::<V>(plan, rows, strip, images, sums));
    }
}

#[inline(always)]
unsafe fn correlate_rows<V: Vector, const WIDTH: usize, const STRIDE: usize>(
    plan: &Sliding,
    rows: Range<usize>,
    strip: Range<usize>,
    [x, dy]: [*const f32; 2],
    out: *mut f32,
) {
    let Sliding { channels, axes: [down, columns], .. } = *plan;
    let (x_row, y_row) = (columns.input * channels, columns.output * channels);
    let mut windows = [const { (0..0, 0) }; PASS_POSITIONS];
    windows.iter_mut().zip(rows.clone()).for_each(|(window, row)| *window = plan.window_of(row));
    // SAFETY: as for the kernels.
    unsafe {
        each_vector!(V, strip.len(), |at, lanes| {
            let channel = strip.start + at;
            for tap_row in 0..down.kernel {
                let mut sums = [V::splat(0.0); WIDTH];
                for (row, (_, top)) in rows.clone().zip(&windows).filter(|(_, (taps, _))| taps.contains(&tap_row)) {
                    let (x, dy) =
                        (x.wrapping_add(*top).wrapping_add(tap_row * x_row + channel), dy.add(row * y_row + channel));
                    for first in (0..columns.output).step_by(SPAN) {
                        let mut own = [V::splat(0.0); SPAN];
                        for (index, gradient) in own.iter_mut().enumerate() {
                            if first + index < columns.output {
                                *gradient = V::load(dy.add((first + index) * channels), lanes);
                            }
                        }
                        if tap_row == down.pad {
                            for column in first..first + SPAN {
                                prefetch(dy.wrapping_add(rows.len() * y_row + column * channels));
                            }
                        }
                        if tap_row >= down.kernel - down.stride.min(down.kernel) {
                            for column in first * STRIDE..(first + SPAN) * STRIDE {
                                prefetch(x.wrapping_add(rows.len() * down.stride * x_row + column * channels));
                            }
                        }
                        slide!(plan, x, first, lanes, |result, tap, value| {
                            sums[tap] = value.mul_add(own[result], sums[tap])
                        });
                    }
                }
                for (tap, sum) in sums.into_iter().enumerate() {
                    let total = out.add((tap_row * WIDTH + tap) * channels + channel);
                    (V::load(total, lanes) + sum).store(total, lanes);
                }
            }
        });
    }
}
