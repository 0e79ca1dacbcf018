//! Fusing a batch normalisation, its ReLU and the max pool after them, forward and backward.

use std::collections::HashMap;

use onnxfit_graph::{Graph, Node, Op, Unary, Value, Window};
use onnxfit_tensor::{DType, TensorType};

use super::Lowering;
use super::images::pool_of;
use crate::order::roots;
use crate::{Fusion, Kernel, Target, View};

/// The nodes that one norm takes over.
#[derive(Clone, Copy)]
struct Pooling<'a> {
    relu: Option<&'a Node>,
    pool: &'a Node,
    unpool: &'a Node,
    window: &'a Window,
}

/// The norms of a graph that fuse with a pool, by their means.
pub(super) struct PooledNorms<'a> {
    poolings: HashMap<Value, Pooling<'a>>,
    /// Which tap won each window, as a byte, once the norm has been lowered.
    winners: HashMap<Value, View>,
}

impl<'a> PooledNorms<'a> {
    pub(super) fn find(graph: &'a Graph, target: &dyn Target, uses: &[usize]) -> Self {
        let roots = roots(graph);
        let pooling = |node: &'a Node| {
            let Op::BatchNormGrad { eps } = node.op else { return None };
            let unpool = graph.producer(node.inputs[0]);
            let (Op::MaxPoolGrad { window, shape }, &[dy, winners]) = (&unpool.op, &unpool.inputs[..]) else {
                return None;
            };
            let pool = Some(graph.producer(winners)).filter(|pool| pool.op == Op::MaxPool(window.clone()))?;
            let relu = Some(graph.producer(pool.inputs[0])).filter(|relu| relu.op == Op::Unary(Unary::Relu));
            let normalised = relu.unwrap_or(pool).inputs[0];
            let norm = graph.producer(normalised);
            let fits = norm.op == (Op::BatchNorm { eps })
                && node.inputs[1..] == [&norm.inputs[..2], &norm.outputs[1..]].concat()
                && [normalised, pool.inputs[0], winners, node.inputs[0]].iter().all(|value| uses[value.index()] == 1)
                && shape == graph.shape(normalised)
                && target.fuses(Fusion::NormAndPool { taps: window.kernel.iter().product() })
                && [normalised, dy].iter().all(|&value| graph.dtype(value) == DType::F32 && graph.ty(value).count() > 0)
                // The pool's gradient is read later than the graph says, when a parameter may have been updated.
                && !matches!(graph.producer(roots[dy.index()]).op, Op::Parameter(_));
            fits.then(|| (norm.outputs[1], Pooling { relu, pool, unpool, window }))
        };
        Self { poolings: graph.nodes().iter().filter_map(pooling).collect(), winners: HashMap::new() }
    }

    pub(super) fn has(&self, mean: Value) -> bool {
        self.poolings.contains_key(&mean)
    }

    /// The first result of each node that is not lowered by itself.
    pub(super) fn taken_over(&self) -> impl Iterator<Item = Value> {
        let nodes = self.poolings.values().flat_map(|one| one.relu.into_iter().chain([one.pool, one.unpool]));
        nodes.map(|node| node.outputs[0])
    }
}

impl Lowering<'_> {
    pub(super) fn pooled_norm(&mut self, node: &Node, eps: f64) {
        let (x, mean) = (node.inputs[0], node.outputs[1]);
        let (pooling, layout) = (self.pooled_norms.poolings[&mean], self.image_layout(x));
        let pooled = pooling.pool.outputs[0];
        let reads = [self.channels_last(x), self.row_major(node.inputs[1]), self.row_major(node.inputs[2])];
        let writes = [
            self.result(pooled, &layout),
            self.row_major_result(mean),
            self.row_major_result(node.outputs[2]),
            self.allocate(&TensorType::new(DType::U8, self.graph.shape(pooled)), &layout),
        ];
        self.pooled_norms.winners.insert(mean, writes[3].clone());
        let (norm, pool) = (self.batch_norm_of(x, eps), pool_of(self.graph, pooling.window, x, pooled));
        self.emit(Kernel::PooledNorm { norm, pool, has_relu: pooling.relu.is_some() }, reads, writes);
    }

    pub(super) fn pooled_norm_gradient(&mut self, node: &Node, eps: f64) {
        let (x, mean) = (node.inputs[1], node.inputs[3]);
        let pooling = self.pooled_norms.poolings[&mean];
        let (norm, pool) =
            (self.batch_norm_of(x, eps), pool_of(self.graph, pooling.window, x, pooling.pool.outputs[0]));
        let mut reads = vec![self.channels_last(pooling.unpool.inputs[0])];
        reads.extend(node.inputs[2..].iter().map(|&vector| self.row_major(vector)));
        reads.push(self.pooled_norms.winners[&mean].clone());
        let (input, dx) = (self.channels_last(x), self.result(node.outputs[0], &self.image_layout(x)));
        self.copy_into(&input, &dx);
        self.steps.last_mut().expect("a copy was just emitted").is_whole_copy = input.offset == 0;
        let writes = [dx, self.row_major_result(node.outputs[1]), self.row_major_result(node.outputs[2])];
        self.emit(Kernel::PooledNormGrad { norm, pool }, reads, writes);
    }
}
