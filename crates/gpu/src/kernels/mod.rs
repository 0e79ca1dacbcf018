//! Each kind of step as tasks. No task adds floats with atomics or reads another workgroup's results, and every sum's
//! order follows from shapes alone. So a run repeats to the bit.

mod elementwise;
mod fold;
mod indexing;
mod norms;
mod pools;
mod product;
mod products;
mod reduce;
mod regions;
mod rows;
mod sort;
mod tiled;
mod updates;
mod windows;

use std::collections::HashSet;

use onnxfit_graph::Op;
use onnxfit_schedule::{Kernel, Step};
use onnxfit_tensor::DType;

use crate::tiles::Tiles;
use crate::wgsl::{Array, Failure, Task};
use crate::words::words_in;
pub(crate) use elementwise::fill;

/// The indices and labels that earlier steps have found to be in range, or else failed on.
pub(crate) type Checked = HashSet<(Array, Failure)>;

/// Writes the tasks of one step.
pub(crate) struct Generator<'a> {
    step: &'a Step,
    tiles: Tiles,
    checked: &'a mut Checked,
    pub tasks: Vec<Task>,
    /// In words.
    pub workspace: usize,
}

impl<'a> Generator<'a> {
    /// A step that runs on the host has no tasks.
    pub fn run(step: &'a Step, tiles: Tiles, checked: &'a mut Checked) -> Self {
        let mut g = Self { step, tiles, checked, tasks: Vec::new(), workspace: 0 };
        match &step.kernel {
            Kernel::Copy(copies) => copies.iter().for_each(|copy| g.copy(copy)),
            Kernel::Fill => g.tasks.push(fill(&g.written(0), 0)),
            Kernel::Elementwise(chain) => g.chain(chain),
            Kernel::MatMul { packed, epilogue } => g.matmul(*packed, *epilogue),
            Kernel::Conv { shape, direction, epilogue, .. } => g.convolution(shape, *direction, *epilogue),
            Kernel::WeightGradient { layer, update } => g.weight_gradient(layer, *update),
            Kernel::Update(rule) => g.update(*rule),
            Kernel::BatchNorm { norm, epilogue } => g.batch_norm(*norm, *epilogue),
            Kernel::BatchNormGrad { norm, activation, .. } => g.batch_norm_gradient(*norm, *activation),
            Kernel::Pool { kind, shape, direction } => g.pool(*kind, shape, *direction),
            Kernel::RoiAlign { grid, direction } => g.roi_align(*grid, *direction),
            &Kernel::Reduce { kind, outer, len, inner } => g.reduce(kind, [outer, len, inner]),
            Kernel::Primitive(op) => g.primitive(op),
            Kernel::Interpret(_) => {}
            Kernel::PooledNorm { .. } | Kernel::PooledNormGrad { .. } | Kernel::Fused(_) => {
                unreachable!("the target does not fuse these")
            }
        }
        g
    }

    fn primitive(&mut self, op: &Op) {
        match *op {
            Op::Gather { axis } => self.gather(axis),
            Op::GatherGrad { axis, .. } => self.gather_gradient(axis),
            Op::GatherElements { axis } => self.gather_elements(axis),
            Op::ScatterElements { axis, reduction } => self.scatter_elements(axis, reduction),
            Op::ArgReduce { kind, axis, last } => self.arg_reduce(kind, axis, last),
            Op::TopK { kind, axis, k } => self.top_k(kind, axis, k),
            Op::CumSum { axis, exclusive, reverse } => self.cumsum(axis, exclusive, reverse),
            Op::Normalize { eps } => self.normalize(eps),
            Op::NormalizeGrad => self.normalize_gradient(),
            Op::Softmax => self.softmax("float_exp(shifted) / sum"),
            Op::LogSoftmax => self.softmax("shifted - float_log(sum)"),
            Op::CrossEntropy { smoothing } => self.cross_entropy(smoothing),
            Op::CrossEntropyGrad { smoothing } => self.cross_entropy_gradient(smoothing),
            Op::Random { salt, .. } => self.random(salt),
            Op::CatchUp(rule) => self.catch_up(rule),
            _ => unreachable!("{} has a kernel of another kind", op.name()),
        }
    }

    fn operand(&self, position: usize) -> Array {
        Array::of(&self.step.reads[position])
    }

    fn written(&self, position: usize) -> Array {
        Array::of(&self.step.writes[position])
    }

    /// A task that has the step's first reads and writes under these names.
    fn task(&self, reads: &[&str], writes: &[&str]) -> Task {
        let mut task = Task::default();
        self.bind(&mut task, reads, writes);
        task
    }

    fn bind(&self, task: &mut Task, reads: &[&str], writes: &[&str]) {
        for (name, view) in reads.iter().zip(&self.step.reads) {
            task.read(name, &Array::of(view));
        }
        for (name, view) in writes.iter().zip(&self.step.writes) {
            task.write(name, &Array::of(view));
        }
    }

    /// Room for so many elements, which lasts for the step.
    fn temporary(&mut self, count: usize, dtype: DType) -> Array {
        let start = self.workspace;
        self.workspace += count * words_in(dtype);
        Array { buffer: None, words: start..self.workspace, dtype }
    }

    /// The failure, unless an earlier step reports it. A backward pass then has none, and the host need not wait for it.
    fn first_check(&mut self, position: usize, failure: Failure) -> Option<Failure> {
        self.checked.insert((self.operand(position), failure)).then_some(failure)
    }
}

/// The products of the sizes before `axis` and after it, and the axis's own between them.
fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// Defines `along(line, k)`: the position of element `k` of a line that runs along the middle of three dense axes.
fn define_lines(task: &mut Task, [_, len, inner]: [usize; 3]) {
    task.argument("line_length", len).argument("inner", inner).function(
        "fn along(line: u32, k: u32) -> u32 { return line / inner * line_length * inner + line % inner + k * inner; }",
    );
}
