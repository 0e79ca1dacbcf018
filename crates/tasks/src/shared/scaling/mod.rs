//! Training on standardised columns and targets, in a model that takes and gives raw ones.
//!
//! The first and the last dense layer absorb the scaling when the model is saved, so its graph does not change.

mod choosing;

use onnxfit_data::Batch;
use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::Model;
use onnxfit_tensor::{DType, Tensor};

pub use choosing::standardised;

use crate::shared::head::{Layer, sole_consumer};
use crate::shared::network::RELABELLING;
use crate::{Network, Result};

/// Sums over the rows of a table, from which each column's mean and spread follow.
#[derive(Clone, Debug, Default)]
struct Columns {
    rows: f64,
    means: Vec<f64>,
    squared_deviations: Vec<f64>,
}

impl Columns {
    fn add(&mut self, tensor: &Tensor, samples: usize) {
        let width = tensor.count() / tensor.shape()[0];
        self.means.resize(width, 0.0);
        self.squared_deviations.resize(width, 0.0);
        for row in tensor.to_vec::<f64>().chunks(width.max(1)).take(samples) {
            self.rows += 1.0;
            for ((value, mean), sum) in row.iter().zip(&mut self.means).zip(&mut self.squared_deviations) {
                let before = value - *mean;
                *mean += before / self.rows;
                *sum += before * (value - *mean);
            }
        }
    }

    /// With no bias to absorb a shift, columns are only scaled.
    fn standardiser(&self, layer: Layer, width: usize) -> Option<Affine> {
        let has_bias = layer.bias.is_some();
        let column = |(&mean, sum): (&f64, &f64)| {
            let (shift, variance) =
                if has_bias { (mean, sum / self.rows) } else { (0.0, sum / self.rows + mean * mean) };
            (shift as f32, if variance > 0.0 { variance.sqrt() as f32 } else { 1.0 })
        };
        let (shift, scale): (Vec<f32>, Vec<f32>) = self.means.iter().zip(&self.squared_deviations).map(column).unzip();
        let is_sound = shift.iter().all(|shift| shift.is_finite()) && scale.iter().all(|scale| scale.is_normal());
        (is_sound && shift.len() == width).then_some(Affine { layer, shift, scale })
    }
}

/// The means and spreads of a data set's inputs and targets.
#[derive(Clone, Debug, Default)]
struct Moments {
    inputs: Columns,
    targets: Columns,
}

impl Moments {
    /// Adds the samples of a batch.
    pub fn add(&mut self, network: &Network, batch: &Batch) -> Result<()> {
        self.inputs.add(&network.feed(batch)?[0].1, batch.len());
        batch.target().into_iter().for_each(|target| self.targets.add(target, batch.len()));
        Ok(())
    }
}

/// `raw = standard * scale + shift` for each column, and the layer beside it.
#[derive(Clone, Debug)]
struct Affine {
    layer: Layer,
    shift: Vec<f32>,
    scale: Vec<f32>,
}

impl Affine {
    fn constants(&self, b: &Builder, like: Value) -> onnxfit_graph::Result<[Value; 2]> {
        let shape = &b.shape(like)[1..];
        let [shift, scale] = [&self.shift, &self.scale].map(|values| b.constant(Tensor::vector(values.clone())));
        Ok([b.reshape(shift, shape)?, b.reshape(scale, shape)?])
    }

    /// Whether raw values are already of a size that fresh weights suit.
    fn is_mild(&self) -> bool {
        let sizes = self.shift.iter().zip(&self.scale).map(|(shift, scale)| shift.hypot(*scale));
        (0.3..=3.0).contains(&sizes.fold(0.0, f32::max))
            && self.scale.iter().filter(|&&s| s < 0.1).count() * 2 < self.scale.len()
    }

    /// Each column's `(factor, term)`: from standard to raw values, or the other way.
    fn maps(&self, to_raw: bool) -> Vec<(f64, f64)> {
        let columns = self.scale.iter().zip(&self.shift).map(|(&scale, &shift)| (f64::from(scale), f64::from(shift)));
        columns.map(|(scale, shift)| if to_raw { (scale, shift) } else { (1.0 / scale, -shift / scale) }).collect()
    }

    /// Calls `change` with each weight's input and output index and the biases, then `finish` with the biases.
    fn rewrite(
        &self,
        model: &Model,
        change: impl Fn(&mut f64, usize, usize, &mut [f64]),
        finish: impl Fn(&mut [f64]),
    ) -> Result<Model> {
        let Layer { weight, bias, output_axis, .. } = &self.layer;
        let mut weights = model.tensor(&weight.name)?.cast(DType::F64);
        let zeros = || Ok(Tensor::zeros(DType::F64, [self.layer.outputs()]));
        let mut biases = bias.as_ref().map_or_else(zeros, |bias| model.tensor(&bias.name))?.cast(DType::F64);
        let (columns, sums) = (weight.ty.shape[1], biases.values_mut()?);
        for (index, value) in weights.values_mut()?.iter_mut().enumerate() {
            let place = [index / columns, index % columns];
            change(value, place[1 - output_axis], place[*output_axis], sums);
        }
        finish(sums);
        let bias = bias.as_ref().map(|bias| (&bias.name, biases));
        Ok(model.with_weights([(&weight.name, weights)].into_iter().chain(bias))?)
    }

