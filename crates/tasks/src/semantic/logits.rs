//! From a segmenter's output, in whatever form, to logits and their loss.

use onnxfit_data::Layout;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::Trace;
use onnxfit_tensor::{DType, Tensor};

use crate::shared::maps::Map;
use crate::shared::network::Activation;
use crate::{Network, Result};

/// A batch's logits, as samples, rows, columns and classes.
pub(super) struct Logits {
    pub values: Value,
    /// Whether each class is a yes or a no of its own, as under a Sigmoid with several channels.
    are_separate: bool,
}

impl Logits {
    /// Those behind the network's scored output, for inputs of this size and layout.
    pub fn of(b: &Builder, network: &Network, trace: &Trace<'_>, input: ([usize; 2], Layout)) -> Result<Self> {
        Self::new(b, network, network.logits_in(b, trace)?, input)
    }

    pub fn new(b: &Builder, network: &Network, values: Value, (size, layout): ([usize; 2], Layout)) -> Result<Self> {
        let shape = b.shape(values);
        // An export's `squeeze()` also removes the batch axis of a lone sample.
        let (samples, sample) = if shape.len() == 2 { (1, &shape[..]) } else { (shape[0], &shape[1..]) };
        let Some(Map { layout, channels, size: [rows, columns] }) = Map::new(sample, size, layout) else {
            return Err(network.model().refusal(format!("its output `{}` has shape {shape:?}", network.output())));
        };
        let mut values = match layout {
            Layout::Nchw if channels > 1 => b.move_axis(values, 1, 3)?,
            _ => b.reshape(values, [samples, rows, columns, channels])?,
        };
        if channels == 1 {
            values = b.concat(&[b.full_like(values, 0.0)?, values], 3)?;
        }
        Ok(Self { values, are_separate: channels > 1 && network.activation() == Some(Activation::Sigmoid) })
    }

    /// The terms of the loss, shaped like `targets`. Those of void pixels are zero.
    pub fn terms(&self, b: &Builder, targets: Value, smoothing: f64) -> Result<Value> {
        let shape = b.shape(targets);
        // Samples that only fill a batch up to the model's fixed size do not count.
        let logits = enlarged(b, b.narrow(self.values, 0, 0, shape[0])?, [shape[1], shape[2]])?;
        if !self.are_separate {
            return Ok(b.cross_entropy(logits, targets, 3, smoothing)?);
        }
        let (classes, targets) = (b.shape(logits)[3], b.unsqueeze(b.cast(targets, DType::F32)?, 3)?);
        let one_hot = b.equal(targets, b.constant(Tensor::from_fn([1, 1, 1, classes], |class| class as f32)))?;
        let smoothed = b.add_scalar(b.mul_scalar(b.cast(one_hot, DType::F32)?, 1.0 - smoothing)?, smoothing / 2.0)?;
        let counted = b.greater_or_equal(targets, b.scalar_like(targets, 0.0))?;
        let terms = b.mask(counted, b.binary_cross_entropy(logits, smoothed)?)?;
        Ok(b.mul_scalar(b.reshape(b.sum(terms, &[3])?, shape)?, (classes as f64).recip())?)
    }
}

/// Bilinear interpolation between the centres of cells, as two matrix products, which are fast both ways.
fn enlarged(b: &Builder, logits: Value, [height, width]: [usize; 2]) -> Result<Value> {
    let [samples, rows, columns, classes] = b.shape(logits)[..] else { unreachable!("logits have four axes") };
    if [rows, columns] == [height, width] {
        return Ok(logits);
    }
    let matrix = |from: usize, to: usize| {
        b.constant(Tensor::from_fn([to, from], |at| {
            let place = (((at / from) as f64 + 0.5) * from as f64 / to as f64 - 0.5).clamp(0.0, (from - 1) as f64);
            (1.0 - (place - (at % from) as f64).abs()).max(0.0) as f32
        }))
    };
    let wide = b.matmul(matrix(columns, width), logits)?;
    let whole = b.matmul(matrix(rows, height), b.reshape(wide, [samples, rows, width * classes])?)?;
    Ok(b.reshape(whole, [samples, height, width, classes])?)
}
