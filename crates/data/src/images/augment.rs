//! Random changes to a training image.

use serde::{Deserialize, Serialize};

use super::ImagePipeline;
use crate::{Error, Result, Rng};

/// Which random changes are made. The default is none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Augment {
    /// Takes a random crop with at least this part of the area and an aspect ratio from 3:4 to 4:3, and resizes it.
    /// This stands in for the pipeline's own way of resizing.
    pub min_crop_area: Option<f64>,
    /// Makes that crop's aspect ratio vary around the one that the pipeline's own way of resizing sees, not around 1.
    #[serde(skip_serializing_if = "is_default")]
    pub crop_follows_resize: bool,
    /// Cuts the input out of a [scaled](ImagePipeline::scaled) image anywhere, and not at its centre.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "is_default")]
    pub patches: bool,
    /// Moves the resized image by up to this many pixels each way, filling with black: a padded random crop.
    pub shift: usize,
    /// Scales the fitted image by up to this much, up or down, and lays it at random. What sticks out is cropped,
    /// and what is bare is gray. At most 0.9.
    pub zoom: f64,
    /// Moves it further by up to this part of the input's side, at most 0.5.
    pub translate: f64,
    /// Mirrors half of the images left to right.
    pub flip: bool,
    /// Mirrors half of the images top to bottom.
    #[serde(skip_serializing_if = "is_default")]
    pub flip_vertical: bool,
    /// Turns the image by up to this many degrees each way. Boxes and their masks cannot follow this.
    #[serde(skip_serializing_if = "is_default")]
    pub rotate: f64,
    /// The share of annotated images that are put together from parts of four.
    #[serde(skip_serializing_if = "is_default")]
    pub mosaic: f64,
    /// Scales brightness by up to this much, up or down.
    pub brightness: f64,
    /// Scales contrast by up to this much.
    pub contrast: f64,
    /// Scales saturation by up to this much.
    pub saturation: f64,
    /// Turns hue by up to this part of a full circle, at most 0.5.
    pub hue: f64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Augment {
    /// A mild choice for fine-tuning: a random resized crop and a flip. Inputs under 64 pixels are often digits or
    /// signs, which a mirror would change, so they are only shifted a little.
    pub fn standard(pipeline: &ImagePipeline) -> Self {
        match pipeline.height.min(pipeline.width) {
            side @ ..64 => Self { shift: side / 16, ..Self::default() },
            _ => Self { min_crop_area: Some(0.5), flip: true, ..Self::default() },
        }
    }

    /// A mild choice for boxes and masks, which keeps the aspect ratio: scale and crop, a flip and colour jitter.
    pub fn for_objects() -> Self {
        let colour = Self { brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.015, ..Self::default() };
        Self { zoom: 0.25, translate: 0.05, flip: true, ..colour }
    }

    /// Whether the part of the image that is used is random.
    pub(super) fn crops(&self) -> bool {
        self.min_crop_area.is_some() || self.patches || self.zoom + self.translate > 0.0
    }

    pub(super) fn check(&self) -> Result<()> {
        let within = |name: &str, value: f64, most: f64| match value {
            _ if (0.0..=most).contains(&value) => Ok(()),
            _ => Err(Error::Options(format!("the augmentation's {name} must be 0 to {most}, not {value}"))),
        };
        within("least crop area", self.min_crop_area.unwrap_or(1.0), 1.0)?;
        within("shift", self.shift as f64, 16384.0)?;
        within("zoom", self.zoom, 0.9)?;
        within("translation", self.translate, 0.5)?;
        within("rotation", self.rotate, 180.0)?;
        within("share of mosaics", self.mosaic, 1.0)?;
        within("brightness", self.brightness, 1.0)?;
        within("contrast", self.contrast, 1.0)?;
        within("saturation", self.saturation, 1.0)?;
        within("hue", self.hue, 0.5)
    }

    pub(super) fn changes_colour(&self) -> bool {
        self.brightness + self.contrast + self.saturation + self.hue > 0.0
    }

    /// The factors of brightness, contrast and saturation, and the turn of the hue.
    fn draw_colour(&self, rng: &mut Rng) -> [f32; 4] {
        let mut factor = |range: f64| rng.uniform(1.0 - range, 1.0 + range) as f32;
        let [brightness, contrast, saturation] = [self.brightness, self.contrast, self.saturation].map(&mut factor);
        [brightness, contrast, saturation, rng.uniform(-self.hue, self.hue) as f32]
    }

    /// As [`jitter`](Self::jitter), with nothing rounded or clipped.
    pub(super) fn jitter_deep(&self, levels: &mut [f32], channels: usize, rng: &mut Rng) {
        let [brightness, contrast, saturation, turn] = self.draw_colour(rng);
        let total: f64 = levels.chunks_exact(channels).map(|pixel| f64::from(deep_luma(pixel))).sum();
        let mean = brightness * (total / (levels.len() / channels) as f64) as f32;
        levels.iter_mut().for_each(|level| *level = mean + (*level * brightness - mean) * contrast);
        if channels == 3 {
            for pixel in levels.as_chunks_mut::<3>().0 {
                let gray = deep_luma(pixel);
                *pixel = turn_deep_hue(pixel.map(|level| gray + (level - gray) * saturation), turn);
            }
        }
    }

    /// Changes brightness, contrast, saturation and hue, in that order.
    pub(super) fn jitter(&self, pixels: &mut [u8], channels: usize, rng: &mut Rng) {
        let [brightness, contrast, saturation, turn] = self.draw_colour(rng);
        let brighten = |value: u8| (f32::from(value) * brightness + 0.5) as u8;
        let brightened: [u8; 256] = std::array::from_fn(|value| brighten(value as u8));
        let brighten = |value: u8| brightened[usize::from(value)];
        let gray = |pixel: &[u8]| match *pixel {
            [red, green, blue] => luma([brighten(red), brighten(green), brighten(blue)]),
            _ => brighten(pixel[0]),
        };
        let total: u64 = pixels.chunks_exact(channels).map(|pixel| u64::from(gray(pixel))).sum();
        let mean = total as f32 / (pixels.len() / channels) as f32;
        let levels: [u8; 256] = std::array::from_fn(|value| blend(brighten(value as u8), mean, contrast));
        pixels.iter_mut().for_each(|value| *value = levels[usize::from(*value)]);

        if channels == 3 && self.saturation + self.hue > 0.0 {
            pixels.as_chunks_mut().0.chunks_mut(RUN).for_each(|run| recolour(run, saturation, turn));
        }
    }
}

