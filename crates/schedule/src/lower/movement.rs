//! Nodes that only move elements, of any type. Most become views and cost nothing.

use onnxfit_graph::{Node, Op};

use super::Lowering;
use crate::order::is_view;
use crate::view::Layout;
use crate::{Kernel, Packing, View};

impl Lowering<'_> {
    /// Whether the node is one that may share its operand's memory.
    pub(super) fn lower_view(&mut self, node: &Node) -> bool {
        if !is_view(&node.op) {
            return false;
        }
        let (x, ty) = (node.inputs[0], self.graph.ty(node.outputs[0]));
        let own = self.view(x);
        let view = match &node.op {
            Op::Reshape { shape } => {
                own.reshape(shape).or_else(|| self.in_layout(x, &own.layout_for(shape)).reshape(shape))
            }
            Op::Transpose { perm } => Some(match own.packing.and_then(|packing| self.transposed(node, packing)) {
                Some(packing) => View::new(own.buffer, ty.clone(), &Layout::Packed(packing)),
                None => self.unpacked(x).transpose(perm),
            }),
            Op::Broadcast { shape } => Some(self.unpacked(x).broadcast(shape)),
            Op::Slice { starts, steps, shape } => {
                let source = self.unpacked(x);
                let span = source.slice(starts, steps);
                source.narrow(&span, shape).or_else(|| {
                    let target = self.allocate(ty, &source.nearest_layout());
                    self.emit_copies(&source, &target, vec![span.copy_to(&target.span(), shape, [&source, &target])]);
                    Some(target)
                })
            }
            _ => Some(own),
        };
        self.define(node.outputs[0], view.expect("a row-major view takes any shape"));
        true
    }

    /// The packing of the node's result, if it transposes a matrix that has `packing`.
    pub(super) fn transposed(&self, node: &Node, packing: Packing) -> Option<Packing> {
        let axis = packing.output_axis(self.limits.panel_width, self.graph.shape(node.inputs[0]))?;
        let shape = self.graph.shape(node.outputs[0]).try_into().ok()?;
        (node.op == Op::Transpose { perm: vec![1, 0] })
            .then(|| Packing::matrix(self.limits.panel_width, shape, 1 - axis))
    }

    pub(super) fn unslice(&mut self, node: &Node, starts: &[usize], steps: &[isize]) {
        let source = self.unpacked(node.inputs[0]);
        let target = self.result(node.outputs[0], &source.nearest_layout());
        let copy = source.span().copy_to(&target.slice(starts, steps), source.shape(), [&source, &target]);
        self.emit(Kernel::Fill, [], [target.clone()]);
        self.emit_copies(&source, &target, vec![copy]);
    }

    pub(super) fn concat(&mut self, node: &Node, axis: usize) {
        let filled = node.inputs.iter().filter(|&&part| self.graph.ty(part).count() > 0);
        let parts: Vec<View> = Vec::from_iter(filled).into_iter().map(|&part| self.unpacked(part)).collect();
        let largest = parts.iter().max_by_key(|part| part.ty.count()).expect("there is at least one part");
        let target = self.result(node.outputs[0], &largest.nearest_layout());
        let (mut starts, steps) = (vec![0; target.shape().len()], vec![1; target.shape().len()]);
        for part in &parts {
            let copy = part.span().copy_to(&target.slice(&starts, &steps), part.shape(), [part, &target]);
            self.emit_copies(part, &target, vec![copy]);
            starts[axis] += part.shape()[axis];
        }
    }
}
