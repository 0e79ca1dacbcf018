//! Weighted sums of windows that treat each channel alone: depthwise convolution and average pooling, over
//! channels-last images.
//!
//! Nearby positions of one class are summed together, so that they share each load of a weight and hide each other's
//! latency.

use std::ops::Range;

use crate::buffer::Shared;
use crate::gemm::tiles;
use crate::scratch::Scratch;
use crate::simd::{Vector, each_vector, multiversion, prefetch};
use crate::window::{Direction, Tap, Walk, WindowAxis};
use crate::{Cpu, Epilogue, Reducer, Reduction};
use onnxfit_threads::nth_part;

/// The most channels in a task.
const STRIP: usize = 128;
/// The results of a task, which goes over its sources once for each class.
const TASK_FLOATS: usize = 16 << 10;
/// The weights' gradient takes this many positions for all taps, while they are in the first-level cache.
const PASS_POSITIONS: usize = 48;
/// The most partial sums of that gradient. Their number decides its order, so it follows from sizes alone.
const MOST_SPLITS: usize = 16;
/// With so many pieces in each, there may be more of them, for up to so many tasks.
const AMPLE_PIECES: usize = 4;
const AMPLE_TASKS: usize = 128;

/// The positions of one class within a band of an image.
struct Run {
    class: usize,
    /// Each one's offsets in the source and in the target.
    positions: Vec<[usize; 2]>,
}

/// A planned walk over the positions of some images. No size may be zero.
///
/// It is cut into *pieces*: one band of a large image, or several small images.
pub struct WindowSum {
    classes: Vec<Vec<Tap>>,
    bands: Vec<Vec<Run>>,
    images_per_piece: usize,
    batch: usize,
    channels: usize,
    taps: usize,
    /// The elements in one source image, and in one target image.
    image_lens: [usize; 2],
}

/// Positions that have the same taps, and some of their channels.
#[derive(Clone)]
struct Windows<'a> {
    taps: &'a [Tap],
    positions: &'a [[usize; 2]],
    strip: Range<usize>,
    channels: usize,
    /// The elements of a source image for each of a target image, in 16.16 fixed point.
    spread: usize,
}

impl Windows<'_> {
    /// Asks for the next task's vector at this place of the target, and for its share of the source. The hardware
    /// cannot foresee a walk by classes.
    #[inline(always)]
    fn prefetch<V: Vector>(&self, source: *const f32, target: *const f32, at: usize) {
        prefetch(target.wrapping_add(at + TASK_FLOATS));
        let first = source.wrapping_add((at + TASK_FLOATS).wrapping_mul(self.spread) >> 16);
        prefetch(first);
        if self.spread > 2 << 16 {
            (1..4).for_each(|vector| prefetch(first.wrapping_add(vector * V::LANES)));
        }
    }
}

impl WindowSum {
    /// A walk that reads the window's input or, backward, the gradient of its output.
    pub fn new(batch: usize, channels: usize, axes: &[WindowAxis], direction: Direction) -> Self {
        let Walk { mut classes, positions, sources, taps } = Walk::new(axes, direction);
        classes.iter_mut().flatten().for_each(|tap| tap.offset *= channels);
        let most = TASK_FLOATS / channels.min(STRIP);
        let count = positions.len().div_ceil(most);
        let band = |index: usize| {
            let mut targets = Vec::from_iter(nth_part(positions.len(), count, index));
            targets.sort_by_key(|&target| positions[target].class);
            let offsets = |&target: &usize| [positions[target].source * channels, target * channels];
            let run =
                |run: &[usize]| Run { class: positions[run[0]].class, positions: run.iter().map(offsets).collect() };
            targets.chunk_by(|&a, &b| positions[a].class == positions[b].class).map(run).collect()
        };
        let pieces = batch.div_ceil((most / positions.len()).max(1));
        Self {
            classes,
            bands: (0..count).map(band).collect(),
            images_per_piece: batch.div_ceil(pieces),
            batch,
            channels,
            taps,
            image_lens: [sources * channels, positions.len() * channels],
        }
    }

