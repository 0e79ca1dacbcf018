//! What a run on boxes and masks chooses for itself. Nothing here depends on the machine.

use glob::Pattern;
use onnxfit_data::{Dataset, Description, ObjectSummary, Target};
use onnxfit_tasks::detect::{Convention, Form, body, stem_weights};
use onnxfit_tasks::{HeadChoice, Network, Objective};
use onnxfit_train::Schedule;

use crate::detection::{self, BATCH_SIZE};
use crate::opening::{Opened, Preprocessing};
use crate::{Error, Result, TrainOptions, images};

/// A run that has many epochs of fewer steps than this is evaluated about that often, and not after each.
const EVALUATION_STEPS: u64 = 25;
const MANY_EPOCHS: u64 = 20;
/// What each class that has objects adds to a run's length.
const STEPS_PER_CLASS: u64 = 10;
const MOST_WARMUP: u64 = 500;

/// The detector to train, its preprocessing and its targets. Chooses the batch size and what is frozen.
pub(super) fn prepare(
    opened: &Opened,
    (data, objects): (&Dataset, &ObjectSummary),
    options: &mut TrainOptions,
    is_trained: bool,
) -> Result<(Objective, Preprocessing, Target)> {
    if options.label_smoothing.is_some_and(|share| share > 0.0) {
        return Err(Error::input("--label-smoothing does not go with boxes and masks"));
    }
    if objects.objects == 0 {
        return Err(Error::input("the data has no objects to learn from; crowds and `difficult` objects do not count"));
    }
    let (head, stored) = (*options.head.get_or_insert_default(), opened.stored.as_ref());
    let request = detection::request(opened, &options.common, head, options.seed.unwrap_or_default())?;
    let pipeline = images::for_objects(&opened.network, stored, &options.common, Some(objects))?;
    let classes = detection::classes(data, (head == HeadChoice::Keep).then(|| data.train()))?;
    let objective = Objective::for_objects(&opened.network, stored, (&classes, objects), &pipeline, &request)?;
    options.common.batch_size.get_or_insert(BATCH_SIZE);
    if is_trained && options.optimizer.is_none() && options.freeze.is_none() {
        let mut stem = stem_weights(&opened.network, &pipeline)?;
        stem.retain(|name| objective.network.model().stored(name).is_some());
        if !stem.is_empty() {
            tracing::info!("frozen: {} tensors of the layers up to stride 4; --unfreeze '*' trains them", stem.len());
            options.freeze = Some(stem.iter().map(|name| Pattern::escape(name)).collect());
        }
    }
    let target = detection::target(&objective.metadata, objects);
    Ok((objective, Preprocessing { image: Some(pipeline), ..Preprocessing::default() }, target))
}

/// Sets the options of the length and the update in which detection differs from other tasks.
pub(super) fn fill(
    options: &mut TrainOptions,
    network: &Network,
    convention: Convention,
    is_trained: bool,
    (data, samples): (&Description, u64),
) -> Result<()> {
    let steps_per_epoch = (samples / options.common.batch_size.unwrap_or(BATCH_SIZE) as u64).max(1);
    if options.epochs.is_none() && options.steps.is_none() {
        let (steps, least) = if is_trained && !convention.form.has_queries() { (400, 5) } else { (1500, 15) };
        let classes = data.target.iter().flat_map(|target| &target.classes).filter(|class| class.count > 0).count();
        let steps = steps + STEPS_PER_CLASS * classes as u64;
        options.epochs = Some(steps.div_ceil(steps_per_epoch).max(least));
    }
    let by_epochs = options.epochs.map(|epochs| epochs.saturating_mul(steps_per_epoch));
    let steps = by_epochs.into_iter().chain(options.steps).min().unwrap_or_default();
    if steps_per_epoch < EVALUATION_STEPS && steps / steps_per_epoch > MANY_EPOCHS {
        options.eval_every.get_or_insert(EVALUATION_STEPS.next_multiple_of(steps_per_epoch));
    }
    // Whoever names an optimizer gets PyTorch's plain loop, with nothing added.
    if options.optimizer.is_some() {
        return Ok(());
    }
    let has_batch_norm = body(network.model())?.graph().node.iter().any(|node| node.is("BatchNormalization"));
    options.lr.get_or_insert(match convention.form {
        Form::Detr => 1e-4,
        Form::RtDetr if has_batch_norm => 3e-4,
        Form::RtDetr => 1e-4,
        _ if !is_trained => 2e-3,
        _ if has_batch_norm => 1e-3,
        _ => 3e-4,
    });
    // A transformer needs a low rate, at which a new class layer would take thousands of steps to tell rare classes.
    options.head_lr_factor.get_or_insert(match convention.form {
        Form::Detr => 30.0,
        Form::RtDetr => 10.0,
        _ => 1.0,
    });
    // The first gradients are by far the largest, and Adam would remember them through most of a short run.
    options.clip_norm.get_or_insert(1.0);
    if options.schedule.is_none() {
        options.schedule = Some(Schedule::Cosine);
        options.warmup.get_or_insert((steps / 16).min(MOST_WARMUP));
    }
    Ok(())
}