/// So many pixels are recoloured at a time, in planes and with no branch, so that the compiler uses vectors.
const RUN: usize = 64;
/// Adding this rounds a level to a whole number, which is then the float's low byte.
const ROUNDER: f32 = (1 << 23) as f32;

fn recolour(pixels: &mut [[u8; 3]], saturation: f32, turn: f32) {
    let mut planes = [[0.0; RUN]; 4];
    for (at, &pixel @ [red, green, blue]) in pixels.iter().enumerate() {
        [planes[0][at], planes[1][at], planes[2][at], planes[3][at]] =
            [red.into(), green.into(), blue.into(), luma(pixel).into()];
    }
    let [reds, greens, blues, grays] = &mut planes;
    for at in 0..RUN {
        let blend = |level: f32| nearest_level(grays[at] + (level - grays[at]) * saturation);
        let [red, green, blue] = turn_deep_hue([blend(reds[at]), blend(greens[at]), blend(blues[at])], turn);
        [reds[at], greens[at], blues[at]] = [nearest_level(red), nearest_level(green), nearest_level(blue)];
    }
    let byte = |level: f32| (level + ROUNDER).to_bits() as u8;
    for (at, pixel) in pixels.iter_mut().enumerate() {
        *pixel = [byte(reds[at]), byte(greens[at]), byte(blues[at])];
    }
}

/// Unlike `f32::max`, which minds NaN, this is one instruction.
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// As `(level + 0.5) as u8`, for which there are no vector instructions.
fn nearest_level(level: f32) -> f32 {
    let level = smaller(larger(level + 0.5, 0.0), 255.0);
    let rounded = level + ROUNDER - ROUNDER;
    if rounded > level { rounded - 1.0 } else { rounded }
}

fn blend(value: u8, base: f32, factor: f32) -> u8 {
    (base + (f32::from(value) - base) * factor + 0.5) as u8
}

/// ITU-R 601 luma in 16-bit fixed point.
pub(super) fn luma([red, green, blue]: [u8; 3]) -> u8 {
    ((u32::from(red) * 19595 + u32::from(green) * 38470 + u32::from(blue) * 7471 + 0x8000) >> 16) as u8
}

