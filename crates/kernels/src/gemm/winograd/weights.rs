//! The gradient of the weights: the planes of the input times those of the output's gradient, summed over patches.

use std::ops::Range;

use super::transforms::{Planes, read_sources, read_targets, write_taps};
use super::{Patches, plane_stride};
use crate::Isa;
use crate::gemm::tile::{Ahead, LINE, Start, Tile, tile_height, tiles};
use crate::scratch::Scratch;
use onnxfit_threads::nth_part;

/// The most patches that are summed in one pass over a task's planes.
const PASS_PATCHES: usize = 48;

/// Sums the patches `own` for some input and output channels. Gives `take` each tap's `[inputs, outputs]` gradient.
///
/// # Safety
/// The images have the lengths that the patches say, and the channels are whole vectors within one panel.
pub(in crate::gemm) unsafe fn sum_part(
    isa: Isa,
    (patches, own): (&Patches, Range<usize>),
    [x, dy]: [&[f32]; 2],
    [inputs, outputs]: [Range<usize>; 2],
    scratch: &mut Scratch,
    mut take: impl FnMut(usize, &[f32]),
) {
    let (planes, columns, len) = (patches.planes(), outputs.len(), inputs.len() * outputs.len());
    let [sum_stride, source_stride, target_stride] =
        [len, PASS_PATCHES * inputs.len(), PASS_PATCHES * columns].map(plane_stride);
    let sums = scratch.at_least(planes * (sum_stride + source_stride + target_stride));
    scratch.rows.clear();
    scratch.rows.extend((0..inputs.len()).map(|row| [row, row * columns]));
    let (passes, height) = (own.len().div_ceil(PASS_PATCHES), tile_height(isa, columns));
    // SAFETY: the scratch holds the three sets of planes, and the caller vouches for the images.
    unsafe {
        let (sources, targets) = (sums.add(planes * sum_stride), sums.add(planes * (sum_stride + source_stride)));
        for pass in 0..passes {
            let within = nth_part(own.len(), passes, pass);
            let range = own.start + within.start..own.start + within.end;
            let part = |start, stride, channels: &Range<usize>| Planes {
                start,
                stride,
                patches: range.clone(),
                channels: channels.clone(),
            };
            read_sources(isa, patches, x.as_ptr(), &part(sources, source_stride, &inputs));
            read_targets(isa, patches, dy.as_ptr(), &part(targets, target_stride, &outputs));
            scratch.terms.clear();
            scratch.terms.extend((0..range.len()).map(|term| [term * inputs.len(), term * columns]));
            let (terms, start) = (&scratch.terms[..], if pass == 0 { Start::Zero } else { Start::Output });
            for plane in 0..planes {
                let (a, b) = (sources.add(plane * source_stride), targets.add(plane * target_stride));
                let c = sums.add(plane * sum_stride);
                for rows in tiles(&scratch.rows, height) {
                    let (next, half) = (c.wrapping_add(sum_stride + rows[0][1]).cast_const(), rows.len() * columns / 2);
                    let ahead = Ahead::Runs { starts: [next, next.wrapping_add(half)], lines: half.div_ceil(LINE) };
                    Tile { rows, terms, start, ahead, ..Tile::new(a, b, c, columns) }.run(isa);
                }
            }
        }
        write_taps(isa, patches.side, sums, sum_stride, len);
        (0..9).for_each(|tap| take(tap, std::slice::from_raw_parts(sums.add(tap * sum_stride), len)));
    }
}
