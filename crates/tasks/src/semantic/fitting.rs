//! Fitting a model to a data set of masks: its size, its classes, and a head or a decoder.

use std::sync::Arc;

use onnxfit_data::dense::{PixelCount, PixelTarget};
use onnxfit_data::{ImagePipeline, Target};
use onnxfit_repair::with_input_shape;

use super::backbone::Backbone;
use super::model::Segmenter;
use super::{Criterion, classes, decoder, defaults, heads, images};
use crate::shared::images::declared_size;
use crate::shared::maps::{Map, Seen};
use crate::shared::preprocessing::Preprocessing;
use crate::{Adapted, Job, Metadata, Network, Purpose, Result, Task};

pub(super) fn adapt(job: &Job) -> Result<Adapted> {
    let (seen, given, request) = (Seen::new(job)?, &job.opened.network, job.request);
    // A lone logit tells two classes apart.
    let (classes::Classes { codes, labels }, is_kept) = classes::choose(job, seen.map.map(|map| map.channels.max(2)))?;
    let backbone = seen.map.is_none().then(|| Backbone::of(given, &seen.pipeline)).transpose()?;
    let pipeline = images::pipeline(job, &seen, backbone.as_ref().is_some_and(|own| own.is_transformer))?;
    let survey = job.part.survey().filter(|_| job.purpose != Purpose::Predict);
    survey.filter(|_| !request.skips_bad_samples).map(|survey| survey.check(Some(&codes))).transpose()?;
    let counts = survey.map_or(Vec::new(), |survey| survey.counts(&codes));
    let weights = defaults::class_weights(request.class_weights, &counts);
    if job.purpose == Purpose::Train {
        tracing::info!("masks: {codes}");
        if !weights.is_empty() {
            tracing::info!("class weights: rare classes count for more in the loss; --class-weights none ends that");
        }
    }

    let (network, new_weights) = if let Some(backbone) = backbone {
        let network = decoder::attach(job, backbone, &pipeline, prior_logits(&counts, &weights))?;
        let new_weights = decoder::weights(network.model());
        (network, new_weights)
    } else {
        let network = given.with_model(with_input_shape(given.model(), &pipeline.shape())?)?;
        check_cover(&network, &pipeline)?;
        if is_kept { (network, Vec::new()) } else { with_new_heads(job, &network, &pipeline, labels.len())? }
    };
    let auxiliary = if job.purpose == Purpose::Train { heads::auxiliary(&network, &pipeline)? } else { Vec::new() };
    auxiliary.iter().for_each(|name| tracing::info!("head: the auxiliary output `{name}` is trained too"));

    let mut metadata =
        Metadata::new(Task::Semantic, network.output(), Criterion::CrossEntropy { masks: codes.clone() });
    metadata.labels.clone_from(&labels);
    let (preprocessing, codes) = (Preprocessing::of_images(pipeline.clone()), Arc::new(codes));
    let encoding = match job.purpose {
        Purpose::Predict => preprocessing.encoding(Target::None).placements(),
        _ => preprocessing.encoding(Target::None).pixels(PixelTarget::Masks { codes: codes.clone(), weights }),
    };
    let model = Arc::new(Segmenter {
        takes_patches: decoder::is_in(network.model()) && declared_size(network.model()).is_none(),
        pipeline,
        codes,
        labels: labels.into(),
        auxiliary: auxiliary.into(),
        counts: counts.into(),
        purpose: job.purpose,
        skips_bad_samples: request.skips_bad_samples,
    });
    Ok(Adapted { network, metadata, new_weights, preprocessing, target: Target::None, encoding, model })
}

fn with_new_heads(
    job: &Job,
    network: &Network,
    pipeline: &ImagePipeline,
    classes: usize,
) -> Result<(Network, Vec<String>)> {
    if !job.opened.undo.suits_new_head(true) {
        let reason = "it gives only labels, by nodes that would not suit the new head that this data needs. Export it \
                      with its scores as an output";
        return Err(network.model().refusal(reason));
    }
    tracing::info!("head: new, for {classes} classes");
    heads::replace(network, pipeline, classes, job.request.seed)
}

/// Refuses a map that is no whole fraction of the input, since unpadded convolutions leave just its middle.
fn check_cover(network: &Network, pipeline: &ImagePipeline) -> Result<()> {
    let size @ [height, width] = [pipeline.height, pipeline.width];
    let cause = match Map::of(network, pipeline, size)? {
        Some(Map { size: [rows, columns], .. }) => {
            let stride = (height as f64 / rows as f64).round().max(1.0) as usize;
            if rows > height || (rows * stride).abs_diff(height) < 2 * stride {
                return Ok(());
            }
            format!("has {rows}x{columns} cells, which do not cover them; pad its convolutions")
        }
        None => "is no map of them".into(),
    };
    Err(network.model().refusal(format!("for images of {height}x{width}, its output `{}` {cause}", network.output())))
}

/// The logits of the best constant answer.
fn prior_logits(counts: &[PixelCount], weights: &[f32]) -> Vec<f32> {
    let pixels = counts.iter().map(|count| count.all).sum::<u64>().max(1) as f32;
    let share = |(class, count): (usize, &PixelCount)| count.all as f32 / pixels * weights.get(class).unwrap_or(&1.0);
    counts.iter().enumerate().map(|class| share(class).max(0.01).ln()).collect()
}
