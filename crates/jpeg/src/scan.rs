//! Walks a scan's MCUs, and makes pixels of those in a region.

use std::ops::Range;

use crate::colour::{RUN, to_rgb};
use crate::entropy::{Bits, Unstuffed};
use crate::header::Jpeg;
use crate::huffman::{AcTable, Codes, DcTable, Table};
use crate::idct::{self, Block};
use crate::plane::Plane;

/// One pixel for each block.
pub const MAX_REDUCTION: usize = 8;

/// A part of an image whose sides are divided by `reduction`, and rounded up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// 1, 2, 4 or 8.
    pub reduction: usize,
    /// Of the reduced image.
    pub rows: Range<usize>,
    /// Of the reduced image.
    pub columns: Range<usize>,
}

/// Decodes image after image, reusing its tables and its memory.
#[derive(Default)]
pub struct Decoder {
    dc: Vec<DcTable>,
    ac: Vec<AcTable>,
    unstuffed: Unstuffed,
}

impl Decoder {
    /// Gives `emit` the number and the pixels of each row of the region, in order. A pixel is the same in any region.
    ///
    /// After `None` the rows so far may be wrong. Damage is not always noticed, least of all outside the region.
    ///
    /// # Panics
    /// If the region is empty or not within the image, or has no such reduction.
    pub fn decode(&mut self, jpeg: &Jpeg<'_>, region: &Region, emit: &mut dyn FnMut(usize, &[u8])) -> Option<()> {
        assert!(region.reduction.is_power_of_two() && region.reduction <= MAX_REDUCTION, "{region:?}");
        let fits =
            |range: &Range<usize>, side: usize| !range.is_empty() && range.end <= side.div_ceil(region.reduction);
        assert!(fits(&region.rows, jpeg.height) && fits(&region.columns, jpeg.width), "{region:?}");

        let [down, across] = jpeg.mcus();
        let interval = if jpeg.restart_interval == 0 { down * across } else { jpeg.restart_interval };
        self.unstuffed.fill(jpeg.scan, (down * across).div_ceil(interval))?;
        let dc = tables(&mut self.dc, jpeg.components.iter().map(|component| component.dc), true)?;
        let ac = tables(&mut self.ac, jpeg.components.iter().map(|component| component.ac), false)?;
        let mut output = Output::new(jpeg, region, emit);
        let mut units = Vec::new();
        for (index, (component, plane)) in jpeg.components.iter().zip(&output.planes).enumerate() {
            let [rows, columns] = component.sampling;
            let offsets = (0..rows * columns).map(|at| (at / columns * plane.stride + at % columns) * plane.block);
            units.extend(offsets.map(|offset| Unit { component: index, dc: dc[index], ac: ac[index], offset }));
        }

        let (mut block, [rows, columns]) = (Block([0; 256]), output.mcus.clone());
        for (index, bytes) in self.unstuffed.intervals.iter().enumerate() {
            let (start, end) = (index * interval, (down * across).min((index + 1) * interval));
            let in_row = |row: usize| (row * across + columns.start).max(start)..(row * across + columns.end).min(end);
            let (mut bits, mut dc, mut next) = (self.unstuffed.bits(index)?, [0; 3], start);
            for row in rows.start.max(start / across)..rows.end.min(end.div_ceil(across)) {
                let wanted = in_row(row);
                if wanted.is_empty() {
                    continue;
                }
                skip(&mut bits, &units, &mut dc, wanted.start - next)?;
                let own = wanted.start - row * across..wanted.end - row * across;
                read(&mut bits, &units, &mut dc, &mut block, &mut output.planes, (row, own.clone()))?;
                next = wanted.end;
                if own.end == columns.end {
                    output.finish(row);
                }
            }
            if bits.next_byte() > bytes.end || (next == end && bits.next_byte() != bytes.end) {
                return None;
            }
        }
        Some(())
    }
}

/// A table for each component. Those with the same codes share one, which spares the CPU's cache.
fn tables<'a, 'file, const N: usize>(
    tables: &'a mut Vec<Table<N>>,
    all: impl Iterator<Item = Codes<'file>> + Clone,
    is_dc: bool,
) -> Option<Vec<&'a Table<N>>> {
    for (index, codes) in all.clone().enumerate() {
        if !tables.iter().take(index + 1).any(|table| table.is_of(codes)) {
            tables.resize_with(tables.len().max(index + 1), Table::new);
            tables[index].fill(codes, is_dc)?;
        }
    }
    all.map(|codes| tables.iter().find(|table| table.is_of(codes))).collect()
}

