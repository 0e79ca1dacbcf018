//! Task-aligned assignment as Ultralytics does it, from YOLOv8 on.

use crate::{Corners, Grid, Object, Positive, Prototypes, complete_iou, sigmoid};

/// How many cells an object asks for. A one-to-one head asks for fewer, and then keeps only the best.
const ONE_TO_MANY: usize = 10;
const ONE_TO_ONE: usize = 7;
const OVERLAP_POWER: i32 = 6;
const EPSILON: f32 = 1e-9;
/// With keypoints, a level learns the objects whose side is from the first to the second of these, in cells.
const LEVEL_RANGE: (f32, f32) = (2.0, 12.0);
/// The part of its box that an object is taken to cover.
const COVERED: f32 = 0.53;

/// How well a cell's prediction fits an object.
#[derive(Clone, Copy, Debug)]
pub enum Overlap<'a> {
    /// The complete IoU of the boxes.
    Boxes,
    /// The object keypoint similarity, as in YOLO26's pose models.
    Keypoints {
        /// For each cell and point, its x and y and perhaps a score.
        predicted: &'a [f32],
        /// For each object and point, its x and y and whether it is labelled.
        truth: &'a [[f32; 3]],
        /// The spread of each point.
        sigmas: &'a [f64],
    },
    /// The mean of the IoUs of the boxes and of the masks, as in YOLO26's segment models.
    Masks {
        /// The image's prototypes.
        prototypes: Prototypes<'a>,
        /// For each cell, their weights.
        coefficients: &'a [f32],
        /// For each object, the covered part of each cell, of 255.
        truth: &'a [u8],
        /// The height and width of those masks.
        size: [usize; 2],
    },
}

#[derive(Clone, Copy)]
struct Candidate {
    cell: usize,
    object: usize,
    overlap: f32,
    merit: f32,
}

fn best_first(candidates: &mut [Candidate]) {
    candidates.sort_by(|a, b| b.merit.total_cmp(&a.merit));
}

/// The cells that learn each object of one image. Each cell has a box, and a row of `logits` over the classes. A
/// positive's share is its quality.
pub fn assign_as_yolo(
    grid: &Grid,
    (logits, boxes): (&[f32], &[Corners]),
    objects: &[Object],
    overlap: Overlap<'_>,
    is_one_to_one: bool,
) -> Vec<Positive> {
    let (classes, cells) = (logits.len() / boxes.len().max(1), Vec::from_iter(grid.cells()));
    let asked = if is_one_to_one { ONE_TO_ONE } else { ONE_TO_MANY };
    // For each cell: how many objects ask for it, the last of those, and the object that it overlaps most.
    let mut claims = vec![(0, None::<Candidate>, None::<Candidate>); boxes.len()];
    for (object, &Object { class, corners }) in objects.iter().enumerate() {
        let candidate = |cell: usize, overlap: f32| {
            let merit = sigmoid(logits[cell * classes + class]).sqrt() * overlap.powi(OVERLAP_POWER);
            Candidate { cell, object, overlap, merit }
        };
        let mut inside = grid.cells_strictly_in(corners);
        if matches!(overlap, Overlap::Keypoints { .. }) {
            keep_suitable_levels(&mut inside, &cells, corners);
        }
        let by_box = |cell: usize| candidate(cell, complete_iou(corners, boxes[cell]).max(0.0));
        let mut candidates = Vec::from_iter(inside.into_iter().map(by_box));
        match overlap {
            Overlap::Boxes => {}
            Overlap::Keypoints { predicted, truth, sigmas } => {
                let (each, truth) = (predicted.len() / boxes.len(), &truth[object * sigmas.len()..][..sigmas.len()]);
                for one in &mut candidates {
                    let similarity = similarity(&predicted[one.cell * each..][..each], truth, sigmas, corners);
                    *one = candidate(one.cell, similarity.unwrap_or(one.overlap));
                }
            }
            Overlap::Masks { prototypes, coefficients, truth, size } => {
                let each = coefficients.len() / boxes.len();
                let truth = binary(&truth[object * size[0] * size[1]..], size, prototypes.size);
                best_first(&mut candidates);
                for (rank, one) in candidates.iter_mut().enumerate() {
                    let of_masks =
                        || mask_iou(prototypes, &coefficients[one.cell * each..][..each], boxes[one.cell], &truth);
                    let of_masks = if rank < 3 * asked { of_masks() } else { 0.0 };
                    *one = candidate(one.cell, one.overlap.midpoint(of_masks));
                }
            }
        }
        best_first(&mut candidates);
        for (rank, &one) in candidates.iter().enumerate() {
            let (count, last, nearest) = &mut claims[one.cell];
            if rank < asked && one.merit > 0.0 {
                (*count, *last) = (*count + 1, Some(one));
            }
            if nearest.is_none_or(|nearest| one.overlap > nearest.overlap) {
                *nearest = Some(one);
            }
        }
    }

    let mut by_object = vec![Vec::new(); objects.len()];
    for one in claims.into_iter().filter_map(|(count, last, nearest)| if count > 1 { nearest } else { last }) {
        by_object[one.object].push(one);
    }
    let mut positives = Vec::new();
    for mut kept in by_object {
        best_first(&mut kept);
        kept.truncate(if is_one_to_one { 1 } else { usize::MAX });
        let best_overlap = kept.iter().map(|one| one.overlap).fold(0.0, f32::max);
        positives.extend(kept.iter().enumerate().map(|(rank, &Candidate { cell, object, merit, .. })| {
            let quality = merit * best_overlap / (kept[0].merit + EPSILON);
            Positive { cell, object, rank, quality, share: quality }
        }));
    }
    positives
}

