//! Decoding images, and turning them into a model's input.

mod augment;
mod decode;
mod pipeline;
mod placement;
mod plan;
mod transform;

pub use augment::Augment;
pub use decode::Image;
pub(crate) use decode::{IMAGE_EXTENSIONS, is_image, is_image_name, upright_size};
pub use pipeline::{Channels, Filter, ImagePipeline, Layout, Normalize, Resize, Scaled};
pub use placement::{PLACEMENTS, Placement};
pub(crate) use transform::{Transformer, View};
