//! JPEG files of the common kind, of which only a region is decoded, and perhaps at reduced scale.

use std::ops::Range;

use image::metadata::Orientation;
use onnxfit_jpeg::{Decoder, Jpeg, Region};

use super::plan::Plan;
use super::{Image, orientation};

/// A file whose header our own decoder has taken. Its scan may still be declined.
pub(crate) struct Photo<'a> {
    pub file: &'a [u8],
    jpeg: Jpeg<'a>,
    is_turned: bool,
    /// Whether the upright image's rows, and its columns, run against the stored ones.
    is_backwards: [bool; 2],
}

impl<'a> Photo<'a> {
    /// `shape` is the stored height, width and channels that the general decoder read, and has checked.
    pub fn open(file: &'a [u8], shape: [usize; 3], orientation: Orientation) -> Option<Self> {
        let jpeg = Jpeg::open(file).filter(|jpeg| [jpeg.height(), jpeg.width(), jpeg.channels()] == shape)?;
        let [is_turned, rows, columns] = orientation::steps(orientation);
        Some(Self { file, jpeg, is_turned, is_backwards: if is_turned { [columns, rows] } else { [rows, columns] } })
    }

    pub fn channels(&self) -> usize {
        self.jpeg.channels()
    }

    /// The upright height and width.
    pub fn size(&self) -> [usize; 2] {
        self.turned([self.jpeg.height(), self.jpeg.width()])
    }

    fn turned<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.is_turned { [second, first] } else { [first, second] }
    }

    pub fn reduced_by(&self, factor: usize) -> Reduction {
        let size = self.size();
        let excess = |axis: usize| size[axis].next_multiple_of(factor) - size[axis];
        Reduction { factor, size, lead: [0, 1].map(|axis| if self.is_backwards[axis] { excess(axis) } else { 0 }) }
    }

    pub fn read_whole(&self, decoder: &mut Decoder, reduction: &Reduction) -> Option<Image> {
        let [height, width] = reduction.reduced_size();
        let mut pixels = vec![0; height * width * self.channels()];
        self.read(decoder, reduction, [0..height, 0..width], &mut pixels)?;
        Image::new(height, width, self.channels(), pixels)
    }

    /// Decodes these rows and columns of the reduced, upright image. `out` holds whole rows, from the first of those.
    pub fn read(
        &self,
        decoder: &mut Decoder,
        reduction: &Reduction,
        part: [Range<usize>; 2],
        out: &mut [u8],
    ) -> Option<()> {
        let (size, channels) = (reduction.reduced_size(), self.channels());
        let mirrored = |axis: usize| size[axis] - part[axis].end..size[axis] - part[axis].start;
        let stored = [0, 1].map(|axis| if self.is_backwards[axis] { mirrored(axis) } else { part[axis].clone() });
        let [rows, columns] = self.turned(stored);
        let ([across_rows, along_rows], [row_step, step]) = (self.turned(self.is_backwards), self.turned([size[1], 1]));
        let region = Region { reduction: reduction.factor, rows: rows.clone(), columns };
        decoder.decode(&self.jpeg, &region, &mut |y, row| {
            let place = if across_rows { rows.end - 1 - y } else { y - rows.start };
            let out = &mut out[(part[1].start + place * row_step) * channels..];
            match channels {
                _ if step == 1 && !along_rows => out[..row.len()].copy_from_slice(row),
                1 => scatter::<1>(row, along_rows, out, step),
                _ => scatter::<3>(row, along_rows, out, step),
            }
        })
    }
}

fn scatter<const N: usize>(row: &[u8], is_backwards: bool, out: &mut [u8], step: usize) {
    let (pixels, places) = (row.as_chunks::<N>().0.iter(), out.as_chunks_mut::<N>().0.iter_mut().step_by(step));
    if is_backwards {
        pixels.rev().zip(places).for_each(|(pixel, place)| *place = *pixel);
    } else {
        pixels.zip(places).for_each(|(pixel, place)| *place = *pixel);
    }
}

/// How a reduced image lies on its upright original.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    factor: usize,
    /// The original's height and width.
    pub size: [usize; 2],
    /// The last stored pixel may reach beyond the original. Once upright, so much of it lies above and to the left.
    lead: [usize; 2],
}

impl Reduction {
    pub fn none(height: usize, width: usize) -> Self {
        Self { factor: 1, size: [height, width], lead: [0; 2] }
    }

    pub fn reduced_size(&self) -> [usize; 2] {
        self.size.map(|side| side.div_ceil(self.factor))
    }

    /// The plan that takes from the reduced image exactly what this one takes from the original.
    pub(super) fn apply(&self, plan: Plan) -> Plan {
        let Self { factor, lead: [above, beside], .. } = *self;
        if factor == 1 {
            return plan;
        }
        let [left, top, width, height] = plan.crop;
        let rows = (plan.rows.start + above) / factor..(plan.rows.end + above).div_ceil(factor);
        let corner = [left + beside as f64, top + ((plan.rows.start + above) % factor) as f64];
        let [left, top, width, height] = [corner[0], corner[1], width, height].map(|own| own / factor as f64);
        // Rounding must not push the crop over the edge.
        let crop = [left, top, width.min(self.reduced_size()[1] as f64 - left), height.min(rows.len() as f64 - top)];
        Plan { rows, crop, ..plan }
    }
}
