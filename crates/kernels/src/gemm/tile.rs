//! The register tile.

use crate::isa::{Isa, Level};
pub(super) use crate::simd::LINE;
use crate::simd::{self, Arithmetic, Portable, Vector, prefetch};
use onnxfit_threads::nth_part;

/// Terms in one turn of the loop, and so between two bursts of prefetches.
pub(super) const UNROLL: usize = 4;

/// What a tile fetches for later work while it computes.
#[derive(Clone, Copy)]
pub(super) enum Ahead {
    Nothing,
    /// Two runs of cache lines.
    Runs {
        starts: [*const f32; 2],
        lines: usize,
    },
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub(super) enum Start {
    Zero,
    /// What `c` holds.
    Output,
    /// One number for each column.
    Bias(*const f32),
}

/// For each row `[i, o]` and column `n`, sums `a[i + j] * b[k + n]` over the terms `[j, k]` into `c[o + n]`.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub(super) a: *const f32,
    /// Read in whole vectors, so valid up to the next multiple of the lane count.
    pub(super) b: *const f32,
    pub(super) c: *mut f32,
    pub(super) rows: &'a [[usize; 2]],
    pub(super) terms: &'a [[usize; 2]],
    pub(super) columns: usize,
    /// Whether each term stands for [`UNROLL`], which lie side by side in `a` and in consecutive rows of `b`.
    pub(super) has_runs: bool,
    /// Whether each element of `a` and `b` is two terms in bf16.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(super) is_bf16: bool,
    pub(super) start: Start,
    /// Whether negative sums are stored as zero.
    pub(super) relu: bool,
    pub(super) ahead: Ahead,
    /// Fetched before that.
    pub(super) spans: Spans<'a>,
}

/// Runs of cache lines that are all equally long.
#[derive(Clone, Copy, Default)]
pub(super) struct Spans<'a> {
    pub(super) starts: &'a [*const f32],
    pub(super) lines: usize,
}

impl Spans<'_> {
    /// Takes the first of `parts` nearly equal shares.
    #[inline]
    pub(super) fn take_share(&mut self, parts: usize) -> Self {
        let starts;
        (starts, self.starts) = self.starts.split_at((self.starts.len() as u32).div_ceil(parts.max(1) as u32) as usize);
        Self { starts, ..*self }
    }
}

/// The most rows whose sums fit the registers.
pub(super) fn tile_height(isa: Isa, columns: usize) -> usize {
    match isa.level() {
        // Each row also keeps a run of its terms in a register.
        #[cfg(target_arch = "aarch64")]
        Level::Neon if columns > 2 * isa.lanes() => 6,
        _ if columns + isa.lanes() > isa.panel_width() => 6,
        _ => 8,
    }
}

/// Cuts rows into tiles of nearly equal height, since a tile of one or two rows cannot keep the multipliers busy.
pub(crate) fn tiles<T>(rows: &[T], height: usize) -> impl Iterator<Item = &[T]> {
    let count = rows.len().div_ceil(height);
    // All but the last few are full, which saves a division on each of them.
    let (full, rest) = rows.split_at(count.saturating_sub(3) * height);
    let last = count.min(3);
    full.chunks(height).chain((0..last).map(move |index| &rest[nth_part(rest.len(), last, index)]))
}

