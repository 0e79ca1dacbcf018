//! The size of a detector's images.

use onnxfit_data::{ImagePipeline, ObjectSummary, Resize};

use super::Form;
use crate::shared::images::{as_stored, declared_size, from_model, overruled};
use crate::shared::ultralytics;
use crate::{ImageSize, Metadata, Network, Request, Result};

/// The longer side that most pretrained detectors with a free size were trained at.
const DETECTOR_SIDE: usize = 640;
/// The bounds on the longer side that a new detector is given, unless its images are smaller.
const NEW_DETECTOR_SIDES: (usize, usize) = (320, 512);

/// No part of an image is cut off, and the size follows the data's shape.
pub(super) fn pipeline(
    network: &Network,
    stored: Option<&Metadata>,
    request: &Request,
    objects: Option<&ObjectSummary>,
) -> Result<ImagePipeline> {
    let model = network.model();
    let (form, stored) = (Form::of(model), stored.and_then(|stored| stored.image.as_ref()));
    let (mut pipeline, source) = stored.map_or_else(|| from_model(network, request, None, true), as_stored)?;
    if form.and(stored).is_none() {
        // An export of DETR has no way to tell padding from the image.
        pipeline.resize = if form.is_some_and(Form::has_queries) { Resize::Stretch } else { Resize::Letterbox };
        (pipeline.crop_fraction, pipeline.scaled) = (1.0, None);
    }
    let own = form.and(stored.map(|stored| (stored.height, stored.width)).or(declared_size(model)));
    let size = match (request.image_size, own) {
        (Some(size), _) if !size.is_one_side => size,
        (given, Some((height, width))) if given.is_none_or(|given| given.height == height.max(width)) => {
            ImageSize::new(height, width)
        }
        (given, _) => {
            let exported = ultralytics::image_size(model).map_or(DETECTOR_SIDE, |[height, width]| height.max(width));
            let chosen = objects.filter(|_| form.is_none()).map_or(exported, side_for);
            let own_ratios = own.map_or([1.0; 3], |(height, width)| [width as f64 / height as f64; 3]);
            let ratios = objects.map_or(own_ratios, |objects| objects.aspect_ratios);
            // Other detectors join maps that must be exactly twice one another's size.
            let stride = model.metadata("stride").and_then(|stride| stride.parse::<u8>().ok()).unwrap_or(32).max(1);
            let multiple = form.filter(|&form| form != Form::Pyramid).map(|_| stride.into());
            holding(given.map_or(chosen, |given| given.height), ratios, multiple)
        }
    };
    overruled(pipeline, source, Some(size), request)
}

/// A longer side at which most objects have 32 pixels across, and nearly all have 12.
fn side_for(objects: &ObjectSummary) -> usize {
    let ([small, usual, _], [height, width]) = (objects.box_sizes, objects.image_size);
    let needed = (12.0 / small).max(32.0 / usual) as usize;
    needed.clamp(NEW_DETECTOR_SIDES.0, NEW_DETECTOR_SIDES.1).next_multiple_of(32).min(height.max(width).max(32))
}

/// The least size in which images of these ratios of width to height have a longer `side`.
fn holding(side: usize, [narrowest, _, widest]: [f64; 3], multiple: Option<usize>) -> ImageSize {
    let [height, width] = [narrowest.recip(), widest].map(|share| {
        let length = ((side as f64 * share.min(1.0)).round() as usize).max(1);
        let rounded = length.checked_next_multiple_of(multiple.unwrap_or(16)).unwrap_or(length);
        if multiple.is_some() { rounded } else { rounded.min(side) }
    });
    ImageSize::new(height, width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_side_takes_the_shape_of_the_images() {
        assert_eq!(holding(320, [4.0 / 3.0; 3], None), ImageSize::new(240, 320));
        assert_eq!(holding(320, [4.0 / 3.0; 3], Some(32)), ImageSize::new(256, 320));
        assert_eq!(holding(100, [0.3, 0.4, 0.5], None), ImageSize::new(100, 64));
        assert_eq!(holding(100, [0.75, 1.3, 1.5], None), ImageSize::new(100, 100));
    }
}
