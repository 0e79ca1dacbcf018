//! YCbCr to RGB, in libjpeg's fixed point of 16 bits.

use bytemuck::cast;
use wide::{i16x8, i32x4, u8x16, u64x2};

use crate::idct::narrow;

/// Rows are worked on in runs of so many pixels.
pub(crate) const RUN: usize = 16;

/// Takes whole runs, and writes two bytes beyond them.
pub(crate) fn to_rgb([luma, blue, red]: [&[u8]; 3], out: &mut [u8]) {
    let runs = luma.as_chunks::<RUN>().0.iter().zip(blue.as_chunks::<RUN>().0).zip(red.as_chunks::<RUN>().0);
    for (at, ((&luma, &blue), &red)) in runs.enumerate() {
        let (luma, blue, red) = (u8x16::new(luma), u8x16::new(blue), u8x16::new(red));
        let (low, high) = (u8x16::unpack_low, u8x16::unpack_high);
        let first = convert(i16x8::from_u8x16_low(luma), cast(low(blue, red)), blue, red, i16x8::from_u8x16_low);
        let second = convert(i16x8::from_u8x16_high(luma), cast(high(blue, red)), blue, red, i16x8::from_u8x16_high);
        let channel = |at: usize| u8x16::narrow_i16x8(first[at], second[at]);
        interleave([channel(0), channel(1), channel(2)], &mut out[3 * RUN * at..][..3 * RUN + 2]);
    }
}

/// `pairs` holds the bytes of `blue` and `red` in turn, and `widen` picks the same half of each.
#[inline(always)]
fn convert(luma: i16x8, pairs: u8x16, blue: u8x16, red: u8x16, widen: impl Fn(u8x16) -> i16x8) -> [i16x8; 3] {
    let (blue, red) = (widen(blue) - i16x8::splat(128), widen(red) - i16x8::splat(128));
    // Each factor is split into a whole number and a part that fits 16 bits: 1.402 is 1 and 26345 / 65536.
    let rounded = |chroma: i16x8, part: i16| ((chroma + chroma).mul_keep_high(i16x8::splat(part)) + 1) >> 1u32;
    let for_green = |pairs: i16x8| {
        let sum = pairs.dot(cast([[-22554i16, 18734]; 4]));
        (sum + i32x4::splat(128 * (22554 - 18734) + (1 << 15))) >> 16u32
    };
    let green = narrow(for_green(i16x8::from_u8x16_low(pairs)), for_green(i16x8::from_u8x16_high(pairs)));
    [luma + red + rounded(red, 26345), luma + green - red, luma + blue + blue + rounded(blue, -14942)]
}

/// The baseline of x86-64 cannot shuffle bytes, so pixels are made four bytes long, and pushed together in twos.
#[inline(always)]
fn interleave([red, green, blue]: [u8x16; 3], out: &mut [u8]) {
    let (low, high, zero) = (u8x16::unpack_low, u8x16::unpack_high, u8x16::splat(0));
    let (outer, inner) = ([low(red, blue), high(red, blue)], [low(green, zero), high(green, zero)]);
    let fours = [low(outer[0], inner[0]), high(outer[0], inner[0]), low(outer[1], inner[1]), high(outer[1], inner[1])];
    for (at, four) in fours.into_iter().enumerate() {
        let four: u64x2 = cast(four);
        let twos: [[u8; 8]; 2] = cast(four & u64x2::splat(0xff_ffff) | (four >> 32u32) << 24u32);
        out[12 * at..][..8].copy_from_slice(&twos[0]);
        out[12 * at + 6..][..8].copy_from_slice(&twos[1]);
    }
}
