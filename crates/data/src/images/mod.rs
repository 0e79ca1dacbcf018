//! Decoding images, and turning them into a model's input.

mod augment;
mod bilinear;
mod decode;
mod deep;
mod orientation;
mod photo;
mod pipeline;
mod placement;
mod plan;
mod planes;
mod symmetry;
pub(crate) mod tiff;
mod transform;

pub use augment::Augment;
pub(crate) use augment::deep_luma;
pub(crate) use decode::{Encoded, check_size, damaged, decode_upright, png_orientation};
pub(crate) use decode::{IMAGE_EXTENSIONS, Rules, is_image, is_later_image_name, upright_size};
pub use decode::{Image, is_image_name};
pub(crate) use deep::{DeepImage, STEP_OF_16_BITS};
pub use pipeline::{Channels, Filter, ImagePipeline, Layout, Normalize, Resize, Scaled};
pub use placement::{PLACEMENTS, Placement};
pub(crate) use planes::Planes;
pub use symmetry::Symmetry;
pub(crate) use transform::{Transformer, View};
