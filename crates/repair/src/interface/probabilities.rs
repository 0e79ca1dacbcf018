//! Outputs that are probabilities, but no one softmax or sigmoid of logits: an ensemble's mean, a reweighted softmax, a
//! sigmoid inside a branch. They get logits by a logarithm, so that no second softmax is taken of them.

use std::collections::{BTreeSet, HashMap};

use onnxfit_graph::{Builder, Graph, Op, RandomStream, Unary, Value, reference};
use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Editor, Model, dtype_from_code};
use onnxfit_tensor::{DType, Tensor};

use super::softmax::{Function, MAX_ELEMENTS, TOLERANCE};
use crate::shapes::{Inputs, trace_options};

/// More primitives than stand between the last layers and the probabilities.
const MAX_TAIL: usize = 2048;
/// At least so many values must lie between 0 and 1.
const MIN_VALUES: usize = 256;
/// How far from zero the made-up results of layers reach. Whatever is not squashed then leaves that range.
const SPREAD: f64 = 6.0;

/// Where the tail starts. A model such as a nearest neighbours' has no layers, and is all tail.
fn is_source(op: &Op) -> bool {
    matches!(op, Op::Input(_) | Op::MatMul | Op::Conv(_) | Op::ConvGradInput { .. })
}

/// The nodes from the last layers to `end`, in order, unless they are too much to compute.
fn tail(graph: &Graph, end: Value) -> Option<BTreeSet<usize>> {
    let (mut pending, mut nodes, mut elements) = (vec![end], BTreeSet::new(), 0usize);
    while let Some(value) = pending.pop() {
        if !nodes.insert(graph.producer_index(value)) {
            continue;
        }
        elements = elements.saturating_add(graph.ty(value).count());
        (elements <= 4 * MAX_ELEMENTS && nodes.len() <= MAX_TAIL).then_some(())?;
        let node = graph.producer(value);
        pending.extend(node.inputs.iter().filter(|_| !is_source(&node.op)));
    }
    Some(nodes)
}

/// `end`, with random numbers for the results of the last layers.
fn draw(graph: &Graph, tail: &BTreeSet<usize>, end: Value, seed: usize) -> Option<Vec<f64>> {
    let mut values: HashMap<Value, Tensor> = HashMap::new();
    for &index in tail {
        let node = &graph.nodes()[index];
        let types = graph.types(&node.outputs);
        let results = if is_source(&node.op) {
            let stream = RandomStream::new(seed as i64, index as u64);
            let noise = |at: usize| SPREAD * (2.0 * f64::from(stream.uniform(at as u64)) - 1.0);
            vec![Tensor::from_fn(types[0].shape.clone(), noise).cast(types[0].dtype)]
        } else {
            reference::evaluate(&node.op, &Vec::from_iter(node.inputs.iter().map(|input| &values[input])), &types)
                .ok()?
        };
        values.extend(node.outputs.iter().copied().zip(results));
    }
    Some(values[&end].to_vec())
}

/// The function that gives probabilities like those of `end`, if it holds such, and their rank.
pub(super) fn recognise(model: &Model, inputs: &Inputs, end: &str) -> Option<(Function, usize)> {
    let b = Builder::new();
    let bound = inputs.iter().map(|(name, ty)| Some((name.as_str(), b.input(name, ty.clone()).ok()?)));
    let end = model.trace(&b, bound.collect::<Option<Vec<_>>>()?, &trace_options()).ok()?.value(end).ok()?;
    let (shape, count) = (b.shape(end), b.count(end));
    (b.dtype(end).is_float() && count > 0).then_some(())?;
    let tail = b.with_graph(|graph| tail(graph, end))?;
    let are_shares = |values: &Vec<f64>| values.iter().all(|value| (-TOLERANCE..=1.0 + TOLERANCE).contains(value));
    let draws = (0..MIN_VALUES.div_ceil(count))
        .map(|seed| b.with_graph(|graph| draw(graph, &tail, end, seed)).filter(are_shares));
    let draws = draws.collect::<Option<Vec<_>>>()?;
    let sums_to_one = |function: &Function| {
        draws.iter().all(|values| {
            let shares = function.apply(&Vec::from_iter(values.iter().map(|value| value.abs().ln())), &shape);
            shares.iter().zip(values).all(|(share, value)| (share - value).abs() <= TOLERANCE)
        })
    };
    let softmax = (1..shape.len()).rev().filter(|&axis| shape[axis] > 1).map(Function::Softmax).find(sums_to_one);
    let has =
        |is_of_kind: fn(&Op) -> bool| b.with_graph(|graph| tail.iter().any(|&at| is_of_kind(&graph.nodes()[at].op)));
    // Lying between 0 and 1 says less than adding up to 1. A clipped number does, and so does a softmax's greatest share.
    let is_squashed = match has(|op| matches!(op, Op::Softmax)) {
        true => !has(|op| matches!(op, Op::Reduce { .. })),
        false => has(|op| matches!(op, Op::Unary(Unary::Exp | Unary::Sigmoid))),
    };
    Some((softmax.or(is_squashed.then_some(Function::Sigmoid))?, shape.len()))
}

