//! Weight gradients, optimizer steps, and writing new values back to the parameters.

use std::collections::HashMap;

use onnxfit_graph::{Graph, Node, Op, UpdateRule, Value};

use super::Lowering;
use crate::order::{changed_by, is_view, roots};
use crate::view::Layout;
use crate::{Fusion, Kernel, Layer, Packing, View};

/// A weight gradient that has not been emitted yet. If only an update reads it, it never reaches memory.
pub(super) struct OpenGradient {
    node: usize,
    value: Value,
    packing: Packing,
    reads: [View; 2],
    layer: Layer,
}

/// The results of updates that may overwrite the parameter that they replace, since nothing reads it later.
pub(super) fn in_place(graph: &Graph, order: &[usize]) -> HashMap<Value, Value> {
    let roots = roots(graph);
    let mut last_reader = vec![None; graph.value_count()];
    for &index in order.iter().filter(|&&index| !is_view(&graph.nodes()[index].op)) {
        graph.nodes()[index].inputs.iter().for_each(|input| last_reader[roots[input.index()].index()] = Some(index));
    }
    graph.results().for_each(|value| last_reader[roots[value.index()].index()] = None);
    let parameters: HashMap<_, _> = graph.parameters().collect();
    let replaces = |&(result, parameter): &(Value, Value)| {
        let update = graph.producer(result);
        matches!(update.op, Op::Update(_))
            && last_reader[parameter.index()] == Some(graph.producer_index(result))
            && update.inputs.iter().filter(|input| roots[input.index()] == parameter).count() == 1
            && changed_by(update).zip(&update.outputs).any(|pair| pair == (parameter, &result))
    };
    graph.updates().iter().map(|(name, result)| (*result, parameters[name.as_str()])).filter(replaces).collect()
}

impl Lowering<'_> {
    pub(super) fn open_gradient(&mut self, node: &Node, layer: Layer, packing: Packing, reads: [View; 2]) {
        let may_wait = self.target.fuses(Fusion::Update(&layer));
        self.gradient = Some(OpenGradient { node: self.current, value: node.outputs[0], packing, reads, layer });
        if !may_wait {
            self.emit_gradient();
        }
    }

    /// Whether the node only transposes or reshapes the open gradient, which then stays open.
    pub(super) fn join_gradient(&mut self, node: &Node) -> bool {
        let Some(open) = &self.gradient else { return false };
        let packing = match node.op {
            _ if node.inputs != [open.value] || self.uses[open.value.index()] != 1 => None,
            Op::Reshape { .. } => Some(open.packing),
            _ => self.transposed(node, open.packing),
        };
        if let (Some(open), Some(packing)) = (&mut self.gradient, packing) {
            (open.value, open.packing) = (node.outputs[0], packing);
        }
        packing.is_some()
    }

    pub(super) fn emit_gradient(&mut self) {
        let Some(OpenGradient { node, value, packing, reads, layer }) = self.gradient.take() else { return };
        let writes = [self.result(value, &Layout::Packed(packing))];
        self.as_node(node, |this| this.emit(Kernel::WeightGradient { layer, update: None }, reads, writes));
    }

    pub(super) fn update(&mut self, node: &Node, rule: UpdateRule) {
        self.emit_open_readers();
        let ((gradient, scale), hyper) = (self.factors(node.inputs[1]), self.row_major(node.inputs[2]));
        let layout = self.view(node.inputs[0]).nearest_layout();
        let mut writes = Vec::new();
        for (old, &new) in changed_by(node).zip(&node.outputs) {
            let view = self.in_layout(old, &layout);
            let overwrites = self.in_place.get(&new) == Some(&old) && view == self.view(old);
            writes.push(if overwrites { view } else { self.copy(&view, &layout) });
            self.define(new, writes[writes.len() - 1].clone());
        }
        let is_only_use = self.uses[gradient.index()] == 1 && scale.is_none();
        let fused = self.gradient.take_if(|open| {
            let reads_a_target = open.reads.iter().any(|read| writes.iter().any(|write| write.buffer == read.buffer));
            open.value == gradient && is_only_use && layout == Layout::Packed(open.packing) && !reads_a_target
        });
        let Some(OpenGradient { node: position, reads: [input, dy], layer, .. }) = fused else {
            self.emit_gradient();
            let mut reads = vec![self.in_layout(gradient, &layout), hyper];
            reads.extend(scale.map(|scale| self.view(scale)));
            return self.emit(Kernel::Update(rule), reads, writes);
        };
        let kernel = Kernel::WeightGradient { layer, update: Some(rule) };
        self.as_node(position, |this| this.emit(kernel, [input, dy, hyper], writes));
    }

    /// Copies in the new values that were not computed in place, each as soon as the old one has been read.
    pub(super) fn write_back_updates(&mut self) {
        let parameters: HashMap<_, _> = self.graph.parameters().collect();
        let mut pairs = Vec::new();
        for (name, value) in self.graph.updates() {
            let (parameter, packing) = (parameters[name.as_str()], self.view(*value).packing);
            self.place_parameter(parameter, packing);
            let target = self.view(parameter);
            let source = self.in_layout(*value, &target.nearest_layout());
            if source.buffer != target.buffer {
                pairs.push((self.graph.producer_index(*value), self.apart_from_parameters(source), target));
            }
        }
        // Each step is keyed by the one that it must follow.
        let (mut last_use, mut last_write) = (vec![0; self.buffers.len()], vec![0; self.buffers.len()]);
        for (index, step) in self.steps.iter().enumerate() {
            step.views().for_each(|view| last_use[view.buffer.0] = index);
            step.writes.iter().for_each(|view| last_write[view.buffer.0] = index);
        }
        let mut keys: Vec<usize> = (0..self.steps.len()).collect();
        for (node, source, target) in pairs {
            keys.push(last_use[target.buffer.0].max(last_write[source.buffer.0]));
            self.as_node(node, |this| this.copy_into(&source, &target));
        }
        let mut keyed: Vec<_> = keys.into_iter().zip(self.steps.drain(..)).collect();
        keyed.sort_by_key(|&(key, _)| key);
        self.steps.extend(keyed.into_iter().map(|(_, step)| step));
    }
}
