//! Each kind of step as a call of a kernel.

mod elementwise;
mod fused;
mod gemm;
mod images;
pub(crate) mod indexing;
mod rows;
mod updates;

use onnxfit_graph::{Op, Problem, reference};
use onnxfit_kernels::{self as kernels, CopyAxis, Cpu, Isa, OutOfRange};
use onnxfit_schedule::{Epilogue, Kernel, Step, StridedCopy, View};
use onnxfit_tensor::Tensor;

use crate::frame::Frame;
pub(crate) use elementwise::{activation_of, function_of};

pub(crate) type Call = Box<dyn Fn(&mut Cpu, &Frame) -> Result<(), Problem> + Send>;

/// A call, and the floats of workspace that it needs.
struct Planned(Call, usize);

fn infallible(workspace: usize, call: impl Fn(&mut Cpu, &Frame) + Send + 'static) -> Planned {
    let call = move |cpu: &mut Cpu, frame: &Frame| {
        call(cpu, frame);
        Ok(())
    };
    Planned(Box::new(call), workspace)
}

fn checking(
    problem: fn(OutOfRange) -> Problem,
    call: impl Fn(&mut Cpu, &Frame) -> Result<(), OutOfRange> + Send + 'static,
) -> Planned {
    Planned(Box::new(move |cpu, frame| call(cpu, frame).map_err(problem)), 0)
}

pub(crate) fn call(isa: Isa, step: &Step) -> Call {
    plan(isa, step).0
}

pub(crate) fn workspace(isa: Isa, step: &Step) -> usize {
    use Kernel::{Copy, Elementwise, Fill, Interpret, Pool, Primitive, Update};
    let has_none =
        matches!(step.kernel, Copy(_) | Fill | Elementwise(_) | Update(_) | Pool { .. } | Primitive(_) | Interpret(_));
    if has_none { 0 } else { plan(isa, step).1 }
}

fn plan(isa: Isa, step: &Step) -> Planned {
    match &step.kernel {
        Kernel::Copy(copies) => {
            let (copies, size) = (Vec::from_iter(copies.iter().map(planned_copy)), step.reads[0].ty.dtype.size());
            infallible(0, move |cpu, frame| {
                let target = frame.write(0);
                copies.iter().for_each(|copy| copy.run(cpu, size, frame.read(0), target));
            })
        }
        Kernel::Fill => infallible(0, |cpu, frame| cpu.zero(frame.write::<u8>(0))),
        Kernel::Elementwise(chain) => elementwise::chain(chain, step),
        Kernel::MatMul { packed, epilogue } => gemm::matmul(isa, &step.reads, *packed, *epilogue),
        Kernel::Conv { shape, direction, is_trained_through, epilogue } => {
            gemm::convolution(isa, shape, *direction, *is_trained_through, *epilogue)
        }
        Kernel::WeightGradient { layer, update } => gemm::weight_gradient(isa, layer, &step.reads, *update),
        Kernel::Update(rule) => updates::update(*rule, step.reads.len() > 2),
        Kernel::BatchNorm { norm, epilogue } => images::batch_norm(*norm, *epilogue),
        &Kernel::BatchNormGrad { norm, activation, overwrites } => {
            images::batch_norm_gradient(norm, activation, overwrites)
        }
        Kernel::PooledNorm { norm, pool, has_relu } => images::pooled_norm(*norm, pool, *has_relu),
        Kernel::PooledNormGrad { norm, pool } => images::pooled_norm_gradient(*norm, pool),
        Kernel::Pool { kind, shape, direction } => images::pool(*kind, shape, *direction, step.writes.len() > 1),
        Kernel::RoiAlign { grid, direction } => images::roi_align(*grid, *direction, step),
        &Kernel::Reduce { kind, outer, len, inner } => rows::reduce(kind, [outer, len, inner], step.reads.len() > 1),
        Kernel::Fused(op) => fused::fused(isa, op, step),
        Kernel::Primitive(Op::CatchUp(rule)) => updates::catch_up(*rule),
        Kernel::Primitive(op) => rows::primitive(op, step),
        Kernel::Interpret(op) => interpret(op.clone(), step),
    }
}

pub(crate) fn planned_copy(StridedCopy { shape, from, to }: &StridedCopy) -> kernels::StridedCopy {
    let axis = |axis: usize| CopyAxis { len: shape[axis], from: from.strides[axis], to: to.strides[axis] };
    kernels::StridedCopy::new(&Vec::from_iter((0..shape.len()).map(axis)), from.offset, to.offset)
}

fn epilogue_of<'a>(epilogue: Epilogue, frame: &Frame<'a>) -> kernels::Epilogue<'a> {
    let operands = [epilogue.scale, epilogue.bias, epilogue.addend, epilogue.gate];
    let [scale, bias, addend, gate] = operands.map(|position| position.map(|at| frame.read(at)));
    let [activation, slope] = [epilogue.activation, epilogue.slope].map(|kind| kind.and_then(activation_of));
    kernels::Epilogue { scale, bias, addend, activation, gate, slope }
}

fn interpret(op: Op, step: &Step) -> Planned {
    let [inputs, outputs] =
        [&step.reads, &step.writes].map(|views| Vec::from_iter(views.iter().map(|view: &View| view.ty.clone())));
    let call = move |_: &mut Cpu, frame: &Frame| {
        let operands =
            inputs.iter().enumerate().map(|(at, ty)| Tensor::from_bytes(ty.dtype, &ty.shape[..], frame.read(at)));
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        for (at, result) in reference::evaluate(&op, &Vec::from_iter(&operands), &outputs)?.iter().enumerate() {
            frame.write(at).copy_from_slice(result.bytes());
        }
        Ok(())
    };
    Planned(Box::new(call), 0)
}
