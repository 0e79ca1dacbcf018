//! Fitting a model to pairs of images: its scale, the coding of its output, and the size of its patches.

use std::sync::Arc;

use onnxfit_data::dense::{PairSummary, PixelTarget};
use onnxfit_data::{Channels, ImagePipeline, Normalize, Resize, Scaled, Target};
use onnxfit_repair::with_input_shape;

use super::Criterion;
use super::model::Translator;
use super::tiling::Tiling;
use crate::shared::images::{declared_size, guessed_normalisation, overruled};
use crate::shared::maps::{Map, Seen, sized};
use crate::shared::network::Activation;
use crate::shared::preprocessing::Preprocessing;
use crate::{Adapted, Error, HeadChoice, Job, Metadata, Network, Purpose, Result, Task, word_of};

const PATCH_SIDE: usize = 64;
/// Images of one size with up to this many pixels are trained on whole.
const WHOLE_PIXELS: usize = 128 * 128;

pub(super) fn adapt(job: &Job) -> Result<Adapted> {
    let (mut seen, given, request) = (Seen::new(job)?, &job.opened.network, job.request);
    let pairs = job.description().pairs.as_ref().filter(|_| job.purpose != Purpose::Predict);
    let (map, scale) = output_of(job, &seen, pairs)?;
    if request.resize.is_some_and(|resize| resize != Resize::Crop) {
        return Err(Error::input("--resize does not go with image-to-image, which takes each image at its own size"));
    } else if request.head == HeadChoice::New && job.purpose == Purpose::Train {
        return Err(Error::input("--head new does not go with image-to-image"));
    }
    if guessed_normalisation(job)?.is_some() {
        let ends_in_tanh = given.model().producer(given.output()).is_some_and(|node| node.is("Tanh"));
        let guess = if ends_in_tanh { Normalize::Symmetric } else { Normalize::Unit };
        seen.pipeline = seen.pipeline.normalize(guess);
        seen.source = format!("a guess of `{}`; --normalize changes it", word_of(guess));
    }

    let asked = request.image_size.map(|size| [size.height, size.width]);
    let tiling = match declared_size(given.model()) {
        Some(declared) => Tiling::Fixed(asked.unwrap_or(declared.into())),
        None => multiple(given, &seen.pipeline, scale).map_or(Tiling::Fixed(seen.size), Tiling::Free),
    };
    let [height, width] = match tiling {
        Tiling::Fixed(size) => size,
        Tiling::Free(multiple) => asked.unwrap_or(patch(pairs)).map(|side| (side / multiple).max(1) * multiple),
    };
    let mut pipeline = sized(&seen.pipeline, [height, width]);
    (pipeline.resize, pipeline.crop_fraction, pipeline.scaled) = (Resize::Crop, 1.0, Some(Scaled::Own));
    let pipeline = overruled(pipeline, seen.source, None, request)?;
    tracing::info!("images: scores and answers are for whole images, each at its own size");
    let network = given.with_model(with_input_shape(given.model(), &pipeline.shape())?)?;
    let coding = output_coding(&network, &pipeline, map);

    let survey = job.part.survey().filter(|_| pairs.is_some() && !request.skips_bad_samples);
    survey.map(|survey| survey.check(None)).transpose()?;
    let criterion = Criterion::SquaredError { scale, mean: coding.mean.clone(), std: coding.std.clone() };
    let metadata = Metadata::new(Task::ImageToImage, network.output(), criterion);
    let preprocessing = Preprocessing::of_images(pipeline.clone());
    let target =
        if pairs.is_some() { PixelTarget::Images { scale, coding: coding.clone() } } else { PixelTarget::None };
    let encoding = preprocessing.encoding(Target::None).pixels(target);
    let mean = pairs.and_then(|pairs| pairs.images).map_or([0.5; 3], |images| images.mean);
    let (purpose, skips_bad_samples) = (job.purpose, request.skips_bad_samples);
    let model = Arc::new(Translator { pipeline, coding, scale, tiling, mean, purpose, skips_bad_samples });
    Ok(Adapted { network, metadata, new_weights: Vec::new(), preprocessing, target: Target::None, encoding, model })
}

/// The model's output, and how many times its input's size that has. It must be the data's scale.
fn output_of(job: &Job, seen: &Seen, pairs: Option<&PairSummary>) -> Result<(Map, usize)> {
    let (network, path, [height, width]) = (&job.opened.network, job.path, seen.size);
    let refuse = |reason: String| Err(network.model().refusal(reason));
    let Some(map @ Map { size: [rows, columns], channels: 1 | 3, .. }) = seen.map else {
        let advice = match pairs {
            Some(_) => format!(
                ", but {path} holds pairs of images. With no model, a starter learns those; --task classify takes the \
                 folders for classes"
            ),
            None => String::new(),
        };
        return refuse(format!("its output `{}` is no gray or RGB image{advice}", network.output()));
    };
    let scale = rows / height;
    match pairs.and_then(|pairs| pairs.images).map(|images| images.scale) {
        _ if [rows, columns] != [height * scale, width * scale] => {
            refuse(format!("it makes {rows}x{columns} of {height}x{width}, which is no whole multiple"))
        }
        Some(wanted) if wanted != scale => {
            refuse(format!("it scales images by {scale}, but the targets of {path} have {wanted} times their size"))
        }
        _ => Ok((map, scale)),
    }
}

/// What the sides of the model's input must be multiples of, unless it takes one size after all.
fn multiple(network: &Network, pipeline: &ImagePipeline, scale: usize) -> Option<usize> {
    let is_taken = |size: [usize; 2]| {
        Map::of(network, pipeline, size).ok().flatten().is_some_and(|map| map.size == size.map(|side| side * scale))
    };
    [1, 2, 4, 8, 16, 32, 64, 128].into_iter().find(|multiple| is_taken([1, 3].map(|odd| 128 + odd * multiple)))
}

fn patch(pairs: Option<&PairSummary>) -> [usize; 2] {
    match pairs {
        Some(pairs) if pairs.is_one_size && pairs.size[0] * pairs.size[1] <= WHOLE_PIXELS => pairs.size,
        // One tiny image must not shrink the patches of all the others.
        Some(pairs) => [0, 1].map(|axis| pairs.least_size[axis].max(pairs.size[axis] / 2).min(PATCH_SIDE)),
        None => [PATCH_SIDE; 2],
    }
}

/// The output is scaled as the input is, unless a Sigmoid keeps it from 0 to 1.
fn output_coding(network: &Network, input: &ImagePipeline, map: Map) -> ImagePipeline {
    let mut coding = input.clone();
    coding.layout = map.layout;
    if map.channels != input.channels.count() {
        coding.channels = if map.channels == 1 { Channels::Gray } else { Channels::Rgb };
        coding.mean.truncate(1);
        coding.std.truncate(1);
    }
    if network.activation() == Some(Activation::Sigmoid) { coding.normalize(Normalize::Unit) } else { coding }
}
