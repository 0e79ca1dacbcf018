//! What a network makes of a sample before its head: the vector by which samples are compared.

use onnxfit_engine::Computation;
use onnxfit_onnx::{Mode, TraceOptions};

use crate::Network;
use crate::shared::head::Head;

pub(crate) const EMBEDDINGS: &str = "embeddings";

/// A row for each sample: what the head reads, averaged over a map's positions. With no head, it is the output.
pub(crate) fn embeddings(network: Network) -> Computation {
    let head = Head::find(&network).ok();
    let name = head.as_ref().map_or(network.output().to_owned(), |head| head.input(&network));
    Computation::forward(move |scope| {
        let trace = network.trace(scope, TraceOptions::new().mode(Mode::Inference), std::slice::from_ref(&name))?;
        let (b, value) = (scope.b, trace.value(&name)?);
        let (shape, rows) = (b.shape(value), scope.model_inputs().next().map_or(1, |(_, input)| b.shape(input)[0]));
        let is_vector = shape.iter().skip(1).filter(|&&size| size > 1).count() <= 1;
        let width = match shape[..] {
            [first, ..] if first == rows && is_vector => b.ty(value).count() / rows,
            [first, channels, _, _] if first == rows => channels,
            _ => {
                return Err(network
                    .model()
                    .refusal(format!("it has no one vector for each sample: `{name}` is {shape:?}")));
            }
        };
        let positions = b.reshape(value, [rows, width, b.ty(value).count() / (rows * width)])?;
        Ok(b.output(EMBEDDINGS, b.mean(positions, &[2])?)?)
    })
}