/// The type of a value of floats: that of the nearest cast or stored tensor before it, or else the outputs'.
fn float_type(model: &Model, value: &str) -> DType {
    let computed = |node: &&NodeProto| {
        node.input.iter().rev().find_map(|name| model.producer(name).filter(|node| !node.is("Constant")))
    };
    let shown = |node: &NodeProto| {
        let stored = node.input.iter().filter_map(|name| Some(model.stored(name)?.ty()?.dtype));
        node.int("to").and_then(dtype_from_code).into_iter().chain(stored).find(|dtype| dtype.is_float())
    };
    let declared = || model.outputs().into_iter().filter_map(|output| output.dtype).find(|dtype| dtype.is_float());
    std::iter::successors(model.producer(value), computed).find_map(shown).or_else(declared).unwrap_or(DType::F32)
}

/// Gives the logits of which `end` is this function. What computes `end` now then computes another value.
pub(super) fn invert(model: &Model, editor: &mut Editor, end: &str, function: Function) -> String {
    let dtype = float_type(model, end);
    let shares = editor.fresh_name("probabilities");
    let outputs = editor.producer_mut(end).into_iter().flat_map(|node| &mut node.output);
    outputs.filter(|name| *name == end).for_each(|name| name.clone_from(&shares));
    let literal = |editor: &mut Editor, number: f64| {
        let value = TensorProto::new("", &Tensor::full(dtype, [], number));
        editor.add_value("literal", NodeProto::new("Constant", &[], &[]).with("value", value))
    };
    let log = |editor: &mut Editor, x: &str| {
        let least = literal(editor, if dtype == DType::F16 { 1e-7 } else { 1e-12 });
        let size = editor.add_value("size", NodeProto::new("Abs", &[x], &[]));
        let positive = editor.add_value("positive", NodeProto::new("Add", &[&size, &least], &[]));
        editor.add_value("logits", NodeProto::new("Log", &[&positive], &[]))
    };
    let logs = log(editor, &shares);
    if !matches!(function, Function::Sigmoid) {
        return logs;
    }
    let one = literal(editor, 1.0);
    let rest = editor.add_value("rest", NodeProto::new("Sub", &[&one, &shares], &[]));
    let against = log(editor, &rest);
    editor.add_value("logits", NodeProto::new("Sub", &[&logs, &against], &[]))
}

/// Spells each `1 / (1 + exp(x))`, whose gradient is NaN once the exponential overflows, as `exp(-softplus(x))`.
/// onnxruntime's Sigmoid would round the smallest to zero, and with them their order.
pub(super) fn steady_sigmoids(model: &Model, editor: &mut Editor) {
    let is_one = |name: &String| {
        model
            .stored(name)
            .and_then(|x| x.to_tensor().ok())
            .is_some_and(|x| x.count() == 1 && x.to_vec::<f64>() == [1.0])
    };
    let exponent = |node: &NodeProto| {
        let is_inverse = node.is("Reciprocal") || (node.is("Div") && node.input.first().is_some_and(is_one));
        let sum = model
            .producer(node.input.last().filter(|_| is_inverse)?)
            .filter(|sum| sum.is("Add") && sum.input.iter().any(is_one))?;
        sum.input.iter().find_map(|name| model.producer(name).filter(|power| power.is("Exp"))?.input.first().cloned())
    };
    // In float64 the exponential has room, and onnxruntime has no Softplus.
    for node in &model.graph().node {
        if let Some(x) = exponent(node)
            .filter(|x| float_type(model, x) != DType::F64)
            .filter(|_| node.writes().any(|name| editor.producer_mut(name).is_some_and(|now| *now == *node)))
        {
            let softplus = editor.add_value("softplus", NodeProto::new("Softplus", &[&x], &[]));
            let negated = editor.add_value("logits", NodeProto::new("Neg", &[&softplus], &[]));
            editor.remove_producer(&node.output[0]);
            editor.add_node(NodeProto::new("Exp", &[&negated], &[&node.output[0]]));
        }
    }
}
