//! Recognising a softmax or a sigmoid that an exporter spelt out, by what it computes.

use std::collections::BTreeSet;

use onnxfit_graph::{Builder, RandomStream};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model};
use onnxfit_tensor::{DType, Tensor};

use super::independence::sample_shape;
use super::probabilities;
use crate::shapes::{Inputs, Shapes, example_inputs, trace_options};
use crate::{Repair, RepairKind, Result};

/// More nodes than any spelling has.
const MAX_NODES: usize = 32;
/// More elements than need be computed to tell.
pub(super) const MAX_ELEMENTS: usize = 1 << 23;
/// Allows for the epsilon that guards a division or a logarithm.
pub(super) const TOLERANCE: f64 = 1e-3;
const REARRANGING: [&str; 7] = ["Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"];
const ONE_NODE: [&str; 3] = ["Softmax", "LogSoftmax", "Sigmoid"];
/// Every spelling has one of these.
const EXPONENTIAL: [&str; 7] = ["Exp", "ReduceLogSumExp", "Softplus", "Tanh", "Softmax", "LogSoftmax", "Sigmoid"];
const LAYERS: [&str; 8] = ["Gemm", "MatMul", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN"];

#[derive(Clone, Copy)]
pub(super) enum Function {
    Softmax(usize),
    LogSoftmax(usize),
    Sigmoid,
    /// `[1 - p, p]` from one logit, as scikit-learn gives for two classes.
    TwoClasses,
}

impl Function {
    pub fn apply(self, logits: &[f64], shape: &[usize]) -> Vec<f64> {
        let sigmoid = |logit: f64| 1.0 / (1.0 + (-logit).exp());
        let log_softmax = |axis: usize| {
            let (size, step) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
            let row = move |at: usize| at / (size * step) * step + at % step;
            let mut sums = vec![0.0; logits.len() / size];
            logits.iter().enumerate().for_each(|(at, logit)| sums[row(at)] += logit.exp());
            logits.iter().enumerate().map(move |(at, logit)| logit - sums[row(at)].ln())
        };
        match self {
            Self::Softmax(axis) => log_softmax(axis).map(f64::exp).collect(),
            Self::LogSoftmax(axis) => log_softmax(axis).collect(),
            Self::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
            Self::TwoClasses => logits.iter().flat_map(|&logit| [sigmoid(-logit), sigmoid(logit)]).collect(),
        }
    }

    /// Makes `end` this function of `logits`.
    fn write(self, editor: &mut Editor, logits: &str, end: &str, rank: usize) {
        editor.remove_producer(end);
        let (op_type, axis, mut logits) = match self {
            Self::Softmax(axis) => ("Softmax", axis, logits.to_owned()),
            Self::LogSoftmax(axis) => ("LogSoftmax", axis, logits.to_owned()),
            Self::Sigmoid => return editor.add_node(NodeProto::new("Sigmoid", &[logits], &[end])),
            Self::TwoClasses => {
                let zeros = editor.add_value("zero_logit", NodeProto::new("Sub", &[logits, logits], &[]));
                let both = NodeProto::new("Concat", &[&zeros, logits], &[]).with("axis", rank as i64 - 1);
                ("Softmax", rank - 1, editor.add_value("logits", both))
            }
        };
        if axis == rank - 1 || editor.opset() >= 13 {
            return editor.add_node(NodeProto::new(op_type, &[&logits], &[end]).with("axis", axis as i64));
        }
        // Before opset 13, a softmax also runs over all later axes.
        let mut swap = Vec::from_iter(0..rank as i64);
        swap.swap(axis, rank - 1);
        logits = editor.add_value("logits", NodeProto::new("Transpose", &[&logits], &[]).with("perm", swap.clone()));
        let last = editor.add_value("scores", NodeProto::new(op_type, &[&logits], &[]).with("axis", rank as i64 - 1));
        editor.add_node(NodeProto::new("Transpose", &[&last], &[end]).with("perm", swap));
    }
}

/// The model with one node for each such function that an output ends in, if there is any. `sample` is a batch
/// of the data, or empty.
pub(super) fn gather(model: &Model, sample: &[(String, Tensor)]) -> Result<Option<(Model, Repair)>> {
    let ends = BTreeSet::from_iter(model.graph().output.iter().filter_map(|output| suspect(model, &output.name)));
    let Some(mut inputs) = example_inputs(model, 2).filter(|_| !ends.is_empty()) else { return Ok(None) };
    for ((_, ty), input) in inputs.iter_mut().zip(model.inputs()) {
        let given = sample_shape(&input, sample).and_then(|given| Some([ty.shape.get(..1)?, given].concat()));
        ty.shape = given.filter(|shape| input.accepts(shape)).unwrap_or(ty.shape.clone());
    }
    let mut shapes = Shapes::new(model, &inputs)?;
    // The nodes that make labels of the scores need not run.
    model.graph().node.iter().for_each(|node| drop(shapes.run(node)));
    let (mut editor, mut names) = (model.edit(), Vec::new());
    for end in ends {
        // The farthest match also takes in the subtraction of the maximum.
        let is_alone = model.producer(end).is_some_and(|node| node.writes().count() == 1);
        let found = bottlenecks(model, &shapes, end).into_iter().rev().filter(|_| is_alone).find_map(|logits| {
            let shape = shapes.shape(logits)?;
            Some((logits, shape.len(), recognise(model, &inputs, logits, &shape, end)?))
        });
        if let Some((logits, rank, function)) = found {
            function.write(&mut editor, logits, end, rank);
            names.push(end.to_owned());
        } else if let Some((function, rank)) = probabilities::recognise(model, &inputs, end) {
            let logits = probabilities::invert(model, &mut editor, end, function);
            function.write(&mut editor, &logits, end, rank);
            names.push(end.to_owned());
        }
    }
    if names.is_empty() {
        return Ok(None);
    }
    probabilities::steady_sigmoids(model, &mut editor);
    editor.prune();
    let summary = "probabilities that were spelt out come from one softmax or sigmoid";
    Ok(Some((editor.finish()?, Repair::applied(RepairKind::Softmax, summary, names))))
}

/// The value behind an output, if the nodes between it and the last layer may make probabilities.
fn suspect<'a>(model: &'a Model, output: &'a str) -> Option<&'a str> {
    let (mut value, mut end) = (output, model.producer(output)?);
    while end.is_any(&REARRANGING) {
        value = end.input.first()?;
        end = model.producer(value)?;
    }
    let (mut pending, mut seen) = (vec![end], 0);
    // scikit-learn has many ways to make probabilities, and its models are small enough to try.
    let is_sklearn = model.proto().producer_name == "skl2onnx";
    let is_plain = end.is_any(&ONE_NODE) || end.is("Tanh");
    while let Some(node) = pending.pop().filter(|_| seen < MAX_NODES && !is_plain) {
        let normalises = node.is_ml("Normalizer")
            || (node.is("Div") && node.input.last().is_some_and(|name| model.stored(name).is_none()));
        if node.is_any(&EXPONENTIAL) || normalises || is_sklearn || node.subgraphs().next().is_some() {
            let is_log_of_one_node = end.is("Log") && seen == 1;
            return Some(value).filter(|_| !is_log_of_one_node);
        } else if !node.is_any(&LAYERS) {
            pending.extend(node.input.iter().filter_map(|name| model.producer(name)));
        }
        seen += 1;
    }
    None
}

/// The values from which alone `end` follows, with no weights in between. The nearest comes first.
fn bottlenecks<'a>(model: &'a Model, shapes: &Shapes, end: &'a str) -> Vec<&'a str> {
    let (mut needed, mut found, mut passed) = (BTreeSet::from([end]), Vec::new(), 0);
    for node in model.graph().node.iter().rev() {
        if node.writes().filter(|name| needed.remove(name)).count() == 0 {
            continue;
        }
        let is_stored_float =
            |name: &&String| model.stored(name).and_then(|x| x.ty()).is_some_and(|ty| ty.dtype.is_float());
        let stored = Vec::from_iter(node.input.iter().filter(is_stored_float).filter_map(|name| shapes.ty(name)));
        let follows_layer = node.input.iter().filter_map(|name| model.producer(name)).any(|x| x.is("MatMul"));
        let has_weights = stored.iter().any(|ty| ty.count() > 1 || (node.is("Add") && follows_layer));
        if node.is_any(&LAYERS) || has_weights || passed == MAX_NODES {
            break;
        }
        needed.extend(node.reads().into_iter().filter(|name| !shapes.is_constant(name)));
        found.extend(needed.first().filter(|_| needed.len() == 1));
        passed += 1;
    }
    found
}

fn recognise(model: &Model, inputs: &Inputs, logits: &str, shape: &[usize], end: &str) -> Option<Function> {
    let count = shape.iter().product::<usize>();
    (1..=MAX_ELEMENTS).contains(&count).then_some(())?;
    let (b, stream) = (Builder::new(), RandomStream::new(0, 0));
    let values = Tensor::from_fn(shape, |at| 4.0 * stream.uniform(at as u64) - 2.0).cast(DType::F32);
    let mut bound = vec![(logits, b.constant(values.clone()))];
    for (name, ty) in inputs.iter().filter(|(name, _)| name != logits) {
        bound.push((name, b.input(name, ty.clone()).ok()?));
    }
    let result = b.constant_value(model.trace(&b, bound, &trace_options()).ok()?.value(end).ok()?)?;
    let functions = match (shape.split_last(), result.shape().split_last()) {
        (Some((1, rows)), Some((2, same))) if rows == same => vec![Function::TwoClasses],
        _ if result.shape() != shape => return None,
        _ => {
            let axes = (0..shape.len()).rev().filter(|&axis| shape[axis] > 1);
            axes.flat_map(|axis| [Function::Softmax(axis), Function::LogSoftmax(axis)])
                .chain([Function::Sigmoid])
                .collect()
        }
    };
    let (values, result) = (values.to_vec::<f64>(), result.to_vec::<f64>());
    let is_close = |(expected, actual): (f64, &f64)| (expected - actual).abs() <= TOLERANCE * expected.abs().max(1e-3);
    functions.into_iter().find(|function| function.apply(&values, shape).into_iter().zip(&result).all(is_close))
}