impl Tile<'_> {
    /// A tile of floats with no rows and no terms, whose sums start from zero.
    pub(super) fn new(a: *const f32, b: *const f32, c: *mut f32, columns: usize) -> Self {
        let (start, ahead, spans) = (Start::Zero, Ahead::Nothing, Spans::default());
        Self {
            a,
            b,
            c,
            rows: &[],
            terms: &[],
            columns,
            has_runs: false,
            is_bf16: false,
            start,
            relu: false,
            ahead,
            spans,
        }
    }

    /// # Safety
    /// Every place that the type's description names must be valid, and nothing else may touch those in `c`.
    #[inline]
    pub(super) unsafe fn run(&self, isa: Isa) {
        type Kernel = unsafe fn(&Tile);
        macro_rules! table {
            ($kernel:ident: $($vectors:literal => [$($height:literal)*])*) => {{
                const TABLE: &[&[Kernel]] = &[$(&[$($kernel::<$height, $vectors>),*]),*];
                TABLE
            }};
            (wide $kernel:ident) => {
                table!($kernel: 1 => [1 2 3 4 5 6 7 8] 2 => [1 2 3 4 5 6 7 8] 3 => [1 2 3 4 5 6 7 8] 4 => [1 2 3 4 5 6])
            };
            ($kernel:ident) => { table!($kernel: 1 => [1 2 3 4 5 6 7 8] 2 => [1 2 3 4 5 6]) };
        }
        let (table, lanes) = match isa.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if self.is_bf16 && isa.is_bf16() => (table!(wide avx512_pairs), simd::Avx512::LANES),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => (table!(wide avx512), simd::Avx512::LANES),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => (table!(avx2), simd::Avx2::LANES),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => (
                table!(neon: 1 => [1 2 3 4 5 6 7 8] 2 => [1 2 3 4 5 6 7 8] 3 => [1 2 3 4 5 6] 4 => [1 2 3 4 5 6]),
                simd::Neon::LANES,
            ),
            Level::Portable => (table!(multiply_portable), Portable::LANES),
        };
        // SAFETY: the CPU has `isa`, the entry matches the tile's size, and the caller vouches for the offsets.
        unsafe { table[(self.columns - 1) >> lanes.ilog2()][self.rows.len() - 1](self) }
    }
}

macro_rules! entry {
    ($(#[$meta:meta])* $name:ident, $vector:ty, $mul_add:ident) => {
        $(#[$meta])*
        unsafe fn $name<const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
            // SAFETY: as for `Tile::run`.
            unsafe { multiply::<$vector, ROWS, VECTORS>(tile, |a, b, sum| a.$mul_add(b, sum)) }
        }
    };
}
entry!(
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    avx512,
    simd::Avx512,
    mul_add
);
entry!(
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bf16")]
    avx512_pairs,
    simd::Avx512,
    mul_add_pairs
);
entry!(
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    avx2,
    simd::Avx2,
    mul_add
);
entry!(
    #[cfg(target_arch = "aarch64")]
    neon,
    simd::Neon,
    mul_add
);
entry!(multiply_portable, Portable, mul_add);

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(
    tile: &Tile,
    mul_add: impl Fn(V, V, V) -> V + Copy,
) {
    let rows = &tile.rows[..ROWS];
    let lanes_of = |vector: usize| if vector + 1 < VECTORS { V::LANES } else { tile.columns - vector * V::LANES };
    // Opaque, or the compiler keeps one base and spends an addition on each row of each term.
    let a: [*const f32; ROWS] = std::hint::black_box(std::array::from_fn(|row| tile.a.wrapping_add(rows[row][0])));
    // SAFETY: as for `Tile::run`.
    unsafe {
        let zero = V::splat(0.0);
        let mut sums = [[zero; VECTORS]; ROWS];
        for vector in 0..VECTORS {
            let (at, lanes) = (vector * V::LANES, lanes_of(vector));
            match tile.start {
                Start::Zero => {}
                Start::Output => {
                    for row in 0..ROWS {
                        sums[row][vector] = V::load(tile.c.add(rows[row][1] + at), lanes);
                    }
                }
                Start::Bias(bias) => {
                    let bias = V::load(bias.add(at), lanes);
                    for row in 0..ROWS {
                        sums[row][vector] = bias;
                    }
                }
            }
        }
        let (b, mut terms) = (tile.b, tile.terms);
        if tile.has_runs {
            let mut bursts = Bursts::new(tile, terms.len());
            for &[a_offset, b_offset] in std::mem::take(&mut terms) {
                bursts.next();
                if V::MULTIPLIES_BY_LANE {
                    add_run(&mut sums, &a, b, &[a_offset, b_offset]);
                    continue;
                }
                for step in 0..UNROLL {
                    add_term(&mut sums, &a, b, &[a_offset + step, b_offset + step * VECTORS * V::LANES], mul_add);
                }
            }
        } else {
            let groups;
            (groups, terms) = terms.as_chunks::<UNROLL>();
            let mut bursts = Bursts::new(tile, groups.len());
            for group in groups {
                bursts.next();
                for term in group {
                    add_term(&mut sums, &a, b, term, mul_add);
                }
            }
        }
        for term in terms {
            add_term(&mut sums, &a, b, term, mul_add);
        }
        if tile.relu {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = sums[row][vector].select_not_at_most(zero, sums[row][vector], zero);
                }
            }
        }
        for row in 0..ROWS {
            let c = tile.c.add(rows[row][1]);
            for vector in 0..VECTORS {
                sums[row][vector].store(c.add(vector * V::LANES), lanes_of(vector));
            }
        }
    }
}

