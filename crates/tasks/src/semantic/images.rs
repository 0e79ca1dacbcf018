//! The size of a segmenter's images. No part of an image is cut off.

use onnxfit_data::{ImagePipeline, Input, Resize};

use crate::shared::facts;
use crate::shared::images::{declared_size, overruled};
use crate::shared::maps::{Map, Seen};
use crate::{Error, ImageSize, Job, Result, Task};

/// Larger images are shrunk to this many pixels.
const MOST_PIXELS: f64 = 512.0 * 768.0;
/// A decoder answers for every fourth pixel of a backbone that is made for large images, so small ones are enlarged.
const LEAST_DECODED_PIXELS: f64 = 128.0 * 128.0;

pub(super) fn pipeline(job: &Job, seen: &Seen, is_transformer: bool) -> Result<ImagePipeline> {
    let (network, request, mut pipeline) = (&job.opened.network, job.request, seen.pipeline.clone());
    if request.resize == Some(Resize::Crop) {
        return Err(Error::input("--resize crop would leave pixels with no class; give stretch or letterbox"));
    }
    let is_own = job.opened.stored_for_output().is_some_and(|stored| stored.task == Task::Semantic);
    if !is_own {
        (pipeline.resize, pipeline.crop_fraction, pipeline.scaled) = (Resize::Stretch, 1.0, None);
    }
    let is_stated = || facts::follow_images(network.model(), &mut pipeline.clone(), None, request.edition);
    let has_size =
        seen.map.is_some() && (is_own || declared_size(network.model()).is_some() || is_stated()?.size.is_some());
    let own = (has_size || is_transformer).then_some([pipeline.height, pipeline.width]);
    let usual = match (&job.description().pairs, &job.description().input) {
        (Some(pairs), _) => pairs.size,
        (_, &Input::Images { size: Some([height, width, _]), .. }) => [height, width],
        _ => seen.size,
    };
    let scaled = |size: [usize; 2], scale: f64| size.map(|side| ((side as f64 * scale).round() as usize).max(1));
    let [height, width] = match (request.image_size, own) {
        (Some(given), _) if !given.is_one_side => [given.height, given.width],
        (Some(given), Some(own)) => scaled(own, given.height as f64 / own[0].max(own[1]) as f64),
        (Some(given), None) => taken(job, seen, scaled(usual, given.height as f64 / usual[0].max(usual[1]) as f64)),
        (None, Some(own)) => own,
        (None, None) => {
            let pixels = (usual[0] * usual[1]) as f64;
            let least = if seen.map.is_none() { LEAST_DECODED_PIXELS } else { 1.0 };
            taken(job, seen, scaled(usual, (pixels.clamp(least, MOST_PIXELS) / pixels).sqrt()))
        }
    };
    if is_transformer && own != Some([height, width]) {
        let (height, width) = (pipeline.height, pipeline.width);
        return Err(network
            .model()
            .refusal(format!("its tokens are for images of {height}x{width}; leave out --image-size")));
    }
    overruled(pipeline, seen.source.clone(), Some(ImageSize::new(height, width)), request)
}

/// The nearest size that the model takes. One that halves and doubles its maps needs a multiple of their strides.
fn taken(job: &Job, seen: &Seen, size: [usize; 2]) -> [usize; 2] {
    let Some(known) = seen.map else { return size };
    let stride = (seen.size[0] as f64 / known.size[0] as f64).round().max(1.0) as usize;
    let is_taken = |size: &[usize; 2]| {
        let map = Map::of(&job.opened.network, &seen.pipeline, *size).ok().flatten();
        map.is_some_and(|map| map.size.map(|side| side * stride) == *size)
    };
    let rounded = |multiple: usize| size.map(|side| ((side + multiple / 2) / multiple).max(1) * multiple);
    let runs = |size: &[usize; 2]| Map::of(&job.opened.network, &seen.pipeline, *size).is_ok_and(|map| map.is_some());
    let exact = [1, 2, 4, 8, 16, 32, 64].map(rounded).into_iter().find(is_taken);
    exact.or(Some(rounded(32)).filter(runs)).unwrap_or(seen.size)
}
