//! The ground truth, laid out for matching.

use super::candidate::{Refusal, box_as_mask, check_keypoints};
use crate::geometry::{all_finite, box_area};
use crate::{Annotation, Category, Dataset, Error, Id, IouType, Params, Result, Segmentation, Size, Warning, Warnings};

/// Where a category goes in the scores.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    /// Its index on the category axis.
    pub slot: u32,
    /// Its place among the chosen categories, which breaks ties when all share one slot.
    pub order: u32,
}

/// An annotation with everything that it lacked filled in.
#[derive(Clone)]
pub(super) struct Object {
    /// Its position among the annotations.
    pub index: usize,
    pub placement: Placement,
    pub bbox: [f64; 4],
    pub area: f64,
    pub crowd: bool,
    pub difficult: bool,
    /// Neither to be found nor missed, whatever the area range.
    pub ignored: bool,
    pub is_finite: bool,
    /// The box as a mask, where masks are compared and it has none.
    pub stand_in: Option<Box<Segmentation<'static>>>,
}

pub(super) struct Truth {
    /// The positions of the scored images, in the order of their ids.
    pub images: Vec<usize>,
    /// By the position of an image.
    pub is_scored: Vec<bool>,
    /// By the position of an image, its objects in the order of their categories.
    pub objects: Vec<Vec<Object>>,
    /// By the position of a category; nothing for one that is not scored.
    pub placements: Vec<Option<Placement>>,
    /// The category axis.
    pub categories: Vec<Category>,
    /// How many objects there are to find, by slot and then area range.
    pub counts: Vec<usize>,
    pub warnings: Warnings,
}

impl Truth {
    pub fn new(dataset: &Dataset, params: &Params) -> Result<Self> {
        if !dataset.supports(params.iou_type) {
            let field = if params.iou_type == IouType::Segm { "a segmentation" } else { "keypoints" };
            let cause = format!("no annotation has {field}, so {} cannot be scored", params.iou_type);
            return Err(Error::invalid(&dataset.name, cause));
        }
        let mut is_scored = vec![params.images.is_none(); dataset.images().len()];
        for image in params.images.iter().flatten().filter_map(|id| dataset.find_image(id)) {
            is_scored[image] = true;
        }
        let mut images: Vec<_> = (0..is_scored.len()).filter(|&image| is_scored[image]).collect();
        images.sort_by_key(|&image| &dataset.images()[image].id);

        let (categories, placements) = category_axis(dataset, params);
        let mut warnings = dataset.warnings().clone();
        let mut objects = vec![Vec::new(); is_scored.len()];
        let mut counts = vec![0; categories.len() * params.area_ranges.len()];
        for (index, annotation) in dataset.annotations().iter().enumerate() {
            let Some(placement) = placements[annotation.category].filter(|_| is_scored[annotation.image]) else {
                continue;
            };
            let size = dataset.images()[annotation.image].size;
            let object = Object::new(index, placement, annotation, size, params, &mut warnings)
                .map_err(|refusal| refusal.at(dataset.place_of(annotation)))?;
            let counts = &mut counts[placement.slot as usize * params.area_ranges.len()..];
            for (count, range) in counts.iter_mut().zip(&params.area_ranges) {
                *count += usize::from(!object.ignored && range.contains(object.area));
            }
            objects[annotation.image].push(object);
        }
        objects.iter_mut().for_each(|objects| objects.sort_by_key(|object| object.placement.order));
        Ok(Self { images, is_scored, objects, placements, categories, counts, warnings })
    }
}

fn category_axis(dataset: &Dataset, params: &Params) -> (Vec<Category>, Vec<Option<Placement>>) {
    let all = || dataset.categories().iter().map(|category| category.id.clone()).collect();
    let mut ids: Vec<Id> = params.categories.clone().unwrap_or_else(all);
    // pycocotools pools a chosen list of categories in the order given.
    if !(params.class_agnostic && params.categories.is_some()) {
        ids.sort();
        ids.dedup();
    }
    let mut placements = vec![None; dataset.categories().len()];
    let mut axis = Vec::new();
    for (order, id) in (0..).zip(ids) {
        let position = dataset.find_category(&id);
        if let Some(position) = position {
            placements[position]
                .get_or_insert(Placement { slot: if params.class_agnostic { 0 } else { order }, order });
        }
        axis.push(position.map_or_else(|| Category::unnamed(id), |position| dataset.categories()[position].clone()));
    }
    (if params.class_agnostic { vec![Category::new(-1, "all")] } else { axis }, placements)
}

impl Object {
    /// Whether an overlap with it is a part of the detection's area, rather than of the union.
    pub fn is_region(&self) -> bool {
        self.crowd && !self.difficult
    }

    fn new(
        index: usize,
        placement: Placement,
        annotation: &Annotation,
        size: Option<Size>,
        params: &Params,
        warnings: &mut Warnings,
    ) -> Result<Self, Refusal> {
        let geometry = &annotation.geometry;
        let bbox = match geometry.bounds(size)? {
            Some(bbox) => bbox,
            None if geometry.has(IouType::Keypoints) => [0.0; 4],
            None => return Err("it has no bbox, segmentation or keypoints".into()),
        };
        let stated_area = annotation.area.filter(|area| area.is_finite());
        let area = match stated_area {
            Some(area) => area,
            None => {
                geometry.mask(size)?.filter(|mask| mask.area() > 0).map_or(box_area(bbox), |mask| mask.area().into())
            }
        };
        warnings.add(Warning::MissingArea, stated_area.is_none().into());

        let (crowd, difficult) = (annotation.crowd, annotation.difficult);
        let mut object =
            Self { index, placement, bbox, area, crowd, difficult, ignored: crowd, is_finite: true, stand_in: None };
        match (params.iou_type, &geometry.segmentation) {
            (IouType::Bbox, _) => {
                object.is_finite = all_finite(&bbox);
                warnings.add(Warning::MissingBox, geometry.bbox.is_none().into());
                warnings.add(Warning::NegativeBox, (bbox[2] < 0.0 || bbox[3] < 0.0).into());
            }
            (IouType::Segm, Some(mask)) => {
                // Polygons are filled only where a detection is compared with them. RLE is checked now.
                if mask.size().is_some() {
                    geometry.mask(size)?;
                }
                warnings.add(Warning::BadRing, mask.unusable_rings());
            }
            (IouType::Segm, None) => {
                object.is_finite = all_finite(&bbox);
                object.stand_in = Some(Box::new(box_as_mask(bbox, warnings)));
            }
            (IouType::Keypoints, _) => {
                if geometry.has(IouType::Keypoints) {
                    check_keypoints(&geometry.keypoints, params)?;
                } else {
                    // Whatever its `num_keypoints` says, or any detection near its box would find it.
                    object.ignored = true;
                    warnings.add(Warning::MissingKeypoints, 1);
                }
                let mut labelled = geometry.points().iter().filter(|point| point[2] > 0.0).peekable();
                let has_none = labelled.peek().is_none();
                object.ignored |= annotation.num_keypoints.map_or(has_none, |count| count == 0);
                object.is_finite = if has_none { all_finite(&bbox) } else { labelled.all(|point| all_finite(point)) };
                object.is_finite &= area.is_finite();
            }
        }
        // Infinity would lie outside every size bucket, and so excuse the miss; NaN would lie inside them all.
        if !area.is_finite() {
            object.area = 0.0;
        }
        warnings.add(Warning::NonFiniteTruth, (!object.is_finite).into());
        Ok(object)
    }
}
