//! Checks that a coding with soft edges explains its masks: blur and noise lie only along its classes' edges.

use std::collections::BTreeMap;

use super::contents;
use super::survey::Survey;
use crate::Result;
use crate::dataset::{ordered_map, some_of};
use crate::pixels::{MaskCodes, MaskImage};
use crate::source::Blob;

/// So many masks are looked at, from all over the data, and fewer if they would have more pixels than this.
const MASKS: usize = 32;
const PIXELS: usize = 1 << 25;
/// The side of JPEG's blocks, beyond which an edge does not ring.
const BLOCK: usize = 8;
/// A pixel that is further than this from its class's level is on an edge.
const FAINT: u16 = 14;
/// Fewer faint pixels than this are a speck, and no object.
const LEAST_SPOT: usize = 12;
/// From this standard deviation, in pixels, a blur's own slopes can look flat.
const WIDE: f64 = 2.5;

/// A mask's gray levels, and the class that each level is read as.
struct Levels<'a> {
    values: Vec<u16>,
    width: usize,
    classes: &'a [u16],
    is_lossy: bool,
    /// By how much its format moves the level of a flat area.
    drift: u16,
}

/// What one mask shows.
#[derive(Default)]
struct Findings {
    /// The standard deviation of its blur, or more.
    blur: f64,
    is_lossy: bool,
    drift: u16,
    /// The levels of areas that are flat over more than the blur's width, with their sizes.
    flats: BTreeMap<u16, u64>,
    /// The level of a small object that has none of the classes' levels.
    spot: Option<u16>,
}

fn nearest(classes: &[u16], level: u16) -> usize {
    (0..classes.len()).min_by_key(|&class| classes[class].abs_diff(level)).unwrap_or(0)
}

