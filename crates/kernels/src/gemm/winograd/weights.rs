//! The gradient of the weights: the planes of the input times those of the output's gradient, summed over patches.

use std::ops::Range;

use onnxfit_threads::nth_part;

use super::blocks::Blocks;
use super::transforms::{Planes, read_sources, read_targets, write_taps};
use super::{Patches, plane_stride};
use crate::gemm::Panels;
use crate::gemm::tile::{Ahead, LINE, Spans, Start, Tile, tile_height, tiles};
use crate::gemm::weights::Sink;
use crate::scratch::Scratch;
use crate::{Cpu, Isa};

/// The most patches that are summed in one pass over a task's planes.
const PASS_PATCHES: usize = 48;
/// The most input channels in a task that transforms its own patches, and those in a task that does not.
const TASK_INPUTS: usize = 64;
const BLOCK_INPUTS: usize = 32;

fn blocks(isa: Isa, patches: &Patches) -> [Blocks<'_>; 2] {
    let widths = [BLOCK_INPUTS, isa.panel_width().max(LINE)];
    [0, 1].map(|side| Blocks { patches, channels: patches.channels[side], width: widths[side] })
}

/// The floats of workspace that [`sum_patches`] needs.
pub(in crate::gemm) fn planes_len(isa: Isa, patches: &Patches) -> usize {
    if patches.are_few() { blocks(isa, patches).iter().map(Blocks::floats).sum() } else { 0 }
}

/// Gives the sink a gradient for each split of the patches, one after another. Few patches have one split.
pub(in crate::gemm) fn sum_patches(
    cpu: &mut Cpu,
    patches: &Patches,
    layout: &Panels,
    splits: usize,
    images: [&[f32]; 2],
    workspace: &mut [f32],
    sink: &Sink,
) {
    assert!(images.map(<[f32]>::len) == patches.lens());
    let (isa, &Panels { inputs, outputs, width, .. }) = (cpu.isa(), layout);
    let (panels, [sources, targets]) = (outputs.div_ceil(width), blocks(isa, patches));
    if patches.are_few() {
        let (first, second) = workspace.split_at_mut(sources.floats());
        // SAFETY: the lengths were just checked.
        unsafe {
            sources.fill(cpu, read_sources, images[0], first);
            targets.fill(cpu, read_targets, images[1], second);
        }
    }
    // Fewer channels to a task change no bit, but each task transforms the output's gradient again.
    let has_enough = |each: &usize| splits * panels * inputs.div_ceil(*each) >= cpu.threads();
    let each = match patches.are_few() {
        true => sources.width,
        false => [TASK_INPUTS, TASK_INPUTS / 2].into_iter().find(has_enough).unwrap_or(TASK_INPUTS / 4),
    };
    let (parts, workspace) = (inputs.div_ceil(each), &*workspace);
    cpu.run(splits * panels * parts, |task, scratch| {
        let (split, first, row) = (task / parts / panels, task / parts % panels * width, task % parts * each);
        let (start, columns) = layout.panel(0, first);
        let at = |tap: usize| split * layout.count() + start + (tap * inputs + row) * columns;
        let channels = [row..inputs.min(row + each), first..first + columns];
        let (own, len) = (nth_part(patches.count(), splits, split), channels[0].len() * columns);
        // SAFETY: the lengths were checked, and each task has its own rows of its own panel and split.
        unsafe {
            let sums = if patches.are_few() {
                let a = sources.planes(workspace.as_ptr(), task % parts, own.clone());
                let b = targets.planes(workspace[sources.floats()..].as_ptr(), first / targets.width, own);
                scratch.spans.clear();
                for stream in (0..9).filter_map(|tap| sink.streams(at(tap))).flatten() {
                    scratch.spans.extend((0..len).step_by(4 * LINE).map(|at| stream.wrapping_add(at)));
                }
                sum_planes(isa, patches.planes(), [a, b], first..first + columns, scratch)
            } else {
                sum_part(isa, (patches, own), images, channels, scratch)
            };
            write_taps(isa, patches.side, sums, plane_stride(len), len);
            for tap in 0..9 {
                sink.take(isa, at(tap), std::slice::from_raw_parts(sums.add(tap * plane_stride(len)), len));
            }
        }
    });
}

/// The planes of the gradient between all channels of `a` and the `outputs` of `b`. Meanwhile it prefetches the
/// scratch's spans.
///
/// # Safety
/// Both sets of planes are filled, and the outputs are whole vectors within one panel.
unsafe fn sum_planes(
    isa: Isa,
    planes: usize,
    [a, b]: [Planes; 2],
    outputs: Range<usize>,
    scratch: &mut Scratch,
) -> *mut f32 {
    let ([inputs, width], columns) = ([&a, &b].map(|planes| planes.channels.len()), outputs.len());
    let (stride, height) = (plane_stride(inputs * columns), tile_height(isa, columns));
    let (sums, count) = (scratch.at_least(planes * stride), inputs.div_ceil(height));
    scratch.rows.clear();
    scratch.rows.extend((0..inputs).map(|row| [row, row * columns]));
    scratch.terms.clear();
    scratch
        .terms
        .extend((0..a.patches.len()).map(|term| [term * inputs, term * width + outputs.start - b.channels.start]));
    let lines = (a.patches.len() * width.max(inputs)).div_ceil(LINE * count);
    let mut spans = Spans { starts: &scratch.spans, lines: 4 };
    for plane in 0..planes {
        let [own, next] =
            [plane, plane + 1].map(|plane| [&a, &b].map(|of| of.start.wrapping_add(plane * of.stride).cast_const()));
        for (index, rows) in tiles(&scratch.rows, height).enumerate() {
            let ahead = Ahead::Runs { starts: next.map(|next| next.wrapping_add(index * lines * LINE)), lines };
            let spans = spans.take_share((planes - plane) * count - index);
            // SAFETY: the scratch holds the sums, and the caller vouches for the rest.
            unsafe {
                let tile = Tile::new(own[0], own[1], sums.add(plane * stride), columns);
                Tile { rows, terms: &scratch.terms, ahead, spans, ..tile }.run(isa);
            }
        }
    }
    sums
}

/// Sums the patches `own` for some input and output channels. Gives the planes of their gradient.
///
/// # Safety
/// The images have the lengths that the patches say, and the channels are whole vectors within one panel.
unsafe fn sum_part(
    isa: Isa,
    (patches, own): (&Patches, Range<usize>),
    [x, dy]: [&[f32]; 2],
    [inputs, outputs]: [Range<usize>; 2],
    scratch: &mut Scratch,
) -> *mut f32 {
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
    }
    sums
}