pub(crate) fn deep_luma(pixel: &[f32]) -> f32 {
    if let [red, green, blue] = pixel { 0.299 * red + 0.587 * green + 0.114 * blue } else { pixel[0] }
}

/// Turns the hue of HSV by a part of the circle, keeping the largest and the smallest channel.
#[inline(always)]
fn turn_deep_hue([red, green, blue]: [f32; 3], turn: f32) -> [f32; 3] {
    let high = larger(larger(red, green), blue);
    let chroma = high - smaller(smaller(red, green), blue);
    let (start, rise) = match high {
        _ if high == red => (0.0, green - blue),
        _ if high == green => (2.0, blue - red),
        _ => (4.0, red - green),
    };
    let sextant = start + rise / larger(chroma, f32::MIN_POSITIVE);
    // A remainder of floats would cost more than all the rest.
    let wrap = |place: f32| if place < 6.0 { place } else { place - 6.0 };
    let turned = sextant + 6.0 * turn;
    let turned = if turned < 0.0 { turned + 6.0 } else { wrap(turned) };
    let channel = |phase: f32| {
        let place = wrap(phase + turned);
        high - chroma * smaller(larger(smaller(place, 4.0 - place), 0.0), 1.0)
    };
    [channel(5.0), channel(3.0), channel(1.0)]
}

/// The most by which a random crop's ratio of width to height strays.
const WIDEST: f64 = 4.0 / 3.0;

/// No [`random_crop`] has a smaller height or width than these.
pub(super) fn least_crop(width: usize, height: usize, min_area: f64, aspect: f64) -> [f64; 2] {
    let (width, height) = (width as f64, height as f64);
    let area = width * height * min_area / WIDEST;
    let drawn = [(area / aspect).sqrt().min(height), (area * aspect).sqrt().min(width)];
    [drawn[0].min(width / aspect * WIDEST), drawn[1].min(height * aspect * WIDEST)].map(|side| side.floor().max(1.0))
}

/// Left, top, width and height of a random crop, distributed as in torchvision's `RandomResizedCrop`. Its
/// ratio of width to height varies around `aspect`.
pub(super) fn random_crop(width: usize, height: usize, min_area: f64, aspect: f64, rng: &mut Rng) -> [usize; 4] {
    const LOG_WIDEST: f64 = 0.287_682_072_451_780_9;
    for _ in 0..10 {
        let area = (width * height) as f64 * rng.uniform(min_area, 1.0);
        // The platform's `exp` may differ in its last bit from machine to machine.
        let ratio = aspect * libm::exp(rng.uniform(-LOG_WIDEST, LOG_WIDEST));
        let (w, h) = ((area * ratio).sqrt().round() as usize, (area / ratio).sqrt().round() as usize);
        if (1..=width).contains(&w) && (1..=height).contains(&h) {
            return [rng.below(width - w + 1), rng.below(height - h + 1), w, h];
        }
    }
    let at_most = |side: usize, other: f64| side.min((other * WIDEST).round() as usize).max(1);
    let (w, h) = (at_most(width, height as f64 * aspect), at_most(height, width as f64 / aspect));
    [(width - w) / 2, (height - h) / 2, w, h]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_third_of_a_turn_rotates_the_channels() {
        for (turn, turned) in [(1.0 / 3.0, [10, 200, 50]), (-1.0 / 3.0, [50, 10, 200]), (0.0, [200, 50, 10])] {
            let mut pixels = [[200, 50, 10], [7; 3]];
            recolour(&mut pixels, 1.0, turn);
            assert_eq!(pixels, [turned, [7; 3]]);
        }
    }

    #[test]
    fn levels_are_rounded_as_by_a_cast() {
        for level in (-80..2200).map(|eighths| eighths as f32 / 8.0) {
            assert_eq!(nearest_level(level), f32::from((level + 0.5) as u8));
        }
    }

    #[test]
    fn random_crops_lie_inside_the_image() {
        let mut rng = Rng::keyed(&[1]);
        for _ in 0..2000 {
            let (width, height) = (1 + rng.below(60), 1 + rng.below(60));
            let [left, top, w, h] = random_crop(width, height, 0.08, rng.uniform(0.01, 9.0), &mut rng);
            assert!(w > 0 && h > 0 && left + w <= width && top + h <= height);
        }
    }
}
