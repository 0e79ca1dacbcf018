//! RoiAlign over channels-last images, and its gradient.
//!
//! Bilinear weights are separable, so a bin is a sum over the rows and the columns that its samples touch. The gradient
//! gathers: a task owns some rows of one image and visits the regions in order, so it needs no atomics.

use std::ops::Range;

use crate::buffer::Shared;
use crate::simd::multiversion;
use crate::{Cpu, GRAIN};

/// The rows of an image's gradient that one task computes.
const BAND: usize = 8;

/// The sizes of a RoiAlign, of which none may be zero. Pairs are rows, then columns.
#[derive(Clone, Copy, Debug)]
pub struct RoiAlign {
    /// Of each image.
    pub size: [usize; 2],
    /// Of the images and of the result.
    pub channels: usize,
    /// Of each region.
    pub bins: [usize; 2],
    /// What a region's corners are multiplied by.
    pub scale: f32,
    /// The fewest and the most samples along a bin's side. Between them, they are that side's length rounded up.
    pub samples: [usize; 2],
    /// Whether corners move back by half a pixel. If not, a region is made at least one pixel wide and high.
    pub is_aligned: bool,
}

/// A row or a column of pixels, and its weight in a row or a column of bins.
#[derive(Clone, Copy)]
struct Tap {
    bin: usize,
    pixel: usize,
    weight: f32,
}

impl RoiAlign {
    /// Fills `y`, which is `[regions, ...bins, channels]`. A region whose image is out of range gives zeros.
    pub fn run(&self, cpu: &mut Cpu, x: &[f32], boxes: &[[f32; 4]], images: &[i64], y: &mut [f32]) {
        let (isa, [image_len, region_len]) = (cpu.isa(), self.lengths(x, boxes, images, y));
        let y = Shared::new(y);
        cpu.run_ranges(boxes.len(), 4 * GRAIN / region_len, |regions, _| {
            let (mut down, mut across) = (Vec::new(), Vec::new());
            for region in regions {
                // SAFETY: each region belongs to one task.
                let y = unsafe { y.part(region * region_len..(region + 1) * region_len) };
                y.fill(0.0);
                if let Some(x) = usize::try_from(images[region]).ok().and_then(|at| x.chunks(image_len).nth(at)) {
                    self.taps(&boxes[region], 0, &mut down);
                    self.taps(&boxes[region], 1, &mut across);
                    pool(isa, self, &down, &across, x, y);
                }
            }
        });
    }

    /// The gradient of [`Self::run`].
    pub fn gradient(&self, cpu: &mut Cpu, dy: &[f32], boxes: &[[f32; 4]], images: &[i64], dx: &mut [f32]) {
        let (isa, [image_len, region_len]) = (cpu.isa(), self.lengths(dx, boxes, images, dy));
        let (bands, row_len) = (self.size[0].div_ceil(BAND), self.size[1] * self.channels);
        let dx = Shared::new(dx);
        cpu.run(dx.len() / image_len * bands, |task, _| {
            let (image, first) = (task / bands, task % bands * BAND);
            let (rows, start) = (first..self.size[0].min(first + BAND), image * image_len);
            // SAFETY: each band of each image belongs to one task.
            let dx = unsafe { dx.part(start + rows.start * row_len..start + rows.end * row_len) };
            dx.fill(0.0);
            let (mut down, mut across) = (Vec::new(), Vec::new());
            for region in (0..boxes.len()).filter(|&region| images[region] == image as i64) {
                self.taps(&boxes[region], 0, &mut down);
                down.retain(|tap| rows.contains(&tap.pixel));
                if !down.is_empty() {
                    self.taps(&boxes[region], 1, &mut across);
                    spread(isa, self, &down, &across, &dy[region * region_len..][..region_len], first, dx);
                }
            }
        });
    }

    /// The floats of one image and of one region's result.
    fn lengths(&self, x: &[f32], boxes: &[[f32; 4]], images: &[i64], y: &[f32]) -> [usize; 2] {
        let [image_len, region_len] = [self.size, self.bins].map(|[rows, columns]| rows * columns * self.channels);
        assert!(x.len().is_multiple_of(image_len) && images.len() == boxes.len());
        assert_eq!(y.len(), boxes.len() * region_len);
        [image_len, region_len]
    }

    /// Lists a region's taps along the rows (axis 0) or the columns, by bin. Those of one bin and pixel are merged.
    fn taps(&self, corners: &[f32; 4], axis: usize, taps: &mut Vec<Tap>) {
        let (size, bins, shift) = (self.size[axis], self.bins[axis], if self.is_aligned { 0.5 } else { 0.0 });
        let [start, end] = [corners[1 - axis], corners[3 - axis]].map(|edge| edge * self.scale - shift);
        let side = if self.is_aligned { end - start } else { (end - start).max(1.0) } / bins as f32;
        let samples = (side.ceil() as usize).clamp(self.samples[0], self.samples[1]);
        taps.clear();
        for bin in 0..bins {
            let place = |sample: usize| start + bin as f32 * side + (sample as f32 + 0.5) * side / samples as f32;
            for place in (0..samples).map(place).filter(|place| (-1.0..=size as f32).contains(place)) {
                let place = place.clamp(0.0, size as f32 - 1.0);
                let low = (place as usize).min(size - 1);
                let share = place - low as f32;
                for (pixel, weight) in [(low, 1.0 - share), ((low + 1).min(size - 1), share)] {
                    let weight = weight / samples as f32;
                    match taps.iter_mut().rev().take(2).find(|tap| tap.bin == bin && tap.pixel == pixel) {
                        Some(tap) => tap.weight += weight,
                        None => taps.push(Tap { bin, pixel, weight }),
                    }
                }
            }
        }
    }

    /// The channels of one cell of a grid with so many `columns`.
    #[inline(always)]
    fn cell(&self, columns: usize, row: usize, column: usize) -> Range<usize> {
        let start = (row * columns + column) * self.channels;
        start..start + self.channels
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], terms: &[f32], weight: f32) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
}

multiversion! {
    fn pool(plan: &RoiAlign, down: &[Tap], across: &[Tap], x: &[f32], y: &mut [f32]) {
        for row in down {
            for column in across {
                let pixel = &x[plan.cell(plan.size[1], row.pixel, column.pixel)];
                add_scaled(&mut y[plan.cell(plan.bins[1], row.bin, column.bin)], pixel, row.weight * column.weight);
            }
        }
    }
}

multiversion! {
    /// `dx` starts at the row `first`.
    fn spread(plan: &RoiAlign, down: &[Tap], across: &[Tap], dy: &[f32], first: usize, dx: &mut [f32]) {
        for row in down {
            for column in across {
                let pixel = &mut dx[plan.cell(plan.size[1], row.pixel - first, column.pixel)];
                add_scaled(pixel, &dy[plan.cell(plan.bins[1], row.bin, column.bin)], row.weight * column.weight);
            }
        }
    }
}
