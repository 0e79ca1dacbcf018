//! Measuring what the machine can do at best.

use std::time::Instant;

use super::tile::{Tile, UNROLL, tile_height};
use crate::buffer::Shared;
use crate::{Buffer, Cpu, GRAIN, OutOfMemory};

const TRIALS: usize = 6;
/// Terms of a tile whose operands stay in the first-level cache, and how often each thread runs it.
const TERMS: usize = 96;
const TILES: usize = 8000;
/// The bytes that are copied: more than a core's own caches hold.
const COPIED_BYTES: usize = 16 << 20;

impl Cpu {
    /// The operations a second of all threads, on the GEMM micro-kernel with its operands at hand.
    pub fn peak_flops(&mut self) -> f64 {
        let (isa, threads, width) = (self.isa(), self.threads(), self.isa().panel_width());
        let rows = Vec::from_iter((0..tile_height(isa, width)).map(|row| [row * TERMS, row * width]));
        let terms = Vec::from_iter((0..TERMS).step_by(UNROLL).map(|term| [term, term * width]));
        let work = 2 * threads * TILES * rows.len() * TERMS * width * (1 + usize::from(isa.is_bf16()));
        best_rate(work, || {
            // SAFETY: the scratch is far larger than the three matrices, each of at most `TERMS` rows of a panel.
            self.run(threads, |_, scratch| unsafe {
                let [a, b, c] = [0, 1, 2].map(|at| scratch.floats().add(at * TERMS * width));
                a.write_bytes(0, 2 * TERMS * width);
                let (rows, terms, is_bf16) = (&rows[..], &terms[..], isa.is_bf16());
                (0..TILES)
                    .for_each(|_| Tile { rows, terms, has_runs: true, is_bf16, ..Tile::new(a, b, c, width) }.run(isa));
            });
        })
    }

    /// The bytes a second that all threads read and write, in copying a large array.
    pub fn peak_bandwidth(&mut self) -> Result<f64, OutOfMemory> {
        let (mut from, mut to) = (Buffer::zeroed(COPIED_BYTES)?, Buffer::zeroed(COPIED_BYTES)?);
        // Pages that were never written are all one page.
        from.fill(1);
        let to = Shared::new(&mut to);
        Ok(best_rate(2 * COPIED_BYTES, || {
            self.run_ranges(COPIED_BYTES, 4 * GRAIN, |range, _| {
                // SAFETY: the ranges are disjoint.
                unsafe { to.part(range.clone()) }.copy_from_slice(&from[range])
            });
        }))
    }
}

fn best_rate(amount: usize, mut work: impl FnMut()) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work();
        amount as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(rate).fold(0.0, f64::max)
}
