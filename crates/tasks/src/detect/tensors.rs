//! What a detector's network gives and its loss takes, in the graph and on the host.

use onnxfit_graph::Value;
use onnxfit_objects::Object;
use onnxfit_tensor::{Tensor, TensorType};

/// What a detector makes of `N` images, at each of `A` cells or queries.
#[derive(Clone, Copy)]
pub(super) struct RawPredictions {
    /// `[N, A, C]`.
    pub logits: Value,
    /// `[N, A, 4]`: corners, in input pixels.
    pub boxes: Value,
    pub masks: Option<MaskPredictions>,
    /// `[N, A, points, 2 or 3]`: x and y in input pixels, and perhaps the logit of a score.
    pub keypoints: Option<Value>,
}

/// A mask's logits are the sum of the prototypes, weighted by a cell's coefficients.
#[derive(Clone, Copy)]
pub(crate) struct MaskPredictions {
    /// `[N, A, P]`.
    pub coefficients: Value,
    /// `[N, P, height, width]`.
    pub prototypes: Value,
}

/// The true objects of `N` images, as the loader gives them.
#[derive(Clone, Copy)]
pub(super) struct Targets {
    pub classes: Value,
    pub boxes: Value,
    pub masks: Option<Value>,
    pub keypoints: Option<Value>,
}

pub(crate) fn floats(tensor: &Tensor) -> &[f32] {
    tensor.values().expect("detectors are traced in float32")
}

/// The rows of a tensor's first axis.
pub(super) fn rows(tensor: &Tensor) -> std::slice::Chunks<'_, f32> {
    floats(tensor).chunks((tensor.count() / tensor.shape()[0].max(1)).max(1))
}

/// Gives flat results the shapes that were declared for them.
pub(super) fn shaped(results: Vec<Tensor>, types: &[TensorType]) -> Vec<Tensor> {
    let shaped = |(result, ty): (&Tensor, &TensorType)| result.reshape(&ty.shape[..]).expect("it was made to measure");
    results.iter().zip(types).map(shaped).collect()
}

/// Each image's objects, without the padding that follows them.
pub(super) fn objects_of(classes: &Tensor, boxes: &Tensor) -> Vec<Vec<Object>> {
    let object = |(&class, &corners): (&i64, &[f32; 4])| Some(Object { class: class.try_into().ok()?, corners });
    let all = classes.to_vec::<i64>();
    let images = all.chunks(classes.shape()[1]).zip(rows(boxes));
    images.map(|(classes, boxes)| classes.iter().zip(boxes.as_chunks().0).map_while(object).collect()).collect()
}
