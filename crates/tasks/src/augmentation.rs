//! The values of `--augment`, and the random changes that they stand for.

use std::fmt;
use std::str::FromStr;

use onnxfit_data::{Augment, ImagePipeline};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Random changes to training images. A list is parsed, as in `"crop,colour".parse()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Augmentation {
    /// There are none.
    None,
    /// Those that suit the task, and that leave the targets of this data as they are.
    Standard,
    /// Those of a list.
    Only(Transforms),
}

/// One kind of random change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transform {
    Crop,
    Scale,
    Shift,
    Mirror,
    UpsideDown,
    Rotate,
    Colour,
    Mosaic,
}

/// Each transform's name, and then others that people know it by.
const NAMES: [(Transform, &[&str]); 8] = [
    (Transform::Crop, &["crop"]),
    (Transform::Scale, &["scale", "zoom"]),
    (Transform::Shift, &["shift", "translate"]),
    (Transform::Mirror, &["mirror", "flip", "hflip"]),
    (Transform::UpsideDown, &["upside-down", "vflip"]),
    (Transform::Rotate, &["rotate"]),
    (Transform::Colour, &["colour", "color"]),
    (Transform::Mosaic, &["mosaic"]),
];

/// A set of random changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transforms(u8);

impl FromIterator<Transform> for Transforms {
    fn from_iter<I: IntoIterator<Item = Transform>>(transforms: I) -> Self {
        Self(transforms.into_iter().fold(0, |bits, transform| bits | 1 << transform as u8))
    }
}

#[doc(hidden)]
impl Transforms {
    pub fn has(self, transform: Transform) -> bool {
        self.0 & 1 << transform as u8 != 0
    }

    #[must_use]
    pub fn without(self, transform: Transform) -> Self {
        Self(self.0 & !(1 << transform as u8))
    }

    /// The changes, each at its one strength.
    pub fn augment(self, pipeline: &ImagePipeline) -> Augment {
        let strength = |transform, strength: f64| if self.has(transform) { strength } else { 0.0 };
        let mut augment = Augment::default();
        augment.min_crop_area = self.has(Transform::Crop).then_some(0.3);
        augment.crop_follows_resize = true;
        (augment.zoom, augment.translate) = (strength(Transform::Scale, 0.25), strength(Transform::Scale, 0.05));
        augment.shift = if self.has(Transform::Shift) { (pipeline.height.min(pipeline.width) / 16).max(1) } else { 0 };
        (augment.flip, augment.flip_vertical) = (self.has(Transform::Mirror), self.has(Transform::UpsideDown));
        (augment.rotate, augment.mosaic) = (strength(Transform::Rotate, 15.0), strength(Transform::Mosaic, 0.5));
        [augment.brightness, augment.contrast, augment.saturation, augment.hue] =
            [0.2, 0.2, 0.2, 0.015].map(|most| strength(Transform::Colour, most));
        augment
    }
}

impl From<Transforms> for Augmentation {
    fn from(transforms: Transforms) -> Self {
        if transforms == Transforms::default() { Self::None } else { Self::Only(transforms) }
    }
}

impl FromStr for Augmentation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let transform = |word: &str| {
            let found = NAMES.iter().find(|(_, names)| names.contains(&word)).map(|(transform, _)| *transform);
            found.ok_or_else(|| {
                format!("expected `none`, `standard` or a list from {}", NAMES.map(|(_, names)| names[0]).join(", "))
            })
        };
        let lower = text.to_lowercase();
        let transforms: Transforms = match Vec::from_iter(lower.split([',', ' ']).filter(|word| !word.is_empty()))[..] {
            [] | ["none"] => return Ok(Self::None),
            ["standard"] => return Ok(Self::Standard),
            ref words => words.iter().map(|word| transform(word)).collect::<Result<_, _>>()?,
        };
        if transforms.has(Transform::Crop) && transforms.has(Transform::Scale) {
            return Err("`crop` already changes the scale, so give it or `scale`".into());
        }
        Ok(transforms.into())
    }
}

impl fmt::Display for Augmentation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Standard => f.write_str("standard"),
            Self::Only(transforms) => {
                let names = NAMES.iter().filter(|(transform, _)| transforms.has(*transform)).map(|(_, names)| names[0]);
                f.write_str(&Vec::from_iter(names).join(","))
            }
        }
    }
}

impl Serialize for Augmentation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Augmentation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_type_it_and_written_one_way() {
        let written = |text: &str| text.parse::<Augmentation>().map(|parsed| parsed.to_string());
        assert_eq!(written("Color, flip,crop,crop").unwrap(), "crop,mirror,colour");
        assert_eq!([" None", "standard", ""].map(|text| written(text).unwrap()), ["none", "standard", "none"]);
        assert!(["blur", "none,crop", "crop,scale"].iter().all(|text| written(text).is_err()));
    }
}
