//! Faults in the input that scoring works around, counted by kind.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A kind of fault. `Warning::describe` says what each is and what was done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Warning {
    AnnotationIdZero,
    RepeatedAnnotationId,
    RepeatedListing,
    MissingList,
    NoAnnotations,
    UnlistedAnnotation,
    MissingArea,
    MissingBox,
    MissingMask,
    MissingKeypoints,
    BadRing,
    NonFiniteTruth,
    NoResults,
    UnknownImage,
    UnknownCategory,
    NonFiniteResult,
    EmptyMask,
    NegativeBox,
    BoxAreaForMask,
    DuplicateResult,
    RepeatedImage,
}

impl Warning {
    /// A sentence for users about `count` faults of this kind.
    pub(crate) fn describe(self, count: u64) -> String {
        let rest = match self {
            Self::NoResults => return "the results are empty".into(),
            Self::NoAnnotations => return "the truth has no annotations, so there is nothing to find".into(),
            Self::AnnotationIdZero => {
                "annotation(s) have id 0 and are scored like any other; pycocotools takes a match with id 0 for \
                 a miss, and so gives a lower AP"
            }
            Self::RepeatedAnnotationId => {
                "annotation(s) repeat an id and are scored as objects of their own; pycocotools puts the last \
                 with that id in place of each"
            }
            Self::RepeatedListing => "image(s) or categories repeat an id; the last entry is used",
            Self::MissingList => "image(s) or categories are taken from the annotations, as the truth lists none",
            Self::UnlistedAnnotation => {
                "annotation(s) name an image or a category that the truth does not list, and are left out"
            }
            Self::MissingArea => "annotation(s) have no area; it is derived from the mask, else from the box",
            Self::MissingBox => "annotation(s) have no bbox; it is derived from the mask, else from the keypoints",
            Self::MissingMask => "object(s) have no segmentation; the box stands in for the mask",
            Self::MissingKeypoints => "annotation(s) have no keypoints, and are neither to be found nor missed",
            Self::BadRing => "polygon ring(s) have fewer than 3 points or a non-finite number, and are skipped",
            Self::NonFiniteTruth => "annotation(s) hold a non-finite number (NaN or Infinity), and match nothing",
            Self::UnknownImage => "result(s) name an image that is not in the truth, and are dropped",
            Self::UnknownCategory => "result(s) name a category that is not in the truth, and are dropped",
            Self::NonFiniteResult => {
                "result(s) hold a non-finite number (NaN or Infinity); they match nothing and are ranked last"
            }
            Self::EmptyMask => "result(s) have a segmentation with no polygon, which is scored as an empty mask",
            Self::NegativeBox => "box(es) have a negative width or height; a COCO bbox is [x, y, width, height]",
            Self::BoxAreaForMask => {
                "mask result(s) also carry a bbox, so box area rather than mask area picks their size bucket \
                 (small, medium, large), as in pycocotools"
            }
            Self::DuplicateResult => {
                "result(s) are exact duplicates of others and are scored as extra detections, as in pycocotools; \
                 a distributed sampler may have repeated images"
            }
            Self::RepeatedImage => "image(s) were submitted again; one submission of each is kept",
        };
        format!("{count} {rest}")
    }
}

/// How often each kind of fault was met.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Warnings(BTreeMap<Warning, u64>);

impl Warnings {
    /// How often `kind` was met.
    pub fn count(&self, kind: Warning) -> u64 {
        self.0.get(&kind).copied().unwrap_or(0)
    }

    /// The kinds that were met, with their counts.
    pub fn iter(&self) -> impl Iterator<Item = (Warning, u64)> + '_ {
        self.0.iter().map(|(&kind, &count)| (kind, count))
    }

    /// One sentence for each kind that was met.
    pub fn messages(&self) -> impl Iterator<Item = String> + '_ {
        self.iter().map(|(kind, count)| kind.describe(count))
    }

    pub(crate) fn add(&mut self, kind: Warning, count: usize) {
        if count > 0 {
            *self.0.entry(kind).or_default() += count as u64;
        }
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        for (kind, count) in other.iter() {
            *self.0.entry(kind).or_default() += count;
        }
    }
}