impl Levels<'_> {
    /// A step of height `h` under a Gaussian blur has `sum |d| / sum d^2 = 4.5 sigma / h`, over both axes.
    fn blur(&self) -> f64 {
        let across = self.values.chunks(self.width).flat_map(|row| row.iter().zip(&row[1..]));
        let steps = across.chain(self.values.iter().zip(&self.values[self.width..]));
        let steps = steps.map(|(a, b)| u64::from(a.abs_diff(*b)));
        let (sum, squares) = steps.fold((0, 0), |(sum, squares), step| (sum + step, squares + step * step));
        let span = self.classes.iter().max().unwrap_or(&0) - self.classes.iter().min().unwrap_or(&0);
        f64::from(span) * sum as f64 / (4.5 * squares.max(1) as f64)
    }

    /// The number of squares of this side that each level fills.
    fn flats(&self, side: usize) -> BTreeMap<u16, u64> {
        // For each column, how many rows in turn have had a long enough run of one level end there.
        let (mut heights, mut flats) = (vec![(0, 0); self.width], BTreeMap::new());
        for row in self.values.chunks(self.width) {
            let mut start = 0;
            for run in row.chunk_by(u16::eq) {
                let mut squares = 0;
                for (at, (level, height)) in heights[start..][..run.len()].iter_mut().enumerate() {
                    *height = if at + 1 < side { 0 } else { 1 + if *level == run[0] { *height } else { 0 } };
                    *level = run[0];
                    squares += u64::from(*height >= side);
                }
                if squares > 0 {
                    *flats.entry(run[0]).or_default() += squares;
                }
                start += run.len();
            }
        }
        flats
    }

    /// For each level, its class's commonest level in this mask.
    fn grounds(&self) -> Vec<u16> {
        let mut counts = vec![0; usize::from(self.values.iter().copied().max().unwrap_or(0)) + 1];
        self.values.iter().for_each(|&level| counts[usize::from(level)] += 1u64);
        let classes = Vec::from_iter((0..counts.len()).map(|level| nearest(self.classes, level as u16)));
        let mut commonest = vec![(0, 0); self.classes.len()];
        for (level, (&count, &class)) in counts.iter().zip(&classes).enumerate() {
            commonest[class] = commonest[class].max((count, level as u16));
        }
        classes.into_iter().map(|class| commonest[class].1).collect()
    }

    /// Whether a level lies about halfway between two classes.
    fn is_between(&self, level: u16) -> bool {
        let two = self.classes.windows(2).find(|two| (two[0]..two[1]).contains(&level));
        two.is_some_and(|two| (level - two[0]).min(two[1] - level) > (two[1] - two[0]) / 5)
    }

    /// Whether such levels fill a square that starts in this block. Along a sharp edge or a thin line, they cannot.
    fn has_square_between(&self, row: usize, column: usize) -> bool {
        const SIDE: usize = 4;
        let square = |at: usize| {
            let (top, left) = (row * BLOCK + at / BLOCK, column * BLOCK + at % BLOCK);
            (top..top + SIDE)
                .map(move |y| self.values.get(y * self.width..(y + 1) * self.width)?.get(left..left + SIDE))
        };
        let is_filled =
            |line: Option<&[u16]>| line.is_some_and(|line| line.iter().all(|&level| self.is_between(level)));
        (0..BLOCK * BLOCK).any(|at| square(at).all(is_filled))
    }

    /// Gathers the blocks that are not plain into connected groups. Looks for one with no edge in it, or for a sharp
    /// one that reaches no class.
    fn spot(&self, blur: f64) -> Option<u16> {
        let (columns, grounds) = (self.width / BLOCK, self.grounds());
        let rows = self.values.len() / self.width / BLOCK;
        let pixels = |block: usize| {
            let corner = (block / columns * self.width + block % columns) * BLOCK;
            (0..BLOCK).flat_map(move |y| &self.values[corner + y * self.width..][..BLOCK]).copied()
        };
        let ground = |level: u16| grounds[usize::from(level)];
        let offset = |level: u16| level.abs_diff(ground(level));
        let has_edge = |block: usize| {
            let first = pixels(block).next().map(ground);
            pixels(block).any(|level| Some(ground(level)) != first || offset(level) > FAINT)
        };
        let is_plain = |block: usize| pixels(block).all(|level| offset(level) <= self.drift) && !has_edge(block);
        let mut is_done = Vec::from_iter((0..rows * columns).map(is_plain));
        let (mut found, mut between, mut has_edges) = (None, None, false);
        for first in 0..is_done.len() {
            let mut group = Vec::from_iter((!std::mem::replace(&mut is_done[first], true)).then_some(first));
            let mut next = 0;
            while let Some(&block) = group.get(next) {
                let around = |at: usize, count: usize| at.saturating_sub(1)..(at + 2).min(count);
                for y in around(block / columns, rows) {
                    let beside = around(block % columns, columns).map(|x| y * columns + x);
                    group.extend(beside.filter(|&other| !std::mem::replace(&mut is_done[other], true)));
                }
                next += 1;
            }
            if group.iter().any(|&block| has_edge(block)) {
                has_edges = true;
                let top = group.iter().flat_map(|&block| pixels(block)).max().filter(|&top| self.is_between(top));
                let is_wide = || group.iter().any(|&block| self.has_square_between(block / columns, block % columns));
                between = between.or(top.filter(|_| blur < 1.0 && is_wide()));
                continue;
            }
            let faint =
                || group.iter().flat_map(|&block| pixels(block)).filter(|&level| offset(level) > 2 * self.drift);
            let (count, top) = (faint().count(), faint().max_by_key(|&level| offset(level)));
            // A blurred speck of a known class is faint too, but it has no flat top.
            let is_flat = self.is_lossy || 4 * faint().filter(|&level| Some(level) == top).count() >= count;
            found = found.or(top.filter(|_| count >= LEAST_SPOT && is_flat));
        }
        // In a lossy file, only sharp edges rule such a speck out.
        found.filter(|_| !self.is_lossy || !has_edges || blur < 1.5).or(between)
    }
}

fn examine(file: &Blob, classes: &[u16]) -> Result<Findings> {
    // The survey reports what cannot be read.
    let Ok(bytes) = contents(file) else { return Ok(Findings::default()) };
    let Ok(mask) = MaskImage::decode(&bytes) else { return Ok(Findings::default()) };
    let level = |&value| {
        let shown = mask.shown(value).settled(false);
        shown.level().unwrap_or_else(|| shown.colour()[1].into())
    };
    let (values, is_lossy) = (mask.values.iter().map(level).collect(), mask.is_lossy);
    let drift = u16::from(is_lossy && bytes.starts_with(b"RIFF"));
    let levels = Levels { values, width: mask.width, classes, is_lossy, drift };
    let blur = levels.blur();
    let side = if is_lossy { (5.0 * blur).max(BLOCK as f64) } else { (2.0 * blur).max(4.0) };
    Ok(Findings { blur, is_lossy, drift, flats: levels.flats(side.ceil() as usize), spot: levels.spot(blur) })
}

