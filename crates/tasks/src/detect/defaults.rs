//! What a run on boxes and masks chooses for itself. Nothing here depends on the machine.

use onnxfit_data::{ObjectSummary, Skeleton};
use onnxfit_train::Schedule;

use super::Form;
use super::backbone::body;
use super::detector::Detector;
use crate::augmentation::{Transform, Transforms};
use crate::defaults::{Choices, Facts, Length};
use crate::{Error, Network, Result};

/// Images for detection are large, and each one holds many examples.
pub(super) const BATCH_SIZE: usize = 8;
/// A run that has many epochs of fewer steps than this is evaluated about that often, and not after each.
const EVALUATION_STEPS: u64 = 25;
const MANY_EPOCHS: u64 = 20;
/// What each class that has objects adds to a run's length.
const STEPS_PER_CLASS: u64 = 10;
const MOST_WARMUP: u64 = 500;

/// A mosaic cuts each image to a quarter, which leaves too little of an object that is over this part of its side.
const LARGE_OBJECT: f64 = 0.3;

/// The random changes that suit these objects.
pub(super) fn transforms(objects: Option<&ObjectSummary>) -> Transforms {
    use Transform::{Colour, Mirror, Mosaic, Scale, UpsideDown};
    let are_small = objects.is_some_and(|objects| objects.box_sizes[1] < LARGE_OBJECT);
    [Scale, Mirror, UpsideDown, Colour].into_iter().chain(are_small.then_some(Mosaic)).collect()
}

/// Those of them that keypoints can follow. Names such as `top_left` make a flip from top to bottom unsafe.
pub(super) fn with_keypoints(usual: Transforms, skeleton: &Skeleton) -> Transforms {
    let upright = usual.without(Transform::UpsideDown);
    if skeleton.has_pairs {
        return upright;
    }
    tracing::info!("images: not mirrored in training, since the data does not say which keypoints a mirror swaps");
    upright.without(Transform::Mirror)
}

/// The settings in which detection differs from other tasks, for data in which so many `classes` have objects.
pub(super) fn choose(
    network: &Network,
    detector: &Detector,
    classes: usize,
    facts: &Facts,
    given: &Choices,
) -> Result<Choices> {
    if given.label_smoothing.is_some_and(|share| share > 0.0) {
        return Err(Error::input("--label-smoothing does not go with boxes and masks"));
    }
    let form = detector.convention.form;
    let steps_per_epoch = (facts.samples / given.batch_size.unwrap_or(BATCH_SIZE) as u64).max(1);
    let length = given.length.unwrap_or_else(|| {
        let (steps, least) = match (facts.is_trained && !form.has_queries(), &detector.skeleton) {
            (true, None) => (850, 5),
            // Points are learnt more slowly than boxes.
            (true, Some(_)) => (1300, 5),
            (false, _) => (1500, 15),
        };
        Length::Epochs((steps + STEPS_PER_CLASS * classes as u64).div_ceil(steps_per_epoch).max(least))
    });
    let steps = length.steps(steps_per_epoch);
    let has_short_epochs = steps_per_epoch < EVALUATION_STEPS && steps / steps_per_epoch > MANY_EPOCHS;
    let eval_every = has_short_epochs.then(|| EVALUATION_STEPS.next_multiple_of(steps_per_epoch));
    let plain = Choices { length: Some(length), eval_every, ..Choices::default() };
    if !given.is_tuned() {
        return Ok(plain);
    }
    let has_batch_norm = body(network.model())?.graph().node.iter().any(|node| node.is("BatchNormalization"));
    Ok(Choices {
        lr: Some(match form {
            Form::Detr => 1e-4,
            Form::RtDetr if has_batch_norm => 3e-4,
            Form::RtDetr => 1e-4,
            _ if !facts.is_trained => 2e-3,
            _ if has_batch_norm => 1e-3,
            _ => 3e-4,
        }),
        // A transformer needs a low rate, at which a new class layer would take thousands of steps to tell rare classes.
        head_lr_factor: Some(match form {
            Form::Detr => 30.0,
            Form::RtDetr => 10.0,
            Form::Pyramid if facts.is_trained => 3.0,
            _ => 1.0,
        }),
        // The first gradients are by far the largest, and Adam would remember them through most of a short run.
        clip_norm: Some(1.0),
        weight_decay: (form == Form::Pyramid).then_some(0.05),
        schedule: Some(Schedule::Cosine),
        warmup: given.schedule.is_none().then(|| (steps / 16).min(MOST_WARMUP)),
        ..plain
    })
}
