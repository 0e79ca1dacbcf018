//! The biases of dense, convolutional and recurrent layers.

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::{GraphProto, NodeProto};
use onnxfit_onnx::{Editor, Model, WeightKind};
use onnxfit_tensor::{Tensor, TensorType};

use super::{MAX_DISTANCE, MOVING, has_trained_vectors, layer_name};
use crate::Result;

/// The model with a zero bias for each layer that may have lost one, and the names of those biases.
pub(crate) fn restore_biases(model: &Model) -> Result<(Model, Vec<String>)> {
    let trainable = model.weights().into_iter().filter(|weight| weight.kind == WeightKind::Trainable);
    let weights = trainable.map(|weight| (weight.name.clone(), weight.name)).collect();
    let is_trained = has_trained_vectors(model);
    let mut repair = Repair { model, editor: model.edit(), is_trained, biases: HashMap::new(), added: Vec::new() };
    repair.editor.graph_mut().node = repair.nodes_of(model.graph(), &weights, true)?;
    Ok((repair.editor.finish()?, repair.added))
}

/// Each name that a graph has for a weight, with the weight's own.
type Weights = HashMap<String, String>;

struct Repair<'a> {
    model: &'a Model,
    editor: Editor,
    is_trained: bool,
    /// By the layer's weight, so that a layer that is called twice has one.
    biases: HashMap<String, String>,
    added: Vec<String>,
}

impl Repair<'_> {
    fn nodes_of(&mut self, graph: &GraphProto, weights: &Weights, is_main: bool) -> Result<Vec<NodeProto>> {
        let wiring = Wiring::new(graph, weights);
        let last = graph.node.iter().rposition(|node| is_main && wiring.weight_of(node).is_some());
        let mut nodes = Vec::new();
        for (position, original) in graph.node.iter().enumerate() {
            let mut node = original.clone();
            for body in node.subgraphs_mut() {
                // tf2onnx hands a Loop its weights as values that it carries unchanged.
                let given = body.input.iter().rev().zip(original.input.iter().rev());
                let mut inner = weights.clone();
                inner
                    .extend(given.filter_map(|(input, given)| Some((input.name.clone(), weights.get(given)?.clone()))));
                body.node = self.nodes_of(body, &inner, false)?;
            }
            let lacking = wiring.weight_of(original).filter(|_| !wiring.is_shifted(original));
            if let Some((weight, ty)) = lacking.and_then(|weight| Some((weight, self.bias_type(original, weight)?)))
                && (!self.is_trained || Some(position) == last || looks_fresh(&self.model.tensor(weight)?, &ty))
            {
                let bias = self.biases.entry(weight.clone()).or_insert_with(|| {
                    let hint = format!("{}/bias", layer_name(original));
                    self.added.push(self.editor.add_initializer(&hint, &Tensor::zeros(ty.dtype, ty.shape)));
                    self.added[self.added.len() - 1].clone()
                });
                if node.is("MatMul") {
                    let product = self.editor.fresh_name(&format!("{}/product", layer_name(original)));
                    let output = std::mem::replace(&mut node.output[0], product.clone());
                    let name = self.editor.fresh_name(&format!("{}/BiasAdd", layer_name(original)));
                    nodes.push(NodeProto { name, ..NodeProto::new("Add", &[&product, bias], &[&output]) });
                } else {
                    let input = bias_input(&node);
                    node.input.resize(node.input.len().max(input + 1), String::new());
                    node.input[input].clone_from(bias);
                }
            }
            nodes.push(node);
        }
        Ok(nodes)
    }

    fn bias_type(&self, node: &NodeProto, weight: &str) -> Option<TensorType> {
        let TensorType { dtype, shape } = self.model.stored(weight)?.ty()?;
        let shape = match (node.op_type.as_str(), &shape[..]) {
            ("Gemm", _) if node.float("beta") == Some(0.0) => return None,
            ("Gemm", &[outputs, _]) if node.int("transB") == Some(1) => vec![outputs],
            ("Gemm" | "MatMul", &[_, outputs]) | ("Conv", &[outputs, ..]) => vec![outputs],
            ("ConvTranspose", &[_, outputs, ..]) if node.int("group").unwrap_or(1) == 1 => vec![outputs],
            ("GRU" | "LSTM" | "RNN", &[directions, gates, _]) => vec![directions, 2 * gates],
            _ => return None,
        };
        Some(TensorType::new(dtype, shape))
    }
}

