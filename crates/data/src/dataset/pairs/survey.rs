//! One pass over a part's pairs: their sizes, their faults, and the values that their masks hold.

use std::collections::{BTreeMap, HashMap};

use super::{PairKind, check_mask_size, check_scale, contents};
use crate::dataset::ordered_map;
use crate::images::{Rules, upright_size};
use crate::pixels::{Code, MaskCodes, MaskImage, VOID};
use crate::source::Blob;
use crate::{Error, Result};

/// A pixel is flat if its four neighbours are within this squared distance of it.
const FLAT: u32 = 36;
/// Past this many values, a new one is kept only if it is flat somewhere, and past four times as many not at all.
const MAX_VALUES: usize = 1 << 17;

/// The pixels that have some value or class.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PixelCount {
    /// All of them.
    pub all: u64,
    /// Those in the left half of their image.
    pub left: u64,
    /// Those in the upper half.
    pub upper: u64,
    pub(super) flat: u64,
    /// Those in blocks that vary too little for an edge or its ringing. A block counts for the value at its middle.
    pub(super) even: u64,
    /// Those in blocks of just this value: in a lossy file JPEG's own, and otherwise small ones.
    pub(super) uniform: u64,
    /// The runs of it within rows, and those of them that lie between a lower and a higher value.
    pub(super) runs: u64,
    pub(super) steps: u64,
}

impl PixelCount {
    pub(super) fn add(&mut self, other: Self) {
        self.all += other.all;
        self.left += other.left;
        self.upper += other.upper;
        self.flat += other.flat;
        self.even += other.even;
        self.uniform += other.uniform;
        self.runs += other.runs;
        self.steps += other.steps;
    }
}

/// A value as some masks store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stored {
    pub value: Code,
    /// It differs from the value only in a palette.
    pub shown: Code,
    pub is_index: bool,
    pub is_lossy: bool,
}

/// What the pairs of one part hold.
#[derive(Debug, Default)]
pub struct Survey {
    /// Each with the first mask that has it.
    pub(super) values: BTreeMap<Stored, (PixelCount, usize)>,
    /// The longest.
    pub(super) palette: Vec<[u8; 3]>,
    /// The height and the width of each sound image.
    pub(super) sizes: Vec<[usize; 2]>,
    /// Whether some mask holds both 1 and 255.
    pub(super) mixes_one_and_white: bool,
    /// Whether some mask has black beside clear pixels, and whether some has any colour or level beside them.
    pub(super) beside_clear: [bool; 2],
    pub(super) bad: u64,
    /// A file, and what is wrong with it.
    pub(super) first_fault: Option<Error>,
    targets: Vec<String>,
}

type Tally = (Vec<(Stored, PixelCount)>, Vec<[u8; 3]>);

/// The middle value of each block of this side whose pixels all lie within a squared distance of that.
fn even_blocks(mask: &MaskImage, side: usize, within: u32) -> impl Iterator<Item = Code> {
    let corners = (0..mask.height / side).flat_map(move |y| (0..mask.width / side).map(move |x| (y * side, x * side)));
    corners.filter_map(move |(top, left)| {
        let mut rows = (top..top + side).map(|y| &mask.values[y * mask.width + left..][..side]);
        let middle = mask.values[(top + side / 2) * mask.width + left + side / 2];
        let is_near = |&other: &Code| other == middle || (within > 0 && other.squared_distance(middle) <= within);
        rows.all(|row| row.iter().all(is_near)).then_some(middle)
    })
}

fn tally(mask: MaskImage) -> Tally {
    let (&MaskImage { height, width, ref values, is_lossy, .. }, is_index) = (&mask, !mask.palette.is_empty());
    let mut counts = HashMap::<Code, PixelCount>::new();
    for y in 0..height {
        let [above, row, below] =
            [y.saturating_sub(1), y, (y + 1).min(height - 1)].map(|y| &values[y * width..][..width]);
        let mut start = 0;
        for run in row.chunk_by(Code::eq) {
            let (value, end) = (run[0], start + run.len());
            let is_near = |other: Code| other == value || (!is_index && other.squared_distance(value) <= FLAT);
            let first = start + usize::from(start > 0 && !is_near(row[start - 1]));
            let last = (end - usize::from(end < width && !is_near(row[end]))).max(first);
            let flat = if above[first..last] == row[first..last] && below[first..last] == row[first..last] {
                last - first
            } else {
                (first..last).filter(|&x| is_near(above[x]) && is_near(below[x])).count()
            };
            let (all, left) = (run.len() as u64, end.min(width / 2).saturating_sub(start) as u64);
            if counts.len() < MAX_VALUES || counts.contains_key(&value) {
                let upper = if y < height / 2 { all } else { 0 };
                let sides = (start > 0 && end < width).then(|| (row[start - 1], row[end]));
                counts.entry(value).or_default().add(PixelCount {
                    all,
                    left,
                    upper,
                    flat: flat as u64,
                    even: 0,
                    uniform: 0,
                    runs: sides.is_some().into(),
                    steps: sides.is_some_and(|(before, after)| (before < value) == (value < after)).into(),
                });
            }
            start = end;
        }
    }
    // JPEG keeps colours at half the resolution, and smears them far.
    let (side, within) = if counts.keys().all(|code| code.level().is_some()) { (4, 9) } else { (16, 4) };
    for run in Vec::from_iter(even_blocks(&mask, side, within)).chunk_by(Code::eq) {
        counts.entry(run[0]).and_modify(|count| count.even += (run.len() * side * side) as u64);
    }
    let side = if is_lossy { 8 } else { 4 };
    for run in Vec::from_iter(even_blocks(&mask, side, 0)).chunk_by(Code::eq) {
        counts.entry(run[0]).and_modify(|count| count.uniform += (run.len() * side * side) as u64);
    }
    let stored = |(value, count)| (Stored { value, shown: mask.shown(value), is_index, is_lossy }, count);
    let mut counts = Vec::from_iter(counts.into_iter().map(stored));
    counts.sort_unstable_by_key(|(stored, _)| *stored);
    (counts, mask.palette)
}