    /// Sums each window, weighted by `[taps, channels]` weights if there are any. Backward, this is its own gradient.
    pub fn run(&self, cpu: &mut Cpu, source: &[f32], weights: Option<&[f32]>, epilogue: Epilogue, out: &mut [f32]) {
        self.check([source.len(), out.len()]);
        assert!(weights.is_none_or(|weights| weights.len() == self.taps * self.channels));
        epilogue.check(self.channels, out.len());
        let (isa, out, strips) = (cpu.isa(), Shared::new(out), self.strips());
        cpu.run(self.pieces() * strips, |task, scratch| {
            // SAFETY: the lengths were checked, and each task has its own channels of its own positions.
            self.each_class(task / strips, task % strips, scratch, |windows| unsafe {
                sum(isa, &windows, source.as_ptr(), weights.map(<[f32]>::as_ptr), &epilogue, out.at(0));
            });
        });
    }

    /// The floats of workspace that [`Self::weight_gradient`] needs.
    pub fn workspace_len(&self) -> usize {
        self.splits() * self.taps * self.channels
    }

    /// The gradient of the weights, on a forward walk.
    pub fn weight_gradient(&self, cpu: &mut Cpu, x: &[f32], dy: &[f32], workspace: &mut [f32], out: &mut [f32]) {
        self.check([x.len(), dy.len()]);
        let (isa, strips, splits, count) = (cpu.isa(), self.strips(), self.splits(), self.taps * self.channels);
        let partial = &mut workspace[..self.workspace_len()];
        partial.fill(0.0);
        let sums = Shared::new(partial);
        cpu.run(splits * strips, |task, scratch| {
            for piece in nth_part(self.pieces(), splits, task / strips) {
                // SAFETY: the lengths were checked, and each task has its own channels of its own split's sums.
                self.each_class(piece, task % strips, scratch, |windows| unsafe {
                    correlate(isa, &windows, x.as_ptr(), dy.as_ptr(), sums.at(task / strips * count));
                });
            }
        });
        Reduction { reducer: Reducer::Sum, outer: 1, len: splits, inner: count }.run(cpu, partial, &mut [], out);
    }

    fn pieces(&self) -> usize {
        self.batch.div_ceil(self.images_per_piece) * self.bands.len()
    }

    fn strips(&self) -> usize {
        self.channels.div_ceil(STRIP)
    }

    fn splits(&self) -> usize {
        self.pieces().min(MOST_SPLITS).max((self.pieces() / AMPLE_PIECES).min(AMPLE_TASKS / self.strips()))
    }

    fn check(&self, lens: [usize; 2]) {
        assert_eq!(lens, self.image_lens.map(|len| self.batch * len));
    }

    fn each_class(&self, piece: usize, strip: usize, scratch: &mut Scratch, kernel: impl Fn(Windows)) {
        let first = piece / self.bands.len() * self.images_per_piece;
        for Run { class, positions } in &self.bands[piece % self.bands.len()] {
            scratch.rows.clear();
            for image in first..self.batch.min(first + self.images_per_piece) {
                let [source, target] = self.image_lens.map(|len| image * len);
                scratch.rows.extend(positions.iter().map(|position| [source + position[0], target + position[1]]));
            }
            let strip = strip * STRIP..self.channels.min((strip + 1) * STRIP);
            let (taps, spread) = (&self.classes[*class], (self.image_lens[0] << 16) / self.image_lens[1]);
            kernel(Windows { taps, positions: &scratch.rows, strip, channels: self.channels, spread });
        }
    }
}

// The kernels below are safe to call with arrays of the lengths that `WindowSum` checks, on results that nothing else
// touches. Each keeps `N` sums in registers, and repeats its last item if it has fewer.

