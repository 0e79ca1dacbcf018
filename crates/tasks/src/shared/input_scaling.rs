//! Measuring how a graph scales an image before its first layer, whatever nodes spell that.

use std::collections::HashSet;

use onnxfit_data::{Batch, IMAGE, ImagePipeline, Layout, Normalize};
use onnxfit_error::ErrorKind;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Mode, Model, TraceOptions};
use onnxfit_runtime::{Program, Session, SessionOptions};
use onnxfit_tensor::{DType, Tensor, borrowed};

use crate::{Network, Result};

/// An operator with one of these in its name ends the scaling.
const LAYERS: [&str; 8] = ["Conv", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN", "GlobalAveragePool"];
/// A graph with only these before its first layer need not be run.
const COPYING: [&str; 8] = ["Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Pad"];

/// What a graph does to each channel of its input: `gain * (x - centre)`.
#[derive(Clone, Debug)]
pub struct InputScaling {
    gain: f64,
    centres: Vec<f64>,
}

impl InputScaling {
    /// The scaling, if the graph starts with one. It is measured on plain images of the pipeline's size.
    pub fn of(network: &Network, pipeline: &ImagePipeline, options: SessionOptions) -> Result<Option<Self>> {
        let Some(value) = before_first_layer(network.model()) else { return Ok(None) };
        let model = network.model().clone();
        let program = Program::new(move |b, inputs| {
            let options = TraceOptions::new().mode(Mode::Inference).float_type(DType::F32);
            let value = model.trace(b, inputs.iter(), &options)?.value(&value)?;
            Ok(b.output("value", value)?)
        });
        let (mut session, channels) = (Session::new(options), pipeline.channels.count());
        let mut run = |level: &dyn Fn(usize) -> f32| -> Result<Vec<f64>> {
            let area = pipeline.height * pipeline.width;
            let channel = |at: usize| if pipeline.layout == Layout::Nchw { at / area } else { at % channels };
            let image = Tensor::from_fn([&[1], &pipeline.shape()[..]].concat(), |at| level(channel(at)));
            let inputs = network.feed(&Batch::new([(IMAGE, image)])?)?;
            Ok(session.run(&program, &borrowed(&inputs))?["value"].to_vec())
        };
        let black = match run(&|_| 0.0) {
            // Whatever does not fit is reported when the model meets the data.
            Err(error) if error.kind() != ErrorKind::System => return Ok(None),
            black => black?,
        };
        let (grey, white) = (run(&|_| 0.5)?, run(&|_| 1.0)?);
        let mut found = Self { gain: 0.0, centres: Vec::new() };
        for channel in 0..channels {
            let lit = run(&|own| f32::from(own == channel))?;
            let response = |at: &usize| (lit[*at] - black[*at]).abs();
            let Some(at) = (0..lit.len()).max_by(|a, b| response(a).total_cmp(&response(b))) else { return Ok(None) };
            let gain = white[at] - black[at];
            let is_linear = (grey[at] - black[at] - gain / 2.0).abs() < 0.05 * gain.abs();
            if !is_linear {
                return Ok(None);
            }
            found.gain = found.gain.max(gain.abs());
            found.centres.push(-black[at] / gain);
        }
        Ok(Some(found))
    }

    fn centres_lie(&self, least: f64, most: f64) -> bool {
        self.centres.iter().all(|centre| (least..=most).contains(centre))
    }

    /// The range that the graph takes its input to have. A change that only trades one normalisation for another, as
    /// Inception's does, shows none.
    pub fn expects(&self) -> Option<Normalize> {
        if self.centres_lie(20.0, 235.0) || (self.gain < 1.0 / 30.0 && self.centres_lie(-1.0, 235.0)) {
            Some(Normalize::None)
        } else if self.centres_lie(0.12, 0.88) || (self.gain > 3.0 && !self.is_centring()) {
            Some(Normalize::Unit)
        } else {
            self.centres_lie(-1.01, -0.99).then_some(Normalize::Symmetric)
        }
    }

    /// Whether it subtracts anything.
    pub fn is_centring(&self) -> bool {
        !self.centres_lie(-0.01, 0.01)
    }

    /// What it multiplies by.
    pub fn gain(&self) -> f64 {
        self.gain
    }

    /// Whether it subtracts ImageNet's means with blue first, as models from Caffe do.
    pub fn expects_bgr(&self) -> bool {
        matches!(self.centres[..], [blue, green, red] if (green / blue - 1.123).abs() < 0.015 && (red / blue - 1.19).abs() < 0.015)
    }
}

/// What the first layer reads, or else the first output, unless that is just the input.
fn before_first_layer(model: &Model) -> Option<String> {
    let input = model.inputs().into_iter().next()?.name;
    let (mut reached, mut is_changed) = (HashSet::from([input.as_str()]), false);
    for node in model.graph().node.iter().filter(|node| !node.is("Shape")) {
        let Some(read) = node.reads().into_iter().find(|name| reached.contains(name)) else { continue };
        if is_layer(model, node) {
            return is_changed.then(|| read.to_owned());
        }
        is_changed |= !node.is_any(&COPYING);
        reached.extend(node.writes());
    }
    model.graph().output.first().filter(|_| is_changed).map(|output| output.name.clone())
}

fn is_layer(model: &Model, node: &NodeProto) -> bool {
    let is_named = |node: &NodeProto| LAYERS.iter().any(|word| node.op_type.contains(word));
    match model.function(node) {
        Some(function) => function.node.iter().any(|inner| is_named(inner) || model.function(inner).is_some()),
        None => is_named(node) && !scales_channels(model, node),
    }
}

/// Whether a convolution or a product has one weight for each of three channels, and no more.
fn scales_channels(model: &Model, node: &NodeProto) -> bool {
    let is_small =
        |name: &&String| model.stored(name).is_some_and(|stored| matches!(stored.dims[..], [3, 1 | 3, 1, 1] | [3, 3]));
    let weights = node.input.get(1).filter(is_small).and_then(|name| model.tensor(name).ok());
    weights.is_some_and(|weights| weights.to_vec::<f64>().iter().filter(|&&weight| weight != 0.0).count() == 3)
}