    /// Makes the layer first apply the map to its input.
    fn absorb_before(&self, model: &Model, to_raw: bool) -> Result<Model> {
        let maps = self.maps(to_raw);
        let change = |weight: &mut f64, input: usize, output: usize, biases: &mut [f64]| {
            biases[output] += *weight * maps[input].1;
            *weight *= maps[input].0;
        };
        self.rewrite(model, change, |_| ())
    }

    /// Makes the layer then apply the map to its output.
    fn absorb_after(&self, model: &Model, to_raw: bool) -> Result<Model> {
        let maps = self.maps(to_raw);
        let finish = |biases: &mut [f64]| {
            biases.iter_mut().zip(&maps).for_each(|(bias, (factor, term))| *bias = *bias * factor + term);
        };
        self.rewrite(model, |weight, _, output, _| *weight *= maps[output].0, finish)
    }
}

/// The standardisation of a network's input and output. The default changes neither.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scaling {
    input: Option<Affine>,
    output: Option<Affine>,
}

impl Scaling {
    /// Whether the network has a layer that could absorb the scaling of its input or of its output.
    pub fn is_possible(network: &Network) -> bool {
        first_layer(network).or_else(|| last_layer(network)).is_some()
    }

    /// Standardises the input and, with `targets`, the output, where they need it and a layer can absorb it.
    /// A layer that is not wholly `trainable` stays as it is.
    fn new(network: &Network, moments: &Moments, targets: bool, trainable: &[String]) -> Self {
        let usable = |layer: &Layer| {
            // The large weights of a small column would overflow, or lose its digits, in 16 bits.
            let mut slots = std::iter::once(&layer.weight).chain(&layer.bias);
            slots.all(|slot| {
                slot.ty.dtype.size() >= 4 && trainable.contains(&slot.name) && !slot.is_shared(network.model())
            })
        };
        let input = first_layer(network).filter(usable).and_then(|layer| {
            let width = layer.inputs();
            moments.inputs.standardiser(layer, width)
        });
        let output = last_layer(network).filter(|layer| targets && usable(layer)).and_then(|layer| {
            let width = layer.outputs();
            moments.targets.standardiser(layer, width)
        });
        let [input, output] = [input, output].map(|affine| affine.filter(|affine| !affine.is_mild()));
        Self { input, output }
    }

    /// What is standardised, in words, if anything is.
    pub fn describe(&self) -> Option<&'static str> {
        match (&self.input, &self.output) {
            (Some(_), Some(_)) => Some("inputs and targets"),
            (Some(_), None) => Some("inputs"),
            (None, Some(_)) => Some("targets"),
            (None, None) => None,
        }
    }

    /// The network, training on standardised values. Weights that are `trained` keep computing what they do;
    /// fresh ones, such as a new head's, are taken to have been drawn for standardised values.
    pub fn apply(self, network: &Network, trained: bool, has_new_head: bool) -> Result<Network> {
        let kept = Self {
            input: self.input.clone().filter(|_| trained),
            output: self.output.clone().filter(|_| trained && !has_new_head),
        };
        let model = kept.absorb(network.model(), false)?;
        let mut scaled = network.with_model(model)?;
        scaled.scaling = self;
        Ok(scaled)
    }

    /// Turns weights for standardised values into weights for raw ones, or the other way.
    pub(crate) fn absorb(&self, model: &Model, for_raw: bool) -> Result<Model> {
        let model = self.input.as_ref().map_or(Ok(model.clone()), |input| input.absorb_before(model, !for_raw))?;
        self.output.as_ref().map_or(Ok(model.clone()), |output| output.absorb_after(&model, for_raw))
    }

    /// What brings a squared error in raw units to about 1.
    pub(crate) fn loss_gain(&self) -> f64 {
        let variances = |output: &Affine| output.scale.iter().map(|&scale| f64::from(scale).powi(2)).sum::<f64>();
        self.output.as_ref().map_or(1.0, |output| output.scale.len() as f64 / variances(output))
    }

    pub(crate) fn input(&self, b: &Builder, raw: Value) -> onnxfit_graph::Result<Value> {
        let Some(input) = &self.input else { return Ok(raw) };
        let [shift, scale] = input.constants(b, raw)?;
        b.div(b.sub(raw, shift)?, scale)
    }

    pub(crate) fn output(&self, b: &Builder, standard: Value) -> onnxfit_graph::Result<Value> {
        let Some(output) = &self.output else { return Ok(standard) };
        let [shift, scale] = output.constants(b, standard)?;
        b.add(b.mul(standard, scale)?, shift)
    }
}

/// The dense layer that alone reads the only input.
pub(super) fn first_layer(network: &Network) -> Option<Layer> {
    let model = network.model();
    let [input] = <[_; 1]>::try_from(model.inputs()).ok().filter(|[input]| input.dtype.is_some_and(DType::is_float))?;
    let mut node = sole_consumer(model, &input.name)?;
    while node.is_any(&RELABELLING) {
        node = sole_consumer(model, node.output.first()?)?;
    }
    Layer::of(model, node).filter(|layer| layer.is_plain)
}

/// The dense layer that gives the only output.
fn last_layer(network: &Network) -> Option<Layer> {
    let model = network.model();
    let layer = Layer::before(model, network.output(), |node| node.is_any(&RELABELLING))?;
    (layer.is_plain && model.graph().output.len() == 1).then_some(layer)
}
