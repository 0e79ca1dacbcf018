//! Normalisation layers, which TensorFlow spells out as arithmetic.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model, fixed_batch};
use onnxfit_tensor::{DType, Tensor, TensorType};

use super::{MAX_DISTANCE, MOVING, has_trained_vectors, layer_name, uniform};
use crate::Result;
use crate::shapes::{Shapes, example_inputs};

/// The model with whole normalisation layers, and the labels of the nodes that ended those which were not.
pub(crate) fn restore_norms(model: &Model) -> Result<(Model, Vec<String>)> {
    let is_end = |node: &&NodeProto| {
        is_batch_norm_step(node)
            || ends_fused_layer_norm(model, node)
            || Standardisation::ending_in(model, node).is_some()
    };
    let ends = Vec::from_iter(model.graph().node.iter().filter(is_end));
    let inputs = example_inputs(model, fixed_batch(&model.inputs()).unwrap_or(2));
    let Some(inputs) = inputs.filter(|_| !ends.is_empty()) else { return Ok((model.clone(), Vec::new())) };
    let mut shapes = Shapes::new(model, &inputs)?;
    // A layer whose shapes these made-up inputs do not give stays as it is.
    let _ = model.graph().node.iter().try_for_each(|node| shapes.run(node));

    let mut repair = Repair { model, shapes, editor: model.edit(), is_trained: has_trained_vectors(model) };
    let restored = ends.into_iter().filter(|end| repair.restore(end).is_some());
    let restored = Vec::from_iter(restored.map(|end| end.label().to_owned()));
    repair.editor.prune();
    Ok((repair.editor.finish()?, restored))
}

fn is_batch_norm_step(node: &NodeProto) -> bool {
    node.is("Mul") && node.writes().chain([node.label()]).any(|name| name.contains("batchnorm/mul"))
}

/// Keras 2 lays the samples along the channels of a BatchNormalization, and then reshapes them back.
fn ends_fused_layer_norm(model: &Model, node: &NodeProto) -> bool {
    let norm = node.input.first().filter(|_| node.is("Reshape")).and_then(|x| model.producer(x));
    let norm = norm.filter(|norm| norm.is("BatchNormalization") && norm.input.len() == 5);
    norm.is_some_and(|norm| is_measured(model, &norm.input[3]))
}

/// Whether a mean or a variance is that of the data at hand, and not a stored one.
fn is_measured(model: &Model, name: &str) -> bool {
    model
        .upstream(name)
        .take(MAX_DISTANCE)
        .any(|node| node.op_type.starts_with("Reduce") || node.is("GlobalAveragePool"))
}

/// A node's two operands, with the one for which `is_second` holds last.
fn operands(node: &NodeProto, is_second: impl Fn(&str) -> bool) -> Option<(&str, &str)> {
    let [left, right] = &node.input[..] else { return None };
    [(left.as_str(), right.as_str()), (right, left)].into_iter().find(|(_, second)| is_second(second))
}

fn source<'a>(model: &'a Model, name: &str, op_type: &str) -> Option<&'a NodeProto> {
    model.upstream(name).take(MAX_DISTANCE).find(|node| !node.is_any(&MOVING)).filter(|node| node.is(op_type))
}

/// `(x - mean) * factor` or `x * factor + (shift - mean * factor)`, where `factor = scale / sqrt(variance + epsilon)`.
struct Standardisation<'a> {
    x: &'a str,
    factor: &'a str,
    /// The factor before its scale.
    inverse_std: &'a str,
    epsilon: f32,
    dtype: DType,
    scale: Option<&'a str>,
    shift: Option<&'a str>,
}

impl<'a> Standardisation<'a> {
    fn ending_in(model: &'a Model, end: &'a NodeProto) -> Option<Self> {
        let is_stored = |name: &str| model.stored(name).is_some();
        let unscaled = |factor: &'a str| match source(model, factor, "Mul").and_then(|node| operands(node, is_stored)) {
            Some((inverse, scale)) => Some((source(model, inverse, "Reciprocal")?, Some(scale))),
            None => Some((source(model, factor, "Reciprocal")?, None)),
        };
        let parts = |product: &'a NodeProto| {
            let [left, right] = &product.input[..] else { return None };
            [(left, right), (right, left)].into_iter().find_map(|(x, factor)| Some((x, factor, unscaled(factor)?)))
        };
        let ((x, factor, (inverse, scale)), shift) = if end.is("Mul") {
            let (centred, factor, unscaled) = parts(end)?;
            ((model.producer(centred).filter(|node| node.is("Sub"))?.input.first()?, factor, unscaled), None)
        } else if end.is("Add") {
            let term = |name: &str| source(model, name, "Neg").or(source(model, name, "Sub"));
            let (product, offset) = operands(end, |name| term(name).is_some())?;
            let offset = term(offset)?;
            parts(source(model, offset.input.last()?, "Mul")?)?;
            let shift = offset.input.first().map(String::as_str).filter(|_| offset.is("Sub"));
            shift.is_none_or(is_stored).then_some(())?;
            (parts(model.producer(product).filter(|node| node.is("Mul"))?)?, shift)
        } else {
            return None;
        };
        let sum = source(model, source(model, inverse.input.first()?, "Sqrt")?.input.first()?, "Add")?;
        let (_, epsilon) = operands(sum, is_stored).filter(|(variance, _)| is_measured(model, variance))?;
        let (epsilon, dtype) = (uniform(model, epsilon)?, model.stored(epsilon)?.ty()?.dtype);
        Some(Self { x, factor, inverse_std: inverse.output.first()?, epsilon, dtype, scale, shift })
    }
}

struct Repair<'a> {
    model: &'a Model,
    shapes: Shapes<'a>,
    editor: Editor,
    is_trained: bool,
}

