//! A whole image in floats, which is cut into a model's inputs or put together from its outputs.

use image::imageops::FilterType;
use image::{DynamicImage, ImageBuffer, Luma, Rgb};

use crate::images::{DeepImage, Encoded, Rules, deep_luma};
use crate::{Channels, Image, ImagePipeline, Layout};

/// Gray or RGB pixels, where black is 0 and white is 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// 1 or 3.
    pub channels: usize,
    /// Row by row, with channels running fastest.
    pub levels: Vec<f32>,
    /// Whether its file has more than 8 bits to a level.
    pub is_deep: bool,
}

/// A rectangle of pixels. Each pair is for rows and then columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Region {
    pub start: [usize; 2],
    pub size: [usize; 2],
}

/// For each colour: its first place and its step in a sample of so many pixels, and its mean and deviation.
fn slots(coding: &ImagePipeline, pixels: usize) -> impl Iterator<Item = (usize, usize, (f32, f32))> {
    (0..coding.channels.count()).map(move |colour| {
        let channel = if coding.channels == Channels::Bgr { 2 - colour } else { colour };
        let (first, step) =
            if coding.layout == Layout::Nchw { (channel * pixels, 1) } else { (channel, coding.channels.count()) };
        (first, step, coding.statistics(channel))
    })
}

impl Picture {
    /// A black one.
    pub fn new([height, width]: [usize; 2], channels: usize) -> Self {
        Self { height, width, channels, levels: vec![0.0; height * width * channels], is_deep: false }
    }

    /// An image's file, with 1 or 3 channels. The error says what is wrong with it.
    pub fn decode(file: &[u8], channels: usize) -> Result<Self, String> {
        let own = match Encoded::open(file, Rules::Current)? {
            Encoded::Deep(DeepImage { height, width, channels, levels }) => {
                Self { height, width, channels, levels: levels.iter().map(|x| x / 255.0).collect(), is_deep: true }
            }
            other => Self::of(&other.into_image()?),
        };
        Ok(own.with_channels(channels))
    }

    /// The same pixels.
    pub fn of(image: &Image) -> Self {
        let levels = image.pixels().iter().map(|&level| f32::from(level) / 255.0).collect();
        Self { height: image.height(), width: image.width(), channels: image.channels(), levels, is_deep: false }
    }

    /// In gray, or in RGB.
    #[must_use]
    pub fn with_channels(self, channels: usize) -> Self {
        let levels = match (self.channels, channels) {
            (1, 3) => self.levels.iter().flat_map(|&level| [level; 3]).collect(),
            (3, 1) => self.levels.chunks_exact(3).map(deep_luma).collect(),
            _ => return self,
        };
        Self { channels, levels, ..self }
    }

    /// Writes a sample of this size, with values coded as a pipeline's are. `source` gives the row and the column that
    /// each of its pixels comes from, or `None` for black.
    pub(crate) fn sample(
        &self,
        coding: &ImagePipeline,
        [height, width]: [usize; 2],
        source: impl Fn(usize, usize) -> Option<[usize; 2]>,
        out: &mut [f32],
    ) {
        let slots = Vec::from_iter(slots(coding, height * width));
        for at in 0..height * width {
            let pixel = source(at / width, at % width).map(|[y, x]| (y * self.width + x) * self.channels);
            for (colour, &(first, step, (mean, std))) in slots.iter().enumerate() {
                out[first + at * step] = (pixel.map_or(0.0, |pixel| self.levels[pixel + colour]) - mean) / std;
            }
        }
    }

    /// A region as a sample of a pipeline with as many channels. Beyond the picture, its last pixels repeat.
    pub fn tile(&self, coding: &ImagePipeline, Region { start: [top, left], size }: Region) -> Vec<f32> {
        let mut out = vec![0.0; size[0] * size[1] * self.channels];
        let source = |y: usize, x: usize| Some([(top + y).min(self.height - 1), (left + x).min(self.width - 1)]);
        self.sample(coding, size, source, &mut out);
        out
    }

