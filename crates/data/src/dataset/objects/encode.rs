//! Moves an image's boxes, masks and keypoints to where the image went, and pads them into a batch.

use onnxfit_coco::{Annotation, MaskError, Rle, Size};
use onnxfit_tensor::Tensor;

use super::skeleton::Twins;
use super::{Scene, Scenes, Skeleton};
use crate::dataset::target::TargetEncoder;
use crate::limits::check_sample_bytes;
use crate::{Error, IGNORED, ImagePipeline, NamedTensors, Placement, Result, TARGET, Target};

/// The name of the `float32` tensor `[samples, objects, 4]` of x1, y1, x2 and y2 in the input's pixels.
pub const BOXES: &str = "target/boxes";

/// The name of the `int64` tensor `[samples]` that says how many of a sample's objects are not padding.
pub const COUNTS: &str = "target/counts";

/// The name of the `uint8` tensor `[samples, objects, rows, columns]`: the covered part of each cell, of 255.
pub const MASKS: &str = "target/masks";

/// The name of the `float32` tensor `[samples, objects, points, 3]`: x and y in the input's pixels, and 1 if the point
/// is labelled and in the input. Otherwise all three are 0.
pub const KEYPOINTS: &str = "target/keypoints";

/// Points at an image's edge are often labelled a little beyond it, by up to this many pixels of the input.
const EDGE: f64 = 1.0;

/// An object that a crop cuts is kept if this part of its box is left, and this many pixels each way.
const LEAST_PART: f64 = 0.2;
const LEAST_SIDE: f64 = 2.0;

/// How objects are put into a batch: class indices under [`TARGET`], padded with [`IGNORED`], beside [`BOXES`],
/// [`COUNTS`] and perhaps [`MASKS`] and [`KEYPOINTS`]. Crowds and `difficult` objects are left out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ObjectTarget {
    classes: Vec<String>,
    mask_stride: Option<usize>,
    keypoints: usize,
    keypoint_names: Vec<String>,
    pad_to: usize,
}

impl ObjectTarget {
    /// Boxes, with each class's place in this list of names.
    pub fn new(classes: Vec<String>) -> Self {
        Self { classes, mask_stride: None, keypoints: 0, keypoint_names: Vec::new(), pad_to: 1 }
    }

    /// Adds masks, in square cells of this many of the input's pixels. An object with no mask fills its box.
    pub fn masks(self, stride: usize) -> Self {
        Self { mask_stride: Some(stride.max(1)), ..self }
    }

    /// Adds keypoints, which must be those of this skeleton. A mirror swaps their left and right.
    pub fn keypoints(self, skeleton: &Skeleton) -> Self {
        Self { keypoints: skeleton.count, keypoint_names: skeleton.names.clone(), ..self }
    }

    /// The pipeline, without flips if these objects' keypoints could not follow them.
    pub(in crate::dataset) fn suited(&self, scenes: &Scenes, pipeline: &ImagePipeline) -> ImagePipeline {
        let mut pipeline = pipeline.clone();
        let augment = &mut pipeline.augment;
        if self.keypoints > 0 && !scenes.skeleton.has_pairs && (augment.flip || augment.flip_vertical) {
            tracing::warn!("images are not mirrored, since the data does not say which keypoints a mirror swaps");
            (augment.flip, augment.flip_vertical) = (false, false);
        }
        pipeline
    }

    /// Refuses keypoints that are not those that are asked for.
    fn check_skeleton(&self, scenes: &Scenes) -> Result<()> {
        let (Skeleton { count, names, .. }, wanted) = (&scenes.skeleton, &self.keypoint_names);
        let Some(first) = scenes.scenes.first().filter(|_| self.keypoints > 0) else { return Ok(()) };
        let is_shuffled = names != wanted && !names.is_empty() && names.iter().all(|name| wanted.contains(name));
        let cause = match () {
            () if *count > 0 && *count != self.keypoints => {
                format!("its objects have {count} keypoints, but the model's have {}", self.keypoints)
            }
            () if is_shuffled => format!("its keypoints are in another order than the model's, {}", wanted.join(", ")),
            () => return scenes.skeleton_fault.clone().map_or(Ok(()), Err),
        };
        Err(first.origin.clone().error(cause))
    }

    fn check_keypoints(&self, scene: &Scene) -> Result<()> {
        scene.keypoint_fault.clone().filter(|_| self.keypoints > 0).map_or(Ok(()), Err)
    }

    /// Rounds the axis of objects up to a multiple of this, so that batches come in few shapes.
    pub fn pad_to(self, multiple: usize) -> Self {
        Self { pad_to: multiple.max(1), ..self }
    }
}

/// COCO's x, y, width and height as two corners.
pub(super) fn corners([x, y, width, height]: [f64; 4]) -> [f64; 4] {
    [x, y, x + width, y + height]
}

/// For each category, its place among `classes`, or why it has none.
pub(super) fn labels(scenes: &Scenes, classes: &[String]) -> Vec<Result<usize, String>> {
    let encoder = TargetEncoder::new(Target::Classes(classes.to_vec()), Vec::new());
    scenes.categories.iter().map(|(name, _)| encoder.class_of(name)).collect()
}

