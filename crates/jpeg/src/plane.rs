//! One component's samples, and their upsampling to the image's size.

use std::ops::Range;

use crate::colour::RUN;
use crate::header::{Component, Jpeg};
use crate::idct::Steps;

/// The latest two rows of MCUs, which is as far as upsampling looks.
pub(crate) struct Plane {
    pub samples: Vec<u8>,
    pub stride: usize,
    pub steps: Steps,
    /// The side of a decoded block.
    pub block: usize,
    /// Its samples down and across an MCU, and the whole image.
    mcu: [usize; 2],
    size: [usize; 2],
    /// The pixels down and across a sample.
    spread: [usize; 2],
    /// Whether samples are interpolated, and not repeated.
    is_smooth: bool,
    sums: Vec<u16>,
    upsampled: Vec<u8>,
}

impl Plane {
    /// The choices are libjpeg-turbo's.
    pub fn new(jpeg: &Jpeg<'_>, component: &Component<'_>, reduction: usize) -> Self {
        let mut block = 8 / reduction;
        let mut spread = [0, 1].map(|axis| jpeg.sampling()[axis] / component.sampling[axis]);
        // Chroma that is reduced less than luma needs less upsampling.
        while block < 8 && spread.iter().all(|spread| spread % 2 == 0) {
            (block, spread) = (2 * block, spread.map(|spread| spread / 2));
        }
        let size = [0, 1].map(|axis| [jpeg.height, jpeg.width][axis].div_ceil(reduction * spread[axis]));
        let is_smooth = reduction < 8 && (spread == [2, 1] || (matches!(spread, [1 | 2, 2]) && size[1] > 2));
        let mcu = component.sampling.map(|blocks| blocks * block);
        // Runs reach beyond both ends of a row.
        let stride = RUN + jpeg.mcus()[1] * mcu[1] + RUN;
        let (samples, steps) = (vec![0; 2 * mcu[0] * stride], Steps::new(component.quantisation));
        Self { samples, stride, steps, block, mcu, size, spread, is_smooth, sums: Vec::new(), upsampled: Vec::new() }
    }

    /// How many pixels down and across from a pixel the samples lie that it is made of, besides its own.
    pub fn reach(&self) -> [usize; 2] {
        self.spread.map(|spread| usize::from(self.is_smooth && spread == 2))
    }

    /// Where an MCU starts in `samples`.
    #[inline(always)]
    pub fn start_of(&self, [row, column]: [usize; 2]) -> usize {
        row % 2 * self.mcu[0] * self.stride + RUN + column * self.mcu[1]
    }

    /// A value for each of these pixels of a row, which are whole runs.
    pub fn row(&mut self, y: usize, columns: Range<usize>) -> &[u8] {
        let ([down, across], own) = (self.spread, y / self.spread[0]);
        let start = |row: usize| row % (2 * self.mcu[0]) * self.stride + RUN + columns.start / across;
        if across == 1 && !self.is_smooth {
            return &self.samples[start(own)..][..columns.len()];
        }
        let other = match (down, y % 2) {
            (2, 0) => own.saturating_sub(1),
            (2, _) => (own + 1).min(self.size[0] - 1),
            _ => own,
        };
        self.upsampled.resize(columns.len(), 0);
        let (near, far) = (&self.samples[start(own) - 1..], &self.samples[start(other) - 1..]);
        let blend = |(&near, &far): (&u8, &u8)| 3 * u16::from(near) + u16::from(far);
        if !self.is_smooth {
            let repeated = near[1..].iter().flat_map(|sample| std::iter::repeat_n(sample, across));
            self.upsampled.iter_mut().zip(repeated.skip(columns.start % across)).for_each(|(out, &own)| *out = own);
        } else if across == 1 {
            let (sums, bias) = (near[1..].iter().zip(&far[1..]).map(blend), 1 + (y % 2) as u16);
            self.upsampled.iter_mut().zip(sums).for_each(|(out, sum)| *out = ((sum + bias) >> 2) as u8);
        } else {
            self.sums.resize(columns.len() / 2 + 2, 0);
            self.sums.iter_mut().zip(near.iter().zip(far)).for_each(|(sum, samples)| *sum = blend(samples));
            // The image's edges are repeated.
            if columns.start == 0 {
                self.sums[0] = self.sums[1];
            }
            if let Some([last, beyond, ..]) = self.sums.get_mut(self.size[1] - columns.start / 2..) {
                *beyond = *last;
            }
            widen(&self.sums, if down == 2 { [8, 7] } else { [4, 8] }, &mut self.upsampled);
        }
        &self.upsampled
    }
}

/// Makes two pixels of each sum but the first and the last, with a quarter of the nearer neighbour in each.
fn widen(sums: &[u16], biases: [u16; 2], out: &mut [u8]) {
    for (pair, ((before, own), after)) in
        out.as_chunks_mut().0.iter_mut().zip(sums.iter().zip(&sums[1..]).zip(&sums[2..]))
    {
        *pair = ((3 * own + before + biases[0]) >> 4 | ((3 * own + after + biases[1]) >> 4) << 8).to_le_bytes();
    }
}
