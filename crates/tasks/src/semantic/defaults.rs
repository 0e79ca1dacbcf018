//! What a run on masks chooses for itself. Nothing here depends on the machine.

use onnxfit_data::dense::PixelCount;
use onnxfit_data::{ImagePipeline, Scaled};
use onnxfit_train::Schedule;

use crate::augmentation::{Augmentation, Transform, Transforms};
use crate::defaults::{Choices, Facts, Length};
use crate::{ClassWeights, Network};

/// Each image holds many examples.
pub(super) const BATCH_SIZE: usize = 8;
const PATCH_SIDE: usize = 256;
/// A class is rare if the commonest has more than this many times its pixels.
const RARITY: u64 = 8;
/// So many times in a run that has many epochs.
const EVALUATIONS: u64 = 5;

/// Their mean over the pixels is 1. There are none if every pixel counts the same.
pub(super) fn class_weights(choice: ClassWeights, counts: &[PixelCount]) -> Vec<f32> {
    let present = || counts.iter().map(|count| count.all).filter(|&count| count > 0);
    let pixels = present().sum::<u64>() as f64;
    let weight: fn(f64) -> f64 = match choice {
        ClassWeights::Balanced => |share| if share > 0.0 { share.recip() } else { 0.0 },
        // ENet's weights, with a bound that keeps rare classes from spilling over their edges.
        ClassWeights::Auto if present().min().map(|least| least * RARITY) < present().max() => {
            |share| (1.1 + share).ln().recip()
        }
        _ => return Vec::new(),
    };
    let mean: f64 = present().map(|count| count as f64 / pixels).map(|share| share * weight(share)).sum();
    counts.iter().map(|count| (weight(count.all as f64 / pixels) / mean) as f32).collect()
}

/// Whether an image is worth cutting into patches, of which a step sees more for the same work.
pub(super) fn is_large(pipeline: &ImagePipeline) -> bool {
    2 * pipeline.height * pipeline.width > 3 * PATCH_SIDE * PATCH_SIDE
}

/// The pipeline that cuts patches out of what `whole` gives, at about its scale.
pub(super) fn patches(mut whole: ImagePipeline) -> ImagePipeline {
    let size = [whole.height, whole.width];
    whole.scaled =
        Some(if whole.resize == onnxfit_data::Resize::Stretch { Scaled::Exact(size) } else { Scaled::Within(size) });
    [whole.height, whole.width] = size.map(|side| side.min(PATCH_SIDE));
    (whole.augment.min_crop_area, whole.augment.patches, whole.augment.zoom) = (None, true, 0.25);
    whole
}

/// A flip would confuse a class that keeps to one side, such as the left lung, with its twin.
pub(super) fn transforms(counts: &[PixelCount], takes_patches: bool, is_gray: bool) -> Transforms {
    let spread = |half: fn(&PixelCount) -> u64, least: f64| {
        let mut shares = counts.iter().filter(|count| count.all > 0).map(|count| half(count) as f64 / count.all as f64);
        shares.all(|share| share.min(1.0 - share) >= least)
    };
    let sides = Vec::from_iter(counts.iter().filter(|own| own.all > 0).map(|own| own.left as f64 / own.all as f64));
    let has_twins = sides.iter().any(|&share| share > 0.8) && sides.iter().any(|&share| share < 0.2);
    let is_mirrored = !has_twins && (counts.len() > 2 || spread(|count| count.left, 0.1));
    // Photographs have a top, and gray images are mostly from instruments.
    let has_no_top = is_gray && spread(|count| count.upper, 0.35);
    let flips = [(Transform::Mirror, is_mirrored), (Transform::UpsideDown, is_mirrored && has_no_top)];
    let flips = flips.into_iter().filter_map(|(flip, is_safe)| is_safe.then_some(flip));
    flips.chain([if takes_patches { Transform::Crop } else { Transform::Scale }]).collect()
}

/// The settings in which segmentation differs from other tasks. An epoch of patches sees only `share` of each image.
pub(super) fn choose(network: &Network, share: f64, facts: &Facts, given: &Choices) -> Choices {
    let steps_per_epoch = facts.samples.div_ceil(given.batch_size.unwrap_or(BATCH_SIZE) as u64).max(1);
    let (steps, least, most) = if facts.is_trained { (700, 3, 30.0) } else { (1500, 10, 100.0) };
    let epochs = u64::div_ceil(steps, steps_per_epoch).clamp(least, (most / share) as u64);
    let steps = given.length.unwrap_or(Length::Epochs(epochs)).steps(steps_per_epoch);
    let has_many_epochs = steps / steps_per_epoch > 2 * EVALUATIONS;
    let plain = Choices {
        length: Some(Length::Epochs(epochs)),
        eval_every: has_many_epochs.then(|| (steps / EVALUATIONS).next_multiple_of(steps_per_epoch)),
        ..Choices::default()
    };
    if !given.is_tuned() {
        return plain;
    }
    let backbone = super::decoder::backbone(network.model());
    let nodes = &backbone.as_ref().unwrap_or(network.model()).graph().node;
    let has_batch_norm = nodes.iter().any(|node| node.is("BatchNormalization"));
    Choices {
        augment: Some(Augmentation::Standard),
        lr: backbone.is_some().then_some(match (facts.is_trained, has_batch_norm) {
            (false, _) => 3e-3,
            (true, true) => 6e-4,
            (true, false) => 2e-4,
        }),
        head_lr_factor: (backbone.is_some() && facts.is_trained).then_some(if has_batch_norm { 5.0 } else { 10.0 }),
        // The first gradients are by far the largest, and Adam would remember them through most of a short run.
        clip_norm: Some(1.0),
        schedule: Some(Schedule::Cosine),
        warmup: given.schedule.is_none().then_some((steps / 16).min(500)),
        ..plain
    }
}