impl Survey {
    /// `scale` is that of images as targets.
    pub(super) fn of(pairs: &[[Blob; 2]], kind: PairKind, scale: usize) -> Result<Self> {
        let examine = |[image, target]: &[Blob; 2]| -> Result<([usize; 2], Tally)> {
            let (size, refuse) = (size_of_file(image)?, |cause: String| target.error(cause));
            if kind == PairKind::Images {
                return check_scale(size, size_of_file(target)?, scale)
                    .map(|()| (size, Tally::default()))
                    .map_err(refuse);
            }
            let mask = MaskImage::decode(&contents(target)?).map_err(refuse)?;
            check_mask_size(size, [mask.height, mask.width]).map_err(refuse)?;
            Ok((size, tally(mask)))
        };
        let (mut survey, mut position) = (Self::default(), 0);
        let take = |examined: Result<([usize; 2], Tally)>| {
            match examined {
                Ok((size, tally)) => survey.add(size, tally, position),
                Err(error) if error.is_bad_input() => {
                    survey.bad += 1;
                    survey.first_fault.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
            position += 1;
            Ok(())
        };
        ordered_map::in_order(pairs, || (), |(), pair| Ok(examine(pair)), take)?;
        survey.targets = pairs.iter().map(|[_, target]| target.name().to_owned()).collect();
        Ok(survey)
    }

    fn add(&mut self, size: [usize; 2], (counts, palette): Tally, position: usize) {
        self.sizes.push(size);
        let holds = |level| counts.iter().any(|(stored, _)| stored.value == Code::gray(level));
        self.mixes_one_and_white |= holds(1) && holds(255);
        if counts.iter().any(|(stored, _)| stored.shown == Code::CLEAR) {
            let flat = || counts.iter().filter(|(_, count)| count.flat > 0).map(|(stored, _)| stored.shown);
            self.beside_clear[0] |= flat().any(|code| code.settled(true) == Code::BLACK);
            self.beside_clear[1] |= flat().any(|code| code.alpha().is_none());
        }
        if palette.len() > self.palette.len() {
            self.palette = palette;
        }
        for (stored, count) in counts {
            let most = if count.flat > 0 { 4 * MAX_VALUES } else { MAX_VALUES };
            if self.values.len() < most || self.values.contains_key(&stored) {
                self.values.entry(stored).or_insert((PixelCount::default(), position)).0.add(count);
            }
        }
    }

    /// Refuses the first pair that cannot be used, and the first mask with a value that the `codes` lack.
    pub fn check(&self, codes: Option<&MaskCodes>) -> Result<()> {
        if let Some(fault) = &self.first_fault {
            return Err(fault.clone());
        }
        // Soft edges let any value count as the nearest class's, but indices are no blurred forms of gray levels.
        let is_index =
            |stored: &Stored| !stored.is_lossy && stored.shown.settled(false).level().is_some_and(|level| level <= 16);
        let are_indices = self.values.keys().all(is_index);
        let Some(codes) = codes.filter(|codes| !codes.is_soft || are_indices) else { return Ok(()) };
        let codes = MaskCodes { is_soft: false, ..codes.clone() };
        self.values.iter().try_for_each(|(stored, &(_, first))| {
            let class = codes.class_of(stored.value, stored.shown, stored.is_lossy);
            class.map(drop).map_err(|cause| Error::input(&self.targets[first], cause))
        })
    }

    /// The pixels of each class.
    pub fn counts(&self, codes: &MaskCodes) -> Vec<PixelCount> {
        let mut counts = vec![PixelCount::default(); codes.classes.len()];
        for (stored, (count, _)) in &self.values {
            match codes.class_of(stored.value, stored.shown, stored.is_lossy) {
                Ok(VOID) | Err(_) => {}
                Ok(class) => counts[usize::from(class)].add(*count),
            }
        }
        counts
    }
}

pub(super) fn size_of_file(file: &Blob) -> Result<[usize; 2]> {
    upright_size(file, Rules::Current).map(<[usize; 2]>::from)
}
