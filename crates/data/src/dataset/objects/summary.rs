//! What a data set's objects are like, and what is wrong with them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use onnxfit_coco::{Annotation, Segmentation};
use serde::Serialize;

use super::{Scenes, Skeleton};
use crate::dataset::summary::sorted_classes;
use crate::{Class, Form, TargetKind, TargetSummary};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    BadSample,
    Unlisted,
    NoLabels,
    LeftOut,
    NoArea,
    Outside,
    SticksOut,
    Fractions,
    Reversed,
    MaskSize,
    NoMask,
    Keypoints,
    OtherShape,
    Rotated,
    Repeated,
    Unlabelled,
    Superseded,
    NoPart,
}

impl Kind {
    fn what(self) -> &'static str {
        match self {
            Self::BadSample => "bad sample(s)",
            Self::Unlisted => "annotation(s) of an image or a category that the file does not list, left out",
            Self::NoLabels => "image(s) with no annotation file, taken to hold no objects",
            Self::LeftOut => "image(s) with no annotation file, left out",
            Self::NoArea => "box(es) with no area, not trained on",
            Self::Outside => "box(es) outside the image, not trained on",
            Self::SticksOut => "box(es) partly outside the image, clipped for training",
            Self::Fractions => "box(es) within the image's first pixel; this format counts in pixels",
            Self::Reversed => "box(es) with their corners the wrong way round, put right",
            Self::MaskSize => "mask(s) of another size than the image, which make bad samples when masks are used",
            Self::NoMask => "object(s) with no mask, which learn their box as one and count as missed in mask AP",
            Self::Keypoints => {
                "annotation(s) with keypoints, which only COCO's and YOLO's forms give in order, left out"
            }
            Self::OtherShape => "line(s), tag(s) or other shape(s) with no area, left out",
            Self::Rotated => "rotated box(es), taken as the upright box around each",
            Self::Repeated => "repeated row(s), taken once",
            Self::Unlabelled => "task(s) that nobody has annotated, left out",
            Self::Superseded => "annotation(s) of a task that has a later one, left out",
            Self::NoPart => "annotated image(s) in no train, val or test part, left out",
        }
    }
}

/// One kind of thing that is wrong with a data set's annotations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// What it is, and what is done about it.
    pub what: String,
    /// How often it occurs, in all splits.
    pub count: u64,
    /// Where it first occurs.
    pub first: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}; the first: {}", self.count, self.what, self.first)
    }
}

#[derive(Default)]
pub(super) struct Faults(BTreeMap<Kind, Fault>);

impl Faults {
    pub fn add(&mut self, kind: Kind, place: impl fmt::Display) {
        self.add_many(kind, 1, place);
    }

    pub fn add_many(&mut self, kind: Kind, count: u64, place: impl fmt::Display) {
        if count > 0 {
            let first = || Fault { what: kind.what().into(), count: 0, first: place.to_string() };
            self.0.entry(kind).or_insert_with(first).count += count;
        }
    }
}

/// The objects of the training part and of the part that stands for validation.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ObjectSummary {
    /// The number of objects, without crowds.
    pub objects: u64,
    /// The most objects in one image.
    pub most_in_an_image: usize,
    /// The number of images with no objects.
    pub empty_images: u64,
    /// The number of crowds and `difficult` objects, which are neither trained on nor counted as missed.
    pub crowds: u64,
    /// Whether most objects have a mask that is more than their box.
    pub has_masks: bool,
    /// Whether some objects have keypoints.
    #[doc(hidden)]
    pub has_keypoints: bool,
    /// The keypoints of the training part, if it has any that can be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skeleton: Option<Skeleton>,
    /// The images' median height and width.
    pub image_size: [usize; 2],
    /// The images' width over their height: the 5th, 50th and 95th percentile.
    pub aspect_ratios: [f64; 3],
    /// The square root of a box's area over its image's longer side: the 5th, 50th and 95th percentile.
    pub box_sizes: [f64; 3],
    /// What is wrong.
    pub faults: Vec<Fault>,
}

fn percentiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_unstable_by(f64::total_cmp);
    [5, 50, 95].map(|percent| values.get(values.len() * percent / 100).copied().unwrap_or_default())
}

/// Converters give objects that have only a box its outline as a polygon.
fn has_mask(object: &Annotation) -> bool {
    let is_upright_rectangle = |ring: &[f64]| {
        let points = ring.as_chunks::<2>().0;
        let mut sides = points.iter().zip(points.iter().cycle().skip(1));
        points.len() <= 5 && sides.all(|(from, to)| from[0] == to[0] || from[1] == to[1])
    };
    match &object.geometry.segmentation {
        Some(Segmentation::Polygons(rings)) => rings.len() > 1 || !rings.iter().all(|ring| is_upright_rectangle(ring)),
        mask => mask.is_some(),
    }
}

