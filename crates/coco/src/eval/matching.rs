//! Matching the detections of one image with its objects.

use super::Evaluator;
use super::candidate::{Ranked, Shape};
use super::matches::{ImageMatches, Outcome, Record};
use super::similarity::{Comparer, Group, Similarities};
use super::truth::Object;
use crate::{AreaRange, Result, Warning};

/// A threshold of 1 is lowered to this, so that rounding does not keep identical shapes apart.
const HIGHEST_THRESHOLD: f64 = 1.0 - 1e-10;
/// How far back among equal scores a duplicate is looked for.
const DUPLICATE_WINDOW: usize = 100;

/// Memory that one thread reuses from image to image.
#[derive(Default)]
pub(super) struct Scratch {
    pub similarities: Similarities,
    pub matcher: Matcher,
}

/// Greedy matching within one group. It looks only at the overlaps that reach the lowest threshold, which are few.
#[derive(Default)]
pub(super) struct Matcher {
    links: Vec<Link>,
    best_iou: f64,
    taken: Vec<bool>,
}

struct Link {
    detection: usize,
    object: usize,
    iou: f64,
}

impl Object {
    pub(super) fn is_ignored_in(&self, range: &AreaRange) -> bool {
        self.ignored || !range.contains(self.area)
    }
}

impl Matcher {
    pub fn load(&mut self, ious: &[f64], objects: usize, floor: f64) {
        let reaching = ious.iter().enumerate().filter(|&(_, &iou)| iou >= floor);
        self.links.clear();
        self.links.extend(reaching.map(|(at, &iou)| Link { detection: at / objects, object: at % objects, iou }));
        self.best_iou = self.links.iter().map(|link| link.iou).fold(0.0, f64::max);
        self.taken.resize(objects, false);
    }

    /// Calls `matched(detection, object)` for each match.
    ///
    /// From the best detection down, each takes the free object that it overlaps most, the later one in a tie. It
    /// settles for an ignored object only where no other will do. A crowd is always free. A `difficult` object
    /// takes the detections that overlap it more than any other object, and no more.
    pub fn run(
        &mut self,
        objects: &[Object],
        range: &AreaRange,
        threshold: f64,
        mut matched: impl FnMut(usize, usize),
    ) {
        let threshold = threshold.min(HIGHEST_THRESHOLD);
        if threshold > self.best_iou {
            return;
        }
        self.taken.fill(false);
        for links in self.links.chunk_by(|a, b| a.detection == b.detection) {
            let merit =
                |link: &Link| (objects[link.object].difficult || !objects[link.object].is_ignored_in(range), link.iou);
            let free = links.iter().filter(|link| link.iou >= threshold && !self.taken[link.object]);
            if let Some(best) = free.reduce(|best, link| if merit(link) >= merit(best) { link } else { best }) {
                if objects[best.object].difficult
                    && links.iter().any(|link| link.iou > best.iou && self.taken[link.object])
                {
                    continue;
                }
                self.taken[best.object] = !objects[best.object].crowd;
                matched(best.detection, best.object);
            }
        }
    }
}

impl Evaluator {
    /// The least overlap that can be a match.
    pub(super) fn floor(&self) -> f64 {
        self.params.iou_thresholds.iter().copied().fold(HIGHEST_THRESHOLD, f64::min)
    }

    /// Calls `visit` for each slot in which the image has an object or a detection.
    pub(super) fn for_each_group(
        &self,
        image: usize,
        detections: &[Ranked],
        mut visit: impl FnMut(&Group) -> Result<()>,
    ) -> Result<()> {
        let keyed = detections.iter().enumerate().filter_map(|(at, Ranked { candidate, .. })| {
            let placement = self.truth.placements[candidate.category as usize]?;
            Some((placement.slot, candidate.key, placement.order, at))
        });
        let mut keys: Vec<_> = keyed.collect();
        keys.sort_unstable();
        let sorted: Vec<_> = keys.iter().map(|&(.., at)| detections[at]).collect();

        let limit = self.params.max_dets.last().copied().unwrap_or(0);
        let (mut objects, mut done) = (&self.truth.objects[image][..], 0);
        loop {
            let next = [objects.first().map(|object| object.placement.slot), keys.get(done).map(|key| key.0)];
            let Some(slot) = next.into_iter().flatten().min() else { return Ok(()) };
            let found = keys[done..].iter().take_while(|key| key.0 == slot).count();
            let (own, later) = objects.split_at(objects.partition_point(|object| object.placement.slot == slot));
            visit(&Group { slot, objects: own, detections: &sorted[done..done + found.min(limit)] })?;
            (objects, done) = (later, done + found);
        }
    }

    /// `source` is what messages call the detections.
    pub(super) fn match_image(
        &self,
        scratch: &mut Scratch,
        source: &str,
        image: usize,
        detections: &[Ranked],
    ) -> Result<ImageMatches> {
        let (comparer, floor) = (Comparer::new(self, source, image, detections), self.floor());
        let mut matches = ImageMatches { records: Vec::with_capacity(detections.len()), ..ImageMatches::default() };
        self.for_each_group(image, detections, |group| {
            comparer.compare(group, floor, &mut scratch.similarities)?;
            scratch.matcher.load(&scratch.similarities.ious, group.objects.len(), floor);
            self.record(group, scratch, &mut matches);
            matches.warnings.add(Warning::DuplicateResult, duplicates(group.detections));
            Ok(())
        })?;
        Ok(matches)
    }

    fn record(&self, group: &Group, Scratch { similarities, matcher }: &mut Scratch, matches: &mut ImageMatches) {
        let (ranges, thresholds) = (&self.params.area_ranges, &self.params.iou_thresholds);
        let first = matches.records.len();
        matches.records.extend((0..).zip(group.detections).zip(&similarities.areas).map(|((rank, ranked), &area)| {
            let in_ranges = ranges.iter().rev().fold(0, |bits, range| bits << 1 | u64::from(range.contains(area)));
            Record { slot: group.slot, rank, key: ranked.candidate.key, in_ranges, outcomes: None }
        }));
        if matcher.links.is_empty() {
            return;
        }
        for (a, range) in ranges.iter().enumerate() {
            for (t, &threshold) in thresholds.iter().enumerate() {
                matcher.run(group.objects, range, threshold, |detection, object| {
                    let ignored = group.objects[object].is_ignored_in(range);
                    matches.outcomes_mut(first + detection, &self.params)[a * thresholds.len() + t] =
                        if ignored { Outcome::Ignored } else { Outcome::Hit };
                });
            }
        }
    }
}

/// How many of the detections, which are in order of score, repeat an earlier one exactly.
fn duplicates(detections: &[Ranked]) -> usize {
    let repeats = |&(at, Ranked { candidate, .. }): &(usize, &Ranked)| {
        let earlier = detections[..at].iter().rev().take(DUPLICATE_WINDOW).map(|ranked| ranked.candidate);
        let mut ties = earlier.take_while(|other| other.key == candidate.key);
        ties.any(|other| other.category == candidate.category && other.shape == candidate.shape)
            && candidate.shape != Shape::NonFinite
    };
    detections.iter().enumerate().filter(repeats).count()
}
