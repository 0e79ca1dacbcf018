//! Tensors that are stored like weights and that gradients reach, but that were never meant to be learned.

use std::collections::BTreeMap;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Model, Weight, WeightKind};
use onnxfit_tensor::DType;

use crate::Result;
use crate::provenance::{Origin, Provenance, is_anonymous};

/// Operators whose inputs after the first are weights.
const LAYERS: [&str; 8] = ["Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "PRelu"];
/// What stands for minus infinity in an additive mask is at least this large.
const MASKED: f32 = 1e4;
/// Fewer values than this can form a pattern by chance.
const MIN_PATTERN: usize = 16;
const MIN_COUNT: usize = 8;
/// A pattern shows within so many values, so a larger weight is copied whole only if those could start one.
const LEADING_VALUES: usize = 1 << 20;
/// Wide enough for a table of sines that was rounded to 16 bits.
const TOLERANCE: f32 = 0.005;

/// What the name of a lone number or a setting holds if it is learned.
const LEARNED_NAMES: [&str; 9] = ["weight", "bias", "alpha", "beta", "gamma", "logit_scale", "temperature", "h0", "c0"];

/// The tensors that gradients reach but that should not train, each with the reason.
pub fn fixed_tensors(model: &Model) -> Result<BTreeMap<String, String>> {
    find(model, &Provenance::new(model))
}

pub(crate) fn find(model: &Model, provenance: &Provenance) -> Result<BTreeMap<String, String>> {
    let mut fixed = BTreeMap::new();
    for weight in model.weights().into_iter().filter(|weight| weight.kind == WeightKind::Trainable) {
        fixed.extend(reason(model, provenance, &weight)?.map(|reason| (weight.name, reason)));
    }
    Ok(fixed)
}

/// Why a weight should not train, if it should not.
pub(crate) fn reason(model: &Model, provenance: &Provenance, weight: &Weight) -> Result<Option<String>> {
    let leading = model.stored(&weight.name).filter(|_| weight.ty.count() > LEADING_VALUES);
    let leading = leading.and_then(|stored| stored.leading(LEADING_VALUES).ok()).map(|start| start.cast(DType::F32));
    let tensor = match leading.filter(|start| !could_start_pattern(start.values().unwrap_or_default())) {
        Some(start) => start,
        None => model.tensor(&weight.name)?.cast(DType::F32),
    };
    let (values, readers) = (tensor.values().unwrap_or_default(), model.consumers(&weight.name).collect());
    Ok(Candidate { model, provenance, weight, values, readers }.reason().map(str::to_owned))
}

/// The value of all elements, if they are equal.
pub(crate) fn uniform_value(values: &[f32]) -> Option<f32> {
    values.first().copied().filter(|first| values.iter().all(|value| value == first))
}

struct Candidate<'a> {
    model: &'a Model,
    provenance: &'a Provenance,
    weight: &'a Weight,
    /// Only the leading ones, if those rule out every pattern.
    values: &'a [f32],
    readers: Vec<&'a NodeProto>,
}

