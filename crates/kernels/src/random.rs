//! Many numbers of a SplitMix64 sequence at once.

use crate::buffer::Shared;
use crate::simd::multiversion;
use crate::{Cpu, GRAIN};

const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

/// Fills `out` with the numbers from position `first` on, as multiples of 2^-24 in `[0, 1)`.
pub fn uniform(cpu: &mut Cpu, seed: u64, first: u64, out: &mut [f32]) {
    multiversion! {
        fn draw(start: u64, out: &mut [f32]) {
            let mut state = start;
            for out in out {
                state = state.wrapping_add(INCREMENT);
                let bits = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                // The sequence's last shift changes none of the top 24 bits.
                let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
                *out = (bits >> 40) as i32 as f32 / (1 << 24) as f32;
            }
        }
    }
    let (isa, out) = (cpu.isa(), Shared::new(out));
    cpu.run_ranges(out.len(), GRAIN, |range, _| {
        let start = seed.wrapping_add(first.wrapping_add(range.start as u64).wrapping_mul(INCREMENT));
        // SAFETY: the ranges are disjoint.
        draw(isa, start, unsafe { out.part(range) });
    });
}
