//! Choosing the layouts of the leaves, and copying values into the layouts that kernels need.

use std::collections::HashMap;

use onnxfit_graph::{Op, Value};
use onnxfit_tensor::DType;

use super::Lowering;
use super::fused::weights_of;
use super::images::convolution_of;
use crate::view::Layout;
use crate::{Buffer, Kernel, Packing, StridedCopy, View};

impl Lowering<'_> {
    /// Places the inputs, the constants, and the parameters that a product wants packed.
    pub(super) fn place_leaves(&mut self) {
        let wanted = self.wanted_packings();
        let mut inputs = 0;
        for node in self.graph.nodes() {
            let value = node.outputs[0];
            let packing = wanted.get(&value).copied().flatten();
            let (buffer, packing) = match (&node.op, packing) {
                (Op::Input(_), _) => {
                    inputs += 1;
                    (Buffer::Input(inputs - 1), None)
                }
                (Op::Constant(tensor), _) => (Buffer::Constant { tensor: tensor.clone(), packing }, packing),
                (Op::Parameter(_), _) if wanted.contains_key(&value) => {
                    self.place_parameter(value, packing);
                    continue;
                }
                _ => continue,
            };
            self.place_leaf(value, buffer, packing);
        }
    }

    /// The packing that each leaf's first product would read it in. A table that is also looked up stays row-major.
    fn wanted_packings(&self) -> HashMap<Value, Option<Packing>> {
        let (graph, mut wanted) = (self.graph, HashMap::new());
        let width = self.limits.panel_width;
        let is_packable = |value: Value| graph.dtype(value) == DType::F32 && graph.ty(value).count() > 0;
        for node in graph.nodes().iter().filter(|node| is_packable(node.outputs[0])) {
            let (mut weight, packing) = match node.op {
                Op::Conv(_) | Op::ConvGradInput { .. } => {
                    (node.inputs[1], Packing::convolution(width, &convolution_of(graph, node)))
                }
                Op::Gather { .. } => {
                    wanted.insert(node.inputs[0], None);
                    continue;
                }
                _ => {
                    let Some(right) = weights_of(node) else { continue };
                    let &[inputs, outputs] = graph.shape(right) else { continue };
                    match graph.producer(right) {
                        flip if flip.op == (Op::Transpose { perm: vec![1, 0] }) => {
                            (flip.inputs[0], Packing::matrix(width, [outputs, inputs], 0))
                        }
                        _ => (right, Packing::matrix(width, [inputs, outputs], 1)),
                    }
                }
            };
            while let Op::Reshape { .. } | Op::StopGradient = graph.producer(weight).op {
                weight = graph.producer(weight).inputs[0];
            }
            if is_packable(weight) {
                wanted.entry(weight).or_insert(Some(packing));
            }
        }
        wanted
    }

    pub(super) fn place_parameter(&mut self, value: Value, packing: Option<Packing>) {
        if let (Op::Parameter(name), None) = (&self.graph.producer(value).op, &self.views[value.index()]) {
            let buffer = Buffer::Parameter { name: name.clone(), ty: self.graph.ty(value).clone(), packing };
            self.place_leaf(value, buffer, packing);
        }
    }

    fn place_leaf(&mut self, value: Value, buffer: Buffer, packing: Option<Packing>) {
        let ty = self.graph.ty(value);
        let layout = packing.map_or(Layout::row_major(ty.shape.len()), Layout::Packed);
        let view = View::new(self.add_buffer(buffer), ty.clone(), &layout);
        self.define(value, view);
    }

    /// `value` in `layout`, copied if need be. A parameter with no layout yet is stored in it.
    pub(super) fn in_layout(&mut self, value: Value, layout: &Layout) -> View {
        self.place_parameter(value, layout.packing());
        let view = self.view(value);
        if view.has_layout(layout) {
            return view;
        }
        let key = (value, layout.clone());
        if !self.copies.contains_key(&key) {
            let copy = self.copy(&view, layout);
            self.copies.insert(key.clone(), copy);
        }
        self.copies[&key].clone()
    }

    pub(super) fn row_major(&mut self, value: Value) -> View {
        self.in_layout(value, &Layout::row_major(self.graph.shape(value).len()))
    }

    pub(super) fn channels_last(&mut self, value: Value) -> View {
        self.in_layout(value, &Layout::channels_last(self.graph.shape(value).len()))
    }

    /// `value` as strides describe it.
    pub(super) fn unpacked(&mut self, value: Value) -> View {
        let view = self.view(value);
        if view.packing.is_some() { self.row_major(value) } else { view }
    }

    /// A dense view's values in memory that no update overwrites.
    pub(super) fn apart_from_parameters(&mut self, view: View) -> View {
        let is_parameter = matches!(self.buffers[view.buffer.0], Buffer::Parameter { .. });
        if is_parameter { self.copy(&view, &view.nearest_layout()) } else { view }
    }

    /// A copy of `view` in a new buffer.
    pub(super) fn copy(&mut self, view: &View, layout: &Layout) -> View {
        // Packing and unpacking go by way of row-major order.
        let row_major = Layout::row_major(view.shape().len());
        let is_direct = view.packing == layout.packing() || view.has_layout(&row_major) || *layout == row_major;
        let source = if is_direct { view.clone() } else { self.copy(view, &row_major) };
        let target = self.allocate(&view.ty, layout);
        self.copy_into(&source, &target);
        target
    }

    /// Copies between two views of one shape. If they are packed differently, one must be row-major.
    pub(super) fn copy_into(&mut self, source: &View, target: &View) {
        let copies = match (source.packing, target.packing) {
            _ if source.ty.count() == 0 => Vec::new(),
            (None, Some(packing)) => packing.pack(),
            (Some(packing), None) => packing.unpack(),
            _ => vec![source.span().copy_to(&target.span(), source.shape(), [source, target])],
        };
        self.emit_copies(source, target, copies);
    }

    pub(super) fn emit_copies(&mut self, source: &View, target: &View, copies: Vec<StridedCopy>) {
        self.emit(Kernel::Copy(copies), [source.clone()], [target.clone()]);
    }
}
