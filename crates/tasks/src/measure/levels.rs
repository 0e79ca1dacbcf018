//! The range that images of more than 8 bits really use, as 12 bits in a 16-bit file or floats in any unit do.

use onnxfit_data::{ImagePipeline, Part};

use crate::{Error, Job, Result};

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
    const USUAL: Self = Self { black: 0.0, white: 1.0 };

    /// `None` if the images use their type's range, or if the model already scales them well and records no levels.
    pub fn measure(job: &Job) -> Result<Option<Self>> {
        // Targets that are images are scaled as their inputs are, and saved in their type's range.
        if job.description().pairs.as_ref().is_some_and(|pairs| pairs.images.is_some()) {
            return Ok(None);
        }
        let stored = job.opened.stored.as_ref().and_then(|stored| stored.image.as_ref());
        let known = stored.and_then(Self::in_pipeline);
        let levels = Self::of(job.part)?.or(known.map(|_| Self::USUAL));
        let is_named = job.request.normalize.unwrap_or_default() != Default::default();
        let is_scaled =
            |levels: Self| stored.is_some_and(|stored| levels.suit(stored) && (known.is_some() || !is_named));
        Ok(if levels.is_some_and(is_scaled) { known } else { levels })
    }

    fn in_pipeline(pipeline: &ImagePipeline) -> Option<Self> {
        pipeline.levels.map(|[black, white]| Self { black, white })
    }

    /// As a pipeline records them.
    pub(crate) fn recorded(self) -> Option<[f32; 2]> {
        (self != Self::USUAL).then_some([self.black, self.white])
    }

    /// Those of a part's images, unless they are the type's own.
    fn of(part: &Part) -> Result<Option<Self>> {
        let Some([least, white]) = part.deep_levels()? else { return Ok(None) };
        let black = if (0.0..=white / 2.0).contains(&least) { 0.0 } else { least };
        let levels = Self { black, white };
        Ok((white > least && !levels.are_like(Self::USUAL)).then_some(levels))
    }

    /// Refuses or warns of a part whose images a pipeline would scale wrongly.
    pub(super) fn check(part: &Part, pipeline: &ImagePipeline) -> Result<()> {
        if let Some([black, white]) = pipeline.levels
            && let Some(first) = part.shallow_first_image()
        {
            return Err(Error::input(format!(
                "{first}: it has 8 bits, but the model learnt from deeper images with levels of {black} to \
                 {white}, where white is 1; give such files, or --normalize for the full range of these"
            )));
        }
        let levels = Self::of(part)?.or(pipeline.levels.map(|_| Self::USUAL));
        if let Some(Self { black, white }) = levels.filter(|levels| !levels.suit(pipeline)) {
            tracing::warn!(
                "the images' levels run from {black} to {white}, where white is 1; --mean and --std scale them"
            );
        }
        Ok(())
    }

    fn span(self) -> f32 {
        self.white - self.black
    }

    fn are_like(self, other: Self) -> bool {
        let [black, white] = [self.black, self.white].map(|level| (level - other.black) / other.span());
        (NARROWEST..=WIDEST).contains(&(white - black)) && black > -0.5 && white <= WIDEST
    }

    /// Whether a pipeline spreads them as a usual way does, from 0 to 1 up to 0 to 255, and they are like any of its own.
    fn suit(self, pipeline: &ImagePipeline) -> bool {
        (NARROWEST..=255.0 * WIDEST).contains(&(self.span() / pipeline.std[0]))
            && Self::in_pipeline(pipeline).is_none_or(|own| self != Self::USUAL && self.are_like(own))
    }

    /// Has a pipeline treat them as it treated its own.
    pub(crate) fn apply(self, mut pipeline: ImagePipeline) -> ImagePipeline {
        let old = Self::in_pipeline(&pipeline).unwrap_or(Self::USUAL);
        if old != self {
            let gain = self.span() / old.span();
            pipeline.mean.iter_mut().for_each(|mean| *mean = self.black + (*mean - old.black) * gain);
            pipeline.std.iter_mut().for_each(|std| *std *= gain);
        }
        pipeline.levels = self.recorded();
        pipeline
    }
}
