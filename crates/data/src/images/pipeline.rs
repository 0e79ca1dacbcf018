//! The settings that turn an image into a model's input.

use onnxfit_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::{Augment, Image, Rules, Transformer};
use crate::limits::check_sample_bytes;
use crate::{Error, Result, Rng};

const MAX_SIDE: usize = 16384;

/// How an image is made to fit the input's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Resize {
    /// Keep the aspect ratio, and cut off what sticks out on both sides.
    #[default]
    Crop,
    /// Scale each axis on its own.
    Stretch,
    /// Keep the aspect ratio, and pad both sides with gray (114).
    Letterbox,
}

/// The size that an image is given before its centre is cut out, or padded with black, to the input's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "to", content = "size", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scaled {
    /// The size that it has.
    Own,
    /// The shorter side gets this length.
    Shorter(usize),
    /// This height and width.
    Exact([usize; 2]),
    /// The largest size within this height and width.
    Within([usize; 2]),
}

impl Scaled {
    /// The height and the width that an image of this size gets.
    pub(super) fn size(self, own: [f64; 2]) -> [f64; 2] {
        let scale = match self {
            Self::Own => 1.0,
            Self::Shorter(side) => side as f64 / own[0].min(own[1]),
            Self::Exact(size) => return size.map(|side| side.max(1) as f64),
            Self::Within([height, width]) => (height as f64 / own[0]).min(width as f64 / own[1]),
        };
        own.map(|side| (side * scale + 1e-6).floor().max(1.0))
    }
}

/// The resampling filter. Both smooth when they shrink, as Pillow's do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Filter {
    /// A triangle.
    #[default]
    Bilinear,
    /// A Catmull-Rom spline.
    Bicubic,
}

/// The channels of the input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Channels {
    /// Red, green, blue.
    #[default]
    Rgb,
    /// Blue, green, red.
    Bgr,
    /// One channel of ITU-R 601 luma.
    #[serde(alias = "grey")]
    Gray,
}

impl Channels {
    /// The number of channels.
    pub fn count(self) -> usize {
        if self == Self::Gray { 1 } else { 3 }
    }
}

/// The order of the input's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Layout {
    /// Channels before rows.
    #[default]
    Nchw,
    /// Channels last.
    Nhwc,
}

/// The usual choices of mean and standard deviation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Normalize {
    /// What a model records, if there is one. Else from 0 to 1 for gray images, and ImageNet's for colours.
    #[default]
    Auto,
    /// ImageNet's statistics.
    Imagenet,
    /// From 0 to 1.
    Unit,
    /// From -1 to 1.
    Symmetric,
    /// From 0 to 255.
    None,
}

/// Turns images into `float32` input. It serialises, to be stored with a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImagePipeline {
    /// The input's height.
    pub height: usize,
    /// The input's width.
    pub width: usize,
    /// How an image is made to fit.
    pub resize: Resize,
    /// The part of each side that [`Resize::Crop`] keeps of the largest crop: 0.875 is "resize to 256, crop 224".
    pub crop_fraction: f64,
    /// Takes the place of `resize` and `crop_fraction`, for an image processor whose steps those cannot express.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaled: Option<Scaled>,
    /// The resampling filter.
    pub filter: Filter,
    /// The input's channels.
    pub channels: Channels,
    /// The order of the input's axes.
    pub layout: Layout,
    /// Subtracted from values on a scale of 0 to 1: one number, or one for each channel in the input's order.
    pub mean: Vec<f32>,
    /// Divides the values after that: one number, or one for each channel.
    pub std: Vec<f32>,
    /// The levels that `mean` and `std` already take for black and white, if those are not 0 and 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels: Option<[f32; 2]>,
    /// Random changes, for training.
    #[serde(default)]
    pub augment: Augment,
}

impl ImagePipeline {
    /// A central crop of this size in NCHW, from 0 to 1, with no augmentation.
    pub fn new(height: usize, width: usize, channels: Channels) -> Self {
        Self {
            height,
            width,
            resize: Resize::Crop,
            crop_fraction: 1.0,
            scaled: None,
            filter: Filter::Bilinear,
            channels,
            layout: Layout::Nchw,
            mean: vec![0.0],
            std: vec![1.0],
            levels: None,
            augment: Augment::default(),
        }
    }

