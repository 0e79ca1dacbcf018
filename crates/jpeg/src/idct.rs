//! The inverse DCT of a block, to 8, 4, 2 or 1 samples a side.
//!
//! Between their roundings, libjpeg's accurate transforms are products with matrices of integers, and so are these.

use std::array::from_fn;

use bytemuck::{cast, cast_slice};
use wide::{i16x8, i32x4, i32x8, u8x16};

/// The order of the frequencies along each axis: pairs of even ones, and then of odd ones.
const FREQUENCIES: [usize; 8] = [0, 4, 2, 6, 1, 3, 5, 7];
/// Where the coefficient goes that lies at each position of the zigzag. Those beyond the block go to a spare slot.
///
/// The vertical frequencies of a pair lie side by side, as a multiply-add of pairs wants them.
pub(crate) const SLOTS: [u8; 256] = {
    let (mut slots, mut slot) = ([64; 256], 0);
    while slot < 64 {
        slots[zigzag(FREQUENCIES[slot / 16 * 2 + slot % 2], FREQUENCIES[slot % 16 / 2])] = slot as u8;
        slot += 1;
    }
    slots
};

const fn zigzag(row: usize, column: usize) -> usize {
    match row + column {
        diagonal @ ..8 => diagonal * (diagonal + 1) / 2 + if diagonal % 2 == 1 { row } else { column },
        _ => 63 - zigzag(7 - row, 7 - column),
    }
}

/// The weights of `FREQUENCIES` in the first half of the samples. The other half mirrors it, with the odd ones negated.
const fn weights(size: usize, sample: usize) -> [i16; 8] {
    match (size, sample) {
        (8, 0) => [8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260],
        (8, 1) => [8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436],
        (8, 2) => [8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633],
        (8, 3) => [8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363],
        (4, 0) => [16384, 0, 15137, -6270, 20995, 7373, -4926, -4176],
        (4, 1) => [16384, 0, -15137, 6270, 8697, -17799, 11893, -1730],
        // The first is 32768, so it takes `even_part` to double it.
        (2, 0) => [16384, 0, 0, 0, 29692, -10426, 6967, -5906],
        _ => [0; 8],
    }
}

/// For each pair of frequencies, its weights in the first four samples.
const fn weights_by_pair(size: usize) -> [[i16; 8]; 4] {
    let (mut pairs, mut at) = ([[0; 8]; 4], 0);
    while at < 8 * if size < 4 { size } else { 4 } {
        let (sample, frequency) = (at / 8, at % 8);
        pairs[frequency / 2][2 * sample + frequency % 2] = match sample < size / 2 {
            true => weights(size, sample)[frequency],
            false => weights(size, size - 1 - sample)[frequency] * if frequency < 4 { 1 } else { -1 },
        };
        at += 1;
    }
    pairs
}

/// Quantised coefficients in their `SLOTS`. It has room for any byte, so that no index needs a check.
#[repr(align(64))]
pub(crate) struct Block(pub [i16; 256]);

/// The steps of quantisation, in the order of a block.
pub(crate) struct Steps([i16x8; 8]);

impl Steps {
    pub fn new(in_zigzag: &[u8; 64]) -> Self {
        let mut steps = [0i16; 64];
        in_zigzag.iter().zip(SLOTS).for_each(|(&step, slot)| steps[usize::from(slot)] = step.into());
        Self(cast(steps))
    }
}

/// Writes `N` rows of `N` samples, given the DC coefficient and any others. It leaves those at zero.
#[inline(always)]
pub(crate) fn write<const N: usize>(dc: i16, ac: Option<&mut Block>, steps: &Steps, out: &mut [u8], stride: usize) {
    let Some(block) = ac else {
        let level = ((i32::from(dc) * i32::from(steps.0[0].as_array()[0]) + 4) >> 3) + 128;
        return (0..N).for_each(|row| out[row * stride..][..N].fill(level.clamp(0, 255) as u8));
    };
    block.0[0] = dc;
    transform::<N>(block, steps, out, stride);
}

#[inline(never)]
fn transform<const N: usize>(block: &mut Block, steps: &Steps, out: &mut [u8], stride: usize) {
    let quantised: &[i16x8] = cast_slice(&block.0[..64]);
    let pairs: [i16x8; 8] = from_fn(|at| quantised[at] * steps.0[at]);
    block.0[..64].fill(0);
    // One loop for both passes would be a longer chain, with less to do meanwhile.
    let mut rows = [[i16x8::ZERO; 2]; 4];
    for (upper, rows) in rows[..N / 2].iter_mut().enumerate() {
        let [left, right] = [down::<N>(&pairs, 0, upper), down::<N>(&pairs, 1, upper)];
        *rows = [narrow(left[0], right[0]), narrow(left[1], right[1])];
    }
    for (upper, rows) in rows[..N / 2].iter().enumerate() {
        let samples = u8x16::narrow_i16x8(across::<N>(rows[0]), across::<N>(rows[1])).to_array();
        out[upper * stride..][..N].copy_from_slice(&samples[..N]);
        out[(N - 1 - upper) * stride..][..N].copy_from_slice(&samples[8..][..N]);
    }
}

/// The first pass, for half of the columns: a row and its mirror image, with two more bits than a sample has.
#[inline(always)]
fn down<const N: usize>(pairs: &[i16x8; 8], half: usize, row: usize) -> [i32x4; 2] {
    let (weights, shift) = (cast::<_, [i32; 4]>(weights(N, row)), 14 - N.ilog2());
    let term = |pair: usize| pairs[2 * pair + half].dot(cast(i32x4::splat(weights[pair])));
    let (even, odd) = (even_part::<N>(term(0), term(1)) + i32x4::splat(1 << (shift - 1)), term(2) + term(3));
    [(even + odd) >> shift, (even - odd) >> shift]
}

/// The second pass, for one row. Each lane is a sample, so nothing is transposed.
#[inline(always)]
fn across<const N: usize>(row: i16x8) -> i16x8 {
    let (pairs, weights, shift) = (cast::<_, [i32; 4]>(row), const { weights_by_pair(N) }, 21 - N.ilog2());
    let term = |pair: usize| cast::<_, i16x8>(i32x4::splat(pairs[pair])).dot(i16x8::new(weights[pair]));
    // This rounds, and adds 128.
    let (even, odd) = (even_part::<N>(term(0), term(1)) + i32x4::splat(257 << (shift - 1)), term(2) + term(3));
    let (first, [a, b, c, d]) = ((even + odd) >> shift, ((even - odd) >> shift).to_array());
    narrow(first, if N == 8 { i32x4::new([d, c, b, a]) } else { first })
}

#[inline(always)]
fn even_part<const N: usize>(first: i32x4, second: i32x4) -> i32x4 {
    first + if N == 2 { first } else { second }
}

#[inline(always)]
pub(crate) fn narrow(low: i32x4, high: i32x4) -> i16x8 {
    i16x8::from_i32x8_saturate(cast::<_, i32x8>([low, high]))
}
