//! Whether flipping a data set's images leaves their targets as they are.
//!
//! If it does, an image is as likely as its flipped twin, whatever its target. The difference between the two then has
//! a random sign, and says nothing about the target. That is tested on coarse pixels, and on histograms of oriented
//! gradients, which see a shape wherever it lies. No model is needed.

use std::collections::BTreeSet;

use super::{Channels, ImagePipeline, Layout, Resize};
use crate::{BOXES, Batch, Encoding, IGNORED, IMAGE, Loader, LoaderOptions, Part, Result, Target};

/// Each image or box is looked at in this size.
const SIDE: usize = 64;
const MAX_IMAGES: usize = 384;
const MAX_REGIONS: usize = 512;
/// So that crowded images do not fill the whole sample.
const MAX_BOXES_PER_IMAGE: usize = 8;
const MAX_TARGET_COLUMNS: usize = 64;
/// The z-score from which a flip counts as telling on the target. Many targets are tested, and the tails are heavy.
const TELLING: f32 = 4.5;
/// Boxes are often drawn a little to one side, which shows in so many. A flip must also change this much of them.
const LEAST_EFFECT_ON_BOXES: f64 = 0.03;
/// A box is looked at with this part of its size around it, so that its edges are seen whole.
const MARGIN: f32 = 0.1;
/// Most things have a top, so it takes this many samples, all with a z-score below this, to say that these have none.
const NO_TOP: (usize, f32) = (96, 2.5);

/// The flips that leave targets as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symmetry {
    /// Left to right. It is assumed unless the data speaks against it.
    pub horizontal: bool,
    /// Top to bottom. It is assumed only if the images show no top at all, as those from a microscope do.
    pub vertical: bool,
}

impl Symmetry {
    /// Measures it on the first batches that `order` gives. Boxes are looked at in the size of the model's `input`.
    pub fn of(part: &Part, target: &Target, input: &ImagePipeline, order: LoaderOptions) -> Result<Self> {
        let has_boxes = matches!(target, Target::Objects(_));
        let [height, width] = if has_boxes { [input.height, input.width] } else { [SIDE; 2] };
        let mut pipeline = ImagePipeline::new(height, width, Channels::Rgb);
        (pipeline.resize, pipeline.layout) = (Resize::Stretch, Layout::Nhwc);
        let mut loader = Loader::new(part.reader(&Encoding::new(target.clone()).images(pipeline))?, order)?;
        let (mut sample, mut images) = (Sample::default(), 0);
        sample.least_effect = if has_boxes { LEAST_EFFECT_ON_BOXES } else { 0.0 };
        while images < MAX_IMAGES && sample.targets.len() < MAX_REGIONS {
            let Some(batch) = loader.next_batch()? else { break };
            images += batch.len();
            sample.add(&batch, [width, height])?;
        }
        Ok(sample.symmetry())
    }
}

#[derive(Default)]
struct Sample {
    /// For each axis and each region, what a flip changes in each of its descriptors.
    changes: [Vec<[Vec<f32>; 4]>; 2],
    targets: Vec<Vec<f32>>,
    has_class_indices: bool,
    least_effect: f64,
}

impl Sample {
    fn add(&mut self, batch: &Batch, size: [usize; 2]) -> Result<()> {
        let Some((images, targets)) = batch.get(IMAGE).zip(batch.target()) else { return Ok(()) };
        let (boxes, each) = (batch.get(BOXES).map(|boxes| boxes.to_vec::<f32>()), targets.count() / batch.len());
        self.has_class_indices = boxes.is_some() || (each == 1 && targets.dtype().is_integer());
        let (images, targets) = (images.values::<f32>()?.as_chunks::<3>().0, targets.to_vec::<f32>());
        for (index, (image, target)) in images.chunks(size[0] * size[1]).zip(targets.chunks(each.max(1))).enumerate() {
            let Some(boxes) = &boxes else {
                self.push(image.to_vec(), target.to_vec());
                continue;
            };
            let objects = boxes.as_chunks::<4>().0[index * each..].iter().zip(target);
            let objects = Vec::from_iter(objects.filter(|(_, class)| **class != IGNORED as f32));
            for (corners, class) in objects.iter().step_by(objects.len().div_ceil(MAX_BOXES_PER_IMAGE).max(1)) {
                self.push(cut_out(image, size, corners), vec![**class]);
            }
        }
        Ok(())
    }

