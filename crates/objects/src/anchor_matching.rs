//! Pairing anchors and regions with objects, and choosing those that a step learns from, as torchvision does.

use std::ops::Range;

use crate::{Corners, Object, centred, iou};

/// How far from an object's centre FCOS's positives may lie, in anchor sides.
const CENTRE_RADIUS: f32 = 1.5;
/// The bounds on the distance to an object's farthest edge at one level of FCOS, in anchor sides.
const REACH: Range<f32> = 4.0..8.0;

/// What an anchor or a region is to predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// That it holds no object.
    Background,
    /// Nothing: it is too near an object to be background, and too far to stand for it.
    Ignored,
    /// The object at this position.
    Object(usize),
}

impl Match {
    /// The position of its object.
    pub fn object(self) -> Option<usize> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }
}

/// Pairs each box with the object that it overlaps most.
#[derive(Clone, Copy, Debug)]
pub struct Matcher {
    /// Below this IoU a box is background.
    pub low: f32,
    /// From this IoU it is the object's.
    pub high: f32,
    /// What is done so that every object has a box.
    pub fallback: Fallback,
}

/// See [`Matcher::fallback`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Nothing.
    None,
    /// All the boxes that overlap an object most are positive, each for its own nearest object.
    LowQuality,
    /// The first box that overlaps an object most is that object's, as in SSD.
    Claim,
}

impl Matcher {
    /// A match for each box.
    pub fn apply(self, boxes: &[Corners], objects: &[Object]) -> Vec<Match> {
        // For each object: its highest IoU, and the boxes that have it.
        let mut best = vec![(0.0, Vec::new()); objects.len()];
        let (mut nearest, mut matches) = (Vec::with_capacity(boxes.len()), Vec::with_capacity(boxes.len()));
        for (at, &corners) in boxes.iter().enumerate() {
            let (mut object, mut most) = (0, 0.0);
            for (index, (other, (highest, holders))) in objects.iter().zip(&mut best).enumerate() {
                let overlap = iou(other.corners, corners);
                if overlap > most {
                    (object, most) = (index, overlap);
                }
                if overlap > *highest {
                    *highest = overlap;
                    holders.clear();
                }
                if overlap == *highest && overlap > 0.0 {
                    holders.push(at);
                }
            }
            nearest.push(object);
            matches.push(match most {
                _ if most < self.low => Match::Background,
                _ if most < self.high => Match::Ignored,
                _ => Match::Object(object),
            });
        }
        for (object, (_, holders)) in best.iter().enumerate() {
            match self.fallback {
                Fallback::None => {}
                Fallback::LowQuality => holders.iter().for_each(|&at| matches[at] = Match::Object(nearest[at])),
                Fallback::Claim => holders.iter().take(1).for_each(|&at| matches[at] = Match::Object(object)),
            }
        }
        matches
    }
}

/// FCOS's matching: each anchor takes the smallest object whose centre is near, and whose size suits its level.
pub fn match_centres(anchors: &[Corners], levels: &[Range<usize>], objects: &[Object]) -> Vec<Match> {
    let mut matches = Vec::with_capacity(anchors.len());
    for (level, range) in levels.iter().enumerate() {
        let least = if level == 0 { 0.0 } else { REACH.start };
        let most = if level + 1 == levels.len() { f32::INFINITY } else { REACH.end };
        matches.extend(anchors[range.clone()].iter().map(|&anchor| {
            let [x, y, side, _] = centred(anchor);
            let area_if_fit = |(index, object): (usize, &Object)| {
                let ([left, top, right, bottom], [own_x, own_y, width, height]) =
                    (object.corners, centred(object.corners));
                let is_near = (x - own_x).abs().max((y - own_y).abs()) < CENTRE_RADIUS * side;
                let is_inside = left < x && x < right && top < y && y < bottom;
                let reach = (x - left).max(right - x).max(y - top).max(bottom - y);
                (is_near && is_inside && least * side < reach && reach < most * side).then_some((index, width * height))
            };
            let smallest = objects.iter().enumerate().filter_map(area_if_fit).min_by(|a, b| a.1.total_cmp(&b.1));
            smallest.map_or(Match::Background, |(index, _)| Match::Object(index))
        }));
    }
    matches
}

/// Keeps at most `count` of the items, at random. `below` draws a number below its argument.
pub fn keep_random<T>(items: &mut Vec<T>, count: usize, below: &mut dyn FnMut(usize) -> usize) {
    if items.len() > count {
        for at in 0..count {
            let other = at + below(items.len() - at);
            items.swap(at, other);
        }
        items.truncate(count);
    }
}

/// The positions of at most `count` matches: up to `most_positives` of objects, and then background.
pub fn balanced_sample(
    matches: &[Match],
    count: usize,
    most_positives: usize,
    below: &mut dyn FnMut(usize) -> usize,
) -> Vec<usize> {
    let mut positives = Vec::from_iter((0..matches.len()).filter(|&at| matches[at].object().is_some()));
    let mut negatives = Vec::from_iter((0..matches.len()).filter(|&at| matches[at] == Match::Background));
    keep_random(&mut positives, most_positives.min(count), below);
    keep_random(&mut negatives, count - positives.len(), below);
    [positives, negatives].concat()
}

/// Hard negative mining: only `ratio` background anchors for each positive stay, those with the highest `losses`.
pub fn ignore_easy_negatives(matches: &mut [Match], losses: &[f32], ratio: usize) {
    let count = ratio * matches.iter().filter(|one| one.object().is_some()).count();
    let mut negatives = Vec::from_iter((0..matches.len()).filter(|&at| matches[at] == Match::Background));
    if negatives.len() > count {
        negatives.select_nth_unstable_by(count, |&a, &b| losses[b].total_cmp(&losses[a]).then(a.cmp(&b)));
        negatives[count..].iter().for_each(|&at| matches[at] = Match::Ignored);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_bounded_and_fills_up_with_background() {
        let matches = Vec::from_iter((0..30).map(|at| [Match::Object(0), Match::Ignored, Match::Background][at % 3]));
        let mut state = 0;
        let mut below = |bound: usize| {
            state += 7;
            state % bound
        };
        for (count, most_positives, expected) in [(8, 2, [2, 6]), (16, 12, [10, 6]), (64, 4, [4, 10])] {
            let mut drawn = balanced_sample(&matches, count, most_positives, &mut below);
            drawn.sort_unstable();
            drawn.dedup();
            let of = |kind| drawn.iter().filter(|&&at| matches[at] == kind).count();
            assert_eq!([of(Match::Object(0)), of(Match::Background)], expected);
            assert_eq!(of(Match::Ignored), 0);
        }
    }
}
