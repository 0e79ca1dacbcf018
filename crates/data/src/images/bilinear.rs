//! Resizes and normalises in one pass, for what training does most: a bilinear crop of RGB pixels, into planes.
//!
//! The filter is that of the general resizer, whose levels these are to within one. The arithmetic is in 16 bits, with
//! 8 of them below the point, and is the same on every CPU.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use wide::{f32x4, i16x8, i32x4, u8x16, u16x8, u64x2};

use super::View;
use super::plan::Plan;

/// Enough to shrink by 2. Beyond that the general resizer, which has wider vectors, is as fast.
const TAPS: usize = 4;
/// The bytes of a source row that are blended at once.
const RUN: usize = 16;
/// The pixels that are written at once.
const GROUP: usize = 4;
/// A row is blended into so many values. A power of two lets a mask stand in for checks of bounds.
const ROW: usize = 4096;

/// Where a colour goes, and what its levels are multiplied by and then have added.
pub(super) struct Plane<'a> {
    pub values: &'a mut [f32],
    pub gain: f32,
    pub offset: f32,
}

pub(super) fn takes(source: View<'_>, plan: &Plan) -> bool {
    source.channels == 3
        && plan.width.is_multiple_of(GROUP)
        && (RUN..ROW - RUN).contains(&(3 * plan.crop[2] as usize))
        && plan.shrinking().iter().all(|&own| 2.0 * own <= TAPS as f64)
}

/// Fills the planes of red, green and blue.
pub(super) fn write(source: View<'_>, plan: &Plan, flip: bool, mut planes: [Plane<'_>; 3]) {
    let [left, top, width, height] = plan.crop;
    let first = (left as usize).saturating_sub(1);
    let bytes = 3 * first..3 * source.width.min((left + width).ceil() as usize + 1);
    let column = |x: usize| {
        let (start, [a, b, c, d]) =
            taps(left, width, source.width, plan.width, if flip { plan.width - 1 - x } else { x });
        // A load holds two pixels.
        (3 * (start - first), [u16x8::new([a, a, a, b, b, b, 0, 0]), u16x8::new([c, c, c, d, d, d, 0, 0])])
    };
    let columns = Vec::from_iter((0..plan.width).map(column));
    let mut row = [0; ROW + RUN];
    for y in 0..plan.height {
        let (start, weights) = taps(top, height, source.height, plan.height, y);
        let rows =
            from_fn(|tap| &source.pixels[3 * (start + tap).min(source.height - 1) * source.width..][bytes.clone()]);
        match weights {
            [_, _, 0, 0] => blend_rows::<2>(rows, weights, &mut row),
            [_, _, _, 0] => blend_rows::<3>(rows, weights, &mut row),
            _ => blend_rows::<TAPS>(rows, weights, &mut row),
        }
        let out =
            planes.each_mut().map(|own| Plane { values: &mut own.values[y * plan.width..][..plan.width], ..*own });
        blend_columns(&row, &columns, out);
    }
}

/// `span` pixels from `from`, of a `side`, become `len`. This gives the first pixel that one of those is made of, and
/// the weights, which add up to 65535.
fn taps(from: f64, span: f64, side: usize, len: usize, at: usize) -> (usize, [u16; TAPS]) {
    let step = span / len as f64;
    let (centre, support) = (from + (at as f64 + 0.5) * step, step.max(1.0));
    let (start, mut sum) = ((centre - support + 0.5) as usize, 0.0);
    // Rounding the running sums keeps the total.
    let sums: [f64; TAPS] = from_fn(|tap| {
        let height = support - ((start + tap) as f64 + 0.5 - centre).abs();
        sum += if start + tap < side && height > 0.0 { height } else { 0.0 };
        sum
    });
    let [a, b, c, d] = sums.map(|own| (own * (f64::from(u16::MAX) / sum) + 0.5) as u16);
    (start, [a, b - a, c - b, d - c])
}

#[inline(never)]
fn blend_rows<const N: usize>(rows: [&[u8]; TAPS], weights: [u16; TAPS], out: &mut [u16]) {
    let (len, weights) = (rows[0].len(), weights.map(u16x8::splat));
    let blend = |bytes: [[u8; RUN]; N]| {
        let mut sums = [u16x8::ZERO; 2];
        for (bytes, weight) in bytes.into_iter().map(u8x16::new).zip(weights) {
            sums[0] += cast::<_, u16x8>(u8x16::unpack_low(u8x16::ZERO, bytes)).mul_keep_high(weight);
            sums[1] += cast::<_, u16x8>(u8x16::unpack_high(u8x16::ZERO, bytes)).mul_keep_high(weight);
        }
        cast::<_, [u16; RUN]>(sums)
    };
    let runs: [_; N] = from_fn(|tap| &rows[tap].as_chunks::<RUN>().0[..len / RUN]);
    for (at, out) in out.as_chunks_mut().0[..len / RUN].iter_mut().enumerate() {
        *out = blend(from_fn(|tap| runs[tap][at]));
    }
    // The last run overlaps the one before.
    out[len - RUN..len].copy_from_slice(&blend(from_fn(|tap| pod_read_unaligned(&rows[tap][len - RUN..len]))));
}

#[inline(never)]
fn blend_columns(row: &[u16; ROW + RUN], columns: &[(usize, [u16x8; 2])], out: [Plane<'_>; 3]) {
    let scaling = out.each_ref().map(|plane| (f32x4::splat(plane.gain), f32x4::splat(plane.offset)));
    let [red, green, blue] = out.map(|plane| plane.values.as_chunks_mut::<GROUP>().0);
    let sum = |&(start, [near, far]): &(usize, [u16x8; 2])| {
        let pair = |at: usize| pod_read_unaligned::<u16x8>(cast_slice(&row[start % ROW + at..][..8]));
        pair(0).mul_keep_high(near) + pair(6).mul_keep_high(far)
    };
    for ((([a, b, c, d], red), green), blue) in columns.as_chunks::<GROUP>().0.iter().zip(red).zip(green).zip(blue) {
        // Each pixel becomes four bytes, of which the last means nothing.
        let pixels: i32x4 = cast(u8x16::narrow_i16x8(levels(sum(a), sum(b)), levels(sum(c), sum(d))));
        for (colour, out) in [red, green, blue].into_iter().enumerate() {
            let levels = ((pixels >> (8 * colour as u32)) & i32x4::splat(0xff)).round_float();
            *out = (levels * scaling[colour].0 + scaling[colour].1).to_array();
        }
    }
}

/// Adds up the even and the odd taps of two pixels, and rounds those.
#[inline(always)]
fn levels(first: u16x8, second: u16x8) -> i16x8 {
    let ([a, b], [c, d]) = (cast::<_, [u64; 2]>(first), cast::<_, [u64; 2]>(second));
    let (low, high) = (u64x2::new([a, c]), u64x2::new([b, d]));
    cast((cast::<_, u16x8>(low) + cast::<_, u16x8>(low >> 48u32 | high << 16u32) + u16x8::splat(128)) >> 8u32)
}