    fn push(&mut self, region: Vec<[f32; 3]>, target: Vec<f32>) {
        let own = descriptors(&region);
        for (axis, changes) in self.changes.iter_mut().enumerate() {
            // The side is a power of two, so flipping an axis inverts its bits in the index.
            let bits = (SIDE - 1) * [1, SIDE][axis];
            let twin = descriptors(&Vec::from_iter((0..region.len()).map(|at| region[at ^ bits])));
            changes.push(std::array::from_fn(|kind| direction(&own[kind], &twin[kind])));
        }
        self.targets.push(target);
    }

    /// A centred column for each class, or for each number of the target.
    fn columns(&self) -> Vec<Vec<f32>> {
        let column = |value: &dyn Fn(&[f32]) -> f32| {
            let mean = self.targets.iter().map(|target| value(target)).sum::<f32>() / self.targets.len() as f32;
            Vec::from_iter(self.targets.iter().map(|target| value(target) - mean))
        };
        if self.has_class_indices {
            let classes = BTreeSet::from_iter(self.targets.iter().map(|target| target[0] as i64));
            return classes.into_iter().map(|class| column(&|target| f32::from(target[0] as i64 == class))).collect();
        }
        let width = self.targets.iter().map(Vec::len).min().unwrap_or(0);
        (0..width).step_by(width.div_ceil(MAX_TARGET_COLUMNS).max(1)).map(|at| column(&|target| target[at])).collect()
    }

    fn symmetry(&self) -> Symmetry {
        let (columns, count) = (self.columns(), self.targets.len());
        let pairs = Vec::from_iter((0..count).flat_map(|i| (0..i).map(move |j| (i, j))));
        let products = |column: &[f32]| Vec::from_iter(pairs.iter().map(|&(i, j)| column[i] * column[j]));
        let agreements = self.changes.each_ref().map(|changes| {
            [0, 1, 2, 3]
                .map(|kind| Vec::from_iter(pairs.iter().map(|&(i, j)| dot(&changes[i][kind], &changes[j][kind]))))
        });
        let score = |axis: usize, weights: &[f32]| {
            agreements[axis]
                .iter()
                .map(|agreements| z_score(agreements, weights, self.least_effect))
                .fold(0.0, f32::max)
        };
        // Classes with too few samples to be tested alone still show in the sum over all.
        let (mut pooled, mut scores) = (vec![0.0; pairs.len()], [0.0f32; 2]);
        for weights in columns.iter().map(|column| products(column)) {
            pooled.iter_mut().zip(&weights).for_each(|(sum, weight)| *sum += weight);
            scores = [0, 1].map(|axis| scores[axis].max(score(axis, &weights)));
        }
        let [horizontal, vertical] = [0, 1].map(|axis| scores[axis].max(score(axis, &pooled)));
        let top = score(1, &vec![1.0; pairs.len()]);
        Symmetry {
            horizontal: horizontal < TELLING,
            vertical: horizontal.max(vertical) < TELLING && count >= NO_TOP.0 && top < NO_TOP.1,
        }
    }
}

