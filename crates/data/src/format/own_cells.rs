//! Texts and images of any size in a reader's batch, which can only hold tensors. Each is a padded row of bytes, and an
//! ending of the tensor's name says what the rows are.

use std::borrow::Cow;

use onnxfit_tensor::{DType, Tensor, TensorType};

use super::Value;
use crate::Image;

const TEXTS: &str = "\0texts";
const IMAGES: &str = "\0images";
/// A row starts with its cell's shape: an image's, or a text's length and two ones.
type Shape = [usize; 3];

fn column<'a>(name: String, cells: impl Iterator<Item = (Shape, &'a [u8])> + Clone) -> (String, Tensor) {
    let width = size_of::<Shape>() + cells.clone().map(|(_, bytes)| bytes.len()).max().unwrap_or(0);
    let mut rows = vec![0; cells.clone().count() * width];
    for (row, (shape, bytes)) in rows.chunks_exact_mut(width).zip(cells) {
        let (start, rest) = row.split_at_mut(size_of::<Shape>());
        start.copy_from_slice(bytemuck::cast_slice(&shape));
        rest[..bytes.len()].copy_from_slice(bytes);
    }
    (name, Tensor::new([rows.len() / width, width], rows).expect("the rows fill the shape"))
}

/// A text or a class's name for each sample, as an item of what a [`ChunkReader`](crate::ChunkReader) decodes for
/// `train`, `evaluate` or `predict`. They are read as a table's would be.
pub fn text_column(name: &str, texts: &[impl AsRef<str>]) -> (String, Tensor) {
    column(format!("{name}{TEXTS}"), texts.iter().map(|text| ([text.as_ref().len(), 1, 1], text.as_ref().as_bytes())))
}

/// As [`text_column`], for images of any sizes. They are resized, augmented and normalised as files would be.
pub fn image_column(name: &str, images: &[Image]) -> (String, Tensor) {
    let cells = images.iter().map(|image| ([image.height(), image.width(), image.channels()], image.pixels()));
    column(format!("{name}{IMAGES}"), cells)
}

/// The name of the column that a tensor of this name holds.
pub(super) fn column_name(name: &str) -> &str {
    name.strip_suffix(TEXTS).or(name.strip_suffix(IMAGES)).unwrap_or(name)
}

pub(super) fn holds_images(name: &str) -> bool {
    name.ends_with(IMAGES)
}

/// The cell for the bytes of one of a tensor's rows.
pub(super) fn cell((name, tensor): &(String, Tensor), row: &[u8]) -> Value<'static> {
    let array = |dtype, shape: &[usize], bytes: &[u8]| {
        Value::Array(Cow::Owned(TensorType::new(dtype, shape)), bytes.to_vec().into())
    };
    if column_name(name) == name {
        return array(tensor.dtype(), &tensor.shape()[1..], row);
    }
    let unpadded = row.split_at_checked(size_of::<Shape>()).and_then(|(start, rest)| {
        let shape: Shape = bytemuck::pod_read_unaligned(start);
        Some((shape, rest.get(..onnxfit_tensor::shape::checked_count(&shape)?)?))
    });
    match unpadded {
        Some((shape, pixels)) if holds_images(name) => array(DType::U8, &shape, pixels),
        Some((_, text)) => Value::Text(String::from_utf8_lossy(text).into_owned().into()),
        None => Value::Bad("its tensor was changed after it was made".into()),
    }
}
