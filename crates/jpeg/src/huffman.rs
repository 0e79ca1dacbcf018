//! Huffman tables in which one look-up gives up to two coefficients.
//!
//! Each look-up waits for the one before, and that chain is most of the time of decoding.

const MAX_CODE_BITS: usize = 16;
/// How far the end of a block advances. It lies beyond any run, and leaves the lower bits of the position alone.
pub(crate) const END_OF_BLOCK: u8 = 128;

/// A table as the file has it: how many codes have each length, and then their symbols.
#[derive(Clone, Copy)]
pub(crate) struct Codes<'a>(&'a [u8]);

impl<'a> Codes<'a> {
    pub fn split_off(segment: &mut &'a [u8]) -> Option<Self> {
        let symbols: usize = segment.get(..MAX_CODE_BITS)?.iter().map(|&count| usize::from(count)).sum();
        segment.split_off(..MAX_CODE_BITS + symbols).filter(|_| symbols <= 256).map(Self)
    }
}

/// What the next bits stand for: perhaps a whole coefficient, and then the code of one whose value follows.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct Entry {
    /// All the bits that it takes. There are none if the code is too long for the table, or means nothing.
    pub bits: u8,
    /// How far the position in the block advances to the first coefficient. A lone one is both first and last.
    pub to_first: u8,
    pub to_last: u8,
    /// Those of `bits` that come after the first coefficient.
    pub later_bits: u8,
    pub first_value: i16,
    /// Those of the lowest of `bits` that are the last coefficient's value.
    mask: u16,
}

impl Entry {
    fn of(symbol: u8, code_bits: usize, is_dc: bool) -> Self {
        let advance = match (symbol >> 4, symbol & 15) {
            (0, ..=11) if is_dc => 0,
            _ if is_dc => return Self::default(),
            (0, 0) => END_OF_BLOCK,
            (run, 1..=10) | (run @ 15, 0) => run + 1,
            _ => return Self::default(),
        };
        let (bits, mask) = (code_bits as u8 + (symbol & 15), (1 << (symbol & 15)) - 1);
        Self { bits, to_first: advance, to_last: advance, later_bits: 0, first_value: 0, mask }
    }

    /// The last coefficient, given bits that end with this entry's.
    #[inline(always)]
    pub fn last_value(&self, bits: u64) -> i16 {
        let (mask, value) = (i32::from(self.mask), bits as i32 & i32::from(self.mask));
        // A value whose highest bit is clear is negative. Signs are random, so this must not be a branch.
        (value - (mask & ((2 * value - mask) >> 31))) as i16
    }
}

/// Finds entries by their first `log2(N)` bits.
pub(crate) struct Table<const N: usize> {
    entries: [Entry; N],
    /// For each length, the first 16 bits that start with no code so short, and the number of those codes.
    limits: [(usize, usize); MAX_CODE_BITS + 1],
    by_code: [Entry; 256],
    /// The codes that it was made of, since most files of a data set have the same.
    source: Vec<u8>,
}

pub(crate) type DcTable = Table<256>;
pub(crate) type AcTable = Table<2048>;

impl<const N: usize> Table<N> {
    const BITS: usize = N.ilog2() as usize;

    pub fn new() -> Self {
        let empty = Entry::default();
        Self { entries: [empty; N], limits: Default::default(), by_code: [empty; 256], source: Vec::new() }
    }

    pub fn is_of(&self, codes: Codes<'_>) -> bool {
        self.source == codes.0
    }

    /// `None` if there are more codes than their lengths allow, or a DC symbol is no size.
    pub fn fill(&mut self, codes: Codes<'_>, is_dc: bool) -> Option<()> {
        self.source.clear();
        let (counts, symbols) = codes.0.split_at(MAX_CODE_BITS);
        if is_dc && symbols.iter().any(|&size| size > 15) {
            return None;
        }
        let (mut code, mut index, mut singles) = (0, 0, [Entry::default(); N]);
        for (length, &count) in (1..).zip(counts) {
            let step = 1 << (MAX_CODE_BITS - length);
            // The code of all ones is reserved.
            if code + usize::from(count) * step >= 1 << MAX_CODE_BITS {
                return None;
            }
            for &symbol in &symbols[index..][..count.into()] {
                self.by_code[index] = Entry::of(symbol, length, is_dc);
                singles[Self::slot(code)..][..Self::slot(step)].fill(self.by_code[index]);
                (code, index) = (code + step, index + 1);
            }
            self.limits[length] = (code, index);
        }
        self.entries = singles;
        if !is_dc {
            self.pair(&singles);
        }
        self.source.extend_from_slice(codes.0);
        Some(())
    }

    fn slot(code: usize) -> usize {
        code >> (MAX_CODE_BITS - Self::BITS)
    }

    /// Joins each short coefficient with each code that fits after it.
    fn pair(&mut self, singles: &[Entry; N]) {
        let mut start = 0;
        while let Some(first) = singles.get(start) {
            let Some(spare) = Self::BITS.checked_sub(first.bits.into()).filter(|_| first.bits > 0) else {
                start += 1;
                continue;
            };
            let first_value = first.last_value((start >> spare) as u64);
            let fitting =
                if first.to_last == END_OF_BLOCK { 0 } else { self.limits[spare].0 >> (MAX_CODE_BITS - spare) };
            for (rest, entry) in self.entries[start..][..fitting].iter_mut().enumerate() {
                let last = singles[(rest << first.bits) % N];
                if last.bits > 0 {
                    let (bits, to_last) = (first.bits + last.bits, first.to_last + last.to_last);
                    *entry = Entry { bits, to_last, later_bits: last.bits, first_value, mask: last.mask, ..*first };
                }
            }
            start += 1 << spare;
        }
    }

    /// The entry for the highest bits of `ahead`, of which 16 must be known.
    #[inline(always)]
    pub fn find(&self, ahead: u64) -> Option<&Entry> {
        let entry = &self.entries[(ahead >> (64 - Self::BITS)) as usize];
        if entry.bits > 0 { Some(entry) } else { self.find_long(ahead) }
    }

    #[cold]
    #[inline(always)]
    fn find_long(&self, ahead: u64) -> Option<&Entry> {
        let code = (ahead >> (64 - MAX_CODE_BITS)) as usize;
        let length = 1 + self.limits[1..].iter().position(|&(limit, _)| code < limit)?;
        let (start, index) = self.limits[length - 1];
        self.by_code.get(index + ((code - start) >> (MAX_CODE_BITS - length))).filter(|entry| entry.bits > 0)
    }
}