/// The weighted sum over pairs, in units of its spread under random signs, or 0 unless its mean passes `least`.
fn z_score(agreements: &[f32], weights: &[f32], least: f64) -> f32 {
    let terms = agreements.iter().zip(weights).map(|(&agreement, &weight)| f64::from(agreement) * f64::from(weight));
    let (sum, squares) = terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
    let is_large = sum > least * weights.iter().map(|weight| f64::from(weight.abs())).sum::<f64>();
    if is_large { (sum / squares.sqrt()) as f32 } else { 0.0 }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// The difference, at a length of 1 if it is large beside the descriptor. One that is only rounding becomes 0.
fn direction(own: &[f32], twin: &[f32]) -> Vec<f32> {
    let difference = Vec::from_iter(own.iter().zip(twin).map(|(own, twin)| own - twin));
    let (length, size) = (dot(&difference, &difference).sqrt(), dot(own, own).sqrt());
    let factor = if length > 1e-3 * size { length.max(size / 2.0).recip() } else { 0.0 };
    difference.into_iter().map(|value| value * factor).collect()
}

/// A box of an image, by its nearest pixels.
fn cut_out(image: &[[f32; 3]], size: [usize; 2], corners: &[f32; 4]) -> Vec<[f32; 3]> {
    let place = |axis: usize, step: usize| {
        let share = (step as f32 + 0.5) / SIDE as f32 * (1.0 + 2.0 * MARGIN) - MARGIN;
        ((corners[axis] + share * (corners[axis + 2] - corners[axis])) as usize).min(size[axis] - 1)
    };
    (0..SIDE * SIDE).map(|at| image[place(1, at / SIDE) * size[0] + place(0, at % SIDE)]).collect()
}

/// Colours on a grid of 8x8, and gradients in eight directions on grids of 4x4, 2x2 and 1x1.
fn descriptors(region: &[[f32; 3]]) -> [Vec<f32>; 4] {
    let cell = |x: usize, y: usize, cells: usize| y * cells / SIDE * cells + x * cells / SIDE;
    let gray = Vec::from_iter(region.iter().map(|[red, green, blue]| red + green + blue));
    let (mut colours, mut gradients) =
        (vec![[0.0; 3]; 64], [4, 2, 1].map(|cells| (cells, vec![0.0; cells * cells * 8])));
    for (x, y) in (1..SIDE - 1).flat_map(|y| (1..SIDE - 1).map(move |x| (x, y))) {
        let at = y * SIDE + x;
        colours[cell(x, y, 8)].iter_mut().zip(region[at]).for_each(|(sum, level)| *sum += level);
        let (dx, dy) = (gray[at + 1] - gray[at - 1], gray[at + SIDE] - gray[at - SIDE]);
        // A gradient is the sum of a step along an axis and one along a diagonal.
        let (diagonal, straight) = (dx.abs().min(dy.abs()), (dx.abs() - dy.abs()).abs());
        let along_axis = if dx.abs() > dy.abs() { usize::from(dx < 0.0) } else { 2 + usize::from(dy < 0.0) };
        let along_diagonal = 4 + usize::from(dx < 0.0) + 2 * usize::from(dy < 0.0);
        for (cells, histograms) in &mut gradients {
            histograms[cell(x, y, *cells) * 8 + along_axis] += straight;
            histograms[cell(x, y, *cells) * 8 + along_diagonal] += diagonal * std::f32::consts::SQRT_2;
        }
    }
    let [fine, middle, coarse] = gradients.map(|(_, histograms)| histograms);
    [colours.concat(), fine, middle, coarse]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rng;

    /// From a place in the image to one in a triangle that points to the right.
    type Turn = fn(f64, f64) -> (f64, f64);

    /// A small triangle anywhere on noise, turned as `points` says for its class.
    fn measured(points: impl Fn(usize, &mut Rng) -> Turn) -> Symmetry {
        let (mut sample, mut rng) = (Sample { has_class_indices: true, ..Sample::default() }, Rng::keyed(&[1]));
        for class in (0..120).map(|number| number % 3) {
            let (turn, [x, y]) = (points(class, &mut rng), [(); 2].map(|()| rng.uniform(10.0, 53.0)));
            let pixel = |at: usize| {
                let (along, across) = turn((at % SIDE) as f64 - x, (at / SIDE) as f64 - y);
                [f32::from(along > -9.0 && 2.0 * across.abs() < 9.0 - along) + rng.uniform(0.0, 0.1) as f32; 3]
            };
            sample.push((0..SIDE * SIDE).map(pixel).collect(), vec![class as f32]);
        }
        sample.symmetry()
    }

    #[test]
    fn a_flip_is_safe_unless_it_tells_the_class() {
        let ways: [Turn; 4] = [|x, y| (x, y), |x, y| (-x, y), |x, y| (y, x), |x, y| (-y, x)];
        assert_eq!(measured(|_, rng| ways[rng.below(4)]), Symmetry { horizontal: true, vertical: true });
        assert_eq!(measured(|class, _| ways[class]), Symmetry { horizontal: false, vertical: false });
        assert_eq!(measured(|_, _| ways[2]), Symmetry { horizontal: true, vertical: false });
        assert_eq!(measured(|class, _| ways[2 + class % 2]), Symmetry { horizontal: true, vertical: false });
    }
}
