//! Infers how masks are coded, from the values that they hold.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::survey::{PixelCount, Stored, Survey};
use crate::dataset::some_of;
use crate::pixels::{Code, MaskCodes};

/// With soft edges, values within this squared distance of a class's are blurred forms of it.
const NEAR: u32 = 14 * 14;
/// Nearer values than this squared distance cannot be told apart in a lossy file.
const LEAST_GAP: u32 = 6 * 6;
/// Edges between values within this squared distance hardly ring.
const FAINT: u32 = 48 * 48;
/// The even blocks of a class that lies near another have so many pixels or more.
const LEAST_EVEN: u64 = 64;
/// No blur and no JPEG noise takes a value this far from the blends of the classes' values.
const FAR: f32 = 64.0;
/// A class's value with soft edges is flat at so many pixels or more.
const LEAST_FLAT: u64 = 12;
/// So many levels that only lie between others are the slope of a wide blur.
const WIDE_SLOPE: usize = 64;
/// The most values that are tried as a class's.
const MAX_CANDIDATES: usize = 512;
const WHITES: [Code; 2] = [Code::gray(255), Code::gray(u16::MAX)];

type Counts = BTreeMap<Code, PixelCount>;

/// The error says why the files are no masks.
pub(super) fn infer(surveys: &[&Survey]) -> Result<MaskCodes, String> {
    let keeps_clear = (0..2).all(|at| surveys.iter().any(|survey| survey.beside_clear[at]));
    let settled =
        |own: &Stored| Stored { value: own.value.settled(keeps_clear), shown: own.shown.settled(keeps_clear), ..*own };
    let stored = || surveys.iter().flat_map(|survey| &survey.values).map(|(own, (count, _))| (settled(own), count));
    // Tools that shrink files give each a palette of its own, and only the colours then mean anything.
    let places = BTreeSet::from_iter(stored().filter(|(own, _)| own.is_index).map(|(own, _)| (own.value, own.shown)));
    let indices = BTreeSet::from_iter(places.iter().map(|(index, _)| *index));
    let is_indexed = indices.len() == places.len() && stored().all(|(own, _)| indices.contains(&own.value));

    let (mut counts, mut exact, mut codes) = (Counts::new(), Counts::new(), MaskCodes::default());
    for (own, count) in stored() {
        for counts in [&mut counts].into_iter().chain((!own.is_lossy).then_some(&mut exact)) {
            counts.entry(if is_indexed { own.value } else { own.shown }).or_default().add(*count);
        }
    }
    let pixels = |counts: &Counts| counts.values().map(|count| count.all).sum::<u64>();
    let is_lossy = stored().any(|(own, _)| own.is_lossy);
    let peaks = (is_lossy || (!is_indexed && has_soft_edges(&counts))).then(|| peaks(&counts));
    codes.classes = match peaks {
        // Where most masks are exact, a few lossy ones can only add classes.
        Some(peaks) if is_lossy && 2 * pixels(&exact) > pixels(&counts) && !has_soft_edges(&exact) => {
            let is_new = |peak: &Code| exact.keys().all(|code| code.squared_distance(*peak) > 2 * NEAR);
            BTreeSet::from_iter(exact.keys().copied().chain(peaks.into_iter().map(pure).filter(is_new)))
                .into_iter()
                .collect()
        }
        Some(peaks) if peaks.len() > 1 => {
            codes.is_soft = true;
            if is_lossy { purified(&counts, peaks)? } else { peaks }
        }
        // Indices in a lossy file are too near each other to form peaks.
        Some(_) if is_lossy => {
            let pixels = pixels(&counts);
            let common = counts.iter().filter(|(_, count)| 200 * count.all >= pixels);
            let common = Vec::from_iter(common.map(|(code, _)| *code));
            if common.len() > 2 {
                return Err(too_near(&common));
            }
            common
        }
        _ => counts.keys().copied().collect(),
    };
    if codes.classes.len() > MaskCodes::MAX_CLASSES {
        let (count, most) = (codes.classes.len(), MaskCodes::MAX_CLASSES);
        return Err(format!("its masks hold {count} values, which is over the limit of {most} classes"));
    }
    if is_indexed {
        let longest = surveys.iter().map(|survey| &survey.palette).max_by_key(|palette| palette.len());
        codes.palette = longest.cloned().unwrap_or_default();
        for (index, shown) in places {
            let entry = index.level().and_then(|index| codes.palette.get_mut(usize::from(index)));
            entry.into_iter().for_each(|entry| *entry = shown.colour());
        }
    }
    find_void(&mut codes);
    // What is clear is the background.
    codes.classes.sort_by_key(|code| *code != Code::CLEAR);
    Ok(codes)
}

