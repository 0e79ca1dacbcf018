//! Turning nodes into steps.
//!
//! Nothing is emitted until it must be: a product waits for the bias, activation or update that may follow it, and
//! elementwise nodes gather into chains. Asking for a value's view emits whatever holds it.

mod elementwise;
mod epilogue;
mod fused;
mod images;
mod layouts;
mod matmul;
mod movement;
mod norms;
mod pooled_norms;
mod products;
mod reduce;
mod updates;

use std::collections::{HashMap, HashSet};

use onnxfit_graph::{Graph, Node, Op, Value};
use onnxfit_tensor::{DType, TensorType};

use crate::view::Layout;
use crate::{Buffer, BufferId, Direction, Kernel, Limits, Packing, PoolKind, Step, Target, View, order};
use elementwise::OpenChain;
use epilogue::OpenProducer;
use norms::Absorbed;
use pooled_norms::PooledNorms;
use updates::OpenGradient;

struct Lowering<'a> {
    graph: &'a Graph,
    target: &'a dyn Target,
    limits: Limits,
    stored: &'a dyn Fn(&str) -> Option<Packing>,
    uses: Vec<usize>,
    /// Whether the graph trains a convolution through activations that have a kink.
    has_kinks: bool,
    /// The position in the graph of the node that new steps are named after.
    current: usize,
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    /// By value. A parameter has none until its layout is chosen, nor has a value that is still open.
    views: Vec<Option<View>>,
    /// Copies of values in other layouts.
    copies: HashMap<(Value, Layout), View>,
    /// Each update that may overwrite a parameter, as its result and that parameter.
    in_place: HashMap<Value, Value>,
    /// The input and the weights' shape of each product with packed weights.
    dense_layers: HashSet<(Value, &'a [usize])>,
    /// By a norm's mean.
    absorbed: HashMap<Value, Absorbed>,
    pooled_norms: PooledNorms<'a>,
    /// Those that their readers compute.
    products: HashSet<Value>,
    chains: Vec<OpenChain>,
    producer: Option<OpenProducer>,
    gradient: Option<OpenGradient>,
}

/// The buffers, the steps and the outputs.
pub(super) fn lower(
    graph: &Graph,
    target: &dyn Target,
    stored: &dyn Fn(&str) -> Option<Packing>,
) -> (Vec<Buffer>, Vec<Step>, Vec<View>) {
    let (order, uses) = (order::order(graph, target), graph.use_counts());
    let absorbed = norms::absorbed(graph, target, &uses);
    let pooled_norms = PooledNorms::find(graph, target, &uses);
    let activations = absorbed.values().flat_map(|one| one.result.into_iter().chain([one.gradient]));
    let products = products::absorbed(graph, target, &uses);
    let taken_over: HashSet<Value> = activations.chain(pooled_norms.taken_over()).chain(products.clone()).collect();
    let mut lowering = Lowering {
        graph,
        target,
        limits: target.limits(),
        stored,
        uses,
        absorbed,
        pooled_norms,
        products,
        has_kinks: images::trains_through_kinks(graph),
        current: 0,
        buffers: Vec::new(),
        steps: Vec::new(),
        views: vec![None; graph.value_count()],
        copies: HashMap::new(),
        in_place: updates::in_place(graph, &order),
        dense_layers: HashSet::new(),
        chains: Vec::new(),
        producer: None,
        gradient: None,
    };
    lowering.place_leaves();
    for index in order.into_iter().filter(|&index| !taken_over.contains(&graph.nodes()[index].outputs[0])) {
        lowering.current = index;
        lowering.lower_node(&graph.nodes()[index]);
    }
    lowering.emit_all_open();
    let outputs = graph.outputs().iter().map(|&(_, value)| {
        let view = lowering.row_major(value);
        lowering.apart_from_parameters(view)
    });
    let outputs = outputs.collect();
    lowering.write_back_updates();
    (lowering.buffers, lowering.steps, outputs)
}