/// One of the blocks of an MCU.
struct Unit<'a> {
    component: usize,
    dc: &'a DcTable,
    ac: &'a AcTable,
    /// From the MCU's start in the component's plane.
    offset: usize,
}

/// Passes over so many MCUs. Each DC coefficient builds on the one before, so those are still summed.
#[inline(never)]
fn skip(stream: &mut Bits<'_>, units: &[Unit<'_>], dc: &mut [i16; 3], mcus: usize) -> Option<()> {
    // A copy stays in registers.
    let mut bits = *stream;
    for _ in 0..mcus {
        for unit in units {
            dc[unit.component] = dc[unit.component].wrapping_add(bits.dc(unit.dc)?);
            bits.skip_ac(unit.ac)?;
        }
    }
    *stream = bits;
    Some(())
}

/// Decodes some MCUs of a row into the planes.
#[inline(never)]
fn read(
    stream: &mut Bits<'_>,
    units: &[Unit<'_>],
    dc: &mut [i16; 3],
    block: &mut Block,
    planes: &mut [Plane],
    (row, columns): (usize, Range<usize>),
) -> Option<()> {
    let mut bits = *stream;
    for column in columns {
        for unit in units {
            let (plane, dc) = (&mut planes[unit.component], &mut dc[unit.component]);
            *dc = dc.wrapping_add(bits.dc(unit.dc)?);
            let has_ac =
                if plane.block == 1 { bits.skip_ac(unit.ac).and(Some(false)) } else { bits.ac(unit.ac, block) };
            let (ac, start) = (has_ac?.then_some(&mut *block), plane.start_of([row, column]) + unit.offset);
            let (steps, out, stride) = (&plane.steps, &mut plane.samples[start..], plane.stride);
            match plane.block {
                8 => idct::write::<8>(*dc, ac, steps, out, stride),
                4 => idct::write::<4>(*dc, ac, steps, out, stride),
                2 => idct::write::<2>(*dc, ac, steps, out, stride),
                _ => idct::write::<1>(*dc, None, steps, out, stride),
            }
        }
    }
    *stream = bits;
    Some(())
}

/// Turns the planes into rows of pixels.
struct Output<'a> {
    planes: Vec<Plane>,
    /// The rows and the columns of MCUs that the region is made of.
    mcus: [Range<usize>; 2],
    mcu_height: usize,
    /// So many of an MCU's last rows also need the MCU below.
    lag: usize,
    /// Those that are still to come.
    rows: Range<usize>,
    columns: Range<usize>,
    rgb: Vec<u8>,
    emit: &'a mut dyn FnMut(usize, &[u8]),
}

impl<'a> Output<'a> {
    fn new(jpeg: &Jpeg<'_>, region: &Region, emit: &'a mut dyn FnMut(usize, &[u8])) -> Self {
        let Region { reduction, rows, columns } = region.clone();
        let planes = Vec::from_iter(jpeg.components.iter().map(|component| Plane::new(jpeg, component, reduction)));
        let reach = [0, 1].map(|axis| planes.iter().map(|plane| plane.reach()[axis]).fold(0, usize::max));
        let mcu = jpeg.sampling().map(|blocks| blocks * 8 / reduction);
        let mcus = [0, 1].map(|axis| {
            let Range { start, end } = [&rows, &columns][axis];
            start.saturating_sub(reach[axis]) / mcu[axis]
                ..(end + reach[axis]).div_ceil(mcu[axis]).min(jpeg.mcus()[axis])
        });
        Self { planes, mcus, mcu_height: mcu[0], lag: reach[0], rows, columns, rgb: Vec::new(), emit }
    }

    /// Emits the rows that are complete once this row of MCUs is.
    fn finish(&mut self, row: usize) {
        let lag = if row + 1 == self.mcus[0].end { 0 } else { self.lag };
        let end = ((row + 1) * self.mcu_height - lag).clamp(self.rows.start, self.rows.end);
        let (skipped, len) = (self.columns.start % RUN, self.columns.len());
        let runs = self.columns.start - skipped..self.columns.end.next_multiple_of(RUN);
        for y in std::mem::replace(&mut self.rows.start, end)..end {
            if let [luma, blue, red] = &mut self.planes[..] {
                self.rgb.resize(3 * (runs.len() + 1), 0);
                to_rgb([luma, blue, red].map(|plane| plane.row(y, runs.clone())), &mut self.rgb);
                (self.emit)(y, &self.rgb[3 * skipped..][..3 * len]);
            } else {
                (self.emit)(y, &self.planes[0].row(y, runs.clone())[skipped..][..len]);
            }
        }
    }
}
