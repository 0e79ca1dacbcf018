//! Max pooling over channels-last images.

use std::ops::Range;

use crate::buffer::Shared;
use crate::simd::{STREAM_AHEAD, each_vector, multiversion, prefetch};
use crate::window::{Direction, Tap, Walk, WindowAxis};
use crate::{Cpu, GRAIN, Isa};

/// A planned walk over the positions of any number of images. No size may be zero.
pub struct MaxPool {
    walk: Walk,
    channels: usize,
}

/// Runs the body for each of `$targets`, with the offset of its first channel, that of its first source, and its taps.
macro_rules! each_target {
    ($plan:ident, $targets:expr, |$target:ident, $source:ident, $taps:ident| $body:block) => {{
        let per_image = $plan.walk.positions.len();
        let (mut image, mut place) = ($targets.start / per_image, $targets.start % per_image);
        for index in $targets {
            let position = $plan.walk.positions[place];
            let $taps: &[Tap] = &$plan.walk.classes[position.class];
            let $target = index * $plan.channels;
            let $source = (image * $plan.walk.sources + position.source) * $plan.channels;
            $body(image, place) = if place + 1 < per_image { (image, place + 1) } else { (image + 1, 0) };
        }
    }};
}

impl MaxPool {
    /// A walk that reads the window's input or, backward, the gradient of its output.
    pub fn new(channels: usize, axes: &[WindowAxis], direction: Direction) -> Self {
        let mut walk = Walk::new(axes, direction);
        walk.classes.iter_mut().flatten().for_each(|tap| tap.offset *= channels);
        Self { walk, channels }
    }

    /// Each window's first maximum or last NaN, and which tap it came from if that is wanted.
    pub fn run(&self, cpu: &mut Cpu, x: &[f32], y: &mut [f32], winners: Option<&mut [i32]>) {
        let targets = self.targets(&[x.len()], &[y.len(), winners.as_ref().map_or(y.len(), |winners| winners.len())]);
        let (y, winners) = (Shared::new(y), winners.map(Shared::new));
        // SAFETY: the lengths were checked, and the ranges are disjoint.
        self.each_range(cpu, targets, |isa, range| unsafe {
            max(isa, self, range, x.as_ptr(), y.at(0), winners.as_ref().map(|winners| winners.at(0).cast()));
        });
    }

    /// The gradient of [`Self::run`], on a backward walk.
    pub fn gradient(&self, cpu: &mut Cpu, dy: &[f32], winners: &[i32], dx: &mut [f32]) {
        let targets = self.targets(&[dy.len(), winners.len()], &[dx.len()]);
        let dx = Shared::new(dx);
        // SAFETY: the lengths were checked, and the ranges are disjoint.
        self.each_range(cpu, targets, |isa, range| unsafe {
            route(isa, self, range, dy.as_ptr(), winners.as_ptr().cast(), dx.at(0));
        });
    }

    /// The number of positions that are written, given the lengths of the arrays that are read and written.
    fn targets(&self, sources: &[usize], targets: &[usize]) -> usize {
        let batch = sources[0] / (self.walk.sources * self.channels);
        assert!(sources.iter().all(|&len| len == batch * self.walk.sources * self.channels));
        assert!(targets.iter().all(|&len| len == batch * self.walk.positions.len() * self.channels));
        batch * self.walk.positions.len()
    }

    fn each_range(&self, cpu: &mut Cpu, targets: usize, kernel: impl Fn(Isa, Range<usize>) + Sync) {
        let isa = cpu.isa();
        cpu.run_ranges(targets, GRAIN / self.channels, |range, _| kernel(isa, range));
    }
}

// The kernels below are safe to call with arrays of the lengths that `MaxPool::targets` asks for, on targets that
// nothing else touches. Taps are carried in float vectors as bits, and never computed with.

multiversion! {
    unsafe fn max<V>(plan: &MaxPool, targets: Range<usize>, x: *const f32, y: *mut f32, winners: Option<*mut f32>) {
        each_target!(plan, targets, |target, source, taps| {
            let first = f32::from_bits(taps.first().map_or(0, |tap| tap.index as u32));
            each_vector!(V, plan.channels, |channel, lanes| {
                let (mut best, mut winner) = (V::splat(f32::NEG_INFINITY), V::splat(first));
                for tap in taps {
                    let value = V::load(x.add(source + tap.offset + channel), lanes);
                    prefetch(x.wrapping_add(source + tap.offset + channel + STREAM_AHEAD));
                    let index = V::splat(f32::from_bits(tap.index as u32));
                    winner = value.select_greater(best, index, value.select_nan(index, winner));
                    best = value.select_greater(best, value, value.select_nan(value, best));
                }
                best.store(y.add(target + channel), lanes);
                if let Some(winners) = winners {
                    winner.store(winners.add(target + channel), lanes);
                }
            });
        });
    }
}

multiversion! {
    unsafe fn route<V>(plan: &MaxPool, targets: Range<usize>, dy: *const f32, winners: *const f32, dx: *mut f32) {
        each_target!(plan, targets, |target, source, taps| {
            each_vector!(V, plan.channels, |channel, lanes| {
                let mut sum = V::splat(0.0);
                for tap in taps {
                    let (at, index) = (source + tap.offset + channel, V::splat(f32::from_bits(tap.index as u32)));
                    sum = V::load(winners.add(at), lanes).select_same_bits(index, sum + V::load(dy.add(at), lanes), sum);
                }
                prefetch(dx.wrapping_add(target + channel + STREAM_AHEAD));
                sum.store(dx.add(target + channel), lanes);
            });
        });
    }
}