impl Lowering<'_> {
    fn lower_node(&mut self, node: &Node) {
        if node.op.is_leaf() {
            return;
        }
        let operands = if matches!(node.op, Op::Concat { .. }) { &[] } else { &node.inputs[..] };
        let is_empty = operands.iter().chain(&node.outputs).any(|&value| self.graph.ty(value).count() == 0);
        let is_lowered = !is_empty
            && (self.join_producer(node)
                || self.join_gradient(node)
                || self.lower_view(node)
                || self.join_chain(node)
                || self.lower_kernel(node));
        if !is_lowered {
            self.lower_row_major(node, Kernel::Interpret);
        }
    }

    fn is_supported(&self, node: &Node) -> bool {
        self.target.supports(&node.op, &self.graph.types(&node.inputs), &self.graph.types(&node.outputs))
    }

    /// Whether the node has a kernel of its own.
    fn lower_kernel(&mut self, node: &Node) -> bool {
        use Direction::{Backward, Forward};
        let is_supported = self.is_supported(node);
        if let (Op::Update(rule), true) = (&node.op, is_supported) {
            self.update(node, *rule);
            return true;
        }
        self.emit_all_open();
        match &node.op {
            Op::SliceGrad { starts, steps, .. } => self.unslice(node, starts, steps),
            Op::Concat { axis } => self.concat(node, *axis),
            _ if !is_supported => return false,
            Op::MatMul => self.matmul(node),
            Op::Conv(_) => self.convolution(node, Forward),
            Op::ConvGradInput { .. } => self.convolution(node, Backward),
            Op::ConvGradWeight(_) => self.convolution_weight_gradient(node),
            Op::MaxPool(window) => self.pool(node, window, PoolKind::Max, Forward),
            Op::SumPool(window) => self.pool(node, window, PoolKind::Sum, Forward),
            Op::MaxPoolGrad { window, .. } => self.pool(node, window, PoolKind::Max, Backward),
            Op::SumPoolGrad { window, .. } => self.pool(node, window, PoolKind::Sum, Backward),
            Op::RoiAlign(grid) => self.roi_align(node, *grid, Forward),
            Op::RoiAlignGrad { grid, .. } => self.roi_align(node, *grid, Backward),
            Op::BatchNorm { eps } if self.pooled_norms.has(node.outputs[1]) => self.pooled_norm(node, *eps),
            Op::BatchNormGrad { eps } if self.pooled_norms.has(node.inputs[3]) => self.pooled_norm_gradient(node, *eps),
            Op::BatchNorm { eps } => self.batch_norm(node, *eps),
            Op::BatchNormGrad { eps } => self.batch_norm_gradient(node, *eps),
            Op::Reduce { kind, axes } => self.reduce(node, *kind, axes),
            Op::Attention(_) | Op::AttentionGrad(_) => self.attention(node),
            Op::Rotary => self.rotary(node),
            Op::LinearCrossEntropy { .. } | Op::LinearCrossEntropyGrad { .. } => self.linear_loss(node),
            _ => self.lower_row_major(node, Kernel::Primitive),
        }
        true
    }

    fn lower_row_major(&mut self, node: &Node, kernel: fn(Op) -> Kernel) {
        let reads: Vec<View> = node.inputs.iter().map(|&input| self.row_major(input)).collect();
        let writes: Vec<View> = node.outputs.iter().map(|&output| self.row_major_result(output)).collect();
        self.emit(kernel(node.op.clone()), reads, writes);
    }

    /// How `value` lies, once all that it needs has been emitted.
    fn view(&mut self, value: Value) -> View {
        if self.views[value.index()].is_none() {
            if let Op::Parameter(name) = &self.graph.producer(value).op {
                self.place_parameter(value, (self.stored)(name));
            } else if let Some(chain) = self.chain_of(value) {
                self.emit_chain(chain);
            } else {
                self.emit_producer();
                self.emit_gradient();
            }
        }
        self.views[value.index()].clone().expect("a value is lowered before its readers")
    }

    fn define(&mut self, value: Value, view: View) {
        self.views[value.index()] = Some(view);
    }

    fn emit_all_open(&mut self) {
        self.emit_gradient();
        self.emit_open_readers();
    }

    /// Emits all that is open but the weight gradient.
    fn emit_open_readers(&mut self) {
        self.emit_producer();
        while !self.chains.is_empty() {
            self.emit_chain(0);
        }
    }

    fn add_buffer(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.push(buffer);
        BufferId(self.buffers.len() - 1)
    }

    fn allocate(&mut self, ty: &TensorType, layout: &Layout) -> View {
        View::new(self.add_buffer(Buffer::Arena { bytes: self.limits.bytes_of(ty) }), ty.clone(), layout)
    }

    /// Gives `value` a new buffer.
    fn result(&mut self, value: Value, layout: &Layout) -> View {
        let view = self.allocate(self.graph.ty(value), layout);
        self.define(value, view.clone());
        view
    }

    fn row_major_result(&mut self, value: Value) -> View {
        self.result(value, &Layout::row_major(self.graph.shape(value).len()))
    }

    fn vector(&mut self, floats: usize) -> View {
        self.allocate(&TensorType::new(DType::F32, [floats]), &Layout::row_major(1))
    }

    fn emit(&mut self, kernel: Kernel, reads: impl Into<Vec<View>>, writes: impl Into<Vec<View>>) {
        let (node, reads, writes) = (self.current, reads.into(), writes.into());
        let mut step = Step { node, kernel, reads, writes, workspace: None, is_whole_copy: false };
        step.workspace =
            Some(self.target.workspace(&step)).filter(|&floats| floats > 0).map(|floats| self.vector(floats));
        self.steps.push(step);
    }

    /// Names the steps that `emit` makes after the node at `position`.
    fn as_node(&mut self, position: usize, emit: impl FnOnce(&mut Self)) {
        let current = std::mem::replace(&mut self.current, position);
        emit(self);
        self.current = current;
    }
}
