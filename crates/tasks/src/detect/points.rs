//! Fitting a detector's keypoint layers to a data set's skeleton.

use onnxfit_data::{Rng, Skeleton};
use onnxfit_onnx::Model;

use super::classes::renew_layers;
use super::dense::{Dense, KeypointMaps};
use super::{Form, yolo};
use crate::shared::ultralytics;
use crate::{HeadChoice, Job, Metadata, Result};

/// The key of the skeleton in a saved model's criterion.
const KEY: &str = "keypoints";

pub(super) fn record(metadata: &mut Metadata, skeleton: &Skeleton) {
    metadata.criterion[KEY] = serde_json::json!(skeleton);
}

/// What a model's layers, and the metadata of the job's model, say about its points.
fn own_skeleton(job: &Job, maps: &KeypointMaps) -> Skeleton {
    let stored =
        job.opened.stored.as_ref().and_then(|stored| serde_json::from_value(stored.criterion[KEY].clone()).ok());
    stored.filter(|stored: &Skeleton| stored.count == maps.count()).unwrap_or_else(|| {
        let (mut skeleton, names) =
            (Skeleton::new(maps.count(), maps.numbers == 3), ultralytics::keypoint_names(job.opened.network.model()));
        skeleton.names = if names.len() == skeleton.count { names } else { Vec::new() };
        skeleton
    })
}

/// The skeleton of a model that stays as it is, with the sigmas of the `data` that it is scored on.
pub(super) fn as_they_are(job: &Job, maps: &KeypointMaps, data: Option<&Skeleton>) -> Result<Skeleton> {
    let mut own = own_skeleton(job, maps);
    if let Some(data) = data {
        if data.count != own.count {
            let (own, count) = (own.count, data.count);
            let reason =
                format!("it gives {own} keypoints, but the data has {count}; --task detect takes the boxes alone");
            return Err(job.opened.network.model().refusal(reason));
        } else if !data.sigmas.is_empty() {
            own.sigmas.clone_from(&data.sigmas);
        }
    }
    Ok(own)
}

/// The model with layers for the points of `data`, and the names of any new weights.
pub(super) fn for_training(
    job: &Job,
    model: Model,
    (form, head): (Form, &Dense),
    data: &Skeleton,
) -> Result<(Model, Vec<String>)> {
    let Some(maps) = &head.keypoints else { return Ok((model, Vec::new())) };
    let own = own_skeleton(job, maps);
    let by_name = Vec::from_iter(data.names.iter().map(|name| own.names.iter().position(|known| known == name)));
    let kept = match job.request.head {
        HeadChoice::Keep => return as_they_are(job, maps, Some(data)).map(|_| (model, Vec::new())),
        HeadChoice::New => vec![None; data.count],
        HeadChoice::Auto if by_name.iter().any(Option::is_some) && own.names != data.names => by_name,
        HeadChoice::Auto => Vec::from_iter((0..data.count).map(|point| (own.count == data.count).then_some(point))),
    };
    // Ultralytics reads a model's points in the shape of the data's.
    let numbers = if form == Form::Yolo && !data.has_visibility { 2 } else { 3 };
    if numbers == maps.numbers && kept.iter().copied().eq((0..own.count).map(Some)) {
        return Ok((model, Vec::new()));
    }
    let (new, old, carried) = (data.count, own.count, kept.iter().flatten().count());
    tracing::info!("head: new keypoint layers, for {new} points in place of {old}; {carried} keep their weights");
    let row =
        |at: usize| Some(kept[at / numbers]? * maps.numbers + at % numbers).filter(|_| at % numbers < maps.numbers);
    let rows = Vec::from_iter((0..new * numbers).map(|at| (row(at), 0.0)));
    let (mut editor, mut rng) = (model.edit(), Rng::keyed(&[job.request.seed, new as u64, 1]));
    let names = renew_layers(&model, &mut editor, &maps.layers, &rows, &mut rng)?;
    if form == Form::Yolo {
        editor = yolo::set_keypoint_shape(&model, editor, maps, [new, numbers])?;
    }
    editor.forget_inner_shapes();
    editor.prune();
    Ok((editor.finish()?, names))
}