/// Refuses masks of 0, 1 and 255 that may be in two codings.
pub(super) fn check_white(surveys: &[&Survey], codes: &MaskCodes) -> Result<(), String> {
    let is_open = codes.classes == [0, 1].map(Code::gray) && codes.void == WHITES[..1];
    if is_open && !surveys.iter().any(|survey| survey.mixes_one_and_white) {
        return Err("some masks hold 0 and 1, and others 0 and 255, so 255 may be the same class as 1, another, or \
                    void; save them all in one coding, or name the three in --labels"
            .into());
    }
    Ok(())
}

fn too_near(values: &[Code]) -> String {
    format!(
        "its masks are in a lossy format such as JPEG, whose noise cannot be told from classes as near each other as \
         {}; save the original masks as PNG",
        some_of(values)
    )
}

/// Black, white and the pure colours come out of a lossy file a little off.
fn pure(code: Code) -> Code {
    let pure = |level: u8| match level {
        ..4 => 0,
        252.. => 255,
        _ => level,
    };
    if code == Code::CLEAR { code } else { Code::of(code.colour().map(pure)) }
}

/// The classes for the peaks of lossy files, unless large areas have other levels, as indices beside 255 do.
fn purified(counts: &Counts, peaks: Vec<Code>) -> Result<Vec<Code>, String> {
    let pixels = counts.values().map(|count| count.all).sum::<u64>();
    let is_class = |(code, count): &(&Code, &PixelCount)| {
        code.level().is_some() && 200 * count.uniform >= pixels && 4 * count.uniform >= count.all
    };
    let levels = Vec::from_iter(counts.iter().filter(is_class).map(|(code, _)| *code));
    let nearest = |level: Code| peaks.iter().min_by_key(|peak| peak.squared_distance(level));
    // Files of different qualities may round one level in two ways.
    let merge = |a: Code, b: Code| a.squared_distance(b) > 1 && nearest(a) == nearest(b);
    if levels.iter().any(|&a| levels.iter().any(|&b| merge(a, b))) {
        return Err(too_near(&levels));
    }
    // Small objects have no such areas, but where no edge is strong, none rings enough to leave many even blocks astray.
    let is_astray = |code: Code| nearest(code).is_some_and(|peak| peak.squared_distance(code) >= 3 * 3);
    let even = |test: &dyn Fn(Code) -> bool| {
        counts.iter().filter(|(code, _)| test(**code)).map(|(_, count)| count.even).sum::<u64>()
    };
    let background = peaks.iter().max_by_key(|peak| counts.get(peak).map(|count| count.all));
    let is_faint = peaks.iter().all(|peak| peak.level().is_some() && peak.squared_distance(peaks[0]) < FAINT);
    if is_faint && 3 * even(&is_astray) > even(&|code| is_astray(code) || nearest(code) != background) {
        return Err(too_near(&Vec::from_iter(
            counts.iter().filter(|(_, count)| count.even > 0).map(|(code, _)| *code),
        )));
    }
    Ok(BTreeSet::from_iter(peaks.into_iter().map(pure)).into_iter().collect())
}

