//! What the losses and the decoders of all families share: tracing the layers, and moving data to and from the host.

use onnxfit_data::{BOXES, TARGET};
use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Value};
use onnxfit_objects::{Candidate, Object};
use onnxfit_onnx::{Trace, TraceOptions};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::geometry::Geometry;
use super::parts::{Maps, Parts};
use crate::detect::tensors::{floats, shaped};
use crate::{Network, Result};

/// The name under which a batch's field, or an earlier pass's result, enters a graph.
pub fn input_name(field: &str) -> String {
    format!("onnxfit::{field}")
}

/// One graph of a detector.
pub struct Pass<'a> {
    pub b: &'a Builder,
    pub scope: &'a Scope<'a>,
    pub network: &'a Network,
    pub options: TraceOptions,
    pub parts: &'a Parts,
    pub geometry: &'a Geometry,
}

impl<'a> Pass<'a> {
    /// The layers from the images on.
    pub fn body(&self) -> Result<Trace<'a>> {
        self.trace(&Vec::from_iter(self.scope.model_inputs()))
    }

    /// The layers that follow these values.
    pub fn trace(&self, given: &[(&str, Value)]) -> Result<Trace<'a>> {
        let weights = self.network.weights().iter().map(|weight| &weight.name);
        self.scope.trace(
            self.network.model(),
            given,
            self.options.clone().parameters(weights).float_type(DType::F32),
            &[],
        )
    }

    /// `[N, anchors, width]`.
    pub fn by_anchor(&self, trace: &Trace<'_>, maps: &Maps) -> Result<Value> {
        let (b, mut levels) = (self.b, Vec::new());
        for (name, anchors) in maps.values.iter().zip(&self.geometry.anchors.levels) {
            let map = b.move_axis(trace.value(name)?, 1, 3)?;
            let images = b.shape(map)[0];
            levels.push(b.reshape(map, [images, anchors.len(), b.count(map) / images / anchors.len()])?);
        }
        Ok(b.concat(&levels, 1)?)
    }

    /// The batch's classes and boxes.
    pub fn truth(&self) -> Result<[Value; 2]> {
        Ok([self.scope.input(&input_name(TARGET))?, self.scope.input(&input_name(BOXES))?])
    }

    /// Calls a function in each run. Its results need only have the right number of elements.
    pub fn host<const N: usize>(
        &self,
        name: &str,
        inputs: &[Value],
        types: [TensorType; N],
        function: impl Fn(&[Tensor]) -> [Tensor; N] + Send + Sync + 'static,
    ) -> Result<[Value; N]> {
        let results =
            self.b.host(name, inputs, types.to_vec(), move |inputs| shaped(function(inputs).into(), &types))?;
        Ok(std::array::from_fn(|at| results[at]))
    }

    /// The sum of each element of `terms` times its weight.
    pub fn weighted_sum(&self, terms: Value, weights: Value) -> Result<Value> {
        Ok(self.b.sum_all(self.b.mul(terms, weights)?)?)
    }

    /// Huber's loss divided by `beta`, which is where it turns from a square to a line.
    pub fn smooth_l1(&self, predicted: Value, wanted: Value, beta: f64) -> Result<Value> {
        let (b, distance) = (self.b, self.b.abs(self.b.sub(predicted, wanted)?)?);
        let inner = b.min(distance, b.scalar_like(distance, beta))?;
        Ok(b.mul_scalar(b.mul(inner, b.sub(distance, b.mul_scalar(inner, 0.5)?)?)?, beta.recip())?)
    }

    /// Declares boxes, labels and scores as the outputs of any detector that gives final ones.
    pub fn output_detections(&self, detections: &[Value]) -> Result<()> {
        Ok(detections.iter().enumerate().try_for_each(|(at, &value)| self.b.output(&at.to_string(), value))?)
    }
}

pub fn float_type(shape: &[usize]) -> TensorType {
    TensorType::new(DType::F32, shape)
}

pub fn index_type(shape: &[usize]) -> TensorType {
    TensorType::new(DType::I64, shape)
}

/// Each image's objects in the resized image, without the padding that follows them.
pub fn objects_of(classes: &Tensor, boxes: &Tensor, geometry: &Geometry) -> Vec<Vec<Object>> {
    let mut images = crate::detect::tensors::objects_of(classes, boxes);
    images.iter_mut().flatten().for_each(|object| object.corners = geometry.to_resized(object.corners));
    images
}

/// A tensor's rows of four.
pub fn quads(tensor: &Tensor) -> &[[f32; 4]] {
    floats(tensor).as_chunks().0
}

/// The types of what [`detections`] gives.
pub fn detection_types(limit: usize) -> [TensorType; 3] {
    [float_type(&[limit, 4]), index_type(&[limit]), float_type(&[limit])]
}

/// Boxes in the input's pixels, labels and scores. Rows beyond those that were found have a score of 0.
pub fn detections(found: &[Candidate], limit: usize, geometry: &Geometry) -> [Tensor; 3] {
    let rows = || (0..limit).map(|at| found.get(at).copied().unwrap_or_default());
    [
        Tensor::vector(rows().flat_map(|one| geometry.to_input(one.corners)).collect()),
        Tensor::vector(rows().map(|one| one.group as i64).collect()),
        Tensor::vector(rows().map(|one| one.score).collect()),
    ]
}