/// Two levels of flat areas that would be read as one class. Lossy files may each round a level in their own way.
fn merged(own: &Findings, all: &BTreeMap<u16, u64>, classes: &[u16]) -> Option<[u16; 2]> {
    let known = if own.is_lossy { &own.flats } else { all };
    own.flats.keys().find_map(|&level| {
        let alike = known.iter().filter(|(other, _)| nearest(classes, **other) == nearest(classes, level));
        let (&usual, _) = alike.max_by_key(|(_, count)| **count)?;
        // A blur in floats that is rounded down makes 254 of 255.
        let tolerance = own.drift + u16::from(level.min(usual) >= 8);
        (level.abs_diff(usual) > tolerance).then_some([level.min(usual), level.max(usual)])
    })
}

/// A class between two others whose level is no commoner than those on the slopes around it.
fn on_slope(classes: &[u16], survey: &Survey) -> Option<u16> {
    let around = |level: u16| {
        let is_near = |own: Option<u16>| own.is_some_and(|own| own.abs_diff(level) <= 2);
        let near = survey.values.iter().filter(|(stored, _)| is_near(stored.shown.settled(false).level()));
        near.map(|(_, (count, _))| count.all).sum::<u64>()
    };
    classes.windows(3).find_map(|three| {
        let [below, above] = [three[1] - three[0], three[2] - three[1]].map(|gap| (gap / 2).min(8));
        (4 * around(three[1]) < 5 * around(three[1] - below).max(around(three[1] + above))).then_some(three[1])
    })
}

/// Why the coding does not explain the masks, if it does not.
pub(super) fn unexplained(codes: &MaskCodes, pairs: &[[Blob; 2]], survey: &Survey) -> Result<Option<String>> {
    let classes = codes.classes.iter().map(|code| code.level()).collect::<Option<Vec<_>>>();
    let Some(mut classes) = classes.filter(|_| codes.is_soft) else { return Ok(None) };
    classes.sort_unstable();
    let pixels = survey.values.values().map(|(count, _)| count.all).sum::<u64>() as usize / pairs.len();
    let count = (PIXELS / pixels.max(1)).clamp(4, MASKS);
    let (sample, mut found) = (Vec::from_iter(pairs.iter().step_by(pairs.len().div_ceil(count))), Vec::new());
    let keep = |findings| {
        found.push(findings);
        Ok(())
    };
    ordered_map::in_order(&sample, || (), |(), [_, mask]| examine(mask, &classes), keep)?;

    let mut flats = BTreeMap::new();
    found.iter().flat_map(|own| &own.flats).for_each(|(&level, count)| *flats.entry(level).or_default() += count);
    let with_spot = |level: u16| [classes[nearest(&classes, level)], level];
    let faults = found.iter().zip(&sample).filter_map(|(own, [_, mask])| {
        Some((merged(own, &flats, &classes).or(own.spot.map(with_spot))?, mask.name(), own.is_lossy))
    });
    let (faults, listed) = (Vec::from_iter(faults), some_of(&classes));
    let advice = "save the original masks as PNG, and resize them only by the nearest neighbour";
    if let Some(([usual, other], name, is_lossy)) = faults.first()
        && faults.len() >= (sample.len() / 8).max(2).min(sample.len())
    {
        let how = if *is_lossy { "are in a lossy format" } else { "were blurred or resampled" };
        return Ok(Some(format!(
            "its masks {how}, so each level counts as the nearest of {listed}, but {} has objects of about {other} \
             beside {usual}, which may be another class; {advice}. If those {} are all the classes, name them in --labels",
            crate::redact(name),
            classes.len()
        )));
    }
    let mut blurs = Vec::from_iter(found.iter().map(|own| own.blur).filter(|&blur| blur > 0.0));
    blurs.sort_by(f64::total_cmp);
    let is_wide = blurs.get(blurs.len() / 2).is_some_and(|&blur| blur > WIDE);
    Ok(is_wide.then(|| on_slope(&classes, survey)).flatten().map(|level| {
        format!(
            "its masks are so blurred that {level} may be a class, or only lie between others; {advice}. If the \
             classes are the {} levels {listed}, name them in --labels",
            classes.len()
        )
    }))
}