/// The values that even areas have, where far fewer such areas lie between them. So they may be near each other.
fn plateaus(counts: &Counts) -> Vec<Code> {
    let mut even = Vec::from_iter(counts.iter().filter(|(_, count)| count.even > 0));
    even.sort_by_key(|(_, count)| Reverse((count.uniform, count.even)));
    even.truncate(MAX_CANDIDATES);
    let around = |code: Code| {
        even.iter().filter(|(other, _)| other.squared_distance(code) <= 2).map(|(_, count)| count.even).sum::<u64>()
    };
    let mut found: Vec<Code> = Vec::new();
    for &(&code, count) in &even {
        let stands_out = |other: &Code| {
            let (own, theirs, gap) = (code.colour(), other.colour(), f64::from(other.squared_distance(code)).sqrt());
            let toward = |share: f64| {
                Code::of(
                    [0, 1, 2]
                        .map(|at| (f64::from(own[at]) * (1.0 - share) + f64::from(theirs[at]) * share).round() as u8),
                )
            };
            // Halfway may lie a smaller class that is still to be found.
            let valleys = [0.5, 3.0 / gap, 5.0 / gap].map(toward);
            other.squared_distance(code) >= LEAST_GAP && valleys.iter().any(|&at| around(code) > 3 * around(at))
        };
        let nearest = found.iter().min_by_key(|other| other.squared_distance(code));
        if around(code) >= LEAST_EVEN && 10 * count.even >= count.all && nearest.is_none_or(stands_out) {
            found.push(code);
        }
    }
    found
}

/// Whether many values occur only along edges.
fn has_soft_edges(counts: &Counts) -> bool {
    let edges = counts.values().filter(|count| 20 * count.flat < count.all).count();
    let (solid, is_gray) = (counts.len() - edges, counts.keys().all(|code| code.level().is_some()));
    let are_small = counts.keys().all(|code| WHITES.contains(code) || code.level().is_some_and(|level| level < 48));
    (!are_small && edges > solid && (edges >= 16 || (is_gray && edges >= 3 && solid >= 2)))
        || has_gentle_edges(counts)
        || steps(counts).count() >= WIDE_SLOPE
}

/// The gray levels that occur only on the way from a lower level to a higher one.
fn steps(counts: &Counts) -> impl Iterator<Item = (&Code, &PixelCount)> {
    counts
        .iter()
        .filter(|(code, count)| code.level().is_some() && count.runs > 0 && 20 * count.steps >= 17 * count.runs)
}

/// Says why exact masks seem blurred, with too few levels between their classes to tell. Layers of tissue are steps too,
/// but few of them are thin.
pub(super) fn blurred_between_near_levels(surveys: &[&Survey], codes: &MaskCodes) -> Option<String> {
    let mut counts = Counts::new();
    let exact = surveys.iter().flat_map(|survey| &survey.values).filter(|(own, _)| !own.is_lossy);
    exact.for_each(|(own, (count, _))| counts.entry(own.shown.settled(false)).or_default().add(*count));
    let is_many = steps(&counts).count() >= 16;
    let thin = steps(&counts).filter(|(_, count)| is_many || 4 * count.uniform < count.all);
    let thin = Vec::from_iter(thin.map(|(code, _)| code));
    (!codes.is_soft && thin.len() >= 2 && 2 * thin.len() + 1 >= counts.len()).then(|| {
        format!(
            "the levels {} of its masks lie only in thin bands between others, as when masks are blurred or resampled; \
             save the original masks, and resize them only by the nearest neighbour. If all {} levels are classes, \
             name them in --labels",
            some_of(thin),
            codes.classes.len()
        )
    })
}

/// Between near levels, even the edges are flat. But they are not uniform, and they fill the gaps, as no indices would.
fn has_gentle_edges(counts: &Counts) -> bool {
    let solid = counts.iter().filter(|(_, count)| 20 * count.uniform >= count.all);
    let Some(solid) = solid.map(|(code, _)| code.level()).collect::<Option<Vec<_>>>() else { return false };
    let is_filled = |two: &[u16]| {
        let (gap, between) = (u32::from(two[1] - two[0]), counts.range(Code::gray(two[0] + 1)..Code::gray(two[1])));
        gap * gap >= LEAST_GAP && 2 * between.count() >= gap as usize
    };
    solid.len() > 1 && solid.windows(2).all(is_filled)
}