/// The part of a box within another, unless that has no area.
fn clip([x1, y1, x2, y2]: [f64; 4], [left, top, right, bottom]: [f64; 4]) -> Option<[f64; 4]> {
    let clipped = [x1.max(left), y1.max(top), x2.min(right), y2.min(bottom)];
    let has_area = (x2 - x1 + y2 - y1).is_finite() && clipped[2] > clipped[0] && clipped[3] > clipped[1];
    has_area.then_some(clipped)
}

fn area([x1, y1, x2, y2]: [f64; 4]) -> f64 {
    (x2 - x1) * (y2 - y1)
}

/// An object as the model is to find it.
pub(in crate::dataset) struct Placed {
    label: usize,
    corners: [f32; 4],
    mask: Vec<u8>,
    keypoints: Vec<[f32; 3]>,
}

/// The cells of a mask.
#[derive(Clone, Copy)]
struct Grid {
    stride: f64,
    rows: usize,
    columns: usize,
}

impl Grid {
    /// Covers cells with the mask's runs, which go down its columns. Returns the box of what lies in the window.
    fn paint(&self, cells: &mut [f32], mask: &Rle, placement: &Placement, window: [f64; 4]) -> Option<[f64; 4]> {
        let (height, mut extent) = (mask.size().height, None::<[f64; 4]>);
        for &[mut start, end] in mask.spans() {
            while start < end {
                let (column, top) = (start / height, start % height);
                let len = (end - start).min(height - top);
                start += len;
                let run = placement.to_input([column, top, column + 1, top + len].map(f64::from));
                let Some(run) = clip(run, window) else { continue };
                self.cover(cells, run);
                let [x1, y1, x2, y2] = extent.unwrap_or(run);
                extent = Some([x1.min(run[0]), y1.min(run[1]), x2.max(run[2]), y2.max(run[3])]);
            }
        }
        extent
    }

    /// Adds the part of each cell that a rectangle of the input covers.
    fn cover(&self, cells: &mut [f32], rectangle: [f64; 4]) {
        let [x1, y1, x2, y2] = rectangle.map(|value| value / self.stride);
        let overlaps = |from: f64, to: f64, count: usize| {
            let overlap = move |cell: usize| (cell, to.min(cell as f64 + 1.0) - from.max(cell as f64));
            (from as usize..count.min(to as usize + 1)).map(overlap)
        };
        for (column, width) in overlaps(x1, x2, self.columns) {
            for (row, height) in overlaps(y1, y2, self.rows) {
                cells[row * self.columns + column] += (width * height) as f32;
            }
        }
    }
}

pub(in crate::dataset) struct ObjectEncoder {
    labels: Vec<Result<usize, String>>,
    target: ObjectTarget,
    grid: Option<Grid>,
    twins: Vec<Option<Twins>>,
}

impl ObjectEncoder {
    pub fn new(scenes: &Scenes, target: &ObjectTarget, pipeline: &ImagePipeline) -> Self {
        let ImagePipeline { height, width, .. } = *pipeline;
        let grid =
            |stride| Grid { stride: stride as f64, rows: height.div_ceil(stride), columns: width.div_ceil(stride) };
        let (labels, grid) = (labels(scenes, &target.classes), target.mask_stride.map(grid));
        Self { labels, target: target.clone(), grid, twins: scenes.twins.clone() }
    }

    /// Finds what is wrong with any of these scenes, short of decoding their images.
    pub fn check(scenes: &Scenes, mut indices: impl Iterator<Item = usize>, target: &ObjectTarget) -> Result<()> {
        let labels = labels(scenes, &target.classes);
        target.check_skeleton(scenes)?;
        indices.try_for_each(|index| {
            let scene = &scenes.scenes[index];
            target.check_keypoints(scene)?;
            scene.usable()?.iter().try_for_each(|object| {
                labels[object.category].as_ref().map_err(|cause| scene.origin.clone().error(cause))?;
                let is_rle = object.geometry.segmentation.as_ref().is_some_and(|mask| mask.size().is_some());
                if is_rle && target.mask_stride.is_some() {
                    object.geometry.mask(scene.image.size).map_err(|cause| mask_error(scene, object, &cause))?;
                }
                Ok(())
            })
        })
    }

    /// The objects of an image that fills the part `window` of the input.
    pub fn place(&self, scene: &Scene, placement: &Placement, window: [f64; 4]) -> Result<Vec<Placed>> {
        let objects = scene.usable()?;
        self.target.check_keypoints(scene)?;
        if let Some(grid) = self.grid {
            let bytes = objects.len() as u64 * (grid.rows * grid.columns) as u64;
            check_sample_bytes(bytes)
                .map_err(|cause| scene.origin.clone().error(format_args!("its masks: {cause}")))?;
        }
        let mut placed = Vec::with_capacity(objects.len());
        for object in objects {
            let label = self.labels[object.category].clone().map_err(|cause| scene.origin.clone().error(cause))?;
            if !object.crowd {
                placed.extend(
                    self.follow(object, label, placement, window).map_err(|cause| mask_error(scene, object, &cause))?,
                );
            }
        }
        Ok(placed)
    }