fn bias_input(node: &NodeProto) -> usize {
    if node.is_any(&["GRU", "LSTM", "RNN"]) { 3 } else { 2 }
}

/// Whether a kernel's variance is, within chance, what Glorot's, He's or LeCun's initialiser draws.
fn looks_fresh(kernel: &Tensor, bias: &TensorType) -> bool {
    let (count, outputs) = (kernel.count() as f64, bias.count() as f64);
    let taps = kernel.shape().iter().skip(2).product::<usize>() as f64;
    let (fan_in, fan_out) = (count / outputs, outputs * taps);
    let variance = kernel.to_vec::<f64>().iter().map(|value| value * value).sum::<f64>() / count;
    let drawn = [2.0 / (fan_in + fan_out), 2.0 / fan_in, 1.0 / fan_in];
    drawn.iter().any(|drawn| (variance / drawn - 1.0).abs() < 4.0 * (2.0 / count).sqrt())
}

/// How one graph's nodes are joined.
struct Wiring<'a> {
    weights: &'a Weights,
    readers: HashMap<&'a str, Vec<&'a NodeProto>>,
    /// Weights, and their parts.
    learned: HashSet<&'a str>,
    products: HashSet<&'a str>,
    /// Products with their bias.
    sums: HashSet<&'a str>,
}

impl<'a> Wiring<'a> {
    fn new(graph: &'a GraphProto, weights: &'a Weights) -> Self {
        let learned = weights.keys().map(String::as_str).collect();
        let mut wiring =
            Self { weights, readers: HashMap::new(), learned, products: HashSet::new(), sums: HashSet::new() };
        for node in &graph.node {
            node.input.iter().for_each(|name| wiring.readers.entry(name).or_default().push(node));
            let takes_part = node.is_any(&MOVING) || node.is_any(&["Gather", "Slice", "Split"]);
            if takes_part && node.input.first().is_some_and(|name| wiring.learned.contains(name.as_str())) {
                wiring.learned.extend(node.writes());
            }
            let reads = |values: &HashSet<&str>| node.input.iter().any(|name| values.contains(name.as_str()));
            if node.is("Add") && reads(&wiring.products) && reads(&wiring.learned) {
                wiring.sums.extend(node.writes());
            }
            wiring.products.extend(node.writes().filter(|_| node.is("MatMul")));
        }
        wiring
    }

    fn weight_of(&self, node: &NodeProto) -> Option<&'a String> {
        let is_layer = node.is_any(&["Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM", "RNN"]);
        self.weights.get(node.input.get(1).filter(|_| is_layer && !node.output.is_empty())?)
    }

    /// Whether a layer has a bias, or leads straight to what makes one needless.
    fn is_shifted(&self, layer: &NodeProto) -> bool {
        let is_learned = |name: &String| self.learned.contains(name.as_str());
        if layer.input.get(bias_input(layer)).is_some_and(|name| !name.is_empty()) {
            return true;
        }
        let is_depthwise = layer.int("group").is_some_and(|groups| groups > 1);
        let mut value = layer.output[0].as_str();
        for _ in 0..MAX_DISTANCE {
            let mut readers = self.readers.get(value).into_iter().flatten().filter(|node| !node.is("Shape"));
            let (Some(node), None) = (readers.next(), readers.next()) else { return false };
            let has_weight = node.input.iter().any(is_learned);
            let has_bias = node.is("Add") && (has_weight || node.input.iter().any(|name| self.sums.contains(&**name)));
            // The first half of a separable convolution has no bias.
            if has_bias || node.is("BatchNormalization") || (is_depthwise && node.is("Conv")) {
                return true;
            }
            // A recurrent cell adds its two products, and then one bias.
            let joins = node.is("Add") && node.input.iter().all(|name| self.products.contains(name.as_str()));
            match node.output.first() {
                Some(output) if joins || node.is_any(&MOVING) || (node.is("Mul") && has_weight) => value = output,
                _ => return false,
            }
        }
        false
    }
}
