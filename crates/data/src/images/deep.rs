//! Images with more than 8 bits to a level.

use image::DynamicImage;
use image::metadata::Orientation;

use super::{Image, View, orientation};

/// The level of 16 bits that equals 1 of 8 bits.
pub(crate) const STEP_OF_16_BITS: f32 = 257.0;

/// Gray or RGB pixels on the scale of bytes, with fractions, and not clipped.
pub(crate) struct DeepImage {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub levels: Vec<f32>,
}

impl DeepImage {
    /// From pixels of 1 to 4 samples, of which the last of 2 or 4 is alpha. Transparent parts become white.
    pub fn new(height: usize, width: usize, samples: usize, mut levels: Vec<f32>) -> Self {
        levels.iter_mut().filter(|level| !level.is_finite()).for_each(|level| *level = 0.0);
        let channels = if samples < 3 { 1 } else { 3 };
        if samples > channels {
            let on_white = |level: f32, alpha: f32| level + (255.0 - level) * (1.0 - alpha / 255.0).clamp(0.0, 1.0);
            let pixels = levels.chunks_exact(samples);
            levels = pixels.flat_map(|pixel| pixel[..channels].iter().map(|&v| on_white(v, pixel[channels]))).collect();
        }
        Self { height, width, channels, levels }
    }

    /// `None` for an image of bytes.
    pub fn of(image: &DynamicImage) -> Option<Self> {
        let levels = match (image.as_flat_samples_u16(), image.as_flat_samples_f32()) {
            (Some(flat), _) => flat.samples.iter().map(|&level| f32::from(level) / STEP_OF_16_BITS).collect(),
            (_, flat) => flat?.samples.iter().map(|level| level * 255.0).collect(),
        };
        Some(Self::new(image.height() as usize, image.width() as usize, image.color().channel_count().into(), levels))
    }

    pub fn upright(self, orientation: Orientation) -> Self {
        if orientation == Orientation::NoTransforms {
            return self;
        }
        let [is_turned, flips_rows, flips_columns] = orientation::steps(orientation);
        let (height, width) = if is_turned { (self.width, self.height) } else { (self.height, self.width) };
        let pixel = |at: usize| {
            let (row, column) = if is_turned { (at % width, at / width) } else { (at / width, at % width) };
            let row = if flips_rows { self.height - 1 - row } else { row };
            let column = if flips_columns { self.width - 1 - column } else { column };
            &self.levels[(row * self.width + column) * self.channels..][..self.channels]
        };
        Self { height, width, channels: self.channels, levels: (0..height * width).flat_map(pixel).copied().collect() }
    }

    pub fn rounded(&self) -> Option<Image> {
        let pixels = self.levels.iter().map(|level| (level + 0.5) as u8).collect();
        Image::new(self.height, self.width, self.channels, pixels)
    }

    pub fn view(&self) -> View<'_, f32> {
        View { height: self.height, width: self.width, channels: self.channels, pixels: &self.levels }
    }
}