/// Leaves out the cells of levels that are too fine or too coarse for a box, unless that is all of them.
fn keep_suitable_levels(inside: &mut Vec<usize>, cells: &[[f32; 3]], [left, top, right, bottom]: Corners) {
    let side = ((right - left) * (bottom - top)).sqrt();
    let suits = |&cell: &usize| {
        let stride = cells[cell][2];
        (side >= LEVEL_RANGE.0 * stride || stride <= cells[0][2])
            && (side <= LEVEL_RANGE.1 * stride || stride >= cells[cells.len() - 1][2])
    };
    if inside.iter().any(suits) {
        inside.retain(suits);
    }
}

/// There is none if no point is labelled.
fn similarity(
    predicted: &[f32],
    truth: &[[f32; 3]],
    sigmas: &[f64],
    [left, top, right, bottom]: Corners,
) -> Option<f32> {
    let area = (right - left) * (bottom - top) * COVERED + EPSILON;
    let (mut sum, mut count) = (0.0, 0u16);
    for ((point, &[x, y, is_labelled]), &sigma) in
        predicted.chunks(predicted.len() / truth.len()).zip(truth).zip(sigmas)
    {
        if is_labelled > 0.0 {
            let distance = (point[0] - x).powi(2) + (point[1] - y).powi(2);
            sum += (-distance / ((2.0 * sigma as f32).powi(2) * area * 2.0)).exp();
            count += 1;
        }
    }
    // The maximum turns NaN into 0.
    (count > 0).then(|| (sum / f32::from(count)).max(0.0))
}

/// A mask of size `from` in the size `to`, with its area.
fn binary(coverage: &[u8], from: [usize; 2], to: [usize; 2]) -> (Vec<bool>, usize) {
    let nearest = |at: usize| coverage[at / to[1] * from[0] / to[0] * from[1] + at % to[1] * from[1] / to[1]] > 127;
    let mask = Vec::from_iter((0..to[0] * to[1]).map(nearest));
    let area = mask.iter().filter(|&&is_covered| is_covered).count();
    (mask, area)
}

fn mask_iou(prototypes: Prototypes<'_>, coefficients: &[f32], corners: Corners, truth: &(Vec<bool>, usize)) -> f32 {
    let Prototypes { values, size, input } = prototypes;
    let [rows, columns] = [0, 1].map(|axis| yolo_crop(corners[1 - axis], corners[3 - axis], size[axis], input[axis]));
    let (mut logits, mut own, mut shared) = (vec![0.0; columns.len()], 0, 0);
    for row in rows.filter(|_| !columns.is_empty()) {
        let span = row * size[1] + columns.start..row * size[1] + columns.end;
        logits.fill(0.0);
        for (map, coefficient) in values.chunks(size[0] * size[1]).zip(coefficients) {
            logits.iter_mut().zip(&map[span.clone()]).for_each(|(sum, term)| *sum += coefficient * term);
        }
        for (_, &is_covered) in logits.iter().zip(&truth.0[span]).filter(|(logit, _)| **logit > 0.0) {
            (own, shared) = (own + 1, shared + usize::from(is_covered));
        }
    }
    shared as f32 / (own + truth.1 - shared).max(1) as f32
}

/// The part of a prototype's axis of `length` that Ultralytics keeps for a box from `low` to `high` of the `input`'s.
pub fn yolo_crop(low: f32, high: f32, length: usize, input: usize) -> std::ops::Range<usize> {
    let [low, high] = [low, high].map(|edge| ((edge * (length as f32 / input as f32)).ceil() as usize).min(length));
    low..high
}
