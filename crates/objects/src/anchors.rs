//! From the numbers that a detector gives for its anchors or regions to its detections, as torchvision goes.

use std::ops::Range;

use crate::{BoxCoding, Corners, iou, sigmoid};

/// The shortest side of a proposal, and of a detection that comes from one.
const LEAST_PROPOSED_SIDE: f32 = 1e-3;
const LEAST_DETECTED_SIDE: f32 = 1e-2;

/// A box that may be kept.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidate {
    /// Its box.
    pub corners: Corners,
    /// Its probability.
    pub score: f32,
    /// Its class, or a proposal's level. Only candidates of one group suppress each other.
    pub group: usize,
}

impl Candidate {
    fn spans(&self, least: f32) -> bool {
        let [left, top, right, bottom] = self.corners;
        right - left >= least && bottom - top >= least
    }
}

/// How a head's predictions are decoded and thinned out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decoder {
    /// What its four numbers for a box mean.
    pub coding: BoxCoding,
    /// A detection must score above this, and a proposal no less.
    pub least_score: f32,
    /// The most candidates of each level, or in SSD of each class.
    pub candidates: usize,
    /// A candidate is suppressed if its IoU with a better one of its group is above this.
    pub most_overlap: f32,
    /// The most that are kept.
    pub limit: usize,
}

/// The anchors of an image.
#[derive(Clone, Debug)]
pub struct Anchors {
    /// Level by level.
    pub boxes: Vec<Corners>,
    /// The positions of each level's.
    pub levels: Vec<Range<usize>>,
    /// The image's height and width, without any padding.
    pub size: [usize; 2],
}

impl Decoder {
    /// A region proposal network's boxes, best first. Each anchor has one logit.
    pub fn proposals(&self, anchors: &Anchors, logits: &[f32], numbers: &[[f32; 4]]) -> Vec<Candidate> {
        let mut all = Vec::new();
        for (level, range) in anchors.levels.iter().enumerate() {
            all.extend(self.best(range.clone(), logits, f32::NEG_INFINITY).into_iter().map(|at| Candidate {
                corners: self.coding.decode(anchors.boxes[at], numbers[at], anchors.size),
                score: sigmoid(logits[at]),
                group: level,
            }));
        }
        all.retain(|one| one.score >= self.least_score && one.spans(LEAST_PROPOSED_SIDE));
        self.suppress(all)
    }

    /// RetinaNet's and FCOS's detections, best first. Each anchor has a score for each class.
    pub fn by_level(&self, anchors: &Anchors, scores: &[f32], numbers: &[[f32; 4]]) -> Vec<Candidate> {
        let classes = scores.len() / anchors.boxes.len();
        let of_level =
            |range: &Range<usize>| self.best(range.start * classes..range.end * classes, scores, self.least_score);
        self.detections(anchors, anchors.levels.iter().flat_map(of_level).collect(), scores, numbers)
    }

    /// SSD's detections, best first. Each anchor has a score for the background, and one for each class.
    pub fn by_class(&self, anchors: &Anchors, scores: &[f32], numbers: &[[f32; 4]]) -> Vec<Candidate> {
        let classes = scores.len() / anchors.boxes.len();
        let of_class = |class| self.best((class..scores.len()).step_by(classes), scores, self.least_score);
        self.detections(anchors, (1..classes).flat_map(of_class).collect(), scores, numbers)
    }

    /// An R-CNN's detections, best first. Each region has a score and a box for the background and for each class.
    pub fn of_regions(
        &self,
        regions: &[Corners],
        scores: &[f32],
        numbers: &[[f32; 4]],
        size: [usize; 2],
    ) -> Vec<Candidate> {
        let classes = scores.len() / regions.len();
        let places = (0..scores.len()).filter(|&at| !at.is_multiple_of(classes) && scores[at] > self.least_score);
        let all = places.map(|at| Candidate {
            corners: self.coding.decode(regions[at / classes], numbers[at], size),
            score: scores[at],
            group: at % classes,
        });
        self.suppress(all.filter(|one| one.spans(LEAST_DETECTED_SIDE)).collect())
    }

    fn detections(
        &self,
        anchors: &Anchors,
        places: Vec<usize>,
        scores: &[f32],
        numbers: &[[f32; 4]],
    ) -> Vec<Candidate> {
        let classes = scores.len() / anchors.boxes.len();
        let candidate = |at: usize| Candidate {
            corners: self.coding.decode(anchors.boxes[at / classes], numbers[at / classes], anchors.size),
            score: scores[at],
            group: at % classes,
        };
        self.suppress(places.into_iter().map(candidate).collect())
    }

    /// Those of the places whose values are highest and above `least`, in that order.
    fn best(&self, places: impl Iterator<Item = usize>, values: &[f32], least: f32) -> Vec<usize> {
        let mut places = Vec::from_iter(places.filter(|&at| values[at] > least));
        let order = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
        if places.len() > self.candidates {
            places.select_nth_unstable_by(self.candidates, order);
            places.truncate(self.candidates);
        }
        places.sort_unstable_by(order);
        places
    }

    fn suppress(&self, mut all: Vec<Candidate>) -> Vec<Candidate> {
        all.sort_by(|a, b| b.score.total_cmp(&a.score));
        let mut groups = vec![Vec::new(); all.iter().map(|one| one.group + 1).max().unwrap_or(0)];
        let is_kept = |one: &Candidate| {
            let better = &mut groups[one.group];
            let is_clear = !better.iter().any(|&other| iou(other, one.corners) > self.most_overlap);
            better.extend(is_clear.then_some(one.corners));
            is_clear
        };
        all.into_iter().filter(is_kept).take(self.limit).collect()
    }
}