impl ObjectSummary {
    pub(super) fn new(parts: &[&Scenes], mut faults: Faults) -> Self {
        let mut bare = Vec::new();
        let (mut heights, mut widths, mut box_sizes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut objects, mut crowds, mut masks, mut most_in_an_image, mut empty_images) = (0, 0, 0, 0, 0);
        for scene in parts.iter().flat_map(|part| &part.scenes) {
            let (Ok(all), Some(size)) = (scene.usable(), scene.image.size) else { continue };
            heights.push(f64::from(size.height));
            widths.push(f64::from(size.width));
            let single: Vec<_> = all.iter().filter(|object| !object.crowd).collect();
            objects += single.len() as u64;
            crowds += (all.len() - single.len()) as u64;
            masks += single.iter().filter(|object| has_mask(object)).count() as u64;
            bare.extend(single.iter().filter(|object| object.geometry.segmentation.is_none()).map(|_| &scene.origin));
            most_in_an_image = single.len().max(most_in_an_image);
            empty_images += u64::from(single.is_empty());
            let boxes = single.iter().filter_map(|object| object.geometry.bounds(Some(size)).ok()?);
            let sides = boxes.map(|[_, _, width, height]| (width * height).sqrt()).filter(|side| side.is_normal());
            box_sizes.extend(sides.map(|side| side / f64::from(size.height.max(size.width))));
        }
        let has_masks = 2 * masks > objects;
        bare.into_iter().filter(|_| has_masks).for_each(|origin| faults.add(Kind::NoMask, origin));
        let skeleton = parts.first().filter(|part| part.has_keypoints()).map(|part| part.skeleton.clone());
        Self {
            objects,
            most_in_an_image,
            empty_images,
            crowds,
            has_masks,
            has_keypoints: skeleton.is_some() || faults.0.contains_key(&Kind::Keypoints),
            skeleton,
            aspect_ratios: percentiles(widths.iter().zip(&heights).map(|(width, height)| width / height).collect()),
            image_size: [heights, widths].map(|sides| percentiles(sides)[1] as usize),
            box_sizes: percentiles(box_sizes),
            faults: faults.0.into_values().collect(),
        }
    }
}

impl fmt::Display for ObjectSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.has_masks { "boxes and masks" } else { "boxes" };
        write!(f, "objects: {} {kind}, at most {} in an image", self.objects, self.most_in_an_image)?;
        for (count, what) in [(self.empty_images, "image(s) have none"), (self.crowds, "more are crowds or difficult")]
        {
            if count > 0 {
                write!(f, "; {count} {what}")?;
            }
        }
        let ([height, width], [small, median, large]) = (self.image_size, self.box_sizes.map(|size| 100.0 * size));
        write!(f, "\nsizes:   the median image is {height}x{width}; the median box spans {median:.1}% of its image, ")?;
        write!(f, "and nine in ten span {small:.1}% to {large:.1}%")?;
        if let Some(Skeleton { count, has_pairs, .. }) = self.skeleton {
            let pairs = if has_pairs { "known" } else { "unknown, so images are not mirrored" };
            write!(f, "\npoints:  {count} keypoints for each object; their left and right pairs are {pairs}")?;
        }
        self.faults.iter().try_for_each(|fault| write!(f, "\nfault:   {fault}"))
    }
}

/// The classes of all parts, with their numbers of objects.
pub(super) fn classes(parts: &[&Scenes], form: Form) -> TargetSummary {
    let (mut classes, mut positions) = (Vec::<Class>::new(), HashMap::new());
    for part in parts {
        for ((name, _), count) in part.categories.iter().zip(part.counts()) {
            let position = *positions.entry(name).or_insert(classes.len());
            match classes.get_mut(position) {
                Some(class) => class.count += count,
                None => classes.push(Class { name: name.clone(), count }),
            }
        }
    }
    if !matches!(form, Form::Coco | Form::Yolo) {
        classes = sorted_classes(classes.into_iter().map(|class| (class.name, class.count)).collect());
    }
    TargetSummary {
        label_separator: None,
        mask: None,
        doubt: None,
        first_fault: None,
        name: "objects".into(),
        kind: TargetKind::Objects,
        shape: Vec::new(),
        classes,
        range: None,
        moments: None,
        one_hot: false,
        bad: parts.iter().flat_map(|part| &part.scenes).filter(|scene| scene.usable().is_err()).count() as u64,
    }
}