    /// Takes the `kept` region from a sample that covers `tile`, and clips its levels.
    pub fn paste(&mut self, sample: &[f32], coding: &ImagePipeline, tile: Region, kept: Region) {
        for (colour, (first, step, (mean, std))) in slots(coding, tile.size[0] * tile.size[1]).enumerate() {
            for y in kept.start[0]..kept.start[0] + kept.size[0] {
                for x in kept.start[1]..kept.start[1] + kept.size[1] {
                    let value = sample[first + ((y - tile.start[0]) * tile.size[1] + x - tile.start[1]) * step];
                    self.levels[(y * self.width + x) * self.channels + colour] = (value * std + mean).clamp(0.0, 1.0);
                }
            }
        }
    }

    /// Over the pixels that both have, from the top left.
    pub fn mean_squared_error(&self, other: &Self) -> f64 {
        let (rows, len) = (self.height.min(other.height), self.width.min(other.width) * self.channels);
        let mut sum = 0.0;
        for y in 0..rows {
            let [own, other] = [self, other].map(|picture| &picture.levels[y * picture.width * self.channels..][..len]);
            for at in 0..len {
                sum += f64::from(own[at] - other[at]).powi(2);
            }
        }
        sum / (rows * len) as f64
    }

    /// By bicubic interpolation, which smooths where it shrinks.
    #[must_use]
    pub fn resized(&self, [height, width]: [usize; 2]) -> Self {
        if (height, width) == (self.height, self.width) {
            return self.clone();
        }
        let (own, levels, filter) = ((self.width as u32, self.height as u32), &self.levels[..], FilterType::CatmullRom);
        let levels = match self.channels {
            1 => ImageBuffer::<Luma<f32>, _>::from_raw(own.0, own.1, levels)
                .map(|image| image::imageops::resize(&image, width as u32, height as u32, filter).into_raw()),
            _ => ImageBuffer::<Rgb<f32>, _>::from_raw(own.0, own.1, levels)
                .map(|image| image::imageops::resize(&image, width as u32, height as u32, filter).into_raw()),
        };
        Self { height, width, levels: levels.expect("the levels fill the picture"), ..*self }
    }

    /// Pictures of one height and as many channels, from left to right.
    pub fn side_by_side(pictures: &[Self]) -> Self {
        let mut levels = Vec::new();
        for y in 0..pictures[0].height {
            for Self { width, channels, levels: own, .. } in pictures {
                levels.extend_from_slice(&own[y * width * channels..][..width * channels]);
            }
        }
        Self { width: pictures.iter().map(|picture| picture.width).sum(), levels, is_deep: false, ..pictures[0] }
    }

    /// A PNG file, of 16 bits if the picture is deep.
    pub fn to_png(&self) -> Vec<u8> {
        let (width, height) = (self.width as u32, self.height as u32);
        let bytes = || Vec::from_iter(self.levels.iter().map(|level| (level * 255.0 + 0.5) as u8));
        let words = || Vec::from_iter(self.levels.iter().map(|level| (level * 65535.0 + 0.5) as u16));
        let image = match (self.channels, self.is_deep) {
            (1, false) => ImageBuffer::from_raw(width, height, bytes()).map(DynamicImage::ImageLuma8),
            (_, false) => ImageBuffer::from_raw(width, height, bytes()).map(DynamicImage::ImageRgb8),
            (1, true) => ImageBuffer::from_raw(width, height, words()).map(DynamicImage::ImageLuma16),
            (_, true) => ImageBuffer::from_raw(width, height, words()).map(DynamicImage::ImageRgb16),
        };
        let mut file = Vec::new();
        let written = image.map(|image| image.write_with_encoder(image::codecs::png::PngEncoder::new(&mut file)));
        written.and_then(Result::ok).expect("a picture is not empty, and writing to memory cannot fail");
        file
    }
}
