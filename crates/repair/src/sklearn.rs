//! scikit-learn's models: the estimator trains, and the fitted steps of the pipeline around it do not.

use std::collections::{BTreeMap, HashSet};

use onnxfit_onnx::proto::{NodeProto, TensorProto};
use onnxfit_onnx::{Editor, ML_DOMAIN, Model, WeightKind, dtype_code};
use onnxfit_tensor::{DType, Tensor};

use crate::{Repair, RepairKind, Result};

/// A linear model may come with no opset of its own, or with one from before NumPy's broadcasting.
const OLDEST_OPSET: i64 = 7;

/// Spells linear models as skl2onnx does an MLP's last layer, since their weights are attributes.
pub(crate) fn spell_out(model: &Model) -> Result<Option<(Model, Repair)>> {
    if !model.graph().node.iter().any(|node| node.is_ml("LinearClassifier") || node.is_ml("LinearRegressor")) {
        return Ok(None);
    }
    let (mut editor, mut spelt, mut distributions) = (model.edit(), Vec::new(), HashSet::new());
    for mut node in std::mem::take(&mut editor.graph_mut().node) {
        if let Some(activation) = linear_model(&mut editor, &node) {
            spelt.push(node.label().to_owned());
            distributions.extend(node.output.last().cloned().filter(|_| activation == "Softmax"));
            continue;
        }
        // This changes nothing after a Softmax, and would hide it from the loss.
        if node.is_ml("Normalizer") && node.text("norm") == Some("L1") && distributions.contains(&node.input.concat()) {
            (node.op_type, node.domain, node.attribute) = ("Identity".into(), String::new(), Vec::new());
        }
        editor.graph_mut().node.push(node);
    }
    if spelt.is_empty() {
        return Ok(None);
    } else if model.opset() < OLDEST_OPSET {
        editor.set_opset("", OLDEST_OPSET);
    }
    Ok(Some((editor.finish()?, Repair::applied(RepairKind::Sklearn, "a linear model is a dense layer", spelt))))
}

/// Adds the nodes that compute what a LinearClassifier or a LinearRegressor does, and gives their activation.
fn linear_model(editor: &mut Editor, node: &NodeProto) -> Option<&'static str> {
    let (classes, outputs) = match node.output.len() {
        1 if node.is_ml("LinearRegressor") => (None, node.int("targets").unwrap_or(1).try_into().ok()?),
        2 if node.is_ml("LinearClassifier") => {
            let classes = match node.get("classlabels_strings").filter(|names| !names.strings.is_empty()) {
                Some(names) => TensorProto::strings("", names.strings.clone()),
                None => TensorProto::new("", &Tensor::vector(node.ints("classlabels_ints")?.to_vec())),
            };
            let count = classes.dims[0] as usize;
            (Some(classes), count)
        }
        _ => return None,
    };
    let (input, rows) = (node.input.first()?, node.floats("coefficients")?);
    let features =
        rows.len().checked_div(outputs).filter(|&features| features > 0 && features * outputs == rows.len())?;
    let biases = node.floats("intercepts").map_or(vec![0.0; outputs], Vec::from);
    let are_opposite = |values: &[f32]| values.iter().zip(&values[values.len() / 2..]).all(|(a, b)| *a == -b);
    let (activation, factor) = match node.text("post_transform").unwrap_or("NONE") {
        _ if biases.len() != outputs => return None,
        // Two sigmoids of opposite scores would train apart. A softmax of half the scores is the same, and cannot.
        "LOGISTIC" if outputs == 2 && are_opposite(rows) && are_opposite(&biases) => ("Softmax", 0.5),
        "LOGISTIC" => ("Sigmoid", 1.0),
        "SOFTMAX" => ("Softmax", 1.0),
        "NONE" => ("Identity", 1.0),
        _ => return None,
    };
    // So would two raw scores, of which the graph may give only one. The first is computed from the second instead.
    let is_mirrored =
        activation == "Identity" && classes.is_some() && outputs == 2 && are_opposite(rows) && are_opposite(&biases);
    let (rows, biases, outputs) =
        if is_mirrored { (&rows[features..], &biases[1..], 1) } else { (rows, &biases[..], outputs) };
    let matrix = Tensor::from_fn([features, outputs], |at| rows[at % outputs * features + at / outputs] * factor);
    let matrix = editor.add_initializer("coefficient", &matrix);
    let biases = editor.add_initializer("intercepts", &Tensor::from_fn([1, outputs], |at| biases[at] * factor));
    let add = |editor: &mut Editor, new: NodeProto| editor.add_value(&format!("{}/{}", node.label(), new.op_type), new);
    let floats = add(editor, NodeProto::new("Cast", &[input], &[]).with("to", i64::from(dtype_code(DType::F32))));
    let product = add(editor, NodeProto::new("MatMul", &[&floats, &matrix], &[]));
    let mut scores = add(editor, NodeProto::new("Add", &[&product, &biases], &[]));
    if is_mirrored {
        let opposite = add(editor, NodeProto::new("Neg", &[&scores], &[]));
        scores = add(editor, NodeProto::new("Concat", &[&opposite, &scores], &[]).with("axis", 1));
    }
    editor.add_node(NodeProto::new(activation, &[&scores], &[node.output.last()?]));
    if let Some(classes) = classes {
        let name = editor.fresh_name("classes");
        editor.push_initializer(TensorProto { name: name.clone(), ..classes });
        let best = add(editor, NodeProto::new("ArgMax", &[&scores], &[]).with("axis", 1));
        let lookup = NodeProto::new("ArrayFeatureExtractor", &[&name, &best], &[]);
        let labels = add(editor, NodeProto { domain: ML_DOMAIN.to_owned(), ..lookup });
        let flat = editor.add_initializer("shape_tensor", &Tensor::vector(vec![-1i64]));
        editor.add_node(NodeProto::new("Reshape", &[&labels, &flat], &[&node.output[0]]));
    }
    Some(activation)
}

/// The tensors of a pipeline's other steps, such as a scaler's statistics or a PCA's axes, each with the reason.
pub(crate) fn fitted_steps(model: &Model) -> BTreeMap<String, String> {
    if model.proto().producer_name != "skl2onnx" {
        return BTreeMap::new();
    }
    // The estimator starts at the first product with a bias.
    let (mut inside, mut own) = (HashSet::new(), HashSet::new());
    for node in &model.graph().node {
        let sums = node.writes().flat_map(|name| model.consumers(name)).filter(|next| next.is("Add"));
        let biases = sums.flat_map(|sum| &sum.input).chain(node.input.get(2));
        let biases = Vec::from_iter(biases.filter(|name| model.stored(name).is_some()));
        let is_product = node.is_any(&["Gemm", "MatMul"]);
        if (is_product && !biases.is_empty()) || node.input.iter().any(|name| inside.contains(name.as_str())) {
            inside.extend(node.writes());
            own.extend(node.input.iter().chain(biases).filter(|_| is_product));
        }
    }
    let steps = model.weights().into_iter().filter(|x| x.kind == WeightKind::Trainable && !own.contains(&x.name));
    let reason = "it belongs to a fitted step of the pipeline, not to the estimator";
    steps.filter(|_| !own.is_empty()).map(|weight| (weight.name, reason.to_owned())).collect()
}
