//! The anchors and the regions that a step of an R-CNN learns from. Their number is fixed, so one plan serves all.

use onnxfit_data::Rng;
use onnxfit_objects::{BoxCoding, Corners, Fallback, Match, Matcher, Object, balanced_sample};
use onnxfit_tensor::{Tensor, TensorType};

use super::pass::{float_type, index_type};

/// How a head's examples are drawn from each image.
#[derive(Clone, Copy)]
pub struct Sampler {
    matcher: Matcher,
    pub count: usize,
    most_positives: usize,
}

impl Sampler {
    pub const ANCHORS: Self = Self {
        matcher: Matcher { low: 0.3, high: 0.7, fallback: Fallback::LowQuality },
        count: 256,
        most_positives: 128,
    };

    pub fn regions(count: usize) -> Self {
        Self { matcher: Matcher { low: 0.5, high: 0.5, fallback: Fallback::None }, count, most_positives: count / 4 }
    }

    pub fn draw(self, image: usize, boxes: &[Corners], objects: &[Object], rng: &mut Rng) -> Vec<Example> {
        let matches: Vec<Match> = self.matcher.apply(boxes, objects);
        let drawn = balanced_sample(&matches, self.count, self.most_positives, &mut |bound| rng.below(bound));
        let example = |at: usize| Example { image, at, corners: boxes[at], object: matches[at].object() };
        drawn.into_iter().map(example).collect()
    }
}

/// The sizes of a step's samples, for each image.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The regions that the box head learns from.
    pub regions: usize,
    /// The positive ones that the mask head does. The images of a batch share these.
    pub masks: usize,
}

impl Budget {
    /// The heads take most of a step's time, and images with few objects have little to teach them.
    pub fn for_objects(per_image: f64) -> Self {
        let scaled = |factor: f64| (factor * per_image).ceil() as usize;
        Self {
            regions: scaled(2.0).next_power_of_two().clamp(128, 512),
            masks: scaled(3.0).next_multiple_of(4).clamp(8, 16),
        }
    }

    /// The most proposals that regions are drawn from. torchvision's are 2,000 for its 512.
    pub fn proposals(self) -> usize {
        self.regions * 2000 / 512
    }
}

/// An anchor or a region that was drawn.
#[derive(Clone, Copy)]
pub struct Example {
    pub image: usize,
    /// Its position among its image's boxes.
    pub at: usize,
    pub corners: Corners,
    /// The position of its object among the image's.
    pub object: Option<usize>,
}

/// Repeats examples up to `count`, so that a BatchNorm in a head sees only real ones. The repeats have no weight.
pub fn filled(examples: &[Example], count: usize) -> impl Iterator<Item = &Example> {
    examples.iter().cycle().take(count)
}

/// The types of what [`targets`] gives.
pub fn target_types(count: usize) -> [TensorType; 4] {
    [index_type(&[count]), float_type(&[count]), float_type(&[count, 4]), float_type(&[count, 1])]
}

/// For `count` rows: the label, the weight of its term, the box in the head's coding, and the weight of that term. Both
/// weights make a mean over the examples, times the number of images.
pub fn targets(examples: &[Example], count: usize, objects: &[Vec<Object>], coding: BoxCoding) -> [Tensor; 4] {
    let weight = objects.len() as f32 / examples.len().max(1) as f32;
    let (mut labels, mut coded) = (vec![0; count], vec![[0.0; 4]; count]);
    let [mut weights, mut box_weights] = [(); 2].map(|()| vec![0.0; count]);
    for (row, example) in examples.iter().enumerate() {
        weights[row] = weight;
        if let Some(object) = example.object.map(|at| &objects[example.image][at]) {
            (labels[row], box_weights[row]) = (object.class as i64, weight);
            coded[row] = coding.encode(example.corners, object.corners);
        }
    }
    [
        Tensor::vector(labels),
        Tensor::vector(weights),
        Tensor::vector(coded.into_flattened()),
        Tensor::vector(box_weights),
    ]
}
