//! Targets and answers that have a value for each pixel: masks, and whole pictures.

mod class_map;
mod codes;
mod mask_image;
mod picture;

pub use class_map::{ClassMap, VOID};
pub use codes::{Code, MaskCodes};
pub(crate) use mask_image::MaskImage;
pub use picture::{Picture, Region};
