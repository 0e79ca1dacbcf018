//! Decoding images, and turning them into a model's input.

mod augment;
mod decode;
mod deep;
mod orientation;
mod pipeline;
mod placement;
mod plan;
mod planes;
mod symmetry;
mod tiff;
mod transform;

pub use augment::Augment;
pub(crate) use decode::{IMAGE_EXTENSIONS, Rules, is_image, is_later_image_name, upright_size, warn_of_range};
pub use decode::{Image, is_image_name};
pub use pipeline::{Channels, Filter, ImagePipeline, Layout, Normalize, Resize, Scaled};
pub use placement::{PLACEMENTS, Placement};
pub(crate) use planes::Planes;
pub use symmetry::Symmetry;
pub(crate) use transform::{Transformer, View};
