//! Batch normalisation, and the activation after it.
//!
//! Both passes of the norm's gradient read its input anyway, so they work out the activation's slope from that. The
//! value between the two is then never stored, and nor is its gradient.

use std::collections::HashMap;

use onnxfit_graph::{Graph, Node, Op, Unary, Value};
use onnxfit_tensor::DType;

use super::Lowering;
use crate::order::roots;
use crate::{Epilogue, Fusion, Kernel, NormShape, Target, View};

/// An activation that a norm takes over.
#[derive(Clone)]
pub(super) struct Absorbed {
    activation: Unary,
    /// The activation's result, unless the norm's own is needed too, or its epilogue makes it.
    pub(super) result: Option<Value>,
    /// The gradient of the norm's result.
    pub(super) gradient: Value,
    /// The norm's bias, once that has been lowered. It is a copy, since the gradient does not list it as an operand.
    bias: Option<View>,
}

/// By a norm's mean: the activation that alone gives its result a gradient.
pub(super) fn absorbed(graph: &Graph, target: &dyn Target, uses: &[usize]) -> HashMap<Value, Absorbed> {
    let unary = |node: &Node| if let Op::Unary(kind) = node.op { Some((node.inputs[0], kind)) } else { None };
    let results: HashMap<_, _> =
        graph.nodes().iter().filter_map(|node| Some((unary(node)?, node.outputs[0]))).collect();
    let roots = roots(graph);
    // The activation's gradient is read later than the graph says, when a parameter may have been updated.
    let is_parameter = |value: Value| matches!(graph.producer(roots[value.index()]).op, Op::Parameter(_));
    let absorbed = |node: &Node| {
        let (gradient, mean) = (node.inputs[0], node.inputs[3]);
        let (gate, norm) = (graph.producer(gradient), graph.producer(mean));
        let (normalised, Op::Binary(rule)) = (norm.outputs[0], &gate.op) else { return None };
        let kind = rule.activation()?;
        let result = *results.get(&(normalised, kind))?;
        let fits = matches!((&norm.op, &node.op), (Op::BatchNorm { eps }, Op::BatchNormGrad { eps: own }) if eps == own)
            && node.inputs[1..] == [&norm.inputs[..2], &norm.outputs[1..]].concat()
            && gate.inputs[1] == if kind == Unary::Relu { result } else { normalised }
            && graph.ty(gate.inputs[0]) == graph.ty(normalised)
            && !is_parameter(gate.inputs[0])
            && graph.dtype(normalised) == DType::F32
            && graph.ty(normalised).count() > 0
            && uses[gradient.index()] == 1
            && target.fuses(Fusion::NormGradient(kind));
        let result = (kind != Unary::Relu && uses[normalised.index()] == 2).then_some(result);
        fits.then_some((mean, Absorbed { activation: kind, result, gradient, bias: None }))
    };
    graph.nodes().iter().filter(|node| matches!(node.op, Op::BatchNormGrad { .. })).filter_map(absorbed).collect()
}

impl Lowering<'_> {
    pub(super) fn batch_norm_of(&self, x: Value, eps: f64) -> NormShape {
        let channels = self.graph.shape(x)[1];
        NormShape { rows: self.graph.ty(x).count() / channels, channels, eps }
    }

    pub(super) fn batch_norm(&mut self, node: &Node, eps: f64) {
        let (x, mean) = (node.inputs[0], node.outputs[1]);
        let (reads, bias) =
            (vec![self.channels_last(x), self.row_major(node.inputs[1])], self.row_major(node.inputs[2]));
        let absorbed = self.absorbed.remove(&mean);
        let activated = absorbed.as_ref().and_then(|absorbed| absorbed.result.zip(Some(absorbed.activation)));
        if let Some(absorbed) = absorbed {
            let bias = Some(self.apart_from_parameters(bias.clone()));
            self.absorbed.insert(mean, Absorbed { bias, ..absorbed });
        }
        let (norm, layout) = (self.batch_norm_of(x, eps), self.image_layout(x));
        let more_writes = node.outputs[1..].iter().map(|&statistic| (statistic, self.vector(norm.channels))).collect();
        let open = self.open_producer(node, Kernel::BatchNorm { norm, epilogue: Epilogue::default() }, layout, reads);
        (open.bias, open.more_writes) = (Some(bias), more_writes);
        if let Some((result, activation)) = activated {
            (open.value, open.activation) = (result, Some(activation));
            self.emit_producer();
        }
    }

    pub(super) fn batch_norm_gradient(&mut self, node: &Node, eps: f64) {
        let (dy, x) = (node.inputs[0], node.inputs[1]);
        let absorbed = self.absorbed.get(&node.inputs[3]).filter(|absorbed| absorbed.gradient == dy).cloned();
        let dy = if absorbed.is_some() { self.graph.producer(dy).inputs[0] } else { dy };
        let (norm, activation) = (self.batch_norm_of(x, eps), absorbed.as_ref().map(|absorbed| absorbed.activation));
        let mut reads = vec![self.channels_last(dy), self.channels_last(x)];
        reads.extend(node.inputs[2..].iter().map(|&vector| self.row_major(vector)));
        // With no activation the bias is not looked at, so the scale stands in.
        reads.push(absorbed.and_then(|absorbed| absorbed.bias).unwrap_or(reads[2].clone()));
        let writes = [
            self.result(node.outputs[0], &self.image_layout(x)),
            self.row_major_result(node.outputs[1]),
            self.row_major_result(node.outputs[2]),
        ];
        self.emit(Kernel::BatchNormGrad { norm, activation, overwrites: None }, reads, writes);
    }
}
