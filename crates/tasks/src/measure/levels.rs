//! The range that images of more than 8 bits really use, as 12 bits in a 16-bit file or floats in any unit do.

use onnxfit_data::{ImagePipeline, Part};

use crate::{Job, Result};

/// Images that span less than this part of the range from black to white are not of that range.
const NARROWEST: f32 = 0.3;
/// Nor are those that span more. Highlights may go somewhat beyond white.
const WIDEST: f32 = 2.0;

/// The levels that are taken for black and white, where those of the files' type are 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    pub(crate) black: f32,
    pub(crate) white: f32,
}

impl Levels {
    /// `None` if the images use their type's range, or if the options or the model already say how to scale them.
    pub fn measure(job: &Job) -> Result<Option<Self>> {
        // Targets that are images are scaled as their inputs are, and saved in their type's range.
        let has_image_targets = job.description().pairs.as_ref().is_some_and(|pairs| pairs.images.is_some());
        if has_image_targets || job.request.mean.is_some() || job.request.std.is_some() {
            return Ok(None);
        }
        let stored = job.opened.stored.as_ref().and_then(|stored| stored.image.as_ref());
        let stored = stored.filter(|_| job.request.normalize.unwrap_or_default() == Default::default());
        Ok(Self::of(job.part)?.filter(|levels| stored.is_none_or(|stored| !levels.suit(stored))))
    }

    /// Those of a part's images, unless they are the type's own.
    pub(super) fn of(part: &Part) -> Result<Option<Self>> {
        let Some([least, white]) = part.deep_levels()? else { return Ok(None) };
        let black = if (0.0..=white / 2.0).contains(&least) { 0.0 } else { least };
        let is_usual = (NARROWEST..=WIDEST).contains(&(white - black)) && black > -0.5 && white <= WIDEST;
        Ok((white > least && !is_usual).then_some(Self { black, white }))
    }

    /// Whether a pipeline spreads them as one of the usual ways does, from 0 to 1 up to 0 to 255.
    pub(super) fn suit(self, pipeline: &ImagePipeline) -> bool {
        let (span, std) = (self.white - self.black, pipeline.std[0]);
        (NARROWEST..=255.0 * WIDEST).contains(&(span / std))
    }

    /// Has a pipeline treat them as it treated 0 and 1.
    pub(crate) fn apply(self, mut pipeline: ImagePipeline) -> ImagePipeline {
        let span = self.white - self.black;
        pipeline.mean.iter_mut().for_each(|mean| *mean = self.black + *mean * span);
        pipeline.std.iter_mut().for_each(|std| *std *= span);
        pipeline
    }
}