multiversion! {
    unsafe fn sum<V>(windows: &Windows, x: *const f32, weights: Option<*const f32>, epilogue: &Epilogue, y: *mut f32) {
        for positions in tiles(windows.positions, 8) {
            let windows = &Windows { positions, ..windows.clone() };
            if positions.len() > 4 {
                sum_positions::<V, 8>(windows, x, weights, epilogue, y);
            } else {
                sum_positions::<V, 4>(windows, x, weights, epilogue, y);
            }
        }
    }
}

#[inline(always)]
unsafe fn sum_positions<V: Vector, const N: usize>(
    windows: &Windows,
    x: *const f32,
    weights: Option<*const f32>,
    epilogue: &Epilogue,
    y: *mut f32,
) {
    let Windows { taps, positions, ref strip, channels, .. } = *windows;
    let position = |index: usize| positions[index.min(positions.len() - 1)];
    // Opaque, or the compiler keeps one base and spends an addition on each position of each tap.
    let sources: [_; N] = std::hint::black_box(std::array::from_fn(|index| x.wrapping_add(position(index)[0])));
    // SAFETY: as for the kernels.
    unsafe {
        each_vector!(V, strip.len(), |at, lanes| {
            let (channel, mut sums) = (strip.start + at, [V::splat(0.0); N]);
            positions.iter().for_each(|position| windows.prefetch::<V>(x, y, position[1] + channel));
            for tap in taps {
                let weight = match weights {
                    Some(weights) => V::load(weights.add(tap.index * channels + channel), lanes),
                    None => V::splat(1.0),
                };
                for (sum, source) in sums.iter_mut().zip(sources) {
                    *sum = V::load(source.add(tap.offset + channel), lanes).mul_add(weight, *sum);
                }
            }
            if epilogue.is_empty() {
                for (index, sum) in sums.into_iter().enumerate() {
                    sum.store(y.add(position(index)[1] + channel), lanes);
                }
            } else {
                for (sum, &[_, target]) in std::hint::black_box(sums).iter().zip(positions) {
                    epilogue.apply(*sum, target + channel, channel, lanes).store(y.add(target + channel), lanes);
                }
            }
        });
    }
}

multiversion! {
    unsafe fn correlate<V>(windows: &Windows, x: *const f32, dy: *const f32, sums: *mut f32) {
        for positions in tiles(windows.positions, PASS_POSITIONS) {
            each_vector!(V, windows.strip.len(), |at, lanes| {
                let channel = windows.strip.start + at;
                for (index, taps) in tiles(windows.taps, 9).enumerate() {
                    let windows = &Windows { taps, positions, strip: channel..channel + lanes, ..*windows };
                    if taps.len() > 6 {
                        correlate_taps::<V, 9>(windows, x, dy, sums, index == 0);
                    } else {
                        correlate_taps::<V, 6>(windows, x, dy, sums, index == 0);
                    }
                }
            });
        }
    }
}

/// The strip is one vector.
#[inline(always)]
unsafe fn correlate_taps<V: Vector, const N: usize>(
    windows: &Windows,
    x: *const f32,
    dy: *const f32,
    out: *mut f32,
    prefetches: bool,
) {
    let Windows { taps, positions, ref strip, channels, .. } = *windows;
    let start = |index: usize| x.wrapping_add(taps[index.min(taps.len() - 1)].offset + strip.start);
    let (starts, lanes): ([_; N], _) = (std::hint::black_box(std::array::from_fn(start)), strip.end - strip.start);
    // SAFETY: as for the kernels.
    unsafe {
        let mut sums = [V::splat(0.0); N];
        for &[source, target] in positions {
            if prefetches {
                windows.prefetch::<V>(x, dy, target + strip.start);
            }
            let gradient = V::load(dy.add(target + strip.start), lanes);
            for (sum, start) in sums.iter_mut().zip(starts) {
                *sum = V::load(start.add(source), lanes).mul_add(gradient, *sum);
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            if let Some(tap) = taps.get(index) {
                let total = out.add(tap.index * channels + strip.start);
                (V::load(total, lanes) + sum).store(total, lanes);
            }
        }
    }
}
