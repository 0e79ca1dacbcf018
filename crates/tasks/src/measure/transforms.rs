//! Choosing how images are fitted to the input and augmented, so that what decides their targets stays.

use onnxfit_data::{Channels, Encoding, ImagePipeline, Placement, Resize, Symmetry, Target};

use super::{images_at_once, order, sample, silently};
use crate::augmentation::{Transform, Transforms};
use crate::{Adapted, Job, Result};

const SAMPLES: usize = 32;
/// An image is oblong if a central crop would keep less than this part of it. That of a 3:2 photograph keeps 0.67.
const OBLONG: f64 = 0.62;

/// The ratios of width to height of a sample of a data set's images.
#[derive(Clone, Debug, Default)]
pub struct Shapes(Vec<f64>);

impl Shapes {
    /// There are none unless the job has one answer for each image.
    pub fn measure(job: &Job) -> Result<Self> {
        if !job.has_images() || job.description().objects.is_some() || job.description().pairs.is_some() {
            return Ok(Self::default());
        }
        let encoding = Encoding::new(Target::None).images(ImagePipeline::new(1, 1, Channels::Gray)).placements();
        let mut ratios = Vec::new();
        // If no image can be read, the task's own first look says why.
        for batch in sample(job, &encoding, order(job, SAMPLES), SAMPLES)?.flatten() {
            let placements = (0..batch.len()).filter_map(|image| Placement::of(&batch, image));
            ratios.extend(placements.map(|image| image.width as f64 / image.height as f64));
        }
        Ok(Self(ratios))
    }

    /// Whether a central crop would keep less than this part of a quarter of the images.
    fn are_cut_to(&self, part: f64, input: &ImagePipeline) -> bool {
        let own = input.width as f64 / input.height as f64;
        4 * self.0.iter().filter(|&&ratio| (ratio / own).min(own / ratio) < part).count() > self.0.len()
    }

    /// Whether images are to be stretched, where `input` would crop them. A crop that came with the model stands unless
    /// they are oblong.
    pub(crate) fn need_stretching(&self, input: &ImagePipeline, is_stated: bool) -> bool {
        input.resize == Resize::Crop && self.are_cut_to(if is_stated { OBLONG } else { 0.95 }, input)
    }
}

/// The task's usual transforms, less those that would hide or change what decides the targets of this data.
pub fn suitable_transforms(job: &Job, adapted: &Adapted) -> Result<Transforms> {
    let Some(pipeline) = &adapted.preprocessing.image else { return Ok(Transforms::default()) };
    let mut transforms = adapted.model.transforms(job, pipeline);
    if job.request.measured.shapes.are_cut_to(OBLONG, &ImagePipeline::new(1, 1, Channels::Gray)) {
        transforms = transforms.without(Transform::Crop);
    }
    // Brightness is a factor, which would move such levels far out of their range.
    if job.request.measured.levels.is_some_and(|levels| levels.black.abs() > levels.white - levels.black) {
        transforms = transforms.without(Transform::Colour);
    }
    // A task whose targets follow a flip judges that itself.
    if transforms.has(Transform::Mirror) && job.description().pairs.is_none() {
        let symmetry =
            silently(|| Symmetry::of(job.part, &adapted.target, pipeline, order(job, images_at_once(pipeline))))?;
        if !symmetry.horizontal {
            tracing::info!("images: not mirrored in training, since left and right tell on their targets");
            transforms = transforms.without(Transform::Mirror);
        }
        if !symmetry.vertical {
            transforms = transforms.without(Transform::UpsideDown);
        }
    }
    Ok(transforms)
}
