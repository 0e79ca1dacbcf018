//! From the scan's bytes to blocks of coefficients.

use std::ops::Range;

use crate::huffman::{AcTable, DcTable, END_OF_BLOCK, Entry, Table};
use crate::idct::{Block, SLOTS};

const RST0: u8 = 0xd0;
const EOI: u8 = 0xd9;
const LAST: u8 = 63;

/// A scan without its stuffed bytes and its markers, so that reading bits needs no test for either.
#[derive(Default)]
pub(crate) struct Unstuffed {
    bytes: Vec<u8>,
    /// The bytes of each restart interval.
    pub intervals: Vec<Range<usize>>,
}

impl Unstuffed {
    /// `None` unless the scan has so many intervals, in order, and the image ends after them.
    pub fn fill(&mut self, mut scan: &[u8], intervals: usize) -> Option<()> {
        self.bytes.clear();
        self.intervals.clear();
        while self.intervals.len() < intervals {
            let at = memchr::memchr(0xff, scan)?;
            let marker = *scan.get(at + 1)?;
            self.bytes.extend_from_slice(&scan[..at + usize::from(marker == 0)]);
            // Any marker may be preceded by more bytes of 0xff.
            scan = &scan[at + 1 + usize::from(marker != 0xff)..];
            if !matches!(marker, 0 | 0xff) {
                let done = self.intervals.len();
                if marker != if done + 1 == intervals { EOI } else { RST0 + (done % 8) as u8 } {
                    return None;
                }
                self.intervals.push(self.intervals.last().map_or(0, |last| last.end)..self.bytes.len());
            }
        }
        self.bytes.extend([0; size_of::<u64>()]);
        Some(())
    }

    pub fn bits(&self, interval: usize) -> Option<Bits<'_>> {
        let mut bits = Bits { bytes: &self.bytes, position: 8 * self.intervals[interval].start, ahead: 0 };
        bits.ahead = bits.window()?;
        Some(bits)
    }
}

/// Reads blocks. Each method gives `None` for a code that means nothing, a run that is too long, or the data's end.
#[derive(Clone, Copy)]
pub(crate) struct Bits<'a> {
    bytes: &'a [u8],
    position: usize,
    /// At least the next 16 bits, so that a look-up need not wait for the window to be loaded.
    ahead: u64,
}

impl Bits<'_> {
    /// Where the next byte starts of which no bit has been read.
    pub fn next_byte(&self) -> usize {
        self.position.div_ceil(8)
    }

    /// At least the next 57 bits, at the top.
    #[inline(always)]
    fn window(&self) -> Option<u64> {
        let bytes = self.bytes.get(self.position / 8..self.position / 8 + 8)?;
        Some(u64::from_be_bytes(bytes.try_into().ok()?) << (self.position % 8))
    }

    /// The next entry, whose bits are then the lowest of `ahead`.
    #[inline(always)]
    fn next<'t, const N: usize>(&mut self, table: &'t Table<N>) -> Option<&'t Entry> {
        let entry = table.find(self.ahead)?;
        self.ahead = self.window()?.rotate_left(entry.bits.into());
        self.position += usize::from(entry.bits);
        Some(entry)
    }

    /// By how much a block's DC coefficient differs from the one before.
    #[inline(always)]
    pub fn dc(&mut self, table: &DcTable) -> Option<i16> {
        Some(self.next(table)?.last_value(self.ahead))
    }

    /// Writes the AC coefficients that are not zero, and says whether there are any.
    #[inline(always)]
    pub fn ac(&mut self, table: &AcTable, block: &mut Block) -> Option<bool> {
        self.walk(table, |position, value| block.0[usize::from(SLOTS[usize::from(position)])] = value)
    }

    #[inline(always)]
    pub fn skip_ac(&mut self, table: &AcTable) -> Option<bool> {
        self.walk(table, |_, _| {})
    }

    /// `put` is also given positions beyond the block, and a wrong value just before the right one.
    #[inline(always)]
    fn walk(&mut self, table: &AcTable, mut put: impl FnMut(u8, i16)) -> Option<bool> {
        let mut last = 0u8;
        loop {
            let entry = self.next(table)?;
            let first = last + entry.to_first;
            last += entry.to_last;
            put(first, entry.first_value);
            put(last, entry.last_value(self.ahead));
            if last < LAST {
                continue;
            }
            if last % END_OF_BLOCK < LAST {
                return Some(last != END_OF_BLOCK);
            }
            // A full block has no code for its end, so what seemed to follow is the next block's.
            if first == LAST {
                self.position -= usize::from(entry.later_bits);
                self.ahead = self.window()?;
            }
            return (first == LAST || last == LAST).then_some(true);
        }
    }
}
