//! What kernels run on, and the loops by which they share their work among threads.

use std::ops::Range;

use onnxfit_threads::{Threads, nth_part};

use crate::buffer::Shared;
use crate::float_mode::FlushDenormals;
use crate::scratch::{SCRATCH, Scratch};
use crate::{GRAIN, Isa};

/// The threads and the instruction set that kernels run on.
#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    threads: Threads,
}

impl Cpu {
    /// Kernels of this instruction set, on these threads.
    pub fn new(isa: Isa, threads: Threads) -> Self {
        Self { isa, threads }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.threads.count()
    }

    /// See [`Threads::mark`].
    pub fn mark(&self) {
        self.threads.mark();
    }

    /// Sets each element of `out` to a function of its index.
    pub fn fill<T: Copy + Send>(&mut self, out: &mut [T], element: impl Fn(usize) -> T + Sync) {
        let out = Shared::new(out);
        self.run_ranges(out.len(), GRAIN, |range, _| {
            // SAFETY: the ranges are disjoint.
            unsafe { out.part(range.clone()) }.iter_mut().zip(range).for_each(|(out, index)| *out = element(index));
        });
    }

    /// Sets all of `out` to zero.
    pub fn zero<T: bytemuck::Pod>(&mut self, out: &mut [T]) {
        let out = Shared::new(bytemuck::cast_slice_mut::<T, u8>(out));
        // SAFETY: the ranges are disjoint.
        self.run_ranges(out.len(), 16 * GRAIN, |range, _| unsafe { out.part(range) }.fill(0));
    }

    /// Runs `task` once for each index below `count`, and returns when all are done.
    pub(crate) fn run(&mut self, count: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_erased(count, &task);
    }

    /// Runs `task` on consecutive ranges of `0..len`, each `grain` long but the last.
    pub(crate) fn run_ranges(&mut self, len: usize, grain: usize, task: impl Fn(Range<usize>, &mut Scratch) + Sync) {
        let grain = grain.max(1);
        self.run(len.div_ceil(grain), |index, scratch| task(index * grain..len.min((index + 1) * grain), scratch));
    }

    /// As [`Self::run_ranges`], but each thread starts where it would have ended. After a pass over the same data, that
    /// is the part which is still in its cache.
    pub(crate) fn run_ranges_backwards(&mut self, len: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
        let count = len.div_ceil(grain);
        let threads = self.threads().min(count);
        self.run(count, |index, _| {
            let own = nth_part(count, threads, ((index + 1) * threads - 1) / count);
            let index = own.end - 1 - (index - own.start);
            task(index * grain..len.min((index + 1) * grain));
        });
    }

    fn run_erased(&mut self, count: usize, task: &(dyn Fn(usize, &mut Scratch) + Sync)) {
        self.threads.run(count, &|tasks| {
            let _flush = FlushDenormals::new();
            SCRATCH.with_borrow_mut(|scratch| tasks.for_each(|index| task(index, scratch)));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn tasks_flush_subnormals_and_their_caller_does_not() {
        let halved = || std::hint::black_box(std::hint::black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
        Cpu::new(Isa::available()[0], Threads::new(1).unwrap()).run(1, |_, _| assert_eq!(halved(), 0));
        assert_ne!(halved(), 0);
    }
}
