//! How well the detections of one image and category fit its objects.

use super::Evaluator;
use super::candidate::{Ranked, Shape};
use super::truth::Object;
use crate::{Error, IouType, Result, Rle, Segmentation, Size, box_iou, numpy};

/// Below every threshold.
const NEVER: f64 = -1.0;
/// A group's overlaps, and its objects' masks, are all in memory at once.
const MAX_PAIRS: usize = 1 << 28;
const MAX_SPANS: usize = 1 << 25;

/// The objects and detections of one image and one slot of the category axis.
pub(super) struct Group<'g> {
    pub slot: u32,
    pub objects: &'g [Object],
    /// Best first, and no more than the largest limit.
    pub detections: &'g [Ranked<'g>],
}

/// The comparison of one group. Its memory is reused for the next.
#[derive(Default)]
pub(super) struct Similarities {
    /// One row for each detection, one column for each object.
    pub ious: Vec<f64>,
    /// The area of each detection.
    pub areas: Vec<f64>,
    object_masks: Vec<Rle>,
    spare_mask: Rle,
    terms: Vec<f64>,
}

/// Compares groups within one image.
pub(super) struct Comparer<'e> {
    evaluator: &'e Evaluator,
    source: &'e str,
    image: usize,
    size: Size,
}

impl<'e> Comparer<'e> {
    pub fn new(evaluator: &'e Evaluator, source: &'e str, image: usize, detections: &[Ranked]) -> Self {
        let size = evaluator.dataset.images()[image].size.unwrap_or_else(|| {
            let true_masks = evaluator.truth.objects[image].iter().filter_map(|object| mask_of(evaluator, object));
            let found_masks = detections.iter().filter_map(|ranked| match &ranked.candidate.shape {
                Shape::Mask(mask) => Some(mask),
                _ => None,
            });
            Segmentation::canvas(true_masks.chain(found_masks))
        });
        Self { evaluator, source, image, size }
    }

    /// Fills `out`. An overlap below `floor` may be given as 0.
    pub fn compare(&self, group: &Group, floor: f64, out: &mut Similarities) -> Result<()> {
        let dataset = &self.evaluator.dataset;
        out.ious.clear();
        out.areas.clear();
        out.object_masks.clear();
        let (results, objects) = (group.detections.len(), group.objects.len());
        if results.saturating_mul(objects) > MAX_PAIRS {
            let cause =
                format!("{results} results and {objects} objects of one class are past the limit of 2^28 pairs");
            return Err(Error::invalid(format!("{}: image {}", self.source, dataset.images()[self.image].id), cause));
        }
        if self.evaluator.params.iou_type == IouType::Segm && !group.detections.is_empty() {
            let mut spans = 0;
            for object in group.objects {
                let mask = mask_of(self.evaluator, object).map_or(Ok(Rle::default()), |mask| mask.to_rle(self.size));
                let place = || dataset.place_of(&dataset.annotations()[object.index]);
                let mask = mask.map_err(|error| Error::invalid(place(), error))?;
                spans += mask.spans().len();
                if spans > MAX_SPANS {
                    let cause = "the masks of its class in this image are past the limit of 2^25 runs of foreground";
                    return Err(Error::invalid(place(), cause));
                }
                out.object_masks.push(mask);
            }
        }
        for Ranked { index, candidate } in group.detections {
            let (objects, mut area) = (group.objects.iter(), candidate.area);
            match &candidate.shape {
                Shape::Box(bbox) => {
                    out.ious.extend(objects.map(|object| box_iou(*bbox, object.bbox, object.is_region())))
                }
                Shape::Mask(mask) => {
                    let mask = mask.decode_into(self.size, std::mem::take(&mut out.spare_mask)).map_err(|error| {
                        let image = &dataset.images()[self.image].id;
                        Error::invalid(format!("{}: result {} (image {image})", self.source, index + 1), error)
                    })?;
                    let truths = objects.zip(&out.object_masks);
                    out.ious.extend(truths.map(|(object, truth)| mask.iou_from(floor, truth, object.is_region())));
                    if area.is_nan() {
                        area = mask.area().into();
                    }
                    out.spare_mask = mask;
                }
                Shape::Keypoints(points) => {
                    out.ious.extend(objects.map(|object| self.keypoint_similarity(points, object, &mut out.terms)));
                }
                Shape::NonFinite | Shape::Dropped => out.ious.extend(objects.map(|_| NEVER)),
            }
            out.areas.push(area);
        }
        for (column, _) in group.objects.iter().enumerate().filter(|(_, object)| !object.is_finite) {
            out.ious.iter_mut().skip(column).step_by(group.objects.len()).for_each(|iou| *iou = NEVER);
        }
        Ok(())
    }

    /// OKS. With no labelled keypoint, distances are to the object's box, grown by its own size on every side.
    fn keypoint_similarity(&self, found: &[f64], object: &Object, terms: &mut Vec<f64>) -> f64 {
        let labels = self.evaluator.dataset.annotations()[object.index].geometry.points();
        let found = found.as_chunks::<3>().0.iter().zip(&self.evaluator.params.sigmas);
        let closeness = |dx: f64, dy: f64, sigma: f64| {
            let variance = (sigma * 2.0) * (sigma * 2.0);
            (-((dx * dx + dy * dy) / variance / (object.area + f64::EPSILON) / 2.0)).exp()
        };
        terms.clear();
        let labelled = found.clone().zip(labels).filter(|(_, label)| label[2] > 0.0);
        terms.extend(labelled.map(|((&[x, y, _], &sigma), label)| closeness(x - label[0], y - label[1], sigma)));
        if terms.is_empty() {
            let [left, top, width, height] = object.bbox;
            let outside = |at: f64, start: f64, length: f64| {
                (start - length - at).max(0.0) + (at - (start + length * 2.0)).max(0.0)
            };
            terms.extend(
                found.map(|(&[x, y, _], &sigma)| closeness(outside(x, left, width), outside(y, top, height), sigma)),
            );
        }
        numpy::mean(terms)
    }
}

fn mask_of<'a>(evaluator: &'a Evaluator, object: &'a Object) -> Option<&'a Segmentation<'a>> {
    evaluator.dataset.annotations()[object.index].geometry.segmentation.as_ref().or(object.stand_in.as_deref())
}