    /// Sets the mean and the standard deviation, to suit the channels.
    #[must_use]
    pub fn normalize(self, normalize: Normalize) -> Self {
        let (mean, std) = match (normalize, self.channels) {
            (Normalize::Auto | Normalize::Imagenet, Channels::Rgb) => {
                (vec![0.485, 0.456, 0.406], vec![0.229, 0.224, 0.225])
            }
            (Normalize::Auto | Normalize::Imagenet, Channels::Bgr) => {
                (vec![0.406, 0.456, 0.485], vec![0.225, 0.224, 0.229])
            }
            (Normalize::Imagenet, Channels::Gray) => (vec![0.449], vec![0.226]),
            (Normalize::Auto | Normalize::Unit, _) => (vec![0.0], vec![1.0]),
            (Normalize::Symmetric, _) => (vec![0.5], vec![0.5]),
            (Normalize::None, _) => (vec![0.0], vec![1.0 / 255.0]),
        };
        Self { mean, std, levels: None, ..self }
    }

    /// Sets the augmentation. `Augment::default()` turns it off, for scoring and prediction.
    #[must_use]
    pub fn augment(self, augment: Augment) -> Self {
        Self { augment, ..self }
    }

    /// The shape of one sample.
    pub fn shape(&self) -> [usize; 3] {
        match self.layout {
            Layout::Nchw => [self.channels.count(), self.height, self.width],
            Layout::Nhwc => [self.height, self.width, self.channels.count()],
        }
    }

    /// Says what is wrong with the settings, if anything.
    pub fn check(&self) -> Result<()> {
        let channels = self.channels.count();
        let fault = if ![self.height, self.width].iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            format!("the image size is {}x{}, but each side must be 1 to {MAX_SIDE}", self.height, self.width)
        } else if let Err(cause) = check_sample_bytes((self.height * self.width * channels * size_of::<f32>()) as u64) {
            format!("the image size is {}x{}, and {cause}", self.height, self.width)
        } else if ![self.mean.len(), self.std.len()].iter().all(|&len| len == 1 || len == channels) {
            format!("the mean and the standard deviation each need 1 number, or one for each of {channels} channels")
        } else if !self.mean.iter().chain(&self.std).all(|x| x.is_finite()) || self.std.iter().any(|&std| std <= 0.0) {
            "the mean must be finite, and the standard deviation above 0".into()
        } else if !(0.01..=1.0).contains(&self.crop_fraction) {
            format!("the crop fraction must be 0.01 to 1, not {}", self.crop_fraction)
        } else {
            return self.augment.check();
        };
        Err(Error::Options(fault))
    }

    /// One image as a sample, with no batch axis. `rng` drives the augmentation.
    pub fn apply(&self, image: &Image, mut rng: Rng) -> Result<Tensor> {
        self.check()?;
        let mut sample = Tensor::zeros(DType::F32, self.shape());
        Transformer::new(self, Rules::Current)
            .write_pixels(image.view(), &mut rng, sample.values_mut()?)
            .map_err(Error::Options)?;
        Ok(sample)
    }

    /// A sample of this pipeline as an image again, to show what the model saw. `None` if its size differs.
    pub fn image(&self, sample: &[f32]) -> Option<Image> {
        let (pixels, channels) = (self.height * self.width, self.channels.count());
        if self.check().is_err() || sample.len() != pixels * channels {
            return None;
        }
        let byte = |index: usize| {
            let (pixel, colour) = (index / channels, index % channels);
            let channel = if self.channels == Channels::Bgr { 2 - colour } else { colour };
            let at = if self.layout == Layout::Nchw { channel * pixels + pixel } else { pixel * channels + channel };
            let (mean, std) = self.statistics(channel);
            ((sample[at] * std + mean) * 255.0).round() as u8
        };
        Image::new(self.height, self.width, channels, (0..sample.len()).map(byte).collect())
    }

    pub(crate) fn statistics(&self, channel: usize) -> (f32, f32) {
        (self.mean[channel % self.mean.len()], self.std[channel % self.std.len()])
    }
}
