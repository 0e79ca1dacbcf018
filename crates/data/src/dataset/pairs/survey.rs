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
}

impl PixelCount {
    pub(super) fn add(&mut self, other: Self) {
        self.all += other.all;
        self.left += other.left;
        self.upper += other.upper;
        self.flat += other.flat;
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
    pub(super) bad: u64,
    /// A file, and what is wrong with it.
    pub(super) first_fault: Option<Error>,
    targets: Vec<String>,
}

type Tally = (Vec<(Stored, PixelCount)>, Vec<[u8; 3]>);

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
                counts.entry(value).or_default().add(PixelCount { all, left, upper, flat: flat as u64 });
            }
            start = end;
        }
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
        let is_index = |stored: &Stored| !stored.is_lossy && stored.shown.level().is_some_and(|level| level <= 16);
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
