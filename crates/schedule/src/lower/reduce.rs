//! Reductions.

use onnxfit_graph::{Node, Reduce};

use super::Lowering;
use crate::Kernel;
use crate::view::{Layout, permute};

impl Lowering<'_> {
    /// Each run of axes that are adjacent in memory takes one step.
    pub(super) fn reduce(&mut self, node: &Node, kind: Reduce, axes: &[usize]) {
        let ((x, factor), result) = (self.factors(node.inputs[0]), node.outputs[0]);
        // Reducing everything works in any order, packed too.
        let own = if self.graph.ty(result).count() == 1 { self.view(x) } else { self.unpacked(x) };
        let mut source = self.in_layout(x, &own.nearest_layout());
        let mut factors = factor.map(|factor| self.in_layout(factor, &own.nearest_layout()));
        let order = source.order();
        let is_reduced = |axis: &usize| axes.contains(axis) || own.shape()[*axis] == 1;
        let reduces_some = |run: &&[usize]| run.iter().any(|axis| is_reduced(axis) && own.shape()[*axis] > 1);
        let mut runs: Vec<&[usize]> =
            order.chunk_by(|a, b| is_reduced(a) == is_reduced(b)).filter(reduces_some).collect();
        // With nothing to reduce, the result is still a copy: only views may share a parameter's memory.
        runs.extend(runs.is_empty().then_some(&order[..0]));
        for run in runs {
            let (mut ty, before) =
                (source.ty.clone(), order.iter().take_while(|axis| Some(*axis) != run.first()).count());
            let sizes = permute(source.shape(), &order);
            let [outer, len, inner] = [&sizes[..before], &sizes[before..][..run.len()], &sizes[before + run.len()..]]
                .map(|sizes| sizes.iter().product());
            run.iter().for_each(|&axis| ty.shape[axis] = 1);
            let reduced = self.allocate(&ty, &Layout::Order(order.clone()));
            let reads = Vec::from_iter([source].into_iter().chain(factors.take()));
            self.emit(Kernel::Reduce { kind, outer, len, inner }, reads, [reduced.clone()]);
            source = reduced;
        }
        self.define(result, source);
    }
}