/// Prefetches one to four lines, as many as a panel has. It is unrolled, since a loop would cost more than they do.
#[inline(always)]
pub(super) fn prefetch_span(start: *const f32, lines: usize) {
    prefetch(start);
    [1, 2, 3].into_iter().filter(|&line| line < lines).for_each(|line| prefetch(start.wrapping_add(line * LINE)));
}

/// Spreads a tile's prefetching over the turns of a loop.
struct Bursts<'a> {
    spans: Spans<'a>,
    spans_per_turn: usize,
    next: *const f32,
    end: *const f32,
    /// From the first run to the second, in bytes.
    distance: usize,
    lines: usize,
}

impl<'a> Bursts<'a> {
    #[inline(always)]
    fn new(&Tile { ahead, spans, .. }: &Tile<'a>, turns: usize) -> Self {
        let spans_per_turn = 1 + usize::from(spans.starts.len() > turns);
        let Ahead::Runs { starts: [first, second], lines } = ahead else {
            return Self {
                spans,
                spans_per_turn,
                next: std::ptr::null(),
                end: std::ptr::null(),
                distance: 0,
                lines: 0,
            };
        };
        let (end, distance) = (first.wrapping_add(lines * LINE), second.addr().wrapping_sub(first.addr()));
        let lines = (lines as u32).div_ceil(turns.saturating_sub(spans.starts.len()).max(1) as u32).min(8) as usize;
        Self { spans, spans_per_turn, next: first, end, distance, lines }
    }

    #[inline(always)]
    fn next(&mut self) {
        if let Some(&first) = self.spans.starts.split_off_first() {
            prefetch_span(first, self.spans.lines);
            if self.spans_per_turn > 1
                && let Some(&second) = self.spans.starts.split_off_first()
            {
                prefetch_span(second, self.spans.lines);
            }
        } else if self.next < self.end {
            let end = self.next.wrapping_add(self.lines * LINE);
            while self.next < end {
                prefetch(self.next);
                prefetch(self.next.wrapping_byte_add(self.distance));
                self.next = self.next.wrapping_add(LINE);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_term<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &[*const f32; ROWS],
    b: *const f32,
    &[a_offset, b_offset]: &[usize; 2],
    mul_add: impl Fn(V, V, V) -> V,
) {
    // SAFETY: as for `Tile::run`.
    unsafe {
        let mut right = [V::splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            right[vector] = V::load(b.add(b_offset + vector * V::LANES), V::LANES);
        }
        for row in 0..ROWS {
            let left = V::splat(*a[row].add(a_offset));
            for vector in 0..VECTORS {
                sums[row][vector] = mul_add(left, right[vector], sums[row][vector]);
            }
        }
    }
}

/// Adds a run of terms with one load for each row. The rows' runs take the registers that [`add_term`] gives to `b`, so
/// here its vectors come one at a time.
#[inline(always)]
#[allow(clippy::needless_range_loop, clippy::erasing_op, clippy::identity_op)]
unsafe fn add_run<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &[*const f32; ROWS],
    b: *const f32,
    &[a_offset, b_offset]: &[usize; 2],
) {
    // SAFETY: as for `Tile::run`.
    unsafe {
        let mut runs = [V::splat(0.0); ROWS];
        for row in 0..ROWS {
            runs[row] = V::load(a[row].add(a_offset), UNROLL);
        }
        // Spelled out, since an instruction's lane must be a constant.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                for vector in 0..VECTORS {
                    let right = V::load(b.add(b_offset + ($step * VECTORS + vector) * V::LANES), V::LANES);
                    for row in 0..ROWS {
                        sums[row][vector] = right.mul_add(runs[row].lane($step), sums[row][vector]);
                    }
                }
            )*};
        }
        const { assert!(UNROLL == 4) };
        steps!(0 1 2 3);
    }
}