/// The values around which flat areas gather.
fn peaks(counts: &Counts) -> Vec<Code> {
    let mut candidates = Vec::from_iter(counts.iter().filter(|(_, count)| count.flat > 0));
    candidates.sort_by_key(|(_, count)| Reverse(count.flat));
    let mut peaks = plateaus(counts);
    for (&code, _) in candidates.into_iter().take(MAX_CANDIDATES) {
        if peaks.iter().any(|peak| peak.squared_distance(code) <= 2 * NEAR) {
            continue;
        }
        let is_own = |other: Code| {
            other.squared_distance(code) <= NEAR && peaks.iter().all(|peak| peak.squared_distance(other) > NEAR)
        };
        let mut around = PixelCount::default();
        counts.iter().filter(|(other, _)| is_own(**other)).for_each(|(_, count)| around.add(*count));
        if around.flat >= LEAST_FLAT && 4 * around.flat >= around.all && !is_on_slope(code, &peaks, counts) {
            peaks.push(code);
        }
    }
    // Thin lines are nowhere flat, but nothing else takes values far from every blend of the peaks.
    let mut others = Vec::from_iter(counts.iter());
    others.sort_by_key(|(_, count)| Reverse(count.all));
    let mut others = Vec::from_iter(others.into_iter().take(8 * MAX_CANDIDATES).map(|(code, _)| (*code, 0.0)));
    while (1..MAX_CANDIDATES).contains(&peaks.len()) {
        others.iter_mut().for_each(|(code, distance)| *distance = distance_from_blends(*code, &peaks));
        others.retain(|(_, distance)| *distance > FAR);
        let Some((farthest, _)) = others.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
        peaks.push(*farthest);
    }
    peaks.sort_unstable();
    peaks
}

/// A wide blur is flat all along, but no level on its way from one peak to another stands out from those around it.
fn is_on_slope(code: Code, peaks: &[Code], counts: &Counts) -> bool {
    let Some(level @ 16..240) = code.level() else { return false };
    let around = |level: u16| {
        counts.range(Code::gray(level - 3)..=Code::gray(level + 3)).map(|(_, count)| count.all).sum::<u64>()
    };
    let levels = || peaks.iter().filter_map(|peak| peak.level());
    let is_between = levels().any(|own| own < level) && levels().any(|own| own > level);
    is_between && around(level) < around(level - 10) + around(level + 10)
}

/// The root mean square distance from the nearest blend of some colours, by the Frank-Wolfe method.
fn distance_from_blends(code: Code, colours: &[Code]) -> f32 {
    const ROUNDS: usize = 16;
    let from_code = |other: &Code| [0, 1, 2].map(|at| f32::from(other.colour()[at]) - f32::from(code.colour()[at]));
    let dot = |a: [f32; 3], b: [f32; 3]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let mut blend = from_code(colours.iter().min_by_key(|other| other.squared_distance(code)).unwrap_or(&code));
    for _ in 0..ROUNDS {
        let corner = colours.iter().map(from_code).min_by(|a, b| dot(*a, blend).total_cmp(&dot(*b, blend)));
        let way = [0, 1, 2].map(|at| corner.unwrap_or(blend)[at] - blend[at]);
        let share = (-dot(blend, way) / dot(way, way).max(1e-6)).clamp(0.0, 1.0);
        blend = [0, 1, 2].map(|at| blend[at] + share * way[at]);
    }
    (dot(blend, blend) / 3.0).sqrt()
}

/// Pascal VOC's colour for a class, which has the index's bits spread over the channels.
fn voc_colour(index: u8) -> Code {
    let channel = |first: u8| (0..3).map(|bit| (u16::from(index) >> (3 * bit + first) & 1) << (7 - bit)).sum::<u16>();
    Code::of([0, 1, 2].map(|first| channel(first) as u8))
}

/// White beside indices is void, and so is VOC's cream beside its colours, which also get its order.
fn find_void(codes: &mut MaskCodes) {
    let in_voc = |code: &Code| (0..=u8::MAX).find(|&index| voc_colour(index) == *code);
    let is_voc = codes.classes.iter().any(|code| code.level().is_none())
        && codes.classes.iter().all(|code| in_voc(code).is_some());
    if is_voc {
        codes.classes.sort_by_key(in_voc);
    }
    let [ref others @ .., before, last] = codes.classes[..] else { return };
    let are_indices = before.level().is_some_and(|level| usize::from(level) < 4 * others.len() + 20 && level < 254);
    let is_void = if is_voc { last == voc_colour(u8::MAX) } else { WHITES.contains(&last) && are_indices };
    if is_void && !others.is_empty() && !codes.is_soft {
        codes.void.extend(codes.classes.pop());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn voc_has_these_colours() {
        assert_eq!(
            [1, 15, 255].map(|index| voc_colour(index).colour()),
            [[128, 0, 0], [192, 128, 128], [224, 224, 192]]
        );
    }
}