    /// The object in the input, unless too little of it is there.
    fn follow(
        &self,
        object: &Annotation,
        label: usize,
        placement: &Placement,
        window: [f64; 4],
    ) -> Result<Option<Placed>, MaskError> {
        let size = Size::new(placement.height as u32, placement.width as u32);
        let Some(bounds) = object.geometry.bounds(Some(size))? else { return Ok(None) };
        let in_image = clip(corners(bounds), [0, 0, size.width, size.height].map(f64::from));
        let Some(whole) = in_image.map(|corners| placement.to_input(corners)) else { return Ok(None) };
        let Some(mut seen) = clip(whole, window) else { return Ok(None) };
        let is_cut = area(seen) < 0.999 * area(whole);

        let mut mask = Vec::new();
        if let Some(grid) = self.grid {
            let mut cells = vec![0.0; grid.rows * grid.columns];
            match object.geometry.mask(Some(size))?.filter(|mask| mask.area() > 0) {
                None => grid.cover(&mut cells, seen),
                // What a crop leaves of a mask may span much less than what it leaves of the box.
                Some(runs) => match grid.paint(&mut cells, &runs, placement, window) {
                    Some(extent) if is_cut => seen = extent,
                    None if is_cut => return Ok(None),
                    _ => {}
                },
            }
            mask = cells.iter().map(|part| (part * 255.0 + 0.5) as u8).collect();
        }
        let corners @ [x1, y1, x2, y2] = seen.map(|value| value as f32);
        let side = f64::from((x2 - x1).min(y2 - y1));
        let is_kept = if is_cut { side >= LEAST_SIDE && area(seen) >= LEAST_PART * area(whole) } else { side > 0.0 };
        Ok(is_kept.then(|| Placed { label, corners, mask, keypoints: self.keypoints(object, placement, window) }))
    }

    fn keypoints(&self, object: &Annotation, placement: &Placement, window: [f64; 4]) -> Vec<[f32; 3]> {
        let Placement { scale, offset, .. } = placement;
        let twins = self.twins.get(object.category).and_then(Option::as_ref).filter(|_| scale[0] * scale[1] < 0.0);
        let point = |number: usize| {
            let source = twins.and_then(|twins| twins.get(number)).unwrap_or(&number);
            let &[x, y, visibility] = object.geometry.keypoints.as_chunks().0.get(*source)?;
            let place = [x * scale[0] + offset[0], y * scale[1] + offset[1]];
            let is_inside = (0..2).all(|axis| (window[axis] - EDGE..=window[axis + 2] + EDGE).contains(&place[axis]));
            (visibility > 0.0 && is_inside).then_some([place[0] as f32, place[1] as f32, 1.0])
        };
        (0..self.target.keypoints).map(|number| point(number).unwrap_or_default()).collect()
    }

    pub fn finish(&self, samples: &[Vec<Placed>]) -> Result<NamedTensors> {
        let most = samples.iter().map(Vec::len).max().unwrap_or(0).max(1).next_multiple_of(self.target.pad_to);
        let slots = || samples.iter().flat_map(|objects| (0..most).map(|slot| objects.get(slot)));
        let labels = slots().map(|object| object.map_or(IGNORED, |object| object.label as i64));
        let boxes = slots().flat_map(|object| object.map_or([0.0; 4], |object| object.corners));
        let mut tensors = vec![
            (TARGET.into(), Tensor::new([samples.len(), most], labels.collect())?),
            (BOXES.into(), Tensor::new([samples.len(), most, 4], boxes.collect())?),
            (COUNTS.into(), Tensor::vector(samples.iter().map(|objects| objects.len() as i64).collect())),
        ];
        if let Some(Grid { rows, columns, .. }) = self.grid {
            let mut masks = vec![0u8; samples.len() * most * rows * columns];
            for (place, object) in masks.chunks_exact_mut(rows * columns).zip(slots()) {
                object.into_iter().for_each(|object| place.copy_from_slice(&object.mask));
            }
            tensors.push((MASKS.into(), Tensor::new([samples.len(), most, rows, columns], masks)?));
        }
        if let count @ 1.. = self.target.keypoints {
            let mut points = vec![[0.0; 3]; samples.len() * most * count];
            for (place, object) in points.chunks_exact_mut(count).zip(slots()) {
                object.into_iter().for_each(|object| place.copy_from_slice(&object.keypoints));
            }
            tensors.push((KEYPOINTS.into(), Tensor::new([samples.len(), most, count, 3], points.into_flattened())?));
        }
        Ok(tensors)
    }
}

fn mask_error(scene: &Scene, object: &Annotation, cause: &MaskError) -> Error {
    let which = object.id.as_ref().map(|id| format!("annotation {id}: ")).unwrap_or_default();
    scene.origin.clone().error(format_args!("{which}{cause}"))
}