impl Candidate<'_> {
    fn reason(&self) -> Option<&str> {
        let (name, uniform) = (&self.weight.name, uniform_value(self.values));
        let origin = self.provenance.origin(name);
        if let Some(doubt) = &self.weight.doubt {
            let own_name = name.rsplit('.').next().unwrap_or(name);
            // Generalised mean pooling learns its exponent, and always calls it `p`.
            let is_gem = own_name == "p" && self.readers.iter().any(|node| node.is("Pow"));
            let is_learned = origin.is_some() || is_gem || LEARNED_NAMES.iter().any(|word| own_name.contains(word));
            return (!is_learned).then_some(doubt);
        }
        if matches!(uniform, Some(0.0 | 1.0)) && self.readers.iter().all(|node| self.is_plain_norm(node)) {
            return Some("it fills in for a scale or a shift that the normalisation does not have");
        }
        // An untrained parameter may have been merged into a constant that it equals.
        let reads_parameter =
            |node: &&NodeProto| self.provenance.parameters_of(node).is_some_and(|all| !all.is_empty());
        if origin == Some(&Origin::Fixed) && !(uniform.is_some() && self.readers.iter().any(reads_parameter)) {
            return Some("the exporter says that it is a buffer or a constant, not a parameter");
        }
        if self.values.len() >= MIN_COUNT && self.values.iter().enumerate().all(|(at, &value)| value == at as f32) {
            return Some("it counts 0, 1, 2 and so on, as the weights of an expected value do");
        }
        if self.readers.iter().any(|node| self.is_layer_weight(node)) {
            return None;
        }
        if is_sine_table(self.values, self.weight.ty.shape.last().copied().unwrap_or(1)) {
            return Some("it is a table of sines and cosines");
        }
        if is_additive_mask(self.values) {
            return Some("it is a mask");
        }
        if self.is_literal() {
            return Some("it was a literal in the source code");
        }
        let is_parameter = origin.is_some() || ["weight", "bias"].iter().any(|end| name.ends_with(end));
        if is_parameter || self.readers.iter().any(|node| node.is("Gather")) {
            None
        } else if uniform.is_none() && self.values.len() >= MIN_PATTERN && is_grid(self.values) {
            Some("it holds only whole and half numbers, as a mask or a grid does")
        } else if uniform == Some(0.0) && is_anonymous(name) && self.readers.iter().any(|node| is_layer(node)) {
            Some("it is a zero state")
        } else {
            self.readers.iter().all(|node| self.standardises_input(node)).then_some("it standardises the input")
        }
    }

    /// Whether a node is a normalisation that has no parameters in the source code.
    fn is_plain_norm(&self, node: &NodeProto) -> bool {
        // GroupNorm is exported as a Reshape, such an InstanceNormalization, and then its own scale and shift.
        let is_group_norm =
            node.is("InstanceNormalization") && self.source(node).is_some_and(|node| node.is("Reshape"));
        let has_none =
            self.provenance.parameters_of(node).map_or(self.is_literal(), |parameters| parameters.is_empty());
        is_group_norm || (node.op_type.ends_with("Normalization") && has_none)
    }

    /// Simplifiers turn Constant nodes into initializers, and keep their names.
    fn is_literal(&self) -> bool {
        let has_parameters = || self.model.graph().initializer.iter().any(|stored| !stored.name.contains("Constant_"));
        self.model.proto().producer_name == "pytorch" && self.weight.name.contains("Constant_") && has_parameters()
    }

    fn is_layer_weight(&self, node: &NodeProto) -> bool {
        let is_bias = node.is("Add") && self.source(node).is_some_and(|layer| self.has_weight(layer));
        let is_vector = self.weight.ty.shape.contains(&self.weight.ty.count());
        (is_layer(node) && node.input[1..].contains(&self.weight.name)) || (is_bias && is_vector)
    }

    fn has_weight(&self, node: &NodeProto) -> bool {
        is_layer(node) && node.input.iter().any(|name| self.model.stored(name).is_some())
    }

    /// Whether a node is the first or the second step of `(input - mean) / std`.
    fn standardises_input(&self, node: &NodeProto) -> bool {
        let (mut step, mut subtracts) = (node, false);
        loop {
            subtracts |= step.is("Sub") || step.is("Div");
            let is_simple = step.is_any(&["Sub", "Div", "Mul", "Cast", "Transpose"]);
            let mut computed = step.input.iter().filter(|name| self.model.stored(name).is_none());
            let (true, Some(operand), None) = (is_simple, computed.next(), computed.next()) else { return false };
            match self.model.producer(operand) {
                Some(before) => step = before,
                None => return subtracts,
            }
        }
    }

    /// The node that computes the first input of `node` that is not stored.
    fn source(&self, node: &NodeProto) -> Option<&NodeProto> {
        self.model.producer(node.input.iter().find(|name| self.model.stored(name).is_none())?)
    }
}

fn is_layer(node: &NodeProto) -> bool {
    node.is_any(&LAYERS) || node.op_type.ends_with("Normalization")
}

fn could_start_pattern(values: &[f32]) -> bool {
    uniform_value(values).is_some() || is_grid(values) || is_additive_mask(values) || peaks_at_one(values)
}

fn peaks_at_one(values: &[f32]) -> bool {
    (values.iter().fold(0.0f32, |peak, value| peak.max(value.abs())) - 1.0).abs() <= TOLERANCE
}

fn is_additive_mask(values: &[f32]) -> bool {
    values.iter().any(|value| value.is_infinite())
        || (values.contains(&0.0)
            && values.iter().any(|&value| value <= -MASKED)
            && values.iter().all(|&value| value == 0.0 || value <= -MASKED))
}

fn is_grid(values: &[f32]) -> bool {
    values.iter().all(|value| (value * 2.0).fract() == 0.0)
}

fn is_sine_table(values: &[f32], columns: usize) -> bool {
    if values.len() < MIN_PATTERN || !peaks_at_one(values) || is_grid(values) {
        return false;
    }
    let mean_square = (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64) as f32;
    // A sine and its cosine have squares that add up to 1. Small tables could come close by chance.
    let has_pairs = (mean_square - 0.5).abs() < TOLERANCE * (values.len() as f32 / 4096.0).clamp(0.1, 1.0);
    // Down a column that is a sinusoid, each value is the same multiple of the sum of its two neighbours.
    let is_sinusoid = |start: usize| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| values[start + row * columns]);
        (b * (b + d) - c * (a + c)).abs() < TOLERANCE
    };
    let windows = values.len().saturating_sub(3 * columns);
    has_pairs || (windows >= MIN_PATTERN && mean_square > 0.02 && (0..windows).all(is_sinusoid))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(element: impl Fn(f32, usize) -> f32) -> Vec<f32> {
        (0..32 * 8).map(|index| element((index / 8) as f32 * 0.3f32.powi(index % 8 / 2), index as usize)).collect()
    }

    #[test]
    fn sine_tables_are_told_from_learned_ones() {
        let paired = |angle: f32, index: usize| if index.is_multiple_of(2) { angle.sin() } else { angle.cos() };
        assert!(is_sine_table(&table(paired), 8));
        assert!(is_sine_table(&table(|angle, _| angle.cos()), 8));
        assert!(is_sine_table(&table(|angle, _| angle.sin()), 8));
        let noise = |index: usize| (index * 7919 % 101) as f32 / 50.0 - 1.0;
        assert!(!is_sine_table(&table(|_, index| noise(index)), 8));
        assert!(!is_sine_table(&table(|angle, index| paired(angle, index) + 0.05 * noise(index)), 8));
    }
}