impl Repair<'_> {
    fn restore(&mut self, end: &NodeProto) -> Option<()> {
        let model = self.model;
        if end.is("Reshape") {
            let last = self.shapes.ty(end.output.first()?)?;
            let mut weights = model.graph().initializer.iter().filter_map(|stored| Some(stored.ty()?.dtype));
            let dtype = weights.find(|dtype| dtype.is_float())?;
            return self.affine(end, None, TensorType::new(dtype, [*last.shape.last()?]));
        }
        let Some(norm) = Standardisation::ending_in(model, end) else {
            // All that is left of an untrained BatchNorm is its division by `sqrt(1 + epsilon)`.
            let (x, factor) = operands(end, |name| model.stored(name).is_some())?;
            let epsilon = uniform(model, factor).filter(|value| (0.9..=1.0).contains(value))?.powi(-2) - 1.0;
            let dtype = model.stored(factor)?.ty()?.dtype;
            let norm = Standardisation { x, factor, inverse_std: factor, epsilon, dtype, scale: None, shift: None };
            return self.batch_norm(end, &norm);
        };
        let (whole, reduced) = (self.shapes.shape(end.output.first()?)?, self.shapes.shape(norm.inverse_std)?);
        // One variance for each channel comes from the whole batch, so the layer was exported in training mode.
        if reduced.len() == 1 {
            return self.batch_norm(end, &norm);
        }
        let axis = whole.iter().zip(&reduced).rposition(|(whole, reduced)| whole != reduced)?;
        let shape = [&[whole[axis]], &vec![1; whole.len() - axis - 1][..]].concat();
        norm.shift.is_none().then(|| self.affine(end, norm.scale, TensorType::new(norm.dtype, shape)))?
    }

    /// Puts a BatchNormalization with fresh statistics in place of `end`.
    fn batch_norm(&mut self, end: &NodeProto, norm: &Standardisation) -> Option<()> {
        let (shape, factor) = (self.shapes.shape(norm.x)?, self.shapes.shape(norm.factor)?);
        let (channels, dtype) = (factor.iter().product::<usize>(), norm.dtype);
        let axis = (factor.iter().rposition(|&size| size == channels)? + shape.len()).checked_sub(factor.len())?;
        (axis > 0 && shape[axis] == channels).then_some(())?;
        let layer = layer_name(end).trim_end_matches("/batchnorm");
        let mut inputs = vec![norm.x.to_owned()];
        let vectors = [
            ("gamma", norm.scale, 1.0),
            ("beta", norm.shift, 0.0),
            ("moving_mean", None, 0.0),
            ("moving_variance", None, 1.0),
        ];
        for (role, given, default) in vectors {
            let given = given.and_then(|name| self.model.tensor(name).ok()?.reshape([channels]).ok());
            let vector = given.unwrap_or_else(|| Tensor::full(dtype, [channels], default));
            inputs.push(self.editor.add_initializer(&format!("{layer}/{role}"), &vector));
        }
        // Swapping the channels with the second axis undoes itself.
        let mut order = Vec::from_iter(0..shape.len() as i64);
        order.swap(1, axis);
        let swap = |x: &str| NodeProto::new("Transpose", &[x], &[]).with("perm", order.clone());
        if axis != 1 {
            inputs[0] = self.editor.add_value(&format!("{layer}/channels_first"), swap(norm.x));
        }
        let mut last =
            NodeProto { input: inputs, ..NodeProto::new("BatchNormalization", &[], &[]) }.with("epsilon", norm.epsilon);
        if axis != 1 {
            last = swap(&self.editor.add_value(&format!("{layer}/normalised"), last));
        }
        *self.editor.producer_mut(end.output.first()?)? =
            NodeProto { name: end.name.clone(), output: end.output.clone(), ..last };
        Some(())
    }

    /// Adds the scale and the shift that a layer or group normalisation has lost. `scale` is one that `end`
    /// applies, and `ty` the type that a new one would have.
    fn affine(&mut self, end: &NodeProto, scale: Option<&str>, ty: TensorType) -> Option<()> {
        let (model, output) = (self.model, end.output.first()?);
        let applied = |value: &str, op_type: &str| {
            let next = |node: &&NodeProto| model.consumers(node.output.first()?).find(|next| !next.is("Shape"));
            let mut nodes = std::iter::successors(model.consumers(value).next(), next);
            let node = nodes.find(|node| !node.is_any(&MOVING)).filter(|node| node.is(op_type))?;
            Some((node.output.first()?.as_str(), operands(node, |name| model.stored(name).is_some())?.1))
        };
        let (scaled, scale) = match scale.map(|scale| (output.as_str(), scale)).or_else(|| applied(output, "Mul")) {
            Some((scaled, scale)) => (scaled, Some(scale)),
            None => (output.as_str(), None),
        };
        let is_fresh = scale.map_or(!self.is_trained, |scale| uniform(model, scale) == Some(1.0));
        (is_fresh && applied(scaled, "Add").is_none()).then_some(())?;
        let (layer, ty) = (layer_name(end), scale.and_then(|scale| model.stored(scale)?.ty()).unwrap_or(ty));
        let steps = [("Mul", "gamma", 1.0), ("Add", "beta", 0.0)];
        for (op_type, role, value) in steps.into_iter().skip(scale.is_some().into()) {
            let vector = self
                .editor
                .add_initializer(&format!("{layer}/{role}"), &Tensor::full(ty.dtype, ty.shape.clone(), value));
            let before = self.editor.fresh_name(&format!("{layer}/before_{role}"));
            self.editor.producer_mut(scaled)?.output[0].clone_from(&before);
            self.editor.add_node(NodeProto::new(op_type, &[&before, &vector], &[scaled]));
        }
        Some(())
    }
}
