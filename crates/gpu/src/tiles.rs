//! The tiles of products. One is chosen from the shape and the adapter's limits alone, never by timing, since the choice
//! decides the order of sums. `examples/sweep.rs` times them all, for tuning [`TABLE`].

use std::fmt;

/// About so many workgroups keep a large GPU busy.
pub(crate) const FULL_GRID: usize = 256;
/// Terms are not split into shorter runs.
const LEAST_SPLIT: usize = 256;

/// The part of a product that one workgroup makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The terms that are staged at a time.
    pub(crate) depth: usize,
    /// A thread's blocks of 4 by 4 results, down and across.
    pub(crate) blocks: [usize; 2],
}

const fn tile(rows: usize, columns: usize, depth: usize, blocks: [usize; 2]) -> Tile {
    Tile { rows, columns, depth, blocks }
}

/// Each tile, and the fewest workgroups that it should give. A product takes the first that has those, fits the adapter
/// and is not too much padding.
const TABLE: [(Tile, usize); 8] = [
    (tile(128, 128, 16, [2, 2]), FULL_GRID),
    (tile(128, 64, 16, [2, 1]), FULL_GRID),
    (tile(64, 64, 16, [1, 1]), FULL_GRID / 4),
    (tile(128, 32, 16, [1, 1]), FULL_GRID / 4),
    (tile(32, 32, 16, [1, 1]), 1),
    (tile(64, 16, 8, [1, 1]), 1),
    (tile(16, 64, 8, [1, 1]), 1),
    (tile(16, 16, 8, [1, 1]), 0),
];

/// A software driver has few cores to fill, and gains most from reading workgroup memory seldom. It tries this first.
const FOR_SOFTWARE: (Tile, usize) = (tile(64, 64, 16, [2, 2]), 4);

impl Tile {
    /// Those that products take.
    pub fn in_use() -> impl Iterator<Item = Self> {
        [FOR_SOFTWARE].into_iter().chain(TABLE).map(|(tile, _)| tile)
    }

    /// Those, and others that are worth timing.
    pub fn candidates() -> impl Iterator<Item = Self> {
        let others = [[128, 128, 8], [128, 64, 8], [64, 128, 16], [64, 64, 32], [64, 32, 16]];
        Self::in_use().chain(others.map(|[rows, columns, depth]| tile(rows, columns, depth, [2, 2])))
    }

    pub(crate) fn threads(&self) -> usize {
        self.rows * self.columns / (16 * self.blocks[0] * self.blocks[1])
    }

    /// The workgroup's memory, in `vec4f`: the staged terms, and later a block from each thread.
    pub(crate) fn quads(&self) -> usize {
        (self.depth / 4 * (self.rows + self.columns + 2)).max(4 * self.threads())
    }
}

/// As `rows x columns x terms / a thread's rows x columns`.
impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, depth, blocks: [down, across] } = self;
        write!(f, "{rows}x{columns}x{depth}/{}x{}", 4 * down, 4 * across)
    }
}

/// What the choice depends on, besides the shape.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub workgroup_bytes: usize,
    pub is_software: bool,
    pub forced: Option<Tile>,
}

impl Tiles {
    /// The tile, and the number of runs that the terms are split into.
    pub fn choose(&self, [batch, rows, columns, depth]: [usize; 4]) -> (Tile, usize) {
        let grid = |tile: &Tile| batch * rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns);
        let splits = |tile: &Tile| (FULL_GRID.div_ceil(grid(tile))).min(depth / LEAST_SPLIT).max(1);
        let fits = |tile: &Tile| 16 * tile.quads() <= self.workgroup_bytes;
        // Padding up to the smallest tile cannot be helped.
        let is_snug = |len: usize, side: usize| 3 * len.next_multiple_of(side) <= 4 * len.next_multiple_of(16);
        let suits = |(tile, least): &(Tile, usize)| {
            fits(tile)
                && is_snug(rows, tile.rows)
                && is_snug(columns, tile.columns)
                && grid(tile) * splits(tile) >= *least
        };
        let first = self.is_software.then_some(FOR_SOFTWARE);
        let best = || first.into_iter().chain(TABLE).find(suits).expect("the last tile suits any product").0;
        let tile = self.forced.filter(fits).unwrap_or_else(best);
        (tile, splits(&tile))
    }
}
